"""Small neural classifiers: a multilayer perceptron, and an autoencoder-based anomaly detector."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.utils.validation import check_is_fitted, validate_data

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.registration import register_classifier, register_estimator
from fastcxr._utils.typing import Floats, Indices, MatrixLike
from fastcxr._utils.validation import validate_int, validate_positive_float
from fastcxr.base import DecisionFunctionClassifier, encode_classes, limit_blas_threads
from fastcxr.exceptions import ParameterError
from fastcxr.models.classifiers import ProbabilisticClassifier
from fastcxr.models.types import FloatArray, RandomStateLike
from fastcxr.reduction.autoencoder import SparseAutoencoder


@register_estimator(
    fitted_attributes=("weights_", "biases_"),
    description="a neural network with {n_units} hidden units",
)
class Network(ProbabilisticClassifier):
    """scikit-learn's MLPClassifier with one layer of tanh units, fitted by L-BFGS and stored as NumPy arrays.

    Parameters
    ----------
    n_units : int
        The number of hidden units.
    penalty : float
        Weight decay. MLPClassifier's `alpha` is `penalty * n_samples * sqrt(n_features)`, so that the
        effect is independent of the size of the dataset.
    steps : int
        The maximum number of L-BFGS iterations.
    random_state : int, RandomState or None
        The seed for the initial weights.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the classes. `predict_proba` returns their probabilities.

    Notes
    -----
    Departures from the references: it minimises cross-entropy by L-BFGS with weight decay. The paper minimises
    squared error by Levenberg-Marquardt, with early stopping.

    References
    ----------
    .. [1] Gayathri JL, Abraham B, Sujarani MS, Nair MS. A computer-aided diagnosis system for the classification of
       COVID-19 and non-COVID-19 pneumonia on chest X-ray images by integrating CNN with sparse autoencoder and feed
       forward neural network. Comput Biol Med 2022;141:105134.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.Network().fit(X, y).predict(X).shape
    (40,)
    """

    def __init__(
        self, n_units: int = 10, *, penalty: float = 0.015, steps: int = 200, random_state: RandomStateLike = 0
    ) -> None:
        self.n_units = n_units
        self.penalty = penalty
        self.steps = steps
        self.random_state = random_state

    def _fit_encoded(self, X: FloatArray, classes: Indices) -> None:
        alpha = validate_positive_float(self.penalty, "penalty", allow_zero=True) * len(X) * X.shape[1] ** 0.5
        parameters = {"alpha": alpha, "max_iter": validate_int(self.steps, "steps"), "random_state": self.random_state}
        network = MLPClassifier((validate_int(self.n_units, "n_units"),), "tanh", solver="lbfgs", **parameters)
        with warnings.catch_warnings(), limit_blas_threads(1):
            warnings.simplefilter("ignore", ConvergenceWarning)  # the iteration limit is part of the method
            network.fit(X.astype(np.float64), classes)
        self.weights_, self.biases_ = network.coefs_, network.intercepts_

    def _compute_probabilities(self, X: FloatArray) -> Floats:
        return softmax(self._compute_logits(X), axis=1)

    def decision_function(self, X: MatrixLike) -> Floats:
        """Return one logit per class for each sample of `X` or, with two classes, the logit of the second.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or (n_samples,) for two classes
        """
        check_is_fitted(self)
        scores = self._compute_logits(validate_data(self, X, reset=False))
        return scores[:, 1] if len(self.classes_) == 2 else scores

    def _compute_logits(self, X: FloatArray) -> Floats:
        scores = np.tanh(X @ self.weights_[0] + self.biases_[0]) @ self.weights_[1] + self.biases_[1]
        return np.c_[np.zeros(len(X)), scores] if scores.shape[1] == 1 else scores


@register_estimator(
    fitted_attributes=("autoencoder_", "threshold_"),
    description="the reconstruction error of an autoencoder of {n_hidden} units, trained on negative images alone",
)
class Anomaly(DecisionFunctionClassifier):
    """An anomaly detector: an autoencoder fitted on the negative class, whose reconstruction error is the score.

    Parameters
    ----------
    positive : label
        The class that is excluded from the autoencoder's training set. The `positive` parameter of `train` sets it.
    n_hidden, epochs, random_state, n_jobs
        As for `SparseAutoencoder`.
    quantile : float
        `predict` returns `positive` for errors above this quantile of a held-out 20% of the negative samples.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the classes. `decision_function` returns the underlying scores.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.Anomaly(1, n_hidden=4).fit(X, y).predict(X).shape
    (40,)
    """

    def __init__(
        self,
        positive: object = None,
        *,
        n_hidden: int = 64,
        epochs: int = 100,
        quantile: float = 0.95,
        random_state: RandomStateLike = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.positive = positive
        self.n_hidden = n_hidden
        self.epochs = epochs
        self.quantile = quantile
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: MatrixLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the autoencoder on 80% of the negative `groups`, and the threshold on the other 20%.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The class labels.
        groups : array-like of shape (n_samples,), optional
            Patient IDs, or other groups that the split keeps together.

        Returns
        -------
        self
        """
        self.classes_, classes = encode_classes(y)
        features, classes = validate_data(self, X, classes, dtype=[np.float64, np.float32])
        if len(self.classes_) != 2 or self.positive not in self.classes_.tolist():
            raise ParameterError(
                f"An anomaly detector requires 2 classes, one of which is the positive class, but there are "
                f"{len(self.classes_)} and the positive class is {self.positive!r}. Set {format_parameter('positive')}."
            )
        validate_positive_float(self.quantile, "quantile", max_value=1, allow_zero=True)
        negative_rows = np.flatnonzero(self.classes_[classes] != self.positive)
        negative_groups = negative_rows if groups is None else np.asarray(groups)[negative_rows]
        group_indices = np.unique(negative_groups, return_inverse=True)[1]
        is_held_out = group_indices % 5 == 4
        self.autoencoder_ = SparseAutoencoder(
            self.n_hidden, epochs=self.epochs, random_state=self.random_state, n_jobs=self.n_jobs
        )
        self.autoencoder_.fit(features[negative_rows[~is_held_out]])
        threshold_rows = negative_rows[is_held_out] if is_held_out.any() else negative_rows
        self.threshold_ = float(np.quantile(self._compute_log_errors(features[threshold_rows]), self.quantile))
        return self

    def decision_function(self, X: MatrixLike) -> Floats:
        """Return the log reconstruction error of `X` minus `threshold_`, negated if `positive` is the first class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        check_is_fitted(self)
        features = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        margins = self._compute_log_errors(features) - self.threshold_
        return margins if self.classes_[1] == self.positive else -margins

    def _compute_log_errors(self, X: FloatArray) -> Floats:
        return np.log(self.autoencoder_.reconstruction_error(X).astype(np.float64) + 1e-12)


register_classifier("network", Network(), standardize=True)
register_classifier("anomaly", Anomaly())
