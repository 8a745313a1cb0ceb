"""Detects spreadsheet error values, and IDs that were rounded to floating point."""

import re
from collections import Counter
from collections.abc import Callable, Collection

from fastcxr._utils.messages import format_message, log, mark_public
from fastcxr.exceptions import TableError
from fastcxr.tables.table import Table
from fastcxr.tables.values import BINARY_LABELS, is_missing, is_spreadsheet_error, normalize_category

ColumnPredicate = Callable[[str], bool]  # takes a column's name

_EXPONENT_NOTATION = re.compile(r"\d[.,]?(\d*)[eE]\+(\d{1,3})")
_FLOAT_DECIMALS = 15  # further digits of a mantissa are artefacts of binary rounding
_TEXT_HINT = "Export the table again from its source, with that column as text."


def clean_table(table: Table, origin: object, is_identifier: ColumnPredicate) -> Table:
    """Return `table` with error values such as `#N/A` emptied. Raise TableError for IDs in exponent notation."""
    cleaned_columns = {}
    for column, values in table.columns.items():
        text = "".join(values)  # one search is much faster than a match for each value
        if "+" in text and is_identifier(column):
            _reject_exponent_notation(table, column, origin)
        if "#" not in text and "Err:" not in text:
            continue
        distinct_values = set(values)
        error_values = set(filter(is_spreadsheet_error, distinct_values))
        # Among binary labels, an empty value means absent, whereas an error value means unknown.
        if is_identifier(column) or not _are_binary_labels(distinct_values):
            cleaned_columns[column] = ["" if value in error_values else value for value in values]
    return table.with_columns(cleaned_columns)


def _are_binary_labels(values: Collection[str]) -> bool:
    known_keys = {normalize_category(value) for value in values if not is_missing(value)}
    return len(known_keys - {"-1", *BINARY_LABELS}) <= len(known_keys) // 2


def _reject_exponent_notation(table: Table, column: str, origin: object) -> None:
    for line, value in zip(table.lines, table.columns[column], strict=True):
        if (match := _EXPONENT_NOTATION.fullmatch(value)) and min(len(match[1]), _FLOAT_DECIMALS) < int(match[2]):
            raise TableError(
                f"The ID in column {column!r} on line {line} of {origin} is in exponent notation, so its last "
                f"digits are lost. {_TEXT_HINT}"
            )


def check_rounded_ids(
    table: Table, column: str, rounded_values: Collection[str], origin: object, is_identifier: ColumnPredicate
) -> None:
    """Raise TableError if one of `rounded_values` repeats in an ID `column`, since rounding may have merged IDs."""
    if not rounded_values or not is_identifier(column):
        return
    counts = Counter(value for value in table.columns[column] if value in rounded_values)
    message = format_message(
        "Table {} stores the IDs in column {} as floating-point numbers with insufficient precision",
        str(origin),
        mark_public(repr(column)),
    )
    if any(count > 1 for count in counts.values()):
        raise TableError(f"{message}, so distinct IDs may have become equal. {_TEXT_HINT}")
    if counts:
        log.warning(
            format_message(
                "{}. They are distinct, but may not match the IDs of another table. {}",
                message,
                mark_public(_TEXT_HINT),
            )
        )
