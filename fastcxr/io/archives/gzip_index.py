"""Random access to a gzip file, by resuming from decompressor checkpoints recorded during a sequential pass."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, replace
from typing import IO, Protocol, cast

from zlib_ng import zlib_ng

_GZIP_WBITS = 31
_INPUT_BLOCK_BYTES = 2**16
_OUTPUT_BLOCK_BYTES = 2**20


class _Decompressor(Protocol):
    """The interface of `zlib_ng.decompressobj()`, whose type stub omits `copy`."""

    unused_data: bytes
    unconsumed_tail: bytes
    eof: bool

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...

    def copy(self) -> _Decompressor: ...


def _create_decompressor() -> _Decompressor:
    return cast(_Decompressor, zlib_ng.decompressobj(_GZIP_WBITS))


@dataclass(eq=False)
class _Checkpoint:
    """The state of a decompressor, with its offsets in the compressed and the uncompressed data."""

    decompressor: _Decompressor  # about 45 kB
    compressed_offset: int
    uncompressed_offset: int

    def copy(self) -> _Checkpoint:
        return replace(self, decompressor=self.decompressor.copy())

    def inflate_block(self, file: IO[bytes], max_bytes: int) -> bytes:
        """Return up to `max_bytes` uncompressed bytes, and advance the offsets.

        `file` may consist of several concatenated gzip streams, and may be padded with zeros.
        """
        file.seek(self.compressed_offset)
        data = file.read(_INPUT_BLOCK_BYTES)
        if self.decompressor.eof and data:
            if padding_size := len(data) - len(data.lstrip(b"\0")):
                self.compressed_offset += padding_size
                return b""
            self.decompressor = _create_decompressor()
        try:
            output = self.decompressor.decompress(data, min(max_bytes, _OUTPUT_BLOCK_BYTES))
        except zlib_ng.error as error:  # type: ignore[misc]
            raise OSError(str(error)) from None
        if not data and not output:
            raise EOFError(f"The gzip stream is truncated at byte {self.compressed_offset:,}")
        self.compressed_offset += len(data) - len(self.decompressor.unused_data or self.decompressor.unconsumed_tail)
        self.uncompressed_offset += len(output)
        return output


class GzipIndex:
    """Thread-safe index with a checkpoint every `spacing` compressed bytes, and one at the end of each recent read."""

    def __init__(self, spacing: int) -> None:
        self.spacing = spacing
        self._lock = threading.Lock()
        self._checkpoints = [_Checkpoint(_create_decompressor(), 0, 0)]
        self._recent_checkpoints: deque[_Checkpoint] = deque(maxlen=16)

    def read_range(self, file: IO[bytes], start: int, size: int) -> bytes:
        """Return `size` bytes from the uncompressed offset `start` of `file`."""
        cursor = self._acquire_cursor(start)
        while cursor.uncompressed_offset < start:
            self._advance_cursor(cursor, file, start - cursor.uncompressed_offset)
        blocks, stop = [], start + size
        while cursor.uncompressed_offset < stop:
            blocks.append(self._advance_cursor(cursor, file, stop - cursor.uncompressed_offset))
        with self._lock:
            self._recent_checkpoints.append(cursor)
        return b"".join(blocks)

    def verify_checksum(self, file: IO[bytes], start: int, file_size: int) -> None:
        """Inflate `file` from the uncompressed offset `start` to its end, where zlib verifies the CRC-32."""
        cursor = self._acquire_cursor(start)
        while cursor.compressed_offset < file_size or not cursor.decompressor.eof:
            cursor.inflate_block(file, _OUTPUT_BLOCK_BYTES)

    def _advance_cursor(self, cursor: _Checkpoint, file: IO[bytes], max_bytes: int) -> bytes:
        """Inflate up to `max_bytes` at `cursor`, and record a checkpoint if the last one is `spacing` bytes behind."""
        output = cursor.inflate_block(file, max_bytes)
        with self._lock:
            is_due = cursor.compressed_offset >= self._checkpoints[-1].compressed_offset + self.spacing
            if is_due and not cursor.decompressor.unconsumed_tail:  # a copy would retain the unconsumed input
                self._checkpoints.append(cursor.copy())
        return output

    def _acquire_cursor(self, start: int) -> _Checkpoint:
        """Return the nearest checkpoint at or before the uncompressed offset `start`, for exclusive use."""
        with self._lock:
            checkpoint = self._checkpoints[bisect_right(self._checkpoints, start, key=_get_uncompressed_offset) - 1]
            candidates = [
                recent
                for recent in self._recent_checkpoints
                if checkpoint.uncompressed_offset <= recent.uncompressed_offset <= start
            ]
            if not candidates:
                return checkpoint.copy()
            nearest = max(candidates, key=_get_uncompressed_offset)
            self._recent_checkpoints.remove(nearest)
            return nearest


def _get_uncompressed_offset(checkpoint: _Checkpoint) -> int:
    return checkpoint.uncompressed_offset
