"""Prints the scores of docs/view-check.md. Requires the extra `test`."""

import argparse
import csv
import zlib
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from lung_training.training_images import read_grey_image, read_rows

from fastcxr import check_view, find_lungs

EDGES = ("left", "top", "right", "bottom")


def rotate_image(image, degrees):
    height, width = image.shape
    return cv2.warpAffine(image, cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1), (width, height))


TRANSFORMS = {
    "mirrored": lambda image: image[:, ::-1],
    "rotated by 180 degrees": lambda image: np.rot90(image, 2),
    "flipped top to bottom": lambda image: image[::-1],
    "rotated by 90 degrees": np.rot90,
    "rotated by 270 degrees": lambda image: np.rot90(image, 3),
    "rotated by 15 degrees": lambda image: rotate_image(image, 15),
    "rotated by 30 degrees": lambda image: rotate_image(image, 30),
    "rotated by 45 degrees": lambda image: rotate_image(image, 45),
    "inverted": lambda image: 255 - image,
    "gamma of 3": lambda image: (image / np.float32(255)) ** 3,
    "reduced to 64 pixels": lambda image: cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA),
}


def read_manifest(path):
    with open(path, encoding="utf-8", newline="") as file:
        return [row | {"path": path.parent / row["path"]} for row in csv.DictReader(file)]


def print_counts(name, images):
    """Print the result counts of `images`, and return their checks."""
    checks = list(map(check_view, images))
    statuses = dict(Counter(check.status.value for check in checks))
    mirrored_count, cut_off_count = (
        sum(check.mirrored for check in checks),
        sum(bool(check.cut_off) for check in checks),
    )
    print(f"{name}: {len(checks)} images, {statuses}, {mirrored_count} mirrored, {cut_off_count} cut off")
    return checks


def score_files(name, rows, is_frontal=True):
    checks = print_counts(name, [row["path"] for row in rows])
    errors = [str(row["path"]) for row, check in zip(rows, checks, strict=True) if check.accepted != is_frontal]
    confidences = [check.confidence for check in checks]
    print(f"  Confidence from {min(confidences)} to {max(confidences)}. Errors: {' '.join(errors)}")


def score_crops(samples, fraction):
    """Crop `fraction` of the lungs' true width or height from each edge in turn, and count the reports of that edge."""
    reported_count = 0
    for image, mask in samples:
        left, top, width, height = cv2.boundingRect(mask)
        x_cut, y_cut = round(fraction * width), round(fraction * height)
        regions = np.s_[:, left + x_cut :], np.s_[top + y_cut :], np.s_[:, : left + width - x_cut]
        regions += (np.s_[: top + height - y_cut],)
        reported_count += sum(edge in check_view(image[key]).cut_off for edge, key in zip(EDGES, regions, strict=True))
    print(f"Cut off by {fraction:.0%}: {reported_count} of {len(EDGES) * len(samples)} reported")


def main(data_directory, nih_manifest, heart_manifest, views_manifest):
    if views_manifest:
        for view in ("frontal", "lateral"):
            rows = [row for row in read_manifest(views_manifest) if row["view"] == view]
            score_files(f"Open-i, {view}", rows, view == "frontal")
        lateral_count = sum(find_lungs(row["path"]).sure for row in rows)
        print(f"Lateral views that the lung confidence alone accepts: {lateral_count}")
    for name, path in {"NIH": nih_manifest, "Wingspan": heart_manifest}.items():
        score_files(name, [row for row in read_manifest(path) if row["split"] == "test"])

    # The patients with an even checksum were used to choose the thresholds.
    training_patients = {row["patient"] for row in read_rows(data_directory / "lungs", "train")}
    rows = read_manifest(data_directory / "cxr/manifest.csv")
    rows = [row for row in rows if row["patient"] not in training_patients and zlib.crc32(row["patient"].encode()) % 2]
    rows = [row for row in rows if row["source"] != "nih"]
    for source in sorted({row["source"] for row in rows}):
        score_files(source, [row for row in rows if row["source"] == source])
    images = [read_grey_image(row["path"]) for row in rows]
    for name, transform in TRANSFORMS.items():
        print_counts(name, map(transform, images))

    directory = data_directory / "lungs"
    samples = [
        [read_grey_image(directory / row[key]) for key in ("path", "mask")] for row in read_rows(directory, "test")
    ]
    for fraction in (0.05, 0.1, 0.2):
        score_crops(samples, fraction)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with lungs/ and cxr/, as FASTCXR_DATA names")
    parser.add_argument("nih", type=Path, help="NIH's manifest, with the columns path and split")
    parser.add_argument("heart", type=Path, help="Wingspan's manifest, with the columns path and split")
    parser.add_argument("--views", type=Path, help="a manifest with the columns path and view (frontal or lateral)")
    main(*vars(parser.parse_args()).values())
