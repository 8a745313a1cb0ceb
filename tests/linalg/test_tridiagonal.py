"""LAPACK's size arguments must fit its 32-bit integers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastcxr.exceptions import InputError
from fastcxr.linalg import tridiagonal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_decompose_symmetric_avoids_workspace_above_integer_limit(rng, monkeypatch, dtype):
    samples = rng.standard_normal((60, 80))
    matrix = (samples @ samples.T).astype(dtype)
    expected_values, expected_vectors, _ = tridiagonal.decompose_symmetric(matrix.copy("F"))
    monkeypatch.setattr(tridiagonal, "_MAX_LAPACK_INTEGER", 60 * 60)
    values, vectors, _ = tridiagonal.decompose_symmetric(matrix.copy("F"))
    assert_allclose(values, expected_values, rtol=1e-4)
    assert_allclose(np.abs(vectors.T @ expected_vectors), np.eye(60), atol=1e-3)


def test_decompose_symmetric_rejects_size_argument_above_integer_limit(monkeypatch):
    monkeypatch.setattr(tridiagonal, "_MAX_LAPACK_INTEGER", 10)
    with pytest.raises(InputError):
        tridiagonal.decompose_symmetric(np.eye(20, order="F"))
