"""Loads a dataset: opens its source, then applies patient IDs, joins, label normalization and filters."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import StrPath
from fastcxr.datasets.collection_tables import merge_reader_rows, split_hierarchical_findings
from fastcxr.datasets.dataset import Dataset, DatasetLike, DatasetSource, TableSource
from fastcxr.datasets.directory_names import find_path_patients
from fastcxr.datasets.discovery import find_unlisted_images
from fastcxr.datasets.filters import apply_filters
from fastcxr.datasets.join import apply_joins, pair_join_keys
from fastcxr.datasets.label_tables import NO_FINDING, clear_absent_findings, join_findings, merge_image_rows
from fastcxr.datasets.patients import (
    add_tag_columns,
    drop_patient_directory_column,
    extract_patients,
    find_collection_patients,
)
from fastcxr.datasets.schema import ROLE_NAMES, find_roles
from fastcxr.datasets.sources import has_directory_labels, is_dataframe, open_source
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.io import filesystem
from fastcxr.io.image.formats import has_image_suffix
from fastcxr.io.remote.objects import clear_metadata_cache
from fastcxr.io.urls import make_absolute
from fastcxr.tables.pseudonyms import has_pseudonyms

_MERGED_ROW = format_message("Merged into another row of the same file")


def load_dataset(
    source: DatasetSource,
    *,
    where: str | Sequence[str] | None = (),
    root: StrPath | None = None,
    join: TableSource | Sequence[TableSource] = (),
    on: str | Sequence[str] = (),
    path_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    source_column: str | None = None,
    patient_pattern: str | None = None,
    columns: str | Sequence[str] = (),
    label_separator: str = "|",
    encoding: str = "utf-8-sig",
    tags: bool = True,
    keep_ids: bool = False,
    skip_missing: bool = False,
) -> Dataset:
    """Load a dataset from a table, a directory of images, a feature store or a list of paths. No image is decoded.

    Parameters
    ----------
    source : str, path-like, DataFrame, or iterable of paths
        A table file is CSV, a workbook or Parquet; "labels.xlsx#2021" selects a sheet. The subdirectories of a
        directory are labels. A tar or zip archive is read as a directory, and a path may refer to one of its members.
        Any path but that of a store may be a URL, such as "s3://bucket/labels.csv".
    where : str or sequence of str
        Filters that every row must pass, such as "source == cohen and view in (PA, AP)" or "path in @test_list.txt".
    root : str or path-like, optional
        The base directory of relative paths. Defaults to the table's directory, or else the working directory. For a
        store, the current location of its images.
    join : str, path-like or DataFrame, or a sequence of them
        Tables whose columns are added to the rows that they match.
    on : str or sequence of str
        The key of each join: a name, "input_column=table_column", or a comma-separated list. Defaults to the most
        specific key that both tables have, of file name, accession number, study and patient.
    path_column, label_column, patient_column, source_column : str, optional
        Columns to use instead of those detected by name.
    patient_pattern : str, optional
        A regular expression that finds the patient in each path.
    columns : str or sequence of str
        The names of the columns, for a table without a header.
    label_separator : str
        The separator between several findings in one label.
    encoding : str
        The text encoding of the tables.
    tags : bool
        Read the patient, view, date and other metadata from DICOM tags, where the table has no such column.
    keep_ids : bool
        Keep the IDs from DICOM tags in the table, and therefore in stores and other outputs, instead of pseudonyms.
    skip_missing : bool
        Exclude and count rows whose file does not exist.

    Returns
    -------
    Dataset
        Has `rows`, a DataFrame of strings, and the image `paths`. Every workflow accepts a dataset.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> set(fastcxr.load_dataset(manifest, where="label == clear").rows["label"])
    {'clear'}
    """
    clear_metadata_cache()
    if root is not None:
        root = make_absolute(root)
        if filesystem.is_listable(root) and not filesystem.is_directory(root):
            raise ParameterError(
                f"The value of {format_parameter('root')}, {root}, is not a directory or an archive. Specify the "
                "one that contains the images."
            )
    if patient_column and patient_pattern:
        raise ParameterError(
            f"Parameters {format_parameter('patient_column')} and {format_parameter('patient_pattern')} are "
            "mutually exclusive. Set only one."
        )
    joins = pair_join_keys(join, on)
    header = [name.strip() for name in columns.split(",")] if isinstance(columns, str) else list(columns)
    dataset = open_source(source, root, path_column, header, encoding)
    dataset = replace(dataset, input_row_count=len(dataset), encoding=encoding)
    if label_separator != "|":
        dataset = replace(dataset, label_separator=label_separator)
    is_table = not dataset.stored and bool(dataset.input_paths or is_dataframe(source))
    if is_table:
        dataset = _merge_readers(dataset)
    role_columns = {"path": path_column, "label": label_column, "patient": patient_column, "source": source_column}
    role_columns = {role: name or dataset.roles.get(role) for role, name in role_columns.items()}
    dataset = _assign_patients(dataset, role_columns["patient"], patient_pattern, tags)
    role_columns["patient"] = patient_column or dataset.roles.get("patient")
    if has_directory_labels(dataset):
        dataset = replace(dataset, table=drop_patient_directory_column(dataset.table, "label"))
    if joins:
        dataset = apply_joins(dataset, joins, label_column, encoding)
    if is_table:
        _log_unlisted_images(dataset)
    dataset = _normalize_labels(replace(dataset, roles=find_roles(dataset.table, role_columns, dataset.origin)))
    dataset = apply_filters(replace(dataset, unfiltered=dataset), (where,) if isinstance(where, str) else where or ())
    if skip_missing:
        dataset = _exclude_missing_files(dataset)
    if keep_ids:
        pseudonymized_columns = [name for name, values in dataset.table.columns.items() if has_pseudonyms(values)]
        real_ids = {
            name: dataset.table.pseudonym_map.resolve_qualified(dataset.table.columns[name])
            for name in pseudonymized_columns
        }
        dataset = replace(dataset, table=dataset.table.with_columns(real_ids))
    duplicate_paths = [path for path, count in Counter(dataset.paths).items() if count > 1 and path]
    if duplicate_paths and not dataset.stored:
        log.warning(
            format_message(
                "Found duplicate rows for {}: {}.",
                format_count(len(duplicate_paths), "file"),
                format_truncated_list(duplicate_paths, 3),
            )
        )
    return dataset


def ensure_dataset(data: DatasetLike) -> Dataset:
    return data if isinstance(data, Dataset) else load_dataset(data)


def _merge_readers(dataset: Dataset) -> Dataset:
    table, first_rows = merge_reader_rows(dataset.table, dataset.roles["path"], dataset.label_separator)
    if len(table) == len(dataset):
        return dataset
    return replace(dataset.keep_rows(first_rows, _MERGED_ROW), table=table)


def _log_unlisted_images(dataset: Dataset) -> None:
    """Log the images that share a directory with a row's image but are not listed in any column."""
    unlisted = find_unlisted_images(dataset.paths)
    for column, values in dataset.table.columns.items():
        may_name_files = "mask" in column.lower() or has_image_suffix(next(filter(None, values), ""))
        if unlisted and may_name_files and column != dataset.roles["path"]:
            with suppress(InputError):  # names that match several files are not paths
                listed = set(map(os.path.normpath, dataset.resolve_file_column(column)))
                unlisted = [path for path in unlisted if os.path.normpath(path) not in listed]
    if unlisted:
        image_count = format_count(len(unlisted), "image")
        log.info(
            format_message(
                "Found {} in the same directories that the table does not list: {}.",
                image_count,
                format_truncated_list(unlisted, 3),
            )
        )


