"""The command monitor."""

from inspect import signature
from pathlib import Path
from typing import Any

import click

from fastcxr.cli import inputs, options
from fastcxr.cli.console import echo, echo_tables, echo_verdict
from fastcxr.cli.inputs import DatasetLoader
from fastcxr.cli.options import ReadOptionsFactory, ResultWriterFactory
from fastcxr.cli.value_parsing import parse_assignments
from fastcxr.exceptions import ParameterError
from fastcxr.features.recipe_specs import SEQUENCE_MODELS


@click.command()
@click.option("--outcome", metavar="COLUMN", help="Column that holds the outcome.  [default: the label]")
@click.option(
    "--positive",
    metavar="VALUE",
    required=True,
    multiple=True,
    help="Outcome value that counts as positive; repeatable.",
)
@options.map_labels
@click.option(
    "--time", metavar="COLUMN", help="Column of days or dates that orders the images.  [default: offset or date]"
)
@click.option(
    "--outcome-time", metavar="COLUMN", help="Column with the time of the outcome; later images are excluded."
)
@click.option("--date-format", metavar="FORMAT", help="Format of ambiguous dates, as in %d/%m/%Y.")
@click.option(
    "--max-films",
    type=click.IntRange(min=1),
    help="Maximum number of images per patient.  [default: limited by the patient counts]",
)
@click.option("--target", type=click.FloatRange(0.5, 1), default=0.8, show_default=True, help="Target AUC.")
@click.option(
    "--features", metavar="NAMES", default="radiomics", show_default=True, help="Features to extract from each image."
)
@click.option(
    "--model",
    type=click.Choice(SEQUENCE_MODELS),
    default="lasso",
    show_default=True,
    help="Classifier of each patient's image sequence.",
)
@options.align
@options.assignments
@options.folds
@options.seed
@options.threads
@click.option("--plot", metavar="FILE.png", help="Plot the AUC against the number of images to this file.")
@options.outputs
@inputs.dataset
@options.read_options
def monitor(
    load_input: DatasetLoader,
    build_read_options: ReadOptionsFactory,
    build_writer: ResultWriterFactory,
    assignments: tuple[str, ...],
    align: str | None,
    threads: int | None,
    plot: str | None,
    **params: Any,
) -> None:
    """Estimate how many of a patient's first images are needed to predict an outcome."""
    from fastcxr.report.tables import build_monitoring_tables
    from fastcxr.workflows.monitor import monitor

    if plot and Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ParameterError(f"--plot {plot} has an unsupported extension. Use .png, .svg or .pdf.")
    dataset = load_input()
    writer = build_writer([dataset], plot)
    params |= {"n_jobs": threads, "read_options": build_read_options()}
    if align:
        params["align"] = align
    feature_params = parse_assignments(assignments)
    reserved_names = {*signature(monitor).parameters, *(name for name, value in params.items() if value is not None)}
    if conflicts := sorted(reserved_names & set(feature_params)):
        raise ParameterError(f"--set {conflicts[0]} conflicts with an option of monitor. Use the option alone.")
    result = monitor(dataset, **params | feature_params)
    echo(f"Features: {params['features']}. Model: {params['model']}.")
    echo_tables(build_monitoring_tables(result))
    echo_verdict(result.verdict)
    if plot:
        from fastcxr.report.page import write_figure

        write_figure(result.plot(), plot)
    writer.write_results(result, result.study)
