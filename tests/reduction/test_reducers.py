import numpy as np
import pandas as pd
import pytest
from feature_matrices import make_samples
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA, KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import f_classif

import fastcxr
from fastcxr import DCV, MRMR, KernelDCV, Projection
from fastcxr.recipes.components import REDUCERS


def test_kernel_dcv_matches_linear_dcv_and_separates_rings():
    X, y = make_samples(60, 200, 3)
    assert_allclose(
        np.diff(KernelDCV(kernel="linear").fit_transform(X, y), axis=0),
        np.diff(DCV().fit_transform(X, y), axis=0),
        atol=1e-9,
    )
    rings = np.c_[np.cos(np.arange(40)), np.sin(np.arange(40))] * (1 + np.arange(40) % 2)[:, None]
    reduced = KernelDCV(0, gamma=3).fit_transform(rings, np.arange(40) % 2)
    assert np.ptp(reduced[::2]) < 1e-3 * np.ptp(reduced)


def test_projection_matches_scikit_learn():
    X, y = make_samples(80, 12, 3)
    for projection, reference in [
        (Projection(), PCA(0.95)),
        (Projection("lda"), LinearDiscriminantAnalysis()),
        (Projection("kernel-pca", n_components=4, gamma=0.03), KernelPCA(4, kernel="rbf", gamma=0.03)),
    ]:
        assert_allclose(*(model.fit(X[:60], y[:60]).transform(X[60:]) for model in (projection, reference)), atol=1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mrmr_matches_reference_implementation(dtype):
    X, y = make_samples(70, 600, 3, dtype)
    relevance, redundancy = f_classif(X.astype(float), y)[0], np.maximum(np.abs(np.corrcoef(X.T)), 0.001)
    expected = [relevance.argmax()]
    while len(expected) < 20:
        scores = relevance / redundancy[expected].mean(axis=0)
        scores[expected] = 0
        expected.append(scores.argmax())
    assert MRMR(20).fit(X, y).selected_.tolist() == expected
    assert MRMR(9).fit(np.c_[X[:, :2], np.full(70, 0.1)], y).get_support().tolist() == [True, True, False]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.extras
def test_mrmr_matches_mrmr_selection_package():
    mrmr = pytest.importorskip("mrmr")
    X, y = make_samples(70, 60, 2)
    assert MRMR(12).fit(X, y).selected_.tolist() == mrmr.mrmr_classif(
        pd.DataFrame(X), pd.Series(y), 12, n_jobs=1, show_progress=False
    )


@pytest.mark.slow
@pytest.mark.parametrize("reducer", REDUCERS)
def test_train_saves_model_with_each_named_reducer(run, study, tmp_path, reducer):
    run(
        "train",
        study,
        "--features",
        "lbp,radiomics",
        "--reducer",
        reducer,
        "--set",
        "size=64",
        "-o",
        tmp_path / "model",
    )
    model = fastcxr.train(study, fastcxr.make_recipe(features="lbp,radiomics", reducer=reducer, size=64))
    paths = fastcxr.load_dataset(study).paths[:5]
    assert_allclose(fastcxr.load_model(tmp_path / "model").predict_proba(paths), model.predict_proba(paths), atol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "alpha", "tolerance"), [("f8", 0.08, 1e-9), ("f8", 0, 1e-8), ("f4", 0.08, 1e-4), ("f4", 0, 1e-6)]
)
def test_partial_fit_and_forget_match_refit_in_any_order(dtype, alpha, tolerance, rng, tmp_path):
    X, y = make_samples(120, 300, 4, dtype)
    X[5], y[5], names = X[6], y[6], np.array(list("dbca"))
    is_fitted = (y < 2) & (np.arange(120) < 50)
    dcv = DCV(alpha, keep_state=True).fit(X[is_fitted], names[y[is_fitted]])
    for step in range(24):
        is_adding = step % 3 < 2
        rows = (
            np.flatnonzero(is_fitted & (y == 1))
            if step == 20
            else rng.permutation(np.flatnonzero(is_fitted != is_adding))[: 1 + step % 7]
        )
        (dcv.partial_fit if is_adding else dcv.forget)(X[rows], names[y[rows]])
        is_fitted[rows] = is_adding
        refit = DCV(alpha).fit(X[is_fitted], names[y[is_fitted]])
        assert_array_equal(dcv.classes_, refit.classes_)
        assert_allclose(dcv.components_, refit.components_, atol=tolerance)
        assert_allclose(dcv.common_vectors_, refit.common_vectors_, atol=300 * tolerance)
        if step == 10:
            fastcxr.save_model(dcv, tmp_path / "model")
            dcv = fastcxr.load_model(tmp_path / "model")


