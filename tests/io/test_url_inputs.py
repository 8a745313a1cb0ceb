"""Inputs by URL, on fsspec's memory file system."""

import io
import logging
import os
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dicom_files import make_radiograph, serialize_dicom
from imagecodecs import png_encode
from numpy.testing import assert_array_equal

import fastcxr
from fastcxr.exceptions import InputError, MissingDependencyError, StorageError, TableError
from fastcxr.io import filesystem
from fastcxr.io.remote import clients, errors, objects, prefetch, random_access
from fastcxr.io.remote.types import Content, ObjectInfo
from fastcxr.io.urls import resolve_path

fsspec = pytest.importorskip("fsspec")
ROOT = "memory://bucket"


def make_png(seed):
    return png_encode(np.random.default_rng(seed).integers(256, size=(64, 64), dtype=np.uint8))


def make_dicom(patient):
    return serialize_dicom(make_radiograph(np.arange(4096, dtype=np.uint16).reshape(64, 64), PatientID=patient))


def make_archive(suffix, files):
    stream = io.BytesIO()
    if suffix == "zip":
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    else:
        with tarfile.open(fileobj=stream, mode="w:gz" if suffix == "tar.gz" else "w") as archive:
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return stream.getvalue()


IMAGES = {"a/1 #?%20[é].png": make_png(0), "a/2.png": make_png(1), "b/3.png": make_png(2), "b/deep/4.png": make_png(3)}
TABLE = b"path,label\na/1 #?%20[\xc3\xa9].png,x\n./b/../a//2.png,y\nb\\3.PNG,x\n4,y\n"
LAYOUTS = {
    "directory": ("", IMAGES | {".hidden/5.png": b"", "notes.txt": b"text", "a/empty": b""}),
    "table": ("/t.csv", IMAGES | {"t.csv": TABLE}),
    "image": ("/a/2.png", IMAGES),
    "sidecars": ("", {"1.png": make_png(0), "1.cls": b"x", "1.json": b'{"patient": 7}', "2.png": make_png(1)}),
    "masks": ("", {"images/1.png": make_png(0), "masks/1.png": make_png(1)}),
    "dicom_without_suffix": ("", {"a/IM1": make_dicom("P1"), "a/IM2": make_dicom("P2"), "b/IM1": make_dicom("P1")}),
    "duplicate_tree": ("", IMAGES | {f"copy/{name}": data for name, data in IMAGES.items()}),
    "zip": ("/i.zip", {"i.zip": make_archive("zip", IMAGES)}),
    "tar": ("/i.tar/b", {"i.tar": make_archive("tar", IMAGES)}),
    "archive_directory": ("", {"i.tar.gz": make_archive("tar.gz", IMAGES)}),
    "table_and_archive": ("/t.csv", {"t.csv": b"path\n3.png\n2.png\n", "i.tar.gz": make_archive("tar.gz", IMAGES)}),
    "table_in_archive": ("/i.zip/t.csv", {"i.zip": make_archive("zip", IMAGES | {"t.csv": b"path\n3.png\n"})}),
}


@pytest.fixture
def upload(monkeypatch):
    """A function that writes files under ROOT."""
    monkeypatch.setattr(errors, "INITIAL_BACKOFF_SECONDS", 0)
    monkeypatch.setattr(random_access, "BLOCK_BYTES", 1000)
    memory = fsspec.filesystem("memory")
    objects.clear_metadata_cache()
    yield lambda files: [memory.pipe_file(f"/bucket/{name}", data) for name, data in files.items()]
    memory.store.clear()


@pytest.fixture
def fail_reads(monkeypatch):
    """A function that makes reads of the keys with a suffix time out, and returns the list of those attempts."""
    memory_class = type(fsspec.filesystem("memory"))
    read_file, attempts, suffixes = memory_class.cat_file, [], []

    def read_or_fail(self, path, *arguments, **options):
        if path.endswith(tuple(suffixes)):
            attempts.append(path)
            raise TimeoutError
        return read_file(self, path, *arguments, **options)

    def set_suffixes(*new_suffixes):
        suffixes[:] = new_suffixes
        return attempts

    monkeypatch.setattr(memory_class, "cat_file", read_or_fail)
    return set_suffixes


