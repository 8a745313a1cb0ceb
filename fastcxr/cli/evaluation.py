"""The commands evaluate, compare, audit and reproduce."""

from __future__ import annotations

import hashlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from fastcxr._utils.messages import format_message, log
from fastcxr._utils.severity import Severity
from fastcxr.cli import inputs, options
from fastcxr.cli.attribution import resolve_model_labels, validate_dataset_labels
from fastcxr.cli.console import echo, echo_tables, echo_verdict, echo_wrapped
from fastcxr.cli.inputs import DatasetLoader, TestDatasetLoader
from fastcxr.cli.modelling import load_model_on_device
from fastcxr.cli.option_checks import get_explicit_options
from fastcxr.cli.options import ReadOptionsFactory, RecipeFactory, ResultWriterFactory
from fastcxr.cli.outputs import ResultWriter
from fastcxr.cli.value_parsing import parse_grid
from fastcxr.features.recipe_specs import PAPERS

if TYPE_CHECKING:
    from fastcxr.recipes.recipe import Recipe
    from fastcxr.workflows.evaluation.result import Evaluation


@click.command()
@options.recipe
@options.positive
@options.findings
@options.score_column
@options.map_labels
@options.folds
@options.seed
@inputs.test_dataset
@click.option("--test-where", metavar="FILTER", help="Hold out the rows that match; with --test, filter the test set.")
@options.distinct_patients
@click.option("--leave-source-out", is_flag=True, help="Use leave-one-source-out validation instead of folds.")
@options.tune
@options.by
@options.target_sensitivity
@options.target_specificity
@options.threshold
@options.answer_unsure
@options.no_baselines
@options.details
@options.predictions
@options.outputs
@options.training_site
@options.test_site
@options.explain_labels
@inputs.dataset
@options.skip_unreadable
@options.read_options
def evaluate(
    load_input: DatasetLoader,
    build_recipe: RecipeFactory,
    build_read_options: ReadOptionsFactory,
    build_writer: ResultWriterFactory,
    seed: int,
    load_test_input: TestDatasetLoader,
    test_where: str | None,
    tune: tuple[str, ...],
    by: tuple[str, ...],
    no_baselines: bool,
    details: bool,
    explain_labels: tuple[str, ...],
    predictions: str | None,
    training_site: str | None,
    test_site: str | None,
    **params: Any,
) -> None:
    """Evaluate a recipe on held-out patients, and compare it with shortcut baselines."""
    from fastcxr.report.sites import rename_sites
    from fastcxr.workflows.evaluate import evaluate

    grid = parse_grid(tune)
    recipe = build_recipe(seed, build_read_options(), grid)
    datasets = [load_input()]
    test_dataset = load_test_input(load_input, test_where)
    if test_dataset:
        datasets.append(test_dataset)
    writer = build_writer(datasets, predictions)
    validate_dataset_labels(explain_labels, datasets[0], params)
    has_explicit_folds = "folds" in get_explicit_options(click.get_current_context())
    if has_explicit_folds and (test_dataset or test_where or params["leave_source_out"]):
        log.warning(format_message("--folds has no effect with --test, --test-where or --leave-source-out."))
    params |= {"test": test_dataset} if test_dataset else {"test_where": test_where}
    params |= {"tune": grid, "by": by or None, "baselines": not no_baselines}
    result = evaluate(datasets[0], recipe, seed=seed, **params)
    if result.has_test_set:
        result = rename_sites(result, training_site, test_site)
    _output_evaluation(result, writer, predictions, details, bool(by), explain_labels)


