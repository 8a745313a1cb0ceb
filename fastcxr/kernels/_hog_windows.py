"""The HoG of sliding windows. Each block is computed once, and copied to every window that contains it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastcxr._utils.validation import validate_int, validate_int_pair
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.kernels._arrays import check_pixel_count, convert_to_stack, make_output
from fastcxr.kernels._hog_stride import BlockLayout, make_block_layout, validate_value_count
from fastcxr.kernels.cpu.images import strided_hog

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def hog_windows(
    images: ArrayLike,
    window_size: int | tuple[int, int],
    cell_size: int | tuple[int, int] = 16,
    convention: str = "dalal-triggs",
    *,
    window_stride: int | tuple[int, int] | None = None,
    padding: int | tuple[int, int] = 0,
    block_size: int | tuple[int, int] = 2,
    block_stride: int | tuple[int, int] | None = None,
    bins: int = 9,
    signed: bool = False,
    norm: str = "L2-Hys",
    out: NDArray[np.float32] | None = None,
    n_threads: int | None = None,
) -> NDArray[np.float32]:
    """Return the HoG of each position of a window that slides over an image, as `cv2.HOGDescriptor.compute` does.

    Gradients are those of the whole image, so at its edges a window differs from the `hog` of a crop.

    Parameters
    ----------
    images : array-like of shape (rows, columns) or (n_images, rows, columns)
        In host memory.
    window_size : int or (rows, columns)
        Pixels in a window.
    cell_size, convention, block_size, block_stride, bins, signed, norm, out, n_threads
        As for `hog`.
    window_stride : int or (rows, columns), optional
        Pixels between windows. Defaults to `cell_size`.
    padding : int or (rows, columns)
        Pixels that mirror the image on each side. The "opencv" convention, like OpenCV, uses `(padding + g - 1) & -g`,
        where g is the greatest common divisor of the two strides. That rounds up to a multiple of a power of two.

    Returns
    -------
    float32 ndarray of shape ([n_images,] window_rows, window_columns, n_features)
        Window [i, j] starts at the pixel `(i, j) * window_stride - padding`. Its vector can be reshaped to the
        `hog_shape` of `window_size`.

    Examples
    --------
    >>> from fastcxr import draw_phantom, kernels
    >>> kernels.hog_windows(draw_phantom(), (128, 64), cell_size=8, window_stride=16).shape
    (18, 22, 3780)
    """
    stack, white, is_single = convert_to_stack(images)
    window_shape = validate_int_pair(window_size, "window_size")
    try:
        window = make_block_layout(window_shape, cell_size, block_size, bins, convention, block_stride)
    except ParameterError:
        raise
    except InputError:
        raise ParameterError(
            f"window_size={window_size} is smaller than one block of cell_size={cell_size} and "
            f"block_size={block_size}. Increase window_size."
        ) from None
    stride = np.array(window.cell if window_stride is None else validate_int_pair(window_stride, "window_stride"))
    grid_stride = np.gcd(stride, window.stride)
    margin = _validate_padding(padding)
    if convention.lower() == "opencv":
        margin = (margin + grid_stride - 1) & -grid_stride
    padded_shape = stack.shape[1:] + 2 * margin
    check_pixel_count(int(padded_shape[0]), int(padded_shape[1]), "padded image")
    if (padded_shape < window_shape).any():
        raise InputError(
            f"image of shape {stack.shape[1:]} is smaller than window_size={window_shape}. "
            "Decrease window_size, or increase padding."
        )

    # The grid holds the blocks of all windows. These are its steps between windows, and between a window's blocks.
    window_step, block_step = stride // grid_stride, window.stride // grid_stride
    window_counts = (padded_shape - window_shape) // stride + 1
    window_span = np.subtract(window.counts, 1) * block_step + 1
    origin = np.sign(margin)  # the gradients of the outermost padding need one more pixel
    grid = replace(
        window,
        stride=_to_pair(grid_stride),
        counts=_to_pair((window_counts - 1) * window_step + window_span),
        origin=_to_pair(origin),
    )
    shape = (*_to_pair(window_counts), math.prod(window.shape))
    validate_value_count(max(math.prod(shape), math.prod(grid.shape)), "window_stride or block_stride")
    result, stacked_out = make_output(out, (len(stack), *shape), np.float32, is_single, stack)

    if margin.any():
        stack = np.pad(stack, [(0, 0), *((width, width) for width in _to_pair(margin + origin))], "reflect")
    parameters = (cell_size, block_size, bins, convention, signed, norm)
    blocks = grid.view_blocks(strided_hog(stack, white, False, parameters, grid, None, n_threads))
    spans = sliding_window_view(blocks, _to_pair(window_span), axis=(1, 2))
    _copy_windows(
        spans[:, :: window_step[0], :: window_step[1], :, :: block_step[0], :: block_step[1]], window, stacked_out
    )
    return result


def _validate_padding(padding: object) -> NDArray[np.int64]:
    widths = list(padding) if isinstance(padding, (tuple, list, np.ndarray)) else [padding, padding]
    if len(widths) != 2:
        raise ParameterError(f"padding must be an integer or a pair (rows, columns), not {padding!r}.")
    return np.array([validate_int(width, "padding", min_value=0) for width in widths])


def _to_pair(values: NDArray[np.int64]) -> tuple[int, int]:
    return int(values[0]), int(values[1])


def _copy_windows(windows: NDArray[np.float32], layout: BlockLayout, out: NDArray[np.float32]) -> None:
    """Copy (images, window rows, window columns, block_length, block rows, block columns) in the layout's order."""
    block_axes = (4, 5) if layout.is_row_major else (5, 4)
    ordered = windows.transpose(0, 1, 2, *block_axes, 3)
    out.reshape(ordered.shape)[...] = ordered
