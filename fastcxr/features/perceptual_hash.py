"""Perceptual hashes, which are nearly invariant to resizing, compression, brightness and contrast.

A hash is two concatenated unit vectors. The first is computed from the unaligned image. The second is computed from the
lung-aligned image, and so is also nearly invariant to cropping.
"""

from __future__ import annotations

from functools import cache
from itertools import pairwise, starmap
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.anatomy.finder import warp_affine
from fastcxr.features.preprocessing import View
from fastcxr.kernels.internal import HASH_SIDE_LENGTH, NativeFeature, make_hash_feature

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Float32Array = NDArray[np.float32]

PERCEPTUAL_HASH_LENGTH = 980  # both vectors together; part of the store format
_VIEW_SHAPE = (400, 400)
HASH_VIEW = View(_VIEW_SHAPE)  # both vectors are resampled from this view, so a large image is read only once

_SIDE_LENGTH = HASH_SIDE_LENGTH
_SHAPE = (_SIDE_LENGTH, _SIDE_LENGTH)
_REGISTRATION_ITERATIONS = 6

_FREQUENCIES = np.arange(24)
_PIXEL_CENTRES = ((np.arange(_SIDE_LENGTH) + 0.5) / _SIDE_LENGTH).astype(np.float32)
_DCT_BASIS = np.cos(np.pi * _FREQUENCIES[:, None] * _PIXEL_CENTRES).astype(np.float32)
_EQUAL_NORM_DCT_BASIS = _DCT_BASIS * np.where(_FREQUENCIES, 1, 0.5**0.5).astype(np.float32)[:, None]
_FREQUENCY_MASK = np.hypot(_FREQUENCIES[:, None], _FREQUENCIES) >= 10  # lower frequencies are similar in all chests
_EDGE_TAPER = np.minimum(1, np.minimum(_PIXEL_CENTRES, 1 - _PIXEL_CENTRES) / 0.15)
_TAPER_WINDOW = np.outer(_EDGE_TAPER, _EDGE_TAPER)  # down-weights the border, which cropping removes

# Each half of a hash holds DCT coefficients, so transforming the image transforms the hash: a flip negates the odd
# frequencies along its axis, transposition permutes the coefficients, and inversion negates them all.
_ROW_FREQUENCIES, _COLUMN_FREQUENCIES = np.nonzero(_FREQUENCY_MASK)
TRANSPOSED_ORDER = np.lexsort((_ROW_FREQUENCIES, _COLUMN_FREQUENCIES))
_PARITIES = 2 * (_ROW_FREQUENCIES % 2) + _COLUMN_FREQUENCIES % 2
# In this order the coefficients form four blocks, and flips and inversion negate an even number of blocks.
PARITY_ORDER = np.argsort(_PARITIES, kind="stable")
PARITY_BLOCKS = tuple(starmap(slice, pairwise([0, *np.cumsum(np.bincount(_PARITIES)).tolist()])))
# The affine transform from the aligned frame of an image to that of its mirror image: the median over 79 NIH images.
# It is a flip with a shear, because the mean lung outline is asymmetric.
_ALIGNED_MIRROR = np.array([[-1.0, -0.021, 1.006], [-0.091, 1.003, 0.044]])


def _make_blur_matrix(sigma: float) -> Float32Array:
    """Return the matrix of a truncated 1-D Gaussian filter with standard deviation `sigma`. Each row sums to 1."""
    offsets = np.arange(_SIDE_LENGTH)[:, None] - np.arange(_SIDE_LENGTH)
    weights = np.exp(-0.5 * (offsets / sigma) ** 2).astype(np.float32)
    truncated_weights = np.where(weights > 1e-4, weights, 0)
    return truncated_weights / truncated_weights.sum(axis=1, keepdims=True)


@cache
def get_hash_feature() -> NativeFeature:
    """Return the feature that computes a hash from `HASH_VIEW`. csrc/native_hash.pxi gives the definition."""
    bases = np.stack([_DCT_BASIS, _EQUAL_NORM_DCT_BASIS])
    windows = np.stack([np.ones_like(_TAPER_WINDOW), _TAPER_WINDOW])
    return make_hash_feature(_VIEW_SHAPE, _make_blur_matrix(1.5), bases, windows, _FREQUENCY_MASK)


def _compute_dct(image: Float32Array, basis: Float32Array) -> Float32Array:
    """Return the 2-D DCT coefficients of `image` that `_FREQUENCY_MASK` selects."""
    return (basis @ image @ basis.T)[_FREQUENCY_MASK]


def mirror_aligned_hashes(vectors: Float32Array) -> Float32Array:
    """Estimate the aligned halves of the mirror images' hashes from `vectors`, the aligned halves of the originals."""
    mirrored = vectors @ _compute_mirror_matrix()
    mirrored /= np.sqrt(np.einsum("ij,ij->i", mirrored, mirrored))[:, None] + np.float32(1e-9)
    return mirrored


@cache
def _compute_mirror_matrix() -> Float32Array:
    basis_images = map(_reconstruct_image, np.eye(len(_PARITIES), dtype=np.float32))
    warped_images = (warp_affine(image, _ALIGNED_MIRROR * _SIDE_LENGTH, _SHAPE) for image in basis_images)
    return np.stack([_compute_dct(image, _EQUAL_NORM_DCT_BASIS) for image in warped_images])


def compute_registered_cosine(first: Float32Array, second: Float32Array) -> float:
    """Return the cosine similarity of the aligned hash halves `first` and `second` after affine registration.

    Registration corrects small differences between the two lung outlines. It uses the inverse compositional algorithm
    of Baker and Matthews.
    """
    fixed_image, moving_image = _reconstruct_image(first), _reconstruct_image(second)
    y_gradient, x_gradient = np.gradient(fixed_image, 1 / _SIDE_LENGTH)
    homogeneous_coordinates = _PIXEL_CENTRES[None, :], _PIXEL_CENTRES[:, None], 1
    jacobian = np.stack(
        [gradient * coordinate for gradient in (x_gradient, y_gradient) for coordinate in homogeneous_coordinates]
    ).reshape(6, -1)
    pseudoinverse = np.linalg.solve(jacobian @ jacobian.T + 1e-6 * np.eye(6), jacobian)
    fixed = fixed_image.ravel()

    affine, max_cosine = np.eye(3), 0.0
    for _ in range(_REGISTRATION_ITERATIONS):
        warped = warp_affine(moving_image, affine[:2] * _SIDE_LENGTH, _SHAPE).ravel()
        warped /= np.linalg.norm(warped) + 1e-9
        cosine = float(warped @ fixed)
        max_cosine = max(max_cosine, cosine)
        step = pseudoinverse @ (warped / max(cosine, 0.3) - fixed)
        if np.abs(step).max() > 0.25:  # registration diverges for unrelated images
            break
        affine = affine @ np.linalg.inv(np.eye(3) + np.r_[step, 0, 0, 0].reshape(3, 3))
    return max_cosine


def _reconstruct_image(vector: Float32Array) -> Float32Array:
    """Return the unit-norm inverse DCT of `vector`, the aligned half of a hash."""
    coefficients = np.zeros(_FREQUENCY_MASK.shape, dtype=np.float32)
    coefficients[_FREQUENCY_MASK] = vector
    image = _EQUAL_NORM_DCT_BASIS.T @ coefficients @ _EQUAL_NORM_DCT_BASIS
    return image / (np.linalg.norm(image) + np.float32(1e-9))
