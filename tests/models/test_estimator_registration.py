"""Tests that `register_estimator` is sufficient to save, load and describe an estimator."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator

import fastcxr
from fastcxr._utils.registration import METHOD_DESCRIPTIONS, SAVED_STATES, register_estimator
from fastcxr.models.builtin_estimators import import_builtin_estimators
from fastcxr.report.references import REFERENCES


class MeanEstimator(BaseEstimator):
    def __init__(self, offset=0.0):
        self.offset = offset

    def fit(self, X, y=None):
        self.mean_ = float(np.mean(X)) + self.offset
        return self


@pytest.fixture
def model_path(tmp_path):
    register_estimator(fitted_attributes=("mean_",))(MeanEstimator)
    fastcxr.save_model(MeanEstimator(offset=1.0).fit([2, 4]), tmp_path / "model")
    yield tmp_path / "model"
    SAVED_STATES.pop(MeanEstimator, None)


def test_load_model_restores_registered_estimator(model_path):
    assert vars(fastcxr.load_model(model_path)) == {"offset": 1.0, "mean_": 4.0}


def test_load_model_rejects_unregistered_estimator(model_path):
    del SAVED_STATES[MeanEstimator]
    with pytest.raises(fastcxr.ModelFileError):
        fastcxr.load_model(model_path)


def test_save_model_rejects_subclass_of_registered_estimator(model_path):
    subclass = type("MeanSubclass", (MeanEstimator,), {})
    with pytest.raises(fastcxr.ModelFileError):
        fastcxr.save_model(subclass().fit([1]), model_path)


def test_register_estimator_references_are_keys_or_full_citations():
    import_builtin_estimators()
    references = {reference for description in METHOD_DESCRIPTIONS.values() for reference in description.references}
    assert "svm" in references
    assert {reference for reference in references if not reference.endswith(".")} <= set(REFERENCES)
