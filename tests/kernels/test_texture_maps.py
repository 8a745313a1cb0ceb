from functools import cache

import numpy as np
import pytest
from naive_texture_maps import compute_pyradiomics_maps, compute_window_features
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import load_xray, load_xray_stack

from fastcxr.exceptions import InputError, ParameterError
from fastcxr.kernels import RADIOMICS_NAMES, TEXTURE_MAP_NAMES, radiomics, texture_maps
from fastcxr.kernels.internal import PixelValueError

pytestmark = pytest.mark.native

# These two take a square root, which magnifies rounding errors near zero.
ABSOLUTE_TOLERANCES = {"original_glcm_Imc2": 1e-6, "original_glcm_MCC": 1e-6}


def assert_map_close(actual, expected, name):
    assert_allclose(actual, expected, rtol=1e-9, atol=ABSOLUTE_TOLERANCES.get(name, 1e-8), err_msg=name)


@cache
def make_random_case(seed):
    """Return an image, a mask, parameters, some pixels inside the mask, and their reference features."""
    rng = np.random.default_rng(seed)
    shape = [(1, 9), (9, 2), (37, 21), (5, 530), (70, 13), (12, 17)][seed % 6]
    image = load_xray(seed, shape) + rng.integers(0, [1, 3, 40, 500][seed % 4], shape)
    image = image.astype(["uint16", "float32", "int32", "float64"][seed // 2 % 4])
    mask = rng.random(shape) < [1, 0.9, 0.6, 0.25, 1][seed % 5]
    mask[0, 0] = mask[-1, -1] = True
    radius, bin_width = [2, 1, 3, 2, 9, 1, 5][seed % 7], int(rng.choice([1, 4, 25]))
    distances, masked_window = [(1,), (1,), (1, 2)][seed % 3], seed % 8 != 7
    region = mask | (not masked_window)
    levels = (image // bin_width - image[region].min() // bin_width + 1).astype(int) * region
    pixels = [(0, 0), (shape[0] - 1, shape[1] - 1), *map(tuple, rng.permutation(np.argwhere(mask))[:10])]
    parameters = {"radius": radius, "bin_width": bin_width, "distances": distances, "masked_window": masked_window}
    expected = [compute_window_features(image, levels, pixel, radius, distances) for pixel in pixels]
    return image, mask, parameters, pixels, expected


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("seed", range(18))
def test_texture_maps_match_reference(seed):
    image, mask, parameters, pixels, expected = make_random_case(seed)
    maps = texture_maps(image, mask, fill_value=-7, **parameters)
    assert tuple(maps) == TEXTURE_MAP_NAMES == tuple(expected[0])
    for name, actual in maps.items():
        assert_map_close([actual[pixel] for pixel in pixels], [features[name] for features in expected], name)
        assert (actual[~mask] == -7).all()


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("parameters", "settings"),
    [
        ({"bin_width": 25, "radius": 2}, {"binWidth": 25, "kernelRadius": 2}),
        ({"bin_count": 12, "masked_window": False}, {"binCount": 12, "maskedKernel": False}),
        ({"bin_count": 8, "radius": 3, "distances": [1, 2]}, {"binCount": 8, "kernelRadius": 3, "distances": [1, 2]}),
    ],
)
def test_texture_maps_match_pyradiomics(parameters, settings):
    image, mask = load_xray(0, (16, 20)), np.zeros((16, 20), bool)
    mask[:9, 3:12] = mask[5:, 8:14] = True
    actual, expected = texture_maps(image, mask, **parameters), compute_pyradiomics_maps(image, mask, **settings)
    assert list(actual) == list(expected)
    for name in actual:
        is_compared = np.ones(image.shape, bool)
        if name.endswith("Imc2"):  # pyradiomics drops a direction whose information is rounded below zero
            is_compared = expected[name] - actual[name] < 1e-3
            assert is_compared.mean() > 0.98
        assert_map_close(actual[name][is_compared], expected[name][is_compared], name)


@pytest.mark.parametrize("bin_count", [5, 200])
def test_texture_maps_of_largest_window_equal_radiomics(bin_count, rng):
    image = rng.integers(0, 60, (65, 65)).astype(np.float32)
    centre = np.zeros(image.shape, bool)
    centre[32, 32] = True
    expected = dict(zip(RADIOMICS_NAMES, radiomics(image, None, bin_count), strict=True))
    for name, actual in texture_maps(image, centre, bin_count, radius=32, masked_window=False).items():
        assert_allclose(actual[32, 32], expected[name], rtol=1e-7, atol=1e-8, err_msg=name)


@pytest.mark.usefixtures("every_isa")
def test_texture_maps_of_one_feature_equal_those_of_all():
    image = load_xray(1, (40, 45))
    expected = texture_maps(image, image > 90, radius=2)
    for name in TEXTURE_MAP_NAMES:
        ((actual_name, actual),) = texture_maps(image, image > 90, radius=2, features=name).items()
        assert actual_name == name
        assert_map_close(actual, expected[name], name)
    assert len(texture_maps(image, features=["glcm", "firstorder_Mean", "original_glcm_Id"])) == 25


def test_texture_maps_are_invariant_to_threads_batching_and_layout():
    stack = load_xray_stack(2, (70, 33))
    maps = texture_maps(stack, stack > 80, n_threads=3)
    for name, expected in texture_maps(
        np.asfortranarray(stack[1]), np.asfortranarray(stack[1] > 80), n_threads=1
    ).items():
        assert_array_equal(maps[name][1], expected)


def test_texture_maps_of_constant_image_are_exact():
    with pytest.warns(RuntimeWarning, match="one grey level"):
        maps = texture_maps(np.full((9, 11), 0.1), radius=2)
    expected = {"firstorder_Mean": 0.1, "firstorder_Skewness": 0, "firstorder_Entropy": 0, "firstorder_Uniformity": 1}
    expected |= {"glcm_JointEntropy": 0, "glcm_Correlation": 1, "glcm_MCC": 1, "glcm_Imc2": 0, "glcm_ClusterShade": 0}
    for name, value in expected.items():
        assert_array_equal(maps[f"original_{name}"], value, name)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_texture_maps_reject_invalid_pixels_only_inside_region(value):
    images, mask = load_xray_stack(2, 12) / 255, np.arange(144).reshape(12, 12) > 0
    expected = texture_maps(images, mask)
    images[1, 0, 0] = value
    assert_array_equal(list(texture_maps(images, mask).values()), list(expected.values()))
    for parameters in ({}, {"mask": mask, "masked_window": False}):
        with pytest.raises(PixelValueError, match="image 1"):
            texture_maps(images, **parameters)


@pytest.mark.parametrize(
    "parameter",
    [
        {"radius": 0},
        {"radius": 33},
        {"features": "glrlm"},
        {"features": []},
        {"features": 3},
        {"distances": [3]},
        {"distances": []},
        {"bin_count": 0},
        {"fill_value": "nan"},
    ],
)
def test_texture_maps_reject_invalid_parameters(parameter):
    with pytest.raises(ParameterError, match=next(iter(parameter))):
        texture_maps(load_xray(0, 12), **parameter)


def test_texture_maps_reject_invalid_arrays():
    for arguments, message in [
        ((np.zeros((9, 9, 3)),), "colour"),
        ((np.eye(9), np.zeros((9, 9))), "mask is empty"),
        ((np.eye(9), np.ones((8, 9))), "mask must be"),
        ((np.zeros((8000, 8000), np.uint8),), "exceeds the limit"),
    ]:
        with pytest.raises(InputError, match=message):
            texture_maps(*arguments)
