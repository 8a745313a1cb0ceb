"""A small gated recurrent network over a patient's sequence of images."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from fastcxr._utils.registration import register_estimator
from fastcxr._utils.typing import Floats, Indices
from fastcxr._utils.validation import validate_int, validate_positive_float
from fastcxr.base import make_generator
from fastcxr.exceptions import ParameterError
from fastcxr.models.sequences import BinaryClassifier
from fastcxr.models.types import RandomStateLike
from fastcxr.reduction.selection import MRMR


@register_estimator(fitted_attributes=("selected_", "mean_", "scale_", "weights_"))
class GRU(BinaryClassifier):
    """A gated recurrent unit that classifies a sequence of images from its last hidden state.

    Each row of `X` is the concatenated features of `n_films` images. Cohorts are small, so mRMR first selects a few
    features, which are then taken from every image.

    Parameters
    ----------
    n_films : int
        The number of images in each sequence.
    n_features : int
        The number of features that mRMR selects.
    n_units : int
        The size of the hidden state.
    penalty : float
        Weight decay, as the precision of a normal prior on each weight.
    random_state : int, RandomState or None
        The seed for the initial weights.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the classes. `predict_proba` returns their probabilities.

    Notes
    -----
    Departures from the references: it is small, for studies of few patients: it uses a few selected features, with a
    strong penalty.

    References
    ----------
    .. [1] Cho K, van Merriënboer B, Gulcehre C, et al. Learning phrase representations using RNN encoder-decoder for
       statistical machine translation. Proc EMNLP 2014.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.GRU(n_films=2, n_features=3).fit(X, y).predict(X).shape
    (40,)
    """

    def __init__(
        self,
        n_films: int = 1,  # released name
        *,
        n_features: int = 6,
        n_units: int = 4,
        penalty: float = 0.3,
        random_state: RandomStateLike = 0,
    ) -> None:
        self.n_films = n_films  # released name
        self.n_features = n_features
        self.n_units = n_units
        self.penalty = penalty
        self.random_state = random_state

    def _fit_binary(self, X: Floats, classes: Indices) -> None:
        features_per_image, remainder = divmod(X.shape[1], validate_int(self.n_films, "n_films"))
        if remainder:
            raise ParameterError(
                f"The number of features, {X.shape[1]:,}, is not a multiple of n_films={self.n_films}. "
                "Set n_films to the number of images in each row."
            )
        self.selected_ = np.unique(MRMR(self.n_features).fit(X, classes).selected_ % features_per_image)
        sequences = X.reshape(len(X), self.n_films, features_per_image)[..., self.selected_]
        self.mean_, self.scale_ = sequences.mean(axis=(0, 1)), sequences.std(axis=(0, 1)) + 1e-12
        n_units = validate_int(self.n_units, "n_units")
        weight_count = 3 * n_units * (len(self.selected_) + 1 + n_units) + n_units + 1
        initial_weights = make_generator(self.random_state).normal(0, 0.3, weight_count)
        penalty = validate_positive_float(self.penalty, "penalty", allow_zero=True)
        arguments = (self._prepare_inputs(X), classes, n_units, penalty)
        self.weights_ = minimize(
            compute_loss_and_gradient, initial_weights, arguments, "L-BFGS-B", jac=True, options={"maxiter": 100}
        ).x

    def _compute_log_odds(self, X: Floats) -> Floats:
        log_odds, _, _ = _run_forward_pass(self.weights_, self._prepare_inputs(X), self.n_units)
        return log_odds

    def _prepare_inputs(self, X: Floats) -> Floats:
        """Return the standardised, selected features of `X` and a bias column, as (images, patients, inputs)."""
        sequences = (X.reshape(len(X), self.n_films, -1)[..., self.selected_] - self.mean_) / self.scale_
        return np.pad(sequences, ((0, 0), (0, 0), (0, 1)), constant_values=1).transpose(1, 0, 2)


class _StepActivations(NamedTuple):
    """The activations of one time step that back-propagation needs."""

    inputs: Floats
    previous_state: Floats
    update: Floats
    reset: Floats
    candidate: Floats
    recurrent_candidate: Floats  # the previous state's contribution to the candidate, before the reset gate


def _split_weights(weights: Floats, n_units: int) -> tuple[Floats, Floats, Floats]:
    """Return views of the input, recurrent and output weights in the flat vector `weights`.

    The columns of the first two are those of the update gate, the reset gate and the candidate state.
    """
    gate_weights = weights[: -n_units - 1].reshape(-1, 3 * n_units)
    return gate_weights[:-n_units], gate_weights[-n_units:], weights[-n_units - 1 :]


def _run_forward_pass(weights: Floats, inputs: Floats, n_units: int) -> tuple[Floats, Floats, list[_StepActivations]]:
    """Return the log-odds, the last hidden state and the activations of each time step of `inputs`."""
    input_weights, recurrent_weights, output_weights = _split_weights(weights, n_units)
    state, steps = np.zeros((inputs.shape[1], n_units)), []
    for step_inputs in inputs:
        input_update, input_reset, input_candidate = np.split(step_inputs @ input_weights, 3, axis=1)
        recurrent_update, recurrent_reset, recurrent_candidate = np.split(state @ recurrent_weights, 3, axis=1)
        update, reset = expit(input_update + recurrent_update), expit(input_reset + recurrent_reset)
        candidate = np.tanh(input_candidate + reset * recurrent_candidate)
        steps.append(_StepActivations(step_inputs, state, update, reset, candidate, recurrent_candidate))
        state = state + update * (candidate - state)
    return state @ output_weights[:-1] + output_weights[-1], state, steps


def compute_loss_and_gradient(
    weights: Floats, inputs: Floats, classes: Indices, n_units: int, penalty: float
) -> tuple[float, Floats]:
    """Return the class-balanced log-loss with weight decay, and its gradient by back-propagation through time."""
    log_odds, last_state, steps = _run_forward_pass(weights, inputs, n_units)
    sample_weights = len(classes) / 2 / np.bincount(classes)[classes]
    loss = sample_weights @ np.logaddexp(0, log_odds * (1 - 2 * classes)) + penalty / 2 * weights @ weights

    _, recurrent_weights, output_weights = _split_weights(weights, n_units)
    gradient = penalty * weights
    input_gradient, recurrent_gradient, output_gradient = _split_weights(gradient, n_units)
    output_delta = sample_weights * (expit(log_odds) - classes)
    output_gradient += np.r_[output_delta @ last_state, output_delta.sum()]
    state_delta = np.outer(output_delta, output_weights[:-1])
    for step_inputs, state, update, reset, candidate, recurrent_candidate in reversed(steps):
        candidate_delta = state_delta * update * (1 - candidate**2)
        update_delta = state_delta * (candidate - state) * update * (1 - update)
        reset_delta = candidate_delta * recurrent_candidate * reset * (1 - reset)
        input_gradient += step_inputs.T @ np.hstack([update_delta, reset_delta, candidate_delta])
        recurrent_delta = np.hstack([update_delta, reset_delta, candidate_delta * reset])
        recurrent_gradient += state.T @ recurrent_delta
        state_delta = state_delta * (1 - update) + recurrent_delta @ recurrent_weights.T
    return float(loss), gradient
