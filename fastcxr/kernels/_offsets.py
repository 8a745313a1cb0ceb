"""Removes a large offset from float64 images before min-max scaling, since the kernels round pixels to float32."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.kernels._images import PixelValueError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# An image whose distance from zero is at most this multiple of its range loses under 4 of float32's 24 bits.
_MAX_OFFSET_RATIO = 8


def select_offsets(minima: NDArray[np.float64], maxima: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each image's minimum if its range is far from zero, else 0. Invalid images get 0, and so stay invalid."""
    with np.errstate(invalid="ignore", over="ignore"):
        magnitudes = np.maximum(maxima, -minima)
        has_offset = (magnitudes > _MAX_OFFSET_RATIO * (maxima - minima)) & (magnitudes <= PixelValueError.limit)
    return np.where(has_offset, minima, 0)


def remove_offsets(stack: NDArray[Any]) -> NDArray[Any]:
    """Return the image or `stack`, or a copy with the result of `select_offsets` subtracted from each image."""
    if stack.dtype != np.float64:
        return stack
    # The range of one row is a lower bound, which rules out an offset in most images without a full scan.
    middle_rows = stack[..., stack.shape[-2] // 2, :]
    may_have_offset = select_offsets(middle_rows.min(axis=-1), middle_rows.max(axis=-1)) != 0
    if not may_have_offset.any():
        return stack
    offsets = may_have_offset * select_offsets(stack.min(axis=(-2, -1)), stack.max(axis=(-2, -1)))
    return stack - offsets[..., None, None] if offsets.any() else stack
