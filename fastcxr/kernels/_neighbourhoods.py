"""Texture features for the neighbourhoods and weightings that pyradiomics offers besides its default."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, SupportsFloat

import numpy as np

from fastcxr.exceptions import InputError
from fastcxr.kernels import _native

if TYPE_CHECKING:
    from numpy.typing import NDArray

Offset = tuple[int, int]  # (rows, columns)

RUN_DIRECTIONS: tuple[Offset, ...] = ((0, 1), (1, 1), (1, 0), (1, -1))  # in the order of csrc/texture.pxi
GLCM_FEATURE_COUNT, SIZE_FEATURE_COUNT, NGTDM_FEATURE_COUNT = 24, 16, 5
WEIGHTING_NORMS: dict[str, Callable[..., SupportsFloat]] = {
    "euclidean": np.linalg.norm,
    "manhattan": np.sum,
    "infinity": np.max,
    "no_weighting": lambda _: 1.0,
}


@dataclass(frozen=True)
class Neighbourhood:
    """Which pixels are neighbours, and how the directions are combined."""

    distances: tuple[int, ...] = (1,)  # in the maximum norm; runs and zones always use 1
    excluded_axis: int | None = None  # neighbours have the same index along it
    weighting_norm: str | None = None  # sums the matrices of all directions, instead of averaging their features
    is_symmetric: bool = True  # of the GLCM
    dependence_tolerance: int = 0  # the largest difference in level at which a neighbour is dependent

    def list_offsets(self, distances: Sequence[int], shape: tuple[int, ...]) -> list[Offset]:
        """Return one of each opposite pair of offsets at `distances` that fit in `shape`."""
        height, width = (
            0 if axis == self.excluded_axis else min(max(distances), length - 1) for axis, length in enumerate(shape)
        )
        candidates = product(range(height + 1), range(-width, width + 1))
        return [(dy, dx) for dy, dx in candidates if (dy, dx) > (0, 0) and max(dy, abs(dx)) in distances]

    def compute_length(self, offset: Offset, spacing: Sequence[float]) -> float:
        assert self.weighting_norm is not None
        return float(WEIGHTING_NORMS[self.weighting_norm](np.abs(offset) * np.asarray(spacing, float)))


@dataclass(frozen=True)
class BinnedRegion:
    """A region whose default features are computed. It counts the matrices of another neighbourhood."""

    region: _native.Region
    levels: NDArray[np.int32]  # of each pixel, from 1; 0 is outside
    level_count: int  # the side length of the GLCM, with level 0
    neighbourhood: Neighbourhood
    spacing: Sequence[float]

    def compute_glcm_features(self, with_mcc: bool, is_constant: bool) -> NDArray[np.float64]:
        rows = []
        is_symmetric = self.neighbourhood.is_symmetric
        for pairs in self._iterate_pair_counts():
            features, scaled = np.empty(GLCM_FEATURE_COUNT), np.zeros(pairs.shape) if with_mcc else None
            if self.region.write_pair_features(pairs, is_symmetric, features, scaled):
                if scaled is not None:
                    features[-1] = 1 if is_constant else compute_second_singular_value(scaled, is_symmetric)
                rows.append(features)
        if not rows:
            raise InputError(
                f"the region has no pair of pixels with a non-zero weight at the distances "
                f"{list(self.neighbourhood.distances)}. Enlarge it, or decrease the distances."
            )
        return np.asarray(np.mean(rows, axis=0))

    def _iterate_pair_counts(self) -> Iterator[NDArray[np.float64]]:
        """Yield the co-occurrence counts of each offset, or their weighted sum."""
        neighbourhood, shape = self.neighbourhood, (self.level_count, self.level_count)
        weighted_sum = np.zeros(shape)
        for offset in neighbourhood.list_offsets(neighbourhood.distances, self.levels.shape):
            pairs = np.zeros(shape)
            _native.count_level_pairs(self.levels, *offset, pairs)
            if neighbourhood.weighting_norm is None:
                yield pairs
            elif neighbourhood.weighting_norm == "no_weighting":
                weighted_sum += pairs
            else:
                weighted_sum += pairs * np.exp(-(neighbourhood.compute_length(offset, self.spacing) ** 2))
        if neighbourhood.weighting_norm is not None:
            yield weighted_sum

    def compute_weighted_run_features(self, directions: Sequence[int]) -> NDArray[np.float64]:
        """Return the features of the weighted sum of the run matrices at the indices `directions`."""
        runs = np.empty((len(RUN_DIRECTIONS), max(self.levels.shape) + 1, self.level_count), np.int32)
        self.region.copy_runs(runs)
        weighted_sum, features = np.zeros(runs.shape[1:]), np.empty(SIZE_FEATURE_COUNT)
        for direction in directions:
            weighted_sum += runs[direction] * self.neighbourhood.compute_length(RUN_DIRECTIONS[direction], self.spacing)
        weighted_sum[:, 0] = 0
        self.region.write_size_features(weighted_sum, features)
        return features

    def compute_gldm_and_ngtdm_features(self) -> NDArray[np.float64]:
        neighbourhood = self.neighbourhood
        offsets = np.array(neighbourhood.list_offsets(neighbourhood.distances, self.levels.shape), np.intp)
        offsets = np.concatenate([offsets, -offsets]).reshape(-1, 2)
        dependence, tone_sums = np.zeros((len(offsets) + 2, self.level_count)), np.zeros(self.level_count)
        _native.count_neighbour_levels(self.levels, offsets, neighbourhood.dependence_tolerance, dependence, tone_sums)
        gldm, ngtdm = np.empty(SIZE_FEATURE_COUNT), np.empty(NGTDM_FEATURE_COUNT)
        self.region.write_size_features(dependence, gldm)
        self.region.write_tone_features(tone_sums, ngtdm)
        return np.concatenate([gldm[:-2], ngtdm])


def compute_second_singular_value(matrices: NDArray[np.float64], is_symmetric: bool) -> NDArray[np.float64]:
    """Return it for each matrix, without level 0. Of a symmetric one, only the lower triangle is read."""
    matrices = matrices[..., 1:, 1:]
    values = np.linalg.eigvalsh(matrices) if is_symmetric else np.linalg.svd(matrices, compute_uv=False)
    return np.sort(np.abs(values))[..., -2]
