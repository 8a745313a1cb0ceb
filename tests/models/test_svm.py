import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.svm import SVC

import fastcxr
from fastcxr import SVM

pytestmark = pytest.mark.compatibility


def make_blobs(rng, n_classes, samples_per_class, n_features):
    y = np.arange(n_classes * samples_per_class) % n_classes
    return rng.normal(0, 1, (n_classes, n_features))[y] + rng.normal(0, 0.5, (len(y), n_features)), y


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_save_model_size_is_proportional_to_training_data(rng, tmp_path, kernel):
    X, y = make_blobs(rng, 40, 2, 50)
    fastcxr.save_model(SVM(kernel, C=10).fit(X, y), tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 3 * X.nbytes
    assert_array_equal(fastcxr.load_model(tmp_path / "model").predict(X), y)


@pytest.mark.parametrize(
    ("kernel", "n_classes", "samples_per_class"), [("linear", 3, 30), ("linear", 9, 2), ("rbf", 4, 9), ("poly", 4, 9)]
)
def test_decision_function_returns_minimum_libsvm_margin(rng, kernel, n_classes, samples_per_class):
    X, y = make_blobs(rng, n_classes, samples_per_class, 40)
    X_scaled = (X - X.mean(axis=0)) / (1 if kernel == "linear" else np.sqrt(40))
    pairwise_margins = (
        SVC(kernel=kernel, gamma=1, coef0=1, decision_function_shape="ovo").fit(X_scaled, y).decision_function(X_scaled)
    )
    margins, (first, second) = np.full((len(X), n_classes, n_classes), np.inf), np.triu_indices(n_classes, 1)
    margins[:, first, second], margins[:, second, first] = pairwise_margins, -pairwise_margins
    assert_allclose(SVM(kernel).fit(X, y).decision_function(X), margins.min(axis=2), atol=5e-3)


def test_fit_standardizes_features_if_solver_does_not_converge(rng):
    y = np.arange(60) % 2
    X = np.c_[rng.normal(0, 700, (60, 2)), y + rng.normal(0, 0.4, 60)]
    assert SVM(C=100).fit(X, y).score(X, y) > 0.8
