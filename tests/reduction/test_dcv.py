import naive
import numpy as np
import pytest
from feature_matrices import make_samples
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from fastcxr import DCV, SVM, Calibrated
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.linalg.samples import Samples
from fastcxr.model_selection.folds import assign_folds, predict_out_of_fold
from fastcxr.model_selection.shared_fits import can_share_fits, share_fits
from fastcxr.models.calibration import compute_class_scores

pytestmark = pytest.mark.compatibility


@pytest.mark.parametrize("route", ["gram", "covariance"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("n", "d", "n_classes", "alpha"),
    [(60, 300, 4, 0.08), (60, 300, 2, 0), (41, 97, 3, 0.8), (300, 40, 3, 0.08), (3, 5, 2, 0), (30, 50, 3, 1)],
)
def test_dcv_matches_reference_implementation(n, d, n_classes, alpha, dtype, route):
    X, y = make_samples(n, d, n_classes, dtype)
    W, U = naive.fit_dcv(X, y, alpha)
    dcv = DCV(alpha, route=route).fit(X, y)
    tolerance = 1e-9 if dtype == np.float64 else 3e-5
    assert dcv.n_removed_ == U.shape[1]
    assert_allclose(np.abs(dcv.components_ @ W), np.eye(n_classes - 1), atol=30 * tolerance)
    assert_allclose(dcv.components_ @ dcv.components_.T, np.eye(n_classes - 1), atol=1e-12)
    assert_allclose(dcv.components_ @ U, 0, atol=tolerance)
    assert_allclose(dcv.transform(X), X @ dcv.components_.T, atol=tolerance)


def test_dcv_solvers_agree_and_are_selected_by_shape():
    X, y = make_samples(50, 80, 4)
    assert_allclose(DCV(route="gram").fit(X, y).components_, DCV(route="covariance").fit(X, y).components_, atol=1e-10)
    assert DCV().should_use_gram(50, 80)
    assert not DCV().should_use_gram(80, 50)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dcv_with_zero_alpha_maps_each_class_to_one_point(dtype):
    X, y = make_samples(60, 200, 3, dtype)
    X[7], y[7] = X[8], y[8]
    dcv = DCV(0).fit(X, y)
    assert_allclose(dcv.transform(X), dcv.common_vectors_[y], atol=1e-4 if dtype == np.float32 else 1e-10)


def test_dcv_is_accurate_with_dominant_float32_feature():
    X, y = make_samples(60, 200, 2, np.float32)
    X[:, 0] *= 1e5
    assert abs(DCV().fit(X, y).components_ @ naive.fit_dcv(X, y, 0.08)[0]).item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("route", ["gram", "covariance"])
def test_dcv_handles_rank_deficient_class_means(route):
    X, y = make_samples(40, 90, 2)
    assert DCV(route=route).fit(np.r_[X, X[y == 0]], np.r_[y, np.full((y == 0).sum(), 2)]).components_.shape == (1, 90)
    for X, y, alpha in [(*make_samples(200, 10, 2), 0), (np.ones((8, 20)), np.arange(8) % 2, 0.08)]:
        with pytest.raises(InputError, match=f"alpha={alpha}"):
            DCV(alpha, route=route).fit(X, y)


@pytest.mark.parametrize("route", ["gram", "covariance"])
def test_dcv_rejects_invalid_alpha_and_nan_rows(route):
    X, y = make_samples(20, 30, 2)
    with pytest.raises(ParameterError, match=r"alpha.*8"):
        DCV(8, route=route).fit(X, y)
    dcv = DCV(route=route).fit(X, y)
    X[13, 2] = np.nan
    for call in (lambda: dcv.transform(X), lambda: dcv.fit(X, y)):
        with pytest.raises(ValueError, match=r"\b13\b.*NaN"):
            call()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-4)])
@pytest.mark.parametrize("alpha", [0, 0.08])
def test_predict_out_of_fold_with_shared_gram_matches_refit(dtype, tolerance, alpha):
    X, y = make_samples(90, 400, 3, dtype)
    groups = np.arange(90) // 2
    folds = assign_folds(y, groups, 5, 0)
    model = make_pipeline(DCV(alpha), SVM())
    assert can_share_fits(model, Samples(X))
    shared = predict_out_of_fold(
        model[:1],
        X,
        y,
        groups,
        folds,
        lambda fitted, K: np.diff(fitted.transform(K), axis=0, prepend=fitted.transform(K[:1])),
    )
    for fold in range(5):
        reduced = DCV(alpha).fit(X[folds != fold], y[folds != fold]).transform(X[folds == fold])
        assert_allclose(shared[folds == fold][1:], np.diff(reduced, axis=0), atol=tolerance)

    model = Calibrated(model)
    shared = predict_out_of_fold(model, X, y, groups, folds, lambda fitted, K: fitted.predict_proba(K))
    for fold in range(5):
        fitted = clone(model).fit(X[folds != fold], y[folds != fold], groups=groups[folds != fold])
        assert_allclose(shared[folds == fold], fitted.predict_proba(X[folds == fold]), atol=2e-3)  # libsvm's tolerance


def test_predict_out_of_fold_excludes_test_samples_from_fit():
    X, y = make_samples(60, 200, 2)
    folds, groups, model = np.arange(60) % 3, np.arange(60), make_pipeline(DCV(), SVM())
    before = predict_out_of_fold(model, X, y, groups, folds, compute_class_scores)
    X[3::3] += 7
    y[3::3] = 1 - y[3::3]
    assert_allclose(predict_out_of_fold(model, X, y, groups, folds, compute_class_scores)[0], before[0], atol=1e-7)


def test_dcv_fit_does_not_modify_input():
    X, y = make_samples(30, 50, 2)
    original = X.copy()
    DCV(route="gram").fit(X, y)
    DCV(route="covariance").fit(X, y)
    assert_array_equal(X, original)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d", "n_classes", "alpha"), [(900, 1500, 4, 0.08), (900, 600, 2, 0.3)])
def test_dcv_lanczos_approximates_exact_solver(n, d, n_classes, alpha, monkeypatch):
    X, y = make_samples(n, d, n_classes, np.float32)
    exact = DCV(alpha).fit(X, y)
    monkeypatch.setattr("fastcxr.reduction.dcv._MAX_EXACT_DIMENSION", 100)
    assert_allclose(DCV(alpha, route="gram").fit(X, y).components_, exact.components_, atol=1e-4)
    monkeypatch.setattr("fastcxr.linalg.scatter._apply_leading_eigenpairs", None)
    dcv = DCV(alpha).fit(X, y)
    assert np.linalg.svd(dcv.components_ @ exact.components_.T)[1].min() > 0.97
    assert dcv.n_removed_ == pytest.approx(exact.n_removed_, rel=0.1)  # an estimate from three random probes
    [cached_samples] = share_fits(
        make_pipeline(DCV(alpha)), Samples(np.r_[X, X[:50] * 3]), np.r_[y, y[:50]], [np.arange(n)]
    )
    shared = DCV(alpha).fit_transform(cached_samples[:n], y)
    assert_allclose(shared, dcv.transform(X), atol=2e-3)


def test_dcv_lanczos_handles_duplicate_samples(monkeypatch):
    X, y = make_samples(12, 300, 2)
    exact = DCV().fit(X, y)
    monkeypatch.setattr("fastcxr.reduction.dcv._MAX_EXACT_DIMENSION", 100)
    assert (DCV().fit(np.tile(X, (20, 1)), np.tile(y, 20)).components_ @ exact.components_.T).item() > 0.97
