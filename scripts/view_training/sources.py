"""Loads the frontal images from which the view check's examples are generated."""

import csv
import zlib
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from lung_training.training_images import read_grey_image

from fastcxr.anatomy.finder import locate_lungs

MAX_SIDE_LENGTH = 224
# NIH's training list has a few images that are not frontal chest views. These lists are model-labelled.
LATERAL_IMAGES = (
    "00002354_000",
    "00002592_003",
    "00001104_011",
    "00002705_000",
    "00005400_009",
    "00008445_003",
    "00010065_000",
    "00011041_000",
    "00011379_029",
)
ABDOMINAL_IMAGES = ("00002359_018", "00019576_024")
_AMBIGUOUS_IMAGES = (
    "00000402_007",
    "00003094_005",
    "00004736_000",
    "00005890_004",
    "00007558_006",
    "00012628_060",
    "00013641_014",
    "00022699_004",
)
_MIN_LUNG_CONFIDENCE = 0.05  # nearly all images below it are inverted, rotated or blank


class Source(NamedTuple):
    pixels: np.ndarray
    outline: np.ndarray  # (64, 2), in pixels
    lung_confidence: float = 1.0
    collection: str = "generated"
    is_validation: bool = False
    name: str = ""


def load_sources(manifest_path, collection):
    """Return the images of the splits "train" and "validation", with the outlines that the lung finder predicts.

    In a manifest without a validation split, a sixth of the patients become one.
    """
    with open(manifest_path, encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] in ("train", "validation")]
    has_validation_split = any(row["split"] == "validation" for row in rows)
    sources = []
    for row in rows:
        original = read_grey_image(manifest_path.parent / row["path"])
        scale = min(1, MAX_SIDE_LENGTH / max(original.shape))
        pixels = cv2.resize(original, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        lungs = locate_lungs(pixels)
        is_sampled = zlib.crc32(row.get("patient", row["path"]).encode()) % 6 == 0
        is_validation = row["split"] == "validation" if has_validation_split else is_sampled
        outline = lungs.outline.reshape(-1, 2)
        sources.append(Source(pixels, outline, lungs.confidence, collection, is_validation, Path(row["path"]).stem))
    return sources


def get_frontal_weight(source):
    """Return the sampling weight of `source` as a frontal view. Difficult images and small collections weigh more."""
    is_listed = source.name in (*LATERAL_IMAGES, *ABDOMINAL_IMAGES, *_AMBIGUOUS_IMAGES)
    if is_listed or source.lung_confidence < _MIN_LUNG_CONFIDENCE:
        return 0.0
    if source.collection != "nih":
        return 3.0
    return 8.0 if source.lung_confidence < 0.975 else 3.0 if source.lung_confidence < 0.99 else 1.0
