"""Grid SURF on a GPU. `Backend` describes the parameters of its entry."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastcxr.kernels._surf_plan import SURF_DESCRIPTOR_LENGTH, Grid, compute_scale_layout
from fastcxr.kernels.cuda.batches import map_batches
from fastcxr.kernels.cuda.inputs import compute_value_ranges
from fastcxr.kernels.cuda.integral import scan_rows_in_place
from fastcxr.kernels.cuda.launch import cache_per_stream, count_blocks, divide_up, launch_kernel, upload_table
from fastcxr.kernels.device import DeviceArray, load_cupy

_MAX_TILE_KEYPOINTS = 64
_MAX_TILE_COLUMNS = 640  # which take 45 KiB of shared memory


class _TileTables(NamedTuple):
    """The tables of surf_descriptors.cu for one scale."""

    half_side: int
    offsets: DeviceArray
    weights: DeviceArray
    columns: DeviceArray
    sample_indices: DeviceArray


@cache_per_stream
def _upload_tile_tables(block_width: int, step: int, x_count: int) -> _TileTables:
    half_side, offsets, weights = compute_scale_layout(block_width)
    keypoint_count = divide_up(x_count, divide_up(x_count, _MAX_TILE_KEYPOINTS))
    while True:
        samples = step * np.arange(keypoint_count)[:, None] + offsets
        columns = np.unique(samples)
        if len(columns) <= _MAX_TILE_COLUMNS:
            break
        keypoint_count = divide_up(keypoint_count, 2)
    return _TileTables(
        half_side,
        upload_table(offsets, np.int32),
        upload_table(weights, np.float32),
        upload_table(columns, np.int32),
        upload_table(np.searchsorted(columns, samples), np.int32),
    )


class SurfScale(NamedTuple):
    """The integral images of a batch, for the descriptors of one `block_width`. The next scale may overwrite them."""

    block_width: int
    integrals: DeviceArray
    epsilons: DeviceArray
    padding: int

    def write_descriptors(self, xs: range, ys: range, out: DeviceArray, first_descriptor: int = 0) -> None:
        """Write the descriptors of the keypoints `xs` × `ys` to `out[:, first_descriptor:]`."""
        tile = _upload_tile_tables(self.block_width, xs.step, len(xs))
        column_count, keypoint_count = len(tile.columns), len(tile.sample_indices)
        rows, columns = (length - 2 * self.padding - 1 for length in self.integrals.shape[1:])
        launch_kernel(
            "surf_descriptors",
            (len(ys) * divide_up(len(xs), keypoint_count), len(out)),
            *(self.integrals, self.epsilons, rows, columns, self.padding, tile.half_side, tile.offsets, tile.weights),
            *(tile.columns, column_count, tile.sample_indices, keypoint_count),
            *(xs.start, ys.start, xs.step, len(xs), len(ys), first_descriptor, out.shape[1], out),
            shared_bytes=64 * (column_count + column_count // 8 + 1),
        )


def _plan_integrals(image_shape: tuple[int, ...], grid: Grid) -> tuple[int, int, int]:
    """Return the padding, the rows and the columns of an integral image that serves every scale of `grid`."""
    padding = 2 * compute_scale_layout(max(grid.block_widths))[0]
    return padding, image_shape[0] + 2 * padding + 1, image_shape[1] + 2 * padding + 1


def compute_integral_bytes(image_shape: tuple[int, ...], grid: Grid) -> int:
    """Return the GPU memory that `iter_scales` needs per image."""
    _, rows, columns = _plan_integrals(image_shape, grid)
    return 4 * rows * columns


def iter_scales(stack: DeviceArray, white: float, grid: Grid) -> Iterator[SurfScale]:
    """Yield each scale of `grid` for a batch. Floats are integrated per scale, whose fixed-point gains differ."""
    cupy, is_float = load_cupy(), stack.dtype.kind == "f"
    padding, rows, columns = _plan_integrals(stack.shape[1:], grid)
    integrals, epsilons = cupy.empty((len(stack), rows, columns), np.uint32), cupy.empty(len(stack), np.float32)
    ranges = compute_value_ranges(stack) if is_float else None
    for index, block_width in enumerate(grid.block_widths):
        if is_float or index == 0:
            half_side = compute_scale_layout(block_width)[0]
            launch_kernel(
                "surf_columns",
                (count_blocks("surf_columns", columns), len(stack)),
                *(stack, *stack.shape[1:], white, ranges, half_side, padding, integrals, epsilons),
                dtype=stack.dtype,
            )
            scan_rows_in_place(integrals)
        yield SurfScale(block_width, integrals, epsilons, padding)


def grid_surf(
    stack: DeviceArray, white: float, is_single: bool, grid: Grid, out: DeviceArray | None, n_threads: int | None
) -> DeviceArray:
    def write_batch(rows: slice, descriptors: DeviceArray) -> None:
        for index, scale in enumerate(iter_scales(stack[rows], white, grid)):
            scale.write_descriptors(grid.xs, grid.ys, descriptors, index * len(grid.xs) * len(grid.ys))

    shape, scratch_bytes = (grid.count, SURF_DESCRIPTOR_LENGTH), compute_integral_bytes(stack.shape[1:], grid)
    return map_batches(write_batch, stack, shape, np.float32, out, is_single, scratch_bytes)
