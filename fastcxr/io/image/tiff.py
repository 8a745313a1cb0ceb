"""Decodes TIFF with tifffile, or with libtiff where that is faster or required."""

from __future__ import annotations

import io
import math
from typing import TYPE_CHECKING, Any

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC, PREDICTOR, TiffPage

from fastcxr.exceptions import ImageError
from fastcxr.io.image import jpeg
from fastcxr.io.image.geometry import convert_density_to_aspect
from fastcxr.io.image.samples import ORIENTATION_TAG, Samples
from fastcxr.io.image.types import CorruptDataError, validate_frame_count, validate_image_size
from fastcxr.kernels.internal import MAX_PIXELS

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_TILE_SAMPLES = 5 * MAX_PIXELS  # CMYK and alpha
_CHANNELS_BY_PHOTOMETRIC: dict[int, int] = {  # without alpha
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_LIBTIFF_PREDICTORS: dict[int, tuple[int, ...]] = {  # for the compressions that libtiff decodes faster than tifffile
    COMPRESSION.NONE: (PREDICTOR.NONE,),
    COMPRESSION.PACKBITS: (PREDICTOR.NONE,),
    COMPRESSION.LZW: (PREDICTOR.NONE, PREDICTOR.HORIZONTAL),
}
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
# Maps (photometric, samples per pixel) to the conventional JPEG component IDs and the output colour space.
_JPEG_LAYOUTS: dict[tuple[int, int], tuple[bytes, str]] = {
    (PHOTOMETRIC.MINISBLACK, 1): (b"\1", "GRAY"),
    (PHOTOMETRIC.RGB, 3): (b"RGB", "RGB"),
    (PHOTOMETRIC.YCBCR, 3): (b"\1\2\3", "RGB"),
}


def decode_tiff(data: bytes, bits: int | None) -> Samples:
    """Return the samples of the single image in the TIFF file `data`, ignoring thumbnails and transparency masks."""
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        all_pages = [page.aspage() for page in file.pages]
        pages = [page for page in all_pages if not (page.is_reduced or page.is_mask)] or all_pages[:1]
        page = pages[0]
        validate_image_size(page.imagelength, page.imagewidth)
        _validate_page(page, len(pages))
        return _decode_page(page, data, bits)._replace(pixel_aspect=_read_pixel_aspect(page))


def _validate_page(page: TiffPage, page_count: int) -> None:
    """Raise unless `page` is the only image in its file, and has a supported encoding and tile size."""
    has_real_samples = page.dtype is not None and page.dtype.kind != "c"
    has_codec = page.compression in tifffile.TIFF.DECOMPRESSORS
    if not (page.photometric in _CHANNELS_BY_PHOTOMETRIC and has_real_samples and has_codec):
        photometric, compression = (getattr(tag, "name", tag) for tag in (page.photometric, page.compression))
        raise ImageError(
            f"TIFF with photometric interpretation {photometric}, compression {compression} and sample type "
            f"{page.dtype or page.bitspersample} is not supported. Save the image as greyscale or RGB PNG."
        )
    # An image has at most one extra sample, alpha. More indicate a stack that is stored as the samples of one page.
    is_stack = page.samplesperpixel > _CHANNELS_BY_PHOTOMETRIC[page.photometric] + 1
    validate_frame_count(page_count * page.imagedepth * (page.samplesperpixel if is_stack else 1), "TIFF")
    if math.prod(page.chunks) > _MAX_TILE_SAMPLES:
        raise CorruptDataError(f"The tile shape {page.chunks} exceeds the limit of {_MAX_TILE_SAMPLES:,} samples")


def _read_pixel_aspect(page: TiffPage) -> float:
    match page.tags.valueof("XResolution"), page.tags.valueof("YResolution"):
        case (x_numerator, x_denominator), (y_numerator, y_denominator):
            return convert_density_to_aspect(x_numerator * y_denominator, y_numerator * x_denominator)
    return 1.0


def _is_predictor_applied(page: TiffPage) -> bool:
    """Return whether the writer applied the Predictor tag, which TIFF defines for neither raw data nor PackBits.

    With PackBits, tifffile applies it, and libtiff writes the tag but ignores it. Only tifffile puts the directory
    before the pixel data. The Software tag is unreliable, because Pillow copies it from the source file.
    """
    if page.compression == COMPRESSION.PACKBITS:
        return page.offset < page.dataoffsets[0]
    return page.compression != COMPRESSION.NONE


def _is_faster_in_libtiff(page: TiffPage) -> bool:
    supported_predictors = _LIBTIFF_PREDICTORS.get(page.compression, ())
    return page.predictor in supported_predictors and page.bitspersample in (8, 16) and not page.is_contiguous


def _decode_page(page: TiffPage, data: bytes, bits: int | None) -> Samples:
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=True))
    are_in_bounds = all(0 < offset < offset + size <= len(data) for offset, size in segments)
    if len(segments) < math.prod(page.chunked) or not are_in_bounds:  # tifffile would substitute zeros
        raise CorruptDataError(f"A strip or tile is missing, or lies outside the file's {len(data):,} bytes")
    if not _is_predictor_applied(page):
        page.predictor = PREDICTOR.NONE
    orientation = int(page.tags.valueof(ORIENTATION_TAG, 1))
    if page.compression == COMPRESSION.JPEG:
        streams = [_assemble_jpeg_stream(page, data[offset : offset + size]) for offset, size in segments]
        if colour_space := _find_jpeg_colour_space(page, [header for _, header in streams]):
            strips = [jpeg.decode_stream(stream, header, colour_space) for stream, header in streams]
            return Samples(np.concatenate(strips), None, orientation)
        for stream, header in streams:
            if len(header.component_ids) != 2:
                jpeg.validate_scan_data(stream, header)
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression not in _JPEG_COMPRESSIONS:
        # libtiff converts YCbCr with any subsampling. It also applies the mirroring of `orientation`, but not the
        # transposition, so mirror again to restore the stored layout.
        mirrored = Samples(imagecodecs.tiff_decode(data, page.index, asrgb=True), None, (orientation - 1) % 4 + 1)
        return mirrored.apply_orientation()._replace(orientation=orientation)
    if _is_faster_in_libtiff(page):
        planes = imagecodecs.tiff_decode(data, page.index).reshape(page.shaped)[:, 0]
    else:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    values = planes[0] if len(planes) == 1 else np.concatenate(list(planes), axis=-1)
    if page.photometric == PHOTOMETRIC.PALETTE:
        if (colormap := page.colormap) is None:
            raise CorruptDataError("The ColorMap tag of a palette image is missing")
        palette = colormap.T >> (8 if colormap.max() > 255 else 0)
        indices = values[..., :1].astype(f"u{values.itemsize}", copy=False)
        return Samples(indices, palette.astype(np.uint8), orientation)
    values = _scale_to_dtype_range(values, page.bitspersample, bits)
    if page.photometric == PHOTOMETRIC.SEPARATED:
        values = _convert_cmyk_to_rgb(values)
    return Samples(values, None, orientation, page.photometric == PHOTOMETRIC.MINISWHITE)


