"""The filters behind pyradiomics' image types, with the borders and the rounding of ITK, PyWavelets and scikit-image.

Each takes a whole image, and returns only the part in `box`.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr.kernels import _native
from fastcxr.kernels._arrays import make_contiguous
from fastcxr.kernels._stencil import MIN_COLUMNS

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from numpy.typing import NDArray

Box = tuple[slice, slice]

_MAX_TABLE_BITS = 12

# Deriche's approximation of a Gaussian and its second derivative, for x >= 0 in units of sigma, is the sum of two terms
# (a cos(w x) + b sin(w x)) exp(l x). These are the constants of Farnebäck and Westin (2006), which ITK uses.
_FREQUENCIES, _DECAYS = (0.6681, 2.0787), (-1.3932, -1.3732)
_GAUSSIAN_AMPLITUDES = (1.3530, 1.8151), (-0.3531, 0.0902)
_CURVATURE_AMPLITUDES = (-1.3563, 5.2318), (0.3446, -2.2355)


class _Pole(NamedTuple):
    radius: float
    cosine: float
    sine: float


def compute_laplacian_of_gaussian(
    image: NDArray[Any], box: Box, sigma: float, spacing: Sequence[float]
) -> NDArray[np.float32]:
    """Return sigma² times the Laplacian of the smoothed `image`. `sigma` is in the unit of `spacing`, (y, x)."""
    image = make_contiguous(image, np.float32 if np.can_cast(image.dtype, np.float32) else np.float64)
    terms = []
    for axis in (1, 0):
        curvature = _apply_recursions(image, axis, _make_recursions(sigma / spacing[axis], sigma * sigma))
        strip = curvature[:, box[1]] if axis else curvature[box[0]]
        smoothed = _apply_recursions(strip, 1 - axis, _make_recursions(sigma / spacing[1 - axis], None))
        term = smoothed[box[0]] if axis else smoothed[:, box[1]]
        terms.append(term if spacing[axis] == 1 else term * np.float64(1 / (spacing[axis] * spacing[axis])))
    laplacian: NDArray[np.floating] = terms[0].astype(np.float32, copy=False) + terms[1]
    return laplacian.astype(np.float32, copy=False)


def _apply_recursions(image: NDArray[Any], axis: int, coefficients: NDArray[np.float64]) -> NDArray[np.float32]:
    out = np.empty(image.shape, np.float32)
    _native.apply_recursions(make_contiguous(image, image.dtype), axis, coefficients, out)
    return out


@lru_cache(maxsize=64)
def _make_recursions(sigma: float, curvature_scale: float | None) -> NDArray[np.float64]:
    """Return the recursions for a Gaussian of `sigma` pixels, or for `curvature_scale` times its second derivative.

    The causal half of the response has the transfer function N / D, with polynomials in the delay. The moments of their
    coefficients give the response's sum and its second moment, which are normalised exactly.
    """
    poles = [
        _Pole(math.exp(decay / sigma), math.cos(frequency / sigma), math.sin(frequency / sigma))
        for frequency, decay in zip(_FREQUENCIES, _DECAYS, strict=True)
    ]
    denominator, numerator = _expand_denominator(poles), _expand_numerator(poles, _GAUSSIAN_AMPLITUDES)
    (d0, d1, d2), moments = _compute_moments(denominator), _compute_moments(numerator)
    if curvature_scale is None:
        numerator *= 1 / (2 * moments[0] / d0 - numerator[0])
    else:
        curvature = _expand_numerator(poles, _CURVATURE_AMPLITUDES)
        curvature_moments = _compute_moments(curvature)
        # This multiple of the Gaussian cancels the response to a constant.
        fraction = -(2 * curvature_moments[0] - d0 * curvature[0]) / (2 * moments[0] - d0 * numerator[0])
        n0, n1, n2 = curvature_moments + fraction * moments
        second_moment = (n2 * d0 * d0 - d2 * n0 * d0 - 2 * n1 * d1 * d0 + 2 * d1 * d1 * n0) / (d0 * d0 * d0)
        numerator = (curvature + fraction * numerator) * (curvature_scale / second_moment)
    feedback = denominator[1:]
    mirrored = np.append(numerator[1:], 0) - feedback * numerator[0]
    return np.array([[weights, feedback, feedback * weights.sum() / d0] for weights in (numerator, mirrored)])


def _expand_denominator(poles: Sequence[_Pole]) -> NDArray[np.float64]:
    (r1, c1, _), (r2, c2, _) = poles
    quadratic = 4 * c2 * c1 * r1 * r2 + (r1 * r1 + r2 * r2)
    cubic = -2 * c1 * r1 * r2 * r2 - 2 * c2 * r2 * r1 * r1
    return np.array([1, -2 * (r2 * c2 + r1 * c1), quadratic, cubic, r1 * r1 * r2 * r2])


def _expand_numerator(poles: Sequence[_Pole], amplitudes: Sequence[tuple[float, float]]) -> NDArray[np.float64]:
    ((r1, c1, s1), (r2, c2, s2)), ((a1, b1), (a2, b2)) = poles, amplitudes
    linear = r2 * (b2 * s2 - (a2 + 2 * a1) * c2) + r1 * (b1 * s1 - (a1 + 2 * a2) * c1)
    cross_term = ((a1 + a2) * c2 * c1 - (b1 * c2 * s1 + b2 * c1 * s2)) * (2 * r1 * r2)
    cubic = r2 * r1 * r1 * (b2 * s2 - a2 * c2) + r1 * r2 * r2 * (b1 * s1 - a1 * c1)
    return np.array([a1 + a2, linear, cross_term + (a2 * r1 * r1 + a1 * r2 * r2), cubic])


def _compute_moments(coefficients: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the sums of k ** power * coefficients[k] for the powers 0, 1 and 2."""
    return np.array([(np.arange(len(coefficients)) ** power * coefficients).sum() for power in range(3)])


