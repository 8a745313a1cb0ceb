"""Garbage collector settings for the command line, which owns its process. The library never changes them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Young cycles are still collected soon. Python's default is (700, 10, 10).
_COLLECTION_THRESHOLDS = (2000, 10, 100)


@contextmanager
def defer_full_collections() -> Iterator[None]:
    """Make full collections rare within the block, and skip those at exit. The process must exit after the block.

    Each one traverses every object that scikit-learn, SciPy and pandas created on import, and none of those is garbage.
    """
    gc.set_threshold(*_COLLECTION_THRESHOLDS)
    try:
        yield
    finally:
        gc.freeze()
