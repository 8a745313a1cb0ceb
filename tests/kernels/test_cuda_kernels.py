"""The contract of the CUDA kernels: on the emulator in both thread orders, and on a real GPU if present.

AddressSanitizer and compute-sanitizer run this file without conftest.py, so it uses none of its fixtures.
"""

from functools import partial

import naive
import numpy as np
import pytest
import simulated_gpu
from assertions import assert_nearest
from numpy.testing import assert_allclose, assert_array_equal

from fastcxr import BagOfFeatures, kernels
from fastcxr.exceptions import InputError
from fastcxr.kernels._surf_plan import Grid
from fastcxr.kernels.cuda import batches, encoding
from fastcxr.kernels.cuda.launch import MAX_GRID_HEIGHT
from fastcxr.kernels.cuda.surf import iter_scales
from fastcxr.kernels.internal import PixelValueError, run_lloyd, warp_affine

pytestmark = pytest.mark.slow

WHITE_LEVELS = {"uint8": 255, "uint16": 65535, "float32": 1, "float64": 1}
IMAGE_KERNELS = {
    "resize": partial(kernels.resize, size=(9, 30), stretch=True),
    "hog": partial(kernels.hog, cell_size=5),
    "integral": kernels.integral_image,
    "surf": partial(kernels.grid_surf, block_widths=(8, 20)),
    "lbp": kernels.lbp,
}

every_dtype = pytest.mark.parametrize("dtype", WHITE_LEVELS)
every_image_kernel = pytest.mark.parametrize("kernel", IMAGE_KERNELS.values(), ids=IMAGE_KERNELS)


@pytest.fixture(params=[*simulated_gpu.BACKEND_PARAMS, simulated_gpu.REVERSED_BACKEND_PARAM])
def cupy(request, monkeypatch):
    module = simulated_gpu.load_cupy_backend(request.param, monkeypatch)
    if request.param != "cuda":
        yield module
        return
    module.cuda.set_allocator(None)  # the pool's large blocks would hide overflows from compute-sanitizer
    yield module
    module.cuda.set_allocator(module.get_default_memory_pool().malloc)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_noise(rng, shape, dtype="float32"):
    return (rng.random(shape) * WHITE_LEVELS[dtype]).astype(dtype)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((1, 1), (3, 2)),
        ((23, 64), (9, 25)),  # vector loads
        ((17, 31), (17, 31)),
        ((7, 13), (18, 1100)),  # several tiles of outputs
        ((6, 4603), (5, 130)),  # more inputs than shared memory holds
        ((5, 4200), (3, 2)),  # more taps than shared memory holds
    ],
)
def test_resize_matches_reference(cupy, rng, dtype, shape, size):
    image = make_noise(rng, shape, dtype)
    assert_allclose(kernels.resize(cupy.asarray(image), size).get(), naive.resize_image(image, size), atol=2e-6)


def test_resize_stretches_across_range_chunks(cupy, rng):
    images = make_noise(rng, (2, 9, 11))
    actual = kernels.resize(cupy.asarray(images), (150, 1801), stretch=True).get()
    assert_allclose(actual, kernels.resize(images, (150, 1801), stretch=True), atol=1e-6)
    assert (actual.min(axis=(1, 2)).tolist(), actual.max(axis=(1, 2)).tolist()) == ([0, 0], [1, 1])


@every_dtype
@pytest.mark.parametrize(("shape", "size"), [((1, 1), (3, 2)), ((5, 15), (17, 33)), ((47, 61), (19, 15))])
def test_warp_affine_matches_reference(cupy, rng, dtype, shape, size):
    image, extent = make_noise(rng, shape, dtype), np.array(shape[::-1])
    for angle, zoom in [(0, 1), (0.02, 0.9), (-0.2, 1.4), (0.75, 0.2), (np.pi / 2, 1), (3, 30)]:
        linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * extent * zoom
        affine = np.c_[linear, (extent - linear.sum(axis=1)) / 2]
        expected = naive.warp_image(image / WHITE_LEVELS[dtype], affine, size)
        assert_allclose(warp_affine(cupy.asarray(image), affine, size).get(), expected, atol=1e-5)


def test_warp_affine_of_degenerate_maps_stays_within_input_range(cupy, rng):
    image = cupy.asarray(1 + make_noise(rng, (9, 12)))
    for affine in rng.choice([0, 1e-12, 1, -7, 1e9, -1e9], (40, 2, 3)):
        assert np.abs(warp_affine(image, affine, (5, 7)).get() - 1.5).max() <= 0.5001, affine
    assert not warp_affine(cupy.full((9, 9), 0.3), [[7, 2, 0], [-2, 7, 1]], 11, stretch=True).get().any()


