"""An array cache that holds arrays in memory up to a budget, and spills the rest to a temporary file."""

import os
import tempfile
import threading
import weakref
from collections.abc import Hashable
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class _SpilledArray(NamedTuple):
    offset: int  # in the temporary file
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing retries a failed write, which has been reported already
        file.close()


class SpillCache:
    """A thread-safe mapping of keys to contiguous arrays, of which at most `max_memory_bytes` stay in memory."""

    def __init__(self, max_memory_bytes: float) -> None:
        self._entries: dict[Hashable, NDArray[Any] | _SpilledArray] = {}
        self._remaining_bytes = max_memory_bytes
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close_file, self._file)

    def __setitem__(self, key: Hashable, array: NDArray[Any]) -> None:
        with self._lock:
            self._remaining_bytes -= array.nbytes
            if self._remaining_bytes >= 0:
                self._entries[key] = array
                return
            self._entries[key] = _SpilledArray(self._file.seek(0, os.SEEK_END), array.shape, array.dtype)
            try:
                self._file.write(array.data)
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"Cannot write to the temporary directory {tempfile.gettempdir()} ({error}). "
                    "Set TMPDIR to a directory with more free space."
                ) from error

    def __getitem__(self, key: Hashable) -> NDArray[Any]:
        entry = self._entries[key]
        if not isinstance(entry, _SpilledArray):
            return entry
        array = np.empty(entry.shape, entry.dtype)
        with self._lock:
            self._file.seek(entry.offset)
            self._file.readinto(array.data)
        array.flags.writeable = False
        return array
