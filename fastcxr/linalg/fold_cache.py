"""The precomputed fits of a linear step on all training sets, and each fit's outputs for all rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastcxr._utils.typing import FeatureMatrix, Floats, Indices
from fastcxr.exceptions import InputError


class Fit(NamedTuple):
    """One fit of a linear step, whose outputs are `X @ weights.T + offsets`."""

    state: dict[str, Any]  # the step's fitted attributes
    coefficients: NDArray[Any]  # one of those attributes, whose `id` identifies the fit
    weights: Floats  # (outputs, features)
    offsets: Floats | float = 0


def compute_fit_key(problem_index: int, rows: Indices) -> tuple[int, int]:
    return problem_index, xxhash.xxh3_128_intdigest(rows.data)


@dataclass(frozen=True, eq=False)
class FoldCache:
    """Looks up fits and outputs for the selected `rows` of `matrix`, and for one problem."""

    matrix: FeatureMatrix
    fits: Mapping[tuple[int, int], Fit]  # by `compute_fit_key`
    outputs: Mapping[int, NDArray[Any]]  # by `id(fit.coefficients)`, for all rows of `matrix`
    rows: Indices
    inner_folds: Indices | None = None  # for all rows of `matrix`, if their fits are cached too; -1 excludes a row
    problem_index: int = 0

    def take_rows(self, rows: Indices | slice) -> Self:
        return replace(self, rows=self.rows[rows])

    def with_inner_folds(self, train_rows: Indices, folds: Indices) -> Self:
        inner_folds = np.full(len(self.matrix), -1)
        inner_folds[train_rows] = folds
        return replace(self, inner_folds=inner_folds)

    def get_inner_folds(self) -> Indices | None:
        return None if self.inner_folds is None else self.inner_folds[self.rows]

    def get_state(self) -> dict[str, Any]:
        """Return the attributes of the step when fitted on the selected rows."""
        fit = self.fits.get(compute_fit_key(self.problem_index, self.rows))
        if fit is None:
            raise InputError("A training fold contains only 1 class, but at least 2 are required. Add more samples.")
        return fit.state

    def get_outputs(self, coefficients: NDArray[Any]) -> NDArray[Any]:
        """Return the selected rows' outputs from the fit that has these `coefficients`."""
        return self.outputs[id(coefficients)][self.rows]
