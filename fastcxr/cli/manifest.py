"""The command manifest."""

import os

import click

from fastcxr._utils.messages import format_count
from fastcxr.cli import inputs, options
from fastcxr.cli.console import echo
from fastcxr.cli.inputs import DatasetLoader
from fastcxr.cli.outputs import list_input_paths
from fastcxr.exceptions import ParameterError


@click.command()
@click.option("--output", "-o", metavar="FILE.csv", required=True, help="Manifest file to write.")
@options.overwrite
@inputs.dataset
def manifest(load_input: DatasetLoader, output: str, overwrite: bool) -> None:
    """Write the parsed rows of INPUT, after joins and filters, for checking or editing."""
    from fastcxr.datasets.manifest import write_manifest
    from fastcxr.store.output_checks import check_output

    if os.path.splitext(output)[1].lower() not in (".csv", ".txt", ""):
        raise ParameterError(f"--output {output} has an unsupported extension: a manifest is CSV. Use .csv.")
    dataset = load_input()
    check_output(output, overwrite, list_input_paths(dataset))
    write_manifest(dataset, output)
    patients = dataset.role("patient")
    missing_count = len(dataset.missing_rows())
    patient_note = f" of {format_count(len(set(patients) - {''}), 'patient')}" if patients else ""
    missing_note = f"; {missing_count:,} without a file" if missing_count else ""
    echo(f"Wrote {output}: {format_count(len(dataset), 'row')}{patient_note}{missing_note}.")
