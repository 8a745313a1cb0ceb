"""The tables that compare a model's results between sites, and between the subgroups of each finding."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from fastcxr._utils.messages import format_truncated_list
from fastcxr._utils.text_table import Table, format_estimate, format_metric, format_metric_name
from fastcxr.report.sites import get_sites, is_external_test

if TYPE_CHECKING:
    from fastcxr.workflows.evaluation.result import Evaluation

_MAX_SUBGROUPS_PER_TABLE = 4  # as many columns as fit on a printed page
_MIN_POSITIVE_COUNT = 5  # in a subgroup; with fewer, the interval covers nearly every value
INTERNAL_LEAKAGE_REASON = "too few training patients are outside the pretraining data of the features"


def build_internal_score_tables(result: Evaluation) -> list[Table]:
    """Return the table of the ranking metric within the training set and on the test set, if both are known."""
    if (internal := result.internal_scores) is None:
        return []
    task = result.study.task
    pairs = [(name, value, result.per_class[name]["auc"]) for name, value in internal.by_finding.items()]
    metric_name = format_metric_name(task.ranking_metric)
    pairs.append(("Mean" if pairs else metric_name, internal.value, result.metrics[task.ranking_metric]))
    rows = [
        [name, format_metric(value), format_estimate(estimate), _format_difference(estimate["value"], value)]
        for name, value, estimate in pairs
    ]
    test_type = "external" if is_external_test(result) else "held-out"
    site_headers = [
        f"{prefix}: {format_truncated_list(names, 2)}" if names else prefix
        for prefix, names in zip(("internal", test_type), get_sites(result), strict=True)
    ]
    header = ["finding" if task.is_multilabel else "metric", *site_headers, "difference"]
    title = f"Internal and {test_type} {metric_name}"
    return [Table(title, header, rows, _format_internal_method(result), ends_in_total=task.is_multilabel)]


def format_internal_score(result: Evaluation) -> str:
    """Return a sentence with the overall ranking metric within the training set, or "" if it is unknown."""
    if (internal := result.internal_scores) is None:
        return ""
    method = "cross-validated within the training set" if internal.is_cross_validated else "at the training site"
    return f"Internal {result.study.task.ranking_metric_name}, {method}: {format_metric(internal.value)}."


def format_internal_leakage(result: Evaluation) -> str:
    """Return a sentence that states why the ranking metric within the training set is omitted, or "" if it is not."""
    if not result.has_internal_leakage:
        return ""
    return f"No internal {result.study.task.ranking_metric_name} is reported, because {INTERNAL_LEAKAGE_REASON}."


def _format_difference(test_value: float | None, internal_value: float) -> str:
    return "-" if test_value is None else f"{test_value - internal_value:+.3f}"


def _format_internal_method(result: Evaluation) -> str:
    """Return sentences that state how the internal values were measured, and what may inflate them."""
    assert result.internal_scores is not None
    interval_sentence = "Parentheses give the 95% interval on the test set."
    if not result.internal_scores.is_cross_validated:
        return f"Internal values are from held-out patients of the training site. {interval_sentence}"
    sentences = ["Internal values are from cross-validation within the training set.", interval_sentence]
    if result.chosen or (result.training and result.training.tuned_parameters):
        sentences.append("The same folds selected the parameters, so internal values are optimistic.")
    return " ".join(sentences)


def build_finding_subgroup_tables(result: Evaluation) -> list[Table]:
    """Return, for a multilabel task, tables of the AUC with one row per finding and one column per subgroup."""
    if not result.study.task.is_multilabel:
        return []
    note = "Parentheses give the 95% interval and the number of positive images. A dash means too few images."
    tables = []
    for column, subgroups in result.subgroups.items():
        labels = list(subgroups)
        if len(labels) < 2:
            continue
        table_count = math.ceil(len(labels) / _MAX_SUBGROUPS_PER_TABLE)
        column_count = math.ceil(len(labels) / table_count)
        for start in range(0, len(labels), column_count):
            shown_labels = labels[start : start + column_count]
            rows = [
                [name, *(_format_subgroup_auc(subgroups[label]["per_class"][name]) for label in shown_labels)]
                for name in result.per_class
            ]
            title = f"AUC by finding and {column}{', continued' if start else ''}"
            tables.append(Table(title, ["finding", *shown_labels], rows, note))
    return tables


def _format_subgroup_auc(summary: dict[str, Any]) -> str:
    auc, count = summary["auc"], f"{summary['images']:,}"
    if summary["images"] < _MIN_POSITIVE_COUNT or auc["value"] is None or auc["low"] is None:
        return f"- ({count})"
    return f"{auc['value']:.2f} ({auc['low']:.2f} to {auc['high']:.2f}; {count})"
