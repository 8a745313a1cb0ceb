"""Computes DCV's directions for many problems and training sets, from a shared Gram matrix or scatter matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, null_space

from fastcxr._utils.memory import check_memory
from fastcxr._utils.messages import track_progress
from fastcxr._utils.typing import FeatureMatrix, Flags, Floats, Indices
from fastcxr.base import limit_blas_threads
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads
from fastcxr.linalg.lanczos import (
    FilterProblem,
    FilterResult,
    LanczosProcess,
    apply_spectral_filter,
    count_probes,
    multiply_symmetric,
)
from fastcxr.linalg.moments import Moments
from fastcxr.linalg.problems import ClassStatistics, LinearProblem
from fastcxr.linalg.scatter import (
    DECOMPOSITION_BYTES_PER_ENTRY,
    Solution,
    center_class_rows,
    compute_orthonormalizer,
    solve_from_gram,
    solve_from_scatter,
    symmetrize_lower,
)
from fastcxr.linalg.streaming import combine_rows, compute_origin

_MAX_CONCURRENT_BYTES = 1_500_000_000  # for decompositions that run in parallel
_MAX_BATCH_VALUES = 1_200_000  # in all the start vectors of one Lanczos batch; each value needs about 500 bytes
_JobKey = tuple[int, int]  # training set index and problem index


class CommonVectorFit(NamedTuple):
    class_names: NDArray[Any]
    directions: Floats  # (n_features, n_classes - 1), orthonormal up to rounding error
    means: Floats  # (n_classes, n_features)
    n_removed: int
    is_iterative: bool


class _Job(NamedTuple):
    """One problem on one training set."""

    set_index: int
    problem_index: int
    rows: Indices  # in the Gram matrix
    classes: ClassStatistics

    @property
    def key(self) -> _JobKey:
        return self.set_index, self.problem_index

    def compute_mean_weights(self) -> Floats:
        """Return the (n_classes, n_rows) matrix that maps the rows to the class means."""
        counts = self.classes.counts
        return (self.classes.row_classes == np.arange(len(counts))[:, None]) / counts[:, None]


def fit_from_gram(
    X: FeatureMatrix,
    gram: NDArray[Any],
    gram_indices: Indices,
    problems: Sequence[LinearProblem],
    train_masks: Sequence[Flags],
    use_lanczos: Sequence[bool],
    alpha: float,
    n_jobs: int | None,
) -> list[list[CommonVectorFit | None]]:
    """Return a fit for each training set and problem, or None where there are fewer than two classes.

    `gram_indices` holds the index in `gram` of each row of `X`. `use_lanczos` has one value per training set.
    """
    fits: list[list[CommonVectorFit | None]] = [[None] * len(problems) for _ in train_masks]
    jobs = [
        _Job(set_index, problem_index, rows, classes)
        for set_index, rows in enumerate(gram_indices[train_mask] for train_mask in train_masks)
        for problem_index, problem in enumerate(problems)
        if (classes := problem.get_class_statistics(train_masks[set_index]))
    ]
    solutions: dict[_JobKey, Solution] = {}
    with track_progress("Solving DCV", len(jobs), "fits") as advance:
        for batch in _split_batches([job for job in jobs if use_lanczos[job.set_index]], len(problems)):
            solutions |= _solve_gram_by_lanczos(gram, batch, alpha, n_jobs)
            advance(len(batch))
        converged_keys = set(solutions)

        def solve_by_decomposition(job: _Job) -> None:
            is_fallback = use_lanczos[job.set_index]
            if is_fallback:
                _check_decomposition_memory(len(job.rows))
            submatrix = _take_submatrix(gram, job.rows)
            solutions[job.key] = solve_from_gram(submatrix, job.classes.row_classes, alpha, len(job.classes.names))
            advance(0 if is_fallback else 1)  # a fallback was already counted with its batch

        remaining_jobs = [job for job in jobs if job.key not in converged_keys]
        max_concurrent_jobs = _MAX_CONCURRENT_BYTES // (DECOMPOSITION_BYTES_PER_ENTRY * gram.size)
        n_threads = min(resolve_thread_count(n_jobs, "n_jobs"), len(remaining_jobs), max_concurrent_jobs)
        with limit_blas_threads(1 if n_threads > 1 else n_jobs):  # one decomposition gains little from BLAS threads
            run_in_threads(solve_by_decomposition, remaining_jobs, max(1, n_threads))

    # One pass over X computes the directions and class means of all jobs.
    row_weights = [
        _expand_columns(np.r_[solutions[job.key].basis.T, job.compute_mean_weights()], job.rows, gram) for job in jobs
    ]
    origin = compute_origin(X).astype(gram.dtype)
    combined = combine_rows(X, np.concatenate(row_weights)[:, gram_indices], origin) if jobs else np.empty(0)
    for job, vectors in zip(jobs, np.split(combined, np.cumsum(list(map(len, row_weights)))), strict=False):
        basis, n_removed = solutions[job.key]
        n_components, class_names = basis.shape[1], job.classes.names
        directions = vectors[:n_components].T
        means = vectors[n_components:][: len(class_names)] + origin
        fit = CommonVectorFit(class_names, directions, means, n_removed, job.key in converged_keys)
        fits[job.set_index][job.problem_index] = fit
    return fits


def _split_batches(jobs: list[_Job], n_problems: int) -> list[list[_Job]]:
    """Split `jobs` into equal batches of about `_MAX_BATCH_VALUES` start vector values at most."""
    n_values = sum(
        (len(job.classes.names) - 1 + count_probes(len(job.rows)) / n_problems) * len(job.rows) for job in jobs
    )
    n_batches = int(n_values // _MAX_BATCH_VALUES + 1)
    batch_size = -(-len(jobs) // n_batches) or 1
    return [jobs[start : start + batch_size] for start in range(0, len(jobs), batch_size)]


def _solve_gram_by_lanczos(
    gram: NDArray[Any], jobs: Sequence[_Job], alpha: float, n_jobs: int | None
) -> dict[_JobKey, Solution]:
    """Approximate `solve_from_gram` without decomposing or copying `gram`. Omit the jobs that do not converge."""

    def multiply_gram(blocks: Sequence[Floats], jobs: Sequence[_Job]) -> list[Floats]:
        rows = np.concatenate([_expand_columns(block, job.rows, gram) for block, job in zip(blocks, jobs, strict=True)])
        products = np.split(multiply_symmetric(gram, rows, n_jobs), np.cumsum(list(map(len, blocks)))[:-1])
        return [product[:, job.rows].astype(np.float64) for product, job in zip(products, jobs, strict=True)]

    filter_problems, probes_by_set, noise_levels = [], {}, {}
    for job, mean_products in zip(jobs, multiply_gram([job.compute_mean_weights() for job in jobs], jobs), strict=True):
        rows, class_names, counts = job.rows, job.classes.names, job.classes.counts
        if job.set_index not in probes_by_set:  # the class means change too few eigenvalues to affect the cutoff
            constant_vector = np.full((1, len(rows)), len(rows) ** -0.5, gram.dtype)
            probes_by_set[job.set_index] = LanczosProcess.from_random_probes(
                len(rows), gram.dtype, rows, constant_vector
            )
        squared_mean_norms = (mean_products * job.compute_mean_weights()).sum(axis=1)
        class_basis = (job.compute_mean_weights() * np.sqrt(counts)[:, None]).astype(gram.dtype)
        start_vectors = _make_contrasts(len(class_names)) @ mean_products[: len(class_names)]
        vectors = LanczosProcess(start_vectors, gram.dtype, rows, group_basis=class_basis)
        within_trace = gram.diagonal()[rows].sum(dtype=np.float64) - counts @ squared_mean_norms
        filter_problems.append(FilterProblem(vectors, probes_by_set[job.set_index], alpha * within_trace))
        noise_levels[job.key] = 100 * float(np.finfo(gram.dtype).eps) * np.abs(squared_mean_norms).max()
    results = apply_spectral_filter(gram, filter_problems, lambda eigenvalues, sigmoid: sigmoid / eigenvalues, n_jobs)
    converged = [(job, result) for job, result in zip(jobs, results, strict=True) if result]
    if not converged:
        return {}

    coefficient_blocks = []
    for job, result in converged:
        n_classes = len(job.classes.names)
        centred_weights = center_class_rows(job.compute_mean_weights()[:n_classes].T).T
        coefficient_blocks.append(centred_weights - _make_contrasts(n_classes).T @ result.vectors)
    products = multiply_gram(coefficient_blocks, [job for job, _ in converged])
    solutions = {}
    for (job, result), coefficients, product in zip(converged, coefficient_blocks, products, strict=True):
        orthonormalizer = compute_orthonormalizer(product @ coefficients.T, noise_levels[job.key], alpha)
        solutions[job.key] = Solution(coefficients.T @ orthonormalizer, result.n_removed)
    return solutions


def fit_from_scatter(
    moments: Moments,
    problems: Sequence[LinearProblem],
    train_mask: Flags,
    use_lanczos: bool,
    alpha: float,
    n_jobs: int | None,
) -> list[CommonVectorFit | None]:
    """Return a fit for each problem on one training set, or None where there are fewer than two classes.

    A problem's within-class scatter is the total scatter minus `spikes.T @ spikes`, with one row for each class.
    """
    scatter, total_trace = moments.scatter, moments.scatter.trace(dtype=np.float64)
    classes_by_problem, spikes, means = {}, {}, {}
    for index, problem in enumerate(problems):
        if classes := problem.get_class_statistics(train_mask):
            root_counts = np.sqrt(classes.counts)[:, None]
            classes_by_problem[index] = classes
            spikes[index] = moments.sums[index][classes.columns] / root_counts
            means[index] = (spikes[index] / root_counts)[: len(classes.names)]

    filter_results: dict[int, FilterResult | None] = dict.fromkeys(classes_by_problem)
    if use_lanczos:
        probes = LanczosProcess.from_random_probes(len(scatter), scatter.dtype)
        filter_problems = []
        for index, classes in classes_by_problem.items():
            start_vectors = _make_contrasts(len(classes.names)) @ means[index]
            vectors = LanczosProcess(start_vectors, scatter.dtype, spikes=spikes[index].astype(scatter.dtype))
            within_trace = total_trace - np.square(spikes[index]).sum()
            filter_problems.append(FilterProblem(vectors, probes, alpha * within_trace))
        results = apply_spectral_filter(
            symmetrize_lower(scatter), filter_problems, lambda _, sigmoid: 1 - sigmoid, n_jobs
        )
        filter_results = dict(zip(classes_by_problem, results, strict=True))

    fits: list[CommonVectorFit | None] = [None] * len(problems)
    for index, classes in classes_by_problem.items():
        if result := filter_results[index]:
            common_vectors = result.vectors.T @ _make_contrasts(len(classes.names))
            noise = (100 * np.finfo(scatter.dtype).eps) ** 2 * np.square(means[index]).sum()
            orthonormalizer = compute_orthonormalizer(common_vectors.T @ common_vectors, noise, alpha)
            solution = Solution(common_vectors @ orthonormalizer, result.n_removed)
        else:
            if use_lanczos:
                _check_decomposition_memory(len(scatter))
            within = scatter.astype(np.float64, order="F", copy=len(problems) > 1)
            within = blas.dsyrk(-1, spikes[index].T, 1, within, lower=True, overwrite_c=True)
            solution = solve_from_scatter(within, means[index], alpha, noise=moments.rounding.sum() / 100)
        class_means = means[index] + moments.mean
        fits[index] = CommonVectorFit(classes.names, solution.basis, class_means, solution.n_removed, bool(result))
    return fits


def _make_contrasts(n_classes: int) -> Floats:
    """Return `n_classes - 1` orthonormal rows that each sum to zero. The centred class means have that rank."""
    return null_space(np.ones((1, n_classes))).T


def _expand_columns(block: Floats, indices: Indices, gram: NDArray[Any]) -> NDArray[Any]:
    """Return a matrix with the width and dtype of `gram`, holding `block` in columns `indices` and zeros elsewhere."""
    expanded = np.zeros((len(block), len(gram)), gram.dtype)
    expanded[:, indices] = block
    return expanded


def _take_submatrix(gram: NDArray[Any], rows: Indices) -> NDArray[Any]:
    """Return `gram[np.ix_(rows, rows)]`, faster than that expression and with only 64 full rows copied at a time."""
    if np.array_equal(rows, np.arange(len(gram))):
        return gram
    submatrix = np.empty((len(rows), len(rows)), dtype=gram.dtype)
    for start in range(0, len(rows), 64):
        gram[rows[start : start + 64]].take(rows, axis=1, out=submatrix[start : start + 64], mode="clip")
    return submatrix


def _check_decomposition_memory(dimension: int) -> None:
    check_memory(
        DECOMPOSITION_BYTES_PER_ENTRY * dimension**2,
        "DCV's Lanczos iteration did not converge, and the full eigendecomposition",
        "Standardise the features, whose scales differ widely.",
    )
