"""Reads delimited text, detecting its separator and its header row."""

import csv
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import TableError
from fastcxr.io.image.formats import has_image_suffix
from fastcxr.tables import table as limits
from fastcxr.tables.table import (
    HEADER_SEARCH_ROWS,
    Record,
    Table,
    build_table,
    check_cell_count,
    check_row_count,
    has_key_column,
    rank_header,
)
from fastcxr.tables.values import normalize_name

_SEPARATORS = ",;\t|"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")  # StringIO would hold four bytes for each character
_ESCAPED_FORMULA_PREFIXES = ("'=", "'+", "'-", "'@")  # the apostrophe stops a spreadsheet from evaluating a formula
_HEADER_SEARCH_CHARACTERS = 1_000_000
_FIELD_LIMIT_LOCK = threading.Lock()


@contextmanager
def _raise_field_size_limit() -> Iterator[None]:
    """Set the csv module's global field size limit to `MAX_TABLE_BYTES`, and restore it on exit."""
    with _FIELD_LIMIT_LOCK:
        previous_limit = csv.field_size_limit(limits.MAX_TABLE_BYTES)
        try:
            yield
        finally:
            csv.field_size_limit(previous_limit)


@_raise_field_size_limit()
def read_delimited(text: str, keys: Collection[str], columns: Sequence[str], origin: object) -> Table:
    """Parse `text` as a table whose header contains one of `keys`, or else with `columns` as its header."""
    separator, (line, header) = _find_header(text, keys, origin)
    try:
        _check_size(text, separator, line, len(columns) or len(header), origin)
        if not has_key_column(header, keys) or (separator == " " and len(columns) == 1):
            if columns:
                return build_table(list(columns), _iterate_headerless_records(text, separator, columns), origin)
            if any(map(has_image_suffix, " ".join(header).split())):
                return _read_path_list(text, separator, origin)
        return build_table(header, _iterate_records(text, separator, line), origin)
    except csv.Error as error:
        raise TableError(f"Invalid CSV in {origin}: {error}. Check for an unmatched quotation mark.") from None


def _check_size(text: str, separator: str, header_line: int, column_count: int, origin: object) -> None:
    """Check the row and cell limits without storing any row. The line count is a cheap upper bound on the rows."""
    line_count = text.count("\n") + text.count("\r") - text.count("\r\n") + 1
    # Short rows are padded. A table with no more cells than characters is bounded by the byte limit.
    max_cell_count = max(limits.MAX_CELLS, len(text))
    if line_count <= limits.MAX_ROWS and line_count * column_count <= max_cell_count:
        return
    rows = csv.reader(_iterate_lines(text, header_line), delimiter=separator, skipinitialspace=True)
    nonempty_rows = filter(str.strip, map("".join, rows))
    row_count = sum(1 for _ in islice(nonempty_rows, 1, limits.MAX_ROWS + 2))
    check_row_count(row_count, origin)
    if row_count * column_count > max_cell_count:
        check_cell_count(row_count * column_count, origin)


def _iterate_lines(text: str, first_line: int) -> Iterator[str]:
    return islice(map(re.Match.group, _LINE.finditer(text)), first_line - 1, None)


def _iterate_line_records(text: str) -> Iterator[Record]:
    """Yield each non-empty line of `text` as a record with one value."""
    for line_number, line in enumerate(_LINE.finditer(text), 1):
        if value := line[0].strip().rstrip(",;").strip('"'):
            yield line_number, [value]


def _find_header(text: str, keys: Collection[str], origin: object) -> tuple[str, Record]:
    """Return the separator of `text`, and the record most likely to be its header."""
    last_line = _LINE.match(text, _HEADER_SEARCH_CHARACTERS)  # a wide header must not be truncated
    head = text[: last_line.end()] if last_line else text
    candidates = [
        (separator, record)
        for separator in _SEPARATORS
        for record in islice(_iterate_records(head, separator, strict=False), HEADER_SEARCH_ROWS)
    ]
    if not candidates:
        raise TableError(f"Table {origin} is empty. It requires a header and one row per image.")
    best_candidate = max(candidates, key=lambda candidate: rank_header(candidate[1], keys))
    # Titles contain spaces and keys too, so a space is the separator only on the first line, and if no other applies.
    has_key, width, _ = rank_header(best_candidate[1], keys)
    first_record = next(_iterate_records(head, " ", strict=False), best_candidate[1])
    return (" ", first_record) if not has_key and width == 1 and len(first_record[1]) > 1 else best_candidate


