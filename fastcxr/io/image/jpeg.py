"""Decodes standalone and embedded JPEG streams, raising on corrupt data that libjpeg would fill with grey."""

from __future__ import annotations

import re
import struct
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import imagecodecs
import numpy as np

from fastcxr.io.image.geometry import convert_density_to_aspect
from fastcxr.io.image.plain_jpeg import import_simplejpeg
from fastcxr.io.image.samples import Samples, parse_exif_orientation
from fastcxr.io.image.types import CorruptDataError, validate_image_size

if TYPE_CHECKING:
    from numpy.typing import NDArray

JPEG_LS, LOSSLESS = 0xF7, 0xC3
_FRAME_MARKERS = {*range(0xC0, 0xD0), JPEG_LS} - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_MARKERS = (0xC0, 0xC1)
_START_OF_SCAN = 0xDA
_END_OF_IMAGE = b"\xff\xd9"
_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}  # by component count
_SEGMENT_START = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_CORRUPTION_WARNING = re.compile(
    r"premature end|bad (huffman|arithmetic) code|instead of RST|before marker 0xd[0-7]", re.IGNORECASE
)
_EXTRANEOUS_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MAX_EXTRANEOUS_BYTES = 32  # encoders leave a few; more indicate that the decoder lost synchronization
_CMYK_BLOCK_BYTES = 2**18  # blocks of this size stay in the CPU cache between NumPy operations


class JpegHeader(NamedTuple):
    process: int  # the start-of-frame marker
    precision: int
    rows: int
    columns: int
    component_ids: bytes
    segments: list[bytes]  # without extraneous bytes between them
    scan_offset: int  # of the entropy-coded data

    @property
    def is_lossy(self) -> bool:
        if self.process == JPEG_LS:
            return self.segments[-1][-3] > 0  # the scan header's NEAR parameter
        return self.process != LOSSLESS

    def find_application_segment(self, identifier: bytes) -> bytes:
        """Return the payload of the first APPn segment that starts with `identifier`, or b"" if there is none."""
        for segment in self.segments:
            if _is_application_segment(segment) and segment.startswith(identifier, 4):
                return segment[4:]
        return b""


def _is_application_segment(segment: bytes) -> bool:
    return segment[1] >> 4 == 0xE


def read_header(data: bytes) -> JpegHeader:
    """Parse the segments of the JPEG or JPEG-LS stream `data`, up to the first scan."""
    frame, segments, offset = None, [], 2
    while match := _SEGMENT_START.search(data, offset):
        offset = match.start(2) + max(2, int.from_bytes(match[2]))
        segment = data[match.start() : offset]
        segments.append(segment)
        if segment[1] in _FRAME_MARKERS:
            frame = (segment[1], *struct.unpack_from(">BHH", segment, 4), segment[10::3])
        elif segment[1] == _START_OF_SCAN and frame:
            return JpegHeader._make((*frame, segments, offset))
    raise CorruptDataError("The JPEG frame header or start-of-scan marker is missing")


