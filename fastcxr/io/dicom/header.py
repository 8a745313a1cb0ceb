"""Reads the header of a DICOM file with bounded memory, whereas pydicom inflates a deflated dataset completely."""

from __future__ import annotations

import io
import zlib
from typing import BinaryIO

from pydicom import Dataset, filereader, uid

_MAX_INFLATED_HEADER_BYTES = 2**23
_INFLATE_BLOCK_BYTES = 2**14


def read_transfer_syntax(file: BinaryIO) -> str:
    """Return the TransferSyntaxUID, or "" if there is none. Leave `file` at the first byte after the file meta."""
    file.seek(0)
    filereader.read_preamble(file, force=True)
    file_meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, vr, length: tag >> 16 != 2)
    return str(file_meta.get("TransferSyntaxUID") or "")


def is_inflated_size_above(file: BinaryIO, max_bytes: int) -> bool:
    """Return whether `file` is deflated, and inflates to more than `max_bytes`."""
    if read_transfer_syntax(file) != uid.DeflatedExplicitVRLittleEndian:
        return False
    inflater, byte_count = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while byte_count <= max_bytes and not inflater.eof and (block := file.read(_INFLATE_BLOCK_BYTES)):
        byte_count += len(inflater.decompress(block))
    return byte_count > max_bytes


class HeaderReader:
    """Reads elements in ascending order. Each call continues where the previous one stopped."""

    def __init__(self, file: BinaryIO) -> None:
        syntax = read_transfer_syntax(file)
        self._is_implicit_vr = syntax == uid.ImplicitVRLittleEndian
        self._is_little_endian = syntax != uid.ExplicitVRBigEndian
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            file = io.BytesIO(inflater.decompress(file.read(_MAX_INFLATED_HEADER_BYTES), _MAX_INFLATED_HEADER_BYTES))
        elif not syntax:  # pydicom infers the encoding from the first element
            offset = file.tell()
            file.seek(0)
            inferred = filereader.read_partial(file, lambda tag, vr, length: True, force=True)
            self._is_implicit_vr, self._is_little_endian = map(bool, inferred.original_encoding)
            file.seek(offset)
        self._file = file

    def read_elements(self, tags: list[int]) -> Dataset:
        last_tag = max(tags)
        return filereader.read_dataset(
            self._file,
            self._is_implicit_vr,
            self._is_little_endian,
            stop_when=lambda tag, vr, length: int(tag) > last_tag,
            specific_tags=list(tags),
        )
