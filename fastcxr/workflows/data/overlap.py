"""Hashes training images and patient IDs, and finds their overlap with another dataset without storing identifiers."""

import os
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.messages import format_count, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.duplicates import match_sign_bits, pack_sign_bits
from fastcxr.datasets.privacy import compute_key_id, compute_patient_tags, find_key_id, validate_existing_key
from fastcxr.exceptions import InputError
from fastcxr.io.image.types import ImageRecord
from fastcxr.models.training_record import TrainingHashes, TrainingRecord, get_training_record
from fastcxr.tables.keys import list_id_variants
from fastcxr.tables.pseudonyms import has_pseudonyms
from fastcxr.workflows.data.prepared_dataset import PreparedDataset

MISSING_PATIENT_IDS_WARNING = (
    "Shared patients cannot be ruled out: the training set or the test set has no patient IDs."
)


class Overlap(NamedTuple):
    """The rows of a dataset that overlap with a training set."""

    images: NDArray[np.bool_]  # whether the image, or a near-duplicate, is in the training set
    patients: NDArray[np.bool_]  # whether the patient is in the training set
    unchecked: str  # a warning if some overlap cannot be detected, else empty


def compute_row_hashes(
    dataset: Dataset, records: Sequence[ImageRecord], perceptual_hashes: NDArray[np.float32]
) -> TrainingHashes:
    """Return the hashes of each row. A patient tag or issuer tag is empty where the ID or issuer is unknown."""
    patients = _get_patient_ids(dataset)
    salt = os.urandom(8).hex() if has_pseudonyms(patients) else ""  # pseudonyms are not comparable between datasets
    tags, issuers = compute_patient_tags([salt + patient for patient in patients]), dataset.get_patient_issuers()
    issuer_tags = None
    if any(issuers):
        issuer_tags = np.where(np.array(issuers) == "", b"", _compute_issuer_tags(tags.tolist(), issuers))
    return TrainingHashes(
        fingerprints=_get_fingerprints(records),
        sign_bits=pack_sign_bits(perceptual_hashes),
        patient_tags=tags,
        key_names=["" if salt else compute_key_id()],
        issuer_tags=issuer_tags,
    )


def _compute_issuer_tags(tags: Sequence[bytes], issuers: Sequence[str]) -> NDArray[np.bytes_]:
    """Return a keyed hash for each pair of a patient's tag and its issuer, which may be empty."""
    return compute_patient_tags([f"{tag.decode()}/{issuer}" for tag, issuer in zip(tags, issuers, strict=True)])


def _match_patients(hashes: TrainingHashes, patient_ids: list[str], issuers: list[str]) -> NDArray[np.bool_]:
    """Return whether each ID is a training patient's. Issuers are compared only where both records have one."""
    known_tags = set(hashes.patient_tags.tolist()) - {b""}
    known_issuer_tags = None if hashes.issuer_tags is None else set(hashes.issuer_tags.tolist())

    @cache
    def is_match(patient_id: str, issuer: str) -> bool:
        tags = (
            known_tags.intersection(compute_patient_tags(list_id_variants(patient_id)).tolist())
            if known_tags
            else set()
        )
        if not issuer or known_issuer_tags is None:
            return bool(tags)
        return any(known_issuer_tags.intersection(_compute_issuer_tags([tag, tag], [issuer, ""])) for tag in tags)

    return np.array(list(map(is_match, patient_ids, issuers)), dtype=bool)


def _get_patient_ids(dataset: Dataset) -> list[str]:
    return dataset.resolve_patient_ids() or [""] * len(dataset)


def _get_fingerprints(records: Sequence[ImageRecord]) -> NDArray[np.bytes_]:
    return np.array([image_record.fingerprint for image_record in records], dtype="S32")


def merge_hashes(*hash_sets: TrainingHashes) -> TrainingHashes:
    """Return the distinct hashes of `hash_sets`, each array sorted separately so that rows cannot be reconstructed."""
    return TrainingHashes(
        fingerprints=np.unique(np.concatenate([hashes.fingerprints for hashes in hash_sets])),
        sign_bits=np.unique(np.concatenate([hashes.sign_bits for hashes in hash_sets]), axis=0),
        patient_tags=np.unique(np.concatenate([hashes.patient_tags for hashes in hash_sets])),
        key_names=sorted({name for hashes in hash_sets for name in hashes.key_names}),
        issuer_tags=_merge_issuer_tags(hash_sets),
    )


