"""Converts masks to annotations, and annotations to the outline that the cascade predicts.

An annotation has shape (96, 2): the visible part of each lung as `trace_outline` returns it, then the heart.
"""

import cv2
import numpy as np
from lung_training.outlines import SEGMENT_POINT_COUNTS, trace_outline

from fastcxr.anatomy.finder import fill_polygons

CURVE_POINT_COUNT = 32
# Mirroring swaps the lungs, and maps the heart's point at the angle t to the point at 180 - t.
MIRRORED_ORDER = np.r_[32:64, 0:32, 64 + (CURVE_POINT_COUNT // 2 - np.arange(CURVE_POINT_COUNT)) % CURVE_POINT_COUNT]


def trace_annotation(probabilities):
    """Return the annotation for `probabilities`, which has one map each for the right lung, left lung and heart."""
    lung_labels = np.where(probabilities[:2].max(axis=0) > 0.5, probabilities[:2].argmax(axis=0) + 1, 0)
    return np.concatenate([trace_outline(lung_labels), trace_heart(probabilities[2])])


def trace_heart(probability):
    """Return the points at equal angles around the centroid of the largest region with a `probability` above 0.5."""
    doubled = cv2.resize(probability, None, fx=2, fy=2, interpolation=cv2.INTER_LINEAR)
    contours, _ = cv2.findContours((doubled > 0.5).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    contour = max(contours, key=len)[:, 0]
    moments = cv2.moments(contour)
    centroid = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    x, y = (contour - centroid).T
    angles = np.arange(CURVE_POINT_COUNT) * 2 * np.pi / CURVE_POINT_COUNT
    # The contour passes through the centres of the outermost pixels, half a pixel inside the border.
    radii = np.interp(angles, np.arctan2(y, x), np.hypot(x, y), period=2 * np.pi) + 0.5
    return (centroid + 0.5 + radii[:, None] * np.c_[np.cos(angles), np.sin(angles)]) / 2


def convert_to_outline(annotation):
    """Return the (64, 2) outline of the cascade: the heart, then down the right chest wall and up the left."""
    positions = np.linspace(0, SEGMENT_POINT_COUNTS[0], CURVE_POINT_COUNT // 2)
    right_wall, left_wall = (
        np.stack([np.interp(positions, np.arange(CURVE_POINT_COUNT), axis) for axis in lung.T], axis=1)
        for lung in annotation[:64].reshape(2, -1, 2)
    )
    return np.concatenate([annotation[64:], right_wall, left_wall[::-1]])


def compute_outline_ratio(outline):
    """Return the cardiothoracic ratio of an `outline` of the cascade."""
    return np.ptp(outline[:CURVE_POINT_COUNT, 0]) / np.ptp(outline[CURVE_POINT_COUNT:, 0])


def compute_mask_ratio(heart_mask, lung_mask):
    """Return the horizontal extent of `heart_mask` divided by that of `lung_mask`."""
    heart_width, thoracic_width = (np.ptp(np.flatnonzero(mask.any(axis=0))) + 1 for mask in (heart_mask, lung_mask))
    return heart_width / thoracic_width


def compute_mask_dice(left_mask, right_mask):
    return 2 * np.count_nonzero(left_mask & right_mask) / (np.count_nonzero(left_mask) + np.count_nonzero(right_mask))


def fill_heart(outline, shape):
    """Return the boolean heart mask of an `outline` of the cascade."""
    return fill_polygons(outline[None, :CURVE_POINT_COUNT], shape) > 0
