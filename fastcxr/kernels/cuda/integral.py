"""Integral images on a GPU. `Backend` describes the parameters of its entry."""

from __future__ import annotations

import numpy as np

from fastcxr.kernels._images import check_valid_pixels
from fastcxr.kernels._integral_plan import check_integer_sums, plan_integral_image
from fastcxr.kernels.cuda.batches import map_batches
from fastcxr.kernels.cuda.inputs import find_first_invalid
from fastcxr.kernels.cuda.launch import WARP_SIZE, count_blocks, launch_kernel
from fastcxr.kernels.device import DeviceArray, load_cupy, to_gpu

_MAX_ABS_VALUE = 1e100  # the CPU's limit for the total


def scan_rows_in_place(tables: DeviceArray) -> None:
    """Replace each row of a batch of tables by its running sums."""
    row_count = tables.shape[0] * tables.shape[1]
    grid = (count_blocks("scan_rows", row_count * WARP_SIZE),)
    launch_kernel("scan_rows", grid, tables, row_count, tables.shape[2], dtype=tables.dtype)


def integral_image(image: DeviceArray, out: DeviceArray | None, n_threads: int | None) -> DeviceArray:
    array = to_gpu(image)
    pixel_type, sum_type, (_, *table_shape), is_single = plan_integral_image(array.dtype, array.shape)
    check_integer_sums(array)
    kernel_type = np.int64 if pixel_type is np.int16 else pixel_type
    stack = load_cupy().ascontiguousarray(array[None] if is_single else array, kernel_type)
    check_valid_pixels(find_first_invalid(stack, _MAX_ABS_VALUE))

    def write_batch(rows: slice, tables: DeviceArray) -> None:
        grid = (count_blocks("integral_columns", tables.shape[2]), len(tables))
        launch_kernel("integral_columns", grid, stack[rows], *stack.shape[1:], tables, dtype=stack.dtype)
        scan_rows_in_place(tables)

    return map_batches(write_batch, stack, tuple(table_shape), sum_type, out, is_single)
