"""Lung-aligned features, and the effects of the lung finder on each workflow."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sample_data import DATA_DIRECTORY, ONE_SOURCE, load_real_dataset
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastcxr
from fastcxr import HOG, LBP, AlignedFeatures, BagOfFeatures, Features, LinearRidge, Radiomics, draw_phantom
from fastcxr.anatomy.finder import DEFAULT_WEIGHTS
from fastcxr.exceptions import ParameterError
from fastcxr.features.preprocessing import PreparedImage
from fastcxr.features.probes import OutsideLungs
from fastcxr.tasks.encoders.multiclass import MulticlassEncoder
from fastcxr.tasks.multiclass import MulticlassTask
from fastcxr.workflows.data.prepared_dataset import InputRows, prepare_dataset


def pad_asymmetrically(image):
    """Return `image` off-centre in a larger frame."""
    return np.pad(image, ((10, 50), (60, 20)), "edge")


@pytest.fixture(scope="module")
def model(study, tmp_path_factory):
    fastcxr.save_model(fastcxr.train(study, "aligned", positive="opacity"), path := tmp_path_factory.mktemp("m") / "m")
    return path


@pytest.fixture
def manifest_with_outliers(study, tmp_path, rng):
    """The phantom manifest, plus a noise image and a vertically flipped image."""
    rows = pd.read_csv(study).assign(path=fastcxr.load_dataset(study).paths)
    for name, pixels in [
        ("noise", rng.integers(256, size=(200, 200), dtype="u1")),
        ("flipped", draw_phantom(99)[::-1]),
    ]:
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
        rows.loc[len(rows)] = f"{name}.png", "clear", name, "synthetic"
    rows.to_csv(tmp_path / "m.csv", index=False)
    return tmp_path / "m.csv"


@pytest.mark.parametrize(
    "extractor", [HOG(32), LBP(grid=4, size=64), BagOfFeatures(8, encoding="pyramid", size=96)], ids=str
)
def test_transform_with_alignment_reduces_sensitivity_to_padding(extractor):
    images, distances = [draw_phantom(patient, size=256) for patient in range(4)], []
    for align in (None, "lungs"):
        extractor.set_params(align=align).fit(images)
        distances.append(
            np.linalg.norm(extractor.transform(images) - extractor.transform(list(map(pad_asymmetrically, images))))
        )
    assert distances[1] < 0.6 * distances[0]


def test_features_union_aligns_without_modifying_transformers():
    images, hog, bag = (
        [draw_phantom(patient, size=200) for patient in range(2)],
        HOG(size=64),
        BagOfFeatures(3, size=64),
    )
    unaligned, aligned = hog.transform(images), HOG(size=64, align="lungs").transform(images)
    assert_array_equal(Features([("h", hog), ("b", bag)], align="lungs").fit_transform(images)[:, :-3], aligned)
    assert_array_equal(bag.words_, BagOfFeatures(3, size=64, align="lungs").fit(images).words_)
    assert_array_equal(
        Features([("a", HOG(size=64, align="lungs")), ("h", hog)]).transform(images), np.c_[aligned, unaligned]
    )
    with pytest.raises(ParameterError, match=r"align.*'heart'"):
        HOG(align="heart").transform(images)


def test_radiomics_lung_mask_matches_explicit_mask():
    image = draw_phantom(3, opacity=1)
    actual = Radiomics(mask="lungs").set_output(transform="pandas").transform([image])
    assert actual.shape[1] == 2 * (9 + 4 * 93)
    table = pd.DataFrame({"path": [image], "mask": [fastcxr.find_lungs(image).mask]})
    for label, lung in enumerate(("right", "left"), 1):
        for zones in (1, (3, 1)):
            radiomics = Radiomics(mask_column="mask", mask_label=label, zones=zones).set_output(transform="pandas")
            expected = radiomics.transform(table).add_prefix(f"{lung}_lung_")
            assert_allclose(actual[expected.columns], expected, rtol=1e-4)


def test_radiomics_aligns_mask_with_image():
    image = pad_asymmetrically(draw_phantom(3))
    table = pd.DataFrame({"path": [image], "mask": [fastcxr.find_lungs(image).mask == 1]})
    detected, explicit = (
        Radiomics(**mask, align="lungs", zones=1).set_output(transform="pandas").transform(table)
        for mask in ({"mask": "lungs"}, {"mask_column": "mask"})
    )
    for name in ("original_firstorder_Mean", "original_shape2D_Elongation"):
        assert explicit[name].item() == pytest.approx(detected[f"right_lung_{name}"].item(), rel=0.02)


def test_aligned_features_are_mirror_invariant_and_named_by_cell():
    features = AlignedFeatures()
    loaded = features.make_batch_extractor().loader.load_image(draw_phantom(5, opacity=1))
    image, names = loaded.prepared[features.view], features.get_feature_names_out()

    def compute_features(pixels):
        return features.compute_features(PreparedImage(pixels, "", {features.view: pixels.copy()}, {}, loaded.lungs))

    assert_allclose(compute_features(image[:, ::-1]), compute_features(image), atol=0.02)
    marked = image.copy()
    marked[40:56, 200:216] += 0.5
    change = pd.Series(np.abs(compute_features(marked) - compute_features(image)), names)
    assert change.filter(like="edges0_asymmetry").idxmax().startswith("edges0_asymmetry_y1_x1")


@pytest.mark.parametrize("shape", [(40, 300), (700, 20)])
def test_linear_ridge_matches_sklearn(shape, rng):
    X, y = rng.standard_normal(shape) * rng.uniform(0.1, 9, shape[1]) + 50, np.arange(shape[0]) % 3
    X[:, 0] = 7
    expected = make_pipeline(StandardScaler(), Ridge(2 * shape[1])).fit(X, np.eye(3)[y]).predict(X[::-1] + 1)
    for dtype in "fd":
        assert_allclose(LinearRidge(2).fit(X.astype(dtype), y).decision_function(X[::-1] + 1), expected, atol=1e-4)


@pytest.mark.slow
def test_store_and_model_record_lung_weights(run, study, model, tmp_path, monkeypatch):
    run("extract", study, "--recipe", "aligned", "-o", tmp_path / "store")
    assert fastcxr.open_features(tmp_path / "store").settings["features"]["aligned"]["align"] == DEFAULT_WEIGHTS
    expected = fastcxr.predict(fastcxr.load_model(model), study).p_opacity
    monkeypatch.setattr("fastcxr.features.preprocessing.DEFAULT_WEIGHTS", "lungs-99")  # a later release
    for trained in (fastcxr.load_model(model), fastcxr.train(tmp_path / "store", "aligned", positive="opacity")):
        assert trained[0].align == DEFAULT_WEIGHTS
        assert_allclose(fastcxr.predict(trained, study).p_opacity, expected, atol=1e-4)
    with pytest.raises(ParameterError, match="lungs-99"):
        HOG(align="lungs").transform([draw_phantom()])


@pytest.mark.slow
@pytest.mark.parametrize("command", ["evaluate", "compare", "train", "extract"])
def test_cli_commands_apply_align_option(run, study, tmp_path, command):
    extra_arguments = {"evaluate": ("--folds", 2, "--json"), "compare": ("--folds", 2, "--vary", "C=1,2", "--json")}
    run(
        command,
        study,
        "--recipe",
        "hog-dcv",
        "--align",
        "lungs",
        "--set",
        "size=64",
        *extra_arguments.get(command, ["-o"]),
        out := tmp_path / "out",
    )
    assert "lungs" in (
        out.read_text().split('align": ')[1][:9] if command in extra_arguments else run("info", out).stdout
    )


@pytest.mark.slow
def test_predict_withholds_non_chest_images(run, model, study, manifest_with_outliers, tmp_path):
    command = ("predict", model, manifest_with_outliers, "-o", tmp_path / "p.csv", "--overwrite")
    assert re.search(r"confidence.* 2 images.*noise\.png", run(*command).stderr)
    table = pd.read_csv(tmp_path / "p.csv")
    assert table.path[table.unsure].tolist() == ["noise.png", "flipped.png"]
    assert (table.p_opacity.isna() == table.unsure).all()
    assert ((table.prediction == "unsure") == table.unsure).all()
    run(*command, "--answer-unsure")
    assert pd.read_csv(tmp_path / "p.csv").p_opacity.notna().all()
    assert fastcxr.predict(
        fastcxr.train(study, fastcxr.make_recipe("hog-dcv", size=64)), manifest_with_outliers
    ).unsure.equals(table.unsure)


@pytest.mark.slow
def test_evaluate_and_audit_list_low_confidence_images(run, manifest_with_outliers, tmp_path):
    run("extract", manifest_with_outliers, "--recipe", "aligned", "-o", tmp_path / "store")
    files = ("--json", tmp_path / "a.json", "--predictions", tmp_path / "p.csv")
    run("evaluate", tmp_path / "store", "--recipe", "aligned", "--folds", 3, *files)
    result = json.loads((tmp_path / "a.json").read_text())
    assert result["data"]["unsure"] == ["noise.png", "flipped.png"]
    assert result["metrics"]["auc"]["value"] > 0.9 > result["baselines"]["outside"]["auc"]["value"]
    assert pd.read_csv(tmp_path / "p.csv").unsure.sum() == 2
    finding = next(finding for finding in fastcxr.audit(manifest_with_outliers).findings if finding["check"] == "lungs")
    assert (finding["severity"], finding["paths"]) == ("warning", result["data"]["unsure"])


def test_outside_lungs_ignores_pixels_in_lung_box():
    probe = OutsideLungs()
    image = probe.make_batch_extractor().loader.load_image(draw_phantom(1))
    left, top, right, bottom = np.array(image.lungs.box) // 2
    changed = image.prepared[probe.view].copy()
    changed[top + 1 : bottom - 1, left + 1 : right - 1] = 1
    assert_array_equal(
        probe.compute_features(image._replace(prepared={probe.view: changed})), probe.compute_features(image)
    )


def test_occlusion_map_uses_unaligned_image_coordinates(model):
    positive_image = np.pad(draw_phantom(101, 0, 1.5, 200), ((0, 0), (150, 0)), "edge")
    attribution = fastcxr.occlusion_map(fastcxr.load_model(model), positive_image, "opacity")
    assert_array_equal(attribution.image, fastcxr.kernels.resize(positive_image, (146, 256), stretch=True))
    assert np.abs(attribution.map[:, :45]).max() < 0.1 * np.abs(attribution.map).max()  # the margin, outside the warp


@pytest.mark.slow
def test_evaluate_and_score_reject_cropped_duplicates(run, study, model, tmp_path):
    rows = pd.read_csv(study).head(8).assign(patient=range(8))
    for row, path in enumerate(fastcxr.load_dataset(study).paths[:8]):
        Image.open(path).crop((8, 4, 196, 180)).resize((300, 320)).save(tmp_path / f"{row}.jpg")
    rows.assign(path=[f"{row}.jpg" for row in range(8)]).to_csv(tmp_path / "m.csv", index=False)
    assert re.search(
        r"\b8 test images", run("evaluate", study, "--recipe", "hog-dcv", "--test", tmp_path / "m.csv", status=2).stderr
    )
    assert re.search(r"\b8 rows", run("score", model, tmp_path / "m.csv", status=2).stderr)


@pytest.mark.real_data
def test_prepare_dataset_groups_cropped_duplicates_without_merging_patients():
    pairs, nih = (
        pd.read_csv(DATA_DIRECTORY / "lungs" / "copies.csv"),
        fastcxr.load_dataset(DATA_DIRECTORY / "nih14" / "manifest.csv"),
    )
    paths = [str(DATA_DIRECTORY / "lungs" / name) for name in pairs.to_numpy().ravel()]
    table = pd.DataFrame({"path": paths + nih.paths, "patient": [*range(len(paths)), *nih.role("patient")]})
    rows = InputRows.from_dataset(fastcxr.load_dataset(table.assign(label=table.index % 2)))
    prepared = prepare_dataset(rows, MulticlassTask(MulticlassEncoder()), make_pipeline(Features([])))
    assert (prepared.groups[: len(paths) : 2] == prepared.groups[1 : len(paths) : 2]).sum() >= 62
    assert len(set(prepared.groups[len(paths) :])) == len(set(nih.role("patient")))


@pytest.mark.real_data
def test_evaluate_aligned_matches_reference_auc():
    result = fastcxr.evaluate(load_real_dataset(ONE_SOURCE), "aligned", positive="covid", baselines=False)
    assert result.metrics["auc"]["value"] == pytest.approx(0.79, abs=0.03)
