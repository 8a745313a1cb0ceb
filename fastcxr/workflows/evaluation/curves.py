"""The inputs of the plots of held-out predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastcxr.workflows.evaluation.held_out import HeldOutPredictions

if TYPE_CHECKING:
    from fastcxr.metrics.plots import Curve


def get_class_curves(held_out: HeldOutPredictions) -> list[Curve]:
    """Return the labels, probabilities and folds of the answered images for each scored class; none for a score."""
    curves, rows, prepared = [], held_out.test_rows, held_out.prepared
    for name, column, is_known, is_positive in prepared.task.encoder.binarize_labels(prepared.y_true[rows]):
        probabilities = held_out.outputs.probabilities[rows, column]
        is_known = is_known & ~np.isnan(probabilities)
        curves.append((name, is_positive[is_known], probabilities[is_known], held_out.split.folds[rows][is_known]))
    return curves
