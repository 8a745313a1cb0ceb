"""The decision rule of a task, and its sentence in the methods section."""

from types import SimpleNamespace

import numpy as np
import pytest

from fastcxr.report.task_presenters import get_presenter
from fastcxr.tasks.decision_rule import DecisionMethod
from fastcxr.tasks.encoders.multilabel import MultilabelEncoder
from fastcxr.tasks.multilabel import MultilabelTask

ENCODER = MultilabelEncoder(names=("edema", "mass"))
HEAD = [SimpleNamespace(thresholds_=np.array([0.1, 0.2]), primary_thresholds_=np.array([0.3, 0.4]))]


@pytest.mark.parametrize(
    ("threshold", "method", "overrides", "default_override"),
    [
        (None, DecisionMethod.FITTED_THRESHOLDS, {}, None),
        (0.3, DecisionMethod.FIXED_THRESHOLD, {}, None),
        ({"mass": 0.6}, DecisionMethod.FITTED_THRESHOLDS, {"mass": 0.6}, None),
        ({"mass": 0.6, "all": 0.3}, DecisionMethod.FITTED_THRESHOLDS, {"mass": 0.6}, 0.3),
    ],
)
def test_get_decision_rule_applies_threshold_override(threshold, method, overrides, default_override):
    rule = MultilabelTask(ENCODER, threshold_override=threshold).get_decision_rule(HEAD)
    assert (rule.method, rule.overrides, rule.default_override) == (method, overrides, default_override)


@pytest.mark.parametrize("is_recalibrated", [False, True])
def test_format_decision_method_names_the_calibration_samples(is_recalibrated):
    sentence = get_presenter(MultilabelTask(ENCODER, is_recalibrated=is_recalibrated)).format_decision_method(HEAD)
    assert ("local images" in sentence, "inner folds" in sentence) == (is_recalibrated, not is_recalibrated)
