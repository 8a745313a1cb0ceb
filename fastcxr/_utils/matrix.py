"""Lazily loaded feature matrices, and row selection that does not load them."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastcxr._utils.typing import ArrayIndex, FeatureMatrix, Indices


class LazyMatrix(ABC):
    """A `FeatureMatrix` that is read when it is indexed. It may exceed memory, so process it in blocks."""

    ndim = 2
    shape: tuple[int, int]
    dtype: np.dtype[Any]

    @abstractmethod
    def __getitem__(self, index: ArrayIndex) -> NDArray[Any]: ...

    @abstractmethod
    def select_subset(self, rows: Indices | slice) -> "LazyMatrix":
        """Return a lazy matrix of the selected `rows`, without reading them."""

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self[:].astype(dtype or self.dtype, copy=False)


class RowSubset(LazyMatrix):
    """A lazy view of selected rows of `source`. The rows are copied only when the view is indexed."""

    def __init__(self, source: FeatureMatrix, rows: Indices) -> None:
        self._source, self._rows = source, rows
        self.shape, self.dtype = (len(rows), source.shape[1]), source.dtype

    def __getitem__(self, index: ArrayIndex) -> NDArray[Any]:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return self._source[self._rows[rows]][..., columns]

    def select_subset(self, rows: Indices | slice) -> "RowSubset":
        return RowSubset(self._source, self._rows[rows])


def take_rows(X: FeatureMatrix, rows: Indices | slice) -> FeatureMatrix:
    """Return the selected `rows` of `X`, without reading them if `X` is a `LazyMatrix`."""
    return X.select_subset(rows) if isinstance(X, LazyMatrix) else X[rows]
