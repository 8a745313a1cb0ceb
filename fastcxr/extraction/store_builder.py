"""Creation, resumption and incremental update of the store of one `extract` call."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fastcxr import kernels
from fastcxr._utils.messages import format_bytes, format_count, log, track_progress
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.extraction import incremental
from fastcxr.extraction.dask_engine import run_on_cluster
from fastcxr.extraction.engines import run_in_processes, run_on_threads
from fastcxr.extraction.incremental import SourceStore, StoredRow
from fastcxr.extraction.resume import InputChangedError, prepare_resume
from fastcxr.extraction.worker import Job, Process, RowFailedError, RowSource
from fastcxr.io.filesystem import compute_read_order
from fastcxr.kernels.threads import resolve_thread_count
from fastcxr.store.format import read_description
from fastcxr.store.reader import FeatureStore, StoreChangedError
from fastcxr.store.writer import create_store, get_static_arrays, remove_partial_stores, remove_store

_BYTES_PER_VALUE = 4  # float32


class _ChunkPlan(NamedTuple):
    store: FeatureStore  # validated against the input, so writers must not open its path again
    chunk_indices: list[int]


@dataclass
class StoreBuilder:
    """Writes the stores of one `extract` call: the output, and the temporary stores of an incremental update."""

    job: Job
    feature_names: list[str]
    settings: dict[str, Any]  # as the store records them
    model_bytes: bytes | None
    output_path: Path
    shard: tuple[int, int]
    scheduler: str | None
    n_jobs: int | None
    idle_processes: list[Process]
    isa: str = field(default_factory=kernels.active_isa)

    @property
    def is_sharded(self) -> bool:
        return self.shard[1] > 1

    def build_store(
        self, path: Path, dataset: Dataset, sources: Sequence[RowSource], overwrite: bool
    ) -> tuple[FeatureStore, int]:
        """Create, resume or update the store at `path`. Return the written store and the number of extracted rows.

        In a sharded incremental update, the written store is a part, not the store at `path`.
        """
        description, plan = read_description(path), None
        if description and not overwrite:
            self.isa = description.get("isa", self.isa)
        store_exists = description is not None
        if store_exists:
            try:
                plan = self._plan_chunks(path, dataset, sources)
            except ValueError as error:
                if overwrite:  # discard the incomplete replacement that another command started
                    remove_store(path)
                    store_exists = False
                elif not isinstance(error, InputChangedError):
                    raise
        if plan is None:
            if store_exists or self._requires_parts(path, dataset):
                return self._update_store(path, dataset, sources)
            self._create_store(path, dataset)
        store, extracted_count = self._extract_chunks(path, dataset, sources, plan)
        if not self.is_sharded:
            remove_partial_stores(path)
        return store, extracted_count

    def _requires_parts(self, path: Path, dataset: Dataset) -> bool:
        """Return whether a new store is built from parts: some exist, or archives must be read in another order."""
        return not self.is_sharded and bool(incremental.list_part_paths(path) or compute_read_order(dataset.paths))

    def _update_store(self, path: Path, dataset: Dataset, sources: Sequence[RowSource]) -> tuple[FeatureStore, int]:
        """Extract the rows that no existing store contains into a part, then rebuild `path` unless sharded."""
        # Shards must agree on which rows are new, so they ignore each other's parts.
        source_stores = incremental.open_source_stores(path, self.settings, self.isa, include_parts=not self.is_sharded)
        depends_on_file_header = self.job.batch_extractor.depends_on_file_header
        matches = incremental.find_stored_rows(
            path, source_stores, dataset, sources, depends_on_file_header, self.n_jobs
        )
        stored_rows = {row: match for row, match in enumerate(matches) if match is not None}
        new_rows = [row for row, match in enumerate(matches) if match is None]
        if read_order := compute_read_order([dataset.paths[row] for row in new_rows]):
            new_rows = [new_rows[index] for index in read_order]
        if source_stores:
            log.info(
                f"Reusing the features of {format_count(len(stored_rows), 'image')}; {len(new_rows):,} new or changed."
            )
        if self.job.strict:
            for row, stored_row in stored_rows.items():
                if stored_row.record.error:
                    raise RowFailedError(f"{dataset.paths[row]}: {stored_row.record.error}")
        copied_count = 0 if self.is_sharded else len(dataset)
        self._check_free_space(path, copied_count + len(new_rows) // self.shard[1])

        extracted_count = 0
        if new_rows:
            part, extracted_count = self._extract_part(path, dataset.take(new_rows), [sources[row] for row in new_rows])
            if self.is_sharded:
                return part, extracted_count
            part_source = SourceStore(part)
            if len(part_source.records) != len(new_rows):
                raise StoreChangedError.from_path(part.path)
            for part_row, row in enumerate(new_rows):
                stored_rows[row] = StoredRow(part_source, part_row, part_source.records[part_row])
        elif self.is_sharded:
            raise ParameterError(
                f"The input has no new images to extract. To update the table of {path}, run the command once "
                f"without {format_parameter('shard')}."
            )
        ordered_rows = [stored_rows[row] for row in range(len(dataset))]
        store = incremental.rebuild_store(path, dataset, ordered_rows, source_stores, self._create_store)
        incremental.remove_parts(path)
        return store, extracted_count

    def _extract_part(self, path: Path, dataset: Dataset, sources: Sequence[RowSource]) -> tuple[FeatureStore, int]:
        """Extract `dataset` into a part of the store at `path`. All shards derive the same name for the part."""
        shared_key = (dataset.paths, dataset.table.columns, dataset.roles, self.settings)
        part_path = incremental.make_part_path(path, shared_key if self.is_sharded else os.urandom(8))
        self._create_store(part_path, dataset)
        return self._extract_chunks(part_path, dataset, sources, None)

    def _create_store(self, path: Path, dataset: Dataset) -> None:
        self._check_free_space(path, len(dataset) // self.shard[1])
        manifest = dataset.to_store_manifest()
        create_store(path, manifest, self.feature_names, self.settings, self.model_bytes, self.output_path, self.isa)

    def _check_free_space(self, path: Path, row_count: int) -> None:
        """Raise InputError if the file system of `path` has no space for the features of `row_count` rows."""
        feature_count = len(self.feature_names)
        required_bytes = _BYTES_PER_VALUE * row_count * feature_count
        free_bytes = shutil.disk_usage(path.parent).free
        if required_bytes > free_bytes:
            raise InputError(
                f"{format_count(row_count, 'image')} × {feature_count:,} features require "
                f"{format_bytes(required_bytes)}, but {path.parent} has {format_bytes(free_bytes)} free. Free disk "
                f"space, or extract fewer features, for example with "
                f"{format_parameter('feature_params', {'cell_size': 32})}."
            )

    def _plan_chunks(self, path: Path, dataset: Dataset, sources: Sequence[RowSource]) -> _ChunkPlan:
        store = FeatureStore(path)
        static_arrays = get_static_arrays(dataset.to_store_manifest(), self.feature_names, self.model_bytes)
        depends_on_file_header = self.job.batch_extractor.depends_on_file_header
        chunk_indices = prepare_resume(
            store, dataset, self.settings, static_arrays, sources, self.shard, depends_on_file_header
        )
        return _ChunkPlan(store, chunk_indices)

    def _extract_chunks(
        self, path: Path, dataset: Dataset, sources: Sequence[RowSource], plan: _ChunkPlan | None
    ) -> tuple[FeatureStore, int]:
        """Extract the chunks of `plan`, which is None for a new store. Another shard may have created that store."""
        action = "Resuming:" if plan else "Extracting"
        store, chunk_indices = plan or self._plan_chunks(path, dataset, sources)
        row_count = sum(rows.stop - rows.start for rows in map(store.get_chunk_slice, chunk_indices))
        feature_count = len(self.feature_names)
        size = format_bytes(_BYTES_PER_VALUE * row_count * feature_count)
        log.info(f"{action} {format_count(row_count, 'image')} × {feature_count:,} features, {size}.")
        chunks = ((index, list(sources[store.get_chunk_slice(index)])) for index in chunk_indices)
        with track_progress("Extracting", row_count, "images") as advance_progress:
            if chunk_indices and self.scheduler:
                run_on_cluster(self.job, chunks, advance_progress, store, self.scheduler)
            elif not self.job.is_importable:
                run_on_threads(self.job, chunks, advance_progress, store, self.n_jobs)
            elif chunk_indices:
                worker_count = min(resolve_thread_count(self.n_jobs, "n_jobs"), len(chunk_indices))
                run_in_processes(self.job, chunks, advance_progress, store, worker_count, self.idle_processes)
        return store.reopen(), row_count
