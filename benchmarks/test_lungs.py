import cv2
import numpy as np
import pytest
from sample_data import create_opencv_hog, load_xray

from fastcxr import find_lungs, measure_anatomy
from fastcxr.anatomy.finder import warp_affine

TOPIC = "Lungs"


def test_find_lungs(compare_timing):
    """No peer locates lungs without a neural network, so the reference is OpenCV's HoG of the same image."""
    image, peer = load_xray(5), create_opencv_hog((400, 400))
    assert compare_timing(
        "Find the lungs, 400²", lambda: find_lungs(image), {"OpenCV's HoG": lambda: peer.compute(image)}, 200
    ).sure


@pytest.mark.parametrize("size", [400, 1024])
def test_measure_anatomy(compare_timing, size):
    image = load_xray(5, size)
    peers = {"find_lungs alone": lambda: find_lungs(image)}
    compare_timing(f"Measure the anatomy, {size}²", lambda: measure_anatomy(image).cardiothoracic_ratio, peers, 200)


@pytest.mark.parametrize("size", [1024, 3000])
def test_warp(compare_timing, size):
    image = load_xray(5, size)
    affine = size * np.array([[0.8, 0.03, 0.08], [-0.03, 0.75, 0.1]])

    def resize_and_warp():
        resized_size = round(256 / 0.8)
        resized = cv2.resize(image, (resized_size, resized_size), interpolation=cv2.INTER_AREA)
        resized_affine = affine * resized_size / size / [256, 256, 1]
        return cv2.warpAffine(resized, resized_affine, (256, 256), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)

    compare_timing(f"Align {size}² to 256²", lambda: warp_affine(image, affine, 256), {"OpenCV": resize_and_warp}, 50)
