"""Reads the voxel data that follows a header or is in a separate file, with bounded memory."""

from __future__ import annotations

import bz2
import gzip
import io
import math
import os
import zlib
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from fastcxr.exceptions import ImageError
from fastcxr.io.image.types import CorruptDataError
from fastcxr.io.sources import read_bytes

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_HEADER_BYTES = 2**24


def decompress_payload(data: bytes, codec: Literal["gzip", "zlib", "bzip2"], max_bytes: int) -> bytes:
    """Return the decompressed `data`. Raise if it is incomplete, fails its checksum or exceeds `max_bytes`."""
    if codec == "zlib":
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # MetaImage also permits a gzip header
        payload = inflater.decompress(data, max_bytes + 1)
        if len(payload) <= max_bytes and not inflater.eof:
            raise CorruptDataError("The compressed stream is incomplete")
    else:
        with (gzip.open if codec == "gzip" else bz2.open)(io.BytesIO(data), "rb") as file:
            payload = file.read(max_bytes + 1)
    if len(payload) > max_bytes:
        raise CorruptDataError(f"The compressed stream exceeds the {max_bytes:,} bytes that the header allows")
    return payload


def parse_values(payload: bytes, dtype: np.dtype[Any], shape: tuple[int, int], offset: int) -> NDArray[Any]:
    """Return the array at `offset` in `payload`."""
    required_size = offset + math.prod(shape) * dtype.itemsize
    if offset < 0 or len(payload) < required_size:
        raise CorruptDataError(f"The data has {len(payload):,} bytes, which is fewer than the header requires")
    return np.ndarray(shape, dtype, payload, offset)


def resolve_detached_path(name: str, header_path: str | None) -> str:
    """Return the path of the data file `name`, which must be in the same directory as its header."""
    if header_path is None or name != os.path.basename(name.replace("\\", "/")):
        raise ImageError(
            "The header refers to a separate data file. Pass the path of the header, with the data file in the same "
            "directory, or save the image as one .nrrd or .mha file."
        )
    return header_path.removesuffix(os.path.basename(header_path)) + name


def read_detached_file(name: str, header_path: str | None) -> bytes:
    path = resolve_detached_path(name, header_path)
    try:
        return read_bytes(path) or b""
    except OSError as error:
        raise ImageError(
            f"The data file that the header refers to cannot be read ({error.strerror}). Copy it to the directory of "
            "the header."
        ) from None
