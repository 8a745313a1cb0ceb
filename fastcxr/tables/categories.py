"""Encodes a column as categories."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fastcxr.tables.values import encode_categories, normalize_text

_SEX_CODES = dict.fromkeys(("m", "male", "man"), "M") | dict.fromkeys(("f", "female", "woman"), "F")


def get_sex_code(value: str) -> str | None:
    """Return "M" or "F" if `value` is a spelling of either, and otherwise None."""
    return _SEX_CODES.get(normalize_text(value))


def merge_sex_spellings(values: Sequence[str]) -> list[str]:
    """Return `values` with the codes "M" and "F" if either sex has several spellings, and otherwise unchanged."""
    code_by_value = {value: code for value in set(values) if (code := get_sex_code(value))}
    if len(set(map(normalize_text, code_by_value))) == len(set(code_by_value.values())):
        return list(values)
    return [code_by_value.get(value, value) for value in values]


def match_sex_category(category: str, fitted_categories: Iterable[str]) -> str:
    """Return the one of `fitted_categories` with the same sex as `category`, or `category` if there is none."""
    code = get_sex_code(category)
    matches = [fitted for fitted in fitted_categories if code and get_sex_code(fitted) == code]
    # An exact match has precedence, because a released model may have one category per spelling.
    return matches[0] if matches and category not in matches else category


def factorize_categories(values: Sequence[str]) -> tuple[list[str], NDArray[np.intp]]:
    """Return the distinct categories and each value's index among them. Missing values are "unknown"."""
    keys = encode_categories(values)
    position_by_value = {value: position for position, value in enumerate(keys)}
    _, first_positions, category_indices = np.unique(list(keys.values()), return_index=True, return_inverse=True)
    names = [value if key else "unknown" for value, key in keys.items()]
    positions = np.array([position_by_value[value] for value in values], np.intp)
    return [names[position] for position in first_positions], category_indices[positions]
