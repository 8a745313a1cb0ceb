"""The container that passes a feature matrix and its per-row metadata through a scikit-learn Pipeline.

A Pipeline passes only `X` between its steps. The sender calls `Samples.pack`, and the step that needs the metadata
calls `unpack_samples`. Feature extraction imports this module, so it imports neither scikit-learn nor pandas.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastcxr._utils.matrix import RowSubset, take_rows
from fastcxr._utils.typing import FeatureMatrix, Flags, Indices, MatrixLike
from fastcxr.linalg.fold_cache import FoldCache

if TYPE_CHECKING:
    import pandas as pd

# Fits the feature extractor on the given training rows, and returns the features of all rows.
Refit: TypeAlias = Callable[[Indices], FeatureMatrix]


@dataclass(frozen=True, eq=False)
class Samples:
    """A feature matrix with optional metadata for the same rows. Indexing selects rows."""

    matrix: FeatureMatrix
    table: pd.DataFrame | None = None  # clinical covariates and sites
    refit: Refit | None = None  # for features learned from labels, which would otherwise leak into inner folds
    fold_cache: FoldCache | None = None
    calibration_mask: Flags | None = None  # the rows to calibrate on, if the features have seen the others' labels

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.shape)

    def __len__(self) -> int:
        return len(self.matrix)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.matrix, dtype=dtype)

    def __getitem__(self, rows: Indices | slice) -> Samples:
        table = None if self.table is None else self.table.iloc[rows]
        mask = None if self.calibration_mask is None else self.calibration_mask[rows]
        if self.fold_cache is not None:
            return Samples(self.matrix, table, calibration_mask=mask).with_fold_cache(self.fold_cache.take_rows(rows))
        refit = None if self.refit is None else _restrict_refit(self.refit, np.arange(len(self))[rows])
        return Samples(take_rows(self.matrix, rows), table, refit, calibration_mask=mask)

    def with_fold_cache(self, fold_cache: FoldCache) -> Samples:
        """Attach the cache. The matrix becomes lazy, so that selecting a fold's rows copies no features."""
        return replace(self, matrix=RowSubset(fold_cache.matrix, fold_cache.rows), fold_cache=fold_cache)

    def pack(self) -> FeatureMatrix | Samples:
        """Return the `X` to pass to an estimator: a matrix where possible, since every estimator accepts one."""
        if self.table is not None or self.fold_cache is not None or self.calibration_mask is not None:
            return self
        if self.refit is None:
            return self.matrix
        array = np.asarray(self.matrix).view(_RefittableArray)
        array.refit = self.refit
        return array


# The `X` of an estimator that reads the metadata, or of a Pipeline that contains one.
ModelInput: TypeAlias = MatrixLike | Samples


class _RefittableArray(np.ndarray):
    """The packed form of samples that have only `refit`, because a feature's `fit_transform` must return an ndarray."""

    refit: Refit | None = None  # arrays derived from this one get the default


def unpack_samples(X: ModelInput) -> Samples:
    """Invert `Samples.pack`. The matrix is not validated."""
    if isinstance(X, Samples):
        return X
    if isinstance(X, _RefittableArray):
        return Samples(np.asarray(X), refit=X.refit)
    return Samples(cast(FeatureMatrix, X))


def take_samples(X: ModelInput, rows: Indices) -> FeatureMatrix | Samples:
    """Select rows of an estimator's input, including its metadata."""
    return unpack_samples(X)[rows].pack()


def _restrict_refit(refit: Refit, rows: Indices) -> Refit:
    return lambda train: np.asarray(refit(rows[train]))[rows]
