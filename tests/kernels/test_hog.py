import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import create_opencv_hog, load_xray

from fastcxr import HOG, ImageError
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.kernels import hog, hog_shape

pytestmark = [pytest.mark.real_data_optional, pytest.mark.native]

every_isa = pytest.mark.usefixtures("every_isa")


def convert_dtype(image, dtype):
    return {"uint8": image, "uint16": image.astype(np.uint16) * 257}.get(dtype, image / 255).astype(dtype)


@every_isa
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "cell"), [((400, 400), 16), ((32, 32), 16), ((37, 301), 4), ((131, 67), 7), ((2, 2), 1)]
)
def test_hog_matches_reference(shape, cell, dtype):
    image = convert_dtype(load_xray(1, shape), dtype)
    assert_allclose(hog(image, cell), naive.compute_hog(image, (cell, cell)), atol=1e-5)


@every_isa
@pytest.mark.parametrize("seed", range(40))
def test_hog_matches_reference_for_random_parameters(seed):
    rng = np.random.default_rng(seed)
    cell, block = tuple(rng.integers(1, 10, 2)), tuple(rng.integers(1, 5, 2))
    image = rng.integers(0, 256, np.multiply(cell, block) + rng.integers(0, [20, 150]), dtype=np.uint8)
    bins, signed = int(rng.integers(1, 20)), bool(seed % 2)
    norm = ["L2-Hys", "L2", "L1", "L1-sqrt", "none"][seed % 5]
    actual = hog(image, cell, block_size=block, bins=bins, signed=signed, norm=norm)
    expected = naive.compute_hog(image, cell, block, bins, signed, norm)
    # A square root magnifies errors near zero, so that norm is compared before it.
    power = 2 if norm == "L1-sqrt" else 1
    assert_allclose(actual**power, expected**power, atol=3e-5)
    assert actual.size == np.prod(hog_shape(image.shape, cell, block_size=block, bins=bins))


@every_isa
@pytest.mark.parametrize(
    ("shape", "cell", "block", "bins", "signed"),
    [
        *(((400, 400), cell, 2, 9, False) for cell in (4, 8, 16, 32)),
        ((131, 203), 8, 3, 18, False),
        ((96, 64), 8, 1, 12, True),
        ((100, 150), (6, 10), (3, 2), 9, False),
    ],
)
def test_hog_matches_opencv(shape, cell, block, bins, signed):
    image = load_xray(2, shape)
    expected = create_opencv_hog(shape, cell, block, bins, signed).compute(image)
    for dtype in ("uint8", "uint16", "float32"):
        actual = hog(convert_dtype(image, dtype), cell, "opencv", block_size=block, bins=bins, signed=signed)
        # OpenCV's angle has a small jump at 45 degrees, and rounding to float picks the side.
        assert_allclose(actual, expected, atol=5e-4 if dtype == "float32" else 2e-5)


def test_hog_of_square_root_matches_opencv_gamma_correction():
    expected = create_opencv_hog((128, 64), 8, gamma=True).compute(load_xray(0, (128, 64)))
    assert_allclose(hog(np.sqrt(load_xray(0, (128, 64)), dtype=np.float32) / 255, 8, "opencv"), expected, atol=1e-4)


@every_isa
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "cell", "block", "bins", "norm"),
    [
        ((400, 400), (16, 16), (2, 2), 9, "L2-Hys"),
        ((131, 203), (8, 8), (3, 3), 8, "L1"),
        ((97, 64), (5, 9), (1, 2), 12, "L1-sqrt"),
        ((120, 120), (4, 4), (1, 1), 7, "L2"),
    ],
)
def test_hog_matches_skimage(shape, cell, block, bins, norm, dtype):
    feature = pytest.importorskip("skimage.feature")
    image = convert_dtype(load_xray(3, shape), dtype)
    if dtype == "float64" and bins % 4 == 0:
        # Diagonals would lie one ulp from a bin edge, where scikit-image's own answer depends on the processor.
        image = load_xray(3, shape) / 256
    expected = feature.hog(image, bins, cell, block, norm, feature_vector=False)
    actual = hog(image, cell, "skimage", block_size=block, bins=bins, norm=norm)
    assert hog_shape(shape, cell, "skimage", block_size=block, bins=bins) == expected.shape
    assert_allclose(actual, expected.ravel(), atol=1e-5)


