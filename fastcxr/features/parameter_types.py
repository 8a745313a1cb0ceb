"""Checks a parameter's value against its type annotation, before the value can reach NumPy or scikit-learn."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from fastcxr.exceptions import ParameterError

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def convert_parameter(estimator: BaseEstimator, name: str, value: object) -> object:
    """Return `value` in the type of the estimator's parameter `name`, or raise ParameterError."""
    current_value = estimator.get_params().get(name)
    if isinstance(current_value, bool):  # any non-empty string would be truthy
        if (text := str(value).strip().lower()) not in _BOOLEANS:
            raise ParameterError(f"{name} must be true or false (or yes or no, on or off, 1 or 0), not {value!r}.")
        return _BOOLEANS[text]
    if hasattr(current_value, "fit") and not (hasattr(value, "fit") or _disables_optional_step(estimator, name, value)):
        raise ParameterError(f"{name} must be an estimator, not {value!r}. Set one of its parameters instead.")
    annotation = _get_annotations(type(estimator)).get(name, Any)  # type: ignore[arg-type]
    if _has_type(value, annotation):
        return value
    if value is None and annotation is str:  # `--set norm=none` selects the string option "none"
        return "none"
    type_name = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    raise ParameterError(f"{name} must be of type {type_name.replace('collections.abc.', '')}, not {value!r}.")


def _disables_optional_step(estimator: object, name: str, value: object) -> bool:
    """Return whether `value` disables a Pipeline's transformer. The features and the final step are required."""
    optional_steps = {step_name for step_name, _ in getattr(estimator, "steps", ())[:-1]} - {"features"}
    return name in optional_steps and (value is None or (isinstance(value, str) and value == "passthrough"))


@cache
def _get_annotations(estimator_type: type) -> dict[str, Any]:
    try:
        return get_type_hints(estimator_type if is_dataclass(estimator_type) else estimator_type.__init__)  # type: ignore[misc]
    except NameError:  # an annotation uses a name that is imported only under TYPE_CHECKING
        return {}


def _has_type(value: object, annotation: object) -> bool:
    """Return False only if `value` definitely does not match `annotation`. Estimators validate ranges and lengths."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return any(_has_type(value, argument) for argument in arguments)
    if origin is NoneType:
        return value is None
    if origin in (int, float):
        return isinstance(value, Real)
    if origin is str:
        return isinstance(value, str | os.PathLike)
    if origin in (dict, Mapping):
        return isinstance(value, Mapping)
    if origin in (tuple, list, Sequence):
        item_types = [argument for argument in arguments if argument is not ...] or [Any]
        if isinstance(value, str):
            return origin is Sequence and item_types == [str]
        if not isinstance(value, Sequence | np.ndarray):
            return False
        return all(any(_has_type(item, item_type) for item_type in item_types) for item in value)
    return True
