"""Input validation, pipeline inspection and base classes that the estimators share."""

from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from functools import cache
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import column_or_1d, validate_data
from threadpoolctl import ThreadpoolController

from fastcxr._utils.matrix import LazyMatrix
from fastcxr._utils.typing import Floats, Indices, MatrixLike
from fastcxr.exceptions import InputError
from fastcxr.kernels.device import is_on_gpu, should_use_gpu, to_gpu, to_host
from fastcxr.kernels.internal import check_matrix
from fastcxr.kernels.threads import resolve_thread_count

RandomStateLike: TypeAlias = int | np.random.RandomState | None
# A NumPy array, a CuPy array or a `LazyMatrix`. Which of them depends on the argument and the device, at run time.
DeviceMatrix: TypeAlias = Any

# scikit-learn's estimator checks match this text.
_MISSING_TARGET_MESSAGE = "This estimator requires y to be passed, but the target y is None."


class Role(Enum):
    """The function of a pipeline step. A step declares it in its class attribute `role`."""

    HARMONISER = auto()  # unsupervised; takes table columns in addition to the features
    SCALER = auto()  # unsupervised
    ENCODER = auto()  # unsupervised and expensive, so the inner folds share one fit
    REDUCER = auto()
    CLASSIFIER = auto()  # or a component of one
    CALIBRATOR = auto()  # forwards its samples to its `estimator`


def get_role(step: BaseEstimator | str | None) -> Role:
    """Return the `Role` of `step`. Third-party transformers other than StandardScaler count as supervised."""
    if isinstance(role := getattr(type(step), "role", None), Role):
        return role
    if step in (None, "passthrough") or type(step) is StandardScaler:
        return Role.SCALER
    return Role.CLASSIFIER if is_classifier(step) else Role.REDUCER


def get_steps(model: BaseEstimator) -> list[BaseEstimator]:
    """Return the steps of `model` in order, flattening pipelines and calibrators, and preferring fitted steps."""
    if isinstance(model, Pipeline):
        return [step for _, estimator in model.steps for step in get_steps(estimator)]
    if get_role(model) is Role.CALIBRATOR:
        return get_steps(getattr(model, "estimator_", model.estimator))
    return [] if model in (None, "passthrough") else [model]


def get_steps_before_classifier(model: BaseEstimator) -> list[BaseEstimator]:
    """Return the steps of `model` that precede its first step with the role `CLASSIFIER`."""
    return list(takewhile(lambda step: get_role(step) is not Role.CLASSIFIER, get_steps(model)))


def get_first_step(model: BaseEstimator) -> tuple[str, BaseEstimator]:
    """Return the key in `model.get_params()` of an unfitted model's first step, and that step."""
    first_step = next(iter(get_steps(model)), None)
    parameter_name = next((name for name, value in model.get_params().items() if value is first_step), "")
    return parameter_name, first_step


def make_generator(random_state: RandomStateLike) -> np.random.Generator:
    """Return a NumPy `Generator` seeded from a scikit-learn `random_state`."""
    return np.random.default_rng(check_random_state(random_state).randint(2**31))


def validate_rows(estimator: BaseEstimator, X: MatrixLike, reset: bool = True, **check_params: object) -> DeviceMatrix:
    """Validate `X` as `validate_data` does, without loading a lazy matrix or copying a GPU array to the host.

    NaN is not rejected here, because the kernels detect it.
    """
    matrix: DeviceMatrix = X
    if is_on_gpu(matrix):
        matrix = to_gpu(matrix)
        check_matrix(matrix, "X", None)
        matrix = matrix if matrix.dtype.char in "fd" else matrix.astype(np.float64)
    if is_on_gpu(matrix) or isinstance(matrix, LazyMatrix):
        return validate_data(estimator, matrix, reset=reset, skip_check_array=True)
    return validate_data(estimator, matrix, reset=reset, ensure_all_finite=False, **check_params)


def to_device(X: DeviceMatrix, device: str) -> DeviceMatrix:
    """Copy the validated matrix `X` to the GPU if `device` selects one. A GPU array is never copied to the host."""
    if not should_use_gpu(device):
        return X
    return to_gpu(X if is_on_gpu(X) else np.asarray(X))


def encode_classes(y: ArrayLike | None, min_class_count: int = 2) -> tuple[NDArray[Any], Indices]:
    """Return the sorted distinct labels of `y`, and each sample's index among them."""
    if y is None:
        raise InputError(_MISSING_TARGET_MESSAGE)
    labels = column_or_1d(to_host(y), warn=True)
    if (missing_indices := np.flatnonzero(pd.isna(labels))).size:
        raise InputError(f"y[{missing_indices[0]}] is missing (NaN or None). Provide its label, or exclude the sample.")
    if labels.dtype == object and hasattr(y, "infer_objects"):  # pandas can store numbers and booleans as objects
        labels = column_or_1d(y.infer_objects())
    target_type = type_of_target(labels, input_name="y", raise_unknown=True)
    if target_type not in ("binary", "multiclass"):
        raise InputError(f"Unknown label type: {target_type}. y must contain strings, integers or booleans.")
    classes, class_indices = np.unique(labels, return_inverse=True)
    if len(classes) < min_class_count:
        raise InputError(f"y contains {len(classes)} class, but the minimum is {min_class_count}.")
    return classes, class_indices


def validate_regression_target(y: ArrayLike | None) -> Floats:
    """Return `y` as a float64 vector. Raise InputError if it is None or has a non-finite value."""
    if y is None:
        raise InputError(_MISSING_TARGET_MESSAGE)
    values = column_or_1d(to_host(y), dtype=np.float64, warn=True)
    if (invalid_indices := np.flatnonzero(~np.isfinite(values))).size:
        raise InputError(f"y[{invalid_indices[0]}] is NaN or infinite. Provide a finite value, or exclude the sample.")
    return np.asarray(values)


def limit_blas_threads(n_jobs: int | None) -> AbstractContextManager[object]:
    """Return a context that limits BLAS to `n_jobs` threads. By default, BLAS ignores a container's CPU quota."""
    thread_count = resolve_thread_count(n_jobs, "n_jobs")
    controller = _get_blas_controller()
    if all(library.num_threads <= thread_count for library in controller.lib_controllers):
        return nullcontext()
    return controller.limit(limits=thread_count)


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class DecisionFunctionClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that predicts the class with the highest `decision_function`."""

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Return the predicted class of each row of `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        scores = self.decision_function(X)
        class_indices = scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(int)
        return self.classes_[class_indices]
