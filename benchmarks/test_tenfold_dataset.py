"""Times complete commands on all cores, on the public dataset and on one with ten times as many images."""

import cv2
import numpy as np
import pytest
from processes import run_python
from sample_data import DATA_DIRECTORY, load_real_dataset, requires_real_data
from sklearn.metrics import roc_auc_score

import fastcxr
from fastcxr.models.calibration import compute_class_scores

TOPIC = "Ten times the data"
pytestmark = [requires_real_data, pytest.mark.scale]


@pytest.fixture(scope="module")
def tenfold_manifest(tmp_path_factory):
    """A manifest of ten random crops of every image, each with its own patient ID. Use it only for timing."""
    directory, dataset, rng = tmp_path_factory.mktemp("tenfold"), load_real_dataset(), np.random.default_rng(0)
    lines = ["path,label,patient,source,original"]
    for row, (path, label, patient, source) in enumerate(
        zip(dataset.paths, *map(dataset.role, ("label", "patient", "source")), strict=True)
    ):
        image = cv2.imread(path, cv2.IMREAD_GRAYSCALE)
        for crop_index in range(10):
            top, left, bottom, right = (rng.uniform(0.01, 0.12, 4) * np.tile(image.shape, 2)).astype(int)
            cv2.imwrite(str(directory / f"{row}_{crop_index}.jpg"), image[top:-bottom, left:-right])
            lines.append(f"{row}_{crop_index}.jpg,{label},{patient}-{crop_index},{source},{patient}")
    (directory / "manifest.csv").write_text("\n".join(lines))
    return directory / "manifest.csv"


@pytest.mark.parametrize("command", ["extract", "audit", "evaluate"])
def test_command(record_measurement, tenfold_manifest, tmp_path, command):
    runs = [
        run_python(
            "-m",
            "fastcxr",
            command,
            manifest,
            *["-o", tmp_path / "store", "--overwrite"] * (command == "extract"),
            *["--recipe", "hog-dcv"] * (command == "evaluate"),
            measure_memory=True,
        )
        for manifest in (DATA_DIRECTORY / "cxr" / "manifest.csv", tenfold_manifest)
    ]
    (seconds, peak), (tenfold_seconds, tenfold_peak) = runs
    record_measurement(
        f"`{command}` on 1,732 and 17,320 images: {seconds:.1f} and {tenfold_seconds:.0f} s, "
        f"{peak:.2f} and {tenfold_peak:.2f} GB."
    )


def test_dcv_iterative_against_gram_solver(compare_timing, record_measurement, tenfold_manifest):
    dataset = fastcxr.load_dataset(tenfold_manifest).take(range(0, 17_320, 2))
    X, y = fastcxr.HOG().transform(dataset.paths), np.array(dataset.role("label"))
    train, models = np.unique(dataset.rows.original, return_inverse=True)[1] % 5 < 3, {}

    def fit_dcv(route):
        models[route] = fastcxr.DCV(route=route).fit(X[train], y[train])

    compare_timing(
        f"DCV fit, {train.sum():,} × 20,736, iterating",
        lambda: fit_dcv("auto"),
        {'`route="gram"`': lambda: fit_dcv("gram")},
        1,
    )
    aucs = {}
    for route, dcv in models.items():
        scores = compute_class_scores(fastcxr.SVM().fit(dcv.transform(X[train]), y[train]), dcv.transform(X[~train]))
        aucs[route] = roc_auc_score(y[~train, None] == dcv.classes_, scores)
    angle = np.degrees(np.arccos(np.linalg.svd(models["auto"].components_ @ models["gram"].components_.T)[1].min()))
    record_measurement(
        f"Iterating moves DCV's space by up to {angle:.0f}°, "
        f"and the held-out AUC from {aucs['gram']:.4f} to {aucs['auto']:.4f}."
    )
