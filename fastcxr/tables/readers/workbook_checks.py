"""Scans a workbook's XML for sheet extents and formulas without a cached result, which calamine does not report."""

import io
import posixpath
import re
import zipfile
from dataclasses import dataclass, field
from functools import lru_cache
from xml.etree import ElementTree
from xml.parsers import expat

from fastcxr.exceptions import TableError
from fastcxr.tables.table import check_cell_count

# calamine allocates 32 bytes for each cell of the bounding rectangle, and aborts the process if that fails.
_MAX_SPARSE_CELLS = 10_000_000
_MAX_CELLS_PER_VALUE = 20
_CELL_REFERENCE = re.compile(r"([A-Z]{1,3})(\d+)")


@dataclass
class SheetScan:
    """The state of one pass over a sheet. Rows and columns count from 1."""

    max_row: int = 0
    max_column: int = 0
    value_count: int = 0
    uncached_formulas: list[tuple[int, int]] = field(default_factory=list)
    zero_formulas: list[tuple[int, int]] = field(default_factory=list)
    has_nonzero_formula: bool = False
    _row: int = 0
    _column: int = 0
    _cell_type: str = ""
    _formula_result: list[str] | None = None  # None outside a cell with a formula
    _has_value_element: bool = False

    def start_element(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(":")[2]
        if tag == "c":
            self._column += 1
            if match := _CELL_REFERENCE.fullmatch(attributes.get("r", "").upper()):
                self._column, self._row = _parse_column_letters(match[1]), int(match[2])
            self._cell_type, self._has_value_element = attributes.get("t", ""), False
        elif tag == "row":
            self._row, self._column = _parse_count(attributes.get("r", ""), self._row + 1), 0
        elif tag == "f" and self._column:
            self._formula_result = []
        elif tag in ("v", "is"):
            self._has_value_element = True
            self.value_count += 1
            self.max_row, self.max_column = max(self.max_row, self._row), max(self.max_column, self._column)

    def add_text(self, text: str) -> None:
        if self._formula_result is not None and self._has_value_element:
            self._formula_result.append(text)

    def end_element(self, name: str) -> None:
        if self._formula_result is None or name.rpartition(":")[2] != "c":
            return
        result, self._formula_result = "".join(self._formula_result).strip(), None
        is_empty_string = self._has_value_element and self._cell_type in ("str", "inlineStr")
        if not result and not is_empty_string:
            self.uncached_formulas.append((self._row, self._column))
        elif result == "0":
            self.zero_formulas.append((self._row, self._column))
        else:
            self.has_nonzero_formula = True


@lru_cache(maxsize=16_384)
def _parse_column_letters(letters: str) -> int:
    return sum((ord(letter) - 64) * 26**power for power, letter in enumerate(reversed(letters)))


def format_cell_reference(row: int, column: int) -> str:
    letters = ""
    while column:
        column, remainder = divmod(column - 1, 26)
        letters = chr(65 + remainder) + letters
    return f"{letters}{row}"


def inspect_sheet(data: bytes, sheet_name: str, origin: object) -> list[tuple[int, int]]:
    """Raise TableError if the sheet is too large to load. Return the (row, column) of formulas without a result."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if "xl/workbook.xml" not in archive.namelist():  # .xlsb or .ods
            return []
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        scan, parser = SheetScan(), expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = scan.start_element, scan.end_element
        parser.CharacterDataHandler = scan.add_text
        with archive.open(_find_sheet_member(archive, workbook, sheet_name)) as stream:
            parser.ParseFile(stream)
    _check_extent(scan, sheet_name, origin)
    # XlsxWriter saves 0 as every formula's result, and requests a recalculation.
    requests_recalculation = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    if requests_recalculation and not scan.has_nonzero_formula:
        return scan.uncached_formulas + scan.zero_formulas
    return scan.uncached_formulas


def _find_sheet_member(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet_name: str) -> str:
    sheets = {sheet.get("name"): sheet.attrib for sheet in workbook.iterfind("{*}sheets/{*}sheet")}
    attributes = {name.rpartition("}")[2]: value for name, value in sheets[sheet_name].items()}
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {item.get("Id"): item.get("Target", "") for item in relationships}[attributes["id"]]
    path = posixpath.normpath(posixpath.join("/xl", target.removeprefix("xl/"))).lstrip("/")
    return {name.lower(): name for name in archive.namelist()}[path.lower()]


def _check_extent(scan: SheetScan, sheet_name: str, origin: object) -> None:
    cell_count = scan.max_row * scan.max_column
    if cell_count > max(_MAX_SPARSE_CELLS, _MAX_CELLS_PER_VALUE * scan.value_count):
        raise TableError(
            f"Sheet {sheet_name!r} of {origin} has {scan.value_count:,} values but extends to cell "
            f"{format_cell_reference(scan.max_row, scan.max_column)}. Its {cell_count:,} cells exceed the "
            f"limit of {_MAX_SPARSE_CELLS:,} for a sparse sheet. Delete the values outside the table."
        )
    check_cell_count(cell_count, origin)


def _parse_count(text: str, default: int) -> int:
    return int(text) if text.isdecimal() else default


def check_ods_extent(archive: zipfile.ZipFile, origin: object) -> None:
    """Raise TableError if a sheet of an .ods file is too large to load. calamine loads them all on opening."""
    if "content.xml" not in archive.namelist():
        return
    scans: dict[str, SheetScan] = {}
    scan, last_row, last_column = SheetScan(), 0, 0

    def start_element(name: str, attributes: dict[str, str]) -> None:
        nonlocal scan, last_row, last_column
        if name == "table:table":
            scan = scans[attributes.get("table:name", "")] = SheetScan()
            last_row = 0
        elif name == "table:table-row":
            last_row, last_column = last_row + _parse_count(attributes.get("table:number-rows-repeated", ""), 1), 0
        elif name in ("table:table-cell", "table:covered-table-cell"):
            last_column += _parse_count(attributes.get("table:number-columns-repeated", ""), 1)
            if "office:value-type" in attributes:
                scan.value_count += 1
                scan.max_row, scan.max_column = last_row, max(scan.max_column, last_column)

    parser = expat.ParserCreate()
    parser.StartElementHandler = start_element
    with archive.open("content.xml") as stream:
        parser.ParseFile(stream)
    for sheet_name, sheet_scan in scans.items():
        _check_extent(sheet_scan, sheet_name, origin)
