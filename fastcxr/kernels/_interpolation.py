"""Nearest-neighbour, linear and cubic B-spline interpolation on a separable grid, as ITK evaluates them.

ITK truncates the result for an integer image, so the last bit matters wherever the exact value is an integer.
"""

from __future__ import annotations

import math
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.kernels import _native

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SPLINE_POLE = math.sqrt(3) - 2
_SPLINE_HORIZON = math.ceil(math.log(1e-10) / math.log(-_SPLINE_POLE))  # terms of the first causal value


class Interpolator(Enum):
    """The values are SimpleITK's names."""

    NEAREST = "sitkNearestNeighbor"
    LINEAR = "sitkLinear"
    SPLINE = "sitkBSpline"


def interpolate_grid(
    image: NDArray[Any], y: NDArray[np.float64], x: NDArray[np.float64], interpolator: Interpolator, is_slice: bool
) -> NDArray[Any]:
    """Return `image` at the continuous indices y[i], x[j], in its own dtype. It is 0 outside the image's pixels.

    With `is_slice`, the sums are those of a volume of one slice.
    """
    if interpolator is Interpolator.NEAREST:
        rows, columns = (np.floor(position + 0.5).astype(np.intp) for position in (y, x))
        values = image.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    else:
        if interpolator is Interpolator.LINEAR:
            values = _interpolate_rows(_interpolate_rows(image.T, x).T, y)
        else:
            values = _interpolate_spline(image, y, x, is_slice)
        if image.dtype.kind != "f":
            values = values.clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
        values = values.astype(image.dtype, order="C")
    values[(y < -0.5) | (y >= image.shape[0] - 0.5)] = 0
    values[:, (x < -0.5) | (x >= image.shape[1] - 0.5)] = 0
    return values


def _interpolate_rows(image: NDArray[Any], positions: NDArray[np.float64]) -> NDArray[np.float64]:
    indices, fractions = np.divmod(positions.clip(0, len(image) - 1), 1)
    lower, upper = (image.take(indices.astype(np.intp) + step, 0, mode="clip").astype(np.float64) for step in (0, 1))
    return lower + (upper - lower) * fractions[:, None]


def _interpolate_spline(
    image: NDArray[Any], y: NDArray[np.float64], x: NDArray[np.float64], is_slice: bool
) -> NDArray[np.float64]:
    coefficients = _prefilter_columns(_prefilter_columns(image.T).T)
    rows, y_weights = _compute_spline_taps(y, image.shape[0])
    columns, x_weights = _compute_spline_taps(x, image.shape[1])
    out = np.zeros((len(y), len(x)))
    z_weights = _compute_spline_taps(np.zeros(1), 1)[1][:3, 0] if is_slice else np.ones(1)
    for z_weight in z_weights:
        _native.add_spline_terms(coefficients, rows, y_weights, columns, x_weights, z_weight, out)
    return out


def _prefilter_columns(image: NDArray[Any]) -> NDArray[np.float64]:
    """Return the cubic B-spline coefficients of each column, with mirrored borders (Unser, 1999)."""
    values, length, pole = image.astype(np.float64, order="C"), len(image), _SPLINE_POLE
    if length == 1:
        return values
    values *= (1 - pole) * (1 - 1 / pole)
    period = 2 * length - 2
    is_truncated = length > _SPLINE_HORIZON
    first, power = values[0].copy(), 1.0
    for index in range(1, _SPLINE_HORIZON if is_truncated else period):
        power *= pole
        first += power * values[min(index, period - index)]
    values[0] = first if is_truncated else first / (1 - pole**period)
    _native.run_spline_recursions(values, pole)
    return values


def _compute_spline_taps(positions: NDArray[np.float64], length: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return the indices and the weights, each of shape (4, positions), of the coefficients around `positions`."""
    starts = np.floor(positions.astype(np.float32)).astype(np.intp)
    t = positions - starts
    last = (1 / 6) * t * t * t
    first = (1 / 6) + 0.5 * t * (t - 1) - last
    third = t + first - 2 * last
    period = max(2 * length - 2, 1)
    indices = (starts + np.arange(-1, 3)[:, None]) % period
    return np.minimum(indices, period - indices), np.array([first, 1 - first - third - last, third, last])
