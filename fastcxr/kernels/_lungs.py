"""The native lung finder, which downsamples a group of images and runs a cascade on them, and its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._cascade import OUTLINE_POINT_COUNT, PANEL_WIDTH, Stage, make_cascade, validate_stage_inputs
from fastcxr.kernels.cpu.images import get_triangle_filter

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The fields of a geometry, which is one row of float64, as in `LungGeometry` of csrc/native_lungs.pxi.
GEOMETRY_OUTLINE = slice(0, 2 * OUTLINE_POINT_COUNT)
GEOMETRY_AFFINE = slice(GEOMETRY_OUTLINE.stop, GEOMETRY_OUTLINE.stop + 6)
GEOMETRY_CONFIDENCE = GEOMETRY_AFFINE.stop


class LungFinder:
    """Runs `stages` and then `scorer` on images that are resized to `side_length` and min-max scaled.

    An image that is constant, is not finite, has a side below `min_side_length` or gives an implausible outline has the
    `initial_outline` and a confidence of 0.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        scorer: Stage,
        initial_outline: NDArray[Any],
        side_length: int,
        min_side_length: int,
    ) -> None:
        _, outline = validate_stage_inputs(np.zeros((side_length, side_length), np.float32), initial_outline)
        cascade = make_cascade(stages, scorer)
        self._native = _native.LungFinder(cascade, outline, side_length, min_side_length, get_triangle_filter)

    def locate(self, images: list[_native.SourceImage]) -> NDArray[np.float64]:
        """Return the geometry of each of `images`, on the calling thread. None depends on the other images."""
        geometries = np.empty((len(images), _native.LUNG_GEOMETRY_LENGTH))
        self._native.locate(images, geometries)
        return geometries

    def locate_and_classify(
        self, images: list[_native.SourceImage], classifier: Stage, score_count: int
    ) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
        """Return the result of `locate`, and the first `score_count` outputs of `classifier` at each final outline."""
        if not (classifier.has_layers and 0 < score_count <= PANEL_WIDTH):
            raise InputError(f"classifier must have layers, and score_count={score_count} be 1 to {PANEL_WIDTH}.")
        geometries = np.empty((len(images), _native.LUNG_GEOMETRY_LENGTH))
        scores = np.empty((len(images), score_count), np.float32)
        self._native.locate(images, geometries, classifier.native, scores)
        return geometries, scores


class LungMeasurements(NamedTuple):
    """The properties of `Lungs` that native features use too."""

    box: NDArray[np.float64]
    frame_size: NDArray[np.float64]
    aligned_outline: NDArray[np.float64]


def make_lung_geometry(
    outline: NDArray[Any], affine: NDArray[Any], confidence: float, shape: tuple[int, ...], pixel_aspect: float
) -> NDArray[np.float64]:
    """Return the geometry with these fields of `Lungs`."""
    geometry = np.concatenate([outline.ravel(), affine.ravel(), [confidence, *shape, pixel_aspect]], dtype=np.float64)
    if len(geometry) != _native.LUNG_GEOMETRY_LENGTH or not np.isfinite(geometry).all():
        raise InputError(f"outline and affine must be finite, with {OUTLINE_POINT_COUNT} points and 6 values.")
    return geometry


def measure_lungs(geometry: NDArray[np.float64]) -> LungMeasurements:
    """Return the measurements of a result of `make_lung_geometry`."""
    box, frame_size, outline = np.empty(4), np.empty(2), np.empty(2 * OUTLINE_POINT_COUNT)
    _native.measure_lungs(geometry, box, frame_size, outline)
    return LungMeasurements(box, frame_size, outline.reshape(2, -1, 2))
