"""User-specified thresholds that override a model's fitted ones, for all findings or for individual findings."""

from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np

from fastcxr._utils.messages import format_truncated_list
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import Floats
from fastcxr.exceptions import ParameterError
from fastcxr.tables.values import normalize_category

Threshold = float | Mapping[str, float] | None
ALL_FINDINGS = "all"  # the key of a mapping that applies to every finding without its own key


def parse_threshold(threshold: Threshold) -> dict[str, float]:
    """Validate `threshold`, and return its values by normalised name. A single number has the key `ALL_FINDINGS`."""
    if threshold is None:
        return {}
    entries = threshold.items() if isinstance(threshold, Mapping) else [(ALL_FINDINGS, threshold)]
    overrides: dict[str, float] = {}
    for name, value in entries:
        if not (isinstance(value, Real) and 0 < float(value) < 1):
            scope = "" if name == ALL_FINDINGS else f" for {name!r}"
            raise ParameterError(
                f"The value of {format_parameter('threshold')}{scope} must be a number between 0 and 1, not {value!r}."
            )
        first_value = overrides.setdefault(normalize_category(str(name)), float(value))
        if first_value != float(value):
            raise ParameterError(
                f"The parameter {format_parameter('threshold')} has two values for {name!r}: {first_value:g} and "
                f"{float(value):g}. Remove one of them."
            )
    return overrides


def validate_threshold_names(threshold: Threshold, names: Sequence[str]) -> None:
    """Raise ParameterError if `threshold` has a key that is not in `names`."""
    if unknown_names := parse_threshold(threshold).keys() - {ALL_FINDINGS, *map(normalize_category, names)}:
        raise ParameterError(
            f"The parameter {format_parameter('threshold')} has unknown names: "
            f"{format_truncated_list(map(repr, sorted(unknown_names)))}. "
            f"The valid names are: {format_truncated_list(map(repr, names), 30)}."
        )


def override_thresholds(fitted_thresholds: Floats, names: Sequence[str], threshold: Threshold) -> Floats:
    """Return `fitted_thresholds`, one for each of `names`, with the overrides in `threshold` applied."""
    overrides = parse_threshold(threshold)
    defaults = np.full(len(names), overrides[ALL_FINDINGS]) if ALL_FINDINGS in overrides else fitted_thresholds
    return np.array(
        [overrides.get(normalize_category(name), default) for name, default in zip(names, defaults, strict=True)]
    )
