"""Min-max scaling makes every result independent of an offset, however large, in an array that can represent it."""

import numpy as np
import pytest

import fastcxr
from fastcxr import kernels
from fastcxr.kernels.internal import warp_affine

IMAGES = np.stack([fastcxr.draw_phantom(patient, size=128) for patient in range(2)])
UNIT_IMAGES = IMAGES / 256  # exact in float64 after adding any of the offsets


@pytest.mark.parametrize(
    "extractor",
    [fastcxr.HOG(size=128), fastcxr.HOG(size=96), fastcxr.LBP(size=128), fastcxr.HOG(size=64, align="lungs")],
    ids=repr,
)
@pytest.mark.parametrize("offset", [1e4, -1e9])
def test_transform_ignores_an_offset(extractor, offset):
    expected = extractor.transform(UNIT_IMAGES - UNIT_IMAGES.min(axis=(1, 2), keepdims=True))
    np.testing.assert_array_equal(extractor.transform(UNIT_IMAGES + offset), expected)


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64])
def test_find_lungs_ignores_an_offset(dtype):
    lungs = fastcxr.find_lungs(IMAGES[0].astype(dtype) + 2 * 10**9)
    np.testing.assert_allclose(lungs.outline, fastcxr.find_lungs(IMAGES[0]).outline, atol=0.2)


def test_resize_and_warp_stretch_each_image_from_its_own_offset():
    shifted, affine = UNIT_IMAGES + np.array([0, 1e8])[:, None, None], [[128, 0, 0], [0, 128, 0]]
    expected = kernels.resize(UNIT_IMAGES, 50, stretch=True)

    np.testing.assert_allclose(kernels.resize(shifted, 50, stretch=True), expected, atol=1e-6)
    np.testing.assert_allclose(
        warp_affine(shifted[1], affine, 50, True), warp_affine(UNIT_IMAGES[1], affine, 50, True), atol=1e-6
    )
    assert kernels.resize(shifted, 50)[1].min() == pytest.approx(1e8)


def test_gpu_stack_ignores_an_offset(cupy):
    shifted, extractor = cupy.asarray(UNIT_IMAGES + 1e8), fastcxr.HOG(size=32)

    resized = kernels.resize(shifted, 32, stretch=True).get()

    np.testing.assert_allclose(resized, kernels.resize(UNIT_IMAGES, 32, stretch=True), atol=1e-5)
    np.testing.assert_allclose(extractor.transform(shifted).get(), extractor.transform(UNIT_IMAGES), atol=1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e12])
def test_resize_rejects_invalid_values_on_an_offset(value):
    image = UNIT_IMAGES[0] + (value if value == 1e12 else 1e8)
    image[3, 3] = value
    with pytest.raises(fastcxr.InputError):
        kernels.resize(image, 50, stretch=True)
