"""Extraction end to end: failed files, interruption, shards, Dask, export, and stores as input."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import psutil
import pytest
import zarr
from dicom_files import make_radiograph, save_dicom
from directory_contents import read_directory_contents
from faulty_features import FaultyFeature
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import encaps, uid
from release_cases import mark_release
from repository_paths import FORMATS_DIRECTORY
from sample_data import DATA_DIRECTORY, load_xray

import fastcxr
from fastcxr import DCV, HOG, Codebook, open_features
from fastcxr._utils import memory as _memory
from fastcxr.exceptions import StoreError
from fastcxr.extraction.worker import RowFailedError
from fastcxr.recipes import stores
from fastcxr.store.reader import CorruptStoreError

SIZE_OPTION = ("--set", "size=96")


def start_extract(*arguments, **options):
    """Start `fastcxr extract` in a subprocess."""
    command = [sys.executable, "-m", "fastcxr", "extract", *map(str, arguments)]
    # In a shell's background job Ctrl-C is ignored, and the child would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def wait_for_chunks(store, count, process):
    deadline = time.monotonic() + 120
    while len(list(store.glob("outcomes/c/*/0"))) < count and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture(scope="module")
def store(study, tmp_path_factory):
    return fastcxr.extract(study, tmp_path_factory.mktemp("stores") / "store", size=96).store.path


@pytest.fixture(scope="module")
def large_dataset(tmp_path_factory):
    """Return a manifest of 900 rows, and the files of its store from an uninterrupted extraction."""
    directory = tmp_path_factory.mktemp("long")
    for index in range(7):
        cv2.imwrite(str(directory / f"{index}.png"), load_xray(index, 700))
    (directory / "manifest.csv").write_text("path\n" + "".join(f"{row % 7}.png\n" for row in range(900)))
    fastcxr.extract(directory / "manifest.csv", directory / "reference", size=96)
    return directory / "manifest.csv", read_directory_contents(directory / "reference")


@pytest.fixture
def manifest_copy(study, tmp_path):
    """Return the manifest of a modifiable copy of the dataset."""
    return shutil.copytree(study.parent, tmp_path / "study") / "manifest.csv"


def test_open_features_returns_features_rows_names_and_settings(store, study):
    opened_store, expected = open_features(store), HOG(size=96).transform(fastcxr.load_dataset(study).paths)
    assert_array_equal(opened_store.features, expected)
    assert_array_equal(zarr.open_group(store, mode="r")["features"][:], expected)
    mask = np.arange(len(expected)) % 3 == 0
    for index in (3, -1, np.s_[5:40:7], [30, 2, 2], mask, np.s_[:, 7], np.s_[4:9, ::100], np.s_[2, 3], np.s_[:0]):
        assert_array_equal(opened_store.features[index], expected[index])
    assert opened_store.feature_names == HOG(size=96).get_feature_names_out().tolist()
    assert opened_store.rows.iloc[:, :4].to_dict("list") == pd.read_csv(study).to_dict("list")
    assert set(zip(opened_store.rows.status, opened_store.rows.decoding, opened_store.rows.height, strict=True)) == {
        ("ok", "PNG, 8 bits", 200)
    }
    assert opened_store.settings["features"]["hog"]["size"] == 96


def test_open_features_reads_every_format_version():
    for path in FORMATS_DIRECTORY.glob("v*.zarr"):
        opened_store = open_features(path)
        assert opened_store.rows.status.tolist() == ["ok"] * 6 + ["failed"]
        assert_allclose(
            opened_store.features[:6], HOG(size=32).transform(np.load(path.parent / "images.npy")), atol=1e-5
        )
    assert path.name


@pytest.mark.slow
@pytest.mark.operating_system
@pytest.mark.compatibility
def test_extract_isolates_failed_rows_and_retries_repaired_files(run, manifest_copy, store, tmp_path):
    paths = list(map(Path, fastcxr.load_dataset(manifest_copy).paths))
    original_bytes = paths[1].read_bytes()
    paths[1].write_bytes(original_bytes[:500])
    paths[2].rename(tmp_path / "moved.png")
    command = ("extract", manifest_copy, "-o", tmp_path / "out", *SIZE_OPTION)
    assert "--strict" in run(*command, "--strict", status=1).stderr
    result = run(*command, status=1)
    assert result.stderr.index("No file was found for 1 row") < result.stderr.index("features, ")
    assert "2 failed" in result.stdout
    opened_store = open_features(tmp_path / "out")
    assert opened_store.rows.status[:4].tolist() == ["ok", "failed", "failed", "ok"]
    assert "truncated" in opened_store.rows.error[1].lower()
    assert np.isnan(opened_store.features[1:3]).all()
    assert_array_equal(opened_store.features[3:], open_features(store).features[3:])
    assert "truncated" in run("evaluate", tmp_path / "out", "--skip-missing", status=2).stderr.lower()
    run("evaluate", tmp_path / "out", "--skip-unreadable", "--folds", 3, status=1)

    (tmp_path / "moved.png").rename(paths[2])
    assert "truncated" in run(*command, "--strict", status=1).stderr.lower()
    paths[1].write_bytes(original_bytes)
    assert "Resuming: 8 images" in run(*command).stderr
    assert_array_equal(open_features(tmp_path / "out").features, open_features(store).features)


def test_extract_reports_missing_codec_once_without_dicom_tags(run, tmp_path):
    (tmp_path / "in").mkdir()
    dataset = make_radiograph(load_xray(0, 64), 8)
    save_dicom(dataset, tmp_path / "in" / "uncompressed")
    save_dicom(make_radiograph(np.zeros((64, 64), np.uint8), 8), tmp_path / "in" / "white")
    dataset.PixelData, dataset.file_meta.TransferSyntaxUID = encaps.encapsulate([b"\xff\x4f"]), uid.MPEG2MPML
    for index in range(7):
        save_dicom(dataset, tmp_path / "in" / f"IM{index}")
    output = run("extract", tmp_path / "in", "-o", tmp_path / "out", status=1).output
    rows = open_features(tmp_path / "out").rows
    (codec_error,) = set(rows.error) - {""}
    assert "MPEG2" in codec_error
    assert output.count(codec_error.rstrip(".")) == 1
    assert re.search(r"\b7 (images )?of 9\b", output)
    assert rows.path[rows.blank].tolist() == ["white"]
    assert "white" in output
    assert "dentifying" not in output + open_features(tmp_path / "out").rows.to_csv()


@pytest.mark.slow
@pytest.mark.operating_system
def test_extract_fails_only_crashing_row_and_retries_it(manifest_copy, tmp_path):
    cv2.imwrite(fastcxr.load_dataset(manifest_copy).paths[3], np.zeros((64, 64), np.uint8))
    (switch := tmp_path / "switch").touch()
    rows = fastcxr.extract(manifest_copy, tmp_path / "store", FaultyFeature(str(switch))).store.rows
    assert np.flatnonzero(rows.error).tolist() == [3]
    assert "crashed" in rows.error[3]
    switch.unlink()
    assert fastcxr.extract(manifest_copy, tmp_path / "store", FaultyFeature(str(switch))).failed == 0


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["bug", "cuda", "disk", "crash"])
def test_extract_aborts_on_extractor_error_and_leaves_rows_pending(study, tmp_path, fault):
    (switch := tmp_path / "switch").touch()
    features = FaultyFeature(str(switch), fault, always=True)
    with pytest.raises(Exception, match="exited with status" if fault == "crash" else "the fault"):
        fastcxr.extract(study, tmp_path / "store", features, n_jobs=1)
    assert set(open_features(tmp_path / "store", allow_incomplete=True).rows.status) == {"pending"}
    switch.unlink()
    assert fastcxr.extract(study, tmp_path / "store", features).failed == 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, mark_release(1), mark_release(2)])
@pytest.mark.operating_system
def test_extract_resumes_to_identical_bytes_after_random_kills(large_dataset, tmp_path, seed):
    (manifest, expected), store_path, rng = large_dataset, tmp_path / "store", np.random.default_rng(seed)
    for chunk_count, interruption in zip(
        np.sort(rng.integers(1, 45, 3)), rng.permutation(["all", "parent", "ctrl-c"]), strict=True
    ):
        process = start_extract(manifest, "-o", store_path, *SIZE_OPTION)
        wait_for_chunks(store_path, chunk_count, process)
        time.sleep(rng.uniform(0, 0.02))
        workers = psutil.Process(process.pid).children()
        if interruption == "ctrl-c" and sys.platform != "win32":  # there it would reach the whole console
            process.send_signal(signal.SIGINT)
        else:
            process.kill()
        for worker in workers if interruption == "all" else []:
            worker.kill()
        assert "Traceback" not in process.communicate(timeout=60)[0]  # returns only once the workers have exited too
        with pytest.raises(StoreError, match=r"incomplete: [\d,]+ of 900 rows \(\d+-"):
            open_features(store_path)
    incomplete_store = open_features(store_path, allow_incomplete=True)
    assert np.isnan(incomplete_store.features[-1]).all()
    assert incomplete_store.rows.status.iloc[-1] == "pending"
    assert 0 < fastcxr.extract(manifest, store_path, size=96).extracted < 900
    assert read_directory_contents(store_path) == expected


@pytest.mark.slow
@pytest.mark.operating_system
def test_extract_restarts_killed_worker_without_failing_rows(large_dataset, tmp_path):
    process = start_extract(large_dataset[0], "-o", tmp_path / "store", *SIZE_OPTION)
    wait_for_chunks(tmp_path / "store", 3, process)
    processes = [parent := psutil.Process(process.pid), *parent.children()]
    if sys.platform != "win32":  # there asyncio wakes itself through a loopback socket
        assert not [connection for monitored in processes for connection in monitored.net_connections("inet")]
    processes[1].kill()
    process.communicate(timeout=120)
    assert process.returncode == 0
    assert read_directory_contents(tmp_path / "store") == large_dataset[1]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [100, 20_000])
def test_extract_resumes_after_write_error(large_dataset, tmp_path, limit):
    """A file size limit simulates a full disk, during the creation of the store or while writing a chunk."""
    resource = pytest.importorskip("resource")
    process = start_extract(
        large_dataset[0],
        "-o",
        tmp_path / "store",
        *SIZE_OPTION,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    output = process.communicate(timeout=120)[0]
    assert (process.returncode, "Traceback" in output, "File too large" in output) == (2, False, True)
    fastcxr.extract(large_dataset[0], tmp_path / "store", size=96)
    assert read_directory_contents(tmp_path / "store") == large_dataset[1]
    assert os.listdir(tmp_path) == ["store"]


def test_extract_rejects_insufficient_disk_space_before_writing(run, study, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    assert "1 kB" in run("extract", study, "-o", tmp_path / "store", status=2).stderr
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_extract_rejects_changed_parameters_and_names_them(run, manifest_copy, tmp_path):
    command = ("extract", manifest_copy, "-o", tmp_path / "store", *SIZE_OPTION)
    run(*command)
    expected = read_directory_contents(tmp_path / "store")
    assert "hog.cell_size was 16, now 8" in run(*command, "--set", "cell_size=8", status=2).stderr
    assert "reading.exif was True, now False" in run(*command, "--no-exif", status=2).stderr
    os.utime(fastcxr.load_dataset(manifest_copy).paths[0], (0, 0))
    assert "Resuming: 0 images" in run(*command).stderr
    assert read_directory_contents(tmp_path / "store") == expected
    run(*command, "--set", "cell_size=8", "--overwrite")
    assert (
        "not a feature store"
        in run("extract", manifest_copy, "-o", manifest_copy.parent, "--overwrite", status=2).stderr
    )


def test_open_features_names_corrupt_chunk(store, tmp_path):
    file = shutil.copytree(store, tmp_path / "store") / "features/c/1/0"
    file.write_bytes(b"\0\0" + file.read_bytes()[2:])
    with pytest.raises(CorruptStoreError, match="features/c/1/0"):
        open_features(tmp_path / "store").features[:]


@pytest.mark.slow
@pytest.mark.parametrize("first", [mark_release(0), 1])
@pytest.mark.operating_system
def test_extract_writes_identical_store_with_concurrent_shards(large_dataset, tmp_path, first):
    processes = [
        start_extract(large_dataset[0], "-o", tmp_path / "store", *SIZE_OPTION, "--shard", f"{first + i}/3", "-j", 1)
        for i in range(3)
    ]
    outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert sum(int(output.split("images ×")[0].split()[-1]) for output in outputs) == 900
    assert read_directory_contents(tmp_path / "store") == large_dataset[1]


@pytest.mark.slow
@pytest.mark.extras
def test_extract_completes_after_dask_worker_is_killed(large_dataset, tmp_path):
    pytest.importorskip("distributed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, dask = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", str(port)], *[["worker", address, "--nthreads", "1", "--no-nanny"]] * 2]
    cluster = [
        subprocess.Popen([*dask, *command, *loopback_options], stderr=subprocess.DEVNULL, cwd=tmp_path)
        for command in commands
    ]
    try:
        process = start_extract(large_dataset[0], "-o", tmp_path / "store", *SIZE_OPTION, "--scheduler", address)
        while not all(psutil.Process(worker.pid).children() for worker in cluster[1:]):
            assert process.poll() is None
            time.sleep(0.01)
        wait_for_chunks(tmp_path / "store", 5, process)
        cluster[1].kill()
        assert len(list(tmp_path.glob("store/outcomes/c/*/0"))) < 60
        output = process.communicate(timeout=120)[0]
        assert process.returncode == 0, output
    finally:
        for dask_process in cluster:
            dask_process.kill()
            dask_process.wait()
    assert read_directory_contents(tmp_path / "store") == large_dataset[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.extras
def test_extract_stops_dask_subprocesses_after_strict_failure(manifest_copy, tmp_path):
    distributed = pytest.importorskip("distributed")
    (empty_path := Path(fastcxr.load_dataset(manifest_copy).paths[0])).write_bytes(b"")
    original_children = psutil.Process().children()
    loopback_options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "processes": False}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **loopback_options) as cluster:
        with pytest.raises(RowFailedError, match=re.escape(empty_path.name)):
            fastcxr.extract(
                manifest_copy, tmp_path / "store", size=96, strict=True, scheduler=cluster.scheduler_address
            )
        state, deadline = cluster.workers[0].state, time.monotonic() + 60
        while state.executing_count or state.ready:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert set(psutil.Process().children()) <= set(original_children)


def test_export_writes_npy_and_csv(run, store, tmp_path):
    opened_store = open_features(store)
    run("export", store, "-o", tmp_path / "a.npy")
    assert_array_equal(np.load(tmp_path / "a.npy"), opened_store.features)
    run("export", store, "-o", tmp_path / "a.csv")
    assert pd.read_csv(tmp_path / "a.csv").fingerprint.tolist() == opened_store.rows.fingerprint.tolist()
    assert ".npy, .parquet or .csv" in run("export", store, "-o", tmp_path / "a.txt", status=2).stderr


@pytest.mark.extras
@pytest.mark.compatibility
def test_export_writes_parquet(run, store, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    run("export", store, "-o", tmp_path / "a.parquet")
    table, opened_store = pd.read_parquet(tmp_path / "a.parquet"), open_features(store)
    assert_array_equal(np.stack(table.features), opened_store.features)
    assert table.patient.tolist() == opened_store.rows.patient.tolist()
    assert (
        json.loads(parquet.read_schema(tmp_path / "a.parquet").metadata[b"fastcxr"])["feature_names"]
        == opened_store.feature_names
    )


@pytest.mark.slow
@pytest.mark.parametrize("in_memory", [True, False])
def test_workflows_accept_store_as_input(store, study, in_memory, monkeypatch):
    monkeypatch.setattr(stores, "_MAX_IN_MEMORY_VALUES", 10**9 * in_memory)
    from_store, from_images = (
        fastcxr.load_dataset(source, where="patient != phantom-003") for source in (store, study)
    )
    recipe = fastcxr.make_recipe("hog-dcv", size=96)
    expected = fastcxr.evaluate(from_images, recipe, folds=3).probabilities
    assert_allclose(fastcxr.evaluate(from_store, folds=3).probabilities, expected, atol=2e-3)
    expected = fastcxr.predict(fastcxr.train(from_images, recipe), study).p_clear
    model = fastcxr.train(from_store)
    for source in (study, store):
        assert_allclose(fastcxr.predict(model, source).p_clear, expected, atol=2e-3)


def test_evaluate_rejects_recipe_incompatible_with_store(run, store):
    assert re.search(r"cell_size\D+16\b", run("evaluate", store, "--set", "cell_size=8", status=2).stderr)
    assert "BagOfFeatures" in run("evaluate", store, "--recipe", "bof", status=2).stderr
    assert "--model" in run("extract", store, "-o", store, "--features", "bof", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "width"), [("hog-dcv", 1), ("bof", 200)])
def test_evaluate_rejects_training_images_of_extractor_model(run, study, tmp_path, recipe, width):
    train_filter, test_filter = "patient contains phantom-00", "not patient contains phantom-00"
    run("train", study, "--recipe", recipe, *SIZE_OPTION, "--where", train_filter, "-o", tmp_path / "model")
    run("extract", study, "--model", tmp_path / "model", "-o", tmp_path / "store")
    opened_store, paths = open_features(tmp_path / "store"), fastcxr.load_dataset(study).paths
    assert opened_store.features.shape[1] == len(opened_store.feature_names) == width
    assert_allclose(
        opened_store.features,
        stores.build_model_extractor(fastcxr.load_model(tmp_path / "model")).transform(paths),
        atol=1e-6,
    )
    assert "optimistically biased" in run("evaluate", tmp_path / "store", status=2).stderr
    run("evaluate", tmp_path / "store", "--where", test_filter, "--folds", 3)
    run("train", tmp_path / "store", "--where", test_filter, "-o", tmp_path / "second")
    assert f" {len(paths)} images" in run("predict", tmp_path / "second", study, "-o", tmp_path / "p.csv").stderr


def test_fit_reads_stored_matrix_in_blocks(large_dataset, monkeypatch):
    monkeypatch.setattr("fastcxr.kernels.cpu.kmeans._BLOCK_VALUES", 100_000)
    monkeypatch.setattr("fastcxr.linalg.streaming._BLOCK_VALUES", 1)
    matrix = open_features(large_dataset[0].parent / "reference").features.select_subset(columns=np.arange(800))
    X, y, original = matrix[:], np.arange(900) % 7 % 2, type(matrix).__getitem__
    sizes = []
    monkeypatch.setattr(
        type(matrix), "__getitem__", lambda self, i: sizes.append(len(block := original(self, i))) or block
    )
    assert_allclose(DCV().fit(matrix, y).transform(matrix), DCV().fit(X, y).transform(X), atol=1e-6)
    assert_array_equal(Codebook(3).fit(matrix).cluster_centers_, Codebook(3).fit(X).cluster_centers_)
    assert max(sizes) <= 300


def test_check_memory_reports_requirement_and_rejects_excess(monkeypatch, caplog):
    monkeypatch.setattr(_memory, "get_available_memory", lambda: 4e9)
    with pytest.raises(MemoryError, match=r"5\.2 GB.* 4 GB.*cell_size"):
        DCV().fit(np.broadcast_to(np.float32(0), (112_120, 20_736)), np.arange(112_120) % 2)
    _memory.check_memory(3e9, "The fit", "")
    assert "3 GB" in caplog.text


@pytest.mark.real_data
def test_commands_accept_published_manifests_unmodified(run, tmp_path):
    tables, originals = DATA_DIRECTORY / "metadata", DATA_DIRECTORY / "originals"
    nih = ("--root", originals, "--skip-missing")
    run("extract", tables / "Data_Entry_2017_v2020.csv.gz", *nih, *SIZE_OPTION, "-o", tmp_path / "nih")
    assert open_features(tmp_path / "nih").rows.status.tolist() == ["ok"] * 66
    stdout = run("evaluate", tmp_path / "nih", "--positive", "infiltration", "--folds", 3).stdout
    assert "Infiltration" in stdout
    cohen = (
        *nih,
        "--where",
        "modality == X-ray and finding != todo",
        "--label-separator",
        ",",
        "--positive",
        "COVID-19",
    )
    run("train", tables / "cohen_metadata.csv", "--recipe", "hog-dcv", *cohen, *SIZE_OPTION, "-o", tmp_path / "model")
    (tmp_path / "png").mkdir()
    cv2.imwrite(str(tmp_path / "png" / "fff13f3a.png"), load_xray())
    hannover = fastcxr.load_dataset(tables / "hannover_data.csv", root=tmp_path / "png", skip_missing=True)
    assert hannover.role("patient") == ["024e7871"]
    assert len(fastcxr.load_dataset(tables / "BBox_List_2017.csv.gz", root=originals)) == 984
