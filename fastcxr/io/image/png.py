"""Decodes PNG without holding the GIL: kernels inflate and reverse the row filters, and zlib-ng computes checksums."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

import numpy as np
from zlib_ng import zlib_ng

from fastcxr.exceptions import ImageError
from fastcxr.io.image.geometry import convert_density_to_aspect
from fastcxr.io.image.samples import Samples, parse_exif_orientation
from fastcxr.io.image.types import CorruptDataError, validate_image_size
from fastcxr.io.sources import MAX_DEFLATE_RATIO
from fastcxr.kernels.internal import PngChunks, inflate_scanlines, unfilter_rows

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CHANNELS_BY_COLOUR_TYPE = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_PALETTE_COLOUR_TYPE = 3
_MAX_WIDTH = 1_000_000  # as in libpng; the kernel allocates a buffer of 64 rows for an image of any height
# For each pass of an interlaced image: first row, first column, row step and column step.
_ADAM7_PASSES = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
_SIGNATURE_BYTES = 8


def decode_png(data: bytes, as_grey: bool) -> Samples:
    """Return the samples of the PNG file `data`. With `as_grey`, colour may already be converted to one channel."""
    chunk_type, columns, rows, bit_depth, colour_type, methods, interlace = struct.unpack_from(">4sIIBBHB", data, 12)
    is_known_encoding = colour_type in _CHANNELS_BY_COLOUR_TYPE and not methods and interlace <= 1
    if chunk_type != b"IHDR" or not is_known_encoding or not rows or not columns:
        raise CorruptDataError("The IHDR chunk is missing or invalid")
    validate_image_size(rows, columns)
    if columns > _MAX_WIDTH:
        raise ImageError(f"The width of {columns:,} pixels exceeds the limit of {_MAX_WIDTH:,}. Downscale the image.")
    chunks = _read_chunks(data)
    metadata = chunks.metadata
    if b"acTL" in metadata:
        raise ImageError("The PNG file is an animation, but one frame is required. Save the frame as a separate file.")
    orientation = parse_exif_orientation(metadata[b"eXIf"]) if b"eXIf" in metadata else 1
    if bit_depth < 8:
        from fastcxr.io.image.pillow import extract_samples, open_image

        return extract_samples(open_image(data, "PNG"))._replace(orientation=orientation)
    shape = rows, columns, _CHANNELS_BY_COLOUR_TYPE[colour_type]
    values = _decode_pixels(chunks, shape, bit_depth, interlace, as_grey)
    palette = _parse_palette(metadata) if colour_type == _PALETTE_COLOUR_TYPE else None
    densities = metadata.get(b"pHYs", b"")
    pixel_aspect = convert_density_to_aspect(int.from_bytes(densities[:4]), int.from_bytes(densities[4:8]))
    return Samples(values, palette, orientation, pixel_aspect=pixel_aspect)


def _decode_pixels(
    chunks: PngChunks, shape: tuple[int, int, int], bit_depth: int, is_interlaced: bool, as_grey: bool
) -> NDArray[Any]:
    rows, columns, channels = shape
    pixel_bytes = channels * bit_depth // 8
    if not is_interlaced:  # each scanline starts with one byte for its filter type
        return unfilter_rows(_read_scanlines(chunks, rows * (1 + columns * pixel_bytes)), shape, bit_depth, as_grey)
    values = np.empty((rows, columns, 1 if as_grey else channels), f"u{bit_depth // 8}")
    views = (values[row::row_step, column::column_step] for row, column, row_step, column_step in _ADAM7_PASSES)
    subimages = [view for view in views if view.size]
    end_offsets = np.cumsum([len(subimage) * (1 + subimage.shape[1] * pixel_bytes) for subimage in subimages])
    scanlines_by_pass = np.split(_read_scanlines(chunks, end_offsets[-1]), end_offsets[:-1])
    for subimage, scanlines in zip(subimages, scanlines_by_pass, strict=True):
        subimage[...] = unfilter_rows(scanlines, (len(subimage), subimage.shape[1], channels), bit_depth, as_grey)
    return values


def _read_scanlines(chunks: PngChunks, size: int) -> NDArray[np.uint8]:
    """Inflate the IDAT chunks to exactly `size` bytes, and verify their Adler-32 checksum."""
    inflated = inflate_scanlines(chunks, size) if size <= MAX_DEFLATE_RATIO * chunks.stream_size else None
    if inflated is None:
        raise CorruptDataError(f"The IDAT chunks do not inflate to the {size:,} bytes that the header requires")
    scanlines, expected_checksum = inflated
    if zlib_ng.adler32(scanlines.data) != expected_checksum:
        raise CorruptDataError("The Adler-32 checksum of the IDAT chunks does not match their inflated data")
    return scanlines


def _parse_palette(metadata: dict[bytes, bytes]) -> NDArray[np.uint8]:
    colours = np.frombuffer(metadata[b"PLTE"], np.uint8).reshape(-1, 3)
    alphas = metadata.get(b"tRNS", b"").ljust(len(colours), b"\xff")
    return np.column_stack([colours, np.frombuffer(alphas, np.uint8, len(colours))])


def _read_chunks(data: bytes) -> PngChunks:
    """Return the chunks of `data`, after verifying the CRC of each."""
    chunks = PngChunks(data)
    if chunks.end > len(data):
        raise CorruptDataError(f"A chunk ends at byte {chunks.end:,}, but the file has {len(data):,} bytes")
    if zlib_ng.crc32(memoryview(data)[_SIGNATURE_BYTES : chunks.end]) != chunks.expected_crc:
        raise CorruptDataError("The CRC-32 of a chunk does not match its data")
    return chunks
