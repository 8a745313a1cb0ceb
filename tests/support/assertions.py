"""Assertions that several test modules share."""

import naive
import numpy as np


def assert_nearest(x, words, labels):
    """Assert that `labels` index the nearest `words`. Compare distances, since near ties can resolve either way."""
    squared_distances, mean = naive.compute_squared_distances(x, words), words.mean(axis=0, dtype=np.float64)
    norm_bound = np.linalg.norm(x - mean, axis=1) + np.linalg.norm(words - mean, axis=1).max()
    excess = squared_distances[np.arange(len(x)), labels] - squared_distances.min(axis=1)
    assert (excess <= 4 * np.finfo(np.float32).eps * norm_bound**2).all()
