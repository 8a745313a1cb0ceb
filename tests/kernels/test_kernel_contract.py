"""The contract of every image kernel: accepted arrays, thread safety and fork safety."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sample_data import load_xray, load_xray_stack

from fastcxr import kernels
from fastcxr.exceptions import InputError
from fastcxr.kernels.internal import PixelValueError

pytestmark = pytest.mark.native

KERNELS = {
    "resize": partial(kernels.resize, size=(157, 90)),
    "stretch": partial(kernels.resize, size=100, stretch=True),
    "integral": kernels.integral_image,
    "surf": kernels.grid_surf,
    "lbp": kernels.lbp,
    "radiomics": kernels.radiomics,
    "hog": partial(kernels.hog, cell_size=8),
    "hog-skimage": partial(kernels.hog, cell_size=8, convention="skimage"),
}


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]


@pytest.mark.usefixtures("every_isa")
@pytest.mark.slow
def test_kernel_is_invariant_to_threads_and_batching(kernel):
    for images in (load_xray_stack(13, (211, 300)), load_xray(0, (1301, 900))[None], load_xray_stack(3, 700)):
        expected = np.stack([kernel(image, n_threads=1) for image in images])
        for n_threads in (1, 2, 5, None):
            assert_array_equal(kernel(images, n_threads=n_threads), expected)


def test_kernel_is_invariant_to_memory_layout(kernel, tmp_path):
    image = load_xray(0, (70, 90)).astype(np.uint16) * 200
    np.save(tmp_path / "image.npy", image)
    unaligned = np.frombuffer(b"x" + image.tobytes(), np.uint16, offset=1).reshape(image.shape)
    strided = np.repeat(image, 2, axis=1)[:, ::2]
    backwards = image[::-1].copy()[::-1]
    mapped = np.load(tmp_path / "image.npy", mmap_mode="r")
    for variant in (np.asfortranarray(image), image.astype(">u2"), unaligned, strided, backwards, mapped):
        assert_array_equal(kernel(variant), kernel(image))
        assert_array_equal(variant, image)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int16, np.int32, np.uint32, np.int64, np.float16])
def test_kernel_does_not_scale_other_dtypes(kernel, dtype):
    image = (load_xray(0, 64) // 100).astype(dtype)
    assert_allclose(kernel(image), kernel(image.astype(np.float64)), atol=1e-6)


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("where", [(0, 0), (33, 17), (66, 68)])
def test_kernel_reports_index_of_invalid_image(kernel, value, where):
    images = load_xray_stack(5, (67, 69)) / 255
    images[3][where] = images[4][where] = value
    with pytest.raises(PixelValueError, match="image 3 contains NaN"):
        kernel(images)


def test_kernel_preserves_shape_of_empty_batch(kernel):
    for n_threads in (1, 2):
        assert kernel(load_xray_stack(1, 64)[:0], n_threads=n_threads).shape == (0, *kernel(load_xray(0, 64)).shape)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros(64), "must have shape"),
        (np.zeros((2, 64, 64, 3)), "colour"),
        (np.zeros((64, 64, 3)), "colour"),
        (np.zeros((64, 64, 4)), "colour"),
        (np.zeros((64, 64, 1)), "colour"),
        (Image.new("P", (64, 64)), "palette"),
        (np.ma.masked_equal(np.eye(64), 1), "masked values"),
        ([np.ma.masked_equal(np.eye(64), 1)], "masked values"),
        (np.zeros((0, 64)), "must have shape"),
        ("scan.png", "read_image"),
        (np.zeros((64, 64), complex), "real numbers"),
        ([np.zeros((64, 64)), np.zeros((65, 64))], "differ in shape"),
        (np.broadcast_to(0.0, (20_000, 20_000)), "exceeds the limit"),
    ],
)
def test_kernel_rejects_invalid_arrays(kernel, images, message):
    with pytest.raises((InputError, TypeError), match=message):
        kernel(images)


@pytest.mark.slow
def test_kernel_is_thread_safe(kernel):
    images = load_xray_stack(8)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: kernel(images, n_threads=2), range(12)):
            assert_array_equal(result, kernel(images, n_threads=1))


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.forks
def test_kernel_gives_same_result_after_fork(kernel):
    expected = kernel(load_xray_stack(8), n_threads=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(kernel, (load_xray_stack(8),), {"n_threads": 2}).get(30), expected)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_import_kernels_loads_no_heavy_dependency():
    loaded = set(run_python("import sys, fastcxr.kernels; print(*sys.modules)").stdout.split())
    assert "fastcxr.kernels" in loaded
    assert not loaded & {"sklearn", "scipy", "numba", "cv2", "pandas", "torch", "cupy"}


def test_active_isa_follows_environment_variable(monkeypatch):
    monkeypatch.setenv("FASTCXR_ISA", "scalar")
    assert run_python("import fastcxr; print(fastcxr.kernels.active_isa())").stdout == "scalar\n"
    monkeypatch.setenv("FASTCXR_ISA", "avx9000")
    assert "'avx9000' is not available" in run_python("import fastcxr.kernels").stderr


def test_kernel_writes_to_out_and_rejects_invalid_out(kernel):
    images = load_xray_stack(2, 64)
    out = np.zeros_like(kernel(images))
    assert kernel(images, out=out) is out
    assert_array_equal(out, kernel(images))
    for invalid_out in (
        out[0],
        out.astype(np.complex64),
        np.repeat(out, 2, axis=-1)[..., ::2],
        np.broadcast_to(out, out.shape),
        [0],
    ):
        with pytest.raises(InputError, match="out must be"):
            kernel(images, out=invalid_out)


def test_resize_rejects_out_overlapping_input():
    image = np.zeros((9, 9), np.float32)
    with pytest.raises(InputError, match="overlap"):
        kernels.resize(image, 9, out=image)
