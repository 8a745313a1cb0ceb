"""Calibration of a classifier's probabilities and decision thresholds on out-of-fold scores."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin

from fastcxr._utils.registration import register_estimator
from fastcxr._utils.typing import Floats, Indices
from fastcxr.base import encode_classes
from fastcxr.exceptions import InputError
from fastcxr.linalg.samples import ModelInput
from fastcxr.metrics.bootstrap import compute_placement_values
from fastcxr.model_selection.folds import assign_folds, count_groups_per_class, encode_groups
from fastcxr.models.calibrator import Calibrator, add_feature_mean
from fastcxr.models.softmax_calibration import fit_softmax
from fastcxr.models.thresholds import ThresholdRule, fit_primary_threshold
from fastcxr.models.types import TargetArray


@register_estimator(
    fitted_attributes=(
        "estimator_",
        "encoder_",
        "slope_",
        "intercepts_",
        "clinical_weights_",
        "covariates_alone_",
        "thresholds_",
        "inner_auc_",
        "has_signal_",
        "feature_mean_",
    ),
    version=2,
    migrations={1: add_feature_mean},
)
class Calibrated(ClassifierMixin, Calibrator):
    """Calibrates a classifier, including any reducer before it, on out-of-fold scores.

    The scores of each fitted clone are standardised over its training samples, so that the inner folds' clones and the
    final one share a scale. Probabilities are softmax(slope * score + one intercept per class), fitted to out-of-fold
    scores with Platt's smoothed targets. The slope is always positive, so probabilities rank as the scores do.

    Parameters
    ----------
    estimator : classifier or Pipeline
        Has `decision_function` or `predict_proba`.
    clinical : sequence of str
        Columns whose `Clinical` features are added to the softmax, with a ridge penalty. They are fitted jointly with
        out-of-fold scores, because next to a classifier's training scores they would get zero weight.
    n_folds : int
        The number of inner folds. It is reduced to the group count of the smallest class, which must be at least two.
    random_state : int, RandomState or None
        The seed for the assignment of inner folds.

    Attributes
    ----------
    estimator_ : the estimator, fitted on all samples
    slope_ : float
    intercepts_, classes_ : ndarray of shape (n_classes,)
    thresholds_ : ndarray of shape (n_classes,)
        `predict` returns the class whose probability is the largest multiple of its threshold. They are the mean
        probabilities on the inner folds, which weights the classes equally.
    inner_auc_ : float
    has_signal_ : bool
        Whether `inner_auc_` is two standard errors above chance.

    Returns
    -------
    ndarray of shape (n_samples, n_classes)
        From `predict_proba`. `predict` applies the thresholds.

    Notes
    -----
    Departures from the references: a softmax replaces the sigmoid, its slope is kept positive, and the folds keep
    patients together.

    References
    ----------
    .. [1] Platt JC. Probabilistic outputs for support vector machines and comparisons to regularized likelihood
       methods. In: Advances in Large Margin Classifiers. MIT Press, 1999.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> patients = [row // 2 for row in range(40)]
    >>> fastcxr.Calibrated(fastcxr.SVM()).fit(X, y, patients).predict_proba(X).shape
    (40, 2)
    """

    slope_: float
    intercepts_: Floats

    def fit(self, X: ModelInput, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the estimator and its calibration.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The class labels.
        groups : array-like of shape (n_samples,), optional
            Patient IDs, or other groups whose samples stay in one inner fold.

        Returns
        -------
        self
        """
        self.classes_, classes = encode_classes(y)
        inner = self._cross_fit(X, self.classes_[classes], groups, compute_class_scores)
        classes = classes[inner.rows]
        probabilities = self.calibrate_scores(inner.scores, classes, inner.covariates)
        if self.clinical:
            _, _, self.covariates_alone_ = fit_softmax(0 * inner.scores, classes, inner.covariates)
        else:
            self.covariates_alone_ = np.zeros(0)
        self.inner_auc_, self.has_signal_ = _detect_signal(probabilities, classes, inner.groups, inner.folds)
        # The inner scores are standardised, and those of `estimator_` are not.
        self.intercepts_ = self.intercepts_ - self.slope_ * inner.score_mean / inner.score_std
        self.slope_ /= inner.score_std
        return self

    def calibrate_scores(self, scores: Floats, classes: Indices, covariates: Floats) -> Floats:
        """Fit the softmax and class-balanced thresholds to held-out `scores`, and return the probabilities.

        `scores` are as from `compute_class_scores`, and `classes` index `classes_`. `set_thresholds` may follow.
        """
        self.slope_, self.intercepts_, self.clinical_weights_ = fit_softmax(scores, classes, covariates)
        logits = self.slope_ * scores + self.intercepts_ + covariates @ self.clinical_weights_
        probabilities: Floats = softmax(np.asfortranarray(logits), axis=1)
        self._calibration_data = probabilities, classes
        self.thresholds_ = probabilities.mean(axis=0)
        return probabilities

    def predict_proba(self, X: ModelInput) -> Floats:
        """Return the calibrated probability of each class for the samples `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow `classes_`.
        """
        return softmax(self.compute_logits(X), axis=1)

    def compute_logits(self, X: ModelInput, warn: bool = True) -> Floats:
        """Return the calibrated logits of `X`. With `warn`, log a warning about unusual covariate values."""
        estimator_input, covariates = self._prepare_prediction(X, warn=warn)
        logits = self.slope_ * compute_class_scores(self.estimator_, estimator_input) + self.intercepts_
        return logits + covariates @ self.clinical_weights_ if self.clinical else logits

    def predict(self, X: ModelInput) -> TargetArray:
        """Return, for each sample of `X`, the class with the largest ratio of probability to threshold.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        probabilities = self.predict_proba(X)
        return self.classes_[(probabilities / self.thresholds_).argmax(axis=1)]

    def compute_component_scores(self, X: ModelInput) -> dict[str, Floats]:
        """Return the class scores of `X` from the image alone and from the covariates alone."""
        estimator_input, covariates = self._prepare_prediction(X)
        components = {
            "image": compute_class_scores(self.estimator_, estimator_input),
            "covariates": covariates @ self.covariates_alone_,
        }
        return {name: scores - scores.mean(axis=1, keepdims=True) for name, scores in components.items()}

    def get_inner_loss(self) -> float:
        probabilities, classes = self._calibration_data
        return float(-np.log(probabilities[np.arange(len(classes)), classes] + 1e-15).mean())

    def set_thresholds(self, rule: ThresholdRule, positive_index: int = 1) -> None:
        """Set a binary model's thresholds by `rule`, on the probabilities of the last `fit` or `calibrate_scores`."""
        probabilities, classes = self._calibration_data
        threshold = rule.fit_threshold(probabilities[:, positive_index], classes == positive_index)
        self.set_positive_threshold(threshold, positive_index)

    def set_positive_threshold(self, threshold: float, positive_index: int = 1) -> None:
        """Make a binary model predict the class at `positive_index` if its probability exceeds `threshold`."""
        self.thresholds_ = np.where(np.arange(2) == positive_index, threshold, 1 - threshold)

    def fit_primary_threshold(self) -> float:
        """Return the primary threshold of class 1, fitted on the same probabilities as `set_thresholds`."""
        probabilities, classes = self._calibration_data
        return fit_primary_threshold(probabilities[:, 1], classes == 1)

    def assign_inner_folds(self, y: TargetArray, groups: Indices) -> Indices:
        class_names, classes = encode_classes(y)
        groups = encode_groups(groups)
        group_counts = count_groups_per_class(classes, groups)
        if group_counts.min() < 2:
            raise InputError(
                f"The class '{class_names[group_counts.argmin()]}' has 1 patient, but probability calibration requires "
                "at least 2. Add patients, or exclude that class."
            )
        n_folds, seed = self._resolve_fold_parameters(group_counts.min())
        # If patients have several labels, one fold may contain a whole class. More folds then split that class.
        while not self.are_folds_usable(classes, folds := assign_folds(classes, groups, n_folds, seed)):
            n_folds += 1
        return folds

    def are_folds_usable(self, y: TargetArray, folds: Indices) -> bool:
        class_names, classes = encode_classes(y, min_class_count=0)
        if len(class_names) < 2:
            return False
        is_used = folds >= 0
        folds_per_class = count_groups_per_class(classes[is_used], folds[is_used], len(class_names))
        return bool(folds_per_class.min() > 1)

    def format_no_signal_warning(self) -> str:
        auc = "" if self.inner_auc_ is None else f" (AUC {self.inner_auc_:.2f})"
        return "" if self.has_signal_ else self._format_no_signal_message(auc)


def compute_class_scores(model: BaseEstimator, X: ModelInput) -> Floats:
    """Return the scores of `model` for `X`, with one column per class, on a scale similar to log-probabilities."""
    if not hasattr(model, "decision_function"):
        return np.log(model.predict_proba(X) + 0.01)  # vote fractions are often exactly zero
    scores = np.asarray(model.decision_function(X), dtype=np.float64)
    return scores if scores.ndim == 2 else (np.stack([-scores, scores]) / 2).T


def _detect_signal(probabilities: Floats, classes: Indices, groups: Indices, folds: Indices) -> tuple[float, bool]:
    """Return the mean AUC, and whether it is above chance by a Mann-Whitney test that counts `groups`."""
    n_classes = probabilities.shape[1]
    class_aucs = []
    for class_index in [1] if n_classes == 2 else range(n_classes):  # two classes have the same AUC
        pair_counts, concordant_counts = compute_placement_values(
            classes == class_index, probabilities[:, class_index], folds
        )
        class_aucs.append(concordant_counts.sum() / pair_counts.sum() if pair_counts.any() else 0.5)
    auc = float(np.mean(class_aucs))
    # Each patient is also in the training sets of the other folds, which doubles the variance.
    variance = 2 * (1 / count_groups_per_class(classes, groups)).mean() / (6 * (n_classes - 1))
    return auc, bool(auc - 0.5 > 2 * np.sqrt(variance))
