import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sample_data import load_xray

from fastcxr.exceptions import InputError
from fastcxr.kernels import resize

pytestmark = [pytest.mark.usefixtures("every_isa"), pytest.mark.real_data_optional, pytest.mark.native]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.parametrize("seed", range(12))
def test_resize_matches_reference(seed, dtype):
    rng = np.random.default_rng(seed)
    shape, size = (tuple(np.exp(rng.uniform(0, 6, 2)).astype(int)) for _ in range(2))
    image = (rng.random(shape) * {"uint8": 255, "uint16": 65535}.get(dtype, 1)).astype(dtype)
    assert_allclose(resize(image, size), naive.resize_image(image, size), atol=2e-6)


@pytest.mark.parametrize("size", [(400, 400), (1500, 1100), (1024, 33)])
def test_resize_matches_pillow(size):
    image = load_xray(0, 1024)
    expected = Image.fromarray(image / np.float32(255)).resize(size[::-1], Image.Resampling.BILINEAR)
    assert_allclose(resize(image, size), expected, atol=1e-6)


def test_resize_to_same_size_only_scales():
    assert_array_equal(resize(load_xray(), 400), load_xray() / np.float32(255))


def test_resize_does_not_alias():
    assert np.ptp(resize(np.indices((1024, 1024))[1] % 2, 400)[:, 2:-2]) < 0.1


def test_resize_preserves_constant_regions():
    image = np.full((517, 733), 201, dtype=np.uint8)
    assert np.ptp(resize(image, 400)) == 0
    assert_array_equal(resize(image, 400, stretch=True), 0)
    image[:100] = 7
    assert np.ptp(resize(image, 400, stretch=True)[100:]) == 0


def test_resize_stretch_maps_each_image_to_unit_range():
    stack = np.stack([load_xray(0, 300), load_xray(0, 300) * 0.01 + 5.0])
    stretched = resize(stack, (97, 131), stretch=True)
    assert stretched.min(axis=(1, 2)).tolist() == [0, 0]
    assert stretched.max(axis=(1, 2)).tolist() == [1, 1]
    assert_allclose(stretched[0], stretched[1], atol=2e-6)


def test_resize_rejects_size_above_limit():
    with pytest.raises(InputError, match="exceeds the limit"):
        resize(load_xray(), 10**6)
