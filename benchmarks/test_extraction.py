"""Times complete commands on all cores, including start-up, with a warm page cache."""

import csv
import gzip
import shutil
import tarfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from dicom_files import make_radiograph, save_dicom
from processes import run_python
from sample_data import DATA_DIRECTORY, create_opencv_hog, load_xray, requires_real_data
from scipy.linalg import blas, eigh

from fastcxr import DCV, open_features
from fastcxr.datasets.dataset import Dataset
from fastcxr.features.perceptual_hash import PERCEPTUAL_HASH_LENGTH
from fastcxr.io.image.types import ImageRecord
from fastcxr.store.reader import FeatureStore
from fastcxr.store.writer import ChunkWriter, create_store
from fastcxr.tables.table import Table

TOPIC = "Extraction"


@pytest.fixture
def work_directory(tmp_path):
    (tmp_path / "in").mkdir()
    yield tmp_path
    shutil.rmtree(tmp_path)


def get_source_paths(extension, directory):
    if extension == "png" and DATA_DIRECTORY:
        return sorted((DATA_DIRECTORY / "originals" / "nih").iterdir())
    rng, paths = np.random.default_rng(0), [directory / f"{index}.{extension}" for index in range(12)]
    for index, path in enumerate(paths):
        image = load_xray(index, 1024 if extension == "png" else 2500)
        if extension == "dcm":
            stored = image.astype(np.uint16) * 16 + rng.integers(16, size=image.shape, dtype=np.uint16)
            # Half of them need a window and an inversion, which the peer skips.
            display_tags = (
                {"photometric": "MONOCHROME1", "WindowCenter": 2000, "WindowWidth": 3500} if index % 2 else {}
            )
            save_dicom(make_radiograph(stored, **display_tags), path)
        else:
            cv2.imwrite(str(path), cv2.add(image, rng.integers(3, size=image.shape, dtype=np.uint8)))
    return paths


@pytest.mark.parametrize(
    ("extension", "count", "description", "features"),
    [
        ("png", 4000, "PNGs of 1024²", "hog"),
        ("png", 4000, "PNGs of 1024² to `aligned`", "aligned"),
        ("jpg", 1000, "JPEGs of 2500²", "hog"),
        ("dcm", 1000, "uncompressed DICOMs of 2500²", "hog"),
    ],
)
def test_extract(compare_timing, work_directory, extension, count, description, features):
    create_opencv_hog((400, 400))  # skips if the peer cannot run
    files = get_source_paths(extension, work_directory)
    for row in range(count):
        (work_directory / "in" / f"{row:06}.{extension}").symlink_to(files[row % len(files)])
    compare_timing(
        f"`extract`, {count:,} {description}, all cores",
        lambda: run_python(
            "-m",
            "fastcxr",
            "extract",
            work_directory / "in",
            "--features",
            features,
            "-o",
            work_directory / "store",
            "--overwrite",
        ),
        {
            "threaded OpenCV script": lambda: run_python(
                Path(__file__).parent / "opencv_script.py", work_directory / "in", work_directory / "out.npy"
            )
        },
        rounds=2,
        peer_rounds=1,
    )


