import cv2
import numpy as np
import pytest
from PIL import Image
from sample_data import create_opencv_hog, load_xray, load_xray_stack
from skimage import feature

from fastcxr import HOG, kernels

TOPIC = "HoG and resizing"


@pytest.mark.parametrize(("size", "cell"), [(400, 16), (400, 8), (400, 4), (64, 8), (128, 8), (1001, 8), (4000, 16)])
def test_hog(compare_timing, size, cell):
    image, peer = load_xray(5, size), create_opencv_hog((size, size), cell)
    compare_timing(
        f"HoG {size}², cell {cell}",
        lambda: kernels.hog(image, cell),
        {"OpenCV": lambda: peer.compute(image)},
        5 + 60_000 // size,
    )


def test_hog_opencv(compare_timing):
    image, peer = load_xray(5), create_opencv_hog((400, 400))
    peers = {"OpenCV": lambda: peer.compute(image)}
    compare_timing("HoG 400², cell 16, `opencv` convention", lambda: kernels.hog(image, 16, "opencv"), peers, 150)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_transform_without_resizing(compare_timing, dtype):
    stack = load_xray_stack(200) if dtype == "uint8" else load_xray_stack(200) / np.float32(255)
    peers = {"the `hog` kernel, which does not stretch": lambda: kernels.hog(stack)}
    compare_timing(f"`HOG.transform`, 200 of 400², {dtype}", lambda: HOG().transform(stack), peers, 15)


def test_hog_skimage(compare_timing):
    image = load_xray(5)
    peers = {"scikit-image": lambda: feature.hog(image, 9, (16, 16), (2, 2))}
    compare_timing("HoG 400², cell 16, `skimage` convention", lambda: kernels.hog(image, 16, "skimage"), peers, 100, 20)


@pytest.mark.parametrize("size", [512, 1024, 4000])
def test_resize(compare_timing, size):
    image = load_xray(5, size)
    pillow = Image.fromarray(image)
    peers = {
        "OpenCV area": lambda: cv2.resize(image, (400, 400), interpolation=cv2.INTER_AREA),
        "Pillow box, a coarser filter": lambda: pillow.resize((400, 400), Image.Resampling.BOX),
        "Pillow bilinear": lambda: pillow.resize((400, 400), Image.Resampling.BILINEAR),
    }
    compare_timing(f"Resize {size}² to 400²", lambda: kernels.resize(image, 400), peers, 100)


@pytest.mark.parametrize("name", ["hog", "resize"])
def test_kernel_on_two_threads(compare_timing, name):
    images = load_xray_stack(400) if name == "hog" else load_xray_stack(200, 512)
    kernel = (
        kernels.hog if name == "hog" else lambda images, n_threads: kernels.resize(images, 224, n_threads=n_threads)
    )
    compare_timing(
        f"`{name}` of a stack, two threads",
        lambda: kernel(images, n_threads=2),
        {"one thread": lambda: kernel(images, n_threads=1)},
    )
