"""No interleaving of writers and readers pairs a row with another row's features."""

import errno
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from directory_contents import read_directory_contents
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from release_cases import mark_release
from repository_paths import FORMATS_DIRECTORY, SUPPORT_DIRECTORY

import fastcxr
from fastcxr import open_features
from fastcxr.exceptions import StoreError
from fastcxr.extraction.worker import Job
from fastcxr.store import locking
from fastcxr.store.format import compute_checksum
from fastcxr.store.locking import StoreLockedError, lock_store
from fastcxr.store.reader import CorruptStoreError, StoreChangedError
from fastcxr.store.writer import ChunkWriter

READERS = {
    "features": lambda store: store.features[:],
    "pickled": lambda store: pickle.loads(pickle.dumps(store.features))[:],
    "table": lambda store: store.read_manifest_columns(),
    "outcomes": lambda store: store.read_outcomes(),
    "signatures": lambda store: store.read_perceptual_hashes(np.arange(3)),
}


@pytest.fixture(autouse=True)
def disable_processes_and_lock_timeout(monkeypatch):
    monkeypatch.setattr(Job, "is_importable", False)
    monkeypatch.setattr(locking, "LOCK_TIMEOUT_SECONDS", 0)


@pytest.fixture
def dataset(tmp_path):
    return fastcxr.load_dataset(fastcxr.write_phantom_study(tmp_path / "images", patients=14, size=64))


def reverse_rows(dataset):
    return dataset.take(range(len(dataset))[::-1])


def extract_store(dataset, path, **options):
    return fastcxr.extract(dataset, path, size=32, **options).store


def read_first_chunk(store):
    return store.features[:8], store.read_array("signatures")[:8].astype("f4"), store.read_outcomes(slice(8))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="requires fork and SIGSTOP")
@pytest.mark.parametrize(
    ("seed", "lock_mode"), [mark_release(0, "locks"), (1, "no-locks"), mark_release(2, "no-locks")]
)
def test_extract_keeps_rows_matched_under_random_interleaving(tmp_path, seed, lock_mode):
    script_path = SUPPORT_DIRECTORY / "store_interleaving.py"
    command = [sys.executable, script_path, tmp_path, str(seed), lock_mode, "150"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert set(json.loads(result.stdout)) == {"suspended", "killed", "completed", "rejected"}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"overwrite": True, "signed": True}], ids=str)
def test_open_features_detects_replacement(dataset, tmp_path, options):
    store = extract_store(dataset, tmp_path / "store")
    store.features[:]  # later reads are memory-mapped
    extract_store(dataset if "signed" in options else reverse_rows(dataset), store.path, **options)
    for name in ("features", "pickled") if "signed" in options else READERS:
        with pytest.raises(StoreChangedError):
            READERS[name](store)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v1-films/v1-from-model.zarr", "v2-films/store.zarr"])
def test_open_features_detects_replacement_of_released_format(dataset, tmp_path, name):
    store = open_features(shutil.copytree(FORMATS_DIRECTORY / name, tmp_path / "store"))
    for read in READERS.values():
        read(store)
    extract_store(dataset, store.path, overwrite=True)
    for read in READERS.values():
        with pytest.raises(StoreChangedError):
            read(store)


@pytest.mark.slow
def test_open_features_detects_recomputed_image(dataset, tmp_path):
    store = open_features(extract_store(dataset, tmp_path / "store").path)
    shutil.copy(dataset.paths[1], dataset.paths[0])
    extract_store(dataset, store.path)
    with pytest.raises(StoreChangedError):
        store.features[0]


@pytest.mark.slow
def test_train_detects_store_reordered_after_loading(dataset, tmp_path):
    stored_dataset = fastcxr.load_dataset(extract_store(dataset, tmp_path / "store").path)
    extract_store(reverse_rows(dataset), tmp_path / "store")
    with pytest.raises(StoreChangedError):
        fastcxr.train(stored_dataset)


@pytest.mark.slow
@pytest.mark.parametrize("is_staged_first", [False, True])
def test_chunk_writer_leaves_replacement_store_unchanged(dataset, tmp_path, is_staged_first):
    writer = ChunkWriter(store := extract_store(dataset, tmp_path / "store"))
    values = read_first_chunk(store)
    staged_chunk = writer.stage_chunk(0, *values) if is_staged_first else None
    expected = read_directory_contents(extract_store(reverse_rows(dataset), store.path).path)
    with pytest.raises(StoreChangedError):
        writer.commit_chunk(staged_chunk or writer.stage_chunk(0, *values))
    assert {
        path: data for path, data in read_directory_contents(store.path).items() if path.suffix != ".partial"
    } == expected


