"""Concatenates two datasets, such as a training set and its test set."""

from dataclasses import replace

import numpy as np

from fastcxr._utils.messages import format_message, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.schema import get_column_aliases
from fastcxr.exceptions import InputError
from fastcxr.io.dicom.tags import IDENTIFYING_TAGS, read_tags
from fastcxr.tables.issuers import qualify_ambiguous_ids
from fastcxr.tables.keys import compute_id_keys
from fastcxr.tables.pseudonyms import has_pseudonyms
from fastcxr.tables.table import Table
from fastcxr.tables.values import normalize_identifier, normalize_name


def concatenate_datasets(first: Dataset, second: Dataset, distinct_patients: bool = False) -> Dataset:
    """Return the rows of `first` followed by those of `second`, with the column names of `first`.

    Each row keeps its root directory. A patient who is in both datasets has one ID in the result, unless
    `distinct_patients` declares that equal IDs are different people. A column that is pseudonymised in either dataset
    is pseudonymised in the result.
    """
    column_mapping = _map_column_names(first, second)
    roles = {role: column_mapping[column] for role, column in second.roles.items()} | first.roles
    first_columns = {name: first.table.resolve_column(name) for name in first.table.columns}
    second_columns = {column_mapping[name]: second.table.resolve_column(name) for name in second.table.columns}
    for role, column in second.roles.items():  # one column may have two roles
        second_columns[roles[role]] = second_columns[column_mapping[column]]
    pseudonymized_columns = {name for name, values in first.table.columns.items() if has_pseudonyms(values)}
    pseudonymized_columns |= {
        column_mapping[name] for name, values in second.table.columns.items() if has_pseudonyms(values)
    }

    if "label" in second.roles and first.label_separator and second.label_separator:
        second_columns[roles["label"]] = [
            value.replace(second.label_separator, first.label_separator) for value in second_columns[roles["label"]]
        ]
    if patient := roles.get("patient"):
        if "patient" in first.roles and "patient" in second.roles:
            if not distinct_patients:
                first_columns[patient], second_columns[patient] = _align_patient_ids(first, second)
        else:
            log.warning(
                format_message(
                    "Only one of the two datasets has a patient column, so shared patients cannot be ruled out."
                )
            )
        first_columns.setdefault(patient, [f"training image {row}" for row in range(len(first))])
        second_columns.setdefault(patient, [f"test image {row}" for row in range(len(second))])
        if distinct_patients:
            second_columns[patient] = [value and f"test set: {value}" for value in second_columns[patient]]

    table = Table({}, first.table.lines + second.table.lines)
    for name in first_columns | second_columns:
        second_values = second_columns.get(name, [""] * len(second))
        if name in pseudonymized_columns and has_pseudonyms(
            second_values
        ):  # each dataset numbers its pseudonyms from 1
            second_values = [value and f"test set: {value}" for value in second_values]
        values = first_columns.get(name, [""] * len(first)) + second_values
        id_type = name if name in IDENTIFYING_TAGS[1:] else f"joined_{normalize_name(name)}"
        issuers = []
        if name == patient:
            id_type, issuers = "patient", first.get_patient_issuers() + second.get_patient_issuers()
        if name in pseudonymized_columns:
            table.columns[name] = table.pseudonym_map.pseudonymize(id_type, values, issuers)
        else:
            table.columns[name] = qualify_ambiguous_ids(values, issuers)
    first_origins, second_origins = (dataset.get_row_origins(range(len(dataset))) for dataset in (first, second))
    second_origins[:, 0] = 1
    return replace(
        first,
        table=table,
        roles=roles,
        paths=first.paths + second.paths,
        stored=None,
        row_origins=np.concatenate([first_origins, second_origins]),
        roots=[root for dataset in (first, second) for root in dataset.roots or [dataset.root] * len(dataset)],
        input_paths=first.input_paths + second.input_paths,
    )


def _map_column_names(first: Dataset, second: Dataset) -> dict[str, str]:
    """Map each column of `second` to the column of `first` with the same role or name, or else to an unused name."""
    names: dict[str, str] = {}
    for role, column in second.roles.items():
        if role in first.roles:
            names.setdefault(column, first.roles[role])
    for column in second.table.columns:
        if column not in names:
            name = first.table.find_column(column) or first.table.find_first_column(
                alias for alias in get_column_aliases(column) if not second.table.find_column(alias) or alias == column
            )
            used_names = {*names.values(), *first.roles.values()}
            names[column] = next(
                candidate for candidate in (name or column, column, f"test_{column}") if candidate not in used_names
            )
    return names


def _align_patient_ids(first: Dataset, second: Dataset) -> tuple[list[str], list[str]]:
    """Return the patient IDs of `first` and `second`, normalised so that one patient has the same ID in both."""
    ids = [dataset.resolve_patient_ids() or [] for dataset in (first, second)]
    for dataset, values in zip((first, second), ids, strict=True):
        if has_pseudonyms(values):
            raise InputError(
                f"Cannot check for shared patients: the IDs of {dataset.origin} are pseudonymised, and the "
                "image files that contain them are unreadable. Restore the images, recreate the dataset with "
                f"{format_parameter('keep_ids', True)}, or set {format_parameter('distinct_patients', True)} "
                "if no patient is in both datasets."
            )
    # If one dataset has a patient column and the other uses DICOM tags, the tags of the former link their IDs.
    is_pseudonymized = [has_pseudonyms(dataset.role("patient") or ()) for dataset in (first, second)]
    if sum(is_pseudonymized) == 1:
        column_index, tag_index = is_pseudonymized.index(False), is_pseudonymized.index(True)
        tags = read_tags((first, second)[column_index].paths).get("patient", [])
        id_by_tag = {
            normalize_identifier(tag): patient_id
            for tag, patient_id in zip(tags, ids[column_index], strict=False)
            if tag and patient_id
        }
        ids[tag_index] = [id_by_tag.get(normalize_identifier(value), value) for value in ids[tag_index]]
    first_ids, second_ids = (
        [key if key.isdecimal() else value for key, value in zip(keys, values, strict=True)]
        for keys, values in zip(compute_id_keys(*ids), ids, strict=True)
    )
    return first_ids, second_ids
