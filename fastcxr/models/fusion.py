"""Late fusion of several feature types."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.validation import check_is_fitted, validate_data

from fastcxr._utils.memory import check_memory
from fastcxr._utils.registration import register_classifier, register_estimator
from fastcxr._utils.typing import Floats, MatrixLike
from fastcxr._utils.validation import validate_positive_float
from fastcxr.base import DecisionFunctionClassifier, encode_classes
from fastcxr.exceptions import ParameterError
from fastcxr.models.types import FloatArray


@register_estimator(
    fitted_attributes=("samples_", "weights_"),
    description="the mean of one kernel ridge classifier for each feature type",
    references=("ridge",),
)
class LateFusion(DecisionFunctionClassifier):
    """Averages the scores of class-balanced kernel ridge classifiers, one for each block of columns.

    Each feature type thus has equal weight, whatever its number of columns. The model stores the training samples.

    Parameters
    ----------
    blocks : sequence of int, optional
        The number of columns in each block; by default, there is one block. `make_recipe` sets it.
    ridge : float
        The regularisation strength of each classifier.
    width : float
        A block's kernel is exp(-squared distance / (width * its total variance)).

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the classes. `decision_function` returns the underlying scores.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.LateFusion(blocks=(4, 6)).fit(X, y).predict(X).shape
    (40,)
    """

    def __init__(self, blocks: Sequence[int] | None = None, *, ridge: float = 0.3, width: float = 4.0) -> None:
        self.blocks = blocks
        self.ridge = ridge
        self.width = width

    def fit(self, X: MatrixLike, y: ArrayLike) -> Self:
        """Fit one kernel ridge classifier on each block of the columns of `X`.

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
        features, classes = validate_data(self, X, classes, dtype=[np.float64, np.float32])
        n_samples, n_features = features.shape
        if self.blocks is not None and sum(self.blocks) != n_features:
            raise ParameterError(
                f"The sum of blocks={tuple(self.blocks)} must equal the number of features, {n_features:,}."
            )
        check_memory(24 * n_samples**2, f"Late fusion of {n_samples:,} images", "Use fewer images.")
        self.samples_ = features.copy()
        class_counts = np.bincount(classes)
        n_classes = len(class_counts)
        penalties = validate_positive_float(self.ridge, "ridge") * n_classes * class_counts[classes] / n_samples
        targets = 2 * np.eye(n_classes)[classes] - 1
        self.weights_ = np.array(
            [solve(kernel + np.diag(penalties), targets, assume_a="pos") for kernel in self._compute_kernels(features)]
        )
        return self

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
        kernels = self._compute_kernels(validate_data(self, X, dtype=[np.float64, np.float32], reset=False))
        scores = np.mean([kernel @ weights for kernel, weights in zip(kernels, self.weights_, strict=True)], axis=0)
        return scores[:, 1] if len(self.classes_) == 2 else scores

    def _compute_kernels(self, X: FloatArray) -> Iterator[Floats]:
        """Yield each block's RBF kernel between `X` and `samples_`, plus 1, which acts as an intercept."""
        boundaries = np.cumsum(self.blocks)[:-1] if self.blocks is not None else 1
        blocks, training_blocks = np.split(X, boundaries, axis=1), np.split(self.samples_, boundaries, axis=1)
        for block, training_block in zip(blocks, training_blocks, strict=True):
            total_variance = training_block.var(axis=0, dtype=np.float64).sum() or 1
            bandwidth = validate_positive_float(self.width, "width") * total_variance
            yield rbf_kernel(block.astype(np.float64), training_block.astype(np.float64), gamma=1 / bandwidth) + 1


register_classifier("late-fusion", LateFusion())
