"""Left-joins tables to a dataset. No row of the dataset is dropped or repeated."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.datasets.collection_tables import merge_reader_rows
from fastcxr.datasets.dataset import Dataset, TableSource
from fastcxr.datasets.label_tables import join_findings, merge_image_rows
from fastcxr.datasets.schema import (
    COLUMN_NAMES,
    KEY_TYPES,
    ROLE_NAMES,
    find_column,
    get_column_aliases,
    get_column_type,
    is_id_column,
    is_identifier_name,
)
from fastcxr.datasets.sources import has_directory_labels, is_dataframe
from fastcxr.exceptions import InputError, ParameterError, TableError
from fastcxr.io.urls import make_absolute
from fastcxr.tables.dates import parse_dates
from fastcxr.tables.keys import compute_file_keys, compute_id_keys
from fastcxr.tables.pseudonyms import has_pseudonyms
from fastcxr.tables.readers.files import read_table, split_sheet_name
from fastcxr.tables.readers.typed import read_dataframe
from fastcxr.tables.table import Table
from fastcxr.tables.values import compute_equality_key, normalize_identifier, normalize_name

ColumnPair = tuple[str, str]  # the names of a key column in the left and right tables
Join: TypeAlias = "tuple[TableSource, str | None]"  # a table, and its `on` value

_PERSONAL_DATA_COLUMN = re.compile(
    r"(patients?|pat|first|last|family|given|full|sur|fore)?name|dob|.*birth.*|.*address|.*phone.*|email|ssn"
    r"|(nhs|hospital|record|insurance)(number|no|id)|(post|zip)code"
)


def list_header_keys(on: str | None) -> list[str]:
    """Return the column names that identify the header of a table to be joined with the key `on`."""
    names = [key.rpartition("=")[2].strip() for key in on.split(",")] if on else KEY_TYPES
    return [alias for name in names for alias in get_column_aliases(name)]


def join_table(
    left: Table,
    roles: dict[str, str],
    right: Table,
    name: str,
    on: str | None,
    label_column: str | None,
    separator: str,
) -> Table:
    """Return `left` with the non-key columns of `right`, which are empty where no row matches.

    `on` is KEY or INPUT_COLUMN=TABLE_COLUMN, or a comma-separated list of these. If it is None, the most specific key
    that matches is used.
    """
    if not len(right):
        raise TableError(f"Table {name} has a header but no rows. Export it again.")
    if on:
        candidate_keys = [_parse_key_columns(left, roles, right, name, on)]
    else:
        candidate_keys = _find_shared_keys(left, roles, right, name)
    for pairs in candidate_keys:
        left_keys, right_keys = _compute_row_keys(left, roles, right, pairs)
        if not set(filter(None, right_keys)).isdisjoint(left_keys):
            break
    else:
        has_unresolved_ids = any(has_pseudonyms(left.resolve_column(column)) for column, _ in pairs)
        hint = (
            "The IDs are in the DICOM tags of image files that are missing. Restore those files"
            if has_unresolved_ids
            else f"Set {format_parameter('on')} to another key"
        )
        raise TableError(f"No row of {name} matches on {_format_key_columns(pairs)}. {hint}.")
    _check_one_patient_per_key(left, roles, pairs, left_keys, set(right_keys), name)

    label = right.find_column(label_column) if label_column else right.find_first_column(ROLE_NAMES["label"])
    if label and len(pairs) == 1 and _is_file_key(pairs[0], roles):
        right = right.with_columns({label: join_findings(right.columns[label], separator)})
        files = [key[0] if key else "" for key in right_keys]
        right, first_rows = merge_image_rows(right, files, {"path": pairs[0][1], "label": label}, separator)
        right_keys = [right_keys[row] for row in first_rows]
    key_columns = {column for _, column in pairs}
    added_columns = [column for column in right.columns if column not in key_columns]
    row_by_key = _index_rows_by_key(right, right_keys, set(left_keys), added_columns, name, pairs)
    matches = [row_by_key.get(key, -1) for key in left_keys]
    _log_join_result(left, roles, right, matches, sum(key not in row_by_key for key in right_keys), name, pairs)

    file_name = re.split(r"[/\\]", name)[-1]
    stem = re.sub(r"\W+", "_", re.sub(r"(\.\w+)+$", "", file_name))
    matched_columns = {
        column: [right.columns[column][row] if row >= 0 else "" for row in matches] for column in added_columns
    }
    return _add_columns(left, roles, matched_columns, matches, stem, label_column)


def _parse_key_columns(left: Table, roles: dict[str, str], right: Table, name: str, on: str) -> list[ColumnPair]:
    def find_key_column(table: Table, key: str, roles: dict[str, str], table_name: str) -> str:
        try:
            return find_column(table, key.strip(), roles)
        except InputError as error:
            raise TableError(
                f"Cannot join on {on!r}: invalid key for {table_name}. {error} If the column names differ, "
                f"use {format_parameter('on', 'INPUT_COLUMN=TABLE_COLUMN')}."
            ) from None

    return [
        (
            find_key_column(left, key.partition("=")[0], roles, "the input"),
            find_key_column(right, key.rpartition("=")[2], {}, name),
        )
        for key in on.split(",")
    ]


def _find_shared_keys(left: Table, roles: dict[str, str], right: Table, name: str) -> list[list[ColumnPair]]:
    """Return the candidate keys that `left` and `right` share, most specific first."""
    shared_columns = [
        (key_type, left_column, right_column)
        for key_type in KEY_TYPES
        if (left_column := roles.get(key_type) or left.find_first_column(COLUMN_NAMES[key_type]))
        and (right_column := right.find_first_column(COLUMN_NAMES[key_type]))
    ]
    if not shared_columns:
        raise TableError(
            f"Table {name} shares no file name, accession number, study or patient column with the input. "
            f"Specify the key with {format_parameter('on', 'INPUT_COLUMN=TABLE_COLUMN')}. Input columns: "
            f"{format_truncated_list(left.columns, 30)}. Columns of {name}: "
            f"{format_truncated_list(right.columns, 30)}."
        )
    # A table of examinations must not fall back to the patient key: it does not describe the patient's other images.
    specific_keys = [
        [(left_column, right_column)] for key_type, left_column, right_column in shared_columns if key_type != "patient"
    ]
    dates = [table.find_first_column(COLUMN_NAMES["study_date"]) for table in (left, right)]
    date_pairs = [(dates[0], dates[1])] if dates[0] and dates[1] else []
    patient_pair = shared_columns[0][1:]
    return specific_keys or [[patient_pair, *date_pairs]]


def _is_file_key(pair: ColumnPair, roles: dict[str, str]) -> bool:
    return pair[0] == roles["path"] or "path" in map(get_column_type, pair)


def _compute_row_keys(
    left: Table, roles: dict[str, str], right: Table, pairs: list[ColumnPair]
) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    """Return the key of each row of `left` and `right`. A key with an empty component is (), and matches nothing."""

    def compute_column_keys(pair: ColumnPair) -> tuple[list[str], list[str]]:
        if "study_date" in map(get_column_type, pair):
            return parse_dates(left.columns[pair[0]], pair[0]), parse_dates(right.columns[pair[1]], pair[1])
        compute_keys = compute_file_keys if _is_file_key(pair, roles) else compute_id_keys
        return compute_keys(left.resolve_column(pair[0]), right.columns[pair[1]])

    key_components = list(map(compute_column_keys, pairs))
    left_keys, right_keys = (
        [key if all(key) else () for key in zip(*column_keys, strict=True)]
        for column_keys in zip(*key_components, strict=True)
    )
    return left_keys, right_keys


def _check_one_patient_per_key(
    left: Table,
    roles: dict[str, str],
    pairs: list[ColumnPair],
    keys: Sequence[Hashable],
    used_keys: set[Hashable],
    name: str,
) -> None:
    """Raise TableError if two patients share a study key, as when a device numbers each patient's studies from 1."""
    key_types = {get_column_type(column) for column, _ in pairs}
    if "patient" not in roles or not key_types <= {"accession", "study", "study_uid"}:
        return
    patients, first_row_by_key = left.columns[roles["patient"]], dict[Hashable, int]()
    for row, key in enumerate(keys):
        if key and key in used_keys and patients[first_row := first_row_by_key.setdefault(key, row)] != patients[row]:
            files = " and ".join(left.columns[roles["path"]][index] for index in (first_row, row))
            raise TableError(
                f"Cannot join {name} on {_format_key_columns(pairs)}: {files} have the same key but belong to "
                "different patients. Add the patient to the key with "
                f"{format_parameter('on', 'patient,' + pairs[0][0])}."
            )


