"""Assesses the ranking metric and the thresholded predictions of an evaluation, and formats the verdict."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fastcxr._utils.messages import format_list, format_truncated_list
from fastcxr._utils.severity import Severity, Verdict
from fastcxr._utils.typing import Indices
from fastcxr.metrics.bootstrap import Estimate, Estimates
from fastcxr.models.shift import ShiftResult
from fastcxr.models.training_record import TrainingRecord
from fastcxr.tables.values import normalize_category
from fastcxr.tasks.base import Task
from fastcxr.tasks.finding_counts import FindingCounts
from fastcxr.workflows.data.prepared_dataset import PreparedDataset
from fastcxr.workflows.data.shift_reference import format_shift_warning
from fastcxr.workflows.evaluation.baselines import DESCRIPTIONS, SERIOUS_MARGIN, is_above_chance
from fastcxr.workflows.evaluation.splits import Split
from fastcxr.workflows.evaluation.subgroups import get_standard_column

_MAX_UNUSABLE_FRACTION = 0.1
_MAX_UNSURE_FRACTION = 0.1


@dataclass(frozen=True)
class VerdictInputs:
    """The attributes of an `Evaluation` that its verdict depends on."""

    prepared: PreparedDataset
    split: Split
    test_rows: Indices
    unusable_test_count: int
    withheld: dict[str, Any]
    metrics: Estimates
    per_class: dict[str, dict[str, Any]]
    false_positive_rates: Mapping[str, float | None]
    true_positive_rates: Mapping[str, float | None]
    finding_counts: FindingCounts | None
    parts: dict[str, Estimate]
    image_ranking: Estimate
    image_ranking_by_class: dict[str, Estimate]
    baselines: dict[str, dict[str, Any]]
    close_baselines: list[str]
    matched_classes: dict[str, tuple[str, float]]
    is_pretrained: bool
    training: TrainingRecord | None
    training_baselines: dict[str, dict[str, Any]]
    shift: ShiftResult | None
    unchecked: str


def compute_verdict(result: VerdictInputs) -> Verdict:
    """Return the highest severity of all assessments, and their messages in order of decreasing severity."""
    task = result.prepared.task
    ranking_verdict = _assess_ranking(result)
    verdicts = [ranking_verdict]
    if ranking_verdict[0] != Severity.SERIOUS and (class_verdict := _assess_matched_classes(result)):
        verdicts = [class_verdict] if ranking_verdict[0] == Severity.OK else [ranking_verdict, class_verdict]

    by_class = {
        name: {
            **metrics,
            "false_positive_rate": result.false_positive_rates[name],
            "true_positive_rate": result.true_positive_rates[name],
        }
        for name, metrics in result.per_class.items()
    }
    verdicts += task.assess_predictions(result.metrics, by_class, result.split.external, result.is_pretrained)
    if result.finding_counts:
        is_default_rule = task.threshold_rule.match_prevalence and task.threshold_override is None
        verdicts += result.finding_counts.assess_counts(expects_equal_counts=is_default_rule)
    verdicts += _assess_training_site(task, result.training_baselines)
    verdicts += [(Severity.WARNING, message) for message in _iterate_data_warnings(result)]

    verdicts.sort(key=lambda verdict: -verdict[0].rank)
    return verdicts[0][0], " ".join(message for _, message in verdicts)


def _iterate_data_warnings(result: VerdictInputs) -> Iterator[str]:
    """Yield a message for each of: shift, unchecked overlap, harmful covariates, unusable rows and unsure images."""
    task, test_count = result.prepared.task, len(result.test_rows)
    if result.shift and result.shift.detected:
        yield format_shift_warning(result.shift, result.training)
    if result.unchecked:
        yield result.unchecked

    fused, image_lower_bound = result.metrics[task.ranking_metric], result.image_ranking["low"]
    if (
        result.parts
        and image_lower_bound is not None
        and (fused["value"] < image_lower_bound or fused["low"] <= task.chance_level < image_lower_bound)
    ):
        yield f"The covariates lower the {task.ranking_metric_name} to {fused['value']:.2f}. Check their values."

    expected_count = result.unusable_test_count + test_count
    if result.split.external and result.unusable_test_count > _MAX_UNUSABLE_FRACTION * expected_count:
        yield f"Only {test_count:,} of the {expected_count:,} test rows were scored."

    unsure_fraction = result.prepared.is_unsure[result.test_rows].mean()
    if unsure_fraction > _MAX_UNSURE_FRACTION:
        effect = ", and are withheld" if result.withheld["images"] else ""
        yield f"{unsure_fraction:.0%} of the images may not show an upright frontal chest{effect}."


def serialize_verdict(verdict: Verdict) -> dict[str, str]:
    return {"severity": verdict[0], "message": verdict[1]}


def _assess_ranking(result: VerdictInputs) -> Verdict:
    """Compare the ranking metric of the image alone with the chance level and with the baselines."""
    estimate = result.image_ranking
    close_baselines = result.close_baselines
    task = result.prepared.task
    if estimate["value"] is None or estimate["low"] is None:
        return (
            Severity.WARNING,
            f"The {task.ranking_metric_name} is undefined: no test fold has enough patients of each class.",
        )
    subject = f"{task.ranking_metric_name} of {estimate['value']:.2f}"
    subject = f"The image alone, with its {subject}," if result.parts else f"The {subject}"
    if estimate["low"] <= task.chance_level:
        return Severity.WARNING, f"{subject} is not significantly better than chance."
    baseline_values = {name: result.baselines[name]["value"] for name in close_baselines}
    comparison = f"{subject} is {format_baseline_comparison(estimate['value'], baseline_values)}."
    if close_baselines == ["thumbnail"]:
        return Severity.WARNING, f"{comparison} The model may depend on coarse brightness and shape, not on a finding."
    if close_baselines:
        return Severity.SERIOUS, f"{comparison} {_explain_shortcut(result)}"
    if "patient" not in result.prepared.rows.inputs[-1].roles:  # the input that holds the tested rows
        return (
            Severity.WARNING,
            "There are no patient IDs, so the metrics are inflated if any patient has several images.",
        )
    if "border" not in result.baselines:
        return Severity.WARNING, f"{subject} was not checked against the border-only baseline."
    best_name = max(result.baselines, key=lambda name: result.baselines[name]["value"] or 0)
    if estimate["low"] <= (best_value := result.baselines[best_name]["value"] or 0):
        return (
            Severity.WARNING,
            f"{subject} is not significantly higher than that of {DESCRIPTIONS[best_name]} ({best_value:.2f}).",
        )
    return Severity.OK, f"{subject} is significantly higher than every baseline. Other shortcuts are not ruled out."


def format_baseline_comparison(model_value: float, baseline_values: Mapping[str, float]) -> str:
    """Return a phrase that names the baselines at or above `model_value`, and then those below it."""
    entries_by_relation: dict[str, list[str]] = {"matched or exceeded": [], "nearly matched": []}
    for name, value in baseline_values.items():
        relation = "matched or exceeded" if value >= model_value else "nearly matched"
        entries_by_relation[relation].append(f"{DESCRIPTIONS[name]} ({value:.2f})")
    return ", and ".join(
        f"{relation} by {format_list(entries)}" for relation, entries in entries_by_relation.items() if entries
    )


def _explain_shortcut(result: VerdictInputs) -> str:
    """Return sentences that name the likely confounder of a close baseline, and the test that would exclude it."""
    sources = get_standard_column(result.prepared.dataset, "source")
    has_several_sources = sources and len({normalize_category(sources[row]) for row in result.test_rows}) > 1
    cause = "the image source" if has_several_sources else "the acquisition conditions"
    conditions = ["within one source"] if has_several_sources else []
    conditions.append("on a test set without this shortcut" if result.split.external else "on an external test set")
    return f"The model may be recognising {cause}, not the disease. Validate this metric {' and '.join(conditions)}."


def _assess_matched_classes(result: VerdictInputs) -> Verdict | None:
    if not (matched := result.matched_classes):
        return None
    entries_by_relation: dict[str, list[str]] = {"matches or exceeds": [], "nearly matches": []}
    for name, (baseline, value) in matched.items():
        relation = "matches or exceeds" if value >= result.image_ranking_by_class[name]["value"] else "nearly matches"
        entries_by_relation[relation].append(f"{name} ({baseline} {value:.2f})")
    comparison = ", and ".join(
        f"{relation} the model for {format_truncated_list(entries, 30)}"
        for relation, entries in entries_by_relation.items()
        if entries
    )
    is_serious = (
        result.prepared.task.compute_margin_over_chance(max(value for _, value in matched.values())) >= SERIOUS_MARGIN
    )
    return Severity.SERIOUS if is_serious else Severity.WARNING, (
        f"A baseline {comparison}. For these, the model may be recognising "
        "the image source or the acquisition conditions."
    )


def find_training_shortcuts(task: Task, training_baselines: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Return the baselines that predict some class well within the training set, with their highest value."""
    shortcuts = {}
    for name, baseline in training_baselines.items():
        values = [estimate["value"] for estimate in baseline["by_class"].values() if is_above_chance(task, estimate)]
        # A large opacity is visible in a thumbnail, so that baseline is no evidence of a shortcut.
        if name != "thumbnail" and values and task.compute_margin_over_chance(max(values)) >= SERIOUS_MARGIN:
            shortcuts[name] = max(values)
    return shortcuts


def _assess_training_site(task: Task, training_baselines: dict[str, dict[str, Any]]) -> list[Verdict]:
    """Return a warning for the verdict if the training set has a shortcut."""
    if not (shortcuts := find_training_shortcuts(task, training_baselines)):
        return []
    name = max(shortcuts, key=shortcuts.__getitem__)
    value = f"{task.ranking_metric_name} {shortcuts[name]:.2f}"
    if len(training_baselines[name]["by_class"]) > 2:
        value += f" for one of the {task.encoder.label_type}"
    message = f"The training set has a shortcut, which the model may have learned: {DESCRIPTIONS[name]} gives {value}."
    return [(Severity.WARNING, message)]
