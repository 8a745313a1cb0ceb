"""Unpacks the pixel data of one DICOM frame, validating a compressed stream against the header before decoding it."""

from __future__ import annotations

import math
import struct
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import imagecodecs
import numpy as np
from pydicom import Dataset, encaps, uid
from pydicom.pixels import convert_color_space, pixel_array
from pydicom.pixels.utils import get_expected_length

from fastcxr.exceptions import ImageError
from fastcxr.io.dicom.value_range import DecodedStream, resolve_value_range
from fastcxr.io.image import jpeg
from fastcxr.io.image.types import CorruptDataError
from fastcxr.kernels.threads import resolve_thread_count

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The key is (is_implicit_vr, is_little_endian).
_SYNTAX_BY_ENCODING: dict[tuple[bool | None, bool | None], uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_COMPRESSED_SYNTAXES = {
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
    *(f"1.2.840.10008.1.2.4.{process}" for process in (53, 55)),  # retired: progressive JPEG
    uid.RLELossless,
}
_J2K_SIGNATURE = b"\xff\x4f\xff\x51"
_MAX_PADDING_BYTES = 512  # some writers pad to a disk block
_EXTRA_FRAMES_MESSAGE = "PixelData contains more frames than NumberOfFrames=1. Export one frame as a separate file."


class PixelCells(NamedTuple):
    """The pixel cells of a frame (PS3.5 8.1.1), which may contain other bits besides the stored value."""

    codes: NDArray[Any]  # uint8 or uint16; (rows, columns), or (rows, columns, 3) for RGB
    precision: int  # the number of low bits that were encoded


def unpack_cells(dataset: Dataset) -> PixelCells:
    """Return the decompressed PixelData of `dataset` in native byte order, with YBR converted to RGB."""
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = _SYNTAX_BY_ENCODING[dataset.original_encoding]
    syntax = dataset.file_meta.TransferSyntaxUID
    was_lossy = dataset.get("LossyImageCompression") == "01"
    if syntax in uid.UncompressedTransferSyntaxes:
        _strip_padding(dataset)
        stream = DecodedStream(_read_uncompressed_pixels(dataset), dataset.BitsAllocated)
    elif syntax in _COMPRESSED_SYNTAXES:
        stream = _decompress_stream(dataset, b"".join(_read_fragments(dataset)), was_lossy)
    else:
        raise ImageError(f"The DICOM transfer syntax {syntax.name} is not supported. Export the file uncompressed.")
    if stream.values.shape != _get_frame_shape(dataset):
        raise ImageError(_EXTRA_FRAMES_MESSAGE)
    stream = stream._replace(values=np.ascontiguousarray(stream.values, stream.values.dtype.newbyteorder("=")))
    # Uncompressed and RLE data declare no precision, but may contain the overshoot of an earlier lossy compression.
    if was_lossy or (syntax in _COMPRESSED_SYNTAXES and syntax != uid.RLELossless):
        stream = resolve_value_range(dataset, stream)
    values = stream.values
    if stream.is_ybr:
        values = convert_color_space(values, "YBR_FULL", "RGB") if values.itemsize == 1 else values[..., [0, 0, 0]]
    codes = np.ascontiguousarray(values).view(f"u{values.itemsize}")
    return PixelCells(codes, min(stream.precision, 8 * codes.itemsize))


def _strip_padding(dataset: Dataset) -> None:
    """Truncate the PixelData of `dataset` to its expected size, or raise CorruptDataError if the excess is not padding.

    An excess can mean that Columns or BitsAllocated is too small, which would shear the image.
    """
    expected_size, actual_size = get_expected_length(dataset), len(dataset.PixelData)
    excess_size = actual_size - expected_size
    is_padding = excess_size <= _MAX_PADDING_BYTES and len(set(dataset.PixelData[expected_size:])) <= 1
    if excess_size >= expected_size // dataset.Columns and not is_padding:
        raise CorruptDataError(
            f"PixelData has {actual_size:,} bytes, but Rows={dataset.Rows}, Columns={dataset.Columns} and "
            f"BitsAllocated={dataset.BitsAllocated} require {expected_size:,}"
        )
    even_size = expected_size + expected_size % 2
    if actual_size > even_size:
        dataset.PixelData = dataset.PixelData[:even_size]


def _read_uncompressed_pixels(dataset: Dataset) -> NDArray[Any]:
    """Return PixelData as an array. Common layouts bypass pydicom, whose setup takes longer than a small image."""
    layout = dataset.PhotometricInterpretation, dataset.SamplesPerPixel, dataset.get("PlanarConfiguration") or 0
    is_common_layout = layout in (("MONOCHROME1", 1, 0), ("MONOCHROME2", 1, 0), ("RGB", 3, 0))
    if not (is_common_layout and dataset.file_meta.TransferSyntaxUID.is_little_endian):
        return pixel_array(dataset, correct_unused_bits=False)
    shape, cell_bytes = _get_frame_shape(dataset), dataset.BitsAllocated // 8
    expected_size, actual_size = math.prod(shape) * cell_bytes, len(dataset.PixelData)
    if not 0 < expected_size <= actual_size:
        raise CorruptDataError(f"PixelData has {actual_size:,} bytes, but the header requires {expected_size:,}")
    return np.ndarray(shape, f"<u{cell_bytes}", dataset.PixelData)


def _get_frame_shape(dataset: Dataset) -> tuple[int, ...]:
    return (dataset.Rows, dataset.Columns, 3) if dataset.SamplesPerPixel > 1 else (dataset.Rows, dataset.Columns)


def _read_fragments(dataset: Dataset) -> list[bytes]:
    """Return the fragments of the encapsulated PixelData, or raise ImageError if they contain several frames."""
    offset_table, *fragments = encaps.generate_fragments(dataset.PixelData)
    stream_count = sum(fragment.startswith((b"\xff\xd8\xff", _J2K_SIGNATURE)) for fragment in fragments)
    if len(offset_table) > 4 or stream_count > 1:
        raise ImageError(_EXTRA_FRAMES_MESSAGE)
    return fragments


def _decompress_stream(dataset: Dataset, stream: bytes, was_lossy: bool) -> DecodedStream:
    """Decode `stream` with the codec that its signature indicates, as writers often declare the wrong syntax."""
    is_ybr = dataset.PhotometricInterpretation.startswith("YBR_FULL")
    if dataset.file_meta.TransferSyntaxUID == uid.RLELossless:
        return DecodedStream(_decode_rle(dataset, stream), dataset.BitsAllocated, is_ybr)
    if not stream.startswith(b"\xff\xd8"):
        values, precision = _decode_j2k(dataset, stream)
        return DecodedStream(values, precision, is_ybr, was_lossy or _is_irreversible(stream), declares_sign=True)
    header = jpeg.read_header(stream)
    _validate_stream_header(dataset, header.rows, header.columns, len(header.component_ids), header.precision)
    is_lossy = was_lossy or header.is_lossy
    if header.process == jpeg.JPEG_LS:
        return DecodedStream(imagecodecs.jpegls_decode(stream), header.precision, is_ybr, is_lossy)
    if len(header.component_ids) == 1:
        return DecodedStream(jpeg.decode_stream(stream, header, "GRAY")[..., 0], header.precision, False, is_lossy)
    is_jfif = header.process != jpeg.LOSSLESS and bool(header.find_application_segment(b"JFIF"))  # implies YCbCr
    is_ybr = (is_ybr or is_jfif) and header.component_ids.upper() != b"RGB"
    return DecodedStream(jpeg.decode_stream(stream, header, None), header.precision, is_ybr, is_lossy)


def _is_irreversible(stream: bytes) -> bool:
    """Return whether the COD segment of a valid JPEG 2000 `stream` selects the lossy 9-7 wavelet."""
    offset = stream.index(_J2K_SIGNATURE) + 2
    while offset < len(stream) and not stream.startswith(b"\xff\x52", offset):
        offset += 2 + int.from_bytes(stream[offset + 2 : offset + 4])
    return stream[offset + 13 : offset + 14] == b"\0"


def _decode_rle(dataset: Dataset, stream: bytes) -> NDArray[Any]:
    channels, cell_bytes = dataset.SamplesPerPixel, dataset.BitsAllocated // 8
    segment_count, *offsets = struct.unpack_from("<16I", stream)
    if segment_count != channels * cell_bytes:
        raise CorruptDataError(
            f"The RLE stream has {segment_count:,} segments, but SamplesPerPixel={channels} and "
            f"BitsAllocated={dataset.BitsAllocated} require {channels * cell_bytes}"
        )
    pixel_count = dataset.Rows * dataset.Columns
    # Each segment contains one byte of one sample of every pixel, most significant byte first (PS3.5 G.2).
    values = np.zeros((pixel_count, channels), f"u{cell_bytes}")
    for index, (start, stop) in enumerate(pairwise([*offsets[:segment_count], len(stream)])):
        plane = np.frombuffer(imagecodecs.packbits_decode(stream[start:stop], out=pixel_count + 2), np.uint8)
        if not pixel_count <= len(plane) <= pixel_count + 1:
            raise CorruptDataError(
                f"RLE segment {index} decodes to {len(plane):,} bytes, but the header declares {pixel_count:,} pixels"
            )
        values.view(np.uint8)[:, index ^ (cell_bytes - 1)] = plane[:pixel_count]
    return values.reshape(_get_frame_shape(dataset))


def _decode_j2k(dataset: Dataset, stream: bytes) -> tuple[NDArray[Any], int]:
    """Return the values and the precision in bits of the JPEG 2000 `stream`."""
    start = stream.index(_J2K_SIGNATURE)  # some writers wrap the stream in a JP2 container
    right, bottom, left, top, component_count, depth_field = struct.unpack_from(">4I16xHB", stream, start + 8)
    precision = (depth_field & 0x7F) + 1
    _validate_stream_header(dataset, bottom - top, right - left, component_count, precision)
    if stream.rfind(b"\xff\xd9", max(start, len(stream) - 256)) < 0:
        raise CorruptDataError("The JPEG 2000 end-of-codestream marker is missing")
    return imagecodecs.jpeg2k_decode(stream, planar=False, numthreads=resolve_thread_count(None)), precision


def _validate_stream_header(dataset: Dataset, rows: int, columns: int, component_count: int, precision: int) -> None:
    """Raise CorruptDataError if the shape or `precision` of a compressed stream contradicts `dataset`."""
    if (rows, columns, component_count) != (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel):
        raise CorruptDataError(
            f"The compressed stream has shape {rows:,} × {columns:,} × {component_count}, but the header declares "
            f"{dataset.Rows:,} × {dataset.Columns:,} × {dataset.SamplesPerPixel}"
        )
    # Encoders often encode all allocated bits, or only those that the image uses.
    if precision > dataset.BitsAllocated or precision <= 8 < dataset.BitsStored:
        raise CorruptDataError(
            f"The compressed stream has a precision of {precision} bits, but the header declares "
            f"BitsStored={dataset.BitsStored} and BitsAllocated={dataset.BitsAllocated}"
        )
