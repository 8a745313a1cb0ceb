"""Parses the values of options that assign estimator parameters."""

from __future__ import annotations

import ast
import re
from typing import Any

from fastcxr.exceptions import ParameterError

# None would select the default of these parameters, so "none" stays a string: it is the name of a reducer.
_NON_NULLABLE_PARAMETERS = ("features", "reducer", "classifier", "device", "random_state")


def parse_value(text: str) -> object:
    """Parse a Python literal, or true, false or none in any case. Any other `text` is returned as a string."""
    keywords = {"true": True, "false": False, "none": None}
    try:
        return keywords[text.lower()] if text.lower() in keywords else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _parse_named_value(name: str, text: str) -> object:
    value = parse_value(text)
    return text if value is None and name in _NON_NULLABLE_PARAMETERS else value


def add_parameter(parameters: dict[str, Any], name: str, value: object) -> None:
    """Set `parameters[name]`. Raise ParameterError if it already has another value."""
    if parameters.setdefault(name, value) != value:
        raise ParameterError(f"{name} is given twice, as {parameters[name]!r} and {value!r}. Remove one of them.")


def parse_assignments(assignments: tuple[str, ...]) -> dict[str, Any]:
    """Parse the NAME=VALUE arguments of --set."""
    parameters: dict[str, Any] = {}
    for assignment in assignments:
        name, separator, value_text = assignment.partition("=")
        if not separator:
            raise ParameterError(f"--set expects NAME=VALUE, as in --set cell_size=8, not {assignment!r}.")
        name = name.strip().replace("-", "_")
        add_parameter(parameters, name, _parse_named_value(name, value_text.strip()))
    return parameters


def parse_grid(assignments: tuple[str, ...]) -> dict[str, list[object]]:
    """Parse the NAME=A,B arguments of --tune and --vary. Commas inside parentheses do not separate values."""
    grid: dict[str, list[object]] = {}
    for assignment in assignments:
        name, separator, values_text = assignment.partition("=")
        if not separator or not values_text.strip():
            raise ParameterError(f"expected NAME=A,B, as in cell_size=8,16, not {assignment!r}.")
        value_texts = re.split(r",(?![^(]*\))", values_text)
        name = name.strip().replace("-", "_")
        add_parameter(grid, name, [_parse_named_value(name, text.strip()) for text in value_texts])
    return grid
