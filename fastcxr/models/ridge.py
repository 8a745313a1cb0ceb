"""Ridge classification and regression, including out-of-core fits for large numbers of rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.linalg import cho_factor, cho_solve
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from fastcxr._utils.memory import check_memory
from fastcxr._utils.messages import track_progress
from fastcxr._utils.registration import register_classifier, register_estimator
from fastcxr._utils.typing import FeatureMatrix, Flags, Floats
from fastcxr._utils.validation import validate_positive_float
from fastcxr.base import (
    DecisionFunctionClassifier,
    Role,
    limit_blas_threads,
    to_device,
    validate_regression_target,
    validate_rows,
)
from fastcxr.kernels.device import select_device, to_host, use_input_device
from fastcxr.linalg.fold_cache import Fit
from fastcxr.linalg.moments import Moments, compute_moments
from fastcxr.linalg.problems import FLOAT_DTYPES, BatchLinearEstimator, LinearProblem
from fastcxr.linalg.samples import ModelInput, unpack_samples
from fastcxr.linalg.scatter import accumulate_scatter
from fastcxr.linalg.streaming import apply_fits, raise_non_finite_error
from fastcxr.models.types import FloatArray

_MIN_FLOAT32_PENALTY = 0.1  # a lower penalty is solved in float64
# Above this ratio of rows to features, a scatter matrix that several training sets share is faster than Gram matrices.
_SHARED_SCATTER_MIN_RATIO = 0.55


class _Ridge(BatchLinearEstimator):
    """Base class of the ridge estimators, which solves in the primal or the dual, whichever is smaller."""

    role = Role.CLASSIFIER
    coef_: Floats

    def __init__(
        self, penalty: float = 10.0, *, device: str = "cpu", scheduler: str | None = None, n_jobs: int | None = None
    ) -> None:
        self.penalty = penalty
        self.device = device
        self.scheduler = scheduler
        self.n_jobs = n_jobs

    def fit_many(
        self, X: FeatureMatrix, tasks: Sequence[LinearProblem], sets: Sequence[Flags], products: dict[Any, Any]
    ) -> list[list[Fit | None]]:
        """Fit each of `tasks` on each training mask in `sets`, with one Cholesky factorisation per mask."""
        n_samples, n_features = max(train_mask.sum() for train_mask in sets), X.shape[1]
        penalty = validate_positive_float(self.penalty, "penalty")
        dtype = X.dtype if penalty >= _MIN_FLOAT32_PENALTY else np.dtype(np.float64)
        required_bytes = 2.0 * dtype.itemsize * min(n_samples, n_features) * n_features
        check_memory(required_bytes, f"Ridge regression on {n_features:,} features", "Use fewer features.")

        targets_by_set = [[_RidgeTargets(task, train_mask) for task in tasks] for train_mask in sets]
        min_ratio = _SHARED_SCATTER_MIN_RATIO if len(sets) > 4 else 1
        if n_samples > n_features * min_ratio:
            moments = compute_moments(X, tasks, sets, dtype, self, products)
            solutions = self._solve_primal(moments, sets, targets_by_set)
        else:
            self._warn_if_scheduler_unused()
            solutions = (
                self._solve_dual(X, train_mask, targets, dtype)
                for train_mask, targets in zip(sets, targets_by_set, strict=True)
            )

        fits = []
        with limit_blas_threads(self.n_jobs), track_progress("Solving ridge", len(sets), "fits") as advance:
            for (weights, mean), targets in zip(solutions, targets_by_set, strict=True):
                boundaries = np.cumsum([len(target.contrasts) for target in targets])[:-1]
                weights_by_task = zip(targets, np.split(weights, boundaries), strict=True)
                fits.append([target.build_fit(task_weights, mean) for target, task_weights in weights_by_task])
                advance(1)
        return fits

    def _solve_primal(
        self, moments: Iterable[Moments], train_masks: Sequence[Flags], targets_by_set: list[list["_RidgeTargets"]]
    ) -> Iterator[tuple[FloatArray, Floats]]:
        """Yield the weights and the feature means of each training set, solved from its scatter matrix."""
        for set_moments, train_mask, targets in zip(moments, train_masks, targets_by_set, strict=True):
            scatter, mean, cross_products, rounding_error = set_moments
            # Standardising the features is equivalent to penalising each in proportion to its variance.
            sums_of_squares = scatter.diagonal().astype(np.float64)
            is_varying = sums_of_squares > rounding_error
            scatter[~is_varying], scatter[:, ~is_varying] = 0, 0
            penalties = np.where(is_varying, sums_of_squares / train_mask.sum() * self.penalty * len(mean), 1)
            target_products = [
                target.contrasts @ products for target, products in zip(targets, cross_products, strict=True)
            ]
            right_hand_side = np.concatenate(target_products) * is_varying
            yield solve_penalized_system(scatter, penalties, right_hand_side.T).T, mean

    def _solve_dual(
        self, X: FeatureMatrix, train_mask: Flags, targets: list["_RidgeTargets"], dtype: DTypeLike
    ) -> tuple[FloatArray, Floats]:
        """Return the weights and the feature means of the rows in `train_mask`, solved from their Gram matrix."""
        samples = to_host(X)[train_mask].astype(dtype, copy=False)
        origin = samples[0].copy()  # subtracting it makes a constant feature exactly zero
        with np.errstate(all="ignore"):
            samples -= origin
            mean = samples.mean(axis=0, dtype=np.float64).astype(dtype)
            samples -= mean
            scale = np.sqrt(np.einsum("ij,ij->j", samples, samples, dtype=np.float64) / len(samples))
        if not np.isfinite(scale).all():
            raise_non_finite_error(X)
        scale = np.where(scale > 0, scale, 1).astype(dtype)
        samples /= scale
        device = select_device(self.device, samples.shape, len(samples) / 2)
        gram = accumulate_scatter([to_device(samples, device).T], len(samples), dtype)
        target_values = np.concatenate([target.compute_values() for target in targets])
        dual_coefficients = solve_penalized_system(gram, self.penalty * len(mean), target_values.T)
        return dual_coefficients.T @ samples / scale.astype(np.float64), origin + mean.astype(np.float64)

    @use_input_device
    def _compute_outputs(self, X: ModelInput) -> Floats:
        check_is_fitted(self)
        if fold_cache := unpack_samples(X).fold_cache:
            return fold_cache.get_outputs(self.coef_).astype(np.float64)
        matrix = validate_rows(self, X, dtype=FLOAT_DTYPES, reset=False)
        with limit_blas_threads(self.n_jobs):
            return apply_fits(matrix, [_convert_state_to_fit(self.__dict__)])[0].astype(np.float64)


def solve_penalized_system(
    matrix: FloatArray, penalties: float | FloatArray, right_hand_side: FloatArray
) -> FloatArray:
    """Solve `(matrix + diag(penalties)) @ x = right_hand_side`. The lower triangle is read, and overwritten."""
    matrix[np.diag_indices(len(matrix))] += penalties
    factor = cho_factor(matrix, lower=True, overwrite_a=True, check_finite=False)
    return np.asarray(cho_solve(factor, right_hand_side.astype(matrix.dtype), check_finite=False))


class _RidgeTargets:
    """The centred regression targets of `problem` on `train_mask`, as linear combinations of the problem's columns.

    The target of a row with an unknown label is the mean.
    """

    def __init__(self, problem: LinearProblem, train_mask: Flags) -> None:
        self.problem, self.train_mask = problem, train_mask
        self.state: dict[str, object] = {}
        if problem.names is None:
            self.contrasts = np.ones((1, 1))
            self.means = problem.values[train_mask].mean(keepdims=True)
            return
        column_count = problem.values.max() + 1
        self.contrasts = np.zeros((0, column_count))
        if classes := problem.get_class_statistics(train_mask):
            n_classes = len(classes.names)
            columns, counts = classes.columns[:n_classes], classes.counts[:n_classes]
            self.means = counts / counts.sum()
            self.state = {"classes_": classes.names}
            # The centred targets sum to zero, so the first class needs no row.
            self.contrasts = np.zeros((n_classes - 1, column_count))
            self.contrasts[:, columns] = (np.eye(n_classes) - self.means[:, None])[1:]

    def compute_values(self) -> Floats:
        """Return the centred targets, with shape (outputs, training rows)."""
        values = self.contrasts @ self.problem.build_target_matrix()[self.train_mask].T
        return np.asarray(values - values.mean(axis=1, keepdims=True))

    def build_fit(self, weights: FloatArray, feature_means: Floats) -> Fit | None:
        """Return the Fit with the solved `weights`, or None if the training set has fewer than two classes."""
        if not len(weights):
            return None
        weights = weights.astype(np.float64)
        coef = np.r_[-weights.sum(axis=0, keepdims=True), weights] if self.state else weights
        intercept = self.means - coef @ feature_means
        return _convert_state_to_fit(
            self.state | {"coef_": coef, "intercept_": intercept, "n_features_in_": len(feature_means)}
        )


def _convert_state_to_fit(state: dict[str, Any]) -> Fit:
    """Return the Fit for the fitted attributes `state`. A binary fit outputs the second score minus the first."""
    coef, intercept = state["coef_"], state["intercept_"]
    if len(coef) == 2:
        return Fit(state, coef, np.diff(coef, axis=0), np.diff(intercept))
    return Fit(state, coef, coef, intercept)


@register_estimator(
    fitted_attributes=("coef_", "intercept_"),
    description="ridge regression on standardised features, with a penalty of {penalty} times their number",
    references=("ridge",),
)
class LinearRidge(DecisionFunctionClassifier, _Ridge, cacheable=True):
    """A linear least-squares classifier on standardised features.

    With more rows than features, `X` is read in blocks of rows, so it may stay on disk.

    Parameters
    ----------
    penalty : float
        scikit-learn's `alpha`, divided by the number of features. It need not be scaled with the number of rows.
    device : {"cpu", "cuda"}
        The device that computes the matrix products.
    scheduler : str, optional
        The address of a Dask cluster, across which the pass over the rows is distributed.
    n_jobs : int, optional
        The number of threads. Defaults to all CPUs available to this process.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the classes. `decision_function` returns the underlying scores.

    Notes
    -----
    Departures from the references: the penalty is multiplied by the number of features.

    References
    ----------
    .. [1] Hoerl AE, Kennard RW. Ridge regression: biased estimation for nonorthogonal problems. Technometrics
       1970;12:55-67.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.LinearRidge().fit(X, y).predict(X).shape
    (40,)
    """

    def fit(self, X: ModelInput, y: ArrayLike) -> Self:
        """Fit the classifier.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self
        """
        return self._fit_single_problem(X, y)

    def decision_function(self, X: ModelInput) -> Floats:
        """Return one score per class for each sample of `X` or, with two classes, the score of the second.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or (n_samples,) for two classes
        """
        scores = self._compute_outputs(X)
        return scores[:, 0] if len(self.classes_) == 2 else scores


@register_estimator(
    fitted_attributes=("coef_", "intercept_"),
    description="ridge regression on standardised features, with a penalty of {penalty} times their number",
    references=("ridge",),
)
class RidgeRegressor(RegressorMixin, _Ridge, cacheable=True):
    """The regression counterpart of `LinearRidge`, with a lower default `penalty` because scores are less noisy.

    Parameters
    ----------
    penalty, device, scheduler, n_jobs
        As for `LinearRidge`.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the scores.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.RidgeRegressor().fit(X, X[:, 0]).predict(X).shape
    (40,)
    """

    def __init__(
        self, penalty: float = 1.0, *, device: str = "cpu", scheduler: str | None = None, n_jobs: int | None = None
    ) -> None:
        super().__init__(penalty, device=device, scheduler=scheduler, n_jobs=n_jobs)

    def fit(self, X: ModelInput, y: ArrayLike) -> Self:
        """Fit the regressor.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The regression target.

        Returns
        -------
        self
        """
        return self._fit_single_problem(X, y)

    def create_problem(self, y: ArrayLike) -> LinearProblem:
        return LinearProblem(None, validate_regression_target(y))

    def predict(self, X: ModelInput) -> Floats:
        """Return the predicted score of each sample of `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        return self._compute_outputs(X)[:, 0]


register_classifier("ridge", LinearRidge())
