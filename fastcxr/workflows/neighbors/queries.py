"""Loads the queries of a search, and reads or computes their features with the store's settings."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.messages import format_message, log
from fastcxr._utils.typing import Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.loading import load_dataset
from fastcxr.datasets.sources import load_store_dataset
from fastcxr.exceptions import StoreError
from fastcxr.io.image.types import ImageRecord
from fastcxr.io.sources import is_path
from fastcxr.store.migration import migrate_settings
from fastcxr.store.reader import FeatureStore, StoredMatrix
from fastcxr.workflows.neighbors.catalog import UNKNOWN, Catalog

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline


def load_queries(catalog: Catalog, query: object, load_source: Callable[..., Dataset] = load_dataset) -> Dataset:
    """Return `query` as a dataset: names of the store's images, any input of `load_source`, or images in memory."""
    if isinstance(query, FeatureStore):
        return load_store_dataset(query)
    if isinstance(query, Dataset):
        return query
    names = [query] if is_path(query) else query
    if not (isinstance(names, list | tuple) and all(map(is_path, names))):
        from fastcxr.workflows.data.image_inputs import ensure_image_dataset  # imports pandas

        return ensure_image_dataset(query)
    rows = catalog.find_named_rows(names)
    if len(rows) and (rows != UNKNOWN).all():
        queries = catalog.dataset.take(rows)
        return queries if catalog.find_current(queries, rows).all() else replace(queries, stored=None)
    sources = [name if row < 0 else catalog.dataset.paths[row] for name, row in zip(names, rows, strict=True)]
    return load_source(sources[0] if len(sources) == 1 else sources)


class QueryFeatures:
    """The features of `queries`: from their store or the searched store where possible, or else from the images."""

    def __init__(self, catalog: Catalog, queries: Dataset, n_jobs: int | None) -> None:
        self._store, self.queries, self._n_jobs = catalog.store, queries, n_jobs
        self.catalog_rows = catalog.find_rows(queries.paths)
        matrix = self._find_stored_matrix()
        if queries.stored and matrix is not None:
            store, store_rows = queries.stored
            self.are_catalog_rows = store is catalog.store
            records = catalog.store_records if self.are_catalog_rows else store.read_outcomes()
            self._is_stored = np.ones(len(queries), dtype=bool)
        else:  # the stored values of an UNKNOWN row are placeholders
            records, store_rows = catalog.store_records, catalog.store_rows[self.catalog_rows]
            matrix = catalog.store.features.select_subset(store_rows)
            self._is_stored = catalog.find_current(queries, self.catalog_rows)
            self.are_catalog_rows = bool(self._is_stored.all())
        matrix.n_jobs = n_jobs
        self._stored_matrix, self._records = matrix, [records[row] for row in store_rows.tolist()]

    def read_batch(
        self, rows: Indices, advance_progress: Callable[[int], object]
    ) -> tuple[NDArray[np.float32], list[ImageRecord]]:
        """Return the features and the records of the queries `rows`."""
        is_stored, records = self._is_stored[rows], [self._records[row] for row in rows]
        advance_progress(int(is_stored.sum()))
        if is_stored.all():
            return self._stored_matrix[rows], records
        from fastcxr.workflows.data.dataset_features import iterate_features  # imports scikit-learn

        features = np.empty((len(rows), self._stored_matrix.shape[1]), np.float32)
        features[is_stored] = self._stored_matrix[rows[is_stored]]
        computed_indices = np.flatnonzero(~is_stored)
        images = self.queries.take(rows[computed_indices])
        for batch_rows, _, batch, _ in iterate_features(self._extractor, images, columns=False):
            indices = computed_indices[batch_rows.start : batch_rows.stop]
            features[indices] = batch.features
            for index, record in zip(indices, batch.outcomes, strict=True):
                records[index] = record
            advance_progress(len(indices))
        return features, records

    @cached_property
    def _extractor(self) -> Pipeline:
        from fastcxr.recipes.stores import rebuild_store_extractor

        return rebuild_store_extractor(self._store, self._n_jobs)

    def _find_stored_matrix(self) -> StoredMatrix | None:
        """Return the features of the queries, if they are a store that contains those of the searched store."""
        if not self.queries.stored:
            return None
        store, store_rows = self.queries.stored
        if store is self._store or (_has_same_settings(store, self._store) and not _has_native_size(store)):
            return store.features.select_subset(store_rows)
        from fastcxr.recipes.stores import find_stored_columns, get_stored_shape

        extractor = self._extractor
        has_same_shape = not _has_native_size(self._store) or get_stored_shape(store) == get_stored_shape(self._store)
        with suppress(StoreError):
            matrix = store.features.select_subset(store_rows, find_stored_columns(store, extractor))
            if has_same_shape and matrix.shape[1] == self._store.features.shape[1]:
                return matrix
        log.info(format_message("The two stores have different features, so those of the queries are recomputed."))
        return None


def _has_same_settings(first: FeatureStore, second: FeatureStore) -> bool:
    first_settings, second_settings = (
        (list(settings["features"].items()), settings["reading"], settings["model"])
        for settings in (migrate_settings(first.description), migrate_settings(second.description))
    )
    return first_settings == second_settings


def _has_native_size(store: FeatureStore) -> bool:
    """Return whether the meaning of the store's columns may depend on the shape of its images."""
    return any(parameters.get("size", 0) is None for parameters in store.settings["features"].values())
