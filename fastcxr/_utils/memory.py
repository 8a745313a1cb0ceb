"""Checks of a computation's memory requirement against the available memory."""

import sys

from fastcxr._utils.messages import format_bytes, log
from fastcxr._utils.resource_limits import get_cgroup_available_memory

_MIN_CHECKED_BYTES = 1e8
_MIN_WARNING_BYTES = 2e9


def check_memory(required_bytes: float, operation: str, hint: str) -> None:
    """Raise MemoryError if `required_bytes` exceeds the available memory, and log a warning if it is merely large.

    `operation` is the subject of the message, and `hint` a sentence that says how to reduce the requirement.
    """
    if required_bytes < _MIN_CHECKED_BYTES:
        return
    requirement = f"{operation} needs about {format_bytes(required_bytes)} of memory"
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise MemoryError(f"{requirement}, but {format_bytes(available_bytes)} is free. {hint}")
    if required_bytes >= _MIN_WARNING_BYTES:
        log.warning(f"{requirement}.")


def get_available_memory() -> float:
    """Return the minimum of the bytes available on the machine and within the cgroup's limit."""
    import psutil  # few commands need it, and it slows startup

    memory = psutil.virtual_memory()
    # macOS compresses memory on demand, so its `available` is far below what a process can allocate.
    system_bytes = memory.total if sys.platform == "darwin" else memory.available
    return min(system_bytes, get_cgroup_available_memory())
