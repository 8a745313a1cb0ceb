"""Inputs on a MinIO server, through a proxy on loopback that counts requests and injects faults."""

import json
import multiprocessing
import os
import shutil
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from s3_server import ACCESS_KEY, SECRET_KEY, Fault, Proxy, configure_clients, find_minio, run_server

import fastcxr
from fastcxr.io.remote import clients, errors, objects, random_access

pytestmark = [pytest.mark.extras, pytest.mark.skipif(not find_minio(), reason="minio is not on PATH")]
ROOT = "s3://xrays/study"
IMAGE_KEY = "clear/phantom_000_0.png"
IMAGE_URL = f"{ROOT}/{IMAGE_KEY}"
UNUSUAL_NAMES = ["a b.png", "a#b.png", "a?b.png", "a%20b.png", "a[1].png", "a+b&c=d.png", "é肺.png", "a::b*.png"]
extract = partial(fastcxr.extract, size=32, n_jobs=1)


@pytest.fixture(scope="module")
def local_study(tmp_path_factory):
    return fastcxr.write_phantom_study(tmp_path_factory.mktemp("study"), patients=16, size=96).parent


@pytest.fixture(scope="module")
def expected_features(local_study):
    return fastcxr.HOG(size=32).transform(fastcxr.load_dataset(local_study / "manifest.csv").paths)


@pytest.fixture(scope="module")
def server(tmp_path_factory, local_study):
    pytest.importorskip("s3fs")
    with run_server(tmp_path_factory.mktemp("minio")) as server:
        server.connect().mkdir("xrays")
        server.connect().put(str(local_study), "xrays/study", recursive=True)
        yield server


@pytest.fixture(scope="module")
def shared_proxy(server):
    with Proxy(server) as proxy:
        yield proxy


