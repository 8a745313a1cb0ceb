"""Computes the scatter matrices of many overlapping training sets in one pass over the rows.

Rows that belong to the same training sets form a partition. Each partition is summed once, and the scatter of a
training set is the sum over its partitions.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas

from fastcxr._utils.cluster import connect_cluster
from fastcxr._utils.matrix import take_rows
from fastcxr._utils.messages import track_progress
from fastcxr._utils.spill import SpillCache
from fastcxr._utils.typing import FeatureMatrix, Flags, Floats, Indices
from fastcxr.base import to_device
from fastcxr.kernels.device import select_device, to_host, to_same_device
from fastcxr.linalg.problems import LinearProblem, ProductCache
from fastcxr.linalg.scatter import accumulate_scatter
from fastcxr.linalg.streaming import compute_origin, raise_non_finite_error, split_row_blocks

_MAX_PARTITIONS = 16  # per pass; each needs half a scatter matrix of memory
_MIN_CACHE_BYTES = 2**30
_STRIP_WIDTH = 256
Sums = tuple[NDArray[Any], NDArray[np.float64]]  # the lower triangle of a scatter, and `columns.T @ rows`


class ExecutionOptions(Protocol):
    """The estimator parameters that select where the scatter matrix is computed."""

    device: str
    scheduler: str | None


class Moments(NamedTuple):
    """The mean of one training set, and its second moments about that mean."""

    scatter: NDArray[Any]  # lower triangle in Fortran order; the buffer is reused, and callers may overwrite it
    mean: NDArray[np.float64]
    sums: list[NDArray[np.float64]]  # for each problem, the products of its target columns with the features
    rounding: NDArray[np.float64]  # a bound on the rounding error of each diagonal entry of `scatter`


def compute_moments(
    X: FeatureMatrix,
    problems: Sequence[LinearProblem],
    train_masks: Sequence[Flags],
    dtype: np.dtype[Any] | type[np.floating[Any]],
    estimator: ExecutionOptions,
    product_cache: ProductCache,
) -> Iterator[Moments]:
    """Yield the moments of each of `train_masks`, computed on the `device` or `scheduler` of `estimator`."""
    membership = np.array(train_masks)
    _, first_rows, row_partitions = np.unique(
        np.packbits(membership, axis=0).T, axis=0, return_index=True, return_inverse=True
    )
    if len(first_rows) > _MAX_PARTITIONS:
        for half in (train_masks[: len(train_masks) // 2], train_masks[len(train_masks) // 2 :]):
            yield from compute_moments(X, problems, half, dtype, estimator, {})
        return
    targets_by_problem = [problem.build_target_matrix() for problem in problems]
    origin, n_features = compute_origin(X).astype(dtype), X.shape[1]
    partition_masks = membership[:, first_rows]  # (n_sets, n_partitions)
    key = "partitions", np.dtype(dtype), row_partitions.tobytes(), partition_masks.tobytes()
    if key not in product_cache:
        product_cache.clear()
        columns = np.hstack([np.ones((len(X), 1), bool), *targets_by_problem])
        partitions = {
            int(partition): np.flatnonzero(row_partitions == partition)
            for partition in np.flatnonzero(partition_masks.any(axis=0))
        }
        product_cache[key] = _sum_partitions(X, partitions, columns, origin, estimator)
    strips, sums = product_cache[key]
    scatter = np.zeros((n_features, n_features), dtype, order="F")
    for train_mask, is_included in zip(train_masks, partition_masks, strict=True):
        first_partition, *other_partitions = np.flatnonzero(is_included)
        for start in range(0, n_features, _STRIP_WIDTH):
            strip = scatter[start:, start : start + _STRIP_WIDTH].T
            strip[:] = strips[first_partition, start]
            for partition in other_partitions:
                strip += strips[partition, start]
        feature_sums, *column_sums = np.sum(
            [sums[partition] for partition in (first_partition, *other_partitions)], axis=0
        )
        shift, squares = feature_sums / train_mask.sum(), scatter.diagonal().astype(np.float64)
        if not np.isfinite(squares).all():
            raise_non_finite_error(X)
        rank_one_update = blas.get_blas_funcs("syr", dtype=dtype)
        rank_one_update(-float(train_mask.sum()), shift, lower=True, a=scatter, overwrite_a=True)
        split_indices = np.cumsum([targets.shape[1] for targets in targets_by_problem])[:-1]
        centred_sums = [
            target_sums - np.outer(train_mask @ targets.astype(float), shift)
            for target_sums, targets in zip(
                np.split(np.array(column_sums), split_indices), targets_by_problem, strict=True
            )
        ]
        yield Moments(scatter, origin + shift, centred_sums, 100 * np.finfo(dtype).eps * squares)


def _sum_partitions(
    X: FeatureMatrix,
    partitions: dict[int, Indices],
    columns: NDArray[Any],
    origin: NDArray[Any],
    estimator: ExecutionOptions,
) -> tuple[SpillCache, dict[int, Floats]]:
    """Return each partition's scatter matrix, in strips of `_STRIP_WIDTH` columns, and its `columns.T @ rows`."""
    strips, sums = SpillCache(max(_MIN_CACHE_BYTES, 2 * origin.nbytes * len(origin))), {}
    with track_progress("Computing the scatter matrix", sum(map(len, partitions.values())), "rows") as advance:
        compute_sums = _sum_on_cluster if estimator.scheduler else _sum_locally
        for partition, (scatter, sums[partition]) in zip(
            partitions, compute_sums(X, partitions, columns, origin, estimator, advance), strict=True
        ):
            for start in range(0, len(origin), _STRIP_WIDTH):
                strips[partition, start] = scatter[start:, start : start + _STRIP_WIDTH].T.copy()
            del scatter  # free it before the next one is allocated
    return strips, sums