@pytest.mark.slow
def test_chunk_writer_accepts_duplicate_commit(dataset, tmp_path):
    writer = ChunkWriter(store := extract_store(dataset, tmp_path / "store"))
    expected = read_directory_contents(store.path)
    for staged_chunk in [writer.stage_chunk(0, *read_first_chunk(store)) for _ in range(2)]:
        writer.commit_chunk(staged_chunk)
    assert read_directory_contents(store.path) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        "features/c/0/0",
        "signatures/c/0/0",
        "outcomes/c/0/0",
        "manifest/0/c/0",
        "features/c/0/0 signatures/c/0/0 outcomes/c/0/0 checksums/c/0/0",
    ],
)
def test_extract_repairs_chunk_of_another_store(dataset, tmp_path, names):
    path = extract_store(dataset, tmp_path / "store").path
    other_path, expected = extract_store(reverse_rows(dataset), tmp_path / "other").path, read_directory_contents(path)
    for name in names.split():
        shutil.copy(other_path / name, path / name)
    with pytest.raises(CorruptStoreError):
        [read(open_features(path)) for read in READERS.values()]
    extract_store(dataset, path)
    assert read_directory_contents(path) == expected


@pytest.mark.slow
def test_extract_rejects_repair_from_reordered_input(dataset, tmp_path):
    path = extract_store(dataset, tmp_path / "store").path
    for file in [*path.glob("manifest/*/c/0"), path / "files/c/0"]:
        file.unlink()
    with pytest.raises(StoreError):
        extract_store(reverse_rows(dataset), path, shard=(5, 9))


@pytest.mark.slow
def test_extract_keeps_features_of_deleted_file_when_retrying_its_chunk(dataset, tmp_path):
    Path(dataset.paths[0]).rename(tmp_path / "image.png")
    expected = extract_store(dataset, tmp_path / "store").features[1]
    (tmp_path / "image.png").rename(dataset.paths[0])
    Path(dataset.paths[1]).unlink()
    store = extract_store(dataset, tmp_path / "store")
    assert set(store.rows.status) == {"ok"}
    assert_array_equal(store.features[1], expected)


@pytest.mark.parametrize(
    ("held_shard", "shard"), [((0, 1), (0, 1)), ((0, 1), (1, 3)), ((2, 3), (0, 1)), ((0, 3), (3, 3)), ((1, 2), (3, 4))]
)
def test_lock_store_rejects_overlapping_shards(tmp_path, held_shard, shard):
    with lock_store(tmp_path / "a", held_shard), pytest.raises(StoreLockedError), lock_store(tmp_path / "a", shard):
        pass
    assert not list(tmp_path.iterdir())


def test_lock_store_allows_disjoint_shards_and_removes_stale_files(tmp_path):
    (tmp_path / ".a.0-of-1.0123456789ab.lock").touch()
    with lock_store(tmp_path / "a", (1, 2)), lock_store(tmp_path / "a", (2, 4)), lock_store(tmp_path / "b"):
        assert len(list(tmp_path.glob("*.lock"))) == 3
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("error_name", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_extract_runs_without_lock_support(dataset, tmp_path, monkeypatch, error_name):
    def reject_lock(descriptor, operation):
        raise OSError(getattr(errno, error_name), "unsupported")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", reject_lock)
    assert set(extract_store(dataset, tmp_path / "store").rows.status) == {"ok"}
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_extract_resumes_and_updates_store_of_format_2(tmp_path):
    manifest_path = shutil.copy(FORMATS_DIRECTORY / "v1-films" / "films.csv", tmp_path)
    dataset = fastcxr.load_dataset(manifest_path)
    for image_path, pixels in zip(dataset.paths, np.load(FORMATS_DIRECTORY / "v1-films" / "films.npy"), strict=True):
        Image.fromarray(pixels).save(image_path)
    path = shutil.copytree(FORMATS_DIRECTORY / "v2-films" / "store.zarr", tmp_path / "store")
    zarr.open_array(path / "files", mode="r+")[:] = np.array(dataset.paths, dtype="T")
    expected = open_features(path).features[:]
    description = open_features(path).description | {"isa": fastcxr.kernels.active_isa()}
    zarr.open_group(path).update_attributes(description | {"checksum": compute_checksum(description)})
    (path / "outcomes/c/1/0").unlink()
    options = {"features": "hog,lbp", "size": 32, "grid": 1}
    resumed = fastcxr.extract(dataset, path, **options)
    assert (resumed.extracted, resumed.store.description["format_version"]) == (8, 2)
    assert_allclose(resumed.store.features, expected, atol=1e-5)
    reordered = fastcxr.extract(reverse_rows(dataset), path, **options)
    assert (reordered.extracted, reordered.store.description["format_version"]) == (0, 3)
    assert_allclose(reordered.store.features, expected[::-1], atol=1e-5)
