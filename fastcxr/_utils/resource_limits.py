"""CPU and memory limits of this process. joblib is not used, because it is slow to import."""

import math
import os
from collections.abc import Iterator
from functools import cache


def get_allowed_cpu_count() -> int:
    """Return the minimum of the affinity mask, the cgroup quota and the Slurm allocation."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cpu_count, get_cgroup_cpu_quota(), get_slurm_cpu_count())))


def get_slurm_cpu_count() -> float:
    """Return the CPUs that Slurm allocated, or infinity. Without CPU binding, only its variables state the limit."""
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        value = os.environ.get(name, "")
        if value.isdecimal() and int(value) > 0:
            return int(value)
    return math.inf


@cache
def get_cgroup_cpu_quota(membership: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup") -> float:
    """Return the smallest quota, in CPUs, of this process's control groups and their parents; infinity if none."""
    quota = math.inf
    for directory in iter_cgroup_directories("cpu", membership, mount):
        texts = (_read_optional_file(f"{directory}/cpu.{name}") for name in ("max", "cfs_quota_us", "cfs_period_us"))
        match " ".join(texts).split():
            case [runtime, period] if runtime.isdigit():
                quota = min(quota, int(runtime) / int(period))
    return quota


def iter_cgroup_directories(controller: str, membership: str, mount: str) -> Iterator[str]:
    """Yield the directories of this process's cgroups (version 1 or 2) for `controller`, and of their ancestors."""
    for line in _read_optional_file(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = group.rstrip("/").split("/")
            root = f"{mount}/{controller}" if controllers else mount
            yield from (root + "/".join(parts[:depth]) for depth in range(1, len(parts) + 1))


def get_cgroup_available_memory(membership: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup") -> float:
    """Return the bytes that can be allocated before this process's cgroup, or an ancestor, reaches its limit."""
    available = math.inf
    for directory in iter_cgroup_directories("memory", membership, mount):
        for limit_name, usage_name, prefix in (("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_")):
            limit = _read_optional_file(f"{directory}/memory.{limit_name}").strip()
            if not limit.isdigit():
                continue
            usage = int(_read_optional_file(f"{directory}/memory.{usage_name}").strip() or 0)
            counters = dict(line.split() for line in _read_optional_file(f"{directory}/memory.stat").splitlines())
            # The kernel reclaims page cache on demand. The counters "file" and "cache" include tmpfs, which it cannot.
            page_cache = sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
            available = min(available, int(limit) - max(0, usage - page_cache))
    return max(0, available)


def _read_optional_file(path: str) -> str:
    """Return the content of the file at `path`, or an empty string if it cannot be read."""
    try:
        with open(path, encoding="utf-8") as file:
            return file.read()
    except OSError:
        return ""
