"""HoG blocks at any stride, on the CPU or a GPU.

The kernels compute blocks that lie one cell apart. A block at another position lies on the cell grid of a shifted copy
of the image, so each distinct shift takes one call. The shift is padding before the first row or column: it alters only
the first cell, whose block is dropped, so gradients are those of the whole image.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from fastcxr._utils.validation import validate_int_pair
from fastcxr.exceptions import InputError
from fastcxr.kernels._hog_plan import count_blocks, validate_layout
from fastcxr.kernels.device import DeviceArray, get_namespace

if TYPE_CHECKING:
    from collections.abc import Callable

MAX_HOG_VALUES = 2**30  # per image


class _Shift(NamedTuple):
    """The blocks along one axis that share a position within a cell."""

    padding: int  # pixels
    source: slice  # among the blocks of the padded image
    target: slice


@dataclass(frozen=True)
class BlockLayout:
    """The positions of an image's blocks. Each pair is (rows, columns)."""

    cell: tuple[int, int]  # pixels
    block: tuple[int, int]  # cells
    bins: int
    is_row_major: bool
    stride: tuple[int, int]  # pixels
    counts: tuple[int, int]
    origin: tuple[int, int] = (0, 0)  # the first block's pixel

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        """The shape of the blocks in the order of their convention."""
        if self.is_row_major:
            return (*self.counts, *self.block, self.bins)
        return self.counts[1], self.counts[0], self.block[1], self.block[0], self.bins

    @property
    def block_length(self) -> int:
        return self.block[0] * self.block[1] * self.bins

    def view_blocks(self, features: DeviceArray) -> DeviceArray:
        """View the contiguous `features` of a stack as (images, block rows, block columns, block_length)."""
        blocks = features.reshape(len(features), *self.shape[:2], self.block_length)
        return blocks if self.is_row_major else blocks.transpose(0, 2, 1, 3)


def make_block_layout(
    shape: tuple[int, ...],
    cell_size: object,
    block_size: object,
    bins: object,
    convention: object,
    block_stride: object,
) -> BlockLayout:
    """Validate the parameters, and return the layout of the blocks that fit in an image of `shape`."""
    cell, block, bin_count, convention = validate_layout(cell_size, block_size, bins, convention)
    stride = cell if block_stride is None else validate_int_pair(block_stride, "block_stride")
    count_blocks(shape, cell, block)  # rejects an image that is smaller than a block
    rows, columns = ((shape[axis] - cell[axis] * block[axis]) // stride[axis] + 1 for axis in (0, 1))
    return BlockLayout(cell, block, bin_count, convention == "skimage", stride, (rows, columns))


def validate_value_count(value_count: int, parameter_names: str) -> int:
    """Return `value_count`, or raise InputError if it exceeds MAX_HOG_VALUES."""
    if value_count > MAX_HOG_VALUES:
        raise InputError(
            f"the HoG of one image has {value_count:,} values, which exceeds the limit of {MAX_HOG_VALUES:,}. "
            f"Increase {parameter_names}, or resize the image."
        )
    return value_count


def write_strided_blocks(
    compute_hog: Callable[[DeviceArray], DeviceArray], stack: DeviceArray, layout: BlockLayout, out: DeviceArray
) -> None:
    """Write the blocks of `layout` to `out`, of (images, features). `compute_hog` gives blocks one cell apart."""
    image_count, rows, columns = stack.shape
    blocks = layout.view_blocks(out)
    for y, x in product(_list_shifts(layout, 0), _list_shifts(layout, 1)):
        shifted = stack
        if y.padding or x.padding:
            shifted = get_namespace(stack).zeros((image_count, y.padding + rows, x.padding + columns), stack.dtype)
            shifted[:, y.padding :, x.padding :] = stack
        counts = count_blocks(shifted.shape[1:], layout.cell, layout.block)
        cell_layout = BlockLayout(layout.cell, layout.block, layout.bins, layout.is_row_major, layout.cell, counts)
        blocks[:, y.target, x.target] = cell_layout.view_blocks(compute_hog(shifted))[:, y.source, x.source]


def _list_shifts(layout: BlockLayout, axis: int) -> list[_Shift]:
    cell, stride, count = layout.cell[axis], layout.stride[axis], layout.counts[axis]
    period = cell // math.gcd(cell, stride)  # blocks
    cell_step = period * stride // cell
    shifts = []
    for first_block in range(min(period, count)):
        position = layout.origin[axis] + first_block * stride
        padding = -position % cell
        first_cell, block_count = (position + padding) // cell, len(range(first_block, count, period))
        source = slice(first_cell, first_cell + block_count * cell_step, cell_step)
        shifts.append(_Shift(padding, source, slice(first_block, None, period)))
    return shifts
