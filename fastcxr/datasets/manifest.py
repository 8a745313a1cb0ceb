"""Writes a dataset as a CSV manifest that loads as the same rows with default parameters."""

import os
from contextlib import suppress
from functools import cache

from fastcxr._utils.typing import StrPath
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.schema import ROLE_NAMES
from fastcxr.exceptions import InputError
from fastcxr.io.filesystem import is_file
from fastcxr.io.image.formats import has_image_suffix
from fastcxr.io.output import write_csv
from fastcxr.io.urls import is_url
from fastcxr.tables.values import normalize_name


def write_manifest(dataset: Dataset, output: StrPath) -> None:
    """Write `dataset` to `output`, with the role columns first and paths relative to the directory of `output`."""
    output_directory = os.path.dirname(os.path.realpath(output))
    columns = {role: values for role in ROLE_NAMES if (values := dataset.role(role))}
    columns["path"] = _make_paths_relative(dataset.paths, output_directory)
    if "label" in columns and (separator := dataset.label_separator):
        columns["label"] = ["|".join(part.strip() for part in value.split(separator)) for value in columns["label"]]
    for name, values in dataset.table.columns.items():
        if name not in dataset.roles.values():
            paths = _find_column_files(dataset, name)
            while name in columns or normalize_name(name) in dataset.roles:
                name = f"original_{name}"
            columns[name] = _make_paths_relative(paths, output_directory) if paths else values
    write_csv(output, list(columns), zip(*columns.values(), strict=True))


def _find_column_files(dataset: Dataset, column: str) -> list[str] | None:
    """Return the paths in `column` if it names files other than the images, such as masks, or else None."""
    if any(map(is_url, dataset.table.columns[column])) and "mask" not in column.lower():
        return None  # a column of links causes no requests
    if "mask" in column.lower() or has_image_suffix(next(filter(None, dataset.table.columns[column]), "")):
        with suppress(InputError):  # names that match several files are not paths
            paths = dataset.resolve_file_column(column)
            is_other_file = [
                file != path and is_file(file) for file, path in zip(paths, dataset.paths, strict=True) if file
            ]
            if sum(is_other_file) > (0 if "mask" in column.lower() else len(is_other_file) / 2):
                return paths
    return None


def _make_paths_relative(paths: list[str], start: str) -> list[str]:
    """Return `paths` relative to the directory `start`, with forward slashes. URLs are unchanged."""

    @cache
    def compute_prefix(directory: str) -> str:
        try:
            relative_path = os.path.relpath(os.path.realpath(directory), start)
        except ValueError:  # on another drive
            relative_path = directory
        return "" if relative_path == "." else relative_path.replace(os.sep, "/") + "/"

    return [
        file if not file or is_url(file) else compute_prefix(os.path.dirname(file)) + os.path.basename(file)
        for file in paths
    ]
