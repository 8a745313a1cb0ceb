"""Memory and CPU limits of cgroups and Slurm jobs."""

import math
import os

import pytest

from fastcxr._utils import resource_limits

pytestmark = pytest.mark.compatibility

V2_GROUP = {"job/memory.max": "1000", "job/memory.current": "900"}
V1_GROUP = {"memory/job/memory.limit_in_bytes": "1000", "memory/job/memory.usage_in_bytes": "900"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job", V2_GROUP | {"job/memory.stat": "anon 900\nfile 0"}, 100),
        ("0::/job", V2_GROUP | {"job/memory.stat": "file 800\nshmem 300\nactive_file 200\ninactive_file 300"}, 600),
        ("0::/job", V2_GROUP | {"job/memory.current": "1200"}, 0),
        ("0::/job/task", V2_GROUP | {"job/task/memory.max": "500", "job/task/memory.current": "50"}, 100),
        ("4:memory:/job", V1_GROUP, 100),
        ("4:memory:/job", V1_GROUP | {"memory/job/memory.stat": "inactive_file 5\ntotal_inactive_file 400"}, 500),
    ],
)
def test_get_cgroup_available_memory_subtracts_unreclaimable_usage(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert resource_limits.get_cgroup_available_memory(str(tmp_path / "membership"), str(tmp_path)) == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 64),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "16"}, 4),
        ({"SLURM_CPUS_ON_NODE": "16"}, 16),
        ({"SLURM_CPUS_PER_TASK": "128"}, 64),
        ({"SLURM_CPUS_PER_TASK": "", "SLURM_CPUS_ON_NODE": "0"}, 64),
    ],
)
def test_get_allowed_cpu_count_respects_slurm_allocation(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr(resource_limits, "get_cgroup_cpu_quota", lambda: math.inf)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.setenv(name, environment.get(name, ""))
    assert resource_limits.get_allowed_cpu_count() == expected