def iterate_wavelet_bands(
    image: NDArray[Any], box: Box, filters: NDArray[np.floating], axes: Sequence[int | None], level_count: int
) -> Iterator[list[NDArray[np.floating]]]:
    """Yield the bands of each level of an undecimated wavelet transform. A level filters the previous approximation.

    `filters` has the low-pass and the high-pass taps, which are not dilated, in the dtype of the result. They are
    applied along each of `axes` in turn, where None is an axis of length 1. Bands are in the order of
    `itertools.product("LH", repeat=len(axes))`. The image is periodic, with its first row or column appended to an odd
    count.
    """
    tap_count = filters.shape[1]
    leading_margin = tap_count - 1 - tap_count // 2
    height, width = (span.stop - span.start for span in box)
    periods = [length + length % 2 for length in image.shape]
    approximation, positions = image, {}
    for axis, output_length in enumerate((height, max(width, MIN_COLUMNS))):
        reach = level_count * (axis in axes)
        start = box[axis].start - reach * leading_margin
        positions[axis] = np.arange(start, start + output_length + reach * (tap_count - 1)) % periods[axis]
        approximation = approximation.take(positions[axis] % image.shape[axis], axis)
    approximation = make_contiguous(approximation, filters.dtype)

    for remaining_count in reversed(range(level_count)):
        bands = [approximation]
        for filter_axis in axes:
            if filter_axis is None:
                overhangs = np.array([tap_count // 2 - 1])
            else:
                positions[filter_axis] = positions[filter_axis][leading_margin : -(tap_count // 2)]
                overhangs = positions[filter_axis] + tap_count // 2 - periods[filter_axis] + 1
            bands = [_convolve_valid(band, taps, filter_axis, overhangs) for band in bands for taps in filters]
        top, left = (remaining_count * leading_margin * (axis in axes) for axis in (0, 1))
        yield [band[top : top + height, left : left + width] for band in bands]
        approximation = bands[0]


def _convolve_valid(
    image: NDArray[Any], taps: NDArray[Any], axis: int | None, overhangs: NDArray[np.intp]
) -> NDArray[Any]:
    """Return the convolution along `axis` wherever `taps` fits inside `image`.

    `overhangs` counts, for each output position, the taps beyond the end of the period. PyWavelets adds those in
    reverse order.
    """

    def order_taps(overhang: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.where(tap_indices < overhang, overhang - 1 - tap_indices, tap_indices)

    tap_indices = np.arange(len(taps), dtype=np.intp)
    if axis is None:
        out = np.empty_like(image)
        _native.sum_shifted(image, np.zeros_like(tap_indices), taps[order_taps(overhangs)], out)
        return out
    shape = list(image.shape)
    shape[axis] -= len(taps) - 1
    out = np.empty(shape, image.dtype)
    _native.sum_shifted(image, tap_indices[::-1] * (1 if axis else image.shape[1]), taps, out)
    if len(outputs := np.flatnonzero(overhangs > 1)):
        orders = order_taps(overhangs[outputs, None])
        terms = image.swapaxes(0, axis)[outputs[:, None] + len(taps) - 1 - orders] * taps[orders][..., None]
        out.swapaxes(0, axis)[outputs] = terms.cumsum(axis=1)[:, -1]
    return out


def compute_gradient_magnitude(image: NDArray[Any], box: Box, spacing: Sequence[float]) -> NDArray[np.float32]:
    """Return the norm of the central differences, per unit of `spacing`, (y, x). Edge values are repeated."""
    padded = _crop_with_margin(image, box, 1, "edge")
    out = np.empty(image[box].shape, np.float32)
    _native.write_gradient_magnitude(padded, 0.5 / spacing[0], 0.5 / spacing[1], out)
    return out


def compute_exact_lbp(
    image: NDArray[Any], box: Box, point_count: int, radius: float, method: str
) -> NDArray[np.unsignedinteger]:
    """Return scikit-image's local binary patterns of up to 32 points, by the method "default", "ror" or "uniform".

    Unlike `lbp`, it interpolates in float64 at absolute coordinates, so ties with the centre round as they do there.
    """
    margin = math.ceil(radius) + 1
    padded = _crop_with_margin(image, box, margin, "constant")
    codes = np.zeros(image[box].shape)
    rows, columns = (np.arange(span.start, span.stop) for span in box)
    angles = 2 * np.pi * np.arange(point_count) / point_count
    offsets = np.round([-radius * np.sin(angles), radius * np.cos(angles)], 5).T
    for point, (dy, dx) in enumerate(offsets):
        _native.set_lbp_bit(padded, margin, dy, dx, (rows + dy) % 1, (columns + dx) % 1, 2.0**point, codes)
    if point_count > _MAX_TABLE_BITS:
        return _reduce_lbp_codes(codes.astype(np.uint32), point_count, method)
    table = _reduce_lbp_codes(np.arange(2**point_count, dtype=np.uint32), point_count, method)
    return table.astype(np.uint16).take(codes.astype(np.intp), mode="wrap")


def _reduce_lbp_codes(codes: NDArray[np.uint32], point_count: int, method: str) -> NDArray[np.unsignedinteger]:
    def rotate_bits(values: NDArray[np.uint32], shift: int) -> NDArray[np.uint32]:
        return np.asarray((values >> shift | values << (point_count - shift)) & (2**point_count - 1), np.uint32)

    if method == "uniform":
        is_uniform = np.bitwise_count(codes ^ rotate_bits(codes, 1)) <= 2
        return np.where(is_uniform, np.bitwise_count(codes), np.uint8(point_count + 1))
    minimum = codes
    for shift in range(1, point_count if method == "ror" else 0):
        minimum = np.minimum(minimum, rotate_bits(codes, shift))
    return minimum


def _crop_with_margin(image: NDArray[Any], box: Box, margin: int, mode: Any) -> NDArray[np.float64]:
    """Return `box` and `margin` pixels around it. Those outside `image` come from `np.pad` with `mode`."""
    spans, widths = [], []
    for span, length in zip(box, image.shape, strict=True):
        spans.append(slice(max(span.start - margin, 0), span.stop + margin))
        widths.append((max(margin - span.start, 0), max(span.stop + margin - length, 0)))
    return make_contiguous(np.pad(image[tuple(spans)], widths, mode), np.float64)
