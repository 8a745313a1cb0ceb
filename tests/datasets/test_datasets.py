"""Manifests, filters, labels and directories, as `load_dataset` reads them."""

import gzip
import hashlib

import numpy as np
import pytest
from sample_data import COVID_AND_NORMAL, COVID_AND_PNEUMONIA, FOUR_CLASSES, ONE_SOURCE, load_real_dataset

from fastcxr import load_dataset
from fastcxr.datasets.labels import encode_patients
from fastcxr.exceptions import InputError, TableError
from fastcxr.tables import table
from fastcxr.tasks.selection import create_task

MANIFEST_TEXT = "path,label,patient,age\na.png,None,007,61\nsub/b.png,NA,7,8.5\nsub/c é.png,NA,7,\n"


def get_class_labels(dataset, positive=None):
    encoder, classes = create_task(positive).encoder.encode(dataset)
    return np.array(encoder.names)[classes], encoder.positive


@pytest.fixture
def load_manifest(tmp_path, caplog):
    caplog.set_level("INFO", "fastcxr")
    (tmp_path / "sub").mkdir()
    for name in ("a.png", "sub/b.png", "sub/c é.png"):
        (tmp_path / name).touch()

    def load_manifest(text=MANIFEST_TEXT, name="manifest.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_dataset(tmp_path / name, **options)

    return load_manifest


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MANIFEST_TEXT.replace("\n", "\r\n"),
        MANIFEST_TEXT.replace("\n", "\r"),
        MANIFEST_TEXT.replace(",", ";").replace("8.5", "8,5"),
        "sep=;\n" + MANIFEST_TEXT.replace(",", ";"),
        MANIFEST_TEXT.replace(",", "\t"),
        MANIFEST_TEXT.replace(",", " , "),
        MANIFEST_TEXT.replace("\n", ",\n"),
        MANIFEST_TEXT.replace("\n", "\n\n,,,\n"),
        "Images,,,\nExported today, by hand\n\n" + MANIFEST_TEXT,
        MANIFEST_TEXT.replace("path,label,patient,age", "PATH,Label,Patient_ID,Age"),
        MANIFEST_TEXT.replace("sub/", "sub\\"),
        MANIFEST_TEXT.replace("sub/", "").replace(".png", ""),
        MANIFEST_TEXT.replace("b.png", "B.PNG").replace("é", "e\u0301"),
        MANIFEST_TEXT.replace("NA,7,\n", "na,7\n"),
    ],
)
def test_load_dataset_accepts_manifest_variants(load_manifest, tmp_path, text):
    dataset = load_manifest(text)
    assert dataset.paths == [str(tmp_path / name) for name in ("a.png", "sub/b.png", "sub/c é.png")]
    assert get_class_labels(dataset)[0].tolist() == ["None", "NA", "NA"]
    assert encode_patients(dataset).tolist() == [0, 1, 1]
    assert len(load_manifest(text, where="age < 9")) == 1


def test_load_dataset_reads_encodings_and_gzip(load_manifest):
    with pytest.raises(TableError, match="encoding='cp1252'"):
        load_manifest(MANIFEST_TEXT.encode("cp1252"))
    assert load_manifest(MANIFEST_TEXT.encode("cp1252"), encoding="cp1252").names == load_manifest().names
    compressed = load_manifest(gzip.compress(MANIFEST_TEXT.encode()), "manifest.csv.gz")
    assert compressed.names == load_manifest().names
    assert compressed.sha256 == hashlib.sha256(MANIFEST_TEXT.encode()).hexdigest()


@pytest.mark.parametrize(
    ("text", "options", "pattern"),
    [
        ("", {}, "is empty"),
        ("path,label\n", {}, "No images"),
        ("scan,label\na.png,x\n", {}, "columns are: scan, label.*`path_column`"),
        (MANIFEST_TEXT, {"label_column": "dx"}, "no column 'dx'. The columns are: path, label, patient, age"),
        ("path,label,label\na.png,x,y\n", {}, "duplicate.*'label'"),
        ("path,label\na.png,x,y\n", {}, "line 2.*3 values"),
        ('path,label\na.png,"x\nb.png,y\n', {}, "line 2.*quotation mark"),
        (MANIFEST_TEXT, {"where": "sex == F"}, "no column 'sex'"),
        (MANIFEST_TEXT, {"where": "label == x"}, "'label == x'.*3 rows"),
        (MANIFEST_TEXT, {"where": "label > 3"}, "'None'.*'label'.*line 2"),
        (MANIFEST_TEXT.replace("61", '"1,234"'), {"where": "age > 3"}, "'1,234'.*'age'"),
        (MANIFEST_TEXT, {"where": "(age > 3"}, "expected '\\)'"),
        (MANIFEST_TEXT, {"where": "__import__('os')"}, "Invalid filter.*__import__"),
        (MANIFEST_TEXT, {"where": "label == 'x"}, "quotation mark"),
    ],
)
def test_load_dataset_rejects_invalid_manifest_or_filter(load_manifest, text, options, pattern):
    with pytest.raises(InputError, match=pattern):
        load_manifest(text, **options)


