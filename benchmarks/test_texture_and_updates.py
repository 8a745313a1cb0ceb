import copy

import numpy as np
import pandas as pd
import pytest
from sample_data import compute_pyradiomics, load_xray
from skimage import feature

from fastcxr import DCV, MRMR, find_lungs, kernels

TOPIC = "Texture, selection and updates"


@pytest.mark.parametrize("size", [400, 2001])
def test_lbp(compare_timing, size):
    image = load_xray(5, size)
    peers = {"scikit-image": lambda: feature.local_binary_pattern(image, 8, 1, "uniform")}
    compare_timing(f"LBP (8, 1), {size}²", lambda: kernels.lbp(image), peers, 50, 5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [128, 400, 1024])
def test_radiomics(compare_timing, size):
    image = load_xray(5, size)
    compute_pyradiomics(image)
    compare_timing(
        f"93 radiomic features, {size}², 32 bins",
        lambda: kernels.radiomics(image),
        {"pyradiomics": lambda: compute_pyradiomics(image)},
        50,
        5,
    )


@pytest.mark.filterwarnings("ignore")
def test_masked_radiomics(compare_timing):
    lungs = find_lungs(image := load_xray(5)).mask > 0
    compute_pyradiomics(image, lungs)
    peers = {"pyradiomics": lambda: compute_pyradiomics(image, lungs)}
    compare_timing("93 radiomic features, 400², in the lungs", lambda: kernels.radiomics(image, lungs), peers, 200, 10)


@pytest.mark.scale
@pytest.mark.filterwarnings("ignore")
def test_mrmr(compare_timing, features):
    mrmr = pytest.importorskip("mrmr")
    X, y, peer_selection = features[0][:1000], features[1][:1000], []
    peers = {
        "mrmr-selection": lambda: peer_selection.extend(
            mrmr.mrmr_classif(pd.DataFrame(X), pd.Series(y), 50, n_jobs=1, show_progress=False)
        )
    }
    assert (
        compare_timing(
            "mRMR, 50 of 20,736 features, 1,000 rows", lambda: MRMR(50).fit(X, y), peers, 3, 1
        ).selected_.tolist()
        == peer_selection
    )


def test_dcv_partial_fit(compare_timing, features):
    X, y = features
    fitted = DCV(keep_state=True).fit(X[:1000], y[:1000])
    peers = {"refitting with fastcxr": lambda: DCV().fit(X[:1010], y[:1010])}
    compare_timing(
        "Adding 10 samples to a DCV of 1,000 × 20,736",
        lambda: copy.copy(fitted).partial_fit(X[1000:1010], y[1000:1010]),
        peers,
        10,
    )


def test_dcv_partial_fit_drift_with_truncated_state(record_measurement, features):
    order = np.random.default_rng(0).permutation(1000)
    X, y, angles = features[0][order], features[1][order], []
    refit = DCV().fit(X, y)
    for rank in (None, 700, 400):
        dcv = DCV(state_rank=rank)
        for rows in np.split(np.arange(1000), 10):
            dcv.partial_fit(X[rows], y[rows])
        angles.append(np.degrees(np.arccos(min(1, np.linalg.svd(dcv.components_ @ refit.components_.T)[1].min()))))
    record_measurement(
        f"After ten updates to 1,000 × 20,736, where a refit removes {refit.n_removed_} directions, DCV's space lies "
        f"{angles[0]:.2g}° from a refit's with the whole state, {angles[1]:.2g}° with `state_rank=700` and "
        f"{angles[2]:.2g}° with 400."
    )
