"""A withheld cardiothoracic ratio affects only the consumers of the `anatomy` features."""

import numpy as np
import pytest
from PIL import Image

import fastcxr
from fastcxr.exceptions import ImageError

WITHHELD_ROWS = [3, 4]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for row in range(5):
        image = fastcxr.draw_phantom(min(row, 3), size=200)
        Image.fromarray(image[:, 39 + row :] if row in WITHHELD_ROWS else image).save(directory / f"{row}.png")
    return directory


@pytest.fixture(scope="module")
def store(image_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "features.zarr"
    fastcxr.extract(image_directory, path, "anatomy,chest", n_jobs=1)
    return fastcxr.open_features(path)


def test_extract_keeps_lung_confidence_of_withheld_rows(store, image_directory):
    expected = [fastcxr.find_lungs(path).confidence for path in sorted(image_directory.iterdir())]
    assert store.rows.lung_confidence.tolist() == pytest.approx(expected, abs=2e-3)
    assert np.flatnonzero([record.has_withheld_features for record in store.read_outcomes()]).tolist() == WITHHELD_ROWS


def test_predict_ignores_withheld_features_that_model_does_not_use(store, image_directory):
    model = fastcxr.load_model("chest-findings")
    from_store, from_images = fastcxr.predict(model, store.path), fastcxr.predict(model, image_directory)
    assert from_store.filter(like="p_").notna().all(axis=None)
    assert list(from_store.columns) == list(from_images.columns)
    assert from_store.prediction.tolist() == from_images.prediction.tolist()


def test_find_neighbors_excludes_withheld_rows(store):
    neighbors = fastcxr.find_neighbors(store, k=5)
    assert list(neighbors.failures) == WITHHELD_ROWS
    assert set(neighbors.indices.ravel()) == {-1, 0, 1, 2}


def test_find_neighbors_rejects_withheld_query_in_memory(store):
    with pytest.raises(ImageError):
        fastcxr.find_neighbors(store, [fastcxr.draw_phantom(9, size=200)[::-1]])
