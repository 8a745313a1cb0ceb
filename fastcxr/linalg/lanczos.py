"""Applies DCV's eigenvalue cutoff to a matrix that is too large to decompose, in quadratic instead of cubic time.

Common vectors need one function of the within-class matrix A, applied to a few vectors. The Lanczos process computes
that from products with A alone, provided that the function is smooth. The cutoff is therefore a steep sigmoid, which
rises from 0.1 to 0.9 within 25% of its midpoint. Random probes estimate the spectral density, and so the cutoff that
retains `alpha` of the variance. Among thousands of closely spaced eigenvalues, a hard cutoff is no more meaningful.

Many problems advance together, so that one pass over the matrix computes all their products.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.linalg import eigh_tridiagonal
from scipy.optimize import brentq
from scipy.special import expit

from fastcxr import kernels
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.base import limit_blas_threads
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads

_SIGMOID_STEEPNESS = 10
_CHECK_INTERVAL, _MAX_STEPS = 10, 400
_MAX_KERNEL_ROWS = 24  # up to this row count, the projection kernel is faster than BLAS
_MAX_SEGMENTS = 16
_TOLERANCE = 0.05  # on the relative change of the result between convergence checks


def count_probes(dimension: int) -> int:
    """Return the number of random probes. It decreases with `dimension`, as each probe is more accurate."""
    return min(8, -(-8000 // dimension))


class LanczosProcess:
    """Independent Lanczos iterations, one for each row of `start_vectors`.

    The operator A is the shared matrix restricted to `indices`, minus `spikes.T @ spikes`, with the span of
    `group_basis` projected out on both sides. The rows of `group_basis` are unit vectors, each constant on one group.
    """

    def __init__(
        self,
        start_vectors: NDArray[Any],
        dtype: DTypeLike,
        indices: Indices | slice = slice(None),
        spikes: NDArray[Any] | None = None,
        group_basis: NDArray[Any] | None = None,
    ) -> None:
        self.indices = indices
        self.spikes = spikes
        self.group_basis = group_basis
        self.n_steps = 0
        n_vectors, dimension = start_vectors.shape
        self.basis = np.empty((n_vectors, _MAX_STEPS + 1, dimension), dtype)  # only written pages use memory
        self.diagonal, self.off_diagonal = np.zeros((2, n_vectors, _MAX_STEPS))
        self.start_norms = self._append_vectors(start_vectors.astype(dtype))

    @classmethod
    def from_random_probes(
        cls,
        dimension: int,
        dtype: DTypeLike,
        indices: Indices | slice = slice(None),
        group_basis: NDArray[Any] | None = None,
    ) -> Self:
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (count_probes(dimension), dimension))
        return cls(probes, dtype, indices, group_basis=group_basis)

    @property
    def current_vectors(self) -> NDArray[Any]:
        return self.basis[:, self.n_steps]

    def run_step(self, product: NDArray[Any]) -> None:
        """Extend the basis, given the `product` of the shared matrix and `current_vectors`, which is overwritten."""
        step, basis, current = self.n_steps, self.basis[:, : self.n_steps + 1], self.current_vectors
        if self.spikes is not None:
            product -= current @ self.spikes.T @ self.spikes
        self.diagonal[:, step] = projections = np.einsum("ij,ij->i", product, current)
        product -= projections[:, None] * current
        if step:
            product -= self.off_diagonal[:, step - 1, None].astype(product.dtype) * self.basis[:, step - 1]
        product -= ((basis @ product[..., None]).swapaxes(1, 2) @ basis)[:, 0]  # full reorthogonalisation
        self.n_steps += 1
        self.off_diagonal[:, step] = self._append_vectors(product)

    def _append_vectors(self, vectors: NDArray[Any]) -> Floats:
        """Centre and normalise `vectors`, store them as `current_vectors`, and return their norms."""
        if self.group_basis is not None:
            vectors -= vectors @ self.group_basis.T @ self.group_basis
        norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
        np.divide(vectors, np.maximum(norms, 1e-30).astype(vectors.dtype)[:, None], out=self.current_vectors)
        return norms

    def compute_spectra(self) -> tuple[Floats, Floats]:
        """Return the eigenvalues and eigenvectors of each start vector's tridiagonal matrix."""
        bands = zip(self.diagonal[:, : self.n_steps], self.off_diagonal[:, : self.n_steps - 1], strict=True)
        spectra = (eigh_tridiagonal(*band, lapack_driver="stevd") for band in bands)
        eigenvalues, eigenvectors = zip(*spectra, strict=True)
        return np.maximum(eigenvalues, 1e-300), np.array(eigenvectors)


class FilterProblem(NamedTuple):
    vectors: LanczosProcess
    probes: LanczosProcess  # shared by all problems on the same rows
    retained_variance: float  # the variance below the cutoff


class FilterResult(NamedTuple):
    vectors: Floats  # (n_vectors, dimension)
    n_removed: int


# Takes the eigenvalues and their sigmoid weights, and returns the factor for each eigenvalue.
SpectralFilter = Callable[[Floats, Floats], Floats]


