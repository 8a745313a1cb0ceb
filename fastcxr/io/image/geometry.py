"""The orientation of an image, as an EXIF code from 1 to 8, and the size of its pixels."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SQUARE_TOLERANCE = 0.01  # writers round the two spacings separately
_MAX_PIXEL_ASPECT = 10  # a larger ratio is a placeholder or an error


class PixelSpacing(NamedTuple):
    """The size of a pixel in millimetres."""

    height: float  # the distance between adjacent rows
    width: float


def make_pixel_spacing(height: float, width: float) -> PixelSpacing | None:
    """Return the spacing, or None if the values are implausible."""
    return PixelSpacing(height, width) if compute_pixel_aspect(height, width) else None


def orient_spacing(spacing: PixelSpacing | None, orientation: int) -> PixelSpacing | None:
    """Return the `spacing` of the stored pixels after `apply_orientation`."""
    return PixelSpacing(spacing.width, spacing.height) if spacing and is_transposed(orientation) else spacing


def is_transposed(orientation: int) -> bool:
    return orientation in (5, 6, 7, 8)


def is_flipped_by_itk(image_format: str, orientation: int) -> bool:
    """Return whether ITK applies `orientation` to a raster file. It does so only for a TIFF stored bottom row first."""
    return image_format == "TIFF" and orientation == 4


def apply_orientation(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return an upright view of the stored `values`. An invalid `orientation` is ignored."""
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return (values.swapaxes(0, 1) if is_transposed(orientation) else values)[::row_step, ::column_step]


def revert_orientation(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return a view of the upright `values` in the stored layout. Only quarter turns are not self-inverse."""
    return apply_orientation(values, {6: 8, 8: 6}.get(orientation, orientation))


def compute_pixel_aspect(pixel_height: float, pixel_width: float) -> float | None:
    """Return `pixel_height / pixel_width`, or None if the values are implausible."""
    if not (0 < pixel_height < math.inf and 0 < pixel_width < math.inf):
        return None
    pixel_aspect = pixel_height / pixel_width
    if not 1 / _MAX_PIXEL_ASPECT <= pixel_aspect <= _MAX_PIXEL_ASPECT:
        return None
    return 1.0 if abs(pixel_aspect - 1) <= _SQUARE_TOLERANCE else pixel_aspect


def convert_density_to_aspect(x_density: float, y_density: float) -> float:
    """Return the pixel aspect ratio for densities in pixels per unit length, or 1 if they are implausible."""
    return compute_pixel_aspect(float(x_density), float(y_density)) or 1.0


def compute_physical_shape(shape: tuple[int, ...], pixel_aspect: float) -> tuple[float, float]:
    """Return the height and width in square pixels of the same area."""
    scale = math.sqrt(pixel_aspect)
    return shape[0] * scale, shape[1] / scale
