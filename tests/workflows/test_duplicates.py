"""Near-duplicates under flips, rotation and inversion, in large clusters, and across incremental updates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastcxr
from fastcxr.datasets import duplicates
from fastcxr.datasets.duplicates import find_near_duplicates, match_sign_bits, pack_sign_bits
from fastcxr.datasets.labels import merge_groups
from fastcxr.features.perceptual_hash import PERCEPTUAL_HASH_LENGTH
from fastcxr.linalg import pair_search
from fastcxr.workflows.update import _compute_groups


@pytest.fixture(params=["exhaustive", "hashed"])
def _search_method(request, monkeypatch):
    if request.param == "hashed":
        monkeypatch.setattr(pair_search, "MAX_EXHAUSTIVE_PAIRS", 0)


def compute_hashes(images):
    return fastcxr.Features([]).make_batch_extractor(compute_hashes=True).extract_batch(images).perceptual_hashes


def find_pairs(hashes):
    return find_near_duplicates(hashes, list(map(str, range(len(hashes)))), np.arange(len(hashes)))


def transform_image(image, index):
    """Apply one of the 16 combinations of quarter turns, mirroring and inversion."""
    image = np.rot90(image[:, ::-1] if index & 4 else image, index % 4)
    return 255 - image if index & 8 else image


@pytest.fixture(scope="module")
def hashes():
    """The perceptual hashes of 16 phantoms, then of a rescaled and transformed duplicate of each."""
    originals = [fastcxr.draw_phantom(index, size=200) for index in range(16)]
    rescaled = [np.asarray(Image.fromarray(image).resize((170, 190))) for image in originals]
    return compute_hashes(originals + [transform_image(image, index) for index, image in enumerate(rescaled)])


@pytest.mark.usefixtures("_search_method")
def test_find_near_duplicates_matches_every_orientation_and_polarity(hashes):
    assert find_pairs(hashes) == [(index, index + 16) for index in range(16)]


@pytest.mark.usefixtures("_search_method")
def test_match_sign_bits_matches_every_orientation_and_polarity(hashes):
    assert match_sign_bits(hashes[16:], pack_sign_bits(hashes[:16])).tolist() == list(range(16))
    assert match_sign_bits(hashes[24:], pack_sign_bits(hashes[:8])).tolist() == [-1] * 8


def test_find_near_duplicates_matches_mirrored_crops():
    originals = [fastcxr.draw_phantom(index, size=200) for index in range(6)]
    hashes = compute_hashes(originals + [image[4:180, 8:196][:, ::-1] for image in originals])
    assert find_pairs(hashes) == [(index, index + 6) for index in range(6)]
    assert match_sign_bits(hashes[6:], pack_sign_bits(hashes[:6])).tolist() == list(range(6))


@pytest.mark.slow
@pytest.mark.usefixtures("_search_method")
def test_find_near_duplicates_returns_a_spanning_tree_of_a_cluster(rng, monkeypatch):
    halves = rng.standard_normal((2, PERCEPTUAL_HASH_LENGTH // 2)) + 0.1 * rng.standard_normal(
        (1500, 2, PERCEPTUAL_HASH_LENGTH // 2)
    )
    hashes = (halves / np.linalg.norm(halves, axis=2, keepdims=True)).reshape(1500, -1).astype(np.float32)
    monkeypatch.setattr(duplicates, "compute_registered_cosine", None)  # rows of one cluster need no registration
    pairs = find_pairs(hashes)
    assert len(pairs) == 1499
    assert not merge_groups(np.arange(1500), pairs).any()
    assert (match_sign_bits(hashes, pack_sign_bits(hashes[:1])) == 0).all()


@pytest.fixture(scope="module")
def transformed_manifest(study, tmp_path_factory):
    """Transformed duplicates of eight images of `study`, under new patient IDs."""
    directory, dataset = tmp_path_factory.mktemp("transformed"), fastcxr.load_dataset(study)
    paths = [str(directory / f"{row}.png") for row in range(8)]
    for row, path in enumerate(paths):
        Image.fromarray(transform_image(np.asarray(Image.open(dataset.paths[row])), 2 * row + 1)).save(path)
    rows = dataset.rows.head(8).assign(path=paths, patient=[f"new{row}" for row in range(8)])
    rows.to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


@pytest.fixture(scope="module")
def updatable_model(study):
    return fastcxr.train(study, "hog-dcv", updatable=True)


def test_evaluate_and_score_reject_transformed_training_images(
    run, study, transformed_manifest, updatable_model, tmp_path
):
    fastcxr.save_model(updatable_model, tmp_path / "model")
    assert "8 rows" in run("score", tmp_path / "model", transformed_manifest, status=2).stderr
    assert (
        "8 test images"
        in run("evaluate", study, "--recipe", "hog-dcv", "--test", transformed_manifest, status=2).stderr
    )


@pytest.mark.slow
def test_update_groups_near_duplicates_as_train_does(study, transformed_manifest, updatable_model):
    datasets = [fastcxr.load_dataset(manifest) for manifest in (study, transformed_manifest)]
    all_rows = pd.concat([dataset.rows.assign(path=dataset.paths) for dataset in datasets], ignore_index=True)
    expected = fastcxr.train(all_rows, "hog-dcv", updatable=True)
    updated = fastcxr.update(updatable_model, transformed_manifest)
    assert_allclose(updated[-1].slope_, expected[-1].slope_, rtol=1e-2)
    state = updated.training_.update_state
    groups = _compute_groups(state)
    assert_array_equal(groups[-8:], groups[:8])
    assert groups.max() == 39
    for row_count in (len(datasets[0]), len(all_rows)):  # the rows of a released model have only sign bits
        state.perceptual_hashes[:row_count] = 0
        assert_array_equal(_compute_groups(state), groups)
