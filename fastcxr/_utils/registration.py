"""Registries of each estimator's saved state, name in recipes and description in reports.

This module imports no estimator and no scikit-learn. `models.builtin_estimators` imports the modules that fill it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

EstimatorType = TypeVar("EstimatorType", bound=type)

# Changes saved parameters and fitted attributes in place, so that the next version gives the same values.
Migration = Callable[[dict[str, Any], dict[str, Any]], None]


@dataclass(frozen=True)
class SavedState:
    """The fitted attributes that a model file stores for one estimator class, and their version."""

    fitted_attributes: tuple[str, ...]
    version: int
    migrations: Mapping[int, Migration]


@dataclass(frozen=True)
class MethodDescription:
    """The phrase and the citations for one estimator class in a report's methods paragraph."""

    template: str
    references: tuple[str, ...] = ()


@dataclass(frozen=True)
class NamedClassifier:
    """An unfitted classifier that a recipe selects by name."""

    estimator: BaseEstimator
    standardize: bool


SAVED_STATES: dict[type, SavedState] = {}
METHOD_DESCRIPTIONS: dict[type, MethodDescription] = {}
NAMED_REDUCERS: dict[str, BaseEstimator] = {}
NAMED_CLASSIFIERS: dict[str, NamedClassifier] = {}


def register_estimator(
    *,
    fitted_attributes: tuple[str, ...] = (),
    version: int = 1,
    migrations: Mapping[int, Migration] | None = None,
    description: str | None = None,
    references: tuple[str, ...] = (),
) -> Callable[[EstimatorType], EstimatorType]:
    """Return a class decorator that allows the class, but not its subclasses, in model files.

    Parameters
    ----------
    fitted_attributes
        The attributes to save, in addition to `n_features_in_`, `feature_names_in_`, `classes_` and `training_`.
    version
        Increment it, and add a migration, when the parameters or the fitted attributes change.
    migrations
        A mapping from a version to the migration that converts it to the next version.
    description, references
        See `register_description`.
    """

    def register(estimator_type: EstimatorType) -> EstimatorType:
        SAVED_STATES[estimator_type] = SavedState(fitted_attributes, version, migrations or {})
        if description is not None:
            METHOD_DESCRIPTIONS[estimator_type] = MethodDescription(description, references)
        return estimator_type

    return register


def register_description(
    description: str, *, references: tuple[str, ...] = ()
) -> Callable[[EstimatorType], EstimatorType]:
    """Return a class decorator for an image feature, whose class attributes already declare its name and state.

    Parameters
    ----------
    description
        A format string over the parameters. The report appends the other parameters that differ from their default.
    references
        Each is a key of the shared bibliography, `report.references.REFERENCES`, or a full citation.
    """

    def register(estimator_type: EstimatorType) -> EstimatorType:
        METHOD_DESCRIPTIONS[estimator_type] = MethodDescription(description, references)
        return estimator_type

    return register


def register_reducer(name: str, estimator: BaseEstimator) -> None:
    """Make `reducer=name` in a recipe select a clone of `estimator`."""
    NAMED_REDUCERS[name] = estimator


def register_classifier(name: str, estimator: BaseEstimator, *, standardize: bool = False) -> None:
    """Make `classifier=name` in a recipe select a clone of `estimator`, preceded by a scaler if `standardize`."""
    NAMED_CLASSIFIERS[name] = NamedClassifier(estimator, standardize)


def find_migrations(
    migrations: Mapping[int, Migration], saved_version: int, current_version: int
) -> list[Migration] | None:
    """Return the migrations from `saved_version` to `current_version` in order, or None if one is missing."""
    versions = range(saved_version, current_version)
    if any(version not in migrations for version in versions):
        return None
    return [migrations[version] for version in versions]
