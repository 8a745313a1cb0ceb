"""Fits a model's first step for all folds, inner folds and findings at once, if that step supports it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from fastcxr._utils.matrix import LazyMatrix
from fastcxr._utils.typing import FeatureMatrix, Indices
from fastcxr.base import get_first_step, limit_blas_threads
from fastcxr.linalg.fold_cache import FoldCache, compute_fit_key
from fastcxr.linalg.problems import BatchLinearEstimator, LinearProblem, ProductCache
from fastcxr.linalg.samples import Samples
from fastcxr.linalg.streaming import apply_fits


def can_share_fits(model: BaseEstimator, samples: Samples) -> bool:
    """Return whether a fold cache can be built. Features that are refitted differ from fold to fold."""
    if samples.refit is not None or samples.fold_cache is not None:
        return False
    step, matrix = get_first_step(model)[1], samples.matrix
    if not (isinstance(step, BatchLinearEstimator) and step.supports_fold_cache()):
        return False
    if type(matrix) is np.ndarray:
        return matrix.ndim == 2 and matrix.dtype.char in "fd"
    return isinstance(matrix, LazyMatrix)


def share_fits(
    model: BaseEstimator,
    samples: Samples,
    y: ArrayLike,
    train_sets: Sequence[Indices],
    inner_folds: Sequence[Indices] = (),
    product_cache: ProductCache | None = None,
) -> Iterator[Samples]:
    """Return `samples` with a fold cache, once for each training set. `can_share_fits` must be true.

    `inner_folds`, if given, has the inner fold of each row of each training set. Their fits are cached too.
    """
    if not inner_folds:
        cache = build_fold_cache(model, samples.matrix, y, train_sets, product_cache)
        return (samples.with_fold_cache(cache) for _ in train_sets)
    pairs = list(zip(train_sets, inner_folds, strict=True))
    all_train_sets = [rows for train, folds in pairs for rows in _list_inner_training_sets(train, folds)]
    cache = build_fold_cache(model, samples.matrix, y, all_train_sets, product_cache)
    return (samples.with_fold_cache(cache.with_inner_folds(train, folds)) for train, folds in pairs)


def _list_inner_training_sets(train: Indices, inner_folds: Indices) -> list[Indices]:
    """Return the training rows of each inner fold, then `train`. Rows of inner fold -1 are only in the last."""
    is_used = inner_folds >= 0
    return [*(train[is_used & (inner_folds != fold)] for fold in np.unique(inner_folds[is_used])), train]


def build_fold_cache(
    model: BaseEstimator,
    X: FeatureMatrix,
    y: ArrayLike,
    train_sets: Sequence[Indices],
    product_cache: ProductCache | None = None,
) -> FoldCache:
    """Fit the model's first step on each of `train_sets`, and apply every fit to all rows.

    `y` holds labels, scores, or a column of binary labels for each finding.
    """
    step, y = get_first_step(model)[1], np.asarray(y)
    assert isinstance(step, BatchLinearEstimator)
    problems = list(map(LinearProblem.from_binary_labels, y.T)) if y.ndim == 2 else [step.create_problem(y)]
    distinct_train_sets = list({compute_fit_key(0, rows): rows for rows in train_sets}.values())
    masks = [np.bincount(rows, minlength=len(y)) > 0 for rows in distinct_train_sets]
    fits_by_train = step.fit_many(X, problems, masks, {} if product_cache is None else product_cache)
    is_known = [problem.is_labelled for problem in problems]
    fits = {
        compute_fit_key(problem_index, rows[is_known[problem_index][rows]]): fit
        for rows, fits_by_problem in zip(distinct_train_sets, fits_by_train, strict=True)
        for problem_index, fit in enumerate(fits_by_problem)
        if fit
    }
    with limit_blas_threads(step.n_jobs):
        outputs = apply_fits(X, list(fits.values())) if fits else []
    outputs_by_id = {id(fit.coefficients): output for fit, output in zip(fits.values(), outputs, strict=True)}
    return FoldCache(X, fits, outputs_by_id, np.arange(len(y)))
