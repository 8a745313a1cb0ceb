"""Nearest visual words."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastcxr.exceptions import InputError
from fastcxr.kernels._arrays import check_finite_rows, convert_to_matrix
from fastcxr.kernels._backends import get_backend
from fastcxr.kernels.device import DeviceArray, to_host

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def assign_words(
    descriptors: ArrayLike, words: ArrayLike, *, out: DeviceArray | None = None, n_threads: int | None = None
) -> NDArray[np.int32]:
    """Return the index of each descriptor's nearest word, in Euclidean distance, up to float32 rounding.

    Of equal words, the first is chosen.

    Parameters
    ----------
    descriptors : array-like of shape (n_descriptors, n_features)
    words : array-like of shape (n_words, n_features)
    out : array, optional
        Output buffer: C-contiguous, with the shape and dtype of the result.
    n_threads : int, optional
        Defaults to `default_threads()`. Never changes the result.

    Returns
    -------
    int32 ndarray of shape (n_descriptors,)

    Examples
    --------
    >>> from fastcxr import kernels
    >>> kernels.assign_words([[0.9, 0.1], [0.2, 0.7]], [[0, 1], [1, 0]]).tolist()
    [1, 0]
    """
    return get_backend(descriptors).assign_words(descriptors, validate_words(words), out, n_threads)


def validate_words(words: ArrayLike, n_columns: int | None = None, name: str = "words") -> NDArray[np.float32]:
    """Return `words` as a finite, non-empty float32 matrix on the host."""
    matrix = convert_to_matrix(to_host(words), name, np.float32, n_columns)
    if not len(matrix):
        raise InputError(f"{name} must contain at least one word, but has shape {matrix.shape}.")
    check_finite_rows(matrix, name)
    return matrix
