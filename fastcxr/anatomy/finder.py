"""Finds the lung outline in a frontal chest X-ray.

Coordinates are (x, y). The pixel in row r and column c covers c <= x < c + 1 and r <= y < r + 1.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr._utils.summary import Summary
from fastcxr.anatomy.cascade import MIN_SIDE_LENGTH, Cascade, load_cascade
from fastcxr.exceptions import ImageError
from fastcxr.io.image.geometry import compute_physical_shape
from fastcxr.io.image.types import DecodedImage, ReadOptions
from fastcxr.io.reader import decode_image
from fastcxr.io.sources import is_path
from fastcxr.kernels.internal import (
    GEOMETRY_AFFINE,
    GEOMETRY_CONFIDENCE,
    GEOMETRY_OUTLINE,
    PixelValueError,
    SourceImage,
    fill_polygons,
    has_valid_pixels,
    make_lung_geometry,
    make_source_image,
    measure_lungs,
    warp_affine,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

__all__ = [
    "CONFIDENCE_THRESHOLD",
    "DEFAULT_WEIGHTS",
    "Lungs",
    "fill_polygons",
    "find_lungs",
    "locate_lungs",
    "warp_affine",
]

DEFAULT_WEIGHTS = "lungs-1"  # the newest weights file; a released file never changes
CONFIDENCE_THRESHOLD = 0.5  # the minimum confidence for which `Lungs.sure` is True
# Above this aspect ratio, margins would distort the chest more than in any training image, so they are cropped.
_MAX_UNCROPPED_ASPECT_RATIO = 1.4
_MAX_MARGIN_RANGE = 0.02  # of the intensities in one row or column of a uniform margin
NON_FINITE_PIXELS_MESSAGE = f"The image {PixelValueError.reason}"


@dataclass(frozen=True, eq=False)
class Lungs:
    """The outline, alignment transform and confidence of the lungs in one image. The arrays are read-only.

    Attributes
    ----------
    outline : ndarray of shape (2, 32, 2)
        The patient's right lung, then the left, as (x, y) in pixels. Each runs from the apex down the chest wall to
        point 13, along the diaphragm to point 20, and up beside the spine. It may extend beyond a cropped image.
    affine : ndarray of shape (2, 3)
        Maps (x, y, 1) in the unit square of the aligned frame to pixels, so that the mean outline matches `outline`.
    confidence : float
        The probability that the image is an upright frontal chest with bright bones, and that `outline` fits it.
    shape : (rows, columns)
        The shape of the image.
    pixel_aspect : float
        A pixel's height divided by its width, as the file declares it. Multiply y by it for physical proportions.
    """

    outline: NDArray[np.float64] = field(repr=False)
    affine: NDArray[np.float64] = field(repr=False)
    confidence: float
    shape: tuple[int, int]
    pixel_aspect: float = field(default=1.0, repr=False)

    def __post_init__(self) -> None:
        self.outline.flags.writeable = self.affine.flags.writeable = False

    @classmethod
    def from_geometry(cls, geometry: NDArray[np.float64], image: DecodedImage) -> Lungs:
        """Convert a row of `compute_lung_geometries`, for this `image`."""
        outline, affine = geometry[GEOMETRY_OUTLINE].reshape(2, -1, 2), geometry[GEOMETRY_AFFINE].reshape(2, 3)
        height, width = image.pixels.shape
        return cls(outline, affine, geometry.item(GEOMETRY_CONFIDENCE), (height, width), image.pixel_aspect)

    def _repr_html_(self) -> str:
        fields = {
            "Confidence": f"{self.rounded_confidence:.3f} ({'sure' if self.sure else 'unsure'})",
            "Image shape": str(self.shape),
            "Box": f"{self.box}, as (left, top, right, bottom)",
        }
        return Summary("Lungs", fields).format_html()

    def plot(self, image: object = None) -> Figure:
        """Plot the outline of each lung.

        Parameters
        ----------
        image : array, or any source that `read_image` accepts, optional
            The image that was passed to `find_lungs`, to draw behind the outlines.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from fastcxr.anatomy.plots import plot_outlines

        outlines = dict(zip(("patient's right lung", "patient's left lung"), self.outline, strict=True))
        title = f"Confidence {self.rounded_confidence:.3f}"
        return plot_outlines(outlines, self.shape, self.pixel_aspect, image, title)

    def to_geometry(self) -> NDArray[np.float64]:
        """Return the fields as one array, which native features read."""
        return make_lung_geometry(self.outline, self.affine, self.confidence, self.shape, self.pixel_aspect)

    @property
    def sure(self) -> bool:
        """Whether `confidence` is at least 0.5."""
        return self.confidence >= CONFIDENCE_THRESHOLD

    @property
    def rounded_confidence(self) -> float:
        """`confidence` rounded down to three decimals, so that a value below the threshold stays below it."""
        return round_confidence(self.confidence)

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The bounding box (left, top, right, bottom), clipped to the image, for `image[top:bottom, left:right]`."""
        left, top, right, bottom = map(int, measure_lungs(self.to_geometry()).box)
        return left, top, right, bottom

    @cached_property
    def mask(self) -> NDArray[np.uint8]:
        """A label mask with the shape of the image: 1 in the patient's right lung, 2 in the left, and 0 elsewhere."""
        mask = fill_polygons(self.outline, self.shape)
        mask.flags.writeable = False
        return mask

    @property
    def frame_size(self) -> NDArray[np.float64]:
        """The physical width and height of the aligned frame, in pixel widths."""
        return measure_lungs(self.to_geometry()).frame_size

    @property
    def aligned_outline(self) -> NDArray[np.float64]:
        """The outline in the unit square of the aligned frame."""
        return measure_lungs(self.to_geometry()).aligned_outline


