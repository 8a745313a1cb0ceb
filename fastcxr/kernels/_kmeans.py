"""k-means: seeding and Lloyd's iteration, on either back end."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastcxr.kernels._assign import assign_words
from fastcxr.kernels._backends import get_backend
from fastcxr.kernels.cpu.matrices import compute_squared_distances
from fastcxr.kernels.device import DeviceArray, to_host

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Floats = NDArray[np.float32]


class Clustering(NamedTuple):
    words: Floats
    labels: NDArray[np.int32]
    inertia: float
    n_iter: int


def init_kmeans_plus_plus(x: Floats, n_words: int, rng: np.random.Generator, thread_count: int) -> Floats:
    """Sample initial words, each with probability proportional to its squared distance to the nearest word."""
    indices = [int(rng.integers(len(x)))]
    min_distances = np.full(len(x), np.inf, dtype=np.float32)
    while len(indices) < n_words:
        np.minimum(
            min_distances,
            compute_squared_distances(x, x, np.broadcast_to(np.int32(indices[-1]), len(x)), thread_count),
            out=min_distances,
        )
        cumulative = np.cumsum(min_distances, dtype=np.float64)
        indices.append(min(len(x) - 1, int(np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right"))))
    return x[indices]


def run_lloyd(x: DeviceArray, initial_words: Floats, max_iter: int, tolerance: float, thread_count: int) -> Clustering:
    """Refine the words until no label changes, or their squared shifts sum to at most `tolerance`.

    Each descriptor keeps an upper bound on the distance to its word, lower bounds on those to the next-nearest words,
    and one on that to all others. The words' shifts loosen them, and only a descriptor whose bounds overlap is
    reassigned.
    """
    state = get_backend(x).create_kmeans_state(x, len(initial_words), thread_count)
    words, n_iter = initial_words, 0
    state.reassign_labels(words, np.zeros(len(initial_words)))
    while n_iter < max_iter:
        n_iter += 1
        updated = np.where(state.counts[:, None] > 0, state.compute_means(), words).astype(np.float32)
        if (empty := np.flatnonzero(state.counts == 0)).size:
            reseed_empty_words(updated, empty, x, state.compute_distances(updated))
        shifts = np.sqrt(np.square(updated - words, dtype=np.float64).sum(axis=1))
        words = updated
        if not state.reassign_labels(words, shifts) or (np.square(shifts).sum() <= tolerance and state.counts.all()):
            break
    return Clustering(words, to_host(state.labels), float(state.compute_distances(words).sum(dtype=np.float64)), n_iter)


def reseed_empty_words(words: Floats, empty: NDArray[np.intp], x: DeviceArray, distances: Floats) -> None:
    """Replace the `empty` words, in place, with the descriptors of largest non-zero `distances`."""
    for word, row in zip(empty, np.argsort(-distances, kind="stable"), strict=False):
        if distances[row] > 0:
            words[word] = to_host(x[int(row)])


def find_nearest_words(x: Floats, words: Floats, thread_count: int) -> tuple[NDArray[np.int32], Floats]:
    """Return each row's nearest word and its squared distance to it."""
    labels = assign_words(x, words, n_threads=thread_count)
    return labels, compute_squared_distances(x, words, labels, thread_count)