def _assign_patients(dataset: Dataset, column: str | None, pattern: str | None, tags: bool) -> Dataset:
    """Assign the patient column from `pattern`, `column`, the DICOM tags or the paths, in that order of precedence."""
    table = dataset.table
    if pattern:
        table = table.with_columns(
            {table.find_column("patient") or "patient": extract_patients(dataset.names, pattern)}
        )

    def find_patient_column() -> str | None:
        return (table.find_column(column) if column else None) or table.find_first_column(ROLE_NAMES["patient"])

    if tags and not dataset.stored:
        table = add_tag_columns(table, dataset.paths, dataset.names, has_patient=bool(find_patient_column()))
    if not find_patient_column() and (patients := find_collection_patients(dataset.names)):
        table = table.with_columns({"patient": patients})
    if not (find_patient_column() or dataset.stored) and (
        patients := find_path_patients(dataset.names, has_directory_labels(dataset))
    ):
        log.info(
            format_message(
                "Inferred the patient IDs from the paths. Set {} to override this.", format_parameter("patient_pattern")
            )
        )
        table = table.with_columns({"patient": patients})
    if patient_column := table.find_column("patient") if pattern else find_patient_column():
        if not column and table.find_column("patient") is None:
            log.info(
                format_message(
                    "Using column {} as the patient. Set {} to override this.",
                    mark_public(repr(patient_column)),
                    format_parameter("patient_column"),
                )
            )
        return replace(dataset, table=table, roles=dataset.roles | {"patient": patient_column})
    return replace(dataset, table=table)


def _normalize_labels(dataset: Dataset) -> Dataset:
    """Return `dataset` with one row per image, and its findings joined by the label separator."""
    if not (column := dataset.roles.get("label")):
        return dataset
    labels, is_absent = (
        (dataset.table.columns[column], []) if dataset.stored else clear_absent_findings(dataset.table, column)
    )
    labels = split_hierarchical_findings(labels, dataset.label_separator)
    table = dataset.table.with_columns({column: join_findings(labels, dataset.label_separator)})
    table, first_rows = merge_image_rows(table, dataset.paths, dataset.roles, dataset.label_separator)
    if any(is_absent):
        labels_and_rows = zip(table.columns[column], first_rows, strict=True)
        table = table.with_columns(
            {column: [value or (NO_FINDING if is_absent[row] else "") for value, row in labels_and_rows]}
        )
    if len(first_rows) < len(dataset):
        dataset = dataset.keep_rows(first_rows, _MERGED_ROW)
    return replace(dataset, table=table)


def _exclude_missing_files(dataset: Dataset) -> Dataset:
    missing = dataset.missing_rows()
    if len(missing) == len(dataset):
        raise InputError(
            f"None of the image files exists, such as {dataset.paths[0]}. Set {format_parameter('root')} to "
            "their directory."
        )
    if missing:
        log.warning(
            format_message(
                "Excluded {} without a file: {}.",
                format_count(len(missing), "row"),
                format_truncated_list(map(dataset.format_row, missing), 3),
            )
        )
    return dataset.keep_rows(sorted(set(range(len(dataset))) - set(missing)), "File not found", is_requested=False)
