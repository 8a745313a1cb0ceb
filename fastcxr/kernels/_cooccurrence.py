"""Grey-level co-occurrence matrices and their properties, with scikit-image's signatures and values."""

from __future__ import annotations

import math
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr._utils.validation import validate_choice, validate_int
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import check_pixel_count, convert_images, make_contiguous
from fastcxr.kernels._radiomics import validate_mask

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import ArrayLike, NDArray

    Floats = NDArray[np.float64]

MAX_MATRIX_VALUES = 2**30
_MIN_STANDARD_DEVIATION = 1e-15  # below which the correlation is 1

_DIFFERENCE_WEIGHTS: dict[str, Callable[[Floats], Floats]] = {
    "contrast": np.square,
    "dissimilarity": np.abs,
    "homogeneity": lambda difference: 1 / (1 + difference**2),
}
PROPERTIES = (*_DIFFERENCE_WEIGHTS, "ASM", "energy", "correlation", "mean", "variance", "std", "entropy")


def graycomatrix(
    image: ArrayLike,
    distances: ArrayLike,
    angles: ArrayLike,
    levels: int | None = None,
    symmetric: bool = False,
    normed: bool = False,
    *,
    mask: ArrayLike | None = None,
) -> NDArray[Any]:
    """Return the grey-level co-occurrence matrices of an image, as `skimage.feature.graycomatrix` does.

    Parameters
    ----------
    image : array-like of shape (rows, columns)
        Integers from 0 to `levels - 1`.
    distances : array-like of shape (n_distances,)
        In pixels.
    angles : array-like of shape (n_angles,)
        In radians. A pixel's neighbour is `distance * sin(angle)` rows below it and `distance * cos(angle)` columns to
        its right, each rounded.
    levels : int, optional
        Defaults to 256 for 8-bit images, and is required for others.
    symmetric : bool
        Count each pair in both orders.
    normed : bool
        Divide each matrix by its sum. A matrix without a pair stays zero.
    mask : array-like of shape (rows, columns), optional
        Non-zero is inside. Only pairs with both pixels inside are counted, and other pixels may have any value.

    Returns
    -------
    ndarray of shape (levels, levels, n_distances, n_angles)
        Element [i, j, d, a] counts the pixels of level i whose neighbour has level j. It is uint32, or float64 if
        `normed`.

    References
    ----------
    .. [1] Haralick RM, Shanmugam K, Dinstein I. Textural features for image classification. IEEE Trans Syst Man Cybern
       1973;SMC-3:610-621.

    Examples
    --------
    >>> from fastcxr import kernels
    >>> kernels.graycomatrix([[0, 0, 1], [1, 1, 1]], [1], [0], levels=2)[:, :, 0, 0].tolist()
    [[1, 1], [0, 2]]
    """
    pixels = _validate_image(image)
    distance_list, angle_list = _validate_numbers(distances, "distances"), _validate_numbers(angles, "angles")
    if levels is None and pixels.itemsize > 1:
        raise ParameterError(f"levels is required for an image of {pixels.dtype}. Pass its largest value plus 1.")
    level_count = 256 if levels is None else validate_int(levels, "levels")
    shape = (level_count, level_count, len(distance_list), len(angle_list))
    if math.prod(shape) > MAX_MATRIX_VALUES:
        raise ParameterError(
            f"levels={level_count:,} gives matrices of shape {shape}, which exceeds the limit of "
            f"{MAX_MATRIX_VALUES:,} values. Bin the image into fewer levels."
        )
    region = None if mask is None else _validate_region(mask, pixels.shape)
    pixels = _convert_levels(pixels if region is None else pixels * region, level_count)
    offsets = _compute_offsets(distance_list, angle_list, pixels.shape)

    counts = np.zeros((level_count, level_count, len(offsets)), np.uint32)
    _native.count_cooccurrences(pixels, None if region is None else region.view(np.uint8), offsets, counts)
    if not (symmetric or normed):
        return counts.reshape(shape)
    result = np.zeros(counts.shape, np.float64 if normed else np.uint32)
    totals = _count_pairs(offsets, pixels.shape, region) * (2.0 if symmetric else 1.0)
    _native.scale_cooccurrences(counts, bool(symmetric), np.maximum(totals, 1), result)
    return result.reshape(shape)


