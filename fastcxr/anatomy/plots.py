"""Plots of the outlines that the anatomy finders return."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fastcxr._utils.plotting import create_panels
from fastcxr.exceptions import InputError
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.reader import decode_image

_OUTLINE_COLOURS = ("#E69F00", "#56B4E9", "#CC79A7")  # orange and blue are the lungs' colours in reports too
_LINE_COLOUR = "#009E73"


def plot_outlines(
    outlines: dict[str, NDArray[Any]],
    shape: tuple[int, int],
    pixel_aspect: float,
    image: object,
    title: str,
    lines: Sequence[NDArray[Any]] = (),
) -> Figure:
    """Draw the closed (x, y) `outlines` and the `lines` of an image of `shape`, over `image` unless that is None."""
    height, width = shape
    pixels = None if image is None else decode_image(image, ReadOptions()).pixels
    if pixels is not None and pixels.shape != shape:
        raise InputError(f"image has shape {pixels.shape}, but the outlines are of shape {shape}. Pass the same image.")
    with create_panels(size=(4, 4.4)) as (figure, (axes,)):
        if pixels is not None:
            axes.imshow(pixels, cmap="gray", extent=(0, width, height, 0))
        for (name, outline), colour in zip(outlines.items(), _OUTLINE_COLOURS, strict=False):
            axes.plot(*np.r_[outline, outline[:1]].T, color=colour, label=name)
        for line in lines:
            axes.plot(*line.T, color=_LINE_COLOUR, marker="|", markersize=10)
        axes.set(xlim=(0, width), ylim=(height, 0), aspect=pixel_aspect, title=title)
        figure.legend(loc="outside lower center", ncols=len(outlines))
    return figure
