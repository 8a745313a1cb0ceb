"""Reads tables that have a binary column for each finding, such as CheXpert's."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.labels import is_unknown_label
from fastcxr.datasets.schema import get_column_type
from fastcxr.exceptions import TableError
from fastcxr.tables.values import BINARY_LABELS, find_missing_values, normalize_category, normalize_name

PRESENT, ABSENT, UNKNOWN, EMPTY = 1, 0, -1, -2
_LABEL_PRECEDENCE = PRESENT, UNKNOWN, ABSENT, EMPTY
_METADATA_COLUMN = re.compile(
    r"(is)?((fe)?male|ap|pa|frontal|lateral|portable|train(ing)?|val(id(ation)?)?|test|present)"
)


def _parse_binary_label(value: str) -> int | None:
    """Return PRESENT, ABSENT, UNKNOWN or EMPTY for `value`, or None if it is not a binary label."""
    if (key := normalize_category(value)) in ("", "nan"):  # as pandas and NumPy write an empty value
        return EMPTY
    return BINARY_LABELS.get(key, UNKNOWN if is_unknown_label(value) else None)


def find_binary_columns(dataset: Dataset) -> tuple[list[str], list[str]]:
    """Return the columns of binary labels, allowing a few invalid values, and the other low-cardinality columns."""
    binary_columns, other_columns = list[str](), list[str]()
    for name, values in dataset.table.columns.items():
        if name in dataset.roles.values() or get_column_type(name) or len(set(values[:1000])) > 12:
            continue
        label_counts = Counter[int | None]()
        for value, count in Counter(values).items():
            label_counts[_parse_binary_label(value.partition(dataset.label_separator or "|")[0])] += count
        is_binary = label_counts[None] < 0.1 * (label_counts[PRESENT] + label_counts[ABSENT])
        if is_binary and not _METADATA_COLUMN.fullmatch(normalize_name(name)):
            binary_columns.append(name)
        else:
            other_columns.append(name)
    return binary_columns, other_columns


def read_binary_labels(dataset: Dataset, column: str, label_map: Mapping[str, str]) -> NDArray[np.int8]:
    """Return `column` as binary labels after applying `label_map`. A value that is mapped to "" is UNKNOWN."""
    values = dataset.table.columns[column]
    mapping = {normalize_category(old): new for old, new in label_map.items()}

    # In a column with an explicit 0 or `no` and without `+`, a dash is a placeholder and not a negative result.
    has_explicit_negative = any(
        BINARY_LABELS.get(key) == ABSENT for key in set(map(normalize_category, set(values))) - {"-"}
    )
    placeholders = find_missing_values(values) if has_explicit_negative else set()

    def parse_mapped_label(part: str) -> int | None:
        mapped = mapping.get("" if _parse_binary_label(part) == EMPTY else normalize_category(part))
        if mapped is None:
            return (
                UNKNOWN if part in placeholders and _parse_binary_label(part) == ABSENT else _parse_binary_label(part)
            )
        return _parse_binary_label(mapped) if mapped else UNKNOWN

    labels: dict[str, int | None] = {}
    for value in dict.fromkeys(values):
        parts = set(map(parse_mapped_label, value.split(dataset.label_separator or "|")))  # merged rows have several
        labels[value] = None if None in parts else next(label for label in _LABEL_PRECEDENCE if label in parts)
        if labels[value] is None:
            raise TableError(
                f"Column {column!r} contains the invalid label {value!r} in "
                f"{format_count(values.count(value), 'row')}, such as "
                f"{dataset.format_row(values.index(value))}. Expected 1, 0, -1 or an empty value. Correct it, "
                f"or map it, as in {format_parameter('map_labels', {value: '1'})}."
            )
    return np.array([labels[value] for value in values], dtype=np.int8)


def mark_unlabeled_sources(dataset: Dataset, column: str, labels: NDArray[np.int8]) -> NDArray[np.int8]:
    """Return `labels` with UNKNOWN for all rows of each source, or table, in which `column` is entirely empty."""
    names, sources = np.unique(dataset.role("source") or [dataset.origin] * len(dataset), return_inverse=True)
    is_unlabeled = np.bincount(sources, labels != EMPTY) == 0
    if is_unlabeled.any():
        log.warning(
            format_message(
                "Column {} is empty in all rows of {}, so the finding is treated as unknown there, not as absent.",
                mark_public(repr(column)),
                format_truncated_list(names[is_unlabeled]),
            )
        )
    return np.where(is_unlabeled[sources], UNKNOWN, labels).astype(np.int8)
