"""Upright SURF-64 on a regular grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, overload

import numpy as np

from fastcxr.kernels._arrays import cache_if_hashable
from fastcxr.kernels._backends import get_backend
from fastcxr.kernels._surf_plan import BLOCK_WIDTHS, Grid
from fastcxr.kernels.device import DeviceArray, to_same_device

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


make_grid = cache_if_hashable(Grid)


@overload
def grid_surf(
    image: ArrayLike,
    step: int = ...,
    block_widths: int | Sequence[int] = ...,
    *,
    return_keypoints: Literal[False] = ...,
    out: DeviceArray | None = ...,
    n_threads: int | None = ...,
) -> NDArray[np.float32]: ...
@overload
def grid_surf(
    image: ArrayLike,
    step: int = ...,
    block_widths: int | Sequence[int] = ...,
    *,
    return_keypoints: Literal[True],
    out: DeviceArray | None = ...,
    n_threads: int | None = ...,
) -> tuple[NDArray[np.float32], NDArray[np.int32]]: ...
def grid_surf(
    image: ArrayLike,
    step: int = 8,
    block_widths: int | Sequence[int] = BLOCK_WIDTHS,
    *,
    return_keypoints: bool = False,
    out: DeviceArray | None = None,
    n_threads: int | None = None,
) -> NDArray[np.float32] | tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Return upright SURF-64 descriptors at every point of a grid, at each block width.

    A descriptor has unit length, or is zero for a flat patch. It holds `(sum u, sum v, sum |u|, sum |v|)` of Haar
    responses for 4 × 4 regions, row by row. Points near the border are kept, and edges are replicated. Box sums are
    exact for integers; floats are first rounded to about 2**-24 of the image's range.

    Parameters
    ----------
    image : array-like of shape (rows, columns) or (n_images, rows, columns)
    step : int
        Pixels between points. The first lies at (step + 1) // 2 - 1.
    block_widths : int or sequence of int
        Sides of the patches, in pixels. SURF's scale is a twentieth of that.
    return_keypoints : bool
        Also return the position and block width of each descriptor.
    out : array, optional
        Output buffer: C-contiguous, with the shape and dtype of the result.
    n_threads : int, optional
        Defaults to `default_threads()`. Never changes the result.

    Returns
    -------
    descriptors : float32 ndarray of shape (n_descriptors, 64) or (n_images, n_descriptors, 64)
        Ordered, slowest to fastest, by block width, x and y.
    keypoints : int32 ndarray of shape (n_descriptors, 3)
        x, y and block width. Only if `return_keypoints`.

    Notes
    -----
    Departures from the references: descriptors are upright and lie on a grid, with no detector. Edges are replicated,
    where MATLAB and OpenCV shrink each window.

    References
    ----------
    .. [1] Bay H, Ess A, Tuytelaars T, Van Gool L. Speeded-up robust features (SURF). Comput Vis Image Underst
       2008;110:346-359.

    Examples
    --------
    >>> from fastcxr import draw_phantom, kernels
    >>> kernels.grid_surf(draw_phantom()).shape
    (10000, 64)
    """
    backend = get_backend(image)
    stack, white, is_single = backend.convert_to_stack(image)
    grid = make_grid(stack.shape[1:], step, block_widths)
    descriptors = backend.grid_surf(stack, white, is_single, grid, out, n_threads)
    return (descriptors, to_same_device(descriptors, grid.compute_keypoints())) if return_keypoints else descriptors
