"""Conversion of typed values in workbooks, Parquet files and DataFrames to strings, and table size limits."""

import csv
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastcxr import load_dataset
from fastcxr.exceptions import TableError
from fastcxr.tables import table
from fastcxr.tables.readers import delimited

pytestmark = pytest.mark.compatibility

openpyxl = pytest.importorskip("openpyxl")


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_workbook(rows, merged_ranges=(), xml_replacements=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for merged_range in merged_ranges:
        workbook.active.merge_cells(merged_range)
    workbook.save("original.xlsx")
    with zipfile.ZipFile("original.xlsx") as source, zipfile.ZipFile("table.xlsx", "w") as target:
        for name in source.namelist():
            content = source.read(name).replace(b"<v></v>", b"<v />").replace(b"<v/>", b"<v />")
            for old, new in xml_replacements:
                content = content.replace(old, new)
            target.writestr(name, content)
    return "table.xlsx"


@pytest.mark.parametrize("result_xml", [b"<v />", b"", b"<v>0</v>"])
def test_read_workbook_rejects_uncached_formula(result_xml):
    path = write_workbook([["path", "Effusion"], ["a.png", "=1+0"]], xml_replacements=[(b"<v />", result_xml)])
    with pytest.raises(TableError, match="B2"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("xml_replacements", "expected"),
    [
        ([(b"<v />", b"<v>1</v>")], "1"),
        ([(b"<v />", b"<v>0</v>"), (b'fullCalcOnLoad="1"', b"")], "0"),
        ([(b'r="B2"', b'r="B2" t="str"')], ""),
    ],
)
def test_read_workbook_reads_cached_formula(xml_replacements, expected):
    path = write_workbook([["path", "Effusion"], ["a.png", "=1+0"]], xml_replacements=xml_replacements)
    assert load_dataset(path).table.columns["Effusion"] == [expected]


def test_read_workbook_ignores_formula_in_title():
    assert load_dataset(write_workbook([["=TODAY()"], ["path", "label"], ["a.png", "x"]])).role("label") == ["x"]


def test_read_workbook_fills_merged_ranges():
    rows = [[], [None, "Image"], [None, "path", "Edema", "Mass"], [None, "a.png", 1], [None, "b.png"]]
    dataset = load_dataset(write_workbook(rows, ["B2:D2", "C4:D5"]))
    assert dataset.table.columns == {"path": ["a.png", "b.png"], "Edema": ["1", "1"], "Mass": ["1", "1"]}
    assert dataset.table.lines == [4, 5]


@pytest.mark.parametrize("error_value", ["#N/A", "#REF!", "#NAME?"])
def test_load_dataset_reads_error_values_as_missing(error_value):
    rows = [["path", "patient", "age", "Mass"], ["a.png", 1, 61, 1], ["b.png", *[error_value] * 3]]
    pd.DataFrame(rows).to_csv("table.csv", header=False, index=False)
    for source in (write_workbook(rows), "table.csv", pd.DataFrame(rows[1:], columns=rows[0])):
        assert load_dataset(source).rows.iloc[1].tolist() == ["b.png", "", "", error_value]


@pytest.mark.parametrize("cell_xml", [b'<c r="CP1048576"', b'<c s="0" r="CP1048576"', b"<c r='XFD5000'"])
def test_read_workbook_rejects_sparse_sheet(cell_xml):
    path = write_workbook([["path", "label"], ["a.png", "x"]], xml_replacements=[(b'<c r="B2"', cell_xml)])
    with pytest.raises(TableError):
        load_dataset(path)


def write_ods(empty_row_count):
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    padding = '<table:table-cell table:number-columns-repeated="90"/>'
    rows = (
        f"<table:table-row>{padding}{cell('path')}</table:table-row>"
        f'<table:table-row table:number-rows-repeated="{empty_row_count}">{padding}</table:table-row>'
        f"<table:table-row>{padding}{cell('a.png')}</table:table-row>"
        f'<table:table-row table:number-rows-repeated="40000">{padding}</table:table-row>'
    )
    body = f'<office:body><office:spreadsheet><table:table table:name="s">{rows}</table:table></office:spreadsheet>'
    with zipfile.ZipFile("table.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml", f"<office:document-content {namespaces}>{body}</office:body></office:document-content>"
        )
    return "table.ods"


def test_read_workbook_rejects_sparse_ods_sheet():
    assert load_dataset(write_ods(2)).table.lines == [4]
    with pytest.raises(TableError):
        load_dataset(write_ods(1_000_000))


def test_read_workbook_rejects_ids_truncated_by_excel():
    with pytest.raises(TableError):
        load_dataset(write_workbook([["path", "mrn"], ["a.png", 1234567890123450], ["b.png", 1234567890123450]]))


@pytest.mark.extras
def test_read_parquet_formats_binary_and_decimal():
    pa = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    columns = {
        "path": pa.array([b"a.png", b"b.png"]),
        "patient": pa.array([Decimal(10**27 + 1), Decimal(1000)], pa.decimal128(38, 10)),
        "score": pa.array([Decimal(0), Decimal("0.50")], pa.decimal128(38, 10)),
        "study": pa.array([b"\xff\x01", b"\xff\x02"], pa.binary(2)),
    }
    parquet.write_table(pa.table(columns), "table.parquet")
    assert load_dataset("table.parquet").rows.to_numpy().tolist() == [
        ["a.png", str(10**27 + 1), "0", "ff01"],
        ["b.png", "1000", "0.5", "ff02"],
    ]


def test_load_dataset_formats_long_ids_without_exponent():
    ids = [1234567890123456, 1234567890123457, 2 * 10**17]
    rows = [[f"{row}.png", float(patient)] for row, patient in enumerate(ids)]
    for source in (write_workbook([["path", "patient"], *rows]), pd.DataFrame(rows, columns=["path", "patient"])):
        assert load_dataset(source).role("patient") == list(map(str, ids))


def test_load_dataset_rejects_ids_merged_by_rounding():
    frame = pd.DataFrame({"path": ["a.png", "b.png"]})
    Path("table.csv").write_text("path,patient\na.png,1.23457E+15\n")
    for source in (
        write_workbook([["path", "mrn"], ["a.png", 10**17 + 1], ["b.png", 10**17 + 2]]),
        frame.assign(patient=np.array([2**60, 2**60 + 1], np.float64)),
        frame.assign(accession=np.array([2**24, 2**24 + 1], np.float32)),
        "table.csv",
    ):
        with pytest.raises(TableError):
            load_dataset(source)


def test_read_delimited_checks_limits_before_collecting_rows(monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 30)
    monkeypatch.setattr(table, "MAX_CELLS", 100)
    assert len(delimited.read_delimited("path,x\n" + 'a.png,"1\n2"\n\n' * 30, ["path"], (), "table")) == 30
    monkeypatch.delattr(delimited, "build_table")
    for text in ("path,x\r" + "a.png,1\r" * 31, "path,a,b,c,d,e,f,g,h\n" + "a\n" * 30):
        with pytest.raises(TableError):
            delimited.read_delimited(text, ["path"], (), "table")


def test_load_dataset_normalizes_wide_header_in_linear_time(monkeypatch):
    column_count, normalized_names = 1000, []
    normalize_name = table.normalize_name
    monkeypatch.setattr(table, "normalize_name", lambda name: normalized_names.append(name) or normalize_name(name))
    monkeypatch.setattr(delimited, "_HEADER_SEARCH_CHARACTERS", 100)
    for prefix in "ab":
        header = ",".join(f"{prefix}{index}" for index in range(column_count))
        Path(f"{prefix}.csv").write_text(f"{header},path\n{'1,' * column_count}a.png\n")
    assert len(load_dataset("a.csv", join="b.csv").table.columns) == 2 * column_count + 1
    assert len(normalized_names) < 100 * column_count


@pytest.mark.slow
def test_read_delimited_reads_long_field():
    field_size_limit, value = csv.field_size_limit(), "12 3 " * 40_000 + "4"
    Path("table.csv").write_text(f"path,runs\na.png,{value}\n")
    assert load_dataset("table.csv").table.columns["runs"] == [value]
    assert csv.field_size_limit() == field_size_limit


def test_load_dataset_applies_encoding_to_list():
    Path("table.csv").write_text("path\né.png\nb.png\n", encoding="cp1252")
    Path("list.txt").write_text("é.png\n", encoding="cp1252")
    assert load_dataset("table.csv", encoding="cp1252", where="path in @list.txt").names == ["é.png"]
