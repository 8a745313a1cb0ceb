"""An optimised NumPy implementation of DCV, in float32 and through the Gram matrix."""

import numpy as np


def fit_dcv(X, y, alpha=0.08, eigh=np.linalg.eigh):
    means = np.stack([X[y == label].mean(axis=0) for label in np.unique(y)])
    residuals = X - means[y]
    eigenvalues, eigenvectors = eigh(residuals @ residuals.T)
    null_space_size = np.searchsorted(np.cumsum(eigenvalues), alpha * eigenvalues.sum(), side="right")
    eigenvalues, eigenvectors, centred = (
        eigenvalues[null_space_size:],
        eigenvectors[:, null_space_size:],
        means - means.mean(axis=0),
    )
    common_vectors = centred - ((centred @ residuals.T) @ eigenvectors / eigenvalues) @ eigenvectors.T @ residuals
    return np.linalg.svd(common_vectors, full_matrices=False)[2][:-1]
