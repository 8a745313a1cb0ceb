"""A directory of DICOM files with labels in a separate table, and the commands that read them."""

import io
import re
import shutil
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from dicom_files import make_radiograph, save_dicom
from sample_data import DATA_DIRECTORY

from fastcxr import draw_phantom, load_dataset, open_features
from fastcxr.cli import inputs
from fastcxr.cli.manifest import manifest
from fastcxr.datasets.concatenation import concatenate_datasets
from fastcxr.datasets.labels import encode_patients
from fastcxr.exceptions import InputError
from fastcxr.io.dicom import tags

IDENTIFIERS = ("90817", "ACC55", "Identifying", "Doe")


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "fastcxr")
    monkeypatch.chdir(tmp_path)


def write_dicom(name, patient, visit=0, size=8, **tag_overrides):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    default_tags = {
        "PatientID": f"0090817{patient:02}",
        "AccessionNumber": f"ACC55{patient:02}{visit}",
        "StudyID": str(visit + 1),
        "StudyDate": f"2020030{visit + 1}",
        "ViewPosition": ("PA", "AP")[visit % 2],
        "PatientAge": f"0{40 + patient}Y",
        "PatientSex": "MF"[patient // 2 % 2],
        "Manufacturer": "Maker",
    }
    pixels = np.zeros((8, 8), np.uint8) if size == 8 else draw_phantom(patient, visit, float(patient % 2), size)
    return save_dicom(make_radiograph(pixels, 8, **default_tags | tag_overrides), name)


def write_export(directory="export", patients=(0, 1), size=8):
    for index, patient in enumerate(patients):
        for visit in range(2):
            write_dicom(f"{directory}/IM{index:02}{visit}", patient, visit, size)
    return directory


def write_table(*lines, name="labels.csv"):
    Path(name).write_text("\n".join(lines))
    return name


def assert_no_identifiers(*outputs):
    assert [identifier for identifier in IDENTIFIERS for output in outputs if identifier in str(output)] == []


def test_load_dataset_reads_tags_and_pseudonymizes_ids(caplog):
    dataset = load_dataset(write_export())
    assert dataset.rows.iloc[3].to_dict() == {
        "path": "IM011",
        "patient": "hidden-patient-2",
        "accession": "hidden-accession-4",
        "study": "hidden-study-2",
        "study_date": "2020-03-02",
        "view": "AP",
        "age": "41",
        "sex": "M",
        "maker": "Maker",
    }
    assert encode_patients(dataset).tolist() == [0, 0, 1, 1]
    filters = ["patient in (009081701, 90817) and study_date > 2020-03-01", "AccessionNumber == acc55011"]
    filtered = load_dataset("export", where=filters)
    assert filtered.names == ["IM011"]
    assert filtered.filters == ("patient in (...) and study_date > 2020-03-01", "AccessionNumber == ...")
    assert len(load_dataset("export", where="patient != hidden-patient-1")) == 2
    assert_no_identifiers(dataset, filtered, caplog.text)
    assert load_dataset("export", keep_ids=True).role("patient")[0] == dataset.resolve_patient_ids()[0] == "009081700"
    assert list(load_dataset("export", tags=False).table.columns) == ["path"]


def test_add_tag_columns_keeps_manifest_columns():
    write_export()
    dataset = load_dataset(write_table("path,Patient Age", "IM000,1", "IM001,2", "missing.dcm,3"))
    assert encode_patients(dataset).tolist() == [0, 0, 1]
    assert "age" not in dataset.table.columns
    assert load_dataset(write_table("path,subject", "IM000,a", "IM001,b")).role("patient") == ["a", "b"]


def test_load_dataset_handles_missing_and_nonstandard_tags(caplog):
    write_dicom("a.png", 0, PatientAge="006M", SpecificCharacterSet="ISO_IR 100", Manufacturer="Röntgen")
    write_dicom("b", 1, PatientID="", StudyInstanceUID="1.2", PatientAge="", PatientBirthDate="19700302")
    write_dicom("c", 2, PatientID="", StudyInstanceUID="1.2", ViewPosition="", PatientPosition="AP")
    Path("d.dcm").write_bytes(bytes(128) + b"DICM" + b"\xff" * 9)
    dataset = load_dataset(".")
    assert dataset.rows[["age", "maker", "view"]].to_dict("list") == {
        "age": ["0.5", "49", "42", ""],
        "maker": ["Röntgen", "Maker", "Maker", ""],
        "view": ["PA", "PA", "AP", ""],
    }
    assert encode_patients(dataset).tolist() == [0, 1, 1, 2]
    assert "PatientID is missing in 3 files" in caplog.text


def test_read_tags_stops_before_pixel_data(monkeypatch):
    class PositionRecordingFile(io.FileIO):
        def close(self):
            final_offsets.append(self.tell())
            super().close()

    final_offsets = []
    monkeypatch.setattr("fastcxr.io.filesystem.open", PositionRecordingFile, raising=False)
    path = write_dicom("a.dcm", 1, size=128)
    assert tags.read_tags([path])["age"] == ["41"]
    assert 0 < final_offsets[0] < Path(path).stat().st_size - 128**2


def test_load_dataset_does_not_label_by_patient_directory(caplog):
    for patient in range(2):
        write_dicom(f"export/Doe_0090817{patient:02}/IM1", patient)
        write_dicom(f"classes/{('normal', 'covid')[patient]}/IM1", patient)
    assert load_dataset("export").role("label") is None
    assert "paths contain patient IDs" in caplog.text
    assert load_dataset("classes").role("label") == ["covid", "normal"]
    joined = load_dataset("classes", join=write_table("MRN,Diagnosis", "009081700,a", "009081701,b"))
    assert joined.role("label") == ["b", "a"]


@pytest.mark.parametrize(
    ("lines", "on", "labels"),
    [
        (["Accession No.;Label", "acc55001;a", "ACC55010;b", "ACC55010;b", "X;c", "X;d", ";e"], (), ["", "a", "b", ""]),
        (["MRN,label", "9081701,b", "9081700.0,a"], (), ["a", "a", "b", "b"]),
        (["MRN,date,label", "9081701,20200301,a", "9081701,2020-03-02,b"], (), ["", "", "a", "b"]),
        (["MRN;date;label", "9081701;01.03.2020;a", "9;14.03.2020;b"], (), ["", "", "a", ""]),
        (["MRN;date;label", "9081701;2 Mar 2020;a", "9081700;2020/03/01 23:10;b"], (), ["b", "", "", "a"]),
        (["Who,Visit,label", "009081700,2,a"], "patient=Who, study=Visit", ["", "a", "", ""]),
        (["File name,label", "D:\\export\\IM000,a", "im011.dcm,b"], "filename", ["a", "", "", "b"]),
    ],
)
def test_join_table_matches_keys(lines, on, labels, caplog):
    dataset = load_dataset(write_export(), join=write_table(*lines), on=on)
    assert dataset.role("label") == labels
    assert f"{sum(map(bool, labels))} of 4 rows matched" in caplog.text
    assert_no_identifiers(dataset, caplog.text)


@pytest.mark.parametrize(
    ("lines", "on", "pattern"),
    [
        (["MRN,label", "009081700,a", "009081700,b"], (), "1 key.*lines 2 and 3.*'label'"),
        (["accession,label", "ACC55000,a", "ACC55000,b"], (), "1 key.*lines 2 and 3"),
        (["file,label", "IM000,0", "IM000,1"], (), "1 key.*lines 2 and 3"),
        (["study,label", "1,a"], (), "IM000 and IM010.*on='patient,study'"),
        (["accession,MRN,label", "X,009081700,a"], (), "labels.csv matches on 'accession'"),
        (["MRN,date,label", "9081701,02/03/2020,a"], (), "'02/03/2020'.*ambiguous"),
        (["MRN,date,label", "9081701,43891,a"], (), "'date'.*'43891'"),
        (["MRN,label"], (), "no rows"),
        (["who,label", "1,a"], (), "`on=.*who, label"),
        (["who,label", "1,a"], "who", "the input.*no column 'who'"),
        (["who,label", "1,a"], ["a", "b"], "1 table to join and 2 keys"),
    ],
)
def test_join_table_rejects_invalid_join(lines, on, pattern):
    with pytest.raises(InputError, match=pattern) as exception_info:
        load_dataset(write_export(), join=write_table(*lines), on=on)
    assert_no_identifiers(exception_info.value)


def test_join_table_requires_label_column_on_conflict():
    left = pd.DataFrame({"path": ["a", "b"], "patient": ["007", "7"], "label": ["x", "y"]})
    right = pd.DataFrame({"patient": [7], "label": ["z"]})
    with pytest.raises(InputError, match="label_column='DataFrame_label'"):
        load_dataset(left, join=right)
    assert load_dataset(left, join=right, label_column="DataFrame_label").role("label") == ["", "z"]


@pytest.mark.slow
def test_extract_and_train_write_no_identifiers(run):
    write_export(patients=range(12), size=96)
    rows = [f"ACC55{p:02}{v},90817{p:02},90817{p:02},Doe {p},{'ab'[p % 2]}" for p in range(12) for v in range(2)]
    options = "--join", write_table("Accession,MRN,Nr,Patient Name,label", *rows), "--where", "patient != 009081711"
    results = [
        run("extract", "export", *options, "-o", "s.zarr", "-j", 1),
        run("train", "export", "--recipe", "hog-dcv", *options, "-o", "m"),
    ]
    store = open_features("s.zarr")
    assert store.rows.patient.nunique() == 11
    assert_no_identifiers(store.rows.to_csv(), store.description, *(result.output for result in results))
    assert b"90817" not in Path("m").read_bytes()


def test_concatenate_datasets_matches_patients_across_source_types(run):
    first, second = write_export("a", (0, 1), 96), load_dataset(write_export("b", (2, 1)))
    run("extract", first, "-o", "s.zarr", "-j", 1)
    CliRunner().invoke(manifest, [first, "-o", "m.csv"], catch_exceptions=False)
    named_manifest = write_table("path,patient", "a/IM000,x", "a/IM001,x", "a/IM010,y", "a/IM011,y")
    for source in (first, "s.zarr", "m.csv", named_manifest):
        combined = concatenate_datasets(load_dataset(source), second)
        assert encode_patients(combined).tolist() == [0, 0, 1, 1, 2, 2, 1, 1]
        assert_no_identifiers(combined)
    assert load_dataset("s.zarr", join=write_table("MRN,label", "009081701,x")).role("label") == ["", "", "x", "x"]

    shutil.rmtree(first)
    stored = load_dataset("s.zarr")
    assert encode_patients(stored).tolist() == [0, 0, 1, 1]
    assert encode_patients(concatenate_datasets(stored, second, distinct_patients=True)).max() == 3
    with pytest.raises(InputError, match="distinct_patients"):
        concatenate_datasets(stored, second)
    with pytest.raises(InputError, match=r"'patient'.*pseudonymised"):
        load_dataset("s.zarr", where="patient != 009081701")


def test_write_manifest_round_trips():
    for name in ("data/images/a.png", "data/images/-b.png", "data/masks/a.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    lines = "scan,dx,label,mrn,mask,was", "a,+ve; x,old,1,a.png,a.png", "-b,-ve,old,2,,q.png", "missing,x,,3,,"
    source = write_table(*lines, name="data/in.csv")
    options = [source, "--path-column", "scan", "--label-column", "dx", "--label-separator", ";"]
    for output in ("out/deep/m.csv", "data/images/m.csv"):
        result = CliRunner().invoke(manifest, [*options, "-o", output], catch_exceptions=False)
        assert re.search(r"3 rows.*3 patients.*\b1\b", result.output)
        reloaded = load_dataset(output)
        files = [Path(file).resolve() for file in (*reloaded.paths[:2], reloaded.resolve_file_column("mask")[0])]
        assert files == [Path("data", name).resolve() for name in ("images/a.png", "images/-b.png", "masks/a.png")]
        assert reloaded.rows.drop(columns=["path", "mask"]).to_dict("list") == {
            "label": ["+ve|x", "-ve", "x"],
            "patient": ["1", "2", "3"],
            "original_label": ["old", "old", ""],
            "was": ["a.png", "q.png", ""],
        }
    for output, pattern in {source: r"in\.csv", "s3://b/m.csv": "s3://", "m.xlsx": "CSV"}.items():
        with pytest.raises(InputError, match=pattern):
            CliRunner().invoke(manifest, [*options, "-o", output, "--overwrite"], catch_exceptions=False)
    assert Path(source).read_text() == "\n".join(lines)


def test_load_test_input_inherits_options_unless_overridden():
    test_sets = []

    @click.command()
    @inputs.test_dataset
    @inputs.dataset
    def run_command(load_input, load_test_input):
        test_sets.append(load_test_input(load_input))

    def load_test_dataset(*options):
        shared = ["--label-column", "dx", "--root", "a", "--where", "dx == never", "--join", "never.csv"]
        run_command.main(["train.csv", *shared, *options], standalone_mode=False)
        return test_sets.pop()

    write_export("b")
    assert load_test_dataset() is None
    assert load_test_dataset("--test", write_table("path,dx", "b/IM000,x")).role("label") == ["x"]
    column_options = "--test-path-column", "f", "--test-label-column", "y", "--test-patient-column", "who"
    test = load_test_dataset("--test", write_table("f,y,who", "IM000,x,1"), "--test-root", "b", *column_options)
    assert (test.paths, test.role("label"), test.role("patient")) == ([str(Path("b/IM000").absolute())], ["x"], ["1"])
    assert load_test_dataset("--test", "b", "--test-join", write_table("MRN,dx", "9081700,x")).role("label") == [
        "x",
        "x",
        "",
        "",
    ]
    with pytest.raises(InputError, match="--test-root"):
        load_test_dataset("--test-root", "b")


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "column", "count"), [("brixia_scores.csv", "S-Global", 138), ("cohen_severity.csv", "opacity_mean", 69)]
)
def test_join_table_matches_severity_tables(name, column, count):
    options = {"join": DATA_DIRECTORY / "metadata" / name, "on": "original_name=filename", "where": f"{column} != ''"}
    assert len(load_dataset(DATA_DIRECTORY / "cxr/manifest.csv", **options)) == count
