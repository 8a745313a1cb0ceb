"""Support vector machines with one continuous score per class."""

import warnings
from itertools import combinations
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.validation import check_is_fitted, validate_data

from fastcxr._utils.registration import register_classifier, register_estimator
from fastcxr._utils.typing import Floats, Indices, MatrixLike
from fastcxr._utils.validation import validate_choice, validate_int, validate_positive_float
from fastcxr.base import DecisionFunctionClassifier, encode_classes
from fastcxr.exceptions import InputError, ParameterError

_MAX_GRAM_SAMPLES = 5000  # for a precomputed kernel matrix
_MAX_LINEAR_LIBSVM_SAMPLES = 2500  # with more samples and no precomputed kernel, a linear SVM uses liblinear
# Limits on the largest standard deviation of a feature:
_MAX_WELL_SCALED_STD = 10  # up to this, features are never standardised
_MAX_UNSCALED_STD = 1000  # above this, they always are
_TRIAL_ITERATIONS = 10**6  # between those limits, they are standardised unless the solver converges within this
_MAX_ITERATIONS = 10**8


@register_estimator(
    fitted_attributes=("mean_", "scale_", "vectors_", "vector_classes_", "weights_", "intercept_"),
    description="a support vector machine ({kernel} kernel, C = {C})",
    references=("svm", "scikit-learn"),
)
class SVM(DecisionFunctionClassifier):
    """scikit-learn's SVC on centred features, stored as NumPy arrays.

    A class's score is its minimum margin against any other class. Unlike SVC's count of votes, that is continuous, so
    it can be ranked and calibrated.

    Features are standardised first if one has a standard deviation above 1,000, as raw radiomics do, or if one above
    10 prevents the solver from converging. Both limits are in units of `width`.

    Parameters
    ----------
    kernel : {"linear", "rbf", "poly"}
        The kernel function, as defined under `width`.
    C : float
        Cost of a margin violation.
    width : float, optional
        Features are divided by `width * sqrt(n_features)`. The kernels are then `x . z`, `exp(-|x - z|^2)` and
        (1 + x . z)^degree. The default is 1, except that the linear kernel does not rescale the features.
    degree : int
        The degree of the "poly" kernel.
    class_weight : "balanced" or None
        "balanced" gives each class the same total weight.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the classes. `decision_function` returns the underlying scores.

    Notes
    -----
    Departures from the references: a class's score is its minimum margin against any other class, not a count of votes.

    References
    ----------
    .. [1] Cortes C, Vapnik V. Support-vector networks. Mach Learn 1995;20:273-297.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.SVM("rbf").fit(X, y).predict(X).shape
    (40,)
    """

    def __init__(
        self,
        kernel: str = "linear",
        *,
        C: float = 1.0,
        width: float | None = None,
        degree: int = 3,
        class_weight: str | dict[int, float] | None = None,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.width = width
        self.degree = degree
        self.class_weight = class_weight

    def fit(self, X: MatrixLike, y: ArrayLike) -> Self:
        """Fit one binary SVM for each pair of the classes in `y`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self
        """
        self.classes_, classes = encode_classes(y)
        features, classes = validate_data(self, X, classes, dtype=np.float64)
        kernel = validate_choice(self.kernel, "kernel", ("linear", "rbf", "poly"))
        self._validate_solver_parameters()
        self.mean_, self.scale_ = features.mean(axis=0), 1.0
        width = validate_positive_float(1 if self.width is None else self.width, "width")
        max_std = features.std(axis=0).max() / width
        if max_std > _MAX_WELL_SCALED_STD:
            if max_std <= _MAX_UNSCALED_STD and self._fit_pairs(features, classes, kernel, _TRIAL_ITERATIONS):
                return self
            self.scale_ = StandardScaler().fit(features).scale_
        if not self._fit_pairs(features, classes, kernel, _MAX_ITERATIONS):
            raise InputError(
                f"The SVM did not converge in {_MAX_ITERATIONS:,} iterations with C={self.C:g}. Use a lower C."
            )
        return self

    def _validate_solver_parameters(self) -> None:
        if np.inf != self.C:  # a hard margin
            validate_positive_float(self.C, "C")
        validate_int(self.degree, "degree", min_value=0)
        if isinstance(self.class_weight, dict):
            for class_index, weight in self.class_weight.items():
                validate_int(class_index, "a key of class_weight", min_value=0, max_value=len(self.classes_) - 1)
                validate_positive_float(weight, "a value of class_weight", allow_zero=True)
        elif self.class_weight not in (None, "balanced"):
            raise ParameterError(f"The parameter class_weight must be 'balanced' or None, not {self.class_weight!r}.")

    def _fit_pairs(self, X: Floats, classes: Indices, kernel: str, max_iter: int) -> bool:
        """Fit an SVM to each pair of classes, and return whether all converged within `max_iter` iterations."""
        X = self._scale_features(X)
        # With many features, one matrix product is faster than libsvm's kernel evaluations, one per pair of samples.
        gram = self._compute_kernel(X, X) if X.shape[1] > 32 and len(X) <= _MAX_GRAM_SAMPLES else None
        pairs = list(combinations(range(len(self.classes_)), 2))
        # `weights[i, j]` is the dual coefficient of sample i in the SVM of its class against class j.
        weights, self.intercept_ = np.zeros((len(X), len(self.classes_))), np.zeros(len(pairs))
        normal_vectors = {}
        for pair_index, pair in enumerate(pairs):
            rows = np.flatnonzero(np.isin(classes, pair))
            if kernel == "linear" and gram is None and len(rows) > _MAX_LINEAR_LIBSVM_SAMPLES:
                normal_vectors[pair_index], self.intercept_[pair_index] = self._fit_liblinear(X[rows], classes[rows])
                continue
            svc = SVC(C=self.C, class_weight=self.class_weight, gamma=1, degree=self.degree, coef0=1, max_iter=max_iter)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                if gram is None:
                    svc.set_params(kernel=kernel).fit(X[rows], classes[rows])
                else:
                    svc.set_params(kernel="precomputed").fit(gram[np.ix_(rows, rows)], classes[rows])
            if svc.fit_status_:
                return False
            support_rows = rows[svc.support_]
            opposite_classes = sum(pair) - classes[support_rows]
            weights[support_rows, opposite_classes] = svc.dual_coef_[0]
            self.intercept_[pair_index] = svc.intercept_[0]

        is_support = weights.any(axis=1)
        self.vectors_ = X[is_support]
        self.weights_: Floats | None = weights[is_support]
        self.vector_classes_: Indices | None = classes[is_support]
        is_primal_smaller = len(pairs) * X.shape[1] <= self.vectors_.size + self.weights_.size
        if kernel == "linear" and (normal_vectors or is_primal_smaller):
            self.vectors_ = self._sum_by_pair(self.vectors_.T).T  # one vector per pair replaces the support vectors
            self.weights_ = self.vector_classes_ = None
            for pair_index, normal_vector in normal_vectors.items():
                self.vectors_[pair_index] = normal_vector
        return True

    def _sum_by_pair(self, values: Floats) -> Floats:
        """Return, for each pair of classes, the weighted sum of the columns of `values`, one per support vector."""
        if self.weights_ is None:
            return values
        if self.vector_classes_ is None:  # `weights_` has shape (vectors, pairs)
            return values @ self.weights_
        class_masks = [self.vector_classes_ == class_index for class_index in range(len(self.classes_))]
        sums = np.stack([values[:, mask] @ self.weights_[mask] for mask in class_masks], axis=1)
        first, second = np.triu_indices(len(class_masks), 1)
        return sums[:, first, second] + sums[:, second, first]

    def decision_function(self, X: MatrixLike) -> Floats:
        """Return one score per class for each sample of `X` or, with two classes, the score of the second.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or (n_samples,) for two classes
        """
        check_is_fitted(self)
        features = self._scale_features(validate_data(self, X, dtype=np.float64, reset=False))
        margins = self._sum_by_pair(self._compute_kernel(features, self.vectors_)) + self.intercept_
        if len(self.classes_) == 2:
            return margins[:, 0]
        scores = np.full((len(features), len(self.classes_)), np.inf)
        for margin, (first, second) in zip(margins.T, combinations(range(len(self.classes_)), 2), strict=True):
            scores[:, first] = np.minimum(scores[:, first], -margin)
            scores[:, second] = np.minimum(scores[:, second], margin)
        return scores

    def _fit_liblinear(self, X: Floats, classes: Indices) -> tuple[Floats, float]:
        """Return the weights and intercept that minimise the hinge loss, in time linear in `len(X)`."""
        svc = LinearSVC(
            C=self.C, loss="hinge", class_weight=self.class_weight, tol=1e-2, max_iter=100_000, random_state=0
        )
        svc.fit(X, classes)
        return svc.coef_[0], svc.intercept_[0]

    def _scale_features(self, X: Floats) -> Floats:
        scale = self.scale_
        if self.width is not None or self.kernel.lower() != "linear":
            scale = scale * (self.width or 1) * np.sqrt(X.shape[1])
        return (X - self.mean_) / scale

    def _compute_kernel(self, first: Floats, second: Floats) -> Floats:
        return pairwise_kernels(
            first, second, self.kernel.lower(), filter_params=True, gamma=1, degree=self.degree, coef0=1
        )


# Without class weights, ignoring a rare class minimizes the hinge loss, and the scores are then noise.
register_classifier("svm", SVM("linear", class_weight="balanced"))
register_classifier("linear-svm", SVM("linear", width=1.0, class_weight="balanced"), standardize=True)
register_classifier("cubic-svm", SVM("poly", class_weight="balanced"), standardize=True)
register_classifier("fine-gaussian-svm", SVM("rbf", width=0.25, class_weight="balanced"), standardize=True)
register_classifier("medium-gaussian-svm", SVM("rbf", width=1.0, class_weight="balanced"), standardize=True)
register_classifier("coarse-gaussian-svm", SVM("rbf", width=4.0, class_weight="balanced"), standardize=True)
