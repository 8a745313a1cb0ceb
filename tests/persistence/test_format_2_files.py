"""Every estimator and store variant of format 2 loads, and reproduces the values of version 0.2.0.

Version 0.2.0 (commit 9d73e82) wrote formats/v2-estimators from the phantoms in inputs.npz. Never regenerate it.
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from repository_paths import FORMATS_DIRECTORY

import fastcxr
from fastcxr._utils.registration import SAVED_STATES
from fastcxr.features.base import FEATURE_TYPES
from fastcxr.models.builtin_estimators import import_builtin_estimators

pytestmark = pytest.mark.compatibility

RELEASED_DIRECTORY = FORMATS_DIRECTORY / "v2-estimators"
CALLS = json.loads((RELEASED_DIRECTORY / "calls.json").read_text())
TRAINED_MODELS = sorted(path.stem for path in RELEASED_DIRECTORY.glob("trained-*.model"))
TABLE = pd.read_csv(RELEASED_DIRECTORY / "manifest.csv", dtype=str, keep_default_na=False)
with np.load(RELEASED_DIRECTORY / "inputs.npz") as inputs, np.load(RELEASED_DIRECTORY / "expected.npz") as outputs:
    INPUTS, EXPECTED = dict(inputs), dict(outputs)
ARGUMENTS = {
    "matrix": [INPUTS["matrix"]],
    "sites": [INPUTS["matrix"], TABLE.site],
    "covariates": [TABLE[["age", "sex"]]],
    "table": [TABLE[:4]],
}
# The lung finder's output differs slightly between ISAs, and these features amplify the difference.
ALIGNED_MODELS = {"aligned", "hog-aligned", "radiomics-lungs"}


@pytest.fixture(autouse=True)
def _prepare_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, pixels in [*zip(TABLE.path, INPUTS["images"], strict=True), ("mask.png", INPUTS["mask"])]:
        Image.fromarray(pixels).save(name, compress_level=0)
    shutil.copy(RELEASED_DIRECTORY / "manifest.csv", tmp_path)
    shutil.copy(FORMATS_DIRECTORY / "v1-films" / "tiny.onnx", tmp_path)


@pytest.fixture
def _unpack_stores(tmp_path):
    """Unpack the stores, and replace their absolute image paths."""
    with zipfile.ZipFile(RELEASED_DIRECTORY / "stores.zip") as archive:
        archive.extractall(tmp_path)
    for metadata_path in tmp_path.glob("*/files/zarr.json"):
        files = zarr.open_array(metadata_path.parent, mode="r+")
        files[:] = np.array([str(tmp_path / Path(path).name) for path in files[:]], dtype="T")


def load_released_and_resaved(name):
    model = fastcxr.load_model(RELEASED_DIRECTORY / f"{name}.model")
    fastcxr.save_model(model, "resaved.model")
    return model, fastcxr.load_model("resaved.model")


def test_every_saveable_estimator_has_released_file():
    """For a new estimator, add a file to formats/ that the version which introduces it wrote."""
    import_builtin_estimators()
    saved_names = set()
    for path in FORMATS_DIRECTORY.rglob("*.model"):
        with zipfile.ZipFile(path) as archive:
            document = archive.read("model.json")
        if json.loads(document)["format_version"] >= 2:
            json.loads(document, object_hook=lambda entry: saved_names.add(str(entry.get("estimator"))))
    builtin_features = [feature for feature in FEATURE_TYPES.values() if feature.__module__.startswith("fastcxr.")]
    assert {estimator_type.__name__ for estimator_type in [*SAVED_STATES, *builtin_features]} - saved_names == set()


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.deep] * (n == "cnn")) for n in CALLS])
def test_load_model_reproduces_estimator_output(name):
    for model in load_released_and_resaved(name):
        actual = np.asarray(getattr(model, CALLS[name]["method"])(*ARGUMENTS[CALLS[name]["input"]]))
        if name in ALIGNED_MODELS:
            assert np.isclose(actual, EXPECTED[name], rtol=0.02, atol=0.02).mean() > 0.98
        else:
            assert_allclose(actual, EXPECTED[name], rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("name", ["calibrated", "calibrated-findings"])
def test_load_model_preserves_thresholds(name):
    for model in load_released_and_resaved(name):
        assert_array_equal(model.predict(INPUTS["matrix"]), EXPECTED[f"{name}.predict"])


@pytest.mark.parametrize("name", TRAINED_MODELS)
def test_predict_reproduces_trained_model_output(name):
    expected = pd.read_csv(RELEASED_DIRECTORY / f"{name}.csv", keep_default_na=False)
    for model in load_released_and_resaved(name):
        actual = fastcxr.predict(model, "manifest.csv")
        for column, values in expected.items():
            if values.dtype.kind == "f":
                assert_allclose(actual[column], values, atol=1e-3)
            else:
                assert actual[column].tolist() == values.tolist()


def test_update_extends_released_model():
    model = fastcxr.load_model(RELEASED_DIRECTORY / "trained-updatable.model")
    updated = fastcxr.update(model, fastcxr.load_dataset("manifest.csv").take(range(16, 24)))
    assert updated.training_["images"] == 24
    # Only the ranking is fixed: a later version may assign the calibration folds differently.
    assert np.corrcoef(updated.predict_proba(list(TABLE.path))[:, 1], EXPECTED["updated"][:, 1])[0, 1] > 0.95


@pytest.mark.usefixtures("_unpack_stores")
@pytest.mark.parametrize("name", ["complete.zarr", "radiomics.zarr", "from-model.zarr", "from-findings.zarr"])
def test_open_features_reads_released_store(name):
    assert_array_equal(fastcxr.open_features(name).features[:], EXPECTED[name])


@pytest.mark.slow
@pytest.mark.usefixtures("_unpack_stores")
@pytest.mark.parametrize("name", ["unfinished.zarr", "sharded.zarr", "growing.zarr"])
def test_extract_resumes_released_store(name):
    assert fastcxr.extract("manifest.csv", name, "hog,lbp", size=32, grid=1, n_jobs=1).extracted == 8
    assert_allclose(fastcxr.open_features(name).features[:], EXPECTED["complete.zarr"], atol=1e-5)


@pytest.mark.usefixtures("_unpack_stores")
def test_train_uses_model_in_released_store():
    model = fastcxr.train("from-findings.zarr", "aligned", positive="opacity")
    expected = pd.read_csv(RELEASED_DIRECTORY / "trained-findings-extractor.csv")
    assert np.corrcoef(fastcxr.predict(model, "manifest.csv").p_opacity, expected.p_opacity)[0, 1] > 0.95
