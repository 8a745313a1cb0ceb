"""The commands train, calibrate and predict."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import click

from fastcxr._utils.messages import format_count
from fastcxr.cli import inputs, options
from fastcxr.cli.attribution import add_attribution_columns, resolve_model_labels
from fastcxr.cli.console import EXIT_ROWS_FAILED, echo
from fastcxr.cli.inputs import DatasetLoader
from fastcxr.cli.option_checks import reject_options
from fastcxr.cli.options import ReadOptionsFactory, RecipeFactory
from fastcxr.cli.outputs import list_input_paths
from fastcxr.cli.value_parsing import parse_grid
from fastcxr.exceptions import ParameterError

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

    from fastcxr.models.image_pipeline import ImagePipeline


@click.command()
@click.option("--output", "-o", metavar="MODEL", required=True, help="Model file to write.")
@options.recipe
@options.positive
@options.findings
@options.score_column
@options.map_labels
@options.target_sensitivity
@options.target_specificity
@options.tune
@options.no_baselines
@click.option(
    "--updatable", is_flag=True, help="Allow a later --update. The model then contains the training features."
)
@click.option(
    "--update",
    "base_model_path",
    metavar="MODEL",
    help="Add INPUT to this model's training set; its original images are not needed.",
)
@click.option("--forget", is_flag=True, help="With --update, remove INPUT from the model's training set.")
@options.seed
@options.overwrite
@inputs.dataset
@options.skip_unreadable
@options.read_options
def train(
    load_input: DatasetLoader,
    build_recipe: RecipeFactory,
    build_read_options: ReadOptionsFactory,
    output: str,
    positive: tuple[str, ...],
    map_labels: dict[str, str],
    target_sensitivity: float | None,
    target_specificity: float | None,
    tune: tuple[str, ...],
    no_baselines: bool,
    updatable: bool,
    base_model_path: str | None,
    forget: bool,
    seed: int,
    overwrite: bool,
    skip_unreadable: bool,
    **task_params: Any,
) -> None:
    """Fit a recipe on all rows and save the model."""
    from fastcxr.persistence.models import save_model
    from fastcxr.report.task_presenters import get_presenter
    from fastcxr.store.output_checks import check_output
    from fastcxr.tasks.encoders.base import format_cohort_counts
    from fastcxr.tasks.selection import get_model_task
    from fastcxr.workflows.train import train
    from fastcxr.workflows.update import update

    dataset = load_input()
    check_output(output, overwrite, list_input_paths(dataset))
    shared_params: dict[str, Any] = {
        "map_labels": map_labels,
        "target_sensitivity": target_sensitivity,
        "target_specificity": target_specificity,
        "skip_unreadable": skip_unreadable,
    }
    if base_model_path:
        run_options = {name: build_recipe.keywords[name] for name in ("device", "threads")}
        recipe_options = {
            *build_recipe.keywords,
            *build_read_options.keywords,
            "findings",
            "score_column",
            "tune",
            "seed",
        }
        reject_options(recipe_options - set(run_options), "--update reuses the model's recipe and parameters.")
        model = update(
            load_model_on_device(base_model_path, **run_options),
            dataset,
            forget=forget,
            positive=positive,
            **shared_params,
        )
    elif forget:
        raise ParameterError("--forget requires a model to update. Add --update MODEL.")
    else:
        grid = parse_grid(tune)
        recipe = build_recipe(seed, build_read_options(), grid)
        model = train(
            dataset,
            recipe,
            positive=positive,
            tune=grid,
            updatable=updatable,
            baselines=not no_baselines,
            **task_params,
            **shared_params,
        )
    save_model(model, output)
    _echo_recipe(model)
    record = model.training_
    class_counts = format_cohort_counts({}, record.images_per_class)
    echo(f"Trained on {format_count(record.image_count, 'image')} ({class_counts}). Wrote {output}.")
    echo(f"Decision: {get_presenter(get_model_task(model)).format_decision(model)}.")
    if tune:
        selected_values = ", ".join(f"{name}={value}" for name, value in record.tuned_parameters.items())
        echo(f"Selected by tuning: {selected_values}.")
    if record.skipped_count:
        sys.exit(EXIT_ROWS_FAILED)


@click.command()
@click.argument("model_path", metavar="MODEL")
@click.option("--output", "-o", metavar="MODEL", required=True, help="Model file to write.")
@options.positive
@options.score_column
@options.map_labels
@options.target_sensitivity
@options.target_specificity
@options.distinct_patients
@options.overwrite
@inputs.dataset
@options.skip_unreadable
@options.device
@options.threads
def calibrate(
    model_path: str,
    load_input: DatasetLoader,
    output: str,
    overwrite: bool,
    device: str,
    threads: int | None,
    **calibration_params: Any,
) -> None:
    """Refit a model's probabilities and thresholds on a few labelled local images."""
    from fastcxr.persistence.models import save_model
    from fastcxr.report.file_summary import format_calibration
    from fastcxr.report.task_presenters import get_presenter
    from fastcxr.store.output_checks import check_output
    from fastcxr.tasks.selection import get_model_task
    from fastcxr.workflows.calibrate import calibrate

    model, dataset = load_model_on_device(model_path, device, threads), load_input()
    check_output(output, overwrite, list_input_paths(dataset))
    model = calibrate(model, dataset, **calibration_params)
    save_model(model, output)
    _echo_recipe(model)
    echo(f"Calibrated on {format_calibration(model.training_.calibration)}. Wrote {output}.")
    echo(f"Decision: {get_presenter(get_model_task(model)).format_decision(model)}.")
    if model.training_.calibration.skipped_count:
        sys.exit(EXIT_ROWS_FAILED)


