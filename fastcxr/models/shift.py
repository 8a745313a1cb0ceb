"""Tests whether a batch of images comes from the same distribution as a model's reference images.

Each feature vector is reduced to a sketch of a few block sums. The reference is summarised by the sketches' covariance
and by the mean direction of each cohort (class, finding, source). A batch is shifted if its mean direction is
farther from every mixture of the cohorts than sampling error explains, so a change in prevalence alone is no shift.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls
from scipy.special import fdtrc

from fastcxr._utils.typing import FeatureMatrix, Flags, Floats, Indices
from fastcxr.models.types import FloatArray

MIN_REFERENCE_PATIENTS = 10  # with fewer, a summary would describe individuals
MIN_COHORT_PATIENTS = 5  # likewise for a cohort's mean
SIGNIFICANCE_LEVEL = 0.02  # below the documented 5 %, because the null distribution is approximate
_UNKNOWN_PATIENTS_DESIGN_EFFECT = 3.0  # without patient IDs, this many images count as one independent sample
_BLOCK_COUNT = 16
_SKETCH_LENGTH = 4 * _BLOCK_COUNT
_MAX_STANDARD_SCORE = 4.0  # clipping keeps a few outliers from dominating the covariance
_TOLERATED_VARIANCE = 0.0025  # a displacement of 0.05 standard deviations is ignored, however large the samples
_MIN_SIGNAL_TO_NOISE = 0.25
_FOLD_COUNT = 10
_MAX_PAIRED_ROWS = 300
_SKETCH_BATCH_VALUES = 2**22


@dataclass(frozen=True)
class FeatureSummary:
    """Aggregate statistics of the reference images' sketches. They contain no per-image values."""

    center: Floats
    scale: Floats
    whitening: NDArray[np.float32]  # of standard scores
    cohort_means: Floats  # of directions; the first cohort is all images
    cohort_errors: Floats  # the covariance of those means, in units of one image's variance
    degrees_of_freedom: float  # of the squared length of a large batch's mean residual
    patient_count: int

    def compute_directions(self, sketches: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the whitened unit vector of each row of `sketches`, which is the input of `detect_shift`."""
        return _compute_directions(_standardize_sketches(sketches, self.center, self.scale), self.whitening).astype(
            np.float32
        )


@dataclass(frozen=True)
class ShiftResult:
    """The result of `detect_shift` for one batch of images."""

    detected: bool
    p_value: float
    distance: float  # to the nearest mixture of cohorts, from 0 to 2; a single image lies at about 1
    image_count: int


def compute_sketches(features: FeatureMatrix) -> NDArray[np.float32]:
    """Return the sketch of each row of `features`, which may be on disk. It does not depend on any other row."""
    row_count, feature_count = features.shape
    if feature_count <= _SKETCH_LENGTH:
        return np.array(features[:], dtype=np.float32)
    bounds = np.arange(_BLOCK_COUNT + 1) * feature_count // _BLOCK_COUNT
    signs, step = _get_signs(feature_count), max(1, _SKETCH_BATCH_VALUES // feature_count)
    sketches = np.empty((row_count, _BLOCK_COUNT, 4), dtype=np.float32)
    for first_row in range(0, row_count, step):
        batch = np.asarray(features[first_row : first_row + step], dtype=np.float32)
        for index, (start, stop) in enumerate(pairwise(bounds)):
            block, sums = batch[:, start:stop], sketches[first_row : first_row + step, index]
            # The three power sums measure sharpness, noise and contrast. The signed sum measures the spatial layout.
            sums[:, 0] = np.einsum("ij->i", block)
            sums[:, 1] = np.sqrt(np.einsum("ij,ij->i", block, block))
            sums[:, 2] = np.einsum("ij->i", np.sqrt(np.abs(block)))
            sums[:, 3] = np.einsum("ij,j->i", block, signs[start:stop])
    return sketches.reshape(row_count, _SKETCH_LENGTH)


@lru_cache(maxsize=4)
def _get_signs(feature_count: int) -> NDArray[np.float32]:
    """Return `feature_count` fixed pseudo-random signs.

    Saved summaries depend on these values. NumPy guarantees that RandomState's stream never changes.
    """
    return np.where(np.random.RandomState(0).random_sample(feature_count) < 0.5, -1, 1).astype(np.float32)


def summarize_sketches(
    sketches: NDArray[np.float32], groups: Indices, cohorts: Flags, has_patients: bool = True
) -> FeatureSummary | None:
    """Return the summary of `sketches`, or None if `groups` has fewer than MIN_REFERENCE_PATIENTS distinct values.

    `cohorts` has one row mask per cohort. `has_patients` tells whether `groups` reflect patient IDs.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    patient_count = len(np.unique(groups))
    if patient_count < MIN_REFERENCE_PATIENTS:
        return None
    center, deviation = sketches.mean(axis=0, dtype=np.float64), sketches.std(axis=0, dtype=np.float64)
    scale = np.where(deviation > 1e-6 * np.abs(center), deviation, np.inf)
    if np.isinf(scale).all():
        return None
    masks = [np.ones(len(groups), dtype=bool)]
    masks += [mask for mask in cohorts if len(np.unique(groups[mask])) >= MIN_COHORT_PATIENTS]
    group_weights = np.array([np.bincount(groups, mask) / mask.sum() for mask in masks])
    directions, mean_squared_cosine = _cross_validate_directions(sketches, scale, groups)
    cohort_means = np.array([directions[mask].mean(axis=0) for mask in masks])
    cohort_errors = group_weights @ group_weights.T  # if each group's rows were identical
    cohort_errors *= _estimate_mean_variance(directions, groups, has_patients) / cohort_errors[0, 0]
    # That average correlation must not leave any cohort's error below that of independent rows.
    shortfalls = [max(0, 1 / mask.sum() - error) for mask, error in zip(masks, np.diag(cohort_errors), strict=True)]
    cohort_means, cohort_errors = _shrink_cohort_means(cohort_means, cohort_errors + np.diag(shortfalls))
    return FeatureSummary(
        center=center,
        scale=scale,
        whitening=_compute_whitening(_standardize_sketches(sketches, center, scale), patient_count).astype(np.float32),
        cohort_means=cohort_means,
        cohort_errors=cohort_errors,
        degrees_of_freedom=float(np.clip(1 / max(mean_squared_cosine, 1e-12), 1, len(center))),
        patient_count=patient_count,
    )


def _shrink_cohort_means(means: Floats, errors: Floats) -> tuple[Floats, Floats]:
    """Shrink each cohort's mean towards the overall one, by empirical Bayes. Return the means and their covariance.

    Otherwise the sampling error of one rare cohort would mask most shifts.
    """
    deviations, deviation_errors = means - means[0], errors - errors[0] - errors[:, :1] + errors[0, 0]
    noise = np.maximum(np.diag(deviation_errors), 1e-12)
    signal = np.maximum(np.square(deviations).sum(axis=1) - noise, 0) + _MIN_SIGNAL_TO_NOISE * noise
    weights = signal / (signal + noise)
    shrunk_means = means[0] + weights[:, None] * deviations
    shrunk_errors = errors[0, 0] + np.sqrt(np.outer(weights, weights)) * deviation_errors
    return shrunk_means, shrunk_errors


def _standardize_sketches(sketches: NDArray[np.float32], center: Floats, scale: Floats) -> Floats:
    return np.asarray(np.clip((sketches - center) / scale, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE))


def _compute_directions(scores: Floats, whitening: FloatArray) -> Floats:
    """Return whitened `scores` at unit length: spatial signs, whose variance is bounded even with outliers."""
    whitened = scores @ whitening
    return np.asarray(whitened / (np.linalg.norm(whitened, axis=1, keepdims=True) + 1e-12))


def _compute_whitening(scores: Floats, patient_count: int) -> Floats:
    """Return the inverse square root of a regularised covariance.

    With few patients, the covariance's span would reveal their sketches, so only its diagonal is used.
    """
    dimension = scores.shape[1]
    if patient_count < 2 * MIN_REFERENCE_PATIENTS:
        return np.eye(dimension)
    ridge = 0.001 + 0.02 * (dimension / patient_count) ** 2
    covariance = scores.T @ scores / len(scores) + ridge * np.eye(dimension)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return np.asarray(eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T)


def _cross_validate_directions(sketches: NDArray[np.float32], scale: Floats, groups: Indices) -> tuple[Floats, float]:
    """Return each row's direction under a fit without its group, and the mean squared cosine between groups."""
    directions, products = np.empty(sketches.shape), []
    patient_count = groups.max() + 1
    folds = groups % min(_FOLD_COUNT, patient_count // 3)
    for fold in range(folds.max() + 1):
        is_test = folds == fold
        training = sketches[~is_test].astype(np.float64)
        center, fold_scale = training.mean(axis=0), np.maximum(training.std(axis=0), 1e-3 * scale)
        whitening = _compute_whitening(_standardize_sketches(training, center, fold_scale), patient_count)
        directions[is_test] = _compute_directions(
            _standardize_sketches(sketches[is_test], center, fold_scale), whitening
        )
        rows = np.flatnonzero(is_test)
        rows = rows[np.unique(groups[rows], return_index=True)[1][:_MAX_PAIRED_ROWS]]
        products.append((directions[rows] @ directions[rows].T)[np.triu_indices(len(rows), 1)])
    return directions, float(np.square(np.concatenate(products)).mean())


def detect_shift(
    summary: FeatureSummary, directions: NDArray[np.float32], groups: Indices, has_patients: bool = True
) -> ShiftResult:
    """Test a batch, given its rows from `summary.compute_directions`. Rows of equal `groups` may be correlated."""
    offsets = summary.cohort_means - directions.mean(axis=0, dtype=np.float64)
    batch_variance = min(1.0, _estimate_mean_variance(directions, groups, has_patients))
    mixtures = _list_mixtures(offsets)
    squared_distances = np.square(mixtures @ offsets).sum(axis=1)
    reference_variances = np.einsum("ij,jk,ik->i", mixtures, summary.cohort_errors, mixtures)
    statistic = (squared_distances / (batch_variance + reference_variances + _TOLERATED_VARIANCE)).min()
    # Satterthwaite's approximation. The reference's size limits how well the null distribution is known.
    p_value = float(fdtrc(summary.degrees_of_freedom, 4 * summary.patient_count, statistic))
    return ShiftResult(p_value < SIGNIFICANCE_LEVEL, p_value, float(np.sqrt(squared_distances.min())), len(directions))


def _estimate_mean_variance(directions: FloatArray, groups: Indices, has_patients: bool) -> float:
    """Return the cluster-robust variance of the mean of unit `directions`, at least that of independent rows."""
    groups = np.unique(groups, return_inverse=True)[1]
    group_sums = np.zeros((groups.max() + 1, directions.shape[1]), dtype=directions.dtype)
    np.add.at(group_sums, groups, directions)
    design_effect = 1 if has_patients else _UNKNOWN_PATIENTS_DESIGN_EFFECT
    return design_effect * max(float(np.einsum("ij,ij->", group_sums, group_sums)), len(groups)) / len(groups) ** 2


def _list_mixtures(offsets: Floats) -> Floats:
    """Return cohort weights to test: the mixture nearest to the batch, and steps from it to each single cohort."""
    cohort_count = len(offsets)
    # Non-negative least squares with an added row of ones solves the problem on the simplex, up to scale.
    weights = nnls(np.r_[offsets.T, np.ones((1, cohort_count))], np.r_[np.zeros(offsets.shape[1]), 1.0])[0]
    steps = np.linspace(0, 1, 11)[:, None, None]
    return np.asarray((1 - steps) * weights / weights.sum() + steps * np.eye(cohort_count)).reshape(-1, cohort_count)
