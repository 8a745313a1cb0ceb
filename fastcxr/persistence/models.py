"""Serialization of fitted estimators as their parameters and registered attributes. See docs/file-formats.md."""

import warnings
from collections.abc import Callable
from inspect import signature
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from fastcxr._utils.messages import JsonValue
from fastcxr._utils.registration import find_migrations
from fastcxr._utils.typing import StrPath
from fastcxr.exceptions import ModelFileError
from fastcxr.features.base import ImageTransformer
from fastcxr.models.image_pipeline import ImagePipeline
from fastcxr.models.training_record import TrainingRecord
from fastcxr.persistence.archive import UnsupportedStepError, read_model_file, write_model_file
from fastcxr.persistence.format_1 import migrate_entry
from fastcxr.persistence.states import EstimatorSchema, find_entry_schema, get_estimator_schema

# Runtime parameters, which do not affect the fitted model.
_RUNTIME_PARAMETERS = {"device", "n_jobs", "scheduler", "memory", "verbose", "transform_input"}
_UPGRADE_HINT = "The file is newer than this installation. Upgrade the package that defines the class."
_RIDGE_CLASSIFIERS = RidgeClassifier, RidgeClassifierCV

StateValue: TypeAlias = Any  # a parameter or a fitted attribute: a scalar, an array, an estimator, or a container
State: TypeAlias = dict[str, StateValue]
LoadedEstimator: TypeAlias = Any  # the class depends on the file, and callers use its methods without a cast


def save_model(model: BaseEstimator, path: StrPath) -> None:
    """Write a model to a versioned, pickle-free file.

    Parameters
    ----------
    model : estimator
        A fitted fastcxr estimator, or a Pipeline of them.
    path : str or path-like
        The file to write. An existing file is replaced.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 60, random_state=0)
    >>> fastcxr.save_model(fastcxr.DCV().fit(X, y), "dcv.model")
    """
    arrays: list[NDArray[Any]] = []
    check_is_fitted(model)
    write_model_file(path, {"model": _encode_value(model, arrays)}, arrays)


def load_model(path: StrPath | bytes) -> LoadedEstimator:
    """Load a model file written by `save_model` or `fastcxr train`, without executing any code from it.

    Parameters
    ----------
    path : str or path-like
        The model file, or "chest-findings" for the shipped model of 14 findings, unless a file has that name.

    Returns
    -------
    estimator
        The fitted estimator.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> model = fastcxr.train(manifest, "aligned", positive="opacity")
    >>> fastcxr.save_model(model, "opacity.model")
    >>> list(fastcxr.load_model("opacity.model").classes_)
    ['clear', 'opacity']
    """
    return read_model_file(path, _decode_document)


