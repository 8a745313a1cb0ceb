"""Random feature matrices with class labels."""

import numpy as np


def make_samples(n, d, n_classes, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(n) % (n_classes + 1) % n_classes)  # unequal classes
    X = rng.standard_normal((n, d)) * rng.uniform(0.3, 2, d) + 0.4 * rng.standard_normal((n_classes, d))[y] + 5
    return X.astype(dtype), y
