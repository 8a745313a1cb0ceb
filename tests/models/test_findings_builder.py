"""The weighted calibration in scripts/chest_training/findings.py."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from repository_paths import REPOSITORY_ROOT
from scipy.special import expit

import fastcxr
from fastcxr.models.thresholds import ThresholdRule


@pytest.fixture
def builder(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "scripts")
    return importlib.import_module("chest_training.findings")


def test_calibrate_findings_corrects_an_enriched_sample_to_the_true_prevalences(builder, rng):
    def draw_samples(prevalences, count):
        y_true = (rng.random((count, 2)) < prevalences).astype(np.int8)
        return 1.2 * y_true + rng.standard_normal((count, 2)), y_true

    prevalences = [0.1, 0.03]
    model = fastcxr.CalibratedFindings(fastcxr.LinearRidge()).fit(*draw_samples([0.5, 0.5], 200))
    X, y_true = draw_samples([0.4, 0.2], 3000)
    weights = builder.rake_weights(np.ones(len(X)), y_true == 1, prevalences)

    builder.calibrate_findings(model, X, y_true, weights, ThresholdRule(match_prevalence=True))

    probabilities = model.predict_proba(draw_samples(prevalences, 20_000)[0])
    assert_allclose(probabilities.mean(axis=0), prevalences, rtol=0.1)
    assert_allclose((probabilities > model.thresholds_).mean(axis=0), prevalences, rtol=0.25)


def test_fit_gains_shrinks_a_rare_finding_to_the_shared_gain(builder, rng):
    log_odds = rng.standard_normal((2000, 4))
    y_true = (rng.random(log_odds.shape) < expit(0.5 * log_odds)).astype(np.int8)
    y_true[:, 3] = log_odds[:, 3] >= np.sort(log_odds[:, 3])[-3]  # separable, so its unpenalised gain is infinite

    gains, _ = builder.fit_gains(log_odds, y_true, np.full(2000, 1 / 2000))

    assert_allclose(gains, 0.5, atol=0.3)