def test_partial_fit_handles_more_samples_than_features():
    X, y = make_samples(900, 30, 3)
    dcv = DCV().partial_fit(X[y == 0][:9], y[y == 0][:9]).partial_fit(X, y).forget(X[y == 0][:9], y[y == 0][:9])
    assert len(dcv.get_state().scatter) == 30
    assert_allclose(dcv.components_, DCV().fit(X, y).components_, atol=1e-9)


def test_partial_fit_with_state_rank_bounds_size_and_error(rng):
    y = np.arange(300) % 2
    X = rng.standard_normal((300, 400)) / (1 + np.arange(400)) + 0.05 * y[:, None] * rng.standard_normal(400)
    dcv = DCV(state_rank=40)
    for rows in np.split(np.arange(300), 30):
        dcv.partial_fit(X[rows], y[rows])
    assert len(dcv.get_state().scatter) <= 52
    assert 0.999 < (dcv.components_ @ DCV().fit(X, y).components_.T).item() < 1 - 1e-12


def test_forget_requires_state_and_preserves_it_on_error():
    X, y = make_samples(30, 50, 2)
    with pytest.raises(AttributeError, match="keep_state=True"):
        DCV().fit(X, y).forget(X, y)
    assert not hasattr(DCV().fit(X, y), "partial_fit")
    dcv = DCV(keep_state=True).fit(X, y)
    before = dcv.get_state().scatter.copy()
    for labels, message in [(y * 0, "class '0'"), (y, "2 classes")]:
        with pytest.raises(ValueError, match=message):
            dcv.forget(X, labels)
    assert_array_equal(dcv.get_state().scatter, before)


@pytest.mark.slow
def test_train_update_matches_training_on_all_rows(run, study, tmp_path):
    rows = pd.read_csv(study).assign(path=fastcxr.load_dataset(study).paths)
    rows.loc[(rows.index >= 45) & (rows.label == "clear"), "label"] = "a new class"
    for name, subset in {"old": rows[:40], "new": rows[40:], "all": rows}.items():
        subset.to_csv(tmp_path / f"{name}.csv", index=False)
    size_options, probabilities = ("--set", "size=96"), {}
    run("train", tmp_path / "old.csv", "--recipe", "hog-dcv", *size_options, "--updatable", "-o", tmp_path / "old")
    run("train", tmp_path / "new.csv", "--update", tmp_path / "old", "-o", tmp_path / "updated")
    run("train", tmp_path / "new.csv", "--update", tmp_path / "updated", "--forget", "-o", tmp_path / "back")
    run("train", tmp_path / "all.csv", "--recipe", "hog-dcv", *size_options, "-o", tmp_path / "all")
    for name in ("old", "updated", "back", "all"):
        probabilities[name] = fastcxr.load_model(tmp_path / name).predict_proba(
            [fastcxr.draw_phantom(500 + i, 0, i % 2) for i in range(6)]
        )
    assert_allclose(probabilities["updated"], probabilities["all"], atol=5e-3)
    assert_allclose(probabilities["back"], probabilities["old"], atol=5e-3)
    for model, extra, message in [
        ("all", [], "--updatable"),
        ("updated", [], "already trained on all"),
        ("old", ["--forget"], "cannot be removed"),
        ("old", size_options, "recipe"),
    ]:
        assert (
            message
            in run(
                "train", tmp_path / "new.csv", "--update", tmp_path / model, *extra, "-o", tmp_path / "x", status=2
            ).stderr
        )
