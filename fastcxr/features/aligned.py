"""Multi-scale gradient, texture and brightness features of the lung-aligned image."""

from dataclasses import KW_ONLY
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.registration import register_description
from fastcxr._utils.typing import Floats, Indices
from fastcxr.exceptions import ParameterError
from fastcxr.features.base import Feature, IntOrPair
from fastcxr.features.contributions import split_cells
from fastcxr.features.preprocessing import PreparedImage
from fastcxr.kernels.internal import NativeFeature, compute_native_feature, make_aligned_maps, make_folded_feature

# The layout of the values that csrc/native_aligned.pxi defines and computes.
# Each feature map has shape (rows, columns, channels). Each pyramid level halves the side length of the image.
_GRADIENT_LAYOUTS = {0: (8, 12), 1: (8, 12), 2: (16, 8)}  # level: (cells per side, signed orientation bins)
_LBP_LEVELS = (1, 2)
_BLOB_LEVELS = (1, 2, 3)
_GRID_SIZE = 8
_LBP_CODE_COUNT = 10
_OUTLINE_POINT_COUNT = 16


class _SymmetryIndices(NamedTuple):
    """Input indices of each left-half value and its mirror image, and output indices of their mean and difference."""

    left: Indices
    right: Indices
    mean: Indices
    difference: Indices


@register_description(
    "multi-scale gradient, texture and brightness maps, folded along the midline",
    references=("hog", "lbp"),
)
class AlignedFeatures(Feature):
    """The features of the recipe `aligned`: symmetric feature maps of the lung-aligned image, and the lung outline.

    The maps contain signed gradients, local binary patterns, bright and dark blobs, and brightness. Each pair of
    mirrored cells is replaced by its mean and half its absolute difference, so that a finding has the same effect in
    either lung.

    Parameters
    ----------
    size : int
        A multiple of 128.
    align : "lungs"
        Images are always aligned to their lungs.
    read_options, n_jobs
        As for `HOG`.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        From `transform`. `get_feature_names_out` names the columns.

    Examples
    --------
    >>> import fastcxr
    >>> images = [fastcxr.draw_phantom(patient) for patient in range(4)]
    >>> fastcxr.AlignedFeatures().fit_transform(images).shape
    (4, 5569)
    """

    name = "aligned"
    suits = ("none", "ridge")
    supports_occlusion = False

    _: KW_ONLY
    size: IntOrPair | None = 256
    align: str | None = "lungs"

    def check(self) -> None:
        super().check()
        if not self.view.aligned or self.size is None or self.shape[0] != self.shape[1] or self.shape[0] % 128:
            raise ParameterError(
                f"The features 'aligned' require {format_parameter('align', 'lungs')} and a square size that is a "
                f"multiple of 128, but align is {self.align!r} and size is {self.size!r}."
            )

    def feature_names(self) -> list[str]:
        map_names = [
            f"{name}_{statistic}_y{y}_x{x}_{channel}"
            for name, (grid_size, channel_count) in self._map_layouts.items()
            for statistic in ("mean", "asymmetry")
            for y, x, channel in np.ndindex(grid_size, grid_size // 2, channel_count)
        ]
        outline_names = [
            f"outline_{lung}_{index}_{axis}"
            for lung in ("right", "left")
            for index in range(_OUTLINE_POINT_COUNT)
            for axis in "xy"
        ]
        return [*map_names, *outline_names, "outline_log_aspect"]

    @cached_property
    def n_features(self) -> int:
        map_length = sum(grid_size**2 * channel_count for grid_size, channel_count in self._map_layouts.values())
        return map_length + 4 * _OUTLINE_POINT_COUNT + 1

    @cached_property
    def _map_layouts(self) -> dict[str, tuple[int, int]]:
        """The cells per side and the channel count of each feature map, by name."""
        return {
            **{f"edges{level}": layout for level, layout in _GRADIENT_LAYOUTS.items()},
            **{f"patterns{level}": (_GRID_SIZE, _LBP_CODE_COUNT) for level in _LBP_LEVELS},
            **{f"{polarity}{level}": (_GRID_SIZE, 1) for level in _BLOB_LEVELS for polarity in ("bright", "dark")},
            "brightness": (2 * _GRID_SIZE, 1),
        }

    @cached_property
    def _symmetry_indices(self) -> _SymmetryIndices:
        left, right, means, differences = [], [], [], []
        offset = 0
        for name, (grid_size, channel_count) in self._map_layouts.items():
            indices = offset + np.arange(grid_size**2 * channel_count).reshape(grid_size, grid_size, channel_count)
            mirrored_indices = indices[:, ::-1]
            if name.startswith("edges"):  # HoG cells are column-major, and mirroring maps the angle t to 180 - t
                indices = indices.transpose(1, 0, 2)
                mirrored_bins = (channel_count // 2 - 1 - np.arange(channel_count)) % channel_count
                mirrored_indices = indices[:, ::-1][..., mirrored_bins]
            left.append(indices[:, : grid_size // 2].ravel())
            right.append(mirrored_indices[:, : grid_size // 2].ravel())
            means.append(offset + np.arange(indices.size // 2))
            differences.append(means[-1] + indices.size // 2)
            offset += indices.size
        return _SymmetryIndices(*map(np.concatenate, (left, right, means, differences)))

    @cached_property
    def _native_maps(self) -> NativeFeature:
        return make_aligned_maps(self.shape[0], list(_GRADIENT_LAYOUTS.values()), _GRID_SIZE)

    @cached_property
    def native_feature(self) -> NativeFeature:
        return make_folded_feature(self._native_maps, self._symmetry_indices)

    def compute_features(self, image: PreparedImage) -> NDArray[np.float32]:
        assert image.lungs is not None
        return compute_native_feature(self.native_feature, image.prepared[self.view], image.lungs.to_geometry())

    def locate_contributions(self, image: NDArray[np.float32], weights: Floats, baseline: Floats) -> Floats:
        """Return the contribution of each cell of the finest grid. The outline columns have no location.

        Each of two mirrored cells gets its own term of their mean, and half of the term of their difference.
        """
        maps, indices = compute_native_feature(self._native_maps, image), self._symmetry_indices
        left, right = maps[indices.left], maps[indices.right]
        asymmetry_terms = weights[indices.difference] * (np.abs(left - right) / 2 - baseline[indices.difference])
        left_terms, right_terms = (
            (weights[indices.mean] * (values - baseline[indices.mean]) + asymmetry_terms) / 2
            for values in (left, right)
        )
        return np.hstack([self._sum_half_maps(left_terms), self._sum_half_maps(right_terms)[:, ::-1]])

    def _sum_half_maps(self, values: Floats) -> Floats:
        """Sum `values`, which has one item per pair of mirrored values, on the left half of the finest grid."""
        finest_size = max(grid_size for grid_size, _ in self._map_layouts.values())
        total, offset = np.zeros((finest_size, finest_size // 2)), 0
        for grid_size, channel_count in self._map_layouts.values():
            length = grid_size**2 // 2 * channel_count
            cells = values[offset : offset + length].reshape(grid_size, grid_size // 2, channel_count).sum(axis=2)
            total += split_cells(cells, (finest_size // grid_size, finest_size // grid_size))
            offset += length
        return total
