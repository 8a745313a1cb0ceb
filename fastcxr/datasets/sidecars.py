"""Reads sidecar metadata files: WebDataset's .cls and .json, and BIDS's participants.tsv."""

import json
from collections.abc import Sequence

from fastcxr.datasets.schema import COLUMN_NAMES, ROLE_NAMES, SIDECAR_LABEL_COLUMNS, is_identifier_name
from fastcxr.exceptions import InputError
from fastcxr.io import filesystem
from fastcxr.io.image.formats import remove_image_suffix
from fastcxr.io.urls import join_path
from fastcxr.tables.readers.files import read_table
from fastcxr.tables.values import normalize_name

_MAX_SIDECAR_BYTES = 2**24
_BIDS_MISSING = "n/a"  # the only marker that the standard allows
_JSON_KEYS = {
    "label": tuple(map(normalize_name, ("cls", *ROLE_NAMES["label"]))),
    "patient": tuple(map(normalize_name, ROLE_NAMES["patient"])),
    "split": tuple(map(normalize_name, COLUMN_NAMES["split"])),
}


def read_sidecar_columns(images: Sequence[str], other_files: Sequence[str], root: str) -> dict[str, list[str]]:
    """Return the columns that `other_files` give for `images`. Both are relative to `root`."""
    sidecars = {name for name in other_files if name.endswith((".cls", ".json", "participants.tsv"))}
    if not sidecars:
        return {}
    columns = _read_json_columns(_find_sidecars(images, sidecars, ".json", root), root)
    if any(class_paths := _find_sidecars(images, sidecars, ".cls", root)):
        columns["label"] = list(filesystem.map_files(lambda path: path and _read_text(path).strip(), class_paths, root))
    tables = [name for name in sorted(sidecars) if name.rpartition("/")[2] == "participants.tsv"]
    return _read_participants(images, tables, root) | columns


def _find_sidecars(images: Sequence[str], sidecars: set[str], suffix: str, root: str) -> list[str]:
    """Return the path of each image's sidecar, or "". WebDataset's key ends at the first dot of the file name."""
    paths = []
    for image in images:
        directory, slash, name = image.rpartition("/")
        keys = remove_image_suffix(image), directory + slash + name.partition(".")[0]
        paths.append(next((join_path(root, key + suffix) for key in keys if key + suffix in sidecars), ""))
    return paths


def _read_text(path: str) -> str:
    size = filesystem.get_size(path) or 0
    if size > _MAX_SIDECAR_BYTES:
        raise InputError(
            f"Sidecar file {path} has {size:,} bytes, which exceeds the limit of {_MAX_SIDECAR_BYTES:,}. Use a "
            "manifest instead."
        )
    try:
        return filesystem.read_file(path, size).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"Sidecar file {path} is not UTF-8 text. Correct or remove it.") from None


def _read_json_fields(path: str) -> dict[str, str]:
    try:
        document = json.loads(_read_text(path), parse_int=str, parse_float=str)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"Sidecar file {path} is not valid JSON ({error}). Correct or remove it.") from None
    values = {normalize_name(key): value for key, value in document.items()} if isinstance(document, dict) else {}
    fields = {}
    for column, keys in _JSON_KEYS.items():
        for value in (values[key] for key in reversed(keys) if key in values):
            fields[column] = "" if value is None else str(value)  # the label parser splits a printed list
    return fields


def _read_json_columns(paths: list[str], root: str) -> dict[str, list[str]]:
    """Return the label, patient and split columns in the JSON files at `paths`.

    The result is empty unless the first file has a label or a patient, because JSON sidecars have many other uses.
    """
    try:
        if not any(paths) or not _read_json_fields(next(filter(None, paths))).keys() & {"label", "patient"}:
            return {}
    except InputError:
        return {}
    records = list(filesystem.map_files(lambda path: _read_json_fields(path) if path else {}, paths, root))
    columns = {column: [record.get(column, "") for record in records] for column in _JSON_KEYS}
    return {column: values for column, values in columns.items() if any(values)}


def _read_participants(images: Sequence[str], tables: list[str], root: str) -> dict[str, list[str]]:
    """Return columns with each image's row from the participants.tsv next to its subject directory."""
    records: dict[str, dict[str, str]] = {}
    for name in tables:
        table, _ = read_table(
            join_path(root, name), ROLE_NAMES["patient"], "utf-8-sig", is_identifier=is_identifier_name
        )
        if not (id_column := table.find_first_column(ROLE_NAMES["patient"])):
            continue
        label_column = table.find_first_column(SIDECAR_LABEL_COLUMNS)
        header = [{id_column: "patient", label_column: "label"}.get(column, column) for column in table.columns]
        for row in zip(*table.columns.values(), strict=True):
            record = {
                column: "" if value == _BIDS_MISSING else value for column, value in zip(header, row, strict=True)
            }
            record["patient"] = "sub-" + record["patient"].removeprefix("sub-")
            records[name.removesuffix("participants.tsv") + record["patient"]] = record
    if not records:
        return {}
    rows = []
    for image in images:
        prefix, marker, remainder = f"/{image}".partition("/sub-")
        subject = "sub-" + remainder.partition("/")[0] if marker else image
        rows.append(records.get(f"{prefix}/{subject}"[1:], {"patient": subject}))
    column_names = dict.fromkeys(column for row in rows for column in row if column != "path")
    return {column: [row.get(column, "") for row in rows] for column in column_names}
