"""Version mismatches and failures of a Dask cluster, which each test creates on the loopback interface."""

import importlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import fastcxr
from fastcxr._utils import cluster as _cluster
from fastcxr.exceptions import ClusterError
from fastcxr.extraction import dask_engine

distributed = pytest.importorskip("distributed")
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow, pytest.mark.extras]

FEATURE_SOURCE = """
import fastcxr

class Versioned(fastcxr.Feature):
    version = {version}

    def feature_names(self):
        return ["version"]

    def describe(self, image):
        return [self.version]
"""


@pytest.fixture
def manifest(tmp_path):
    return fastcxr.write_phantom_study(tmp_path / "images", patients=8, size=64)


@pytest.fixture
def cluster():
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "silence_logs": 100}
    with distributed.LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **options) as cluster:
        yield cluster


@pytest.fixture
def versioned_feature(tmp_path, monkeypatch):
    (tmp_path / "versioned_feature.py").write_text(FEATURE_SOURCE.format(version=2))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("versioned_feature").Versioned()
    del sys.modules["versioned_feature"]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_when_tasks_queued(cluster, action):
    thread = threading.Thread(target=lambda: (wait_until(lambda: cluster.scheduler.tasks), action()))
    thread.start()
    return thread


def fit_ridge(address):
    X = np.random.default_rng(0).normal(size=(200, 5))
    return fastcxr.LinearRidge(scheduler=address).fit(X, np.arange(200) % 2)


def run_workload(workload, manifest, cluster):
    if workload == "fit":
        return fit_ridge(cluster.scheduler_address)
    return fastcxr.extract(manifest, manifest.parents[1] / "store", size=32, scheduler=cluster.scheduler_address)


@pytest.mark.parametrize("joins_late", [False, True])
@pytest.mark.parametrize("workload", ["extract", "fit"])
def test_cluster_rejects_fastcxr_version_mismatch(manifest, cluster, monkeypatch, workload, joins_late):
    monkeypatch.setattr(_cluster, "__version__", "99.0")
    if joins_late:
        run_when_tasks_queued(cluster, lambda: cluster.scale(1))
    else:
        cluster.scale(1)
        cluster.wait_for_workers(1)
    with pytest.raises(ClusterError, match=r"99\.0"):
        run_workload(workload, manifest, cluster)
    assert not list(manifest.parents[1].glob("store/features/c/*/*"))


def test_extract_rejects_late_worker_with_feature_version_mismatch(manifest, cluster, tmp_path, versioned_feature):
    (worker_directory := tmp_path / "worker").mkdir()
    (worker_directory / "versioned_feature.py").write_text(FEATURE_SOURCE.format(version=1))
    command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--nthreads", "1", "--no-nanny"]
    command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(worker_directory), str(Path(fastcxr.__path__[0]).parent)])
    }
    with subprocess.Popen(command, cwd=worker_directory, env=environment, stderr=subprocess.DEVNULL) as worker:
        try:
            with pytest.raises(ClusterError, match=r"Versioned\.version is 2"):
                fastcxr.extract(manifest, tmp_path / "store", versioned_feature, scheduler=cluster.scheduler_address)
        finally:
            worker.kill()
    assert not list(tmp_path.glob("store/features/c/*/*"))


def test_extract_rejects_feature_upgraded_on_disk(manifest, cluster, tmp_path, versioned_feature):
    cluster.scale(1)
    (tmp_path / "versioned_feature.py").write_text(FEATURE_SOURCE.format(version=30))
    with pytest.raises(ClusterError, match="30"):
        fastcxr.extract(manifest, tmp_path / "store", versioned_feature, scheduler=cluster.scheduler_address)


@pytest.mark.parametrize("workload", ["extract", "fit"])
def test_cluster_times_out_without_workers(manifest, cluster, monkeypatch, workload):
    monkeypatch.setenv("FASTCXR_CLUSTER_TIMEOUT", "2")
    with pytest.raises(ClusterError, match="no workers"):
        run_workload(workload, manifest, cluster)


@pytest.mark.parametrize("workload", ["extract", "fit"])
def test_cluster_reports_lost_scheduler(manifest, cluster, monkeypatch, workload):
    monkeypatch.setenv("FASTCXR_CLUSTER_TIMEOUT", "5")
    monkeypatch.setattr(_cluster, "CONNECT_TIMEOUT_SECONDS", 3)
    thread = run_when_tasks_queued(cluster, cluster.close)
    with pytest.raises(ClusterError, match="disconnected"):
        run_workload(workload, manifest, cluster)
    thread.join()


def test_extract_runs_local_feature_class_and_stops_idle_processes(manifest, cluster, tmp_path, monkeypatch):
    class Deviation(fastcxr.Feature):
        scale: float = 1.0

        def feature_names(self):
            return ["deviation"]

        def describe(self, image):
            return [self.scale * image.std()]

    monkeypatch.setattr(_cluster.Cluster, "run_on_workers", lambda *_: None)  # a killed client never ends its job
    monkeypatch.setattr(dask_engine, "_IDLE_TIMEOUT_SECONDS", 0.5)
    cluster.scale(1)
    original_children = set(psutil.Process().children())
    store = fastcxr.extract(manifest, tmp_path / "store", Deviation(2.0), scheduler=cluster.scheduler_address).store
    assert_array_equal(store.features, Deviation(2.0).transform(fastcxr.load_dataset(manifest).paths))
    wait_until(lambda: set(psutil.Process().children()) <= original_children)
