"""Locates the lungs and the heart in every image of a dataset, and writes masks, a table and a contact sheet."""

import heapq
import os
import threading
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageDraw

from fastcxr import kernels
from fastcxr._utils.messages import format_count
from fastcxr._utils.severity import Severity
from fastcxr.anatomy.finder import CONFIDENCE_THRESHOLD, DEFAULT_WEIGHTS, Lungs, locate_lungs
from fastcxr.anatomy.heart import DEFAULT_HEART_WEIGHTS
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.manifest import write_manifest
from fastcxr.features.anatomy import measure_prepared_image
from fastcxr.features.batch_extractor import BatchExtractor
from fastcxr.features.outcomes import format_unsure_reason
from fastcxr.features.preprocessing import PreparedImage
from fastcxr.io.image.geometry import revert_orientation
from fastcxr.io.image.types import ImageRecord, ReadOptions
from fastcxr.io.image.view_check import VIEW_COLUMNS, format_view_columns
from fastcxr.io.output import make_png_filename, replace_atomically
from fastcxr.report import heart
from fastcxr.report.page import Gallery, Page
from fastcxr.report.thumbnails import compute_thumbnail_shape

TABLE_FILENAME, SHEET_FILENAME = "lungs.csv", "lungs.html"
MEASUREMENT_COLUMNS = ("box_left", "box_top", "box_right", "box_bottom", "right_lung_area", "left_lung_area")
THUMBNAIL_SIZE = 256
LUNG_COLOURS = ((255, 176, 0), (60, 190, 255))  # right lung, left lung
COLOUR_LEGEND = "The patient's right lung is orange, and the left is blue."


class _Thumbnail(NamedTuple):
    """A square image, and the points to draw on it in its own coordinates."""

    pixels: NDArray[np.uint8]
    lung_outline: NDArray[np.float64]
    heart_points: NDArray[np.float64] | None


class LungMaskWriter:
    """Writes each mask as its image is read, and keeps thumbnails of the `max_thumbnails` least confident images."""

    def __init__(self, dataset: Dataset, output_directory: Path, max_thumbnails: int) -> None:
        self.dataset = dataset
        self.output_directory = output_directory
        self.mask_directory = output_directory.absolute() / "masks"
        self.heart_mask_directory = output_directory.absolute() / "heart_masks"
        self.max_thumbnails = max_thumbnails
        self.confidence = np.full(len(dataset), np.nan)
        self.unsure_reasons = np.full(len(dataset), "", dtype=object)
        self.measurements = np.zeros((len(dataset), len(MEASUREMENT_COLUMNS)), np.int64)
        self.heart_rows = [heart.HeartRow()] * len(dataset)
        self.thumbnails: list[tuple[float, int, _Thumbnail]] = []  # a heap, most confident first
        self.lock = threading.Lock()

    def write_masks(self, options: ReadOptions, n_threads: int | None) -> list[ImageRecord]:
        extractor = BatchExtractor([], options, check_views=True)
        return extractor.extract_batch(self.dataset.paths, n_threads, self._process_image).outcomes

    def _process_image(self, row: int, record: ImageRecord, image: PreparedImage | None) -> None:
        if image is None or (lungs := image.lungs) is None:
            return
        self.unsure_reasons[row] = format_unsure_reason(record)
        anatomy = measure_prepared_image(image, DEFAULT_HEART_WEIGHTS)
        _write_mask(self._get_mask_path(self.mask_directory, row), lungs.mask, image)
        _write_mask(self._get_mask_path(self.heart_mask_directory, row), anatomy.heart_mask.view(np.uint8), image)
        self.heart_rows[row] = heart.format_heart_row(anatomy)
        self.confidence[row] = lungs.rounded_confidence
        self.measurements[row, :4] = lungs.box
        self.measurements[row, 4:] = [np.count_nonzero(lungs.mask == lung) for lung in (1, 2)]
        # Unsure images come first, then those with a withheld ratio.
        rank = bool(self.unsure_reasons[row]) + (not anatomy.sure) - lungs.confidence, -row
        with self.lock:
            if self.max_thumbnails and (len(self.thumbnails) < self.max_thumbnails or rank > self.thumbnails[0][:2]):
                push = heapq.heappush if len(self.thumbnails) < self.max_thumbnails else heapq.heapreplace
                push(self.thumbnails, (*rank, _make_thumbnail(image.pixels, lungs, heart.get_overlay_points(anatomy))))

    def _get_mask_path(self, directory: Path, row: int) -> str:
        return os.path.join(directory, make_png_filename(row, self.dataset.paths[row], 40))

    def get_low_confidence_rows(self) -> list[int]:
        return np.flatnonzero(self.confidence < CONFIDENCE_THRESHOLD).tolist()

    def format_summary(self) -> str:
        failed_count, unsure_count = int(np.isnan(self.confidence).sum()), np.count_nonzero(self.unsure_reasons)
        confident_count = len(self.dataset) - failed_count - unsure_count
        total = format_count(len(self.dataset), "image")
        return f"{total}: {confident_count:,} sure, {unsure_count:,} unsure, {failed_count:,} failed."

    def write_table(self, records: list[ImageRecord]) -> None:
        """Write a manifest with the dataset's columns, the lung columns and the heart columns."""
        rows, view_values = range(len(records)), [format_view_columns(record.view_check) for record in records]
        lung_values: dict[str, Iterable[str]] = {
            "lung_mask": (self._get_mask_path(self.mask_directory, row) for row in rows),
            "lung_confidence": (f"{value:.3f}" for value in self.confidence),
            "lung_sure": ("no" if reason else "yes" for reason in self.unsure_reasons),
            **{name: map(str, values) for name, values in zip(MEASUREMENT_COLUMNS, self.measurements.T, strict=True)},
            **{name: [values[index] for values in view_values] for index, name in enumerate(VIEW_COLUMNS)},
            "lung_weights": (DEFAULT_WEIGHTS for _ in rows),
            "heart_mask": (self._get_mask_path(self.heart_mask_directory, row) for row in rows),
            **{name: map(attrgetter(name), self.heart_rows) for name in heart.HeartRow._fields},
        }
        lung_columns = {
            name: ["" if record.error else text for record, text in zip(records, texts, strict=True)]
            for name, texts in lung_values.items()
        } | {"lung_error": [record.error for record in records]}
        table = self.dataset.table
        renamed_input_columns = {f"input_{name}": table.columns[name] for name in lung_columns if name in table.columns}
        write_manifest(
            replace(self.dataset, table=table.with_columns(lung_columns | renamed_input_columns)),
            self.output_directory / TABLE_FILENAME,
        )

    def write_sheet(self, show_identifiers: bool) -> None:
        """Write an HTML contact sheet of the outlines with the lowest confidence."""
        entries = sorted(self.thumbnails, key=lambda entry: entry[:2], reverse=True)
        images = [
            (_draw_outlines(thumbnail), self._format_caption(-negated_row)) for _, negated_row, thumbnail in entries
        ]
        summary = f"{self.format_summary()} {heart.format_heart_summary(self.heart_rows)}"
        hint = "Check that they are upright frontal chests with bright bone, and that their outlines fit."
        unsure_count = int(np.count_nonzero(self.unsure_reasons))
        Page(
            "Lungs",
            f"{summary} The weights are {DEFAULT_WEIGHTS} and {DEFAULT_HEART_WEIGHTS}.",
            (
                Severity.WARNING,
                f"Rejected view or low lung confidence in {format_count(unsure_count, 'image')}. {hint}",
            )
            if unsure_count
            else (Severity.OK, "Every readable image passes the view check and the lung confidence threshold."),
            [Gallery("Lowest confidence first", images, f"{COLOUR_LEGEND} {heart.HEART_LEGEND}")],
        ).write(self.output_directory / SHEET_FILENAME, show_identifiers)

    def _format_caption(self, row: int) -> list[str]:
        verdict = self.unsure_reasons[row] and f", {self.unsure_reasons[row]}, UNSURE"
        title = f"Lung confidence {self.confidence[row]:.3f}{verdict}"
        return [title, self.dataset.format_row(row), heart.format_heart_caption(self.heart_rows[row])]


