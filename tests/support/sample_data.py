"""Sample images for tests and benchmarks: real X-rays if FASTCXR_DATA names their directory, otherwise phantoms."""

import os
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest

import fastcxr

DATA_DIRECTORY = Path(os.environ["FASTCXR_DATA"]).resolve() if os.environ.get("FASTCXR_DATA") else None
requires_real_data = pytest.mark.skipif(DATA_DIRECTORY is None, reason="FASTCXR_DATA is not set")

# The tasks for which scores are known.
COVID_AND_NORMAL = "(source == cohen and label == covid) or (source == nih and label == normal)"
COVID_AND_PNEUMONIA = "(source == cohen and label == covid) or (source == nih and label == pneumonia)"
ONE_SOURCE = "source == cohen"
FOUR_CLASSES = "(source == cohen and label == covid) or source == nih"


@cache
def _load_original_image(index, phantom_size):
    if DATA_DIRECTORY is None:
        return fastcxr.draw_phantom(index, opacity=index % 2, size=phantom_size)
    files = sorted((DATA_DIRECTORY / "originals" / "nih").iterdir())
    return cv2.imread(str(files[index % len(files)]), cv2.IMREAD_GRAYSCALE)


@cache
def load_xray(index=0, size=400):
    """Return a read-only uint8 chest image. `size` is a side length or (rows, columns)."""
    rows, columns = (size, size) if isinstance(size, int) else size
    # Drawing at 1024 pixels would dominate the time of a test on a large stack of small images.
    image = _load_original_image(index, 256 if index >= 8 and max(rows, columns) <= 128 else 1024)
    image = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_AREA if rows <= 1024 else cv2.INTER_CUBIC)
    image.flags.writeable = False
    return image


def load_xray_stack(count, size=400):
    return np.stack([load_xray(index % 64, size) for index in range(count)])


@cache
def _load_held_out_image():
    if DATA_DIRECTORY is None:
        return fastcxr.draw_phantom(77, 0, 1, 2000) / 255
    return fastcxr.read_image(DATA_DIRECTORY / "originals/dicom/RG1_J2KI.dcm")


def load_benchmark_image(size, dtype="uint8"):
    """Return a chest image, resized from a 15-bit original that was not used to tune any kernel."""
    max_value = {"uint8": 255, "uint16": 65535}.get(dtype, 1)
    return (fastcxr.kernels.resize(_load_held_out_image(), size) * max_value).astype(dtype)


def load_real_dataset(where=()):
    return fastcxr.load_dataset(DATA_DIRECTORY / "cxr" / "manifest.csv", where=where)


def create_opencv_hog(shape, cell=16, block=2, bins=9, signed=False, gamma=False):
    """Return OpenCV's HOGDescriptor for the largest window in `shape` that is a multiple of `cell`."""
    if not hasattr(cv2, "HOGDescriptor"):
        pytest.skip("this OpenCV has no HOGDescriptor")
    (cy, cx), (by, bx) = (np.broadcast_to(pair, 2).tolist() for pair in (cell, block))
    window = (shape[1] // cx * cx, shape[0] // cy * cy)
    return cv2.HOGDescriptor(window, (cx * bx, cy * by), (cx, cy), (cx, cy), bins, 1, -1, 0, 0.2, gamma, 64, signed)


def compute_pyradiomics(image, mask=None, shape=False, **parameters):
    """Return the features by name, as computed by the feature classes of pyradiomics."""
    radiomics = pytest.importorskip("radiomics")
    import SimpleITK

    radiomics.logger.setLevel("ERROR")
    mask = np.ones(image.shape) if mask is None else mask
    pair = [SimpleITK.GetImageFromArray(array) for array in (image, (mask != 0).astype(np.uint8))]
    families = ["shape2D"] if shape else ["firstorder", "glcm", "gldm", "glrlm", "glszm", "ngtdm"]
    with np.errstate(all="ignore"):
        return {
            f"original_{family}_{name}": float(np.real(value))
            for family in families
            for name, value in radiomics.getFeatureClasses()[family](*pair, **parameters or {"binCount": 32})
            .execute()
            .items()
        }
