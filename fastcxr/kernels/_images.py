"""Parallel execution of a native image kernel, and its error for invalid pixels."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels.threads import MIN_VALUES_PER_TASK, resolve_thread_count, run_in_threads, split_range

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SCANNED_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


class PixelValueError(InputError):
    """An image contains NaN, infinity or a value too large for the kernels."""

    limit: float = _native.MAX_PIXEL_VALUE
    reason = f"contains NaN, infinity or a value beyond ±{limit:g}. Correct or exclude it."


def run_on_stack(
    kernel: Callable[[int, int, int, int], int],
    stack: NDArray[Any],
    n_rows: int,
    n_threads: int | None,
    band_rows: int,
) -> None:
    """Call `kernel(first image, last image, first row, last row)` to cover `n_rows` output rows of every image.

    Threads take whole images if there are enough, else multiples of `band_rows` rows. The kernel returns the index of
    an image with invalid values, or -1.
    """
    thread_count = 1 if n_threads is None and stack.size < 2 * MIN_VALUES_PER_TASK else resolve_thread_count(n_threads)
    n_images = len(stack)
    if thread_count == 1:
        return check_valid_pixels(kernel(0, n_images, 0, n_rows))
    pixels = stack.shape[1] * stack.shape[2]
    bands = (
        split_range(n_rows, pixels // n_rows, thread_count, band_rows)
        if n_images < 4 * thread_count
        else [slice(0, n_rows)]
    )
    tasks = [
        (images.start, images.stop, rows.start, rows.stop)
        for images in split_range(n_images, pixels, thread_count)
        for rows in bands
    ]
    run_in_threads(lambda task: check_valid_pixels(kernel(*task)), tasks, thread_count)


def has_valid_pixels(pixels: NDArray[Any]) -> bool:
    """Return whether all values of the 2-D array `pixels` are finite and within `PixelValueError.limit`."""
    if pixels.dtype in _SCANNED_DTYPES and pixels.flags.c_contiguous and pixels.flags.aligned:
        return _native.find_value_range(pixels[None], 0) is not None  # one pass instead of NumPy's two
    return -PixelValueError.limit <= float(pixels.min()) <= float(pixels.max()) <= PixelValueError.limit


def check_valid_pixels(invalid_index: int) -> None:
    """Raise PixelValueError unless `invalid_index`, as a native kernel returns it, is -1."""
    if invalid_index >= 0:
        raise PixelValueError(f"image {invalid_index} {PixelValueError.reason}")
