"""Histograms of oriented gradients."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr._utils.validation import validate_int_pair
from fastcxr.kernels._arrays import convert_to_stack
from fastcxr.kernels._backends import get_backend
from fastcxr.kernels._hog_plan import HogParameters, prepare_hog
from fastcxr.kernels._hog_stride import make_block_layout, validate_value_count
from fastcxr.kernels._images import run_on_stack
from fastcxr.kernels._offsets import remove_offsets
from fastcxr.kernels.device import DeviceArray

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def hog(
    images: ArrayLike,
    cell_size: int | tuple[int, int] = 16,
    convention: str = "dalal-triggs",
    *,
    block_size: int | tuple[int, int] = 2,
    block_stride: int | tuple[int, int] | None = None,
    bins: int = 9,
    signed: bool = False,
    norm: str = "L2-Hys",
    out: DeviceArray | None = None,
    n_threads: int | None = None,
) -> NDArray[np.float32]:
    """Return the histograms of oriented gradients of an image, or of each image in a stack.

    Leftover pixels at the right and bottom are ignored. A flat block gives zeros.

    Parameters
    ----------
    images : array-like of shape (rows, columns) or (n_images, rows, columns)
        White is 255 for uint8, 65535 for uint16 and 1 for other dtypes. "skimage" scales none.
    cell_size : int or (rows, columns)
        Pixels in a cell.
    convention : {"dalal-triggs", "opencv", "skimage"}
        "dalal-triggs" interpolates each vote over two bins and four cells, under a Gaussian of half the block width.
        "opencv" gives the values of `cv2.HOGDescriptor` with gamma correction off and the default `winSigma`, and
        "skimage" those of `skimage.feature.hog`, each in that library's order.
    block_size : int or (rows, columns)
        Cells in a block. With 1, every cell is normalised alone and appears once.
    block_stride : int or (rows, columns), optional
        Pixels between blocks. Defaults to `cell_size`. The image is processed once for each distinct position of a
        block within a cell: once for a multiple of `cell_size`, and four times for half of it.
    bins : int
        Orientation bins.
    signed : bool
        Spread the bins over 360 degrees, not 180.
    norm : {"L2-Hys", "L2", "L1", "L1-sqrt", "none"}
        How each block is normalised.
    out : array, optional
        Output buffer: C-contiguous, with the shape and dtype of the result.
    n_threads : int, optional
        Defaults to `default_threads()`. Never changes the result.

    Returns
    -------
    float32 ndarray of shape (n_features,) or (n_images, n_features)
        Each vector can be reshaped to `hog_shape`.

    Notes
    -----
    Departures from the references: the whole image is one window, in grey, with no gamma correction.

    References
    ----------
    .. [1] Dalal N, Triggs B. Histograms of oriented gradients for human detection. Proc CVPR 2005;1:886-893.

    Examples
    --------
    >>> from fastcxr import draw_phantom, kernels
    >>> kernels.hog(draw_phantom(), cell_size=16).shape
    (20736,)
    """
    backend = get_backend(images)
    stack, white, is_single = backend.convert_to_stack(images)
    parameters = (cell_size, block_size, bins, convention, signed, norm)
    if block_stride is None:
        return backend.hog(stack, white, is_single, parameters, out, n_threads)
    layout = make_block_layout(stack.shape[1:], cell_size, block_size, bins, convention, block_stride)
    validate_value_count(math.prod(layout.shape), "block_stride")
    return backend.strided_hog(stack, white, is_single, parameters, layout, out, n_threads)


def compute_stretched_hog(images: NDArray[Any], parameters: HogParameters, n_threads: int) -> NDArray[np.float32]:
    """Return the HoG features of the images after the min-max scaling of `resize(stretch=True)`."""
    stack = remove_offsets(convert_to_stack(images)[0])
    plan, length, block_rows, _ = prepare_hog(stack.shape[1:], 1.0, *parameters)
    out = np.empty((len(stack), length), np.float32)
    run_on_stack(partial(plan.run_stretched, stack, out), stack, block_rows, n_threads, block_rows)
    return out


def hog_shape(
    image_shape: int | tuple[int, int],
    cell_size: int | tuple[int, int] = 16,
    convention: str = "dalal-triggs",
    *,
    block_size: int | tuple[int, int] = 2,
    block_stride: int | tuple[int, int] | None = None,
    bins: int = 9,
) -> tuple[int, int, int, int, int]:
    """Return the shape of `hog`'s result before it is flattened.

    That is (block columns, block rows, cell columns, cell rows, bins), except for "skimage", where rows come first.

    Parameters
    ----------
    image_shape : int or (rows, columns)
        The shape of one image.
    cell_size, convention, block_size, block_stride, bins
        As for `hog`.

    Returns
    -------
    tuple of int

    Examples
    --------
    >>> from fastcxr import kernels
    >>> kernels.hog_shape((400, 400), cell_size=16)
    (24, 24, 2, 2, 9)
    """
    shape = validate_int_pair(image_shape, "image_shape")
    return make_block_layout(shape, cell_size, block_size, bins, convention, block_stride).shape
