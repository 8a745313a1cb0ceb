"""The per-pixel steps of decoding: PNG's compression and row filters, colour to grey, and integers to floats."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import make_contiguous

if TYPE_CHECKING:
    from numpy.typing import NDArray


def inflate_scanlines(chunks: _native.PngChunks, size: int) -> tuple[NDArray[np.uint8], int] | None:
    """Return the inflated IDAT chunks and their stored Adler-32, or None unless they inflate to `size` bytes."""
    padded = np.empty(size + _native.INFLATE_PADDING_BYTES, np.uint8)
    checksum = chunks.inflate(padded)
    return None if checksum is None else (padded[:size], checksum)


def unfilter_rows(lines: NDArray[np.uint8], shape: tuple[int, int, int], depth: int, grey: bool) -> NDArray[Any]:
    """Return the (rows, columns, channels) samples of a PNG's inflated data, or with `grey` one channel of grey.

    The result overwrites `lines` unless channels are merged or the buffer is misaligned.
    """
    rows, columns, channels = shape
    sample_bytes = depth // 8
    if (
        depth not in (8, 16)
        or min(shape) < 1
        or channels > 4
        or len(lines) != rows * (1 + columns * channels * sample_bytes)
    ):
        raise InputError(f"lines has {len(lines):,} bytes, which is invalid for depth={depth} and shape={shape}.")
    out_channels = 1 if grey else channels
    length = rows * columns * out_channels * sample_bytes
    in_place = out_channels == channels and lines[:sample_bytes].view(f"u{sample_bytes}").flags.aligned
    out = lines[:length] if in_place else np.empty(length, np.uint8)
    if not _native.unfilter(lines, rows, columns, channels, sample_bytes, grey, out):
        raise InputError("a row has an unknown filter type.")
    return out.view(f"u{sample_bytes}").reshape(rows, columns, out_channels)


def to_grey(samples: NDArray[Any], blue_first: bool = False) -> NDArray[Any]:
    """Return the luma of (rows, columns, channels) samples: grey or RGB, with or without alpha, which is ignored.

    Only samples of 8 bits may have blue first.
    """
    rows, columns, channels = samples.shape
    if channels < 3:
        return make_contiguous(samples[..., 0], samples.dtype.newbyteorder("="))
    if samples.dtype.kind != "u" or samples.itemsize > 2:
        return np.asarray(samples[..., :3] @ [0.299, 0.587, 0.114], np.result_type(samples.dtype, np.float32))
    if samples.strides[1:] != (min(channels, 4), 1) or samples.itemsize > 1:  # 8-bit rows may have any stride
        samples = make_contiguous(samples[..., :4], f"u{samples.itemsize}")
    out = np.empty((rows, columns), samples.dtype)
    lines = samples[..., :4].reshape(rows, columns * min(channels, 4)).view(np.uint8)
    _native.to_grey(lines, min(channels, 4), samples.itemsize, blue_first and samples.itemsize == 1, out.view(np.uint8))
    return out


def to_float(pixels: NDArray[Any], white: float) -> NDArray[np.float32]:
    """Return `pixels / white` in float32."""
    if pixels.dtype not in (np.uint8, np.uint16):
        return np.divide(pixels, np.float32(white), dtype=np.float32)
    out = np.empty(pixels.shape, np.float32)
    _native.divide_pixels(make_contiguous(pixels, pixels.dtype), white, out)
    return out