def find_lungs(image: Any, *, weights: str = DEFAULT_WEIGHTS, read_options: Mapping[str, Any] | None = None) -> Lungs:
    """Find the lungs in a frontal chest X-ray. An outline is returned for any image, so check `.sure`.

    Parameters
    ----------
    image : greyscale array of shape (rows, columns), or any source that `read_image` accepts
        Bones must be bright. The intensity range does not matter.
    weights : str
        The name of a packaged weights file.
    read_options : dict, optional
        Keyword arguments of `read_image`.

    Returns
    -------
    Lungs
        With `.mask`, `.outline`, `.box`, `.confidence` and `.sure`.

    Raises
    ------
    OSError, ImageError
        As for `read_image`, and if the image contains NaN or infinity.

    Notes
    -----
    Departures from the references: each stage has a small hidden layer instead of a linear map, and uses HoG or
    intensity profiles across the outline instead of SIFT.

    References
    ----------
    .. [1] Xiong X, De la Torre F. Supervised descent method and its applications to face alignment. Proc CVPR 2013.

    Examples
    --------
    >>> import fastcxr
    >>> lungs = fastcxr.find_lungs(fastcxr.draw_phantom())
    >>> lungs.sure, lungs.mask.shape
    (True, (400, 400))
    """
    decoded = decode_valid_image(image, read_options)
    return locate_lungs(decoded.pixels, weights, decoded.pixel_aspect)


def decode_valid_image(image: Any, read_options: Mapping[str, Any] | None) -> DecodedImage:
    """Decode the source `image` and validate its pixel values. An ImageError names the source."""
    try:
        decoded = decode_image(image, ReadOptions(**read_options or {}))
        validate_pixel_values(decoded.pixels)
    except ImageError as error:
        name = os.fsdecode(image) if is_path(image) else "Invalid image"
        raise ImageError(f"{name}: {error}") from error.__cause__
    return decoded


