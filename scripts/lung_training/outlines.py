"""Converts masks to outlines whose points correspond between images."""

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from fastcxr.anatomy.finder import fill_polygons

# Points from the apex down the chest wall, along the diaphragm, and up beside the spine.
SEGMENT_POINT_COUNTS = (13, 7, 12)
FILL_FRACTION = 232 / 256


def trace_outline(mask):
    """Return the (64, 2) outline of a mask: the right lung, then the left."""
    right, left = trace_lung(mask == 1), trace_lung(mask[:, ::-1] == 2)
    left[:, 0] = mask.shape[1] - left[:, 0]
    return np.concatenate([right, left])


def trace_lung(lung_mask):
    """Return the outline of a lung whose chest wall is on the left of the image."""
    doubled = lung_mask.repeat(2, 0).repeat(2, 1).astype(np.uint8)
    contour = max(cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=len)[:, 0]
    contour = gaussian_filter1d((contour + 0.5) / 2, 2, axis=0, mode="wrap")

    def find_corner(direction, temperature):
        """Return the index of the soft maximum along `direction`. A hard maximum is unstable on round corners."""
        projection = contour @ direction / np.ptp(contour[:, 1])
        phases = np.exp(2j * np.pi * np.arange(len(contour)) / len(contour))
        angle = np.angle(np.exp((projection - projection.max()) / temperature) @ phases)
        return round(angle / (2 * np.pi) * len(contour)) % len(contour)

    contour = np.roll(contour, -find_corner([0.2, -1], 0.02), axis=0)
    closed = np.concatenate([contour, contour[:1]])
    arc_lengths = np.r_[0, np.hypot(*np.diff(closed, axis=0).T).cumsum()]
    ends = arc_lengths[[0, find_corner([-0.6, 1], 0.01), find_corner([1, 0.6], 0.02), -1]]
    arc_positions = np.concatenate(
        [np.linspace(*ends[i : i + 2], n, endpoint=False) for i, n in enumerate(SEGMENT_POINT_COUNTS)]
    )
    return np.stack([np.interp(arc_positions, arc_lengths, axis) for axis in closed.T], axis=1)


def compute_mean_outline(outlines):
    """Return the mean of `outlines` in the aligned frame."""

    def scale_to_unit_box(points):
        return (points - points.min(axis=0)) / np.ptp(points, axis=0)

    return (
        scale_to_unit_box(np.mean([scale_to_unit_box(outline) for outline in outlines], axis=0)) * FILL_FRACTION
        + (1 - FILL_FRACTION) / 2
    )


def compute_dice(outline, mask):
    """Return the Dice coefficient of `outline` and `mask`, over both lungs together."""
    predicted_mask, true_mask = fill_polygons(outline.reshape(2, -1, 2), mask.shape) > 0, mask > 0
    return 2 * (predicted_mask & true_mask).sum() / (predicted_mask.sum() + true_mask.sum())
