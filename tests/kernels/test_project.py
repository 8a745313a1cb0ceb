import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_array_less

from fastcxr.exceptions import InputError
from fastcxr.kernels import project

pytestmark = [pytest.mark.usefixtures("every_isa"), pytest.mark.native]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 1), (3, 15, 2), (7, 4097, 3), (9, 20_736, 4), (258, 63, 11)])
def test_project_matches_matmul(n, d, k, dtype, rng):
    x, directions = (rng.standard_t(3, (rows, d)).astype(dtype) for rows in (n, k))
    actual = project(x, directions)
    assert actual.dtype == dtype
    x, directions = x.astype(np.longdouble), directions.astype(np.longdouble)
    assert_array_less(np.abs(actual - x @ directions.T), 16 * np.finfo(dtype).eps * np.abs(x) @ np.abs(directions).T)


@pytest.mark.parametrize("k", [1, 3, 5])
def test_project_is_invariant_to_threads_and_batching(k, rng):
    x, directions = rng.random((403, 20_001), dtype=np.float32), rng.random((k, 20_001))
    expected = project(x, directions, n_threads=1)
    assert_array_equal(project(x, directions, n_threads=3), expected)
    assert_array_equal(project(x[5:8], directions), expected[5:8])


def test_project_rejects_invalid_input():
    x = np.ones((5, 40))
    assert project(x[:0], np.ones((2, 40))).shape == (0, 2)
    with pytest.raises(InputError, match=r"directions must have shape \(rows, 40\)"):
        project(x, np.ones((2, 39)))
    x[3, 17] = np.inf
    with pytest.raises(InputError, match="row 3 of samples"):
        project(x, np.zeros((2, 40)))
