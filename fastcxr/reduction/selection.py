"""Feature selection."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from fastcxr import kernels
from fastcxr._utils.registration import register_estimator, register_reducer
from fastcxr._utils.validation import validate_int
from fastcxr.base import encode_classes

_MIN_REDUNDANCY = 0.001
_BLOCK_COLUMNS = 512


class Selector(SelectorMixin, BaseEstimator):
    """Base class of feature selectors. `selected_` holds the column indices in order of selection."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select the features, and set `selected_`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self
        """
        matrix, classes = validate_data(self, X, encode_classes(y)[1], dtype=[np.float64, np.float32])
        self.selected_ = np.array(self._select_features(matrix, classes), dtype=np.intp)
        return self

    def _select_features(self, X: NDArray[Any], classes: NDArray[np.intp]) -> list[int]:
        raise NotImplementedError

    def _get_support_mask(self) -> NDArray[np.bool_]:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.selected_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


@register_estimator(
    fitted_attributes=("selected_",),
    description="selection of {n_features} features by minimum redundancy and maximum relevance",
    references=("mrmr",),
)
class MRMR(Selector):
    """Feature selection by minimum redundancy and maximum relevance.

    Each step selects the feature with the highest ratio of its ANOVA F statistic to its mean absolute correlation with
    the features already selected. Constant features are never selected.

    Parameters
    ----------
    n_features : int
        The number of features to select.
    n_jobs : int, optional
        The number of threads. Defaults to all CPUs available to this process.

    Returns
    -------
    ndarray of shape (n_samples, n_features)
        From `transform`.

    Notes
    -----
    Departures from the references: this is their quotient form for continuous features; mutual information is not
    offered.

    References
    ----------
    .. [1] Ding C, Peng H. Minimum redundancy feature selection from microarray gene expression data. J Bioinform Comput
       Biol 2005;3:185-205.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 60, random_state=0)
    >>> fastcxr.MRMR(5).fit_transform(X, y).shape
    (40, 5)
    """

    def __init__(self, n_features: int = 50, *, n_jobs: int | None = None) -> None:
        self.n_features = n_features
        self.n_jobs = n_jobs

    def _select_features(self, X: NDArray[Any], classes: NDArray[np.intp]) -> list[int]:
        # Each feature becomes a centred unit-norm row, so its correlations with all others are one projection.
        normalized, explained = np.empty(X.shape[::-1], dtype=X.dtype), np.empty(X.shape[1])
        contrasts = np.eye(classes.max() + 1)[classes] / np.sqrt(np.bincount(classes))
        for start in range(0, X.shape[1], _BLOCK_COLUMNS):
            columns = slice(start, start + _BLOCK_COLUMNS)
            block = np.subtract(X[:, columns], X[0, columns], dtype=np.float64)
            block -= block.mean(axis=0)
            block /= np.maximum(np.sqrt(np.einsum("ij,ij->j", block, block)), 1e-300)
            normalized[columns], explained[columns] = block.T, np.square(contrasts.T @ block).sum(axis=0)
        relevance = explained / np.maximum(1 - explained, 1e-15)  # F, up to a factor common to all features
        n_selected = min(validate_int(self.n_features, "n_features"), max(1, int(np.count_nonzero(relevance))))
        selected, redundancy = [int(relevance.argmax())], np.zeros(len(relevance))
        while len(selected) < n_selected:
            relevance[selected[-1]] = -1
            correlations = kernels.project(normalized, normalized[selected[-1:]], n_threads=self.n_jobs)[:, 0]
            redundancy += np.maximum(np.abs(correlations), _MIN_REDUNDANCY)
            # A duplicate of the selected features adds no information, whatever its relevance.
            is_duplicate = redundancy >= len(selected) * (1 - 1e-6)
            selected.append(int((relevance / np.where(is_duplicate, 1e300, redundancy)).argmax()))
        return selected


register_reducer("mrmr", MRMR())
