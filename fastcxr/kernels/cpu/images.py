"""The image kernels on the CPU. `Backend` describes their parameters."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.kernels import _native
from fastcxr.kernels._arrays import convert_images, make_contiguous, make_output
from fastcxr.kernels._hog_plan import HogParameters, prepare_hog
from fastcxr.kernels._hog_stride import BlockLayout, write_strided_blocks
from fastcxr.kernels._images import PixelValueError, check_valid_pixels, run_on_stack
from fastcxr.kernels._integral_plan import check_integer_sums, plan_integral_image
from fastcxr.kernels._lbp_plan import LbpPattern
from fastcxr.kernels._resize_plan import compute_triangle_taps
from fastcxr.kernels._surf_plan import SURF_DESCRIPTOR_LENGTH, Grid, Tile, find_value_range
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


_RESIZE_BAND_ROWS = 16
_MIN_DESCRIPTORS_TO_SPLIT = 4000  # an image with fewer is one task


def resize(
    stack: NDArray[Any],
    white: float,
    is_single: bool,
    size: tuple[int, int],
    stretch: bool,
    out: NDArray[np.float32] | None,
    n_threads: int | None,
) -> NDArray[np.float32]:
    rows, columns = size
    result, stacked_out = make_output(out, (len(stack), rows, columns), np.float32, is_single, stack)
    row_filter = get_triangle_filter(stack.shape[1], rows)
    column_filter = get_triangle_filter(stack.shape[2], columns)
    kernel = partial(_native.resize, stack, row_filter, column_filter, white, stretch, stacked_out)
    run_on_stack(kernel, stack, rows, n_threads, rows if stretch else _RESIZE_BAND_ROWS)
    return result


@lru_cache(maxsize=1024)
def get_triangle_filter(input_length: int, output_length: int) -> _native.AxisFilter:
    return _native.AxisFilter(*compute_triangle_taps(input_length, output_length))


def warp_affine(
    stack: NDArray[Any], white: float, matrix: NDArray[np.float64], shape: tuple[int, int], stretch: bool
) -> NDArray[np.float32]:
    out = np.empty(shape, np.float32)
    if not _native.warp(stack, matrix, white, stretch, out):
        raise PixelValueError(f"the image {PixelValueError.reason}")
    return out


def hog(
    stack: NDArray[Any],
    white: float,
    is_single: bool,
    parameters: HogParameters,
    out: NDArray[np.float32] | None,
    n_threads: int | None,
) -> NDArray[np.float32]:
    plan, length, block_rows, band_rows = prepare_hog(stack.shape[1:], white, *parameters)
    result, stacked_out = make_output(out, (len(stack), length), np.float32, is_single, stack)
    run_on_stack(partial(plan.run, stack, stacked_out), stack, block_rows, n_threads, band_rows)
    return result


def strided_hog(
    stack: NDArray[Any],
    white: float,
    is_single: bool,
    parameters: HogParameters,
    layout: BlockLayout,
    out: NDArray[np.float32] | None,
    n_threads: int | None,
) -> NDArray[np.float32]:
    result, stacked_out = make_output(out, (len(stack), math.prod(layout.shape)), np.float32, is_single, stack)
    write_strided_blocks(
        lambda images: hog(images, white, False, parameters, None, n_threads), stack, layout, stacked_out
    )
    return result


def lbp(
    stack: NDArray[Any],
    white: float,
    is_single: bool,
    pattern: LbpPattern,
    out: NDArray[Any] | None,
    n_threads: int | None,
) -> NDArray[Any]:
    result, stacked_out = make_output(out, stack.shape, pattern.code_dtype, is_single, stack)
    kernel = partial(pattern.native_plan.run, stack, stacked_out)
    run_on_stack(kernel, stack, stack.shape[1], n_threads, band_rows=8 * pattern.margin)
    return result


def integral_image(image: ArrayLike, out: NDArray[Any] | None, n_threads: int | None) -> NDArray[Any]:
    array = convert_images(image)
    pixel_type, sum_type, shape, is_single = plan_integral_image(array.dtype, array.shape)
    pixels = make_contiguous(array, pixel_type)
    is_signed = pixel_type is np.int16
    if is_single and n_threads in (None, 1) and pixel_type is not np.int64:
        # On a thumbnail, the overhead of the general path below equals the kernel's run time.
        table: NDArray[np.generic] = (
            np.empty(shape[1:], sum_type) if out is None else make_output(out, shape, sum_type, True, pixels)[0]
        )
        check_valid_pixels(_native.integrate(pixels, is_signed, table, 0, 1))
        return table
    stack = pixels[None] if is_single else pixels
    result, stacked_out = make_output(out, shape, sum_type, is_single, stack)
    if pixel_type is not np.int64:
        run_on_stack(partial(_native.integrate, stack, is_signed, stacked_out), stack, 1, n_threads, band_rows=1)
        return result
    check_integer_sums(array)
    stacked_out[:, 0] = stacked_out[:, :, 0] = 0
    np.cumsum(stack.cumsum(axis=2), axis=1, out=stacked_out[:, 1:, 1:])
    return result


def grid_surf(
    stack: NDArray[Any],
    white: float,
    is_single: bool,
    grid: Grid,
    out: NDArray[np.float32] | None,
    n_threads: int | None,
) -> NDArray[np.float32]:
    n_images = len(stack)
    result, stacked_out = make_output(out, (n_images, grid.count, SURF_DESCRIPTOR_LENGTH), np.float32, is_single, stack)
    descriptors = stacked_out.reshape(n_images, *grid.layout, SURF_DESCRIPTOR_LENGTH)
    thread_count = resolve_thread_count(n_threads)

    def compute_tiles(task: tuple[int, tuple[float, float] | None, list[Tile]]) -> None:
        index, bounds, tiles = task
        bounds = bounds or find_value_range(stack, index)
        for scale, xs, ys in tiles:
            tile_out = descriptors[index, scale, xs, ys]
            grid.scales[scale].run(stack, index, white, bounds, grid.ys[ys], grid.xs[xs], tile_out)

    if n_images >= 4 * thread_count or grid.count < _MIN_DESCRIPTORS_TO_SPLIT:
        run_in_threads(compute_tiles, [(index, None, grid.tiles) for index in range(n_images)], thread_count)
    else:
        value_ranges = [find_value_range(stack, index) for index in range(n_images)]
        tile_tasks = [(index, bounds, [tile]) for index, bounds in enumerate(value_ranges) for tile in grid.tiles]
        run_in_threads(compute_tiles, tile_tasks, thread_count)
    return result