@click.command()
@click.argument("model_path", metavar="MODEL")
@options.positive
@options.score_column
@options.map_labels
@options.threshold
@options.distinct_patients
@options.by
@options.seed
@options.answer_unsure
@options.no_baselines
@options.details
@options.predictions
@options.device
@options.threads
@options.outputs
@options.training_site
@options.test_site
@options.explain_labels
@inputs.dataset
@options.skip_unreadable
def score(
    model_path: str,
    load_input: DatasetLoader,
    build_writer: ResultWriterFactory,
    by: tuple[str, ...],
    no_baselines: bool,
    details: bool,
    explain_labels: tuple[str, ...],
    predictions: str | None,
    training_site: str | None,
    test_site: str | None,
    device: str,
    threads: int | None,
    **params: Any,
) -> None:
    """Evaluate a saved model on labelled images that it was not trained on."""
    from fastcxr.persistence.shipped_models import resolve_model_path
    from fastcxr.report.sites import rename_sites
    from fastcxr.workflows.score import score

    model, dataset = load_model_on_device(model_path, device, threads), load_input()
    writer = build_writer([dataset], predictions)
    resolve_model_labels(explain_labels, model)
    result = score(model, dataset, by=by or None, baselines=not no_baselines, **params)
    with open(resolve_model_path(model_path), "rb") as file:
        result = replace(result, other_checksums={model_path: hashlib.file_digest(file, "sha256").hexdigest()})
    result = rename_sites(result, training_site, test_site)
    _output_evaluation(result, writer, predictions, details, bool(by), explain_labels)


def _output_evaluation(
    result: Evaluation,
    writer: ResultWriter,
    predictions: str | None,
    details: bool,
    show_subgroups: bool,
    explain_labels: tuple[str, ...],
) -> None:
    from fastcxr.io.output import write_csv

    print_evaluation(result, details, show_subgroups)
    if predictions:
        write_csv(predictions, *result.build_prediction_table())
    writer.write_results(result, result.study, explain_labels)


def print_evaluation(result: Evaluation, details: bool = False, show_subgroups: bool = False) -> None:
    """Print the tables of `result`. The main metrics and the verdict come last, and fit on one screen."""
    from fastcxr.report import cohort, external_test, tables

    if details:
        echo_tables(
            [cohort.build_flow_table(result), cohort.build_cohort_table(result), *tables.build_detail_tables(result)]
        )
    else:
        echo_tables(
            [*tables.build_optional_tables(result), *(tables.build_subgroup_tables(result) if show_subgroups else [])]
        )
    echo()
    echo_wrapped(tables.format_run_summary(result))
    if details:
        echo_tables(external_test.build_internal_score_tables(result))
    echo_tables([tables.build_metric_table(result, brief=not details)])
    if not details and (internal_score := external_test.format_internal_score(result)):
        echo_wrapped(internal_score, "  ")
    if details or result.parts:
        echo_tables(tables.build_baseline_tables(result))
    elif result.baselines:
        echo_wrapped(tables.format_baselines(result), "  ")
    echo_verdict(result.verdict)


@click.command()
@click.option("--recipe", "recipe_names", metavar="NAME", multiple=True, help="Recipe to compare; repeatable.")
@click.option(
    "--vary",
    metavar="NAME=A,B",
    multiple=True,
    help="Compare these values of a parameter, such as penalty or classifier.",
)
@options.align
@options.assignments
@click.option("--metric", help="Metric to compare.  [default: auc, or spearman for regression]")
@options.positive
@options.findings
@options.score_column
@options.map_labels
@options.folds
@options.seed
@options.answer_unsure
@options.no_baselines
@options.details
@options.device
@options.threads
@options.outputs
@options.explain_labels
@inputs.dataset
@options.skip_unreadable
@options.read_options
def compare(
    load_input: DatasetLoader,
    build_read_options: ReadOptionsFactory,
    build_writer: ResultWriterFactory,
    recipe_names: tuple[str, ...],
    vary: tuple[str, ...],
    assignments: tuple[str, ...],
    seed: int,
    no_baselines: bool,
    details: bool,
    explain_labels: tuple[str, ...],
    align: str | None,
    device: str,
    threads: int | None,
    **params: Any,
) -> None:
    """Evaluate recipes or parameter values on the same folds, and test their differences."""
    from fastcxr.report import tables
    from fastcxr.workflows.compare import compare, name_default_recipe

    dataset = load_input()
    writer = build_writer([dataset])
    validate_dataset_labels(explain_labels, dataset, params)
    grid = parse_grid(vary)

    def build_recipe(name: str | None) -> Recipe:
        return options.build_recipe_from_options(
            seed, build_read_options(), grid, name, assignments, threads, device=device, align=align
        )

    names = [name.strip() for argument in recipe_names for name in argument.split(",")]
    recipes = {name: build_recipe(name) for name in names} or name_default_recipe(build_recipe(None), dataset, grid)
    result = compare(dataset, recipes, vary=grid, seed=seed, baselines=not no_baselines, **params)
    best_result = result.results[result.best]
    echo_wrapped(tables.format_run_summary(best_result))
    echo_tables(
        [*tables.build_comparison_tables(result), *(tables.build_comparison_detail_tables(result) if details else [])]
    )
    echo_verdict(result.verdict)
    writer.write_results(result, best_result.study, explain_labels)


