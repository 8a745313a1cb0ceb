"""Metrics agree with the output of `predict`, and cover calibration and false positives on normal images."""

import json

import cv2
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sklearn import metrics as sklearn_metrics

import fastcxr
from fastcxr.exceptions import InputError
from fastcxr.metrics.bootstrap import METRIC_RANGES, compute_metrics
from fastcxr.metrics.statistical_tests import compare_on_folds

RECIPE = fastcxr.make_recipe("hog-dcv", size=64, align="lungs", reducer="none", classifier="ridge")
UNALIGNED_RECIPE = fastcxr.make_recipe("hog-dcv", size=64, reducer="none", classifier="ridge")
UNSURE_COUNT = 6


@pytest.fixture(scope="module")
def rows(study, tmp_path_factory):
    """The phantoms' findings, with noise in place of the first test images."""
    table = pd.read_csv(study.with_name("findings.csv"))
    table["path"] = [str(study.parent / path) for path in table.path]
    directory, rng = tmp_path_factory.mktemp("unsure"), np.random.default_rng(0)
    for index in table.index[table.split == "test"][::2][:UNSURE_COUNT]:
        table.loc[index, "path"] = str(directory / f"{index}.png")
        cv2.imwrite(table.path[index], rng.integers(256, size=(200, 200), dtype=np.uint8))
    table.to_csv(directory / "findings.csv", index=False)
    return directory / "findings.csv"


def load_split(rows, split):
    return fastcxr.load_dataset(rows, where=f"split == {split}")


def score_probabilities(y_true, probabilities, resamples):
    indices = np.arange(len(y_true))
    scores, y_pred = np.c_[1 - probabilities, probabilities], (probabilities > 0.4).astype(int)
    return compute_metrics(y_true.astype(int), y_pred, scores, indices, 0 * indices, 1, resamples=resamples)[0]


def test_compute_metrics_matches_reference_npv_brier_and_calibration_slope(rng):
    probabilities = expit(2 * rng.standard_normal(2000) - 1)
    y_true = rng.random(2000) < expit(0.6 * logit(probabilities) + 0.3)
    estimates = score_probabilities(y_true, probabilities, 2000)
    reference = sm.Logit(y_true, sm.add_constant(logit(probabilities))).fit(disp=False)
    slope = estimates["calibration_slope"]
    assert slope["value"] == pytest.approx(reference.params[1])
    assert [slope["low"], slope["high"]] == pytest.approx(reference.conf_int()[1], abs=0.01)
    assert estimates["npv"]["value"] == pytest.approx(1 - y_true[probabilities <= 0.4].mean())
    errors = (probabilities - y_true) ** 2
    margin = 1.96 * errors.std() / np.sqrt(2000)
    assert estimates["brier"]["value"] == pytest.approx(sklearn_metrics.brier_score_loss(y_true, probabilities))
    expected_interval = errors.mean() + np.array([-margin, margin])
    assert [estimates["brier"]["low"], estimates["brier"]["high"]] == pytest.approx(expected_interval, abs=0.002)


def test_compute_metrics_has_no_calibration_slope_for_separated_classes():
    estimates = score_probabilities(np.arange(10) > 4, np.linspace(0.1, 0.9, 10), 100)
    assert estimates["calibration_slope"] == {"value": None, "low": None, "high": None}


def test_compute_metrics_counts_withheld_images_as_incorrect(rng):
    y_true, probabilities = rng.integers(3, size=300), rng.dirichlet(np.ones(3), 300)
    withheld, indices = rng.random(300) < 0.2, np.arange(300)
    y_pred = np.where(withheld, -1, probabilities.argmax(axis=1))
    probabilities[withheld] = np.nan
    overall, by_class = compute_metrics(
        y_true, y_pred, probabilities, indices, 0 * indices, resamples=50, withheld=withheld
    )
    is_first, answered = y_true == 0, ~withheld
    expected = {
        "sensitivity": np.mean(y_pred[is_first] == 0),
        "specificity": np.mean(y_pred[~is_first] > 0),
        "precision": is_first[y_pred == 0].mean(),
        "npv": (~is_first)[y_pred > 0].mean(),
        "f1": sklearn_metrics.f1_score(is_first, y_pred == 0),
        "mcc": sklearn_metrics.matthews_corrcoef(is_first[answered], y_pred[answered] == 0),
        "auc": sklearn_metrics.roc_auc_score(is_first[answered], probabilities[answered, 0]),
        "brier": sklearn_metrics.brier_score_loss(is_first[answered], probabilities[answered, 0]),
    }
    assert {name: by_class[0][name]["value"] for name in expected} == pytest.approx(expected)
    assert overall["accuracy"]["value"] == pytest.approx(np.mean(y_true == y_pred))


