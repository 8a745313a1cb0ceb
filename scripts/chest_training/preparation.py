"""Aligns the training and validation images to their lungs once, and saves the crops as JPEG."""

import zipfile

import cv2
import numpy as np
import pandas as pd

import fastcxr
from chest_training.augmentation import CROP_SIZE, FRAME_SIZE, MARGIN
from fastcxr.anatomy.finder import warp_affine

CROPS_PER_ARCHIVE = 1000
BOX_IMAGE_SIZE = 1024  # RSNA's boxes are in the pixels of the original images


def crop_lungs(pixels, affine):
    """Return the lung frame with a margin for random shifts, as uint8."""
    linear = affine[:, :2] * CROP_SIZE / FRAME_SIZE
    offset = affine[:, 2] - affine[:, :2].sum(axis=1) * MARGIN / FRAME_SIZE
    crop = warp_affine(pixels, np.column_stack([linear, offset]), (CROP_SIZE, CROP_SIZE), stretch=True)
    return (crop * 255).round().astype(np.uint8)


def transform_box(box, affine, shape):
    """Return the left, top, right and bottom of `box` in the unit square of the lung frame."""
    corners = np.array([(x, y) for x in (box.x, box.x + box.width) for y in (box.y, box.y + box.height)])
    points = np.linalg.solve(affine[:, :2], (corners / BOX_IMAGE_SIZE * shape[::-1] - affine[:, 2]).T).T
    return [*points.min(axis=0), *points.max(axis=0)]


def prepare_crops(manifest_path, boxes_path, output_directory):
    """Write the files that `PreparedCrops` reads. No test image is opened."""
    table = pd.read_csv(manifest_path, low_memory=False)
    table = table[table["split"].isin(["train", "validation"])].reset_index(drop=True)
    boxes_by_id = {rsna_id: list(group.itertuples()) for rsna_id, group in pd.read_csv(boxes_path).groupby("rsna_id")}
    output_directory.mkdir(parents=True, exist_ok=True)
    boxes = []
    for index, rows in table.groupby(table.index // CROPS_PER_ARCHIVE):
        with zipfile.ZipFile(output_directory / f"crops-{index:03}.zip", "w") as archive:
            for row in rows.itertuples():
                pixels = fastcxr.read_image(manifest_path.parent / row.path)
                affine = fastcxr.find_lungs(pixels).affine
                _, encoded = cv2.imencode(".jpg", crop_lungs(pixels, affine), [cv2.IMWRITE_JPEG_QUALITY, 90])
                archive.writestr(f"{row.Index}.jpg", encoded.tobytes())
                for box in boxes_by_id.get(row.rsna_id, ()):
                    boxes.append([row.Index, *transform_box(box, affine, pixels.shape)])
    box_table = pd.DataFrame(boxes, columns=["row", "left", "top", "right", "bottom"])
    box_table.to_csv(output_directory / "boxes.csv", index=False)
    table.to_csv(output_directory / "table.csv", index=False)  # last, so that it marks a complete directory
