"""A calibrated regressor for a score, such as a severity grade, and its evaluation metrics."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, RegressorMixin

from fastcxr._utils.registration import register_estimator
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.base import validate_regression_target
from fastcxr.exceptions import InputError
from fastcxr.linalg.samples import ModelInput
from fastcxr.metrics.bootstrap import Estimates, build_estimates, generate_bootstrap_weights
from fastcxr.model_selection.folds import assign_folds, count_groups, encode_groups
from fastcxr.models.calibrator import Calibrator, add_feature_mean
from fastcxr.models.types import TargetArray

REGRESSION_METRICS = ("mae", "mae_of_mean", "mae_saved", "spearman")
_MIN_SLOPE = 0.02  # in standard deviations of `y`: it preserves the ranking, and barely changes a prediction
_QUANTILE_BIN_COUNT = 5
_MIN_INTERVAL_PATIENTS = 5  # with fewer patients, no confidence interval is computed
_MAX_BOOTSTRAP_WEIGHTS = 10**8  # resamples times rows


@register_estimator(
    fitted_attributes=(
        "estimator_",
        "encoder_",
        "slope_",
        "intercept_",
        "clinical_weights_",
        "covariates_alone_",
        "mean_",
        "limits_",
        "inner_correlation_",
        "has_signal_",
        "feature_mean_",
    ),
    version=2,
    migrations={1: add_feature_mean},
)
class CalibratedScore(RegressorMixin, Calibrator):
    """Calibrates a regressor by a linear fit of its out-of-fold predictions to the target scores.

    This corrects the shrinkage of a strong penalty, and predicts the mean if there is no signal. Predictions are
    clipped to the range of the training scores.

    Parameters
    ----------
    estimator : regressor or Pipeline
        The model whose predictions are calibrated.
    clinical, n_folds, random_state
        As for `Calibrated`.

    Attributes
    ----------
    estimator_ : regressor
        `estimator`, fitted on all samples.
    mean_ : float
        The mean of the training scores.
    limits_ : (float, float)
        Their minimum and maximum.
    inner_correlation_ : float
        The rank correlation on the inner folds.
    has_signal_ : bool
        Whether `inner_correlation_` is two standard errors above zero.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the scores.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.CalibratedScore(fastcxr.RidgeRegressor()).fit(X, X[:, 0]).has_signal_
    True
    """

    def fit(self, X: ModelInput, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the regressor and its calibration.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The regression target.
        groups : array-like of shape (n_samples,), optional
            Patient IDs, or other groups whose samples stay in one inner fold.

        Returns
        -------
        self
        """
        targets = validate_regression_target(y)
        inner = self._cross_fit(X, targets, groups, _predict_column)
        self.mean_ = float(targets.mean())
        self.limits_ = float(targets.min()), float(targets.max())

        y_true, design = targets[inner.rows], np.c_[inner.scores, inner.covariates]
        weights = _solve_least_squares(design, y_true, unpenalized_count=1)
        min_slope = _MIN_SLOPE * targets.std()
        if weights[0] < min_slope:
            residuals = y_true - min_slope * design[:, 0]
            weights = np.r_[min_slope, _solve_least_squares(inner.covariates, residuals, unpenalized_count=0)]
        intercept = (y_true - design @ weights).mean()
        self.slope_, self.clinical_weights_ = weights[0] / inner.score_std, weights[1:]
        self.intercept_ = intercept - self.slope_ * inner.score_mean[0]
        self.covariates_alone_ = _solve_least_squares(inner.covariates, y_true, unpenalized_count=0)

        y_pred = np.clip(design @ weights + intercept, *self.limits_)
        self._inner_loss = float(np.square(y_pred - y_true).mean())
        correlation = compute_weighted_spearman(y_true, y_pred, np.ones((1, len(y_true))))[0]
        self.inner_correlation_ = float(np.nan_to_num(correlation))
        # Each patient is also in the training sets of the other folds, which doubles the variance.
        self.has_signal_ = bool(self.inner_correlation_ > 2 * np.sqrt(2 / count_groups(inner.groups)))
        return self

    def predict(self, X: ModelInput) -> Floats:
        """Return the calibrated score of each sample of `X`, clipped to `limits_`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        scores = self.predict_unbounded(X)
        return np.asarray(np.clip(scores, *self.limits_))

    def predict_unbounded(self, X: ModelInput) -> Floats:
        """Return the calibrated score of each sample of `X`, without clipping."""
        X, covariates = self._prepare_prediction(X, warn=True)
        scores = self.slope_ * _predict_column(self.estimator_, X)[:, 0] + covariates @ self.clinical_weights_
        return np.asarray(scores + self.intercept_)

    def compute_component_scores(self, X: ModelInput) -> dict[str, Floats]:
        """Return the uncalibrated scores of `X` from the image alone and from the covariates alone."""
        X, covariates = self._prepare_prediction(X)
        return {
            "image": _predict_column(self.estimator_, X),
            "covariates": (covariates @ self.covariates_alone_)[:, None],
        }

    def assign_inner_folds(self, y: TargetArray, groups: Indices) -> Indices:
        group_count = count_groups(groups)
        if group_count < 2:
            raise InputError("The training set has 1 patient, but score calibration requires at least 2. Add patients.")
        bins, group_indices = assign_quantile_bins(y), encode_groups(groups)
        return assign_folds(bins, group_indices, *self._resolve_fold_parameters(group_count))

    def are_folds_usable(self, y: TargetArray, folds: Indices) -> bool:
        return count_groups(folds[folds >= 0]) > 1

    def _count_calibration_groups(self, y: TargetArray, groups: Indices, mask: Flags) -> int:
        return count_groups(groups[mask])

    def get_inner_loss(self) -> float:
        return self._inner_loss

    def format_no_signal_warning(self) -> str:
        if self.has_signal_:
            return ""
        return self._format_no_signal_message(f" (rank correlation {self.inner_correlation_:.2f})")


def _predict_column(model: BaseEstimator, X: ModelInput) -> Floats:
    return np.asarray(model.predict(X), dtype=np.float64).reshape(-1, 1)


def _solve_least_squares(design: Floats, y_true: Floats, unpenalized_count: int) -> Floats:
    """Return the weights of the centred `design`, with a ridge penalty on all but the first `unpenalized_count`."""
    centered = design - design.mean(axis=0)
    penalties = np.where(np.arange(design.shape[1]) < unpenalized_count, 1e-9, 1)
    return np.linalg.solve(centered.T @ centered + np.diag(penalties), centered.T @ y_true)


def assign_quantile_bins(scores: Floats) -> Indices:
    """Return the index of each of `scores` among at most five quantile bins, by which folds are stratified."""
    edges = np.quantile(scores, np.arange(1, _QUANTILE_BIN_COUNT) / _QUANTILE_BIN_COUNT, method="lower")
    return np.unique(np.searchsorted(edges, scores), return_inverse=True)[1]


def compute_weighted_spearman(y_true: Floats, y_pred: Floats, weights: Floats) -> Floats:
    """Return the rank correlation of `y_true` and `y_pred` for each row of `weights`, or NaN if either is constant."""
    true_ranks, predicted_ranks = _compute_centered_ranks(y_true, weights), _compute_centered_ranks(y_pred, weights)
    if not (np.ptp(y_true) > 0 and np.ptp(y_pred) > 0):
        return np.full(len(weights), np.nan)
    covariance = (weights * true_ranks * predicted_ranks).sum(axis=1)
    true_variance = (weights * true_ranks * true_ranks).sum(axis=1)
    predicted_variance = (weights * predicted_ranks * predicted_ranks).sum(axis=1)
    return np.asarray(covariance / np.sqrt(true_variance * predicted_variance))


def _compute_centered_ranks(values: Floats, weights: Floats) -> Floats:
    """Return the weighted mid-ranks of `values` minus their mean, for each row of `weights`."""
    order, dense_ranks = np.argsort(values), rankdata(values, "dense") - 1
    tie_starts = np.flatnonzero(np.diff(dense_ranks[order], prepend=-1))
    tie_weights = np.add.reduceat(weights[:, order], tie_starts, axis=1)
    mid_ranks = np.cumsum(tie_weights, axis=1) - tie_weights / 2
    return np.asarray((mid_ranks - tie_weights.sum(axis=1, keepdims=True) / 2)[:, dense_ranks])


def compute_regression_metrics(
    y_true: Floats, y_pred: Floats, training_mean: Floats, groups: Indices, folds: Indices, seed: int, n_resamples: int
) -> Estimates:
    """Return REGRESSION_METRICS with confidence intervals from a bootstrap over `groups`.

    `training_mean` is, for each row, the mean score in the training set of its fold.
    """
    errors = np.abs(np.c_[y_pred, training_mean] - y_true[:, None])
    errors = np.c_[errors, errors[:, 1] - errors[:, 0]]
    patients = np.unique(groups, return_inverse=True)[1]

    def compute_weighted_metrics(weights: Floats) -> Floats:
        mean_errors = weights @ errors / weights.sum(axis=1, keepdims=True)
        return np.c_[mean_errors, compute_weighted_spearman(y_true, y_pred, weights)]

    patient_count, rng = patients.max() + 1, np.random.default_rng(seed)
    n_resamples = min(n_resamples, max(200, _MAX_BOOTSTRAP_WEIGHTS // len(y_true)))
    if patient_count < _MIN_INTERVAL_PATIENTS:
        n_resamples = 0
    weight_batches = generate_bootstrap_weights(patient_count, folds, n_resamples, rng)
    metric_batches = (compute_weighted_metrics(weights[:, patients]) for weights in weight_batches)
    lower_samples = np.concatenate([np.empty((0, len(REGRESSION_METRICS))), *metric_batches])
    upper_samples = lower_samples.copy()
    # As for classes, the lower limit adds one discordant pseudo-patient, and the upper limit a concordant one.
    pseudo_weights, column = rng.beta(1, patient_count, len(lower_samples)), REGRESSION_METRICS.index("spearman")
    lower_samples[:, column] -= pseudo_weights * (lower_samples[:, column] + 1)
    upper_samples[:, column] += pseudo_weights * (1 - upper_samples[:, column])
    point_estimates = compute_weighted_metrics(np.ones((1, len(y_true))))
    return build_estimates(REGRESSION_METRICS, point_estimates, lower_samples, upper_samples)
