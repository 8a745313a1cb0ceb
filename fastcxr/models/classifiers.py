"""Ensemble, tree and nearest-neighbour classifiers, whose fitted state is stored as serialisable NumPy arrays."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted, validate_data

from fastcxr._utils.registration import register_classifier, register_estimator
from fastcxr._utils.typing import Floats, Indices, MatrixLike
from fastcxr._utils.validation import validate_int, validate_positive_float
from fastcxr.base import Role, encode_classes, limit_blas_threads, make_generator
from fastcxr.kernels.internal import find_top_k
from fastcxr.models.types import FloatArray, RandomStateLike, TargetArray


@register_estimator(
    fitted_attributes=("mean_", "var_", "scale_", "n_samples_seen_"),
    description="standardisation",
)
class ClassifierScaler(StandardScaler):
    """A StandardScaler that counts as part of the classifier, so it is excluded from a model's feature steps."""

    role = Role.CLASSIFIER


class ProbabilisticClassifier(ClassifierMixin, BaseEstimator):
    """Base class of the classifiers that predict the class with the highest `predict_proba`."""

    def fit(self, X: MatrixLike, y: ArrayLike) -> Self:
        """Fit the classifier on the features `X` and the class labels `y`.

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
        self._fit_encoded(*validate_data(self, X, classes, dtype=[np.float64, np.float32]))
        return self

    def predict_proba(self, X: MatrixLike) -> Floats:
        """Return the probability of each class for the samples `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow `classes_`.
        """
        check_is_fitted(self)
        return self._compute_probabilities(validate_data(self, X, dtype=[np.float64, np.float32], reset=False))

    def predict(self, X: MatrixLike) -> TargetArray:
        """Return the most probable class of each sample of `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(axis=1)]

    def _fit_encoded(self, X: FloatArray, classes: Indices) -> None:
        """Fit on the validated features `X` and the indices `classes` into `classes_`."""
        raise NotImplementedError

    def _compute_probabilities(self, X: FloatArray) -> Floats:
        raise NotImplementedError


@register_estimator(
    fitted_attributes=("coef_", "intercept_"),
    description="{n_learners} linear discriminants on random subspaces",
    references=("subspace", "scikit-learn"),
)
class SubspaceDiscriminant(ProbabilisticClassifier):
    """Averages the posteriors of linear discriminants, each fitted on all samples and a random subset of features.

    Parameters
    ----------
    n_learners : int
        The number of discriminants.
    feature_share : float in (0, 1]
        The fraction of the features that each discriminant uses.
    random_state : int, RandomState or None
        The seed for the feature subsets.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the classes. `predict_proba` returns their probabilities.

    Notes
    -----
    Departures from the references: the learners are linear discriminants, as in Ashour et al., whereas Ho uses trees.

    References
    ----------
    .. [1] Ho TK. The random subspace method for constructing decision forests. IEEE Trans Pattern Anal Mach Intell
       1998;20:832-844.
    .. [2] Ashour AS, Eissa MM, Wahba MA, et al. Ensemble-based bag of features for automated classification of normal
       and COVID-19 CXR images. Biomed Signal Process Control 2021;68:102656.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.SubspaceDiscriminant().fit(X, y).predict(X).shape
    (40,)
    """

    def __init__(self, n_learners: int = 30, *, feature_share: float = 0.5, random_state: RandomStateLike = 0) -> None:
        self.n_learners = n_learners
        self.feature_share = feature_share
        self.random_state = random_state

    def _fit_encoded(self, X: FloatArray, classes: Indices) -> None:
        rng, n_classes, n_features = make_generator(self.random_state), len(self.classes_), X.shape[1]
        feature_fraction = validate_positive_float(self.feature_share, "feature_share", max_value=1)
        subspace_size = int(np.ceil(feature_fraction * n_features))
        X = X.astype(np.float64)
        # LDA requires within-class variance, which is zero with one sample per class or after unregularised DCV.
        distinct_sample_count = len(np.unique(np.c_[classes, X @ rng.random(n_features)], axis=0))
        if distinct_sample_count == n_classes:
            jitter = 1e-3 * (X.std() or 1) * rng.standard_normal(X.shape)
            X, classes = np.r_[X + jitter, X - jitter], np.r_[classes, classes]
        varying_columns = np.flatnonzero(np.ptp(X, axis=0))
        self.coef_ = np.zeros((validate_int(self.n_learners, "n_learners"), n_classes, n_features))
        self.intercept_ = np.zeros(self.coef_.shape[:2])
        # Least squares on the small covariance matrix is several times faster than an SVD of the samples.
        solver = "lsqr" if 2 * subspace_size < len(X) and np.bincount(classes).min() > 1 else "svd"
        mean, std = X.mean(axis=0), X.std(axis=0)
        with limit_blas_threads(1 if subspace_size < 500 else None), np.errstate(invalid="ignore"):
            for coef, intercept in zip(self.coef_, self.intercept_, strict=True):
                columns = rng.choice(varying_columns, min(subspace_size, len(varying_columns)), replace=False)
                standardized = (X[:, columns] - mean[columns]) / std[columns]
                learner = LinearDiscriminantAnalysis(solver).fit(standardized, classes)
                # With two classes, `learner.coef_` has one row, which belongs to the second class.
                coef[-len(learner.coef_) :, columns] = learner.coef_ / std[columns]
                intercept[-len(learner.coef_) :] = learner.intercept_
        self.intercept_ -= self.coef_ @ mean

    def _compute_probabilities(self, X: FloatArray) -> Floats:
        scores = (X @ self.coef_.reshape(-1, X.shape[1]).T).reshape(len(X), *self.intercept_.shape) + self.intercept_
        return softmax(scores, axis=2).mean(axis=1)


