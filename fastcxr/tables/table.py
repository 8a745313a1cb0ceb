"""The `Table` type, whose values are all strings, with its size limits and its construction from records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from fastcxr._utils.messages import format_truncated_list
from fastcxr.exceptions import TableError
from fastcxr.io.image.formats import has_image_suffix
from fastcxr.tables.pseudonyms import PseudonymMap
from fastcxr.tables.values import normalize_name

MAX_TABLE_BYTES = 500_000_000
MAX_ROWS = 5_000_000
MAX_CELLS = 100_000_000
HEADER_SEARCH_ROWS = 50

Record = tuple[int, list[str]]  # the line on which a row starts, and its values


class _NameIndex:
    """Column names by their normalised form, so that a lookup takes constant time in a wide table."""

    def __init__(self, columns: dict[str, list[str]]) -> None:
        self.columns, self.column_count = columns, len(columns)
        self.names: dict[str, list[str]] = {}
        for column in columns:
            self.names.setdefault(normalize_name(column), []).append(column)

    def is_current(self, columns: dict[str, list[str]]) -> bool:
        return columns is self.columns and len(columns) == self.column_count


@dataclass
class Table:
    """Columns of text, and for each row the line of the file on which it starts (0 if there is no file)."""

    columns: dict[str, list[str]]
    lines: list[int]
    pseudonym_map: PseudonymMap = field(default_factory=PseudonymMap, repr=False, compare=False)
    _name_index: _NameIndex | None = field(default=None, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: Iterable[int]) -> Table:
        rows = list(rows)
        columns = {name: [values[row] for row in rows] for name, values in self.columns.items()}
        return replace(self, columns=columns, lines=[self.lines[row] for row in rows])

    def with_columns(self, columns: dict[str, list[str]]) -> Table:
        return replace(self, columns=self.columns | columns)

    def find_column(self, name: str) -> str | None:
        """Return the column named `name`, ignoring letter case, spaces and punctuation, or None."""
        if name in self.columns:
            return name
        if self._name_index is None or not self._name_index.is_current(self.columns):
            self._name_index = _NameIndex(self.columns)
        matches = self._name_index.names.get(normalize_name(name), [])
        if len(matches) > 1:
            raise TableError(
                f"Column name {name!r} matches several columns: {format_truncated_list(map(repr, matches))}. "
                "Rename all but one."
            )
        return matches[0] if matches else None

    def find_first_column(self, names: Iterable[str]) -> str | None:
        """Return the column that matches the earliest of `names`, or None."""
        return next(filter(None, map(self.find_column, names)), None)

    def require_column(self, name: str) -> str:
        """Return the column that matches `name`. Raise TableError if there is none."""
        if (column := self.find_column(name)) is None:
            raise TableError(
                f"The table has no column {name!r}. The columns are: {format_truncated_list(self.columns, 40)}."
            )
        return column

    def resolve_column(self, column: str) -> list[str]:
        """Return `column` with its pseudonyms replaced by the real IDs. The result must not be written to output."""
        return self.pseudonym_map.resolve_values(self.columns[column])


def has_key_column(values: Sequence[str], keys: Collection[str]) -> bool:
    """Return whether the row `values` contains one of the column names `keys`, and no image file name."""
    names = set(map(normalize_name, values)) - {""}
    return not names.isdisjoint(map(normalize_name, keys)) and not any(map(has_image_suffix, values))


def rank_header(record: Record, keys: Collection[str]) -> tuple[bool, int, int]:
    """Return a sort key that is highest for the `record` most likely to be the header.

    A row that contains one of `keys` ranks first. Width ranks next, because a title may contain a key too.
    """
    line, values = record
    return has_key_column(values, keys), sum(map(bool, values)), -line


def check_byte_count(byte_count: int, origin: object) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise TableError(
            f"Table {origin} exceeds the limit of {MAX_TABLE_BYTES:,} bytes. Split it into smaller tables."
        )


def check_row_count(row_count: int, origin: object) -> None:
    if row_count > MAX_ROWS:
        raise TableError(f"Table {origin} exceeds the limit of {MAX_ROWS:,} rows. Split it into smaller tables.")


def check_cell_count(cell_count: int, origin: object) -> None:
    if cell_count > MAX_CELLS:
        raise TableError(
            f"Table {origin} has {cell_count:,} cells, which exceeds the limit of {MAX_CELLS:,}. Split it, or "
            "delete unused columns."
        )


def check_header(header: Sequence[str], origin: object) -> None:
    if duplicates := sorted(name for name, count in Counter(header).items() if name and count > 1):
        raise TableError(
            f"The header of {origin} has duplicate column names: "
            f"{format_truncated_list(map(repr, duplicates))}. Make the names unique."
        )


def build_table(header: list[str], records: Iterator[Record], origin: object) -> Table:
    """Return a table of `records` with the columns `header`. Unnamed columns are dropped if they are empty."""
    check_header(header, origin)
    width, padding = len(header), [""] * len(header)
    column_values: list[list[str]] = [[] for _ in header]
    interned_values: dict[str, str] = {}  # equal values share one string object
    lines: list[int] = []
    for line, values in records:
        if values == header:  # a repeated header, from concatenated files
            continue
        if any(values[width:]):
            raise TableError(
                f"The row on line {line} of {origin} has {len(values)} values, but the header has {width}. "
                "Quote any value that contains the separator."
            )
        lines.append(line)
        check_row_count(len(lines), origin)
        for column, value in zip(column_values, values + padding, strict=False):
            column.append(interned_values.setdefault(value, value))
    columns = {
        name or f"unnamed_{index + 1}": column
        for index, (name, column) in enumerate(zip(header, column_values, strict=True))
        if name or any(column)
    }
    return Table(columns, lines)