def _encode_value(value: StateValue, arrays: list[NDArray[Any]]) -> object:
    """Return the JSON form of `value`. Numeric arrays are appended to `arrays`, and referenced by index."""

    def encode_mapping(items: State) -> dict[str, object]:
        return {name: _encode_value(item, arrays) for name, item in items.items()}

    if isinstance(value, TrainingRecord):
        value = value.to_dict()
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list):
        return [_encode_value(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode_value(list(value), arrays)}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": encode_mapping(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
        return {"objects": _encode_value(value.tolist(), arrays)}
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    schema = get_estimator_schema(value)
    parameters, fitted = _get_estimator_state(value, schema)
    return {
        **schema.identity,
        "version": schema.version,
        "parameters": encode_mapping(parameters),
        "fitted": encode_mapping(fitted),
    }


def _get_estimator_state(estimator: BaseEstimator, schema: EstimatorSchema) -> tuple[State, State]:
    """Return the parameters and the fitted attributes of `estimator` that a model file stores."""
    if isinstance(estimator, _RIDGE_CLASSIFIERS) and hasattr(estimator, "coef_") and _is_multilabel(estimator):
        raise ModelFileError(f"Cannot save a multilabel {type(estimator).__name__}. Use Ridge instead.")
    if hasattr(estimator, "resolve_parameters"):
        estimator = estimator.resolve_parameters()
    all_parameters, attributes = estimator.get_params(deep=False), vars(estimator)
    parameters = {name: value for name, value in all_parameters.items() if name not in _RUNTIME_PARAMETERS}
    fitted = {name: attributes[name] for name in schema.fitted_attributes if name in attributes}
    return parameters, fitted


def _is_multilabel(classifier: BaseEstimator) -> bool:
    with warnings.catch_warnings(action="ignore"):  # about missing feature names
        return bool(classifier.predict(np.zeros((1, classifier.n_features_in_))).ndim > 1)


def _decode_document(document: dict[str, Any], read_array: Callable[[int], NDArray[Any]]) -> BaseEstimator:
    """Construct the estimator in `document`. `read_array` returns the archive's array with a given index."""

    def decode_mapping(items: dict[str, JsonValue]) -> State:
        return {name: decode_value(item) for name, item in items.items()}

    def decode_value(value: JsonValue) -> StateValue:
        match value:
            case list():
                return [decode_value(item) for item in value]
            case {"float": "nan" | "inf" | "-inf" as text}:
                return float(text)
            case {"tuple": list(items)}:
                return tuple(decode_value(items))
            case {"dict": dict(entries)}:
                return decode_mapping(entries)
            case {"objects": objects}:
                return np.array(decode_value(objects), dtype=object)
            case {"array": array_index}:
                return read_array(array_index)
            case {"estimator": str(), "parameters": dict(parameters), "fitted": dict(fitted)}:
                entry, parameters, fitted = dict(value), decode_mapping(parameters), decode_mapping(fitted)
                if document["format_version"] == 1:
                    entry = migrate_entry(entry, parameters, fitted)
                return _restore_estimator(entry, parameters, fitted)
            case dict():
                raise ModelFileError(f"an entry has the unknown keys {sorted(value)}")
        return value

    return decode_value(document["model"])


def _restore_estimator(entry: dict[str, Any], parameters: State, fitted: State) -> BaseEstimator:
    """Migrate and validate the decoded `parameters` and `fitted` attributes of `entry`, and return its estimator."""
    schema, class_name, version = find_entry_schema(entry), entry["estimator"], entry.get("version", 1)
    _migrate_state(schema, class_name, version, parameters, fitted)
    constructor_signature = signature(schema.estimator_type)
    known_parameters = set(constructor_signature.parameters) - _RUNTIME_PARAMETERS
    if not schema.estimator_type.__module__.startswith("fastcxr.") and "features" not in entry:
        # scikit-learn adds and removes parameters between releases. Predictions depend only on the fitted attributes.
        parameters = {name: value for name, value in parameters.items() if name in known_parameters}
    if unknown_names := {*parameters, *fitted} - {*known_parameters, *schema.fitted_attributes}:
        raise UnsupportedStepError(
            f"{class_name} has unknown parameters or attributes: {', '.join(sorted(unknown_names))}. {_UPGRADE_HINT}"
        )
    try:
        constructor_signature.bind(**parameters)
    except TypeError as error:
        raise ModelFileError(f"the parameters of {class_name} are incomplete: {error}") from None
    return _construct_estimator(schema.estimator_type, parameters, fitted)


def _migrate_state(schema: EstimatorSchema, class_name: str, version: object, parameters: State, fitted: State) -> None:
    """Migrate `parameters` and `fitted` in place, from the saved `version` to `schema.version`."""
    if not isinstance(version, int):
        raise ModelFileError(f"the version of {class_name} is not an integer")
    if version > schema.version:
        raise UnsupportedStepError(
            f"{class_name} has version {version}, but the installed version is {schema.version}. {_UPGRADE_HINT}"
        )
    migrations = find_migrations(schema.migrations, version, schema.version)
    if migrations is None:
        raise UnsupportedStepError(
            f"{class_name} has version {version}, which cannot be migrated to the installed version {schema.version}. "
            "Train the model again."
        )
    for migrate in migrations:
        migrate(parameters, fitted)


def _construct_estimator(estimator_type: type, parameters: State, fitted: State) -> BaseEstimator:
    estimator = estimator_type(**parameters)
    if isinstance(estimator, Pipeline) and isinstance(estimator.steps[0][1], ImageTransformer):
        estimator = ImagePipeline(**parameters)
    if isinstance(estimator, _RIDGE_CLASSIFIERS) and fitted:
        # Ridge classifiers store their labels in a private attribute that only `fit` sets.
        classes = fitted["classes_"]
        X_dummy, y_dummy = np.arange(3.0 * len(classes))[:, None], np.tile(classes, 3)
        estimator = estimator_type().fit(X_dummy, y_dummy).set_params(**parameters)
    if record := fitted.get("training_"):
        fitted["training_"] = TrainingRecord.from_dict(record)
    vars(estimator).update(fitted)
    return estimator
