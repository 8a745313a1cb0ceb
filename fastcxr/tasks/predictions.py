"""The container of a model's predictions, and functions that combine containers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.tasks.encoders.base import EncodedLabels


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictions:
    """A model's outputs, with one row per sample. A missing value is NaN, or -1 in an integer array."""

    predicted: EncodedLabels  # a class index, a binary label per finding, or a score
    probabilities: Floats  # a column per class or finding; no column for a score
    withheld: Flags
    training_mean: Floats | None = None  # of a score
    # With covariates, the decision values of each input alone:
    image_scores: Floats | None = None
    covariate_scores: Floats | None = None

    def take(self, rows: Indices | int) -> Predictions:
        return _combine_fields([self], lambda arrays: arrays[0][rows])

    def withhold_rows(self, withheld: Flags) -> Predictions:
        """Return a copy in which the `withheld` rows are flagged, and their values are missing."""
        if not withheld.any():
            return replace(self, withheld=withheld)

        def mask_rows(arrays: list[NDArray[Any]]) -> NDArray[Any]:
            masked = arrays[0].copy()
            masked[withheld] = _get_missing_value(masked)
            return masked

        return replace(_combine_fields([self], mask_rows), withheld=withheld)


def concatenate_predictions(batches: Sequence[Predictions]) -> Predictions:
    return _combine_fields(batches, np.concatenate)


def scatter_predictions(batches: Sequence[Predictions], batch_rows: Sequence[Indices], row_count: int) -> Predictions:
    """Return `row_count` rows, with `batches[i]` at `batch_rows[i]` and missing values in all other rows."""

    def scatter(arrays: list[NDArray[Any]]) -> NDArray[Any]:
        scattered = np.full((row_count, *arrays[0].shape[1:]), _get_missing_value(arrays[0]))
        for rows, values in zip(batch_rows, arrays, strict=True):
            scattered[rows] = values
        return scattered

    return _combine_fields(batches, scatter)


def select_predictions(candidates: Sequence[Predictions], candidate_indices: Indices) -> Predictions:
    """Return, for each row `i`, the predictions of `candidates[candidate_indices[i]]`."""
    rows = np.arange(len(candidate_indices))
    return _combine_fields(candidates, lambda arrays: np.array(arrays)[candidate_indices, rows])


def _combine_fields(
    batches: Sequence[Predictions], function: Callable[[list[NDArray[Any]]], NDArray[Any]]
) -> Predictions:
    """Apply `function` to the arrays of each field. A field that is None in any of `batches` stays None."""
    combined = {}
    for field in fields(Predictions):
        arrays = [getattr(batch, field.name) for batch in batches]
        if all(array is not None for array in arrays):
            combined[field.name] = function(arrays)
    return Predictions(**combined)


def _get_missing_value(array: NDArray[Any]) -> float:
    if array.dtype.kind == "b":
        return False
    return np.nan if array.dtype.kind == "f" else -1
