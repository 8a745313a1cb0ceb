"""Runs extractors on a GPU: on a batch of decoded images from the host, or on a stack that is already there."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import InputError
from fastcxr.features.preprocessing import View
from fastcxr.kernels.device import DeviceArray, get_current_gpu, load_cupy, translate_gpu_errors
from fastcxr.kernels.internal import (
    check_images,
    convert_to_gpu_stack,
    map_batches,
    remove_gpu_offsets,
    run_in_batches,
    stretch_in_place,
    use_pooled_stream,
    write_resized,
    write_warped,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Extractors run one at a time on each GPU, because networks size their batches from the free memory.
_gpu_locks: dict[int, threading.Lock] = defaultdict(threading.Lock)


class GpuExtractor(Protocol):
    """The members of `Feature` that running it on a GPU needs."""

    @property
    def n_features(self) -> int: ...
    @property
    def view(self) -> View: ...
    def estimate_cpu_seconds(self) -> float: ...
    def compute_features_on_gpu(self, stack: DeviceArray) -> DeviceArray: ...


class PackedImage(NamedTuple):
    """The position and format of an image in a batch's buffer, and the affine map that aligns it, if any.

    Integer pixels are as decoded. Float pixels are the view itself, which the host has prepared.
    """

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    affine: NDArray[np.float64] | None

    @property
    def format(self) -> tuple[object, ...]:
        """Consecutive images of one format are adjacent in the buffer, and are resampled by one launch."""
        return self.shape, self.dtype, self.affine is None

    @property
    def stop_offset(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


class PackedBatch(NamedTuple):
    """Images of any sizes and dtypes in one buffer."""

    buffer: NDArray[np.uint8]
    images: Sequence[PackedImage]


def compute_gpu_batch(extractors: Sequence[GpuExtractor], batch: PackedBatch) -> list[NDArray[np.float32]]:
    """Resample `batch` to the view that `extractors` share on the current GPU, and download their features."""
    shape = extractors[0].view.shape
    assert shape is not None
    results = [np.empty((len(batch.images), extractor.n_features), np.float32) for extractor in extractors]

    def process_batch(rows: slice) -> None:
        stack = _upload_views(batch.buffer, batch.images[rows], shape)
        with _gpu_locks[get_current_gpu()]:  # another stream uploads the next batch meanwhile
            for extractor, result in zip(extractors, results, strict=True):
                result[rows] = extractor.compute_features_on_gpu(stack).get()

    with translate_gpu_errors(), use_pooled_stream():
        run_in_batches(process_batch, len(batch.images), 4 * math.prod(shape))
    for extractor, result in zip(extractors, results, strict=True):
        if not np.isfinite(result).all():
            raise InputError(
                f"{type(extractor).__name__} returned NaN or infinity on the GPU. "
                f"Use {format_parameter('device', 'cpu')}."
            )
    return results


def _upload_views(buffer: NDArray[np.uint8], images: Sequence[PackedImage], shape: tuple[int, int]) -> DeviceArray:
    """Return the views, of `shape`, of the consecutive `images` of `buffer` on the GPU."""
    stack = load_cupy().empty((len(images), *shape), np.float32)
    for rows in _split_runs([image.dtype.kind for image in images]):
        if images[rows.start].dtype.kind == "f":
            stack[rows] = _upload_pixels(buffer, images[rows])
        else:
            _write_views(buffer, images[rows], stack[rows])
    return stack


def _write_views(buffer: NDArray[np.uint8], images: Sequence[PackedImage], out: DeviceArray) -> None:
    """Upload the decoded `images`, resample them to the shape of `out`, and min-max scale them."""
    for rows in _split_runs([image.format for image in images]):
        first, pixels = images[rows.start], _upload_pixels(buffer, images[rows])
        _, white, _ = check_images(first.dtype, first.shape)
        if first.affine is None:
            write_resized(pixels, white, out[rows])
        else:
            write_warped(pixels, white, np.array([image.affine for image in images[rows]]), out[rows])
    stretch_in_place(out)


def _upload_pixels(buffer: NDArray[np.uint8], images: Sequence[PackedImage]) -> DeviceArray:
    """Return consecutive `images` of one format as a stack. From pinned memory, that is one asynchronous copy."""
    first = images[0]
    pixels = buffer[first.offset : images[-1].stop_offset].view(first.dtype)
    return load_cupy().asarray(pixels.reshape(len(images), *first.shape))


def _split_runs(keys: Sequence[object]) -> list[slice]:
    """Return the slices of `keys` whose values are consecutive and equal."""
    bounds = [0, *accumulate(len(list(run)) for _, run in groupby(keys))]
    return list(map(slice, bounds, bounds[1:]))


def transform_gpu_stack(extractors: Sequence[GpuExtractor], images: DeviceArray) -> DeviceArray:
    """Return the concatenated features of the GPU stack `images`, which is resized one batch at a time."""
    stack, white, _ = convert_to_gpu_stack(images)
    shapes = [extractor.view.shape or stack.shape[1:] for extractor in extractors]
    bounds = [0, *accumulate(extractor.n_features for extractor in extractors)]

    def write_batch(rows: slice, out: DeviceArray) -> None:
        batch = remove_gpu_offsets(stack[rows])
        for index, extractor in enumerate(extractors):
            resized = load_cupy().empty((len(out), *shapes[index]), np.float32)
            write_resized(batch, white, resized)
            stretch_in_place(resized)
            out[:, bounds[index] : bounds[index + 1]] = extractor.compute_features_on_gpu(resized)

    scratch_bytes = 4 * max(map(math.prod, shapes))
    return map_batches(write_batch, stack, (bounds[-1],), np.float32, scratch_bytes=scratch_bytes)
