"""Which rows count as pretraining images or patients."""

import csv

import cv2
import numpy as np
import pandas as pd
import pytest
from sample_data import DATA_DIRECTORY

import fastcxr
from fastcxr.datasets.duplicates import pack_sign_bits
from fastcxr.datasets.labels import encode_patients
from fastcxr.datasets.pretraining_overlap import find_pretraining_overlap, parse_file_names
from fastcxr.features.batch_extractor import BatchExtractor
from fastcxr.features.pretraining import (
    NIH_COLLECTION,
    PretrainingHashes,
    collect_pretraining_hashes,
    truncate_fingerprints,
)
from fastcxr.io.image.types import ReadOptions

PRETRAINING_PATIENTS = [13, 14]  # of phantoms 0 and 1


def hash_images(images):
    return BatchExtractor([], ReadOptions(), compute_hashes=True).extract_batch(images, n_jobs=1)


@pytest.fixture(scope="module")
def phantoms():
    return [fastcxr.draw_phantom(patient, size=256) for patient in range(6)]


@pytest.fixture(scope="module")
def hashes(phantoms):
    batch = hash_images(phantoms[:2])
    fingerprints = truncate_fingerprints([record.fingerprint for record in batch.outcomes])
    patient_numbers = np.array(PRETRAINING_PATIENTS, np.int32)
    return PretrainingHashes(NIH_COLLECTION, fingerprints, pack_sign_bits(batch.perceptual_hashes), patient_numbers)


@pytest.fixture
def find_rows(hashes, phantoms):
    """A function that returns the overlapping rows, given the phantom index of each row and the table's columns."""

    def find_overlapping_rows(phantom_indices, duplicate_pairs=(), **columns):
        paths = [f"/images/{row}.png" for row in range(len(phantom_indices))]
        dataset = fastcxr.load_dataset(pd.DataFrame({"path": paths} | columns), tags=False)
        _, records, perceptual_hashes = hash_images([phantoms[index] for index in phantom_indices])
        patients = encode_patients(dataset)
        overlap = find_pretraining_overlap([hashes], [dataset], records, perceptual_hashes, patients, duplicate_pairs)
        return np.flatnonzero(overlap.mask).tolist()

    return find_overlapping_rows


def test_find_pretraining_overlap_matches_resized_recompressed_and_mirrored_copies(hashes, phantoms):
    small = cv2.resize(phantoms[0], (150, 150), interpolation=cv2.INTER_AREA)
    jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 75])[1].tobytes()
    images = [phantoms[0], jpeg, cv2.resize(phantoms[1], (512, 512)), phantoms[1][:, ::-1], phantoms[2]]
    dataset = fastcxr.load_dataset(pd.DataFrame({"path": [f"/{row}.png" for row in range(5)]}), tags=False)
    _, records, perceptual_hashes = hash_images(images)

    overlap = find_pretraining_overlap([hashes], [dataset], records, perceptual_hashes, np.arange(5), [])

    assert overlap.image_mask.tolist() == overlap.mask.tolist() == [True, True, True, True, False]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"path": ["/a/00000013_005.png", "/a/00000014_000_small.JPG", "/a/00000015_000.png"]}, [0, 1]),
        ({"original_name": ["00000013_005.png", "13.png", "20000013_005.png"]}, [0]),
        ({"patient": ["nih-00000013", "NIH_14", "nih-00000015"]}, [0, 1]),
        ({"patient": ["13", "00000014", "15"], "source": ["NIH", "ChestX-ray14", "NIH"]}, [0, 1]),
        ({"patient": ["13", "00000014", "15"]}, []),
        ({"patient": ["13", "00000014", "cohen-13"], "source": ["nihon", "nihon", "nih"]}, []),
    ],
)
def test_find_pretraining_overlap_recognises_patients_only_with_evidence(find_rows, columns, expected):
    assert find_rows([2, 3, 4], **columns) == expected


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"patient": ["13", "14", "15"]}, [0, 1]),
        ({"patient": ["P13", "P14", "Q14"]}, [0, 1]),
        ({"patient": ["13", "14", "15"], "path": ["/13/a.png", "/14/a.png", "/15/a.png"]}, [0, 1]),
        ({"patient": ["13", "14", "15"], "path": ["/public/a.png", "/local/a.png", "/local/b.png"]}, [0]),
        ({"patient": ["13", "14", "13"], "source": ["public", "local", "local"]}, [0]),
        ({"patient": ["1", "14", "1"], "source": ["nih"] * 3}, [0, 2]),  # renumbered, so 14 is not NIH's 14
        ({"patient": ["Ann", "Bob", "Ann"], "source": ["a", "a", "b"]}, [0, 2]),
    ],
)
def test_find_pretraining_overlap_trusts_ids_in_the_cohort_of_a_matched_image(find_rows, columns, expected):
    assert find_rows([0, 3, 4], **columns) == expected


def test_find_pretraining_overlap_includes_duplicates_and_their_patients(find_rows):
    assert find_rows([2, 3, 4, 5], [(0, 1)], patient=["nih-13", "Ann", "Ann", "Bob"]) == [0, 1, 2]


def test_parse_file_names_ignores_directories_and_longer_numbers():
    names = [
        r"D:\x\00000013_005.png",
        "nih_00000013_005.png",
        "00000013_005/a.png",
        "100000013_005.png",
        "00000013_005",
    ]
    assert parse_file_names(NIH_COLLECTION, names).tolist() == [13, 13, -1, -1, -1]


def test_collect_pretraining_hashes_returns_shared_hashes_once():
    [hashes] = collect_pretraining_hashes([fastcxr.ChestEmbedding(), fastcxr.LBP(), fastcxr.ChestEmbedding()])

    assert len(hashes.fingerprints) == len(hashes.sign_bits) == len(hashes.patient_numbers) == 15_936
    assert collect_pretraining_hashes([fastcxr.LBP()]) == []


@pytest.mark.real_data
def test_chest_hashes_match_renamed_copies_and_no_other_hospital():
    hashes = fastcxr.ChestEmbedding().load_pretraining_hashes()
    with open(DATA_DIRECTORY / "cxr" / "manifest.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[::30]
    paths = [str(DATA_DIRECTORY / "cxr" / row["path"]) for row in rows]
    _, records, perceptual_hashes = hash_images(paths)
    patients = np.arange(len(rows))

    overlap = find_pretraining_overlap(
        [hashes], [fastcxr.load_dataset(paths)], records, perceptual_hashes, patients, []
    )

    expected = np.isin(parse_file_names(NIH_COLLECTION, [row["original_name"] for row in rows]), hashes.patient_numbers)
    assert expected.any()
    assert overlap.image_mask.tolist() == expected.tolist()
