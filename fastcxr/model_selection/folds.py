"""Assigns groups to cross-validation folds, and fits a model on each fold."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import column_or_1d, has_fit_parameter

from fastcxr._utils.messages import track_progress
from fastcxr._utils.typing import FeatureMatrix, Indices
from fastcxr._utils.validation import validate_int
from fastcxr.base import Role, get_first_step, get_role
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.linalg.problems import ProductCache
from fastcxr.linalg.samples import ModelInput, Samples, take_samples, unpack_samples
from fastcxr.model_selection.shared_fits import can_share_fits, share_fits

Model = TypeVar("Model", bound=BaseEstimator)
# The samples or, for features that are learned, a function that returns all samples given the training rows.
SampleSource: TypeAlias = ModelInput | Callable[[Indices], ModelInput]
_MAX_ROWS_FOR_SEPARATE_INNER_FOLDS = 4000


def count_groups_per_class(classes: Indices, groups: Indices, n_classes: int = 0) -> Indices:
    n_groups = groups.max(initial=0) + 1
    return np.bincount(pd.unique(classes * n_groups + groups) // n_groups, minlength=n_classes)


def count_groups(groups: Indices) -> int:
    return int(np.count_nonzero(np.bincount(groups)))


def encode_groups(groups: ArrayLike) -> Indices:
    group_indices = pd.factorize(column_or_1d(groups, input_name="groups"))[0]
    if (group_indices < 0).any():
        raise InputError(
            f"`groups` has a missing value (NaN or None) at index {group_indices.argmin()}. "
            "Set it, or remove that sample."
        )
    return group_indices


def assign_folds(
    classes: NDArray[Any], groups: Indices, n_folds: int, random_state: int | np.random.Generator | None
) -> Indices:
    """Return each sample's fold index, keeping each group in one fold and stratifying by class.

    `classes` holds class indices, or a binary indicator matrix for multilabel targets. Groups are assigned in
    descending order of size, each to the fold with the fewest samples of its classes. StratifiedGroupKFold balances
    equally well but is a hundred times slower, which matters because every fold needs inner folds.
    """
    indicators = classes.T if classes.ndim == 2 else classes == np.arange(classes.max() + 1)[:, None]
    counts = np.stack([np.bincount(groups, indicator) for indicator in indicators], axis=1)
    fractions = counts / np.maximum(counts.sum(axis=0), 1)
    order = np.random.default_rng(random_state).permutation(len(counts))
    order = order[np.argsort(-fractions[order].max(axis=1), kind="stable")]
    fold_fractions = np.zeros((n_folds, counts.shape[1]))
    # A tiny weight on every class breaks ties in favour of the smallest fold.
    class_weights = fractions + 1e-9 * fractions.max(axis=1, keepdims=True)
    group_folds = np.empty(len(counts), dtype=np.intp)
    for group in order:
        fold = group_folds[group] = (fold_fractions @ class_weights[group]).argmin()
        fold_fractions[fold] += fractions[group]
    return group_folds[groups]


def fit_with_groups(model: BaseEstimator, X: ModelInput, y: NDArray[Any], groups: Indices) -> BaseEstimator:
    """Fit `model`, passing `groups` to its last step if that step's `fit` accepts them."""
    if isinstance(model, Pipeline):
        for _, step in model.steps[:-1]:
            if step not in (None, "passthrough"):
                X = step.fit_transform(X, y)
        fit_with_groups(model.steps[-1][1], X, y, groups)
        return model
    _validate_class_weight(model, y)
    return model.fit(X, y, groups=groups) if has_fit_parameter(model, "groups") else model.fit(X, y)


def _validate_class_weight(model: BaseEstimator, y: NDArray[Any]) -> None:
    """Raise ParameterError if scikit-learn would reject the keys of `class_weight`, which depend on `y`."""
    class_weight = getattr(model, "class_weight", None)
    if not isinstance(class_weight, dict) or np.ndim(y) != 1:
        return
    classes = np.unique(y).tolist()
    # An extra key is valid if every class has a weight: a training fold may lack a rare class.
    if class_weight.keys() - classes and set(classes) - class_weight.keys():
        raise ParameterError(
            f"The parameter class_weight has the keys {list(class_weight)}, but the classes are {classes}. "
            "Use those as keys, or set it to 'balanced'."
        )


def get_training_rows(is_test: NDArray[np.bool_], groups: Indices) -> Indices:
    """Return the rows of every group that has no test row."""
    return np.flatnonzero((np.bincount(groups, is_test) == 0)[groups])


