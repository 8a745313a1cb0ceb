import math
import os
import threading

import pytest

from fastcxr._utils import resource_limits
from fastcxr.exceptions import ParameterError
from fastcxr.kernels import default_threads
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads, split_range

pytestmark = [pytest.mark.native, pytest.mark.compatibility]


@pytest.fixture(autouse=True)
def _clear_thread_variables(monkeypatch):
    monkeypatch.delenv("FASTCXR_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_get_cgroup_cpu_quota_parses_v1_and_v2(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert resource_limits.get_cgroup_cpu_quota(str(tmp_path / "membership"), str(tmp_path)) == expected


def test_default_threads_follows_tightest_limit(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(resource_limits, "get_cgroup_cpu_quota", lambda: math.inf)
    assert (default_threads(), resolve_thread_count(-2)) == (6, 5)
    monkeypatch.setattr(resource_limits, "get_cgroup_cpu_quota", lambda: 2.5)
    assert default_threads() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert default_threads() == 2
    monkeypatch.setenv("FASTCXR_NUM_THREADS", "7")
    assert default_threads() == 7
    monkeypatch.setenv("FASTCXR_NUM_THREADS", "many")
    with pytest.raises(ParameterError, match="FASTCXR_NUM_THREADS"):
        default_threads()


def test_run_in_threads_is_concurrent_and_serialises_nested_calls():
    barrier, nested = threading.Barrier(3, timeout=20), []

    def work(_):
        barrier.wait()
        nested.append(resolve_thread_count(8))

    run_in_threads(work, range(3), 3)
    assert nested == [1, 1, 1]
    assert resolve_thread_count(8) == 8


def test_run_in_threads_raises_first_error_and_cancels_remaining_tasks():
    started = []

    def work(task):
        started.append(task)
        if task >= 5:
            raise KeyError(task)

    with pytest.raises(KeyError, match="5"):
        run_in_threads(work, range(1000), 3)
    assert max(started) < 8


def test_split_range_partitions_range(rng):
    for n, threads, multiple in rng.integers([0, 1, 1], [300, 9, 20], (200, 3)).tolist():
        slices = split_range(n, 10**5, threads, multiple)
        assert [i for rows in slices for i in range(n)[rows]] == list(range(n))
        assert all(rows.start % multiple == 0 for rows in slices)
