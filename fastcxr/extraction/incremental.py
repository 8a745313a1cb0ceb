"""Incremental updates: building a store for a changed input from the rows that existing stores already contain.

New rows are extracted into hidden sibling stores, called parts. All rows are then copied into a new store, which
replaces the original. Rows that the new store lacks are moved to an archive store, `STORE.removed-N`.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from glob import escape
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.messages import format_count, format_truncated_list, log, track_progress
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.sources import load_store_dataset, read_store_table
from fastcxr.exceptions import StoreError
from fastcxr.extraction.resume import (
    can_retain_deleted_row,
    compute_file_fingerprint,
    find_parameter_changes,
    format_conflict_hint,
    has_image_file,
    has_same_masks,
)
from fastcxr.extraction.worker import RowSource
from fastcxr.features.preprocessing import read_source_stats
from fastcxr.io import filesystem
from fastcxr.io.image.types import ImageRecord
from fastcxr.io.urls import is_url
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads
from fastcxr.store.format import read_description
from fastcxr.store.reader import FeatureStore, StoreChangedError, open_features
from fastcxr.store.writer import ChunkWriter, escape_surrogates, remove_store

_COPY_THREAD_COUNT = 4  # copying is I/O-bound

StoreFactory = Callable[[Path, Dataset], object]  # creates an empty store for a dataset at a path


class SourceStore:
    """An existing store from whose complete, valid chunks rows can be copied."""

    def __init__(self, store: FeatureStore) -> None:
        self.store = store
        self.records: dict[int, ImageRecord] = {}  # by row
        self._hashes: dict[int, NDArray[np.int8]] = {}  # by chunk index
        for index in filter(store.is_chunk_valid, range(store.n_chunks)):
            rows = store.get_chunk_slice(index)
            self.records |= enumerate(store.read_outcomes(rows), rows.start)
            self._hashes[index] = store.read_chunk("signatures", index)

    def read_row(self, row: int) -> tuple[NDArray[np.float32], NDArray[np.int8]]:
        """Return the features and the quantized perceptual hash of `row`."""
        index, offset = divmod(row, self.store.chunk_rows)
        return self.store.read_feature_chunk(index)[offset].copy(), self._hashes[index][offset]


class StoredRow(NamedTuple):
    """The location of a row's features in an existing store, and its image record."""

    source_store: SourceStore
    row: int
    record: ImageRecord


def list_part_paths(path: Path) -> list[Path]:
    """Return the paths of the existing parts of the store at `path`."""
    return sorted(path.parent.glob(f".{escape(path.name)}.part-{'[0-9a-f]' * 16}"))


def make_part_path(path: Path, key: object) -> Path:
    """Return the path of the part that `key` identifies, for the store at `path`."""
    return path.with_name(f".{path.name}.part-{hashlib.sha256(ascii(key).encode()).hexdigest()[:16]}")


def open_source_stores(path: Path, settings: dict[str, Any], isa: str, include_parts: bool) -> list[SourceStore]:
    """Open the store at `path`, followed by those of its archives and parts that match `settings` and `isa`."""
    source_stores = []
    if read_description(path) is not None:
        source_stores.append(SourceStore(FeatureStore(path)))
        if find_parameter_changes(source_stores[0].store.description, settings):  # they matched when the run started
            raise StoreChangedError.from_path(path)
    archive_paths = sorted(path.parent.glob(f"{escape(path.name)}.removed-*"))
    for sibling_path in [*archive_paths, *(list_part_paths(path) if include_parts else [])]:
        with suppress(ValueError):
            store = FeatureStore(sibling_path)
            if store.description["isa"] == isa and not find_parameter_changes(store.description, settings):
                source_stores.append(SourceStore(store))
    return source_stores


