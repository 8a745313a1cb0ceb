"""K-means clustering of descriptors into visual words."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from fastcxr._utils.registration import register_estimator
from fastcxr._utils.typing import FeatureMatrix, MatrixLike
from fastcxr._utils.validation import validate_choice, validate_int, validate_positive_float
from fastcxr.base import make_generator, to_device, validate_rows
from fastcxr.exceptions import ParameterError
from fastcxr.kernels.device import is_on_gpu, select_device, to_host, to_same_device, use_input_device
from fastcxr.kernels.internal import (
    assign_words,
    compute_column_max_abs,
    find_nearest_words,
    init_kmeans_plus_plus,
    iter_row_blocks,
    reseed_empty_words,
    run_lloyd,
    sum_by_word,
    validate_words,
)
from fastcxr.kernels.threads import resolve_thread_count

# The initial words and the scale of `tol` are computed from a sample of the descriptors, with these size limits.
_SAMPLE_ROWS_PER_WORD = 100
_MAX_SAMPLE_VALUES = 2**25
# For choosing the device. The CPU skips most rows in later iterations, so only the first few count.
_FULL_ITERATION_COUNT = 10
_ROUND_TRIPS_PER_ITERATION = 3


@register_estimator(fitted_attributes=("cluster_centers_", "labels_", "inertia_", "counts_", "n_iter_"))
class Codebook(ClusterMixin, BaseEstimator):
    """K-means clustering in float32. The result depends on `random_state`, but not on `n_jobs`.

    Parameters
    ----------
    n_words : int
        The number of clusters.
    init : "k-means++", "random" or array of shape (n_words, n_features)
        k-means++ draws from a seeded sample of up to 100 descriptors per word.
    max_iter : int
        The maximum number of iterations.
    tol : float
        Stop when the summed squared shift of the words is below `tol` times the mean variance, as in scikit-learn.
    random_state : int, RandomState or None
        The seed for the initial words.
    device : {"cpu", "cuda"}
        "cuda" needs the extra `gpu`. Input that is already on a GPU is processed there, and gives CuPy arrays.
    n_jobs : int, optional
        The number of threads. Defaults to all CPUs available to this process.

    Attributes
    ----------
    cluster_centers_ : float32 ndarray of shape (n_words, n_features)
    labels_, inertia_
        The nearest word of each descriptor in the last fitted input, and the sum of squared distances to those words.
    counts_ : ndarray of shape (n_words,)
        The number of descriptors assigned to each word. An empty word is reseeded at the descriptor that is farthest
        from its nearest word.
    n_iter_ : int

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: each sample's nearest word.

    Notes
    -----
    Departures from the references: the initial words are chosen from a sample of the rows.

    References
    ----------
    .. [1] Arthur D, Vassilvitskii S. k-means++: the advantages of careful seeding. Proc SODA 2007.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 60, random_state=0)
    >>> fastcxr.Codebook(3).fit(X).cluster_centers_.shape
    (3, 60)
    """

    def __init__(
        self,
        n_words: int = 200,
        *,
        init: str | ArrayLike = "k-means++",
        max_iter: int = 100,
        tol: float = 1e-4,
        random_state: int | np.random.RandomState | None = 0,
        device: str = "cpu",
        n_jobs: int | None = None,
    ) -> None:
        self.n_words = n_words
        self.init = init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device
        self.n_jobs = n_jobs

    @use_input_device
    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Cluster the rows of `X`, an array or the matrix of a feature store, which is read in chunks.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : None
            Ignored.

        Returns
        -------
        self
        """
        descriptors = validate_rows(self, X, dtype=np.float32, order="C")
        tol = validate_positive_float(self.tol, "tol", allow_zero=True)
        thread_count = resolve_thread_count(self.n_jobs, "n_jobs")
        initial_words, sample = self._initialize_words(descriptors, thread_count)
        min_shift = tol and tol * sample.var(axis=0, dtype=np.float64).mean()
        max_iter = validate_int(self.max_iter, "max_iter")
        iteration_count = min(max_iter, _FULL_ITERATION_COUNT)
        round_trip_count = iteration_count * _ROUND_TRIPS_PER_ITERATION
        device = select_device(self.device, descriptors.shape, iteration_count * len(initial_words), round_trip_count)
        self.cluster_centers_, self.labels_, self.inertia_, self.n_iter_ = run_lloyd(
            to_device(descriptors, device), initial_words, max_iter, min_shift, thread_count
        )
        self.counts_ = np.bincount(self.labels_, minlength=self.n_words)
        if not self.counts_.all():
            message = (
                f"Only {np.count_nonzero(self.counts_)} of {self.n_words} words are used, because X has too few "
                "distinct descriptors. Reduce n_words."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    @use_input_device
    def partial_fit(self, X: MatrixLike, y: object = None) -> Self:
        """Update each word to the running mean of its assigned descriptors, including those in the batch `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : None
            Ignored.

        Returns
        -------
        self
        """
        is_first_batch = not hasattr(self, "cluster_centers_")
        descriptors = validate_rows(self, X, dtype=np.float32, order="C", reset=is_first_batch)
        thread_count = resolve_thread_count(self.n_jobs, "n_jobs")
        words = self._initialize_words(descriptors, thread_count)[0] if is_first_batch else self.cluster_centers_
        counts = np.zeros(len(words), dtype=np.int64) if is_first_batch else self.counts_
        for rows, block in iter_row_blocks(descriptors):
            max_abs = compute_column_max_abs(block, rows.start, thread_count)
            labels, distances = find_nearest_words(block, words, thread_count)
            block_counts = np.bincount(labels, minlength=len(words))
            counts = counts + block_counts
            residual_sums = sum_by_word(block, labels, len(words), max_abs) - block_counts[:, None] * words
            words = (words + residual_sums / np.maximum(counts, 1)[:, None]).astype(np.float32)
            if not counts.all():
                reseed_empty_words(words, np.flatnonzero(counts == 0), block, distances)
        self.cluster_centers_ = words
        self.counts_ = counts
        self.n_iter_ = getattr(self, "n_iter_", 0) + 1
        self.labels_, self.inertia_ = self._compute_labels_and_inertia(descriptors)
        return self

    @use_input_device
    def predict(self, X: MatrixLike) -> NDArray[np.int32]:
        """Return the index of the nearest word for each row of `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        int32 ndarray of shape (n_samples,)
        """
        check_is_fitted(self)
        descriptors = validate_rows(self, X, dtype=np.float32, order="C", reset=False)
        device = select_device(self.device, descriptors.shape, len(self.cluster_centers_))
        device_descriptors = to_device(descriptors, device)
        if is_on_gpu(device_descriptors):
            return to_same_device(descriptors, assign_words(device_descriptors, self.cluster_centers_))
        blocks = iter_row_blocks(descriptors)
        return np.concatenate(
            [assign_words(block, self.cluster_centers_, n_threads=self.n_jobs) for _, block in blocks]
        )

    @use_input_device
    def score(self, X: MatrixLike, y: object = None) -> float:
        """Return the negative sum of squared distances from the rows of `X` to their nearest words.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : None
            Ignored.

        Returns
        -------
        float
        """
        check_is_fitted(self)
        descriptors = validate_rows(self, X, dtype=np.float32, order="C", reset=False)
        return -self._compute_labels_and_inertia(descriptors)[1]

    def _compute_labels_and_inertia(self, X: FeatureMatrix) -> tuple[NDArray[np.int32], float]:
        thread_count = resolve_thread_count(self.n_jobs, "n_jobs")
        results = [find_nearest_words(block, self.cluster_centers_, thread_count) for _, block in iter_row_blocks(X)]
        labels = np.concatenate([block_labels for block_labels, _ in results])
        inertia = sum(float(distances.sum(dtype=np.float64)) for _, distances in results)
        return labels, inertia

    def _initialize_words(self, X: FeatureMatrix, thread_count: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the initial words, and a random sample of the rows of `X`."""
        n_words = validate_int(self.n_words, "n_words")
        if len(X) < n_words:
            raise ParameterError(
                f"n_words={n_words} exceeds the number of descriptors, n_samples={len(X)}. "
                "Use fewer words or more descriptors."
            )
        rng = make_generator(self.random_state)
        max_sample_size = min(_SAMPLE_ROWS_PER_WORD * n_words, _MAX_SAMPLE_VALUES // X.shape[1])
        sample_size = min(len(X), max(n_words, max_sample_size))
        sample_indices = np.sort(rng.choice(len(X), sample_size, replace=False))
        sample = np.asarray(to_host(X[to_same_device(X, sample_indices)]), dtype=np.float32)
        if not np.abs(sample).max() <= 1e10:
            for rows, block in iter_row_blocks(X):
                compute_column_max_abs(block, rows.start, thread_count)  # raises an error that names an invalid row

        if not isinstance(self.init, str):
            initial_words = validate_words(self.init, X.shape[1], "init")
            if len(initial_words) != n_words:
                raise ParameterError(
                    f"init has {len(initial_words):,} rows, but n_words is {n_words:,}. Pass one row per word."
                )
            return initial_words, sample
        if validate_choice(self.init, "init", ("k-means++", "random")) == "random":
            return sample[rng.choice(sample_size, n_words, replace=False)], sample
        return init_kmeans_plus_plus(sample, n_words, rng, thread_count), sample