def _sum_locally(
    X: FeatureMatrix,
    partitions: dict[int, Indices],
    columns: NDArray[Any],
    origin: NDArray[Any],
    estimator: ExecutionOptions,
    advance: Callable[[int], object],
) -> Iterator[Sums]:
    return (_sum_rows(X, rows, columns[rows], origin, estimator.device, advance) for rows in partitions.values())


def _sum_on_cluster(
    X: FeatureMatrix,
    partitions: dict[int, Indices],
    columns: NDArray[Any],
    origin: NDArray[Any],
    estimator: ExecutionOptions,
    advance: Callable[[int], object],
) -> Iterator[Sums]:
    """Yield each partition's sums, computed by Dask workers. A store must have the same path on every worker."""
    assert estimator.scheduler is not None
    with connect_cluster(estimator.scheduler) as cluster:
        n_shards = -(-max(1, len(cluster.get_thread_counts())) // len(partitions))
        total_futures = []
        for rows in partitions.values():
            shard_futures = [
                cluster.submit_task(
                    partial(
                        _sum_rows,
                        take_rows(X, shard_rows),
                        np.arange(len(shard_rows)),
                        columns[shard_rows],
                        origin,
                        estimator.device,
                    )
                )
                for shard_rows in np.array_split(rows, min(n_shards, len(rows)))
            ]
            total_futures.append(cluster.submit_task(_add_sums, shard_futures))
        for rows in partitions.values():
            yield cluster.wait_for_result([total_futures.pop(0)])[1]
            advance(len(rows))


def _add_sums(shard_sums: list[Sums]) -> Sums:
    return sum(sums[0] for sums in shard_sums), sum(sums[1] for sums in shard_sums)  # type: ignore[return-value]


def _sum_rows(
    X: FeatureMatrix,
    rows: Indices,
    columns: NDArray[Any],
    origin: NDArray[Any],
    device: str,
    advance: Callable[[int], object] = int,
) -> Sums:
    sums = np.zeros((columns.shape[1], len(origin)))
    device = select_device(device, (len(rows), len(origin)), len(origin) / 2)

    def iterate_centred_blocks() -> Iterator[Any]:
        for block_slice in split_row_blocks(X, n_rows=len(rows)):
            block = to_device(X[to_same_device(X, rows[block_slice])], device).astype(origin.dtype, copy=False)
            block -= to_same_device(block, origin)
            sums[:] += to_host(to_same_device(block, columns[block_slice].T, block.dtype) @ block)
            yield block
            advance(len(block))

    with np.errstate(all="ignore"):  # the caller reports NaN and overflow
        return accumulate_scatter(iterate_centred_blocks(), len(origin), origin.dtype), sums
