"""The filters and interpolators behind `PyRadiomics`, against float64 definitions and against their peers' bits."""

import numpy as np
import pytest
import pywt
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from fastcxr import kernels
from fastcxr.kernels import internal

pytestmark = pytest.mark.native

every_isa = pytest.mark.usefixtures("every_isa")
SHAPES = [(4, 5), (19, 16), (38, 71)]


def make_image(rng, shape, dtype=np.float64):
    image = rng.integers(200, size=shape).astype(dtype)
    image[shape[0] // 2 :, shape[1] // 2 :] = 77  # the response of a uniform region is rounding error
    return image


def make_box(shape):
    return slice(1, shape[0]), slice(0, shape[1] - 1)


@every_isa
@pytest.mark.parametrize("shape", [(4, 5), (19, 16), (38, 71), (7, 6)])
@pytest.mark.parametrize("name", ["haar", "coif1"])
def test_iterate_wavelet_bands_matches_pywavelets(name, shape, rng):
    wavelet, image, box = pywt.Wavelet(name), make_image(rng, shape), make_box(shape)
    approximation = np.pad(image, [(0, length % 2) for length in shape], "wrap")
    filters = np.array([wavelet.dec_lo, wavelet.dec_hi])
    for bands in internal.iterate_wavelet_bands(image, box, filters, (1, 0), 2):
        expected = pywt.swtn(approximation, wavelet, 1, axes=(1, 0))[0]
        assert_allclose(bands, [expected[key][box] for key in ("aa", "ad", "da", "dd")], atol=1e-11)
        approximation = expected["aa"]


@every_isa
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_compute_laplacian_of_gaussian_approximates_definition(dtype, shape, rng):
    image, box, sigma, spacing = make_image(rng, shape, dtype), make_box(shape), 1.5, np.array([0.5, 0.7])
    curvatures = [
        ndimage.gaussian_filter(image, sigma / spacing, order, np.float64, "nearest", truncate=8)
        for order in ([2, 0], [0, 2])
    ]
    expected = sigma**2 * (curvatures[0] / spacing[0] ** 2 + curvatures[1] / spacing[1] ** 2)
    actual = internal.compute_laplacian_of_gaussian(image, box, sigma, spacing)
    assert_allclose(actual, expected[box], atol=0.04 * np.abs(expected).max())


def test_filters_give_same_bits_on_every_isa(rng):
    image, box, original_isa, results = (
        make_image(rng, (38, 71), np.float32),
        make_box((38, 71)),
        kernels.active_isa(),
        [],
    )
    for isa in kernels.available_isas():
        kernels.use_isa(isa)
        outputs = [internal.compute_laplacian_of_gaussian(image, box, 2, (1, 1))]
        for dtype in (np.float32, np.float64):
            filters = np.array(pywt.Wavelet("db3").filter_bank[:2], dtype)
            outputs += next(internal.iterate_wavelet_bands(image, box, filters, (1, 0, None), 1))
        results.append(outputs)
    kernels.use_isa(original_isa)
    assert_array_equal(results, [results[0]] * len(results))


@pytest.mark.parametrize("shape", SHAPES)
def test_compute_gradient_magnitude_matches_definition(shape, rng):
    image = make_image(rng, shape)
    expected = np.hypot(*np.gradient(np.pad(image, 1, "edge"), 0.5, 3))[1:-1, 1:-1]
    assert_allclose(
        internal.compute_gradient_magnitude(image, make_box(shape), (0.5, 3)), expected[make_box(shape)], 1e-6, 1e-12
    )


@pytest.mark.parametrize("method", ["default", "ror", "uniform"])
@pytest.mark.parametrize(("point_count", "radius"), [(8, 1), (1, 2), (16, 2.5)])
def test_compute_exact_lbp_matches_skimage_at_ties(point_count, radius, method, rng):
    feature = pytest.importorskip("skimage.feature")
    image, box = make_image(rng, (38, 71), np.uint8), make_box((38, 71))
    expected = feature.local_binary_pattern(image, point_count, radius, method)[box]
    assert_array_equal(internal.compute_exact_lbp(image, box, point_count, radius, method), expected)


@pytest.mark.parametrize("shape", [(2, 3), *SHAPES])
@pytest.mark.parametrize(("order", "interpolator"), [*zip((0, 1, 3), internal.Interpolator, strict=True)], ids=str)
def test_interpolate_grid_matches_scipy(order, interpolator, shape, rng):
    image = make_image(rng, shape)
    y, x = (np.r_[rng.uniform(-0.5, length - 0.5, 9), length - 0.5] for length in shape)
    coordinates, mode = np.meshgrid(y, x, indexing="ij"), "mirror" if order == 3 else "nearest"
    expected = ndimage.map_coordinates(image, coordinates, order=order, mode=mode)
    expected[-1] = expected[:, -1] = 0
    assert_allclose(internal.interpolate_grid(image, y, x, interpolator, is_slice=True), expected, atol=1e-7)


@every_isa
@pytest.mark.parametrize("seed", range(3))
def test_general_neighbourhood_matches_default_kernel(seed):
    rng = np.random.default_rng(seed)
    image, mask = make_image(rng, (19, 37)), rng.random((19, 37)) < 0.8
    options = internal.TextureOptions(internal.Neighbourhood())
    actual, _ = internal.compute_region_features(image, mask, 9, None, options=options)
    assert_allclose(actual, kernels.radiomics(image, mask, 9), rtol=1e-9)
    assert internal.count_components(image > 150) == ndimage.label(image > 150, np.ones((3, 3)))[1]


def test_shape_features_use_spacing():
    actual = dict(zip(kernels.SHAPE_NAMES, kernels.shape_features(np.ones((3, 8)), (4, 3)), strict=True))
    expected = {"MeshSurface": 282, "Perimeter": 68, "MaximumDiameter": 640**0.5, "MajorAxisLength": 12 * 5.25**0.5}
    assert {name: actual[f"original_shape2D_{name}"] for name in expected} == pytest.approx(expected)
