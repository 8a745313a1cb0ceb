"""Builds the native features that `NativePipeline` runs. The headers of their sources in csrc/ define the values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr._utils.validation import validate_int_pair
from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import make_contiguous
from fastcxr.kernels._hog_plan import prepare_hog
from fastcxr.kernels._lbp_plan import prepare_lbp
from fastcxr.kernels.cpu.images import get_triangle_filter

if TYPE_CHECKING:
    from numpy.typing import NDArray

Shape = tuple[int, int]

HASH_SIDE_LENGTH = 64  # this and the next as in csrc/native_hash.pxi
_HASH_FREQUENCY_COUNT = 32


def make_hog_feature(
    shape: Shape,
    cell_size: int | Shape = 16,
    convention: str = "dalal-triggs",
    *,
    block_size: int | Shape = 2,
    bins: int = 9,
    signed: bool = False,
    norm: str = "L2-Hys",
) -> _native.HogFeature:
    """Return the feature that equals `hog` with these parameters, for views of this `shape`."""
    plan, length, _, _ = prepare_hog(shape, 1.0, cell_size, block_size, bins, convention, signed, norm)
    return _native.HogFeature(plan, shape, length)


def make_lbp_feature(grid: Shape, points: int = 8, radius: float = 1, method: str = "uniform") -> _native.LbpFeature:
    """Return the feature with the normalised histogram of the `lbp` codes in each cell of `grid`."""
    plan, _, code_count = prepare_lbp(points, radius, method)
    return _native.LbpFeature(plan, grid, code_count)


def make_thumbnail_feature(shape: Shape, size: int | Shape) -> _native.ThumbnailFeature:
    """Return the feature that equals `resize` to `size`, for views of this `shape`."""
    down, across = map(get_triangle_filter, shape, validate_int_pair(size, "size"))
    return _native.ThumbnailFeature(down, across, shape)


def make_masked_feature(
    feature: _native.HogFeature, region: tuple[slice, slice] | None, is_selected: NDArray[np.bool_] | None = None
) -> _native.MaskedFeature:
    """Return the selected values of `feature`, on a view whose `region` is set to zero. None means the lung box."""
    indices = np.arange(feature.length, dtype=np.int32)
    box = None
    if region is not None:
        assert feature.shape is not None
        (top, bottom, _), (left, right, _) = map(slice.indices, region, feature.shape)
        box = left, top, right, bottom
    return _native.MaskedFeature(feature, box, indices if is_selected is None else indices[is_selected])


def make_aligned_maps(side_length: int, edge_layouts: Sequence[tuple[int, int]], grid_size: int) -> _native.AlignedMaps:
    """Return the feature maps of `AlignedFeatures`, for views whose `side_length` is a multiple of 128.

    `edge_layouts` has the cells per side and the bins of pyramid levels 0 to 2.
    """
    if side_length % 128:
        raise InputError(f"side_length must be a multiple of 128, not {side_length}.")
    edges = []
    for level, (cell_count, bin_count) in enumerate(edge_layouts):
        side = side_length >> level
        edges.append(
            make_hog_feature((side, side), side // cell_count, block_size=1, bins=bin_count, signed=True, norm="none")
        )
    return _native.AlignedMaps(side_length, edges, make_lbp_feature((grid_size, grid_size)), get_triangle_filter)


def make_folded_feature(maps: _native.NativeFeature, symmetry_indices: Sequence[NDArray[Any]]) -> _native.FoldedFeature:
    """Return the means and halved differences of mirrored values of `maps`, followed by the aligned lung outline.

    `symmetry_indices` has the indices of the left inputs, right inputs, means and differences.
    """
    indices = np.array(symmetry_indices, np.int32)
    if indices.shape != (4, maps.length // 2) or indices.min() < 0 or indices.max() >= maps.length:
        raise InputError(f"symmetry_indices must be 4 rows of {maps.length // 2} indices below {maps.length}.")
    return _native.FoldedFeature(maps, indices)


def make_hash_feature(
    shape: Shape, blur: NDArray[Any], bases: NDArray[Any], windows: NDArray[Any], frequency_mask: NDArray[np.bool_]
) -> _native.HashFeature:
    """Return the perceptual hash of views of this `shape`. `bases` and `windows` have one item for each half."""
    down, across = (get_triangle_filter(length, HASH_SIDE_LENGTH) for length in shape)
    padding = _HASH_FREQUENCY_COUNT - len(frequency_mask)
    padded_bases = np.pad(bases, [(0, 0), (0, padding), (0, 0)])
    indices = np.flatnonzero(np.pad(frequency_mask, (0, padding))).astype(np.int32)
    blur, padded_bases, windows = (make_contiguous(matrix, np.float32) for matrix in (blur, padded_bases, windows))
    return _native.HashFeature(shape, down, across, blur, padded_bases, windows, indices)
