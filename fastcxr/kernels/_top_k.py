"""The exact k nearest rows of a matrix, which is read in blocks and may exceed memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr._utils.memory import check_memory
from fastcxr._utils.validation import validate_choice, validate_int
from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import make_contiguous, make_invalid_row_error
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads, split_range

if TYPE_CHECKING:
    from collections.abc import Iterator

    from numpy.typing import ArrayLike, NDArray

    from fastcxr._utils.typing import FeatureMatrix, Floats, Indices

DISTANCE_METRICS = ("euclidean", "cosine")
MAX_COLUMNS = 4_000_000  # products of codes then fit in int32

_REFERENCE_BLOCK_VALUES = 2**22
_QUERY_BATCH_VALUES = 2**25  # the references are read once per batch
_MIN_ROW_VALUES = 128  # the codes of a row are padded to this length
_ORIGIN_SAMPLE_SIZE = 63
_NO_INDEX = np.iinfo(np.int64).max

# `split_range` measures cost in pixels of HoG.
_PRODUCTS_PER_PIXEL = 400
_VALUES_PER_PIXEL = 10


class TopK(NamedTuple):
    """Arrays of shape (queries, k), nearest first. Unused entries are -1 and infinity."""

    indices: Indices
    distances: Floats


def find_top_k(
    references: FeatureMatrix,
    queries: FeatureMatrix,
    k: int,
    *,
    metric: str = "euclidean",
    reference_rows: Indices | None = None,
    groups: tuple[ArrayLike, ArrayLike] | None = None,
    index_stops: ArrayLike | None = None,
    max_distances: ArrayLike = np.inf,
    n_threads: int | None = None,
) -> TopK:
    """Return the `k` nearest rows of `references` for each row of `queries`.

    Distances are summed from differences in float64, and equal ones go to the lowest index. The result does not depend
    on the ISA, the thread count or the other queries.

    Parameters
    ----------
    references, queries : FeatureMatrix
        Arrays or lazy matrices of finite values, with equal column counts.
    k : int
    metric : {"euclidean", "cosine"}
        The cosine distance is 1 - cosine, and 1 for a zero row.
    reference_rows : ndarray of int, optional
        The ascending indices of the references to search. The others may be non-finite.
    groups : pair of array-like of int, optional
        The group IDs of the references and of the queries, of shape (rows,) or (rows, groupings). A reference is
        excluded for the queries that share one of its groups.
    index_stops : array-like of shape (queries,), optional
        Each query considers only the references with a lower index.
    max_distances : float or array-like of shape (queries,)
        More distant references are excluded.
    n_threads : int, optional
    """
    k, is_cosine = validate_int(k, "k"), validate_choice(metric, "metric", DISTANCE_METRICS) == "cosine"
    column_count, query_count = _validate_column_count(references, queries), len(queries)
    check_memory(16 * query_count * k, f"Finding {k:,} neighbours of {query_count:,} rows", "Request fewer neighbours.")
    reference_groups, query_groups = (None, None) if groups is None else groups
    reference_groups = _convert_groups(reference_groups, len(references))
    query_groups = _convert_groups(query_groups, query_count)
    if reference_groups.shape[1] != query_groups.shape[1]:
        raise InputError(f"groups has unequal column counts: {reference_groups.shape} and {query_groups.shape}.")
    rows = np.arange(len(references)) if reference_rows is None else np.asarray(reference_rows)
    stops = np.full(query_count, _NO_INDEX if index_stops is None else index_stops, np.int64)
    dtype = np.dtype(np.float32 if np.result_type(references.dtype, queries.dtype, "f4") == "f4" else np.float64)
    thread_count = resolve_thread_count(n_threads)

    # The kernel keeps squared Euclidean distances. Between unit vectors, those are twice the cosine distance.
    limits = np.full(query_count, max_distances, np.float64)
    distances = np.repeat((2 * limits if is_cosine else limits**2)[:, None], k, axis=1)
    indices = np.full(distances.shape, _NO_INDEX, np.int64)
    for batch in _split_rows(query_count, max(column_count, k), _QUERY_BATCH_VALUES):
        values = make_contiguous(queries[batch], dtype)
        quantiser = _Quantiser(dtype, _compute_origin(values, is_cosine), is_cosine, thread_count)
        quantised = quantiser.quantise_rows(values, np.arange(batch.start, batch.stop), query_groups, "queries")
        search = _native.TopKSearch(quantised, stops[batch], distances[batch], indices[batch])
        for block in _split_rows(len(rows), column_count, _REFERENCE_BLOCK_VALUES):
            block_values = _read_rows(references, rows[block])
            quantised = quantiser.quantise_rows(block_values, rows[block], reference_groups, "references")
            _add_references(search, quantised, block_values.size * len(values), thread_count)
        _sort_heaps(distances[batch], indices[batch])
    is_unused = indices == _NO_INDEX
    indices[is_unused], distances[is_unused] = -1, np.inf
    distances = np.divide(distances, 2, out=distances) if is_cosine else np.sqrt(distances, out=distances)
    return TopK(indices.astype(np.intp, copy=False), distances)


@dataclass(frozen=True)
class _Quantiser:
    dtype: np.dtype[Any]
    origin: Floats
    is_normalised: bool
    thread_count: int

    def quantise_rows(
        self, values: NDArray[Any], indices: Indices, groups: NDArray[np.int64], name: str
    ) -> _native.QuantisedRows:
        """Quantise `values`, which are the rows `indices` of the matrix that `name` and `groups` refer to."""
        values, indices = make_contiguous(values, self.dtype), make_contiguous(indices, np.int64)
        quantised = _native.QuantisedRows(values, self.origin, self.is_normalised, indices, groups[indices])

        def quantise_range(rows: slice) -> None:
            if (invalid_row := quantised.quantise(rows.start, rows.stop)) >= 0:
                raise make_invalid_row_error(int(indices[invalid_row]), name)

        tasks = split_range(len(values), values.shape[1] // _VALUES_PER_PIXEL + 4, self.thread_count)
        run_in_threads(quantise_range, tasks, self.thread_count)
        return quantised


def _validate_column_count(references: FeatureMatrix, queries: FeatureMatrix) -> int:
    if references.ndim != 2 or references.shape[1:] != queries.shape[1:]:
        raise InputError(
            f"references and queries must be matrices of equal width, not {references.shape} and {queries.shape}."
        )
    return validate_int(references.shape[1], "the number of features", max_value=MAX_COLUMNS)


def _convert_groups(groups: ArrayLike | None, row_count: int) -> NDArray[np.int64]:
    array = np.empty((row_count, 0), np.int64) if groups is None else make_contiguous(np.asarray(groups), np.int64)
    if len(array) != row_count or array.ndim > 2:
        raise InputError(f"groups must have shape ({row_count},) or ({row_count}, groupings), not {array.shape}.")
    return array[:, None] if array.ndim == 1 else array


def _split_rows(row_count: int, values_per_row: int, max_values: int) -> Iterator[slice]:
    size = max(1, max_values // max(values_per_row, _MIN_ROW_VALUES))
    return (slice(start, min(start + size, row_count)) for start in range(0, row_count, size))


def _read_rows(matrix: FeatureMatrix, rows: Indices) -> NDArray[Any]:
    """Return the ascending `rows` of `matrix`, without a copy if they are consecutive."""
    first, last = int(rows[0]), int(rows[-1])
    return matrix[first : last + 1] if last - first + 1 == len(rows) else matrix[rows]


def _compute_origin(queries: NDArray[Any], is_normalised: bool) -> Floats:
    """Return a point central to `queries`. Rounding errors, and so the time, grow with a row's distance from it."""
    sample = queries[:: -(-len(queries) // _ORIGIN_SAMPLE_SIZE)].astype(np.float64)
    with np.errstate(all="ignore"):
        if is_normalised:
            sample /= np.linalg.norm(sample, axis=1, keepdims=True)
        median = np.sort(sample, axis=0)[len(sample) // 2]
    return np.nan_to_num(median, posinf=0, neginf=0)


def _add_references(
    search: _native.TopKSearch, references: _native.QuantisedRows, product_count: int, thread_count: int
) -> None:
    tasks = split_range(search.panel_count, product_count // search.panel_count // _PRODUCTS_PER_PIXEL, thread_count)
    run_in_threads(lambda panels: search.add_references(references, panels.start, panels.stop), tasks, thread_count)


def _sort_heaps(distances: Floats, indices: NDArray[np.int64]) -> None:
    order = np.lexsort((indices, distances))
    distances[:], indices[:] = np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)
