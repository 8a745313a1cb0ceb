"""The short representation and the plot of a trained model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sklearn.pipeline import Pipeline

from fastcxr._utils.summary import Summary
from fastcxr.base import get_steps
from fastcxr.models.calibrator import get_no_signal_warning
from fastcxr.models.cautions import format_unreliable_findings
from fastcxr.models.training_record import TrainingRecord, get_training_record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTTED_CLASSES = 40


def format_cautions(model: Pipeline) -> str:
    """Return the notice of `model`, and its warnings about unreliable findings and about no signal."""
    record = get_training_record(model)
    notice = record.notice if record else None
    return " ".join(filter(None, [notice, format_unreliable_findings(model), get_no_signal_warning(model)]))


def build_model_summary(model: Pipeline, record: TrainingRecord) -> Summary:
    fields = {
        "Steps": ", ".join(type(step).__name__ for step in get_steps(model)),
        **record.format_fields(),
        "Caution": format_cautions(model),
    }
    return Summary("Trained model", fields)


def plot_training_counts(record: TrainingRecord) -> Figure:
    """Plot the number of training images in each of the largest classes, with any held-out AUC."""
    from fastcxr._utils.plotting import create_panels, get_colour, truncate_label

    counts = dict(sorted(record.images_per_class.items(), key=lambda item: -item[1])[:_MAX_PLOTTED_CLASSES])
    aucs = record.finding_aucs or {}
    with create_panels(size=(6, 1 + 0.24 * len(counts))) as (figure, (axes,)):
        bars = axes.barh(range(len(counts)), list(counts.values()), color=get_colour(0))
        labels = [f"{count:,}" + (f" (AUC {aucs[name]:.2f})" if name in aucs else "") for name, count in counts.items()]
        axes.bar_label(bars, labels, padding=3)
        axes.set_yticks(range(len(counts)), list(map(truncate_label, counts)))
        axes.set(xlabel="Training images", ylim=(len(counts) - 0.5, -0.5))
        axes.margins(x=0.25)
    return figure
