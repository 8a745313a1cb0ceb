"""Standardises features of mixed units, whose largest columns would otherwise decide every distance."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fastcxr._utils.matrix import LazyMatrix, take_rows
from fastcxr._utils.typing import ArrayIndex, FeatureMatrix, Floats, Indices
from fastcxr.exceptions import InputError
from fastcxr.features.registry import find_feature_type
from fastcxr.linalg.streaming import split_row_blocks
from fastcxr.store.reader import FeatureStore


def has_mixed_units(store: FeatureStore) -> bool:
    """Return whether `store` has several types of features, or one type whose columns differ in their units."""
    names = list(store.settings["features"])
    with suppress(InputError):  # a custom feature need not be installed to search its store
        return len(names) > 1 or any(find_feature_type(name).mixed_units for name in names)
    return False


@dataclass(frozen=True)
class ColumnScaler:
    """Gives each column a mean of 0 and a standard deviation of 1. A constant column becomes 0."""

    means: Floats
    gains: Floats

    @classmethod
    def from_matrix(cls, X: FeatureMatrix) -> ColumnScaler:
        """Measure `X` in one pass. Sums are relative to its first row, so that a large offset does not cancel."""
        origin = X[:1][0].astype(np.float64)
        sums, squares = np.zeros((2, X.shape[1]))
        for rows in split_row_blocks(X):
            differences = X[rows] - origin
            sums += differences.sum(axis=0)
            squares += np.einsum("ij,ij->j", differences, differences)
        deviations = np.sqrt(np.maximum(squares / len(X) - (sums / len(X)) ** 2, 0))
        return cls(origin + sums / len(X), np.divide(1, deviations, out=np.zeros(len(sums)), where=deviations > 0))


class ScaledMatrix(LazyMatrix):
    """The rows of `source`, standardised in float64 when they are read."""

    dtype = np.dtype(np.float64)

    def __init__(self, source: FeatureMatrix, scaler: ColumnScaler) -> None:
        self._source, self._scaler, self.shape = source, scaler, (len(source), source.shape[1])

    def __getitem__(self, index: ArrayIndex) -> Floats:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        values = self._source[rows] - self._scaler.means
        values *= self._scaler.gains
        return values[..., columns]

    def select_subset(self, rows: Indices | slice) -> ScaledMatrix:
        return ScaledMatrix(take_rows(self._source, rows), self._scaler)
