"""From images to bag-of-words features on a GPU. Only one band of one scale's descriptors exists at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.kernels._surf_plan import SURF_DESCRIPTOR_LENGTH, Grid
from fastcxr.kernels.cpu.kmeans import compute_fixed_point_gains
from fastcxr.kernels.cuda.batches import map_batches
from fastcxr.kernels.cuda.inputs import convert_to_gpu_stack
from fastcxr.kernels.cuda.launch import launch_kernel, upload_table
from fastcxr.kernels.cuda.surf import compute_integral_bytes, iter_scales
from fastcxr.kernels.cuda.words import GpuVocabulary, add_word_counts, add_word_sums
from fastcxr.kernels.device import DeviceArray, load_cupy

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_BAND_DESCRIPTORS = 2**14  # per image, unless one column of keypoints has more


class _BandLabeller:
    """Computes the descriptors of a stack of images, and their nearest words, in bands of keypoint columns."""

    def __init__(self, images: DeviceArray, grid: Grid, words: NDArray[np.float32]) -> None:
        self.stack, self._white, _ = convert_to_gpu_stack(images)
        self._grid, self._vocabulary = grid, GpuVocabulary(words)
        self._band_columns = min(len(grid.xs), max(1, MAX_BAND_DESCRIPTORS // len(grid.ys)))
        band_bytes = 4 * (SURF_DESCRIPTOR_LENGTH + 1) * self._band_columns * len(grid.ys)
        self.scratch_bytes = band_bytes + compute_integral_bytes(self.stack.shape[1:], grid)

    def iter_bands(self, rows: slice) -> Iterator[tuple[slice, DeviceArray, DeviceArray]]:
        """Yield each band of `stack[rows]`: its slice of `grid.xs`, and its descriptors and labels until the next."""
        cupy, grid, batch = load_cupy(), self._grid, self.stack[rows]
        max_count = len(batch) * self._band_columns * len(grid.ys)
        descriptor_buffer = cupy.empty((max_count, SURF_DESCRIPTOR_LENGTH), np.float32)
        label_buffer = cupy.empty(max_count, np.int32)
        for scale in iter_scales(batch, self._white, grid):
            for start in range(0, len(grid.xs), self._band_columns):
                band = slice(start, start + self._band_columns)
                count = len(batch) * len(grid.xs[band]) * len(grid.ys)
                descriptors = descriptor_buffer[:count].reshape(len(batch), -1, SURF_DESCRIPTOR_LENGTH)
                scale.write_descriptors(grid.xs[band], grid.ys, descriptors)
                self._vocabulary.write_labels(descriptor_buffer[:count], label_buffer[:count])
                yield band, descriptors, label_buffer[:count].reshape(len(batch), -1)


def encode_histograms_on_gpu(
    images: DeviceArray,
    grid: Grid,
    words: NDArray[np.float32],
    cell_offsets: NDArray[np.intp],
    level_weights: Sequence[float],
) -> DeviceArray:
    """Return each image's normalised pyramid of word counts, with one level for each of `level_weights`.

    `cell_offsets[x, y]` is the first histogram bin of the finest cell that contains that keypoint.
    """
    labeller = _BandLabeller(images, grid, words)
    gpu_offsets, gpu_weights = upload_table(cell_offsets, np.int32), upload_table(level_weights, np.float32)
    max_level = len(level_weights) - 1
    bin_count = 4**max_level * len(words)
    feature_count = sum(4**level for level in range(max_level + 1)) * len(words)

    def write_batch(rows: slice, out: DeviceArray) -> None:
        counts = load_cupy().zeros((len(out), bin_count), np.int64)
        for band, _, labels in labeller.iter_bands(rows):
            add_word_counts(labels, gpu_offsets[band], counts)
        launch_kernel("encode_histogram", (1, len(out)), counts, len(words), max_level, gpu_weights, feature_count, out)

    scratch_bytes = labeller.scratch_bytes + 8 * bin_count
    return map_batches(write_batch, labeller.stack, (feature_count,), np.float32, scratch_bytes=scratch_bytes)


def encode_vlad_on_gpu(images: DeviceArray, grid: Grid, words: NDArray[np.float32]) -> DeviceArray:
    """Return each image's normalised signed square roots of the residuals, summed by word."""
    cupy, labeller = load_cupy(), _BandLabeller(images, grid, words)
    gains = compute_fixed_point_gains(np.ones(SURF_DESCRIPTOR_LENGTH), grid.count)  # descriptors have unit length
    gpu_gains, gpu_words = upload_table(gains, np.float64), upload_table(words, np.float32)
    unit = np.float64(1 / gains[0])

    def write_batch(rows: slice, out: DeviceArray) -> None:
        counts, sums = cupy.zeros((len(out), len(words)), np.int64), cupy.zeros((len(out), *words.shape), np.int64)
        for _, descriptors, labels in labeller.iter_bands(rows):
            add_word_counts(labels, None, counts)
            add_word_sums(descriptors, labels, None, gpu_gains, sums)
        launch_kernel("encode_vlad", (1, len(out)), sums, unit, counts, gpu_words, *words.shape, out)

    scratch_bytes = labeller.scratch_bytes + 8 * (words.size + len(words))
    return map_batches(write_batch, labeller.stack, (words.size,), np.float32, scratch_bytes=scratch_bytes)
