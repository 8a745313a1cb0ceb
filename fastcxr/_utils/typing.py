"""Type aliases that several subpackages share."""

import os
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]
Flags: TypeAlias = NDArray[np.bool_]
StrPath: TypeAlias = str | os.PathLike[str]
# Any NumPy index: an integer, a slice, an index array or a mask, or a tuple of them.
ArrayIndex: TypeAlias = Any


class FeatureMatrix(Protocol):
    """A validated (rows, features) matrix: a NumPy array, a CuPy array, or a `LazyMatrix` such as a store's.

    Indexing returns an array in memory, on the device of the matrix.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: ArrayIndex, /) -> NDArray[Any]: ...


# The `X` of a public estimator before validation, which may also be a DataFrame or nested lists.
MatrixLike: TypeAlias = ArrayLike | FeatureMatrix
