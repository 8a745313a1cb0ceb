"""Archives are read like their extracted directories, and corruption is detected."""

import gzip
import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from dicom_files import make_radiograph, save_dicom
from numpy.testing import assert_array_equal
from sample_data import load_xray

import fastcxr
from fastcxr import HOG, ImageError, load_dataset, open_features, read_image
from fastcxr.io import filesystem, sources
from fastcxr.io.archives import reader as archives
from fastcxr.io.archives.gzip_index import GzipIndex
from fastcxr.phantoms import write_phantom_study

pytestmark = pytest.mark.compatibility


def write_archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


@pytest.fixture(scope="module")
def extracted(tmp_path_factory):
    return load_dataset(write_phantom_study(tmp_path_factory.mktemp("extracted"), patients=12, size=64))


@pytest.fixture(scope="module")
def members(extracted):
    return {name: Path(path).read_bytes() for name, path in zip(extracted.names, extracted.paths, strict=True)}


@pytest.fixture
def table_path(extracted, members, tmp_path):
    """Return a table of file names without directories, next to two archives that store them in shuffled order."""
    names = np.random.default_rng(0).permutation(extracted.names).tolist()
    for part in (0, 1):
        write_archive(
            tmp_path / f"images_0{part}.tar.gz", {f"images/{Path(n).name}": members[n] for n in names[part::2]}
        )
    extracted.rows.assign(path=[Path(name).name for name in extracted.names]).to_csv(
        tmp_path / "table.csv", index=False
    )
    return tmp_path / "table.csv"


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "A.TGZ"])
def test_load_dataset_reads_archive_like_directory(extracted, members, tmp_path, name):
    ignored_files = {"__MACOSX/set/clear/._a.png": b"x", "set/README": b"text"}
    archived = load_dataset(
        write_archive(
            tmp_path / name,
            {f"./set/{member_name}": data for member_name, data in reversed(members.items())} | ignored_files,
        )
    )
    directory = load_dataset(extracted.root)
    assert (archived.names, archived.role("label")) == (
        [f"set/{name}" for name in directory.names],
        directory.role("label"),
    )
    assert_array_equal(HOG(size=32).transform(archived.paths), HOG(size=32).transform(directory.paths))
    assert os.listdir(tmp_path) == [name]


def test_commands_resolve_table_paths_in_sibling_archives(run, extracted, table_path, tmp_path):
    for shard in ("1/2", "2/2"):
        run("extract", table_path, "-o", tmp_path / "store", "--set", "size=32", "--shard", shard, "-j", 1)
    assert_array_equal(open_features(tmp_path / "store").features, HOG(size=32).transform(extracted.paths))
    run("manifest", table_path, "-o", tmp_path / "again" / "checked.csv")
    assert (
        list(map(os.path.normpath, load_dataset(tmp_path / "again" / "checked.csv").paths))
        == load_dataset(table_path).paths
    )
    input_archive = tmp_path / "images_01.tar.gz"
    content = input_archive.read_bytes()
    stderr = run("train", table_path, "-o", input_archive, "--overwrite", status=2).stderr
    assert input_archive.name in stderr
    assert "input" in stderr.replace(str(tmp_path), "")
    assert input_archive.read_bytes() == content
    assert len(load_dataset(tmp_path)) == len(extracted)


def test_extract_reads_large_archives_in_offset_order(extracted, table_path, tmp_path, monkeypatch):
    monkeypatch.setattr(filesystem, "_MAX_CHEAP_SEEK_BYTES", 0)
    offsets, read_member = [], archives.Archive.read_member

    def record_offset(archive, name, max_bytes):
        offsets.append((archive.path, archive.members[name].location))
        return read_member(archive, name, max_bytes)

    dataset = load_dataset(table_path)
    monkeypatch.setattr(archives.Archive, "read_member", record_offset)
    store = fastcxr.extract(dataset, tmp_path / "store", size=32, n_jobs=1).store
    assert (offsets, len(offsets)) == (sorted(offsets), len(extracted))
    assert_array_equal(store.features, HOG(size=32).transform(extracted.paths))
    assert not list(tmp_path.glob(".*"))


def test_load_dataset_accepts_table_root_and_masks_in_archive(extracted, members, tmp_path):
    table = extracted.rows.assign(mask=[f"masks/{Path(name).name}" for name in extracted.names])
    masks = {f"set/masks/{Path(name).name}": data for name, data in members.items()}
    contents = (
        {f"set/{member_name}": data for member_name, data in members.items()}
        | masks
        | {"set/t.csv": table.to_csv(index=False).encode()}
    )
    archive = write_archive(tmp_path / "a.zip", contents)
    for dataset in (
        load_dataset(archive / "set" / "t.csv"),
        *(load_dataset(table, root=root) for root in (archive, archive / "set", tmp_path)),
    ):
        assert dataset.paths == [str(archive / "set" / name) for name in extracted.names]
        assert dataset.resolve_file_column("mask") == [str(archive / name) for name in masks]


