"""Thumbnails for the galleries of reports."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcxr import kernels
from fastcxr.io.image.geometry import compute_physical_shape


def compute_thumbnail_shape(shape: tuple[int, ...], size: int, pixel_aspect: float) -> tuple[int, int]:
    """Return the shape that has square pixels, and `size` of them along the longer side."""
    physical_shape = compute_physical_shape(shape, pixel_aspect)
    rows, columns = (max(1, round(side * size / max(physical_shape))) for side in physical_shape)
    return rows, columns


def make_thumbnail(pixels: NDArray[Any], size: int = 300, pixel_aspect: float = 1.0) -> NDArray[np.uint8]:
    """Return `pixels` with stretched contrast and square pixels, and `size` of them along the longer side."""
    shape = compute_thumbnail_shape(pixels.shape, size, pixel_aspect)
    return np.rint(255 * kernels.resize(pixels, shape, stretch=True)).astype(np.uint8)
