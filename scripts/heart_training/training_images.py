"""Loads the images with heart masks, and the images that the teacher labels."""

import zlib

import cv2
import numpy as np
from lung_training.training_images import MAX_SIDE_LENGTH, TrainingImage, read_grey_image, read_rows

from heart_training.outlines import trace_annotation

MASK_COLUMNS = ("right_lung", "left_lung", "heart")
EQUALISATION_STRENGTHS = (0, 0.5, 1)


def read_masks(directory, row):
    """Return the anti-aliased masks in `MASK_COLUMNS`, with values from 0 to 1."""
    return np.stack([read_grey_image(directory / row[column]) for column in MASK_COLUMNS]) / np.float32(255)


def is_validation_name(name):
    return zlib.crc32(name.encode()) % 5 == 0


def reduce_image(pixels):
    scale = min(1, MAX_SIDE_LENGTH / max(pixels.shape))
    return cv2.resize(pixels, [round(side * scale) for side in pixels.shape[::-1]], interpolation=cv2.INTER_AREA)


def load_annotated_images(directory):
    """Return each `train` image in several tone curves. The originals are much darker than most radiographs."""
    images = []
    for row in read_rows(directory, "train"):
        original = read_grey_image(directory / row["path"])
        annotation, equalised = trace_annotation(read_masks(directory, row)), cv2.equalizeHist(original)
        for strength in EQUALISATION_STRENGTHS:
            pixels = reduce_image(cv2.addWeighted(original, 1 - strength, equalised, strength, 0))
            scaled_annotation = annotation * pixels.shape[::-1] / original.shape[::-1]
            images.append(TrainingImage(pixels, scaled_annotation, True, is_validation_name(row["name"])))
    return images


def load_unlabelled_images(directory, max_count, rng):
    """Return at most `max_count` random `train` images. No finding is read."""
    rows = read_rows(directory, "train")
    return [
        TrainingImage(
            reduce_image(read_grey_image(directory / row["path"])),
            None,
            not row.get("source", "").startswith("kermany"),
            is_validation_name(row["patient"]),
        )
        for row in (rows[index] for index in rng.permutation(len(rows))[:max_count])
    ]