class _Calibrator(Protocol):
    """The interface of a step with `Role.CALIBRATOR`."""

    n_folds: int

    def are_folds_usable(self, y: NDArray[Any], folds: Indices, /) -> bool: ...

    def assign_inner_folds(self, y: NDArray[Any], groups: Indices, /) -> Indices: ...


class Fold(NamedTuple, Generic[Model]):
    model: Model  # fitted on `train`
    train: Indices
    test: Indices
    X: ModelInput  # all rows, in the form that the model takes

    def take_rows(self, rows: Indices) -> FeatureMatrix | Samples:
        return take_samples(self.X, rows)


def fit_folds(
    model: Model,
    X: SampleSource,
    y: NDArray[Any],
    groups: Indices,
    folds: Indices,
    product_cache: ProductCache | None = None,
) -> Iterator[Fold[Model]]:
    """Yield a clone of `model` for each fold, fitted on the other folds. Rows of fold -1 are never tested.

    For learned features, `X` is a function from the training rows to the samples. `product_cache` keeps matrix products
    for reuse by another model with the same `X`, `y` and `folds`.
    """
    fold_indices = np.unique(folds[folds >= 0])
    train_sets = [get_training_rows(folds == fold_index, groups) for fold_index in fold_indices]
    inputs = (
        map(X, train_sets)
        if callable(X)
        else prepare_fold_samples(model, X, y, groups, train_sets, product_cache, folds)
    )
    with track_progress("Fitting folds", len(fold_indices), "folds") as advance:
        for fold_index, train, fold_input in zip(fold_indices, train_sets, inputs, strict=True):
            fitted = clone(model)
            fit_with_groups(fitted, take_samples(fold_input, train), y[train], groups[train])
            yield Fold(fitted, train, np.flatnonzero(folds == fold_index), fold_input)
            advance(1)


def prepare_fold_samples(
    model: BaseEstimator,
    X: ModelInput,
    y: NDArray[Any],
    groups: Indices,
    train_sets: list[Indices],
    product_cache: ProductCache | None,
    folds: Indices | None = None,
) -> Iterable[ModelInput]:
    """Return `X` for each of `train_sets`, with a fold cache attached if `model` supports one."""
    samples = unpack_samples(X)
    if not can_share_fits(model, samples):
        return [X] * len(train_sets)
    return share_fits(
        model, samples, y, train_sets, _assign_inner_folds(model, y, groups, train_sets, folds), product_cache
    )


def _assign_inner_folds(
    model: BaseEstimator, y: NDArray[Any], groups: Indices, train_sets: list[Indices], folds: Indices | None
) -> list[Indices]:
    """Return the inner folds of each training set, or an empty list if `model` has no calibrator that can share fits.

    In a large dataset they are unions of outer folds, so that the outer folds share scatter sums and inner models.
    """
    last_step = model[-1] if isinstance(model, Pipeline) else model
    if get_role(last_step) is not Role.CALIBRATOR or get_first_step(last_step)[1] is not get_first_step(model)[1]:
        return []
    calibrator = cast(_Calibrator, last_step)
    n_blocks = validate_int(calibrator.n_folds, "n_folds", min_value=2) + 2
    is_large = len(groups) > _MAX_ROWS_FOR_SEPARATE_INNER_FOLDS
    if folds is not None and is_large and folds.min() == 0 and len(train_sets) == folds.max() + 1 >= n_blocks:
        blocks = folds % n_blocks
        inner_folds = [np.where(blocks == fold % n_blocks, -1, blocks)[train] for fold, train in enumerate(train_sets)]
        are_groups_unsplit = sum(map(len, train_sets)) == (len(train_sets) - 1) * len(folds)
        if are_groups_unsplit and all(
            calibrator.are_folds_usable(y[train], train_folds)
            for train, train_folds in zip(train_sets, inner_folds, strict=True)
        ):
            return inner_folds
    return [calibrator.assign_inner_folds(y[train], groups[train]) for train in train_sets]


def predict_out_of_fold(
    model: BaseEstimator,
    X: SampleSource,
    classes: Indices,
    groups: Indices,
    folds: Indices,
    predict: Callable[[BaseEstimator, FeatureMatrix | Samples], NDArray[np.float64]],
) -> NDArray[np.float64]:
    """Return `predict(model, samples)` for each sample, from the model fitted on the other folds; NaN for fold -1."""
    predictions = None
    for fold in fit_folds(model, X, classes, groups, folds):
        fold_predictions = predict(fold.model, fold.take_rows(fold.test))
        predictions = np.full((len(folds), *fold_predictions.shape[1:]), np.nan) if predictions is None else predictions
        predictions[fold.test] = fold_predictions
    return np.asarray(predictions)
