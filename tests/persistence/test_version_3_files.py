"""Models and stores of version 0.3.0 load, and reproduce its values. So do the weights that it shipped.

It wrote formats/v3, in model format 2 and store format 3, from the phantoms in inputs.npz. Never regenerate it.
"""

import shutil
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from repository_paths import FORMATS_DIRECTORY

import fastcxr

pytestmark = pytest.mark.compatibility

RELEASED_DIRECTORY = FORMATS_DIRECTORY / "v3"
with np.load(RELEASED_DIRECTORY / "inputs.npz") as inputs, np.load(RELEASED_DIRECTORY / "expected.npz") as outputs:
    IMAGES, EXPECTED = inputs["images"], dict(outputs)
PATHS = [f"{index}.png" for index in range(len(IMAGES))]
ALIGNED_TOLERANCE = 0.02  # the lung finder's output differs slightly between ISAs


@pytest.fixture(autouse=True)
def _prepare_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, pixels in zip(PATHS, IMAGES, strict=True):
        Image.fromarray(pixels).save(path)
    shutil.copy(RELEASED_DIRECTORY / "manifest.csv", tmp_path)
    with zipfile.ZipFile(RELEASED_DIRECTORY / "stores.zip") as archive:
        archive.extractall(tmp_path)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("chest", ALIGNED_TOLERANCE), ("anatomy", ALIGNED_TOLERANCE), ("pyradiomics", 1e-5), ("hog", 1e-4)],
)
def test_load_model_reproduces_features(name, tolerance):
    transformer = fastcxr.load_model(RELEASED_DIRECTORY / f"{name}.model")
    assert_allclose(transformer.transform(PATHS[:4]), EXPECTED[name], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "path"),
    [("trained-chest", RELEASED_DIRECTORY / "trained-chest.model"), ("chest-findings", "chest-findings")],
)
def test_predict_reproduces_probabilities(name, path):
    table = fastcxr.predict(fastcxr.load_model(path), PATHS[:4])
    assert_allclose(table.filter(like="p_"), EXPECTED[name], atol=ALIGNED_TOLERANCE)


def test_open_features_reads_released_store():
    assert_array_equal(fastcxr.open_features("complete.zarr").features[:], EXPECTED["complete.zarr"])


@pytest.mark.slow
def test_extract_resumes_released_store():
    assert fastcxr.extract("manifest.csv", "unfinished.zarr", "chest,anatomy", n_jobs=1).extracted == 8
    actual = fastcxr.open_features("unfinished.zarr").features[:]
    assert_allclose(actual, EXPECTED["complete.zarr"], rtol=ALIGNED_TOLERANCE, atol=ALIGNED_TOLERANCE)
