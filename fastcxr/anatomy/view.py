"""Checks the view and orientation of an image, with a classifier that runs as the last stage of the lung finder."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.anatomy.cascade import WEIGHTS_DIRECTORY, load_cascade, load_layers
from fastcxr.anatomy.finder import crop_margins, decode_valid_image, restore_margins, round_confidence
from fastcxr.io.image.types import DecodedImage
from fastcxr.io.image.view_check import ViewCheck, ViewStatus
from fastcxr.kernels.internal import (
    GEOMETRY_AFFINE,
    GEOMETRY_CONFIDENCE,
    GEOMETRY_OUTLINE,
    SourceImage,
    Stage,
    make_source_image,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

VIEW_WEIGHTS = "view-1"  # a released file never changes
LUNG_WEIGHTS = "lungs-1"  # the classifier was fitted on the outlines of these weights
# The classifier outputs the log-odds of a frontal view and of a mirrored one, then a logit for each of these.
REJECTION_STATUSES = (ViewStatus.OTHER_VIEW, ViewStatus.UPSIDE_DOWN, ViewStatus.ROTATED, ViewStatus.INVERTED)
SCORE_COUNT = 2 + len(REJECTION_STATUSES)

_EDGES = ("left", "top", "right", "bottom")
# An edge cuts off a lung if the outline crosses it by this fraction of the outline's width or height.
_MIN_CUT_OFF_FRACTION = 0.015
# The classifier reads the aligned image, so it cannot detect a rotation that the lung finder corrects.
_MAX_TILT = math.radians(25)


def check_view(image: Any, *, read_options: Mapping[str, Any] | None = None) -> ViewCheck:
    """Check that an image is an upright frontal chest radiograph.

    Lateral, abdominal, rotated, upside-down and inverted images are rejected, as is a DICOM file whose header declares
    a lateral view or another modality. A mirrored image, or one whose frame cuts off a lung, is accepted and reported.

    Parameters
    ----------
    image : greyscale array of shape (rows, columns), or any source that `read_image` accepts
        The intensity range does not matter.
    read_options : dict, optional
        Keyword arguments of `read_image`.

    Returns
    -------
    ViewCheck
        With `.accepted`, `.status`, `.reason`, `.confidence`, `.mirrored` and `.cut_off`.

    Raises
    ------
    OSError, ImageError
        As for `find_lungs`.

    Examples
    --------
    >>> import fastcxr
    >>> image = fastcxr.draw_phantom()
    >>> fastcxr.check_view(image).accepted
    True
    >>> fastcxr.check_view(image[::-1]).reason
    'upside down'
    """
    decoded = decode_valid_image(image, read_options)
    _, [check] = locate_lungs_and_check_views([decoded], [make_source_image(decoded.pixels, decoded.pixel_aspect)])
    return check


def locate_lungs_and_check_views(
    images: Sequence[DecodedImage], native_images: list[SourceImage]
) -> tuple[NDArray[np.float64], list[ViewCheck]]:
    """Return what `compute_lung_geometries` returns for `LUNG_WEIGHTS`, and the `ViewCheck` of each of `images`."""
    cascade = load_cascade(LUNG_WEIGHTS)
    cropped_images, crop_boxes = crop_margins(images, native_images, cascade)
    geometries, scores = cascade.finder.locate_and_classify(cropped_images, load_view_classifier(), SCORE_COUNT)
    checks = list(map(_make_view_check, images, geometries.tolist(), scores.tolist()))
    restore_margins(geometries, images, crop_boxes)
    return geometries, checks


@cache
def load_view_classifier() -> Stage:
    with np.load(WEIGHTS_DIRECTORY / f"{VIEW_WEIGHTS}.npz") as arrays:
        return Stage(load_cascade(LUNG_WEIGHTS).mean_outline, arrays["views"][0], load_layers(arrays, 0))


def _make_view_check(image: DecodedImage, geometry: list[float], scores: list[float]) -> ViewCheck:
    """Interpret the classifier's `scores`. Its biases include the thresholds, so each log-odds is compared with 0."""
    if image.declared_view:
        return ViewCheck(image.declared_view)
    frontal_log_odds, mirrored_log_odds, *rejection_logits = scores
    lung_confidence, height, width, pixel_aspect = geometry[GEOMETRY_CONFIDENCE:]
    if frontal_log_odds >= 0 and not lung_confidence:  # the image is constant or too small, or the outline diverged
        return ViewCheck(ViewStatus.OTHER_VIEW)
    confidence = round_confidence(0.5 + 0.5 * math.tanh(frontal_log_odds / 2))
    if frontal_log_odds < 0:
        return ViewCheck(REJECTION_STATUSES[rejection_logits.index(max(rejection_logits))], confidence)
    xx, xy, _, yx, yy, _ = geometry[GEOMETRY_AFFINE]
    if abs(math.atan2(pixel_aspect * yx - xy, xx + pixel_aspect * yy)) > _MAX_TILT:
        return ViewCheck(ViewStatus.ROTATED)
    cut_off = _find_cut_off_edges(geometry[GEOMETRY_OUTLINE], width, height)
    return ViewCheck(ViewStatus.FRONTAL, confidence, mirrored_log_odds >= 0, cut_off)


def _find_cut_off_edges(outline: list[float], width: float, height: float) -> tuple[str, ...]:
    """Return the edges of the image that `outline`, a flat list of (x, y), crosses."""
    x, y = outline[0::2], outline[1::2]
    left, top, right, bottom = min(x), min(y), max(x), max(y)
    x_margin, y_margin = _MIN_CUT_OFF_FRACTION * (right - left), _MIN_CUT_OFF_FRACTION * (bottom - top)
    is_crossed = left < -x_margin, top < -y_margin, right > width + x_margin, bottom > height + y_margin
    return tuple(compress(_EDGES, is_crossed))