HOG_LAYOUTS = [  # image shape, cell_size, block_size, bins, signed, norm
    ((45, 70), (16, 16), (2, 2), 9, False, "L2-Hys"),
    ((31, 47), (6, 7), (3, 2), 7, True, "L2"),
    ((1, 9), (1, 1), (1, 2), 1, False, "L1"),
    ((9, 2), (3, 2), (1, 1), 2, True, "none"),
    ((7, 613), (3, 300), (2, 2), 4, False, "L1-sqrt"),  # cells wider than a thread block
    ((9, 12), (4, 4), (2, 2), 360, True, "L2-Hys"),  # more bins than shared memory holds
    ((17, 33), (1, 2), (16, 16), 3, False, "L2"),
]


@every_dtype
@pytest.mark.parametrize("layout", HOG_LAYOUTS, ids=str)
def test_hog_matches_reference_and_cpu(cupy, rng, dtype, layout):
    shape, cell, block, bins, signed, norm = layout
    images = make_noise(rng, (2, *shape), dtype)
    options = {"block_size": block, "bins": bins, "signed": signed, "norm": norm}
    expected = {convention: kernels.hog(images, cell, convention, **options) for convention in ("opencv", "skimage")}
    expected["dalal-triggs"] = [naive.compute_hog(image, cell, block, bins, signed, norm) for image in images]
    for convention, features in expected.items():
        actual = kernels.hog(cupy.asarray(images), cell, convention, **options).get()
        assert_allclose(actual, features, atol=1e-4 if bins > 100 else 1e-5, rtol=1e-5, err_msg=convention)


@pytest.mark.parametrize("bins", [4, 8, 9, 12])
def test_hog_assigns_angles_near_bin_edges_like_skimage(cupy, rng, bins):
    feature = pytest.importorskip("skimage.feature")
    angles = np.pi / bins * np.arange(2 * bins)[:, None] + [-1e-7, 1e-7]
    y, x = np.mgrid[:4, :4]
    ramps = np.block([[np.cos(angle) * x + np.sin(angle) * y for angle in pair] for pair in angles])
    for image in (ramps, rng.integers(3, size=(16, 24)).astype(np.uint8)):
        expected = feature.hog(image, bins, (4, 4), (1, 1), "L2")
        actual = kernels.hog(cupy.asarray(image), 4, "skimage", block_size=1, bins=bins, norm="L2").get()
        assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [*WHITE_LEVELS, "bool", "int16", "uint32", "int64", "float16"])
@pytest.mark.parametrize("shape", [(1, 1), (35, 2), (2, 3, 300)])
def test_integral_image_matches_reference(cupy, rng, dtype, shape):
    images = rng.integers(-70_000, 70_000, shape)
    images = (images / 7 if np.dtype(dtype).kind == "f" else images).astype(dtype)
    sums = images.astype(np.float64).cumsum(axis=-1).cumsum(axis=-2)
    actual = kernels.integral_image(cupy.asarray(images)).get()
    assert actual.dtype == kernels.integral_image(images).dtype
    assert_allclose(actual, np.pad(sums, [(0, 0)] * (sums.ndim - 2) + [(1, 0)] * 2), atol=1e-8, rtol=1e-14)


def test_integral_image_rejects_int64_overflow(cupy):
    with pytest.raises(InputError, match="overflows int64"):
        kernels.integral_image(cupy.full((2, 2), 2**62, np.int64))


@every_dtype
@pytest.mark.parametrize(
    ("shape", "step", "block_widths"),
    [
        ((37, 45), 8, (32, 64, 96, 128)),
        ((8, 71), 1, (8,)),  # several tiles of keypoints
        ((9, 1500), 15, (9, 300)),  # more sampled columns than shared memory holds
        ((12, 9), 17, (8, 1024)),
    ],
)
def test_grid_surf_matches_reference(cupy, rng, dtype, shape, step, block_widths):
    image = make_noise(rng, shape, dtype)
    descriptors, keypoints = kernels.grid_surf(cupy.asarray(image), step, block_widths, return_keypoints=True)
    assert_allclose(descriptors.get(), kernels.grid_surf(image, step, block_widths), atol=1e-5)
    rows = np.linspace(0, len(descriptors) - 1, 5).astype(int)
    expected = naive.compute_grid_surf(image, points=keypoints.get()[rows].tolist())
    assert_allclose(descriptors.get()[rows], expected, atol=1e-4)


