"""Kernel DCV, and scikit-learn's projections stored as arrays that can be saved in model files."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.decomposition import PCA, KernelPCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from fastcxr._utils.memory import check_memory
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.registration import register_estimator, register_reducer
from fastcxr._utils.validation import validate_choice, validate_int, validate_positive_float
from fastcxr.base import encode_classes
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.linalg.scatter import solve_from_gram


class _KernelMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Base class of transformers that compute `k(X - mean_) @ coefficients_ + offset_`.

    `k` is the kernel with `samples_`, or the identity if `samples_` is None.
    """

    def transform(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the projection of each sample of `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_components)
        """
        check_is_fitted(self)
        centred = validate_data(self, X, dtype=np.float64, reset=False) - self.mean_
        mapped = centred if self.samples_ is None else self._compute_kernel(centred)
        return mapped @ self.coefficients_ + self.offset_

    def _fit_kernel(self, X: NDArray[np.float64], gamma: float | None) -> NDArray[np.float64]:
        """Set `mean_`, `samples_` and `gamma_` from `X`, and return its kernel matrix."""
        check_memory(32 * len(X) ** 2, f"The kernel matrix of {len(X):,} samples", "Use fewer images.")
        self.mean_ = X.mean(axis=0)
        centred = X - self.mean_
        self.samples_: NDArray[np.float64] | None = centred
        self.gamma_ = 1 / (X.var(axis=0).sum() or 1) if gamma is None else validate_positive_float(gamma, "gamma")
        return self._compute_kernel(centred)

    def _compute_kernel(self, X: NDArray[np.float64]) -> NDArray[np.float64]:
        kernel = validate_choice(getattr(self, "kernel", "rbf"), "kernel", ("rbf", "poly", "linear"))
        kernel_params = {"gamma": self.gamma_, "degree": getattr(self, "degree", 2), "coef0": 1}
        return pairwise_kernels(X, self.samples_, kernel, filter_params=True, **kernel_params)

    @property
    def _n_features_out(self) -> int:
        return int(self.coefficients_.shape[1])


@register_estimator(
    fitted_attributes=("mean_", "samples_", "gamma_", "coefficients_", "offset_", "n_removed_"),
    description="discriminative common vectors on a kernel ({kernel}, α = {alpha})",
    references=("dcv",),
)
class KernelDCV(_KernelMap):
    """DCV in the feature space of a kernel. The model holds the training samples.

    Parameters
    ----------
    alpha : float in [0, 1]
        As for `DCV`.
    kernel : {"rbf", "poly", "linear"}
        `exp(-gamma |x - z|^2)`, `(1 + gamma x . z)^degree` or `x . z`, on centred features.
    gamma : float, optional
        By default, one over the total variance of the features.
    degree : int
        The degree of the "poly" kernel.

    Returns
    -------
    ndarray of shape (n_samples, n_classes - 1)
        From `transform`.

    Notes
    -----
    Departures from the references: it leaves a share, `alpha`, of the within-class variance, where the paper leaves
    none.

    References
    ----------
    .. [1] Cevikalp H, Neamtu M, Wilkes M. Discriminative common vector method with kernels. IEEE Trans Neural Netw
       2006;17:1550-1565.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 60, random_state=0)
    >>> fastcxr.KernelDCV().fit_transform(X, y).shape
    (40, 1)
    """

    def __init__(
        self, alpha: float = 0.08, *, kernel: str = "rbf", gamma: float | None = None, degree: int = 2
    ) -> None:
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the discriminant directions.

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
        matrix, classes = validate_data(self, X, classes, dtype=np.float64)
        alpha = validate_positive_float(self.alpha, "alpha", max_value=1, allow_zero=True)
        self.coefficients_, self.n_removed_ = solve_from_gram(self._fit_kernel(matrix, self.gamma), classes, alpha)
        self.offset_ = 0.0
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


@register_estimator(
    fitted_attributes=("mean_", "samples_", "gamma_", "coefficients_", "offset_"),
    description="a projection ({method})",
    references=("scikit-learn",),
)
class Projection(_KernelMap):
    """scikit-learn's PCA, KernelPCA (with an RBF kernel) or LinearDiscriminantAnalysis, stored as NumPy arrays.

    Parameters
    ----------
    method : {"pca", "kernel-pca", "lda"}
        The scikit-learn estimator that is fitted.
    n_components : int or float, optional
        For "pca", a count or a fraction of the variance; 0.95 by default. For "kernel-pca", 50 by default. It is
        limited to the maximum that the data supports.
    gamma : float, optional
        As for `KernelDCV`.

    Returns
    -------
    ndarray of shape (n_samples, n_components)
        From `transform`.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 60, random_state=0)
    >>> fastcxr.Projection("pca", n_components=3).fit_transform(X, y).shape
    (40, 3)
    """

    def __init__(self, method: str = "pca", *, n_components: float | None = None, gamma: float | None = None) -> None:
        self.method = method
        self.n_components = n_components
        self.gamma = gamma

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Fit the projection.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,), optional
            The class labels, which "lda" requires.

        Returns
        -------
        self
        """
        matrix = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        method = validate_choice(self.method, "method", ("pca", "kernel-pca", "lda"))
        n_components = self._resolve_component_count(method, *matrix.shape)
        self.samples_, self.offset_ = None, np.zeros(())
        if method == "pca":
            self._fit_pca(matrix, n_components or 0.95)
        elif method == "lda":
            self._fit_lda(matrix, *encode_classes(y), n_components or np.inf)
        else:
            self._fit_kernel_pca(matrix, n_components or 50)
        return self

    def _resolve_component_count(self, method: str, n_samples: int, n_features: int) -> float | None:
        """Return `n_components`, validated and limited to the maximum that the input shape supports."""
        if self.n_components is None:
            return None
        if method == "pca" and isinstance(self.n_components, float):
            if not 0 < self.n_components < 1:
                raise ParameterError(
                    f"n_components must be an integer or a fraction between 0 and 1, got {self.n_components!r}."
                )
            return self.n_components
        max_count = n_samples if method == "kernel-pca" else min(n_samples, n_features)
        return min(validate_int(self.n_components, "n_components"), max_count)

    def _fit_pca(self, X: NDArray[np.float64], n_components: float) -> None:
        pca = PCA(n_components, svd_solver="full" if len(X) < 10 * X.shape[1] else "covariance_eigh").fit(X)
        self.mean_, self.coefficients_ = pca.mean_, pca.components_.T

    def _fit_lda(
        self, X: NDArray[np.float64], labels: NDArray[Any], classes: NDArray[np.intp], n_components: float
    ) -> None:
        if not any(np.ptp(X[classes == index], axis=0).any() for index in range(len(labels))):
            raise InputError(
                "LDA requires within-class variance, but the samples of each class are identical. Add images, or "
                f"choose another {format_parameter('reducer')}."
            )
        lda = LinearDiscriminantAnalysis().fit(X, classes)
        self.mean_ = lda.xbar_
        self.coefficients_ = lda.scalings_[:, : min(n_components, len(labels) - 1)]

    def _fit_kernel_pca(self, X: NDArray[np.float64], n_components: float) -> None:
        gram = self._fit_kernel(X, self.gamma)
        pca = KernelPCA(n_components, kernel="precomputed", eigen_solver="dense", remove_zero_eig=True).fit(gram)
        if not len(pca.eigenvalues_):
            raise InputError(
                f"Kernel PCA requires distinct samples, but all {len(X):,} are identical. Check the images."
            )
        axes = pca.eigenvectors_ / np.sqrt(pca.eigenvalues_)
        # The coefficients and offset include the centring in the kernel's feature space.
        self.coefficients_ = axes - axes.mean(axis=0)
        self.offset_ = -gram.mean(axis=0) @ self.coefficients_


register_reducer("kernel-dcv", KernelDCV())
register_reducer("pca", Projection("pca"))
register_reducer("kernel-pca", Projection("kernel-pca"))
register_reducer("lda", Projection("lda"))
