"""Infers patient IDs from DICOM tags or from paths, and adds the other DICOM tags as columns."""

import re
from dataclasses import replace

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.datasets.schema import COLUMN_NAMES
from fastcxr.exceptions import ParameterError
from fastcxr.io.dicom.tags import IDENTIFYING_TAGS, read_tags
from fastcxr.tables.issuers import qualify_ambiguous_ids
from fastcxr.tables.table import Table
from fastcxr.tables.values import is_missing

# Collections whose paths contain the patient ID: a pattern that at least one path must match, and one for all paths.
_COLLECTION_PATTERNS = {
    "CheXpert": (r"patient\d{5}/study\d", r"(patient\d{5})/study\d"),
    "Kermany": (r"person\d+_(bacteria|virus)_\d", r"(person\d+_(?:bacteria|virus)|(?:NORMAL2-)?IM-\d{4})[_-]\d"),
}


def add_tag_columns(table: Table, paths: list[str], names: list[str], has_patient: bool) -> Table:
    """Return `table` with a column for each DICOM tag that it lacks. Identifying tags are pseudonymised."""
    all_tags = read_tags(paths)
    issuers = all_tags.pop("patient_issuer", [])
    tags = {
        tag_name: values
        for tag_name, values in all_tags.items()
        if not table.find_first_column(COLUMN_NAMES[tag_name]) and not (tag_name == "patient" and has_patient)
    }
    if "patient" in tags:
        missing_ids = set(filter(is_missing, set(tags["patient"])))
        tags["patient"] = ["" if patient in missing_ids else patient for patient in tags["patient"]]
        _warn_about_patient_ids(tags["patient"], names)
        if qualify_ambiguous_ids(tags["patient"], issuers) != tags["patient"]:
            log.warning(
                format_message(
                    "Some PatientID values occur under several issuers, and count as different patients. "
                    "A join or filter on such an ID matches all of them."
                )
            )
        # Images without a PatientID are grouped by study, or else by path.
        studies = tags.get("study_uid", [""] * len(paths))
        tags["patient"] = [
            next(filter(None, candidates), "?") for candidates in zip(tags["patient"], studies, paths, strict=True)
        ]
    if tags:
        log.info(format_message("Read these columns from the DICOM tags: {}.", mark_public(", ".join(tags))))
    for tag_name in filter(tags.__contains__, IDENTIFYING_TAGS):
        tags[tag_name] = table.pseudonym_map.pseudonymize(
            tag_name, tags[tag_name], issuers if tag_name == "patient" else ()
        )
    return table.with_columns(tags)


def _warn_about_patient_ids(ids: list[str], names: list[str]) -> None:
    if names_without_id := [name for name, patient in zip(names, ids, strict=True) if not patient]:
        log.warning(
            format_message(
                "PatientID is missing in {}: {}. Each of their studies, or else each file, is treated as a "
                "separate patient.",
                format_count(len(names_without_id), "file"),
                format_truncated_list(names_without_id, 3),
            )
        )
    if len(ids) - len(names_without_id) >= 20 and len(set(ids) - {""}) == 1:
        log.warning(
            format_message(
                "All files have the same PatientID. If an anonymiser wrote it, specify the patients with {} "
                "or {}, or ignore the tags with {}.",
                format_parameter("patient_column"),
                format_parameter("patient_pattern"),
                format_parameter("tags", False),
            )
        )
    if any(len(patient) > 3 and patient in name for name, patient in zip(names, ids, strict=True)):
        log.warning(
            format_message(
                "The file paths contain patient IDs, and outputs include the paths. Rename the files before "
                "sharing any output."
            )
        )


def drop_patient_directory_column(table: Table, column: str) -> Table:
    """Return `table` without `column` if its directory names identify patients or studies instead of classes."""
    if column not in table.columns or "patient" not in table.columns:
        return table
    pairs = set(zip(table.columns[column], table.resolve_column("patient"), strict=True))
    has_one_patient_per_directory = (
        len(pairs) == len({directory for directory, _ in pairs}) and len({patient for _, patient in pairs}) > 1
    )
    if all(len(patient) > 3 and patient in directory for directory, patient in pairs) or (
        has_one_patient_per_directory and len(pairs) > 4
    ):
        log.info(format_message("Each directory contains one patient, so directory names are not used as labels."))
        return replace(table, columns={name: values for name, values in table.columns.items() if name != column})
    return table


def extract_patients(names: list[str], pattern: str) -> list[str]:
    """Return the first group of `pattern` in each of `names`, or the whole match if that group is absent or empty."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ParameterError(
            f"Invalid regular expression in {format_parameter('patient_pattern', pattern)}: {error}."
        ) from None
    matches = [compiled.search(name.replace("\\", "/")) for name in names]
    if unmatched_names := [name for name, match in zip(names, matches, strict=True) if name and not match]:
        raise ParameterError(
            f"The regular expression in {format_parameter('patient_pattern', pattern)} does not match "
            f"{format_count(len(unmatched_names), 'path')}: {format_truncated_list(unmatched_names, 3)}. Use "
            "a pattern that matches every path."
        )
    return [(compiled.groups and match[1]) or match[0] if match else "" for match in matches]


def find_collection_patients(names: list[str]) -> list[str] | None:
    """Return the patient IDs if `names` follow the naming scheme of a public collection, or else None."""
    text = "\n".join(names).replace("\\", "/")
    for collection, (detection_pattern, pattern) in _COLLECTION_PATTERNS.items():
        if re.search(detection_pattern, text) and all(re.search(pattern, name) for name in text.split("\n") if name):
            log.info(
                format_message(
                    "Inferred the patient IDs from the paths, which follow the {} naming scheme.",
                    mark_public(collection),
                )
            )
            return extract_patients(names, pattern)
    return None
