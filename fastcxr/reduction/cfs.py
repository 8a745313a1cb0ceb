"""Correlation-based feature selection (Hall 1999)."""

import heapq
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from fastcxr._utils.registration import register_estimator, register_reducer
from fastcxr._utils.typing import Floats
from fastcxr._utils.validation import validate_int
from fastcxr.reduction.selection import Selector


@register_estimator(
    fitted_attributes=("selected_",),
    description="correlation-based feature selection",
    references=("cfs",),
)
class CFS(Selector):
    """Select the feature subset with high correlation to the class and low correlation between its features.

    A subset's merit is the sum of its features' symmetric uncertainties with the class, divided by the square root of
    the sum over all its feature pairs. Features are discretised by Fayyad and Irani's MDL criterion, and the search is
    forward best-first. If no feature meets the criterion, the one with the highest information gain is selected.

    Parameters
    ----------
    patience : int
        Number of expansions without improvement before the search stops.

    Returns
    -------
    ndarray of shape (n_samples, n_selected)
        From `transform`.

    Notes
    -----
    Departures from the references: it follows Weka's definition, and was not compared with Weka's output.

    References
    ----------
    .. [1] Hall MA. Correlation-based feature selection for machine learning. PhD thesis, University of Waikato, 1999.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 60, random_state=0)
    >>> fastcxr.CFS().fit_transform(X, y).shape[1] < 60
    True
    """

    def __init__(self, patience: int = 5) -> None:
        self.patience = patience

    def _select_features(self, X: NDArray[Any], classes: NDArray[np.intp]) -> list[int]:
        indicators = np.eye(classes.max() + 1)[classes]
        cut_points, gains = zip(*(_find_cut_points(column, indicators) for column in X.T), strict=True)
        candidates = np.flatnonzero(list(map(len, cut_points)))
        if not len(candidates):
            return [int(np.argmax(gains))]
        codes = np.array([np.searchsorted(cut_points[column], X[:, column]) for column in candidates])
        relevance, pair_uncertainties = compute_symmetric_uncertainty(codes, classes), {}
        best: tuple[float, tuple[int, ...]] = (0.0, ())
        # A heap of (negative merit, subset, sum of symmetric uncertainties over the subset's pairs).
        frontier: list[tuple[float, tuple[int, ...], float]] = [(0.0, (), 0.0)]
        seen, n_stale_expansions, patience = set(), 0, validate_int(self.patience, "patience")
        while frontier and n_stale_expansions < patience:
            _, subset, redundancy = heapq.heappop(frontier)
            for feature in subset:
                if feature not in pair_uncertainties:
                    pair_uncertainties[feature] = compute_symmetric_uncertainty(codes, codes[feature])
            redundancies = (
                redundancy + 1 + 2 * sum((pair_uncertainties[feature] for feature in subset), np.zeros(len(codes)))
            )
            merits = (relevance[list(subset)].sum() + relevance) / np.sqrt(redundancies)
            merits[list(subset)] = -1
            n_stale_expansions += 1
            for new_feature in np.argsort(-merits)[: min(2 * patience, len(codes) - len(subset))].tolist():
                if (subset_key := frozenset((*subset, new_feature))) not in seen:
                    seen.add(subset_key)
                    heapq.heappush(frontier, (-merits[new_feature], (*subset, new_feature), redundancies[new_feature]))
                    if merits[new_feature] > best[0] + 1e-5:
                        best, n_stale_expansions = (merits[new_feature], (*subset, new_feature)), 0
        return candidates[list(best[1])].tolist()


def _compute_entropy(counts: NDArray[Any]) -> Floats:
    """Return the entropy of `counts` along the last axis, in bits."""
    total = counts.sum(axis=-1)
    return (np.log(total) - xlogy(counts, counts).sum(axis=-1) / total) / np.log(2)


def compute_symmetric_uncertainty(codes: NDArray[np.intp], other: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return 2 I(A; B) / (H(A) + H(B)) between each row of `codes` and `other`."""
    shape = (len(codes), codes.max() + 1, other.max() + 1)
    flat_indices = (np.arange(len(codes))[:, None] * shape[1] + codes) * shape[2] + other
    joint = np.bincount(flat_indices.ravel(), minlength=np.prod(shape)).reshape(shape)
    marginal_entropy_sum = _compute_entropy(joint.sum(axis=2)) + _compute_entropy(joint.sum(axis=1))
    return 2 - 2 * _compute_entropy(joint.reshape(len(codes), -1)) / marginal_entropy_sum


def _find_cut_points(values: NDArray[Any], indicators: NDArray[np.float64]) -> tuple[list[float], float]:
    """Return the cut points that meet the MDL criterion, and the information gain of the best first split."""
    order = np.argsort(values)
    values = values[order]
    cumulative_counts = np.r_[np.zeros((1, indicators.shape[1])), indicators[order].cumsum(axis=0)]
    cut_points, gains, intervals = [], [], [(0, len(values))]
    while intervals:
        start, stop = intervals.pop()
        split_indices = start + 1 + np.flatnonzero(values[start + 1 : stop] > values[start : stop - 1])
        if not len(split_indices):
            continue
        n, total_counts = stop - start, cumulative_counts[stop] - cumulative_counts[start]
        left = cumulative_counts[split_indices] - cumulative_counts[start]
        right = cumulative_counts[stop] - cumulative_counts[split_indices]
        conditional_entropy = (
            (split_indices - start) * _compute_entropy(left) + (stop - split_indices) * _compute_entropy(right)
        ) / n
        best_split = conditional_entropy.argmin()
        gains.append(_compute_entropy(total_counts) - conditional_entropy[best_split])
        code_lengths = [
            np.count_nonzero(counts) * _compute_entropy(counts)
            for counts in (total_counts, left[best_split], right[best_split])
        ]
        cost = (
            np.log2(n - 1)
            + np.log2(3.0 ** np.count_nonzero(total_counts) - 2)
            - code_lengths[0]
            + code_lengths[1]
            + code_lengths[2]
        )
        if gains[-1] > cost / n + 1e-12:
            cut_points.append(float(values[split_indices[best_split] - 1]))
            intervals += [(start, split_indices[best_split]), (split_indices[best_split], stop)]
    return sorted(cut_points), gains[0] if gains else 0.0


register_reducer("cfs", CFS())
