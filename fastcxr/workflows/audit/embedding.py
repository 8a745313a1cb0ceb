"""Reduces features to a narrow, standardised matrix, in which distances and the collection's map are computed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.random_projection import SparseRandomProjection
from threadpoolctl import threadpool_limits

from fastcxr._utils.typing import FeatureMatrix, Indices
from fastcxr.kernels.internal import find_top_k

MAX_MAP_ROWS = 2000
_MIN_MAP_ROWS = 5
_MAX_COLUMN_COUNT = 512
_BLOCK_VALUES = 2**22
_MAX_SAMPLE_ROWS = 5000
_MAX_STANDARD_SCORE = 10  # limits the influence of a column that is nearly always constant


def sample_rows(rows: Indices, max_count: int, seed: int) -> Indices:
    """Return at most `max_count` of `rows`, chosen at random, in ascending order."""
    return np.sort(np.random.default_rng(seed).permutation(rows)[:max_count])


def compute_embedding(features: FeatureMatrix, seed: int) -> NDArray[np.float32]:
    """Return `features` standardised and, if they are wide, randomly projected, which preserves distances.

    `features` is read in blocks, so it may exceed memory.
    """
    row_count, column_count = features.shape
    block_size = max(1, _BLOCK_VALUES // column_count)
    sample = features[sample_rows(np.arange(row_count), min(max(4 * block_size, 100), _MAX_SAMPLE_ROWS), seed)]
    mean, deviation = sample.mean(axis=0), sample.std(axis=0)
    deviation[deviation <= 1e-6 * np.abs(mean)] = np.inf
    projection = None
    if column_count > _MAX_COLUMN_COUNT:
        density = 4 / _MAX_COLUMN_COUNT  # four non-zero weights per input column
        projection = SparseRandomProjection(_MAX_COLUMN_COUNT, density=density, random_state=seed).fit(sample)
    embedding = np.empty((row_count, min(column_count, _MAX_COLUMN_COUNT)), np.float32)
    for start in range(0, row_count, block_size):
        rows = slice(start, start + block_size)
        block = np.clip((features[rows] - mean) / deviation, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
        embedding[rows] = block if projection is None else projection.transform(block)
    return embedding


class CollectionMap(NamedTuple):
    coordinates: NDArray[np.float32]  # (rows, 2)
    fitted_rows: Indices  # any other row has the coordinates of the most similar of these


def compute_map(embedding: NDArray[np.float32], distinct_rows: Indices, seed: int, n_jobs: int | None) -> CollectionMap:
    """Return the t-SNE of a bounded sample of `distinct_rows`, extended to every row."""
    from sklearn.manifold import TSNE

    rows = sample_rows(distinct_rows, MAX_MAP_ROWS, seed)
    sample = embedding[rows]
    if len(rows) < _MIN_MAP_ROWS or not np.ptp(sample, axis=0).any():
        return CollectionMap(np.zeros((len(embedding), 2), np.float32), rows[:0])
    initialization = "pca" if sample.shape[1] > 1 else "random"
    tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), max_iter=400, init=initialization, random_state=seed)
    with threadpool_limits(1):  # the result depends on the thread count, and OpenMP hangs in a forked child
        coordinates = tsne.fit_transform(sample)
    nearest = find_top_k(sample, embedding, 1, n_threads=n_jobs).indices[:, 0]
    return CollectionMap(coordinates[nearest], rows)