def _index_rows_by_key(
    right: Table,
    keys: Sequence[Hashable],
    used_keys: set[Hashable],
    added_columns: list[str],
    name: str,
    pairs: list[ColumnPair],
) -> dict[Hashable, int]:
    """Map each of `used_keys` to its first row in `right`. Raise TableError if rows with that key conflict."""
    row_by_key: dict[Hashable, int] = {}
    conflicts: dict[Hashable, str] = {}
    for row, key in enumerate(keys):
        if key and key in used_keys and (first := row_by_key.setdefault(key, row)) != row:
            conflicting_columns = [
                column
                for column in added_columns
                if not _are_values_equal(right.columns[column][first], right.columns[column][row])
            ]
            if conflicting_columns:
                conflicts.setdefault(
                    key, f"lines {right.lines[first]} and {right.lines[row]} differ in {conflicting_columns[0]!r}"
                )
    if conflicts:
        raise TableError(
            f"Cannot join {name} on {_format_key_columns(pairs)}: rows conflict for "
            f"{format_count(len(conflicts), 'key')}, where {format_truncated_list(conflicts.values(), 3)}. "
            "Keep one row per key, with all its findings in one value, or join on more columns, as in "
            f"{format_parameter('on', 'patient,study_date')}."
        )
    return row_by_key


