"""Evaluates row filters on a dataset, and redacts the identifiers in them."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastcxr._utils.messages import (
    OMITTED,
    Message,
    format_count,
    format_message,
    format_truncated_list,
    log,
    mark_public,
)
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.public_values import build_public_value_check, is_public_bound
from fastcxr.datasets.schema import find_column, get_column_aliases, get_column_type, is_id_column, is_identifier_name
from fastcxr.exceptions import InputError, ParameterError, TableError
from fastcxr.io import filesystem
from fastcxr.io.image.formats import has_image_suffix
from fastcxr.io.urls import make_absolute
from fastcxr.tables.categories import get_sex_code
from fastcxr.tables.column_parsers import read_numbers
from fastcxr.tables.dates import parse_dates
from fastcxr.tables.keys import compute_file_keys, compute_id_keys
from fastcxr.tables.pseudonyms import has_pseudonyms
from fastcxr.tables.query import (
    COMPARISON_OPERATORS,
    Condition,
    Mask,
    list_conditions,
    parse_date_operand,
    parse_filter,
)
from fastcxr.tables.readers.files import read_name_list, split_sheet_name
from fastcxr.tables.table import MAX_TABLE_BYTES, Table
from fastcxr.tables.units import convert_quantity, infer_column_unit, mask_unknown_ages, parse_quantity
from fastcxr.tables.values import compute_equality_key, find_missing_values, normalize_identifier, normalize_text


def apply_filters(dataset: Dataset, filters: Sequence[str]) -> Dataset:
    for expression in filters:
        selected_rows = np.flatnonzero(select_rows(dataset.table, expression, dataset.roles, dataset.encoding))
        redacted_filter = redact_filter(expression, (dataset.unfiltered or dataset).table, dataset.roles)
        if not len(selected_rows):
            raise ParameterError(
                f"Filter {redacted_filter!r} excludes all {format_count(len(dataset), 'row')}. Use a less "
                "restrictive filter."
            )
        log.info(
            format_message(
                "Filter {} removed {} and kept {:,}.",
                Message(repr(redacted_filter), repr(redacted_filter.public)),
                format_count(len(dataset) - len(selected_rows), "row"),
                len(selected_rows),
            )
        )
        input_paths = (*dataset.input_paths, *map(make_absolute, list_filter_files(expression)))
        dataset = replace(
            dataset.keep_rows(selected_rows.tolist(), format_message("Not matching the filter {}", redacted_filter)),
            filters=(*dataset.filters, redacted_filter),
            input_paths=input_paths,
            digests=(*dataset.digests, *compute_filter_file_digests(expression)),
        )
    return dataset


def compute_filter_file_digests(expression: str) -> tuple[tuple[str, str], ...]:
    """Return the path and SHA-256 of each file that the filter `expression` reads."""
    return tuple(
        (name, hashlib.sha256(filesystem.read_file(name, MAX_TABLE_BYTES)).hexdigest())
        for name in list_filter_files(expression)
    )


def select_rows(table: Table, expression: str, roles: dict[str, str], encoding: str = "utf-8-sig") -> Mask:
    """Return a mask of the rows that satisfy `expression`. A column name takes precedence over a role name."""
    return parse_filter(expression).evaluate(lambda condition: _ConditionEvaluator(condition, encoding)(table, roles))


def list_filter_files(expression: str) -> list[str]:
    """Return the paths of the files that the filter `expression` reads."""
    return [
        split_sheet_name(condition.values[0])[0]
        for condition in list_conditions(expression)
        if condition.operator == "@"
    ]


def redact_filter(expression: str, table: Table, roles: dict[str, str]) -> Message:
    """Return `expression` with an ellipsis for each possible identifier. The public version also omits paths."""
    text = public_text = expression
    for condition in reversed(list_conditions(expression)):
        start, end = condition.span
        if condition.operator == "@":
            public_text = f"{public_text[:start]}@{OMITTED}{public_text[end:]}"
        elif any(condition.values) and _is_private_condition(condition, table, roles):
            text, public_text = (f"{version[:start]}{OMITTED}{version[end:]}" for version in (text, public_text))
    return Message(text, public_text)


def _is_private_condition(condition: Condition, table: Table, roles: dict[str, str]) -> bool:
    try:
        column = find_column(table, condition.name, roles)
    except InputError:  # a store's filter may name a column that it no longer has
        return True
    if condition.operator in COMPARISON_OPERATORS:
        return not is_public_bound(table, column, roles, condition.values[0])
    return not all(map(build_public_value_check(table, column, roles), condition.values))


@dataclass(frozen=True)
class _ConditionEvaluator:
    """Evaluates one condition. Pseudonymised columns are compared by real ID; equality also accepts pseudonyms."""

    condition: Condition
    encoding: str  # of the file after @

    def __call__(self, table: Table, roles: dict[str, str]) -> Mask:
        column = find_column(table, self.condition.name, roles)
        values = table.resolve_column(column)
        if has_pseudonyms(values) and not has_pseudonyms(self.condition.values) and any(self.condition.values):
            raise InputError(
                f"The IDs in column {column!r} are pseudonymised, and the image files that contain them are "
                "unreadable. Restore the files, or filter by pseudonym or by path."
            )
        if self.condition.operator == "@":
            return self.evaluate_file_membership(values, column, roles)
        if self.condition.operator == "contains":
            substring = normalize_text(self.condition.values[0])
            matches = {value for value in set(values) if substring in normalize_text(value)}
            return np.array([value in matches for value in values], dtype=bool)
        if self.condition.operator == "in":
            return self.evaluate_membership(
                table, table.columns[column] if has_pseudonyms(self.condition.values) else values, column, roles
            )
        if values == table.columns[column]:
            return self.evaluate_inequality(table, column)
        try:
            return self.evaluate_inequality(Table({column: values}, table.lines), column)
        except ValueError:
            raise InputError(
                f"Column {column!r} contains non-numeric IDs, which cannot be ordered. Use == instead."
            ) from None

    def evaluate_membership(self, table: Table, values: list[str], column: str, roles: dict[str, str]) -> Mask:
        row_keys, value_keys = _compute_equality_keys(values, self.condition.values, column, roles)
        expected_keys, present_keys = set(value_keys), set(row_keys.values())
        if "" in self.condition.values and column != roles.get("label"):  # `NA` is a valid label
            expected_keys |= {row_keys[value] for value in find_missing_values(row_keys)}
        unmatched_values = [
            value
            for value, key in zip(self.condition.values, value_keys, strict=True)
            if value and key not in present_keys
        ]
        if unmatched_values:
            if _is_private_condition(self.condition, table, roles):
                log.warning(
                    format_message(
                        "No row matches {:,} of the filter values for column {}.",
                        len(unmatched_values),
                        mark_public(column),
                    )
                )
            else:
                available_values = format_truncated_list(map(repr, sorted(set(values))), 12)
                log.warning(
                    format_message(
                        "No row matches the filter values for column {}: {}. The column's values are {}.",
                        mark_public(column),
                        format_truncated_list(map(repr, unmatched_values)),
                        available_values,
                    )
                )
        return np.array([row_keys[value] in expected_keys for value in values], dtype=bool)

    def evaluate_file_membership(self, values: list[str], column: str, roles: dict[str, str]) -> Mask:
        is_file = column == roles.get("path") or get_column_type(column) == "path"
        header_names = [*get_column_aliases(column), *get_column_aliases("path" if is_file else self.condition.name)]
        listed_names = read_name_list(self.condition.values[0], header_names, self.encoding, is_identifier_name)
        is_file = is_file or any(map(has_image_suffix, listed_names[:1]))
        column_keys, listed_keys = (compute_file_keys if is_file else compute_id_keys)(values, listed_names)
        row_keys, value_keys = _compute_equality_keys(column_keys, listed_keys, "path" if is_file else column, roles)
        expected_keys = set(value_keys) - {""}
        match_count = len(expected_keys.intersection(row_keys.values()))
        log_message = log.info if match_count else log.warning
        log_message(
            format_message(
                "Of the {} in {}, column {} contains {:,}.",
                format_count(len(expected_keys), "name"),
                self.condition.values[0],
                mark_public(repr(column)),
                match_count,
            )
        )
        return np.array([row_keys[key] in expected_keys for key in column_keys], dtype=bool)

    def evaluate_inequality(self, table: Table, column: str) -> Mask:
        compare, bound = COMPARISON_OPERATORS[self.condition.operator], self.condition.values[0]
        if date := parse_date_operand(bound, get_column_type(column) == "study_date"):
            days = np.array([day or "nan" for day in parse_dates(table.columns[column], column)], dtype=float)
            return compare(days, int(date))
        column_unit = infer_column_unit(column)
        parsed = read_numbers(table, column, column_unit)
        quantity = parse_quantity(bound, parsed.unit)
        threshold = None if quantity is None else convert_quantity(quantity, parsed.unit)
        if quantity is None or threshold is None:
            raise TableError(
                f"Cannot compare column {column!r}, whose unit is {parsed.unit or 'unspecified'}, with "
                f"{bound!r}. Use a number without a unit, or a compatible unit."
            )
        if column_unit is None and quantity.unit is None and len(parsed.written_units) > 1:
            raise TableError(
                f"Column {column!r} has the units {format_truncated_list(sorted(parsed.written_units))}, so "
                f"{bound!r} is ambiguous. Add a unit, as in '{bound} {parsed.unit}'."
            )
        # `age <= -1` and `age < 0` select the code for an unknown age explicitly.
        is_negative_bound = threshold < 0 or (threshold == 0 and self.condition.operator == "<")
        return compare(parsed.numbers if is_negative_bound else mask_unknown_ages(parsed.numbers, column), threshold)


def _compute_equality_keys(
    column_values: list[str], operands: list[str], column: str, roles: dict[str, str]
) -> tuple[dict[str, Hashable], list[Hashable]]:
    """Return the key of each distinct column value, and of each operand, as IDs, dates, quantities or text."""
    distinct_values = list(dict.fromkeys(column_values))
    dates: list[Hashable] = [
        parse_date_operand(operand, get_column_type(column) == "study_date") for operand in operands
    ]
    if all(dates) and operands:
        try:
            return dict(zip(distinct_values, parse_dates(distinct_values, column), strict=True)), dates
        except TableError:
            if get_column_type(column) == "study_date":  # any other column may hold text that only resembles a date
                raise
    is_identifier = is_id_column(column, roles) or column == roles.get("path") or get_column_type(column) == "path"
    unit, is_sex = infer_column_unit(column), get_column_type(column) == "sex"

    def compute_key(text: str) -> Hashable:
        if is_identifier:
            return normalize_identifier(text)
        if is_sex and (sex_code := get_sex_code(text)):
            return sex_code
        quantity = parse_quantity(text, unit) if unit else None
        number = None if quantity is None else convert_quantity(quantity, unit)
        return compute_equality_key(text) if number is None or np.isnan(number) else number

    return {value: compute_key(value) for value in distinct_values}, list(map(compute_key, operands))
