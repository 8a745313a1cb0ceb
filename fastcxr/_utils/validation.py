"""Validation of scalar parameters. Each function returns the normalised value, or raises `ParameterError`."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import cast

import numpy as np

from fastcxr.exceptions import ParameterError

INT32_MAX = 2**31 - 1


def validate_int(value: object, name: str, min_value: int = 1, max_value: int = INT32_MAX) -> int:
    """Return `value` as an int from `min_value` to `max_value`. Booleans and floats are rejected."""
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or value < min_value:
        raise ParameterError(f"{name} must be an integer of at least {min_value}, not {value!r}.")
    if value > max_value:
        raise ParameterError(f"{name} must be at most {max_value:,}, not {value:,}.")
    return operator.index(value)


def validate_positive_float(value: object, name: str, max_value: float = np.inf, allow_zero: bool = False) -> float:
    """Return `value` as a finite float in (0, `max_value`], or in [0, `max_value`] with `allow_zero`."""
    if isinstance(value, (int, float, np.integer, np.floating)) and not isinstance(value, bool):
        meets_lower_bound = value >= 0 if allow_zero else value > 0
        if meets_lower_bound and value <= max_value and value < np.inf:
            return float(value)
    lower_bound = "of at least 0" if allow_zero else "above 0"
    upper_bound = f" and at most {max_value:g}" if max_value < np.inf else ""
    raise ParameterError(f"{name} must be a number {lower_bound}{upper_bound}, not {value!r}.")


def validate_int_pair(value: object, name: str, max_value: int = INT32_MAX) -> tuple[int, int]:
    """Return (rows, columns) from one positive integer or a pair of them."""
    if not isinstance(value, (tuple, list, np.ndarray)):
        size = validate_int(value, name, max_value=max_value)
        return size, size
    if len(value) != 2:
        raise ParameterError(f"{name} must be an integer or a pair (rows, columns), not {value!r}.")
    return validate_int(value[0], name, max_value=max_value), validate_int(value[1], name, max_value=max_value)


def validate_choice(value: object, name: str, choices: Collection[str]) -> str:
    """Return the element of `choices` that equals `value`, ignoring case."""
    if isinstance(value, str):
        if value in choices:
            return value
        for choice in choices:
            if value.lower() == choice.lower():
                return choice
    raise ParameterError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def validate_names(value: object, name: str, separator: str | None = None) -> tuple[str, ...]:
    """Return a tuple of names. A string is one name, or is split at `separator`; it is never split into characters."""
    if isinstance(value, str):
        tokens = map(str.strip, value.split(separator)) if separator else [value]
        return tuple(token for token in tokens if token)
    names: tuple[object, ...] = tuple(value) if np.iterable(value) else (value,)
    if not all(isinstance(item, str) for item in names):
        raise ParameterError(f"{name} must be a name or a sequence of names, not {value!r}.")
    return cast("tuple[str, ...]", names)
