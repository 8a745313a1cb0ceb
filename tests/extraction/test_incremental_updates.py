"""Incremental updates make a store match a changed input, and extract only new or modified images."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from directory_contents import read_directory_contents
from numpy.testing import assert_allclose, assert_array_equal
from repository_paths import FORMATS_DIRECTORY

import fastcxr
from fastcxr import HOG, load_dataset, open_features
from fastcxr.exceptions import StoreError
from fastcxr.extraction import incremental, store_builder
from fastcxr.extraction.engines import run_on_threads
from fastcxr.extraction.worker import Job
from fastcxr.phantoms import write_phantom_study
from fastcxr.store.writer import remove_store


@pytest.fixture(autouse=True)
def disable_worker_processes(monkeypatch):
    monkeypatch.setattr(Job, "is_importable", False)


@pytest.fixture
def rows(tmp_path, monkeypatch):
    dataset = load_dataset(write_phantom_study(tmp_path / "study", patients=16, size=64))
    monkeypatch.chdir(tmp_path)
    return dataset.rows


def extract_rows(rows, root="study", **options):
    return fastcxr.extract(load_dataset(rows, root=root), "store", size=32, **options)


def assert_matches_full_extraction(rows, root="study"):
    reference = fastcxr.extract(load_dataset(rows, root=root), "reference", size=32, overwrite=True).store
    assert read_directory_contents(Path("store")) == read_directory_contents(reference.path)
    assert not list(Path().glob(".*"))


def test_extract_updates_changed_rows_values_and_columns(rows):
    extract_rows(rows[::2])
    assert extract_rows(rows).extracted == len(rows) // 2
    assert_matches_full_extraction(rows)
    changed = rows[::-1].assign(label="corrected", notes="new")
    assert extract_rows(changed).extracted == 0
    assert_matches_full_extraction(changed)
    assert not list(Path().glob("store.*"))


def test_extract_archives_and_restores_removed_and_changed_rows(rows, caplog):
    original_features = extract_rows(rows).store.features[:]
    assert extract_rows(rows[5:]).store.n_rows == len(rows) - 5
    assert "store.removed-1" in caplog.text
    assert_array_equal(open_features("store.removed-1").features, original_features[:5])
    assert extract_rows(rows).extracted == 0
    shutil.copy(f"study/{rows.path[1]}", f"study/{rows.path[0]}")
    assert_array_equal(extract_rows(rows).store.features[:2], original_features[[1, 1]])
    assert_array_equal(open_features("store.removed-2").features, original_features[:1])
    assert_matches_full_extraction(rows)


def test_extract_reports_recomputed_and_removed_rows_separately(rows, caplog):
    extract_rows(rows)
    shutil.copy(f"study/{rows.path[2]}", f"study/{rows.path[1]}")
    assert extract_rows(rows[1:]).extracted == 0  # the new pixels are those of row 2, so its features are reused
    removed_warning, recomputed_warning = (message for message in caplog.messages if "store.removed-1" in message)
    assert (rows.path[0] in removed_warning, rows.path[1] in removed_warning) == (True, False)
    assert (rows.path[0] in recomputed_warning, rows.path[1] in recomputed_warning) == (False, True)
    assert "no longer" not in recomputed_warning


def test_extract_rejects_disjoint_dataset(rows):
    extract_rows(rows[:4])
    with pytest.raises(StoreError, match="4 images"):
        extract_rows(rows[4:])


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["computing", "copying", "swapping"])
def test_extract_preserves_old_and_new_rows_when_interrupted(rows, monkeypatch, phase):
    def interrupt_extraction(job, chunks, *arguments):
        run_on_threads(job, iter([next(chunks)]), *arguments)
        raise KeyboardInterrupt

    def interrupt_copy(*_):
        raise KeyboardInterrupt

    def interrupt_swap(path, successor=None):
        remove_store(path)
        if successor:
            raise KeyboardInterrupt

    patches = {
        "computing": (store_builder, "run_on_threads", interrupt_extraction),
        "copying": (incremental.SourceStore, "read_row", interrupt_copy),
        "swapping": (incremental, "remove_store", interrupt_swap),
    }
    original_contents = read_directory_contents(extract_rows(rows[:10]).store.path)
    with monkeypatch.context() as patch:
        patch.setattr(*patches[phase])
        with pytest.raises(KeyboardInterrupt):
            extract_rows(rows)
    assert phase == "swapping" or read_directory_contents(Path("store")) == original_contents
    assert extract_rows(rows[::-1]).extracted == (len(rows) - 18 if phase == "computing" else 0)
    assert_matches_full_extraction(rows[::-1])


def test_extract_merges_new_rows_from_shards(rows, caplog):
    extract_rows(rows[:5])
    assert sum(extract_rows(rows, shard=(shard, 2)).extracted for shard in (1, 2)) == len(rows) - 5
    assert (open_features("store").n_rows, "`shard`" in caplog.text) == (5, True)
    assert extract_rows(rows).extracted == 0
    assert_matches_full_extraction(rows)


@pytest.mark.slow
@pytest.mark.parametrize("move", [os.rename, lambda old, new: shutil.copytree(old, new, copy_function=shutil.copy)])
def test_extract_reuses_features_of_moved_images(rows, move):
    extract_rows(rows)
    move("study", "moved")
    assert extract_rows(rows, "moved").extracted == 0
    assert_matches_full_extraction(rows, "moved")


def test_extract_reuses_features_after_mtime_change(rows):
    extract_rows(rows)
    for name in rows.path:
        os.utime(f"study/{name}", (0, 0))
    assert extract_rows(rows).extracted == 0
    assert_matches_full_extraction(rows)


@pytest.mark.slow
def test_commands_accept_store_without_image_files(run, rows):
    extract_rows(rows)
    os.rename("study", "moved")
    run("evaluate", "store", "--folds", 2, "--report", "report.html")
    for root, is_skipped in (((), True), (("--root", "moved"), False)):
        run("audit", "store", *root, "--json", "audit.json", "--report", "audit.html", "--overwrite")
        severities = {
            item["check"]: item["severity"] for item in json.loads(Path("audit.json").read_text())["findings"]
        }
        assert (severities["border"] == "skipped", severities["duplicates"]) == (is_skipped, "ok")


def test_load_dataset_relocates_absolute_store_paths_to_root(rows):
    fastcxr.extract(list(Path("study").absolute().rglob("*.png")), "store", size=32)
    os.rename("study", "moved")
    assert all(map(os.path.exists, load_dataset("store", root="moved").paths))


def test_load_dataset_labels_path_list_by_directory(rows):
    assert load_dataset([f"study/{name}" for name in rows.path]).role("label") == rows.label.tolist()


def test_extract_updates_table_and_paths_of_format_1_store(tmp_path):
    old_store = open_features(shutil.copytree(next(FORMATS_DIRECTORY.glob("v1*.zarr")), tmp_path / "store"))
    paths, features = (
        [tmp_path / Path(path).name for path in old_store.read_strings("files")[:6]],
        old_store.features[:6],
    )
    for path, image in zip(paths, np.load(FORMATS_DIRECTORY / "images.npy"), strict=True):
        cv2.imwrite(str(path), image)
    assert fastcxr.extract(paths, old_store.path, size=32).extracted == 0
    assert_array_equal(open_features(old_store.path).features, features)
    assert_allclose(features, HOG(size=32).transform(paths), atol=1e-5)


@pytest.mark.compatibility
def test_xarray_opens_store(rows):
    xarray = pytest.importorskip("xarray")
    store = extract_rows(rows).store
    opened = xarray.open_zarr(store.path, consolidated=False)
    assert opened.features.dims == ("row", "feature")
    assert_array_equal(opened.features, store.features)
    assert opened.feature_names.values.tolist() == store.feature_names
