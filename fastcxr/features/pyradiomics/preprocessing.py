"""Normalises, resamples, crops and resegments an image and its mask, in the order of pyradiomics."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.exceptions import ImageError
from fastcxr.features.pyradiomics.grid import GridImage
from fastcxr.io.image.types import validate_image_size
from fastcxr.kernels.internal import Box, Interpolator, find_bounding_box

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr.features.pyradiomics.settings import Settings

_BOUNDS_TOLERANCE = 1e-3  # pixels
_CANCELLATION_LIMIT = 1e-6  # of the variance over the mean square


@dataclass(frozen=True)
class PreparedRegion:
    """The image that the filters receive, and its masks."""

    image: GridImage
    box: Box  # encloses the intensity mask
    intensity_mask: NDArray[np.bool_]  # after any resegmentation
    label_mask: NDArray[np.bool_]  # before it
    mask_stage: str | None  # pyradiomics' name for the resampling of the mask, if any: "interpolated" or "corrected"


def prepare_region(image: GridImage, mask: GridImage, settings: Settings) -> PreparedRegion:
    """Preprocess `image` and its boolean `mask`, which `match_grids` returned."""
    if image.values.dtype.kind == "f" and not np.isfinite(image.values).all():
        raise ImageError("The image contains NaN or infinity. Replace those values, also outside the mask.")
    if settings.normalizes:
        image = replace(image, values=_normalize_intensities(image.values, settings))
    mask_stage = None
    if mask.grid is not image.grid:
        _validate_mask_bounds(image, mask)
    if settings.resampled_spacing:
        image, mask = _resample_region(image, mask, settings)
        mask_stage = "interpolated"
    else:
        if mask.grid is not image.grid:
            mask = mask.resample(image.grid, image.values.shape, Interpolator.NEAREST)
            mask_stage = None if settings.crops_first else "corrected"
        if settings.crops_first:
            image, mask = _crop_to_mask(image, mask, settings)
    intensity_mask, box = mask.values, _validate_region(mask.values, settings)
    if settings.resegment_range:
        intensity_mask = _resegment_mask(image.values, mask.values, settings)
        box = _validate_region(intensity_mask, settings, "The region within resegmentRange")
    return PreparedRegion(image, box, intensity_mask, mask.values, mask_stage)


def _normalize_intensities(pixels: NDArray[Any], settings: Settings) -> NDArray[np.float64]:
    values = pixels.astype(np.float64)
    # ITK's formula, with sums as accurate as its compensated ones: the last bit can decide a grey level.
    total, square_total = (float(terms.sum(dtype=np.longdouble)) for terms in (values, np.square(values)))
    variance = (square_total - total * total / values.size) / max(values.size - 1, 1)
    if variance * values.size < _CANCELLATION_LIMIT * square_total and values.size > 1:
        variance = float(values.var(ddof=1))
    if pixels.min() == pixels.max() or not variance > 0:
        raise ImageError("The image is constant, so it cannot be normalised. Exclude it, or disable normalize.")
    values -= total / values.size
    values *= 1 / math.sqrt(variance)
    if settings.outlier_limit < math.inf:
        values.clip(-settings.outlier_limit, settings.outlier_limit, out=values)
    values *= settings.normalize_scale
    return values


def _validate_mask_bounds(image: GridImage, mask: GridImage) -> None:
    box = find_bounding_box(mask.values)
    corners = [
        mask.grid.expand_index([span.start for span in box]),
        mask.grid.expand_index([span.stop for span in box], 1),
    ]
    indices = image.grid.to_indices(mask.grid.to_points(np.array(corners) - 0.5)) + 0.5
    if (indices < -_BOUNDS_TOLERANCE).any() or (indices > image.size + _BOUNDS_TOLERANCE).any():
        raise ImageError("The region of the mask lies partly outside the image. Check the origin and spacing of both.")


def _resample_region(image: GridImage, mask: GridImage, settings: Settings) -> tuple[GridImage, GridImage]:
    """Resample the mask's bounding box and its padding to a grid that shares the outer corner of the mask's grid."""
    grid, box = mask.grid, find_bounding_box(mask.values)
    start, stop = grid.expand_index([span.start for span in box]), grid.expand_index([span.stop for span in box], 1)
    requested = np.array(settings.resampled_spacing)
    if len(requested) < grid.dimensions:
        requested = grid.expand_index(requested[::-1])
    spacing = np.where(
        (requested[: grid.dimensions] == 0) | (stop - start == 1), grid.spacing, requested[: grid.dimensions]
    )
    if np.allclose(image.grid.spacing, spacing):
        if grid is not image.grid:
            mask = mask.resample(image.grid, image.values.shape, Interpolator.NEAREST)
        return _crop_to_mask(image, mask, settings)

    ratio = grid.spacing / spacing
    first = np.maximum(np.floor((start - 0.5) * ratio - settings.pad_distance), 0)
    last = np.minimum(np.ceil((stop - 0.5) * ratio + settings.pad_distance), np.ceil(mask.size * ratio) - 1)
    shape = tuple(map(int, np.minimum(last - first + 1, 2**62)[grid.plane_axes]))
    try:
        validate_image_size(*shape)
    except ImageError as error:
        raise ImageError(f"resampledPixelSpacing={list(settings.resampled_spacing)} is too small: {error}") from None
    origin = grid.to_points(0.5 * (spacing - grid.spacing) / grid.spacing + first / ratio)
    new_grid = replace(grid, spacing=spacing, origin=origin)
    return image.resample(new_grid, shape, settings.interpolator), mask.resample(new_grid, shape, Interpolator.NEAREST)


def _crop_to_mask(image: GridImage, mask: GridImage, settings: Settings) -> tuple[GridImage, GridImage]:
    margin = settings.pad_distance
    rows, columns = (
        slice(max(span.start - margin, 0), span.stop + margin) for span in _validate_region(mask.values, settings)
    )
    return image.crop((rows, columns)), mask.crop((rows, columns))


def _validate_region(mask: NDArray[np.bool_], settings: Settings, subject: str = "The region") -> Box:
    """Return the bounding box of `mask`, or raise ImageError if `settings` reject the region."""
    pixel_count = np.count_nonzero(mask)
    if pixel_count <= max(settings.min_region_size, 1):
        limit = f"minimumROISize={settings.min_region_size:,}" if settings.min_region_size else "1"
        raise ImageError(f"{subject} has {pixel_count:,} pixels, but needs more than {limit}. Enlarge it.")
    rows, columns = (slice(int(span.start), int(span.stop)) for span in find_bounding_box(mask))
    if settings.min_region_dimensions == 2 and 1 in mask[rows, columns].shape:
        raise ImageError(f"{subject} is one pixel wide. Enlarge it, or set minimumROIDimensions to 1.")
    return rows, columns


def _resegment_mask(pixels: NDArray[Any], mask: NDArray[np.bool_], settings: Settings) -> NDArray[np.bool_]:
    values, thresholds = pixels[mask], sorted(settings.resegment_range)
    if settings.resegment_mode == "relative":
        maximum = values.max() if values.dtype.kind == "f" else int(values.max())
        thresholds = [maximum * fraction for fraction in thresholds]
    elif settings.resegment_mode == "sigma":
        mean, standard_deviation = values.mean(), values.std()
        thresholds = [mean + standard_deviation * multiple for multiple in thresholds]
    low, high, *_ = *thresholds, math.inf
    resegmented = np.zeros(mask.shape, bool)
    resegmented[mask] = (values >= low) & (values <= high)
    return resegmented
