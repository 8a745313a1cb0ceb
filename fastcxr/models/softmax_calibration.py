"""Fits the softmax that maps classifier scores and covariates to probabilities."""

import numpy as np
from scipy.optimize import minimize

from fastcxr._utils.typing import Floats, Indices
from fastcxr.models.calibrator import compute_score_scale

_MIN_SLOPE = 0.02  # in log-odds per standard deviation: it preserves the ranking, and barely changes a probability


def fit_softmax(scores: Floats, classes: Indices, covariates: Floats) -> tuple[float, Floats, Floats]:
    """Return the slope of `scores`, the intercepts and the weights of `covariates` that minimise cross-entropy."""
    n_samples, n_classes = scores.shape
    score_means, score_std = compute_score_scale(scores)
    # The layout is (classes, samples), since sums over a few long rows are much faster than over many short ones.
    standardized = np.ascontiguousarray(((scores - score_means) / score_std).T)
    smoothing = 1 / (np.bincount(classes)[classes] + 2)  # Platt's smoothed targets
    targets = np.where(classes == np.arange(n_classes)[:, None], 1 - smoothing, smoothing / (n_classes - 1))
    design = np.r_[np.ones((1, n_samples)), covariates.T]
    # A standard normal prior on each log odds ratio, and none on the intercepts.
    penalties = np.r_[0, np.full(covariates.shape[1], 2 / n_samples)][:, None]

    def compute_moments(probabilities: Floats) -> Floats:
        score_moment = np.einsum("ij,ij->", probabilities, standardized)
        design_moments = np.einsum("in,jn->ij", design, probabilities).ravel()
        return np.r_[score_moment, design_moments] / n_samples

    target_moments = compute_moments(targets)

    def compute_loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
        coefficients = weights[1:].reshape(-1, n_classes)
        logits = weights[0] * standardized
        logits += np.einsum("ij,in->jn", coefficients, design) if len(design) > 1 else coefficients.T
        max_logits = logits.max(axis=0)
        logits -= max_logits
        probabilities = np.exp(logits, out=logits)
        normalizers = probabilities.sum(axis=0)
        probabilities /= normalizers
        cross_entropy = (max_logits + np.log(normalizers)).mean() - weights @ target_moments
        loss = cross_entropy + (penalties * coefficients**2).sum() / 2
        gradient = compute_moments(probabilities) - target_moments + np.r_[0, (penalties * coefficients).ravel()]
        return loss, gradient

    log_priors = np.log(targets.mean(axis=1))
    initial_weights = np.r_[0, log_priors - log_priors.mean(), np.zeros(covariates.shape[1] * n_classes)]
    bounds = [(_MIN_SLOPE / 2, None)] + [(None, None)] * (len(initial_weights) - 1)
    options = {"ftol": 1e-14, "gtol": 1e-9}
    solution = minimize(
        compute_loss_and_gradient, initial_weights, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
    slope, coefficients = float(solution[0] / score_std), solution[1:].reshape(-1, n_classes)
    return slope, coefficients[0] - slope * score_means, coefficients[1:]
