"""Parses numbers that may have a unit, such as `30 days`, DICOM's `018M` or `70 kg`."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcxr.tables.values import normalize_text, parse_number, resolve_thousands_separators

# Each unit's dimension, its size in that dimension's base unit, and its aliases.
_UNITS = {
    "years": ("duration", 365.25, "year yr yrs yo y/o y.o"),
    "months": ("duration", 365.25 / 12, "month mo mos mth mths"),
    "weeks": ("duration", 7.0, "week wk wks"),
    "days": ("duration", 1.0, "day"),
    "hours": ("duration", 1 / 24, "hour hr hrs"),
    "minutes": ("duration", 1 / 1440, "minute min mins"),
    "seconds": ("duration", 1 / 86_400, "second sec secs"),
    "kg": ("mass", 1.0, "kgs"),
    "g": ("mass", 0.001, ""),
    "lb": ("mass", 0.45359237, "lbs"),
    "m": ("length", 100.0, ""),
    "cm": ("length", 1.0, ""),
    "mm": ("length", 0.1, ""),
    "in": ("length", 2.54, "inch inches"),
}
_UNIT_BY_ALIAS = {alias: unit for unit, (_, _, aliases) in _UNITS.items() for alias in (unit, *aliases.split())}
# Recognised in columns of durations only: elsewhere `2d` is a code.
_DURATION_LETTERS = {"y": "years", "m": "months", "w": "weeks", "d": "days", "h": "hours"}
# Units that are never converted, so a column must use one throughout.
_OTHER_UNIT = re.compile(r"%|°[cf]|mmhg|bpm|kpa|kvp?|mas|mg|ml|[a-zμ]*/[a-zμ]+\d?")
_TERM = re.compile(r"([+-]?[\d.,]*\d(?:e[+-]?\d+)?)[ -]?([^\d\s,+-]+(?:(?<=/m)\d)?)[, ]*")
_DAYS_AND_CLOCK = re.compile(r"(-?\d+) days?,? \+?(\d+):(\d\d):(\d\d(?:\.\d+)?)")  # a printed timedelta
_HEADER_UNITS = {"years", "months", "weeks", "days", "hours", "kg", "lb", "cm", "mm"}
_UNKNOWN_AGE_CODES = (-1, -9, -99, -999, -9999)
_UNKNOWN_AGE_CODES_IN_YEARS = (999, 9999)
_MAX_MEDIAN_AGE = 120  # in years; a column with a larger median has another unit than its name implies
_AGE_HEADER = re.compile(r"(patient )?age( at .*)?")
_OFFSET_HEADER = re.compile(r"(admission )?offset")


class Quantity(NamedTuple):
    number: float
    unit: str | None


@dataclass(frozen=True)
class NumericColumn:
    """A parsed column: `numbers` in `unit`, with NaN for missing values and for `invalid_values`."""

    numbers: NDArray[np.float64]
    unit: str | None
    invalid_values: list[str]
    written_units: set[str]


def infer_column_unit(column: str) -> str | None:
    """Return the unit of a column's plain numbers: the one in its name, years for an age, days for an offset."""
    words = _split_column_name(column)
    for word in reversed(words):
        if (unit := _UNIT_BY_ALIAS.get(word)) in _HEADER_UNITS:
            return unit
    if _AGE_HEADER.fullmatch(" ".join(words)):
        return "years"
    return "days" if _OFFSET_HEADER.fullmatch(" ".join(words)) else None


def remove_duration_unit(column: str) -> str:
    """Return the words of `column` before a final unit of time, as "age" for `Age (years)` or `age_in_months`."""
    *words, last_word = _split_column_name(column) or [""]
    unit = "years" if last_word == "y" else _UNIT_BY_ALIAS.get(last_word)
    return " ".join(words).removesuffix(" in") if unit in _HEADER_UNITS and is_duration_unit(unit) else column


