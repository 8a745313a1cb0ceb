"""Each type of archive member yields the same rows and bytes as the extracted files."""

import io
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from fastcxr import load_dataset
from fastcxr.io.archives import reader as archives
from fastcxr.io.sources import read_bytes

needs_gnu_tar = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("tar"), reason="needs GNU tar")


def write_tar(path, entries):
    """Write a tar to `path`. Each of `entries` is a name with either its content, or its type and link target."""
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in entries:
            entry = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                entry.size = len(content)
            else:
                (entry.type, entry.linkname), content = content, b""
            archive.addfile(entry, io.BytesIO(content))
    return path


def read_rows(source):
    dataset = load_dataset(source, tags=False)
    missing_rows = dataset.missing_rows()
    contents = [None if row in missing_rows else read_bytes(path) for row, path in enumerate(dataset.paths)]
    return dataset.table.columns, contents


@needs_gnu_tar
@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_load_dataset_matches_unpacked_tar(tmp_path, name):
    entries = [
        ("PKU/a.png", b"first"),
        ("PKU/a.png", (tarfile.LNKTYPE, "PKU/a.png")),
        ("normal/hard.png", (tarfile.LNKTYPE, "./PKU/a.png")),
        ("normal/chained.png", (tarfile.SYMTYPE, "soft.png")),
        ("normal/soft.png", (tarfile.SYMTYPE, "../PKU/a.png")),
        ("PKU/a.png", b"second"),
        ("linked", (tarfile.SYMTYPE, "PKU")),
        ("PKU/cycle", (tarfile.SYMTYPE, "..")),
        ("normal/broken.png", (tarfile.SYMTYPE, "absent.png")),
        ("normal/replaced.png", b"replaced"),
        ("normal/replaced.png", (tarfile.SYMTYPE, "hard.png")),
    ]
    path = write_tar(tmp_path / name, entries)
    (tmp_path / "unpacked").mkdir()
    subprocess.run(["tar", "-xf", path, "-C", tmp_path / "unpacked"], check=True)
    assert read_rows(path) == read_rows(tmp_path / "unpacked")
    assert len(load_dataset(path)) == 7


@needs_gnu_tar
@pytest.mark.parametrize("option", ["--format=gnu", "--sparse-version=0.1", "--sparse-version=1.0"])
def test_read_bytes_restores_sparse_member(tmp_path, rng, option):
    with open(tmp_path / "a.bmp", "wb") as file:
        for index in range(8):
            file.seek(40_000 * index + 9000)
            file.write(rng.bytes(700))
        file.truncate(400_000)
    options = ["--sparse", "--hole-detection=raw", *["--format=pax"] * ("version" in option), option]
    subprocess.run(["tar", "-cf", "a.tar", *options, "a.bmp"], cwd=tmp_path, check=True)
    assert read_rows(tmp_path / "a.tar")[1] == [(tmp_path / "a.bmp").read_bytes()]


def test_load_dataset_reports_external_and_cyclic_links_as_missing(tmp_path):
    (tmp_path / "outside.png").write_bytes(b"outside")
    targets = {"a.png": "../outside.png", "b.png": str(tmp_path / "outside.png"), "c.png": "c.png"}
    path = write_tar(tmp_path / "a.tar", [(name, (tarfile.SYMTYPE, target)) for name, target in targets.items()])
    assert load_dataset(path).missing_rows() == [0, 1, 2]


def test_archive_limits_paths_through_linked_directories(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 1000)
    entries = [(f"{depth}/{name}", (tarfile.SYMTYPE, f"../{depth + 1}")) for depth in range(30) for name in "ab"]
    with pytest.raises(MemoryError):
        archives.Archive(str(write_tar(tmp_path / "a.tar", entries)))


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_load_dataset_decodes_zip_names_and_links(tmp_path, encoding):
    label, path = "neumonía", tmp_path / "a.zip"
    placeholder = "x" * len(label.encode(encoding))
    link = zipfile.ZipInfo(f"{placeholder}/link.png")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(link, "../normal/a.png")
        archive.writestr("normal/a.png", b"content")
    Path(path).write_bytes(path.read_bytes().replace(placeholder.encode(), label.encode(encoding)))
    columns, contents = read_rows(path)
    assert (columns["label"], contents) == ([label, "normal"], [b"content"] * 2)
