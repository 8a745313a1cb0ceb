"""The linear algebra of discriminative common vectors, on a Gram or a scatter matrix.

With S the within-class scatter and U its leading eigenvectors, class j's common vector is (I - U U^T) mean_j. The
result is an orthonormal basis of the centred common vectors. Only products with U are needed, never U itself.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.linalg import blas, lapack

from fastcxr._utils.matrix import LazyMatrix
from fastcxr._utils.typing import FeatureMatrix, Floats, Indices
from fastcxr.exceptions import InputError
from fastcxr.kernels.device import DeviceArray, is_on_gpu, to_host
from fastcxr.linalg.tridiagonal import decompose_symmetric

EIGENVALUE_TOLERANCE = 1e-10
DECOMPOSITION_BYTES_PER_ENTRY = 28  # the matrix, its eigenvectors and LAPACK's workspace
_BLOCK_VALUES = 2**21
# float32 products are twice as fast. They are used where they resolve every retained eigenvalue: `alpha` is not tiny,
# and the effective rank, trace(G)^2 / trace(G^2), is large.
FLOAT32_MIN_ALPHA = 0.01
_FLOAT32_MIN_EFFECTIVE_RANK = 10


class Solution(NamedTuple):
    basis: Floats  # (samples or features, components): coefficients of the samples, or the directions themselves
    n_removed: int  # within-class directions projected out


def compute_centered_gram(X: FeatureMatrix, alpha: float, order: Indices | slice = slice(None)) -> NDArray[Any]:
    """Return the Gram matrix of the centred rows `X[order]`, in float32 if that is accurate enough for `alpha`."""
    if X.dtype == np.float32 and alpha >= FLOAT32_MIN_ALPHA:
        gram = _compute_gram(X, np.float32, order)
        with np.errstate(all="ignore"):
            squared_norm = np.einsum("ij,ij->", gram, gram, dtype=np.float64)
            if _FLOAT32_MIN_EFFECTIVE_RANK * squared_norm <= float(gram.trace()) ** 2 < np.inf:
                return gram
    return _compute_gram(X, np.float64, order)


def _compute_gram(X: FeatureMatrix, dtype: DTypeLike, order: Indices | slice) -> NDArray[Any]:
    """Return the centred Gram matrix in `dtype`, accumulated over column blocks to avoid copying `X`."""
    width = max(2048 if isinstance(X, LazyMatrix) else 512, _BLOCK_VALUES // len(X))
    blocks = (X[order, start : start + width] for start in range(0, X.shape[1], width))
    centred = ((block.astype(dtype, copy=False) - block.mean(axis=0)).T for block in blocks)
    with np.errstate(all="ignore"):  # the caller reports NaN and overflow
        return symmetrize_lower(accumulate_scatter(centred, len(X), dtype))


def symmetrize_lower(lower: NDArray[Any]) -> NDArray[Any]:
    """Fill the upper triangle of a matrix in Fortran order, in place, and return it in C order."""
    for start in range(0, len(lower), 128):
        stop = start + 128
        corner = np.tril(lower[start:stop, start:stop])
        lower[start:stop, start:stop] = corner + np.tril(corner, -1).T
        lower[start:stop, stop:] = lower[stop:, start:stop].T
    return lower.T


def accumulate_scatter(blocks: Iterable[DeviceArray], dimension: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return the lower triangle of the sum of `block.T @ block`, in host memory. GPU blocks use the GPU."""
    total: DeviceArray = None
    syrk = blas.get_blas_funcs("syrk", dtype=dtype)
    for block in blocks:
        if is_on_gpu(block):
            total = block.T @ block + (0 if total is None else total)
            continue
        total = np.zeros((dimension, dimension), dtype=dtype, order="F") if total is None else total
        is_fortran = block.flags.f_contiguous
        total = syrk(1, block if is_fortran else block.T, 1, total, trans=is_fortran, lower=True, overwrite_c=True)
    return np.asfortranarray(np.tril(to_host(total))) if is_on_gpu(total) else total


def solve_from_gram(
    gram: NDArray[Any], classes: NDArray[np.intp], alpha: float, n_labelled_classes: int | None = None
) -> Solution:
    """Return the coefficients G such that the DCV directions are X^T G.

    Each column of G sums to zero, so the result is independent of the origin of X. Only the first `n_labelled_classes`
    classes are discriminated.
    """
    indicator = np.eye(classes.max() + 1)[classes]
    mean_weights = indicator / indicator.sum(axis=0)
    trace = abs(gram.trace(dtype=np.float64))
    # The products are in float64, and the blocks avoid a float64 copy of `gram`.
    mean_products = np.concatenate([gram[start : start + 64] @ mean_weights for start in range(0, len(gram), 64)])
    mean_gram = mean_weights.T @ mean_products
    # Subtract each sample's class mean on both sides, as one symmetric low-rank update.
    half_update = mean_products - indicator @ mean_gram / 2
    left, right = np.c_[half_update, indicator], np.c_[indicator, half_update].T
    within = np.empty(gram.shape, gram.dtype)
    for start in range(0, len(gram), 64):
        rows = slice(start, start + 64)
        within[rows] = gram[rows] - left[rows] @ right
    cross_products = center_class_rows((mean_products - indicator @ mean_gram)[:, :n_labelled_classes])
    epsilon = float(np.finfo(gram.dtype).eps)
    weights, n_removed = _apply_leading_eigenpairs(
        within.T, cross_products, alpha, power=-1, noise=epsilon * trace, max_count=len(within)
    )
    coefficients = center_class_rows(mean_weights[:, :n_labelled_classes]) - (
        weights - indicator @ (mean_weights.T @ weights)
    )
    inner_products = (
        center_class_rows(center_class_rows(mean_gram[:n_labelled_classes, :n_labelled_classes]).T)
        - cross_products.T @ weights
    )
    noise = 100 * epsilon * (trace / len(gram) * np.square(coefficients).sum(axis=0).max() + np.abs(mean_gram).max())
    return Solution(coefficients @ compute_orthonormalizer(inner_products, noise, alpha), n_removed)


