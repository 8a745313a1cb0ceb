"""Reads the table in a workbook: .xlsx, .xls, .xlsb or .ods."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

from fastcxr._utils.messages import format_count, format_truncated_list
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import TableError
from fastcxr.io.image.formats import has_image_suffix
from fastcxr.tables.readers.spreadsheet_artifacts import ColumnPredicate, check_rounded_ids
from fastcxr.tables.readers.workbook_checks import check_ods_extent, format_cell_reference, inspect_sheet
from fastcxr.tables.table import (
    HEADER_SEARCH_ROWS,
    Record,
    Table,
    build_table,
    check_byte_count,
    has_key_column,
    rank_header,
)
from fastcxr.tables.typed_values import format_typed_value, may_be_rounded

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

MergedRange = tuple[tuple[int, int], tuple[int, int]]  # the first and last (row, column), from 0


@dataclass(frozen=True)
class _Sheet:
    rows: dict[int, list[str]]  # the rows that are not empty, by line number
    merged_ranges: list[MergedRange]
    uncached_formulas: list[tuple[int, int]]
    long_integers: set[float]

    def find_header(self, keys: Collection[str]) -> Record:
        first_lines = sorted(self.rows)[:HEADER_SEARCH_ROWS]
        return max(((line, self.rows[line]) for line in first_lines), key=lambda record: rank_header(record, keys))

    def fill_merged_ranges(self, horizontally_from_line: int | None = None) -> None:
        """Copy each merged value to all rows of its range, and from `horizontally_from_line` to all columns too."""
        last_line = max(self.rows, default=0)
        for (first_row, first_column), (last_row, last_column) in self.merged_ranges:
            anchor_row = self.rows.get(first_row + 1, [])
            if first_column >= len(anchor_row) or not (value := anchor_row[first_column]):
                continue
            fills_columns = horizontally_from_line is not None and first_row + 1 >= horizontally_from_line
            stop = min(last_column + 1, len(anchor_row)) if fills_columns else first_column + 1
            for line in range(first_row + 1, min(last_row + 1, last_line) + 1):
                row = self.rows.setdefault(line, [""] * len(anchor_row))
                row[first_column:stop] = [value] * (stop - first_column)


def read_workbook(
    data: bytes,
    sheet_name: str,
    keys: Collection[str],
    columns: Sequence[str],
    origin: object,
    is_identifier: ColumnPredicate,
) -> Table:
    """Return the sheet `sheet_name`, or else the only visible sheet whose header contains one of `keys`."""
    all_sheets = _read_sheets(data, sheet_name, origin)
    sheets = {name: sheet for name, sheet in all_sheets.items() if sheet.rows}
    if not sheets:
        for name, sheet in all_sheets.items():
            _reject_uncached_formulas(sheet, name, 1, origin)
        raise TableError(f"Workbook {origin} is empty. A table requires a header and one row per image.")
    # Fill vertically only: a merged title that is filled horizontally would be as wide as the header.
    for sheet in sheets.values():
        sheet.fill_merged_ranges()
    headers = {name: sheet.find_header(keys) for name, sheet in sheets.items()}
    keyed_names = [name for name, (_, values) in headers.items() if has_key_column(values, keys)]
    # A sheet of notes may contain a key too, but has only one column.
    candidates = [name for name in keyed_names if sum(map(bool, headers[name][1])) > 1] or keyed_names or list(sheets)
    if len(candidates) > 1:
        raise TableError(
            f"Workbook {origin} has several candidate sheets: "
            f"{format_truncated_list(map(repr, candidates), 10)}. Append the sheet name to the path, as in "
            f"'{origin}#{candidates[0]}'."
        )
    sheet, (header_line, header) = sheets[candidates[0]], headers[candidates[0]]
    if not keyed_names and (columns or any(map(has_image_suffix, header))):
        if not columns and len(header) > 1:
            raise TableError(
                f"Workbook {origin} has no header. Name its columns in order, as in "
                f"{format_parameter('columns', 'path,label')}."
            )
        header_line, header = 0, [*(columns or ["path"]), *[""] * len(header)]
    _reject_uncached_formulas(sheet, candidates[0], header_line, origin)
    sheet.fill_merged_ranges(horizontally_from_line=header_line + 1)
    table = build_table(header, ((line, sheet.rows[line]) for line in sorted(sheet.rows) if line > header_line), origin)
    # Excel replaces each digit after the 15th by 0.
    is_truncated = all(number % 10 == 0 for number in sheet.long_integers)
    rounded_values = {format_typed_value(n) for n in sheet.long_integers if is_truncated or may_be_rounded(n)}
    for column in table.columns:
        check_rounded_ids(table, column, rounded_values, origin, is_identifier)
    return table


def _reject_uncached_formulas(sheet: _Sheet, sheet_name: str, first_line: int, origin: object) -> None:
    if references := [format_cell_reference(*cell) for cell in sheet.uncached_formulas if cell[0] >= first_line]:
        raise TableError(
            f"Sheet {sheet_name!r} of {origin} has {format_count(len(references), 'formula')} without a "
            f"cached result: {format_truncated_list(references, 3)}. Recalculate and save it in Excel or "
            "LibreOffice, or replace the formulas by values."
        )


def _read_sheets(data: bytes, sheet_name: str, origin: object) -> dict[str, _Sheet]:
    import python_calamine as calamine

    try:
        if is_zip := data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                check_byte_count(sum(member.file_size for member in archive.infolist()), origin)
                check_ods_extent(archive, origin)
        workbook = calamine.load_workbook(io.BytesIO(data))
        if sheet_name and sheet_name not in workbook.sheet_names:
            raise TableError(
                f"Workbook {origin} has no sheet {sheet_name!r}. Use one of: "
                f"{format_truncated_list(workbook.sheet_names, 20)}."
            )
        visible_names = [
            metadata.name
            for metadata in workbook.sheets_metadata
            if metadata.typ == calamine.SheetTypeEnum.WorkSheet
            and metadata.visible == calamine.SheetVisibleEnum.Visible
        ]
        supports_merges = b"opendocument" not in data[:100]  # calamine does not read them from .ods
        sheets = {}
        for name in [sheet_name] if sheet_name else visible_names:
            uncached_formulas = inspect_sheet(data, name, origin) if is_zip else []
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=supports_merges)
            merged_ranges = sheet.merged_cell_ranges if supports_merges else []
            rows, long_integers = _read_rows(sheet)
            sheets[name] = _Sheet(rows, merged_ranges, uncached_formulas, long_integers)
        return sheets
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, ParseError, ExpatError, KeyError) as error:
        raise TableError(
            f"Cannot read the workbook {origin} ({error}). Save it again as .xlsx, without a password."
        ) from None


def _read_rows(sheet: CalamineSheet) -> tuple[dict[int, list[str]], set[float]]:
    """Return the rows that are not empty, and their numbers of more than 15 digits."""
    if sheet.start is None:
        return {}, set()
    left_padding = [""] * sheet.start[1]  # iter_rows yields leading empty rows, but not leading empty columns
    rows, long_integers = {}, set[float]()
    typed_rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for line, values in enumerate(typed_rows, 1):
        if values.count("") < len(values) and any(row := list(map(format_typed_value, values))):
            rows[line] = left_padding + row
            long_integers.update(value for value in values if isinstance(value, float) and value >= 1e15)
    return rows, long_integers
