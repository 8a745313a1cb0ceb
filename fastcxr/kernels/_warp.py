"""Affine resampling, and filling polygons.

A position is (x, y). The pixel in row r and column c covers c <= x < c + 1 and r <= y < r + 1.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastcxr._utils.validation import validate_int_pair
from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import check_pixel_count, make_contiguous
from fastcxr.kernels._backends import get_backend

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

MAX_COORDINATE = 1e9  # pixels from the origin


def warp_affine(
    pixels: ArrayLike, affine: ArrayLike, shape: int | tuple[int, int], stretch: bool = False
) -> NDArray[np.float32]:
    """Resample one image under an affine map, on the calling thread, with the triangle filter of `resize`.

    Parameters
    ----------
    pixels : array-like of shape (rows, columns)
        uint8 is divided by 255 and uint16 by 65535. Other dtypes are not scaled.
    affine : array-like of shape (2, 3)
        Takes (x, y, 1), with the result as the unit square, to (x, y) in `pixels`. `[[columns, 0, 0], [0, rows, 0]]`
        gives the whole image. Beyond the image, its edges are repeated.
    shape : int or (rows, columns)
    stretch : bool
        Afterwards map the minimum to 0 and the maximum to 1. A constant result becomes zeros.
    """
    rows, columns = validate_int_pair(shape, "shape")
    check_pixel_count(rows, columns, "shape")
    backend = get_backend(pixels)
    stack, white, is_single = backend.convert_to_stack(pixels)
    if not is_single:
        raise InputError(f"pixels must be one image of shape (rows, columns), not {stack.shape}.")
    matrix = make_contiguous(np.asarray(affine), np.float64)
    if matrix.shape != (2, 3) or not all(abs(value) <= MAX_COORDINATE for value in matrix.ravel().tolist()):
        raise InputError(f"affine must be 2 × 3 numbers within ±{MAX_COORDINATE:g}, not {matrix.tolist()}.")
    if stretch:
        stack = backend.remove_offsets(stack)
    return backend.warp_affine(stack, white, matrix, (rows, columns), bool(stretch))


def fill_polygons(polygons: ArrayLike, shape: int | tuple[int, int]) -> NDArray[np.uint8]:
    """Return a mask with i + 1 where polygon i is the last that contains the pixel's centre, and 0 elsewhere.

    `polygons` has shape (polygons, corners, 2), as (x, y) in the mask's pixels.
    """
    rows, columns = validate_int_pair(shape, "shape")
    check_pixel_count(rows, columns, "shape")
    corners = make_contiguous(np.asarray(polygons), np.float64)
    if (
        corners.ndim != 3
        or corners.shape[2] != 2
        or len(corners) > 255
        or not (np.abs(corners) <= MAX_COORDINATE).all()
    ):
        raise InputError(f"polygons must be finite, of shape (at most 255, points, 2), not {corners.shape}.")
    mask = np.zeros((rows, columns), np.uint8)
    for value, polygon in enumerate(corners, 1):
        _native.fill_polygon(polygon, value, mask)
    return mask