@pytest.mark.skipif(os.name == "nt", reason="the file names are invalid on Windows")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_dataset_matches_local_files(layout, upload, tmp_path):
    source, files = LAYOUTS[layout]
    upload(files)
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)

    remote, local = fastcxr.load_dataset(ROOT + source), fastcxr.load_dataset(f"{tmp_path}{source}")

    assert remote.table.columns == local.table.columns
    assert remote.paths == [os.path.normpath(path).replace(str(tmp_path), ROOT) for path in local.paths]
    assert remote.missing_rows() == []
    assert_array_equal(fastcxr.HOG(size=32).transform(remote.paths), fastcxr.HOG(size=32).transform(local.paths))


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_load_dataset_follows_links_in_file_url(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "in").mkdir()
    (tmp_path / "images/1.png").write_bytes(make_png(0))
    os.utime(tmp_path / "images/1.png", (1, 1))
    (tmp_path / "in/0.png").symlink_to(tmp_path / "images/1.png")
    (tmp_path / "in/a").symlink_to(tmp_path / "images")
    assert fastcxr.load_dataset(f"file://{tmp_path}/in").names == ["0.png", "a/1.png"]


def test_load_dataset_reads_root_join_and_filter_by_url(upload):
    upload(IMAGES | {"j.csv": b"path,age\na/2.png,40\nb/3.png,50\n", "list.txt": b"b/3.png\n"})
    table = pd.DataFrame({"path": ["a/2.png", "b/3.png"]})
    dataset = fastcxr.load_dataset(table, root=f"{ROOT}/", join=f"{ROOT}/j.csv", where=f"path in @{ROOT}/list.txt")
    assert (dataset.paths, dataset.table.columns["age"]) == ([f"{ROOT}/b/3.png"], ["50"])


def test_load_dataset_labels_url_list_by_directory(upload):
    upload(IMAGES)
    dataset = fastcxr.load_dataset([f"{ROOT}/a/2.png", f"{ROOT}/b/3.png", f"{ROOT}/b/9.png"])
    assert (dataset.role("label"), dataset.missing_rows()) == (["a", "b", "b"], [2])


def test_manifest_keeps_urls_and_requests_no_link_column(upload, run, tmp_path, monkeypatch):
    upload(IMAGES)
    create_client, protocols = clients._create_client, set()
    monkeypatch.setattr(clients, "_create_client", lambda url: protocols.add(url[:4]) or create_client(url))
    (tmp_path / "t.csv").write_text(f"path,link,copy\n{ROOT}/a/2.png,http://127.0.0.1:9/2.png,s3://b/a.zip/2.png\n")
    run("manifest", tmp_path / "t.csv", "-o", tmp_path / "out.csv")
    assert fastcxr.load_dataset(tmp_path / "out.csv").paths == [f"{ROOT}/a/2.png"]
    assert protocols <= {"memo"}


@pytest.mark.parametrize("url", ["http://127.0.0.1:9/a.png", "ftp://127.0.0.1:9/a.png"])
def test_load_dataset_rejects_row_that_names_a_host(url):
    with pytest.raises(TableError, match="root"):
        fastcxr.load_dataset(pd.DataFrame({"path": ["a.png", url]}))


@pytest.mark.parametrize(
    "url",
    [
        "http://user:SECRET@127.0.0.1:9/a.png",
        "http://SECRET@127.0.0.1:9/a.png",
        "http://127.0.0.1:9/a.png?s=SECRET",
        "s3://key:SECRET/a+b@bucket/a.png",
        "s3://bucket/a.png?X-Amz-Date=1&X-Amz-Signature=SECRET",
        "simplecache::s3://SECRET/a.png",
        "zip://a.png::s3://SECRET/a.zip",
    ],
)
def test_url_with_secret_or_chain_is_rejected_without_quoting_it(url, caplog):
    caplog.set_level(logging.DEBUG)
    for call in (
        lambda: fastcxr.read_image(url),
        lambda: fastcxr.HOG().transform([url]),
        lambda: fastcxr.load_dataset(url),
        lambda: fastcxr.load_dataset([url]),
        lambda: fastcxr.load_dataset(["a.png"], root=url),
        lambda: fastcxr.load_dataset(["a.png"], join=url),
        lambda: fastcxr.load_dataset(pd.DataFrame({"path": [url]})),
    ):
        with pytest.raises(InputError) as error:
            call()
        assert "SECRET" not in str(error.value) + caplog.text


def test_resolve_path_encodes_names_for_http_only():
    assert resolve_path("https://host/a", "../b/1 #?%.png") == "https://host/b/1%20%23%3F%25.png"
    assert resolve_path("s3://bucket/a", "../../1 #?%.png") == "s3://bucket/1 #?%.png"


