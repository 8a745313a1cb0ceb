"""Verdicts on decision thresholds, for both multiclass and multilabel tasks."""

from collections.abc import Sequence
from statistics import fmean

from fastcxr._utils.messages import format_truncated_list
from fastcxr._utils.severity import Severity, Verdict
from fastcxr.metrics.bootstrap import Estimate, Estimates
from fastcxr.models.thresholds import ThresholdRule
from fastcxr.tasks.base import MetricsByName

_SERIOUS_FALSE_POSITIVE_RATE = 0.8
_EXTERNAL_HINT = " The threshold does not generalise to the external test set."


def assess_false_positive_rates(metrics_by_name: MetricsByName, is_external: bool) -> list[Verdict]:
    """Return a verdict if a false-positive rate is 0.8 or more. Both of its rates exclude withheld images."""
    for name, class_metrics in metrics_by_name.items():
        false_positive_rate = class_metrics["false_positive_rate"] or 0
        if false_positive_rate >= _SERIOUS_FALSE_POSITIVE_RATE:
            true_positive_rate = class_metrics["true_positive_rate"] or 0
            message = (
                f"The model predicts {name!r} for {false_positive_rate:.0%} of the negative images and "
                f"{true_positive_rate:.0%} of the positive images, not counting withheld images."
                f"{_EXTERNAL_HINT if is_external else ''}"
            )
            return [(Severity.SERIOUS, message)]
    return []


def assess_target(
    metrics: Estimates, rule: ThresholdRule, is_external: bool, findings: Sequence[str] = ()
) -> list[Verdict]:
    """Return a verdict if `metrics` miss the target of `rule`. `findings` names any subset that `metrics` cover."""
    scope = f" for {format_truncated_list(findings, 30)}" if findings else ""
    hint = _EXTERNAL_HINT if is_external else ""
    for metric, target in (("sensitivity", rule.sensitivity), ("specificity", rule.specificity)):
        estimate = metrics[metric]
        if target and estimate["value"] is not None and estimate["high"] < target:
            subject = f"The {metric} of {estimate['value']:.2f}{scope}"
            return [(Severity.WARNING, f"{subject} is significantly below its target of {target:g}.{hint}")]
    return []


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean value and mean bounds of `estimates`. The interval is conservative: it assumes correlation 1."""
    return {key: fmean(estimate[key] for estimate in estimates) for key in ("value", "low", "high")}
