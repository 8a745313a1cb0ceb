import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastcxr import DCV, LinearRidge
from fastcxr.linalg.samples import Samples, take_samples, unpack_samples
from fastcxr.model_selection.shared_fits import can_share_fits, share_fits

X = np.random.default_rng(0).normal(size=(12, 3))
Y = np.arange(12) % 2
ROWS = np.array([7, 2, 4, 9])


def test_pack_returns_matrix_without_metadata():
    assert Samples(X).pack() is X


@pytest.mark.parametrize("table", [None, pd.DataFrame({"age": np.arange(12)})], ids=["array", "table"])
def test_take_samples_restricts_refit_to_selected_rows(table):
    packed = Samples(X, table, refit=lambda train: X - X[train].mean(axis=0)).pack()
    assert isinstance(packed, np.ndarray) == (table is None)
    subset = unpack_samples(take_samples(packed, ROWS))
    assert_array_equal(subset.matrix, X[ROWS])
    assert subset.refit is not None
    assert_allclose(subset.refit(np.array([0, 1])), X[ROWS] - X[ROWS[:2]].mean(axis=0))
    if table is not None:
        assert_array_equal(subset.table["age"], ROWS)


def test_share_fits_preserves_rows_and_outputs():
    [samples] = share_fits(LinearRidge(), Samples(X), Y, [ROWS])
    assert_array_equal(np.asarray(samples[ROWS]), X[ROWS])
    cached = LinearRidge().fit(samples[ROWS], Y[ROWS])
    assert_allclose(cached.decision_function(samples), LinearRidge().fit(X[ROWS], Y[ROWS]).decision_function(X))


def test_can_share_fits_excludes_subclasses_stateful_steps_and_refitted_features():
    class CustomRidge(LinearRidge):
        pass

    assert can_share_fits(LinearRidge(), Samples(X))
    assert not can_share_fits(CustomRidge(), Samples(X))
    assert not can_share_fits(DCV(keep_state=True), Samples(X))
    assert not can_share_fits(LinearRidge(), Samples(X, refit=lambda train: X))
