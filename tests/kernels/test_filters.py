"""Saved models were trained on OpenCV's filters, so ours must keep their values."""

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sample_data import load_xray
from scipy import ndimage, signal

from fastcxr.features.filters import apply_filter, apply_gaussian_blur
from fastcxr.kernels._stencil import correlate

pytestmark = pytest.mark.usefixtures("every_isa")
EPSILON = np.finfo(np.float32).eps


@pytest.fixture(params=[(1, 1), (9, 5), (20, 16), (67, 147)], ids=str)
def image(request):
    return load_xray(0, request.param) / np.float32(255)


def test_correlate_matches_scipy(image, rng):
    taps = rng.standard_normal((7, 1))
    for kernel in (taps, taps.T, taps + taps[::-1], taps - taps[::-1], 0 * taps, rng.integers(-1, 2, (3, 5))):
        padded = np.pad(image, [(side // 2,) for side in kernel.shape])
        expected = signal.correlate2d(padded.astype(np.float64), kernel, "valid")
        assert_allclose(correlate(padded, kernel), expected, rtol=0, atol=kernel.size * EPSILON * np.abs(kernel).sum())


@pytest.mark.parametrize("sigma", [1, 1.3, 2.0625, 4, 16])
def test_blur_and_laplacian_match_opencv(image, sigma):
    blurred = cv2.GaussianBlur(image, (0, 0), sigma, borderType=cv2.BORDER_REPLICATE)
    assert_allclose(apply_gaussian_blur(image, sigma), blurred, atol=8 * EPSILON)
    expected = cv2.Laplacian(cv2.GaussianBlur(image, (0, 0), sigma), -1, scale=sigma**2)
    assert_allclose(apply_filter(image, f"log-{sigma}"), expected, atol=32 * EPSILON * sigma**2)


@pytest.mark.parametrize(("wavelength", "angle"), [(2, 135), (8, 0), (8, 45), (5, 90)])
def test_gabor_filter_matches_2d_correlation(wavelength, angle):
    image, sigma, theta = load_xray(0, (40, 53)) / np.float32(255), 0.56 * wavelength, np.radians(angle)
    y, x = np.indices([2 * round(3 * sigma) + 1] * 2) - round(3 * sigma)
    window = np.exp(-(x**2 + y**2) / (2 * sigma**2))
    window /= window.sum()
    wave = window * np.exp(2j * np.pi * (x * np.cos(theta) + y * np.sin(theta)) / wavelength)
    expected = np.abs(ndimage.correlate(image.astype(float), wave - wave.sum().real * window, mode="mirror"))
    assert_allclose(apply_filter(image, f"gabor-{wavelength}-{angle}"), expected, atol=8 * EPSILON)
