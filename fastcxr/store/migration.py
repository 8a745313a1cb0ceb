"""In-memory migration of older stores' metadata to the current format and feature versions."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.registration import find_migrations
from fastcxr.exceptions import InputError
from fastcxr.features.parameters import to_json_value
from fastcxr.io.image.types import ImageRecord, ImageStatus
from fastcxr.io.image.view_check import ViewCheck, ViewStatus

# Format constants: every format identifies these statuses by their text, so the strings must never change.
_STORED_ERRORS = {
    ImageStatus.PENDING: "not extracted yet",
    ImageStatus.MISSING_FILE: "the file does not exist. Correct its path, or give its folder with --root.",
}
_IGNORED_DISPLAY_MARKER = "would hide"  # in the field `decoding`
_WITHHELD_SUFFIX = " withheld"  # of the field `lung_confidence`

_STATUS_BY_STORED_ERROR = {"": ImageStatus.OK} | {error: status for status, error in _STORED_ERRORS.items()}


@dataclass(frozen=True)
class FormatCapabilities:
    """The differences between store formats on which reading and writing depend."""

    has_metadata_checksums: bool
    has_bound_chunks: bool  # checksums bind each chunk to the store's rows and parameters
    omits_empty_text_chunks: bool

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> FormatCapabilities:
        version = description.get("format_version", 0)
        return cls(
            has_metadata_checksums=version != 1, has_bound_chunks=version >= 3, omits_empty_text_chunks=version == 1
        )


def pad_columns(chunk: NDArray[Any], column_count: int) -> NDArray[Any]:
    """Pad `chunk` with empty columns to `column_count`. Formats 1 and 2 lack the last ones."""
    missing_count = column_count - chunk.shape[1]
    if not missing_count:
        return chunk
    fill_value = "" if chunk.dtype == object else 0  # the elements of an object array are strings
    return np.concatenate([chunk, np.full((len(chunk), missing_count), fill_value, chunk.dtype)], axis=1)


def is_omitted_text_chunk(description: dict[str, Any], array_name: str, chunk_path: Path) -> bool:
    """Return whether format 1, which wrote no file for a chunk of empty strings, may have omitted `chunk_path`."""
    if not array_name.startswith("manifest/") or chunk_path.exists():
        return False
    column_name = description["columns"][int(array_name.partition("/")[2])]
    if column_name == description["roles"]["path"]:  # never empty
        return False
    # Format 1 created a directory only to write a file in it, so an empty directory means a lost file.
    return not chunk_path.parent.exists() or any(chunk_path.parent.iterdir())


def migrate_settings(description: dict[str, Any]) -> dict[str, Any]:
    """Return `description["settings"]`, with the feature parameters migrated to the current versions."""
    settings = description["settings"]
    features = dict(settings["features"])
    if description.get("format_version") == 1 and features.get("radiomics"):
        features["radiomics"] = migrate_format_1_radiomics(features["radiomics"])
    migrated_features = {key: _migrate_feature(key, parameters) for key, parameters in features.items()}
    return settings | {"features": migrated_features}


def get_migrated_defaults(description: dict[str, Any] | None) -> dict[str, Any]:
    """Return the parameters that migrations add or change, so that the command that created a store can resume it."""
    if not description or "settings" not in description:
        return {}
    defaults = {}
    for key, parameters in migrate_settings(description)["features"].items():
        recorded = description["settings"]["features"][key]
        if changes := {name: value for name, value in parameters.items() if (name, value) not in recorded.items()}:
            defaults[key] = changes
    return defaults


def migrate_format_1_radiomics(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the `Radiomics` parameters that reproduce format 1, which measured a mask's shape after resizing it."""
    return parameters | {"mask_label": None, "true_shape": not parameters["mask_column"]}


def _migrate_feature(key: str, recorded: dict[str, Any]) -> dict[str, Any]:
    """Return `recorded` at the feature's current version, or unchanged if a migration is missing."""
    # Imported here, because reading a store's values needs no feature class.
    from fastcxr.features.registry import find_feature_type, get_feature_migrations

    try:
        feature_type = find_feature_type(key.partition("#")[0])
    except InputError:  # not installed
        return recorded
    migrations = find_migrations(get_feature_migrations(feature_type), recorded.get("version", 1), feature_type.version)
    if not migrations:
        return recorded
    parameters = {name: deepcopy(value) for name, value in recorded.items() if name != "version"}
    for migrate in migrations:
        migrate(parameters, {})
    return dict(to_json_value(parameters)) | {"version": feature_type.version}


def get_stored_error(record: ImageRecord) -> str:
    """Return the stored text of `record.error`, which is constant for pending rows and missing files."""
    return _STORED_ERRORS.get(record.status, record.error)


def encode_image_record(record: ImageRecord) -> list[str]:
    """Return the fields of one row of the array `outcomes`."""
    confidence = "" if record.lung_confidence is None else str(record.lung_confidence)
    return [
        get_stored_error(record),
        record.fingerprint,
        record.decoding,
        str(record.rows),
        str(record.columns),
        str(int(record.is_constant)),
        record.file_stat,
        confidence + _WITHHELD_SUFFIX if record.has_withheld_features else confidence,
        _encode_view_check(record.view_check),
    ]


def _encode_view_check(check: ViewCheck | None) -> str:
    """Return the status, the confidence, 1 if mirrored, and the cut-off edges, separated by spaces."""
    return (
        ""
        if check is None
        else " ".join([check.status, str(check.confidence), str(int(check.mirrored)), *check.cut_off])
    )


def _decode_view_check(text: str) -> ViewCheck | None:
    if not text:
        return None
    status, confidence, mirrored, *cut_off = text.split()
    return ViewCheck(ViewStatus(status), float(confidence), mirrored == "1", tuple(cut_off))


def has_features(outcomes: NDArray[Any]) -> NDArray[np.bool_]:
    """Return whether each row of the array `outcomes` is written and has no error, without decoding the records."""
    errors, heights = outcomes[:, 0], outcomes[:, 3]
    return np.logical_and(errors == "", heights != "")


def has_withheld_features(outcomes: NDArray[Any]) -> NDArray[np.bool_]:
    """Return `ImageRecord.has_withheld_features` for each row of the array `outcomes`, without decoding the records."""
    return np.array([confidence.endswith(_WITHHELD_SUFFIX) for confidence in outcomes[:, 7].tolist()], dtype=bool)


def decode_image_record(fields: Sequence[str]) -> ImageRecord:
    """Return the `ImageRecord` of one row of the array `outcomes`. A row that was never written has empty fields."""
    error, fingerprint, decoding, height, width, is_constant, file_stat, lung_confidence, view_check = fields
    status = _STATUS_BY_STORED_ERROR.get(error, ImageStatus.FAILED) if height else ImageStatus.PENDING
    if status is ImageStatus.PENDING:
        return ImageRecord.from_pending()
    if status is ImageStatus.MISSING_FILE:
        return ImageRecord.from_missing_file()
    confidence, withheld_suffix, _ = lung_confidence.partition(_WITHHELD_SUFFIX)
    return ImageRecord(
        error,
        fingerprint,
        decoding,
        int(height),
        int(width),
        is_constant == "1",
        file_stat,
        float(confidence) if confidence else None,
        status,
        _IGNORED_DISPLAY_MARKER in decoding,
        _decode_view_check(view_check),
        bool(withheld_suffix),
    )
