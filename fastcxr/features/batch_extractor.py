"""Extracts the features of a batch of images in threads. Worker processes and clusters run it on one chunk each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr._utils.messages import format_truncated_list, track_progress
from fastcxr.exceptions import ParameterError
from fastcxr.features.batch_run import MAX_GROUP_IMAGES, BatchPlan, BatchRun, Extractor, RowCallback
from fastcxr.features.gpu_queue import GpuBatchRunner, GpuQueue, should_offload
from fastcxr.features.outcomes import has_low_lung_confidence, has_rejected_view, validate_image_records
from fastcxr.features.perceptual_hash import PERCEPTUAL_HASH_LENGTH
from fastcxr.features.prefetching import prefetch_sources
from fastcxr.features.preprocessing import ImageLoader, Source, get_image_source, resolve_lung_weights
from fastcxr.io import filesystem
from fastcxr.io.image.types import ImageRecord, ReadOptions
from fastcxr.kernels.device import should_use_gpu
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from sklearn.base import BaseEstimator


ANY_LUNG_WEIGHTS = "lungs"  # for probes and perceptual hashes, which accept the weights that other extractors use
PROGRESS_LABEL = "Extracting features"

_BATCH_BYTES = 2**24
_MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 64, 256
_BATCH_ROWS_PER_THREAD = 16  # limits the idle time of threads at the end of a batch


class ExtractedBatch(NamedTuple):
    """The features, `ImageRecord` and perceptual hash of each image in a batch."""

    features: Any  # an array or a store's lazy matrix; the row of a failed image is NaN
    outcomes: list[ImageRecord]
    perceptual_hashes: NDArray[np.float32]


class BatchExtractor:
    """Decodes each image once, runs several extractors on it, and concatenates their features.

    Parameters
    ----------
    extractors : sequence of Feature
        The fitted extractors, in column order.
    options : ReadOptions
    device : {"cpu", "cuda"}
        With "cuda", the extractors that support a GPU run on it, unless the CPU would be faster.
    compute_hashes : bool
        Whether to compute the fingerprint and the perceptual hash of each image too.
    unfitted_extractors : sequence of Feature
        Extractors whose views are prepared, but which are not run.
    check_views : bool
        Whether to run the lung finder and the view check even if no extractor or hash needs them.

    Attributes
    ----------
    bounds : list of int
        Extractor `i` writes the columns `bounds[i]:bounds[i + 1]`.
    """

    def __init__(
        self,
        extractors: Sequence[Extractor],
        options: ReadOptions,
        device: str = "cpu",
        compute_hashes: bool = False,
        unfitted_extractors: Sequence[Extractor] = (),
        check_views: bool = False,
    ) -> None:
        all_extractors = [*extractors, *unfitted_extractors]
        for extractor in all_extractors:
            extractor.validate_parameters()
        self.extractors = extractors
        self.compute_hashes = compute_hashes
        self.bounds = [0, *accumulate(extractor.n_features for extractor in extractors)]
        self._gpu_indices = [
            index for index, extractor in enumerate(extractors) if should_use_gpu(device) and extractor.supports_gpu
        ]
        # Chosen here, so that all workers agree.
        self._remote_gpu_indices = tuple(i for i in self._gpu_indices if should_offload(extractors[i], row_count=None))
        self._plans: dict[tuple[int, ...], BatchPlan] = {}  # by the indices of the extractors that run on the GPU
        self.loader = _make_loader(all_extractors, options, compute_hashes or check_views)
        self.requires_lungs = _requires_lungs(all_extractors)
        self.depends_on_file_header = any(extractor.depends_on_file_header for extractor in all_extractors)
        self._unfitted_views = [extractor.view for extractor in unfitted_extractors]

    def _get_plan(self, gpu_indices: tuple[int, ...]) -> BatchPlan:
        if gpu_indices not in self._plans:
            self._plans[gpu_indices] = BatchPlan(
                self.extractors, self.bounds, gpu_indices, self.loader, self._unfitted_views, self.compute_hashes
            )
        return self._plans[gpu_indices]

    def __getstate__(self) -> dict[str, object]:
        """Omit the plans, which contain native objects. Each process builds its own."""
        return vars(self) | {"_plans": {}}

    def extract_batch(
        self,
        sources: Sequence[Source],
        n_jobs: int | None = None,
        row_callback: RowCallback | None = None,
        excluded_rows: Mapping[int, ImageRecord] | None = None,
        run_gpu_batch: GpuBatchRunner | None = None,
        isolate_rows: bool = False,
    ) -> ExtractedBatch:
        """Extract the features of `sources`. An unusable image gives a NaN row, and any other error is raised.

        `row_callback` is called after each row. Its image has the views of the unfitted extractors.
        `excluded_rows` maps the rows to skip to their records.
        `run_gpu_batch` defaults to the GPU of this process; a worker process passes a function that calls its parent.
        With `isolate_rows`, a thread finishes each row before it opens the next, so a crash identifies its row.
        """
        row_count = len(sources)
        features = np.empty((row_count, self.bounds[-1]), dtype=np.float32)
        hashes = np.zeros((row_count, PERCEPTUAL_HASH_LENGTH if self.compute_hashes else 0), dtype=np.float32)
        records = [ImageRecord()] * row_count
        gpu_indices = self._remote_gpu_indices
        if run_gpu_batch is None:
            gpu_indices = tuple(i for i in self._gpu_indices if should_offload(self.extractors[i], row_count))
        plan = self._get_plan(gpu_indices)
        gpu_outputs = {index: features[:, plan.columns[index]] for index in gpu_indices}
        gpu_queue = GpuQueue(self.extractors, gpu_outputs, run_gpu_batch) if gpu_outputs else None

        run = BatchRun(plan, sources, features, hashes, records, excluded_rows or {}, gpu_queue, row_callback)
        thread_count = min(resolve_thread_count(n_jobs, "n_jobs"), row_count)
        tasks = _split_tasks(row_count, thread_count, 1 if isolate_rows else MAX_GROUP_IMAGES)
        # Indexing any other sequence may compute its item.
        prefetched_sources = sources if isinstance(sources, list | tuple) and not isolate_rows else ()
        prefetch_distance = MAX_GROUP_IMAGES * thread_count

        def run_task(rows: range) -> None:
            first_prefetched_row = rows.start + prefetch_distance if rows.start else 1
            upcoming_sources = prefetched_sources[first_prefetched_row : rows.stop + prefetch_distance]
            filesystem.start_readahead(map(get_image_source, upcoming_sources))
            run.process_rows(rows)
            advance_progress(len(rows))

        with (
            prefetch_sources(sources, self.loader, n_jobs),
            track_progress(PROGRESS_LABEL, row_count, "images") as advance_progress,
        ):
            run_in_threads(run_task, tasks, thread_count)
        if gpu_queue:
            gpu_queue.flush_pending()
        return ExtractedBatch(features, records, hashes)

    def split_batches(self, row_count: int, n_jobs: int | None) -> list[range]:
        """Split `range(row_count)` into consecutive ranges whose features fit in memory."""
        row_bytes = 4 * self.bounds[-1] + 1
        batch_size = min(max(_BATCH_BYTES // row_bytes, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
        batch_size = max(batch_size, _BATCH_ROWS_PER_THREAD * resolve_thread_count(n_jobs, "n_jobs"))
        return [range(start, min(start + batch_size, row_count)) for start in range(0, row_count, batch_size)]

    def transform(self, sources: Sequence[Source], n_jobs: int | None = None) -> NDArray[np.float32]:
        """Return the feature matrix of `sources`, or raise an error that lists the unusable images."""
        features, records, _ = self.extract_batch(sources, n_jobs)
        validate_image_records(dict(enumerate(records)), sources)
        return features


def _split_tasks(row_count: int, thread_count: int, max_task_rows: int) -> list[range]:
    """Split `range(row_count)` into consecutive ranges. They shrink towards the end, so threads finish together."""
    tasks, start = [], 0
    while start < row_count:
        balanced_size = (row_count - start) // (2 * thread_count - 1)
        tasks.append(range(start, start + max(1, min(balanced_size, max_task_rows))))
        start = tasks[-1].stop
    return tasks


def _make_loader(extractors: Sequence[Extractor], options: ReadOptions, finds_lungs: bool) -> ImageLoader:
    """Return a loader for the union of the views, masks and lung weights that `extractors` need."""
    min_height, min_width = (max((extractor.min_shape[axis] for extractor in extractors), default=1) for axis in (0, 1))
    views = {extractor.view for extractor in extractors}
    masks = {extractor.mask_source for extractor in extractors if extractor.mask_source}
    weight_names = {name for extractor in extractors for name in extractor.lung_weights if name}
    if finds_lungs:
        weight_names.add(ANY_LUNG_WEIGHTS)
    explicit_names = sorted(weight_names - {ANY_LUNG_WEIGHTS})
    if len(explicit_names) > 1:
        raise ParameterError(
            f"The features request different lung finder weights: {format_truncated_list(explicit_names)}. Use the "
            "same weights in every align and mask parameter."
        )
    # An explicit name such as "lungs-1" sorts after ANY_LUNG_WEIGHTS.
    lung_weights = resolve_lung_weights(max(weight_names, default=None), "align")
    return ImageLoader(options, views, (min_height, min_width), masks, lung_weights)


def reduce_batch(batch: ExtractedBatch, reducer: BaseEstimator) -> ExtractedBatch:
    """Return `batch` with its features transformed by the fitted `reducer`. Failed rows remain NaN."""
    is_valid = np.array([not record.error for record in batch.outcomes])[:, None]
    reduced_features = reducer.transform(np.where(is_valid, batch.features, 0))
    return batch._replace(features=np.where(is_valid, reduced_features, np.nan))


def _requires_lungs(extractors: Sequence[Extractor]) -> bool:
    return any(name and name != ANY_LUNG_WEIGHTS for extractor in extractors for name in extractor.lung_weights)


def find_withheld(
    records: Sequence[ImageRecord], extractors: Sequence[Extractor], answer_unsure: bool, requires_frontal: bool | None
) -> NDArray[np.bool_]:
    """Return a mask of the rows that get no prediction. Every prediction interface and every metric uses it.

    A row is withheld for low lung confidence if any of `extractors` uses the lungs, and for a rejected view if the
    model `requires_frontal` views. If that is None, because the training images are unknown, it is true of a model that
    uses the lungs. It is also withheld if one of `extractors` withheld its values. `answer_unsure=True` withholds none.
    """
    is_withheld = np.zeros(len(records), dtype=bool)
    if answer_unsure:
        return is_withheld
    requires_lungs = _requires_lungs(extractors)
    if requires_lungs:
        is_withheld |= np.fromiter(map(has_low_lung_confidence, records), dtype=bool, count=len(records))
    if any(extractor.has_validity_column for extractor in extractors):
        is_withheld |= np.fromiter((record.has_withheld_features for record in records), dtype=bool, count=len(records))
    if requires_lungs if requires_frontal is None else requires_frontal:
        is_withheld |= np.fromiter(map(has_rejected_view, records), dtype=bool, count=len(records))
    return is_withheld
