"""Decides which table values and parameter values a report may contain. A value is private unless a rule allows it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from fastcxr._utils.messages import OMITTED, Message, format_message, join_messages, mark_public
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.schema import get_column_type, is_id_column
from fastcxr.tables.pseudonyms import has_pseudonyms
from fastcxr.tables.table import Table
from fastcxr.tables.values import normalize_identifier

MIN_PATIENT_COUNT = 3  # a value shared by fewer patients may identify them
# Without a patient column, one patient's ID may fill many rows, so only a column with few values counts as categorical.
_MAX_CATEGORY_COUNT = 5
_PUBLIC_COLUMN_TYPES = {"view", "sex", "age", "maker", "modality", "body_part", "split"}
_SMALL_NUMBER = re.compile(r"[+-]?\d{1,3}([.,]\d+)?")
_KEYWORD = re.compile(r"[\w+, -]*")  # no directory separator and no file suffix


def is_identifier_column(table: Table, column: str, roles: dict[str, str]) -> bool:
    is_path = column == roles.get("path") or get_column_type(column) == "path"
    return is_path or is_id_column(column, roles) or has_pseudonyms(table.columns[column])


def has_record_numbers(dataset: Dataset, column: str) -> bool:
    """Return whether `column` has the name of an ID, and too many values to be a category such as case or control."""
    is_identifier = is_identifier_column(dataset.table, column, dataset.roles)
    return is_identifier and len(set(dataset.table.columns[column])) > _MAX_CATEGORY_COUNT


def build_public_value_check(table: Table, column: str, roles: dict[str, str]) -> Callable[[str], bool]:
    """Return a predicate that is true for the values of `column` that cannot identify a patient."""
    if is_identifier_column(table, column, roles):
        return lambda value: not value
    if column == roles.get("label") or get_column_type(column) in _PUBLIC_COLUMN_TYPES:
        return lambda value: True
    values = table.columns[column]
    normalised = {value: normalize_identifier(value) for value in set(values)}
    patients = table.columns[roles["patient"]] if "patient" in roles else [""] * len(table)
    pairs = {(normalised[value], patients[row] or row) for row, value in enumerate(values)}
    patient_counts = Counter(value for value, _ in pairs)
    shared_values = {value for value, count in patient_counts.items() if count >= MIN_PATIENT_COUNT}
    if column == roles.get("source"):
        if 2 * sum(patient_counts[value] for value in shared_values) > len(pairs):  # it names sites, however small
            return lambda value: True
    elif "patient" not in roles and len(patient_counts) > _MAX_CATEGORY_COUNT:
        shared_values = set()
    return lambda value: not value or normalize_identifier(value) in shared_values


def is_public_bound(table: Table, column: str, roles: dict[str, str], bound: str) -> bool:
    """Return whether a report may contain `bound` in a filter such as `column < bound`."""
    if is_identifier_column(table, column, roles):
        return False
    return get_column_type(column) == "study_date" or bool(_SMALL_NUMBER.fullmatch(bound))


def redact_values(dataset: Dataset, column: str, values: Sequence[str]) -> list[Message]:
    """Return distinct `values` of `column`. The public version of a possible identifier is "value 1", and so on."""
    is_public = build_public_value_check(dataset.table, column, dataset.roles)
    return [
        Message(value, value if value == "unknown" or is_public(value) else f"value {number}")
        for number, value in enumerate(values, 1)
    ]


def _is_public_parameter(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_public_parameter, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_public_parameter, value))
    return isinstance(value, int | float | None) or bool(_KEYWORD.fullmatch(str(value)))


def format_parameter_value(value: object) -> Message:
    """Return the text of an estimator's parameter. Numbers and keywords are public; paths are not."""
    return Message(str(value), str(value) if _is_public_parameter(value) else OMITTED)


def format_parameters(parameters: Mapping[str, object]) -> Message:
    assignments = (
        format_message("{}={}", mark_public(name.rpartition("__")[2]), format_parameter_value(value))
        for name, value in parameters.items()
    )
    return join_messages(", ", assignments)
