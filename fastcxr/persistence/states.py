"""The mapping between estimator classes and model file entries. Loading constructs only registered classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sklearn.pipeline import Pipeline

from fastcxr._utils.registration import SAVED_STATES, Migration
from fastcxr.exceptions import InputError, ModelFileError
from fastcxr.features.base import ImageTransformer
from fastcxr.features.registry import find_feature_type, get_feature_migrations
from fastcxr.models.builtin_estimators import import_builtin_estimators
from fastcxr.models.image_pipeline import ImagePipeline
from fastcxr.persistence.archive import UnsupportedStepError

_COMMON_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "classes_", "training_", "requires_frontal_")

import_builtin_estimators()


@dataclass(frozen=True)
class EstimatorSchema:
    """The layout of one estimator class's entry in a model file."""

    estimator_type: type
    identity: dict[str, str]  # the keys of the entry that name the class
    version: int
    fitted_attributes: tuple[str, ...]
    migrations: Mapping[int, Migration]


def get_estimator_schema(estimator: object) -> EstimatorSchema:
    """Return the schema with which to save `estimator`. Raise ModelFileError if its class is not registered."""
    return _make_schema(Pipeline if type(estimator) is ImagePipeline else type(estimator))


def find_entry_schema(entry: Mapping[str, Any]) -> EstimatorSchema:
    """Return the schema of the class that `entry` names. Raise UnknownStep if that class is not registered."""
    name = entry["estimator"]
    if features := entry.get("features"):
        try:
            return _make_schema(find_feature_type(features))
        except InputError:
            hint = f"Install {entry.get('package')}."
            if entry.get("package") == "__main__":
                hint = f"It was defined in a script. Define or import the class {name} before loading the model."
            raise UnsupportedStepError(f"The feature extractor {features!r} is not installed. {hint}") from None
    for estimator_type in SAVED_STATES:
        if estimator_type.__name__ == name:
            return _make_schema(estimator_type)
    raise UnsupportedStepError(f"The estimator class {name!r} is unknown. If the file is newer, upgrade fastcxr.")


def _make_schema(estimator_type: type) -> EstimatorSchema:
    name = estimator_type.__name__
    if state := SAVED_STATES.get(estimator_type):
        fitted_attributes = (*_COMMON_ATTRIBUTES, *state.fitted_attributes)
        return EstimatorSchema(estimator_type, {"estimator": name}, state.version, fitted_attributes, state.migrations)
    if not issubclass(estimator_type, ImageTransformer):
        registered_names = sorted(registered_type.__name__ for registered_type in SAVED_STATES)
        raise ModelFileError(
            f"Cannot save {name}: model files support only named feature extractors and {', '.join(registered_names)}. "
            "Use one of those, or save the model with pickle."
        )
    if not estimator_type.name:
        raise ModelFileError(f"Cannot save {name}: its class attribute `name` is empty. Set it to a unique string.")
    package_name = estimator_type.__module__.partition(".")[0]
    return EstimatorSchema(
        estimator_type,
        identity={"estimator": name, "features": estimator_type.name, "package": package_name},
        version=estimator_type.version,
        fitted_attributes=(*estimator_type.learned, "native_shape_"),
        migrations=get_feature_migrations(estimator_type),
    )
