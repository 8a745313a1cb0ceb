"""Table file formats, name lists, and files that are not tables."""

import datetime
import gzip
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from repository_paths import FORMATS_DIRECTORY
from sample_data import DATA_DIRECTORY

from fastcxr import load_dataset
from fastcxr.datasets.filters import select_rows
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.exceptions import InputError, TableError
from fastcxr.tasks.selection import create_task

pytestmark = pytest.mark.compatibility

openpyxl = pytest.importorskip("openpyxl")

ROWS = [
    ["path", "label", "patient", "age", "date"],
    ["a.png", "covid", "007", 61, datetime.datetime(2020, 3, 1)],
    ["sub/b.png", "NA", 7, 8.5, datetime.datetime(2020, 3, 2, 14, 30)],
    ["sub/c d.png", "NA", 7, None, None],
]
EXPECTED = {
    "path": ["a.png", "sub/b.png", "sub/c d.png"],
    "label": ["covid", "NA", "NA"],
    "patient": ["007", "7", "7"],
    "age": ["61", "8.5", ""],
    "date": ["2020-03-01", "2020-03-02 14:30:00", ""],
}


@pytest.fixture(autouse=True)
def _create_image_files(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "fastcxr")
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    for name in EXPECTED["path"]:
        Path(name).touch()


def write_file(name, text):
    Path(name).write_text(text)
    return name


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return workbook


def test_read_workbook_matches_csv():
    workbook = build_workbook(
        Notes=[["Exported today"], ["file"]], Images=[["Our images"], [], *([None, *row] for row in ROWS)]
    )
    workbook["Images"].merge_cells("D5:D6")
    workbook.save("m.xlsx")
    dataset = load_dataset("m.xlsx")
    assert dataset.table.columns == EXPECTED
    assert dataset.table.lines == [4, 5, 6]


def test_read_workbook_keeps_error_value_in_label():
    build_workbook(Images=[["path", "label"], ["a.png", "#DIV/0!"]]).save("m.xlsx")
    assert load_dataset("m.xlsx").role("label") == ["#DIV/0!"]


def test_read_workbook_requires_sheet_name_if_ambiguous():
    build_workbook(Old=ROWS[:2], New=ROWS).save("m.xlsx")
    with pytest.raises(TableError, match=r"'Old', 'New'.*m\.xlsx#Old"):
        load_dataset("m.xlsx")
    dataset = load_dataset("m.xlsx#New")
    assert (len(dataset), dataset.list_input_files()) == (3, [str(Path("m.xlsx").absolute())])
    with pytest.raises(TableError, match=r"'x'.*Old, New"):
        load_dataset("m.xlsx#x")


def test_read_workbook_rejects_large_extent_before_allocation():
    workbook = build_workbook(Images=ROWS)
    workbook["Images"]["XFD1048576"] = "x"
    workbook.save("m.xlsx")
    with pytest.raises(TableError, match="XFD1048576"):
        load_dataset("m.xlsx")


def build_dataframe():
    return pd.DataFrame(ROWS[1:], columns=ROWS[0]).astype({"patient": str, "age": np.float32})


@pytest.mark.extras
def test_load_dataset_reads_dataframe_and_parquet():
    assert ensure_dataset(build_dataframe()).table.columns == EXPECTED
    assert ensure_dataset(build_dataframe().set_index("path")).missing_rows() == []
    assert ensure_dataset(build_dataframe().assign(path=lambda f: f.path.map(Path))).names == EXPECTED["path"]
    pytest.importorskip("pyarrow")
    build_dataframe().assign(label=[["a", "b"], [], None], mrn=pd.array([2**60 + 1, None, 3])).to_parquet("m.parquet")
    columns = load_dataset("m.parquet").table.columns
    assert columns == EXPECTED | {"label": ["a|b", "No Finding", ""], "mrn": [str(2**60 + 1), "", "3"]}


def test_ensure_dataset_accepts_path_iterables(tmp_path):
    paths = [str(tmp_path / name) for name in EXPECTED["path"]]
    for source in (EXPECTED["path"], map(Path, paths), np.array(paths), pd.Series(paths)):
        assert ensure_dataset(source).paths == paths
    assert load_dataset(["b.png"], root="sub").paths == paths[1:2]
    with pytest.raises(InputError, match="ndarray"):
        ensure_dataset(np.zeros((2, 8, 8)))


def test_load_dataset_identifies_unsupported_sources():
    with zipfile.ZipFile("images.zip", "w") as archive:
        archive.write("a.png")
    with tarfile.open("images.tar.gz", "w:gz") as archive:
        archive.add("a.png")
    build_workbook(Images=ROWS).save("m.xlsx")
    Path("cut.xlsx").write_bytes(Path("m.xlsx").read_bytes()[:2000])
    shutil.copy(FORMATS_DIRECTORY / "v1-knn.model", "x.model")
    for source, pattern in {
        "x.model": r"x\.model.*MODEL",
        "cut.xlsx": r"workbook cut\.xlsx",
    }.items():
        with pytest.raises(TableError, match=pattern):
            load_dataset(source)
    for archive in ("images.zip", "images.tar.gz"):
        with pytest.raises(TableError, match=f"{archive} is an archive"):
            load_dataset(["a.png"], join=archive)


@pytest.mark.parametrize("last", [4, 60])
@pytest.mark.parametrize("row", ["{0}.png,x,{1}", "{0},{1},x", "x,{1},{0}.png"])
def test_read_delimited_rejects_rows_between_unmatched_quotes(row, last):
    notes = {3: '"tube', last: 'at 5"'}
    rows = [row.format(f"image{n}", notes.get(n, "none")) for n in range(2, 120)]
    header = row.replace(".png", "").format("path", "notes").replace("x", "label")
    with pytest.raises(TableError, match=rf"line 3.*line {last}.*quotation mark"):
        load_dataset(write_file("m.csv", "\n".join([header, *rows])))


