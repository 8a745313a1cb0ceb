import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime
from scipy.special import expit, rel_entr
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import normalized_mutual_info_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neural_network import MLPClassifier

import fastcxr
from fastcxr import CFS, Anomaly, Network, SparseAutoencoder
from fastcxr._utils import messages as _messages
from fastcxr.linalg.lbfgs import minimize_lbfgs
from fastcxr.models import recurrent
from fastcxr.reduction.autoencoder import AutoencoderLoss
from fastcxr.reduction.cfs import compute_symmetric_uncertainty


def test_autoencoder_loss_and_gradient_match_reference(rng, monkeypatch):
    monkeypatch.setattr("fastcxr.reduction.autoencoder._BLOCK_VALUES", 10)
    X = rng.random((9, 5))
    loss = AutoencoderLoss(X, 4, 0.03, 0.7, 0.1)
    point, gradient = rng.standard_normal(loss.size), np.empty(loss.size)

    def compute_reference_loss(point):
        encoder, decoder = loss.unpack_weights(point)
        codes = expit(X @ encoder[:-1] + encoder[-1])
        error = np.square(X - expit(codes @ decoder[:-1] + decoder[-1])).sum(axis=1).mean()
        divergence = (rel_entr(0.1, codes.mean(axis=0)) + rel_entr(0.9, 1 - codes.mean(axis=0))).sum()
        return (
            (error + 0.03 * (np.square(encoder[:-1]).sum() + np.square(decoder[:-1]).sum()) + 0.7 * divergence) * 9 / 2
        )

    assert loss(point, gradient) == pytest.approx(compute_reference_loss(point))
    assert_allclose(gradient, approx_fprime(point, compute_reference_loss, 1e-7), atol=1e-5)


def test_minimize_lbfgs_converges_on_ill_conditioned_quadratic():
    scales, point = np.logspace(0, 2, 50), np.ones(50)

    def compute_quadratic_loss(x, gradient):
        gradient[:] = scales * x
        return x @ gradient / 2

    losses = minimize_lbfgs(compute_quadratic_loss, point, 100)
    assert (np.diff(losses) < 0).all()
    assert np.abs(point).max() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sparse_autoencoder_fits_sparse_codes(dtype, rng):
    X = (rng.standard_normal((400, 3)) @ rng.standard_normal((3, 40)) + 7).astype(dtype)
    model = SparseAutoencoder(30, epochs=200).fit(X[:300])
    codes = model.transform(X[300:])
    assert codes.dtype == dtype
    assert codes.mean() == pytest.approx(0.05, abs=0.02)
    assert np.square(model.inverse_transform(codes) - X[300:]).mean() < 0.15 * X.var(axis=0).mean()
    assert_array_equal(SparseAutoencoder(30, epochs=200).fit(X[:300]).transform(X[300:]), codes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n_classes", [2, 3])
def test_network_matches_sklearn_mlp(n_classes, rng):
    X, y = rng.standard_normal((60, 5)), np.arange(60) % n_classes
    reference = MLPClassifier((10,), "tanh", solver="lbfgs", alpha=0.002 * 60 * 5**0.5, random_state=0).fit(X, y)
    assert_allclose(Network(penalty=0.002).fit(X, y).predict_proba(X), reference.predict_proba(X), atol=1e-9)


def test_cfs_excludes_noise_and_redundant_features(rng):
    y = np.arange(600) % 2
    first, second = y + rng.normal(0, 0.5, (2, 600))
    X = np.c_[rng.standard_normal((600, 20)), first, np.exp(first), second]
    assert sorted(CFS().fit(X, y).selected_) in ([20, 22], [21, 22])
    codes = rng.integers(3, size=(2, 600)) + y
    assert_allclose(compute_symmetric_uncertainty(codes, y), [normalized_mutual_info_score(row, y) for row in codes])


@pytest.mark.parametrize("positive", ["a", "z"])
def test_anomaly_fits_autoencoder_on_negatives_only(positive, rng):
    X, y = rng.standard_normal((400, 2)) @ rng.standard_normal((2, 20)), np.where(np.arange(400) < 100, positive, "m")
    X[:100] += 2 * rng.standard_normal((100, 20))
    model = Anomaly(positive, n_hidden=10).fit(X, y)
    assert (model.predict(X) == y).mean() > 0.9
    X[:100] *= 5
    assert_array_equal(Anomaly(positive, n_hidden=10).fit(X, y).autoencoder_.encoder_, model.autoencoder_.encoder_)


@pytest.mark.slow
def test_train_anomaly_recipe_scores_positives_higher(run, study, tmp_path):
    assert "--positive" in run("train", study, "--recipe", "anomaly", "-o", tmp_path / "model", status=2).stderr
    run("train", study, "--recipe", "anomaly", "--positive", "opacity", "-o", tmp_path / "model")
    model = fastcxr.load_model(tmp_path / "model")
    images = [fastcxr.draw_phantom(900 + index, 0, 2 * (index % 2), 200) for index in range(20)]
    probabilities = model.predict_proba(images)[:, 1]
    assert probabilities[1::2].mean() > probabilities[::2].mean() + 0.1


def test_gru_gradient_matches_finite_differences(rng):
    arguments = (rng.standard_normal((3, 7, 4)), np.arange(7) % 2, 2, 0.3)
    weights = rng.standard_normal(3 * 2 * 6 + 3)
    numeric = approx_fprime(weights, lambda w: recurrent.compute_loss_and_gradient(w, *arguments)[0], 1e-7)
    assert_allclose(recurrent.compute_loss_and_gradient(weights, *arguments)[1], numeric, atol=1e-5)


def test_evaluate_reports_missing_deep_extra(run, study, monkeypatch):
    monkeypatch.setattr(_messages, "find_spec", lambda name: None)
    assert "[deep]" in run("evaluate", study, "--recipe", "cnn-sae", status=2).stderr


def test_late_fusion_averages_balanced_kernel_ridges(rng):
    X, y = rng.standard_normal((40, 9)), np.arange(40) % 4 == 0
    weights, expected = np.where(y, 2, 2 / 3), 0
    for block in (X[:, :2], X[:, 2:]):
        kernel = rbf_kernel(block, gamma=1 / (4 * block.var(axis=0).sum())) + 1
        expected += KernelRidge(alpha=0.3, kernel="precomputed").fit(kernel, 2 * y - 1, weights).predict(kernel) / 2
    assert_allclose(fastcxr.LateFusion((2, 7)).fit(X, y).decision_function(X), expected)


def test_train_sets_one_fusion_block_per_feature_type(study):
    model = fastcxr.train(study, fastcxr.make_recipe("fusion", features="lbp,bof", size=64, n_words=5))
    assert model[-1].estimator_[-1].blocks == (640, 5)
