"""`evaluate` from a store, on all cores, at the size of ChestX-ray14.

FASTCXR_BLENDS names a directory with 20 GB of free space, which caches the blended images and their stores.
"""

import os
import time
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from blends import TABLE, TEST_LIST, write_blends
from processes import run_python
from sample_data import DATA_DIRECTORY, requires_real_data
from scipy.linalg.blas import ssyrk
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler

import fastcxr

BLENDS_DIRECTORY = Path(os.environ.get("FASTCXR_BLENDS", ""))
STORES = {
    "aligned": (TABLE, "aligned"),
    "hog-dcv": (TABLE, "hog-dcv"),
    "tenth": ("tenth.csv", "aligned"),
    "classes": ("classes.csv", "hog-dcv"),
}
OFFICIAL_SPLIT = ("--test-where", f"path in @{BLENDS_DIRECTORY / TEST_LIST}")
pytestmark = [
    requires_real_data,
    pytest.mark.scale,
    pytest.mark.skipif(not BLENDS_DIRECTORY.name, reason="FASTCXR_BLENDS is not set"),
]


def get_store_path(name):
    if not (BLENDS_DIRECTORY / TABLE).exists():
        write_blends(DATA_DIRECTORY, BLENDS_DIRECTORY)
    if not (path := BLENDS_DIRECTORY / f"{name}.zarr").exists():
        fastcxr.extract(BLENDS_DIRECTORY / STORES[name][0], path, recipe=STORES[name][1])
    return path


@cache
def time_syrk(name):
    """Return the seconds of the smaller of `X.T @ X` and `X @ X.T`, for the store's matrix in memory."""
    X = fastcxr.open_features(get_store_path(name)).features[:]
    start = time.perf_counter()
    ssyrk(1, X.T, trans=len(X) < X.shape[1], lower=True)
    return time.perf_counter() - start


@cache
def time_evaluate(name, *options):
    task_options = () if name == "classes" else ("--findings", "all")
    command = "evaluate", get_store_path(name), "--recipe", STORES[name][1], *task_options, *options
    return run_python("-m", "fastcxr", *command, measure_memory=True)


@pytest.mark.parametrize(
    ("name", "options", "workload"),
    [
        ("aligned", OFFICIAL_SPLIT, "`aligned`, 112,120 × 5,569, 14 findings, official split"),
        ("aligned", (), "`aligned`, 112,120 × 5,569, 14 findings, ten folds"),
        ("classes", (), "`hog-dcv`, 17,320 × 20,736, four classes, ten folds"),
        ("hog-dcv", OFFICIAL_SPLIT, "`hog-dcv`, 112,120 × 20,736, 14 findings, official split"),
    ],
    ids=["aligned-official", "aligned-folds", "dcv-folds", "dcv-official"],
)
def test_evaluate_against_syrk(record_measurement, name, options, workload):
    syrk_seconds, (seconds, peak) = time_syrk(name), time_evaluate(name, *options)
    record_measurement(
        f"{workload}: {seconds:.0f} s and {peak:.1f} GB, "
        f"or {seconds / syrk_seconds:.1f} times one `syrk` ({syrk_seconds:.0f} s)."
    )


@pytest.mark.parametrize("name", ["tenth", "aligned"])
def test_evaluate_against_scikit_learn(record_measurement, name):
    """The peer only fits and predicts, for all findings at once and with the same outer and inner fold counts."""
    seconds, store = time_evaluate(name)[0], fastcxr.open_features(get_store_path(name))
    X, patients = store.features[:], store.rows["Patient ID"].to_numpy()
    Y = store.rows["Finding Labels"].str.get_dummies().drop(columns="No Finding").to_numpy(np.float32)

    def fit_and_predict(train, test):
        scaler = StandardScaler(copy=False)
        ridge = Ridge(10.0 * X.shape[1], copy_X=False).fit(scaler.fit_transform(X[train]), Y[train])
        return ridge.predict(scaler.transform(X[test]))

    start = time.perf_counter()
    for train, test in GroupKFold(10).split(X, groups=patients):
        fit_and_predict(train, test)
        for inner_train, inner_test in GroupKFold(3).split(train, groups=patients[train]):
            fit_and_predict(train[inner_train], train[inner_test])
    peer_seconds = time.perf_counter() - start
    record_measurement(
        f"`aligned`, {len(X):,} rows, ten folds: {seconds:.0f} s. "
        f"scikit-learn's ridge takes {peer_seconds:.0f} s for the fits alone, or {peer_seconds / seconds:.1f}×."
    )


def test_audit(record_measurement):
    """Time `audit` on 400 and 4,000 image files, and on the complete store."""
    times = []
    for row_count in (400, 4000):
        (BLENDS_DIRECTORY / "part.csv").write_text(
            "\n".join((BLENDS_DIRECTORY / "classes.csv").read_text().splitlines()[: row_count + 1])
        )
        times.append(run_python("-m", "fastcxr", "audit", BLENDS_DIRECTORY / "part.csv")[0])
    seconds, peak = run_python(
        "-m", "fastcxr", "audit", get_store_path("aligned"), "--findings", "all", measure_memory=True
    )
    record_measurement(
        f"`audit` of 400, 4,000 and 112,120 rows: {times[0]:.1f}, {times[1]:.0f} and {seconds:.0f} s, in {peak:.1f} GB."
    )