@register_estimator(
    fitted_attributes=("roots_", "children_", "features_", "thresholds_", "shares_"),
    description="decision trees ({n_trees} of them)",
    references=("forest", "scikit-learn"),
)
class Trees(ProbabilisticClassifier):
    """A Gini decision tree, or a random forest with bootstrap samples and sqrt(n_features) candidates per split.

    Parameters
    ----------
    n_trees : int
        The number of trees. 1 fits a single tree on all samples and features.
    max_splits : int, optional
        The maximum number of splits per tree. By default there is no limit.
    random_state : int, RandomState or None
        The seed for the bootstrap samples and the split candidates.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the classes. `predict_proba` returns their probabilities.

    Notes
    -----
    Departures from the references: the trees' probabilities are averaged, instead of a majority vote.

    References
    ----------
    .. [1] Breiman L. Random forests. Mach Learn 2001;45:5-32.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.Trees(10).fit(X, y).predict(X).shape
    (40,)
    """

    def __init__(self, n_trees: int = 30, *, max_splits: int | None = None, random_state: RandomStateLike = 0) -> None:
        self.n_trees = n_trees
        self.max_splits = max_splits
        self.random_state = random_state

    def _fit_encoded(self, X: FloatArray, classes: Indices) -> None:
        from sklearn.ensemble import RandomForestClassifier  # slow to import, and not needed for prediction
        from sklearn.tree import DecisionTreeClassifier

        max_leaf_count = None if self.max_splits is None else validate_int(self.max_splits, "max_splits") + 1
        tree_parameters = {"max_leaf_nodes": max_leaf_count, "random_state": self.random_state}
        if validate_int(self.n_trees, "n_trees") == 1:
            trees = [DecisionTreeClassifier(**tree_parameters).fit(X, classes).tree_]
        else:
            forest = RandomForestClassifier(self.n_trees, **tree_parameters).fit(X, classes)
            trees = [estimator.tree_ for estimator in forest.estimators_]
        # The nodes of all trees are concatenated. A leaf has a negative feature index.
        self.roots_ = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        self.children_ = np.concatenate(
            [
                np.c_[tree.children_left, tree.children_right] + root
                for tree, root in zip(trees, self.roots_, strict=True)
            ]
        )
        self.features_ = np.concatenate([tree.feature for tree in trees])
        self.thresholds_ = np.concatenate([tree.threshold for tree in trees])
        self.shares_ = np.concatenate([tree.value[:, 0] for tree in trees])

    def _compute_probabilities(self, X: FloatArray) -> Floats:
        X = X.astype(np.float32)  # as in scikit-learn, so that a value equal to a threshold takes the same branch
        nodes = np.tile(self.roots_, (len(X), 1))
        for _ in range(len(self.features_)):
            rows, trees = np.nonzero(self.features_[nodes] >= 0)
            if not len(rows):
                break
            split_nodes = nodes[rows, trees]
            goes_right = X[rows, self.features_[split_nodes]] > self.thresholds_[split_nodes]
            nodes[rows, trees] = self.children_[split_nodes, goes_right.astype(int)]
        return self.shares_[nodes].mean(axis=1)


@register_estimator(
    fitted_attributes=("samples_", "sample_classes_"),
    description="a vote of the {n_neighbors} nearest neighbours",
)
class KNN(ProbabilisticClassifier):
    """A k-nearest-neighbour classifier with uniform weights. The model stores the training features.

    The search is exact. Of equally distant samples, the earlier ones vote.

    Parameters
    ----------
    n_neighbors : int
        The number of neighbours, limited to the number of training samples.
    metric : {"euclidean", "cosine"}
        The distance between feature vectors.

    Returns
    -------
    ndarray of shape (n_samples,)
        From `predict`: the classes. `predict_proba` returns their probabilities.

    Examples
    --------
    >>> import fastcxr
    >>> from sklearn.datasets import make_classification
    >>> X, y = make_classification(40, 10, random_state=0)
    >>> fastcxr.KNN(5).fit(X, y).predict(X).shape
    (40,)
    """

    def __init__(self, n_neighbors: int = 10, *, metric: str = "euclidean") -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric

    def _fit_encoded(self, X: FloatArray, classes: Indices) -> None:
        self.samples_, self.sample_classes_ = X.copy(), classes

    def _compute_probabilities(self, X: FloatArray) -> Floats:
        n_neighbors = min(validate_int(self.n_neighbors, "n_neighbors"), len(self.samples_))
        nearest = find_top_k(self.samples_, X, n_neighbors, metric=self.metric)
        class_count = len(self.classes_)
        vote_indices = np.arange(len(X))[:, None] * class_count + self.sample_classes_[nearest.indices]
        votes = np.bincount(vote_indices.ravel(), minlength=len(X) * class_count)
        return votes.reshape(len(X), class_count) / n_neighbors


register_classifier("subspace-discriminant", SubspaceDiscriminant())
register_classifier("bagged-trees", Trees())
register_classifier("fine-tree", Trees(1, max_splits=100))
register_classifier("medium-tree", Trees(1, max_splits=20))
register_classifier("coarse-tree", Trees(1, max_splits=4))
register_classifier("fine-knn", KNN(1), standardize=True)
register_classifier("medium-knn", KNN(10), standardize=True)
register_classifier("coarse-knn", KNN(100), standardize=True)
register_classifier("cosine-knn", KNN(10, metric="cosine"), standardize=True)
