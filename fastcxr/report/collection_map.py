"""Draws an audit's map of the collection: as points coloured by a column, and as a mosaic of thumbnails."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastcxr._utils import plotting
from fastcxr._utils.messages import format_count, get_public_text
from fastcxr._utils.typing import Floats, Indices
from fastcxr.datasets.public_values import is_identifier_column, redact_values
from fastcxr.exceptions import InputError
from fastcxr.report.gallery import read_thumbnail
from fastcxr.report.page import Block, Plot
from fastcxr.report.thumbnails import make_thumbnail
from fastcxr.tables.categories import factorize_categories
from fastcxr.tables.column_parsers import read_numbers, read_times
from fastcxr.tables.dates import contains_dates
from fastcxr.workflows.audit import Audit
from fastcxr.workflows.audit.result import get_record_column

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_CATEGORY_COUNT = 7  # the size of the palette
_MAX_PUBLIC_NUMBER = 9999  # a larger number may be a record number
_OTHER_COLOUR = "#c4c9d0"
_GRID_SHAPE, _TILE_SIZE = (8, 12), 96


class _Categories(NamedTuple):
    names: list[str]  # at most _MAX_CATEGORY_COUNT
    indices: Indices  # into `names`, or -1 for the rows that are grey
    other_name: str


class _Numbers(NamedTuple):
    values: Floats  # NaN for the rows that are grey
    unit: str
    is_public: bool


def build_map_blocks(audit: Audit, include_images: bool, show_identifiers: bool) -> list[Block]:
    rows = audit.collection_map.fitted_rows
    if not len(rows):
        return []
    colourings: list[tuple[str, _Categories | _Numbers]] = [("Flagged by", _categorize_checks(audit))]
    colourings += [(column, _read_colouring(audit, column, show_identifiers)) for column in audit.map_columns]
    features = "each image's thumbnail and HoG" if audit.images.has_pixels else "the stored features"
    note = (
        f"A t-SNE of {features}. Similar images are close together, so colours that separate show a systematic "
        "difference in appearance. Long distances have no meaning. An image with several flags is counted only under "
        "the first one in the legend."
    )
    if len(rows) < len(audit.images.distinct_rows):
        note += f" A random sample of {format_count(len(rows), 'image')} is drawn; the legends count all images."
    else:
        rows = np.arange(len(audit.embedding))  # with the duplicates
    blocks: list[Block] = [Plot("Map of the collection", _plot_panels(audit, rows, colourings), note)]
    if include_images:
        note = "Each cell shows the image that is closest to its centre."
        blocks.append(Plot("The map as images", _plot_mosaic(audit, rows), note))
    return blocks


def _categorize_checks(audit: Audit) -> _Categories:
    """Return, for each row, the most specific check that flags it."""
    flagged_rows = audit.get_flagged_rows()
    names = [
        name for name in ("view", "outliers", "mirrored", "cut_off", "duplicates", "lungs") if name in flagged_rows
    ]
    indices = np.full(len(audit.embedding), -1)
    for index, name in reversed(list(enumerate(names))):
        indices[list(flagged_rows[name])] = index
    return _Categories([name.replace("_", " ") for name in names], indices, "none")


def _read_colouring(audit: Audit, column: str, show_identifiers: bool) -> _Categories | _Numbers:
    """Return `column` as numbers if it has many distinct numbers or dates, and otherwise as its commonest values."""
    dataset, table = audit.images.dataset, audit.images.dataset.table
    is_input_column = column in table.columns
    if not is_input_column:
        table = table.with_columns({column: get_record_column(audit.images, column)})
    names, indices = factorize_categories(table.columns[column])
    if len(names) > _MAX_CATEGORY_COUNT and not is_identifier_column(table, column, dataset.roles):
        with suppress(InputError):
            if contains_dates(table.columns[column]):
                return _Numbers(1970 + read_times(table, column) / 365.25, "year", True)
            parsed = read_numbers(table, column, None)
            is_public = show_identifiers or not (np.abs(parsed.numbers) > _MAX_PUBLIC_NUMBER).any()
            return _Numbers(parsed.numbers, parsed.unit or "", is_public)
    frequent_indices = np.argsort(-np.bincount(indices), kind="stable")[:_MAX_CATEGORY_COUNT]
    ranks = np.full(len(names), -1)
    ranks[frequent_indices] = np.arange(len(frequent_indices))
    names = [names[index] for index in frequent_indices]
    if is_input_column and not show_identifiers:
        names = list(map(get_public_text, redact_values(dataset, column, names)))
    return _Categories(names, ranks[indices], "other")


def _plot_panels(audit: Audit, rows: Indices, colourings: list[tuple[str, _Categories | _Numbers]]) -> Figure:
    column_count = min(2, len(colourings))
    # A random drawing order keeps a column that is sorted from hiding its first values.
    rows = np.random.default_rng(audit.seed).permutation(rows)
    points, marker_size = audit.collection_map.coordinates[rows], float(np.clip(12_000 / len(rows), 2, 20))
    with plotting.create_panels(column_count, -(-len(colourings) // column_count), (4.8, 4.3)) as (figure, all_axes):
        for axes, (title, colouring) in zip(all_axes, colourings, strict=False):
            axes.set(title=plotting.truncate_label(title), xticks=[], yticks=[])
            is_grey = np.isnan(colouring.values) if isinstance(colouring, _Numbers) else colouring.indices < 0
            grey_x, grey_y = points[is_grey[rows]].T
            axes.scatter(grey_x, grey_y, marker_size, _OTHER_COLOUR, linewidths=0)
            shown_rows, (x, y) = rows[~is_grey[rows]], points[~is_grey[rows]].T
            if isinstance(colouring, _Numbers):
                low, high = np.nanquantile(colouring.values, [0.01, 0.99])
                values = colouring.values[shown_rows]
                markers = axes.scatter(x, y, marker_size, values, vmin=low, vmax=high, linewidths=0)
                bar_axes = axes.inset_axes((0.1, -0.07, 0.8, 0.03))
                ticks: list[float] | None = None if colouring.is_public else []
                figure.colorbar(markers, bar_axes, location="bottom", label=colouring.unit, ticks=ticks, format="%g")
            else:
                colours = [plotting.get_colour(index) for index in colouring.indices[shown_rows]]
                axes.scatter(x, y, marker_size, colours or None, linewidths=0)
                _add_legend(axes, colouring)
        for axes in all_axes[len(colourings) :]:
            axes.set_visible(False)
    return figure


def _add_legend(axes: Axes, categories: _Categories) -> None:
    for index in [*range(len(categories.names)), -1]:
        if count := np.count_nonzero(categories.indices == index):
            name, colour = categories.other_name, _OTHER_COLOUR
            if index >= 0:
                name, colour = categories.names[index], plotting.get_colour(index)
            axes.scatter([], [], 24, colour, label=f"{plotting.truncate_label(name, 24)} ({count:,})")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, handletextpad=0, columnspacing=0.8)


def _plot_mosaic(audit: Audit, rows: Indices) -> Figure:
    """Draw, in each cell of a grid over the map, the thumbnail of the image closest to its centre."""
    points, (row_count, column_count) = audit.collection_map.coordinates[rows] * (1, -1), _GRID_SHAPE
    extents = np.maximum(np.ptp(points, axis=0), 1e-9)
    positions = (points - points.min(axis=0)) / extents * (column_count - 1, row_count - 1)
    cells = np.rint(positions).astype(np.intp)
    order = np.argsort(np.linalg.norm(positions - cells, axis=1), kind="stable")
    mosaic = np.full((row_count * _TILE_SIZE, column_count * _TILE_SIZE), 255, np.uint8)
    render = partial(make_thumbnail, size=_TILE_SIZE - 4)
    for index in order[np.unique(cells[order], axis=0, return_index=True)[1]]:
        thumbnail = read_thumbnail(audit.images.dataset.paths[rows[index]], audit.images.read_options, render)
        if thumbnail is not None:
            top, left = cells[index, ::-1] * _TILE_SIZE + (_TILE_SIZE - np.array(thumbnail.shape)) // 2
            mosaic[top : top + thumbnail.shape[0], left : left + thumbnail.shape[1]] = thumbnail
    with plotting.create_panels(size=(0.8 * column_count, 0.8 * row_count)) as (figure, [axes]):
        axes.imshow(mosaic, cmap="gray", vmin=0, vmax=255)
        axes.set_axis_off()
    return figure
