"""A store's features are reused only if they are those of the current image file and masks."""

import os
from pathlib import Path

import nrrd
import numpy as np
import pandas as pd
import pytest
from dicom_files import make_radiograph, save_dicom
from numpy.testing import assert_allclose
from PIL import Image

import fastcxr

IMAGES = [fastcxr.draw_phantom(patient, size=128) for patient in range(3)]
MASKS = [np.pad(np.ones((40, 20 + 10 * index), np.uint8), ((40, 48), (30, 78 - 10 * index))) for index in range(4)]
PYRADIOMICS_PARAMETERS = {"imageType": {"Original": {}}, "featureClass": {"firstorder": ["Mean"], "shape2D": None}}


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table():
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(f"{index}.png")
    for index, mask in enumerate(MASKS):
        Image.fromarray(mask).save(f"mask{index}.png")
    return pd.DataFrame({"path": ["0.png", "1.png", "2.png"], "mask": ["mask0.png", "mask1.png", "mask2.png"]})


def advance_modification_time(path):
    os.utime(path, ns=(0, os.stat(path).st_mtime_ns + 10**9))


def extract_table(table, extractor=None):
    table.to_csv("table.csv", index=False)
    extractor = extractor or fastcxr.Radiomics(mask_column="mask", size=64)
    return fastcxr.extract("table.csv", "store", extractor, n_jobs=1).store.features[:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extractor", "tags"),
    [
        (fastcxr.Radiomics(mask_column="mask", bin_width=10), {"RescaleSlope": 2, "RescaleIntercept": 0}),
        (fastcxr.Radiomics(mask_column="mask", shape_unit="mm"), {"PixelSpacing": [0.2, 0.2]}),
        (fastcxr.PyRadiomics(PYRADIOMICS_PARAMETERS, mask_column="mask", dimensions=2), {"PixelSpacing": [0.2, 0.2]}),
        (fastcxr.AnatomyFeatures(millimetres=True), {"PixelSpacing": [0.2, 0.2]}),
    ],
)
def test_extract_recomputes_row_after_header_change(table, extractor, tags):
    table, stored_features = table[:1].assign(path="0.dcm"), []
    for changed_tags in ({}, tags):
        header = {"PixelSpacing": [0.5, 0.5]} | changed_tags
        save_dicom(make_radiograph(IMAGES[0], 8, ImagerPixelSpacing=header["PixelSpacing"], **header), "0.dcm")
        advance_modification_time("0.dcm")
        stored_features.append(extract_table(table, extractor))

    assert not np.allclose(*stored_features)
    assert_allclose(stored_features[1], extractor.fit_transform(table), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["mhd", "nhdr"])
def test_extract_recomputes_row_after_detached_data_change(table, suffix):
    if suffix == "mhd":
        Path("mask.mhd").write_text("NDims = 2\nDimSize = 128 128\nElementType = MET_UCHAR\nElementDataFile = mask.raw")
    else:
        nrrd.write("mask.nhdr", MASKS[0].T, {"encoding": "raw", "space directions": np.eye(2), "space dimension": 2})
    MASKS[0].tofile("mask.raw")
    table = table[:1].assign(mask=f"mask.{suffix}")
    extract_table(table)
    MASKS[3].tofile("mask.raw")
    advance_modification_time("mask.raw")

    features = extract_table(table)

    assert_allclose(features, fastcxr.Radiomics(mask_column="mask", size=64).transform(table.assign(mask="mask3.png")))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["none", "path", "content"])
def test_extract_retains_deleted_image_only_with_same_mask(table, change):
    expected = extract_table(table)
    os.remove("1.png")
    advance_modification_time("mask3.png")
    if change == "path":
        table.loc[1, "mask"] = "mask3.png"
    elif change == "content":
        os.replace("mask3.png", "mask1.png")
    if change != "none":
        expected[1] = np.nan

    assert_allclose(extract_table(table), expected)
    assert Path("store.removed-1").exists() == (change != "none")


@pytest.mark.slow
def test_find_neighbors_uses_mask_of_query(table):
    extract_table(table)
    Image.fromarray(IMAGES[0]).save("copy.png")

    def find_distances(query):
        return fastcxr.find_neighbors("store", query, k=2).table["distance"].tolist()

    stored_distances = find_distances("0.png")
    expected = find_distances(pd.DataFrame({"path": ["copy.png"], "mask": ["mask3.png"]}))
    assert expected != pytest.approx(stored_distances)
    assert find_distances(pd.DataFrame({"path": ["0.png"], "mask": ["mask3.png"]})) == pytest.approx(expected)

    os.replace("mask3.png", "mask0.png")
    advance_modification_time("mask0.png")
    assert find_distances("0.png") == pytest.approx(expected)
    with pytest.raises(fastcxr.InputError, match="require masks"):
        find_distances("copy.png")
