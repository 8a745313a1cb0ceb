"""The filter taps of `resize`, shared by the back ends."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray


def compute_triangle_taps(
    input_length: int, output_length: int
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float32]]:
    """Return, for each output, the index of its first input, that of its most weighted input, and its weights."""
    scale = input_length / output_length
    radius = max(scale, 1.0)
    position = (np.arange(output_length) + 0.5) * scale - 0.5
    first = np.maximum(np.floor(position - radius) + 1, 0)
    last = np.minimum(np.ceil(position + radius) - 1, input_length - 1)
    taps = int((last - first).max()) + 1
    first = np.minimum(first, input_length - taps)
    weights = np.maximum(1 - np.abs((first - position)[:, None] + np.arange(taps)) / radius, 0)
    weights /= weights.sum(axis=1, keepdims=True)
    centre = first + weights.argmax(axis=1)
    return first.astype(np.int32), centre.astype(np.int32), weights.astype(np.float32)