def _split_column_name(column: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", normalize_text(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)))


def mask_unknown_ages(numbers: NDArray[np.float64], column: str) -> NDArray[np.float64]:
    """Return `numbers`, with NaN for codes of an unknown age, such as -1 or 999, if `column` names an age.

    A column with any other negative value holds centred or standardised ages, and is returned unchanged.
    """
    is_code = numbers < 0
    words = [word for word in _split_column_name(column) if word not in _UNIT_BY_ALIAS]  # as in `age in months`
    if not (np.isin(numbers[is_code], _UNKNOWN_AGE_CODES).all() and _AGE_HEADER.fullmatch(" ".join(words))):
        return numbers
    is_large_code = np.isin(numbers, _UNKNOWN_AGE_CODES_IN_YEARS)
    other_ages = numbers[(numbers >= 0) & ~is_large_code]
    if infer_column_unit(column) == "years" and not (other_ages.size and np.median(other_ages) > _MAX_MEDIAN_AGE):
        is_code |= is_large_code
    return np.where(is_code, np.nan, numbers)


def is_duration_unit(unit: str | None) -> bool:
    return unit in _UNITS and _UNITS[unit][0] == "duration"


def convert_quantity(quantity: Quantity, unit: str | None) -> float | None:
    """Return `quantity` in `unit`, or None if it cannot be converted. A plain number is already in `unit`."""
    if quantity.unit is None or quantity.unit == unit:
        return quantity.number
    if quantity.unit not in _UNITS or unit not in _UNITS or _UNITS[quantity.unit][0] != _UNITS[unit][0]:
        return None
    # Rounded, so that 72 hours equals 3 days exactly.
    return float(f"{quantity.number * _UNITS[quantity.unit][1] / _UNITS[unit][1]:.12g}")


def parse_quantity(text: str, column_unit: str | None = None) -> Quantity | None:
    """Return the number and unit in `text`, or None. The terms of `2 years 3 months` are summed."""
    if (number := parse_number(text)) is not None:
        return Quantity(number, None)
    key = normalize_text(text).removesuffix(" old").removesuffix("-old")
    if match := _DAYS_AND_CLOCK.fullmatch(key):
        days, hours, minutes, seconds = map(float, match.groups())
        return Quantity(days + hours / 24 + minutes / 1440 + seconds / 86_400, "days")
    terms, offset = list[Quantity](), 0
    while offset < len(key):
        if not (match := _TERM.match(key, offset)):
            return None
        number, unit = parse_number(match[1]), _parse_unit(match[2].rstrip("."), column_unit)
        # `2 days - 3 days` is a range, and `-1 year 2 months` is ambiguous.
        if number is None or unit is None or (terms and (match[1][0] in "+-" or terms[0].number < 0)):
            return None
        terms.append(Quantity(number, unit))
        offset = match.end()
    if not terms or len({term.unit for term in terms}) < len(terms):
        return None
    numbers = [convert_quantity(term, terms[0].unit) for term in terms]
    return None if None in numbers else Quantity(sum(filter(None, numbers), 0.0), terms[0].unit)


def _parse_unit(alias: str, column_unit: str | None) -> str | None:
    if is_duration_unit(column_unit) and alias in _DURATION_LETTERS:
        # Outside ages, `m` could be minutes or months.
        return None if alias == "m" and column_unit not in ("years", "months") else _DURATION_LETTERS[alias]
    return _UNIT_BY_ALIAS.get(alias) or (alias if _OTHER_UNIT.fullmatch(alias) else None)


def parse_numeric_column(values: Sequence[str], unit: str | None, infer_unit: bool = False) -> NumericColumn:
    """Convert `values` to `unit`. If it is None and all values have a unit, `infer_unit` selects the most frequent."""
    texts: dict[str, str | None] = {value: value for value in values}
    texts |= resolve_thousands_separators(texts)
    quantities = {value: None if text is None else parse_quantity(text, unit) for value, text in texts.items()}
    unit_counts = Counter(q.unit for q in quantities.values() if q is not None and not math.isnan(q.number))
    if unit is None and infer_unit and unit_counts and None not in unit_counts:
        unit = unit_counts.most_common(1)[0][0]
    numbers = {value: None if q is None else convert_quantity(q, unit) for value, q in quantities.items()}
    invalid_values = [value for value, number in numbers.items() if number is None]
    array = np.array([numbers[value] for value in values], dtype=np.float64)  # None becomes NaN
    return NumericColumn(array, unit, invalid_values, set(filter(None, unit_counts)))
