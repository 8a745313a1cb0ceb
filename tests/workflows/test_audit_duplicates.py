"""Which duplicate an audit keeps, and how it treats unknown patients and non-square pixels."""

import pandas as pd
import pytest
from dicom_files import make_radiograph, save_dicom
from PIL import Image

import fastcxr
from fastcxr._utils.messages import get_public_text
from fastcxr.io.image.types import ReadOptions
from fastcxr.report.audit import build_audit_tables
from fastcxr.report.gallery import build_gallery
from fastcxr.report.page import Gallery

NON_SQUARE_ROW = 24


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """Rows 0 and 1 are degraded copies of rows 2 and 3, and the last four rows are copies of row 4."""
    directory = tmp_path_factory.mktemp("duplicates")
    originals = [Image.fromarray(fastcxr.draw_phantom(patient, size=160)) for patient in range(23)]
    images = [originals[0].rotate(180), originals[1].resize((128, 128)), *originals, *[originals[2]] * 4]
    paths = [directory / f"{row}.png" for row in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        image.save(path)
    images[NON_SQUARE_ROW].resize((320, 160)).save(paths[NON_SQUARE_ROW], dpi=(200, 100))
    patients = ["", "other", *(f"patient{index}" for index in range(23)), *[""] * 4]
    return fastcxr.audit(pd.DataFrame({"path": paths, "patient": patients}), n_jobs=1)


def test_audit_keeps_original_of_degraded_duplicates(result):
    assert sorted(result.get_flagged_rows()["duplicates"]) == [0, 1, 25, 26, 27, 28]


def test_audit_reports_patient_conflict_only_between_known_ids(result):
    assert [summary["across"] for summary in result.findings[0]["sets"]] == [[], ["patients"], []]


def test_audit_reports_no_patient_conflict_for_png_copy_of_dicom(tmp_path):
    for patient in range(6):
        pixels = fastcxr.draw_phantom(patient, size=160)
        save_dicom(make_radiograph(pixels, bits=8, PatientID=f"id-{patient}"), tmp_path / f"{patient}.dcm")
    Image.fromarray(pixels).save(tmp_path / "copy.png")
    assert [summary["across"] for summary in fastcxr.audit(tmp_path, n_jobs=1).findings[0]["sets"]] == [[]]


def test_build_audit_tables_counts_omitted_duplicates(result):
    assert get_public_text(build_audit_tables(result)[0].rows[-1][-1]).endswith("and 1 more")


def test_audit_uses_physical_aspect_ratio(result):
    assert "wide" not in result.get_flagged_rows().get("outliers", {}).get(NON_SQUARE_ROW, "")


def test_build_gallery_uses_physical_aspect_ratio(result):
    gallery = build_gallery("", result.images.dataset, ReadOptions(), [(NON_SQUARE_ROW, ["", ""])])
    assert isinstance(gallery, Gallery)
    assert gallery.images[0][0].shape == (300, 300)
