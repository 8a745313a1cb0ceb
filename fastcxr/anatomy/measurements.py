"""Measures the heart and the thorax in a frontal chest X-ray. Coordinates are as in finder.py."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr.anatomy.cascade import MIN_SIDE_LENGTH, load_cascade
from fastcxr.anatomy.finder import (
    CONFIDENCE_THRESHOLD,
    Lungs,
    decode_valid_image,
    fill_polygons,
    find_crop_box,
    round_confidence,
)
from fastcxr.anatomy.heart import CURVE_POINT_COUNT, DEFAULT_HEART_WEIGHTS, load_heart_finder
from fastcxr.anatomy.view import LUNG_WEIGHTS, locate_lungs_and_check_views
from fastcxr.exceptions import ParameterError
from fastcxr.io.image.types import DecodedImage
from fastcxr.io.image.view_check import ViewCheck
from fastcxr.kernels.internal import GEOMETRY_AFFINE, GEOMETRY_CONFIDENCE, GEOMETRY_OUTLINE, make_source_image

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

# How far an outline may extend beyond the image, before the widest part of its structure may be out of view.
_MAX_THORAX_OVERHANG = 0.005  # of its width, at each side
_MAX_HEART_OVERHANG = 0.2  # of its height, at the top or bottom


class MeasurementStatus(StrEnum):
    """Whether the widths were measured, or why they were withheld. Tables contain the values."""

    MEASURED = "measured"
    REJECTED_VIEW = "rejected_view"
    LOW_LUNG_CONFIDENCE = "low_lung_confidence"
    CUT_OFF = "cut_off"
    LOW_HEART_CONFIDENCE = "low_heart_confidence"


@dataclass(frozen=True, eq=False, repr=False)
class Anatomy:
    """The lungs, the heart and the cardiothoracic ratio of one image. The arrays are read-only.

    Unless `sure` is True, the ratio and the widths are NaN, and the lines are None.

    Attributes
    ----------
    lungs : Lungs
        As from `find_lungs`.
    view : ViewCheck
        As from `check_view`.
    heart_outline : ndarray of shape (32, 2)
        (x, y) in pixels, clockwise from the right of the image. Every image has one, so check `sure`.
    thorax_outline : ndarray of shape (32, 2)
        The inner chest wall on the left of the image from the apex to the costophrenic angle, then up the other wall.
    heart_confidence : float
        From 0 to 1, rounded down to three decimals: that both heart borders are visible and the outlines fit.
    status : MeasurementStatus
        "measured", or the first cause that applies: "rejected_view", "low_lung_confidence", "cut_off" (a chest wall or
        part of the heart is outside the image) or "low_heart_confidence". Each equals its string.
    pixel_spacing : float or None
        The width of a pixel in millimetres, if it is known.
    """

    lungs: Lungs
    view: ViewCheck
    heart_outline: NDArray[np.float64]
    thorax_outline: NDArray[np.float64]
    heart_confidence: float
    status: MeasurementStatus
    pixel_spacing: float | None

    def __post_init__(self) -> None:
        self.heart_outline.flags.writeable = self.thorax_outline.flags.writeable = False

    def __repr__(self) -> str:
        if not self.sure:
            return f"Anatomy(cardiothoracic_ratio=nan, status={self.status.value!r})"
        fields = [f"cardiothoracic_ratio={self.cardiothoracic_ratio:.3f}"]
        if self.pixel_spacing:
            fields += [f"heart_width_mm={self.heart_width_mm:.1f}", f"thoracic_width_mm={self.thoracic_width_mm:.1f}"]
        return f"Anatomy({', '.join(fields)}, heart_confidence={self.heart_confidence:.3f})"

    def plot(self, image: object = None) -> Figure:
        """Plot the outlines of the lungs and the heart, and the two measured lines.

        Parameters
        ----------
        image : array, or any source that `read_image` accepts, optional
            The image that was passed to `measure_anatomy`, to draw behind the outlines.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from fastcxr.anatomy.plots import plot_outlines

        outlines = {"right lung": self.lungs.outline[0], "left lung": self.lungs.outline[1]}
        if self.heart_line is None or self.thoracic_line is None:
            lines, title = [], f"Ratio withheld: {self.status.value}"
        else:
            outlines["heart"] = self.heart_outline
            lines, title = (
                [self.heart_line, self.thoracic_line],
                f"Cardiothoracic ratio {self.cardiothoracic_ratio:.2f}",
            )
        return plot_outlines(outlines, self.lungs.shape, self.lungs.pixel_aspect, image, title, lines)

    @property
    def sure(self) -> bool:  # released name
        """Whether `status` is "measured"."""
        return self.status is MeasurementStatus.MEASURED

    @property
    def cardiothoracic_ratio(self) -> float:
        """`heart_width` divided by `thoracic_width`."""
        return self.heart_width / self.thoracic_width

    @cached_property
    def heart_line(self) -> NDArray[np.float64] | None:
        """The two (x, y) ends of a horizontal line from the heart's leftmost point to its rightmost."""
        return _make_width_line(self.heart_outline) if self.sure else None

    @cached_property
    def thoracic_line(self) -> NDArray[np.float64] | None:
        """The two (x, y) ends of a horizontal line between the outermost points of the inner chest walls."""
        return _make_width_line(self.thorax_outline) if self.sure else None

    @property
    def heart_width(self) -> float:
        """The length of `heart_line` in pixels."""
        return _compute_line_length(self.heart_line)

    @property
    def thoracic_width(self) -> float:
        """The length of `thoracic_line` in pixels."""
        return _compute_line_length(self.thoracic_line)

    @property
    def heart_width_mm(self) -> float:
        """`heart_width` in millimetres, or NaN without `pixel_spacing`. Magnification is not corrected."""
        return self.heart_width * (self.pixel_spacing or math.nan)

    @property
    def thoracic_width_mm(self) -> float:
        """`thoracic_width` in millimetres, or NaN without `pixel_spacing`. Magnification is not corrected."""
        return self.thoracic_width * (self.pixel_spacing or math.nan)

    @cached_property
    def heart_mask(self) -> NDArray[np.bool_]:
        """A boolean mask with the shape of the image. It overlaps `lungs.mask`, which includes the lung behind it."""
        mask = fill_polygons(self.heart_outline[None], self.lungs.shape).view(np.bool_)
        mask.flags.writeable = False
        return mask


