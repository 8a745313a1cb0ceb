"""Saving and loading of model files, and rejection of corrupt or newer ones."""

import io
import json
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from repository_paths import FORMATS_DIRECTORY
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Perceptron, Ridge, RidgeClassifier, RidgeClassifierCV, RidgeCV

import fastcxr
from fastcxr._utils.registration import SAVED_STATES
from fastcxr.exceptions import ModelFileError
from fastcxr.persistence.states import get_estimator_schema

pytestmark = pytest.mark.compatibility


@pytest.fixture(scope="module")
def model(study):
    return fastcxr.train(study, fastcxr.make_recipe("hog-dcv", size=(64, 96), read_options={"voi": "none"}))


@pytest.fixture
def make_edited_file(model, tmp_path):
    def edit_member(name, transform):
        """Save `model`, apply `transform` to the bytes of its archive member `name`, and return the path."""
        fastcxr.save_model(model, tmp_path / "original")
        with zipfile.ZipFile(tmp_path / "original") as original, zipfile.ZipFile(tmp_path / "edited", "w") as archive:
            for entry in original.namelist():
                archive.writestr(entry, transform(original.read(entry)) if entry == name else original.read(entry))
        return tmp_path / "edited"

    return edit_member


def test_save_model_round_trip_preserves_state(model, study, tmp_path):
    fastcxr.save_model(model, tmp_path / "first")
    restored = fastcxr.load_model(tmp_path / "first")
    paths = fastcxr.load_dataset(study).paths
    assert_array_equal(restored.predict_proba(paths), model.predict_proba(paths))
    assert restored[0].get_params() == model[0].get_params()
    assert len(restored.training_["fingerprints"]) == len(paths)
    fastcxr.save_model(restored, tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert b"phantom" not in (tmp_path / "first").read_bytes()


@pytest.mark.parametrize("path", sorted(FORMATS_DIRECTORY.glob("*.model")), ids=lambda path: path.name)
def test_load_model_reproduces_predictions_of_every_format(path):
    images = np.load(FORMATS_DIRECTORY / "images.npy")
    expected = json.loads(path.with_suffix(".json").read_text())
    assert_allclose(fastcxr.load_model(path).predict_proba(images), expected, atol=1e-4)


def test_load_model_rejects_pickles(make_edited_file, tmp_path):
    buffer = io.BytesIO()
    np.save(buffer, np.array([{}], dtype=object))
    (tmp_path / "pickle").write_bytes(pickle.dumps({}))
    for path in (make_edited_file("arrays/0.npy", lambda _: buffer.getvalue()), tmp_path / "pickle"):
        with pytest.raises(ModelFileError, match=path.name):
            fastcxr.load_model(path)


def test_load_model_names_unknown_estimator_and_newer_format(make_edited_file):
    with pytest.raises(ModelFileError, match=r"'os\.system'"):
        fastcxr.load_model(make_edited_file("model.json", lambda text: text.replace(b'"SVM"', b'"os.system"')))
    with pytest.raises(ModelFileError, match="format 99"):
        fastcxr.load_model(make_edited_file("model.json", lambda text: text.replace(b'n": 2', b'n": 99')))


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        (b'"alpha"', b'"beta": 1, "alpha"', "DCV.*beta"),
        (b'"cell_size"', b'"tilt": 1, "cell_size"', "HOG.*tilt"),
        (b'"slope_"', b'"bend_": 1, "slope_"', "Calibrated.*bend_"),
        (b'"version": 1', b'"version": 2', "version 2"),
    ],
)
def test_load_model_rejects_newer_estimator_state(make_edited_file, old, new, pattern):
    with pytest.raises(ModelFileError, match=f"{pattern}.*newer"):
        fastcxr.load_model(make_edited_file("model.json", lambda text: text.replace(old, new)))


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("estimator_type", [LogisticRegression, Ridge, RidgeCV, RidgeClassifier, RidgeClassifierCV])
def test_save_model_supports_sklearn_linear_models(estimator_type, n_classes, rng, tmp_path):
    X, y = rng.random((60, 4)), np.arange(60) % n_classes
    fastcxr.save_model(model := estimator_type().fit(X, y), tmp_path / "model")
    assert_array_equal(fastcxr.load_model(tmp_path / "model").predict(X), model.predict(X))


@pytest.mark.parametrize(
    "estimator_type",
    [
        estimator_type
        for estimator_type in sorted(SAVED_STATES, key=str)
        if estimator_type.__module__.startswith("fastcxr.")
    ],
    ids=str,
)
def test_get_estimator_schema_lists_all_fitted_attributes(estimator_type, rng):
    required_arguments = {
        "Anomaly": [1],
        "Calibrated": [fastcxr.SVM()],
        "CalibratedFindings": [fastcxr.SVM()],
        "CalibratedScore": [fastcxr.RidgeRegressor()],
        "Codebook": [2],
        "Features": [[]],
        "SparseAutoencoder": [2],
    }
    estimator = estimator_type(*required_arguments.get(estimator_type.__name__, []))
    X, y = rng.random((30, 40)), np.arange(30) % 2
    X = {"Clinical": pd.DataFrame({"age": X[:, 0]}), "Features": []}.get(estimator_type.__name__, X)
    fit_params = {"sites": y} if estimator_type is fastcxr.ComBat else {}
    estimator.fit(X, y[:, None] if estimator_type is fastcxr.CalibratedFindings else y, **fit_params)
    fitted_attributes = {name for name in vars(estimator) if name.endswith("_")}
    assert fitted_attributes <= set(get_estimator_schema(estimator).fitted_attributes)


def test_save_model_preserves_existing_file_on_failure(tmp_path):
    (tmp_path / "model").write_text("old")
    with pytest.raises(ModelFileError, match="Perceptron"):
        fastcxr.save_model(Perceptron().fit(np.eye(2), [0, 1]), tmp_path / "model")
    with pytest.raises(NotFittedError):
        fastcxr.save_model(fastcxr.make_recipe("hog-dcv"), tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
