"""The verdicts on thresholds, normal images and baselines."""

import numpy as np
import pytest

from fastcxr.tasks.assessment import assess_false_positive_rates
from fastcxr.tasks.encoders.multilabel import MultilabelEncoder
from fastcxr.tasks.finding_counts import FindingCounts
from fastcxr.tasks.multilabel import MultilabelTask
from fastcxr.workflows.evaluation.verdict import format_baseline_comparison

ENCODER = MultilabelEncoder(names=("edema", "mass"))


def make_metrics(sensitivity):
    values = {"auc": 0.8, "sensitivity": sensitivity, "specificity": 0.7}
    estimates = {name: {"value": value, "low": value - 0.05, "high": value + 0.05} for name, value in values.items()}
    return estimates | {"false_positive_rate": 0.3, "true_positive_rate": sensitivity}


def format_verdicts(task, edema_sensitivity, is_pretrained=True):
    by_name = {"edema": make_metrics(edema_sensitivity), "mass": make_metrics(0.1)}
    verdicts = task.assess_predictions(make_metrics((edema_sensitivity + 0.1) / 2), by_name, True, is_pretrained)
    return " ".join(message for _, message in verdicts)


@pytest.mark.parametrize("exception", [{"retained_thresholds": ("mass",)}, {"threshold_override": {"mass": 0.5}}])
def test_assess_predictions_ignores_findings_without_the_target(exception):
    assert "below its target" in format_verdicts(MultilabelTask(ENCODER, sensitivity=0.9), 0.9)
    task = MultilabelTask(ENCODER, sensitivity=0.9, **exception)
    assert "below its target" not in format_verdicts(task, 0.9)
    assert "0.60 for edema is significantly below its target" in format_verdicts(task, 0.6)


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_assess_predictions_names_calibrate_for_a_trained_model(is_pretrained):
    assert ("Calibrate" in format_verdicts(MultilabelTask(ENCODER), 0.9, is_pretrained)) == is_pretrained


def test_assess_false_positive_rates_uses_answered_images():
    metrics = make_metrics(0.94) | {"false_positive_rate": 0.9, "true_positive_rate": 1.0}
    [(_, message)] = assess_false_positive_rates({"mass": metrics}, False)
    assert "100% of the positive" in message


@pytest.mark.parametrize(("withheld_count", "expected_rate"), [(1, 13 / 32), (33, None)])
def test_finding_counts_excludes_withheld_images(withheld_count, expected_rate):
    rows = np.arange(33)
    withheld = rows >= 33 - withheld_count
    y_pred = ((rows < 13) & ~withheld).astype(int)[:, None]
    counts = FindingCounts.from_predictions(0 * y_pred, y_pred, withheld, rows, 0 * rows, 0)
    assert (counts.normal_images, counts.normal_answered) == (33, 33 - withheld_count)
    assert counts.false_positive_rate["value"] == pytest.approx(expected_rate)
    assert ("19 of 32" in counts.format_summary()) == bool(expected_rate)
    assert ["13 of 32" in message for _, message in counts.assess_counts(False)] == [True] * bool(expected_rate)


@pytest.mark.parametrize(
    ("value", "expected"), [(0.97, "matched or exceeded"), (0.75, "matched or exceeded"), (0.7, "nearly matched")]
)
def test_format_baseline_comparison_states_the_relation(value, expected):
    assert format_baseline_comparison(0.75, {"border": value}).startswith(f"{expected} by the border")
