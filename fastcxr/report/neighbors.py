"""The contact sheet of a neighbour search: each query beside its nearest images."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.messages import format_count, format_message, mark_public
from fastcxr._utils.severity import Severity, Verdict
from fastcxr._utils.text_table import Table
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.public_values import is_identifier_column
from fastcxr.exceptions import InputError, MissingDependencyError, StorageError
from fastcxr.features.preprocessing import get_image_source
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.reader import decode_image
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads
from fastcxr.report.page import Block, Gallery, Page
from fastcxr.report.thumbnails import make_thumbnail
from fastcxr.workflows.neighbors.result import Neighbors

DEFAULT_QUERY_COUNT = 20
_MAX_NEIGHBOR_COUNT = 11  # with the query, two rows of a compact gallery
_THUMBNAIL_SIZE = 224
_PLACEHOLDER = np.full((1, 1), 128, np.uint8)


def build_neighbors_page(
    result: Neighbors, include_images: bool, max_query_count: int = DEFAULT_QUERY_COUNT, n_threads: int | None = None
) -> Page:
    """Return a page with the first `max_query_count` usable queries."""
    usable_rows = [row for row in range(len(result.queries)) if row not in result.failures]
    blocks = [_build_query_block(result, row, include_images, n_threads) for row in usable_rows[:max_query_count]]
    summary = f"Found {result.format_summary()}."
    if len(blocks) < len(usable_rows):
        summary += f" This page shows the first {format_count(len(blocks), 'query', 'queries')}."
    if result.reference_rows.shape[1] > _MAX_NEIGHBOR_COUNT:
        summary += f" Only the {_MAX_NEIGHBOR_COUNT} nearest images of each are shown."
    return Page("Nearest images", summary, _get_verdict(result), blocks)


def _get_verdict(result: Neighbors) -> Verdict:
    if result.failures:
        return Severity.WARNING, f"{format_count(len(result.failures), 'query', 'queries')} could not be used."
    if not result.excludes_patient:
        return Severity.WARNING, "A neighbour may show the same patient as its query."
    return Severity.OK, "Each query's patient is excluded from its neighbours."


def _build_query_block(result: Neighbors, row: int, include_images: bool, n_threads: int | None) -> Block:
    title = format_message("Query {}", result.queries.format_row(row))
    sources, captions = [result.queries.paths[row]], [["Query", *_format_details(result.queries, row)]]
    for rank, neighbor_row in enumerate(result.reference_rows[row, :_MAX_NEIGHBOR_COUNT].tolist()):
        if neighbor_row >= 0:
            heading = f"{rank + 1}: distance {result.distances[row, rank]:.4g}"
            sources.append(result.references.paths[neighbor_row])
            captions.append([heading, *_format_details(result.references, neighbor_row)])
    if not include_images:
        return Table(title, ["rank", "image", "label"], captions, text_columns=3)
    assert result.references.stored is not None
    thumbnails = _read_thumbnails(sources, ReadOptions(**result.references.stored[0].settings["reading"]), n_threads)
    is_incomplete = any(thumbnail is _PLACEHOLDER for thumbnail in thumbnails)
    note = "A grey square stands for a file that cannot be read." if is_incomplete else ""
    return Gallery(title, list(zip(thumbnails, captions, strict=True)), note, is_compact=True)


def _format_details(dataset: Dataset, row: int) -> list[str]:
    """Return the name and the label of `row`."""
    column = dataset.roles.get("label")
    label = dataset.table.columns[column][row] if column else ""
    if dataset.label_separator:
        label = label.replace(dataset.label_separator, ", ")  # lets the caption wrap between findings
    is_private = bool(column and is_identifier_column(dataset.table.take([row]), column, dataset.roles))
    return [dataset.format_row(row), format_message("{}", label) if is_private else mark_public(label)]


def _read_thumbnails(sources: Sequence[object], options: ReadOptions, n_threads: int | None) -> list[NDArray[np.uint8]]:
    thumbnails = [_PLACEHOLDER] * len(sources)

    def read_thumbnail(index: int) -> None:
        try:
            image = decode_image(get_image_source(sources[index]), options)
        except (OSError, InputError, StorageError, MissingDependencyError):  # a store may outlive its images
            return
        thumbnails[index] = make_thumbnail(image.pixels, _THUMBNAIL_SIZE, image.pixel_aspect)

    run_in_threads(read_thumbnail, range(len(sources)), resolve_thread_count(n_threads))
    return thumbnails
