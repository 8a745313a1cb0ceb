"""The Zarr codecs that feature stores use, applied to bytes.

Zarr reads and writes by path. Checking which store a chunk belongs to needs the exact bytes that were read or written.
A chunk's *payload* is its serialized values, before compression and checksum.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import google_crc32c
import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

CRC_SIZE = 4  # bytes


@dataclass(frozen=True)
class ChunkCodec:
    """Encodes and decodes the chunks of an array that is chunked along its first axis only."""

    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    dtype: np.dtype[Any]  # object for text
    fill_value: str | float
    is_compressed: bool
    has_crc: bool

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> ChunkCodec:
        codec_names = {codec["name"] for codec in metadata["codecs"]}
        is_text = "vlen-utf8" in codec_names
        return cls(
            shape=tuple(metadata["shape"]),
            chunk_shape=tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"]),
            dtype=np.dtype(object) if is_text else np.dtype(metadata["data_type"]).newbyteorder("<"),
            fill_value="" if is_text else float(metadata["fill_value"]),
            is_compressed="zstd" in codec_names,
            has_crc="crc32c" in codec_names,
        )

    @property
    def chunk_count(self) -> int:
        return -(-self.shape[0] // self.chunk_shape[0])

    def get_valid_shape(self, index: int) -> tuple[int, ...]:
        """Return the shape of chunk `index` without the padding of the last chunk."""
        row_count = min(self.chunk_shape[0], self.shape[0] - index * self.chunk_shape[0])
        return (row_count, *self.shape[1:])

    def serialize_values(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """Return the payload of `values`, padded to `chunk_shape`."""
        if padding_count := self.chunk_shape[0] - len(values):
            values = np.concatenate([values, np.full((padding_count, *self.shape[1:]), self.fill_value, self.dtype)])
        values = np.ascontiguousarray(values, self.dtype).reshape(-1)
        if not self.dtype.hasobject:
            return values.view(np.uint8)
        from numcodecs import VLenUTF8

        return np.frombuffer(VLenUTF8().encode(values), np.uint8)

    def deserialize_values(self, payload: NDArray[np.uint8], index: int) -> NDArray[Any]:
        """Return the values of chunk `index`. Raise ValueError if `payload` does not match `chunk_shape`."""
        if self.dtype.hasobject:
            from numcodecs import VLenUTF8

            values: NDArray[Any] = VLenUTF8().decode(payload)
        else:
            values = payload.view(self.dtype)
        return values.reshape(self.chunk_shape)[: self.get_valid_shape(index)[0]]

    def encode_payload(self, payload: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], bytes]:
        """Return the body of the chunk file and its trailing CRC, which is empty unless `has_crc`."""
        if self.is_compressed:
            from numcodecs import Zstd

            payload = np.frombuffer(Zstd().encode(payload), np.uint8)
        return payload, google_crc32c.value(payload).to_bytes(CRC_SIZE, "little") if self.has_crc else b""

    def decode_payload(self, content: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return the payload of a chunk file. Raise ValueError or RuntimeError if `content` is corrupt."""
        body = content[:-CRC_SIZE] if self.has_crc else content
        if not len(body) or (self.has_crc and google_crc32c.value(body) != get_trailing_crc(content)):
            raise ValueError("The chunk is empty, or its CRC-32C does not match its content.")
        if not self.is_compressed:
            return body
        from numcodecs import Zstd

        return np.frombuffer(Zstd().decode(body), np.uint8)


def get_trailing_crc(content: NDArray[np.uint8]) -> int:
    return int.from_bytes(content[-CRC_SIZE:].tobytes(), "little")
