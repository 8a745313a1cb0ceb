"""Pinned memory and streams, with which one batch is uploaded while another is computed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from queue import SimpleQueue
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.kernels.device import get_current_gpu, load_cupy, translate_gpu_errors

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Per GPU. CuPy pools memory per stream, so further streams would only hold more of it.
_STREAM_COUNT = 2


def allocate_pinned(byte_count: int) -> NDArray[np.uint8]:
    """Return a buffer from CuPy's pool of page-locked host memory, which a GPU reads without a further copy."""
    with translate_gpu_errors():
        return np.frombuffer(load_cupy().cuda.alloc_pinned_memory(byte_count), np.uint8, byte_count)


@cache
def _get_idle_streams(cupy: ModuleType, gpu_index: int) -> SimpleQueue[AbstractContextManager[object]]:
    streams: SimpleQueue[AbstractContextManager[object]] = SimpleQueue()
    for _ in range(_STREAM_COUNT):
        streams.put(cupy.cuda.Stream(non_blocking=True))
    return streams


@contextmanager
def use_pooled_stream() -> Iterator[None]:
    """Wait for an idle stream of the current GPU, and make it current. It is not ordered with any other stream."""
    idle_streams = _get_idle_streams(load_cupy(), get_current_gpu())
    stream = idle_streams.get()
    try:
        with stream:
            yield
    finally:
        idle_streams.put(stream)
