"""Finds the rows of a dataset whose image or patient was used to pretrain a feature's weights.

An image is recognised by its pixels. A patient is recognised by the collection's file name, in any column, or by an ID
that names the collection. Any other numeric ID may be another hospital's, so it counts only in a cohort of rows that
is known to follow the collection's numbering.
"""

import os
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.typing import Flags, Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.duplicates import Pair, match_sign_bits
from fastcxr.datasets.labels import merge_groups
from fastcxr.datasets.schema import find_source_column
from fastcxr.features.pretraining import Collection, PretrainingHashes
from fastcxr.io.image.types import ImageRecord
from fastcxr.tables.values import normalize_category, normalize_identifier

_UNKNOWN = -1  # a patient number or an image index
_NUMERIC_ID = re.compile(r"(.*?)(?<!\d)0*(\d{1,8})")  # any prefix, and the number
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True)
class PretrainingExclusion:
    """The counts of the rows that were kept out of a test or calibration set."""

    collection: str
    image_count: int  # pretraining images, and copies of them
    other_image_count: int  # other images of the pretraining patients

    @property
    def row_count(self) -> int:
        return self.image_count + self.other_image_count

    def to_dict(self) -> dict[str, str | int]:
        return {
            "collection": self.collection,
            "excluded": self.row_count,
            "images": self.image_count,
            "other_images_of_patients": self.other_image_count,
        }


@dataclass(frozen=True, eq=False)
class PretrainingOverlap:
    """The rows of a dataset that overlap with the pretraining data."""

    collection: str
    image_mask: Flags  # whether the image is a pretraining image, or a copy of one
    mask: Flags  # whether the image or its patient was used for pretraining

    def take(self, rows: Indices) -> Self:
        return replace(self, image_mask=self.image_mask[rows], mask=self.mask[rows])

    def count_rows(self, candidate_mask: Flags) -> PretrainingExclusion:
        """Return the counts of the overlapping rows in `candidate_mask`."""
        image_count = int((self.image_mask & candidate_mask).sum())
        return PretrainingExclusion(self.collection, image_count, int((self.mask & candidate_mask).sum()) - image_count)


class _NumericId(NamedTuple):
    prefix: str
    number: int


def find_pretraining_overlap(
    hash_sets: Sequence[PretrainingHashes],
    inputs: Sequence[Dataset],
    records: Sequence[ImageRecord],
    perceptual_hashes: NDArray[np.float32],
    patients: Indices,
    duplicate_pairs: Sequence[Pair],
) -> PretrainingOverlap:
    """Return the overlap of the concatenated rows of `inputs` with any of `hash_sets`.

    It includes the other rows of each overlapping row's patient, and the duplicates of all those rows.
    """
    image_mask, mask = np.zeros((2, len(records)), dtype=bool)
    boundaries = np.cumsum([len(dataset) for dataset in inputs])[:-1]
    for hashes in hash_sets:
        image_indices = _match_images(hashes, records, perceptual_hashes)
        image_mask |= image_indices != _UNKNOWN
        image_numbers = np.where(image_indices == _UNKNOWN, _UNKNOWN, hashes.patient_numbers[image_indices])
        for dataset, rows in zip(inputs, np.split(np.arange(len(records)), boundaries), strict=True):
            input_records = [records[row] for row in rows]
            numbers = _find_patient_numbers(hashes.collection, dataset, input_records, image_numbers[rows])
            mask[rows] |= np.isin(numbers, hashes.patient_numbers)
    groups = merge_groups(_split_patients_by_source(inputs, patients), duplicate_pairs)
    collections = " and ".join(dict.fromkeys(hashes.collection.name for hashes in hash_sets))
    return PretrainingOverlap(collections, image_mask, np.isin(groups, groups[mask | image_mask]))


def match_without_search(hashes: PretrainingHashes, dataset: Dataset, records: Sequence[ImageRecord]) -> Flags:
    """Return the overlapping rows that identical pixels or a file name identify. This needs no similarity search."""
    is_identical = hashes.find_fingerprints([record.fingerprint for record in records]) != _UNKNOWN
    return is_identical | np.isin(parse_file_names(hashes.collection, dataset.names), hashes.patient_numbers)


def parse_file_names(collection: Collection, values: Sequence[str]) -> Indices:
    """Return the patient number in each of `values` that is the path of a file of `collection`, else -1.

    A copy may have another image suffix, or text after the original stem.
    """
    numbers = np.full(len(values), _UNKNOWN, dtype=np.intp)
    if not re.search(collection.file_stem_pattern, "\n".join(values), re.IGNORECASE):
        return numbers
    pattern = re.compile(
        rf"(?:^|[/\\])(?:(?:{collection.name_pattern})[-_ ])?{collection.file_stem_pattern}(?!\d)[^/\\]*\.[a-z]\w+$",
        re.IGNORECASE,
    )
    numbers[:] = [int(match[1]) if (match := pattern.search(value)) else _UNKNOWN for value in values]
    return numbers


