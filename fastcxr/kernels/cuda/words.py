"""Nearest words and the state of k-means on a GPU. `Backend` describes the parameters of its entries."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.kernels._arrays import make_invalid_row_error
from fastcxr.kernels.cpu.kmeans import compute_fixed_point_gains, compute_max_descriptor_value
from fastcxr.kernels.cuda.batches import map_batches, run_in_batches
from fastcxr.kernels.cuda.inputs import check_finite_gpu_rows, convert_to_gpu_matrix
from fastcxr.kernels.cuda.launch import WARP_SIZE, count_blocks, divide_up, get_constant, launch_kernel, upload_table
from fastcxr.kernels.device import DeviceArray, load_cupy

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Floats = NDArray[np.float32]

_NO_ROW = 2**62
_MAX_GAIN_EXPONENT = 100


class GpuVocabulary:
    """Finite words on the GPU, centred and scaled to a radius near 1, which preserves float32 precision."""

    def __init__(self, words: Floats) -> None:
        word_count, length = words.shape
        mean = words.mean(axis=0, dtype=np.float64).astype(np.float32)
        centred = words.astype(np.float64) - mean
        radius = float(np.linalg.norm(centred, axis=1).max()) or max(float(np.abs(mean).max()), 1.0)
        self._gain = 2.0 ** min(-math.frexp(radius)[1], _MAX_GAIN_EXPONENT)

        extra_words = -word_count % get_constant("assign_words", "TILE_WORDS")
        extra_columns = -length % get_constant("assign_words", "TILE_LENGTH")
        padded = np.zeros((word_count + extra_words, length + extra_columns), np.float32)
        padded[:word_count, :length] = centred * self._gain
        half_norms = np.square(padded, dtype=np.float64).sum(axis=1) / 2
        half_norms[word_count:] = np.inf
        self._mean, self._words, self._half_norms = (
            upload_table(table, np.float32) for table in (mean, padded, half_norms)
        )
        self._invalid_row = upload_table([_NO_ROW], np.int64)

    def write_labels(self, x: DeviceArray, labels: DeviceArray, first_row: int = 0) -> None:
        """Write the nearest word of each row of the batch `x`, which starts at `first_row` of its matrix."""
        launch_kernel(
            "assign_words",
            (divide_up(len(x), get_constant("assign_words", "TILE_ROWS")),),
            *(x, *x.shape, self._mean, self._gain, self._words, self._half_norms, len(self._words)),
            *(labels, np.int64(first_row), self._invalid_row),
        )

    def assign_labels(self, x: DeviceArray, name: str, out: DeviceArray | None = None) -> DeviceArray:
        """Return the nearest word of each row of `x`. Raises InputError for a row that is not finite."""
        labels = map_batches(
            lambda rows, batch_out: self.write_labels(x[rows], batch_out, rows.start), x, (), np.int32, out
        )
        if (invalid_row := int(self._invalid_row.get()[0])) != _NO_ROW:
            raise make_invalid_row_error(invalid_row, name)
        return labels


def assign_words(
    descriptors: DeviceArray, words: Floats, out: DeviceArray | None, n_threads: int | None
) -> DeviceArray:
    x = convert_to_gpu_matrix(descriptors, "descriptors", np.float32, words.shape[1])
    return GpuVocabulary(words).assign_labels(x, "descriptors", out)


def add_word_counts(labels: DeviceArray, bin_offsets: DeviceArray | None, counts: DeviceArray) -> None:
    """Add `labels`, of shape (images, rows), to the histograms `counts`, of shape (images, bins)."""
    image_count, label_count = labels.shape
    grid = (count_blocks("count_words", label_count), image_count)
    launch_kernel("count_words", grid, labels, label_count, bin_offsets, counts.shape[1], counts)


def add_word_sums(
    x: DeviceArray, labels: DeviceArray, previous_labels: DeviceArray | None, gains: DeviceArray, sums: DeviceArray
) -> None:
    """Move each descriptor of `x`, of shape (images, rows, length), from its previous word's sum to its word's."""
    image_count, row_count, length = x.shape
    grid = (count_blocks("sum_by_word", row_count * WARP_SIZE), image_count)
    launch_kernel("sum_by_word", grid, x, row_count, length, labels, previous_labels, gains, sums.shape[1], sums)


class CudaKMeansState:
    """The state of k-means with the descriptors on the GPU.

    Every iteration assigns all descriptors, and moves those that changed between the fixed-point sums of the CPU.
    """

    def __init__(self, x: DeviceArray, n_words: int, n_threads: int) -> None:
        cupy = load_cupy()
        self.x = convert_to_gpu_matrix(x, "X", np.float32)
        row_count, length = self.x.shape
        check_finite_gpu_rows(self.x, "X", compute_max_descriptor_value(length))
        max_abs = np.maximum(self.x.max(axis=0).get(), -self.x.min(axis=0).get())
        self.gains = compute_fixed_point_gains(max_abs, row_count)
        self.labels = cupy.full(row_count, -1, np.int32)
        self.counts = np.zeros(n_words, dtype=np.int64)
        self._gpu_gains = upload_table(self.gains, np.float64)
        self._sums = cupy.zeros((1, n_words, length), np.int64)

    def reassign_labels(self, words: Floats, shifts: NDArray[np.float64]) -> int:
        previous_labels, self.labels = self.labels, GpuVocabulary(words).assign_labels(self.x, "X")
        counts = load_cupy().zeros((1, len(words)), np.int64)

        def update_totals(rows: slice) -> None:
            labels = self.labels[None, rows]
            add_word_counts(labels, None, counts)
            add_word_sums(self.x[None, rows], labels, previous_labels[rows], self._gpu_gains, self._sums)

        run_in_batches(update_totals, len(self.x), self.x[0].nbytes, are_images=False)
        self.counts = counts.get()[0]
        return int((previous_labels != self.labels).sum())

    def compute_means(self) -> NDArray[np.float64]:
        return self._sums.get()[0] / (self.gains * np.maximum(self.counts, 1)[:, None])

    def compute_distances(self, words: Floats) -> Floats:
        gpu_words = upload_table(words, np.float32)

        def write_batch(rows: slice, distances: DeviceArray) -> None:
            x, grid = self.x[rows], (count_blocks("word_distances", len(distances) * WARP_SIZE),)
            launch_kernel("word_distances", grid, x, *x.shape, gpu_words, self.labels[rows], distances)

        return map_batches(write_batch, self.x, (), np.float32, np.empty(len(self.x), np.float32))
