"""Projection of high-dimensional samples onto a few directions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fastcxr.kernels._backends import get_backend
from fastcxr.kernels.device import DeviceArray

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def project(
    samples: ArrayLike, directions: ArrayLike, *, out: DeviceArray | None = None, n_threads: int | None = None
) -> NDArray[Any]:
    """Return `samples @ directions.T`, in one pass over the samples. Optimised for up to a few dozen directions.

    Parameters
    ----------
    samples : array-like of shape (n_samples, n_features)
    directions : array-like of shape (n_directions, n_features)
    out : array, optional
        Output buffer: C-contiguous, with the shape and dtype of the result.
    n_threads : int, optional
        Defaults to `default_threads()`. Never changes the result.

    Returns
    -------
    ndarray of shape (n_samples, n_directions)
        float32 for float32 samples, else float64.

    Examples
    --------
    >>> from fastcxr import kernels
    >>> kernels.project([[1.0, 2.0]], [[1.0, 1.0], [1.0, -1.0]]).tolist()
    [[3.0, -1.0]]
    """
    return get_backend(samples).project(samples, directions, out, n_threads)
