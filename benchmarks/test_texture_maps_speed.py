import time
from functools import partial

import cv2
import numpy as np
import pytest
from naive_texture_maps import compute_pyradiomics_maps
from sample_data import create_opencv_hog, load_xray
from skimage import feature

from fastcxr import kernels

TOPIC = "Texture maps, co-occurrence matrices and HoG windows"

ANGLES = np.arange(4) * np.pi / 4
PROPERTIES = ("contrast", "dissimilarity", "homogeneity", "ASM", "energy", "correlation")
BINNINGS = {"bin width 25": ({"bin_width": 25}, {"binWidth": 25}), "32 bins": ({"bin_count": 32}, {"binCount": 32})}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("features", "binning"),
    [
        ("firstorder,glcm", "bin width 25"),
        ("firstorder,glcm", "32 bins"),
        ("firstorder", "bin width 25"),
        ("glcm", "bin width 25"),
        ("glcm_JointEntropy", "bin width 25"),
    ],
)
def test_texture_maps(compare_timing, features, binning):
    """pyradiomics would take minutes, so it is timed on a small image, and its time per pixel is scaled up.

    That time grows with the square of the number of grey levels that occur, so the subsample's first row is replaced
    by values that span the image's levels.
    """
    image, (parameters, settings) = load_xray(5), BINNINGS[binning]
    subsample = np.ascontiguousarray(image[::13, ::13])
    values = np.unique(image)
    subsample[0] = values[np.linspace(0, len(values) - 1, subsample.shape[1]).astype(int)]
    peer_times = []
    for _ in range(2):
        start = time.perf_counter()
        compute_pyradiomics_maps(subsample, None, features.split(","), kernelRadius=2, **settings)
        peer_times.append((time.perf_counter() - start) * image.size / subsample.size)
    compare_timing(
        f"Texture maps ({features}), 400², 5 × 5 window, {binning}",
        partial(kernels.texture_maps, image, radius=2, features=features, **parameters),
        {f"pyradiomics' voxel mode, scaled up from {subsample.size} pixels": min(peer_times)},
        5,
    )


@pytest.mark.parametrize("property_count", [0, 1, 6])
@pytest.mark.parametrize("normed", [False, True])
def test_graycomatrix(compare_timing, normed, property_count):
    image = load_xray(5).copy()  # scikit-image rejects a read-only array

    def compute_properties(module):
        matrices = module.graycomatrix(image, [1], ANGLES, symmetric=normed, normed=normed)
        return [module.graycoprops(matrices, name) for name in PROPERTIES[:property_count]]

    options = ", symmetric and normed" if normed else ""
    compare_timing(
        f"`graycomatrix`, 400², 256 levels, four angles{options}, and `graycoprops` × {property_count}",
        partial(compute_properties, kernels),
        {"scikit-image": partial(compute_properties, feature)},
        20,
    )


@pytest.mark.parametrize("stride", [4, 16])
def test_hog_block_stride(compare_timing, stride):
    image = load_xray(5)
    create_opencv_hog(image.shape)  # skips if the peer cannot run
    peer = cv2.HOGDescriptor((400, 400), (16, 16), (stride, stride), (8, 8), 9, _gammaCorrection=False)
    compare_timing(
        f"HoG 400², cell 8, block stride {stride}",
        lambda: kernels.hog(image, 8, "opencv", block_stride=stride),
        {"OpenCV": lambda: peer.compute(image)},
    )


def test_hog_windows(compare_timing):
    image, peer = load_xray(5), create_opencv_hog((128, 64), 8)
    compare_timing(
        "HoG of 128 × 64 windows, 8 pixels apart, 400², cell 8",
        lambda: kernels.hog_windows(image, (128, 64), 8, "opencv"),
        {"OpenCV": lambda: peer.compute(image, (8, 8))},
    )
