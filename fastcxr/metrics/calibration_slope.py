"""The calibration slope: the coefficient of the predicted log-odds in a logistic regression of the labels."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

_MIN_PROBABILITY = 1e-15
_MAX_ITERATIONS = 50


def fit_calibration_slope(
    is_positive: NDArray[np.bool_], probabilities: NDArray[np.float64]
) -> tuple[float, NDArray[np.float64]]:
    """Return the slope, and its derivative with respect to each row's weight.

    The slope is NaN if a class is missing or the probabilities separate the classes, since it is then not finite.
    """
    undefined = np.nan, np.zeros(len(probabilities))
    log_odds = logit(np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
    positives, negatives = log_odds[is_positive], log_odds[~is_positive]
    if not (positives.min(initial=np.inf) < negatives.max(initial=-np.inf)):
        return undefined
    if not (negatives.min() < positives.max()):
        return undefined
    scale = log_odds.std()
    design = np.stack([np.ones(len(log_odds)), (log_odds - log_odds.mean()) / scale])

    def compute_loss(coefficients: NDArray[np.float64]) -> float:
        linear = coefficients @ design
        return float(np.logaddexp(0, np.where(is_positive, -linear, linear)).sum())

    coefficients = np.array([logit(is_positive.mean()), 0.0])
    loss = compute_loss(coefficients)
    for _ in range(_MAX_ITERATIONS):  # Newton's method, whose per-row steps are also the derivatives
        fitted = expit(coefficients @ design)
        hessian = (design * (fitted * (1 - fitted))) @ design.T
        row_steps = np.linalg.pinv(hessian) @ design * (is_positive - fitted)
        step = row_steps.sum(axis=1)
        if np.abs(step).max() < 1e-8:
            return float(coefficients[1] / scale), row_steps[1] / scale
        while (new_loss := compute_loss(coefficients + step)) > loss * (1 + 1e-12):
            step /= 2
        coefficients, loss = coefficients + step, new_loss
    return undefined