def apply_spectral_filter(
    matrix: NDArray[Any], problems: Sequence[FilterProblem], spectral_filter: SpectralFilter, n_jobs: int | None
) -> list[FilterResult | None]:
    """Return `spectral_filter(A, sigmoid(A))` times each problem's vectors, or None where it does not converge."""
    results: list[FilterResult | None] = [None] * len(problems)
    # The previous estimate of each problem that has not converged.
    pending: dict[int, NDArray[Any] | float] = dict.fromkeys(range(len(problems)), np.inf)
    for _ in range(_MAX_STEPS // _CHECK_INTERVAL):
        probes = dict.fromkeys(problems[index].probes for index in pending)
        _advance_processes(matrix, [*(problems[index].vectors for index in pending), *probes], n_jobs)
        probe_spectra = {process: process.compute_spectra() for process in probes}
        for index in list(pending):
            problem = problems[index]
            estimate, n_removed = _estimate_filtered_vectors(problem, probe_spectra[problem.probes], spectral_filter)
            if np.linalg.norm(estimate - pending.pop(index)) <= _TOLERANCE * np.linalg.norm(estimate):
                results[index] = FilterResult(estimate.astype(np.float64), round(n_removed))
            else:
                pending[index] = estimate
        if not pending:
            break
    return results


def _advance_processes(matrix: NDArray[Any], processes: Sequence[LanczosProcess], n_jobs: int | None) -> None:
    """Run `_CHECK_INTERVAL` steps of all `processes`, with one product by `matrix` per step."""
    row_ends = np.cumsum([len(process.start_norms) for process in processes])
    stacked_vectors = np.zeros((row_ends[-1], len(matrix)), matrix.dtype)
    is_active = np.zeros(stacked_vectors.shape, dtype=bool)
    for process, mask in zip(processes, np.split(is_active, row_ends[:-1]), strict=True):
        mask[:, process.indices] = True
    multiply = _make_masked_multiplier(matrix, is_active, n_jobs)
    for _ in range(_CHECK_INTERVAL):
        for process, vectors in zip(processes, np.split(stacked_vectors, row_ends[:-1]), strict=True):
            vectors[:, process.indices] = process.current_vectors
        for process, product in zip(processes, np.split(multiply(stacked_vectors), row_ends[:-1]), strict=True):
            process.run_step(np.ascontiguousarray(product[:, process.indices]))


def _estimate_filtered_vectors(
    problem: FilterProblem, probe_spectra: tuple[Floats, Floats], spectral_filter: SpectralFilter
) -> tuple[NDArray[Any], float]:
    """Return the current estimates of the filtered vectors and of the number of eigenvalues above the cutoff."""
    vectors, probes, retained_variance = problem
    probe_eigenvalues, probe_eigenvectors = probe_spectra
    # The number of eigenvalues of A that each of `probe_eigenvalues` represents.
    density = np.square(probes.start_norms[:, None] * probe_eigenvectors[:, 0]) / len(probe_eigenvalues)
    log_cutoff = _find_log_cutoff(probe_eigenvalues, density, retained_variance)
    eigenvalues, eigenvectors = vectors.compute_spectra()
    factors = spectral_filter(eigenvalues, _compute_sigmoid(eigenvalues, log_cutoff))
    coefficients = eigenvectors @ (vectors.start_norms[:, None] * eigenvectors[:, 0] * factors)[..., None]
    estimate = (coefficients.swapaxes(1, 2).astype(vectors.basis.dtype) @ vectors.basis[:, : vectors.n_steps])[:, 0]
    return estimate, (density * _compute_sigmoid(probe_eigenvalues, log_cutoff)).sum()


def multiply_symmetric(matrix: NDArray[Any], rows: NDArray[Any], n_jobs: int | None) -> NDArray[Any]:
    """Return `rows @ matrix`, for a symmetric `matrix` in C order."""
    if len(rows) > _MAX_KERNEL_ROWS:
        return rows.astype(matrix.dtype, copy=False) @ matrix
    return kernels.project(matrix, rows, n_threads=n_jobs).T


def _make_masked_multiplier(
    matrix: NDArray[Any], is_active: Flags, n_jobs: int | None
) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Return a function that computes `rows @ matrix` where `is_active`, for `rows` that are zero elsewhere.

    If the active columns form a few contiguous segments, as sorted folds do, each block of `matrix` is multiplied only
    by the rows that are active in it.
    """
    boundaries = [0, *(np.flatnonzero((is_active[:, 1:] != is_active[:, :-1]).any(axis=0)) + 1), len(matrix)]
    if len(is_active) <= _MAX_KERNEL_ROWS or not 2 < len(boundaries) <= _MAX_SEGMENTS + 1:
        return lambda rows: multiply_symmetric(matrix, rows, n_jobs)
    segments = [slice(*ends) for ends in pairwise(boundaries)]

    def multiply_blocks(rows: NDArray[Any]) -> NDArray[Any]:
        product = np.zeros_like(rows)

        def fill_segment(target: slice) -> None:
            for source in segments:
                active_rows = np.flatnonzero(is_active[:, source.start] & is_active[:, target.start])
                product[active_rows, target] += rows[active_rows, source] @ matrix[source, target]

        n_threads = resolve_thread_count(n_jobs, "n_jobs")
        with limit_blas_threads(1):  # BLAS parallelises products with so few rows poorly
            run_in_threads(fill_segment, segments, n_threads)
        return product

    return multiply_blocks


def _compute_sigmoid(eigenvalues: Floats, log_cutoff: float) -> Floats:
    return expit(_SIGMOID_STEEPNESS * (np.log(eigenvalues) - log_cutoff))


def _find_log_cutoff(eigenvalues: Floats, density: Floats, retained_variance: float) -> float:
    """Return the logarithm of the cutoff below which the eigenvalues sum to `retained_variance`."""

    def compute_excess_variance(log_cutoff: float) -> float:
        variance = (density * eigenvalues * (1 - _compute_sigmoid(eigenvalues, log_cutoff))).sum()
        return float(variance - retained_variance)

    upper_bound = float(np.log(eigenvalues.max())) + 3
    if compute_excess_variance(upper_bound) <= 0:
        return upper_bound
    return float(brentq(compute_excess_variance, upper_bound - 800, upper_bound))