def test_load_dataset_prefers_extracted_files_to_archive_members(extracted, members, tmp_path):
    directory = shutil.copytree(extracted.root, tmp_path / "set")
    write_archive(directory / "all.zip", members)
    os.remove(directory / extracted.names[0])
    assert ["all.zip" in path for path in load_dataset(directory / "manifest.csv").paths][:2] == [True, False]


def test_load_dataset_reads_dicom_tags_from_members(tmp_path):
    contents = {}
    for index in range(3):
        dicom = make_radiograph(load_xray(index, 64), 8, PatientID=f"P{index // 2}")
        dicom.add_new(
            0x0009_1001, "OB", bytes(100_000 * index)
        )  # moves PatientID beyond the prefix that is parsed first
        save_dicom(dicom, tmp_path / "dicom")
        contents[f"IM{index}"] = (tmp_path / "dicom").read_bytes()
    assert load_dataset(write_archive(tmp_path / "export.tgz", contents)).resolve_patient_ids() == ["P0", "P0", "P1"]


def test_load_dataset_skips_devices_and_parent_references(members, tmp_path):
    data = next(iter(members.values()))
    write_archive(tmp_path / "a.tar", {"/good.png": data, "../out.png": data})
    with tarfile.open(tmp_path / "a.tar", "a") as archive:
        for entry_type in (tarfile.CHRTYPE, tarfile.FIFOTYPE):
            entry = tarfile.TarInfo(f"{entry_type.decode()}.png")
            entry.type, entry.linkname = entry_type, "good.png"
            archive.addfile(entry)
    for path in (tmp_path / "a.tar", write_archive(tmp_path / "a.zip", {"good.png": data, "../out.png": data})):
        assert load_dataset(path).names == ["good.png"]


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_read_image_checks_size_limit_before_reading_member(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 10**5)
    monkeypatch.setattr(archives.Archive, "read_member", None)
    with pytest.raises(ImageError, match="1,000,000 bytes"):
        read_image(write_archive(tmp_path / name, {"bomb.png": bytes(10**6)}) / "bomb.png")


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz"])
def test_load_dataset_rejects_truncated_archive(members, tmp_path, name):
    original = write_archive(tmp_path / name, members).read_bytes()
    second_header_offset = (
        512 + -(-len(next(iter(members.values()))) // 512) * 512
    )  # a tar truncated here ends at a member boundary
    for length in (0, 100, second_header_offset, len(original) // 2, *[len(original) - 3] * (name != "a.tar")):
        (tmp_path / name).write_bytes(original[:length])
        with pytest.raises(ImageError, match=rf"{name} .*tar or zip"):
            load_dataset(tmp_path / name)


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_read_bytes_detects_flipped_bit_in_member(tmp_path, rng, name):
    data = rng.bytes(5000)
    original = write_archive(tmp_path / name, {"a": data}).read_bytes()
    for offset in range(1000, 4000, 500):
        (corrupt_path := tmp_path / f"{offset}{name}").write_bytes(
            original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :]
        )
        with pytest.raises(ImageError, match=corrupt_path.name):
            sources.read_bytes(corrupt_path / "a")


def test_load_dataset_reports_rows_of_corrupt_archive_as_missing(table_path, tmp_path, caplog):
    os.truncate(tmp_path / "images_01.tar.gz", 5000)
    dataset = load_dataset(table_path)
    assert len(dataset.missing_rows()) == len(dataset) // 2
    assert "images_01.tar.gz" in caplog.text


def test_read_range_matches_uncompressed_data(rng):
    streams = [rng.bytes(300_000), bytes(3_000_000), rng.integers(4, size=900_000, dtype=np.uint8).tobytes()]
    compressed, original = b"".join(gzip.compress(stream, 1) for stream in streams) + bytes(700), b"".join(streams)
    index, file = GzipIndex(2**16), io.BytesIO(compressed)
    assert index.read_range(file, 0, len(original)) == original
    index.verify_checksum(file, len(original), len(compressed))
    for start in rng.integers(len(original) - 400_000, size=40).tolist():
        size = int(rng.integers(400_000))
        assert index.read_range(file, start, size) == original[start : start + size]
