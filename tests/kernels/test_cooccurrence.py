import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sample_data import load_xray

from fastcxr.exceptions import InputError, ParameterError
from fastcxr.kernels import graycomatrix, graycoprops

pytestmark = pytest.mark.native

feature = pytest.importorskip("skimage.feature")

ANGLES = np.arange(4) * np.pi / 4
PROPERTIES = [
    "contrast",
    "dissimilarity",
    "homogeneity",
    "ASM",
    "energy",
    "correlation",
    "mean",
    "variance",
    "std",
    "entropy",
]


def assert_properties_match(matrices):
    for name in PROPERTIES:
        assert_allclose(graycoprops(matrices, name), feature.graycoprops(matrices, name), 1e-10, 1e-12, err_msg=name)


@pytest.mark.parametrize("seed", range(30))
def test_graycomatrix_and_graycoprops_match_skimage(seed):
    rng = np.random.default_rng(seed)
    dtype = rng.choice(["uint8", "int8", "uint16", "int32", "uint64"])
    levels = int(rng.integers(2, 100 if "8" in dtype else 300 if seed % 5 == 0 else 40))
    image = rng.integers(0, levels, rng.integers(8, 50, 2)).astype(dtype)
    arguments = rng.uniform(-2, 6, rng.integers(1, 4)), rng.uniform(-7, 7, rng.integers(1, 7)), levels
    options = {"symmetric": bool(seed % 2), "normed": seed % 4 > 1}
    actual = graycomatrix(image, *arguments, **options)
    assert_array_equal(actual, feature.graycomatrix(image, *arguments, **options), strict=True)
    assert_properties_match(actual)


@pytest.mark.parametrize("options", [{}, {"symmetric": True, "normed": True}])
def test_graycomatrix_of_radiograph_matches_skimage(options):
    image = load_xray(1, (131, 203))[:, ::-1]
    actual = graycomatrix(image, [1], ANGLES, **options)
    assert_array_equal(actual, feature.graycomatrix(image, [1], ANGLES, **options), strict=True)
    assert_properties_match(actual)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (4, 5)])
def test_graycomatrix_rounds_and_clips_offsets_as_skimage(shape, rng):
    image = rng.integers(0, 3, shape, dtype=np.uint8)
    arguments = [0, 0.5, 1, 2.5, 3, 4, 5, 1000], np.arange(-12, 13) * np.pi / 12, 3
    for normed in (False, True):
        assert_array_equal(
            graycomatrix(image, *arguments, normed=normed), feature.graycomatrix(image, *arguments, normed=normed)
        )


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("angles", [ANGLES, [0.0], np.arange(7.0)])
def test_graycomatrix_counts_only_pairs_inside_mask(symmetric, angles, rng):
    mask = rng.random((23, 31)) < 0.7
    image = np.where(mask, rng.integers(0, 9, mask.shape), -1000)
    expected = feature.graycomatrix(np.where(mask, image, 9), [1, 3], angles, 10, symmetric)[:9, :9]
    for variant in (mask, mask * 255, np.asarray(Image.fromarray(mask)), np.asfortranarray(mask)):
        assert_array_equal(graycomatrix(image, [1, 3], angles, 9, symmetric, mask=variant), expected)
    assert_array_equal(
        graycomatrix(image, [1, 3], angles, 9, symmetric, True, mask=mask), expected / expected.sum((0, 1))
    )


def test_graycoprops_of_constant_and_empty_matrices_matches_skimage():
    assert_properties_match(graycomatrix(np.full((5, 5), 7, np.uint8), [1, 9], ANGLES, 8))


@pytest.mark.parametrize("dtype", ["float32", "int64", ">u4"])
def test_graycoprops_accepts_any_real_dtype(dtype, rng):
    assert_properties_match(rng.integers(0, 50, (3, 2, 11, 11)).astype(dtype).T)


@pytest.mark.parametrize(
    ("arguments", "error_type"),
    [
        ({"image": np.zeros((4, 4))}, InputError),
        ({"image": np.zeros((4, 4, 3), np.uint8)}, InputError),
        ({"image": np.zeros((0, 4), np.uint8)}, InputError),
        ({"image": np.full((4, 4), -1, np.int8)}, InputError),
        ({"image": np.zeros((4, 4), np.uint16)}, ParameterError),
        ({"levels": 1}, InputError),
        ({"levels": 65536}, ParameterError),
        ({"distances": 1}, ParameterError),
        ({"distances": ["a"]}, ParameterError),
        ({"angles": [np.nan]}, ParameterError),
        ({"mask": np.ones((3, 3))}, InputError),
        ({"mask": np.zeros((4, 4))}, InputError),
    ],
)
def test_graycomatrix_rejects_invalid_input(arguments, error_type):
    with pytest.raises(error_type, match=next(iter(arguments))):
        graycomatrix(**{"image": np.eye(4, dtype=np.uint8), "distances": [1], "angles": [0]} | arguments)


def test_graycoprops_rejects_invalid_input():
    with pytest.raises(ParameterError, match="prop"):
        graycoprops(np.ones((2, 2, 1, 1)), "sharpness")
    for matrices in (np.ones((2, 2)), np.ones((2, 3, 1, 1)), np.ones((2, 2, 0, 1)), np.full((2, 2, 1, 1), np.nan)):
        with pytest.raises(InputError, match="P "):
            graycoprops(matrices)