def _make_width_line(outline: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a horizontal line across the extent of `outline`, at the mean height of its two outermost points."""
    x, y = outline.T.tolist()
    left, right = min(x), max(x)
    height = (y[x.index(left)] + y[x.index(right)]) / 2
    line = np.array([[left, height], [right, height]])
    line.flags.writeable = False
    return line


def _compute_line_length(line: NDArray[np.float64] | None) -> float:
    return math.nan if line is None else line.item(1, 0) - line.item(0, 0)


class DownsampledImage(NamedTuple):
    """The input of both cascades. Its point p is at `p * scale + offset` in the original image."""

    pixels: NDArray[np.float32]
    scale: NDArray[np.float64]
    offset: NDArray[np.float64]


def downsample_chest(image: DecodedImage, resized: NDArray[np.float32] | None = None) -> DownsampledImage:
    """Return what the lung finder reads of `image`. `resized` is the whole image at that size, if it is available."""
    cascade, (height, width) = load_cascade(LUNG_WEIGHTS), image.pixels.shape
    crop_box = find_crop_box(image, cascade)
    left, top, right, bottom = crop_box or (0, 0, width, height)
    if crop_box or resized is None:
        resized = cascade.downsample_image(image.pixels[top:bottom, left:right])
    scale = np.array([(right - left) / cascade.side_length, (bottom - top) / cascade.side_length])
    return DownsampledImage(resized, scale, np.array([left, top], np.float64))


def measure_anatomy(
    image: Any,
    *,
    pixel_spacing: float | None = None,
    weights: str = DEFAULT_HEART_WEIGHTS,
    read_options: Mapping[str, Any] | None = None,
) -> Anatomy:
    """Find the lungs and the heart in a frontal chest X-ray, and measure the cardiothoracic ratio.

    The ratio is the horizontal extent of the heart divided by that of the inner chest walls. It is withheld, as NaN,
    if the view is rejected, a confidence is low, or the frame cuts off a chest wall or the heart.

    Parameters
    ----------
    image : greyscale array of shape (rows, columns), or any source that `read_image` accepts
        Bones must be bright. The intensity range does not matter.
    pixel_spacing : float, optional
        The width of a pixel in millimetres. By default it is read from the file, if the file declares one.
    weights : str
        The name of a packaged weights file for the heart.
    read_options : dict, optional
        Keyword arguments of `read_image`.

    Returns
    -------
    Anatomy
        With `.lungs`, `.heart_mask`, `.cardiothoracic_ratio`, `.heart_line`, `.thoracic_line`, `.heart_width_mm`,
        `.thoracic_width_mm`, `.sure` and `.status`.

    Raises
    ------
    OSError, ImageError
        As for `find_lungs`.
    ParameterError
        If `pixel_spacing` is not a positive number, or `weights` is unknown.

    Examples
    --------
    >>> import fastcxr
    >>> anatomy = fastcxr.measure_anatomy(fastcxr.draw_phantom())
    >>> anatomy.sure, anatomy.heart_mask.shape
    (True, (400, 400))
    >>> fastcxr.measure_anatomy(fastcxr.draw_phantom()[::-1])
    Anatomy(cardiothoracic_ratio=nan, status='rejected_view')
    """
    if pixel_spacing is not None and not _is_positive_number(pixel_spacing):
        raise ParameterError(
            f"pixel_spacing must be one positive number, the width of a pixel in millimetres, not {pixel_spacing!r}."
        )
    decoded = decode_valid_image(image, read_options)
    downsampled = downsample_chest(decoded)
    lungs, view = _locate_lungs(decoded, downsampled)
    file_spacing = decoded.spacing.width if decoded.spacing else None
    return measure_heart(
        downsampled, lungs, view, float(pixel_spacing) if pixel_spacing else file_spacing, str(weights)
    )


def _is_positive_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _locate_lungs(image: DecodedImage, downsampled: DownsampledImage) -> tuple[Lungs, ViewCheck]:
    """Return the results of `find_lungs` and `check_view`, without resizing the full `image` a second time."""
    if min(image.pixels.shape) < MIN_SIDE_LENGTH:  # `downsampled` would conceal that the image is too small
        [geometry], [view] = locate_lungs_and_check_views([image], [make_source_image(image.pixels)])
        return Lungs.from_geometry(geometry, image), view
    pixels, scale, offset = downsampled
    small_image = image._replace(pixels=pixels, pixel_aspect=1.0)  # square, so that no margin is cropped again
    native_image = make_source_image(pixels, image.pixel_aspect * scale.item(1) / scale.item(0))
    [geometry], [view] = locate_lungs_and_check_views([small_image], [native_image])
    outline = geometry[GEOMETRY_OUTLINE].reshape(2, -1, 2) * scale + offset
    affine = geometry[GEOMETRY_AFFINE].reshape(2, 3) * scale[:, None]
    affine[:, 2] += offset
    height, width = image.pixels.shape
    return Lungs(outline, affine, geometry.item(GEOMETRY_CONFIDENCE), (height, width), image.pixel_aspect), view


def measure_heart(
    downsampled: DownsampledImage, lungs: Lungs, view: ViewCheck, pixel_spacing: float | None, weights: str
) -> Anatomy:
    """Return the anatomy of an image whose `lungs` and `view` are known."""
    pixels, scale, offset = downsampled
    lung_points = (lungs.outline.reshape(-1, 2) - offset) / scale
    outline, confidence = load_heart_finder(weights).locate(pixels, lung_points, view.mirrored)
    if not (view.accepted and lungs.sure):
        status = MeasurementStatus.LOW_LUNG_CONFIDENCE if view.accepted else MeasurementStatus.REJECTED_VIEW
        confidence = 0.0  # it was fitted only on accepted images
    elif "left" in view.cut_off or "right" in view.cut_off or _is_cut_off(outline, len(pixels)):
        status = MeasurementStatus.CUT_OFF
    elif confidence < CONFIDENCE_THRESHOLD:
        status = MeasurementStatus.LOW_HEART_CONFIDENCE
    else:
        status = MeasurementStatus.MEASURED
    heart_outline, thorax_outline = (outline * scale + offset).reshape(2, -1, 2)
    return Anatomy(lungs, view, heart_outline, thorax_outline, round_confidence(confidence), status, pixel_spacing)


def _is_cut_off(outline: NDArray[np.float64], side_length: int) -> bool:
    """Return whether a chest wall or much of the heart is outside a square image of this `side_length`."""
    wall_x, heart_y = outline[CURVE_POINT_COUNT:, 0].tolist(), outline[:CURVE_POINT_COUNT, 1].tolist()
    for values, max_overhang in ((wall_x, _MAX_THORAX_OVERHANG), (heart_y, _MAX_HEART_OVERHANG)):
        low, high = min(values), max(values)
        if max(-low, high - side_length) > max_overhang * (high - low):
            return True
    return False
