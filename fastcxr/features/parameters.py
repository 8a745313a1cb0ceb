"""Gets and sets the parameters of a transformer or a pipeline by their short names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from fastcxr._utils.messages import format_message, format_truncated_list, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import ParameterError
from fastcxr.features.parameter_types import convert_parameter

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

Model = TypeVar("Model", bound="BaseEstimator")

# Parameters that control execution, with their defaults. They apply to a whole union, not to each of its transformers.
RUNTIME_DEFAULTS = {"read_options": None, "n_jobs": None, "device": "cpu"}
# Short names that may match several steps, and are then set on all of them.
_SHARED_PARAMETERS = ("size", "align", "random_state", *RUNTIME_DEFAULTS)
_CONTAINER_PARAMETERS = ("steps", "memory", "verbose", "transform_input", "transformers")


def get_short_name(full_name: str) -> str:
    """Return the last component of `full_name`: "size" for "features__hog__size"."""
    return full_name.rpartition("__")[2]


def _get_parent_name(full_name: str) -> str:
    return full_name.rpartition("__")[0]


def set_shared_parameters(model: BaseEstimator, **parameters: object) -> None:
    """Set each of `parameters` on every step of `model` that has it."""
    full_names = [name for name in model.get_params() if get_short_name(name) in parameters]
    if parameters.get("device") == "cuda" and "device" not in map(get_short_name, full_names):
        log.warning(
            format_message("{} has no effect: no step of the model supports a GPU.", format_parameter("device", "cuda"))
        )
    model.set_params(**{name: parameters[get_short_name(name)] for name in full_names})


def find_parameter_names(model: BaseEstimator, name: str) -> list[str]:
    """Return the full parameter names of `model` that match `name`, such as cell_size or hog.cell_size."""
    parameters = model.get_params()
    suffix = "__" + name.replace(".", "__")
    owners = {full_name: parameters.get(_get_parent_name(full_name), model) for full_name in parameters}
    matches = []
    for full_name, owner in owners.items():
        type_qualified_name = f"__{getattr(owner, 'name', '')}__{get_short_name(full_name)}"
        if f"__{full_name}".endswith(suffix) or suffix == type_qualified_name:
            matches.append(full_name)

    if len(matches) > 1 and name not in _SHARED_PARAMETERS:
        raise ParameterError(
            f"The parameter name {name!r} is ambiguous: it matches {format_truncated_list(matches)}. Prefix it with "
            "the step name."
        )
    if name in ("mask", "mask_column") and matches:
        transformers = [owner for owner in owners.values() if getattr(owner, "name", "")]
        unmasked_names = sorted({transformer.name for transformer in transformers if not hasattr(transformer, name)})
        if unmasked_names:
            masked_name = getattr(owners[matches[0]], "name", "radiomics")
            raise ParameterError(
                f"{name} is not supported by {format_truncated_list(unmasked_names)}, which would use pixels outside "
                f"the mask. Use only {masked_name}, or set {masked_name}.{name} to mask only those features."
            )
    return matches


def apply_parameters(model: Model, parameters: Mapping[str, object]) -> Model:
    """Set `parameters` on `model` by their short names, and return `model`."""
    for name, value in parameters.items():
        full_names = find_parameter_names(model, name)
        current_parameters = model.get_params()
        if not full_names:
            short_names = {get_short_name(key) for key, item in current_parameters.items() if not hasattr(item, "fit")}
            valid_names = format_truncated_list(sorted(short_names - set(_CONTAINER_PARAMETERS)), 60)
            raise ParameterError(f"Unknown parameter {name!r}. Valid parameters: {valid_names}.")
        for full_name in full_names:
            owner = current_parameters.get(_get_parent_name(full_name), model)
            model.set_params(**{full_name: convert_parameter(owner, get_short_name(full_name), value)})
    return model


def serialize_parameters(model: BaseEstimator) -> dict[str, Any]:
    """Return the parameters of `model` that affect its results, as JSON values."""
    excluded_names = ("n_jobs", "scheduler", *_CONTAINER_PARAMETERS)
    return {
        name: to_json_value(value)
        for name, value in model.get_params().items()
        if get_short_name(name) not in excluded_names
    }


def to_json_value(value: object) -> Any:
    """Convert `value` to JSON types. An estimator becomes its class name, and an unknown object its `repr`."""
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "fit"):
        return type(value).__name__
    return value if isinstance(value, str | int | float | None) else repr(value)