def test_load_dataset_enforces_size_limits(load_manifest, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 2)
    with pytest.raises(TableError, match="limit of 2 rows"):
        load_manifest()
    monkeypatch.setattr(table, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(TableError, match="limit of 1,000 bytes"):
        load_manifest(gzip.compress(b"path\n" + b"a" * 5000), "manifest.csv.gz")


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("patient == 7", [1, 2]),
        ("patient=007", [0]),
        ("label != na", [0]),
        ("age >= 8.5", [0, 1]),
        ("age == ''", [2]),
        ("label == None or label == NA and age > 1", [0, 1]),
        ("(label == None or label == NA) and not age > 9", [1, 2]),
        ("path in (a.png, sub/c é.png)", [0, 2]),
        ("path not in ['a.png']", [1, 2]),
        ("PATH contains SUB", [1, 2]),
        (["label == NA", "age > 1"], [1]),
    ],
)
def test_apply_filters_selects_expected_rows(load_manifest, where, rows):
    assert load_manifest(where=where).names == load_manifest().take(rows).names


def test_apply_filters_logs_counts_and_unmatched_values(load_manifest, caplog):
    load_manifest(where="label in (NA, Nome)")
    assert "removed 1 row and kept 2" in caplog.text
    assert "label: 'Nome'" in caplog.text


def test_apply_filters_resolves_role_names(load_manifest):
    dataset = load_manifest(
        MANIFEST_TEXT.replace("path,label", "scan,dx"), path_column="Scan", label_column="dx", where="label == NA"
    )
    assert dataset.role("label") == ["NA", "NA"]


def test_locate_files_rejects_ambiguous_name(load_manifest, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "b.png").touch()
    with pytest.raises(InputError, match=r"'b\.png'.*other.*sub"):
        load_manifest("path\nb.png\n")


def test_load_dataset_logs_missing_unlisted_and_duplicate_files(load_manifest, caplog):
    text = "path\nsub/b.png\nsub/b.png\nsub/missing.png\n"
    assert load_manifest(text).missing_rows() == [2]
    assert "Found 1 image" in caplog.text
    assert "duplicate rows for 1 file" in caplog.text
    assert len(load_manifest(text, skip_missing=True)) == 2
    assert "1 row without a file: sub/missing.png (line 4)" in caplog.text


def test_encode_selects_positive_among_multiple_findings(load_manifest):
    dataset = load_manifest("path,label\na,Effusion|Pneumonia\nb,No Finding\nc,Pneumonia\nd,Effusion\n")
    labels, positive = get_class_labels(dataset, "pneumonia")
    assert (labels.tolist(), positive) == (["Pneumonia", "other", "Pneumonia", "other"], "Pneumonia")
    with pytest.raises(InputError, match="positive"):
        get_class_labels(dataset)
    with pytest.raises(InputError, match="Effusion, No Finding, Pneumonia"):
        get_class_labels(dataset, "covid")


def test_encode_rejects_positive_label_in_unsplit_list(load_manifest):
    text = 'path,label\na,"COVID-19, ARDS"\nb,COVID-19\nc,SARS\n'
    with pytest.raises(InputError, match="label_separator=','"):
        get_class_labels(load_manifest(text), "COVID-19")
    assert get_class_labels(load_manifest(text, label_separator=","), "COVID-19")[0].tolist() == [
        "COVID-19",
        "COVID-19",
        "SARS",
    ]


def test_encode_rejects_missing_labels_and_patients(load_manifest):
    dataset = load_manifest("path,label,patient\na,x,1\nb,,2\nc,y,\n")
    with pytest.raises(InputError, match=r"b \(line 3\)"):
        get_class_labels(dataset, "x")
    with pytest.raises(InputError, match=r"patient.*c \(line 4\)"):
        encode_patients(dataset)


def test_load_dataset_sorts_labels_and_filters_directory(tmp_path, caplog):
    caplog.set_level("INFO", "fastcxr")
    images = ["covid/deep/IM0001", "covid/z.PNG", "normal/a.jpg"]
    ignored_names = ["covid/._z.PNG", ".DS_Store", "__MACOSX/covid/z.PNG", "normal/Thumbs.db", "DICOMDIR"]
    for name in images + ignored_names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(128) + b"DICM")
    (tmp_path / "README.txt").write_text("Notes")
    (tmp_path / "covid" / "loop").symlink_to(tmp_path)
    dataset = load_dataset(tmp_path)
    assert dataset.rows.to_dict("list") == {"path": images, "label": ["covid", "covid", "normal"]}
    assert "Skipped 6 entries" in caplog.text
    assert encode_patients(dataset).tolist() == [0, 1, 2]
    assert "no patient column" in caplog.text


def test_load_dataset_separates_splits_from_classes(tmp_path):
    for name in ("train/covid", "test/covid"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.png").touch()
    assert load_dataset(tmp_path).rows[["split", "label"]].to_numpy().tolist() == [
        ["test", "covid"],
        ["train", "covid"],
    ]


@pytest.mark.real_data
def test_apply_filters_selects_benchmark_tasks():
    tasks = (COVID_AND_NORMAL, COVID_AND_PNEUMONIA, ONE_SOURCE, FOUR_CLASSES)
    assert [len(load_real_dataset(where)) for where in tasks] == [596, 590, 401, 1189]
