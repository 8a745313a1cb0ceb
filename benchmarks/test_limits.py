"""Compares each native kernel with the arithmetic and memory limits of one core.

The arithmetic limit is the kernel's count of operations, at the rate of multiply-adds in a large float32 product. The
memory limit is the time that NumPy takes to scan the input and fill the output. The slower one applies. A kernel can
beat the arithmetic limit where the processor adds, compares and multiplies in separate units.
"""

import numpy as np
import pytest
from processes import measure_best_time
from sample_data import load_benchmark_image

from fastcxr import kernels

TOPIC = "Distance from the machine's limit"
MATRIX_SIZE = 1024


def get_kernel_case(name):
    """Return the description, input, function and scalar operation count of the kernel `name`."""
    image = load_benchmark_image(400, "float32")
    if name == "resize":  # per tap, a subtraction and a multiply-add; 6 taps down, then 6 across
        return "1024² to 400²", load_benchmark_image(1024), lambda x: kernels.resize(x, 400), 2 * 6 * 400 * (1024 + 400)
    if name == "hog":  # per pixel: gradient and magnitude 5, angle 15, bin weights 7, votes 8, pooling 8
        return "400²", image, kernels.hog, 43 * image.size
    if name == "integral_image":
        return "1024²", load_benchmark_image(1024), kernels.integral_image, 2 * 1024**2
    if name == "grid_surf":  # per scale and pixel: integral 3, responses 6, pooling rows 15; per keypoint 320 + 128
        return "400²", image, kernels.grid_surf, 4 * 24 * image.size + 448 * 10_000
    if name == "lbp":  # per pixel: 16 taps of 3 operations, and 5 for each of 8 points
        return "400²", image, kernels.lbp, 88 * image.size
    if name == "radiomics":  # per pixel: level 5, four directions of 3, grey tone 12, moments 8; no sort or formulas
        return "400²", image, kernels.radiomics, 37 * image.size
    if name == "assign_words":  # two products an operation: 8 + 6 to bound each word, 32 + 6 to score one in six
        x = kernels.grid_surf(image)
        words = x[::50].copy()
        return "10,000 × 64, 200 words", x, lambda x: kernels.assign_words(x, words), 10_000 * 200 * 20
    x = np.random.default_rng(0).random((1152, 20_736), np.float32)
    return "1152 × 20,736 to 3", x, lambda x: kernels.project(x, x[:3]), 3 * x.size


@pytest.mark.parametrize(
    "name", ["resize", "hog", "integral_image", "grid_surf", "lbp", "radiomics", "assign_words", "project"]
)
def test_kernel_against_hardware_limit(compare_timing, name):
    description, x, kernel, operation_count = get_kernel_case(name)
    out = np.empty_like(kernel(x))
    square = np.ones((MATRIX_SIZE, MATRIX_SIZE), np.float32)
    other, product = square.copy(), square.copy()
    limits = {
        "arithmetic": operation_count
        / MATRIX_SIZE**3
        * measure_best_time(lambda: np.matmul(square, other, out=product)),
        "memory": measure_best_time(lambda: (x.max(), out.fill(1))),
    }
    bound = max(limits, key=limits.get)
    compare_timing(f"`{name}`, {description}", lambda: kernel(x), {f"the {bound} limit": limits[bound]}, 100)
