"""Linear filters of float32 images, as weighted sums of neighbours."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastcxr.kernels import _native

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

MIN_COLUMNS = 16  # the widest vector


def correlate(padded: NDArray[np.float32], weights: ArrayLike) -> NDArray[np.float32]:
    """Return the correlation with a 2-D array of odd side lengths, at the positions where it fits inside `padded`."""
    kernel = np.asarray(weights, np.float32)
    rows, columns = (side - kernel_side + 1 for side, kernel_side in zip(padded.shape, kernel.shape, strict=True))
    if columns < MIN_COLUMNS:
        return correlate(np.pad(padded, ((0, 0), (0, MIN_COLUMNS))), kernel)[:, :columns]
    padded = np.ascontiguousarray(padded, np.float32)
    top, left = kernel.shape[0] // 2, kernel.shape[1] // 2
    y, x = np.nonzero(kernel)
    if not len(y):
        return np.zeros((rows, columns), np.float32)
    parity = 0
    if left == 0:  # a column's mirrored taps are added before they are weighted
        parity = next((sign for sign in (1, -1) if (kernel == sign * kernel[::-1]).all()), 0)
    if parity:
        y, x = np.arange(top, len(kernel)), np.zeros(top + 1, np.intp)
    out = np.empty((rows, columns), np.float32)
    _native.apply_stencil(padded, top, left, (y - top) * padded.shape[1] + x - left, kernel[y, x], parity, out)
    return out
