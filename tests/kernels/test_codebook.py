import multiprocessing
import sys

import naive
import numpy as np
import pytest
from assertions import assert_nearest
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import load_xray_stack
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from fastcxr import Codebook
from fastcxr.exceptions import InputError
from fastcxr.kernels import assign_words, grid_surf, radiomics

pytestmark = pytest.mark.native

every_isa = pytest.mark.usefixtures("every_isa")


@pytest.fixture(scope="module")
def descriptors():
    return grid_surf(load_xray_stack(3, 256)).reshape(-1, 64)


@every_isa
@pytest.mark.parametrize(
    ("n", "k", "d"), [(1, 1, 1), (7, 17, 63), (257, 33, 64), (130, 21, 1), (65, 1001, 7), (99, 40, 1100)]
)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-22, 0), (1e18, 0), (1, 1000)])
def test_assign_words_returns_nearest_word(n, k, d, scale, offset, rng):
    x, words = ((rng.standard_t(3, (rows, d)) * scale + offset).astype(np.float32) for rows in (n, k))
    labels = assign_words(x, words)
    assert labels.dtype == np.int32
    assert_nearest(x, words, labels)


@every_isa
@pytest.mark.slow
def test_assign_words_resolves_near_ties(rng):
    words = rng.standard_normal((200, 64)).astype(np.float32)
    first, second = rng.permutation(words), rng.permutation(words)
    fraction = 0.5 + rng.choice([-1, 1], (25, 200, 1)) * np.logspace(-5.5, -3, 25)[:, None, None]
    x = (fraction * first + (1 - fraction) * second).reshape(-1, 64).astype(np.float32)
    assert_nearest(x, words, assign_words(x, words))
    words[0] *= 300  # one outlying word makes int16 coarse for all the others
    assert_nearest(x, words, assign_words(x, words))


