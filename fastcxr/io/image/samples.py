"""The stored samples of a PNG, JPEG, TIFF, BMP or WebP file, before conversion to a greyscale image or a mask."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import ImageError
from fastcxr.io.image import geometry
from fastcxr.io.image.types import DecodedImage
from fastcxr.kernels.internal import apply_lookup_table, to_grey

if TYPE_CHECKING:
    from numpy.typing import NDArray

ORIENTATION_TAG = 274
_EXIF_ENTRY_BYTES = 12
_EXIF_LONG_TYPE = 4


class Samples(NamedTuple):
    """Stored sample values, with the metadata needed to display them."""

    values: NDArray[Any]  # (rows, columns, channels): grey or RGB, then optional alpha
    palette: NDArray[Any] | None = None  # (entries, 3 or 4), indexed by the first channel
    orientation: int = 1  # EXIF code
    zero_is_white: bool = False
    pixel_aspect: float = 1.0  # a stored pixel's height divided by its width
    precision: int | None = None  # bits per sample, if the file declares fewer than the dtype has
    spacing: geometry.PixelSpacing | None = None  # of the stored pixels

    def apply_orientation(self) -> Samples:
        """Return the samples with `values` rotated or mirrored as `orientation` specifies."""
        values = geometry.apply_orientation(self.values, self.orientation)
        spacing = geometry.orient_spacing(self.spacing, self.orientation)
        return self._replace(values=values, orientation=1, spacing=spacing)

    def pad_palette(self) -> NDArray[Any]:
        """Return `palette`, padded with black to one entry for each possible value of the dtype of `values`."""
        assert self.palette is not None
        colours = np.zeros((256**self.values.itemsize, self.palette.shape[1]), self.palette.dtype)
        colours[: len(self.palette)] = self.palette[: len(colours)]
        return colours

    def to_grey(self) -> NDArray[Any]:
        """Return the unscaled grey values, of shape (rows, columns), in the stored layout."""
        pixels = to_grey(self.values)
        return pixels if self.palette is None else apply_lookup_table(pixels, to_grey(self.pad_palette()[None])[0])

    def to_image(self, image_format: str, bits: int | None, use_orientation: bool) -> DecodedImage:
        """Convert the samples to a greyscale image. `bits` limits the bit depth of unsigned integers."""
        pixels = self.to_grey()
        image = _scale_pixels(pixels, image_format, bits, self.precision or 8 * pixels.itemsize)
        image = image.apply_geometry(self.orientation if use_orientation else 1, self.pixel_aspect, self.spacing)
        return image._replace(pixels=image.white - image.pixels) if self.zero_is_white else image


def _scale_pixels(pixels: NDArray[Any], image_format: str, bits: int | None, precision: int) -> DecodedImage:
    """Return `pixels` with the white level of their bit depth, or min-max scaled if their dtype implies none."""
    if pixels.dtype in (np.uint8, np.uint16):
        bit_depth = min(bits or precision, precision)
        if bit_depth < precision and pixels.max() >= 2**bit_depth:
            raise ImageError(
                f"The pixel value {pixels.max()} exceeds the maximum of {2**bit_depth - 1} for "
                f"{format_parameter('bits', bits)}. Increase {format_parameter('bits')}."
            )
        return DecodedImage(pixels, 2**bit_depth - 1, f"{image_format}, {bit_depth} bits")
    # Floats, signed integers and integers of more than 16 bits have no implied white level.
    minimum, maximum = float(pixels.min()), float(pixels.max())
    if not np.isfinite(maximum - minimum):
        raise ImageError("The image contains NaN or infinity. Replace those values, or exclude the image.")
    if pixels.dtype.kind == "f" and minimum >= 0 and maximum <= 1:
        return DecodedImage(pixels.astype(np.float32, copy=False), 1, f"{image_format}, {pixels.dtype}")
    scaled = ((pixels.astype(np.float64) - minimum) / (maximum - minimum or 1)).astype(np.float32)
    return DecodedImage(scaled, 1, f"{image_format}, {pixels.dtype}, scaled by its own range")


def parse_exif_orientation(exif: bytes) -> int:
    """Return the Orientation tag in the first directory of `exif`, or 1 if it is absent.

    Pillow's parser warns about unrelated malformed tags, and importing it takes longer than decoding an image.
    """
    exif = exif.removeprefix(b"Exif\0\0")
    byte_order: Literal["little", "big"] = "little" if exif.startswith(b"II") else "big"

    def read_integer(offset: int, size: int) -> int:
        return int.from_bytes(exif[offset : offset + size], byte_order)

    directory_offset = read_integer(4, 4)
    start = directory_offset + 2
    stop = min(len(exif), start + _EXIF_ENTRY_BYTES * read_integer(directory_offset, 2))
    for entry_offset in range(start, stop, _EXIF_ENTRY_BYTES):
        if read_integer(entry_offset, 2) == ORIENTATION_TAG:
            value_size = 4 if read_integer(entry_offset + 2, 2) == _EXIF_LONG_TYPE else 2
            return read_integer(entry_offset + 8, value_size)
    return 1
