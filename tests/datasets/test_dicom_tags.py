"""Patient issuers, view codes and deflated files, as `load_dataset` reads them from DICOM tags."""

import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from dicom_files import make_radiograph, save_dicom, serialize_dicom
from pydicom import Dataset, uid

import fastcxr
from fastcxr.datasets.concatenation import concatenate_datasets
from fastcxr.exceptions import InputError
from fastcxr.features.perceptual_hash import PERCEPTUAL_HASH_LENGTH
from fastcxr.io.dicom.tags import read_tags
from fastcxr.io.image.types import ImageRecord
from fastcxr.workflows.data.overlap import compute_row_hashes, find_overlap, merge_hashes

PIXELS = np.zeros((64, 64), np.uint16)


def write_patients(directory, *issuers):
    """Write one file with PatientID 1001 for each issuer."""
    directory.mkdir(exist_ok=True)
    for index, issuer in enumerate(issuers):
        save_dicom(make_radiograph(PIXELS, PatientID="1001", IssuerOfPatientID=issuer), directory / f"{index}.dcm")
    return directory


def get_patient_indices(dataset):
    return dataset.rows["patient"].factorize()[0].tolist()


@pytest.mark.parametrize("keep_ids", [False, True])
@pytest.mark.parametrize(
    ("issuers", "expected"), [(("SITE_A", "SITE_B", "site_a"), [0, 1, 0]), (("SITE_A", "", "SITE_A"), [0, 0, 0])]
)
def test_load_dataset_separates_patients_by_issuer(tmp_path, keep_ids, issuers, expected):
    dataset = fastcxr.load_dataset(write_patients(tmp_path, *issuers), where="patient == 1001", keep_ids=keep_ids)
    assert get_patient_indices(dataset) == expected
    assert dataset.resolve_patient_ids() == ["1001"] * 3
    assert "patient_issuer" not in dataset.rows


def test_read_tags_falls_back_to_universal_issuer(tmp_path):
    (qualifiers := Dataset()).UniversalEntityID = "1.2.3"
    path = save_dicom(make_radiograph(PIXELS, IssuerOfPatientIDQualifiersSequence=[qualifiers]), tmp_path / "image.dcm")
    assert read_tags([str(path)])["patient_issuer"] == ["1.2.3"]


@pytest.mark.parametrize(("issuer", "expected"), [("SITE_A", [0, 0]), ("", [0, 0]), ("SITE_B", [0, 1])])
def test_concatenate_datasets_separates_patients_by_issuer(tmp_path, issuer, expected):
    first = fastcxr.load_dataset(write_patients(tmp_path / "first", "SITE_A"))
    second = fastcxr.load_dataset(write_patients(tmp_path / "second", issuer))
    assert get_patient_indices(concatenate_datasets(first, second)) == expected


@pytest.mark.parametrize(
    ("training_issuer", "expected"), [("SITE_A", [True, False, True]), ("", [True] * 3), (None, [True] * 3)]
)
def test_find_overlap_compares_issuers_if_both_are_known(tmp_path, training_issuer, expected):
    perceptual_hashes = np.random.default_rng(0).normal(size=(4, PERCEPTUAL_HASH_LENGTH)).astype(np.float32)
    training = fastcxr.load_dataset(write_patients(tmp_path / "training", "SITE_A" * (training_issuer != "")))
    record = merge_hashes(compute_row_hashes(training, [ImageRecord(fingerprint="a")], perceptual_hashes[:1]))
    if training_issuer is None:  # as version 0.2.0 wrote it
        record = replace(record, issuer_tags=None)
    dataset = fastcxr.load_dataset(write_patients(tmp_path / "test", "SITE_A", "SITE_B", ""))
    assert (
        find_overlap(record, dataset, [ImageRecord(fingerprint="b")] * 3, perceptual_hashes[1:]).patients.tolist()
        == expected
    )


def build_view_code(value, meaning):
    code = Dataset()
    code.CodeValue, code.CodeMeaning = value, meaning
    return [code]


@pytest.mark.parametrize(
    "syntax",
    [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian],
)
@pytest.mark.parametrize(
    ("value", "meaning", "view_position", "expected"),
    [
        ("272479007", "dorsoventral", "", "PA"),
        ("R-10214", "", "", "PA"),
        ("399348003", "", "", "AP"),
        ("R-10236", "", "", "LL"),
        ("local-1", "Antero Posterior", "", "AP"),
        ("399182000", "oblique", "", "oblique"),
        ("272479007", "", "AP", "AP"),
    ],
)
def test_read_tags_parses_view_code(tmp_path, syntax, value, meaning, view_position, expected):
    dataset = make_radiograph(PIXELS, ViewPosition=view_position, ViewCodeSequence=build_view_code(value, meaning))
    dataset.file_meta.TransferSyntaxUID = syntax
    assert read_tags([str(save_dicom(dataset, tmp_path / "image.dcm"))])["view"] == [expected]


def test_read_tags_finds_view_code_after_large_element_in_archive(tmp_path):
    dataset = make_radiograph(PIXELS, ICCProfile=bytes(2**17), ViewCodeSequence=build_view_code("272479007", ""))
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        archive.writestr("image.dcm", serialize_dicom(dataset))
    assert read_tags([str(tmp_path / "images.zip" / "image.dcm")])["view"] == ["PA"]


def test_read_tags_limits_inflation(tmp_path):
    dataset = make_radiograph(PIXELS, PatientID="1001", PixelData=bytes(2**26))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    path = str(save_dicom(dataset, tmp_path / "image.dcm"))
    tracemalloc.start()
    try:
        assert read_tags([path])["patient"] == ["1001"]
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_read_image_limits_inflation_after_long_file_meta(monkeypatch):
    dataset = make_radiograph(PIXELS)
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.file_meta.add_new(0x0002_0001, "OB", bytes(2000))
    monkeypatch.setattr("fastcxr.io.dicom.decoder.MAX_FILE_BYTES", PIXELS.nbytes)
    with pytest.raises(fastcxr.ImageError, match=r"(?i)inflated|deflated|decompressed"):
        fastcxr.read_image(serialize_dicom(dataset))


@pytest.mark.parametrize("name", ["JPCNN900.IMG", "image.raw", "image"])
@pytest.mark.parametrize("dtype", [">u2", "<u2"])
def test_load_dataset_identifies_headerless_image(tmp_path, name, dtype):
    (fastcxr.draw_phantom(0, size=64).astype(np.uint16) * 16).astype(dtype).tofile(tmp_path / name)
    with pytest.raises(InputError, match="headerless"):
        fastcxr.load_dataset(tmp_path / name)
    with pytest.raises(fastcxr.ImageError, match="headerless"):
        fastcxr.read_image(tmp_path / name)
