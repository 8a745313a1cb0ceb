"""Stages of shape regression. Each samples an image around an outline, and updates the outline.

An outline is two closed curves of 32 points, (x, y) in the image's pixels. Its frame is the affine map that takes the
mean outline nearest to it. A stage then does this:

1. It samples a view. That is either the frame's unit square, widened `reach` times and warped; or strips, in which each
   column crosses the outline, along the mean outline's normal, over a length of `reach`.
2. Its features are the view's signed HoG, cell by cell, as square roots of the votes over their mean.
3. The first layer reads the features, in one row or several that share its weights. The second also reads the shape:
   32 times the outline in its frame, less the mean one. All layers but the last are rectified.
4. The last layer gives each point's move, in the frame.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import convert_to_matrix, make_contiguous
from fastcxr.kernels._hog import prepare_hog

if TYPE_CHECKING:
    from numpy.typing import NDArray

OUTLINE_POINT_COUNT = 64
PANEL_WIDTH = 64
BINS = 8


class DenseLayer(NamedTuple):
    """A quantised layer that computes `values @ (weights * scales) + biases`."""

    weights: NDArray[np.int8]  # (inputs, outputs), and the outputs are a multiple of 64
    scales: NDArray[np.float32]  # (outputs,)
    biases: NDArray[np.float32]  # (rows, outputs)


class Stage:
    """One regression stage. Without `layers`, it only computes features.

    `view` is (strips, reach, rows, columns, cell rows, cell columns).
    """

    def __init__(self, mean: NDArray[Any], view: Sequence[float], layers: Sequence[DenseLayer] = ()) -> None:
        strips, reach, (rows, columns, *cell) = bool(view[0]), float(view[1]), map(int, view[2:])
        hog, n_features, _, _ = prepare_hog((rows, columns), 1.0, tuple(cell), 1, BINS, "dalal-triggs", True, "none")
        self.n_inputs, mean = n_features + 2 * OUTLINE_POINT_COUNT, convert_to_matrix(mean, "mean", np.float64, 2)
        self.predicts_displacements = not layers or layers[-1].biases.shape == (1, 2 * OUTLINE_POINT_COUNT)
        if (
            len(mean) != OUTLINE_POINT_COUNT
            or rows % 16
            or columns % (OUTLINE_POINT_COUNT if strips else 16)
            or n_features % 16
        ):
            raise InputError(
                f"view={list(view)} with {len(mean)} points is invalid. A stage needs {OUTLINE_POINT_COUNT} points, "
                "rows and features in multiples of 16, and columns in multiples of 16 (64 for strips)."
            )
        _check_layers(layers, n_features)
        self.fit = np.ascontiguousarray(np.linalg.pinv(np.c_[mean, np.ones(OUTLINE_POINT_COUNT)]))
        curves = mean.reshape(2, -1, 2)
        tangents = (np.roll(curves, -1, axis=1) - np.roll(curves, 1, axis=1)).reshape(OUTLINE_POINT_COUNT, 2)
        normals = make_contiguous(tangents[:, ::-1] * [1, -1] / np.hypot(*tangents.T)[:, None], np.float64)
        packed = [_pack_layer(layer) for layer in layers]
        self.native = _native.Stage(mean, self.fit, normals, strips, reach, (rows, columns), hog, n_features, packed)
        self.has_layers = bool(layers)

    def run(self, image: NDArray[Any], outline: NDArray[Any]) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
        """Return the layers' input (the features, then the shape) and the updated outline."""
        if not self.predicts_displacements:
            raise InputError("the stage's last layer does not output one displacement per point.")
        inputs, (image, outline) = np.empty(self.n_inputs, np.float32), validate_stage_inputs(image, outline)
        self.native.run(image, outline, inputs)
        return inputs, outline


def run_stages(
    stages: Sequence[Stage], scorer: Stage, image: NDArray[Any], outline: NDArray[Any]
) -> tuple[NDArray[np.float64], float]:
    """Return the outline after all `stages`, and the first output of `scorer` at that outline."""
    cascade, (image, outline) = make_cascade(stages, scorer), validate_stage_inputs(image, outline)
    return outline, cascade.run(image, outline)


def make_cascade(stages: Sequence[Stage], scorer: Stage) -> _native.Cascade:
    if not all(stage.has_layers and stage.predicts_displacements for stage in stages):
        raise InputError("the last layer of each item of stages must output one displacement per point.")
    return _native.Cascade((*(stage.native for stage in stages), scorer.native))


def validate_stage_inputs(
    image: NDArray[Any], outline: NDArray[Any]
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return `image` as contiguous float32, and a float64 copy of `outline`."""
    image, outline = convert_to_matrix(image, "film", np.float32), np.array(outline, np.float64, order="C")
    if min(image.shape) < 2 or max(image.shape) > 4096 or outline.shape != (OUTLINE_POINT_COUNT, 2):
        raise InputError(
            f"image must have sides of 2 to 4,096 pixels and outline {OUTLINE_POINT_COUNT} points, "
            f"but their shapes are {image.shape} and {outline.shape}."
        )
    if not (image.min() >= 0 and image.max() <= 1):
        raise InputError(f"image must have values from 0 to 1, not from {image.min():g} to {image.max():g}.")
    return image, outline


def _check_layers(layers: Sequence[DenseLayer], input_count: int) -> None:
    for index, (weights, scales, biases) in enumerate(layers):
        (rows, outputs), inputs = biases.shape, len(weights)
        shapes_match = (
            rows * inputs == input_count and weights.shape == (inputs, outputs) and scales.shape == (outputs,)
        )
        if not shapes_match or outputs % PANEL_WIDTH or not outputs or weights.dtype != np.int8 or index >= 4:
            raise InputError(
                f"layer {index} has {weights.dtype} weights of shape {weights.shape}, but must be int8 with "
                f"{input_count} inputs and a multiple of {PANEL_WIDTH} outputs, and one of at most 4 layers."
            )
        input_count = rows * outputs + (2 * OUTLINE_POINT_COUNT if index == 0 else 0)


def _pack_layer(layer: DenseLayer) -> tuple[NDArray[np.uint8], NDArray[np.float32], NDArray[np.float32]]:
    panels = (layer.weights.view(np.uint8) ^ 128).reshape(len(layer.weights), -1, PANEL_WIDTH).transpose(1, 0, 2)
    return (
        make_contiguous(panels, np.uint8),
        make_contiguous(layer.scales, np.float32),
        make_contiguous(layer.biases, np.float32),
    )
