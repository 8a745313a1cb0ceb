"""Times decoding and feature extraction from files, with a warm page cache and all libraries restricted to AVX2.

Libraries select an ISA on import, so each benchmark runs in a new process. zlib-ng cannot be restricted, but it
computes only the checksums, which take 3% of the time.
"""

import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import opencv_script
import pydicom
import pytest
from dicom_files import make_radiograph, save_dicom, set_compressed_pixels
from PIL import Image
from processes import run_python
from pydicom import uid
from sample_data import DATA_DIRECTORY, create_opencv_hog, load_benchmark_image, load_xray

import fastcxr

TOPIC = "Decoding"
AVX2_ENVIRONMENT = {
    "FASTCXR_ISA": "avx2",
    "OPENCV_CPU_DISABLE": "AVX512-SKX",
    "OPENCV_IPP": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


@pytest.fixture
def make_avx2_call(monkeypatch):
    """A factory of callables that run `function(*arguments)` in a process restricted to AVX2."""
    if "avx2" not in fastcxr.kernels.available_isas():
        pytest.skip("this processor has no AVX2")
    for name, value in AVX2_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with ProcessPoolExecutor(1, get_context("spawn"), cv2.setNumThreads, (1,)) as process:
        yield lambda function, *arguments: lambda: process.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def nih_paths(tmp_path_factory):
    if DATA_DIRECTORY:
        return sorted(map(str, (DATA_DIRECTORY / "originals" / "nih").iterdir()))
    paths = [str(tmp_path_factory.mktemp("images") / "image.png") for _ in range(12)]
    for index, path in enumerate(paths):
        Image.fromarray(load_xray(index, 1024)).save(path)
    return paths


def read_with_fastcxr(paths):
    for path in paths:
        fastcxr.read_image(path)


def read_with_opencv(paths):
    for path in paths:
        cv2.imread(path, cv2.IMREAD_ANYDEPTH)


def read_with_pydicom(paths):
    for path in paths:
        pydicom.pixels.pixel_array(pydicom.dcmread(path), decoding_plugin="gdcm")


def transform_with_fastcxr(paths):
    fastcxr.HOG(n_jobs=len(os.sched_getaffinity(0))).transform(paths)


def transform_with_opencv(paths):
    opencv_script.extract_features(paths, np.empty((len(paths), opencv_script.N_FEATURES), np.float32))


def test_transform(compare_timing, make_avx2_call, nih_paths):
    create_opencv_hog((400, 400))  # skips if the peer cannot run
    paths = np.resize(nih_paths, 500).tolist()
    peers = {"threaded OpenCV script": make_avx2_call(transform_with_opencv, paths)}
    compare_timing(
        "`HOG().transform`, 500 NIH PNGs, all cores, AVX2",
        make_avx2_call(transform_with_fastcxr, paths),
        peers,
        rounds=4,
    )


@pytest.mark.usefixtures("make_avx2_call")
def test_extract(compare_timing, nih_paths, tmp_path):
    create_opencv_hog((400, 400))
    (tmp_path / "in").mkdir()
    for row, path in enumerate(np.resize(nih_paths, 4000)):
        (tmp_path / "in" / f"{row:06}.png").symlink_to(path)
    script = Path(opencv_script.__file__)
    compare_timing(
        "`extract`, 4,000 NIH PNGs, all cores, AVX2",
        lambda: run_python("-m", "fastcxr", "extract", tmp_path / "in", "-o", tmp_path / "store", "--overwrite"),
        {"threaded OpenCV script": lambda: run_python(script, tmp_path / "in", tmp_path / "out.npy")},
        rounds=2,
    )
    shutil.rmtree(tmp_path)


def test_read_nih(compare_timing, make_avx2_call, nih_paths):
    paths = np.resize(nih_paths, 66).tolist()
    compare_timing(
        "`read_image`, 66 NIH PNGs, AVX2",
        make_avx2_call(read_with_fastcxr, paths),
        {"`cv2.imread`": make_avx2_call(read_with_opencv, paths)},
        rounds=6,
    )


@pytest.mark.parametrize("image_format", ["16-bit", "RGB"])
def test_read_large_png(compare_timing, make_avx2_call, tmp_path, image_format):
    pixels = (
        load_benchmark_image(2500, "uint16")
        if image_format == "16-bit"
        else np.dstack([load_benchmark_image(2500)] * 3)
    )
    Image.fromarray(pixels).save(path := str(tmp_path / "image.png"))
    peers = {"`cv2.imread`": make_avx2_call(read_with_opencv, [path])}
    compare_timing(
        f"`read_image`, {image_format} PNG of 2500², AVX2", make_avx2_call(read_with_fastcxr, [path]), peers, rounds=10
    )


@pytest.mark.parametrize("image_format", ["baseline JPEG", "lossless JPEG", "JPEG-LS", "JPEG 2000"])
def test_read_dicom(compare_timing, make_avx2_call, tmp_path, monkeypatch, image_format):
    pytest.importorskip("gdcm")
    stored = load_benchmark_image(1024, "uint16") >> 4
    syntax, stream = {
        "baseline JPEG": (uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode(load_xray(0, 1024), 75)),
        "lossless JPEG": (uid.JPEGLosslessSV1, imagecodecs.jpeg8_encode(stored, lossless=True, predictor=1)),
        "JPEG-LS": (uid.JPEGLSLossless, imagecodecs.jpegls_encode(stored)),
        "JPEG 2000": (uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode(stored, codecformat="j2k", bitspersample=12)),
    }[image_format]
    dataset = make_radiograph(load_xray(0, 1024), 8) if image_format == "baseline JPEG" else make_radiograph(stored)
    paths = [save_dicom(set_compressed_pixels(dataset, syntax, stream), tmp_path / "image.dcm")] * 10
    if image_format == "JPEG 2000":  # GDCM always uses all cores
        monkeypatch.delenv("FASTCXR_NUM_THREADS")
    peers = {"pydicom with GDCM": make_avx2_call(read_with_pydicom, paths)}
    compare_timing(
        f"`read_image`, 10 {image_format} DICOMs of 1024², AVX2",
        make_avx2_call(read_with_fastcxr, paths),
        peers,
        rounds=4,
    )