@pytest.mark.parametrize("count", [4000, pytest.param(112_120, marks=pytest.mark.scale)])
def test_extract_from_archives(compare_timing, record_measurement, work_directory, count):
    """Uses NIH's layout: a table and twelve archives, whose file order differs from the table's."""
    files, names = get_source_paths("png", work_directory), [f"{row:06}.png" for row in range(count)]
    (work_directory / "packed").mkdir()
    for directory in ("in", "packed"):
        (work_directory / directory / "table.csv").write_text("\n".join(["path", *names]))
    for row, name in enumerate(names):
        (work_directory / "in" / name).symlink_to(files[row % len(files)])
    for archive_index, member_names in enumerate(np.array_split(np.random.default_rng(0).permutation(names), 12)):
        with tarfile.open(
            work_directory / "packed" / f"images_{archive_index:03}.tar.gz", "w:gz", dereference=True, compresslevel=1
        ) as archive:
            for name in member_names:
                archive.add(work_directory / "in" / name, f"images/{name}")

    def run_extract(directory, **options):
        table = work_directory / directory / "table.csv"
        return run_python("-m", "fastcxr", "extract", table, "-o", work_directory / "store", "--overwrite", **options)

    description = f"`extract`, {count:,} PNGs of 1024² in twelve .tar.gz"
    compare_timing(
        description,
        lambda: run_extract("packed"),
        {"from unpacked files": lambda: run_extract("in")},
        rounds=1,
        peer_rounds=1,
    )
    record_measurement(f"{description}: {run_extract('packed', measure_memory=True)[1]:.2f} GB at peak.")


@requires_real_data
@pytest.mark.scale
@pytest.mark.parametrize("count", [10_000, 112_120])
def test_extract_nih_table(record_measurement, work_directory, count):
    files = get_source_paths("png", work_directory)
    lines = (
        gzip.decompress((DATA_DIRECTORY / "metadata" / "Data_Entry_2017_v2020.csv.gz").read_bytes())
        .decode()
        .splitlines()
    )
    (work_directory / "table.csv").write_text("\n".join(lines[: count + 1]))
    for row, (name, *_) in enumerate(csv.reader(lines[1 : count + 1])):
        directory = work_directory / "in" / f"images_{row // 10_000 + 1:03}" / "images"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / name).symlink_to(files[row % len(files)])
    command = (
        "-m",
        "fastcxr",
        "extract",
        work_directory / "table.csv",
        "--root",
        work_directory / "in",
        "-o",
        work_directory / "store",
    )
    seconds, peak = run_python(*command, measure_memory=True)
    assert open_features(work_directory / "store").features.shape == (count, 20_736)
    record_measurement(
        f"`extract` of {count:,} NIH rows: {seconds:.0f} s, {count / seconds:.0f} a second, {peak:.2f} GB at peak."
    )


@pytest.mark.scale
def test_dcv_fit_from_store(compare_timing, record_measurement, work_directory):
    row_count, feature_count, rng = 112_120, 4356, np.random.default_rng(0)
    dataset = Dataset("", Table({"path": [""] * row_count}, [0] * row_count), {"path": "path"}, [""] * row_count)
    create_store(work_directory / "store", dataset.to_store_manifest(), list(map(str, range(feature_count))), {}, None)
    writer = ChunkWriter(FeatureStore(work_directory / "store"))
    for index in range(writer.store.n_chunks):
        count = len(range(row_count)[writer.store.get_chunk_slice(index)])
        writer.write(
            index,
            rng.random((count, feature_count), dtype=np.float32),
            np.zeros((count, PERCEPTUAL_HASH_LENGTH)),
            [ImageRecord()] * count,
        )
    block = rng.random((8624, feature_count))

    def run_blas_and_lapack():
        scatter = np.zeros((feature_count, feature_count), order="F")
        for _ in range(13):
            scatter = blas.dsyrk(1, block.T, beta=1, c=scatter, lower=True, overwrite_c=True)
        eigh(scatter, driver="evd", overwrite_a=True)

    matrix = open_features(work_directory / "store").features
    compare_timing(
        "DCV fit from a store, 112,120 × 4,356",
        lambda: DCV().fit(matrix, np.arange(row_count) % 4),
        {"`dsyrk` and `eigh` alone": run_blas_and_lapack},
        1,
    )
    program = (
        f"import sys, fastcxr as f; f.DCV().fit(f.open_features(sys.argv[1]).features, [0, 1, 2, 3] * {row_count // 4})"
    )
    _, peak = run_python("-c", program, work_directory / "store", measure_memory=True)
    record_measurement(f"The DCV fit from a store takes {peak:.2f} GB at peak.")
