"""Detection and repair of corrupt stores, and protection of inputs from being overwritten."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import zarr
from directory_contents import read_directory_contents
from numpy.testing import assert_array_equal
from repository_paths import FORMATS_DIRECTORY

import fastcxr
from fastcxr import open_features
from fastcxr.exceptions import InputError, StoreError
from fastcxr.extraction import store_builder
from fastcxr.io.output import replace_atomically
from fastcxr.phantoms import write_phantom_study
from fastcxr.store.output_checks import check_output
from fastcxr.store.reader import CorruptStoreError, FeatureStore
from fastcxr.store.writer import ChunkWriter

FORMAT_1_DIRECTORY = FORMATS_DIRECTORY / "v1-films"
CHUNK_PATHS = "features/c/1/0 signatures/c/1/0 outcomes/c/1/0 files/c/0 feature_names/c/0 manifest/1/c/0 model/c/0"


def flip_bit(file, relative_offset=0.5):
    data = bytearray(file.read_bytes())
    data[int(relative_offset * len(data))] ^= 4
    file.write_bytes(data)


CORRUPTIONS = {
    "flipped": flip_bit,
    "deleted": Path.unlink,
    "emptied": lambda file: os.truncate(file, 0),
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
}


def read_all_arrays(path):
    store = open_features(path)
    rows = np.arange(store.n_rows)
    return (
        store.features[:],
        store.rows,
        store.feature_names,
        store.read_strings("files"),
        store.read_perceptual_hashes(rows),
        store.read_model_bytes(),
    )


@pytest.fixture(scope="module")
def reference_paths(tmp_path_factory):
    """Return the paths of a manifest with an empty column, a model, and the store extracted from them."""
    directory = tmp_path_factory.mktemp("reference_paths")
    manifest = write_phantom_study(directory / "study", patients=10, size=64)
    header, *lines = manifest.read_text().splitlines()
    manifest.write_text("\n".join([f"{header},notes", *(f"{line}," for line in lines)]))
    fastcxr.save_model(fastcxr.train(manifest, fastcxr.make_recipe("hog-dcv", size=32)), directory / "model")
    fastcxr.extract(manifest, directory / "store", model=directory / "model", n_jobs=1)
    return manifest, directory / "model", directory / "store"


@pytest.fixture
def store(reference_paths, tmp_path):
    return shutil.copytree(reference_paths[2], tmp_path / "store")


@pytest.mark.slow
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_extract_repairs_corruption_detected_in_any_array(reference_paths, store, corruption):
    read_all_arrays(store)
    for name in CHUNK_PATHS.split():
        original_bytes = (store / name).read_bytes()
        CORRUPTIONS[corruption](store / name)
        with pytest.raises(StoreError, match=rf"{name}|incomplete"):
            read_all_arrays(store)
        (store / name).write_bytes(original_bytes)
    for name in ["features/c/0/0", *CHUNK_PATHS.split()[1:]]:
        CORRUPTIONS[corruption](store / name)
    fastcxr.extract(reference_paths[0], store, model=reference_paths[1], n_jobs=1)
    assert read_directory_contents(store) == read_directory_contents(reference_paths[2])


def test_open_features_detects_chunk_deleted_after_opening(store):
    opened_store = open_features(store)
    (store / "features/c/1/0").unlink()
    with pytest.raises(CorruptStoreError):
        opened_store.features[:]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zarr.json", "features/zarr.json", "manifest/1/zarr.json"])
def test_open_features_detects_corrupt_metadata(store, name):
    file, original_bytes = store / name, (store / name).read_bytes()
    for relative_offset in np.linspace(0, 0.9, 40):
        flip_bit(file, relative_offset)
        with pytest.raises(StoreError, match=r"corrupt|Upgrade"):
            read_all_arrays(store)
        file.write_bytes(original_bytes)


def test_extract_rejects_repair_from_modified_manifest(reference_paths, store):
    (store / "manifest/1/c/0").unlink()
    edited = reference_paths[0].with_name("edited.csv")
    edited.write_text(reference_paths[0].read_text().replace(",clear,", ",well,"))
    with pytest.raises(CorruptStoreError):
        fastcxr.extract(edited, store, model=reference_paths[1])


def test_open_features_rejects_newer_format(store):
    zarr.open_group(store).attrs["format_version"] = 4
    with pytest.raises(StoreError, match="format 4"):
        open_features(store)


@pytest.mark.parametrize("corruption", ["deleted", "emptied", "truncated"])
@pytest.mark.parametrize("name", CHUNK_PATHS.split())
def test_open_features_detects_missing_or_truncated_format_1_chunk(tmp_path, name, corruption):
    store = shutil.copytree(FORMAT_1_DIRECTORY / "v1-from-model.zarr", tmp_path / "store")
    CORRUPTIONS[corruption](store / name)
    with pytest.raises(StoreError, match=r"corrupt|incomplete"):
        read_all_arrays(store)


def test_open_features_reads_omitted_format_1_column_as_empty(tmp_path, caplog):
    store = shutil.copytree(FORMAT_1_DIRECTORY / "v1-from-model.zarr", tmp_path / "store")
    shutil.rmtree(store / "manifest/3/c")
    assert set(open_features(store).rows.age) == {""}
    assert "manifest/3/c/0" in caplog.text


def test_open_features_rejects_missing_format_1_path_column(tmp_path):
    store = shutil.copytree(FORMAT_1_DIRECTORY / "v1-from-model.zarr", tmp_path / "store")
    shutil.rmtree(store / "manifest/0/c")
    with pytest.raises(CorruptStoreError, match="manifest/0/c/0"):
        read_all_arrays(store)


@pytest.mark.parametrize("name", ["features", "signatures"])
def test_chunk_writer_matches_zarr_bytes(store, name):
    opened_store = FeatureStore(store)
    assert opened_store.n_rows % opened_store.chunk_rows  # so the last chunk is padded
    written_chunks = [opened_store.get_chunk_path(name, index).read_bytes() for index in range(opened_store.n_chunks)]
    zarr.open_array(store / name, mode="r+")[:] = opened_store.read_array(name)
    assert [
        opened_store.get_chunk_path(name, index).read_bytes() for index in range(opened_store.n_chunks)
    ] == written_chunks


def test_chunk_writer_syncs_files_before_publishing_chunk(store, monkeypatch):
    opened_store, synced = FeatureStore(store), []
    values = (
        opened_store.features[:8],
        opened_store.read_perceptual_hashes(np.arange(8)),
        opened_store.read_outcomes(slice(8)),
    )
    opened_store.get_chunk_path("outcomes", 0).unlink()
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, opened_store.find_missing_chunks()))
    )
    ChunkWriter(opened_store).write(0, *values)
    missing_chunks_at_sync = dict(synced)
    assert [missing_chunks_at_sync[file.stat().st_ino] for file in opened_store.get_chunk_paths(0)] == [[0]] * 4
    assert not opened_store.find_missing_chunks()


@pytest.mark.slow
def test_extract_rejects_output_overlapping_input(run, reference_paths, store, tmp_path):
    manifest, model, _ = reference_paths
    image = shutil.copy(fastcxr.load_dataset(manifest).paths[0], store / "image.png")
    (tmp_path / "image.csv").write_text(f"path\n{image}\n")
    (tmp_path / "mask.csv").write_text(f"path,mask\n{fastcxr.load_dataset(manifest).paths[0]},{image}\n")
    (tmp_path / "link").symlink_to(store)
    for arguments in [
        (store, "-o", store),
        (store, "-o", tmp_path / "link"),
        (store, "-o", store / "inner"),
        (shutil.copy(manifest, store), "--root", manifest.parent, "-o", store),
        (manifest, "--model", shutil.copy(model, store / "copy.model"), "-o", store),
        (tmp_path / "image.csv", "-o", store),
        (tmp_path / "mask.csv", "--features", "radiomics", "--set", "mask_column=mask", "-o", store),
        (manifest.parent, "-o", manifest.parent / "clear" / "store"),
    ]:
        expected = read_directory_contents(store)
        assert "the input" in run("extract", *arguments, "--overwrite", status=2).stderr
        assert read_directory_contents(store) == expected
    assert f"is inside the input {store}" in run("export", store, "-o", store / "a.npy", "--overwrite", status=2).stderr


@pytest.mark.slow
def test_extract_keeps_existing_store_until_overwrite_completes(reference_paths, store, monkeypatch):
    def interrupt_after_first_chunk(job, chunks, *arguments, run=store_builder.run_in_processes):
        run(job, iter([next(chunks)]), *arguments)
        raise KeyboardInterrupt

    store.chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setattr(store_builder, "run_in_processes", interrupt_after_first_chunk)
        for size in (48, 32):  # the first attempt has other parameters, and is discarded
            with pytest.raises(KeyboardInterrupt):
                fastcxr.extract(reference_paths[0], store, size=size, overwrite=True, n_jobs=1)
            assert read_directory_contents(store) == read_directory_contents(reference_paths[2])
    result = fastcxr.extract(reference_paths[0], store, size=32, overwrite=True, n_jobs=1)
    assert result.extracted == result.store.n_rows - 8
    assert_array_equal(
        result.store.features, fastcxr.HOG(size=32).transform(fastcxr.load_dataset(reference_paths[0]).paths)
    )
    assert (os.listdir(store.parent), store.stat().st_mode & 0o777) == (["store"], 0o700)


def test_extract_keeps_existing_store_if_all_rows_fail(reference_paths, store, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"not an image")
    (tmp_path / "bad.csv").write_text("path\nbad.png\n")
    with pytest.raises(InputError, match=r"every row \(1\)"):
        fastcxr.extract(tmp_path / "bad.csv", store, overwrite=True)
    assert read_directory_contents(store) == read_directory_contents(reference_paths[2])


@pytest.mark.slow
def test_check_output_rejects_paths_overlapping_input(tmp_path, store):
    (manifest := tmp_path / "m.csv").write_text("path\n")
    (tmp_path / "soft").symlink_to(manifest)
    (tmp_path / "hard").hardlink_to(manifest)
    for output in (manifest, tmp_path / "soft", tmp_path / "hard", store / ".." / "m.csv", store / "new" / "a.csv"):
        with pytest.raises(InputError, match="the input"):
            check_output(output, True, iter([store, manifest]))
    check_output(tmp_path / "sibling.csv", False, [tmp_path, manifest, store])
    images, start = [f"{tmp_path}/{n}.png" for n in range(400_000)], time.process_time()
    check_output(manifest, True, images)
    assert time.process_time() - start < 10


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_replace_atomically_preserves_file_mode(tmp_path, mode):
    (file := tmp_path / "a.json").write_text("1")
    file.chmod(mode)
    with replace_atomically(file) as temporary_path:
        temporary_path.write_text("2")
        assert temporary_path.stat().st_mode & 0o077 & ~mode == 0
    assert (json.loads(file.read_text()), file.stat().st_mode & 0o777) == (2, mode)
