import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import load_xray

from fastcxr.exceptions import InputError
from fastcxr.kernels import grid_surf, integral_image

pytestmark = [pytest.mark.usefixtures("every_isa"), pytest.mark.real_data_optional, pytest.mark.native]


@pytest.mark.parametrize("dtype", ["u1", "u2", "i1", "i2", ">i2", "i8", "u4", "bool", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 15), (9, 16), (6, 2100)])
def test_integral_image_matches_cumsum(shape, dtype, rng):
    image = (rng.integers(-(2**40), 2**40, shape) if dtype[0] != "f" else rng.standard_normal(shape)).astype(dtype)
    sum_type = np.float64 if dtype[0] == "f" else np.int64
    expected = np.pad(image.astype(sum_type).cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
    assert integral_image(image).dtype == sum_type
    assert np.abs(integral_image(image) - expected).max() <= (1e-11 if dtype[0] == "f" else 0)


@pytest.mark.parametrize("value", [np.uint16(65535), np.int16(-32768)])
def test_integral_image_is_exact_beyond_32_bits(value):
    assert integral_image(np.full((1, 70_003), value))[1].tolist() == [int(value) * n for n in range(70_004)]


def test_integral_image_is_exact_on_large_image_and_rejects_overflow():
    assert integral_image(np.full((4000, 4001), 65535, np.uint16))[-1, -2:].tolist() == [
        65535 * 4000 * n for n in (4000, 4001)
    ]
    with pytest.raises(InputError, match="overflow"):
        integral_image(np.full((2, 2), 2**62))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
def test_grid_surf_matches_reference(dtype):
    image = load_xray(1, (45, 70))
    image = {"uint8": image, "uint16": image * np.uint16(201)}.get(dtype, image / 255 - 0.2).astype(dtype)
    assert_allclose(grid_surf(image), naive.compute_grid_surf(image), atol=1e-5)


@pytest.mark.parametrize("seed", range(15))
def test_grid_surf_matches_reference_for_random_parameters(seed):
    rng = np.random.default_rng(seed)
    step, widths = int(rng.integers(3, 30)), (int(rng.integers(8, 25)), int(rng.integers(8, 200)))
    image = rng.integers(0, 65536, rng.integers(24, 70, 2), dtype=np.uint16)
    descriptors, keypoints = grid_surf(image, step, widths, return_keypoints=True)
    assert_allclose(descriptors, naive.compute_grid_surf(image, step, widths), atol=1e-6)
    assert_allclose(descriptors[::7], naive.compute_grid_surf(image, points=keypoints[::7]), atol=1e-6)


def test_grid_surf_resolves_one_grey_level_in_large_image(rng):
    image = rng.integers(65534, 65536, (4000, 4000), dtype=np.uint16)
    descriptors, keypoints = grid_surf(image, 31, (32, 1024), return_keypoints=True)
    indices = np.r_[0, -1, rng.integers(len(keypoints), size=6)]
    assert_allclose(descriptors[indices], naive.compute_grid_surf(image, points=keypoints[indices]), atol=1e-6)


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.slow
def test_grid_surf_does_not_overflow_at_maximum_contrast(dtype):
    image = np.zeros((200, 200), dtype)
    image[:, 100:] = 65535 if dtype == "uint16" else 0.99999
    descriptors, keypoints = grid_surf(image, 64, (20, 1024), return_keypoints=True)
    assert_allclose(descriptors, naive.compute_grid_surf(image, points=keypoints), atol=1e-6)


def test_grid_surf_matches_reference_at_tile_boundaries():
    image = load_xray(0, (1100, 700))
    descriptors, keypoints = grid_surf(image, return_keypoints=True)
    near = (np.abs(keypoints[:, :2] - [350, 550]) < 13).all(axis=1)
    assert_allclose(descriptors[near], naive.compute_grid_surf(image, points=keypoints[near]), atol=1e-6)


def test_grid_surf_keypoints_match_published_grid():
    descriptors, keypoints = grid_surf(load_xray(), return_keypoints=True)
    assert descriptors.shape == (10_000, 64)
    assert keypoints[[0, 1, 50, -1]].tolist() == [[3, 3, 32], [3, 11, 32], [11, 3, 32], [395, 395, 128]]


def test_grid_surf_of_constant_image_is_zero():
    for value in (np.uint8(200), np.float32(0.3), 1e9):
        assert_array_equal(grid_surf(np.full((40, 40), value)), 0)


def test_grid_surf_reports_minimum_image_size():
    with pytest.raises(InputError, match=r"needs \(32, 32\)"):
        grid_surf(np.zeros((31, 400)))
    with pytest.raises(InputError, match="block_widths"):
        grid_surf(load_xray(), block_widths=())
