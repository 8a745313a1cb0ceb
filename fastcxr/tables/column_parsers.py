"""Reads a table's column as numbers or as times. An error names the line of the first invalid value."""

from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import TableError
from fastcxr.tables.dates import contains_dates, parse_timestamps
from fastcxr.tables.table import Table
from fastcxr.tables.units import NumericColumn, infer_column_unit, is_duration_unit, parse_numeric_column

_SECONDS_PER_DAY = 86_400


def read_numbers(table: Table, column: str, unit: str | None) -> NumericColumn:
    """Return `column` in `unit`. If that is None, the values must all have a unit, or all have none."""
    parsed = parse_numeric_column(table.columns[column], unit, infer_unit=True)
    if parsed.invalid_values:
        expected = f"a plain number or a quantity convertible to {parsed.unit}" if parsed.unit else "a plain number"
        _raise_invalid_value(table, column, parsed.invalid_values[0], expected)
    return parsed


def infer_time_unit(*columns: str) -> str:
    """Return the first unit of duration that one of the column names implies, or else days."""
    return next((unit for unit in map(infer_column_unit, columns) if unit and is_duration_unit(unit)), "days")


def read_times(table: Table, column: str, date_format: str | None = None, unit: str = "days") -> NDArray[np.float64]:
    """Return dates as days since 1970, and durations in `unit`. Missing values are NaN."""
    values = table.columns[column]
    if date_format is None and not contains_dates(values):
        return read_numbers(table, column, unit).numbers
    days = {}
    hint = f"Set {format_parameter('date_format')}, for example to %d/%m/%Y."
    for value, timestamp in parse_timestamps(values, column, date_format, hint).items():
        if timestamp is None:
            _raise_invalid_value(table, column, value, "a date")
        days[value] = timestamp.timestamp() / _SECONDS_PER_DAY
    return np.array([days.get(value, np.nan) for value in values])


def _raise_invalid_value(table: Table, column: str, value: str, expected: str) -> NoReturn:
    line = table.lines[table.columns[column].index(value)]
    location = f" on line {line}" if line else ""
    raise TableError(
        f"Value {value!r} in column {column!r}{location} is not {expected}. Correct it, or leave it empty."
    )
