"""The bounds with which k-means skips descriptors never change a label."""

import numpy as np
import pytest

from fastcxr.kernels import assign_words
from fastcxr.kernels.cpu.kmeans import CpuKMeansState


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize(
    ("word_count", "length", "scale", "offset"),
    [(1, 3, 1, 0), (2, 1, 1, 0), (4, 9, 1e-20, 0), (7, 17, 1, 1e4), (33, 5, 1e12, 0), (128, 64, 1, 0), (255, 33, 1, 0)],
)
def test_reassign_labels_matches_assign_words_in_every_iteration(word_count, length, scale, offset, rng):
    deviations = scale * 0.8 ** np.arange(length)  # decaying, so that many words are pruned
    x = (offset + deviations * rng.standard_normal((1501, length))).astype(np.float32)
    words = x[:word_count].copy()
    words[-1] = words[0]  # an exact tie
    state, shifts = CpuKMeansState(x, word_count, 1), np.zeros(word_count)
    for iteration in range(15):
        state.reassign_labels(words, shifts)
        np.testing.assert_array_equal(state.labels, assign_words(x, words))
        np.testing.assert_array_equal(state.counts, np.bincount(state.labels, minlength=word_count))
        updated = np.where(state.counts[:, None] > 0, state.compute_means(), words).astype(np.float32)
        if iteration == 9:  # as when an empty word is reseeded
            updated[0] = x[-1]
        shifts, words = np.linalg.norm(updated.astype(np.float64) - words, axis=1), updated
