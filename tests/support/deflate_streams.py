"""Generates and mutates raw DEFLATE streams, and compares the inflate kernel with zlib on them."""

import zlib

import numpy as np
from png_files import assemble_png

from fastcxr.kernels.internal import PngChunks, inflate_scanlines

_STRATEGIES = [zlib.Z_DEFAULT_STRATEGY, zlib.Z_FILTERED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_FIXED]
_FLUSH_MODES = [zlib.Z_NO_FLUSH, zlib.Z_BLOCK, zlib.Z_PARTIAL_FLUSH, zlib.Z_SYNC_FLUSH]


def corrupt_bytes(data, rng):
    data = bytearray(data)
    if data and rng.random() < 0.5:  # one bit, most often in the first header
        data[int(len(data) ** rng.random()) - 1] ^= 1 << rng.integers(8)
        return bytes(data)
    for _ in range(rng.integers(1, 5)):
        offset, removed_count = rng.integers(len(data) + 1), rng.choice([0, 1, 1, 1, 40])
        data[offset : offset + removed_count] = rng.bytes(rng.choice([removed_count, removed_count, removed_count, 3]))
    return bytes(data)


def make_segment(rng):
    """Return bytes that are periodic, uniform, or distributed like filter residuals, with codes of 1 to 15 bits."""
    size = int(2 ** rng.uniform(0, 15))
    match rng.integers(4):
        case 0:
            return np.resize(rng.integers(256, size=rng.integers(1, 40), dtype=np.uint8), size).tobytes()
        case 1:
            return rng.bytes(size)
        case _:
            return rng.laplace(0, 2 ** rng.uniform(-2, 4), size).astype(int).astype(np.uint8).tobytes()


def make_deflate_stream(rng):
    """Return a valid stream with blocks of any type, and its inflated size."""
    level, memory_level = rng.choice([0, 1, 1, 4, 6, 6]), rng.integers(1, 10)
    compressor = zlib.compressobj(level, zlib.DEFLATED, -zlib.MAX_WBITS, memory_level, rng.choice(_STRATEGIES))
    segments = [make_segment(rng) for _ in range(rng.integers(1, 5))]
    parts = [compressor.compress(segment) + compressor.flush(rng.choice(_FLUSH_MODES)) for segment in segments]
    return b"".join(parts) + compressor.flush(), sum(map(len, segments))


def inflate_with_kernel(stream, size):
    """Return the inflated bytes, or None if the kernel rejects `stream`. No checksum is verified."""
    inflated = inflate_scanlines(PngChunks(assemble_png((1, 1, 1), 8, b"\x78\x9c" + stream + bytes(4))), size)
    return inflated and inflated[0].tobytes()


def check_inflate_against_zlib(stream, original_size):
    """Assert that the kernel rejects `stream` if zlib does, and else gives its bytes. Return whether it is valid."""
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        expected = decompressor.decompress(stream)
    except zlib.error:
        expected = b""
    if decompressor.eof:
        assert inflate_with_kernel(stream, len(expected)) == expected
    if not decompressor.eof or len(expected) != original_size:
        assert inflate_with_kernel(stream, original_size) is None
    return decompressor.eof