def _merge_issuer_tags(hash_sets: Sequence[TrainingHashes]) -> NDArray[np.bytes_] | None:
    """Return the distinct issuer tags. A patient without an issuer gets the tag of the empty issuer, which matches all.

    The result is None if no issuer is known, or if that tag needs another user's key. IDs alone are then compared.
    """
    if all(hashes.issuer_tags is None for hashes in hash_sets):
        return None
    arrays = []
    for hashes in hash_sets:
        issuer_tags = np.zeros_like(hashes.patient_tags) if hashes.issuer_tags is None else hashes.issuer_tags
        is_unknown = issuer_tags == b""
        arrays.append(issuer_tags[~is_unknown])
        if is_unknown.any():
            if not set(hashes.key_names) <= {"", find_key_id()}:
                return None
            tags = hashes.patient_tags[is_unknown].tolist()
            arrays.append(_compute_issuer_tags(tags, [""] * len(tags)))
    return np.unique(np.concatenate(arrays))


def _validate_no_overlap(
    record: TrainingRecord, prepared: PreparedDataset, model_name: str, hint: str, distinct_patients: bool
) -> str:
    """Raise InputError if `record` contains an image or patient of `prepared`.

    Return a warning if some overlap cannot be detected, else an empty string.
    """
    if not distinct_patients:
        validate_existing_key()
    overlap = find_overlap(record.hashes, prepared.dataset, prepared.records, prepared.perceptual_hashes)
    is_shared_patient = overlap.patients & (not distinct_patients)
    verb = "trained or calibrated" if record.calibration else "trained"
    for is_shared, description in [
        (overlap.images, "the images, or duplicates of them,"),
        (is_shared_patient, "the patients"),
    ]:
        if rows := np.flatnonzero(is_shared).tolist():
            examples = format_truncated_list(map(prepared.dataset.format_row, rows), 3)
            raise InputError(
                f"{model_name} was {verb} on {description} of {format_count(len(rows), 'row')}: {examples}. "
                f"Metrics on these rows would be optimistically biased. {hint}"
            )
    if unchecked := "" if distinct_patients else overlap.unchecked:
        log.warning(mark_public(unchecked))
    return unchecked


def validate_model_overlap(record: TrainingRecord | None, prepared: PreparedDataset, distinct_patients: bool) -> str:
    """Raise InputError if `prepared` overlaps with `record`. Return a warning if the check is incomplete."""
    if record is None:
        return "Shared images and patients cannot be ruled out: the model has no training record."
    hint = (
        f"Exclude them with {format_parameter('where')}. If equal IDs refer to different patients, set "
        f"{format_parameter('distinct_patients', True)}."
    )
    return _validate_no_overlap(record, prepared, "The model", hint, distinct_patients)


def validate_extractor_overlap(prepared: PreparedDataset, distinct_patients: bool = False) -> str:
    """Apply the check of `validate_model_overlap` to the model that computed a store's features, if there is one.

    Such features encode the labels of that model's training images, which would leak into every fold.
    """
    if not hasattr(prepared.features.extractor, "digest"):  # only an extractor from a model file has a digest
        return ""
    hint = "Use the manifest as the input, so that the model's steps are refitted, or use images of other patients."
    record = get_training_record(prepared.features.extractor)
    if record is None:
        raise InputError(
            f"The store's model has no training record, so overlap with the input cannot be checked. {hint}"
        )
    return _validate_no_overlap(record, prepared, "The store's model", hint, distinct_patients)


def find_overlap(
    hashes: TrainingHashes, dataset: Dataset, records: Sequence[ImageRecord], perceptual_hashes: NDArray[np.float32]
) -> Overlap:
    """Return the rows of `dataset` whose image or patient matches the training `hashes`."""
    if hashes.is_empty:
        return Overlap(np.zeros(len(records), dtype=bool), np.zeros(len(records), dtype=bool), "")
    ids, tags = _get_patient_ids(dataset), hashes.patient_tags
    is_shared_image = np.isin(_get_fingerprints(records), hashes.fingerprints)
    is_shared_image |= match_sign_bits(perceptual_hashes, hashes.sign_bits) >= 0
    current_key = find_key_id()
    patients = np.zeros(len(ids), dtype=bool)
    if current_key:
        patients = _match_patients(hashes, ids, dataset.get_patient_issuers())
    if not hashes.sign_bits.any():
        unchecked = "Shared patients and near-duplicates cannot be ruled out: the model stores no hashes of them."
    elif b"" in tags or "patient" not in dataset.roles or "" in hashes.key_names or has_pseudonyms(ids):
        unchecked = MISSING_PATIENT_IDS_WARNING
    elif hashes.key_names != [current_key]:
        unchecked = "Shared patients cannot be ruled out without the key file that was used for training (FASTCXR_KEY)."
    else:
        unchecked = ""
    return Overlap(is_shared_image, patients, unchecked)
