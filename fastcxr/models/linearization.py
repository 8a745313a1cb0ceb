"""Finds weights `w` with `score(x) - score(baseline) = w @ (x - baseline)`, for the score of a fitted head.

The fitted coefficients give the few directions of feature space on which the score depends. The head itself is then
differentiated along those, so signs, calibration and covariates need no code here. For a linear score, `w` is its
weight vector. For any other, it is the mean gradient along the line from `baseline` to `x`: the integrated gradients
of Sundararajan, Taly and Yan (2017).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectorMixin
from sklearn.preprocessing import StandardScaler

from fastcxr._utils.typing import Floats
from fastcxr.models.classifiers import SubspaceDiscriminant
from fastcxr.models.networks import Network
from fastcxr.models.svm import SVM
from fastcxr.reduction.dcv import DCV
from fastcxr.reduction.projections import Projection

_PATH_POINT_COUNT = 16
_RELATIVE_STEP = 1e-4  # of the finite differences
_MAX_RELATIVE_ERROR = 0.1  # of the integral, relative to the variation of the score along the path
# A subspace is usable within either limit. Each path point evaluates one feature row per direction.
_MAX_DIRECTION_COUNT = 128
_MAX_SUBSPACE_VALUES = 2**20


class Subspace(NamedTuple):
    """The score is a function of `directions @ x`. `is_linear` is true if the class scores are linear in `x`."""

    directions: Floats
    is_linear: bool


def find_sensitive_subspace(steps: Sequence[object], gains: Floats) -> Subspace | None:
    """Return the subspace on which the fitted `steps` depend, or None if it is too large or they are not smooth.

    The input of the first step is the feature vector multiplied by `gains`. The last step is the predictor.
    """
    *transformers, predictor = steps
    subspace = _get_predictor_subspace(predictor)
    is_smooth = subspace is not None or hasattr(predictor, "decision_function")
    directions, is_linear = subspace or (None, False)  # None stands for every direction
    for transformer in reversed(transformers):
        directions, is_linear_step = _pull_back_directions(transformer, directions)
        is_linear = is_linear and is_linear_step

    direction_count = len(gains if directions is None else directions)
    if direction_count > _MAX_DIRECTION_COUNT and direction_count * len(gains) > _MAX_SUBSPACE_VALUES:
        return None
    if not is_smooth and direction_count > 1:  # along one direction, even a step function has an exact secant
        return None
    return Subspace(np.diag(gains) if directions is None else directions * gains, is_linear)


def _get_predictor_subspace(predictor: object) -> Subspace | None:
    """Return the subspace of a classifier or regressor, or None if it may depend on every direction."""
    if isinstance(predictor, SVM):
        return Subspace(predictor.vectors_ / predictor.scale_, True) if predictor.kernel.lower() == "linear" else None
    if isinstance(predictor, Network):
        return Subspace(predictor.weights_[0].T, False)
    if (coefficients := getattr(predictor, "coef_", None)) is None:
        return None
    directions = np.reshape(coefficients, (-1, np.shape(coefficients)[-1]))
    return Subspace(directions, not isinstance(predictor, SubspaceDiscriminant))


def _pull_back_directions(transformer: object, directions: Floats | None) -> tuple[Floats | None, bool]:
    """Return the input directions of `transformer` that determine its output `directions`, and whether it is linear."""
    if isinstance(transformer, StandardScaler):
        is_scaled = directions is not None and transformer.scale_ is not None
        return directions / transformer.scale_ if is_scaled else directions, True
    if isinstance(transformer, SelectorMixin):
        support = transformer.get_support()
        selected_directions = np.eye(support.sum()) if directions is None else directions
        input_directions = np.zeros((len(selected_directions), len(support)))
        input_directions[:, support] = selected_directions
        return input_directions, True
    if isinstance(transformer, DCV):
        matrix = transformer.components_
    elif isinstance(transformer, Projection) and transformer.samples_ is None:
        matrix = transformer.coefficients_.T
    elif isinstance(transformer, PCA):
        matrix = transformer.components_ / (
            np.sqrt(transformer.explained_variance_)[:, None] if transformer.whiten else 1
        )
    else:
        return None, False
    return matrix if directions is None else directions @ matrix, True


def linearize_score(
    compute_scores: Callable[[Floats], Floats], features: Floats, baseline: Floats, subspace: Subspace
) -> Floats | None:
    """Return the weights between `baseline` and `features`, or None if the gradients do not add up to the difference.

    `compute_scores` returns one score per row of a feature matrix.
    """
    # Work in units of each column's magnitude, so that one step size suits columns of any scale.
    scale = np.abs(features) + np.abs(baseline)
    scale[scale == 0] = 1
    basis = orth((subspace.directions * scale).T).T
    offsets = np.r_[np.zeros((1, len(scale))), _RELATIVE_STEP * basis * scale]

    deviation = features - baseline
    path = baseline + (np.arange(_PATH_POINT_COUNT)[:, None] + 0.5) / _PATH_POINT_COUNT * deviation
    batch_count = min(_PATH_POINT_COUNT, 1 + _PATH_POINT_COUNT * offsets.size // _MAX_SUBSPACE_VALUES)
    batches = ((points[:, None] + offsets).reshape(-1, len(scale)) for points in np.array_split(path, batch_count))
    scores = np.concatenate([compute_scores(batch) for batch in batches]).reshape(_PATH_POINT_COUNT, -1)
    slopes = (scores[:, 1:] - scores[:, :1]).mean(axis=0) / _RELATIVE_STEP

    baseline_score, image_score = compute_scores(np.stack([baseline, features]))
    coordinates = basis @ (deviation / scale)
    error = image_score - baseline_score - slopes @ coordinates
    variation = np.abs(np.diff(np.r_[baseline_score, scores[:, 0], image_score])).sum()
    if len(basis) > 1 and abs(error) > _MAX_RELATIVE_ERROR * variation + 1e-6:
        return None
    # The smallest change of the slopes that makes the sum exact.
    slopes += error * coordinates / (coordinates @ coordinates or 1)
    return np.asarray(slopes @ basis / scale)
