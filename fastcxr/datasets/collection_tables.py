"""Normalises public collections' tables: a row per reader (VinDr-CXR), and hierarchical findings (Cohen et al.)."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fastcxr._utils.messages import format_count, format_message, log
from fastcxr.datasets.schema import NO_FINDING_COLUMNS, READER_COLUMNS, ROLE_NAMES, get_column_type
from fastcxr.tables.table import Table
from fastcxr.tables.values import BINARY_LABELS, encode_categories

# When readers disagree, the highest rank wins: present, uncertain, absent, empty.
_BINARY_RANKS = {"": 0, "-1": 2} | {key: 3 if is_present else 1 for key, is_present in BINARY_LABELS.items()}
_HIERARCHICAL_FINDING = re.compile(r"Pneumonia/(Viral|Bacterial|Fungal|Lipoid|Aspiration)\b")


def merge_reader_rows(table: Table, path_column: str | None, separator: str) -> tuple[Table, list[int]]:
    """Merge the rows of several readers for one image, in a `table` with a binary column per finding.

    A finding is present if any reader marked it, and "No finding" only if all did. Rows that differ in patient, source
    or split are not merged. Also returns the index of the first row of each result.
    """
    unchanged = table, list(range(len(table)))
    if not (path_column and table.find_first_column(READER_COLUMNS)):
        return unchanged
    ranks = {
        name: column_ranks for name, values in table.columns.items() if (column_ranks := _rank_binary_values(values))
    }
    label_column = table.find_first_column(ROLE_NAMES["label"])
    if not ranks or (label_column and label_column not in ranks):  # findings in text are merged with other such tables
        return unchanged
    key_columns = [
        path_column,
        *(name for name in table.columns if get_column_type(name) in ("patient", "source", "split")),
    ]
    groups = defaultdict(list)
    for row, key in enumerate(zip(*(table.columns[name] for name in key_columns), strict=True)):
        groups[key if key[0] else row].append(row)
    if len(groups) == len(table):
        return unchanged
    first_rows = [rows[0] for rows in groups.values()]
    merged, no_finding_column = table.take(first_rows), table.find_first_column(NO_FINDING_COLUMNS)
    for name, values in table.columns.items():
        distinct_value_groups = (dict.fromkeys(values[row] for row in rows) for rows in groups.values())
        if name in ranks:
            select = min if name == no_finding_column else max
            merged.columns[name] = [select(distinct, key=ranks[name].__getitem__) for distinct in distinct_value_groups]
        else:
            merged.columns[name] = [
                (separator or "|").join(filter(None, distinct)) for distinct in distinct_value_groups
            ]
    log.info(
        format_message(
            "Merged {} into {}: a finding is present if any reader marked it.",
            format_count(len(table), "reader row"),
            format_count(len(merged), "image"),
        )
    )
    return merged, first_rows


def _rank_binary_values(values: Sequence[str]) -> dict[str, int] | None:
    """Return the rank of each distinct value, or None if the column is not binary."""
    keys = encode_categories(values)
    return {value: _BINARY_RANKS[key] for value, key in keys.items()} if {*keys.values()} <= {*_BINARY_RANKS} else None


def split_hierarchical_findings(labels: list[str], separator: str) -> list[str]:
    """With the separator ",", list each level of a label such as Pneumonia/Viral/COVID-19 as a finding.

    Cohen et al. first joined findings with commas, and later with slashes. One command reads both versions.
    """
    if separator != ",":
        return labels
    return [label.replace("/", separator) if _HIERARCHICAL_FINDING.match(label) else label for label in labels]
