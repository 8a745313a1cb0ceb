"""Formats results as titled text tables, for the command line and for reports."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from fastcxr._utils.messages import format_count, format_truncated_list
from fastcxr._utils.text_table import (
    Table,
    format_estimate,
    format_interval,
    format_metric,
    format_metric_name,
    format_p_value,
)
from fastcxr.datasets.public_values import format_parameters
from fastcxr.metrics.statistical_tests import compute_chi_square_test
from fastcxr.report.external_test import build_finding_subgroup_tables, format_internal_leakage
from fastcxr.report.sites import format_sites
from fastcxr.report.task_presenters import get_presenter
from fastcxr.tasks.encoders.base import format_cohort_counts
from fastcxr.workflows.data.pretraining import format_exclusion
from fastcxr.workflows.evaluation.baselines import DESCRIPTIONS, MAX_BASELINE_IMAGES
from fastcxr.workflows.evaluation.verdict import find_training_shortcuts

if TYPE_CHECKING:
    from fastcxr.workflows.compare import Comparison
    from fastcxr.workflows.evaluation.result import Evaluation
    from fastcxr.workflows.monitor import Monitoring


def format_run_summary(result: Evaluation) -> str:
    """Return a paragraph with the image, patient and class counts and the split of `result`."""
    summary, task = result.study.build_summary(), result.study.task
    patients = f" of {format_count(summary['patients'], 'patient')}" if summary["grouped_by_patient"] else ""
    excluded_count = -sum(step.rows for step in result.flow if not step.is_requested)
    sentences = [
        f"{format_count(summary['images'], 'image')}{patients}{_format_design(result)}.",
        f"Recipe: {result.recipe}." if result.recipe else "",
        (f"Excluded: {format_count(excluded_count, 'row')}." if excluded_count else ""),
        format_pretraining(result),
        format_sites(result),
        format_internal_leakage(result),
        get_presenter(task).format_metric_scope(),
        (
            f"Classes: {format_cohort_counts(summary['labels'], summary['images_per_class'])}."
            if summary["labels"]
            else ""
        ),
    ]
    return " ".join(filter(None, sentences))


def _format_design(result: Evaluation) -> str:
    """Return the clause that follows the image count, and states how the images were split."""
    test_count = len(result.test_rows)
    if result.has_test_set and not result.is_pretrained:
        return f": {result.is_training_only.sum():,} for training and {test_count:,} for testing"
    test_clause = "" if test_count == len(result.folds) else f"; {test_count:,} tested"
    return f", {result.split.design}{test_clause}"


def format_pretraining(result: Evaluation) -> str:
    """Format the number of images that were not tested because of pretraining, or return "" if there is none."""
    return format_exclusion(result.pretraining) if result.pretraining and result.pretraining.row_count else ""


def build_metric_table(result: Evaluation, brief: bool = False) -> Table:
    """Return the table of metrics: one row per finding for a multilabel task, otherwise one row per metric."""
    threshold, qualifier = result.decision["threshold"], "about " if result.folds.max() else ""
    threshold_clause = "" if threshold is None else f"positive if the probability exceeds {qualifier}{threshold:.3g}; "
    remarks = [result.finding_counts.format_summary() if result.finding_counts else "", format_withheld(result)]
    brief_note = " ".join(filter(None, [*remarks, result.approximation]))
    note = f"Decision: {threshold_clause}{result.decision['rule']}. {brief_note}".strip()
    if not result.study.task.is_multilabel:
        rows = [
            [format_metric_name(name), format_metric(estimate["value"]), format_interval(estimate)]
            for name, estimate in result.metrics.items()
        ]
        return Table("Scores", ["metric", "value", "95% interval"], rows, note)
    rows = [
        [
            name,
            f"{metrics['images']:,}" if "images" in metrics else "",
            format_estimate(metrics["auc"]),
            format_metric(metrics["average_precision"]["value"])
            if brief
            else format_estimate(metrics["average_precision"]),
            f"{metrics['threshold']:#.4g}" if metrics.get("threshold") else "",
            *(format_metric(metrics[metric]["value"]) for metric in ("sensitivity", "specificity")),
        ]
        for name, metrics in (*result.per_class.items(), ("Mean", result.metrics))
    ]
    header = ["finding", "images", "AUC (95% interval)"]
    if brief:
        header += ["AP", "threshold", "sens.", "spec."]
    else:
        header += ["average precision", "threshold", "sensitivity", "specificity"]
    return Table("By finding", header, rows, brief_note if brief else note, ends_in_total=True)


def format_withheld(result: Evaluation) -> str:
    """Format the number of test images without a prediction, by class, and their effect on the metrics."""
    if not (count := result.withheld["images"]):
        return ""
    by_class = format_truncated_list((f"{name} {n:,}" for name, n in result.withheld["by_class"].items() if n), 30)
    opening = f"Withheld as unsure: {count:,} of {format_count(len(result.test_rows), 'image')} ({by_class})."
    if "sensitivity" not in result.metrics:
        return f"{opening} The metrics cover only the other images."
    answered = result.withheld["answered_metrics"]
    metric_clause = " and ".join(
        f"{name} is {format_metric(answered[name]['value'])}" for name in ("sensitivity", "specificity")
    )
    return f"{opening} They count as errors; without them, {metric_clause}."


def build_predictive_value_tables(result: Evaluation) -> list[Table]:
    """Return the predictive values and the calibration of each class or finding."""
    metric_names: tuple[str, ...] = ("precision", "npv", "brier", "calibration_slope")
    by_name = result.per_class | ({"Mean": result.metrics} if result.study.task.is_multilabel else {})
    if len(by_name) == 2 and not result.study.task.is_multilabel:
        # Binary metrics are symmetric: a second row would repeat each value with another interval.
        if result.study.task.positive:
            return []
        metric_names, by_name = metric_names[:2], dict(list(by_name.items())[1:])
    rows = [
        [name, *(format_estimate(estimates[metric]) for metric in metric_names)] for name, estimates in by_name.items()
    ]
    header = [get_presenter(result.study.task).cohort_title.lower(), *map(format_metric_name, metric_names)]
    note = (
        "With 95% intervals. A slope below 1 means that the probabilities are too extreme. "
        "The slope is undefined if they separate the classes perfectly."
    )
    title = "Predictive values and calibration"
    if "brier" not in metric_names:
        title, note = "Predictive values", "With 95% intervals."
    return [Table(title, header, rows, note, ends_in_total=result.study.task.is_multilabel)] if rows else []


def format_baselines(result: Evaluation) -> str:
    entries = (
        f"{name} {format_metric(estimate['value'])}{' CLOSE' if name in result.close_baselines else ''}"
        for name, estimate in result.baselines.items()
    )
    return f"Baselines: {', '.join(entries)}." if result.baselines else ""


def build_baseline_tables(result: Evaluation, name: str = "the whole image") -> list[Table]:
    """Return tables that compare the model, labelled `name`, with the shortcut baselines."""
    estimates, task = {name: result.image_ranking}, result.study.task
    if result.parts:
        estimates |= {
            "the covariates alone": result.parts["covariates"],
            "image and covariates": result.metrics[task.ranking_metric],
        }
    rows = [[label, format_metric(auc["value"]), format_interval(auc), ""] for label, auc in estimates.items()]
    rows += [
        [
            DESCRIPTIONS[name],
            format_metric(auc["value"]),
            format_interval(auc),
            "CLOSE" if name in result.close_baselines else "",
        ]
        for name, auc in result.baselines.items()
    ]
    title = f"Baselines, {'cross-validated within the test set' if result.has_test_set else 'on the same folds'}"
    note = (
        f"Baselines are fitted on at most {MAX_BASELINE_IMAGES:,} images."
        if len(result.folds) > MAX_BASELINE_IMAGES
        else ""
    )
    if result.has_test_set:
        note = f"Unlike the baselines, the evaluated model was fitted on the training set. {note}".strip()
    header = ["model input", task.ranking_metric_name, "95% interval", ""]
    return [Table(title, header, rows, note), *_build_training_baseline_tables(result)] if len(rows) > 1 else []


def _build_training_baseline_tables(result: Evaluation) -> list[Table]:
    shortcuts = find_training_shortcuts(result.study.task, result.training_baselines)
    rows = [
        [
            DESCRIPTIONS[name],
            format_metric(estimate["value"]),
            format_interval(estimate),
            "SHORTCUT" if name in shortcuts else "",
        ]
        for name, estimate in result.training_baselines.items()
    ]
    sites = format_truncated_list(result.training_sources, 3)
    title = f"Baselines, cross-validated within the training set{f' ({sites})' if sites else ''}"
    header = ["model input", result.study.task.ranking_metric_name, "95% interval", ""]
    note = "A high value indicates a shortcut, which the model may have learned."
    return [Table(title, header, rows, note)] if rows else []


def build_class_tables(result: Evaluation) -> list[Table]:
    if result.confusion_matrix is None:
        return []
    metric_names = ("sensitivity", "specificity", "precision", "f1", "auc")
    rows = [
        [
            name,
            f"{row['images']:,}",
            f"{row['patients']:,}",
            *(format_metric(row[metric]["value"]) for metric in metric_names),
        ]
        for name, row in result.per_class.items()
    ]
    names, counts = result.study.task.names, result.confusion_matrix.tolist()
    confusion = [[name, *row_counts] for name, row_counts in zip(names, counts, strict=True)]
    header = ["true \\ predicted", *names]
    if result.withheld["images"]:
        header.append("(withheld)")
        confusion = [[*row, result.withheld["by_class"][name]] for name, row in zip(names, confusion, strict=True)]
    return [
        Table("By class", ["class", "images", "patients", *map(format_metric_name, metric_names)], rows),
        Table("Confusion matrix", header, confusion),
    ]


def build_optional_tables(result: Evaluation) -> list[Table]:
    """Return the tables of tuned parameters and clinical factors, if the run requested them."""
    tables = []
    if result.chosen:
        counts = Counter(format_parameters(parameters) for parameters in result.chosen)
        tables.append(Table("Parameters selected on inner folds", ["parameters", "folds"], counts.most_common()))
    if factors := result.factors:
        rows = [
            [name, format_metric(term["odds_ratio"]), format_interval(term), format_p_value(term["p"])]
            for name, term in factors["terms"].items()
        ]
        complete_rows = format_count(
            factors["images"], "complete training row" if factors["training_only"] else "complete row"
        )
        note = f"Logistic model on the {complete_rows}, with errors clustered by patient."
        tables.append(Table("Clinical factors", ["factor", "odds ratio", "95% interval", "p"], rows, note))
    return tables


def build_subgroup_tables(result: Evaluation) -> list[Table]:
    metric_names, ranking_metric = get_presenter(result.study.task).subgroup_metrics, result.study.task.ranking_metric
    rows = [
        [
            column,
            label,
            f"{row['images']:,}",
            *(format_metric(row[metric]["value"]) for metric in metric_names),
            format_estimate(row[ranking_metric]),
        ]
        for column, subgroups in result.subgroups.items()
        for label, row in subgroups.items()
    ]
    note = (
        "A dash means that the subgroup, or each of its folds, lacks a class."
        if any("-" in row[3:] for row in rows)
        else ""
    )
    if result.study.task.is_multilabel:
        note = f"Metrics are means over the findings that occur in the subgroup. {note}".strip()
    header = [
        "column",
        "value",
        "images",
        *map(format_metric_name, metric_names),
        f"{format_metric_name(ranking_metric)} (95% interval)",
    ]
    return [Table("By subgroup", header, rows, note, 2), *build_finding_subgroup_tables(result)] if rows else []


def build_detail_tables(result: Evaluation) -> list[Table]:
    stages = build_stage_tables(result.stages, "Detection by stage")
    return [
        *build_class_tables(result),
        *build_predictive_value_tables(result),
        *build_optional_tables(result),
        *build_subgroup_tables(result),
        *stages,
    ]


def build_stage_tables(stage_results: dict[str, Any] | None, title: str) -> list[Table]:
    if stage_results is None:
        return []
    rows = [
        [name, row["images"], row["detected"], format_estimate(row["sensitivity"])]
        for name, row in stage_results["stages"].items()
    ]
    note = (
        f"ANOVA p {format_p_value(stage_results['p_anova'])}, exact p {format_p_value(stage_results['p_exact'])}; "
        "both treat images as independent. "
        f"Excluded: {format_count(stage_results['without_offset'], 'image')} without an offset."
    )
    return [Table(title, ["offset", "images", "detected", "sensitivity"], rows, note)]


def build_comparison_tables(comparison: Comparison) -> list[Table]:
    names, statistics, metric = list(comparison.results), comparison.statistics, comparison.metric
    header, rows = ["method", "mean over folds", "pooled"], []
    note = f"Mixed-model test of equal methods (fold as a random effect): p {format_p_value(statistics['p'])}."
    for (name, result), mean in zip(comparison.results.items(), statistics["means"], strict=True):
        test = compute_chi_square_test(result.confusion_matrix)
        test_values = [f"{test['statistic']:.1f}", format_p_value(test["p"])] if test else []
        rows.append([name, format_estimate(mean), format_estimate(result.metrics[metric]), *test_values])
    if test_values:
        header += ["chi-square", "p"]
        note += " Chi-square tests whether a confusion matrix's predictions depend on the true labels."
    for name, result in comparison.results.items():
        if withheld := format_withheld(result):
            note += f" {name}: {withheld}"
    tables = [Table(f"Methods, by {format_metric_name(metric)}", header, rows, note)]
    tests = ("p_unadjusted", "p_tukey", "p_corrected", "p_corrected_holm")
    rows = [
        [
            names[pair["first"]],
            names[pair["second"]],
            format_estimate(pair["difference"]),
            *(format_p_value(pair[key]) for key in tests),
        ]
        for pair in statistics["pairs"]
    ]
    note = (
        "Intervals are Tukey's. The columns p and Tukey are optimistic, because folds share training data. "
        "Use the corrected p-value, or with several pairs, Holm's adjustment of it."
    )
    tables.append(Table("Pairs", ["first", "second", "difference", "p", "Tukey", "corrected", "Holm"], rows, note, 2))
    return tables


def build_comparison_detail_tables(comparison: Comparison) -> list[Table]:
    tables = []
    for name, result in comparison.results.items():
        tables += build_stage_tables(result.stages, f"Detection by stage: {name}")
    return tables + build_baseline_tables(comparison.results[comparison.best], f"the whole image ({comparison.best})")


def build_monitoring_tables(result: Monitoring) -> list[Table]:
    rows = [[row["films"], format_metric(row["auc"]["value"]), format_interval(row["auc"])] for row in result.by_films]
    note = f"Every row uses the same patients: {', '.join(f'{n:,} {group}' for group, n in result.patients.items())}."
    tables = [Table("AUC by number of images", ["images", "AUC", "95% interval"], rows, note)]
    selected_result = result.by_films[(result.least_films or 0) - 1]
    if terms := [
        [term["feature"], term["film"], format_metric(term["weight"])] for term in selected_result["signature"]
    ]:
        title = f"Selected features of {format_count(selected_result['films'], 'image')}, fitted on all patients"
        tables.append(
            Table(title, ["feature", "image", "weight"], terms, "Weights are log-odds per standard deviation.")
        )
    return tables
