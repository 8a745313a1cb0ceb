"""Tests of the `fastcxr lungs` command."""

import re
import subprocess
import sys

import cv2
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fastcxr import draw_phantom, find_lungs, open_features


@pytest.fixture
def image_directory(tmp_path):
    for index, name in enumerate(["a/1.png", "a/2.png", "b/1.png", "b/&inverted.png"]):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        image = draw_phantom(index, size=140)[:, 4:]
        cv2.imwrite(str(path), 255 - image if "inverted" in name else image)
    return tmp_path / "images"


def test_lungs_writes_masks_table_and_sheet(run, image_directory, tmp_path):
    output = run("lungs", image_directory, "-o", output_directory := tmp_path / "out", "--sheet", 3).output
    assert "4 images: 3 sure, 1 unsure, 0 failed" in output
    assert "Low lung confidence for 1 image: b/&inverted.png" in output
    table = pd.read_csv(output_directory / "lungs.csv")
    assert table["label"].tolist() == list("aabb")
    for row in table.itertuples():
        lungs = find_lungs(output_directory / row.path)
        assert_array_equal(mask := cv2.imread(str(output_directory / row.lung_mask), cv2.IMREAD_UNCHANGED), lungs.mask)
        assert (row.box_left, row.box_top, row.box_right, row.box_bottom) == lungs.box
        assert [row.right_lung_area, row.left_lung_area] == np.bincount(mask.ravel())[1:].tolist()
        assert (row.lung_confidence, row.lung_sure == "yes") == (pytest.approx(lungs.confidence, abs=2e-3), lungs.sure)
    page = (output_directory / "lungs.html").read_text("utf-8")
    captions = re.findall(r"<div>Lung confidence ([\d.]+)", page)
    assert [float(confidence) for confidence in captions] == sorted(table["lung_confidence"])[:3]
    assert "UNSURE</div><div>row " in page
    assert "inverted.png" not in page


def test_lungs_output_is_independent_of_thread_count(run, image_directory, tmp_path):
    for n_threads in (1, 3):
        run("lungs", image_directory, "-o", tmp_path / f"out{n_threads}", "--sheet", 2, "-j", n_threads)
    for name in ("lungs.csv", "lungs.html"):
        assert (tmp_path / "out1" / name).read_bytes() == (tmp_path / "out3" / name).read_bytes()


def test_lungs_table_provides_masks_for_radiomics(run, image_directory, tmp_path):
    run("lungs", image_directory, "-o", tmp_path / "out", "--sheet", 0)
    assert "<img" not in (tmp_path / "out/lungs.html").read_text("utf-8")
    options = ["--set", "mask_column=lung_mask", "--set", "mask_label=2", "--set", "size=64", "-j", 1]
    store, table = tmp_path / "left.zarr", tmp_path / "out/lungs.csv"
    run("extract", table, "--where", "lung_sure == yes", "--features", "radiomics", *options, "-o", store)
    assert open_features(store).n_rows == 3
    run("lungs", table, "-o", tmp_path / "second")
    second_table = pd.read_csv(tmp_path / "second/lungs.csv")
    assert second_table["input_lung_confidence"].equals(second_table["lung_confidence"])


def test_lungs_reports_corrupt_file_in_its_row_only(run, image_directory, tmp_path):
    (image_directory / "a/2.png").write_bytes((image_directory / "a/2.png").read_bytes()[:200])
    assert "a/2.png" in run("lungs", image_directory, "-o", tmp_path / "out", status=1).output
    table = pd.read_csv(tmp_path / "out/lungs.csv")
    assert table["lung_error"].notna().tolist() == table["lung_mask"].isna().tolist() == [False, True, False, False]


def test_lungs_preserves_inputs_and_existing_outputs(run, image_directory, tmp_path):
    run("lungs", image_directory, "-o", output_directory := tmp_path / "out")
    (tmp_path / "file").touch()
    original_contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "--overwrite" in run("lungs", image_directory, "-o", output_directory, status=2).output
    for source, target in [
        (image_directory, image_directory),
        (image_directory, image_directory / "a/out"),
        (image_directory, tmp_path),
        (output_directory / "lungs.csv", output_directory),
    ]:
        assert "input" in run("lungs", source, "-o", target, "--overwrite", status=2).output
    assert (
        str(tmp_path / "file") in run("lungs", image_directory, "-o", tmp_path / "file", "--overwrite", status=2).output
    )
    run("lungs", image_directory, "-o", output_directory, "--overwrite")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == original_contents


def test_lungs_module_imports_no_large_library():
    program = "import sys, fastcxr.report.lungs; assert not {'sklearn', 'matplotlib', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
