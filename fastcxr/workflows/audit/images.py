"""Reads the images of an audit, and holds the values that need no labels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.matrix import take_rows
from fastcxr._utils.typing import FeatureMatrix, Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.duplicates import find_exact_duplicates, find_near_duplicates
from fastcxr.datasets.labels import merge_groups
from fastcxr.exceptions import InputError
from fastcxr.features.outcomes import report_image_records
from fastcxr.features.quality import PIXEL_STATISTICS, Appearance, PixelStatistics
from fastcxr.features.union import Features
from fastcxr.io.filesystem import has_storage_access
from fastcxr.io.image.types import ImageRecord, ReadOptions
from fastcxr.tables.values import is_missing, normalize_identifier
from fastcxr.workflows.data.dataset_features import read_features
from fastcxr.workflows.data.prepared_dataset import PreparedDataset

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class AuditedImages:
    """The readable rows of `input_dataset`. Every index in a check's result refers to them, except for failures."""

    input_dataset: Dataset
    input_rows: Indices  # the index of each readable row in `input_dataset`
    errors: dict[int, str]  # by index in `input_dataset`
    dataset: Dataset
    records: list[ImageRecord]
    patients: Indices
    duplicate_pairs: list[tuple[int, int]]
    features: FeatureMatrix  # of `build_extractor` if `has_pixels`, and otherwise those of the store
    has_pixels: bool
    read_options: ReadOptions

    @classmethod
    def from_prepared(cls, input_dataset: Dataset, prepared: PreparedDataset, has_pixels: bool) -> AuditedImages:
        row_by_origin = {origin: row for row, origin in enumerate(_list_origins(input_dataset))}
        error_by_name = {failure["path"]: failure["error"] for failure in prepared.failures}
        return cls(
            input_dataset,
            np.array([row_by_origin[origin] for origin in _list_origins(prepared.dataset)]),
            {row: error_by_name[name] for row, name in enumerate(input_dataset.names) if name in error_by_name},
            prepared.dataset,
            prepared.records,
            prepared.patients,
            prepared.duplicate_pairs,
            prepared.features.matrix,
            has_pixels,
            prepared.features.extractor[0].get_read_options(),
        )

    @property
    def failures(self) -> list[dict[str, str]]:
        return [{"path": self.input_dataset.names[row], "error": error} for row, error in self.errors.items()]

    @cached_property
    def duplicate_set_indices(self) -> Indices:
        """For each row, an index that it shares with its duplicates only."""
        return merge_groups(np.arange(len(self.dataset)), self.duplicate_pairs)

    @cached_property
    def distinct_rows(self) -> Indices:
        """The first row of each set of duplicates, and every row that has none."""
        return np.unique(self.duplicate_set_indices, return_index=True)[1]

    def split_features(self) -> tuple[NDArray[np.float32] | None, FeatureMatrix]:
        """Return the `PIXEL_STATISTICS` of each row, or None without pixels, and the features of its appearance."""
        if not self.has_pixels:
            return None, self.features
        statistics, appearance = np.split(np.asarray(self.features), [len(PIXEL_STATISTICS)], axis=1)
        return statistics, appearance


def _list_origins(dataset: Dataset) -> list[tuple[int, ...]]:
    return list(map(tuple, dataset.get_row_origins(range(len(dataset))).tolist()))


def has_image_files(dataset: Dataset) -> bool:
    """Return False for a store whose image files have been deleted, have moved or are inaccessible."""
    return not dataset.stored or (
        has_storage_access(dataset.paths)
        and set(replace(dataset, stored=None).missing_rows()) <= set(dataset.missing_rows())
    )


def build_extractor(read_options: dict[str, Any] | None, n_jobs: int | None) -> Pipeline:
    transformers = [("statistics", PixelStatistics()), ("appearance", Appearance())]
    return Pipeline([("features", Features(transformers, read_options=read_options, n_jobs=n_jobs))])


def read_unlabelled_images(dataset: Dataset, extractor: Pipeline) -> AuditedImages:
    """Read each image of `dataset` once, or else the records and features of its store, and find the duplicates."""
    if has_pixels := has_image_files(dataset):
        features, records, hashes = read_features(extractor, [replace(dataset, stored=None)], {})
        matrix = features.matrix
    else:
        assert dataset.stored is not None
        store, store_rows = dataset.stored
        stored_records = store.read_outcomes()
        records = [stored_records[row] for row in store_rows]
        matrix, hashes = store.features.select_subset(store_rows), store.read_perceptual_hashes(store_rows)
    errors = {row: record.error for row, record in enumerate(records) if record.error}
    if len(errors) == len(records):
        report = report_image_records(dict(enumerate(records)), len(records), dataset.format_row)
        raise InputError(f"{report}\nAn audit needs at least one readable image.")
    # The checks cover the other warnings.
    ignored_displays = {row: record for row, record in enumerate(records) if record.has_ignored_display}
    report_image_records(ignored_displays, len(records), dataset.format_row)

    rows = np.flatnonzero([not record.error for record in records])
    readable = dataset.take(rows)
    if errors:
        records, hashes, matrix = [records[row] for row in rows], hashes[rows], take_rows(matrix, rows)
    fingerprints, patients = [record.fingerprint for record in records], _encode_known_patients(readable)
    pairs = find_exact_duplicates(fingerprints) + find_near_duplicates(hashes, fingerprints, patients)
    options = extractor[0].get_read_options()
    return AuditedImages(dataset, rows, errors, readable, records, patients, pairs, matrix, has_pixels, options)


def _encode_known_patients(dataset: Dataset) -> Indices:
    """Return the patient index of each row. A row without a patient ID is a separate patient."""
    values = dataset.role("patient") or [""] * len(dataset)
    keys = {value: normalize_identifier(value) for value in set(values) if not is_missing(value)}
    indices: dict[str | int, int] = {}
    return np.array([indices.setdefault(keys.get(value, row), len(indices)) for row, value in enumerate(values)])