def _assemble_jpeg_stream(page: TiffPage, segment: bytes) -> tuple[bytes, jpeg.JpegHeader]:
    """Return the strip or tile `segment` with the shared JPEG tables of `page` prepended, and its header."""
    stream = page.jpegtables[:-2] + segment[2:] if page.jpegtables else segment
    header = jpeg.read_header(stream)
    validate_image_size(header.rows, header.columns)
    return stream, header


def _find_jpeg_colour_space(page: TiffPage, headers: list[jpeg.JpegHeader]) -> str | None:
    """Return the output colour space if `page` consists of self-describing 8-bit JPEG strips, or else None.

    Such strips can be validated and decoded in one pass.
    """
    heights = [min(page.rowsperstrip, page.imagelength - top) for top in range(0, page.imagelength, page.chunks[0])]
    layout = _JPEG_LAYOUTS.get((page.photometric, page.samplesperpixel))
    if not layout or page.is_tiled or page.bitspersample != 8 or [header.rows for header in headers] != heights:
        return None
    component_ids, colour_space = layout
    for header in headers:
        if (header.component_ids, header.columns, header.precision) != (component_ids, page.imagewidth, 8):
            return None
        # In libjpeg, these segments take precedence over the component IDs in determining the colour space.
        has_override = header.find_application_segment(b"Adobe") or (
            component_ids == b"RGB" and header.find_application_segment(b"JFIF")
        )
        if header.process == jpeg.LOSSLESS or has_override:
            return None
    return colour_space


def _scale_to_dtype_range(values: NDArray[Any], bit_depth: int | tuple[int, ...], bits: int | None) -> NDArray[Any]:
    """Scale unsigned `values` of `bit_depth` bits to 8 bits, or to 16 bits unless the option `bits` is set."""
    if values.dtype.kind in "bu" and isinstance(bit_depth, int):
        if bit_depth in (1, 2, 4):
            return values * np.uint8(255 // (2**bit_depth - 1))
        if bit_depth < 8:
            return (values.astype(np.uint16) * 255 // (2**bit_depth - 1)).astype(np.uint8)
        if 8 < bit_depth < 16 and bits is None:
            return values << (16 - bit_depth)
    return values


def _convert_cmyk_to_rgb(cmyk: NDArray[Any]) -> NDArray[Any]:
    """Convert `cmyk` to RGB of the same dtype, with libtiff's rounding."""
    if cmyk.dtype.kind != "u":
        return np.multiply(1 - cmyk[..., :3], 1 - cmyk[..., 3:4])
    inverted_black = ~cmyk[..., 3]
    product_dtype, white = f"u{2 * cmyk.itemsize}", np.iinfo(cmyk.dtype).max
    rgb = [np.multiply(~cmyk[..., channel], inverted_black, dtype=product_dtype) // white for channel in range(3)]
    return np.stack(rgb, axis=-1, dtype=cmyk.dtype, casting="unsafe")
