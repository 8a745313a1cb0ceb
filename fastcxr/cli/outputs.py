"""A command's result files, whose paths are validated before the computation starts."""

from __future__ import annotations

import os
import re
import sys
from typing import TYPE_CHECKING, Any

import click

from fastcxr._utils.messages import select_public_text
from fastcxr.cli.console import EXIT_ROWS_FAILED
from fastcxr.exceptions import ParameterError

if TYPE_CHECKING:
    from fastcxr.datasets.dataset import Dataset
    from fastcxr.workflows.audit import Audit
    from fastcxr.workflows.audit.images import AuditedImages
    from fastcxr.workflows.compare import Comparison
    from fastcxr.workflows.data.prepared_dataset import PreparedDataset
    from fastcxr.workflows.evaluation.result import Evaluation
    from fastcxr.workflows.monitor import Monitoring
    from fastcxr.workflows.reproduce.common import Reproduction

    Result = Audit | Comparison | Evaluation | Monitoring | Reproduction

# Parameters whose values may be or contain paths.
_PATH_PARAMETERS = ("model_path", "base_model_path", "assignments", "vary", "tune", "backbones")


def list_input_paths(*datasets: Dataset) -> list[str]:
    """Return every file that the running command may read: tables, images, masks, models, networks and the key."""
    from fastcxr.datasets.filters import list_filter_files
    from fastcxr.datasets.privacy import get_key_path
    from fastcxr.io.run_length import is_run_length_text
    from fastcxr.persistence.shipped_models import MODEL_DIRECTORY

    params = click.get_current_context().params
    arguments: list[str] = []
    for name in _PATH_PARAMETERS:
        if value := params.get(name):
            arguments += [value] if isinstance(value, str) else value
    argument_tokens = [token for argument in arguments for token in re.split("[=,@]", argument)]
    paths = [get_key_path(), *map(str, MODEL_DIRECTORY.glob("*.model")), *arguments, *argument_tokens]
    if test_filter := params.get("test_where"):
        paths += list_filter_files(test_filter)
    for dataset in datasets:
        columns = dataset.table.columns
        mask_columns = [name for name in columns if "mask" in name.lower() or name in paths]
        paths += [dataset.origin, *dataset.list_input_files(), *dataset.paths]
        mask_paths = (value for name in mask_columns for value in columns[name] if not is_run_length_text(value))
        paths += [os.path.join(dataset.root, mask_path) for mask_path in mask_paths]
    return paths


class ResultWriter:
    """Writes the files of --json and --report. The constructor validates their paths and `other_paths`."""

    def __init__(
        self,
        datasets: list[Dataset],
        *other_paths: str | None,
        json_path: str | None,
        report: str | None,
        title: str | None,
        no_images: bool,
        show_identifiers: bool,
        overwrite: bool,
    ) -> None:
        from fastcxr.store.output_checks import check_output

        self.datasets = datasets
        self.json_path = json_path
        self.report_path = report
        self.title = title
        self.include_images = not no_images
        self.show_identifiers = show_identifiers
        output_paths = [path for path in (*other_paths, json_path, report) if path]
        if len({os.path.realpath(path) for path in output_paths}) < len(output_paths):
            raise ParameterError("two outputs resolve to the same file. Pass a different path for each.")
        for path in output_paths:
            check_output(path, overwrite, list_input_paths(*datasets))

    def write_results(
        self, result: Result, prepared_dataset: PreparedDataset | AuditedImages, explain_labels: tuple[str, ...] = ()
    ) -> None:
        """Write `result`, then exit with EXIT_ROWS_FAILED if an image of `prepared_dataset` failed."""
        from fastcxr.io.output import write_json

        context = click.get_current_context()
        notes = list(context.obj.messages) if self.show_identifiers else context.obj.get_public_notes()
        if self.json_path:
            record = result.to_dict() if self.show_identifiers else select_public_text(result.to_dict())
            write_json(self.json_path, record | {"notes": notes})
        if self.report_path:
            from fastcxr.cli.command_record import format_command
            from fastcxr.report.reports import write_report

            command = format_command(context, self.datasets)
            options: dict[str, Any] = {
                "title": self.title,
                "images": self.include_images,
                "show_identifiers": self.show_identifiers,
            }
            write_report(
                result, self.report_path, command=command, notes=notes, explain_labels=explain_labels, **options
            )
        if prepared_dataset.failures:
            sys.exit(EXIT_ROWS_FAILED)