def solve_from_scatter(
    scatter: Floats, means: Floats, alpha: float, total: float | None = None, noise: float = 0
) -> Solution:
    """Return the DCV directions, given the lower triangle of the within-class `scatter`, which is overwritten."""
    centred = center_class_rows(means.T)
    # With few features, the cutoff can fall within the last eigenvalue. That direction is then retained.
    max_count = len(scatter) - (alpha > 0)
    if not len(scatter):  # all samples are equal
        scatter, centred = np.zeros((1, 1)), np.zeros((1, len(means)))
    removed, n_removed = _apply_leading_eigenpairs(
        scatter, centred, alpha, power=0, noise=noise, max_count=max_count, total=total
    )
    common_vectors = centred - removed
    noise = 1e-18 * np.square(centred).sum() + 1e-28 * np.square(means).sum()
    return Solution(
        common_vectors @ compute_orthonormalizer(common_vectors.T @ common_vectors, noise, alpha), n_removed
    )


def center_class_rows(by_class: Floats) -> Floats:
    return by_class - by_class.mean(axis=1, keepdims=True)


def count_leading_eigenvalues(eigenvalues: Floats, alpha: float, noise: float = 0, total: float | None = None) -> int:
    """Return how many of the descending `eigenvalues` are needed to reach `1 - alpha` of their sum."""
    eigenvalues = eigenvalues[eigenvalues > max(noise, EIGENVALUE_TOLERANCE * eigenvalues.max(initial=0))]
    if alpha == 0:
        return len(eigenvalues)
    sums = np.concatenate([[0], np.cumsum(eigenvalues)])
    return min(len(eigenvalues), int(np.searchsorted(sums, (1 - alpha) * (sums[-1] if total is None else total))))


def _apply_leading_eigenpairs(
    matrix: Floats, vectors: Floats, alpha: float, power: int, noise: float, max_count: int, total: float | None = None
) -> tuple[Floats, int]:
    """Return `V diag(eigenvalues ** power) V^T vectors` over the leading eigenpairs of `matrix`, and their count.

    `matrix` is overwritten. The eigenvectors stay in the basis of the tridiagonal form: transforming the few `vectors`
    to that basis and back avoids transforming all eigenvectors, which is a third of a full decomposition.
    """
    n = len(matrix)
    packed, ormqr = np.asfortranarray(matrix), lapack.get_lapack_funcs("ormqr", dtype=matrix.dtype)
    eigenvalues, eigenvectors, scales = decompose_symmetric(packed)
    count = min(max_count, count_leading_eigenvalues(eigenvalues[::-1].astype(np.float64), alpha, noise, total))
    if count == 0:
        return np.zeros_like(vectors), 0
    # Reflector i starts one row below the diagonal: the layout of a QR factor that starts at the second value.
    reflectors = packed.ravel(order="F")[1 : n * (n - 1) + 1].reshape((n, n - 1), order="F")
    reflectors[-1] = 0

    def apply_reflectors(block: Floats, transpose: str) -> Floats:
        if n == 1:
            return block
        shifted = np.concatenate([block[1:], np.zeros_like(block[:1])])
        rotated = ormqr("L", transpose, reflectors, scales, shifted, lwork=block.shape[1])[0]
        return np.concatenate([block[:1], rotated[:-1]])

    leading = eigenvectors[:, n - count :]
    coefficients = (
        leading.T @ apply_reflectors(vectors.astype(matrix.dtype), "T") * eigenvalues[n - count :, None] ** power
    )
    return apply_reflectors(leading @ coefficients, "N").astype(np.float64), count


def compute_orthonormalizer(inner_products: Floats, noise: float, alpha: float) -> Floats:
    """Return the matrix that maps vectors with these `inner_products` to their orthonormal principal axes."""
    eigenvalues, eigenvectors = np.linalg.eigh(inner_products)
    eigenvalues, eigenvectors = eigenvalues[:0:-1], eigenvectors[:, :0:-1]  # centring leaves one eigenvalue at zero
    is_retained = eigenvalues > max(noise, 1e-13 * eigenvalues[0])
    if not is_retained.any():
        raise InputError(
            f"DCV with alpha={alpha} finds no discriminant direction: the class means are equal, "
            f"or differ only along directions of within-class variance. Increase alpha, or use "
            "more features than samples."
        )
    eigenvalues, eigenvectors = eigenvalues[is_retained], eigenvectors[:, is_retained]
    # Fix the arbitrary sign, so that all solvers and platforms agree: the first nonzero class is negative.
    first_nonzero = np.argmax(np.abs(eigenvectors) > 1e-3, axis=0)
    return eigenvectors * -np.sign(eigenvectors[first_nonzero, np.arange(len(eigenvalues))]) / np.sqrt(eigenvalues)
