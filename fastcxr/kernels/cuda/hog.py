"""HoG on a GPU. `Backend` describes the parameters of its entry."""

from __future__ import annotations

import math
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastcxr.kernels._hog_plan import NORMS, HogParameters, HogRecipe, validate_hog_parameters
from fastcxr.kernels._hog_stride import BlockLayout, write_strided_blocks
from fastcxr.kernels.cuda.batches import map_batches
from fastcxr.kernels.cuda.launch import (
    cache_per_stream,
    count_blocks,
    divide_up,
    get_constant,
    launch_kernel,
    upload_table,
)
from fastcxr.kernels.device import DeviceArray, load_cupy

if TYPE_CHECKING:
    from numpy.typing import NDArray

_GROUP_SLOTS = 4  # in a float4


class _HogTables(NamedTuple):
    """The tables of hog_cells.cu and hog_blocks.cu, and the number of sums per cell."""

    y_weights: DeviceArray
    x_weights: DeviceArray
    arctangent: DeviceArray
    terms: DeviceArray
    cell_length: int


def _group_slots(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Rearrange (pixels, slots) as (groups, pixels, _GROUP_SLOTS), padding with zeros."""
    padded = np.pad(weights, ((0, 0), (0, -weights.shape[1] % _GROUP_SLOTS)))
    return padded.reshape(len(weights), -1, _GROUP_SLOTS).transpose(1, 0, 2)


def _compute_terms(recipe: HogRecipe, cell_columns: int, cell_length: int) -> NDArray[np.int64]:
    """Return the offsets of the cell sums that add up to each value of a block, as (terms, values), or -1."""
    y, x, bins = recipe.y, recipe.x, recipe.bins
    if recipe.convention == "skimage":
        cells = list(product(y.sources, x.sources))
    else:
        cells = [(rows, columns) for columns, rows in product(x.sources, y.sources)]
    bin_offsets = _GROUP_SLOTS * np.arange(bins)
    if recipe.convention == "dalal-triggs":
        bin_offsets = bin_offsets[::-1]  # its y axis points up

    term_count = max(len(rows) * len(columns) for rows, columns in cells)
    terms = np.full((term_count, len(cells), bins), -1, np.int64)
    for cell, (rows, columns) in enumerate(cells):
        for term, ((row, y_slot), (column, x_slot)) in enumerate(product(rows, columns)):
            y_group, group_slot = divmod(y_slot, _GROUP_SLOTS)
            slot_offset = (y_group * x.weights.shape[1] + x_slot) * bins * _GROUP_SLOTS + group_slot
            terms[term, cell] = (row * cell_columns + column) * cell_length + slot_offset + bin_offsets
    return terms.reshape(term_count, -1)


@cache_per_stream
def _upload_tables(recipe: HogRecipe, cell_columns: int) -> _HogTables:
    y_weights = _group_slots(recipe.y.weights * recipe.scale)
    cell_length = len(y_weights) * recipe.x.weights.shape[1] * recipe.bins * _GROUP_SLOTS
    return _HogTables(
        upload_table(y_weights, np.float32),
        upload_table(_group_slots(recipe.x.weights), np.float32),
        upload_table(recipe.arctangent, np.float32),
        upload_table(_compute_terms(recipe, cell_columns, cell_length), np.int64),
        cell_length,
    )


def _write_cell_sums(stack: DeviceArray, recipe: HogRecipe, tables: _HogTables, cell_sums: DeviceArray) -> None:
    image_count, cell_rows, cell_columns, _ = cell_sums.shape
    cell_height, (cell_width, x_slot_count) = len(recipe.y.weights), recipe.x.weights.shape
    thread_count, tile_bins = get_constant("hog_cells"), get_constant("hog_cells", "TILE_BINS")
    tile_cell_count, y_group_count = max(1, thread_count // cell_width), len(tables.y_weights)
    tile_count = divide_up(cell_rows * cell_columns, tile_cell_count)
    is_nearest_bin, is_one_sided = recipe.convention == "skimage", recipe.convention == "dalal-triggs"
    launch_kernel(
        "hog_cells",
        (tile_count, image_count, y_group_count * divide_up(recipe.bins, tile_bins)),
        *(stack, *stack.shape[1:], cell_height, cell_width, tile_cell_count),
        *(tables.y_weights, y_group_count, tables.x_weights, x_slot_count, tables.arctangent),
        *(recipe.bins, recipe.signed, is_nearest_bin, is_one_sided, cell_sums),
        dtype=stack.dtype,
        shared_bytes=16 * thread_count * (min(recipe.bins, tile_bins) + 1),
    )


def _write_blocks(cell_sums: DeviceArray, recipe: HogRecipe, tables: _HogTables, out: DeviceArray) -> None:
    image_count, cell_rows, cell_columns, _ = cell_sums.shape
    block_rows, block_columns = cell_rows - len(recipe.y.sources) + 1, cell_columns - len(recipe.x.sources) + 1
    term_count, block_length = tables.terms.shape
    thread_count = block_rows * block_columns * get_constant("hog_blocks", "BLOCK_LANES")
    launch_kernel(
        "hog_blocks",
        (count_blocks("hog_blocks", thread_count), image_count),
        *(cell_sums, *cell_sums.shape[1:], tables.terms, term_count, block_rows, block_columns, block_length),
        *(recipe.convention != "skimage", NORMS.index(recipe.norm), *recipe.epsilons, out),
    )


def hog(
    stack: DeviceArray,
    white: float,
    is_single: bool,
    parameters: HogParameters,
    out: DeviceArray | None,
    n_threads: int | None,
) -> DeviceArray:
    recipe, length, _ = validate_hog_parameters(stack.shape[1:], white, *parameters)
    cell_rows, cell_columns = stack.shape[1] // len(recipe.y.weights), stack.shape[2] // len(recipe.x.weights)
    tables = _upload_tables(recipe, cell_columns)

    def write_batch(rows: slice, batch_out: DeviceArray) -> None:
        cell_sums = load_cupy().empty((len(batch_out), cell_rows, cell_columns, tables.cell_length), np.float32)
        _write_cell_sums(stack[rows], recipe, tables, cell_sums)
        _write_blocks(cell_sums, recipe, tables, batch_out)

    scratch_bytes = 4 * cell_rows * cell_columns * tables.cell_length
    return map_batches(write_batch, stack, (length,), np.float32, out, is_single, scratch_bytes)


def strided_hog(
    stack: DeviceArray,
    white: float,
    is_single: bool,
    parameters: HogParameters,
    layout: BlockLayout,
    out: DeviceArray | None,
    n_threads: int | None,
) -> DeviceArray:
    _, unstrided_length, _ = validate_hog_parameters(stack.shape[1:], white, *parameters)

    def compute_hog(images: DeviceArray) -> DeviceArray:
        return hog(images, white, False, parameters, None, n_threads)

    def write_batch(rows: slice, batch_out: DeviceArray) -> None:
        write_strided_blocks(compute_hog, stack[rows], layout, batch_out)

    scratch_bytes = stack.itemsize * math.prod(stack.shape[1:]) + 4 * unstrided_length  # a shifted image and its HoG
    return map_batches(write_batch, stack, (math.prod(layout.shape),), np.float32, out, is_single, scratch_bytes)
