"""Finds the outline of the heart and of the chest walls, starting from the lungs. scripts/train_heart.py fits it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.anatomy.cascade import load_stages, load_weights
from fastcxr.kernels.internal import OUTLINE_POINT_COUNT, run_stages

if TYPE_CHECKING:
    from numpy.typing import NDArray

DEFAULT_HEART_WEIGHTS = "heart-1"  # the newest weights file; a released file never changes
CURVE_POINT_COUNT = OUTLINE_POINT_COUNT // 2
# The point orders that keep the meaning of each index in a mirrored image.
_MIRRORED_LUNG_ORDER = np.roll(np.arange(OUTLINE_POINT_COUNT), CURVE_POINT_COUNT)
_MIRRORED_OUTLINE_ORDER = np.concatenate(
    [
        (CURVE_POINT_COUNT // 2 - np.arange(CURVE_POINT_COUNT)) % CURVE_POINT_COUNT,
        np.arange(CURVE_POINT_COUNT, OUTLINE_POINT_COUNT)[::-1],
    ]
)


class HeartFinder:
    """Regression stages that refine an outline of 64 points, followed by a stage that estimates its confidence.

    The first 32 points are the heart, clockwise from the right of the image. The others run down the chest wall on the
    left of the image, then up the wall on the right.

    Parameters
    ----------
    arrays : mapping of str to ndarray
        As for `Cascade`, but `initial` is the matrix that maps the points of the lungs to the initial outline.
    """

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._initial_matrix = arrays["initial"]
        *self._regression_stages, self._confidence_stage = load_stages(arrays)

    def locate(
        self, pixels: NDArray[np.float32], lung_points: NDArray[np.float64], is_mirrored: bool
    ) -> tuple[NDArray[np.float64], float]:
        """Return the outline and its confidence. `pixels` is the lung finder's input, and `lung_points` its output."""
        if is_mirrored:
            scale, offset = (-1, 1), (pixels.shape[1], 0)
            outline, confidence = self.locate(
                pixels[:, ::-1], lung_points[_MIRRORED_LUNG_ORDER] * scale + offset, False
            )
            return outline[_MIRRORED_OUTLINE_ORDER] * scale + offset, confidence
        initial_outline = self._initial_matrix @ lung_points
        outline, log_odds = run_stages(self._regression_stages, self._confidence_stage, pixels, initial_outline)
        if not (np.abs(outline).max() < 3 * len(pixels) and math.isfinite(log_odds)):  # the outline diverged
            return initial_outline, 0.0
        return outline, 0.5 + 0.5 * math.tanh(log_odds / 2)


@cache
def load_heart_finder(name: str) -> HeartFinder:
    """Return the heart finder in the packaged weights file `name`, such as "heart-1"."""
    return HeartFinder(load_weights(name, "heart"))
