"""Column names for each role and column type, in order of precedence, and functions that look them up."""

import re
from typing import LiteralString

from fastcxr._utils.messages import format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import InputError
from fastcxr.tables.table import Table
from fastcxr.tables.units import remove_duration_unit
from fastcxr.tables.values import normalize_name

# An undetected patient column would leak patients across folds, so its list is the most inclusive.
ROLE_NAMES = {
    "path": (
        *("path", "file path", "image path", "filename", "file"),
        *("image index", "image name", "image", "image id", "dicom id"),
    ),
    "label": ("label", "class", "finding", "finding labels", "diagnosis", "labels", "class name", "target"),
    "patient": (
        *("patient", "patient id", "patient number", "patient no", "pat id", "pid", "mrn", "medical record number"),
        *("subject", "subject id", "participant", "participant id", "person id", "case", "case id"),
    ),
    "source": ("source",),
}
COLUMN_NAMES = ROLE_NAMES | {
    "accession": ("accession", "accession number", "accession no", "accession num", "accession id", "acc no"),
    "study_uid": ("study uid", "study instance uid"),
    "study": ("study", "study id"),
    "study_date": ("study date", "date", "exam date"),
    "view": ("view", "view position", "projection"),
    "sex": ("sex", "gender", "patient sex", "patient gender"),
    "age": ("age", "patient age"),
    "maker": ("maker", "manufacturer"),
    "modality": ("modality",),
    "body_part": ("body part", "body part examined"),
    "split": ("split", "set", "subset", "partition", "fold"),
}
# The column types that can be join keys, from most to least specific.
KEY_TYPES = ("path", "accession", "study_uid", "study", "patient")

# Columns that are looked up by name, but have no role in filters or joins.
READER_COLUMNS = tuple(
    f"{name} {suffix}" for name in ("rad", "reader", "rater", "annotator", "radiologist") for suffix in ("id", "")
)
NO_FINDING_COLUMNS = ("no finding", "no findings", "normal")
SITE_COLUMNS = ("site", "hospital", "institution", "centre", "center")
SUBGROUP_COLUMNS = {name: COLUMN_NAMES[name] for name in ("view", "sex", "age")} | {
    "offset": ("offset", "admission offset")
}
PRESENCE_COLUMNS = ("present", "is present", "presence")
SIDECAR_LABEL_COLUMNS = (*ROLE_NAMES["label"], "group")

_ROLE_PARAMETERS: dict[str, LiteralString] = {
    "path": "path_column",
    "label": "label_column",
    "patient": "patient_column",
    "source": "source_column",
}
_ID_SUFFIX = re.compile(r"(?i:(?:^|[\W_])(?:u?id|key|mrn|no|number))$|[a-z]I[Dd]$")
_TYPE_BY_NAME = {normalize_name(name): column_type for column_type, names in COLUMN_NAMES.items() for name in names}


def get_column_type(name: str) -> str | None:
    return _TYPE_BY_NAME.get(normalize_name(name))


def get_column_aliases(name: str) -> tuple[str, ...]:
    """Return `name` followed by all names of the same column type."""
    return (name, *COLUMN_NAMES.get(get_column_type(name) or "", ()))


def find_column(table: Table, name: str, roles: dict[str, str]) -> str:
    """Return the column of `table` that matches `name`, or else its role, or else one of its aliases."""
    column = (
        table.find_column(name)
        or roles.get(get_column_type(name) or "")
        or table.find_first_column(get_column_aliases(name))
        or find_duration_column(table, normalize_name(name))
    )
    return column or table.require_column(name)


def find_source_column(table: Table, roles: dict[str, str]) -> str | None:
    """Return the column that has the role "source", or else one that names a site, or else None."""
    return roles.get("source") or table.find_first_column(SITE_COLUMNS)


def find_duration_column(table: Table, name: str) -> str | None:
    """If `name` is "age" or "offset", return its column in `table`, whose name may end in a unit. Else return None."""
    columns = table.columns if name in ("age", "offset") else ()
    return next((column for column in columns if is_duration_column(column, name)), None)


def is_duration_column(column: str, name: str) -> bool:
    """Return whether `column` has an accepted name for `name`, with or without a unit of time."""
    return normalize_name(remove_duration_unit(column)) in map(normalize_name, SUBGROUP_COLUMNS[name])


def is_id_column(column: str, roles: dict[str, str]) -> bool:
    return column == roles.get("patient") or get_column_type(column) in KEY_TYPES[1:]


def find_roles(table: Table, role_columns: dict[str, str | None], origin: str) -> dict[str, str]:
    """Map each role to its column: the one in `role_columns`, or else one that is detected by name."""
    roles = {}
    for role, name in role_columns.items():
        try:
            column = table.require_column(name) if name else table.find_first_column(ROLE_NAMES[role])
        except InputError as error:
            raise InputError(f"Cannot load {origin}. {error}") from None
        if column is not None:
            roles[role] = column
            if not name and table.find_column(role) is None:
                log.info(
                    format_message(
                        "Using column {} as the {}. Set {} to override this.",
                        mark_public(repr(column)),
                        mark_public(role),
                        format_parameter(_ROLE_PARAMETERS[role]),
                    )
                )
    if "path" not in roles:
        raise InputError(
            f"Cannot load {origin}: it has no column 'path'. The columns are: "
            f"{format_truncated_list(table.columns, 40)}. Set {format_parameter('path_column')} to the column "
            f"of file paths, or set {format_parameter('columns')} if there is no header."
        )
    return roles


def is_identifier_name(column: str) -> bool:
    return is_id_column(column, {}) or get_column_type(column) == "path" or _ID_SUFFIX.search(column) is not None
