"""Normalises label tables to one row per image, with the findings joined by the label separator."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fastcxr._utils.messages import format_count, format_message, log, mark_public
from fastcxr.datasets.schema import PRESENCE_COLUMNS, get_column_type
from fastcxr.io.image.formats import has_image_suffix
from fastcxr.tables.table import Table
from fastcxr.tables.values import BINARY_LABELS, normalize_category, normalize_name, normalize_text

NO_FINDING = "No Finding"
# The list literals of Python, JSON, NumPy, R and PostgreSQL.
_LIST = re.compile(r"(?s)\[(.*)\]|\{(.*)\}|(?:c|list|set)?\(((?:['\"].*)?)\)|(?:array|set)\([\[{](.*)[\]}][^\]}]*\)")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
_ITEM = re.compile(rf"\s*(?:(?:np\.str_\(|u)?(?:{_QUOTED.pattern})\)?|([^,;]+))")
_BINARY_VECTOR = re.compile(r"\[[01](\.0?)?([, ]+[01](\.0?)?)+\]")
_NEGATIVE_LABELS = {"normal", "negative", "no finding", "healthy", "none", "no", "n", "false"}
NEGATIONS = {"no", "non", "not", "without", "neg", "negative", "absent", "free"}


def is_no_finding_label(label: str) -> bool:
    key = normalize_text(label)
    if key == "-" or key.replace("_", " ").startswith("no "):
        return True
    return normalize_name(label).removesuffix("s") in {*map(normalize_name, _NEGATIVE_LABELS), "0", "clear"}


def find_presence_column(table: Table) -> str | None:
    """Return the column that indicates presence, in a `table` with one row per image and finding, or None."""
    return table.find_first_column(PRESENCE_COLUMNS)


def clear_absent_findings(table: Table, label_column: str) -> tuple[list[str], list[bool]]:
    """Return the values of `label_column` with absent findings replaced by "", and a mask of those rows."""
    labels, column = table.columns[label_column], find_presence_column(table)
    unchanged = labels, [False] * len(labels)
    if not column or column == label_column:
        return unchanged
    presence_values = [BINARY_LABELS.get(normalize_category(value)) for value in table.columns[column]]
    if 0 not in presence_values or "|" in "".join(set(table.columns[column])):
        return unchanged
    log.info(format_message("Counting only the findings that column {} marks as present.", mark_public(repr(column))))
    present_labels = [
        {1: label, 0: "", None: "uncertain"}[presence] for label, presence in zip(labels, presence_values, strict=True)
    ]
    return present_labels, [presence == 0 for presence in presence_values]


def join_findings(values: list[str], separator: str) -> list[str]:
    """Join the findings in each list literal or multi-line value with `separator`. An empty list is `NO_FINDING`."""

    def normalize_value(value: str) -> str:
        if match := _LIST.fullmatch(value):
            content = "".join(match.groups("")).strip()
            items = ["".join(groups) for groups in _ITEM.findall(content)] if content else [NO_FINDING]
        else:
            items = value.splitlines()
        return separator.join(dict.fromkeys(filter(None, (_unescape_item(item).strip() for item in items))))

    # Binary vectors contain no finding names. Parsed as lists, they would all become 0|1.
    if all(map(_BINARY_VECTOR.fullmatch, filter(None, set(values)))):
        return values
    normalized_values = {value: normalize_value(value) if separator else value for value in set(values)}
    return [normalized_values[value] for value in values]


def _unescape_item(item: str) -> str:
    return re.sub(r"""\\(?:u([0-9a-fA-F]{4})|(['"/]))""", lambda match: match[2] or chr(int(match[1], 16)), item)


def merge_image_rows(
    table: Table, paths: Sequence[str], roles: dict[str, str], separator: str
) -> tuple[Table, list[int]]:
    """Merge the rows of `table` that have the same path, and also return the first row index of each merged row.

    Values that differ are joined by `separator`. Rows are not merged if they differ in patient, source, split or mask,
    or if only some of them have a negative label or negate another's label. The caller reports such duplicates.
    """
    first_rows = list(range(len(table)))
    if "label" not in roles or not separator or len(set(paths)) == len(paths):
        return table, first_rows
    labels = table.columns[roles["label"]]
    distinguishing_columns = [
        values
        for name, values in table.columns.items()
        if name != roles["path"]
        and (
            name in (roles.get("patient"), roles.get("source"))
            or get_column_type(name) == "split"
            or _is_file_column(values)
        )
    ]
    label_keys = {label: normalize_category(label) for label in set(labels)}
    is_binary = set(label_keys.values()) <= {"", "0", "1", "-1", "+", "-"}
    negative_keys = _NEGATIVE_LABELS | {"0", "-"} if is_binary else _NEGATIVE_LABELS
    negating_rows = _find_negating_rows(labels, paths, separator)
    is_negative = (label_keys[label] in negative_keys or row in negating_rows for row, label in enumerate(labels))
    groups = defaultdict(list)
    for row, key in enumerate(zip(paths, is_negative, *distinguishing_columns, strict=False)):
        groups[key if key[0] else row].append(row)
    if len(groups) == len(table):
        return table, first_rows
    first_rows = [rows[0] for rows in groups.values()]
    merged = table.take(first_rows)
    duplicate_groups = [(merged_row, rows) for merged_row, rows in enumerate(groups.values()) if len(rows) > 1]
    for name, values in table.columns.items():
        if name == roles["path"]:
            continue
        for merged_row, rows in duplicate_groups:
            group_values = [values[row] for row in rows]
            if name == roles["label"]:
                group_values = [part.strip() for value in group_values for part in value.split(separator)]
            merged.columns[name][merged_row] = separator.join(dict.fromkeys(filter(None, group_values)))
    log.info(
        format_message(
            "Merged {} with duplicate paths into {:,}, combining their findings.",
            format_count(len(table) - len(merged) + len(duplicate_groups), "row"),
            len(duplicate_groups),
        )
    )
    return merged, first_rows


def _find_negating_rows(labels: Sequence[str], paths: Sequence[str], separator: str) -> set[int]:
    """Return the rows with a label such as `no pneumonia`, whose path also has a row with the label `pneumonia`."""
    word_sets = {
        label: [frozenset(re.findall(r"[^\W_]+", normalize_text(part))) for part in label.split(separator)]
        for label in set(labels)
    }
    negated_findings = {
        label: [words - NEGATIONS for words in findings if words & NEGATIONS and words - NEGATIONS]
        for label, findings in word_sets.items()
    }
    stated = {(path, words) for path, label in zip(paths, labels, strict=True) for words in word_sets[label]}
    return {
        row
        for row, (path, label) in enumerate(zip(paths, labels, strict=True))
        if any((path, finding) in stated for finding in negated_findings[label])
    }


def _is_file_column(values: list[str]) -> bool:
    return has_image_suffix(next(filter(None, values), ""))