@click.command()
@click.argument("model_path", metavar="MODEL")
@click.option("--output", "-o", metavar="FILE.csv", required=True, help="Predictions file to write.")
@options.threshold
@click.option(
    "--positive", metavar="LABEL", help="Class to which --threshold applies, if the model has no positive class."
)
@click.option(
    "--keep", metavar="COLUMNS", default=(), multiple=True, help="Columns of INPUT to copy to the output, or all."
)
@options.answer_unsure
@click.option("--explain", metavar="DIRECTORY", help="Also write each image's attribution map to this directory.")
@options.explain_labels
@options.overwrite
@inputs.dataset
@options.device
@options.threads
def predict(
    model_path: str,
    load_input: DatasetLoader,
    output: str,
    keep: tuple[str, ...],
    explain: str | None,
    explain_labels: tuple[str, ...],
    overwrite: bool,
    device: str,
    threads: int | None,
    **decision_params: Any,
) -> None:
    """Write each image's predicted class, findings or score, and calibrated probabilities."""
    from fastcxr.io.output import write_csv
    from fastcxr.report.task_presenters import get_presenter
    from fastcxr.store.output_checks import check_no_overlap, check_output
    from fastcxr.tasks.selection import get_model_task
    from fastcxr.workflows.predict import predict

    model, dataset = load_model_on_device(model_path, device, threads), load_input()
    check_output(output, overwrite, list_input_paths(dataset))
    if explain:
        check_no_overlap(explain, list_input_paths(dataset), is_store=True)
        if os.path.exists(explain) and os.listdir(explain) and not overwrite:
            raise ParameterError(f"--explain {explain} is not empty. Choose another directory, or add --overwrite.")
    labels = resolve_model_labels(explain_labels, model)
    table = predict(model, dataset, keep=",".join(keep) or (), **decision_params)
    task = get_model_task(model)
    if explain:
        add_attribution_columns(table, model, dataset, explain, labels)
    write_csv(output, list(table.columns), table.itertuples(index=False))
    counts = get_presenter(task).format_prediction_counts(table["prediction"])
    _echo_recipe(model)
    echo(f"Wrote {format_count(len(table), 'row')} ({counts}) to {output}.")
    if "error" in table:
        sys.exit(EXIT_ROWS_FAILED)


def _echo_recipe(model: BaseEstimator) -> None:
    from fastcxr.models.training_record import format_recipe

    echo(f"Recipe: {format_recipe(model)}.")


def load_model_on_device(path: str, device: str, threads: int | None) -> ImagePipeline:
    """Load the model at `path`, and set `device` and `n_jobs` on all of its estimators."""
    from fastcxr.features.parameters import set_shared_parameters
    from fastcxr.kernels.device import should_use_gpu
    from fastcxr.persistence.models import load_model

    should_use_gpu(device)  # raises if the device is unavailable, before the model is read
    model = load_model(path)
    set_shared_parameters(model, device=device, n_jobs=threads)
    return model