class _RowIndex:
    """An index of the rows of `source_stores` by path, by name and file stats, and by pixel fingerprint."""

    def __init__(
        self, source_stores: Sequence[SourceStore], input_paths: set[str], depends_on_file_header: bool
    ) -> None:
        self.has_matched_pixels = False  # whether `find_row` has seen a stored image in a changed or moved file
        self._depends_on_file_header = depends_on_file_header
        self._reference_store = source_stores[0].store  # all have the same read options
        self._rows_by_path: dict[str, list[StoredRow]] = defaultdict(list)
        self._rows_by_fingerprint: dict[str, list[StoredRow]] = defaultdict(list)
        self._moved_rows: dict[tuple[str, str], list[StoredRow]] = defaultdict(list)  # by name and file stats
        self._moved_basenames: set[str] = set()
        for source_store in source_stores:
            self._add_store(source_store, input_paths)

    def _add_store(self, source_store: SourceStore, input_paths: set[str]) -> None:
        store = source_store.store
        table = read_store_table(store)  # raises if it is corrupt
        names, paths = table.columns[store.description["roles"]["path"]], store.read_strings("files")
        for row, record in source_store.records.items():
            stored_row, path = StoredRow(source_store, row, record), paths[row]
            self._rows_by_path[path].append(stored_row)
            if record.error:
                continue
            self._rows_by_fingerprint[record.fingerprint].append(stored_row)
            if path not in input_paths:
                self._moved_basenames.add(os.path.basename(path))
                # Two images may have equal names and file stats, so those imply a move only if the old file is missing.
                if not (is_url(path) or os.path.exists(filesystem.get_disk_path(path))):
                    self._moved_rows[names[row], record.file_stat].append(stored_row)

    def may_have_moved(self, path: str) -> bool:
        """Return whether `path` is new, but has the base name of a stored file that the input no longer contains."""
        return path not in self._rows_by_path and os.path.basename(path) in self._moved_basenames

    def find_row(self, path: str, name: str, source: RowSource) -> StoredRow | None:
        """Return the stored row of `source`, with the file's current stats in its record, or None if there is none."""
        file_stats = read_source_stats(source)
        file_exists = has_image_file(file_stats)
        path_matches = self._rows_by_path.get(path, [])
        matches = [match for match in path_matches if match.record.file_stat == file_stats]
        matches = [match for match in path_matches if can_retain_deleted_row(match.record, file_stats)] or matches
        matches = matches or self._moved_rows.get((name, file_stats), [])
        if not matches and (path_matches or self.may_have_moved(path)):
            pixel_matches = self._rows_by_fingerprint.get(compute_file_fingerprint(source, self._reference_store), [])
            if pixel_matches:
                self.has_matched_pixels = True
            if not self._depends_on_file_header:
                matches = [match for match in pixel_matches if has_same_masks(match.record, file_stats)]
        if not matches:
            return None
        source_store, row, record = matches[0]
        return StoredRow(source_store, row, record._replace(file_stat=file_stats) if file_exists else record)


def find_stored_rows(
    store_path: Path,
    source_stores: Sequence[SourceStore],
    dataset: Dataset,
    sources: Sequence[RowSource],
    depends_on_file_header: bool,
    n_jobs: int | None,
) -> list[StoredRow | None]:
    """Return, for each row of `dataset`, the row of `source_stores` that has its features, or None if there is none.

    Raise StoreError if the input shares no image with the store at `store_path`, which suggests a wrong output path.
    """
    stored_rows: list[StoredRow | None] = [None] * len(sources)
    if not source_stores:
        return stored_rows
    row_index = _RowIndex(source_stores, set(map(escape_surrogates, dataset.paths)), depends_on_file_header)

    def match_row(row: int) -> None:
        path, name = escape_surrogates(dataset.paths[row]), escape_surrogates(dataset.names[row])
        stored_rows[row] = row_index.find_row(path, name, sources[row])
        advance_progress(1)

    read_order = filesystem.compute_read_order(dataset.paths) or range(len(sources))
    paths = (dataset.paths[row] for row in read_order)
    moved_urls = [path for path in paths if is_url(path) and row_index.may_have_moved(path)]
    with (
        filesystem.prefetch_files(moved_urls, n_jobs),
        track_progress("Comparing", len(sources), "files") as advance_progress,
    ):
        run_in_threads(match_row, read_order, min(resolve_thread_count(n_jobs, "n_jobs"), len(sources)))
    if not (any(stored_rows) or row_index.has_matched_pixels):
        _check_store_is_empty(store_path, source_stores)
    return stored_rows


def _check_store_is_empty(path: Path, source_stores: Sequence[SourceStore]) -> None:
    image_count = sum(
        not record.error
        for source_store in source_stores
        if source_store.store.path == path
        for record in source_store.records.values()
    )
    if image_count:
        raise StoreError(
            f"The store {path} contains {format_count(image_count, 'image')}, none of which is in the input. "
            f"{format_conflict_hint()}"
        )


def rebuild_store(
    path: Path,
    dataset: Dataset,
    stored_rows: Sequence[StoredRow],
    source_stores: Sequence[SourceStore],
    create_store: StoreFactory,
) -> FeatureStore:
    """Replace the store at `path` with a copy of `stored_rows`, after archiving the rows that the copy lacks."""
    _archive_unused_rows(path, dataset, stored_rows, source_stores, create_store)
    store = _copy_rows(path, dataset, stored_rows, create_store)
    # Without working locks, another writer may have put rows at `path` that the copy lacks.
    if source_stores and source_stores[0].store.path == path:
        source_stores[0].store.verify_identity()
    elif read_description(path) is not None:
        raise StoreChangedError.from_path(path)
    successor_path = _get_successor_path(path)
    os.rename(store.path, successor_path)
    remove_store(path, successor=successor_path)
    return store.reopen(path)


