"""Reads MetaImage: lines of `key = value`, of which ElementDataFile is the last, then raw or zlib data."""

from __future__ import annotations

import io
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.io.image.types import CorruptDataError
from fastcxr.io.volume.header import VolumeGeometry, pad_directions
from fastcxr.io.volume.payload import MAX_HEADER_BYTES, decompress_payload, parse_values, read_detached_file

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DTYPES = {"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8", "FLOAT": "f4", "DOUBLE": "f8"}
_DTYPES |= {"UCHAR": "u1", "USHORT": "u2", "UINT": "u4", "ULONG": "u4", "ULONG_LONG": "u8"}


def _parse_header(data: bytes) -> tuple[dict[str, str], int]:
    """Return the fields of the header, and its size in bytes."""
    fields, file = {}, io.BytesIO(data[:MAX_HEADER_BYTES])
    for line in file:
        key, _, value = line.decode(errors="surrogateescape").partition("=")
        fields[key.strip()] = value.strip()
        if "ElementDataFile" in fields:
            return fields, file.tell()
    raise CorruptDataError("The header has no ElementDataFile field")


def _find_field(fields: dict[str, str], *synonyms: str) -> str:
    return next((fields[key] for key in synonyms if key in fields), "")


def _is_true(text: str) -> bool:
    return text.startswith(("T", "t", "1"))


def read_geometry(data: bytes) -> VolumeGeometry:
    fields, _ = _parse_header(data)
    sizes = [int(size) for size in fields["DimSize"].split()]
    spacings = [abs(float(text)) or 1.0 for text in _find_field(fields, "ElementSpacing", "ElementSize").split()]
    spacings = spacings or [1.0] * len(sizes)
    if (channel_count := int(fields.get("ElementNumberOfChannels", 1))) != 1:
        return VolumeGeometry((channel_count, *sizes), (1.0, *spacings))
    matrix = np.array(_find_field(fields, "TransformMatrix", "Orientation", "Rotation").split(), float)
    directions = pad_directions(matrix.reshape(len(sizes), -1)) if matrix.size else None
    origin = tuple(map(float, _find_field(fields, "Offset", "Position", "Origin").split()))
    return VolumeGeometry(tuple(sizes), tuple(spacings), directions, origin)


def read_data_file_name(data: bytes) -> str | None:
    """Return the name of the separate data file, or None if the values follow the header."""
    return _get_data_file_name(_parse_header(data)[0])


def _get_data_file_name(fields: dict[str, str]) -> str | None:
    name = fields["ElementDataFile"]
    return None if name.upper() == "LOCAL" else name


def read_values(data: bytes, shape: tuple[int, int], path: str | None) -> NDArray[Any]:
    fields, header_size = _parse_header(data)
    type_code = _DTYPES.get(fields["ElementType"].removeprefix("MET_"))
    if type_code is None or not _is_true(fields.get("BinaryData", "True")):
        raise NotImplementedError("Only binary scalar MetaImage data is supported")
    is_big_endian = _is_true(_find_field(fields, "BinaryDataByteOrderMSB", "ElementByteOrderMSB"))
    dtype = np.dtype((">" if is_big_endian else "<") + type_code)
    name, byte_count = _get_data_file_name(fields), math.prod(shape) * dtype.itemsize
    payload = data[header_size:] if name is None else read_detached_file(name, path)
    offset = int(fields.get("HeaderSize", 0))  # -1 means that the values are at the end
    if _is_true(fields.get("CompressedData", "")):
        payload, offset = decompress_payload(payload[max(offset, 0) :], "zlib", byte_count), 0
    return parse_values(payload, dtype, shape, len(payload) - byte_count if offset == -1 else offset)