def decode_jpeg(data: bytes, as_grey: bool) -> Samples:
    """Return the samples of the JPEG file `data`. CMYK is always converted to grey, and RGB if `as_grey` is set."""
    header = read_header(data)
    validate_image_size(header.rows, header.columns)
    if len(header.component_ids) == 4:
        if header.precision != 8:
            raise NotImplementedError(f"CMYK JPEG requires a precision of 8 bits, got {header.precision}")
        cmyk = decode_stream(data, header, "CMYK")
        blocks = np.array_split(cmyk, 1 + cmyk.size // _CMYK_BLOCK_BYTES)
        values = np.concatenate([_convert_cmyk_to_grey(block) for block in blocks])
    else:
        values = decode_stream(data, header, "GRAY" if as_grey or len(header.component_ids) == 1 else "RGB")
    jfif = header.find_application_segment(b"JFIF\0")
    pixel_aspect = convert_density_to_aspect(int.from_bytes(jfif[8:10]), int.from_bytes(jfif[10:12]))
    orientation = parse_exif_orientation(header.find_application_segment(b"Exif"))
    return Samples(values, None, orientation, pixel_aspect=pixel_aspect, precision=header.precision)


def decode_stream(data: bytes, header: JpegHeader, colour_space: str | None) -> NDArray[Any]:
    """Decode `data` to an array of shape (rows, columns, channels), raising CorruptDataError if it is corrupt.

    `colour_space` is "GRAY", "RGB" or "CMYK", or None to return the components without conversion.
    """
    if (end := data.rfind(_END_OF_IMAGE, header.scan_offset)) < 0:
        raise CorruptDataError("The JPEG end-of-image marker is missing")
    if colour_space and header.precision == 8 and header.process != LOSSLESS:
        with suppress(ValueError):  # also raised for harmless warnings, and for uncommon chroma subsampling
            return _decode_with_simplejpeg(data, colour_space)
    validate_scan_data(data[: end + 2], header)
    input_space, output_space = None, colour_space
    if colour_space is None or header.process == LOSSLESS:
        input_space = output_space = _COLOUR_SPACES[len(header.component_ids)]
    return np.atleast_3d(imagecodecs.jpeg8_decode(data, colorspace=input_space, outcolorspace=output_space))


def validate_scan_data(data: bytes, header: JpegHeader) -> None:
    """Raise CorruptDataError if libjpeg cannot decode every pixel from the entropy-coded part of `data`.

    imagecodecs discards libjpeg's warnings. simplejpeg raises the first one, but supports only 8 bits. Entropy decoding
    does not depend on the precision, so simplejpeg receives the scans under an 8-bit header, from which the causes of
    other warnings are removed.
    """
    segments = [
        segment[:4] + b"\x08" + segment[5:] if segment[1] in _FRAME_MARKERS else segment
        for segment in header.segments
        if not _is_application_segment(segment)
    ]
    if header.process in _SEQUENTIAL_MARKERS:
        segments[-1] = segments[-1][:-3] + b"\0\x3f\0"  # select all coefficients; some encoders write zeros here
    # Decoding at 1/8 scale skips most of the inverse DCT.
    scale_options = {} if header.process == LOSSLESS else {"min_height": 1, "min_width": 1}
    stream = b"".join([b"\xff\xd8", *segments, data[header.scan_offset :]])
    try:
        _decode_with_simplejpeg(stream, _COLOUR_SPACES[len(header.component_ids)], **scale_options)
    except ValueError as error:
        extraneous_count = _count_extraneous_bytes(str(error), data, header)
        if extraneous_count > _MAX_EXTRANEOUS_BYTES or _CORRUPTION_WARNING.search(str(error)):
            raise CorruptDataError("The entropy-coded JPEG data is invalid") from error


def _count_extraneous_bytes(warning: str, data: bytes, header: JpegHeader) -> int:
    """Return the number of skipped bytes that libjpeg's `warning` reports, excluding padding at the end of `data`."""
    if not (match := _EXTRANEOUS_BYTES_WARNING.search(warning)):
        return 0
    byte_count, next_marker = int(match[1]), match[2]
    if next_marker != "d9":
        return byte_count
    end = data.find(_END_OF_IMAGE, header.scan_offset)
    return len(data[max(0, end - byte_count) : end].rstrip(b"\0\xff"))


def _decode_with_simplejpeg(data: bytes, colour_space: str, **options: int) -> NDArray[np.uint8]:
    """Decode the 8-bit stream `data`, raising ValueError on the first libjpeg warning."""
    return np.asarray(import_simplejpeg().decode_jpeg(data, colour_space, strict=True, **options))


def _convert_cmyk_to_grey(cmyk: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the luma of the inverted samples `cmyk`, with OpenCV's rounding, on which stored fingerprints depend."""
    black = cmyk[..., 3].astype(np.uint16)
    weighted_sum = np.full(black.shape, 2**13, np.uint32)
    for channel, weight in enumerate((4899, 9617, 1868)):
        weighted_sum += (black - ((255 - cmyk[..., channel]) * black >> 8)) * np.uint32(weight)
    return (weighted_sum >> 14).astype(np.uint8)[..., None]
