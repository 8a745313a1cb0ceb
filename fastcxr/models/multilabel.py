"""A calibrated multilabel classifier, with one binary model per finding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin

from fastcxr._utils.matrix import LazyMatrix
from fastcxr._utils.messages import format_truncated_list, track_progress
from fastcxr._utils.registration import register_estimator
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.exceptions import InputError
from fastcxr.linalg.samples import ModelInput, Samples, unpack_samples
from fastcxr.linalg.streaming import split_row_blocks
from fastcxr.model_selection.folds import assign_folds, count_groups, encode_groups
from fastcxr.models.calibration import Calibrated
from fastcxr.models.calibrator import Calibrator, add_feature_mean
from fastcxr.models.thresholds import ThresholdRule
from fastcxr.models.types import TargetArray


def _add_primary_thresholds(parameters: dict[str, object], fitted: dict[str, object]) -> None:
    """Migrate the `fitted` state of version 1, which has no primary thresholds, by setting them to None."""
    fitted["primary_thresholds_"] = None


@register_estimator(
    fitted_attributes=("encoder_", "members_", "primary_thresholds_", "feature_mean_"),
    version=3,
    migrations={1: _add_primary_thresholds, 2: add_feature_mean},
    description="the log-odds of a model of findings",
)
class CalibratedFindings(ClassifierMixin, Calibrator):
    """A multilabel classifier that fits one `Calibrated` per finding.

    Ridge and DCV are fitted for all findings and inner folds in one pass over the features. Other estimators are
    fitted for each finding separately.

    Parameters
    ----------
    estimator, clinical, n_folds, random_state
        As for `Calibrated`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_findings,)
        The column names of `y`, or the column indices.
    members_ : list of Calibrated
        None for a finding with too few patients to fit a model. Its probabilities are NaN.
    thresholds_ : ndarray of shape (n_findings,)
        On the inner folds, each finding exceeds its threshold as often as it occurs.
    primary_thresholds_ : ndarray of shape (n_findings,) or None
        Findings are predicted for an image only if one of them also exceeds this threshold. None if the
        thresholds follow another rule, as in a model saved by version 0.2.

    Returns
    -------
    ndarray of shape (n_samples, n_findings)
        From `predict_proba`; 0 or 1 from `predict`; log-odds from `transform`.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> findings = X[:, :3] > 0
    >>> fastcxr.CalibratedFindings(fastcxr.LinearRidge()).fit(X, findings).predict_proba(X).shape
    (40, 3)
    """

    def fit(self, X: ModelInput, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit one model per column of `y`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples, n_findings)
            1 (present), 0 (absent), and -1 or NaN (unknown).
        groups : array-like of shape (n_samples,), optional
            Patient IDs, or other groups whose samples stay in one inner fold.

        Returns
        -------
        self
        """
        labels = _validate_binary_labels(y)
        self.classes_ = np.asarray(getattr(y, "columns", range(labels.shape[1])))
        samples, _, group_indices = self._prepare_fit(X, labels, groups)
        partitions = group_indices  # without a fold cache, each member assigns its own inner folds
        if samples.refit is None:
            samples, folds = self._prepare_inner_folds(self.estimator, samples, labels, group_indices)
            partitions = folds if samples.fold_cache else group_indices
        self.members_: list[Calibrated | None] = []
        with track_progress("Calibrating findings", len(self.classes_), "findings") as advance:
            for finding_index, finding_labels in enumerate(labels.T):
                member = Calibrated(**self.get_params(deep=False))
                known_rows = np.flatnonzero(finding_labels >= 0)
                member_samples = _select_finding_samples(samples, finding_index, known_rows)
                member_labels = finding_labels[known_rows]
                if member.are_folds_usable(member_labels, partitions[known_rows]):
                    self.members_.append(member.fit(member_samples, member_labels, group_indices[known_rows]))
                else:
                    self.members_.append(None)
                advance(1)
        if not any(self.members_):
            raise InputError(
                "No finding in `y` has at least 2 positive and 2 negative patients, which calibration requires. "
                "Add patients."
            )
        self.set_thresholds(ThresholdRule(match_prevalence=True))
        return self

    def set_thresholds(self, rule: ThresholdRule) -> None:
        """Apply `rule` to each finding, as `Calibrated.set_thresholds` does."""
        for member in filter(None, self.members_):
            member.set_thresholds(rule)
        self.primary_thresholds_ = None
        if rule == ThresholdRule(match_prevalence=True):
            self.primary_thresholds_ = np.array(
                [member.fit_primary_threshold() if member else np.nan for member in self.members_]
            )

    def apply_thresholds(self, probabilities: Floats, overrides: Floats | None = None) -> Flags:
        """Return the mask of the findings that are predicted, given their `probabilities`.

        A value of `overrides` that is not NaN is the only threshold that its finding must exceed.
        """
        if overrides is None:
            overrides = np.full(len(self.members_), np.nan)
        is_overridden = ~np.isnan(overrides)
        is_predicted = probabilities > np.where(is_overridden, overrides, self.thresholds_)
        if self.primary_thresholds_ is None:
            return is_predicted
        primary_thresholds = np.maximum(self.primary_thresholds_, self.thresholds_)
        has_primary = (probabilities > primary_thresholds).any(axis=1, keepdims=True)
        return is_predicted & (has_primary | is_overridden)

    @property
    def estimator_(self) -> BaseEstimator:
        """The fitted estimator of the first finding that has a model."""
        return next(filter(None, self.members_)).estimator_

    @property
    def thresholds_(self) -> Floats:
        return np.array([member.thresholds_[1] if member else np.nan for member in self.members_])

    @property
    def inner_auc_(self) -> float:
        return float(np.mean([member.inner_auc_ for member in self.members_ if member]))

    def decision_function(self, X: ModelInput) -> Floats:
        """Return the log-odds of each finding for the samples `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_findings)
        """
        samples, _ = self._validate_samples(unpack_samples(X), warn=True)
        return self._apply_to_members(samples, _compute_log_odds)

    def transform(self, X: ModelInput) -> NDArray[np.float32]:
        """Return the log-odds of `X` as float32 features for another model, with NaN replaced by 0.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_findings)
        """
        return np.nan_to_num(self.decision_function(X)).astype(np.float32)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return the name of each column of `transform`.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        ndarray of str
        """
        return np.array([f"log_odds_{name}" for name in self.classes_], dtype=object)

    def predict_proba(self, X: ModelInput) -> Floats:
        """Return the probability of each finding for the samples `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_findings)
        """
        return np.asarray(expit(self.decision_function(X)))

    def predict(self, X: ModelInput) -> NDArray[np.intp]:
        """Return 1 for each finding that is predicted by `thresholds_` and `primary_thresholds_`, else 0.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_findings)
        """
        return self.apply_thresholds(self.predict_proba(X)).astype(np.intp)

    def compute_component_scores(self, X: ModelInput) -> dict[str, Floats]:
        """Return the score of each finding for `X`, from the image alone and from the covariates alone."""
        samples = unpack_samples(X)
        return {
            component: self._apply_to_members(samples, partial(_compute_component_score, component=component))
            for component in ("image", "covariates")
        }

    def _apply_to_members(self, samples: Samples, compute_scores: Callable[[Calibrated, Samples], Floats]) -> Floats:
        """Return one column of `compute_scores(member, samples)` per finding, or of NaN if it has no model."""
        matrix = samples.matrix
        if isinstance(matrix, LazyMatrix) and samples.fold_cache is None:  # read each block once for all findings
            blocks = (replace(samples[rows], matrix=matrix[rows]) for rows in split_row_blocks(matrix))
            return np.concatenate([self._apply_to_members(block, compute_scores) for block in blocks])
        columns = [
            compute_scores(member, samples) if member else np.full(len(samples), np.nan) for member in self.members_
        ]
        return np.array(columns).T

    def assign_inner_folds(self, y: TargetArray, groups: Indices) -> Indices:
        group_indices = encode_groups(groups)
        n_folds, seed = self._resolve_fold_parameters(max(2, count_groups(groups)))
        return assign_multilabel_folds(np.asarray(y), group_indices, n_folds, seed)

    def are_folds_usable(self, y: TargetArray, folds: Indices) -> bool:
        member = Calibrated(self.estimator)
        return all(member.are_folds_usable(labels[labels >= 0], folds[labels >= 0]) for labels in np.asarray(y).T)

    def get_inner_loss(self) -> float:
        return float(np.mean([member.get_inner_loss() for member in self.members_ if member]))

    def format_no_signal_warning(self) -> str:
        members = zip(self.classes_, self.members_, strict=True)
        names = [name for name, member in members if not (member and member.has_signal_)]
        if not names:
            return ""
        return self._format_no_signal_message(f" for {format_truncated_list(names, 30)}", "those predictions")


def _select_finding_samples(samples: Samples, finding_index: int, known_rows: Indices) -> Samples:
    """Return the `known_rows` of `samples`, with any fold cache set to the finding at `finding_index`."""
    if samples.fold_cache:
        samples = samples.with_fold_cache(replace(samples.fold_cache, problem_index=finding_index))
    return samples if len(known_rows) == len(samples) else samples[known_rows]


def _compute_log_odds(member: Calibrated, samples: Samples) -> Floats:
    return np.diff(member.compute_logits(samples, warn=False))[:, 0]


def _compute_component_score(member: Calibrated, samples: Samples, component: str) -> Floats:
    return member.compute_component_scores(samples)[component][:, 1]


def assign_multilabel_folds(labels: TargetArray, groups: Indices, n_folds: int, seed: int) -> Indices:
    """Return each sample's fold index, balancing the sample count and the minority class of each column of `labels`."""
    is_present, is_absent = labels == 1, labels == 0
    is_minority = np.where(is_present.sum(axis=0) <= is_absent.sum(axis=0), is_present, is_absent)
    return assign_folds(np.c_[is_minority, np.ones(len(labels), dtype=bool)], groups, n_folds, seed)


def _validate_binary_labels(y: ArrayLike) -> NDArray[np.int8]:
    labels = np.nan_to_num(np.asarray(y, dtype=np.float32), nan=-1)
    if labels.ndim != 2 or not np.isin(labels, (-1, 0, 1)).all():
        raise InputError(
            "`y` must be a 2-D array with one column per finding, and the values 1 (present), 0 (absent), and -1 or "
            f"NaN (unknown). Got shape {labels.shape} and the values {format_truncated_list(np.unique(labels))}."
        )
    return np.asfortranarray(labels, dtype=np.int8)
