"""Options that load and filter a command's input and test datasets."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from fastcxr.cli.options import Decorator, bundle_options
from fastcxr.exceptions import ParameterError

if TYPE_CHECKING:
    from fastcxr.datasets.dataset import Dataset

DatasetLoader = Callable[..., "Dataset"]
TestDatasetLoader = Callable[..., "Dataset | None"]


def _load_dataset(source: str, columns: str | None, no_tags: bool, **load_params: Any) -> Dataset:
    from fastcxr.datasets.loading import load_dataset

    return load_dataset(source, columns=columns or (), tags=not no_tags, **load_params)


dataset = bundle_options(
    "load_input",
    _load_dataset,
    {
        "source": click.argument("source", metavar="INPUT"),
        "where": click.option(
            "--where",
            metavar="FILTER",
            multiple=True,
            help='Keep the rows that match, as in "source == cohen and age > 17".',
        ),
        "root": click.option(
            "--root",
            metavar="DIRECTORY",
            help="Directory or archive of the images.  [default: the manifest's directory]",
        ),
        "join": click.option(
            "--join", metavar="TABLE", multiple=True, help="Join this table's columns to the rows; repeatable."
        ),
        "on": click.option(
            "--on",
            metavar="KEY",
            multiple=True,
            help="Column to --join on, or INPUT_COLUMN=TABLE_COLUMN.  [default: file, accession, study or patient]",
        ),
        **{
            f"{role}_column": click.option(f"--{role}-column", metavar="NAME", help=f"Column that holds the {role}.")
            for role in ("path", "label", "patient", "source")
        },
        "patient_pattern": click.option(
            "--patient-pattern", metavar="REGEX", help="Extract the patient ID from each path, as in '^(\\d+)_'."
        ),
        "columns": click.option("--columns", metavar="A,B", help="Column names for a table without a header."),
        "label_separator": click.option(
            "--label-separator",
            metavar="TEXT",
            default="|",
            show_default=True,
            help="Separator between the findings of one label.",
        ),
        "encoding": click.option(
            "--encoding", default="utf-8-sig", help="Text encoding of the tables.  [default: UTF-8]"
        ),
        "no_tags": click.option(
            "--no-tags", is_flag=True, help="Do not read the patient or other columns from DICOM tags."
        ),
        "keep_ids": click.option(
            "--keep-ids", is_flag=True, help="Write the IDs from DICOM tags to outputs, instead of pseudonyms."
        ),
        "skip_missing": click.option("--skip-missing", is_flag=True, help="Exclude rows whose file does not exist."),
    },
)

# The input options that have a --test-... counterpart.
_TEST_OPTION_METAVARS = {
    "root": "DIRECTORY",
    "join": "TABLE",
    "on": "KEY",
    **{f"{role}_column": "NAME" for role in ("path", "label", "patient", "source")},
    "patient_pattern": "REGEX",
    "columns": "A,B",
    "label_separator": "TEXT",
    "encoding": "TEXT",
}


def _load_test_dataset(
    load_input: DatasetLoader, where: str | None = None, *, test: str | None, **option_values: object
) -> Dataset | None:
    """Return the test set, or None without --test. It inherits the input's options, except root, filters and joins."""
    explicit_params = {
        name.removeprefix("test_"): value for name, value in option_values.items() if value not in (None, ())
    }
    if test is None:
        if explicit_params:
            option_name = "--test-" + next(iter(explicit_params)).replace("_", "-")
            raise ParameterError(f"{option_name} requires a test set. Add --test INPUT, or remove {option_name}.")
        return None
    reset_params: dict[str, object] = {"root": None, "join": (), "on": ()}
    if explicit_params.keys() & {"patient_column", "patient_pattern"}:
        reset_params |= {"patient_column": None, "patient_pattern": None}
    return load_input(source=test, where=where or (), **reset_params | explicit_params)


def _make_test_option(name: str, metavar: str) -> Decorator:
    flag = name.replace("_", "-")
    is_repeatable = name in ("join", "on")
    return click.option(f"--test-{flag}", metavar=metavar, multiple=is_repeatable, help=f"As --{flag}, for --test.")


test_dataset = bundle_options(
    "load_test_input",
    _load_test_dataset,
    {
        "test": click.option(
            "--test", metavar="INPUT", help="Evaluate on this external test set instead of cross-validating."
        ),
        **{f"test_{name}": _make_test_option(name, metavar) for name, metavar in _TEST_OPTION_METAVARS.items()},
    },
)
