"""Local binary patterns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.kernels._backends import get_backend
from fastcxr.kernels._lbp_plan import make_lbp_pattern
from fastcxr.kernels.device import DeviceArray

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def lbp(
    images: ArrayLike,
    points: int = 8,
    radius: float = 1,
    method: str = "uniform",
    *,
    out: DeviceArray | None = None,
    n_threads: int | None = None,
) -> NDArray[np.unsignedinteger[Any]]:
    """Return each pixel's local binary pattern, as `skimage.feature.local_binary_pattern` defines it.

    Points lie anticlockwise from the right and are sampled bilinearly; outside the image they are 0. A bit is set if
    its point is at least the centre. Codes are the same on every processor.

    Parameters
    ----------
    images : array-like of shape (rows, columns) or (n_images, rows, columns)
    points : int
        Up to 255 for the uniform methods, else 32.
    radius : float
        The distance of the points from the centre, in pixels.
    method : {"uniform", "nri_uniform", "default", "ror"}
        "uniform" counts the ones of a pattern with at most two changes, and gives points + 1 otherwise. "nri_uniform"
        also distinguishes its rotations. "default" is the bits themselves, and "ror" their minimum over rotations.
    out : array, optional
        Output buffer: C-contiguous, with the shape and dtype of the result.
    n_threads : int, optional
        Defaults to `default_threads()`. Never changes the result.

    Returns
    -------
    ndarray of the images' shape, of the narrowest unsigned type that holds the codes

    Notes
    -----
    Departures from the references: the contrast measure, VAR, is not offered.

    References
    ----------
    .. [1] Ojala T, Pietikäinen M, Mäenpää T. Multiresolution gray-scale and rotation invariant texture classification
       with local binary patterns. IEEE Trans Pattern Anal Mach Intell 2002;24:971-987.

    Examples
    --------
    >>> from fastcxr import draw_phantom, kernels
    >>> int(kernels.lbp(draw_phantom(), points=8).max())
    9
    """
    backend = get_backend(images)
    stack, white, is_single = backend.convert_to_stack(images)
    return backend.lbp(stack, white, is_single, make_lbp_pattern(points, radius, method), out, n_threads)
