from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy_dcv import fit_dcv
from processes import run_python
from sample_data import DATA_DIRECTORY, requires_real_data
from scipy.linalg import eigh
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from fastcxr import DCV, SVM
from fastcxr.model_selection.folds import assign_folds, predict_out_of_fold
from fastcxr.models.calibration import compute_class_scores

TOPIC = "DCV"


def test_dcv_fit(compare_timing, features):
    fitted = compare_timing(
        "DCV fit, 1152 × 20,736", lambda: DCV().fit(*features), {"plain NumPy": lambda: fit_dcv(*features)}, 5
    )
    assert np.linalg.svd(fitted.components_ @ fit_dcv(*features).T)[1].min() > 0.999


def test_dcv_fit_against_scipy(compare_timing, features):
    """NumPy's `eigh` computes in float64 for any input, whereas SciPy's stays in float32."""
    peer = partial(fit_dcv, *features, eigh=partial(eigh, driver="evd", overwrite_a=True, check_finite=False))
    compare_timing(
        "DCV fit, 1152 × 20,736, beside SciPy", lambda: DCV().fit(*features), {"NumPy, SciPy's float32 `eigh`": peer}, 5
    )


def test_dcv_ten_folds(compare_timing, features):
    X, y = features
    groups = np.arange(len(y))
    folds = assign_folds(y, groups, 10, 0)

    def refit():
        for fold in range(10):
            reduced = X @ fit_dcv(X[folds != fold], y[folds != fold]).T
            SVC(kernel="linear").fit(reduced[folds != fold], y[folds != fold]).decision_function(reduced[folds == fold])

    compare_timing(
        "DCV and SVM, ten folds",
        lambda: predict_out_of_fold(make_pipeline(DCV(), SVM()), X, y, groups, folds, compute_class_scores),
        {"plain NumPy, refitted": refit},
        rounds=3,
        peer_rounds=2,
    )


@requires_real_data
def test_evaluate_against_script(compare_timing):
    manifest, script = DATA_DIRECTORY / "cxr" / "manifest.csv", Path(__file__).with_name("study_script.py")
    compare_timing(
        "`evaluate`, 1,732 images, with baselines, all cores",
        lambda: run_python("-m", "fastcxr", "evaluate", manifest, "--recipe", "hog-dcv", "--positive", "covid"),
        {"a script of OpenCV, NumPy and scikit-learn, without baselines": lambda: run_python(script, manifest)},
        rounds=2,
        peer_rounds=1,
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dcv_projection(compare_timing, features, dtype):
    dcv, X = DCV().fit(*features), features[0].astype(dtype)
    W = dcv.components_.T.astype(dtype)
    layouts = {"NumPy `X @ W`": np.ascontiguousarray(W), "NumPy `X @ W`, Fortran W": np.asfortranarray(W)}
    peers = {name: lambda W=W: X @ W for name, W in layouts.items()}
    compare_timing(f"`DCV.transform`, 1152 × 20,736 to 3, {dtype}", lambda: dcv.transform(X), peers)
