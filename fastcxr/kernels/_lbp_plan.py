"""The sampling pattern of `lbp`, shared by the back ends."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr._utils.validation import validate_choice, validate_int, validate_positive_float
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import cache_if_hashable

if TYPE_CHECKING:
    from numpy.typing import NDArray

METHODS = ("default", "ror", "uniform", "nri_uniform")  # in the order of the native enum


@dataclass(frozen=True, eq=False)
class LbpPattern:
    method: int  # the index in METHODS
    margin: int  # the largest offset of a tap
    n_codes: int
    code_dtype: np.dtype[Any]
    tap_starts: NDArray[np.int32]  # point p has the taps tap_starts[p]:tap_starts[p + 1]
    taps: NDArray[np.int32]  # (row, column) offsets from the centre
    weights: NDArray[np.float32]
    native_plan: _native.Lbp


@cache_if_hashable
def make_lbp_pattern(points: int, radius: float, method: str) -> LbpPattern:
    """Validate the parameters, and return the bilinear taps of each point on the circle."""
    method = validate_choice(method, "method", METHODS)
    radius = validate_positive_float(radius, "radius", max_value=1000)
    points = validate_int(points, "points", max_value=255 if "uniform" in method else 32)
    taps, weights, starts = [], [], [0]
    for p in range(points):
        # Rounded as in scikit-image, so that points on the axes fall on whole pixels.
        y, x = np.round(radius * np.array([-math.sin(2 * math.pi * p / points), math.cos(2 * math.pi * p / points)]), 5)
        for row in sorted({math.floor(y), math.ceil(y)}):
            for column in sorted({math.floor(x), math.ceil(x)}):
                if row or column:
                    taps.append((row, column))
                    weights.append((1 - abs(y - row)) * (1 - abs(x - column)))
        if len(taps) == starts[-1]:  # the point is the centre itself
            taps, weights = [*taps, (0, 0)], [*weights, 1]
        starts.append(len(taps))
    n_codes = {"uniform": points + 2, "nri_uniform": points * (points - 1) + 3}.get(method, 2**points)
    method_index, margin = METHODS.index(method), math.ceil(radius)
    arrays = np.array(starts, np.int32), np.array(taps, np.int32), np.array(weights, np.float32)
    native_plan = _native.Lbp(method_index, margin, *arrays)
    return LbpPattern(method_index, margin, n_codes, np.min_scalar_type(n_codes - 1), *arrays, native_plan)


def prepare_lbp(points: int, radius: float, method: str) -> tuple[_native.Lbp, int, int]:
    """Return the native plan, the margin of zeros that it needs, and the number of possible codes."""
    pattern = make_lbp_pattern(points, radius, method)
    return pattern.native_plan, pattern.margin, pattern.n_codes