@pytest.fixture
def proxy(shared_proxy, monkeypatch):
    configure_clients(monkeypatch, shared_proxy.endpoint)
    monkeypatch.setattr("fsspec.config.conf", {})
    monkeypatch.setattr(errors, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(errors, "MAX_ATTEMPTS", 3)
    clients.discard_clients()
    objects.clear_metadata_cache()
    shared_proxy.faults, shared_proxy.requests, shared_proxy.response_bytes, shared_proxy.latency = [], [], 0, 0
    yield shared_proxy
    clients.discard_clients()


def allow_anonymous_reads(server, bucket):
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{bucket}/*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    server.connect().call_s3("put_bucket_policy", Bucket=bucket, Policy=policy)


def test_extract_lists_once_and_notices_changed_object(proxy, server, local_study, expected_features, tmp_path):
    server.connect().put(str(local_study), "xrays/changing", recursive=True)
    dataset = fastcxr.load_dataset("s3://xrays/changing/manifest.csv")
    assert_array_equal(extract(dataset, tmp_path / "store").store.features[:], expected_features)
    assert proxy.count_requests("list-type") == 3  # the table's directory, and one per label
    assert proxy.count_requests(r"HEAD .*\.png") == 0
    assert proxy.count_requests(r"GET .*\.png") == len(dataset) + 1  # the first image may be DICOM

    proxy.requests.clear()
    assert extract(dataset, tmp_path / "store").extracted == 0
    assert proxy.count_requests(r"\.png") == 0

    server.connect().copy(dataset.paths[1], dataset.paths[0])
    assert_array_equal(extract(dataset, tmp_path / "store").store.features[0], expected_features[1])


def test_extract_stops_on_outage_and_resumes(proxy, run, expected_features, tmp_path):
    arguments = "extract", f"{ROOT}/manifest.csv", "--set", "size=32", "--workers", 1, "-o", tmp_path / "store"
    proxy.faults = [Fault("phantom_012_0", (503, "SlowDown"))]
    assert "SlowDown" in run(*arguments, status=2).output
    assert set(fastcxr.open_features(tmp_path / "store", allow_incomplete=True).rows["status"]) == {"ok", "pending"}

    proxy.faults, proxy.requests = [], []
    run(*arguments)
    assert proxy.count_requests("phantom_001_0") == 0
    assert_array_equal(fastcxr.open_features(tmp_path / "store").features[:], expected_features)


def test_extract_does_not_count_latency_as_image_timeout(proxy, tmp_path):
    dataset = fastcxr.load_dataset([IMAGE_URL], tags=False)
    proxy.latency = 1.5
    assert extract(dataset, tmp_path / "store", image_timeout=1).failed == 0
    assert proxy.count_requests(r"GET .*\.png") == 1


def test_extract_reads_urls_on_dask(proxy, expected_features, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "processes": False}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        run_extract = partial(extract, f"{ROOT}/manifest.csv", tmp_path / "store", scheduler=cluster.scheduler_address)
        proxy.faults = [Fault("phantom_012_0", (500, "InternalError"))]
        with pytest.raises(errors.TransientStorageError):
            run_extract()
        assert proxy.count_requests(r"HEAD .*phantom_00\d") == 0
        proxy.faults = []
        assert_array_equal(run_extract().store.features[:], expected_features)


def test_train_and_predict_match_local_files(proxy, run, local_study, tmp_path):
    arguments = "train", f"{ROOT}/manifest.csv", "--recipe", "hog-dcv", "--no-baselines", "-o", tmp_path / "model"
    proxy.faults = [Fault("phantom_005_0", "reset")]
    assert "phantom_005_0" in run(*arguments, "--skip-unreadable", status=2).output
    proxy.faults = []
    run(*arguments)
    model = fastcxr.load_model(tmp_path / "model")
    pd.testing.assert_frame_equal(fastcxr.predict(model, ROOT), fastcxr.predict(model, local_study))


def test_store_is_usable_without_credentials_for_its_images(proxy, run, tmp_path, monkeypatch):
    extract(f"{ROOT}/manifest.csv", tmp_path / "store")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    clients.discard_clients()
    assert "credentials" in run("evaluate", tmp_path / "store", "--folds", 2).output
    assert "credentials" in run("audit", tmp_path / "store").output


def test_transform_overlaps_requests(proxy):
    paths = fastcxr.load_dataset(ROOT).paths
    proxy.requests, proxy.faults = [], [Fault(IMAGE_KEY, (403, "AccessDenied"))]
    with pytest.raises(errors.AccessDeniedError):
        fastcxr.HOG(size=32, n_jobs=1).transform(paths)
    assert proxy.count_requests(r"GET .*opacity") > 0  # although the first image was never decoded


@pytest.mark.parametrize("action", ["reset", "hang", "truncate", (500, "InternalError"), (429, "TooManyRequests")])
def test_read_image_retries_transient_failure(action, proxy, local_study, monkeypatch):
    monkeypatch.setattr(errors, "MAX_ATTEMPTS", 2)
    monkeypatch.setattr(errors, "READ_TIMEOUT_SECONDS", 0.5 if action == "hang" else 20)
    proxy.faults = [Fault("^GET", action, count=2)]  # one attempt: obstore, and then s3fs
    assert_array_equal(fastcxr.read_image(IMAGE_URL), fastcxr.read_image(local_study / IMAGE_KEY))

    proxy.faults, proxy.requests = [Fault("^GET", action)], []
    with pytest.raises(errors.TransientStorageError):
        fastcxr.read_image(IMAGE_URL)
    assert proxy.count_requests("^GET") <= 8


@pytest.mark.parametrize(
    ("url", "fault", "environment", "error_type"),
    [
        (f"{ROOT}/absent.png", None, {}, FileNotFoundError),
        ("s3://absent-bucket/a.png", None, {}, errors.MissingBucketError),
        (IMAGE_URL, (403, "AccessDenied"), {}, errors.AccessDeniedError),
        (IMAGE_URL, None, {"AWS_SECRET_ACCESS_KEY": "wrong"}, errors.InvalidCredentialsError),
        (IMAGE_URL, (400, "ExpiredToken"), {}, errors.InvalidCredentialsError),
        (IMAGE_URL, None, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, errors.MissingCredentialsError),
    ],
)
def test_each_failure_has_its_own_error(url, fault, environment, error_type, proxy, monkeypatch):
    proxy.faults = [Fault("^GET", fault)] if fault else []
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for function in (fastcxr.read_image, fastcxr.load_dataset):
        with pytest.raises(error_type) as error:
            function(url)
        assert url in str(error.value)


@pytest.mark.parametrize("options", [{}, {"default_block_size": 2**23}], ids=["obstore", "s3fs"])
def test_load_dataset_reads_unusual_keys_with_fsspec_options(options, proxy, server, local_study, monkeypatch):
    directory, data = "xrays/unusual #1", (local_study / IMAGE_KEY).read_bytes()
    for name in UNUSUAL_NAMES:
        server.connect().pipe_file(f"{directory}/x/{name}", data)
    server.connect().call_s3("put_object", Bucket="xrays", Key="unusual #1/x/")  # as a console marks a directory
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setattr("fsspec.config.conf", {"s3": {"key": ACCESS_KEY, "secret": SECRET_KEY} | options})
    dataset = fastcxr.load_dataset(f"s3://{directory}")
    assert dataset.names == sorted(f"x/{name}" for name in UNUSUAL_NAMES)
    assert_array_equal(fastcxr.HOG(size=32).transform(dataset.paths), fastcxr.HOG(size=32).transform([data] * 8))
    assert proxy.count_requests(r"GET .*\.png") == 8 + 1


@pytest.mark.parametrize(("archive_format", "suffix"), [("zip", "zip"), ("tar", "tar"), ("gztar", "tar.gz")])
def test_transform_reads_archive_by_ranges(
    archive_format, suffix, proxy, server, local_study, expected_features, tmp_path, monkeypatch
):
    monkeypatch.setattr(random_access, "BLOCK_BYTES", 2**14)
    archive_path = shutil.make_archive(tmp_path / "study", archive_format, local_study)
    server.connect().put_file(archive_path, f"xrays/study.{suffix}")
    proxy.faults = [Fault(f"GET .*{suffix}", "truncate", count=2)]
    paths = fastcxr.load_dataset(f"{ROOT}.{suffix}/manifest.csv").paths
    assert_array_equal(fastcxr.HOG(size=32).transform(paths), expected_features)
    assert proxy.response_bytes < 3 * os.path.getsize(archive_path)


@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_load_dataset_reads_table_without_listing(protocol, proxy, server, local_study, monkeypatch):
    bucket, data = f"public-{protocol}", (local_study / IMAGE_KEY).read_bytes()
    server.connect().mkdir(bucket)
    allow_anonymous_reads(server, bucket)
    table = "\n".join(["path", *UNUSUAL_NAMES]).encode()
    for name, content in ({"t.csv": table} | dict.fromkeys(UNUSUAL_NAMES, data)).items():
        server.connect().pipe_file(f"{bucket}/{name}", content)
    monkeypatch.setattr("fsspec.config.conf", {"s3": {"anon": True}})
    root = f"s3://{bucket}" if protocol == "s3" else f"{proxy.endpoint}/{bucket}"
    dataset = fastcxr.load_dataset(f"{root}/t.csv")
    assert dataset.missing_rows() == []
    assert_array_equal(fastcxr.HOG(size=32).transform(dataset.paths), fastcxr.HOG(size=32).transform([data] * 8))
    proxy.faults = [Fault("", (503, "ServiceUnavailable"))]
    with pytest.raises(errors.TransientStorageError):  # fsspec's HTTP file system raises FileNotFoundError
        fastcxr.load_dataset(f"{root}/t.csv")


@pytest.mark.forks
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_transform_reads_urls_after_fork(proxy, expected_features):
    paths = fastcxr.load_dataset(f"{ROOT}/manifest.csv").paths
    with pytest.raises(FileNotFoundError):  # starts the threads of both clients, and of the prefetcher
        fastcxr.HOG(size=32).transform([*paths, f"{ROOT}/absent.png"])

    def exit_with_comparison():
        os._exit(not np.array_equal(fastcxr.HOG(size=32).transform(paths), expected_features))

    child = multiprocessing.get_context("fork").Process(target=exit_with_comparison)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
