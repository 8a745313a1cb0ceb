import cv2
import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import compute_pyradiomics, load_xray, load_xray_stack
from scipy import ndimage

import fastcxr
from fastcxr import LBP, Radiomics, kernels
from fastcxr.exceptions import InputError
from fastcxr.features.filters import apply_filter
from fastcxr.kernels import RADIOMICS_NAMES, lbp, radiomics

pytestmark = [pytest.mark.real_data_optional, pytest.mark.native]

every_isa = pytest.mark.usefixtures("every_isa")
METHODS = ["default", "ror", "uniform", "nri_uniform"]
LUNG = np.hypot(*(np.mgrid[:400, :400] - np.array([190, 130])[:, None, None]) / np.array([130, 70])[:, None, None]) < 1


@every_isa
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("points", "radius", "shape"), [(8, 1, (9, 530)), (1, 1, (1, 1)), (5, 1.5, (13, 17)), (32, 4, (3, 33))]
)
def test_lbp_matches_reference(points, radius, shape, method, rng):
    image = rng.random(shape)
    expected = np.apply_along_axis(
        naive.compute_lbp_code, 0, naive.compute_lbp_differences(image, points, radius) >= 0, method
    )
    assert_array_equal(lbp(image, points, radius, method), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("points", "radius"), [(8, 1), (16, 2), (24, 3)])
def test_lbp_matches_skimage_except_at_ties(points, radius, method):
    feature = pytest.importorskip("skimage.feature")
    differs = lbp(load_xray(), points, radius, method) != feature.local_binary_pattern(
        load_xray(), points, radius, method
    )
    assert differs.mean() < 0.05
    assert (np.abs(naive.compute_lbp_differences(load_xray(), points, radius)).min(axis=0)[differs] < 1e-6).all()


def test_lbp_ties_are_identical_on_every_isa():
    image, before, codes = load_xray(0, 200) // 16, kernels.active_isa(), []
    for isa in kernels.available_isas():
        kernels.use_isa(isa)
        codes.append(lbp(np.stack([image, image * 0.1]), 16, 2, "default"))
    kernels.use_isa(before)
    assert all(np.array_equal(other, codes[0]) for other in codes)
    assert_array_equal(lbp(np.full((5, 5), 0.1))[1:-1, 1:-1], 8)
    assert lbp(image, 100, 9).dtype == np.uint8


