"""Reads a mask of any source onto the pixel grid of its image."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.exceptions import ImageError
from fastcxr.io.image.geometry import PixelSpacing, apply_orientation, revert_orientation
from fastcxr.io.masks import DecodedMask, decode_mask
from fastcxr.io.run_length import (
    decode_run_lengths,
    is_run_length_text,
    make_missing_convention_error,
    split_mask_column,
)
from fastcxr.io.sources import is_path

if TYPE_CHECKING:
    from fastcxr.io.image.types import DecodedImage, ReadOptions

_EXTENT_TOLERANCE = 0.02


def read_matching_mask(
    source: object, image: DecodedImage, options: ReadOptions, mask_column: str, label: int | None
) -> DecodedMask:
    """Return the mask `source`, a value of `mask_column`, with the shape and the orientation of `image`."""
    column, convention = split_mask_column(mask_column)
    validate_mask_source(source, column, convention)
    mask_name = "The mask"
    if is_path(source) and not convention:
        mask_name += f" {os.fspath(source)}"
    try:
        if convention:
            if label not in (None, 1):
                raise ImageError(f"Run-length text has only the label 1, not {label}.")
            orientation = image.patient_orientation or image.exif_orientation
            stored_mask = decode_run_lengths(source, convention, revert_orientation(image.pixels, orientation).shape)
            return DecodedMask(np.ascontiguousarray(apply_orientation(stored_mask, orientation)))
        mask = decode_mask(source, options, label, image.patient_orientation or 1, image.exif_orientation)
    except (ImageError, OSError) as error:
        raise ImageError(f"{mask_name} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if mask.foreground.shape == image.pixels.shape:
        return mask
    if hint := _explain_shape_mismatch(mask, image):
        raise ImageError(
            f"{mask_name} has shape {mask.foreground.shape}, but the image has shape {image.pixels.shape}. {hint}"
        )
    return _resample_mask(mask, image.pixels.shape)


def validate_mask_source(source: object, column: str, convention: str | None) -> None:
    """Raise an error if `source`, a value of `column`, is empty, or is run-length text without a `convention`."""
    # pandas represents an empty value as NaN.
    if source is None or isinstance(source, float) or (is_path(source) and not os.fspath(source)):
        raise ImageError(f"The image has no mask. Pass a table with values in the columns 'path' and {column!r}.")
    if not convention and is_run_length_text(source):
        raise make_missing_convention_error(column)


def _explain_shape_mismatch(mask: DecodedMask, image: DecodedImage) -> str | None:
    """Return the reason that `mask` is not a resized mask of the whole `image`, or None if it may be one."""
    mask_shape, image_shape = mask.foreground.shape, image.pixels.shape
    error, transposed_error = (_compute_aspect_error(shape, image_shape) for shape in (mask_shape, mask_shape[::-1]))
    if transposed_error <= 1 and transposed_error < error and not mask.has_offset:
        return "The mask appears to be transposed or rotated by 90°. Save it with the orientation of the image."
    has_other_extent = False
    if mask.spacing and image.spacing:
        extents = zip(np.multiply(mask_shape, mask.spacing), np.multiply(image_shape, image.spacing), strict=True)
        has_other_extent = not all(math.isclose(*pair, rel_tol=_EXTENT_TOLERANCE) for pair in extents)
    if mask.has_offset or has_other_extent:
        return "Its origin or spacing shows that it covers another area. Export it with the geometry of the image."
    if error > 1:
        return "The aspect ratios differ, so it may be cropped, padded or stretched. Save it on the grid of the image."
    return None


def _compute_aspect_error(left_shape: tuple[int, ...], right_shape: tuple[int, ...]) -> float:
    """Return the difference between two aspect ratios, in pixels of the smaller shape. Rounding gives at most 1."""
    return abs(left_shape[0] * right_shape[1] - left_shape[1] * right_shape[0]) / max(*left_shape, *right_shape)


def _resample_mask(mask: DecodedMask, shape: tuple[int, ...]) -> DecodedMask:
    """Resample `mask` to `shape` by taking the pixel that contains each output pixel's centre."""
    foreground = mask.foreground
    scales = [length / new_length for length, new_length in zip(foreground.shape, shape, strict=True)]
    for axis, length in enumerate(shape):
        foreground = foreground.take((2 * np.arange(length) + 1) * foreground.shape[axis] // (2 * length), axis)
    spacing = mask.spacing and PixelSpacing(mask.spacing.height * scales[0], mask.spacing.width * scales[1])
    return DecodedMask(foreground, spacing)
