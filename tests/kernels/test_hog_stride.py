import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import create_opencv_hog, load_xray, load_xray_stack

from fastcxr import HOG
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.kernels import hog, hog_shape, hog_windows
from fastcxr.kernels.internal import PixelValueError

pytestmark = pytest.mark.native

CONVENTIONS = ["dalal-triggs", "opencv", "skimage"]


def draw_opencv_layout(rng):
    """Return random parameters of `hog`, a window that they tile exactly, and the matching HOGDescriptor."""
    create_opencv_hog((64, 64))  # skips if the peer cannot run
    cell, block, stride = rng.integers(3, 9, 2), rng.integers(1, 4, 2), rng.integers(1, 18, 2)
    window = cell * block + stride * rng.integers(0, 6, 2)
    sizes = [tuple(pair[::-1].tolist()) for pair in (window, cell * block, stride, cell)]
    parameters = {"cell_size": tuple(cell), "block_size": tuple(block), "block_stride": tuple(stride)}
    return parameters | {"convention": "opencv"}, window, cv2.HOGDescriptor(*sizes, 9, _gammaCorrection=False)


@pytest.mark.parametrize("seed", range(12))
def test_hog_with_block_stride_matches_opencv(seed):
    rng = np.random.default_rng(seed)
    parameters, window, descriptor = draw_opencv_layout(rng)
    image = rng.integers(0, 256, window, dtype=np.uint8)
    assert_allclose(hog(image, **parameters), descriptor.compute(image), atol=2e-5)


@pytest.mark.parametrize("seed", range(20))
def test_hog_windows_matches_opencv(seed):
    rng = np.random.default_rng(seed)
    parameters, window, descriptor = draw_opencv_layout(rng)
    image = rng.integers(0, 256, window + rng.integers(0, 30, 2), dtype=np.uint8)
    stride = np.multiply(parameters["block_stride"], rng.integers(1, 3, 2)) if seed % 2 else rng.integers(1, 12, 2)
    padding = rng.integers(0, 10, 2) * (seed % 3 > 0)
    expected = descriptor.compute(image, stride[::-1].tolist(), padding[::-1].tolist())
    actual = hog_windows(image, window, window_stride=stride, padding=padding, **parameters)
    assert_allclose(actual.ravel(), expected, atol=2e-5)


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_hog_with_block_stride_equals_blocks_of_crops(convention):
    image = load_xray(0, (61, 83))
    assert_array_equal(hog(image, 6, convention, block_stride=6), hog(image, 6, convention))
    blocks = hog(image, 6, convention, block_stride=(4, 9)).reshape(
        hog_shape(image.shape, 6, convention, block_stride=(4, 9))
    )
    for row, column in [(2, 1), (3, 2), (10, 7)]:
        crop = image[4 * row - 6 : 4 * row + 18, 9 * column - 6 : 9 * column + 13]
        expected = hog(crop, 6, convention).reshape(hog_shape(crop.shape, 6, convention))[1, 1]
        assert_allclose(blocks[row, column] if convention == "skimage" else blocks[column, row], expected, atol=1e-6)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_hog_windows_of_stack_are_slices_of_hog(convention):
    stack = load_xray_stack(2, (50, 70))
    windows = hog_windows(stack, (24, 32), 8, convention)
    assert windows.shape == (2, 4, 5, 2 * 3 * 36)
    blocks = hog(stack[1], 8, convention).reshape(hog_shape((50, 70), 8, convention))
    assert_array_equal(windows[1, 3, 2], (blocks[3:5, 2:5] if convention == "skimage" else blocks[2:5, 3:5]).ravel())
    assert hog_windows(stack[:0], (24, 32), 8, convention).shape == (0, *windows.shape[1:])


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_hog_with_block_stride_on_gpu_matches_cpu(cupy, convention):
    stack = load_xray_stack(2, (30, 41))
    actual = hog(cupy.asarray(stack), 8, convention, block_stride=(4, 16)).get()
    assert_allclose(actual, hog(stack, 8, convention, block_stride=(4, 16)), atol=1e-5)


def test_hog_transform_uses_block_stride():
    stack = load_xray_stack(2, 48)
    extractor = HOG(8, size=48, block_stride=4)
    actual = extractor.transform(stack)
    assert actual.shape == (2, len(extractor.get_feature_names_out())) == (2, 9 * 9 * 36)
    assert_array_equal(extractor.transform(list(stack)), actual)
    unstrided = HOG(8, size=48).transform(stack)
    assert_allclose(actual.reshape(2, 9, 9, 36)[:, ::2, ::2].reshape(2, -1), unstrided, atol=1e-6)


def test_get_recorded_parameters_omits_default_block_stride():
    assert "block_stride" not in HOG().get_recorded_parameters()
    assert HOG(block_stride=(4, 8)).get_recorded_parameters()["block_stride"] == [4, 8]


def test_locate_contributions_covers_pixels_of_strided_block():
    extractor, image = HOG(8, size=(40, 50), block_stride=(6, 20)), load_xray(0, (40, 50)) / np.float32(255)
    weights = np.zeros(hog_shape((40, 50), 8, block_stride=(6, 20)))
    weights[1, 3, 0, 1] = 1  # block column 1 and row 3; cell column 0 and row 1
    expected = np.zeros((40, 50))
    expected[26:34, 20:28] = weights.ravel() @ extractor.describe(image) / 64
    assert expected.any()
    assert_allclose(extractor.locate_contributions(image, weights.ravel(), np.zeros(weights.size)), expected)


@pytest.mark.parametrize(
    "parameter",
    [{"block_stride": 0}, {"block_stride": 2.5}, {"window_stride": -1}, {"padding": -1}, {"window_size": 15}],
)
def test_hog_windows_rejects_invalid_parameters(parameter):
    with pytest.raises(ParameterError, match=next(iter(parameter))):
        hog_windows(load_xray(0, 64), **{"window_size": 32, "cell_size": 8} | parameter)


def test_hog_windows_rejects_invalid_images():
    with pytest.raises(InputError, match="window_size"):
        hog_windows(load_xray(0, 64), (32, 65))
    with pytest.raises(InputError, match="exceeds the limit"):
        hog_windows(np.zeros((2000, 2000), np.uint8), 128, window_stride=1)
    with pytest.raises(PixelValueError, match="image 1"):
        hog_windows(np.stack([np.zeros((40, 40)), np.full((40, 40), np.nan)]), 32, padding=4)
