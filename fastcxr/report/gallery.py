"""Reads rows of a dataset as thumbnails for a report."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.text_table import Table
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import InputError, MissingDependencyError, StorageError
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.reader import decode_image
from fastcxr.report.page import Block, Gallery
from fastcxr.report.thumbnails import make_thumbnail


class Renderer(Protocol):
    """Draws a thumbnail in physical proportions. `pixel_aspect` is a pixel's height divided by its width."""

    def __call__(self, pixels: NDArray[Any], *, pixel_aspect: float) -> NDArray[np.uint8]: ...


def read_thumbnail(path: str, read_options: ReadOptions, render: Renderer) -> NDArray[np.uint8] | None:
    """Return the rendered image at `path`, or None if it is unreadable: a store may outlive its images."""
    try:
        image = decode_image(path, read_options)
    except (OSError, InputError, StorageError, MissingDependencyError):
        return None
    return render(image.pixels, pixel_aspect=image.pixel_aspect)


def build_gallery(
    title: str,
    dataset: Dataset,
    read_options: ReadOptions,
    captioned_rows: list[tuple[int, list[str]]],
    render: Renderer = make_thumbnail,
    note: str = "",
) -> Block:
    """Return a gallery of the rows in `captioned_rows`, or a table of the captions if an image is unreadable."""
    images = []
    for row, caption in captioned_rows:
        if (thumbnail := read_thumbnail(dataset.paths[row], read_options, render)) is None:
            return Table(title, ["image", ""], [lines for _, lines in captioned_rows], "The images cannot be read.", 2)
        images.append((thumbnail, caption))
    return Gallery(title, images, note)
