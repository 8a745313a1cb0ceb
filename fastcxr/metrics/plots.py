"""Plots of predictions and of metrics with their intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.metrics import precision_recall_curve

from fastcxr._utils.plotting import create_panels, get_colour, truncate_label
from fastcxr._utils.typing import Floats, Indices
from fastcxr.metrics.bootstrap import compute_placement_values

MAX_CURVES_PER_PANEL = 7

Curve = tuple[str, NDArray[np.bool_], Floats, Indices]  # name, is_positive, probabilities, folds


def plot_curves(series: Sequence[Curve]) -> Figure:
    """Draw ROC, precision-recall and calibration curves side by side."""
    with create_panels(3, size=(3.3, 3.3 + 0.2 * -(-len(series) // 4))) as (figure, all_axes):
        for axes, (title, draw) in zip(all_axes, CURVE_PLOTTERS.items(), strict=True):
            axes.set_title(title)
            labels = draw(axes, series)
            axes.set_xlabel(labels[0])
            axes.set_ylabel(labels[1])
        if all_axes[0].get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", ncols=4)
    return figure


def plot_curve_grid(series: Sequence[Curve], curve_type: str) -> Figure:
    """Plot each curve of `series` in a separate panel. `curve_type` is a key of `CURVE_PLOTTERS`."""
    with create_panels(5, -(-len(series) // 5), size=(1.95, 1.85)) as (figure, all_axes):
        for axes, curve in zip(all_axes, series, strict=False):
            labels = CURVE_PLOTTERS[curve_type](axes, [curve])
            axes.set_title(truncate_label(curve[0], 22), fontsize="medium")
            axes.locator_params(nbins=3)
        for axes in all_axes[len(series) :]:
            axes.set_axis_off()
        figure.supxlabel(labels[0], fontsize="medium")
        figure.supylabel(labels[1], fontsize="medium")
    return figure


def _plot_roc(axes: Axes, series: Sequence[Curve]) -> tuple[str, str]:
    for index, (name, is_positive, probabilities, folds) in enumerate(series):
        if set(folds[is_positive]) & set(folds[~is_positive]):
            axes.step(
                *_compute_within_fold_roc(is_positive, probabilities, folds),
                where="post",
                color=get_colour(index),
                label=truncate_label(name),
            )
    _set_square_limits(axes, 1)
    return "1 − specificity", "Sensitivity"


def _plot_precision_recall(axes: Axes, series: Sequence[Curve]) -> tuple[str, str]:
    for index, (_, is_positive, probabilities, _) in enumerate(series):
        if is_positive.any() and not is_positive.all():
            axes.plot(
                *precision_recall_curve(is_positive, probabilities)[1::-1],
                color=get_colour(index),
                drawstyle="steps-post",
            )
            axes.axhline(is_positive.mean(), color=get_colour(index), linestyle=":", linewidth=0.8)
    _set_square_limits(axes, 1, diagonal=False)
    return "Recall", "Precision"


def _plot_calibration(axes: Axes, series: Sequence[Curve]) -> tuple[str, str]:
    upper_limit = 0.05  # rare findings have small probabilities
    for index, (_, is_positive, probabilities, _) in enumerate(series):
        if is_positive.any() and not is_positive.all():
            bin_count = int(np.clip(min(len(probabilities) // 25, is_positive.sum() // 5), 2, 10))
            bins = np.array_split(np.argsort(probabilities), bin_count)
            bin_means = np.array([(probabilities[rows].mean(), is_positive[rows].mean()) for rows in bins])
            axes.plot(*bin_means.T, "o-", color=get_colour(index), markersize=3.5)
            upper_limit = max(upper_limit, 1.1 * bin_means.max())
    _set_square_limits(axes, min(1, upper_limit))
    return "Predicted probability", "Observed frequency"


def _set_square_limits(axes: Axes, upper_limit: float, diagonal: bool = True) -> None:
    axes.set(xlim=(-0.02 * upper_limit, 1.02 * upper_limit), ylim=(-0.02 * upper_limit, 1.02 * upper_limit))
    if diagonal:
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=0.8)


CURVE_PLOTTERS = {"ROC": _plot_roc, "Precision and recall": _plot_precision_recall, "Calibration": _plot_calibration}


def _compute_within_fold_roc(
    is_positive: NDArray[np.bool_], probabilities: Floats, folds: Indices
) -> tuple[Floats, Floats]:
    """Return a ROC curve that ranks each positive among the negatives of its fold, so its area is the reported AUC."""
    pair_counts, concordant_counts = compute_placement_values(is_positive, probabilities, folds)
    rows = np.flatnonzero(is_positive & (pair_counts > 0))
    rows = rows[np.argsort(-concordant_counts[rows] / pair_counts[rows])]
    return np.r_[0, 1 - concordant_counts[rows] / pair_counts[rows], 1], np.r_[
        0, np.cumsum(pair_counts[rows]) / pair_counts[rows].sum(), 1
    ]


def plot_predictions(y_true: Floats, y_pred: Floats, name: str) -> Figure:
    """Plot `y_pred` against `y_true` for the regression target `name`."""
    with create_panels(size=(3.6, 3.6)) as (figure, (axes,)):
        limits = min(y_true.min(), y_pred.min()), max(y_true.max(), y_pred.max())
        axes.plot(limits, limits, color="grey", linestyle=":", linewidth=0.8)
        opacity = float(np.clip(10 / np.sqrt(len(y_true)), 0.05, 0.6))
        axes.scatter(y_true, y_pred, 16, color=get_colour(0), alpha=opacity, linewidth=0, rasterized=True)
        axes.set(xlabel=truncate_label(name), ylabel="Predicted", aspect="equal")
    return figure


def plot_intervals(estimates: dict[str, dict[str, Any]], metric_name: str, chance: float | None = None) -> Figure:
    """Plot each of `estimates` as a point with its 95% interval."""
    with create_panels(size=(7.5, 0.8 + 0.24 * len(estimates))) as (figure, (axes,)):
        for row, estimate in enumerate(estimates.values()):
            if estimate["low"] is not None:
                axes.plot([estimate["low"], estimate["high"]], [row, row], color=get_colour(0))
                axes.plot(estimate["value"], row, "o", color=get_colour(0))
        if chance is not None:
            axes.axvline(chance, color="grey", linestyle=":")
        axes.set_yticks(range(len(estimates)), [truncate_label(name, 48) for name in estimates])
        axes.set(xlabel=f"{metric_name}, with its 95% interval", ylim=(len(estimates) - 0.5, -0.5))
    return figure


def plot_auc_by_image_count(results_by_count: Sequence[dict[str, Any]], target: float) -> Figure:
    """Plot the AUC and its interval against the number of images per patient."""
    image_counts = [row["films"] for row in results_by_count]
    value, low, high = ([row["auc"][key] for row in results_by_count] for key in ("value", "low", "high"))
    with create_panels(size=(5.5, 3.5)) as (figure, (axes,)):
        axes.vlines(image_counts, low, high, color=get_colour(0), linewidth=6, alpha=0.3, label="95% interval")
        axes.plot(image_counts, value, "o-", color=get_colour(0), label="AUC")
        axes.axhline(target, color=get_colour(1), linestyle="--", label="target")
        axes.axhline(0.5, color="grey", linestyle=":", label="chance")
        axes.set(
            xlabel="Images per patient",
            ylabel="AUC",
            xticks=image_counts,
            xlim=(0.5, image_counts[-1] + 0.5),
            ylim=(0, 1.02),
        )
        figure.legend(loc="outside lower center", ncols=4)
    return figure