@pytest.mark.slow
@pytest.mark.parametrize("answer_unsure", [False, True])
@pytest.mark.parametrize("task", [{"positive": "opacity"}, {"findings": "all"}, {"score_column": "severity"}])
def test_score_and_evaluate_agree_with_predict(rows, task, answer_unsure):
    test_set, options = load_split(rows, "test"), {"answer_unsure": answer_unsure, "baselines": False}
    model = fastcxr.train(load_split(rows, "train"), RECIPE, **task)
    predictions = fastcxr.predict(model, test_set, answer_unsure=answer_unsure)
    assert predictions.unsure.sum() == UNSURE_COUNT
    has_opacity = test_set.rows.label.str.contains("opacity").to_numpy()
    evaluated = fastcxr.evaluate(rows, RECIPE, test_where="split == test", **task, **options)
    for result in (fastcxr.score(model, test_set, **options), evaluated):
        record = json.loads(json.dumps(result.to_dict(), allow_nan=False))
        assert record["withheld"]["images"] == (0 if answer_unsure else UNSURE_COUNT)
        if "score_column" in task:
            errors = (predictions.prediction - test_set.rows.severity.astype(float).to_numpy()).abs()
            assert result.metrics["mae"]["value"] == pytest.approx(errors.mean(), abs=0.01)
            continue
        assert [row["prediction"] for row in record["rows"]] == predictions.prediction.tolist()
        sensitivity = predictions.prediction.str.contains("opacity")[has_opacity].mean()
        assert result.per_class["opacity"]["sensitivity"]["value"] == pytest.approx(sensitivity)
        assert record["withheld"]["by_class"]["opacity"] == predictions.p_opacity[has_opacity].isna().sum()


@pytest.mark.slow
def test_compare_withholds_rejected_views_for_every_method(rows):
    recipes = {"unaligned": UNALIGNED_RECIPE, "aligned": RECIPE}
    comparison = fastcxr.compare(rows, recipes, positive="opacity", folds=3, baselines=False)
    assert [result.withheld["images"] for result in comparison.results.values()] == [UNSURE_COUNT] * 2


@pytest.mark.slow
@pytest.mark.parametrize("task", [("--positive", "opacity"), ("--findings", "all"), ("--score-column", "severity")])
def test_evaluate_prints_and_reports_withheld_count(run, rows, tmp_path, task):
    command = (
        "evaluate",
        rows,
        *task,
        "--recipe",
        "hog-dcv",
        "--align",
        "lungs",
        "--set",
        "size=64",
        "--folds",
        3,
        "--no-baselines",
    )
    output = run(*command, "--details", "--report", tmp_path / "report.html").stdout
    for text in (output, (tmp_path / "report.html").read_text("utf-8")):
        assert f"Withheld as unsure: {UNSURE_COUNT} of" in " ".join(text.split())
        assert ("Brier" in text) == ("NPV" in text) == (task[0] != "--score-column")
    assert "Withheld" not in run(*command, "--answer-unsure").stdout


@pytest.mark.slow
def test_score_rejects_a_set_that_is_all_withheld(rows):
    model = fastcxr.train(load_split(rows, "train"), RECIPE, positive="opacity")
    test_set = load_split(rows, "test")
    with pytest.raises(InputError):
        fastcxr.score(model, test_set.take(np.flatnonzero(fastcxr.predict(model, test_set).unsure)))


@pytest.mark.slow
def test_evaluate_counts_findings_on_normal_images(study):
    table, options = study.with_name("findings.csv"), {"findings": "all", "folds": 3, "baselines": False}
    result = fastcxr.evaluate(table, UNALIGNED_RECIPE, **options)
    record = result.to_dict()
    held_out, counts = pd.DataFrame(record["rows"]), record["finding_counts"]
    on_normal = held_out.prediction[held_out.label == "No Finding"]
    assert counts["false_positive_rate"]["value"] == pytest.approx((on_normal != "No Finding").mean())
    for key, column in (("predicted_findings", "prediction"), ("labelled_findings", "label")):
        assert counts[key] == held_out[column].str.count("opacity|large heart").sum()
    assert result.finding_counts.assess_counts(True)[0][0] == "ok"
    indiscriminate = fastcxr.evaluate(table, UNALIGNED_RECIPE, threshold=1e-6, **options)
    [(severity, message)] = indiscriminate.finding_counts.assess_counts(False)
    assert (severity, message in indiscriminate.verdict[1]) == ("serious", True)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["mcc", "spearman", "calibration_slope"])
def test_compare_on_folds_keeps_differences_within_the_metric_range(rng, metric):
    scores = np.array([0.65, -0.65]) + 0.02 * rng.standard_normal((5, 2))
    difference = compare_on_folds(scores, METRIC_RANGES[metric])["pairs"][0]["difference"]
    assert 1 < difference["low"] < difference["value"] < difference["high"] < 2


def test_compare_on_folds_clips_intervals_of_means():
    means = compare_on_folds(np.array([[1, 0], [1, 0.4], [0.7, 0]]), METRIC_RANGES["auc"])["means"]
    assert (means[0]["high"], means[1]["low"]) == (1, 0)


@pytest.mark.slow
def test_compare_prefers_the_lower_brier_score(study):
    recipes = {"coarse": fastcxr.make_recipe("hog-dcv", size=32), "fine": UNALIGNED_RECIPE}
    comparison = fastcxr.compare(study, recipes, metric="brier", folds=3, baselines=False)
    assert comparison.best == list(recipes)[comparison.fold_scores.mean(axis=0).argmin()]
