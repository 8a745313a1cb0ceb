import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

from fastcxr._utils.matrix import RowSubset
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.kernels import _top_k
from fastcxr.kernels.internal import find_top_k


def compute_distances(references, queries, metric="euclidean"):
    references, queries = references.astype(np.float64), queries.astype(np.float64)
    if metric == "euclidean":
        return cdist(queries, references)
    references, queries = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (references, queries))
    return cdist(queries, references, "sqeuclidean") / 2


def assert_top_k(result, distances, rtol=1e-12):
    expected = np.argsort(distances, axis=1, kind="stable")[:, : result.indices.shape[1]]
    expected_distances = np.take_along_axis(distances, expected, 1)
    np.testing.assert_array_equal(result.indices, np.where(np.isinf(expected_distances), -1, expected))
    np.testing.assert_allclose(result.distances, expected_distances, rtol=rtol)


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("reference_count", "query_count", "width", "k"),
    [(1, 1, 1, 1), (7, 17, 3, 7), (301, 65, 129, 5), (95, 3, 1031, 10)],
)
def test_find_top_k_matches_float64(reference_count, query_count, width, k, dtype):
    rng = np.random.default_rng(0)
    references, queries = (rng.standard_normal((n, width)).astype(dtype) for n in (reference_count, query_count))
    for metric in ("euclidean", "cosine"):
        assert_top_k(find_top_k(references, queries, k, metric=metric), compute_distances(references, queries, metric))


DISTRIBUTIONS = {
    "large_offset": lambda rng, shape: 1e5 + rng.standard_normal(shape),
    "distant_clusters": lambda rng, shape: rng.choice([-1e5, 1e5], (shape[0], 1)) + rng.standard_normal(shape),
    "heavy_tails": lambda rng, shape: rng.standard_cauchy(shape),
    "mixed_scales": lambda rng, shape: 10 ** rng.uniform(-30, 30, (shape[0], 1)) * rng.standard_normal(shape),
    "tiny": lambda rng, shape: 1e-22 * rng.standard_normal(shape),
    # Parallel rows of equal values reach the limit of the int16 sums, and sparse rows that of the codes.
    "parallel": lambda rng, shape: rng.standard_normal((shape[0], 1)) * np.ones(shape),
    "sparse": lambda rng, shape: rng.standard_normal((shape[0], 1)) * (np.arange(shape[1]) % 32 == 0),
    "ties": lambda rng, shape: rng.integers(0, 2, (20, shape[1]))[rng.integers(0, 20, shape[0])],
}


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_find_top_k_is_exact_on_any_distribution(distribution):
    rows = DISTRIBUTIONS[distribution](np.random.default_rng(1), (300, 200)).astype(np.float32)
    result = find_top_k(rows[:260], rows[250:], 4)
    distances = compute_distances(rows[:260], rows[250:])
    np.testing.assert_allclose(result.distances, np.sort(distances)[:, :4], rtol=1e-12)
    if distribution != "mixed_scales":  # there, rounding decides between the many rows that are nearly zero
        assert_top_k(result, distances)


def test_find_top_k_cosine_is_exact_with_a_large_offset():
    rows = (1e5 + np.random.default_rng(0).standard_normal((200, 40))).astype(np.float32)
    result = find_top_k(rows[:150], rows[150:], 5, metric="cosine")
    assert_top_k(result, compute_distances(rows[:150], rows[150:], "cosine"), rtol=1e-8)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_find_top_k_matches_scikit_learn(metric):
    rows = np.random.default_rng(0).standard_normal((120, 5))
    rows[3] = 0
    distances, indices = NearestNeighbors(metric=metric).fit(rows[:100]).kneighbors(rows[100:], 100)
    result = find_top_k(rows[:100], rows[100:], 100, metric=metric)
    np.testing.assert_array_equal(result.indices, indices)
    np.testing.assert_allclose(result.distances, distances, atol=1e-12)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_find_top_k_does_not_depend_on_blocks_or_threads(metric, monkeypatch):
    rows = np.random.default_rng(0).standard_normal((700, 300), dtype=np.float32)
    expected = find_top_k(rows, rows, 6, metric=metric, n_threads=1)
    monkeypatch.setattr(_top_k, "_REFERENCE_BLOCK_VALUES", 300 * 97)
    monkeypatch.setattr(_top_k, "_QUERY_BATCH_VALUES", 300 * 333)
    monkeypatch.setattr("fastcxr.kernels.threads.MIN_VALUES_PER_TASK", 1)
    lazy = RowSubset(rows, np.arange(len(rows)))
    np.testing.assert_equal(find_top_k(lazy, lazy, 6, metric=metric, n_threads=3), expected)


@pytest.mark.usefixtures("every_isa")
def test_find_top_k_applies_every_exclusion():
    rng = np.random.default_rng(0)
    references, queries = rng.standard_normal((90, 4)), rng.standard_normal((70, 4))
    reference_groups, query_groups = rng.integers(0, 4, (90, 2)), rng.integers(0, 4, (70, 2))
    is_valid, stops, limits = rng.random(90) < 0.8, rng.integers(0, 100, 70), rng.uniform(1, 3, 70)
    references[~is_valid] = np.nan
    distances = compute_distances(references, queries)
    shares_group = (query_groups[:, None] == reference_groups).any(axis=2)
    distances[shares_group | ~is_valid | (np.arange(90) >= stops[:, None]) | (distances > limits[:, None])] = np.inf

    rows, groups = np.flatnonzero(is_valid), (reference_groups, query_groups)
    result = find_top_k(
        references, queries, 8, reference_rows=rows, groups=groups, index_stops=stops, max_distances=limits
    )
    assert_top_k(result, distances)


def test_find_top_k_pads_missing_neighbours():
    assert find_top_k(np.eye(2), np.eye(2), 3).indices.tolist() == [[0, 1, -1], [1, 0, -1]]
    assert find_top_k(np.empty((0, 2)), np.eye(2), 1).distances.tolist() == [[np.inf], [np.inf]]
    assert find_top_k(np.eye(2), np.empty((0, 2)), 3).indices.shape == (0, 3)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_find_top_k_rejects_non_finite_rows(value, metric):
    invalid = np.eye(4)
    invalid[2, 1] = value
    with pytest.raises(InputError, match="row 2 of references"):
        find_top_k(invalid, np.eye(4), 1, metric=metric)
    with pytest.raises(InputError, match="row 2 of queries"):
        find_top_k(np.eye(4), invalid, 1, metric=metric)


def test_find_top_k_rejects_invalid_arguments():
    with pytest.raises(InputError):
        find_top_k(np.eye(3), np.eye(4), 1)
    with pytest.raises(InputError):
        find_top_k(np.eye(3), np.eye(3), 1, groups=([0, 1], [0, 1, 2]))
    with pytest.raises(ParameterError):
        find_top_k(np.eye(3), np.eye(3), 0)
