"""The lock that serializes reads of objects with a shared file position."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Keyed by process ID, because a forked child would deadlock on a lock that a thread of its parent held.
_locks: dict[int, threading.RLock] = {}


@contextmanager
def acquire_read_lock() -> Iterator[None]:
    """Hold the process-wide lock for reading user-supplied objects, which may share a file position.

    For example, all file objects from one `tarfile.TarFile` do.
    """
    with _locks.setdefault(os.getpid(), threading.RLock()):
        yield
