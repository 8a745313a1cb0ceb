"""Prefetches the images and masks that are on object storage. Local files and arrays are ignored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from fastcxr.features.preprocessing import ImageLoader, Source, SourceWithMasks
from fastcxr.io import filesystem


def prefetch_sources(
    sources: Sequence[Source], loader: ImageLoader, n_jobs: int | None = 1
) -> AbstractContextManager[None]:
    """Return a context in which the files that `loader` needs are downloaded ahead of `n_jobs` threads, in order."""
    # Indexing any other sequence may compute its item.
    if not (isinstance(sources, list | tuple) or (isinstance(sources, np.ndarray) and sources.ndim == 1)):
        return nullcontext()

    def iterate_files() -> Iterator[object]:
        for source in sources:
            if isinstance(source, SourceWithMasks):
                yield source.image
                yield from (source.masks.get(column) for column, _ in loader.masks)
            else:
                yield source

    return filesystem.prefetch_files(iterate_files(), n_jobs)