def test_grid_surf_is_exact_when_integral_wraps_around(cupy, rng):
    image = 65535 - rng.integers(2, size=(270, 270), dtype=np.uint16)
    assert_allclose(kernels.grid_surf(cupy.asarray(image), 64, 32).get(), kernels.grid_surf(image, 64, 32), atol=1e-6)


@every_dtype
@pytest.mark.parametrize(
    ("points", "radius", "method"),
    [
        (8, 1, "uniform"),
        (8, 1.5, "nri_uniform"),
        (1, 1e-9, "default"),
        (13, 2, "ror"),
        (32, 3, "default"),
        (32, 40, "ror"),
        (40, 0.7, "nri_uniform"),
    ],
)
def test_lbp_equals_cpu(cupy, rng, dtype, points, radius, method):
    y, x = np.mgrid[:19, :23]
    smooth = (0.5 + 0.4 * np.sin(y / 3) * np.cos(x / 4)) * WHITE_LEVELS[dtype]
    ties = rng.integers(2, size=smooth.shape)
    for images in (
        np.stack([smooth, ties, make_noise(rng, smooth.shape, dtype)]).astype(dtype),
        np.ones((1, 1), dtype),
    ):
        actual = kernels.lbp(cupy.asarray(images), points, radius, method).get()
        assert_array_equal(actual, kernels.lbp(images, points, radius, method), strict=True)


@pytest.mark.parametrize(
    ("row_count", "word_count", "length"), [(1, 1, 1), (129, 41, 63), (300, 200, 64), (70, 7, 131), (0, 3, 5)]
)
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1000, 1), (0, 1e-25)])
def test_assign_words_finds_nearest(cupy, rng, row_count, word_count, length, offset, scale):
    x, words = (
        (offset + scale * rng.standard_normal((count, length))).astype(np.float32) for count in (row_count, word_count)
    )
    assert_nearest(x, words, kernels.assign_words(cupy.asarray(x), words).get())


def test_assign_words_chooses_first_of_equal_words(cupy, rng):
    words = rng.standard_normal((11, 9), dtype=np.float32)
    assert_array_equal(kernels.assign_words(cupy.asarray(words), np.tile(words, (9, 1))).get(), range(11))


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_matrix_kernels_report_first_invalid_row(cupy, rng, monkeypatch, value):
    monkeypatch.setattr(batches, "MAX_BATCH_BYTES", 50_000)
    x = rng.standard_normal((300, 70))
    words = x[:3].astype(np.float32)
    x[201, 69] = x[202, 0] = x[290, 5] = value
    with np.errstate(over="ignore"):
        x_float32 = cupy.asarray(x.astype(np.float32))
    for call in (
        lambda: kernels.assign_words(x_float32, words),
        lambda: kernels.project(x_float32, words),
        lambda: kernels.project(cupy.asarray(words), x_float32),
        lambda: run_lloyd(x_float32, words, 1, 0, 1),
    ):
        with pytest.raises(InputError, match="row 201 of"):
            call()


