"""Integral images."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fastcxr.kernels._backends import get_backend
from fastcxr.kernels.device import DeviceArray

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def integral_image(image: ArrayLike, *, out: DeviceArray | None = None, n_threads: int | None = None) -> NDArray[Any]:
    """Return the table whose entry [y, x] is the sum of image[:y, :x]. Values are not scaled.

    Parameters
    ----------
    image : array-like of shape (rows, columns) or (n_images, rows, columns)
    out : array, optional
        Output buffer: C-contiguous, with the shape and dtype of the result.
    n_threads : int, optional
        The images of a stack are distributed over the threads. Never changes the result.

    Returns
    -------
    ndarray of shape (rows + 1, columns + 1), or a stack of those
        int64, and exact, for integers and booleans; else float64. The first row and column are zero.

    Examples
    --------
    >>> import numpy as np
    >>> from fastcxr import kernels
    >>> kernels.integral_image(np.ones((2, 2), np.uint8)).tolist()
    [[0, 0, 0], [0, 1, 2], [0, 2, 4]]
    """
    return get_backend(image).integral_image(image, out, n_threads)