def _match_images(
    hashes: PretrainingHashes, records: Sequence[ImageRecord], perceptual_hashes: NDArray[np.float32]
) -> Indices:
    """Return, for each row, the index of the pretraining image of which it is a copy, or -1."""
    indices = hashes.find_fingerprints([record.fingerprint for record in records])
    if len(rows := np.flatnonzero(indices == _UNKNOWN)):
        indices[rows] = match_sign_bits(perceptual_hashes[rows], hashes.sign_bits)
    return indices


def _find_patient_numbers(
    collection: Collection, dataset: Dataset, records: Sequence[ImageRecord], image_numbers: Indices
) -> Indices:
    """Return each row's patient number in `collection`, or -1. `image_numbers` are those of the matched images."""
    numbers = image_numbers
    for values in (*dataset.table.columns.values(), dataset.paths):
        name_numbers = parse_file_names(collection, values)
        numbers = np.where(name_numbers == _UNKNOWN, numbers, name_numbers)

    numeric_ids = _parse_patient_ids(dataset)
    rows = [row for row, numeric_id in enumerate(numeric_ids) if numeric_id.number != _UNKNOWN]
    sources = _get_sources(dataset)
    cohorts = {row: _get_cohort_key(numeric_ids[row], sources[row], dataset.paths[row], records[row]) for row in rows}
    # A row whose patient is known from its pixels or file name votes on whether its cohort's IDs are the collection's.
    votes = Counter[Hashable]()
    for row in rows:
        if numbers[row] != _UNKNOWN:
            votes[cohorts[row]] += 1 if numbers[row] == numeric_ids[row].number else -1

    prefix_pattern = re.compile(rf"(?:(?:{collection.name_pattern})[\W_]*)+(?:(?:patient|pid|id|p)[\W_]*)?")
    source_pattern = re.compile(rf"(?<![a-z])(?:{collection.name_pattern})(?![a-z])")
    for row in rows:
        (prefix, number), vote = numeric_ids[row], votes[cohorts[row]]
        if numbers[row] == _UNKNOWN and (
            vote > 0
            or prefix_pattern.fullmatch(prefix)
            or (vote == 0 and not prefix and source_pattern.search(sources[row]))
        ):
            numbers[row] = number
    return numbers


def _parse_patient_ids(dataset: Dataset) -> list[_NumericId]:
    """Return the lower-case prefix and the trailing number of each row's patient ID. The number is -1 if absent."""
    patient_ids = dataset.resolve_patient_ids() or [""] * len(dataset)
    matches = {value: _NUMERIC_ID.fullmatch(normalize_identifier(value)) for value in set(patient_ids)}
    parsed = {
        value: _NumericId(match[1], int(match[2])) if match else _NumericId("", _UNKNOWN)
        for value, match in matches.items()
    }
    return [parsed[value] for value in patient_ids]


def _get_sources(dataset: Dataset) -> list[str]:
    """Return each row's normalised source or site and the issuer of its patient ID, or "" if neither is known."""
    column = find_source_column(dataset.table, dataset.roles)
    values = dataset.table.columns[column] if column else [""] * len(dataset)
    pairs = list(zip(values, dataset.get_patient_issuers(), strict=True))
    keys = {pair: " ".join(map(normalize_category, pair)).strip() for pair in set(pairs)}
    return [keys[pair] for pair in pairs]


def _get_cohort_key(numeric_id: _NumericId, source: str, path: str, record: ImageRecord) -> Hashable:
    """Return a key that is equal for rows whose IDs are presumably in one numbering.

    Without a source, the rows must share their directory, apart from any patient number, and their image format.
    """
    if source:
        return numeric_id.prefix, source
    number = str(numeric_id.number)
    directory = _DIGITS.sub(lambda match: "" if match[0].lstrip("0") == number else match[0], os.path.dirname(path))
    return numeric_id.prefix, directory, record.rows, record.columns, record.decoding


def _split_patients_by_source(inputs: Sequence[Dataset], patients: Indices) -> Indices:
    """Return `patients`, with a separate index for each input and source in which one numeric ID occurs."""
    qualifiers = [
        None if numeric_id.number == _UNKNOWN else (input_index, source)
        for input_index, dataset in enumerate(inputs)
        for numeric_id, source in zip(_parse_patient_ids(dataset), _get_sources(dataset), strict=True)
    ]
    indices: dict[Hashable, int] = {}
    keys = zip(patients.tolist(), qualifiers, strict=True)
    return np.array([indices.setdefault(key, len(indices)) for key in keys], dtype=np.intp)
