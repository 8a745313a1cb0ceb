"""Computes the rows of one batch. Each thread decodes a group of images, then processes it in two native calls.

Python code between kernels holds the GIL and starts with cold caches. Running it once per group, or for several images
in a row, reduces both its time and the number of GIL hand-offs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from fastcxr.anatomy.finder import NON_FINITE_PIXELS_MESSAGE, get_rounded_confidences
from fastcxr.exceptions import ImageError
from fastcxr.features.gpu_batch import GpuExtractor
from fastcxr.features.outcomes import format_non_finite_features
from fastcxr.features.perceptual_hash import HASH_VIEW, get_hash_feature
from fastcxr.features.preprocessing import (
    DecodedSource,
    ImageLoader,
    MaskKey,
    PreparedImage,
    Shape,
    Source,
    View,
    make_prepared_image,
    read_source_stats,
)
from fastcxr.io.image.types import DecodedImage, ImageRecord, compute_fingerprint
from fastcxr.kernels.internal import (
    STATUS_INVALID_PIXELS,
    STATUS_OK,
    FeatureStep,
    NativeFeature,
    NativePipeline,
    make_source_image,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr.features.gpu_queue import GpuQueue
    from fastcxr.io.image.view_check import ViewCheck

MAX_GROUP_IMAGES = 16
_MAX_GROUP_PIXELS = 2**20  # a group ends once it has this many, so that large images stay in the cache
_FEATURE_OUTPUT, _HASH_OUTPUT = range(2)

RowCallback = Callable[[int, ImageRecord, PreparedImage | None], object]


class Extractor(GpuExtractor, Protocol):
    """The members of `Feature` that `BatchExtractor` uses."""

    @property
    def size(self) -> int | Shape | None: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def min_shape(self) -> Shape: ...
    @property
    def mask_source(self) -> MaskKey | None: ...
    @property
    def lung_weights(self) -> list[str | None]: ...
    @property
    def supports_gpu(self) -> bool: ...
    @property
    def has_validity_column(self) -> bool: ...
    @property
    def depends_on_file_header(self) -> bool: ...
    def validate_parameters(self) -> None: ...
    def validate_image(self, image: PreparedImage | DecodedImage) -> None: ...
    def get_native_feature(self) -> NativeFeature | None: ...
    def write_features(self, image: PreparedImage, out: NDArray[np.float32]) -> None: ...


class BatchPlan:
    """Assigns each extractor to the native pipeline, to Python or to the GPU. It does not depend on the images.

    Extractor `i` writes the columns `bounds[i]:bounds[i + 1]`. Callbacks receive `extra_views` too.
    """

    def __init__(
        self,
        extractors: Sequence[Extractor],
        bounds: Sequence[int],
        gpu_indices: Collection[int],
        loader: ImageLoader,
        extra_views: Sequence[View],
        compute_hashes: bool,
    ) -> None:
        self.extractors, self.loader, self.compute_hashes = extractors, loader, compute_hashes
        self.columns = list(map(slice, bounds, bounds[1:]))
        self.cpu_indices = [index for index in range(len(extractors)) if index not in gpu_indices]
        self.native_size_extractors = [extractor for extractor in extractors if extractor.size is None]
        self.validity_columns = [
            bounds[index + 1] - 1 for index, extractor in enumerate(extractors) if extractor.has_validity_column
        ]
        self.python_indices: list[int] = []
        self.step_names: list[str] = []
        steps = []
        for index in self.cpu_indices:
            if native_feature := extractors[index].get_native_feature():
                steps.append(FeatureStep(native_feature, extractors[index].view, _FEATURE_OUTPUT, bounds[index]))
                self.step_names.append(type(extractors[index]).__name__)
            else:
                self.python_indices.append(index)
        if compute_hashes:
            steps.append(FeatureStep(get_hash_feature(), HASH_VIEW, _HASH_OUTPUT, 0))
            self.step_names.append("perceptual hash")
        extractor_views = [extractors[index].view for index in self.python_indices]
        self.returned_views = list(dict.fromkeys([*extractor_views, *extra_views]))
        self.returned_pixel_count = sum(shape[0] * shape[1] for shape, _ in self.returned_views if shape)
        self.pipeline = NativePipeline(steps, self.returned_views)


class _DecodedRow(NamedTuple):
    row: int
    file_stat: str
    source: DecodedSource


@dataclass
class BatchRun:
    """The sources and results of one call of `BatchExtractor.extract_batch`. Threads process disjoint rows."""

    plan: BatchPlan
    sources: Sequence[Source]
    features: NDArray[np.float32]
    hashes: NDArray[np.float32]
    records: list[ImageRecord]
    excluded_rows: Mapping[int, ImageRecord]
    gpu_queue: GpuQueue | None
    row_callback: RowCallback | None

    def process_rows(self, rows: range) -> None:
        """Write the results of `rows`, and call `row_callback` for each, in order."""
        group: list[_DecodedRow] = []
        pixel_count = 0
        for row in rows:
            result = self.excluded_rows.get(row) or self._decode_row(row)
            if isinstance(result, _DecodedRow):
                group.append(result)
                pixel_count += result.source.image.pixels.size + self.plan.returned_pixel_count
                if pixel_count < _MAX_GROUP_PIXELS:
                    continue
            self._process_group(group)
            group, pixel_count = [], 0
            if isinstance(result, ImageRecord):
                self._finish_row(row, result, None)
            elif isinstance(result, PreparedImage):
                self._process_prepared_image(row, result)
        self._process_group(group)

    def _decode_row(self, row: int) -> _DecodedRow | PreparedImage | ImageRecord:
        """Return the decoded source of `row`, the source itself if it is prepared, or the record of its failure."""
        source = self.sources[row]
        if isinstance(source, PreparedImage):
            return source
        file_stat = read_source_stats(source) if self.plan.compute_hashes else ""
        try:
            decoded = self.plan.loader.decode_source(source)
            for extractor in self.plan.native_size_extractors:
                extractor.validate_image(decoded.image)
        except FileNotFoundError:
            return ImageRecord.from_missing_file()
        except ImageError as error:
            return ImageRecord.from_error(str(error), file_stat)
        except OSError as error:
            message = f"The file cannot be read ({error.strerror}). Check the file and its permissions."
            return ImageRecord.from_error(message)
        return _DecodedRow(row, file_stat, decoded)

    def _process_group(self, group: list[_DecodedRow]) -> None:
        if not group:
            return
        plan = self.plan
        images = [item.source.image for item in group]
        native_images = [make_source_image(image.pixels, image.pixel_aspect) for image in images]
        geometries, view_checks = plan.loader.locate_lungs(images, native_images)
        confidences = [None] * len(group) if geometries is None else get_rounded_confidences(geometries)
        outputs, rows = (self.features, self.hashes), [item.row for item in group]
        statuses, view_arrays = plan.pipeline.run(native_images, geometries, outputs, rows)

        needs_prepared_image = bool(plan.returned_views or self.row_callback or self.gpu_queue)
        if not (needs_prepared_image or plan.compute_hashes or plan.loader.lung_weights or any(statuses)):
            return  # every row keeps the default record
        for index, (row, file_stat, source) in enumerate(group):
            prepared, error = None, self._format_status(statuses[index])
            if needs_prepared_image and not error:
                views = dict(zip(plan.returned_views, view_arrays[index], strict=True))
                geometry = None if geometries is None else geometries[index]
                prepared = make_prepared_image(source, views, geometry, view_checks[index])
                error = self._run_extractors(row, prepared, plan.python_indices)
            if error:
                self._finish_row(row, ImageRecord.from_error(error, file_stat), None)
            else:
                record = self._make_record(source.image, file_stat, confidences[index], view_checks[index])
                self._finish_row(row, record, prepared)

    def _process_prepared_image(self, row: int, image: PreparedImage) -> None:
        """Process an image whose views the caller computed. It has no file, and so no fingerprint or hash."""
        if error := self._run_extractors(row, image, self.plan.cpu_indices):
            self._finish_row(row, ImageRecord.from_error(error), None)
        else:
            confidence = None if image.lungs is None else image.lungs.rounded_confidence
            self._finish_row(row, ImageRecord(lung_confidence=confidence, view_check=image.view_check), image)

    def _format_status(self, status: int) -> str:
        """Return the error message for a status of the native pipeline, or "" if there was no error."""
        if status == STATUS_OK:
            return ""
        if status == STATUS_INVALID_PIXELS:
            return NON_FINITE_PIXELS_MESSAGE
        return format_non_finite_features(self.plan.step_names[status - 1])

    def _run_extractors(self, row: int, image: PreparedImage, indices: Sequence[int]) -> str:
        """Run the extractors at `indices`, and enqueue `image` for the GPU. Return an error message, or ""."""
        extractors, columns = self.plan.extractors, self.plan.columns
        try:
            for index in indices:
                extractors[index].write_features(image, self.features[row, columns[index]])
            if self.gpu_queue:  # last, so that an image that another extractor rejects is never queued
                self.gpu_queue.enqueue_image(row, image)
        except ImageError as error:
            return str(error) or "A feature rejected the image."
        return ""

    def _make_record(
        self, image: DecodedImage, file_stat: str, lung_confidence: float | None, view_check: ViewCheck | None
    ) -> ImageRecord:
        if not self.plan.compute_hashes:
            return ImageRecord(lung_confidence=lung_confidence, view_check=view_check)
        height, width = image.pixels.shape
        return ImageRecord(
            fingerprint=compute_fingerprint(image.pixels, image.pixel_aspect),
            decoding=image.decoding,
            rows=height,
            columns=width,
            is_constant=_is_constant(image.pixels),
            file_stat=file_stat,
            lung_confidence=lung_confidence,
            has_ignored_display=image.has_ignored_display,
            view_check=view_check,
        )

    def _finish_row(self, row: int, record: ImageRecord, image: PreparedImage | None) -> None:
        validity_columns = self.plan.validity_columns
        if validity_columns and not record.error and not self.features[row, validity_columns].all():
            record = record._replace(has_withheld_features=True)
        self.records[row] = record
        if record.error:
            self.features[row], self.hashes[row] = np.nan, 0
        if self.row_callback:
            self.row_callback(row, record, image)


def _is_constant(pixels: NDArray[Any]) -> bool:
    """Return whether all `pixels` are equal. Comparing three of them first rejects most images cheaply."""
    height, width = pixels.shape
    first = pixels.item(0)
    is_sample_constant = first == pixels.item(height // 2, width // 2) == pixels.item(height // 2, width // 4)
    return bool(is_sample_constant and (pixels == first).all())
