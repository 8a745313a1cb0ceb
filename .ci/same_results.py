"""Writes models, predictions and LBP codes, to compare on another machine. Usage: write|check DIRECTORY"""

import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import fastcxr
from fastcxr import kernels
from fastcxr.phantoms import write_phantom_study

RECIPES = {
    "chest": {"name": "chest"},
    "hog-dcv": {"name": "hog-dcv"},
    "bof": {"name": "bof", "size": 128},
    "aligned": {"name": "aligned"},
    "texture": {"features": "lbp,radiomics", "size": 128},
}
TEST_FILTER = "patient contains phantom-00"
TOLERANCE = 1e-3  # of a probability


def compute_lbp_codes(directory):
    images = [fastcxr.read_image(path) for path in fastcxr.load_dataset(directory / "manifest.csv").paths[:2]]
    images += [images[0].astype(np.uint16) * 257, images[0] / np.float32(255), images[0] / 255]
    rings = [(8, 1), (8, 2.5), (16, 2), (24, 3)]
    return np.array([kernels.lbp(image, *ring, method="default") for image in images for ring in rings])


def predict_test_images(directory, name):
    test_dataset = fastcxr.load_dataset(directory / "manifest.csv", where=TEST_FILTER)
    return fastcxr.predict(fastcxr.load_model(directory / f"{name}.model"), test_dataset)


def write_results(directory):
    dataset = fastcxr.load_dataset(write_phantom_study(directory, patients=50, size=200), where=f"not {TEST_FILTER}")
    np.save(directory / "codes.npy", compute_lbp_codes(directory))
    for name, parameters in RECIPES.items():
        model = fastcxr.train(dataset, fastcxr.make_recipe(**parameters))
        fastcxr.save_model(model, directory / f"{name}.model")
        table = predict_test_images(directory, name)
        assert table.prediction.nunique() == 2, f"{name} predicts only one class, so the comparison would be trivial"
        np.savez(directory / name, p=table.p_opacity, prediction=table.prediction.to_numpy(str))


def check_results(directory):
    for isa in kernels.available_isas():
        kernels.use_isa(isa)
        assert_array_equal(compute_lbp_codes(directory), np.load(directory / "codes.npy"))
        differences = []
        for name in RECIPES:
            table, expected = predict_test_images(directory, name), np.load(directory / f"{name}.npz")
            assert_array_equal(table.prediction.to_numpy(str), expected["prediction"], err_msg=name)
            assert_allclose(table.p_opacity, expected["p"], rtol=0, atol=TOLERANCE, err_msg=name)
            differences.append(f"{name} {np.abs(table.p_opacity - expected['p']).max():.0e}")
        print(f"{isa}: the same LBP codes and decisions. Probabilities differ by at most:", ", ".join(differences))


if __name__ == "__main__":
    {"write": write_results, "check": check_results}[sys.argv[1]](Path(sys.argv[2]))
