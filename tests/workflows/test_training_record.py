"""The training record: its serialised keys, the issuers of patients, and the images that its baselines read."""

import logging
import shutil

import numpy as np
import pandas as pd
import pytest
from dicom_files import make_radiograph, save_dicom
from PIL import Image

import fastcxr
from fastcxr.exceptions import InputError
from fastcxr.models.training_record import TrainingRecord
from fastcxr.workflows.evaluation import baselines

RECIPE = fastcxr.make_recipe("hog-dcv", size=64)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """One image per patient, with alternating labels."""
    path = fastcxr.write_phantom_study(tmp_path_factory.mktemp("record"), patients=32, size=96)
    table = pd.read_csv(path).drop_duplicates("patient")
    table.iloc[np.argsort(table.groupby("label").cumcount().to_numpy(), kind="stable")].to_csv(path, index=False)
    return path


def write_site(directory, manifest, first_row, issuer):
    """Write eight rows of `manifest` as DICOM files, with the patient IDs 1001 to 1008."""
    for index, row in enumerate(pd.read_csv(manifest)[first_row : first_row + 8].itertuples()):
        (directory / row.label).mkdir(parents=True, exist_ok=True)
        pixels = np.array(Image.open(manifest.parent / row.path), dtype=np.uint16)
        image = make_radiograph(pixels, PatientID=str(1001 + index), IssuerOfPatientID=issuer)
        save_dicom(image, directory / row.label / f"{index}.dcm")
    return directory


def test_training_record_keeps_its_serialised_keys(manifest, tmp_path):
    fastcxr.save_model(fastcxr.train(manifest, RECIPE, updatable=True, baselines=False), tmp_path / "model")
    record = fastcxr.load_model(tmp_path / "model").training_
    assert isinstance(record, TrainingRecord)
    assert record["patients"] == record.patient_count == 32
    assert " ".join(sorted(record)) == (
        "chosen fingerprints grouped_by_patient images images_per_class images_skipped images_unsure keys label_map "
        "labels labels_seen manifest_sha256 memory patient_tags patients positive positive_labels recipe "
        "shift_reference signatures site target_sensitivity target_specificity too_rare"
    )
    assert " ".join(sorted(record["memory"])) == (
        "coordinates fingerprints labels patient_tags perceptual_hashes signatures sketches strata withheld"
    )


def test_update_keeps_the_issuers_of_patients(manifest, tmp_path):
    first, second = write_site(tmp_path / "a", manifest, 0, "A"), write_site(tmp_path / "b", manifest, 8, "B")
    fastcxr.save_model(fastcxr.train(first, RECIPE, updatable=True, baselines=False), tmp_path / "model")
    updated = fastcxr.update(fastcxr.load_model(tmp_path / "model"), second)
    assert updated.training_.patient_count == 16
    other_patients = write_site(tmp_path / "c", manifest, 16, "C")
    same_patients = write_site(tmp_path / "returning", manifest, 16, "B")
    assert len(fastcxr.score(updated, other_patients, baselines=False).test_rows) == 8
    with pytest.raises(InputError, match="the patients of"):
        fastcxr.score(updated, same_patients, baselines=False)
    restored = fastcxr.update(updated, second, forget=True)
    assert len(fastcxr.score(restored, same_patients, baselines=False).test_rows) == 8
    # A patient without an issuer may be the patient of any issuer.
    ambiguous = fastcxr.update(updated, write_site(tmp_path / "unknown", manifest, 24, ""))
    with pytest.raises(InputError, match="the patients of"):
        fastcxr.score(ambiguous, other_patients, baselines=False)


def test_train_from_store_reads_no_images(manifest, tmp_path, monkeypatch, caplog):
    images = shutil.copytree(manifest.parent, tmp_path / "images")
    fastcxr.extract(images / manifest.name, tmp_path / "store", fastcxr.HOG(size=64))
    shutil.rmtree(images)
    monkeypatch.delattr(baselines, "BatchExtractor")
    with caplog.at_level(logging.WARNING):
        model = fastcxr.train(tmp_path / "store")
    assert list(model.training_.site.baselines) == ["file"]
    assert "missing" not in caplog.text


def test_train_and_evaluate_decode_once_if_samples_cover_most_rows(manifest, monkeypatch):
    monkeypatch.setattr(baselines, "MAX_BASELINE_IMAGES", 20)
    monkeypatch.delattr(baselines, "BatchExtractor")
    dataset = fastcxr.load_dataset(manifest)
    result = fastcxr.evaluate(dataset.take(range(16)), RECIPE, test=dataset.take(range(16, 32)))
    assert "border" in result.baselines
    assert "border" in result.training_baselines
    assert "border" in fastcxr.train(dataset, RECIPE).training_.site.baselines


@pytest.mark.parametrize(("row_counts", "expected"), [((4000, 4000), True), ((7000, 0), True), ((20_000, 500), False)])
def test_select_site_probes_requires_samples_of_most_rows(row_counts, expected):
    assert bool(baselines.select_site_probes(np.repeat([False, True], row_counts))) == expected
