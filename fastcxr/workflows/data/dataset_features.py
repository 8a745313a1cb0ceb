"""Reads a dataset once, keeping the features of fixed extractors and the prepared images for learned ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from fastcxr._utils.matrix import take_rows
from fastcxr._utils.memory import check_memory
from fastcxr._utils.messages import format_message, log, suppress_repeated_messages, track_progress
from fastcxr._utils.spill import SpillCache
from fastcxr._utils.typing import FeatureMatrix, Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import InputError
from fastcxr.features.base import Feature, infer_attributes
from fastcxr.features.batch_extractor import BatchExtractor, ExtractedBatch, reduce_batch
from fastcxr.features.prefetching import prefetch_sources
from fastcxr.features.preprocessing import LazySequence, PreparedImage, View
from fastcxr.features.registry import serialize_features
from fastcxr.features.view_policy import check_source_views
from fastcxr.io.image.types import ImageRecord
from fastcxr.recipes.stores import find_stored_columns, get_stored_shape, read_stored_features
from fastcxr.tasks.encoders.base import EncodedLabels
from fastcxr.workflows.data.image_inputs import InMemoryDataset

_MEMORY_BUDGET = 2**29
BatchConsumer = Callable[[Dataset, ExtractedBatch], None]
# The column indices to read from a store, None for all columns, or False to compute the features from the images.
StoredColumns = Indices | Literal[False] | None


@dataclass(frozen=True)
class DatasetFeatures:
    """The features of each row of a dataset, and the inputs that learned extractors need to compute theirs."""

    extractor: Pipeline  # the steps from images to features; learned extractors are unfitted
    matrix: Any  # the FeatureMatrix of the fixed extractors, or None if it was released or streamed
    images: Mapping[View, SpillCache]  # the prepared images for the learned extractors
    rows: Indices  # the index of each row in `images`
    probed: Mapping[str, NDArray[np.float32]]  # the features of each probe, from the same decoding
    products: dict[Any, Any] = field(default_factory=dict, init=False)  # matrix products, cached across candidates

    def take(self, rows: Indices) -> DatasetFeatures:
        probed = {name: X[rows] for name, X in self.probed.items()}
        matrix = None if self.matrix is None else take_rows(self.matrix, rows)
        return replace(self, matrix=matrix, rows=self.rows[rows], probed=probed)

    def fit_extractor(self, train: Indices, y: EncodedLabels | None) -> tuple[Pipeline, FeatureMatrix]:
        """Fit the extractor on the rows `train` and their labels `y`. Return it, and the features of all rows."""
        if not self.images:
            return self.extractor, self.matrix
        step_name, template = self.extractor.steps[0]
        transformer = clone(template)
        for extractor, original in zip(transformer.get_extractors(), template.get_extractors(), strict=True):
            for name in original.inferred_attributes:
                extractor.set_fitted_attribute(name, getattr(original, name))
        transformer.fit_prepared_images(
            lambda extractor: LazySequence(self.images[extractor.view].__getitem__, self.rows[train]), y
        )

        read_options, device = transformer.get_read_options(), transformer.get_runtime_parameter("device")
        blocks, remaining_columns = [], self.matrix
        for extractor in transformer.get_extractors():
            if extractor.learned:
                batch_extractor = BatchExtractor([extractor], read_options, device)
                images = LazySequence(partial(self._get_prepared_image, view=extractor.view), self.rows)
                blocks.append(batch_extractor.transform(images, transformer.get_runtime_parameter("n_jobs")))
            else:
                block, remaining_columns = np.split(remaining_columns, [extractor.n_features], axis=1)
                blocks.append(block)
        return Pipeline([(step_name, transformer)]), np.hstack(blocks)

    def _get_prepared_image(self, row: int, view: View) -> PreparedImage:
        image = self.images[view][row]
        return PreparedImage(image, "", {view: image}, {})


def has_same_features(first: Pipeline, second: Pipeline) -> bool:
    """Return whether two extractors compute the same features."""
    return _get_comparison_key(first) == _get_comparison_key(second)


def _get_comparison_key(extractor: Pipeline) -> tuple[object, ...]:
    transformer = extractor[0]
    return (
        list(serialize_features(transformer).items()),
        transformer.get_read_options(),
        transformer.get_runtime_parameter("device"),
        getattr(extractor, "digest", None),
    )


def prepare_extractor(extractor: Pipeline, inputs: Sequence[Dataset], fall_back: bool = False) -> list[StoredColumns]:
    """Validate `extractor` against `inputs`, and return the `StoredColumns` of each input.

    With `fall_back`, the images are read if a store contains other features. Otherwise that raises InputError.
    """
    if any(feature.size is None for feature in extractor[0].get_extractors()):
        extractor[0].infer_native_shapes(
            inputs[0].paths, known_shape=inputs[0].stored and get_stored_shape(inputs[0].stored[0])
        )
    infer_attributes(extractor[0], inputs[0].paths)
    extractor[0].make_batch_extractor()
    stored_columns: list[StoredColumns] = []
    for dataset in inputs:
        try:
            stored_columns.append(dataset.stored is not None and find_stored_columns(dataset.stored[0], extractor))
        except InputError:
            if not fall_back:
                raise
            stored_columns.append(False)
    return stored_columns


def iterate_features(
    extractor: Pipeline, dataset: Dataset, columns: StoredColumns, probes: Sequence[Feature] = ()
) -> Iterator[tuple[range, Dataset, ExtractedBatch, list[NDArray[np.float32]]]]:
    """Yield the row range, the subset of `dataset`, the features and the probe features of each bounded batch.

    `extractor` is fitted, and `columns` is the result of `prepare_extractor` for `dataset`.
    """
    batch_extractor = extractor[0].make_batch_extractor(compute_hashes=True, extra_extractors=probes)
    n_jobs = extractor[0].get_runtime_parameter("n_jobs")
    sources = (
        dataset.paths
        if columns is not False or isinstance(dataset, InMemoryDataset)
        else batch_extractor.loader.build_sources(dataset.paths, dataset.resolve_file_column)
    )
    with (
        prefetch_sources(sources if columns is False else (), batch_extractor.loader, n_jobs),
        track_progress("Computing features", len(dataset), "images") as advance,
        suppress_repeated_messages(),
    ):
        for rows in batch_extractor.split_batches(len(dataset), n_jobs):
            subset = dataset.take(rows)
            if columns is False:
                batch = batch_extractor.extract_batch(sources[rows.start : rows.stop], n_jobs)
                yield rows, subset, *_split_probes(batch, batch_extractor, len(probes), extractor)
            else:
                batch = read_stored_features(subset, extractor, columns, n_jobs)
                yield rows, subset, batch._replace(outcomes=_add_view_checks(batch.outcomes, subset, extractor)), []
            advance(len(rows))


def _add_view_checks(records: list[ImageRecord], dataset: Dataset, extractor: Pipeline) -> list[ImageRecord]:
    """Return the stored `records`. Those that predate the view check get one from their image, if it is unchanged."""
    rows = [row for row, record in enumerate(records) if record.view_check is None and not record.error]
    if not rows:
        return records
    options, n_jobs = extractor[0].get_read_options(), extractor[0].get_runtime_parameter("n_jobs")
    current_records = check_source_views([dataset.paths[row] for row in rows], options, n_jobs)
    records = list(records)
    for row, current in zip(rows, current_records, strict=True):
        if current.fingerprint == records[row].fingerprint:
            records[row] = records[row]._replace(view_check=current.view_check)
    if any(records[row].view_check is None for row in rows):
        log.warning(
            format_message(
                "The store predates the view check, and some of its images are missing or changed. A lateral view "
                "among them may get a prediction. Restore the images, or extract the store again."
            )
        )
    return records


def _split_probes(
    combined: ExtractedBatch, batch_extractor: BatchExtractor, probe_count: int, extractor: Pipeline
) -> tuple[ExtractedBatch, list[NDArray[np.float32]]]:
    """Return the features of `extractor`, after any reducer, and the columns of each probe in `combined`."""
    matrix, *probe_matrices = np.split(combined.features, batch_extractor.bounds[-1 - probe_count : -1], axis=1)
    batch = combined._replace(features=matrix)
    return reduce_batch(batch, extractor[1:]) if len(extractor) > 1 else batch, probe_matrices


def read_features(
    extractor: Pipeline,
    inputs: Sequence[Dataset],
    probes: Mapping[str, Feature],
    fall_back: bool = False,
    consume_batch: BatchConsumer | None = None,
) -> tuple[DatasetFeatures, list[ImageRecord], NDArray[np.float32]]:
    """Return the features, image records and perceptual hashes of all rows of `inputs`, in order.

    With `consume_batch`, which requires a fitted extractor, each batch is passed to it and the result's matrix is None.
    """
    stored_columns = prepare_extractor(extractor, inputs, fall_back)
    transformer = extractor[0]
    n_jobs = transformer.get_runtime_parameter("n_jobs")
    probes = probes if all(columns is False for columns in stored_columns) else {}
    batch_extractor = transformer.make_batch_extractor(compute_hashes=True, extra_extractors=list(probes.values()))
    caches = {
        feature.view: SpillCache(_MEMORY_BUDGET) for feature in transformer.get_extractors() if not feature.is_fitted
    }

    def cache_image(first_row: int, row: int, _: ImageRecord, image: PreparedImage | None) -> None:
        if image:
            for view, cache in caches.items():
                cache[first_row + row] = image.prepared[view]

    batches: list[ExtractedBatch] = []
    probe_batches = []
    for dataset, columns in zip(inputs, stored_columns, strict=True):
        if consume_batch:
            for _, subset, batch, probe_matrices in iterate_features(
                extractor, dataset, columns, list(probes.values())
            ):
                consume_batch(subset, batch)
                batches.append(batch._replace(features=None))
                probe_batches.append([view.copy() for view in probe_matrices])  # a view would retain the whole batch
        elif columns is not False:
            batches.append(read_stored_features(dataset, extractor, columns, n_jobs))
        else:
            byte_count = 4 * len(dataset) * batch_extractor.bounds[-1]
            check_memory(byte_count, "The feature matrix", "Use fewer features, or extract them to a store first.")
            sources = batch_extractor.loader.build_sources(dataset.paths, dataset.resolve_file_column)
            first_row = sum(len(batch.outcomes) for batch in batches)
            combined = batch_extractor.extract_batch(sources, n_jobs, partial(cache_image, first_row))
            batch, probe_matrices = _split_probes(combined, batch_extractor, len(probes), extractor)
            batches.append(batch)
            probe_batches.append(probe_matrices)

    records = [record for batch in batches for record in batch.outcomes]
    probe_blocks = zip(*probe_batches, strict=True)
    probed = {name: _concatenate_blocks(blocks) for name, blocks in zip(probes, probe_blocks, strict=True)}
    matrix = None if consume_batch else _concatenate_blocks([batch.features for batch in batches])
    features = DatasetFeatures(extractor, matrix, caches, np.arange(len(records)), probed)
    return features, records, _concatenate_blocks([batch.perceptual_hashes for batch in batches])


def _concatenate_blocks(blocks: Sequence[Any]) -> Any:
    """Concatenate `blocks` by rows. A single block, which may be a lazy matrix, is not copied."""
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