def _validate_image(image: ArrayLike) -> NDArray[Any]:
    pixels = convert_images(image)
    if pixels.dtype.kind not in "bui":
        raise InputError(f"image must be an array of integers, not of {pixels.dtype}. Bin it into grey levels first.")
    if pixels.ndim != 2 or not pixels.size:
        raise InputError(f"image must have shape (rows, columns), not {pixels.shape}. Pass one grey image at a time.")
    check_pixel_count(*pixels.shape)
    return pixels


def _validate_numbers(values: ArrayLike, name: str) -> list[float]:
    error = ParameterError(f"{name} must be a non-empty list of finite numbers, such as [1].")
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise error from None
    if array.ndim != 1 or not array.size or not np.isfinite(array).all():
        raise error
    return list(array.tolist())


def _validate_region(mask: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    # A boolean array from Pillow stores True as 255, and the kernel needs 1.
    region = make_contiguous(validate_mask(mask, shape).view(np.uint8) != 0, bool)
    if not region.any():
        raise InputError("the mask is empty. Mark the region with non-zero values, or pass mask=None.")
    return region


def _convert_levels(pixels: NDArray[Any], level_count: int) -> NDArray[Any]:
    """Return `pixels` as uint8 or uint16. Raise InputError if one is not in `range(level_count)`."""
    if pixels.dtype != np.uint8 or level_count < 256:
        low, high = int(pixels.min()), int(pixels.max())
        if low < 0 or high >= level_count:
            raise InputError(
                f"image has values from {low} to {high}, but levels={level_count} allows 0 to {level_count - 1}. "
                "Shift or bin the image, or increase levels."
            )
    return make_contiguous(pixels, np.uint8 if level_count <= 256 or pixels.itemsize == 1 else np.uint16)


def _compute_offsets(distances: list[float], angles: list[float], shape: tuple[int, ...]) -> NDArray[np.intp]:
    """Return the (row, column) offset of each distance and angle, clipped to `shape`, where there are no pairs."""
    exact = np.array(
        [(math.sin(angle) * length, math.cos(angle) * length) for length, angle in product(distances, angles)]
    )
    return np.clip(exact + np.copysign(0.5, exact), np.negative(shape), shape).astype(np.intp)


def _count_pairs(offsets: NDArray[np.intp], shape: tuple[int, ...], region: NDArray[np.bool_] | None) -> NDArray[Any]:
    overlaps = np.subtract(shape, np.abs(offsets))
    if region is None:
        return overlaps.prod(axis=1)
    pair_counts = []
    for (dy, dx), (rows, columns) in zip(offsets.tolist(), overlaps.tolist(), strict=True):
        first, second = region[max(0, -dy) :, max(0, -dx) :], region[max(0, dy) :, max(0, dx) :]
        pair_counts.append(np.count_nonzero(first[:rows, :columns] & second[:rows, :columns]))
    return np.array(pair_counts)


def graycoprops(P: ArrayLike, prop: str = "contrast") -> NDArray[np.float64]:
    """Return a property of each co-occurrence matrix, as `skimage.feature.graycoprops` does.

    Each matrix is first divided by its sum, which gives p[i, j].

    Parameters
    ----------
    P : array-like of shape (levels, levels, n_distances, n_angles)
        As `graycomatrix` returns it.
    prop : str
        "contrast", "dissimilarity" and "homogeneity" are the means of (i - j)², `|i - j|` and 1 / (1 + (i - j)²).
        "ASM" is the sum of p², and "energy" its root. "mean", "variance" and "std" are those of i. "correlation" is
        that of i and j, or 1 if either is constant. "entropy" is the sum of -p ln(p).

    Returns
    -------
    float64 ndarray of shape (n_distances, n_angles)

    Examples
    --------
    >>> from fastcxr import kernels
    >>> matrices = kernels.graycomatrix([[0, 0, 1], [1, 1, 1]], [1], [0], levels=2)
    >>> kernels.graycoprops(matrices, "contrast").tolist()
    [[0.25]]
    """
    prop = validate_choice(prop, "prop", PROPERTIES)
    array = np.asarray(P)
    if array.dtype.kind not in "buif" or array.ndim != 4 or array.shape[0] != array.shape[1] or not array.size:
        raise InputError(
            "P must be an array of numbers of shape (levels, levels, n_distances, n_angles), "
            f"not {array.dtype} of shape {array.shape}."
        )
    matrices = make_contiguous(array, np.uint32 if array.dtype == np.uint32 else np.float64)
    return _compute_property(matrices.reshape(len(array), len(array), -1), prop).reshape(array.shape[2:])


def _compute_property(matrices: NDArray[Any], prop: str) -> Floats:
    if prop in _DIFFERENCE_WEIGHTS:
        differences = np.arange(1.0 - len(matrices), len(matrices))
        by_difference = _sum_rows(matrices, shift=1)
        return _DIFFERENCE_WEIGHTS[prop](differences) @ by_difference / _compute_totals(by_difference)

    by_row = np.zeros(matrices.shape[1:])
    squares = np.zeros_like(by_row) if prop in ("ASM", "energy") else None
    _native.sum_matrix_columns(matrices, by_row, squares)
    if squares is not None:
        second_moment = squares.sum(axis=0) / _compute_totals(by_row) ** 2
        return second_moment if prop == "ASM" else np.sqrt(second_moment)
    if prop == "entropy":
        entropy = np.zeros(matrices.shape[2])
        _native.sum_entropy_terms(matrices, _compute_totals(by_row), entropy)
        return entropy
    mean, variance = _compute_moments(by_row)
    if prop == "correlation":
        return _compute_correlation(matrices, variance)
    return {"mean": mean, "variance": variance, "std": np.sqrt(variance)}[prop]


def _sum_rows(matrices: NDArray[Any], shift: int) -> Floats:
    """Return the sums of each matrix by column if `shift` is 0, and by diagonal if it is 1."""
    level_count, _, matrix_count = matrices.shape
    sums = np.zeros((level_count + shift * (level_count - 1), matrix_count))
    _native.sum_matrix_rows(matrices, shift, sums)
    return sums


def _compute_totals(marginals: Floats) -> Floats:
    """Return the sum of each matrix, or 1 for an empty one."""
    totals = marginals.sum(axis=0)
    if not np.isfinite(totals).all():
        raise InputError("P contains NaN or infinity. Pass the result of graycomatrix.")
    return np.where(totals == 0, 1, totals)


def _compute_moments(marginals: Floats) -> tuple[Floats, Floats]:
    """Return the mean and variance of the row index, under each column of weights."""
    probabilities, indices = marginals / _compute_totals(marginals), np.arange(len(marginals), dtype=np.float64)
    mean = indices @ probabilities
    return mean, (probabilities * (indices[:, None] - mean) ** 2).sum(axis=0)


def _compute_correlation(matrices: NDArray[Any], row_variance: Floats) -> Floats:
    _, column_variance = _compute_moments(_sum_rows(matrices, shift=0))
    _, difference_variance = _compute_moments(_sum_rows(matrices, shift=1))
    covariance = (row_variance + column_variance - difference_variance) / 2
    is_defined = np.minimum(row_variance, column_variance) >= _MIN_STANDARD_DEVIATION**2
    return np.divide(
        covariance, np.sqrt(row_variance * column_variance), out=np.ones_like(covariance), where=is_defined
    )
