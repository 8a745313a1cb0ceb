"""Mock public collections in their extracted layouts, loaded with the documented parameters."""

import gzip
import os
from pathlib import Path

import pytest

from fastcxr import load_dataset
from fastcxr.datasets.concatenation import concatenate_datasets
from fastcxr.exceptions import ParameterError, TableError


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "fastcxr")
    monkeypatch.chdir(tmp_path)


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def write_table(name, *lines):
    data = "\n".join(lines).encode()
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return name


def get_labels_and_patients(dataset):
    assert dataset.missing_rows() == []
    return dataset.role("label"), dataset.role("patient")


@pytest.mark.parametrize("root", [".", "COVID-19_Radiography_Dataset"])
def test_load_dataset_reads_covid_19_radiography(root):
    for label in ("COVID", "Viral Pneumonia"):
        directory = f"COVID-19_Radiography_Dataset/{label}"
        create_files(
            f"{directory}/images/{label}-1.png", f"{directory}/masks/{label}-1.png", f"{directory}.metadata.xlsx"
        )
    dataset = load_dataset(root)
    assert get_labels_and_patients(dataset) == (["COVID", "Viral Pneumonia"], None)
    assert dataset.resolve_file_column("mask") == [path.replace("images", "masks") for path in dataset.paths]


@pytest.mark.parametrize("root", [".", "chest_xray", "chest_xray/chest_xray"])
def test_load_dataset_reads_kermany(root):
    images = [
        "test/NORMAL/NORMAL2-IM-0007-0001.jpeg",
        "test/PNEUMONIA/person1_virus_6.jpeg",
        "train/NORMAL/IM-0007-0001-0002.jpeg",
        "train/PNEUMONIA/person1_bacteria_1.jpeg",
        "train/PNEUMONIA/person1_bacteria_2.jpeg",
    ]
    create_files(
        *(f"chest_xray/{prefix}{image}" for prefix in ("", "chest_xray/", "__MACOSX/chest_xray/") for image in images)
    )
    dataset = load_dataset(root)
    assert get_labels_and_patients(dataset) == (
        ["NORMAL", "PNEUMONIA", "NORMAL", "PNEUMONIA", "PNEUMONIA"],
        ["NORMAL2-IM-0007", "person1_virus", "IM-0007", "person1_bacteria", "person1_bacteria"],
    )
    assert dataset.table.columns["split"] == ["test"] * 2 + ["train"] * 3


def test_load_dataset_reads_rsna():
    create_files("stage_2_train_images/aa.dcm", "stage_2_train_images/bb.dcm", "stage_2_test_images/cc.dcm")
    rows = "patientId,x,y,width,height,Target", "aa,,,,,0", "bb,1.0,2.0,3.0,4.0,1", "bb,5.0,6.0,7.0,8.0,1"
    labels = write_table("stage_2_train_labels.csv", *rows)
    assert get_labels_and_patients(load_dataset(labels, path_column="patientId")) == (["0", "1"], ["aa", "bb"])
    assert load_dataset(".").rows.columns.tolist() == ["path", "split"]
    assert load_dataset("stage_2_train_images", join=labels, on="path=patientId").role("label") == ["0", "1"]


@pytest.mark.parametrize("directory", ["CheXpert-v1.0-small", "archive"])
def test_load_dataset_reads_chexpert(directory):
    images = [f"train/patient0000{p}/study{s}/view1_frontal.jpg" for p, s in ((1, 1), (1, 2), (2, 1))]
    create_files(*(f"{directory}/{image}" for image in images))
    views = ["Frontal,AP,1.0", "Frontal,PA,-1.0", "Lateral,,"]
    rows = [f"CheXpert-v1.0-small/{image},Male,68,{view}" for image, view in zip(images, views, strict=True)]
    manifest = write_table(f"{directory}/train.csv", "Path,Sex,Age,Frontal/Lateral,AP/PA,Edema", *rows)
    dataset = load_dataset(manifest, label_column="Edema", where="Frontal/Lateral == Frontal")
    assert get_labels_and_patients(dataset) == (["1.0", "-1.0"], ["patient00001"] * 2)


def test_load_dataset_reads_padchest():
    create_files("0/1_a.png", "0/2_b.png", "1/3_c.png", "1/4_d.png")
    manifest = write_table(
        "PADCHEST_chest_x_ray_images_labels_160K_01.02.19.csv.gz",
        ",ImageID,ImageDir,StudyID,PatientID,Projection,Labels",
        "0,1_a.png,0,1,839,PA,['normal']",
        "1,2_b.png,0,2,839,L,['normal']",
        "2,3_c.png,1,3,313,PA,\"['pulmonary fibrosis', ' pneumonia', '']\"",
        "3,4_d.png,1,4,313,PA,",
    )
    dataset = load_dataset(manifest, where="Projection in (PA, AP, AP_horizontal) and label != ''")
    assert get_labels_and_patients(dataset) == (["normal", "pulmonary fibrosis|pneumonia"], ["839", "313"])


def test_load_dataset_reads_vindr():
    create_files("train/aa.dicom", "train/bb.dicom")
    rows = ["aa,No finding,14,R1,", "bb,Nodule/Mass,8,R1,5", "aa,No finding,14,R2,", "bb,ILD,5,R2,7", "bb,ILD,5,R3,9"]
    manifest = write_table("train.csv", "image_id,class_name,class_id,rad_id,x_min", *rows)
    for dataset in (load_dataset(manifest), load_dataset("train", join=manifest)):
        assert get_labels_and_patients(dataset) == (["No finding", "Nodule/Mass|ILD"], None)