def _are_values_equal(left: str, right: str) -> bool:
    return left == right or compute_equality_key(left) == compute_equality_key(right)


def _log_join_result(
    left: Table,
    roles: dict[str, str],
    right: Table,
    matches: list[int],
    unused_count: int,
    name: str,
    pairs: list[ColumnPair],
) -> None:
    unmatched_paths = [path for path, match in zip(left.columns[roles["path"]], matches, strict=True) if match < 0]
    log.info(
        format_message(
            "Joined {} on {}: {:,} of {} matched, and {:,} of the table's {} were unused.",
            name,
            mark_public(_format_key_columns(pairs)),
            len(left) - len(unmatched_paths),
            format_count(len(left), "row"),
            unused_count,
            format_count(len(right), "row"),
        )
    )
    if unmatched_paths:
        log.warning(
            format_message(
                "Table {} has no match for {}, whose joined columns are empty: {}.",
                name,
                format_count(len(unmatched_paths), "row"),
                format_truncated_list(unmatched_paths, 3),
            )
        )


def _add_columns(
    table: Table,
    roles: dict[str, str],
    joined_columns: dict[str, list[str]],
    matches: list[int],
    prefix: str,
    label_column: str | None,
) -> Table:
    """Return `table` with `joined_columns`. A name in use gets `prefix`, unless both columns hold the same values."""
    pseudonymized_columns = [name for name, values in table.columns.items() if has_pseudonyms(values[:100])]
    # The joined table must not reintroduce IDs that are pseudonymised in `table`.
    is_pseudonymized = roles["patient"] in pseudonymized_columns if "patient" in roles else bool(pseudonymized_columns)
    real_ids = [table.resolve_column(name) for name in pseudonymized_columns] if is_pseudonymized else []
    used_names = set(map(normalize_name, table.columns))
    new_columns = {}
    for column, values in joined_columns.items():
        name = column
        if existing := table.find_column(column):
            rows = zip(table.resolve_column(existing), values, matches, strict=True)
            if all(_are_values_equal(left, right) for left, right, match in rows if match >= 0):
                continue
        if normalize_name(name) in used_names:
            name = f"{prefix}_{column}"
            while normalize_name(name) in used_names:
                name += "2"
            if existing and not label_column and existing == table.find_first_column(ROLE_NAMES["label"]):
                raise TableError(
                    f"Both tables have the column {existing!r}, with different values. Set "
                    f"{format_parameter('label_column', existing)} to use the input's, or "
                    f"{format_parameter('label_column', name)} to use the joined table's."
                )
            log.info(
                format_message(
                    "Both tables have the column {}. The joined column is renamed to {}.",
                    mark_public(repr(existing or column)),
                    repr(name),
                )
            )
        is_identifying = is_id_column(column, {}) or _PERSONAL_DATA_COLUMN.fullmatch(normalize_name(column))
        if is_pseudonymized and (is_identifying or any(_matches_row_ids(ids, values) for ids in real_ids)):
            real_ids.append(values)
            values = table.pseudonym_map.pseudonymize(f"joined_{normalize_name(name)}", values)
        used_names.add(normalize_name(name))
        new_columns[name] = values
    return table.with_columns(new_columns)


