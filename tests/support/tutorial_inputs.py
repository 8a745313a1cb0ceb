"""Writes the inputs of the tutorials into the working directory, for their tests and their output blocks."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
from dicom_files import make_radiograph, save_dicom
from documented_commands import read_code_blocks
from repository_paths import REPOSITORY_ROOT

from fastcxr import draw_phantom

NIH_FINDINGS = """Atelectasis Cardiomegaly Consolidation Edema Effusion Emphysema Fibrosis Hernia Infiltration Mass
Nodule Pleural_Thickening Pneumonia Pneumothorax""".split()  # noqa: SIM905


def write_nih_download():
    """Write two archives of phantoms, a table and a test list. Only Infiltration is drawn; other labels are random."""
    names = [f"{row // 2 + 1:08}_{row % 2:03}.png" for row in range(96)]
    is_positive = np.random.default_rng(0).random((96, 14)) < 0.3
    for archive_number, rows in enumerate(np.array_split(np.arange(96), 2), 1):
        with tarfile.open(f"images_{archive_number:03}.tar.gz", "w:gz", compresslevel=1) as archive:
            for row in rows:
                png = imagecodecs.png_encode(draw_phantom(row // 2, row % 2, float(is_positive[row, 8]), 128))
                member = tarfile.TarInfo(f"images/{names[row]}")
                member.size = len(png)
                archive.addfile(member, io.BytesIO(png))
    labels = ["|".join(np.compress(row_mask, NIH_FINDINGS)) or "No Finding" for row_mask in is_positive]
    table = {"Image Index": names, "Finding Labels": labels, "Follow-up #": 0, "Patient ID": np.arange(96) // 2 + 1}
    pd.DataFrame(table).to_csv("Data_Entry_2017_v2020.csv", index=False)
    Path("test_list.txt").write_text("\n".join(names[68:]))


def write_hospital_exports():
    """Write two directories of DICOM phantoms and their label tables. Each has a lateral and an unlabelled image."""
    for offset, (site, patient_count, positive_label) in enumerate(
        [("north", 24, "Pneumonia"), ("south", 14, "Pneumonia (confirmed)")]
    ):
        Path(site).mkdir()
        for patient in range(1, patient_count + 1):
            tags = {"PatientID": f"{patient:06}", "AccessionNumber": f"{site[0]}{patient:05}", "PatientAge": "050Y"}
            dicom_dataset = make_radiograph(draw_phantom(100 * offset + patient, 0, float(patient % 2), 160), 8, **tags)
            dicom_dataset.ViewPosition = "LL" if patient == 2 else ("PA", "AP")[patient // 2 % 2]
            save_dicom(dicom_dataset, f"{site}/IM{patient}")
        label_table = pd.DataFrame(
            [
                (f"{site[0]}{patient:05}", positive_label if patient % 2 else "Normal")
                for patient in range(2, patient_count + 1)
            ]
        )
        if site == "north":
            label_table.to_excel("north.xlsx", header=["Accession No", "Diagnosis"], index=False)
        else:
            label_table.to_csv("south.csv", header=["Accession Number", "Label"], index=False, sep=";")


def install_example_package():
    """Write the package of walk-package.md, and install it into the directory `site`."""
    Path("edges").mkdir()
    for block in read_code_blocks(REPOSITORY_ROOT / "docs" / "walk-package.md", "toml", "py"):
        Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
    offline_options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *offline_options, "./edges"], check=True)
