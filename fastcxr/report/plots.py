"""Plots of reduced feature spaces and of HoG features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fastcxr import kernels
from fastcxr._utils.plotting import create_panels, get_colour, truncate_label
from fastcxr.workflows.reproduce.common import ScatterPlot


def plot_reduced_spaces(scatters: Sequence[ScatterPlot], class_names: Sequence[str]) -> Figure:
    """Draw each reduced space in a column: training images above, test images below, on the same axes.

    A space of one axis is drawn as a histogram of each class.
    """
    size = (3.3, 3.0) if len(scatters) < 3 else (2.6, 2.6)
    with create_panels(max(2, len(scatters)), 1 + (len(scatters) > 1), size) as (figure, axes):
        for index, (title, points, classes, is_test) in enumerate(scatters):
            pair = axes[index], axes[index + len(scatters)]
            is_one_dimensional = points.shape[1] == 1
            edges = np.histogram_bin_edges(points[:, 0], 24).tolist()
            for panel, rows, split_name in zip(pair, (~is_test, is_test), ("training", "test"), strict=True):
                for class_index, name in enumerate(class_names):
                    mask = rows & (classes == class_index)
                    label = truncate_label(name) if panel is axes[0] else None
                    style: dict[str, Any] = {
                        "color": get_colour(class_index),
                        "alpha": 0.6,
                        "linewidth": 0,
                        "label": label,
                    }
                    if is_one_dimensional:
                        counts = np.histogram(points[mask, 0], edges)[0]
                        panel.stairs(counts / max(1, counts.sum()), edges, fill=True, **style)
                    else:
                        panel.scatter(points[mask, 0], points[mask, 1], 9, rasterized=True, **style)
                panel.set(
                    title=f"{title}: {split_name} images",
                    xticks=[],
                    yticks=[],
                    xlabel="first axis",
                    ylabel="fraction of the class" if is_one_dimensional else "second axis",
                )
            pair[1].sharex(pair[0])
            if (
                not is_one_dimensional
            ):  # DCV maps each training class to one tall bar, which would dwarf the test histogram
                pair[1].sharey(pair[0])
            pair[0].autoscale()
        figure.legend(loc="outside lower center", ncols=4, markerscale=2)
    return figure


def plot_hog(image: ArrayLike, cell_size: int = 16, bins: int = 9) -> Figure:
    """Plot `image` beside its HoG glyphs: one line per cell and orientation bin, with brightness for magnitude.

    Parameters
    ----------
    image : array-like of shape (rows, columns)
    cell_size, bins
        As for `fastcxr.kernels.hog`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import fastcxr
    >>> fastcxr.plot_hog(fastcxr.draw_phantom(), cell_size=40).savefig("glyphs.png")
    """
    image = np.asarray(image)
    layout = kernels.hog_shape(image.shape, cell_size, block_size=1, bins=bins)
    cells = kernels.hog(image, cell_size, block_size=1, bins=bins, norm="none").reshape(*layout[:2], bins)
    magnitude = np.clip(cells / (np.percentile(cells, 99) or 1), 0, 1).ravel() ** 0.7
    x, y, bin_index = np.indices(cells.shape).reshape(3, -1) + 0.5
    angle = bin_index * np.pi / bins  # the gradient's angle, with y up; the edge is perpendicular to it
    centres = np.c_[x, y] * cell_size - 0.5
    half_lines = 0.48 * cell_size * np.c_[np.sin(angle), np.cos(angle)]
    order = np.argsort(magnitude)
    with create_panels(2, size=(4, 4)) as (figure, (left, right)):
        left.imshow(image, cmap="gray")
        right.imshow(np.zeros(image.shape), cmap="gray")
        segments = np.stack([centres - half_lines, centres + half_lines], axis=1)[order]
        right.add_collection(
            LineCollection(list(segments), colors=colormaps["gray"](magnitude[order]), linewidths=0.7), autolim=False
        )
        left.set_axis_off()
        right.set_axis_off()
    return figure