@every_isa
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hog_matches_skimage_near_bin_edges(dtype, rng):
    feature = pytest.importorskip("skimage.feature")
    y, x = np.mgrid[:40, :40]
    for degrees in (0, 20, 100, 160, 180):
        angle = np.radians(degrees)
        image = (x * np.cos(angle) + y * np.sin(angle) + rng.normal(0, 1e-7, x.shape)).astype(dtype)
        assert_allclose(hog(image, 8, "skimage"), feature.hog(image, 9, (8, 8), (2, 2)), atol=1e-5)


@every_isa
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64", "int16"])
@pytest.mark.parametrize("settings", [{}, {"convention": "skimage"}, {"convention": "opencv", "signed": True}])
def test_hog_transform_of_presized_stack_is_bit_identical_to_list(dtype, settings, rng):
    white = {"uint16": 65536, "uint8": 256}.get(dtype, 1000)
    spans = [(0, white), (white // 5, white // 3), (7, 8), (white - 3, white)]
    stack = np.stack([rng.uniform(*span, (45, 67)) for span in spans]).astype(dtype)
    features = HOG(8, size=(45, 67), n_jobs=2, **settings)
    assert_array_equal(features.transform(stack), features.transform(list(stack)))


@pytest.mark.parametrize("value", [np.nan, -np.inf, -2e10])
def test_hog_transform_of_presized_stack_reports_invalid_images(value):
    stack = np.zeros((4, 32, 32), np.float32)
    stack[[1, 3], -1, -1] = value
    with pytest.raises(ImageError, match=r"(?s)2 images of 4.*image 1.*image 3.*NaN"):
        HOG(size=32).transform(stack)


def test_hog_length_matches_published_values():
    assert [hog(load_xray(), cell).size for cell in (4, 8, 16, 32)] == [352_836, 86_436, 20_736, 4_356]
    assert [hog(load_xray(), cell, block_size=1).size for cell in (4, 8, 16)] == [90_000, 22_500, 5_625]


def test_hog_y_axis_points_up():
    y, x = np.mgrid[:64, :64]
    ramp = x * np.cos(np.radians(30)) - y * np.sin(np.radians(30))
    assert (hog(ramp).reshape(-1, 9).argmax(axis=1) == 1).all()


@every_isa
@pytest.mark.parametrize("convention", ["dalal-triggs", "opencv", "skimage"])
def test_hog_of_constant_image_is_zero(convention):
    assert_array_equal(hog(np.full((40, 50), 0.3), 8, convention), 0)


@every_isa
@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e-20, 1e-18])
def test_hog_is_bounded_when_squared_gradients_underflow(scale, rng):
    values = hog((rng.random((40, 50)) * scale).astype(np.float32), 8, norm="none")
    assert ((values >= 0) & (values <= 2 * scale)).all()


def test_hog_is_invariant_to_large_float64_offset():
    image = load_xray(0, 64) / 255
    assert_allclose(hog(image + 1e6), hog(image), atol=1e-5)


def test_hog_reports_minimum_image_size():
    with pytest.raises(InputError, match=r"\(12, 512\).*needs \(16, 16\).*cell_size of 6 or less"):
        hog(np.zeros((12, 512)), 8)
    with pytest.raises(InputError, match="convert colour to grey"):
        hog(np.zeros((64, 64, 3)))


@pytest.mark.parametrize(
    "parameter",
    [
        {"cell_size": 0},
        {"cell_size": 8.0},
        {"bins": 10**6},
        {"block_size": (1, 2, 3)},
        {"norm": "L3"},
        {"convention": 1},
    ],
)
def test_hog_rejects_invalid_parameters(parameter):
    with pytest.raises(ParameterError, match=next(iter(parameter))):
        hog(load_xray(), **parameter)
