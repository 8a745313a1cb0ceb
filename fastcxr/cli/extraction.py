"""The commands extract and export."""

import re
import sys
from pathlib import Path
from typing import Any

import click

from fastcxr._utils.messages import format_count
from fastcxr.cli import inputs, options
from fastcxr.cli.console import EXIT_ROWS_FAILED, LogCollector, echo
from fastcxr.cli.inputs import DatasetLoader
from fastcxr.cli.options import ReadOptionsFactory
from fastcxr.cli.value_parsing import parse_assignments
from fastcxr.exceptions import ParameterError


def _parse_shard(context: click.Context, option: click.Parameter, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)):
        raise click.BadParameter(f"expected I/N, as in 3/8, not {text!r}.")
    return int(match[1]), int(match[2])


@click.command()
@click.option(
    "--output", "-o", metavar="STORE", required=True, help="Feature store to create, resume or update incrementally."
)
@click.option("--features", metavar="NAMES", help="Comma-separated features to extract.  [default: hog]")
@click.option("--recipe", metavar="NAME", help="Extract the features of this recipe, such as aligned.")
@options.align
@click.option("--model", metavar="MODEL", help="Extract the input features of this model's classifier.")
@options.assignments
@options.device
@click.option(
    "--workers", "-j", type=click.IntRange(min=1), help="Number of worker processes.  [default: all available CPUs]"
)
@click.option(
    "--shard",
    metavar="I/N",
    default="0/1",
    callback=_parse_shard,
    help="Extract only part I of N, for parallel jobs. Number the parts from either 0 or 1.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--strict", is_flag=True, help="Stop at the first image that cannot be processed.")
@click.option("--image-timeout", metavar="SECONDS", type=float, help="Timeout for one image.  [default: 120]")
@options.overwrite
@inputs.dataset
@options.read_options
@click.pass_obj
def extract(
    log_collector: LogCollector,
    load_input: DatasetLoader,
    build_read_options: ReadOptionsFactory,
    output: str,
    features: str | None,
    recipe: str | None,
    align: str | None,
    model: str | None,
    assignments: tuple[str, ...],
    device: str,
    workers: int | None,
    shard: tuple[int, int],
    scheduler: str | None,
    strict: bool,
    image_timeout: float | None,
    overwrite: bool,
) -> None:
    """Extract each image's features to a store. Repeating the command resumes it, or adds new images."""
    from fastcxr.extraction.extract import extract
    from fastcxr.extraction.worker import RowFailedError

    feature_params = parse_assignments(assignments)
    device_source = click.get_current_context().get_parameter_source("device")
    has_explicit_device = device_source is not click.core.ParameterSource.DEFAULT
    if has_explicit_device and feature_params.get("device", device) != device:
        raise ParameterError(f"--device {device} conflicts with --set device={feature_params['device']}. Remove one.")
    optional_params: dict[str, Any] = {"align": align, "image_timeout": image_timeout}
    explicit_params = {name: value for name, value in optional_params.items() if value is not None}
    try:
        result = extract(
            load_input(),
            output,
            features,
            recipe=recipe,
            model=model,
            read_options=build_read_options(),
            device=feature_params.pop("device", device),
            n_jobs=workers,
            shard=shard,
            scheduler=scheduler,
            strict=strict,
            overwrite=overwrite,
            feature_params=feature_params,
            **explicit_params,
        )
    except RowFailedError as error:
        log_collector.echo_stderr(f"Stopped by --strict: {error}")
        sys.exit(EXIT_ROWS_FAILED)
    row_count = result.store.n_rows
    pending_note = f", {result.pending:,} pending in other shards" if result.pending else ""
    completed_count = row_count - result.failed - result.pending
    store_name = output if result.store.path == Path(output).resolve() else f"The incremental update of {output}"
    status_counts = f"{completed_count:,} done, {result.failed:,} failed{pending_note}"
    echo(f"Features: {', '.join(result.store.settings['features']) or 'those of the model'}.")
    echo(f"{store_name} has {format_count(row_count, 'row')}: {status_counts}.")
    if result.failed:
        sys.exit(EXIT_ROWS_FAILED)


@click.command()
@click.argument("store")
@click.option("--output", "-o", metavar="FILE", required=True, help=".npy: the matrix. .csv: the rows. .parquet: both.")
@options.overwrite
def export(store: str, output: str, overwrite: bool) -> None:
    """Export a feature store to a single file."""
    from fastcxr.store.export import export_features

    export_features(store, output, overwrite)
    is_row_table = output.lower().endswith(".csv")
    echo(f"Wrote {output}.{' It has the rows only: export the features as .npy or .parquet.' if is_row_table else ''}")
