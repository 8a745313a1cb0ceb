"""The command lungs."""

import os
import sys
from pathlib import Path

import click

from fastcxr._utils.messages import format_count, format_truncated_list, log
from fastcxr.cli import inputs, options
from fastcxr.cli.console import EXIT_ROWS_FAILED, echo
from fastcxr.cli.inputs import DatasetLoader
from fastcxr.cli.options import ReadOptionsFactory
from fastcxr.cli.outputs import list_input_paths
from fastcxr.exceptions import ParameterError


@click.command()
@click.option(
    "--output", "-o", metavar="DIRECTORY", required=True, help="Output directory for masks/, lungs.csv and lungs.html."
)
@click.option(
    "--sheet",
    metavar="N",
    type=click.IntRange(0, 2000),
    default=200,
    help="Show the N lowest-confidence images on the contact sheet, from 0 to 2,000.  [default: 200]",
)
@options.show_identifiers
@options.overwrite
@inputs.dataset
@options.read_options
@options.threads
def lungs(
    load_input: DatasetLoader,
    build_read_options: ReadOptionsFactory,
    output: str,
    sheet: int,
    show_identifiers: bool,
    overwrite: bool,
    threads: int | None,
) -> None:
    """Segment the lungs and heart, and measure the cardiothoracic ratio. Write masks, a table and a contact sheet."""
    from fastcxr.features.outcomes import report_image_records
    from fastcxr.io.image.types import ReadOptions
    from fastcxr.report.heart import format_heart_summary
    from fastcxr.report.lungs import SHEET_FILENAME, TABLE_FILENAME, LungMaskWriter
    from fastcxr.store.output_checks import check_no_overlap, check_output

    dataset = load_input()
    output_directory = Path(output)
    check_no_overlap(output, list_input_paths(dataset), is_store=True)
    if output_directory.is_dir() and os.listdir(output_directory) and not overwrite:
        raise ParameterError(f"--output {output} is not empty. Choose another directory, or add --overwrite.")
    survey = LungMaskWriter(dataset, output_directory, sheet)
    for mask_directory in (survey.mask_directory, survey.heart_mask_directory):  # may link to an input directory
        check_no_overlap(mask_directory, list_input_paths(dataset), is_store=True)
    for name in (TABLE_FILENAME, SHEET_FILENAME):
        check_output(output_directory / name, overwrite, list_input_paths(dataset))
    outcomes = survey.write_masks(ReadOptions(**build_read_options() or {}), threads)
    if low_confidence_rows := survey.get_low_confidence_rows():
        image_names = format_truncated_list(map(dataset.format_row, low_confidence_rows))
        log.warning(f"Low lung confidence for {format_count(len(low_confidence_rows), 'image')}: {image_names}.")
    # The usual warning about low confidence would recommend this command.
    records = {row: record._replace(lung_confidence=None) for row, record in enumerate(outcomes)}
    if failure_report := report_image_records(records, len(dataset), dataset.format_row):
        log.warning(failure_report)
    survey.write_table(outcomes)
    survey.write_sheet(show_identifiers)
    echo(f"{survey.format_summary()} Wrote masks, {TABLE_FILENAME} and {SHEET_FILENAME} in {output}.")
    echo(format_heart_summary(survey.heart_rows))
    if failure_report:
        sys.exit(EXIT_ROWS_FAILED)
