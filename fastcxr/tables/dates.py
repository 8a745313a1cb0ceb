"""Parses columns of dates. Dates whose day and month could be swapped are rejected."""

import datetime
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress

from fastcxr.exceptions import TableError
from fastcxr.tables.units import parse_quantity
from fastcxr.tables.values import is_missing_number, normalize_text, parse_decimal

_YEAR_FIRST_DATE = re.compile(r"([12]\d{3})[./-]?([01]\d)[./-]?([0-3]\d)(?:\.0|[ t].*)?")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-]\d{2,4}\b")
_COMPACT_DATE = re.compile(r"((?:19|20)\d\d[01]\d[0-3]\d)(?:\.0+)?")
_DATE_SYNTAX = re.compile(r"\d[/:-]\d|\d\.\d+\.\d|[^\W\d]{3}")
# pandas completes a date without a year, or a time without a date, from the clock or with year 1.
_COMPLETE_DATE = re.compile(r"\d{4}|\d+[ ./-]+\w+[ ./-]+\d+|[^\W\d]{3,}\.? \d+,? \d+|\d[^\W\d]{3}\d")
_CLOCK_TIME = re.compile(r"\d{1,2}:\d\d(:\d\d)?( ?[ap]m)?")
_ISO_HINT = "Use the format YYYY-MM-DD, or store the values as dates in a workbook."


def contains_dates(values: Iterable[str]) -> bool:
    """Return whether `values` contains dates, as opposed to numbers or durations."""
    return any(
        _COMPACT_DATE.fullmatch(value) or (_DATE_SYNTAX.search(value) and parse_quantity(value, "days") is None)
        for value in set(values)
    )


def parse_year_first_date(text: str) -> datetime.date | None:
    """Return the calendar day of `2020-03-31` or `20200331`, ignoring any time of day."""
    if match := _YEAR_FIRST_DATE.fullmatch(normalize_text(text)):
        with suppress(ValueError):
            return datetime.date(*map(int, match.groups()))
    return None


def parse_timestamps(
    values: Iterable[str], column: str, date_format: str | None = None, ambiguity_hint: str = _ISO_HINT
) -> dict[str, datetime.datetime | None]:
    """Map each distinct non-missing value to a timezone-aware timestamp, or to None if it is not a date."""
    known_values = [value for value in dict.fromkeys(values) if not is_missing_number(value)]
    if not known_values:
        return {}
    import pandas as pd

    is_day_first = date_format is None and _infer_day_first(known_values, column, ambiguity_hint)

    def parse_timestamp(value: str) -> datetime.datetime | None:
        key = normalize_text(value)
        if date_format is None:
            if not _COMPLETE_DATE.search(key) and not _CLOCK_TIME.fullmatch(key):
                return None
            value = match[1] if (match := _COMPACT_DATE.fullmatch(key)) else key.upper()
        day_first = is_day_first and _DAY_AND_MONTH.match(key) is not None
        try:
            timestamp = pd.to_datetime(value, format=date_format, dayfirst=day_first)
        except (ValueError, OverflowError):
            return None
        return timestamp if timestamp.tzinfo else timestamp.tz_localize("UTC")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns whenever it infers a format
        return {value: parse_timestamp(value) for value in known_values}


def _infer_day_first(values: list[str], column: str, ambiguity_hint: str) -> bool:
    matches = {value: match for value in values if (match := _DAY_AND_MONTH.match(normalize_text(value)))}
    pairs = [(int(match[1]), int(match[2])) for match in matches.values()]
    is_day_first = any(first > 12 for first, _ in pairs)
    is_month_first = any(second > 12 for _, second in pairs)
    if is_day_first == is_month_first and any(first != second for first, second in pairs):
        raise TableError(
            f"Dates in column {column!r}, such as {next(iter(matches))!r}, are ambiguous: either the day or "
            f"the month could be first. {ambiguity_hint}"
        )
    return is_day_first


def parse_dates(values: list[str], column: str) -> list[str]:
    """Return each value's calendar day as `20200331`, or "" if it is missing."""
    dates = {value: parse_year_first_date(value) for value in dict.fromkeys(values)}
    other_values = [value for value, date in dates.items() if date is None]
    if number := next((value for value in other_values if parse_decimal(value) is not None), None):
        raise TableError(f"Column {column!r} contains numbers such as {number!r} instead of dates. {_ISO_HINT}")
    for value, timestamp in parse_timestamps(other_values, column).items():
        if timestamp is None:
            raise TableError(f"Value {value!r} in column {column!r} is not a date. {_ISO_HINT}")
        dates[value] = timestamp.date()
    keys = {value: f"{date:%Y%m%d}" if date else "" for value, date in dates.items()}
    return [keys[value] for value in values]
