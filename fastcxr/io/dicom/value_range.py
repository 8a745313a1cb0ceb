"""Prevents wrap-around where decoded values lie outside the range that the DICOM header declares.

The standard takes the BitsStored bits of each value, with the sign of PixelRepresentation. That is correct if the
other bits hold an overlay or garbage, or if the encoder was given the wrong sign. It turns white into black if they
are part of the value: after lossy compression, or if the header is wrong.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from pydicom import Dataset

# Compression error does not put more than this fraction of the pixels more than an eighth of the range outside it.
_MAX_OUTLIER_FRACTION = 0.01


class DecodedStream(NamedTuple):
    values: NDArray[Any]  # of a signed dtype only if a JPEG 2000 stream declares a sign
    precision: int
    is_ybr: bool = False
    is_lossy: bool = False
    declares_sign: bool = False


def resolve_value_range(dataset: Dataset, stream: DecodedStream) -> DecodedStream:
    """Return `stream` with values in the range that the header declares. Correct `dataset` if it is wrong."""
    is_header_signed, is_stream_signed = bool(dataset.PixelRepresentation), stream.values.dtype.kind == "i"
    bit_count = dataset.HighBit + 1 if stream.precision > dataset.HighBit else dataset.BitsStored
    has_extra_bits = stream.precision > bit_count
    if not (has_extra_bits or (stream.declares_sign and is_stream_signed != is_header_signed)):
        return stream

    values = stream.values
    if is_header_signed and has_extra_bits and not is_stream_signed:
        values = _truncate_to_bits(values, stream.precision, is_signed=True)
    coded_bit_count = min(bit_count, stream.precision)
    minimum, maximum = _get_range(coded_bit_count, is_header_signed)
    lowest_value = values.min()
    if minimum <= lowest_value and values.max() <= maximum:
        return stream

    # Under a signed header, non-negative values may be two's complement codes of `bit_count` bits.
    may_be_codes = not has_extra_bits or (is_header_signed and lowest_value >= 0)
    if may_be_codes or not stream.is_lossy:
        truncated = _truncate_to_bits(values, coded_bit_count, is_header_signed)
        if not _has_wrap_around(values, truncated, 2**coded_bit_count):
            if stream.is_lossy and has_extra_bits:
                return stream._replace(values=np.minimum(values, 2**bit_count - 1).astype(stream.values.dtype))
            return stream
    return _clip_or_widen_range(dataset, stream._replace(values=values), bit_count)


def _get_range(bit_count: int, is_signed: bool) -> tuple[int, int]:
    minimum = -(2 ** (bit_count - 1)) if is_signed else 0
    return minimum, minimum + 2**bit_count - 1


def _truncate_to_bits(values: NDArray[Any], bit_count: int, is_signed: bool) -> NDArray[Any]:
    shift = 8 * values.itemsize - bit_count
    shifted: NDArray[Any] = (values << shift).view(f"{'i' if is_signed else 'u'}{values.itemsize}")
    return shifted >> shift


def _has_wrap_around(values: NDArray[Any], truncated: NDArray[Any], level_count: int) -> bool:
    """Return whether truncation creates more discontinuities between adjacent pixels than it removes."""
    created_count = removed_count = 0
    for axis in (0, 1):
        before, after = (np.abs(np.diff(array.astype(np.int32), axis=axis)) for array in (values, truncated))
        created_count += int(np.count_nonzero((before < level_count // 8) & (after > level_count // 2)))
        removed_count += int(np.count_nonzero((after < level_count // 8) & (before > level_count // 2)))
    return created_count > removed_count


def _clip_or_widen_range(dataset: Dataset, stream: DecodedStream, bit_count: int) -> DecodedStream:
    """Clip `stream` to `bit_count` bits if it overshoots slightly, or else widen the range in `dataset`."""
    values = stream.values.astype(np.int32)
    minimum, maximum = _get_range(bit_count, bool(dataset.PixelRepresentation))
    margin = 2**bit_count // 8
    if np.mean((values < minimum - margin) | (values > maximum + margin)) > _MAX_OUTLIER_FRACTION:
        is_signed = bool(values.min() < 0)
        bit_count = max(bit_count, max(int(values.max()), ~int(values.min())).bit_length() + is_signed)
        dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation = bit_count, bit_count - 1, int(is_signed)
    else:
        np.clip(values, minimum, maximum, out=values)
    return stream._replace(values=values.astype(f"u{stream.values.itemsize}"), precision=bit_count)
