"""Reads the patient, study and acquisition tags of DICOM files, without reading their pixel data."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO

from fastcxr._utils.messages import track_progress
from fastcxr.exceptions import StorageError
from fastcxr.io import filesystem
from fastcxr.io.image.formats import RASTER_SUFFIXES, SIGNATURE_BYTES, detect_format
from fastcxr.io.remote.tasks import map_concurrently
from fastcxr.io.sources import MAX_FILE_BYTES
from fastcxr.io.urls import is_url

if TYPE_CHECKING:
    from pydicom import Dataset

IDENTIFYING_TAGS = ("patient", "accession", "study", "study_uid")
_COLUMN_TAGS = {
    "patient": 0x0010_0020,
    "patient_issuer": 0x0010_0021,
    "accession": 0x0008_0050,
    "study": 0x0020_0010,
    "study_uid": 0x0020_000D,
    "study_date": 0x0008_0020,
    "view": 0x0018_5101,
    "age": 0x0010_1010,
    "sex": 0x0010_0040,
    "maker": 0x0008_0070,
    "modality": 0x0008_0060,
    "body_part": 0x0018_0015,
}
_AUXILIARY_TAGS = {"birth_date": 0x0010_0030, "position": 0x0018_5100}
_PARSED_TAGS = _COLUMN_TAGS | _AUXILIARY_TAGS
_ISSUER_QUALIFIERS_TAG, _VIEW_CODE_TAG = 0x0010_0024, 0x0054_0220
# ViewPosition's terms for the SNOMED CT codes of PS3.16 CID 4010, their retired SRT codes, and their meanings.
_VIEW_CODES = {
    "PA": ("272479007", "r40888", "r10214", "posteroanterior"),
    "AP": ("399348003", "r10206", "anteroposterior"),
    "LL": ("399173006", "r10236", "leftlateral"),
    "RL": ("399198007", "r10232", "rightlateral"),
}
_VIEWS_BY_CODE = {code: view for view, codes in _VIEW_CODES.items() for code in codes}
_AGE_UNITS_PER_YEAR = {"": 1, "Y": 1, "M": 12, "W": 52.18, "D": 365.25}
_HEAD_BYTES = 2**16  # the prefix of an archive member or a URL that is parsed before falling back to all of it
_THREAD_COUNT = 4  # parsing holds the GIL, so threads only overlap I/O latency
_FILES_PER_TASK = 64


def read_tags(paths: Sequence[str]) -> dict[str, list[str]]:
    """Return a column for each tag that occurs in `paths`, with "" for files that are corrupt or not DICOM."""
    with warnings.catch_warnings(action="ignore"):  # pydicom's warnings may contain patient identifiers
        rows = [row for row, path in enumerate(paths) if not path.lower().endswith(RASTER_SUFFIXES)]
        # Opening every file with a raster suffix is slow, so they are read only if the first one is DICOM.
        if _read_file_tags(next((path for path in paths if path.lower().endswith(RASTER_SUFFIXES)), "")):
            rows = list(range(len(paths)))
        has_urls = any(is_url(paths[row]) for row in rows)
        task_size = 1 if has_urls else _FILES_PER_TASK
        tasks = [rows[start : start + task_size] for start in range(0, len(rows), task_size)]
        columns = {name: [""] * len(paths) for name in _COLUMN_TAGS if tasks}

        def read_task_tags(task: list[int]) -> list[dict[str, str]]:
            return [_read_file_tags(paths[row]) for row in task]

        with track_progress("Reading tags", len(rows), "files") as advance, ThreadPoolExecutor(_THREAD_COUNT) as pool:
            results = map_concurrently(read_task_tags, tasks) if has_urls else pool.map(read_task_tags, tasks)
            for task, task_tags in zip(tasks, results, strict=True):
                for row, tags in zip(task, task_tags, strict=True):
                    for name, value in tags.items():
                        columns[name][row] = value
                advance(len(task))
    return {name: values for name, values in columns.items() if any(values)}


def _read_file_tags(path: str) -> dict[str, str]:
    if not filesystem.is_file(path):  # reading a pipe could block indefinitely
        return {}
    # pydicom raises many exception types. A corrupt file is reported later, when it is decoded.
    if filesystem.is_streamed(path):
        with suppress(Exception), filesystem.open_binary(path) as file:
            return _parse_tags(file)
        return {}
    for max_bytes in (_HEAD_BYTES, MAX_FILE_BYTES):
        try:
            if (filesystem.get_size(path) or 0) <= MAX_FILE_BYTES:
                head = io.BytesIO(filesystem.read_file(path, max_bytes))
                tags = _parse_tags(head)
                if head.tell() < max_bytes - SIGNATURE_BYTES:  # otherwise the tags may extend beyond `head`
                    return tags
        except StorageError:  # without its tags, the file would become a separate patient
            raise
        except Exception:
            continue
    return {}


def _parse_tags(file: BinaryIO) -> dict[str, str]:
    if detect_format(file.read(SIGNATURE_BYTES)) != "DICOM":
        return {}
    from fastcxr.io.dicom.header import HeaderReader

    reader = HeaderReader(file)
    dataset = reader.read_elements([*_PARSED_TAGS.values(), _ISSUER_QUALIFIERS_TAG])
    tags = {name: _read_text(dataset, tag) for name, tag in _PARSED_TAGS.items()}
    with suppress(Exception):  # a corrupt sequence must not discard the other tags
        if not tags["patient_issuer"] and _ISSUER_QUALIFIERS_TAG in dataset:
            tags["patient_issuer"] = dataset.IssuerOfPatientIDQualifiersSequence[0].UniversalEntityID or ""
    tags["patient_issuer"] = tags["patient_issuer"].upper()
    with suppress(Exception):
        tags["view"] = tags["view"] or _parse_view_code(reader.read_elements([_VIEW_CODE_TAG]))
    return _normalize_tags(tags)


def _parse_view_code(dataset: Dataset) -> str:
    """Return the ViewPosition term for ViewCodeSequence, or its CodeMeaning if there is no such term."""
    if not (items := dataset.get("ViewCodeSequence")):
        return ""
    value, meaning = (str(items[0].get(keyword) or "") for keyword in ("CodeValue", "CodeMeaning"))
    value_key, meaning_key = (re.sub(r"\W", "", text.lower()) for text in (value, meaning))
    return _VIEWS_BY_CODE.get(value_key) or _VIEWS_BY_CODE.get(meaning_key, meaning)


def _read_text(dataset: Dataset, tag: int) -> str:
    """Return the stripped text of the element `tag`, or "" if it is absent."""
    element = dataset.get_item(tag, keep_deferred=True)
    value = element.value if element else None
    if isinstance(value, bytes):  # pydicom's conversion is slow, and only needed for other character sets
        value = value.decode() if value.isascii() and b"\x1b" not in value else dataset[tag].value
    return str(value or "").strip(" \0")


def _normalize_tags(tags: dict[str, str]) -> dict[str, str]:
    """Return `tags` with the age in years, an ISO 8601 study date, and PatientPosition as a fallback view."""
    position = tags.pop("position")
    birth_date = _normalize_date(tags.pop("birth_date"))
    date = _normalize_date(tags["study_date"])
    age = ""
    if match := re.fullmatch(r"(\d+) ?([YMWD]?)", tags["age"].upper()):
        age = f"{round(int(match[1]) / _AGE_UNITS_PER_YEAR[match[2]], 2):g}"
    elif birth_date and birth_date <= date:
        age = str((int(date) - int(birth_date)) // 10_000)
    return tags | {
        "age": age,
        "study_date": date and f"{date[:4]}-{date[4:6]}-{date[6:]}",
        "view": tags["view"] or (position if position in ("AP", "PA") else ""),
    }


def _normalize_date(date: str) -> str:
    """Return `date` as YYYYMMDD, or "" if it is invalid."""
    match = re.fullmatch(r"([12]\d{3})[.-]?(0[1-9]|1[0-2])[.-]?([0-3]\d)", date)
    return "".join(match.groups()) if match else ""
