"""Runs resampling, the lung finder and native features on a group of images, with one release of the GIL per call.

A plan is built once, and threads share it. Scratch memory belongs to the calling thread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import check_images, check_pixel_count, make_contiguous
from fastcxr.kernels._offsets import remove_offsets
from fastcxr.kernels.cpu.images import get_triangle_filter

if TYPE_CHECKING:
    from numpy.typing import NDArray

Shape = tuple[int, int]
ViewSpec = tuple[Shape | None, bool]  # the shape, or None for that of each image; and whether the view is aligned

STATUS_OK = 0
STATUS_INVALID_PIXELS = -1
_GEOMETRY_LENGTH = _native.LUNG_GEOMETRY_LENGTH


class FeatureStep(NamedTuple):
    """A native feature, the view that it reads, and the columns that it writes."""

    feature: _native.NativeFeature
    view: ViewSpec
    output_index: int
    first_column: int


def make_source_image(pixels: NDArray[Any], pixel_aspect: float = 1.0) -> _native.SourceImage:
    """Wrap the 2-D array `pixels` for native code that min-max scales it. It is copied only if necessary."""
    dtype, white, is_single = check_images(pixels.dtype, pixels.shape)
    if not is_single:
        raise InputError(f"pixels must be one image of shape (rows, columns), not {pixels.shape}.")
    return _native.SourceImage(remove_offsets(make_contiguous(pixels, dtype)), white, pixel_aspect)


class NativePipeline:
    """Resamples images to views, min-max scales them, and runs `steps` on them.

    The views in `returned_views` are returned as arrays. Those that only `steps` read stay in scratch memory.
    """

    def __init__(self, steps: Sequence[FeatureStep], returned_views: Sequence[ViewSpec]) -> None:
        self._returned_views = list(dict.fromkeys(returned_views))
        views = list(dict.fromkeys([*self._returned_views, *(step.view for step in steps)]))
        self._temporary_arrays = [None] * (len(views) - len(self._returned_views))
        self._needs_lungs = any(aligned for _, aligned in views) or any(step.feature.needs_lungs for step in steps)
        self._min_widths: dict[int, int] = {}
        for shape, _ in views:
            check_pixel_count(*shape or (1, 1), "size")
        for feature, (shape, _), output_index, first_column in steps:
            _check_view_shape(feature, shape)
            self._min_widths[output_index] = max(self._min_widths.get(output_index, 0), first_column + feature.length)
        native_steps = [(step.feature, views.index(step.view), step.output_index, step.first_column) for step in steps]
        self._native = _native.Pipeline(views, native_steps, get_triangle_filter)

    def run(
        self,
        images: list[_native.SourceImage],
        geometries: NDArray[np.float64] | None,
        outputs: tuple[NDArray[np.float32], ...] = (),
        rows: list[int] | None = None,
    ) -> tuple[list[int], list[list[NDArray[np.float32]]]]:
        """Write the features of `images[i]` to the row `rows[i]` of the matrices `outputs`.

        `geometries` is the result of `LungFinder.locate`. Return the status of each image, and its returned views. A
        status is STATUS_OK, STATUS_INVALID_PIXELS, or 1 plus the index of a step that wrote NaN or infinity.
        """
        rows = rows or [0] * len(images)
        if self._needs_lungs and (geometries is None or geometries.shape != (len(images), _GEOMETRY_LENGTH)):
            raise InputError(f"geometries must have one row for each of the {len(images)} images.")
        for output_index, min_width in self._min_widths.items():
            output = outputs[output_index]
            if output.dtype != np.float32 or output.shape[1] < min_width or min(rows) < 0 or max(rows) >= len(output):
                raise InputError(f"output {output_index} must be float32, with {min_width} columns and rows {rows}.")
        if not self._returned_views:
            return self._native.run(images, geometries, None, outputs, rows), [[]] * len(images)
        returned_arrays = [
            [np.empty(shape or image.shape, np.float32) for shape, _ in self._returned_views] for image in images
        ]
        view_arrays = [[*arrays, *self._temporary_arrays] for arrays in returned_arrays]
        return self._native.run(images, geometries, view_arrays, outputs, rows), returned_arrays


def compute_native_feature(
    feature: _native.NativeFeature, view: NDArray[Any], geometry: NDArray[np.float64] | None = None
) -> NDArray[np.float32]:
    """Return the values of `feature` for one prepared `view`, and its lung `geometry` if the feature needs one."""
    pixels = make_contiguous(view, np.float32)
    if pixels.ndim != 2 or not pixels.size or _native.find_value_range(pixels[None], 0) is None:
        raise InputError(f"view must be a finite image of shape (rows, columns), but has shape {pixels.shape}.")
    _check_view_shape(feature, pixels.shape)
    if feature.needs_lungs and (geometry is None or geometry.shape != (_GEOMETRY_LENGTH,)):
        raise InputError(f"{type(feature).__name__} requires the lung geometry of the image.")
    values = np.empty(feature.length, np.float32)
    feature.run(pixels, geometry, values)
    return values


def _check_view_shape(feature: _native.NativeFeature, shape: tuple[int, ...] | None) -> None:
    if feature.shape not in (None, shape):
        raise InputError(f"{type(feature).__name__} requires a view of shape {feature.shape}, not {shape}.")
