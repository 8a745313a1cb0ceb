"""Matrix products computed in row blocks, so that the matrix can stay on disk or on a GPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.typing import FeatureMatrix
from fastcxr.exceptions import InputError
from fastcxr.kernels.device import to_host, to_same_device
from fastcxr.kernels.internal import check_finite_rows
from fastcxr.linalg.fold_cache import Fit

_BLOCK_VALUES = 2**23
_CACHED_VALUES = 2**19  # for tall-and-skinny products, which are limited by memory bandwidth


def split_row_blocks(X: FeatureMatrix, is_skinny: bool = False, n_rows: int | None = None) -> list[slice]:
    block_size = max(32, _CACHED_VALUES // X.shape[1]) if is_skinny else max(256, _BLOCK_VALUES // X.shape[1])
    return [slice(start, start + block_size) for start in range(0, len(X) if n_rows is None else n_rows, block_size)]


def compute_origin(X: FeatureMatrix) -> NDArray[Any]:
    """Return the median of up to 15 rows of `X`. Subtracting it reduces rounding error and has no other effect."""
    rows = np.linspace(0, len(X) - 1, min(len(X), 15)).astype(np.intp)
    sample = np.sort(to_host(X[to_same_device(X, rows)]), axis=0)
    return np.nan_to_num(sample[len(rows) // 2], posinf=0, neginf=0)


def compute_column_means(X: FeatureMatrix) -> NDArray[np.float32]:
    """Return the mean of each column of `X`, in one pass. Non-finite values propagate without a warning."""
    with np.errstate(all="ignore"):
        total = np.zeros(X.shape[1])
        for rows in split_row_blocks(X, isinstance(X, np.ndarray)):
            total += to_host(X[rows].sum(axis=0))
        return (total / len(X)).astype(np.float32)


def raise_non_finite_error(X: FeatureMatrix) -> None:
    """Raise InputError for a non-finite product of `X`, naming the first row with NaN or infinity, if any."""
    for rows in split_row_blocks(X):
        check_finite_rows(to_host(X[rows]), "X", rows.start)
    raise InputError(f"`X` contains values whose squares overflow {X.dtype}. Rescale the features.")


def _iterate_centred_blocks(X: FeatureMatrix, origin: NDArray[Any], n_outputs: int) -> Iterator[tuple[slice, Any]]:
    device_origin = to_same_device(X, origin)
    for rows in split_row_blocks(X, n_outputs <= 16 and isinstance(X, np.ndarray)):
        yield rows, X[rows] - device_origin


def combine_rows(X: FeatureMatrix, row_weights: NDArray[Any], origin: NDArray[Any]) -> NDArray[np.float64]:
    """Return `row_weights @ (X - origin)`, computed in the dtype of `origin`."""
    total = np.zeros((len(row_weights), X.shape[1]))
    for rows, block in _iterate_centred_blocks(X, origin, len(row_weights)):
        total += to_host(to_same_device(block, row_weights[:, rows], block.dtype) @ block)
    return total


def apply_fits(X: FeatureMatrix, fits: Sequence[Fit]) -> list[NDArray[Any]]:
    """Return the outputs of each of `fits` for all rows, in one pass over `X`."""
    weights, origin = np.concatenate([fit.weights for fit in fits]), compute_origin(X)
    offsets = np.concatenate([fit.weights @ origin + fit.offsets for fit in fits])
    weights, outputs = to_same_device(X, weights, X.dtype), np.empty((len(weights), len(X)), X.dtype)
    for rows, block in _iterate_centred_blocks(X, origin, len(weights)):
        with np.errstate(all="ignore"):
            outputs[:, rows] = to_host(weights @ block.T) + offsets[:, None]
    if not np.isfinite(outputs).all():
        raise_non_finite_error(X)
    return [fit_outputs.T for fit_outputs in np.split(outputs, np.cumsum([len(fit.weights) for fit in fits])[:-1])]
