"""Seeded random inputs and parameters for pyradiomics, and the comparison of its output with `PyRadiomics`."""

import logging

import numpy as np
import pytest
from sample_data import load_xray

IMAGE_TYPES = ["Original", "Wavelet", "LoG", "Square", "SquareRoot", "Logarithm", "Exponential", "Gradient", "LBP2D"]
# The choices for each setting. A random case sets each with the given probability.
SETTING_CHOICES = {
    "binCount": (0.3, [4, 16, 33]),
    "normalize": (0.3, [True]),
    "removeOutliers": (0.3, [1.5, 3]),
    "interpolator": (0.5, ["sitkBSpline", "sitkLinear", "sitkNearestNeighbor"]),
    "padDistance": (0.3, [0, 10]),
    "preCrop": (0.3, [True]),
    "resegmentShape": (0.3, [True]),
    "distances": (0.25, [[2], [1, 2], [1, 3]]),
    "weightingNorm": (0.25, ["euclidean", "manhattan", "infinity", "no_weighting"]),
    "symmetricalGLCM": (0.15, [False]),
    "gldm_a": (0.15, [1, 2]),
    "voxelArrayShift": (0.3, [300]),
    "wavelet": (0.5, ["haar", "db2", "sym4", "bior1.3"]),
    "level": (0.2, [2]),
    "start_level": (0.2, [1]),
    "gradientUseSpacing": (0.3, [False]),
    "lbp2DRadius": (0.4, [1.5, 2.0]),
    "lbp2DSamples": (0.4, [4, 7]),
    "lbp2DMethod": (0.4, ["default", "ror"]),
}


def run_pyradiomics(parameters, image, mask, **arguments):
    """Return the result of pyradiomics' own extractor, or skip the test if it is not installed."""
    featureextractor = pytest.importorskip("radiomics.featureextractor")
    logging.getLogger("radiomics").setLevel(logging.ERROR)
    with np.errstate(all="ignore"):
        return featureextractor.RadiomicsFeatureExtractor(parameters).execute(image, mask, **arguments)


def make_itk_image(values, spacing, origin=None):
    sitk = pytest.importorskip("SimpleITK")
    image = sitk.GetImageFromArray(values)
    image.SetSpacing(spacing)
    image.SetOrigin(origin or [0] * len(spacing))
    return image


def make_labels(shape, seed=0):
    """Return an ellipse of label 1 with scattered holes, and a stripe of label 2."""
    y, x = np.indices(shape) / np.reshape(shape, (2, 1, 1))
    has_pixel = np.random.default_rng(seed).random(shape) > 0.03
    return np.where(x > 0.8, 2, np.hypot((y - 0.55) / 0.47, (x - 0.4) / 0.3) < 1).astype(np.uint8) * has_pixel


def make_random_case(seed):
    """Return the parameters, the image and the mask of one case."""
    rng = np.random.default_rng(seed)

    def choose(choices):
        return choices[rng.integers(len(choices))]

    shape, slice_axis = tuple(rng.integers(40, 70, 2).tolist()), choose([None, None, None, 0, 0, 1, 2])
    pixels = load_xray(seed % 8, shape) + rng.normal(0, choose([0, 3]), shape)
    dtype, scale, offset = choose([("u1", 0.7, 9), ("u2", 2, 40), ("i2", 2, -200), ("f4", 1.1, -30), ("f8", 1, 0)])
    pixels, labels = (pixels * scale + offset).astype(dtype), make_labels(shape, seed)
    settings = {
        name: choose(choices) for name, (fraction, choices) in SETTING_CHOICES.items() if rng.random() < fraction
    }
    # With NumPy 2, pyradiomics overflows the image's integer type unless binWidth is a float.
    settings |= {"binWidth": choose([7.5, 16.0, 25.0]), "normalizeScale": 50, "label": choose([1, 1, 2])}
    spacing = [choose([1.0, 0.5, 0.7]) for _ in range(2 if slice_axis is None else 3)]
    if rng.random() < (0.15 if slice_axis is None else 0.8):
        settings |= {"force2D": True, "force2Ddimension": choose([0, 1]) if slice_axis is None else slice_axis}
    if rng.random() < 0.4:
        settings["resampledPixelSpacing"] = [choose([0, 0.8, 1, 1.3]) for _ in spacing]
    if rng.random() < 0.3:
        mode, limits = choose(
            [("sigma", [-1.5, 2]), ("relative", [-9, 0.9]), ("absolute", [-500, 400]), ("sigma", [-1])]
        )
        settings |= {"resegmentMode": mode, "resegmentRange": limits}
    image_types = {str(name): {} for name in rng.choice(IMAGE_TYPES, 3, replace=False)}
    if "LoG" in image_types:
        image_types["LoG"] = {"sigma": [1, 2.5], "binWidth": 4.0}
    if slice_axis is not None:
        pixels, labels = np.expand_dims(pixels, slice_axis), np.expand_dims(labels, slice_axis)
        settings["force2Ddimension"] = slice_axis
    origin = choose([None, rng.uniform(-90, 90, len(spacing)).tolist()])
    parameters = {"setting": settings, "imageType": image_types}
    if slice_axis == 1:  # pyradiomics omits shape2D for this axis, by mistake
        parameters["featureClass"] = dict.fromkeys(["shape", "firstorder", "glcm", "gldm", "glrlm", "glszm", "ngtdm"])
    return parameters, make_itk_image(pixels, spacing, origin), make_itk_image(labels, spacing, origin)


def find_differences(actual, expected, rtol=1e-6):
    """Return the entries of two results that differ. They must have the same keys in the same order."""
    assert list(actual) == list(expected)
    differences = {}
    for name, value in expected.items():
        if name.startswith(("diagnostics_Versions", "diagnostics_Configuration")):
            continue
        # These are square roots of a rounding error where the exact value is 0.
        atol = 1e-5 if name.endswith(("Imc2", "MCC")) else 1e-9
        if not (actual[name] == value if isinstance(value, str) else np.allclose(actual[name], value, rtol, atol)):
            differences[name] = (actual[name], value)
    return differences