def test_load_dataset_reads_covidx():
    create_files("train/a.png", "train/COVID(13).png")
    manifest = write_table("train.txt", "5 a.png negative cohen", "COVID 13 COVID(13).png positive sirm")
    with pytest.raises(TableError, match=r"spaces.*columns='name1,path,name3,name4'"):
        load_dataset(manifest)
    dataset = load_dataset(manifest, columns="patient,path,label,source")
    assert get_labels_and_patients(dataset) == (["negative", "positive"], ["5", "COVID 13"])


def test_load_dataset_reads_mimic():
    images = [("d1", 10, 51), ("d2", 10, 51), ("d3", 10, 52), ("d4", 11, 53)]
    create_files(*(f"files/p1/p{subject}/s{study}/{image}.jpg" for image, subject, study in images))
    rows = [",".join(map(str, image)) for image in images]
    manifest = write_table(
        "metadata.csv.gz", "dicom_id,subject_id,study_id,ViewPosition", *(f"{row},PA" for row in rows)
    )
    labels = write_table("chexpert.csv.gz", "subject_id,study_id,Edema", "10,51,1.0", "10,52,", "11,53,0.0")
    split = write_table("split.csv.gz", "dicom_id,subject_id,study_id,split", *(f"{row},train" for row in rows))
    dataset = load_dataset(manifest, join=[labels, split], label_column="Edema")
    assert get_labels_and_patients(dataset) == (["1.0", "1.0", "", "0.0"], ["10", "10", "10", "11"])
    assert list(dataset.table.columns) == ["dicom_id", "subject_id", "study_id", "ViewPosition", "Edema", "split"]
    assert dataset.list_input_files() == [os.path.abspath(name) for name in (manifest, labels, split)]


@pytest.mark.parametrize(
    ("directories", "columns"),
    [
        (["images_001/images", "images_002/images"], {}),
        (["covid/p1", "covid/p2"], {"label": ["covid", "covid"], "patient": ["p1", "p2"]}),
        (["0", "1"], {"label": ["0", "1"]}),
        (["grade1", "grade2"], {"label": ["grade1", "grade2"]}),
        (["control", "test"], {"label": ["control", "test"]}),
        (["Set/v2/covid", "Set/v2/normal"], {"label": ["covid", "normal"]}),
        (["2020-03-01", "1.2.840.10008"], {}),
        (["covid/test", "normal/train"], {"split": ["test", "train"], "label": ["covid", "normal"]}),
        (["x/test_set/a", "x/training_set/b"], {"split": ["test", "training"], "label": ["a", "b"]}),
        (["figures", "train/covid"], {"split": ["", "train"], "label": ["", "covid"]}),
    ],
)
def test_load_dataset_labels_only_class_directories(directories, columns):
    create_files(*(f"{directory}/{n}.png" for n, directory in enumerate(directories)))
    assert load_dataset(".").rows.drop(columns="path").to_dict("list") == columns


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        (["CXR_png/a.png", "CXR_png/b.png"], ["masks/a_mask.png", ""]),
        (["a/1.png", "b/1.png"], ["a/1_mask.png", "b/1_mask.png"]),
        (["images/a/1.jpg", "images/b/1.jpg"], ["masks/a/1.png", "masks/b/1.png"]),
        (["p1/images/1.png", "p2/images/1.png"], ["p1/masks/1.png", "p2/masks/1.png"]),
    ],
)
def test_load_dataset_pairs_masks_with_images(images, masks):
    create_files(*images, *filter(None, masks))
    dataset = load_dataset(".")
    assert (dataset.names, dataset.table.columns["mask"]) == (images, masks)


def test_locate_files_distinguishes_images_from_masks():
    create_files("images/a.png", "masks/a.png", "masks/b.png", "images/c.png")
    dataset = load_dataset(write_table("m.csv", "path,mask", "a.png,a.png", "b.png,b.png", "c.png,c.png"))
    assert list(map(os.path.relpath, dataset.paths)) == [
        str(Path(p)) for p in ("images/a.png", "b.png", "images/c.png")
    ]
    assert dataset.resolve_file_column("mask") == list(map(os.path.abspath, ("masks/a.png", "masks/b.png", "c.png")))


def test_extract_patients_applies_pattern():
    assert load_dataset(["x/12_0.png", "x/7_1.png"], patient_pattern=r"(\d+)_").role("patient") == ["12", "7"]
    with pytest.raises(ParameterError, match=r"patient_pattern.*1 path: b\.png"):
        load_dataset(["12_0.png", "b.png"], patient_pattern=r"\d+")


def test_concatenate_datasets_keeps_roots_and_maps_columns(caplog):
    create_files("a/1.png", "a/m/1.png", "b/1.png", "b/m/1.png")
    first = load_dataset(write_table("a/m.csv", "path,label,patient,mask,sex", "1.png,x|y,1,m/1.png,F"))
    rows = "file,dx,mrn,Mask,Gender,label", "1.png,x;z,1,m/1.png,M,old"
    second = load_dataset(write_table("b/m.csv", *rows), label_column="dx", label_separator=";")
    combined = concatenate_datasets(first, second)
    assert combined.resolve_file_column("mask") == [os.path.abspath(f"{directory}/m/1.png") for directory in "ab"]
    assert combined.take([1]).resolve_file_column("mask") == second.resolve_file_column("mask")
    assert (*get_labels_and_patients(combined), combined.table.columns["sex"]) == (
        ["x|y", "x|z"],
        ["1", "1"],
        ["F", "M"],
    )
    assert combined.list_input_files() == first.list_input_files() + second.list_input_files()
    assert len(set(concatenate_datasets(first, second, distinct_patients=True).role("patient"))) == 2
    assert len(set(concatenate_datasets(first, load_dataset(["b/1.png"])).role("patient"))) == 2
    assert "shared patients cannot be ruled out" in caplog.text
