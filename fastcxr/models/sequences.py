"""Classifiers of image sequences. Each row of `X` is the concatenated features of one patient's images."""

import warnings

import numpy as np
import sklearn
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.utils import Tags

from fastcxr._utils.registration import register_estimator
from fastcxr._utils.typing import Floats, Indices
from fastcxr._utils.validation import validate_positive_float
from fastcxr.base import make_generator
from fastcxr.exceptions import InputError
from fastcxr.model_selection.folds import assign_folds
from fastcxr.models.classifiers import ProbabilisticClassifier
from fastcxr.models.types import FloatArray, RandomStateLike
from fastcxr.reduction.selection import MRMR

_C_CANDIDATES = (0.3, 1.0, 3.0)
_INNER_FOLD_COUNT = 3


class BinaryClassifier(ProbabilisticClassifier):
    """Base class of the class-balanced binary classifiers. Without signal, they predict 0.5 in every fold."""

    def _fit_encoded(self, X: FloatArray, classes: Indices) -> None:
        if classes.max() > 1:
            raise InputError("Only binary classification is supported. Choose a positive class.")
        self._fit_binary(X.astype(np.float64), classes)

    def _compute_probabilities(self, X: FloatArray) -> Floats:
        return expit(np.outer(self._compute_log_odds(X.astype(np.float64)), [-1, 1]))

    def _fit_binary(self, X: Floats, classes: Indices) -> None:
        raise NotImplementedError

    def _compute_log_odds(self, X: Floats) -> Floats:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


@register_estimator(fitted_attributes=("C_", "selected_", "mean_", "scale_", "coef_", "intercept_"))
class SparseSignature(BinaryClassifier):
    """Feature selection by mRMR, followed by logistic regression with a LASSO or elastic-net penalty.

    Parameters
    ----------
    n_features : int
        The number of features that mRMR selects. They are standardised.
    l1_ratio : float in [0, 1]
        1 is the LASSO.
    C : float, optional
        Inverse strength of the penalty. By default it is selected on three inner folds, each with its own mRMR.
    random_state : int, RandomState or None
        The seed for the inner folds and the solver.

    Attributes
    ----------
    selected_, coef_ : ndarray
        The indices of the columns with a non-zero weight, and their weights per standard deviation.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the classes. `predict_proba` returns their probabilities.

    Notes
    -----
    Departures from the references: the features are first selected by mRMR.

    References
    ----------
    .. [1] Zou H, Hastie T. Regularization and variable selection via the elastic net. J R Stat Soc B 2005;67:301-320.
    .. [2] Ding C, Peng H. Minimum redundancy feature selection from microarray gene expression data. J Bioinform Comput
       Biol 2005;3:185-205.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.SparseSignature(n_features=3).fit(X, y).predict(X).shape
    (40,)
    """

    def __init__(
        self, n_features: int = 10, *, l1_ratio: float = 1.0, C: float | None = None, random_state: RandomStateLike = 0
    ) -> None:
        self.n_features = n_features
        self.l1_ratio = l1_ratio
        self.C = C
        self.random_state = random_state

    def _fit_binary(self, X: Floats, classes: Indices) -> None:
        self.C_ = self._select_regularization(X, classes) if self.C is None else validate_positive_float(self.C, "C")
        columns = MRMR(self.n_features).fit(X, classes).selected_
        mean, scale = X[:, columns].mean(axis=0), X[:, columns].std(axis=0) + 1e-300
        l1_ratio = validate_positive_float(self.l1_ratio, "l1_ratio", max_value=1, allow_zero=True)
        model = LogisticRegression(C=self.C_, l1_ratio=l1_ratio, solver="saga", class_weight="balanced", max_iter=2000)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # 2,000 epochs on ten features are enough in practice
            model.set_params(random_state=self.random_state).fit((X[:, columns] - mean) / scale, classes)
        is_nonzero = model.coef_[0] != 0
        self.selected_ = columns[is_nonzero]
        self.mean_ = mean[is_nonzero]
        self.scale_ = scale[is_nonzero]
        self.coef_ = model.coef_[0, is_nonzero]
        self.intercept_ = float(model.intercept_[0]) if is_nonzero.any() else 0.0

    def _compute_log_odds(self, X: Floats) -> Floats:
        return (X[:, self.selected_] - self.mean_) / self.scale_ @ self.coef_ + self.intercept_

    def _select_regularization(self, X: Floats, classes: Indices) -> float:
        """Return the candidate `C` with the lowest class-balanced log-loss on the inner folds."""
        class_counts = np.bincount(classes)
        if class_counts.min() < _INNER_FOLD_COUNT:
            return 1.0
        folds = assign_folds(classes, np.arange(len(X)), _INNER_FOLD_COUNT, make_generator(self.random_state))
        losses = np.zeros(len(_C_CANDIDATES))
        for index, C in enumerate(_C_CANDIDATES):
            for fold in range(_INNER_FOLD_COUNT):
                is_test = folds == fold
                model = sklearn.clone(self).set_params(C=C).fit(X[~is_test], classes[~is_test])
                log_odds, y_test = model._compute_log_odds(X[is_test]), classes[is_test]
                losses[index] += (np.logaddexp(0, log_odds * (1 - 2 * y_test)) / class_counts[y_test]).sum()
        return _C_CANDIDATES[losses.argmin()]
