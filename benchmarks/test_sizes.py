"""Times every image kernel across sizes, dtypes and thread counts, on an image that was not used for tuning."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np
import pytest
from PIL import Image
from processes import measure_best_time
from sample_data import compute_pyradiomics, create_opencv_hog, load_benchmark_image
from skimage import feature

from fastcxr import kernels

TOPIC = "Sizes, types and threads"
CASES = [(129, "uint8"), (129, "float32"), (1265, "uint16"), (1265, "float32"), (3000, "uint8")]


def convert_to_uint8(image):
    return (
        image
        if image.dtype == np.uint8
        else cv2.convertScaleAbs(image, alpha=255 if image.dtype.kind == "f" else 1 / 257)
    )


def make_timed_functions(name, image):
    """Return the fastcxr function and its peers. Integral images reuse their output, as allocation is slow."""
    if name == "resize":
        pillow, size = Image.fromarray(image), 400 if len(image) > 400 else 64
        return lambda: kernels.resize(image, size), {
            "OpenCV area": lambda: cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA),
            "Pillow box": lambda: pillow.resize((size, size), Image.Resampling.BOX),
        }
    if name == "hog":
        peer = create_opencv_hog(image.shape)
        return lambda: kernels.hog(image), {"OpenCV": lambda: peer.compute(convert_to_uint8(image))}
    if name == "integral_image":
        output, opencv_output = kernels.integral_image(image), cv2.integral(image, sdepth=cv2.CV_64F)
        return lambda: kernels.integral_image(image, out=output), {
            "OpenCV, to float64": lambda: cv2.integral(image, opencv_output, cv2.CV_64F)
        }
    if name == "grid_surf":
        from mahotas.features import surf

        # mahotas uses one scale and drops the border, so it gets a padded image, and fastcxr one block width.
        padded = np.pad(image, 40, mode="edge")
        return lambda: kernels.grid_surf(image, block_widths=64), {
            "mahotas, which also finds orientations": lambda: surf.dense(padded, 8)
        }
    if name == "lbp":
        return lambda: kernels.lbp(image), {
            "scikit-image": lambda: feature.local_binary_pattern(image, 8, 1, "uniform")
        }
    return lambda: kernels.radiomics(image), {"pyradiomics": lambda: compute_pyradiomics(image)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("size", "dtype"), CASES)
@pytest.mark.parametrize("name", ["resize", "hog", "integral_image", "grid_surf", "lbp", "radiomics"])
def test_kernel(compare_timing, name, size, dtype):
    is_peer_slow = name in ("grid_surf", "lbp", "radiomics") and size > 1000
    compare_timing(
        f"`{name}`, {size}², {dtype}",
        *make_timed_functions(name, load_benchmark_image(size, dtype)),
        5 + 20_000 // size,
        1 if is_peer_slow else 20,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "count"),
    [("resize", 2000), ("hog", 2000), ("integral_image", 500), ("grid_surf", 50), ("lbp", 200), ("radiomics", 20)],
)
def test_kernel_stack_on_all_cores(compare_timing, name, count):
    """The peers process one image per call, so a thread pool distributes the stack among them."""
    image, n_threads = load_benchmark_image(257), len(os.sched_getaffinity(0))
    stack = np.stack([np.roll(image, shift, 0) for shift in range(count)])
    parameters = {"resize": {"size": 64}, "grid_surf": {"block_widths": 64}}.get(name, {})
    if name == "integral_image":
        parameters["out"] = kernels.integral_image(stack)
    calls = [make_timed_functions(name, image)[1] for image in stack]

    def run_in_threads(peer):
        with ThreadPoolExecutor(n_threads) as pool:
            return list(pool.map(lambda first: [call[peer]() for call in calls[first::n_threads]], range(n_threads)))

    compare_timing(
        f"`{name}`, {count:,} of 257², all cores",
        lambda: getattr(kernels, name)(stack, n_threads=n_threads, **parameters),
        {peer: partial(run_in_threads, peer) for peer in calls[0]},
        5,
        3,
    )


def test_kernel_time_per_pixel_by_size(record_measurement):
    def time_per_pixel(kernel, size):
        image = load_benchmark_image(size)
        return measure_best_time(lambda: kernel(image, n_threads=1)) / image.size

    names = ("hog", "integral_image", "grid_surf", "lbp", "radiomics")
    ratios = [
        f"`{name}` {time_per_pixel(getattr(kernels, name), 1265) / time_per_pixel(getattr(kernels, name), 400):.2f}×"
        for name in names
    ]
    record_measurement(f"Cost per pixel at 1265² against 400²: {', '.join(ratios)}.")
