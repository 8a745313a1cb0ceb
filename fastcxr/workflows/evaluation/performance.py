"""The metrics of held-out predictions: overall, by class, by stage and by subgroup."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastcxr._utils.typing import Floats, Indices
from fastcxr.metrics.bootstrap import RESAMPLE_COUNT, Estimate, Estimates
from fastcxr.model_selection.folds import count_groups
from fastcxr.tasks.finding_counts import FindingCounts
from fastcxr.workflows.evaluation.held_out import HeldOutPredictions
from fastcxr.workflows.evaluation.subgroups import (
    compute_stage_sensitivity,
    find_standard_column,
    find_subgroups,
    read_durations,
)


@dataclass(frozen=True)
class Performance:
    """The metrics of an `Evaluation`, which documents the fields that it exposes under the same names."""

    metrics: Estimates
    per_class: dict[str, dict[str, Any]]
    confusion_matrix: Indices | None
    withheld: dict[str, Any]
    false_positive_rates: dict[str, float | None]  # by class, among the answered negatives
    true_positive_rates: dict[str, float | None]  # by class, among the answered positives
    finding_counts: FindingCounts | None
    parts: dict[str, Estimate]
    image_ranking_by_class: dict[str, Estimate]  # without covariates
    stages: dict[str, Any] | None
    subgroups: dict[str, dict[str, Any]]


def compute_performance(held_out: HeldOutPredictions, subgroup_columns: Sequence[str] | None = ()) -> Performance:
    """Score `held_out`. If `subgroup_columns` is None, the default columns of `find_subgroups` are used."""
    prepared, test_rows, answered_rows = held_out.prepared, held_out.test_rows, held_out.answered_rows
    metrics, class_metrics = held_out.score_rows(test_rows)
    answered_metrics, answered_class_metrics = metrics, class_metrics
    if len(answered_rows) < len(test_rows):
        answered_metrics, answered_class_metrics = held_out.score_rows(answered_rows)
    rankings = _rank_inputs_separately(held_out)
    if rankings:
        _, image_ranking_by_class = rankings["image"]
    else:
        image_ranking_by_class = {
            name: estimates[prepared.task.ranking_metric] for name, estimates in class_metrics.items()
        }
    return Performance(
        metrics=metrics,
        per_class=_build_class_summaries(held_out, class_metrics),
        confusion_matrix=prepared.task.compute_confusion_matrix(
            prepared.y_true[answered_rows], held_out.outputs.take(answered_rows)
        ),
        withheld=_count_withheld(held_out) | {"answered_metrics": answered_metrics},
        false_positive_rates=_compute_false_positive_rates(answered_class_metrics),
        true_positive_rates={
            name: estimates["sensitivity"]["value"] for name, estimates in answered_class_metrics.items()
        },
        finding_counts=prepared.task.count_findings(
            held_out.get_scored_rows(test_rows), held_out.outputs.take(test_rows), held_out.seed
        ),
        parts={name: overall for name, (overall, _) in rankings.items()},
        image_ranking_by_class=image_ranking_by_class,
        stages=_score_stages(held_out, metrics),
        subgroups=_score_subgroups(held_out, subgroup_columns, (metrics, class_metrics)),
    )


def compute_median_threshold(thresholds: Floats) -> float | None:
    return None if np.isnan(thresholds).all() else float(np.nanmedian(thresholds))


def _rank_inputs_separately(held_out: HeldOutPredictions) -> dict[str, tuple[Estimate, dict[str, Estimate]]]:
    """Return the ranking metric of the image alone and of the covariates alone. It is empty without covariates."""
    rows, outputs = held_out.answered_rows, held_out.outputs
    return {
        name: held_out.prepared.task.compute_ranking_metric(held_out.get_scored_rows(rows), scores[rows], held_out.seed)
        for name, scores in (("image", outputs.image_scores), ("covariates", outputs.covariate_scores))
        if scores is not None
    }


def _build_class_summaries(held_out: HeldOutPredictions, class_metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    prepared, rows = held_out.prepared, held_out.test_rows
    cohorts, patients = prepared.task.encoder.get_cohort_masks(prepared.y_true[rows]), prepared.patients[rows]
    summaries = {}
    for index, (name, estimates) in enumerate(class_metrics.items()):
        summary = {"images": int(cohorts[name].sum()), "patients": count_groups(patients[cohorts[name]]), **estimates}
        if held_out.thresholds.ndim == 2:
            summary["threshold"] = compute_median_threshold(held_out.thresholds[:, index])
        summaries[name] = summary
    return summaries


def _count_withheld(held_out: HeldOutPredictions) -> dict[str, Any]:
    prepared, rows = held_out.prepared, held_out.test_rows
    is_withheld, cohorts = (
        held_out.outputs.withheld[rows],
        prepared.task.encoder.get_cohort_masks(prepared.y_true[rows]),
    )
    return {
        "images": int(is_withheld.sum()),
        "by_class": {name: int(is_withheld[mask].sum()) for name, mask in cohorts.items()},
    }


def _compute_false_positive_rates(answered_class_metrics: dict[str, Any]) -> dict[str, float | None]:
    """Return 1 - specificity by class, over the rows that are not withheld.

    Withheld rows are excluded, because a withheld negative lowers the specificity without being a false positive.
    """
    specificities = {name: estimates["specificity"]["value"] for name, estimates in answered_class_metrics.items()}
    return {name: None if value is None else 1 - value for name, value in specificities.items()}


def _score_stages(held_out: HeldOutPredictions, metrics: Estimates) -> dict[str, Any] | None:
    """Return the sensitivity by days since onset, or None without a positive class and an offset column."""
    prepared, positive_index = held_out.prepared, held_out.prepared.task.positive_index
    if positive_index is None or not find_standard_column(prepared.dataset, "offset"):
        return None
    rows = held_out.test_rows[prepared.y_true[held_out.test_rows] == positive_index]
    is_detected = held_out.outputs.predicted[rows] == positive_index
    days = read_durations(prepared.dataset, "offset")[rows]
    result = compute_stage_sensitivity(
        days, is_detected, prepared.groups[rows], held_out.split.folds[rows], held_out.seed
    )
    if result is None:
        return None
    for stage in result["stages"].values():
        if stage["images"] == len(rows):  # the same images get the same interval
            stage["sensitivity"] = metrics["sensitivity"]
    return result


def _score_subgroups(
    held_out: HeldOutPredictions, columns: Sequence[str] | None, overall_metrics: tuple[Estimates, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    test_rows = held_out.test_rows
    subgroups: dict[str, dict[str, Any]] = {}
    for column, (labels, label_indices) in find_subgroups(held_out.prepared.dataset, columns).items():
        subgroups[column] = {}
        for index, label in enumerate(labels):
            rows = test_rows[label_indices[test_rows] == index]
            if len(rows) == len(test_rows):  # fewer resamples would give the same images a second interval
                subgroups[column][label] = _build_subgroup_summary(held_out, rows, *overall_metrics)
            elif len(rows):
                subgroup_metrics = held_out.score_rows(rows, resamples=RESAMPLE_COUNT // 4)
                subgroups[column][label] = _build_subgroup_summary(held_out, rows, *subgroup_metrics)
    return subgroups


def _build_subgroup_summary(
    held_out: HeldOutPredictions, rows: Indices, metrics: Estimates, class_metrics: dict[str, Any]
) -> dict[str, Any]:
    """Return the image count and `metrics` of `rows` and, for a multilabel task, the same for each finding."""
    prepared, summary = held_out.prepared, {"images": len(rows), **metrics}
    if not prepared.task.is_multilabel:
        return summary
    cohorts = prepared.task.encoder.get_cohort_masks(prepared.y_true[rows])
    per_class = {name: {"images": int(cohorts[name].sum()), **estimates} for name, estimates in class_metrics.items()}
    return summary | {"per_class": per_class}