@pytest.mark.parametrize("length", [1, 33])
def test_run_lloyd_equals_cpu(cupy, rng, monkeypatch, length):
    monkeypatch.setattr(batches, "MAX_BATCH_BYTES", 20_000)
    x = (rng.standard_normal((301, length)) * 10.0 ** rng.integers(-3, 3, length)).astype(np.float32)
    initial_words = x[[0, 1, 2, 3, 3]]  # the duplicate is empty, and is reseeded
    actual, expected = (run_lloyd(matrix, initial_words, 4, 0, 1) for matrix in (cupy.asarray(x), x))
    assert_array_equal(actual.labels, expected.labels)
    assert_array_equal(actual.words, expected.words)
    assert actual.inertia == pytest.approx(expected.inertia, rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize(("row_count", "direction_count", "length"), [(1, 1, 1), (9, 6, 513), (5, 3, 4099), (3, 0, 4)])
def test_project_matches_reference(cupy, rng, dtype, row_count, direction_count, length):
    x = (100 * rng.standard_normal((row_count, length))).astype(dtype)
    directions = np.asfortranarray(rng.standard_normal((direction_count, length), dtype=np.float32))
    actual = kernels.project(cupy.asarray(x), directions).get()
    assert actual.dtype == kernels.project(x, directions).dtype
    error_bound = 8 * np.finfo(actual.dtype).eps * (np.abs(x).astype(np.float64) @ np.abs(directions).T)
    assert (np.abs(actual - x.astype(np.float64) @ directions.T) <= error_bound).all()


@pytest.mark.parametrize("band_descriptors", [1, 2**14])
@pytest.mark.parametrize("name", ["histogram", "pyramid", "vlad"])
def test_bag_of_features_encoding_matches_cpu(cupy, rng, monkeypatch, name, band_descriptors):
    monkeypatch.setattr(encoding, "MAX_BAND_DESCRIPTORS", band_descriptors)
    images = make_noise(rng, (3, 29, 38))
    bag = BagOfFeatures(15, encoding=name, size=(29, 38), step=5, block_widths=(12, 24))
    bag.words_, bag.n_descriptors_ = kernels.grid_surf(make_noise(rng, (29, 38)), 5, 12)[:15], 15
    actual, expected = (
        bag.compute_features_on_gpu(cupy.asarray(images)).get(),
        np.array(list(map(bag.describe, images))),
    )
    # VLAD's square root magnifies the rounding error of a residual near zero.
    assert_allclose(actual * np.abs(actual), expected * np.abs(expected), atol=1e-6)


@every_image_kernel
def test_kernel_is_invariant_to_batching_and_memory_layout(cupy, rng, monkeypatch, kernel):
    images = make_noise(rng, (3, 17, 24), "uint8")
    expected = kernel(cupy.asarray(images)).get()
    unaligned = cupy.asarray(np.append(np.uint8(0), images))[1:].reshape(images.shape)
    for variant in (unaligned, cupy.asarray(np.asfortranarray(images)), cupy.asarray(images[:, ::-1])[:, ::-1]):
        assert_array_equal(kernel(variant).get(), expected)
    unaligned_out = cupy.zeros(expected.size + 1, expected.dtype)[1:].reshape(expected.shape)
    monkeypatch.setattr(batches, "MAX_BATCH_BYTES", 1)
    for out in (None, unaligned_out):
        assert_array_equal(kernel(cupy.asarray(images), out=out).get(), expected)
    assert kernel(cupy.asarray(images[:0])).shape == (0, *expected.shape[1:])


@every_image_kernel
@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "float16"])
def test_kernel_does_not_scale_other_dtypes(cupy, rng, kernel, dtype):
    image = rng.integers(3, size=(12, 13)).astype(dtype)
    assert_allclose(kernel(cupy.asarray(image)).get(), kernel(image.astype(np.float64)), atol=1e-5)


@every_image_kernel
def test_kernel_reports_index_of_invalid_image(cupy, rng, kernel):
    for dtype, value, position in [("float32", np.nan, 0), ("float32", -np.inf, 7), ("float64", 1e300, -1)]:
        images = make_noise(rng, (4, 11, 60), dtype)
        images[2:, position, position] = value
        with pytest.raises(PixelValueError, match="image 2 contains NaN"):
            kernel(cupy.asarray(images))


@pytest.mark.parametrize("cupy", simulated_gpu.BACKEND_PARAMS, indirect=True)
def test_lbp_splits_stack_beyond_grid_limit(cupy, rng):
    images = make_noise(rng, (3, 1, 2), "uint8")
    repeat_count = MAX_GRID_HEIGHT // 3 + 1
    actual = kernels.lbp(cupy.asarray(np.tile(images, (repeat_count, 1, 1))), 1, 1, "default").get()
    assert_array_equal(actual, np.tile(kernels.lbp(images, 1, 1, "default"), (repeat_count, 1, 1)))


def test_grid_surf_writes_beyond_32_bit_offsets(cupy, rng, tmp_path):
    """Only one image's descriptors can exceed 2**31 values, because batches are smaller."""
    image, first_descriptor = make_noise(rng, (1, 16, 16), "uint8"), 2**25 + 5
    shape = (1, first_descriptor + 4, 64)
    if cupy.ndarray is simulated_gpu.DeviceArray:
        out = cupy.ndarray(np.memmap(tmp_path / "sparse", np.float32, "w+", shape=shape))
        (tmp_path / "sparse").unlink()
    elif cupy.cuda.runtime.memGetInfo()[0] > 10e9:
        out = cupy.empty(shape, np.float32)
    else:
        pytest.skip("the GPU has less than 10 GB free")
    grid = Grid((16, 16), 8, 16)
    next(iter_scales(cupy.asarray(image), 255.0, grid)).write_descriptors(grid.xs, grid.ys, out, first_descriptor)
    assert_allclose(out[:, first_descriptor:].get(), kernels.grid_surf(image, 8, 16), atol=1e-6)
