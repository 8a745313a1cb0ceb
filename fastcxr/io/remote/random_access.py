"""A seekable file over range requests, from which the archive readers read."""

import io
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fastcxr._utils.resource_limits import get_allowed_cpu_count
from fastcxr.io.remote.objects import read_range
from fastcxr.io.remote.tasks import ProcessLocal, RequestPool, Task
from fastcxr.io.remote.types import ObjectInfo

BLOCK_BYTES = 2**20
_READ_AHEAD_BLOCKS = 8


class _BlockCache:
    """The most recently used blocks of all files. Reading two consecutive blocks requests the following ones."""

    def __init__(self) -> None:
        self._max_block_count = max(128, (_READ_AHEAD_BLOCKS + 4) * get_allowed_cpu_count())
        self._tasks: OrderedDict[tuple[str, ObjectInfo, int], Task[bytes]] = OrderedDict()
        self._lock = threading.Lock()
        self._pool = RequestPool()  # not the shared one, whose threads may all be waiting for an archive's index

    def read_block(self, url: str, info: ObjectInfo, index: int) -> bytes:
        with self._lock:
            task = self._request_block(url, info, index)
            if (url, info, index - 1) in self._tasks:
                block_count = -(-info.size // BLOCK_BYTES)
                for next_index in range(index + 1, min(index + 1 + _READ_AHEAD_BLOCKS, block_count)):
                    self._request_block(url, info, next_index)
        return task.get_result()

    def _request_block(self, url: str, info: ObjectInfo, index: int) -> Task[bytes]:
        task = self._tasks.pop((url, info, index), None)
        if task is None or task.error:
            task = self._pool.submit(partial(read_range, url, info, index * BLOCK_BYTES, (index + 1) * BLOCK_BYTES))
        self._tasks[url, info, index] = task
        if len(self._tasks) > self._max_block_count:
            self._tasks.popitem(last=False)[1].is_cancelled = True
        return task


_block_cache = ProcessLocal(_BlockCache)


class RemoteFile(io.BufferedIOBase):
    """The version `info` of the object at `url`. Reading raises ObjectChangedError if it has been replaced."""

    def __init__(self, url: str, info: ObjectInfo) -> None:
        self._url, self._info = url, info
        self._position = 0
        self._preloaded_ranges: dict[int, tuple[int, bytes]] = {}  # the offset and the data, by thread
        self._last_block = 0, b""

    @contextmanager
    def preload_range(self, start: int, size: int) -> Iterator[None]:
        """Download a range in one request, and serve the reads of the current thread from it."""
        data = read_range(self._url, self._info, max(start, 0), start + size)
        self._preloaded_ranges[threading.get_ident()] = max(start, 0), data
        try:
            yield
        finally:
            del self._preloaded_ranges[threading.get_ident()]

    def read(self, size: int | None = -1) -> bytes:
        stop = self._info.size if size is None or size < 0 else min(self._position + size, self._info.size)
        parts = []
        while self._position < stop:
            offset, data = self._find_buffer(self._position)
            parts.append(data[self._position - offset : stop - offset])
            self._position += len(parts[-1])
        return b"".join(parts)

    def _find_buffer(self, position: int) -> tuple[int, bytes]:
        """Return the offset and the data of a range that contains `position`."""
        for offset, data in (self._preloaded_ranges.get(threading.get_ident(), (0, b"")), self._last_block):
            if offset <= position < offset + len(data):
                return offset, data
        index = position // BLOCK_BYTES
        self._last_block = index * BLOCK_BYTES, _block_cache.get().read_block(self._url, self._info, index)
        return self._last_block

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._info.size}[whence]
        if position < 0:
            raise OSError(f"Cannot seek to the negative offset {position:,}")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
