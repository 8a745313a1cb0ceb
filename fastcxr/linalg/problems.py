"""The interface for fitting one linear estimator to many targets and training sets in a batch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length

from fastcxr._utils.messages import format_message, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import FeatureMatrix, Flags, Indices
from fastcxr.base import encode_classes, validate_rows
from fastcxr.kernels.device import use_input_device
from fastcxr.linalg.fold_cache import Fit
from fastcxr.linalg.samples import ModelInput, unpack_samples

FLOAT_DTYPES = [np.float64, np.float32]
# Gram or scatter matrices of one `X`, kept for reuse by fits with other hyperparameters.
ProductCache = dict[Hashable, Any]


class LinearProblem(NamedTuple):
    """A classification or regression target.

    For classification, `values` holds class indices, with `len(names)` for an unknown class. For regression, `names` is
    None and `values` holds the target values.
    """

    names: NDArray[Any] | None  # of the classes
    values: NDArray[Any]

    @classmethod
    def from_binary_labels(cls, binary_labels: NDArray[np.int8]) -> LinearProblem:
        return cls(np.arange(2), np.where(binary_labels < 0, 2, binary_labels))

    @property
    def is_labelled(self) -> Flags:
        return self.values < (np.inf if self.names is None else len(self.names))

    def build_target_matrix(self) -> NDArray[Any]:
        """Return the target matrix: class indicators, or one centred column for regression."""
        if self.names is None:
            return self.values[:, None] - self.values.mean()
        return self.values[:, None] == np.arange(self.values.max() + 1)

    def get_class_statistics(self, train_mask: Flags) -> ClassStatistics | None:
        """Return the statistics of the classes in `train_mask`, or None if there are fewer than two."""
        assert self.names is not None
        train_values = self.values[train_mask]
        counts = np.bincount(train_values)
        present = np.flatnonzero(counts)
        names = self.names[present[present < len(self.names)]]
        if len(names) < 2:
            return None
        row_classes = (np.cumsum(counts > 0) - 1)[train_values]
        return ClassStatistics(names, row_classes, present, counts[present])


class ClassStatistics(NamedTuple):
    names: NDArray[Any]
    row_classes: Indices  # class index of each training row; unknown rows form a last, unnamed class
    columns: Indices  # index of each class in the problem's target matrix
    counts: Indices


class BatchLinearEstimator(BaseEstimator):
    """Base class of linear estimators that fit many problems and training sets in one batch."""

    _is_cacheable: ClassVar[bool]
    n_jobs: int | None
    scheduler: str | None

    def __init_subclass__(cls, cacheable: bool = False, **kwargs: object) -> None:
        """Record `cacheable`, which is not inherited because a subclass may override `fit`."""
        super().__init_subclass__(**kwargs)
        cls._is_cacheable = cacheable

    def supports_fold_cache(self) -> bool:
        return self._is_cacheable

    def fit_many(
        self,
        X: FeatureMatrix,
        problems: Sequence[LinearProblem],
        train_masks: Sequence[Flags],
        product_cache: ProductCache,
        /,
    ) -> Sequence[Sequence[Fit | None]]:
        """Return a `Fit` for each training set and problem, or None where there are fewer than two classes.

        `product_cache` keeps the Gram or scatter matrices of `X` for another call with other hyperparameters.
        """
        raise NotImplementedError

    @use_input_device
    def _fit_single_problem(self, X: ModelInput, y: ArrayLike) -> Self:
        if fold_cache := unpack_samples(X).fold_cache:
            state = fold_cache.get_state()
        else:
            problem, matrix = self.create_problem(y), validate_rows(self, X, dtype=FLOAT_DTYPES)
            check_consistent_length(range(len(matrix)), problem.values)
            [[fit]] = self.fit_many(matrix, [problem], [np.ones(len(matrix), dtype=bool)], {})
            assert fit is not None  # `create_problem` rejects a single class
            state = fit.state
        self.__dict__.update(state)
        return self

    def _warn_if_scheduler_unused(self) -> None:
        if self.scheduler:
            log.warning(
                format_message(
                    "{} is ignored: with so few samples per feature, the Gram matrix is computed locally.",
                    format_parameter("scheduler"),
                )
            )

    def create_problem(self, y: ArrayLike) -> LinearProblem:
        return LinearProblem(*encode_classes(y))