def _write_mask(path: str, mask: NDArray[np.uint8], image: PreparedImage) -> None:
    """Write `mask` as a PNG with the stored layout and the EXIF orientation of `image`, so any reader aligns both."""
    stored_mask = np.ascontiguousarray(revert_orientation(mask, image.patient_orientation or image.exif_orientation))
    with replace_atomically(path) as temporary_path:
        if image.exif_orientation != 1:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = image.exif_orientation
            Image.fromarray(stored_mask).save(temporary_path, "PNG", exif=exif)
        else:
            temporary_path.write_bytes(imagecodecs.png_encode(stored_mask, level=1, filter=imagecodecs.PNG.FILTER.UP))


def render_outlined_thumbnail(pixels: NDArray[Any], pixel_aspect: float = 1.0) -> NDArray[np.uint8]:
    return _draw_outlines(_make_thumbnail(pixels, locate_lungs(pixels, pixel_aspect=pixel_aspect)))


def _make_thumbnail(pixels: NDArray[Any], lungs: Lungs, heart_points: NDArray[np.float64] | None = None) -> _Thumbnail:
    """Return a square thumbnail with `pixels` centred in it."""
    rows, columns = compute_thumbnail_shape(pixels.shape, THUMBNAIL_SIZE, lungs.pixel_aspect)
    top, left = (THUMBNAIL_SIZE - rows) // 2, (THUMBNAIL_SIZE - columns) // 2
    resized = kernels.resize(pixels, (rows, columns), stretch=True, n_threads=1)
    square = np.zeros((THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
    square[top : top + rows, left : left + columns] = 255 * resized
    scale, offset = np.divide((columns, rows), pixels.shape[::-1]), np.array([left, top])
    scaled_heart_points = None if heart_points is None else heart_points * scale + offset
    return _Thumbnail(square, lungs.outline * scale + offset, scaled_heart_points)


def _draw_outlines(thumbnail: _Thumbnail) -> NDArray[np.uint8]:
    image = Image.fromarray(thumbnail.pixels).convert("RGB")
    canvas = ImageDraw.Draw(image)
    for lung, colour in zip(thumbnail.lung_outline, LUNG_COLOURS, strict=True):
        canvas.line([*lung.ravel(), *lung[0]], colour, width=2)
    if thumbnail.heart_points is not None:
        heart.draw_heart_overlay(canvas, thumbnail.heart_points)
    return np.asarray(image)
