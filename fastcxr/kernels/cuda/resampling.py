"""Resizing, affine warping and min-max scaling on a GPU. `Backend` describes the parameters of its entries."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastcxr.kernels._resize_plan import compute_triangle_taps
from fastcxr.kernels.cuda.batches import map_batches
from fastcxr.kernels.cuda.inputs import compute_value_ranges
from fastcxr.kernels.cuda.launch import (
    cache_per_stream,
    count_blocks,
    divide_up,
    get_constant,
    is_aligned,
    launch_kernel,
    upload_table,
)
from fastcxr.kernels.device import DeviceArray, load_cupy

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_TILE_OUTPUTS = 512
_MAX_TILE_INPUTS = 2048  # columns, which take 36 KiB of shared memory


class _AxisFilter(NamedTuple):
    """The result of `compute_triangle_taps` on the GPU, and its tiling as a horizontal filter."""

    tables: tuple[DeviceArray, DeviceArray, DeviceArray, int]  # first, centre, transposed weights, tap count
    tile_outputs: int
    tile_inputs: int


@cache_per_stream
def _upload_filter(input_length: int, output_length: int) -> _AxisFilter:
    first, centre, weights = compute_triangle_taps(input_length, output_length)
    tap_count = weights.shape[1]
    tile_outputs = divide_up(output_length, divide_up(output_length, _MAX_TILE_OUTPUTS))
    while True:
        starts = np.arange(0, output_length, tile_outputs)
        lasts = np.minimum(starts + tile_outputs, output_length) - 1
        tile_inputs = 4 * divide_up(int((first[lasts] + tap_count - first[starts] // 4 * 4).max()), 4)
        if tile_inputs <= _MAX_TILE_INPUTS or tile_outputs == 1:
            break
        tile_outputs = divide_up(tile_outputs, 2)
    tables = upload_table(first, np.int32), upload_table(centre, np.int32), upload_table(weights.T, np.float32)
    return _AxisFilter((*tables, tap_count), tile_outputs, tile_inputs)


def write_resized(stack: DeviceArray, white: float, out: DeviceArray) -> None:
    """Resize a batch of images to the shape of `out`."""
    image_count, rows, columns = stack.shape
    _, out_rows, out_columns = out.shape
    y_filter, x_filter = _upload_filter(rows, out_rows), _upload_filter(columns, out_columns)
    if x_filter.tile_inputs > _MAX_TILE_INPUTS:
        _write_resized_by_transposing(stack, white, out)
        return
    are_rows_aligned = columns % 4 == 0 and is_aligned(stack, 4 * stack.itemsize)
    row_tile_count = divide_up(out_rows, get_constant("resize", "TILE_ROWS"))
    launch_kernel(
        "resize",
        (row_tile_count * divide_up(out_columns, x_filter.tile_outputs), image_count),
        *(stack, rows, columns, are_rows_aligned, white, *y_filter.tables, *x_filter.tables),
        *(x_filter.tile_outputs, out_rows, out_columns, out),
        dtype=stack.dtype,
        shared_bytes=16 * (x_filter.tile_inputs + x_filter.tile_inputs // 8),
    )


def _write_resized_by_transposing(stack: DeviceArray, white: float, out: DeviceArray) -> None:
    """Apply both filters vertically, for a horizontal filter with more taps than shared memory holds."""
    cupy = load_cupy()
    image_count, out_rows, out_columns = out.shape
    filtered = cupy.empty((image_count, out_rows, stack.shape[2]), np.float32)
    transposed_out = cupy.empty((image_count, out_columns, out_rows), np.float32)
    write_resized(stack, 1.0, filtered)
    write_resized(cupy.ascontiguousarray(filtered.transpose(0, 2, 1)), white, transposed_out)
    out[...] = transposed_out.transpose(0, 2, 1)


def _compute_index_maps(affines: NDArray[np.float64], rows: int, columns: int) -> NDArray[np.float64]:
    """Convert affine maps of the unit square, of shape (images, 2, 3), to the `maps` of warp_affine.cu."""
    index_affines = affines / [columns, rows, 1]
    # Output rows must be closer to horizontal than output columns, so u and v are swapped otherwise.
    is_transposed = np.abs(index_affines[:, 0, 1]) > np.abs(index_affines[:, 0, 0])
    index_affines[is_transposed] = index_affines[is_transposed][..., [1, 0, 2]]
    (a, b, c), (d, e, f) = index_affines.transpose(1, 2, 0)
    c, f = c + (a + b - 1) / 2, f + (d + e - 1) / 2
    slope = d / np.where(np.abs(a) > 1e-9, a, 1e-9)  # outputs this close together read the same pixels anyway
    return np.stack([a, b, c, slope, e - b * slope, f - c * slope, is_transposed], axis=1)


def write_warped(stack: DeviceArray, white: float, affines: NDArray[np.float64], out: DeviceArray) -> None:
    """Resample a batch of images to the shape of `out`, each under its affine map."""
    image_count, out_rows, out_columns = out.shape
    maps = upload_table(_compute_index_maps(affines, out_rows, out_columns), np.float64)
    grid = (count_blocks("warp_affine", out_rows * out_columns), image_count)
    launch_kernel(
        "warp_affine", grid, stack, *stack.shape[1:], white, maps, out_rows, out_columns, out, dtype=stack.dtype
    )


def stretch_in_place(stack: DeviceArray) -> None:
    """Map the minimum of each float32 image of a batch to 0, and its maximum to 1."""
    image_count, rows, columns = stack.shape
    grid = (divide_up(rows * columns, get_constant("stretch", "TILE_PIXELS")), image_count)
    launch_kernel("stretch", grid, stack, rows * columns, compute_value_ranges(stack))


def resize(
    stack: DeviceArray,
    white: float,
    is_single: bool,
    size: tuple[int, int],
    stretch: bool,
    out: DeviceArray | None,
    n_threads: int | None,
) -> DeviceArray:
    def write_batch(rows: slice, batch_out: DeviceArray) -> None:
        write_resized(stack[rows], white, batch_out)
        if stretch:
            stretch_in_place(batch_out)

    return map_batches(write_batch, stack, size, np.float32, out, is_single)


def warp_affine(
    stack: DeviceArray, white: float, affine: NDArray[np.float64], shape: tuple[int, int], stretch: bool
) -> DeviceArray:
    out = load_cupy().empty((1, *shape), np.float32)
    write_warped(stack, white, affine[None], out)
    if stretch:
        stretch_in_place(out)
    return out[0]