def _archive_unused_rows(
    path: Path,
    dataset: Dataset,
    stored_rows: Sequence[StoredRow],
    source_stores: Sequence[SourceStore],
    create_store: StoreFactory,
) -> None:
    """Copy the rows of `source_stores` whose fingerprints are not in `stored_rows` to new archive stores."""
    retained_fingerprints = {stored_row.record.fingerprint for stored_row in stored_rows}
    for source_store in source_stores:
        if source_store.store.path.name.startswith(f"{path.name}.removed-"):
            continue
        unused_rows = [
            StoredRow(source_store, row, record)
            for row, record in source_store.records.items()
            if not record.error and record.fingerprint not in retained_fingerprints
        ]
        if not unused_rows:
            continue
        retained_fingerprints |= {unused_row.record.fingerprint for unused_row in unused_rows}
        candidate_paths = (path.with_name(f"{path.name}.removed-{number}") for number in count(1))
        archive_path = next(candidate for candidate in candidate_paths if not candidate.exists())
        archived = load_store_dataset(source_store.store).take([unused_row.row for unused_row in unused_rows])
        _copy_rows(path, archived, unused_rows, create_store).path.rename(archive_path)
        _warn_about_archived_rows(archived, dataset, archive_path)


def _warn_about_archived_rows(archived: Dataset, dataset: Dataset, archive_path: Path) -> None:
    """Log which rows of `archived` were removed from `dataset`, and which are still in it with other pixels."""
    input_paths, input_names = set(map(escape_surrogates, dataset.paths)), set(map(escape_surrogates, dataset.names))
    removed_names: list[str] = []
    changed_names: list[str] = []
    for path, name in zip(archived.paths, archived.names, strict=True):
        is_in_input = path in input_paths or name in input_names
        (changed_names if is_in_input else removed_names).append(name)
    if removed_names:
        log.warning(
            f"The input no longer contains {format_count(len(removed_names), 'image')} of the store: "
            f"{format_truncated_list(removed_names, 3)}. The features were moved to {archive_path}, and are restored "
            "if the input contains the images again. Delete that store if you do not need them."
        )
    if changed_names:
        log.warning(
            f"Updated {format_count(len(changed_names), 'image')} whose file or decoding has changed: "
            f"{format_truncated_list(changed_names, 3)}. The previous features were moved to {archive_path}. "
            "Delete that store if you do not need them."
        )


def complete_interrupted_update(path: Path, is_exclusive: bool) -> None:
    """Complete an interrupted replacement of `path`. Concurrent shards, not `is_exclusive`, never delete a store."""
    successor_path = _get_successor_path(path)
    if not successor_path.exists():
        return
    if is_exclusive:
        remove_store(path, successor=successor_path)
    elif not path.exists():
        with suppress(FileNotFoundError):  # another shard renamed it first
            os.rename(successor_path, path)


def remove_parts(path: Path) -> None:
    """Delete the temporary stores of incremental updates, including those that were never completely created."""
    suffix = "(part-[0-9a-f]{16}|copying(-[0-9a-f]{16})?)"
    pattern = re.compile(rf"\.?(\.{re.escape(path.name)}\.{suffix})(\.[0-9a-f]{{12}}\.partial)?")
    for match in filter(None, map(pattern.fullmatch, os.listdir(path.parent))):
        remove_store(path.with_name(match[1]))


def _get_successor_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.grown")


def _copy_rows(
    path: Path, dataset: Dataset, stored_rows: Sequence[StoredRow], create_store: StoreFactory
) -> FeatureStore:
    """Copy `stored_rows` into a new temporary sibling of `path`, and return that store."""
    temporary_path = path.with_name(f".{path.name}.copying-{os.urandom(8).hex()}")  # never shared with another writer
    create_store(temporary_path, dataset)
    store = FeatureStore(temporary_path)
    writer = ChunkWriter(store)
    with track_progress("Copying", len(stored_rows), "rows") as advance_progress:

        def copy_chunk(index: int) -> None:
            chunk_rows = stored_rows[store.get_chunk_slice(index)]
            features, hashes = zip(*(source_store.read_row(row) for source_store, row, _ in chunk_rows), strict=True)
            records = [stored_row.record for stored_row in chunk_rows]
            writer.write(index, np.stack(features), np.stack(hashes).astype("f4"), records)
            advance_progress(len(chunk_rows))

        run_in_threads(copy_chunk, range(store.n_chunks), _COPY_THREAD_COUNT)
    return open_features(temporary_path)
