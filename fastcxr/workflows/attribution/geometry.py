"""Smooths a grid of contributions in a model's view, and resamples it to the original image, preserving its sum."""

from functools import lru_cache

import numpy as np
from scipy.special import ndtr

from fastcxr._utils.typing import Flags, Floats
from fastcxr.anatomy.finder import warp_affine
from fastcxr.features.preprocessing import PreparedImage, Shape, View

# The standard deviation of the smoothing, as a fraction of the side of the view. Chosen on RSNA's validation boxes.
_SMOOTHING = 0.04
_ALIGNED_SHAPE = (128, 128)  # resolves the smoothed grid before it is warped


def resample_contributions(grid: Floats, image: PreparedImage, view: View, shape: Shape) -> Floats:
    """Return `grid`, which covers `view`, as an array of `shape` that covers the whole `image`.

    The sum is unchanged, except that any part of an aligned view that lies outside the image is dropped.
    """
    if not view.aligned:
        return _smooth_grid(grid, shape)
    assert image.lungs is not None
    smoothed = _smooth_grid(grid, _ALIGNED_SHAPE)
    # Both transforms map (x, y, 1) from one unit square to the other.
    view_to_image = np.r_[image.lungs.affine / np.array(image.pixels.shape)[::-1, None], [[0, 0, 1]]]
    image_to_view = np.linalg.inv(view_to_image)
    warped = warp_affine(smoothed, image_to_view[:2] * np.array(smoothed.shape)[::-1, None], shape)
    covered = warped.astype(np.float64) * _find_covered_pixels(image_to_view, shape)
    visible = smoothed * _find_covered_pixels(view_to_image, _ALIGNED_SHAPE)
    # The warp preserves values, not sums. Each sign is rescaled separately, because the total may be near zero.
    return _rescale_positive_part(covered, visible) - _rescale_positive_part(-covered, -visible)


def _smooth_grid(grid: Floats, shape: Shape) -> Floats:
    row_weights, column_weights = map(_compute_smoothing_weights, grid.shape, shape)
    return row_weights @ grid @ column_weights.T


@lru_cache(maxsize=16)
def _compute_smoothing_weights(cell_count: int, pixel_count: int) -> Floats:
    """Return the fraction of each cell that each pixel receives, with shape (pixels, cells), along one axis.

    A cell is a box, convolved with a Gaussian that is reflected at both ends.
    """
    centres = (np.arange(pixel_count)[:, None] + 0.5) / pixel_count
    edges = np.arange(cell_count + 1) / cell_count
    reflected_centres = np.stack([centres, -centres, 2 - centres])
    weights = np.diff(ndtr((edges - reflected_centres) / _SMOOTHING), axis=2).sum(axis=0) + np.finfo(float).tiny
    return np.asarray(weights / weights.sum(axis=0))


def _find_covered_pixels(transform: Floats, shape: Shape) -> Flags:
    """Return the mask of the pixels of a unit square of `shape` that `transform` maps into the unit square."""
    y, x = ((np.arange(side) + 0.5) / side for side in shape)
    coordinates = np.stack([x_gain * x + y_gain * y[:, None] + offset for x_gain, y_gain, offset in transform[:2]])
    return np.asarray(((coordinates >= 0) & (coordinates <= 1)).all(axis=0))


def _rescale_positive_part(values: Floats, reference: Floats) -> Floats:
    """Return the positive part of `values`, scaled to the sum of the positive part of `reference`."""
    positive = np.maximum(values, 0)
    return np.asarray(positive * (np.maximum(reference, 0).sum() / (positive.sum() or 1)))
