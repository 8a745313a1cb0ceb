"""Affine resampling and filled polygons."""

import cv2
import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skimage.measure import points_in_poly

from fastcxr import kernels
from fastcxr.exceptions import InputError
from fastcxr.kernels.internal import PixelValueError, fill_polygons, warp_affine

pytestmark = pytest.mark.native

WHITE_LEVELS = {np.uint8: 255, np.uint16: 65535, np.float32: 1, np.float64: 1}


def make_rotation(image_shape, angle, zoom=1.0):
    """Return an affine map that rotates about the image's centre."""
    size = np.array(image_shape[::-1])
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * size * zoom
    return np.c_[linear, (size - linear.sum(axis=1)) / 2]


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("dtype", WHITE_LEVELS)
def test_warp_affine_matches_reference(rng, dtype):
    for source, shape in [
        ((1, 1), (3, 2)),
        ((5, 15), (17, 33)),
        ((67, 17), (1, 1)),
        ((70, 131), (19, 15)),
        ((33, 200), (35, 47)),
    ]:
        image = (rng.random(source) * WHITE_LEVELS[dtype]).astype(dtype)
        for angle, zoom in [(0, 1), (0.02, 0.9), (-0.2, 1.4), (0.75, 0.2), (np.pi / 2, 1), (3, 30)]:
            affine = make_rotation(source, angle, zoom)
            assert_allclose(
                warp_affine(image, affine, shape),
                naive.warp_image(image / WHITE_LEVELS[dtype], affine, shape),
                atol=1e-4,
            )


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize(("source", "shape"), [((3000, 301), (256, 31)), ((31, 3000), (16, 256)), ((20, 21), (77, 90))])
def test_warp_affine_of_full_image_matches_resize(rng, source, shape):
    image = rng.integers(0, 65536, source, np.uint16)
    assert_allclose(
        warp_affine(image, make_rotation(source, 0), shape, True), kernels.resize(image, shape, stretch=True), atol=1e-5
    )


@pytest.mark.parametrize("angle", [0.1, -0.7, 2])
def test_warp_affine_matches_opencv_on_smooth_images(rng, angle):
    image = cv2.GaussianBlur(rng.random((90, 90), np.float32), (0, 0), 4)
    affine = make_rotation(image.shape, angle, 0.6)
    in_indices = np.c_[affine[:, :2] / 50, affine @ [0.01, 0.01, 1] - 0.5]
    expected = cv2.warpAffine(image, in_indices, (50, 50), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    assert_allclose(warp_affine(image, affine, 50), expected, atol=0.01 * np.ptp(image))


def test_warp_affine_does_not_alias():
    stripes = (np.add.outer(np.arange(500), np.arange(500)) % 3 == 0).astype(np.float32)
    assert_allclose(warp_affine(stripes, make_rotation(stripes.shape, 0.1, 0.8), 64), 1 / 3, atol=0.005)


@pytest.mark.usefixtures("every_isa")
def test_warp_affine_preserves_constants_and_replicates_edges():
    assert np.ptp(warp_affine(np.full((90, 200), 77, np.uint8), make_rotation((90, 200), 0.3, 1.5), 40)) == 0
    assert not warp_affine(np.full((9, 9), 0.3), make_rotation((9, 9), 0.3), 20, stretch=True).any()
    image = np.arange(400.0).reshape(20, 20)
    assert_allclose(warp_affine(image, [[30, 0, -5], [0, 30, -5]], 30), np.pad(image, 5, mode="edge"), atol=1e-3)


@pytest.mark.usefixtures("every_isa")
def test_warp_affine_stays_within_input_range(rng):
    image = rng.uniform(1, 2, (40, 70))
    for affine in rng.choice([0, 0, 1e-30, 1e-7, -1, 33, 1e5, -1e9, 1e9], (300, 2, 3)):
        assert np.abs(warp_affine(image, affine, (5, 18)) - 1.5).max() <= 0.5001, affine


def test_warp_affine_is_invariant_to_memory_layout(rng):
    image, affine = rng.integers(0, 4096, (40, 70), np.uint16), make_rotation((40, 70), 0.1)
    for variant in (np.asfortranarray(image), image.astype(">u2"), image[::-1].copy()[::-1]):
        assert_array_equal(warp_affine(variant, np.asfortranarray(affine), 20), warp_affine(image, affine.tolist(), 20))


def test_warp_affine_rejects_invalid_input():
    with pytest.raises(PixelValueError, match="contains NaN"):
        warp_affine(np.full((9, 9), np.nan), make_rotation((9, 9), 0), 4)
    for affine in (np.eye(3), np.full((2, 3), np.nan)):
        with pytest.raises(InputError, match="affine must be 2 × 3"):
            warp_affine(np.ones((9, 9)), affine, 4)


@pytest.mark.parametrize("shape", [(1, 1), (7, 40), (33, 17)])
def test_fill_polygons_matches_point_in_polygon(rng, shape):
    centres = np.indices(shape)[::-1].reshape(2, -1).T + 0.5
    for polygons in rng.uniform(-0.5, 1.5, (20, 2, 9, 2)) * shape[::-1]:
        first, second = (points_in_poly(centres, polygon).reshape(shape) for polygon in polygons)
        assert_array_equal(fill_polygons(polygons, shape), np.where(second, 2, first))