def test_read_delimited_accepts_multiline_value():
    text = 'path,label,notes\na.png,x,"fever\ncough, pain, and so on\n2, 3"\nsub/b.png,y,\n'
    assert load_dataset(write_file("m.csv", text)).table.lines == [2, 5]


@pytest.mark.parametrize(
    "value",
    [
        "['Effusion', ' Pneumonia', '']",
        '["Effusion","Pneumonia"]',
        "['Effusion' 'Pneumonia']",
        "['Effusion'\n 'Pneumonia']",
        "[np.str_('Effusion'), np.str_('Pneumonia')]",
        "array(['Effusion', 'Pneumonia'], dtype=object)",
        "('Effusion', 'Pneumonia', 'Effusion')",
        "{Effusion,Pneumonia}",
        "[Effusion, Pneumonia]",
        'c("Effusion", "Pneumonia")',
        "Effusion\nPneumonia",
    ],
)
def test_join_findings_parses_list_literals(value):
    values = [value, "[]", "Pneumonia (viral)", "(none)", '["Crohn\'s, late"]']
    pd.DataFrame({"path": list("abcde"), "label": values}).to_csv("m.csv")
    labels = load_dataset("m.csv").role("label")
    assert labels == ["Effusion|Pneumonia", "No Finding", "Pneumonia (viral)", "(none)", "Crohn's, late"]


def test_join_findings_keeps_binary_vectors():
    values = ["[0, 1, 0]", "[1. 0. 0.]", ""]
    assert load_dataset(build_dataframe().assign(label=values)).role("label") == values


def test_merge_image_rows_keeps_conflicting_rows_separate(caplog):
    rows = "a.png,Mass,1,10\nsub/b.png,normal,2,\na,Nodule,1,20\na.png,Mass,1,20\nsub/b.png,Mass,2,5\na.png,Mass,3,\n"
    dataset = load_dataset(write_file("m.csv", "path,label,patient,x\n" + rows))
    assert dataset.rows.to_numpy().tolist() == [
        ["a.png", "Mass|Nodule", "1", "10|20"],
        ["sub/b.png", "normal", "2", ""],
        ["sub/b.png", "Mass", "2", "5"],
        ["a.png", "Mass", "3", ""],
    ]
    assert "Merged 3 rows" in caplog.text
    assert "duplicate rows for 2 files" in caplog.text
    assert create_task("nodule").encoder.encode(dataset)[1].tolist() == [0, 1, 1, 1]


def test_load_dataset_reads_headerless_tables():
    assert load_dataset(write_file("list.txt", "c d.png\nb.png\n")).missing_rows() == []
    with pytest.raises(TableError, match=r"columns='path,name2'"):
        load_dataset(write_file("m.csv", "a.png,x\nb.png,y\n"))
    assert load_dataset("m.csv", columns="path,label").role("label") == ["x", "y"]
    assert load_dataset(write_file("m.txt", "path label\na.png x\n")).role("label") == ["x"]


@pytest.mark.parametrize(
    "text",
    [
        "b.png\nc d.png\nmissing.png\n",
        "\ufeffsub/B.PNG\r\n\r\n.\\sub\\c d.png\r\n",
        "b\nc d",
        "b.jpg\nc d.jpg",
        "/elsewhere/sub/b.png\n/elsewhere/sub/c d.png\n",
        "Image Index,note\nb.png,x\nc d.png,y\n",
    ],
)
def test_select_rows_matches_path_list(text):
    Path("the list.txt.gz").write_bytes(gzip.compress(text.encode()))
    dataset = load_dataset(build_dataframe(), where="path in @'the list.txt.gz' and label != x")
    assert dataset.names == EXPECTED["path"][1:]
    assert dataset.list_input_files() == [str(Path("the list.txt.gz").absolute())]
    unfiltered = load_dataset(build_dataframe())
    assert select_rows(unfiltered.table, f"path not in @{write_file('l.txt', text)}", unfiltered.roles).tolist() == [
        True,
        False,
        False,
    ]


def test_select_rows_matches_id_list_and_rejects_invalid_lists():
    assert load_dataset(build_dataframe(), where=f"patient in @{write_file('l.txt', '007')}").names == ["a.png"]
    patients = build_dataframe().assign(patient=["Patient 1", "Patient 2", "Patient 3"])
    assert load_dataset(patients, where=f"patient in @{write_file('l.txt', 'Patient 1')}").names == ["a.png"]
    assert load_dataset(["a.png", "a.jpg"], where=f"path in @{write_file('l.txt', 'a.png')}").names == ["a.png"]
    with pytest.raises(InputError, match=r"'a\.png'.*x/a\.png, y/a\.png"):
        load_dataset(["x/a.png", "y/a.png"], where="path in @l.txt")
    with pytest.raises(FileNotFoundError, match=r"missing\.txt"):
        load_dataset(build_dataframe(), where="path in @missing.txt")


def test_select_rows_orders_dates():
    assert load_dataset(build_dataframe(), where="date >= 2020-03-02").names == ["sub/b.png"]
    with pytest.raises(TableError, match=r"'03/01/2020'.*ambiguous.*YYYY-MM-DD"):
        load_dataset(build_dataframe().assign(date="03/01/2020"), where="date < 2020-03-02")


@pytest.mark.real_data
def test_select_rows_reproduces_official_nih_split():
    listed = load_dataset(
        DATA_DIRECTORY / "nih14/manifest.csv", where=f"path in @'{DATA_DIRECTORY}/metadata/test_list.txt.gz'"
    )
    assert listed.table.columns["split"] == ["test"] * 1194
