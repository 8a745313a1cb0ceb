"""Generalised discriminative common vectors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_consistent_length
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fastcxr import kernels
from fastcxr._utils.matrix import LazyMatrix
from fastcxr._utils.memory import check_memory
from fastcxr._utils.registration import register_estimator, register_reducer
from fastcxr._utils.typing import FeatureMatrix, Flags, Indices
from fastcxr._utils.validation import validate_choice, validate_int, validate_positive_float
from fastcxr.base import encode_classes, limit_blas_threads, to_device, validate_rows
from fastcxr.exceptions import InputError
from fastcxr.kernels.device import select_device, to_host, to_same_device, use_input_device
from fastcxr.kernels.internal import check_finite_rows
from fastcxr.linalg.fold_cache import Fit
from fastcxr.linalg.moments import compute_moments
from fastcxr.linalg.problems import FLOAT_DTYPES, BatchLinearEstimator, LinearProblem, ProductCache
from fastcxr.linalg.samples import ModelInput, unpack_samples
from fastcxr.linalg.scatter import DECOMPOSITION_BYTES_PER_ENTRY, FLOAT32_MIN_ALPHA, compute_centered_gram
from fastcxr.linalg.streaming import raise_non_finite_error, split_row_blocks
from fastcxr.reduction.common_vectors import CommonVectorFit, fit_from_gram, fit_from_scatter
from fastcxr.reduction.incremental import IncrementalState

_MAX_EXACT_DIMENSION = 4000
_MAX_EXACT_DIMENSION_MULTILABEL = 300  # each finding needs a separate decomposition
_MAX_LAPACK_DIMENSION = 46_000  # LAPACK's workspace size is a 32-bit integer


@register_estimator(
    fitted_attributes=("components_", "common_vectors_", "n_removed_", "iterated_", "state_"),
    description="discriminative common vectors (α = {alpha})",
    references=("dcv", "gil"),
)
class DCV(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BatchLinearEstimator, cacheable=True):
    """Project onto the between-class directions that remain after removing the within-class variation.

    The output has `n_classes - 1` features. The training samples of a class are mapped almost to one point, so training
    scores do not estimate performance on new samples.

    Parameters
    ----------
    alpha : float in [0, 1]
        Fraction of the within-class variance retained in the pseudo-null space. 0 is plain DCV.
    route : {"auto", "gram", "covariance"}
        Decompose a samples × samples or a features × features matrix. The results agree, and "auto" uses the smaller.
        If both dimensions exceed 4,000, or 300 for findings, "auto" uses Lanczos iteration with a soft cutoff instead.
    keep_state : bool
        Keep what `partial_fit` and `forget` need after `fit`. That state is as large as the training features and
        spans them, forgotten ones included, so share such a model only as you would the data.
    state_rank : int, optional
        Keep only about this many within-class directions in the state. Updates then only approximate a refit.
    device : {"cpu", "cuda"}
        "cuda" needs the extra `gpu`. GPU input is processed on its device, and the output is a CuPy array.
    scheduler : str, optional
        Address of a Dask scheduler, whose workers compute the scatter matrix for `route="covariance"`.
    n_jobs : int, optional
        Number of threads. Defaults to all CPUs available to this process.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        Orthonormal directions, in descending order of between-class variance.
    common_vectors_ : ndarray of shape (n_classes, n_components)
        The projected class means.
    n_removed_ : int
        Number of within-class directions that were projected out.
    iterated_ : bool
        Whether Lanczos iteration, with its soft cutoff, was used.
    classes_ : ndarray of shape (n_classes,)

    Returns
    -------
    ndarray of shape (n_samples, n_classes - 1)
        From `transform`.

    Notes
    -----
    Departures from the references: `alpha` is 0.08, as in Gil et al.'s code; their paper says 0.8. On large sets the
    cutoff is soft; see `route`.

    References
    ----------
    .. [1] Cevikalp H, Neamtu M, Wilkes M, Barkana A. Discriminative common vectors for face recognition. IEEE Trans
       Pattern Anal Mach Intell 2005;27:4-13.
    .. [2] Diaz-Chito K, Martínez del Rincón J, Rusiñol M, Hernández-Sabaté A. Feature extraction by using
       dual-generalized discriminative common vectors. J Math Imaging Vis 2019;61:331-351.
    .. [3] Gil D, Díaz-Chito K, Sánchez C, Hernández-Sabaté A. Early screening of SARS-CoV-2 by intelligent analysis of
       X-ray images. arXiv:2005.13928, 2020.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 60, random_state=0)
    >>> fastcxr.DCV().fit_transform(X, y).shape
    (40, 1)
    """

    classes_: NDArray[Any]

    def __init__(
        self,
        alpha: float = 0.08,
        *,
        route: str = "auto",
        keep_state: bool = False,
        state_rank: int | None = None,
        device: str = "cpu",
        scheduler: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.alpha = alpha
        self.route = route
        self.keep_state = keep_state
        self.state_rank = state_rank
        self.device = device
        self.scheduler = scheduler
        self.n_jobs = n_jobs

    @use_input_device
    def fit(self, X: ModelInput, y: ArrayLike) -> Self:
        """Fit on an array, or on a feature store's matrix, which stays on disk.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self
        """
        self.__dict__.pop("state_", None)
        if self.keep_state:
            self.__dict__.pop("classes_", None)
            encode_classes(y)
            return self.partial_fit(X, y)
        return self._fit_single_problem(X, y)

    def supports_fold_cache(self) -> bool:
        return super().supports_fold_cache() and not self.keep_state

    def fit_many(
        self,
        X: FeatureMatrix,
        problems: Sequence[LinearProblem],
        train_masks: Sequence[Flags],
        product_cache: ProductCache,
    ) -> list[list[Fit | None]]:
        """Fit every problem on every training set, from one Gram matrix or one pass that computes the scatter."""
        train_sizes, n_features = [int(train_mask.sum()) for train_mask in train_masks], X.shape[1]
        use_gram = self.should_use_gram(max(train_sizes), n_features)
        use_lanczos = [self._should_use_lanczos(min(size, n_features), len(problems)) for size in train_sizes]
        with limit_blas_threads(self.n_jobs):
            if use_gram:
                self._warn_if_scheduler_unused()
                # Sort the rows by training set membership, so that the Lanczos products can skip blocks.
                should_sort = len(train_masks) > 1 and all(use_lanczos)
                order = np.lexsort(np.array(train_masks)) if should_sort else np.arange(len(X))
                if (key := ("gram", self.alpha >= FLOAT32_MIN_ALPHA, order.tobytes())) not in product_cache:
                    product_cache.clear()
                    product_cache[key] = self.compute_gram(X, order if all(use_lanczos) else None)
                results = fit_from_gram(
                    X,
                    product_cache[key],
                    np.argsort(order),
                    problems,
                    train_masks,
                    use_lanczos,
                    self.alpha,
                    self.n_jobs,
                )
            else:
                dtype = X.dtype if max(use_lanczos) else np.dtype(np.float64)
                _check_size(
                    X.shape,
                    n_features,
                    bytes_per_entry=3 * dtype.itemsize if max(use_lanczos) else DECOMPOSITION_BYTES_PER_ENTRY,
                )
                moments = compute_moments(X, problems, train_masks, dtype, self, product_cache)
                results = [
                    fit_from_scatter(set_moments, problems, train_mask, max(use_lanczos), self.alpha, self.n_jobs)
                    for set_moments, train_mask in zip(moments, train_masks, strict=True)
                ]
        return [[_build_fit(result) if result else None for result in set_results] for set_results in results]

    @available_if(lambda self: not hasattr(self, "classes_") or self.get_state())
    @use_input_device
    def partial_fit(self, X: ModelInput, y: ArrayLike) -> Self:
        """Update the fit with samples of known or new classes. If unfitted, fit and keep the incremental state.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self
        """
        return self._update_state(X, y, +1)

    def forget(self, X: ModelInput, y: ArrayLike) -> Self:
        """Remove previously fitted samples from the fit. A class with no remaining samples is dropped.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self
        """
        check_is_fitted(self, "classes_")
        return self._update_state(X, y, -1)

    def get_state(self) -> IncrementalState:
        if not hasattr(self, "state_"):
            raise AttributeError("This DCV has no incremental state. Fit it with `keep_state=True`.")
        return IncrementalState(**self.state_)

    def _update_state(self, X: ModelInput, y: ArrayLike, sign: int) -> Self:
        """Add (`sign=1`) or remove (`sign=-1`) the samples, and recompute the components."""
        is_first_call = not hasattr(self, "classes_")
        labels, classes = encode_classes(y, min_class_count=1)
        matrix = np.asarray(to_host(validate_rows(self, X, dtype=FLOAT_DTYPES, reset=is_first_call)))
        check_consistent_length(matrix, classes)
        check_finite_rows(matrix, "X")
        alpha = validate_positive_float(self.alpha, "alpha", max_value=1, allow_zero=True)
        rank = None if self.state_rank is None else validate_int(self.state_rank, "state_rank")
        if is_first_call:
            _check_size(matrix.shape, dimension=min(matrix.shape), bytes_per_input_value=2 * matrix.itemsize)
        basis_dtype = matrix.dtype if alpha >= FLOAT32_MIN_ALPHA else np.dtype(np.float64)
        origin = matrix.mean(axis=0, dtype=np.float64).astype(basis_dtype)
        previous_state, previous_classes = (
            (IncrementalState.create_empty(origin), labels[:0]) if is_first_call else (self.get_state(), self.classes_)
        )
        # Update a copy of the means, counts and scatter, so that an error leaves the estimator unchanged.
        class_names = np.union1d(previous_classes, labels)
        classes = np.searchsorted(class_names, labels)[classes]
        previous_indices = np.searchsorted(class_names, previous_classes)
        state = replace(
            previous_state,
            means=np.zeros((len(class_names), len(previous_state.scatter))),
            counts=np.zeros(len(class_names), np.int64),
        )
        state.means[previous_indices] = previous_state.means
        state.counts[previous_indices] = previous_state.counts
        state.scatter = previous_state.scatter.copy()
        if sign < 0 and (is_exceeded := np.bincount(classes, minlength=len(class_names)) > state.counts).any():
            raise InputError(
                f"Cannot forget more samples of class '{class_names[is_exceeded][0]}' than the "
                f"{state.counts[is_exceeded][0]:,} that were fitted. Pass only samples that the model was fitted on."
            )
        with limit_blas_threads(self.n_jobs):
            state.update(matrix, classes, sign, rank)
            is_nonempty = state.counts > 0
            class_names = class_names[is_nonempty]
            state.means = state.means[is_nonempty]
            state.counts = state.counts[is_nonempty]
            if len(class_names) > 1:
                (directions, self.n_removed_), means = state.solve_directions(alpha)
                self.components_ = _orthonormalize_directions(directions)
                self.common_vectors_ = means @ self.components_.T
            elif sign < 0:
                raise InputError(
                    f"At least 2 classes must remain after forgetting, but {len(class_names)} would. "
                    "Forget fewer samples."
                )
        self.classes_, self.state_ = class_names, vars(state)
        return self

    @use_input_device
    def transform(self, X: ModelInput) -> NDArray[Any]:
        """Return `X @ components_.T`: float32 for float32 input, else float64.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_components)
        """
        check_is_fitted(self, "components_")
        if fold_cache := unpack_samples(X).fold_cache:
            return fold_cache.get_outputs(self.components_)
        matrix = validate_rows(self, X, dtype=FLOAT_DTYPES, reset=False)
        if not isinstance(matrix, LazyMatrix):
            device = select_device(self.device, matrix.shape, len(self.components_))
            projected = kernels.project(to_device(matrix, device), self.components_, n_threads=self.n_jobs)
            return to_same_device(matrix, projected)
        blocks = (matrix[rows] for rows in split_row_blocks(matrix))
        return np.concatenate([kernels.project(block, self.components_, n_threads=self.n_jobs) for block in blocks])

    def should_use_gram(self, n_samples: int, n_features: int) -> bool:
        validate_positive_float(self.alpha, "alpha", max_value=1, allow_zero=True)
        route = validate_choice(self.route, "route", ("auto", "gram", "covariance"))
        return route == "gram" or (route == "auto" and n_samples <= n_features)

    def _should_use_lanczos(self, dimension: int, n_problems: int) -> bool:
        max_dimension = _MAX_EXACT_DIMENSION if n_problems == 1 else _MAX_EXACT_DIMENSION_MULTILABEL
        return self.route.lower() == "auto" and self.alpha >= FLOAT32_MIN_ALPHA and dimension > max_dimension

    def compute_gram(self, X: FeatureMatrix, lanczos_order: Indices | None = None) -> NDArray[Any]:
        """Return the Gram matrix of the centred rows of `X`. For Lanczos iteration, pass their `lanczos_order`."""
        _check_size(
            X.shape,
            dimension=len(X),
            bytes_per_entry=DECOMPOSITION_BYTES_PER_ENTRY if lanczos_order is None else 2 * X.dtype.itemsize,
        )
        with limit_blas_threads(self.n_jobs):
            device_matrix = to_device(X, select_device(self.device, X.shape, len(X) / 2))
            gram = compute_centered_gram(
                device_matrix,
                self.alpha,
                slice(None) if lanczos_order is None else to_same_device(device_matrix, lanczos_order),
            )
        if not np.isfinite(gram.diagonal()).all():
            raise_non_finite_error(X)
        return gram

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _build_fit(result: CommonVectorFit) -> Fit:
    components = _orthonormalize_directions(result.directions)
    state = {
        "classes_": result.class_names,
        "components_": components,
        "common_vectors_": result.means @ components.T,
        "n_removed_": result.n_removed,
        "iterated_": result.is_iterative,
        "n_features_in_": len(result.directions),
    }
    return Fit(state, components, components)


def _orthonormalize_directions(directions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the orthonormal rows nearest to the columns of `directions`, which removes rounding error."""
    left, _, right = np.linalg.svd(directions, full_matrices=False)
    return np.ascontiguousarray((left @ right).T)


def _check_size(
    shape: tuple[int, ...],
    dimension: int,
    bytes_per_input_value: int = 0,
    bytes_per_entry: int = DECOMPOSITION_BYTES_PER_ENTRY,
) -> None:
    """Raise an error if a `dimension` × `dimension` matrix exceeds the available memory or LAPACK's limit."""
    n_samples, n_features = shape
    hint = "Use fewer features (a larger cell_size) or fewer images."
    check_memory(
        bytes_per_entry * dimension**2 + bytes_per_input_value * n_samples * n_features,
        f"DCV on {n_samples:,} samples × {n_features:,} features",
        hint,
    )
    if dimension > _MAX_LAPACK_DIMENSION and bytes_per_entry == DECOMPOSITION_BYTES_PER_ENTRY:
        raise InputError(
            f"DCV supports at most {_MAX_LAPACK_DIMENSION:,} samples or features, "
            f"got {n_samples:,} × {n_features:,}. {hint}"
        )


register_reducer("dcv", DCV())
