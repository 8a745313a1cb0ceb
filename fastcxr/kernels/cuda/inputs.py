"""Validation and conversion of GPU arrays."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.kernels._arrays import check_images, check_matrix, make_invalid_row_error
from fastcxr.kernels._images import check_valid_pixels
from fastcxr.kernels._native import MAX_PIXEL_VALUE
from fastcxr.kernels._offsets import select_offsets
from fastcxr.kernels.cuda.launch import MAX_GRID_HEIGHT, divide_up, get_constant, launch_kernel
from fastcxr.kernels.device import DeviceArray, load_cupy, to_gpu, use_device

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def compute_value_ranges(items: DeviceArray) -> DeviceArray:
    """Return the minimum and maximum of each of the contiguous float `items`. NaN counts as positive infinity."""
    value_count = math.prod(items.shape[1:])
    chunk_count = divide_up(value_count, get_constant("value_range", "CHUNK_LENGTH"))
    ranges = load_cupy().empty((len(items), 2 * chunk_count), np.float64)
    for start in range(0, len(items), MAX_GRID_HEIGHT):
        rows = slice(start, start + MAX_GRID_HEIGHT)
        grid = (chunk_count, min(MAX_GRID_HEIGHT, len(items) - start))
        launch_kernel("value_range", grid, items[rows], np.int64(value_count), ranges[rows], dtype=items.dtype)
    return ranges if chunk_count == 1 else compute_value_ranges(ranges)


def find_first_invalid(items: DeviceArray, max_abs: float) -> int:
    """Return the index of the first of `items` with NaN or a value beyond `max_abs`; -1 if there is none."""
    if items.dtype.kind != "f" or not items.size:
        return -1
    # Items may be short, so the common case checks them as one.
    if np.abs(compute_value_ranges(items[None]).get()).max() <= max_abs:
        return -1
    return int(np.argmax(np.abs(compute_value_ranges(items).get()).max(axis=1) > max_abs))


def convert_to_gpu_stack(images: DeviceArray) -> tuple[DeviceArray, float, bool]:
    """The GPU version of `convert_to_stack`. Raises PixelValueError for invalid pixels."""
    array = to_gpu(images)
    dtype, white, is_single = check_images(array.dtype, array.shape)
    stack = load_cupy().ascontiguousarray(array[None] if is_single else array, dtype)
    check_valid_pixels(find_first_invalid(stack, MAX_PIXEL_VALUE))
    return stack, white, is_single


def remove_gpu_offsets(stack: DeviceArray) -> DeviceArray:
    """The GPU version of `remove_offsets`, for a contiguous `stack`."""
    if stack.dtype != np.float64 or not stack.size:
        return stack
    offsets = select_offsets(*compute_value_ranges(stack).get().T)
    return stack - load_cupy().asarray(offsets[:, None, None]) if offsets.any() else stack


def convert_to_gpu_matrix(
    values: DeviceArray, name: str, dtype: DTypeLike, n_columns: int | None = None
) -> DeviceArray:
    """The GPU version of `convert_to_matrix`. It does not check the values."""
    array = to_gpu(values)
    check_matrix(array, name, n_columns)
    with use_device(array):
        return load_cupy().ascontiguousarray(array, dtype)


def check_finite_gpu_rows(matrix: DeviceArray, name: str, max_abs: float | None = None) -> None:
    """Raise an error that names the first row of the contiguous `matrix` that is not finite, or exceeds `max_abs`."""
    with use_device(matrix):
        row = find_first_invalid(matrix, max_abs or float(np.finfo(matrix.dtype).max))
    if row >= 0:
        raise make_invalid_row_error(row, name)
