"""Reading DICOM tags, and joining tables of MIMIC-CXR's size."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pydicom
import pytest
from dicom_files import make_radiograph

from fastcxr import load_dataset
from fastcxr.io.dicom.tags import read_tags

TOPIC = "Tables and tags"
FILE_COUNT, ROW_COUNT = 10_000, 400_000
KEYWORDS = [
    *("PatientID", "AccessionNumber", "StudyID", "StudyInstanceUID", "StudyDate", "ViewPosition"),
    *("PatientAge", "PatientSex", "Manufacturer", "Modality", "BodyPartExamined"),
]


def test_read_tags(compare_timing, tmp_path):
    values = ["ID000000", "A1", "1", "1.2.3", "20200301", "PA", "061Y", "F", "Maker", "DX", "CHEST"]
    dataset, buffer = (
        make_radiograph(np.zeros((64, 64), np.uint16), **dict(zip(KEYWORDS, values, strict=True))),
        io.BytesIO(),
    )
    dataset.save_as(buffer, enforce_file_format=True)
    paths = [str(tmp_path / f"{n}.dcm") for n in range(FILE_COUNT)]
    for n, path in enumerate(paths):
        with open(path, "wb") as file:
            file.write(buffer.getvalue().replace(b"ID000000", b"ID%06d" % (n // 3)))

    def read_with_pydicom(path):
        tags = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=KEYWORDS)
        return [tags.get(keyword) for keyword in KEYWORDS]

    def read_in_threads():
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(read_with_pydicom, paths))

    tags = compare_timing(
        f"Tags of {FILE_COUNT:,} DICOM files",
        lambda: read_tags(paths),
        {"pydicom, 4 threads": read_in_threads},
        rounds=3,
    )
    assert tags["patient"] == [row[0] for row in read_in_threads()]


@pytest.mark.parametrize("key", ["study_id", "path"])
def test_load_dataset_join(benchmark, record_measurement, tmp_path, key):
    rows = np.arange(ROW_COUNT)
    images = pd.DataFrame(
        {"path": [f"p{n % 10}/{n:08x}.jpg" for n in rows], "subject_id": rows // 6, "study_id": rows // 2}
    )
    findings = {f"finding{k}": np.array(["1.0", "0.0", "-1.0", ""])[rows // 2 * k % 4] for k in range(14)}
    labels = pd.DataFrame({key: images[key].astype(str).str.replace(r"p\d/", "", regex=True), **findings})
    images.to_csv(tmp_path / "images.csv", index=False)
    labels.drop_duplicates(key).sample(frac=1, random_state=0).to_csv(tmp_path / "labels.csv", index=False)

    dataset = benchmark.pedantic(lambda: load_dataset(tmp_path / "images.csv", join=tmp_path / "labels.csv"), rounds=2)
    assert dataset.table.columns["finding3"] == findings["finding3"].tolist()
    seconds = benchmark.stats.stats.min
    record_measurement(
        f"Loading {ROW_COUNT:,} rows and joining 14 columns on `{key}` takes {seconds:.1f} s, with both files read."
    )
