"""Extracts the commands of the README and the manual, and writes synthetic inputs for them."""

import re
import shlex

import numpy as np
import pandas as pd
from dicom_files import make_radiograph, save_dicom
from PIL import Image
from repository_paths import REPOSITORY_ROOT

import fastcxr

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)```", re.DOTALL | re.MULTILINE)


def read_code_blocks(page, *languages):
    return [code for language, code in CODE_BLOCK.findall(page.read_text("utf-8")) if language in languages]


def parse_commands(page):
    """Return the arguments of each fastcxr command in the page's code blocks, except in those that show output."""
    blocks = CODE_BLOCK.findall(page.read_text("utf-8"))
    code = "\n".join(code for language, code in blocks if language != "output").replace("\\\n", " ")
    lines = [line.strip() for line in re.split(r"\n|&&", code)]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fastcxr ")]


def parse_inline_commands(page):
    """Return the complete commands in the page's prose. One with a placeholder, such as STORE, is a synopsis."""
    spans = re.findall(r"`(fastcxr \w+ [^`]+)`", CODE_BLOCK.sub("", page.read_text("utf-8")))
    return [shlex.split(span)[1:] for span in spans if not re.search(r"\b[A-Z]{3,}\b", span)]


def write_collection(directory):
    """Write manifest.csv, with three images per patient, and the tables and directories that refer to its images."""
    (directory / "new-images").mkdir()
    rows = []
    for patient, visit in np.ndindex(30, 3):
        label, path = ("covid", "pneumonia", "normal")[patient % 3], f"new-images/{patient}_{visit}.png"
        pixels = fastcxr.draw_phantom(patient, visit, (0.5, 1, 0)[patient % 3], 96)
        Image.fromarray(pixels).save(directory / path)
        source, went_icu = "cohen" if label == "covid" else "nih", "NY"[patient % 2]
        rows.append(
            (path, label, f"p{patient}", source, 20 + 7 * patient % 60, "FM"[patient // 2 % 2], visit, went_icu)
        )
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "source", "age", "sex", "offset", "went_icu"])
    table.to_csv(directory / "manifest.csv", index=False)
    table.head(24).to_csv(directory / "nih.csv", index=False)
    original_names = [f"original{index}.png" for index in table.index]
    table.assign(original_name=original_names).to_csv(directory / "images.csv", index=False)
    pd.DataFrame({"filename": original_names, "severity": table.index % 7}).to_csv(
        directory / "scores.csv", index=False
    )


def write_dicom_export(directory):
    """Write export/, a directory of DICOM files, and its labels.xlsx."""
    (directory / "export").mkdir()
    accessions = [f"A{patient:05}" for patient in range(24)]
    for patient, accession in enumerate(accessions):
        tags = {"PatientID": f"P{patient}", "AccessionNumber": accession, "Manufacturer": "XY"[patient // 12]}
        pixels = fastcxr.draw_phantom(patient, 0, float(patient % 2), 96)
        save_dicom(make_radiograph(pixels, 8, ViewPosition="PA", **tags), directory / "export" / f"IM{patient}")
    labels = pd.DataFrame({"Accession No": accessions, "Diagnosis": ["normal", "pneumonia"] * 12})
    labels.to_excel(directory / "labels.xlsx", index=False)
