"""The state of k-means on the CPU. Sums are exact integers, so no result depends on the number of threads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.kernels import _native
from fastcxr.kernels._arrays import make_contiguous, make_invalid_row_error
from fastcxr.kernels.cpu.matrices import compute_squared_distances
from fastcxr.kernels.device import DeviceArray, to_host
from fastcxr.kernels.threads import run_in_threads, split_range

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Floats = NDArray[np.float32]


_BLOCK_VALUES = 2**24
_MIN_TERM_COUNT = 2**12  # keeps each scaled value within the 2**50 that `add_fixed_point` accepts
_TOP_SHIFT_COUNT = 4  # as in csrc/native_words.pxi


def iter_row_blocks(x: DeviceArray) -> Iterator[tuple[slice, Floats]]:
    """Yield a matrix as float32: whole if it is in memory, else a bounded block of rows at a time."""
    step = len(x) if isinstance(x, np.ndarray) else max(1, _BLOCK_VALUES // x.shape[1])
    for start in range(0, len(x), step):
        rows = slice(start, min(len(x), start + step))
        yield rows, make_contiguous(to_host(x[rows]), np.float32)


def compute_fixed_point_gains(max_abs: NDArray[Any], n_terms: int) -> NDArray[np.float64]:
    """Return the largest powers of two by which `n_terms` values can be scaled without overflowing an int64 sum.

    There is one gain per column, so that a column of large values does not reduce the others' precision.
    """
    return np.ldexp(1.0, 62 - np.frexp(max_abs.astype(np.float64) * max(n_terms, _MIN_TERM_COUNT))[1])


def sum_by_word(x: Floats, labels: NDArray[np.int32], n_words: int, max_abs: float | Floats) -> NDArray[np.float64]:
    """Return the sum of each word's descriptors, given a bound on their absolute values, or one for each column."""
    gains = compute_fixed_point_gains(np.full(x.shape[1], max_abs), len(x))
    sums = np.zeros((n_words, x.shape[1]), dtype=np.int64)
    _native.add_by_label(x, labels, sums, gains)
    return sums / gains


def compute_max_descriptor_value(length: int) -> float:
    """Return the largest absolute value for which squared distances of descriptors of `length` fit in float32."""
    return 9e18 / length**0.5


def compute_column_max_abs(x: Floats, first_row: int, thread_count: int) -> Floats:
    """Return each column's maximum absolute value. Raises InputError if squared distances would overflow float32."""
    tasks = split_range(len(x), x.shape[1] // 10 + 1, thread_count)
    max_bits = np.zeros((len(tasks), x.shape[1]), np.int32)
    run_in_threads(
        lambda task: _native.update_column_max_abs(x[tasks[task]].view(np.int32), max_bits[task]),
        range(len(tasks)),
        thread_count,
    )
    max_abs: Floats = max_bits.max(axis=0).view(np.float32)
    if not max_abs.max() <= (limit := compute_max_descriptor_value(x.shape[1])):
        raise make_invalid_row_error(first_row + int(np.argmin((np.abs(x) <= limit).all(axis=1))), "X")
    return max_abs


def _summarise_shifts(words: Floats, shifts: NDArray[np.float64]) -> tuple[Floats, Floats, Floats]:
    """Return all shifts, the largest _TOP_SHIFT_COUNT + 1, and each word's distances to the most shifted words."""
    order = np.resize(np.argsort(-shifts), _TOP_SHIFT_COUNT + 1)
    distances = np.sqrt(
        np.stack([np.square(words - words[j], dtype=np.float64).sum(axis=1) for j in order[:-1]], axis=1)
    )
    distances[order[:-1], range(_TOP_SHIFT_COUNT)] = np.inf  # exclude each word's distance to itself
    padded = (shifts * (1 + 1e-5)).astype(np.float32)
    return padded, padded[order], (distances * (1 - 1e-5)).astype(np.float32)


class CpuKMeansState:
    """Labels and bounds of all descriptors, and each word's sum and count, with one partial sum per task."""

    def __init__(self, x: DeviceArray, n_words: int, thread_count: int) -> None:
        self.x, self.thread_count = x, thread_count
        self.labels = np.full(len(x), -1, dtype=np.int32)
        self.bounds = np.zeros((len(x), _native.WORD_BOUNDS_BYTES), dtype=np.uint8)
        max_abs = np.max(
            [compute_column_max_abs(block, rows.start, thread_count) for rows, block in iter_row_blocks(x)], axis=0
        )
        self.gains = compute_fixed_point_gains(max_abs, len(x))
        n_partitions = 1 if thread_count == 1 else min(2 * thread_count, max(1, len(x) // (8 * n_words)))
        self.partial_sums = np.zeros((n_partitions, n_words, x.shape[1]), dtype=np.int64)
        self.partial_counts = np.zeros((n_partitions, n_words), dtype=np.int64)
        self.counts = self.partial_counts[0]

    def compute_means(self) -> NDArray[np.float64]:
        return self.partial_sums.sum(axis=0) / (self.gains * np.maximum(self.counts, 1)[:, None])

    def reassign_labels(self, words: Floats, shifts: NDArray[np.float64]) -> int:
        """Update the labels, and return how many changed."""
        vocabulary, n_partitions = _native.Vocabulary(words), len(self.partial_sums)
        shift_summary, changed_counts = _summarise_shifts(words, shifts), []

        def reassign_batch(task: tuple[int, int, Floats]) -> None:
            partition, first_row, batch = task
            rows = slice(first_row, first_row + len(batch))
            totals = self.partial_sums[partition], self.partial_counts[partition]
            changed_count, invalid_row = vocabulary.reassign(
                batch, self.labels[rows], self.bounds[rows], *shift_summary, *totals, self.gains, -self.gains
            )
            if invalid_row >= 0:
                raise make_invalid_row_error(first_row + invalid_row, "X")
            changed_counts.append(changed_count)

        for rows, block in iter_row_blocks(self.x):
            step = -(-len(block) // n_partitions)
            tasks = [
                (partition, rows.start + offset, block[offset : offset + step])
                for partition, offset in enumerate(range(0, len(block), step))
            ]
            run_in_threads(reassign_batch, tasks, self.thread_count)
        self.counts = self.partial_counts.sum(axis=0)
        return sum(changed_counts)

    def compute_distances(self, words: Floats) -> Floats:
        blocks = iter_row_blocks(self.x)
        return np.concatenate(
            [compute_squared_distances(block, words, self.labels[rows], self.thread_count) for rows, block in blocks]
        )
