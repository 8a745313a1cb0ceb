"""The keypoint grid and sampling pattern of `grid_surf`, shared by the back ends."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr._utils.validation import validate_int
from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import convert_to_stack
from fastcxr.kernels._images import check_valid_pixels

if TYPE_CHECKING:
    from numpy.typing import NDArray


BLOCK_WIDTHS = (32, 64, 96, 128)
SURF_DESCRIPTOR_LENGTH = 64
MAX_BLOCK_WIDTH = 1024
MAX_DESCRIPTORS = 100_000_000
_TILE_PIXELS = (1024, 640)  # a tile's ring of responses then stays in L2
_TILE_KEYPOINTS = 128  # along each axis


class Tile(NamedTuple):
    scale: int
    xs: slice  # of the grid's columns
    ys: slice


class Grid:
    """The keypoints of one image shape, and the tiles in which their descriptors are computed."""

    def __init__(self, shape: tuple[int, ...], step: int, block_widths: Any) -> None:
        step = validate_int(step, "step")
        widths = [block_widths] if np.ndim(block_widths) == 0 else list(block_widths)
        if not widths:
            raise InputError("block_widths must contain at least one width.")
        self.block_widths = [
            validate_int(width, "block_widths", min_value=8, max_value=MAX_BLOCK_WIDTH) for width in widths
        ]
        first = (step + 1) // 2 - 1
        self.min_side_length = max(min(self.block_widths), first + 1)
        if min(shape) < self.min_side_length:
            raise InputError(
                f"image of shape {shape} is smaller than one SURF patch, which needs "
                f"{(self.min_side_length,) * 2} with "
                f"step={step} and block_widths={tuple(self.block_widths)}. Pass a larger grey image or smaller widths."
            )
        self.ys, self.xs = (range(first, side, step) for side in shape)
        self.layout = (len(widths), len(self.xs), len(self.ys))
        self.count = len(widths) * len(self.xs) * len(self.ys)
        if self.count > MAX_DESCRIPTORS:
            raise InputError(
                f"step={step} gives {self.count:,} descriptors, above the limit of {MAX_DESCRIPTORS:,}. Increase step."
            )
        self.scales = [_native.Surf(*compute_scale_layout(width)) for width in self.block_widths]
        rows, columns = (
            _split_axis(axis, max_pixels) for axis, max_pixels in zip((self.ys, self.xs), _TILE_PIXELS, strict=True)
        )
        self.tiles = [Tile(scale, xs, ys) for scale in range(len(widths)) for xs in columns for ys in rows]

    def compute_keypoints(self) -> NDArray[np.int32]:
        widths, xs, ys = np.meshgrid(self.block_widths, self.xs, self.ys, indexing="ij")
        return np.stack([xs, ys, widths], axis=-1, dtype=np.int32).reshape(-1, 3)

    def iter_tile_descriptors(self, image: NDArray[Any]) -> Iterator[tuple[Tile, NDArray[np.float32]]]:
        """Yield each tile with its (x, y, 64) descriptors, so that only one tile is in memory at a time."""
        stack, white, _ = convert_to_stack(image)
        bounds = find_value_range(stack, 0)
        for tile in self.tiles:
            out = np.empty((len(self.xs[tile.xs]), len(self.ys[tile.ys]), SURF_DESCRIPTOR_LENGTH), dtype=np.float32)
            self.scales[tile.scale].run(stack, 0, white, bounds, self.ys[tile.ys], self.xs[tile.xs], out)
            yield tile, out


def find_value_range(stack: NDArray[Any], index: int) -> tuple[float, float]:
    """Return bounds on the values of `stack[index]`, or (0, 0) for integers. Raises PixelValueError."""
    bounds = _native.find_value_range(stack, index)
    check_valid_pixels(-1 if bounds else index)
    return bounds or (0, 0)


def compute_scale_layout(block_width: int) -> tuple[int, list[int], list[float]]:
    """Return half the side of a Haar box, and the 20 samples' offsets and weights."""
    samples = np.arange(20) - 9.5
    offsets = np.rint(samples * block_width / 20).astype(int)
    weights = np.exp(-0.5 * (samples / 3.3) ** 2)
    return max(1, round(block_width / 20)), offsets.tolist(), weights.tolist()


def _split_axis(axis: range, max_pixels: int) -> list[slice]:
    n_slices = -(-len(axis) // max(1, min(_TILE_KEYPOINTS, max_pixels // axis.step)))
    return [slice(len(axis) * i // n_slices, len(axis) * (i + 1) // n_slices) for i in range(n_slices)]