def validate_pixel_values(pixels: NDArray[Any]) -> None:
    """Raise ImageError for a value that the kernels reject, which `locate_lungs` reports only as a confidence of 0."""
    can_exceed_limit = pixels.dtype.kind == "f" or pixels.itemsize > 4
    if can_exceed_limit and not has_valid_pixels(pixels):
        raise ImageError(NON_FINITE_PIXELS_MESSAGE)


def locate_lungs(pixels: NDArray[Any], weights: str = DEFAULT_WEIGHTS, pixel_aspect: float = 1.0) -> Lungs:
    """Find the lungs in decoded `pixels`, on the calling thread. An unusable image gives a confidence of 0."""
    image = DecodedImage(pixels, 1, "array", pixel_aspect)
    [geometry] = compute_lung_geometries([image], [make_source_image(pixels, pixel_aspect)], weights)
    return Lungs.from_geometry(geometry, image)


def compute_lung_geometries(
    images: Sequence[DecodedImage], native_images: list[SourceImage], weights: str
) -> NDArray[np.float64]:
    """Return one row with the fields of `Lungs` for each of `images`, which `native_images` wrap."""
    cascade = load_cascade(weights)
    cropped_images, crop_boxes = crop_margins(images, native_images, cascade)
    geometries = cascade.finder.locate(cropped_images)
    restore_margins(geometries, images, crop_boxes)
    return geometries


def crop_margins(
    images: Sequence[DecodedImage], native_images: list[SourceImage], cascade: Cascade
) -> tuple[list[SourceImage], dict[int, list[int]]]:
    """Return `native_images` without the uniform margins of elongated ones, and the crop box of each of those."""
    crop_boxes = {index: box for index, image in enumerate(images) if (box := find_crop_box(image, cascade))}
    cropped_images = list(native_images)
    for index, (left, top, right, bottom) in crop_boxes.items():
        cropped_images[index] = make_source_image(images[index].pixels[top:bottom, left:right])
    return cropped_images, crop_boxes


def restore_margins(
    geometries: NDArray[np.float64], images: Sequence[DecodedImage], crop_boxes: Mapping[int, list[int]]
) -> None:
    """Translate the `geometries` of cropped images to the coordinates of the whole `images`, in place."""
    for index, (left, top, _, _) in crop_boxes.items():
        lungs = Lungs.from_geometry(geometries[index], images[index])
        outline, affine = np.add(lungs.outline, (left, top)), np.add(lungs.affine, [[0, 0, left], [0, 0, top]])
        geometries[index] = make_lung_geometry(outline, affine, lungs.confidence, lungs.shape, lungs.pixel_aspect)


def get_rounded_confidences(geometries: NDArray[np.float64]) -> list[float]:
    """Return `Lungs.rounded_confidence` for each row of `geometries`."""
    return list(map(round_confidence, geometries[:, GEOMETRY_CONFIDENCE].tolist()))


def round_confidence(confidence: float) -> float:
    return math.floor(1000 * confidence) / 1000


def find_crop_box(image: DecodedImage, cascade: Cascade) -> list[int] | None:
    """Return the box that excludes the uniform margins of an elongated `image`, such as a screenshot or a slide."""
    physical_shape = compute_physical_shape(image.pixels.shape, image.pixel_aspect)
    if max(physical_shape) <= _MAX_UNCROPPED_ASPECT_RATIO * min(physical_shape):
        return None
    try:
        downsampled = cascade.downsample_image(image.pixels)
    except PixelValueError:
        return None
    x, y = (np.flatnonzero(np.ptp(downsampled, axis=axis) > _MAX_MARGIN_RANGE) for axis in (0, 1))
    if not (x.size and y.size):
        return None
    downsampled_box = np.array([x[0], y[0], x[-1] + 1, y[-1] + 1])
    box = np.rint(downsampled_box * np.tile(image.pixels.shape[::-1], 2) / len(downsampled))
    return list(map(int, box)) if (box[2:] - box[:2]).min() >= MIN_SIDE_LENGTH else None
