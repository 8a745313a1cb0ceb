"""Loads the training images of the lung finder, and marks those held out for validation."""

import csv
import zlib
from typing import NamedTuple

import cv2
import numpy as np

from lung_training.outlines import trace_outline

MAX_SIDE_LENGTH = 256


class TrainingImage(NamedTuple):
    pixels: np.ndarray
    outline: np.ndarray | None  # (64, 2), in pixels
    is_adult: bool
    is_validation: bool  # a quarter of the patients, used to select hyperparameters


def read_rows(directory, split):
    with open(directory / "manifest.csv", encoding="utf-8", newline="") as file:
        return [row for row in csv.DictReader(file) if row["split"] == split]


def read_grey_image(path):
    return cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)


def is_validation_row(row):
    return zlib.crc32(row["patient"].encode()) % 4 == 0


def load_annotated_images(data_directory):
    """Return the training images that have manually drawn masks."""
    images = []
    for row in read_rows(data_directory / "lungs", "train"):
        original, mask = (read_grey_image(data_directory / "lungs" / row[column]) for column in ("path", "mask"))
        scale = min(1, MAX_SIDE_LENGTH / max(original.shape))
        pixels = cv2.resize(
            original, [round(side * scale) for side in original.shape[::-1]], interpolation=cv2.INTER_AREA
        )
        outline = trace_outline(mask) * pixels.shape[::-1] / mask.shape[::-1]
        images.append(TrainingImage(pixels, outline, not row["source"].startswith("kermany"), is_validation_row(row)))
    return images


def load_nih_images(data_directory):
    """Return NIH's training images, which have no outlines."""
    rows = read_rows(data_directory / "nih14", "train")
    return [
        TrainingImage(read_grey_image(data_directory / "nih14" / row["path"]), None, True, is_validation_row(row))
        for row in rows
    ]
