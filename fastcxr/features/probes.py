"""Baseline features that should not predict a disease. A high score from them indicates a shortcut in the dataset."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fastcxr import kernels
from fastcxr.features.base import Feature, IntOrPair
from fastcxr.features.batch_extractor import ANY_LUNG_WEIGHTS
from fastcxr.features.preprocessing import PreparedImage
from fastcxr.kernels.internal import (
    NativeFeature,
    compute_native_feature,
    make_hog_feature,
    make_masked_feature,
    make_thumbnail_feature,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BORDER_FRACTION = 1 / 8  # of the side length, at each edge: the centre of a 400 × 400 image is 300 × 300
_HOG_BLOCK_LENGTH = 36  # 2 × 2 cells with 9 bins each


class Probe(Feature):
    """Base class of baseline features, which accept images of any size."""

    @property
    def min_shape(self) -> tuple[int, int]:
        return 1, 1

    def feature_names(self) -> list[str]:
        return [f"{type(self).__name__.lower()}_{index}" for index in range(self.n_features)]

    @property
    def n_features(self) -> int:
        return np.size(self.describe(np.zeros(self.shape, dtype=np.float32)))


class Border(Probe):
    """HoG of the image with its centre set to zero, excluding the blocks that lie entirely within the centre."""

    def describe(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        return compute_native_feature(self.native_feature, image)

    @cached_property
    def native_feature(self) -> NativeFeature:
        hog, centre = make_hog_feature(self.shape), get_centre_slices(self.shape)
        # The blocks that overlap the border are nonzero for a noise image.
        noise = np.random.default_rng(0).random(self.shape, dtype=np.float32)
        blocks = compute_native_feature(make_masked_feature(hog, centre), noise).reshape(-1, _HOG_BLOCK_LENGTH)
        return make_masked_feature(hog, centre, np.repeat(blocks.any(axis=1), _HOG_BLOCK_LENGTH))


class OutsideLungs(Probe):
    """HoG of the image with the lung bounding box set to zero."""

    size: IntOrPair | None = 200

    @property
    def lung_weights(self) -> list[str | None]:
        return [ANY_LUNG_WEIGHTS]

    def compute_features(self, image: PreparedImage) -> NDArray[np.float32]:
        assert image.lungs is not None
        return compute_native_feature(self.native_feature, image.prepared[self.view], image.lungs.to_geometry())

    @cached_property
    def native_feature(self) -> NativeFeature:
        return make_masked_feature(make_hog_feature(self.shape), None)

    def describe(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        return kernels.hog(image, n_threads=1)


class Thumbnail(Probe):
    """The pixels of the image downsampled to `side` × `side`."""

    side: int = 8

    def describe(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        return kernels.resize(image, self.side, n_threads=1).ravel()

    @cached_property
    def native_feature(self) -> NativeFeature:
        return make_thumbnail_feature(self.shape, self.side)


def get_centre_slices(shape: tuple[int, ...]) -> tuple[slice, slice]:
    """Return the row and column slices that exclude the border of an image of this `shape`."""
    height, width = shape
    border_height, border_width = round(height * _BORDER_FRACTION), round(width * _BORDER_FRACTION)
    return slice(border_height, height - border_height), slice(border_width, width - border_width)
