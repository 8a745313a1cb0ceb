"""Collects decoded images into batches for a GPU, and decides which extractors are worth sending there.

Each decoding thread copies its image into the open batch's buffer. The thread that completes a batch runs it, while
the others fill the next.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from fastcxr._utils.resource_limits import get_allowed_cpu_count
from fastcxr.anatomy.finder import NON_FINITE_PIXELS_MESSAGE
from fastcxr.exceptions import ImageError, InputError
from fastcxr.features.gpu_batch import GpuExtractor, PackedBatch, PackedImage, compute_gpu_batch
from fastcxr.features.preprocessing import PreparedImage, View
from fastcxr.kernels.device import TRANSFER_BYTES_PER_SECOND, is_gpu_faster
from fastcxr.kernels.internal import allocate_pinned

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Pixels = NDArray[np.generic]

# Takes the indices of extractors that share a view, and a batch. Returns the features of each extractor.
GpuBatchRunner = Callable[[Sequence[int], PackedBatch], Sequence[np.ndarray]]

# Limits for one batch. Every thread or worker process may hold a batch at the same time.
_MAX_BATCH_IMAGES = 64
_MAX_BATCH_BYTES = 2**26
_IMAGE_ALIGNMENT = 16  # bytes

# Estimates, not measurements.
_QUEUE_SECONDS_PER_IMAGE = 25e-6  # of Python code, which threads cannot overlap
_PIPE_BYTES_PER_SECOND = 1e9  # between a worker process and its parent, with pickling
_ROUND_TRIPS_PER_BATCH = 4


def should_offload(extractor: GpuExtractor, row_count: int | None) -> bool:
    """Return whether `row_count` images take less time on a GPU than on all CPUs, so `n_jobs` has no effect on it.

    None stands for the chunks of a worker process, which sends its images to the GPU of its parent.
    """
    if extractor.view.shape is None:  # images of different shapes form no stack
        return False
    feature_bytes = 4 * extractor.n_features
    if row_count is None:
        height, width = extractor.view.shape
        row_count, thread_count = _MAX_BATCH_IMAGES, 1
        transfer_seconds = (4 * height * width + feature_bytes) / _PIPE_BYTES_PER_SECOND
    else:
        # Copying an image to pinned memory costs no more than resizing it, which the GPU then does.
        thread_count = max(1, min(get_allowed_cpu_count(), row_count))
        transfer_seconds = _QUEUE_SECONDS_PER_IMAGE + feature_bytes / TRANSFER_BYTES_PER_SECOND / thread_count
    cpu_seconds = extractor.estimate_cpu_seconds() * max(1, row_count) / thread_count
    return is_gpu_faster(cpu_seconds, row_count * transfer_seconds, _ROUND_TRIPS_PER_BATCH)


@dataclass(eq=False)
class _OpenBatch:
    """A batch that threads are still copying images into."""

    buffer: NDArray[np.uint8]
    images: list[PackedImage] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    used_bytes: int = 0
    holder_count: int = 1  # the queue until it closes the batch, and each thread that is copying

    def reserve_image(self, row: int, pixels: Pixels, affine: NDArray[np.float64] | None) -> Pixels | None:
        """Return the part of the buffer for `pixels`, or None if they do not fit. Images of one format are adjacent."""
        image = PackedImage(self.used_bytes, pixels.shape, pixels.dtype, affine)
        if self.images and self.images[-1].format != image.format:
            image = image._replace(offset=self.used_bytes + -self.used_bytes % _IMAGE_ALIGNMENT)
        if len(self.images) == _MAX_BATCH_IMAGES or image.offset + pixels.nbytes > len(self.buffer):
            return None
        self.images.append(image)
        self.rows.append(row)
        self.used_bytes = image.offset + pixels.nbytes
        self.holder_count += 1
        return self.buffer[image.offset : self.used_bytes].view(pixels.dtype).reshape(pixels.shape)


class _ViewQueue:
    """The batches of one view. `outputs` has the columns of the feature matrix for each extractor of that view."""

    def __init__(
        self,
        view: View,
        outputs: Sequence[NDArray[np.float32]],
        run_batch: Callable[[PackedBatch], Sequence[np.ndarray]],
        is_remote: bool,
    ) -> None:
        self._view, self._outputs, self._run_batch, self._is_remote = view, outputs, run_batch, is_remote
        height, width = view.shape or (0, 0)
        self._view_bytes = 4 * height * width
        self._batch: _OpenBatch | None = None
        self._lock = threading.Lock()

    def select_pixels(self, image: PreparedImage) -> tuple[Pixels, NDArray[np.float64] | None]:
        """Return the pixels to send, and the affine map that aligns them, or None if they only need resizing."""
        view, pixels = self._view, image.pixels
        if view in image.prepared:
            return np.asarray(image.prepared[view], np.float32), None
        # Floats stay on the host until their validity is known. A pipe costs more per byte than resampling.
        if pixels.dtype in (np.uint8, np.uint16) and not (self._is_remote and pixels.nbytes > self._view_bytes):
            return pixels, image.lungs.affine if view.aligned and image.lungs else None
        try:
            return image.resample_to_view(pixels, view, stretch=True), None
        except InputError:  # the pixels, or the lung geometry that was computed from them
            raise ImageError(NON_FINITE_PIXELS_MESSAGE) from None

    def enqueue_pixels(self, row: int, pixels: Pixels, affine: NDArray[np.float64] | None) -> None:
        closed_batch = None
        with self._lock:
            batch = self._batch
            if batch is None or (target := batch.reserve_image(row, pixels, affine)) is None:
                closed_batch, batch = batch, _OpenBatch(self._allocate_buffer(pixels.nbytes))
                self._batch, target = batch, batch.reserve_image(row, pixels, affine)
        assert target is not None
        target[...] = pixels
        self._release_batch(batch)
        self._release_batch(closed_batch)

    def flush_pending(self) -> None:
        closed_batch, self._batch = self._batch, None
        self._release_batch(closed_batch)

    def _allocate_buffer(self, image_bytes: int) -> NDArray[np.uint8]:
        image_count = min(_MAX_BATCH_IMAGES, len(self._outputs[0]))
        size = max(image_bytes, min(_MAX_BATCH_BYTES, image_count * max(image_bytes, self._view_bytes)))
        return np.empty(size, np.uint8) if self._is_remote else allocate_pinned(size)

    def _release_batch(self, batch: _OpenBatch | None) -> None:
        """Give up one hold on `batch`, and run it if that was the last."""
        if batch is None:
            return
        with self._lock:
            batch.holder_count -= 1
            if batch.holder_count:
                return
        results = self._run_batch(PackedBatch(batch.buffer[: batch.used_bytes], batch.images))
        for output, features in zip(self._outputs, results, strict=True):
            output[batch.rows] = features


class GpuQueue:
    """A thread-safe queue that computes the features of `extractors[index]` into `outputs[index]` on a GPU.

    `run_remote_batch` sends a batch to the process that owns the GPU. Without it, this process does.
    """

    def __init__(
        self,
        extractors: Sequence[GpuExtractor],
        outputs: Mapping[int, NDArray[np.float32]],
        run_remote_batch: GpuBatchRunner | None = None,
    ) -> None:
        def make_queue(view: View) -> _ViewQueue:
            indices = [index for index in outputs if extractors[index].view == view]

            def run_batch(batch: PackedBatch) -> Sequence[np.ndarray]:
                if run_remote_batch:
                    return run_remote_batch(indices, batch)
                return compute_gpu_batch([extractors[index] for index in indices], batch)

            return _ViewQueue(view, [outputs[index] for index in indices], run_batch, run_remote_batch is not None)

        self._queues = list(map(make_queue, dict.fromkeys(extractors[index].view for index in outputs)))

    def enqueue_image(self, row: int, image: PreparedImage) -> None:
        """Add `image`, or raise ImageError. Its features are written to `row` before `flush_pending` returns."""
        selections = [queue.select_pixels(image) for queue in self._queues]
        for queue, selection in zip(self._queues, selections, strict=True):
            queue.enqueue_pixels(row, *selection)

    def flush_pending(self) -> None:
        """Run the final batches. Call this after every `enqueue_image` call has returned."""
        for queue in self._queues:
            queue.flush_pending()
