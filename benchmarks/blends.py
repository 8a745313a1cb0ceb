"""Simulates all of ChestX-ray14 with a distinct blend of three real images for each row of the published table.

`python benchmarks/blends.py DIRECTORY` writes the images, the table and the test list. Use them only for timing.
"""

import gzip
import os
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

TABLE, TEST_LIST = "Data_Entry_2017_v2020.csv", "test_list.txt"


def write_subsets(table, directory):
    """Write tenth.csv, with a tenth of the rows of `table`, and classes.csv, with 17,320 rows of four classes."""
    table[: len(table) // 10].to_csv(directory / "tenth.csv", index=False)
    single_label_rows = table[table["Finding Labels"].isin(["No Finding", "Infiltration", "Atelectasis", "Effusion"])]
    single_label_rows.groupby("Finding Labels").head(4600).sort_index()[:17_320].to_csv(
        directory / "classes.csv", index=False
    )


def write_blends(data_directory, directory):
    (directory / "images").mkdir(parents=True, exist_ok=True)
    manifest, rng = pd.read_csv(data_directory / "nih14" / "manifest.csv"), np.random.default_rng(0)
    images = [cv2.imread(str(data_directory / "nih14" / path), cv2.IMREAD_GRAYSCALE) for path in manifest.path]
    rows_by_finding = {
        name: np.flatnonzero(has_finding) for name, has_finding in manifest.label.str.get_dummies().items()
    }
    table = pd.read_csv(data_directory / "metadata" / f"{TABLE}.gz")
    for name, findings in zip(table["Image Index"], table["Finding Labels"].str.split("|"), strict=True):
        source_rows = [rng.choice(rows_by_finding[findings[-1]]), *rng.integers(len(images), size=2)]
        transforms = np.eye(2, 3) + rng.normal(0, [0.01, 0.01, 2], (3, 2, 3))
        warped = [
            cv2.warpAffine(images[source_row], transform, (256, 256), borderMode=cv2.BORDER_REPLICATE)
            for source_row, transform in zip(source_rows, transforms, strict=True)
        ]
        blend = cv2.addWeighted(cv2.addWeighted(warped[0], 0.5, warped[1], 0.5, 0), 2 / 3, warped[2], 1 / 3, 0)
        cv2.imwrite(str(directory / "images" / name), blend)
    write_subsets(table, directory)
    for name in (TEST_LIST, TABLE):
        (directory / name).write_bytes(gzip.decompress((data_directory / "metadata" / f"{name}.gz").read_bytes()))


if __name__ == "__main__":
    write_blends(Path(os.environ["FASTCXR_DATA"]), Path(sys.argv[1]))
