"""Refits a fitted calibrator's slope, intercepts and thresholds on a few local samples."""

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit, log_softmax, softmax

from fastcxr._utils.typing import Floats, Indices
from fastcxr.linalg.samples import ModelInput
from fastcxr.models.calibration import Calibrated
from fastcxr.models.regression import CalibratedScore
from fastcxr.models.thresholds import ThresholdRule

# The gain multiplies the model's fitted slope. Its prior is normal, with mean 1 and standard deviation 0.35.
_GAIN_PRECISION = 1 / 0.35**2
_MIN_GAIN = 0.05  # a positive gain preserves the ranking
_PREVALENCE_PRIOR_COUNT = 20  # the weight of the training prevalence, in images


def recalibrate_classes(
    head: Calibrated, logits: Floats, classes: Indices, rule: ThresholdRule, positive_index: int
) -> None:
    """Refit `head` in place, given its `logits` for samples of every class. `rule` applies to two classes."""
    class_count, mean_logits = logits.shape[1], logits.mean(axis=0)
    centered = logits - mean_logits
    smoothing = 1 / (np.bincount(classes)[classes, None] + 2)  # Platt's targets
    targets = np.where(classes[:, None] == np.arange(class_count), 1 - smoothing, smoothing / (class_count - 1))

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        gain = parameters[0]
        log_probabilities = log_softmax(gain * centered + parameters[1:], axis=1)
        errors = np.exp(log_probabilities) - targets
        loss = _GAIN_PRECISION * (gain - 1) ** 2 / 2 - (targets * log_probabilities).sum()
        return loss, np.r_[(errors * centered).sum() + _GAIN_PRECISION * (gain - 1), errors.sum(axis=0)]

    bounds = [(_MIN_GAIN, None)] + [(None, None)] * class_count
    solution = minimize(
        compute_loss_and_gradient, np.r_[1.0, np.zeros(class_count)], jac=True, method="L-BFGS-B", bounds=bounds
    ).x
    gain, offsets = float(solution[0]), solution[1:] - solution[0] * mean_logits
    head.slope_, head.intercepts_ = gain * head.slope_, gain * head.intercepts_ + offsets
    if head.clinical:
        head.clinical_weights_ = gain * head.clinical_weights_
    probabilities = softmax(gain * logits + offsets, axis=1)
    head.thresholds_ = probabilities.mean(axis=0)
    if class_count == 2:
        threshold = rule.fit_threshold(probabilities[:, positive_index], classes == positive_index)
        head.set_positive_threshold(threshold, positive_index)


def recalibrate_rare_finding(
    member: Calibrated, logits: Floats, labels: Indices, training_prevalence: float, specificity: float | None
) -> None:
    """Refit the intercept of `member`, so that the mean probability equals the estimated prevalence.

    `labels` is -1 where unknown. The threshold is refitted only for a `specificity`, which needs no positive samples.
    """
    positive_count, known_count = (labels == 1).sum(), (labels >= 0).sum()
    prior_positives = _PREVALENCE_PRIOR_COUNT * np.clip(training_prevalence, 1e-4, 1 - 1e-4)
    prevalence = (positive_count + prior_positives) / (known_count + _PREVALENCE_PRIOR_COUNT)
    log_odds = logits[:, 1] - logits[:, 0]
    limit = np.abs(log_odds).max() + 40
    offset = brentq(lambda value: expit(log_odds + value).mean() - prevalence, -limit, limit)
    member.intercepts_ = member.intercepts_ + np.array([0, offset])
    if specificity is not None:
        probabilities = expit(log_odds + offset)[labels >= 0]
        threshold = ThresholdRule(specificity=specificity).fit_threshold(probabilities, labels[labels >= 0] == 1)
        member.set_positive_threshold(threshold)


def recalibrate_score(head: CalibratedScore, X: ModelInput, y_true: Floats) -> None:
    """Refit `head` in place, by least squares with the same prior on the gain."""
    y_pred = head.predict_unbounded(X)
    centered, targets = y_pred - y_pred.mean(), y_true - y_true.mean()
    penalty = _GAIN_PRECISION * np.var(targets - centered) + 1e-12
    gain = max(_MIN_GAIN, float((centered @ targets + penalty) / (centered @ centered + penalty)))
    head.slope_, head.clinical_weights_ = gain * head.slope_, gain * head.clinical_weights_
    head.intercept_ = gain * (head.intercept_ - y_pred.mean()) + y_true.mean()
    head.mean_ = float(y_true.mean())
    head.limits_ = min(head.limits_[0], float(y_true.min())), max(head.limits_[1], float(y_true.max()))