@pytest.mark.parametrize(("points", "method", "n_codes"), [(8, "uniform", 10), (8, "nri_uniform", 59), (9, "ror", 512)])
@pytest.mark.parametrize(("size", "grid"), [((60, 90), (2, 3)), ((37, 41), (5, 7)), ((601, 19), (1, 2))])
def test_lbp_transform_gives_histogram_per_cell(size, grid, points, method, n_codes):
    image = load_xray(0, size).copy()
    image[:, :9] = 0  # a whole column of one code
    codes, expected = lbp(kernels.resize(image, size, stretch=True), points, 1, method), np.zeros((*grid, n_codes))
    y, x = np.indices(size)
    np.add.at(expected, (y * grid[0] // size[0], x * grid[1] // size[1], codes), 1)
    actual = LBP(points, method=method, grid=grid, size=size).transform([image])[0]
    assert_allclose(actual, (expected / expected.sum(axis=2, keepdims=True)).ravel(), atol=1e-7)


def test_lbp_fit_rejects_too_many_codes():
    with pytest.raises(ValueError, match=r"1,073,741,824.*uniform"):
        LBP(24, method="default").fit([])


@every_isa
@pytest.mark.parametrize("seed", range(12))
def test_radiomics_matches_reference(seed):
    rng = np.random.default_rng(seed)
    shape, bins = rng.integers([4, 4], [14, 50]), int(rng.integers(2, 12))
    image = (ndimage.gaussian_filter(rng.random(shape), seed % 3) * 250).astype(
        ["uint8", "float32", "float64"][seed // 4]
    )
    mask = rng.random(shape) < (0.8 if seed % 2 else 1)
    actual = dict(zip(RADIOMICS_NAMES, radiomics(image, mask if seed % 2 else None, bins), strict=True))
    for name, value in naive.compute_texture_features(image, mask, bins).items():
        assert actual[f"original_{name}"] == pytest.approx(value, rel=1e-9), name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "mask", [None, LUNG, LUNG & (np.indices((400, 400)).sum(axis=0) % 7 > 0)], ids=["whole", "lung", "holes"]
)
@pytest.mark.parametrize("variant", ["uint8", "uint16", "float32", "float64", "width", "constant"])
@pytest.mark.extras
def test_radiomics_matches_pyradiomics(variant, mask):
    image = load_xray(len(variant))
    image = {
        "uint16": image * np.uint16(199),
        "float32": image / np.float32(255),
        "float64": image / 255,
        "constant": image * 0 + 7,
    }.get(variant, image)
    # pyradiomics overflows uint8 when it adds two bin widths to the maximum.
    expected = compute_pyradiomics(
        image * 1.0 if variant == "width" else image, mask, **({"binWidth": 25} if variant == "width" else {})
    )
    assert tuple(expected) == RADIOMICS_NAMES
    assert_allclose(
        radiomics(image, mask, bin_width=25 if variant == "width" else None),
        list(expected.values()),
        rtol=1e-6,
        atol=1e-12,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.extras
def test_shape_features_match_pyradiomics(rng):
    for mask in (LUNG, rng.random((100, 100)) < 0.5):  # pyradiomics takes quadratic time in the boundary length
        expected = compute_pyradiomics(load_xray(0, mask.shape), mask, shape=True)
        assert tuple(expected) == kernels.SHAPE_NAMES
        assert_allclose(kernels.shape_features(mask), list(expected.values()), rtol=1e-9)


def test_shape_features_of_rectangle_match_closed_form():
    actual = dict(zip(kernels.SHAPE_NAMES, kernels.shape_features(np.ones((3, 8))), strict=True))
    expected = {"MeshSurface": 23.5, "Perimeter": 18 + 2 * 2**0.5, "MaximumDiameter": 68**0.5, "PixelSurface": 24}
    assert {name: actual[f"original_shape2D_{name}"] for name in expected} == pytest.approx(expected)


@every_isa
@pytest.mark.parametrize(("low", "step"), [(0, 1 / 7), (1, 2**-23), (-3, 0.1), (0, 1e-42), (1e9, 64)])
def test_radiomics_bins_edge_values_like_numpy(low, step, rng):
    image = (low + step * rng.integers(65, size=(21, 37))).astype(np.float32)
    fractions = np.histogram(image, np.linspace(image.min(), image.max(), 33, dtype=np.float32))[0] / image.size
    assert radiomics(image)[RADIOMICS_NAMES.index("original_firstorder_Uniformity")] == pytest.approx(
        fractions @ fractions
    )


def test_radiomics_merges_large_zones_of_equal_size_and_level():
    image = np.kron([[1, 2, 1, 3]], np.ones((9, 9)))
    actual = dict(zip(RADIOMICS_NAMES, radiomics(image, bin_count=3), strict=True))
    assert actual["original_glszm_ZoneEntropy"] == pytest.approx(1.5)
    assert actual["original_glszm_SizeZoneNonUniformity"] == pytest.approx(4)


def test_radiomics_accepts_any_mask_dtype_and_stacked_masks():
    expected = [radiomics(image, LUNG) for image in load_xray_stack(2)]
    for mask in (LUNG, LUNG * 1, LUNG * np.uint8(255), np.stack([LUNG, LUNG]) * 0.5):
        assert_array_equal(radiomics(load_xray_stack(2), mask), expected)
    assert_array_equal(radiomics(np.where(LUNG, load_xray(), np.nan), LUNG), expected[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": np.zeros((400, 400))}, "image 0: the mask is empty"),
        ({"mask": np.ones((40, 400))}, r"shape \(400, 400\)"),
        ({"mask": np.arange(160_000).reshape(400, 400) == 5}, "no two neighbouring pixels"),
        ({"bin_count": 65_536}, "at most 1,024"),
        ({"bin_width": 0.001}, "more than 1,024 grey levels"),
    ],
)
def test_radiomics_rejects_invalid_masks_and_binning(arguments, message):
    with pytest.raises(InputError, match=message):
        radiomics(load_xray(), **arguments)


def test_radiomics_warns_on_one_grey_level():
    for image, width in [(load_xray() / 255, 25), (np.full((9, 9), 1e9, np.float32), None), (np.zeros((1, 7)), None)]:
        with pytest.warns(RuntimeWarning, match="one grey level"):
            assert np.isfinite(radiomics(image, bin_width=width)).all()


def test_radiomics_transform_applies_zones_and_filters():
    transformer = Radiomics(zones=(1, 2), filters="original,log-2", size=100)
    actual = dict(zip(transformer.get_feature_names_out(), transformer.transform([load_xray()])[0], strict=True))
    image = kernels.resize(load_xray(), 100, stretch=True)
    assert actual["zone_y0_x1_original_glcm_Idm"] == pytest.approx(
        radiomics(image[:, 50:])[RADIOMICS_NAMES.index("original_glcm_Idm")]
    )
    assert actual["zone_y0_x0_log-2_firstorder_Variance"] == pytest.approx(
        4**2 * ndimage.gaussian_laplace(image, 2, mode="mirror")[:, :50].var(), rel=0.1
    )
    y, x = np.mgrid[:100, :100]
    wave = np.cos(2 * np.pi * (x + y) / 2**0.5 / 8).astype(np.float32) + 3
    assert [apply_filter(wave, f"gabor-8-{angle}")[50, 50] for angle in (45, 135)] == pytest.approx([0.5, 0], abs=0.01)
    assert Radiomics(filters="gabor").get_feature_names_out().size == 8 * 93


@pytest.mark.slow
def test_extract_reads_masks_from_manifest(run, tmp_path):
    for name, pixels in {
        "a": load_xray(),
        "lung": LUNG * np.uint8(255),
        "empty": LUNG * np.uint8(0),
        "small": load_xray(0, 50)[:, :30],
    }.items():
        cv2.imwrite(str(tmp_path / f"{name}.png"), pixels)
    (tmp_path / "m.csv").write_text(
        "path,Mask\na.png,lung.png\na.png,empty.png\na.png,small.png\na.png,gone.png\na.png,\n"
    )
    command = (
        "extract",
        tmp_path / "m.csv",
        "-o",
        tmp_path / "store",
        "--features",
        "lbp,radiomics",
        "--set",
        "radiomics.mask_column=mask",
    )
    run(*command, status=1)
    store = fastcxr.open_features(tmp_path / "store")
    assert all(
        cause in error
        for cause, error in zip(
            ["", "is empty", "(50, 30)", "cannot be read", "no mask"], store.rows.error, strict=True
        )
    )
    expected = np.r_[kernels.shape_features(LUNG), radiomics(kernels.resize(load_xray(), 400, stretch=True), LUNG)]
    assert_allclose(store.features[0, 640:], expected, rtol=1e-6)
    assert_allclose(
        Radiomics(mask_column="m").transform(pd.DataFrame({"path": [load_xray()], "m": [LUNG]}))[0], expected, rtol=1e-6
    )
    cv2.imwrite(str(tmp_path / "lung.png"), LUNG.T * np.uint8(255))
    run(*command, status=1)  # a changed mask is measured again
    expected = np.r_[kernels.shape_features(LUNG.T), radiomics(kernels.resize(load_xray(), 400, stretch=True), LUNG.T)]
    assert_allclose(fastcxr.open_features(tmp_path / "store").features[0, 640:], expected, rtol=1e-6)
