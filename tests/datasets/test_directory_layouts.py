"""Labels, patients and files in the layouts of public collections and exports."""

import json
import zipfile
from pathlib import Path

import pytest

from fastcxr import load_dataset
from fastcxr.exceptions import InputError


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "fastcxr")
    monkeypatch.chdir(tmp_path)


def write_files(contents):
    """Write text by path. A path may lead into a zip archive."""
    for name, text in contents.items():
        path, marker, member = name.partition(".zip/")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        if marker:
            with zipfile.ZipFile(f"{path}.zip", "a") as archive:
                archive.writestr(member, text)
        else:
            Path(path).write_text(text)


def load_columns(source=".", **options):
    return {name: values for name, values in load_dataset(source, **options).table.columns.items() if name != "path"}


@pytest.mark.parametrize(("last_content", "row_count"), [("2", 2), ("3", 4)])
def test_load_dataset_compares_content_of_repeated_tree(last_content, row_count):
    write_files({"a/1.bmp": "1", "b/2.bmp": "2", "more/a/1.bmp": "1", "more/b/2.bmp": last_content})
    assert load_columns() == {"label": ["a", "b"] * (row_count // 2)}


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["sub-01/ses-1/xray", "sub-S02/ses-pre/xray"], {"patient": ["sub-01", "sub-S02"]}),
        (["files/p10/p1001/s51", "files/p10/p1002/s52"], {"patient": ["p1001", "p1002"]}),
        (["DICOM/PA000001/ST000001", "DICOM/PA000002/ST000001"], {"patient": ["PA000001", "PA000002"]}),
        (["AR-1640/12-27-2011-NA-XR CHEST", "AR-1641/01-02-2012-NA-XR"], {"patient": ["AR-1640", "AR-1641"]}),
        (["001/baseline", "002/follow-up"], {"patient": ["001", "002"]}),
        (["pt 1/covid", "pt 2/normal"], {"label": ["covid", "normal"], "patient": ["pt 1", "pt 2"]}),
        (["covid/A001", "normal/A002"], {"label": ["covid", "normal"], "patient": ["A001", "A002"]}),
        (["0/1001", "1/1002"], {"label": ["0", "1"], "patient": ["1001", "1002"]}),
        (["visit_1", "visit_2"], {}),
        (["0a1b2c3d", "ffe0c1d2"], {}),
        (["00000.zip", "00001.zip"], {}),
        (["xrays-0.zip", "xrays-1.zip"], {}),
        (["nih-test-0000.zip", "nih-train-0000.zip"], {"split": ["test", "train"]}),
        (["covid-19.zip", "normal.zip"], {"label": ["covid-19", "normal"]}),
        (["class_000", "class_001"], {"label": ["class_000", "class_001"]}),
        (["acute", "sub-acute"], {"label": ["acute", "sub-acute"]}),
    ],
)
def test_load_dataset_never_labels_by_identifier(directories, expected):
    write_files({f"{directory}/{index}.png": "" for index, directory in enumerate(directories)})
    assert load_columns() == expected


@pytest.mark.parametrize("shard", ["{}.zip", "0000{}.zip", "shard-{}"])
def test_load_dataset_reads_webdataset_sidecars(shard):
    for index in range(4):
        key = f"{shard.format(index // 2)}/{index}"
        metadata = json.dumps({"patient_id": 10**20 + index // 2})
        write_files({f"{key}.input.jpg": "", f"{key}.cls": f"{index % 2}\n", f"{key}.json": metadata})
    assert load_columns() == {"label": list("0101"), "patient": [str(10**20 + index // 2) for index in range(4)]}


def test_load_dataset_rejects_corrupt_sidecar():
    write_files({"a.png": "", "a.json": '{"labels": ["x", "y"]}'})
    assert load_columns() == {"label": ["x|y"]}
    write_files({"b.png": "", "b.json": "{"})
    with pytest.raises(InputError, match=r"b\.json"):
        load_dataset(".")


@pytest.mark.parametrize("root", ["", "study/", "study.zip/study/"])
def test_load_dataset_reads_bids_participants(root):
    write_files({f"{root}sub-{name}/xray/sub-{name}_cr.png": "" for name in "abc"})
    write_files({f"{root}participants.tsv": "participant_id\tage\tgroup\nsub-b\tn/a\tcontrol\nsub-a\t40\tcovid\n"})
    expected = {"label": ["covid", "control", ""], "patient": ["sub-a", "sub-b", "sub-c"], "age": ["40", "", ""]}
    assert load_columns() == expected


@pytest.mark.parametrize("root", [None, "."])
@pytest.mark.parametrize("template", ["{0}", "{0}/{0}", "{0}.zip/{0}"])
def test_load_dataset_finds_chexpert_batches(template, root):
    batches = [template.format(f"CheXpert-v1.0 batch {index}") for index in (1, 2, 3)]
    images = [f"patient0000{index}/study1/view1_frontal.jpg" for index in (1, 2, 3)]
    paths = [f"{batches[0]}/valid/{images[0]}", f"{batches[1]}/{images[1]}", f"{batches[2]}/{images[2]}"]
    rows = [f"CheXpert-v1.0/{split}/{image}" for split, image in zip(["valid", "train", "train"], images, strict=True)]
    write_files(dict.fromkeys(paths, "") | {f"{batches[0]}/train.csv": "\n".join(["Path", *rows])})
    actual_paths = load_dataset(f"{batches[0]}/train.csv", root=root).paths
    assert list(map(Path, actual_paths)) == [Path(path).absolute() for path in paths]


def test_load_dataset_splits_cohen_hierarchy():
    rows = 'filename,finding\na.png,Pneumonia/Viral/COVID-19\nb.png,"COVID-19, ARDS"\nc.png,Nodule/Mass'
    write_files({"metadata.csv": rows})
    labels = load_dataset("metadata.csv", label_separator=",").role("label")
    assert labels == ["Pneumonia,Viral,COVID-19", "COVID-19, ARDS", "Nodule/Mass"]


def test_load_dataset_merges_readers():
    rows = "image_id,rad_id,Edema,No finding\na,R1,0,1\nb,R1,0,1\na,R2,1,0\nb,R2,0,1"
    write_files({"train/a.png": "", "train/b.png": "", "labels.csv": rows})
    for columns in (load_columns("labels.csv"), load_columns("train", join="labels.csv")):
        assert (columns["Edema"], columns["No finding"]) == (["1", "0"], ["0", "1"])


@pytest.mark.parametrize(("column", "value"), [("mask", "a_m"), ("lungs", "./a_m.png")])
def test_load_dataset_does_not_report_masks_as_unlisted(caplog, column, value):
    write_files({"a.png": "", "a_m.png": "", "b.png": "", "m.csv": f"path,{column}\na.png,{value}"})
    load_dataset("m.csv")
    assert "b.png" in caplog.text
    assert "a_m.png" not in caplog.text
