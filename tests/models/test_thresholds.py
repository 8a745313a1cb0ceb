"""Threshold rules, and user-specified threshold overrides."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import fastcxr
from fastcxr._utils.registration import SAVED_STATES, SavedState
from fastcxr.exceptions import ParameterError
from fastcxr.models.thresholds import ThresholdRule

RECIPE = fastcxr.make_recipe("hog-dcv", size=64, reducer="none", classifier="ridge")
RECIPE_OPTIONS = ("--recipe", "hog-dcv", "--set", "size=64", "--reducer", "none", "--classifier", "ridge")


@pytest.fixture(scope="module")
def table(study):
    return study.with_name("findings.csv")


@pytest.fixture(scope="module")
def findings_model(table):
    return fastcxr.train(fastcxr.load_dataset(table, where="split == train"), RECIPE, findings="all")


def simulate_findings(rng, row_count):
    y_true = rng.random((row_count, 3)) < [0.03, 0.1, 0.3]
    return np.c_[y_true + rng.standard_normal(y_true.shape), rng.standard_normal((row_count, 5))], y_true


def test_calibrated_findings_predicts_each_finding_as_often_as_it_occurs(rng):
    model = fastcxr.CalibratedFindings(fastcxr.LinearRidge()).fit(*simulate_findings(rng, 4000))
    X, y_true = simulate_findings(rng, 20_000)
    y_pred = model.predict(X)
    ratios = y_pred.mean(axis=0) / y_true.mean(axis=0)
    assert ((ratios > 0.5) & (ratios < 1.3)).all()
    assert y_pred[~y_true.any(axis=1)].any(axis=1).mean() < 0.2


def test_apply_thresholds_requires_one_primary_finding(rng):
    model = fastcxr.CalibratedFindings(fastcxr.LinearRidge()).fit(*simulate_findings(rng, 2000))
    marginal = (model.thresholds_[0] + model.primary_thresholds_[0]) / 2
    probabilities = np.array([[marginal, 0, 0], [marginal, 0, 0.99], [0.51, 0, 0]])
    assert model.apply_thresholds(probabilities).astype(int).tolist() == [[0, 0, 0], [1, 0, 1], [1, 0, 0]]
    assert model.apply_thresholds(probabilities, np.array([model.thresholds_[0], np.nan, np.nan]))[:, 0].all()


def test_calibrated_findings_keeps_every_separable_finding(rng):
    X, y_true = simulate_findings(rng, 1000)
    X[:, :3] += 20 * y_true
    assert_array_equal(fastcxr.CalibratedFindings(fastcxr.LinearRidge()).fit(X, y_true).predict(X), y_true)


def test_fit_threshold_does_not_split_tied_probabilities():
    probabilities, is_positive = np.r_[0.9, 0.8, np.full(18, 0.1)], np.arange(20) < 3
    threshold = ThresholdRule(match_prevalence=True).fit_threshold(probabilities, is_positive)
    assert (probabilities > threshold).sum() == 2


@pytest.mark.parametrize("specificity", [0.5, 0.9])
def test_fit_threshold_meets_target_specificity_on_new_negatives(rng, specificity):
    is_positive, rule = np.arange(39) < 20, ThresholdRule(specificity=specificity)
    thresholds = [rule.fit_threshold(rng.random(39), is_positive) for _ in range(2000)]
    assert np.mean(thresholds) == pytest.approx(specificity, abs=0.01)  # of a uniform score, this is the specificity


def test_calibrate_scores_refits_probabilities_and_thresholds(rng):
    X, y_true = simulate_findings(rng, 600)
    model = fastcxr.Calibrated(fastcxr.LinearRidge()).fit(X, y_true[:, 2])
    X_shifted, y_shifted = simulate_findings(rng, 600)
    X_shifted[:, 2] += 3
    scores = model.estimator_.decision_function(X_shifted)
    model.calibrate_scores(np.c_[-scores, scores] / 2, y_shifted[:, 2].astype(int), np.empty((600, 0)))
    model.set_thresholds(ThresholdRule(match_prevalence=True))
    assert model.predict_proba(X_shifted)[:, 1].mean() == pytest.approx(y_shifted[:, 2].mean(), abs=0.01)
    assert model.predict(X_shifted).sum() == y_shifted[:, 2].sum()


def test_load_model_keeps_thresholds_of_version_1(rng, tmp_path, monkeypatch):
    X, y_true = simulate_findings(rng, 300)
    model = fastcxr.CalibratedFindings(fastcxr.LinearRidge()).fit(X, y_true)
    model.set_thresholds(ThresholdRule())
    with monkeypatch.context() as patch:
        patch.setitem(SAVED_STATES, fastcxr.CalibratedFindings, SavedState(("encoder_", "members_"), 1, {}))
        fastcxr.save_model(model, tmp_path / "model")
    loaded = fastcxr.load_model(tmp_path / "model")
    assert loaded.primary_thresholds_ is None
    assert_array_equal(loaded.thresholds_, model.thresholds_)
    assert_allclose(loaded.thresholds_, expit(loaded.decision_function(X)).mean(axis=0), atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("task", [("--positive", "opacity"), ("--findings", "all")])
def test_evaluate_reports_target_specificity(run, table, tmp_path, task):
    options = (*RECIPE_OPTIONS, "--folds", 3, "--no-baselines", "--json", tmp_path / "a.json", "--overwrite")
    specificities = []
    for specificity in (0.3, 0.95):
        run("evaluate", table, "--recipe", "hog-dcv", *task, *options, "--target-specificity", specificity)
        point = json.loads((tmp_path / "a.json").read_text())["operating_point"]
        assert point["target_specificity"] == specificity
        specificities.append(point["specificity"]["value"])
    assert specificities[0] < 0.6 < 0.8 < specificities[1]


@pytest.mark.slow
def test_update_replaces_target_sensitivity_with_target_specificity(study):
    dataset, recipe = fastcxr.load_dataset(study), fastcxr.make_recipe("hog-dcv", size=64)
    first = fastcxr.train(dataset.take(range(30)), recipe, positive="opacity", updatable=True, target_sensitivity=0.9)
    updated = fastcxr.update(first, dataset.take(range(30, len(dataset))), target_specificity=0.9)
    expected = fastcxr.train(dataset, recipe, positive="opacity", target_specificity=0.9)
    assert (updated.training_["target_sensitivity"], updated.training_["target_specificity"]) == (None, 0.9)
    assert_allclose(updated[-1].thresholds_, expected[-1].thresholds_, atol=2e-3)


@pytest.mark.parametrize(
    "parameters",
    [
        {"positive": "opacity", "target_sensitivity": 0.9, "target_specificity": 0.9},
        {"positive": "opacity", "target_specificity": 0.9, "threshold": 0.5},
        {"target_specificity": 0.9},
        {"positive": "opacity", "threshold": {"clear": 0.5}},
        {"findings": "all", "threshold": {"hernia": 0.5}},
        {"findings": "all", "threshold": {"opacity": 1}},
        {"findings": "all", "threshold": {"opacity": 0.2, "Opacity": 0.3}},
    ],
)
def test_evaluate_rejects_invalid_thresholds(table, parameters):
    with pytest.raises(ParameterError):
        fastcxr.evaluate(table, RECIPE, **parameters)


@pytest.mark.slow
def test_predict_score_and_evaluate_take_a_threshold_per_finding(findings_model, table):
    test_set, threshold = fastcxr.load_dataset(table, where="split == test"), {"Opacity": 0.01}
    stored = findings_model[-1].thresholds_[0]
    predictions = fastcxr.predict(findings_model, test_set, threshold=threshold)
    assert_array_equal(predictions.prediction.str.contains("opacity"), predictions.p_opacity > 0.01)
    assert_array_equal(predictions.prediction.str.contains("large heart"), predictions["p_large heart"] > stored)
    options = {"threshold": threshold, "baselines": False}
    scored = fastcxr.score(findings_model, test_set, **options)
    evaluated = fastcxr.evaluate(table, RECIPE, findings="all", test_where="split == test", **options)
    for result in (scored, evaluated):
        assert [row["threshold"] for row in result.per_class.values()] == pytest.approx([stored, 0.01], abs=1e-3)
        assert [row[3] for row in result.build_prediction_table()[1]] == predictions.prediction.tolist()


@pytest.mark.slow
def test_threshold_option_combines_a_default_with_named_findings(run, findings_model, table, tmp_path):
    fastcxr.save_model(findings_model, tmp_path / "model")
    command = ("predict", tmp_path / "model", table, "-o", tmp_path / "p.csv", "--overwrite")
    run(*command, "--threshold", "large heart=0.001", "--threshold", 0.9999)
    assert set(pd.read_csv(tmp_path / "p.csv").prediction) == {"large heart"}
    for value in ("opacity=high", "opacity=2", "=0.3", "nan", "hernia=0.3"):
        run(*command, "--threshold", value, status=2)