def _iterate_records(text: str, separator: str, first_line: int = 1, strict: bool = True) -> Iterator[Record]:
    """Yield the starting line number and the stripped values of each non-empty row of `text`."""
    reader = csv.reader(
        _iterate_lines(text, first_line),
        delimiter=separator,
        skipinitialspace=True,
        strict=strict,
    )
    line, has_escapes = first_line, any(prefix in text for prefix in _ESCAPED_FORMULA_PREFIXES)
    try:
        for row in reader:
            values = [value.strip() for value in row]
            if has_escapes:
                values = [value[1:] if value.startswith(_ESCAPED_FORMULA_PREFIXES) else value for value in values]
            next_line = first_line + reader.line_num
            if strict and next_line > line + 1 and _has_embedded_rows(values, separator):
                raise csv.Error(f"a quoted value spans the rows up to line {next_line - 1}")
            if any(values):
                yield line, values
            line = next_line
    except csv.Error as error:
        if strict:
            raise csv.Error(f"in the row that starts on line {line}, {error}") from None


def _has_embedded_rows(values: list[str], separator: str) -> bool:
    """Return whether one of `values` contains table rows, as between two unmatched quotation marks."""

    def mask_numbers(value: str) -> str:
        return re.sub(r"\w*\d\w*", "0", value.strip())

    for index, value in enumerate(values):
        first_row, *inner_rows = [line.split(separator) for line in value.splitlines() or [""]]
        if len(values) > 2 and sum(len(row) == len(values) for row in inner_rows) > 2:
            return True
        # The first embedded line ends like the enclosing row.
        if inner_rows and any(
            has_image_suffix(outer) and has_image_suffix(inner.strip())
            for outer, inner in zip(values[index + 1 :], first_row[1:], strict=False)
        ):
            return True
        # A later embedded line starts like the enclosing row.
        for row in (row for row in inner_rows if len(row) > max(index, 1)):
            for outer, inner in zip(values[: index or 1], row, strict=False):
                if has_image_suffix(inner.strip()) or "0" in mask_numbers(outer) == mask_numbers(inner):
                    return True
    return False


def _read_path_list(text: str, separator: str, origin: object) -> Table:
    """Parse `text` as one path per line. Raise TableError if it has further columns."""
    table = build_table(["path"], _iterate_line_records(text), origin)
    first_path = table.columns["path"][0]
    if all(map(has_image_suffix, table.columns["path"][:HEADER_SEARCH_ROWS])) and (
        separator == " " or separator not in first_path
    ):
        return table
    values = next(_iterate_records(text, separator, strict=False))[1]
    example = ",".join("path" if has_image_suffix(value) else f"name{index + 1}" for index, value in enumerate(values))
    raise TableError(
        f"Table {origin} has no header: its first line contains a file name. Name its columns, which are "
        f"separated by {'spaces' if separator == ' ' else repr(separator)}, with "
        f"{format_parameter('columns', example)}. Use 'label' for the class column and 'patient' for the "
        "patient column."
    )


def _iterate_headerless_records(text: str, separator: str, columns: Sequence[str]) -> Iterator[Record]:
    """Yield the records of a table without a header.

    If `separator` is a space, extra words before the file name belong to the preceding column, as in "COVID 13".
    """
    if len(columns) == 1:
        yield from _iterate_line_records(text)
        return
    names = [normalize_name(name) for name in columns]
    path_index = names.index("path") if "path" in names and separator == " " else None
    for line, values in _iterate_records(text, separator):
        if path_index is not None:
            values = list(filter(None, values))
            image_index = next((index for index, value in enumerate(values) if has_image_suffix(value)), path_index)
            if image_index > path_index:
                start, stop = (path_index - 1, image_index) if path_index else (0, image_index + 1)
                values[start:stop] = [" ".join(values[start:stop])]
        yield line, values