@every_isa
@pytest.mark.parametrize(("k", "d", "n_wide"), [(80, 4, 1), (203, 64, 16), (97, 33, 5), (1001, 130, 40)])
@pytest.mark.parametrize("tail_scale", [0, 1e-3, 0.1])
def test_assign_words_pruning_keeps_nearest_word(k, d, n_wide, tail_scale, rng):
    scales = rng.permutation(np.where(np.arange(d) < n_wide, 1, tail_scale))
    words = (rng.standard_normal((k, d)) * scales).astype(np.float32)
    words[k // 2 :, scales == 1] = words[: k - k // 2, scales == 1]  # duplicates except in the tail
    noise = rng.standard_normal((333, d)) * np.logspace(-4, 1, 333)[:, None]
    x = (words[rng.integers(k, size=333)] + noise).astype(np.float32)
    assert_nearest(x, words, assign_words(x, words))


@every_isa
def test_assign_words_breaks_ties_by_lowest_index(descriptors):
    words = np.tile(descriptors[::400], (2, 1))
    labels = assign_words(descriptors, words, n_threads=1)
    assert labels.max() < len(words) // 2
    assert_array_equal(assign_words(descriptors, words, n_threads=3), labels)
    assert_array_equal(assign_words(np.asfortranarray(descriptors[5:90], np.float64), words), labels[5:90])


@every_isa
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_assign_words_reports_index_of_invalid_row(descriptors, value):
    x = descriptors.astype(np.float64)
    x[9001, 63] = value
    with pytest.raises(InputError, match="row 9001 of descriptors"):
        assign_words(x, descriptors[:50], n_threads=2)
    with pytest.raises(InputError, match="row 1 of words"):
        assign_words(descriptors, x[9000:9050])


def test_assign_words_validates_shapes():
    assert assign_words(np.empty((0, 4)), np.eye(4)).shape == (0,)
    with pytest.raises(InputError, match=r"descriptors must have shape \(rows, 4\)"):
        assign_words(np.eye(3), np.eye(4))
    with pytest.raises(InputError, match="at least one word"):
        assign_words(np.eye(4), np.empty((0, 4)))


@every_isa
@pytest.mark.parametrize(("k", "d"), [(1, 3), (7, 2), (30, 17)])
def test_codebook_fit_matches_reference_lloyd(k, d, rng):
    x = rng.standard_normal((1500, d), dtype=np.float32) + 3
    codebook = Codebook(k, init=x[:k], max_iter=12, tol=0).fit(x)
    assert_allclose(codebook.cluster_centers_, naive.run_lloyd_iterations(x, x[:k], 12), atol=1e-6)
    assert_array_equal(codebook.labels_, codebook.predict(x))
    assert codebook.inertia_ == pytest.approx(
        naive.compute_squared_distances(x, codebook.cluster_centers_).min(axis=1).sum()
    )


@every_isa
@pytest.mark.parametrize("max_iter", [1, 4, 25])
@pytest.mark.slow
def test_codebook_fit_labels_are_current_after_pruning(descriptors, max_iter):
    codebook = Codebook(120, init="random", max_iter=max_iter, tol=0).fit(descriptors)
    assert_array_equal(codebook.labels_, codebook.predict(descriptors))
    assert_nearest(descriptors, codebook.cluster_centers_, codebook.labels_)


def test_codebook_inertia_matches_scikit_learn(descriptors):
    start = Codebook(60, max_iter=1).fit(descriptors).cluster_centers_
    actual = Codebook(60, init=start, max_iter=50, tol=0).fit(descriptors)
    assert actual.inertia_ == pytest.approx(
        KMeans(60, init=start, max_iter=50, tol=0).fit(descriptors).inertia_, rel=1e-3
    )
    assert_nearest(descriptors, actual.cluster_centers_, actual.labels_)
    assert Codebook(60, init=start, tol=0.1).fit(descriptors).n_iter_ < actual.n_iter_


def test_codebook_kmeans_plus_plus_finds_small_distant_clusters(rng):
    x = np.r_[rng.normal(0, 0.01, (300, 5)), 50 * np.eye(5)]
    assert sorted(Codebook(6).fit(x).counts_) == [1, 1, 1, 1, 1, 300]


def fit_words(descriptors, n_jobs, seed=1):
    return Codebook(40, random_state=seed, n_jobs=n_jobs).fit(descriptors).cluster_centers_


def test_codebook_fit_is_invariant_to_thread_count(descriptors):
    for n_jobs in (2, 5):
        assert_array_equal(fit_words(descriptors, n_jobs), fit_words(descriptors, 1))
    assert not np.array_equal(fit_words(descriptors, 1, seed=2), fit_words(descriptors, 1))


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.forks
def test_codebook_fit_gives_same_words_after_fork(descriptors):
    expected = fit_words(descriptors, 2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(fit_words, (descriptors, 2)).get(60), expected)


def test_codebook_fit_reseeds_empty_clusters(descriptors):
    start = np.r_[np.tile(descriptors[500], (5, 1)), np.full((5, 64), 9)]
    assert Codebook(10, init=start).fit(descriptors).counts_.min() > 20
    with pytest.warns(ConvergenceWarning, match="2 of 5"):
        assert Codebook(5).fit(np.tile(np.eye(2), (10, 1))).inertia_ == 0


def test_codebook_partial_fit_approximates_fit(descriptors, rng):
    online = Codebook(30)
    for batch in np.array_split(rng.permutation(descriptors), 20):
        online.partial_fit(batch)
    assert online.counts_.sum() == len(descriptors)
    assert -online.score(descriptors) < 1.1 * Codebook(30).fit(descriptors).inertia_
    assert_allclose(
        Codebook(1).fit(descriptors[:9]).partial_fit(descriptors[9:]).cluster_centers_[0],
        descriptors.mean(axis=0, dtype=float),
        atol=1e-6,
    )


def test_codebook_fit_rejects_fewer_samples_than_words():
    with pytest.raises(ValueError, match=r"n_words=200.*n_samples=12"):
        Codebook().fit(np.eye(12))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_codebook_preserves_precision_of_columns_of_different_scale(method):
    features = radiomics(np.maximum(load_xray_stack(8, 1024), 200)).astype(np.float32)
    assert features.max() > 1e10
    codebook = getattr(Codebook(1, init=np.zeros((1, 93))), method)(features)
    assert_allclose(codebook.cluster_centers_[0], features.mean(axis=0, dtype=np.float64), rtol=1e-6)
    codebook = getattr(Codebook(3), method)(features)
    assert_nearest(features, codebook.cluster_centers_, codebook.predict(features))


def test_codebook_fit_rejects_values_whose_squares_overflow():
    with pytest.raises(InputError, match="row 1 of X"):
        Codebook(2).fit([[0, 1], [1e20, 0], [1, 1]])
