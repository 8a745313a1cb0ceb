"""Exclusive write locks on a store, or on one shard of it.

Locks prevent wasted work. Integrity does not depend on them: see `fastcxr.store.writer`.
"""

import math
import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fastcxr._utils.messages import log
from fastcxr.exceptions import StoreError

LOCK_TIMEOUT_SECONDS = 2.0


class StoreLockedError(StoreError):
    """Another process is writing chunks that this one would write."""


@contextmanager
def lock_store(path: Path, shard: tuple[int, int] = (0, 1)) -> Iterator[None]:
    """Lock the chunks of `shard` in the store at `path`, or raise StoreLockedError.

    Each writer locks a unique file, and then probes those of overlapping shards. Of two writers, at least one
    therefore detects the other. A file's name is never reused, so deleting an unlocked one is safe.
    """
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        lock_path = path.with_name(f".{path.name}.{shard[0]}-of-{shard[1]}.{os.urandom(6).hex()}.lock")
        with _try_lock_file(lock_path) as is_acquired:
            conflict = _find_conflicting_lock(path, shard, lock_path) if is_acquired else lock_path
            if conflict is None:
                yield
                return
        if time.monotonic() > deadline:
            raise StoreLockedError(
                f"Another extract process is writing the store {path}, and holds the lock {conflict.name}. "
                "Wait until it exits, terminate it, or choose another output."
            )
        time.sleep(random.SystemRandom().uniform(0.02, 0.2))  # simultaneous writers detect each other, and both retry


def _find_conflicting_lock(path: Path, shard: tuple[int, int], held_lock_path: Path) -> Path | None:
    pattern = re.compile(rf"\.{re.escape(path.name)}\.(\d+)-of-(\d+)\.[0-9a-f]{{12}}\.lock")
    for name in os.listdir(path.parent):
        if name == held_lock_path.name or not (match := pattern.fullmatch(name)):
            continue
        # By the Chinese remainder theorem, this is when some chunk index belongs to both shards.
        if (int(match[1]) - shard[0]) % math.gcd(int(match[2]), shard[1]) == 0:
            with _try_lock_file(path.with_name(name)) as is_stale:
                if not is_stale:
                    return path.with_name(name)
    return None


@contextmanager
def _try_lock_file(lock_path: Path) -> Iterator[bool]:
    """Yield False if another process holds `lock_path`. Otherwise hold it, yield True, and delete it afterwards."""
    from filelock import FileLock, Timeout

    # A soft lock would outlive a job that was killed on another machine.
    lock, is_acquired = FileLock(lock_path, fallback_to_soft=False), True
    with ExitStack() as cleanup:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            is_acquired = False
        except (OSError, NotImplementedError) as error:
            log.debug(f"Continuing without the lock {lock_path}: {error}")
        if is_acquired:
            cleanup.callback(_remove_lock_file, lock_path)
            cleanup.callback(lock.release)
        yield is_acquired


def _remove_lock_file(lock_path: Path) -> None:
    with suppress(OSError):
        lock_path.unlink()