def test_stores_models_and_outputs_reject_urls(upload, run, study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    upload({"s/zarr.json": b"{}", "s/features/zarr.json": b"{}", "s/outcomes/zarr.json": b"{}"})
    for call in (
        lambda: fastcxr.extract(study, "s3://bucket/store"),
        lambda: fastcxr.extract(study, Path("s3://bucket/store")),
        lambda: fastcxr.extract(study, "simplecache::s3://bucket/store"),
        lambda: fastcxr.extract(study, "store", model="s3://bucket/model"),
        lambda: fastcxr.open_features("s3://bucket/store"),
        lambda: fastcxr.load_dataset(f"{ROOT}/s"),
        lambda: fastcxr.load_dataset(Path("s3://bucket/t.csv")),
        lambda: fastcxr.load_model("s3://bucket/model"),
        lambda: fastcxr.save_model(fastcxr.HOG(), "s3://bucket/model"),
        lambda: fastcxr.write_phantom_study("s3://bucket/phantoms"),
    ):
        with pytest.raises(InputError, match="://"):
            call()
    for command in ("manifest", "lungs", "train"):
        assert "s3://" in run(command, study, "-o", "s3://bucket/out.csv", status=2).output
    assert os.listdir() == []


def test_read_image_reports_missing_package_and_unknown_protocol(monkeypatch):
    with pytest.raises(StorageError):
        fastcxr.read_image("unknown://bucket/a.png")
    registry = sys.modules["fsspec.registry"].known_implementations
    monkeypatch.setitem(registry, "absent", {"class": "absent_package.FileSystem", "err": "Install absent_package"})
    with pytest.raises(MissingDependencyError, match="absent_package"):
        fastcxr.read_image("absent://bucket/a.png")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(MissingDependencyError, match=r"\[s3\]"):
        fastcxr.load_dataset("s3://unused-bucket/t.csv")


@pytest.mark.slow
def test_local_input_does_not_import_fsspec(study):
    code = "import sys, fastcxr; fastcxr.HOG().transform(fastcxr.load_dataset(sys.argv[1]).paths[:2])"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'fsspec' not in sys.modules", study], check=True)


@pytest.mark.parametrize(
    ("layout", "suffix"),
    [("directory", "2.png"), ("dicom_without_suffix", "IM2"), ("duplicate_tree", "2.png"), ("sidecars", ".json")]
    + [(name, ("zip", "tar", "gz")) for name in ("zip", "tar", "table_and_archive")],
)
def test_timeout_raises_storage_error_and_next_call_succeeds(layout, suffix, upload, fail_reads):
    source, files = LAYOUTS[layout]
    upload(files)
    attempts = fail_reads(*[suffix] if isinstance(suffix, str) else suffix)
    with pytest.raises(errors.TransientStorageError):
        fastcxr.HOG(size=32).transform(fastcxr.load_dataset(ROOT + source).paths)
    assert len(attempts) >= errors.MAX_ATTEMPTS
    fail_reads()
    assert np.isfinite(fastcxr.HOG(size=32).transform(fastcxr.load_dataset(ROOT + source).paths)).all()


@pytest.mark.slow
def test_extract_reuses_rows_of_files_that_moved_to_a_url(upload, tmp_path):
    files = {f"{index}/{index}.png": make_png(index) for index in range(3)}
    upload(files)
    for name, data in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        (tmp_path / "in" / name).write_bytes(data)
    fastcxr.extract(tmp_path / "in", tmp_path / "store", size=32, n_jobs=1)
    assert fastcxr.extract(ROOT, tmp_path / "store", size=32, n_jobs=1).extracted == 0
    assert fastcxr.load_dataset(tmp_path / "store").paths == [f"{ROOT}/{name}" for name in files]


@pytest.mark.slow
def test_extract_records_failed_rows_and_masks_as_for_local_files(upload, tmp_path):
    corrupt_zip = bytearray(make_archive("zip", {"1.png": make_png(0)}))
    corrupt_zip[1000] ^= 1
    names = ["absent.png", "empty.png", "i.zip/1.png", *(f"{index}.png" for index in range(20))]
    table = "\n".join(["path,mask", *(f"{name},m{index % 15}.png" for index, name in enumerate(names))])
    files = {"t.csv": table.encode(), "empty.png": b"", "i.zip": bytes(corrupt_zip)}
    files |= {f"{index}.png": make_png(index) for index in range(20)}
    files |= {f"m{index}.png": png_encode(255 * np.tri(64, k=index, dtype=np.uint8)) for index in range(14)}
    upload(files)
    (tmp_path / "in").mkdir()
    for name, data in files.items():
        (tmp_path / "in" / name).write_bytes(data)
    extract = partial(fastcxr.extract, features=fastcxr.Radiomics(mask_column="mask", size=32), n_jobs=1)

    remote, local = extract(f"{ROOT}/t.csv", tmp_path / "remote"), extract(tmp_path / "in/t.csv", tmp_path / "local")

    assert remote.failed == local.failed == 4
    assert_array_equal(remote.store.features[:], local.store.features[:])
    assert fastcxr.load_dataset(tmp_path / "remote").missing_rows() == [0]
    assert remote.store.read_outcomes()[2].file_stat


def test_load_dataset_lists_many_directories_recursively(upload, monkeypatch):
    upload(IMAGES)
    monkeypatch.setattr(objects, "_MAX_SEPARATE_LISTINGS", 2)
    list_entries, listed_urls = objects._list_entries, []
    monkeypatch.setattr(
        objects, "_list_entries", lambda url, **options: listed_urls.append(url) or list_entries(url, **options)
    )
    table = pd.DataFrame({"path": [f"{ROOT}/{name}" for name in [*IMAGES, "c/absent.png"]]})
    assert fastcxr.load_dataset(table).missing_rows() == [4]
    assert listed_urls == [ROOT]


def test_load_dataset_does_not_drop_tags_after_timeout(upload, fail_reads):
    upload({"1.dcm": make_dicom("P1"), "2.dcm": make_dicom("P1")})
    fail_reads("2.dcm")
    with pytest.raises(StorageError):
        fastcxr.load_dataset(ROOT)


def test_transform_distinguishes_missing_mask_from_timeout(upload, fail_reads):
    upload({"1.png": make_png(0), "m.png": png_encode(np.full((64, 64), 255, np.uint8))})
    radiomics, image = fastcxr.Radiomics(mask_column="mask", size=32), f"{ROOT}/1.png"
    assert np.isfinite(radiomics.transform(pd.DataFrame({"path": [image], "mask": [f"{ROOT}/m.png"]}))).all()
    with pytest.raises(fastcxr.ImageError):
        radiomics.transform(pd.DataFrame({"path": [image], "mask": [f"{ROOT}/absent.png"]}))
    fail_reads("m.png")
    with pytest.raises(StorageError):
        radiomics.transform(pd.DataFrame({"path": [image], "mask": [f"{ROOT}/m.png"]}))


def test_translate_error_does_not_take_missing_token_file_for_missing_object():
    error = FileNotFoundError(2, "No such file or directory", "/run/token")
    assert type(errors.translate_error(error, "s3://bucket/a.png")) is StorageError


@pytest.mark.parametrize("suffix", ["zip", "tar"])
def test_read_image_notices_replaced_archive(suffix, upload):
    for seed in (0, 1):
        upload({f"i.{suffix}": make_archive(suffix, {"padding": bytes(700 * seed), "1.png": make_png(seed)})})
        assert_array_equal(fastcxr.read_image(f"{ROOT}/i.{suffix}/1.png"), fastcxr.read_image(make_png(seed)))


def test_read_url_does_not_download_object_over_limit(upload, fail_reads):
    upload(IMAGES)
    fail_reads(".png")
    assert filesystem.read_url(f"{ROOT}/a/2.png", max_bytes=100).data is None


def test_prefetcher_limits_memory_and_releases_it(monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_PREFETCHED_BYTES", 3 * 2**22)
    prefetcher, urls, fetched_urls = prefetch.Prefetcher(), [f"{ROOT}/{index}" for index in range(100)], []
    has_three_downloads = threading.Barrier(3, timeout=30)

    def fetch(url, max_bytes):
        if url in urls[:3]:
            has_three_downloads.wait()
        fetched_urls.append(url)
        return Content(ObjectInfo(1, ""), url.encode())

    with prefetcher.open_plan(urls, fetch, reader_count=1):
        for index, url in enumerate(urls[:50]):
            assert prefetcher.wait_for_content(url, remove=True).data == url.encode()
            assert len(fetched_urls) <= index + 3
    assert prefetcher.reserved_bytes == 0