def _matches_row_ids(ids: list[str], values: list[str]) -> bool:
    """Return whether most of `values` equal the `ids` of their rows."""
    match_count = sum(
        len(real_id) > 3 and normalize_identifier(real_id).lstrip("0") == normalize_identifier(value).lstrip("0")
        for real_id, value in zip(ids, values, strict=True)
    )
    return match_count > sum(map(bool, values)) / 2


def _format_key_columns(pairs: list[ColumnPair]) -> str:
    return " and ".join(
        repr(left_column) if left_column == right_column else f"{left_column!r} = {right_column!r}"
        for left_column, right_column in pairs
    )


def pair_join_keys(join: TableSource | Sequence[TableSource], on: str | Sequence[str]) -> list[Join]:
    """Return each table of `join` with its key from `on`, or with None if the key is to be inferred."""
    tables: list[TableSource] = [join] if isinstance(join, str | os.PathLike) or is_dataframe(join) else list(join)
    keys: list[str | None] = [on] if isinstance(on, str) else list(on)
    if keys and (not tables or len(keys) not in (1, len(tables))):
        raise ParameterError(
            f"Got {format_count(len(tables), 'table')} to join and {format_count(len(keys), 'key')}. Specify "
            f"one {format_parameter('on')} for each {format_parameter('join')}, one for all, or none."
        )
    if len(keys) <= 1:
        return [(table, keys[0] if keys else None) for table in tables]
    return list(zip(tables, keys, strict=True))


def apply_joins(dataset: Dataset, joins: list[Join], label: str | None, encoding: str) -> Dataset:
    table, digests, input_paths = dataset.table, list(dataset.digests), dataset.input_paths
    # Explicit labels in a table take precedence over labels inferred from directory names.
    has_inferred_labels = has_directory_labels(dataset)
    table = _rename_column(table, "label", "folder") if has_inferred_labels else table
    for source, key in joins:
        if is_dataframe(source):
            name, right = "DataFrame", read_dataframe(source, "the DataFrame to join", is_identifier_name)
        else:
            name = os.fspath(source)
            right, digest = read_table(source, list_header_keys(key), encoding, is_identifier=is_identifier_name)
            digests = [*digests, (name, digest)]
            input_paths += (make_absolute(split_sheet_name(source)[0]),)
        right, _ = merge_reader_rows(right, right.find_first_column(ROLE_NAMES["path"]), dataset.label_separator)
        table = join_table(table, dataset.roles, right, name, key, label, dataset.label_separator)
    if has_inferred_labels and not (
        table.find_column(label) if label else table.find_first_column(ROLE_NAMES["label"])
    ):
        table = _rename_column(table, "folder", "label")
    labels = list(dict.fromkeys(filter(None, map(table.find_column, ROLE_NAMES["label"]))))
    if not label and len(labels) > 1 and any(name not in dataset.table.columns for name in labels):
        log.warning(
            format_message(
                "Found several candidate label columns: {}. Set {} to select one.",
                mark_public(format_truncated_list(map(repr, labels))),
                format_parameter("label_column"),
            )
        )
    hex_digests = [digest for _, digest in digests]
    sha256 = (
        hashlib.sha256("".join(hex_digests).encode()).hexdigest()
        if len(hex_digests) > 1
        else next(iter(hex_digests), None)
    )
    return replace(dataset, table=table, sha256=sha256, input_paths=input_paths, digests=tuple(digests))


def _rename_column(table: Table, old_name: str, new_name: str) -> Table:
    return replace(
        table, columns={new_name if name == old_name else name: values for name, values in table.columns.items()}
    )
