"""Anti-aliased resizing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastcxr._utils.validation import validate_int_pair
from fastcxr.kernels._arrays import check_pixel_count
from fastcxr.kernels._backends import get_backend
from fastcxr.kernels.device import DeviceArray

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def resize(
    images: ArrayLike,
    size: int | tuple[int, int],
    *,
    stretch: bool = False,
    out: DeviceArray | None = None,
    n_threads: int | None = None,
) -> NDArray[np.float32]:
    """Resize with a triangle filter that widens when shrinking, like Pillow's BILINEAR.

    Parameters
    ----------
    images : array-like of shape (rows, columns) or (n_images, rows, columns)
        uint8 is divided by 255 and uint16 by 65535. Other dtypes are not scaled.
    size : int or (rows, columns)
        The aspect ratio is not kept.
    stretch : bool
        Afterwards map each image's minimum to 0 and its maximum to 1. A constant image becomes zeros.
    out : array, optional
        Output buffer: C-contiguous, with the shape and dtype of the result.
    n_threads : int, optional
        Defaults to `default_threads()`. Never changes the result.

    Returns
    -------
    float32 ndarray of shape size or (n_images, *size)

    Examples
    --------
    >>> from fastcxr import draw_phantom, kernels
    >>> kernels.resize(draw_phantom(), (100, 50)).shape
    (100, 50)
    """
    rows, columns = validate_int_pair(size, "size")
    check_pixel_count(rows, columns, "size")
    backend = get_backend(images)
    stack, white, is_single = backend.convert_to_stack(images)
    if stretch:
        stack = backend.remove_offsets(stack)
    return backend.resize(stack, white, is_single, (rows, columns), bool(stretch), out, n_threads)
