"""The features that `audit` computes to find unusual images: simple image statistics, and a coarse descriptor."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastcxr import kernels
from fastcxr.features.base import IntOrPair
from fastcxr.features.probes import Probe

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr.features.preprocessing import PreparedImage

_MAX_LEVEL_COUNT = 256  # so that 8-bit images are not unusual among 16-bit ones
_SATURATION_MARGIN = 0.02
_EPSILON = 1e-4


class Statistic(NamedTuple):
    """A measurement of an image, with the descriptions of its unusual values. An empty description is never unusual."""

    name: str
    low_description: str
    high_description: str
    min_scale: float  # a lower bound of its standard deviation, so that negligible differences are not outliers


ASPECT_RATIO = Statistic("log_aspect_ratio", "wide", "tall", 0.08)
PIXEL_STATISTICS = (
    Statistic("mean", "dark", "bright", 0.05),
    Statistic("log_standard_deviation", "low contrast", "high contrast", 0.12),
    Statistic("black_fraction", "", "large black area", 0.04),
    Statistic("white_fraction", "", "large white area", 0.03),
    Statistic("log_detail", "blurred", "noisy or sharpened", 0.12),
    Statistic("log_level_count", "few grey levels", "", 0.15),
    ASPECT_RATIO,
)


class PixelStatistics(Probe):
    """The values of `PIXEL_STATISTICS`. All but the last two are measured after resizing and min-max scaling."""

    size: IntOrPair | None = 224

    def feature_names(self) -> list[str]:
        return [statistic.name for statistic in PIXEL_STATISTICS]

    @property
    def n_features(self) -> int:
        return len(PIXEL_STATISTICS)

    def compute_features(self, image: PreparedImage) -> NDArray[np.float32]:
        values = image.prepared[self.view]
        deviation = values.std() + _EPSILON
        laplacian = values[2:, 1:-1] + values[:-2, 1:-1] + values[1:-1, 2:] + values[1:-1, :-2] - 4 * values[1:-1, 1:-1]
        # In the centre, text and collimator edges do not dominate the detail.
        margin = len(laplacian) // 6
        detail = np.abs(laplacian[margin:-margin, margin:-margin]).mean() / deviation
        row_step, column_step = (max(1, length // 64) for length in image.pixels.shape)
        level_count = len(np.unique(image.pixels[::row_step, ::column_step]))
        return np.array(
            [
                values.mean(),
                np.log(deviation),
                np.count_nonzero(values < _SATURATION_MARGIN) / values.size,
                np.count_nonzero(values > 1 - _SATURATION_MARGIN) / values.size,
                np.log(detail + _EPSILON),
                np.log(min(level_count, _MAX_LEVEL_COUNT)),
                np.log(image.pixel_aspect * image.pixels.shape[0] / image.pixels.shape[1]),
            ],
            np.float32,
        )


class Appearance(Probe):
    """A 12 × 12 thumbnail, and the mean orientation histogram of each of 6 × 6 HoG blocks.

    It separates sites and defects better than the chest network's embedding, which is trained to ignore them.
    """

    size: IntOrPair | None = 224

    def describe(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        reduced = kernels.resize(image, 112, n_threads=1)
        histograms = kernels.hog(reduced, cell_size=16, n_threads=1).reshape(-1, 4, 9).mean(axis=1)
        return np.concatenate([kernels.resize(reduced, 12, n_threads=1).ravel(), histograms.ravel()])
