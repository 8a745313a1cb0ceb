"""Translates HoG parameters into the weights and sums that the native kernel computes (see csrc/hog.pxi)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from fastcxr._utils.validation import validate_choice, validate_int, validate_int_pair
from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import cache_if_hashable

if TYPE_CHECKING:
    from numpy.typing import NDArray

# (cell_size, block_size, bins, convention, signed, norm), not yet validated. A plain tuple is the cheapest to build.
HogParameters: TypeAlias = tuple[object, ...]

MAX_BINS = 360
MAX_BLOCK_SIZE = 16
CONVENTIONS = ("dalal-triggs", "opencv", "skimage")
NORMS = ("none", "L1", "L1-sqrt", "L2", "L2-Hys")  # in the order of the native enum

# Fits of atan(r) / pi on [0, 1], in odd powers of r. The first is accurate to 8e-8 radians. The second is the
# 7th-degree fit, accurate to 2e-4, that reproduces OpenCV's fast angles; exact angles would change values by 2e-3.
_ARCTANGENT = (
    0.318309675,
    -0.106092242,
    0.0634918899,
    -0.04427254,
    0.0306920597,
    -0.0177974357,
    0.00695918804,
    -0.00129060668,
)
_OPENCV_ARCTANGENT = (0.318242354, -0.103708034, 0.049522223, -0.014109581, 0.0, 0.0, 0.0, 0.0)


class Axis(NamedTuple):
    weights: NDArray[np.float64]  # (pixels in a cell, slots)
    sources: list[list[tuple[int, int]]]  # for each cell of a block, the (cell, slot) pairs that add up to it


@dataclass(frozen=True, eq=False)
class HogRecipe:
    convention: str
    y: Axis
    x: Axis
    bins: int
    signed: bool
    norm: str
    scale: float  # of the pixels
    epsilons: tuple[float, float, float]  # added to the first norm, to the second, and under the root of both
    arctangent: tuple[float, ...]


@cache_if_hashable
def prepare_hog(
    shape: tuple[int, ...],
    white: float,
    cell: object,
    block: object,
    bins: object,
    convention: object,
    signed: object,
    norm: object,
) -> tuple[_native.Hog, int, int, int]:
    """Return the native plan, the feature count, the number of block rows, and the block rows per parallel task."""
    recipe, length, block_rows = validate_hog_parameters(shape, white, cell, block, bins, convention, signed, norm)
    band_rows = 12 * len(recipe.y.sources)  # bands recompute the cell rows that they share, so they are kept tall
    return make_plan(recipe), length, block_rows, band_rows


def validate_hog_parameters(
    shape: tuple[int, ...],
    white: float,
    cell: object,
    block: object,
    bins: object,
    convention: object,
    signed: object,
    norm: object,
) -> tuple[HogRecipe, int, int]:
    """Return the convention's recipe, the feature count and the number of block rows."""
    cell, block, bins, convention = validate_layout(cell, block, bins, convention)
    blocks = count_blocks(shape, cell, block)
    recipe = make_recipe(convention, cell, block, bins, bool(signed), validate_choice(norm, "norm", NORMS), white)
    return recipe, math.prod((*blocks, *block, bins)), blocks[0]


def validate_layout(
    cell_size: object, block_size: object, bins: object, convention: object
) -> tuple[tuple[int, int], tuple[int, int], int, str]:
    return (
        validate_int_pair(cell_size, "cell_size"),
        validate_int_pair(block_size, "block_size", max_value=MAX_BLOCK_SIZE),
        validate_int(bins, "bins", max_value=MAX_BINS),
        validate_choice(convention, "convention", CONVENTIONS),
    )


