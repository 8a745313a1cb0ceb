"""A sparse autoencoder with one hidden layer."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted

from fastcxr._utils.memory import check_memory
from fastcxr._utils.registration import register_estimator, register_reducer
from fastcxr._utils.typing import MatrixLike
from fastcxr._utils.validation import validate_int, validate_positive_float
from fastcxr.base import Role, limit_blas_threads, make_generator, to_device, validate_rows
from fastcxr.kernels.device import DeviceArray, is_on_gpu, to_host, to_same_device, use_device, use_input_device
from fastcxr.kernels.internal import check_finite_gpu_rows, convert_to_gpu_matrix
from fastcxr.linalg.lbfgs import minimize_lbfgs

_FLOAT_DTYPES = [np.float64, np.float32]
_BLOCK_VALUES = 2**15  # block size of elementwise operations, which fits in the CPU cache


@register_estimator(
    fitted_attributes=("minimum_", "range_", "encoder_", "decoder_", "loss_curve_"),
    description="a sparse autoencoder of {n_hidden} units",
    references=("autoencoder",),
)
class SparseAutoencoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Encode features as the logistic hidden units of a sparse autoencoder.

    The input is scaled to [0, 1] by its training range. The loss is (mean squared distance + weight_decay * squared
    weights + sparsity_weight * sum of KL(sparsity, each unit's mean activation)) / n_features, minimised by full-batch
    L-BFGS.

    Parameters
    ----------
    n_hidden : int
        The number of hidden units, and so of output features.
    epochs : int
        Evaluations of the loss and its gradient.
    weight_decay, sparsity_weight, sparsity : float
        The weights of the two penalties in the loss, and the target mean activation of a unit.
    random_state : int, RandomState or None
        The seed for the initial weights.
    device : {"cpu", "cuda"}
        "cuda" needs the extra `gpu`. GPU input is processed on its device, and the output is a CuPy array.
    n_jobs : int, optional
        The number of threads. Defaults to all CPUs available to this process.

    Attributes
    ----------
    encoder_, decoder_ : ndarray
        (n_features + 1, n_hidden) and (n_hidden + 1, n_features); the last rows are the biases.
    loss_curve_ : ndarray

    Returns
    -------
    ndarray of shape (n_samples, n_hidden)
        From `transform`.

    Notes
    -----
    Departures from the references: it is trained by L-BFGS, not by scaled conjugate gradient, and inside each fold, not
    on all rows.

    References
    ----------
    .. [1] Gayathri JL, Abraham B, Sujarani MS, Nair MS. A computer-aided diagnosis system for the classification of
       COVID-19 and non-COVID-19 pneumonia on chest X-ray images by integrating CNN with sparse autoencoder and feed
       forward neural network. Comput Biol Med 2022;141:105134.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 60, random_state=0)
    >>> fastcxr.SparseAutoencoder(8, epochs=10).fit_transform(X, y).shape
    (40, 8)
    """

    role = Role.ENCODER

    def __init__(
        self,
        n_hidden: int = 1000,
        *,
        epochs: int = 100,
        weight_decay: float = 0.001,
        sparsity_weight: float = 1.0,
        sparsity: float = 0.05,
        random_state: int | np.random.RandomState | None = 0,
        device: str = "cpu",
        n_jobs: int | None = None,
    ) -> None:
        self.n_hidden = n_hidden
        self.epochs = epochs
        self.weight_decay = weight_decay
        self.sparsity_weight = sparsity_weight
        self.sparsity = sparsity
        self.random_state = random_state
        self.device = device
        self.n_jobs = n_jobs

    @use_input_device
    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Fit the encoder and the decoder.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : None
            Ignored.

        Returns
        -------
        self
        """
        matrix = to_device(self._validate_input(X, reset=True), self.device)
        n_hidden, n_features = validate_int(self.n_hidden, "n_hidden"), matrix.shape[1]
        required_bytes = matrix.itemsize * (20 * n_hidden * n_features + len(matrix) * 3 * (n_features + n_hidden))
        check_memory(required_bytes, "The autoencoder", f"Reduce n_hidden={n_hidden}.")
        self.minimum_, maximum = to_host(matrix.min(axis=0)), to_host(matrix.max(axis=0))
        self.range_ = np.where(maximum > self.minimum_, maximum - self.minimum_, 1)
        decay = validate_positive_float(self.weight_decay, "weight_decay", allow_zero=True)
        sparsity = validate_positive_float(self.sparsity, "sparsity", max_value=0.999)
        sparsity_weight = validate_positive_float(self.sparsity_weight, "sparsity_weight", allow_zero=True)
        loss = AutoencoderLoss(self._scale_features(matrix), n_hidden, decay, sparsity_weight, sparsity)
        point = make_generator(self.random_state).random(loss.size, dtype=matrix.dtype)
        point -= 0.5
        point *= 2 * (6 / (n_features + n_hidden + 1)) ** 0.5
        # Initialise the biases so that activations equal `sparsity` and outputs equal the feature means.
        self.encoder_, self.decoder_ = loss.unpack_weights(point)
        mean = np.clip(to_host(loss.inputs[:, :-1].mean(axis=0)), 0.01, 0.99)
        self.encoder_[-1] = np.log(sparsity / (1 - sparsity)) - mean @ self.encoder_[:-1]
        self.decoder_[-1] = np.log(mean / (1 - mean)) - sparsity * self.decoder_[:-1].sum(axis=0)
        point = to_same_device(matrix, point)
        with limit_blas_threads(self.n_jobs):
            losses = minimize_lbfgs(loss, point, validate_int(self.epochs, "epochs"))
        self.loss_curve_ = np.array(losses) * 2 / matrix.size
        self.encoder_, self.decoder_ = loss.unpack_weights(to_host(point))
        return self

    @use_input_device
    def transform(self, X: MatrixLike) -> NDArray[Any]:
        """Return the activations of the hidden units.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_hidden)
        """
        check_is_fitted(self)
        matrix = self._validate_input(X, reset=False)
        codes = _apply_layer(self._scale_features(to_device(matrix, self.device)), self.encoder_)
        return to_same_device(matrix, codes, matrix.dtype)

    def inverse_transform(self, codes: DeviceArray) -> NDArray[Any]:
        """Reconstruct features from the activations of the hidden units.

        Parameters
        ----------
        codes : array-like of shape (n_samples, n_hidden)

        Returns
        -------
        ndarray of shape (n_samples, n_features)
        """
        with use_device(codes := to_same_device(codes, codes)):
            scaled = _apply_layer(codes, self.decoder_)
            return scaled * to_same_device(codes, self.range_) + to_same_device(codes, self.minimum_)

    @use_input_device
    def reconstruction_error(self, X: MatrixLike) -> NDArray[Any]:
        """Return each sample's mean squared error, on the scaled features.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        scaled = self._scale_features(self._validate_input(X, reset=False))
        reconstructed = _apply_layer(_apply_layer(scaled, self.encoder_), self.decoder_)
        return ((reconstructed - scaled) ** 2).mean(axis=1)

    def _validate_input(self, X: MatrixLike, reset: bool) -> DeviceArray:
        matrix: DeviceArray = validate_rows(self, X, reset, dtype=_FLOAT_DTYPES)
        if is_on_gpu(matrix):
            matrix = convert_to_gpu_matrix(matrix, "X", matrix.dtype)
            check_finite_gpu_rows(matrix, "X")
            return matrix
        return check_array(matrix, dtype=_FLOAT_DTYPES, input_name="X")

    def _scale_features(self, X: NDArray[Any]) -> NDArray[Any]:
        return (X - to_same_device(X, self.minimum_)) / to_same_device(X, self.range_)

    @property
    def _n_features_out(self) -> int:
        return int(self.encoder_.shape[1])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _apply_layer(X: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    weights = to_same_device(X, weights)
    return _apply_logistic(X @ weights[:-1] + weights[-1])


def _apply_logistic(z: DeviceArray) -> DeviceArray:
    """Apply the logistic function to `z` in place, using tanh, which NumPy vectorises and which cannot overflow."""
    z *= 0.5
    np.tanh(z, out=z)
    z *= 0.5
    z += 0.5
    return z


class AutoencoderLoss:
    """Computes the loss and its gradient with five matrix products in preallocated buffers.

    A column of ones in `inputs` and `codes` multiplies the biases.
    """

    def __init__(
        self, X: DeviceArray, n_hidden: int, weight_decay: float, sparsity_weight: float, sparsity: float
    ) -> None:
        n_samples, n_features = X.shape
        self.weight_decay = weight_decay
        self.sparsity_weight = sparsity_weight
        self.sparsity = sparsity
        self.inputs = np.ones_like(X, shape=(n_samples, n_features + 1))
        self.codes = np.ones_like(X, shape=(n_samples, n_hidden + 1))
        self.inputs[:, :-1] = X
        self.output_buffer = np.empty_like(X, shape=(n_samples, n_features), order="C")
        self.hidden_buffer = np.empty_like(X, shape=(n_samples, n_hidden), order="C")
        self.size = (n_features + 1) * n_hidden + (n_hidden + 1) * n_features

    def unpack_weights(self, point: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """Return the encoder and decoder weights as views of the flat vector `point`."""
        n_features, n_hidden = self.output_buffer.shape[1], self.hidden_buffer.shape[1]
        return point[: (n_features + 1) * n_hidden].reshape(n_features + 1, n_hidden), point[
            (n_features + 1) * n_hidden :
        ].reshape(n_hidden + 1, n_features)

    def __call__(self, point: DeviceArray, gradient: DeviceArray) -> float:
        """Fill `gradient` and return the loss, both scaled by `n_samples * n_features / 2` to save array passes."""
        (encoder, decoder) = self.unpack_weights(point)
        (encoder_gradient, decoder_gradient) = self.unpack_weights(gradient)
        n_samples = len(self.inputs)
        np.matmul(self.inputs, encoder, out=self.hidden_buffer)
        for rows in _split_rows(self.hidden_buffer):
            self.codes[rows, :-1] = _apply_logistic(self.hidden_buffer[rows])
        np.matmul(self.codes, decoder, out=self.output_buffer)
        total = 0.0
        for rows in _split_rows(self.output_buffer):
            output = _apply_logistic(self.output_buffer[rows])
            residual = output - self.inputs[rows, :-1]
            total += float(np.vdot(residual, residual)) / 2
            residual *= output
            np.subtract(1, output, out=output)
            output *= residual
        np.matmul(self.codes.T, self.output_buffer, out=decoder_gradient)

        rho, mean = self.sparsity, np.clip(self.hidden_buffer.mean(axis=0).astype(np.float64), 1e-6, 1 - 1e-6)
        divergence = rho * np.log(rho / mean) + (1 - rho) * np.log((1 - rho) / (1 - mean))
        sparsity_gradient = (self.sparsity_weight / 2 * ((1 - rho) / (1 - mean) - rho / mean)).astype(point.dtype)
        total += n_samples / 2 * self.sparsity_weight * float(divergence.sum())
        np.matmul(self.output_buffer, decoder[:-1].T, out=self.hidden_buffer)
        for rows in _split_rows(self.hidden_buffer):
            hidden_gradient, code = self.hidden_buffer[rows], self.codes[rows, :-1]
            hidden_gradient += sparsity_gradient
            hidden_gradient *= code
            hidden_gradient *= 1 - code
        np.matmul(self.inputs.T, self.hidden_buffer, out=encoder_gradient)

        for weights, weight_gradient in ((encoder[:-1], encoder_gradient[:-1]), (decoder[:-1], decoder_gradient[:-1])):
            for rows in _split_rows(weights):
                total += n_samples / 2 * self.weight_decay * float(np.vdot(weights[rows], weights[rows]))
                weight_gradient[rows] += n_samples * self.weight_decay * weights[rows]
        return total


def _split_rows(matrix: DeviceArray) -> list[slice]:
    block_size = max(1, _BLOCK_VALUES // matrix.shape[1]) if isinstance(matrix, np.ndarray) else len(matrix)
    return [slice(start, start + block_size) for start in range(0, len(matrix), block_size)]


register_reducer("autoencoder", SparseAutoencoder())
