"""Validates the parameters that a recipe passes to scikit-learn, before any image is read."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.utils import check_random_state

from fastcxr._utils.validation import validate_positive_float
from fastcxr.base import get_steps
from fastcxr.exceptions import ParameterError
from fastcxr.features.parameters import get_short_name


def validate_sklearn_parameters(pipeline: Pipeline, explicit_parameters: Mapping[str, Any]) -> None:
    """Raise ParameterError if scikit-learn would reject one of `explicit_parameters` during `fit`."""
    for name, value in explicit_parameters.items():
        if _get_parameter_name(name) == "random_state":
            try:
                check_random_state(value)
            except ValueError:
                raise ParameterError(f"`{name}` must be an integer from 0 to 2**32 - 1, got {value!r}.") from None
    names = set(map(_get_parameter_name, explicit_parameters)) - {"random_state", "n_jobs"}
    for step in get_steps(pipeline):
        if type(step) is LogisticRegression:
            _validate_by_fitting(step, names & set(step.get_params()))


def _get_parameter_name(qualified_name: str) -> str:
    return get_short_name(qualified_name.replace(".", "__"))


def _validate_by_fitting(classifier: LogisticRegression, names: Collection[str]) -> None:
    """Fit a clone on four samples: scikit-learn checks values and their combinations only in `fit`."""
    if not names:
        return
    trial = clone(classifier)
    if isinstance(trial.class_weight, dict):  # its keys depend on the real classes
        for weight in trial.class_weight.values():
            validate_positive_float(weight, "a value of class_weight", allow_zero=True)
        trial.set_params(class_weight=None)
    try:
        with warnings.catch_warnings(action="ignore"):
            trial.fit(np.eye(4), [0, 1, 0, 1])
    except ValueError as error:
        raise ParameterError(f"Invalid value for {', '.join(sorted(names))}: {error}") from None