def count_blocks(shape: tuple[int, ...], cell: tuple[int, int], block: tuple[int, int]) -> tuple[int, int]:
    rows, columns = shape[0] // cell[0] - block[0] + 1, shape[1] // cell[1] - block[1] + 1
    if rows < 1 or columns < 1:
        largest_cell = min(shape[0] // block[0], shape[1] // block[1])
        hint = f", or a cell_size of {largest_cell} or less" if largest_cell else ""
        if shape[1] in (3, 4):
            hint = ". A 3-D array is read as a stack, so convert colour to grey first"
        raise InputError(
            f"image of shape {shape} is smaller than one HoG block, which needs "
            f"{(cell[0] * block[0], cell[1] * block[1])} with cell_size={cell} and block_size={block}. "
            f"Pass a larger image{hint}."
        )
    return rows, columns


@lru_cache(maxsize=64)
def make_recipe(
    convention: str, cell: tuple[int, int], block: tuple[int, int], bins: int, signed: bool, norm: str, white: float
) -> HogRecipe:
    if convention == "skimage":
        y, x = map(_make_averaging_axis, cell, block)
        scale = 1.0
        epsilons = (1e-5, 0.0, 0.0) if norm.startswith("L1") else (0.0, 0.0, 1e-10)
    elif convention == "opencv":
        sigma = (cell[0] * block[0] + cell[1] * block[1]) / 8
        y, x = (
            _make_interpolating_axis(c, b, _compute_gaussian(c * b, c * b / 2, sigma))
            for c, b in zip(cell, block, strict=True)
        )
        scale = 255 / white
        epsilons = (0.1 * block[0] * block[1] * bins, 1e-3, 0.0)
    else:
        windows = [_compute_gaussian(c * b, (c * b - 1) / 2, c * b / 2) for c, b in zip(cell, block, strict=True)]
        y, x = map(_make_interpolating_axis, cell, block, [window / window.sum() for window in windows])
        scale = 1 / white
        epsilons = (2.0**-23, 2.0**-23, 0.0)
    arctangent = _OPENCV_ARCTANGENT if convention == "opencv" else _ARCTANGENT
    return HogRecipe(convention, y, x, bins, signed, norm, scale, epsilons, arctangent)


@lru_cache(maxsize=64)
def make_plan(recipe: HogRecipe) -> _native.Hog:
    convention, y, x, bins, is_skimage = (
        recipe.convention,
        recipe.y,
        recipe.x,
        recipe.bins,
        recipe.convention == "skimage",
    )
    # Each bin's indices among the kernel's bins + 1 slots. Interpolated votes for the last bin are at both ends.
    bin_slots = [[k] for k in range(bins)] if is_skimage else [[k + 1] for k in range(bins - 1)] + [[0, bins]]
    if convention == "dalal-triggs":
        bin_slots.reverse()  # its y axis points up

    if merge_x_slots := x.weights.shape[1] == 4 and len(x.weights) > 1:
        x = x._replace(sources=[[(1, 0)], [(1, 1)]])

    y_weights = np.pad(y.weights, ((0, 0), (0, -y.weights.shape[1] % 4)))
    column_length = y_weights.shape[1] * (bins + 1)
    cells = product(y.sources, x.sources) if is_skimage else ((r, c) for c, r in product(x.sources, y.sources))
    terms = [
        [
            (row, column, x_slot * column_length + (y_slot // 4 * (bins + 1) + bin_slot) * 4 + y_slot % 4)
            for (row, y_slot), (column, x_slot), bin_slot in product(rows, columns, slots_of_bin)
        ]
        for (rows, columns), slots_of_bin in product(cells, bin_slots)
    ]
    return _native.Hog(
        block=(len(y.sources), len(x.sources)),
        y_weights=np.ascontiguousarray(y_weights * recipe.scale, dtype=np.float32),
        x_weights=np.ascontiguousarray(x.weights, dtype=np.float32),
        bin_edges=np.arange(bins + 1) * ((360 if recipe.signed else 180) / bins),
        arctangent=recipe.arctangent,
        merge_x_slots=merge_x_slots,
        by_octant=convention == "opencv",
        signed_angles=recipe.signed,
        nearest_bin=is_skimage,
        one_sided_border=convention == "dalal-triggs",
        column_major=not is_skimage,
        norm=NORMS.index(recipe.norm),
        epsilons=recipe.epsilons,
        term_starts=np.cumsum([0, *map(len, terms)], dtype=np.int32),
        terms=np.array([term for value in terms for term in value], dtype=np.int32),
    )


def _compute_gaussian(length: int, centre: float, sigma: float) -> NDArray[np.float64]:
    return np.exp(-0.5 * ((np.arange(length) - centre) / sigma) ** 2)


def _make_averaging_axis(cell: int, block: int) -> Axis:
    return Axis(np.full((cell, 1), 1 / cell), [[(target, 0)] for target in range(block)])


def _make_interpolating_axis(cell: int, block: int, window: NDArray[np.float64]) -> Axis:
    """Return weights that interpolate each pixel linearly between the two nearest cells, times `window`."""
    position = (np.arange(cell * block) + 0.5) / cell - 0.5
    slots: list[NDArray[np.float64]] = []
    sources: list[list[tuple[int, int]]] = [[] for _ in range(block)]
    for target in range(block):
        weights = (window * np.maximum(0, 1 - np.abs(position - target))).reshape(block, cell)
        for source in range(max(0, target - 1), min(block, target + 2)):
            sources[target].append((source, len(slots)))
            slots.append(weights[source])
    return Axis(np.stack(slots, axis=1), sources)
