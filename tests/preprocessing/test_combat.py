import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fastcxr import ComBat


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("counts", [(20, 20), (5, 40, 13)])
@pytest.mark.extras
def test_combat_matches_neurocombat(rng, counts):
    oracle = pytest.importorskip("neuroCombat").neuroCombat
    sites = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    shifts, gains = rng.normal(0, 1, (len(counts), 30)), rng.uniform(0.5, 2, (len(counts), 30))
    X = 10 + shifts[sites] + gains[sites] * rng.standard_normal((len(sites), 30))
    expected = oracle(X.T, pd.DataFrame({"site": sites}), "site")["data"].T
    assert np.abs(expected - X).max() > 1
    assert_allclose(ComBat().fit_transform(X, sites=sites.astype(str)), expected, atol=1e-3)
