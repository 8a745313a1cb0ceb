"""The rows of a store, and which of them are the same image or patient as a query."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fastcxr._utils.typing import Flags, Indices, StrPath
from fastcxr.datasets.concatenation import concatenate_datasets
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import InputError
from fastcxr.features.preprocessing import (
    ImageLoader,
    LazySequence,
    Source,
    are_files_unchanged_or_missing,
    read_source_stats,
)
from fastcxr.io import filesystem
from fastcxr.io.image.types import ImageRecord
from fastcxr.io.urls import make_absolute
from fastcxr.store.migration import decode_image_record, has_features, has_withheld_features
from fastcxr.tables.issuers import ISSUER_SEPARATOR
from fastcxr.tables.keys import compute_file_keys, compute_id_keys
from fastcxr.tables.pseudonyms import has_pseudonyms

UNKNOWN = -1  # the row or group of a query that matches nothing in the store


class Catalog:
    """A store's dataset before any filter: an image that a filter excludes still identifies a query's patient.

    Row indices refer to `dataset`. An image or patient is identified by the index of its first row.
    """

    def __init__(self, references: Dataset) -> None:
        self.dataset = references.unfiltered or references
        if not (references.stored and self.dataset.stored):
            raise InputError(f"{references.origin} is not a feature store. Create one with `fastcxr extract`.")
        self.store, self.store_rows = self.dataset.stored
        outcomes = self.store.read_array("outcomes")
        # Most records are never needed, and decoding them all would take a third of the time of a search.
        self.store_records = LazySequence(decode_image_record, outcomes)
        self.records = LazySequence(self.store_records.__getitem__, self.store_rows)
        self.is_valid = has_features(outcomes)[self.store_rows]
        is_selected = self.is_valid & np.isin(self.store_rows, references.stored[1])
        # Placeholder values would put all such rows at distance 0, and distort the standardisation.
        is_withheld = has_withheld_features(outcomes)[self.store_rows]
        self.withheld_count = int((is_selected & is_withheld).sum())
        self.reference_rows = np.flatnonzero(is_selected & ~is_withheld)
        if not len(self.reference_rows):
            raise InputError(
                f"No selected row of the store {references.origin} has features, because every image failed or "
                "has a withheld cardiothoracic ratio. Repair the images or choose other features, and extract again."
            )
        self._row_by_path = _index_first_rows(self.dataset.paths)
        self.image_ids = self.find_rows(self.dataset.paths)

    def find_rows(self, paths: Iterable[object]) -> Indices:
        """Return the row of each of the absolute `paths`, or UNKNOWN. An image in memory has no row."""
        rows = [self._row_by_path.get(path, UNKNOWN) if isinstance(path, str) else UNKNOWN for path in paths]
        return np.array(rows, dtype=np.intp)

    def find_named_rows(self, names: Sequence[StrPath]) -> Indices:
        """Return the row that each of `names` refers to, by its path or, if that does not exist, its trailing part."""
        rows = self.find_rows(map(make_absolute, names))
        indices = [index for index, name in enumerate(names) if rows[index] < 0 and not filesystem.exists(name)]
        if indices:
            stored_keys, keys = compute_file_keys(self.dataset.names, [os.fspath(names[index]) for index in indices])
            row_by_key = _index_first_rows(stored_keys)
            rows[indices] = [row_by_key.get(key, UNKNOWN) for key in keys]
        return rows

    def find_current(self, queries: Dataset, rows: Indices) -> Flags:
        """Return whether each of `rows` has the features of its query: the same files, each unchanged or missing."""
        if not all(isinstance(path, str) for path in queries.paths):  # images in memory
            return np.zeros(len(rows), dtype=bool)
        stored_sources = self._build_sources(self.dataset.take(rows))

        def is_current(row: int, source: Source, stored_source: Source) -> bool:
            if row == UNKNOWN or not self.is_valid[row] or source != stored_source:
                return False
            return are_files_unchanged_or_missing(self.records[row].file_stat, read_source_stats(source))

        return np.fromiter(map(is_current, rows, self._build_sources(queries), stored_sources), bool, len(rows))

    def _build_sources(self, dataset: Dataset) -> Sequence[Source]:
        """Return the images of `dataset`, with their masks if the store's features use any."""

        def resolve_masks(column: str) -> list[str]:
            if dataset.table.find_column(column) is None:
                raise InputError(
                    f"The store's features require masks. Pass a table of queries with columns 'path' and {column!r}."
                )
            return dataset.resolve_file_column(column)

        return self._mask_loader.build_sources(dataset.paths, resolve_masks) if self._mask_loader else dataset.paths

    @cached_property
    def _mask_loader(self) -> ImageLoader | None:
        """The loader of the store's features, or None if they use no masks."""
        if "|" not in self.records[self.reference_rows[0]].file_stat:  # this avoids importing scikit-learn
            return None
        from fastcxr.recipes.stores import rebuild_store_extractor

        loader: ImageLoader = rebuild_store_extractor(self.store, None)[0].make_batch_extractor().loader
        return loader

    def find_copies(self, records: Sequence[ImageRecord]) -> Indices:
        """Return the first row with the same pixels as each of `records`, or UNKNOWN."""
        return np.array([self._row_by_fingerprint.get(record.fingerprint, UNKNOWN) for record in records], np.intp)

    @cached_property
    def _row_by_fingerprint(self) -> dict[str, int]:
        return _index_first_rows([record.fingerprint for record in self.records])

    def match_patients(self, queries: Dataset | None, distinct_patients: bool) -> tuple[Indices, Indices]:
        """Return the patient of each row, and of each of `queries` according to their patient column.

        A patient is UNKNOWN if the ID is missing.
        """
        stored_ids, query_ids = self.dataset.role("patient"), [""] * len(queries or ())
        if stored_ids and queries:
            queries = _inherit_patient_column(queries, self.dataset.roles["patient"])
            query_ids = queries.role("patient") or query_ids
            if any(query_ids) and (distinct_patients or _requires_resolution({*stored_ids, *query_ids})):
                pair = _select_patient_column(self.dataset), _select_patient_column(queries)
                combined_ids = concatenate_datasets(*pair, distinct_patients).role("patient") or []
                stored_ids, query_ids = combined_ids[: len(stored_ids)], combined_ids[len(stored_ids) :]
        stored_keys, query_keys = compute_id_keys(stored_ids or [""] * len(self.dataset), query_ids)
        index_by_key = _index_first_rows(stored_keys + query_keys)
        patients = np.array([index_by_key.get(key, UNKNOWN) for key in stored_keys + query_keys], dtype=np.intp)
        return patients[: len(stored_keys)], patients[len(stored_keys) :]


def _requires_resolution(patient_ids: set[str]) -> bool:
    """Return whether some of `patient_ids` cannot be compared between datasets as they are written."""
    return has_pseudonyms(patient_ids) or any(ISSUER_SEPARATOR in value for value in patient_ids)


def _index_first_rows(keys: Sequence[str]) -> dict[str, int]:
    """Return the index of the first occurrence of each non-empty key."""
    index_by_key = dict(zip(reversed(keys), range(len(keys) - 1, -1, -1), strict=True))
    index_by_key.pop("", None)
    return index_by_key


def _inherit_patient_column(queries: Dataset, column: str) -> Dataset:
    if "patient" not in queries.roles and (query_column := queries.table.find_column(column)):
        return replace(queries, roles=queries.roles | {"patient": query_column})
    return queries


def _select_patient_column(dataset: Dataset) -> Dataset:
    """Drop the other columns, whose pseudonyms would be resolved too."""
    column = dataset.roles["patient"]
    table = replace(dataset.table, columns={column: dataset.table.columns[column]})
    return replace(dataset, table=table, roles={"patient": column})
