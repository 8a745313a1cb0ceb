"""Compares batched fits, which share a scatter or Gram matrix, with separate fits and with scikit-learn."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import simulated_gpu
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastcxr
from fastcxr import DCV, Calibrated, CalibratedFindings, CalibratedScore, LinearRidge, RidgeRegressor
from fastcxr.io.image.types import ImageRecord
from fastcxr.linalg import moments
from fastcxr.linalg.problems import LinearProblem
from fastcxr.model_selection.folds import fit_folds
from fastcxr.models.multilabel import assign_multilabel_folds
from fastcxr.store.reader import CorruptStoreError, FeatureStore
from fastcxr.store.writer import ChunkWriter, create_store


def make_samples(n_samples, n_features, dtype=np.float64, n_findings=3):
    rng = np.random.default_rng(n_samples + n_features)
    y_multilabel = (rng.random((n_samples, n_findings)) < np.linspace(0.15, 0.5, n_findings)).astype(np.int8)
    X = rng.standard_normal((n_samples, n_features)) * rng.uniform(
        0.5, 2, n_features
    ) + 0.3 * y_multilabel @ rng.standard_normal((n_findings, n_features))
    return (X + 20).astype(dtype), y_multilabel, np.arange(n_samples) // 2


def write_store(X, path):
    dataset = fastcxr.load_dataset([f"{row}.png" for row in range(len(X))], tags=False)
    create_store(path, dataset.to_store_manifest(), list(map(str, range(X.shape[1]))), {}, None)
    writer = ChunkWriter(store := FeatureStore(path))
    for index in range(store.n_chunks):
        chunk = X[store.get_chunk_slice(index)]
        writer.write(
            index, chunk, np.zeros((len(chunk), 980), np.float32), [ImageRecord("", "", "", 1, 1)] * len(chunk)
        )
    return fastcxr.open_features(path).features


def record_summed_row_counts(monkeypatch):
    row_counts, original = [], moments._sum_rows
    monkeypatch.setattr(
        moments, "_sum_rows", lambda X, rows, *args: row_counts.append(len(rows)) or original(X, rows, *args)
    )
    return row_counts


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 2e-5)])
@pytest.mark.parametrize(("n_samples", "n_features"), [(41, 90), (301, 37), (700, 259)])
def test_ridge_matches_scikit_learn(n_samples, n_features, dtype, tolerance):
    X, y_multilabel, _ = make_samples(n_samples, n_features, dtype)
    X[:, 3], classes = 7.1, y_multilabel.sum(axis=1)
    reference = make_pipeline(StandardScaler(), Ridge(2.0 * n_features))
    expected = reference.fit(X.astype(float), np.eye(4)[classes][:, np.unique(classes)]).predict(X.astype(float))
    assert_allclose(LinearRidge(2).fit(X, classes).decision_function(X), expected, atol=tolerance)
    expected = reference.fit(X.astype(float), classes + 1000).predict(X.astype(float))
    assert_allclose(RidgeRegressor(2).fit(X, classes + 1000).predict(X), expected, atol=10 * tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("head", [LinearRidge(), make_pipeline(DCV(0.3), LogisticRegression())], ids=["ridge", "dcv"])
@pytest.mark.parametrize(("n_samples", "n_features"), [(90, 200), (240, 30)])
def test_fit_folds_matches_separate_fit_per_finding(head, n_samples, n_features):
    X, y_multilabel, groups = make_samples(n_samples, n_features)
    model = CalibratedFindings(head)
    for fold in fit_folds(model, X, y_multilabel, groups, assign_multilabel_folds(y_multilabel, groups, 4, 0)):
        refit = clone(model).fit(X[fold.train], y_multilabel[fold.train], groups[fold.train])
        assert_allclose(
            fold.model.predict_proba(fold.take_rows(fold.test)), refit.predict_proba(X[fold.test]), atol=1e-5
        )
        assert_allclose(fold.model.predict_proba(X[fold.test]), refit.predict_proba(X[fold.test]), atol=1e-5)
        for member, finding_labels in zip(fold.model.members_, y_multilabel.T, strict=True):
            separate_fit = clone(head).fit(X[fold.train], finding_labels[fold.train])
            assert_allclose(member.estimator_.decision_function(X), separate_fit.decision_function(X), atol=1e-5)


def test_fit_folds_sums_each_row_once(monkeypatch):
    monkeypatch.setattr("fastcxr.model_selection.folds._MAX_ROWS_FOR_SEPARATE_INNER_FOLDS", 100)
    monkeypatch.setattr(moments, "_MIN_CACHE_BYTES", 0)  # forces the sums to spill to disk
    (X, y_multilabel, groups), row_counts, product_cache = (
        make_samples(600, 20),
        record_summed_row_counts(monkeypatch),
        {},
    )
    folds = assign_multilabel_folds(y_multilabel, groups, 10, 0)
    for penalty in (1, 10):
        for fold in fit_folds(CalibratedFindings(LinearRidge(penalty)), X, y_multilabel, groups, folds, product_cache):
            separate_fit = LinearRidge(penalty).fit(X[fold.train], y_multilabel[fold.train, 2])
            row_counts.pop()
            assert_allclose(fold.model.members_[2].estimator_.coef_, separate_fit.coef_, atol=1e-10)
    assert sum(row_counts) == len(X)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("model", [CalibratedFindings(LinearRidge()), CalibratedScore(RidgeRegressor())], ids=type)
def test_fit_folds_excludes_test_rows_from_weights_and_calibration(model, large, monkeypatch):
    monkeypatch.setattr("fastcxr.model_selection.folds._MAX_ROWS_FOR_SEPARATE_INNER_FOLDS", 100 if large else 1000)
    X, y_multilabel, groups = make_samples(400, 12)
    y, folds, probe = (
        y_multilabel if isinstance(model, CalibratedFindings) else y_multilabel.sum(axis=1) * 1.0,
        groups % 5,
        X[:9].copy(),
    )

    def predict_with_first_fold():
        fitted = next(fit_folds(model, X, y, groups, folds)).model
        return getattr(fitted, "predict_proba", fitted.predict)(probe)

    before = predict_with_first_fold()
    X[folds == 0], y[folds == 0] = 3 * X[folds == 0] + 50, y[folds == 0][::-1]
    assert_allclose(predict_with_first_fold(), before, atol=1e-6)


@pytest.mark.parametrize(("n_samples", "n_features"), [(500, 700), (1500, 400)], ids=["gram", "scatter"])
def test_fit_many_lanczos_approximates_exact_solver(n_samples, n_features):
    X, y_multilabel, _ = make_samples(n_samples, n_features, np.float32)
    y_multilabel[:40, 1] = -1
    problems, rows = list(map(LinearProblem.from_binary_labels, y_multilabel.T)), [np.arange(n_samples) % 5 > 0]
    iterated, exact = (DCV(0.2, route=route).fit_many(X, problems, rows, {})[0] for route in ("auto", "covariance"))
    gram_fits = DCV(0.2, route="gram").fit_many(X, problems, rows, {})[0]
    for lanczos_fit, covariance_fit, gram_fit in zip(iterated, exact, gram_fits, strict=True):
        assert (lanczos_fit.state["iterated_"], covariance_fit.state["iterated_"]) == (True, False)
        assert (lanczos_fit.weights @ covariance_fit.weights.T).item() > 0.95
        assert_allclose(gram_fit.weights, covariance_fit.weights, atol=2e-3)


def test_fit_many_lanczos_matches_separate_fits(monkeypatch):
    monkeypatch.setattr("fastcxr.reduction.dcv._MAX_EXACT_DIMENSION", 100)
    X, y_multilabel, groups = make_samples(500, 700)
    problems, train_masks = (
        list(map(LinearProblem.from_binary_labels, y_multilabel.T))[:1],
        [groups % 5 != fold for fold in range(5)],
    )
    for train, (fit,) in zip(train_masks, DCV().fit_many(X, problems, train_masks, {}), strict=True):
        separate_fit = DCV().fit(X[train], y_multilabel[train, 0])
        assert separate_fit.iterated_
        assert_allclose(fit.weights, separate_fit.components_, atol=1e-6)
        assert_allclose(fit.state["common_vectors_"], separate_fit.common_vectors_, atol=1e-3)


@pytest.mark.parametrize("head", [LinearRidge(0.1), fastcxr.SVM()], ids=type)
def test_calibrated_findings_ignores_missing_labels(head):
    X, y_multilabel, groups = make_samples(400, 10)
    y_multilabel[:, 0] = np.where(X[:, 0] > 21, 1, np.where(X[:, 0] < 19, 0, -1))
    X = pd.DataFrame(X).add_prefix("x")
    model = CalibratedFindings(head).fit(X, np.where(y_multilabel < 0, np.nan, y_multilabel), groups)
    is_known = y_multilabel[:, 0] >= 0
    probabilities, labels = model.predict_proba(X)[is_known, 0], y_multilabel[is_known, 0]
    assert probabilities.mean() == pytest.approx(labels.mean(), abs=0.02)
    assert_array_equal(model.predict(X)[is_known, 0], labels)


@pytest.mark.parametrize("head", [LinearRidge(), fastcxr.SVM()], ids=type)
def test_calibrated_findings_returns_nan_only_for_single_patient_finding(head):
    X, y_multilabel, groups = make_samples(80, 10)
    y_multilabel[:, 1] = groups == 3
    probabilities = CalibratedFindings(head).fit(X, y_multilabel, groups).predict_proba(X)
    assert np.isnan(probabilities).all(axis=0).tolist() == np.isnan(probabilities).any(axis=0).tolist() == [0, 1, 0]


def test_assign_multilabel_folds_stratifies_rare_findings():
    rng = np.random.default_rng(0)
    groups = np.sort(rng.integers(0, 900, 3000))
    y_multilabel = (rng.random((900, 8)) < np.geomspace(0.02, 0.4, 8))[groups] & (rng.random((3000, 8)) < 0.9)
    folds = assign_multilabel_folds(y_multilabel, groups, 5, 0)
    assert min(np.bincount(folds[is_positive], minlength=5).min() for is_positive in y_multilabel.T) > 0
    assert np.ptp(np.bincount(folds)) < 30
    assert all(len(set(folds[groups == group])) == 1 for group in set(groups))


@pytest.mark.parametrize("step", [LinearRidge(), DCV()], ids=type)
@pytest.mark.parametrize(("n_samples", "n_features"), [(900, 40), (70, 2500)])
def test_fit_on_store_matches_fit_on_array(step, n_samples, n_features, tmp_path):
    X, y_multilabel, _ = make_samples(n_samples, n_features, np.float32)
    fits = [vars(clone(step).fit(matrix, y_multilabel[:, 2])) for matrix in (X, write_store(X, tmp_path / "store"))]
    assert_allclose(*(fit.get("coef_", fit.get("components_")) for fit in fits), atol=1e-5)


@pytest.mark.slow
def test_fit_on_store_bounds_peak_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("fastcxr.linalg.streaming._BLOCK_VALUES", 2**15)
    X, y_multilabel, groups = make_samples(12_000, 400, np.float32)
    matrix = write_store(X, tmp_path / "store")
    tracemalloc.start()
    Calibrated(LinearRidge()).fit(matrix, y_multilabel[:, 0], groups)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 3


def test_stored_matrix_revalidates_modified_chunk(tmp_path):
    X = make_samples(100, 8, np.float32)[0]
    matrix = write_store(X, tmp_path / "store")
    for _ in range(2):
        assert_array_equal(matrix[[99, 3, 4, 50], 2:5], X[[99, 3, 4, 50], 2:5])
    file = tmp_path / "store" / "features" / "c" / "0" / "0"
    (tmp_path / "other").write_bytes(b"\0\1" + file.read_bytes()[2:])
    (tmp_path / "other").replace(file)
    with pytest.raises(CorruptStoreError):
        matrix[3]


@pytest.mark.slow
@pytest.mark.parametrize("step", [LinearRidge(device="cuda"), DCV(device="cuda")], ids=type)
def test_compute_moments_on_gpu_matches_cpu(step, tmp_path, monkeypatch):
    simulated_gpu.load_cupy_backend("simulated", monkeypatch)
    X, y_multilabel, _ = make_samples(900, 40, np.float32)
    fits = [
        vars(estimator.fit(write_store(X, tmp_path / estimator.device), y_multilabel[:, 2]))
        for estimator in (clone(step), type(step)())
    ]
    assert_allclose(*(fit.get("coef_", fit.get("components_")) for fit in fits), atol=1e-5)


@pytest.mark.extras
@pytest.mark.compatibility
def test_compute_moments_on_dask_matches_local_fit(tmp_path):
    distributed = pytest.importorskip("distributed")
    X, y_multilabel, groups = make_samples(900, 40, np.float32)
    matrix = write_store(X, tmp_path / "store")
    cluster_options = {
        "n_workers": 4,
        "processes": False,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**cluster_options) as cluster:
        distributed_model = CalibratedFindings(LinearRidge(scheduler=cluster.scheduler_address)).fit(
            matrix, y_multilabel, groups
        )
        assert sum(worker.state.executed_count for worker in cluster.workers.values()) >= 6
    local_model = CalibratedFindings(LinearRidge()).fit(X, y_multilabel, groups)
    assert_allclose(distributed_model.predict_proba(matrix), local_model.predict_proba(X), atol=1e-4)