@click.command()
@options.positive
@options.findings
@options.score_column
@options.map_labels
@options.harmonise
@click.option(
    "--split-column", metavar="NAME", help="Column with the values train and test.  [default: split, if present]"
)
@click.option("--no-labels", is_flag=True, help="Ignore the labels, and run only the checks of the images.")
@click.option(
    "--by",
    metavar="COLUMN",
    multiple=True,
    help="Colour the report's map by this column; repeatable.  [default: label, source, view, maker]",
)
@click.option("--output", "-o", metavar="FILE", help="Write the input's rows as CSV, with each image's problems.")
@options.seed
@options.threads
@options.outputs
@inputs.dataset
@options.skip_unreadable
@options.read_options
def audit(
    load_input: DatasetLoader,
    build_read_options: ReadOptionsFactory,
    build_writer: ResultWriterFactory,
    threads: int | None,
    no_labels: bool,
    output: str | None,
    **params: Any,
) -> None:
    """Find unreadable, duplicate, non-frontal and unusual images. With labels, also check for shortcuts.

    The exit status is 1 if an image is unreadable. The other results do not affect it.
    """
    from fastcxr.report.audit import build_audit_tables
    from fastcxr.workflows.audit import audit

    dataset = load_input()
    writer = build_writer([dataset], output)
    result = audit(dataset, labels=not no_labels, read_options=build_read_options(), n_jobs=threads, **params)
    for check_result in result.findings:
        severity = check_result["severity"]
        severity_label = severity if severity in (Severity.OK, Severity.SKIPPED) else severity.upper()
        echo_wrapped(check_result["message"], f"{severity_label:<9}{check_result['check']:<19}")
    echo_tables(build_audit_tables(result))
    echo_verdict(result.verdict)
    if result.study and not dataset.stored and os.path.isdir(dataset.origin):
        log.info(format_message("If the subdirectories are not labels, add --no-labels."))
    if output:
        result.write_table(output)
    writer.write_results(result, result.images)


@click.command()
@click.argument("paper", type=click.Choice(PAPERS, case_sensitive=False))
@click.option("--positive", metavar="LABEL", default="covid", show_default=True, help="Label of the COVID-19 class.")
@click.option("--normal", metavar="LABEL", default="normal", show_default=True, help="Label of the normal class.")
@options.map_labels
@click.option(
    "--backbones", metavar="NAMES", default="", help="For gayathri2021, override the paper's backbone networks."
)
@options.seed
@options.threads
@options.outputs
@inputs.dataset
@options.skip_unreadable
@options.read_options
def reproduce(
    paper: str,
    load_input: DatasetLoader,
    build_read_options: ReadOptionsFactory,
    build_writer: ResultWriterFactory,
    threads: int | None,
    **params: Any,
) -> None:
    """Run a paper's experiments with image-level and patient-level folds, and show its published metrics."""
    from fastcxr.workflows.reproduce import reproduce
    from fastcxr.workflows.reproduce.common import CAUTION

    dataset = load_input()
    writer = build_writer([dataset])
    params["backbones"] = [name.strip() for name in params["backbones"].split(",") if name.strip()]
    result = reproduce(paper, dataset, read_options=build_read_options(), n_jobs=threads, **params)
    echo(f"{result.title}, on {len(result.study.y_true):,} images.")
    echo_tables(result.tables)
    echo_verdict((Severity.WARNING, CAUTION))
    writer.write_results(result, result.study)
