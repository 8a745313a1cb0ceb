"""Writes PNG files according to the specification, with any filter type on any row."""

import struct
import zlib

import numpy as np

COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by channel count
_ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def filter_scanlines(samples, filters):
    """Filter (rows, columns, channels) samples; `filters` has a number for each row, or one for all."""
    step = samples.shape[2] * samples.itemsize
    raw = np.frombuffer(samples.astype(f">u{samples.itemsize}").tobytes(), np.uint8).reshape(len(samples), -1)
    padded = np.pad(raw.astype(np.int16), ((1, 0), (step, 0)))
    a, b, c = padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
    pa, pb, pc = (np.abs(a + b - c - neighbour) for neighbour in (a, b, c))
    paeth = np.where((pa <= pb) & (pa <= pc), a, np.where(pb <= pc, b, c))
    filters = np.resize(filters, (len(raw), 1))
    return np.hstack([filters, raw - np.choose(filters, [0, a, b, (a + b) // 2, paeth])]).astype(np.uint8).tobytes()


def encode_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def assemble_png(shape, depth, stream, interlaced=False, chunk_size=8192):
    rows, columns, channels = shape
    header = struct.pack(">IIBBBBB", columns, rows, depth, COLOUR_TYPES[channels], 0, 0, interlaced)
    parts = [
        encode_chunk(b"IDAT", stream[offset : offset + chunk_size]) for offset in range(0, len(stream), chunk_size)
    ]
    return b"".join([b"\x89PNG\r\n\x1a\n", encode_chunk(b"IHDR", header), *parts, encode_chunk(b"IEND", b"")])


def encode_png(samples, filters=4, interlaced=False, chunk_size=8192):
    samples = np.atleast_3d(samples)
    passes = [samples[y::down, x::across] for y, x, down, across in _ADAM7] if interlaced else [samples]
    lines = b"".join(filter_scanlines(part, filters) for part in passes if part.size)
    return assemble_png(samples.shape, 8 * samples.itemsize, zlib.compress(lines, 1), interlaced, chunk_size)
