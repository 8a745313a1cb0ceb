"""The shared thread pool. It is reset after a fork, and nested parallel calls run on the calling thread."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Generic, TypeVar

from fastcxr._utils.resource_limits import get_allowed_cpu_count
from fastcxr._utils.validation import validate_int
from fastcxr.kernels.device import get_current_gpu, use_gpu

Task = TypeVar("Task")

# Waking a thread takes tens of microseconds, about what a kernel spends on this many values.
MIN_VALUES_PER_TASK = 150_000
TASKS_PER_THREAD = 8


def default_threads() -> int:
    """Return the number of threads that is used when `n_threads` is None.

    That is FASTCXR_NUM_THREADS if set. Otherwise it is the CPUs that the affinity mask and container quota allow, at
    most OMP_NUM_THREADS, which is how joblib, Dask and batch schedulers limit each worker.

    Returns
    -------
    int

    Examples
    --------
    >>> from fastcxr import kernels
    >>> kernels.default_threads() >= 1
    True
    """
    if explicit_count := os.environ.get("FASTCXR_NUM_THREADS", "").strip():
        return validate_int(
            int(explicit_count) if explicit_count.isdecimal() else explicit_count, "FASTCXR_NUM_THREADS"
        )
    openmp_count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (
        min(get_allowed_cpu_count(), int(openmp_count))
        if openmp_count.isdecimal() and int(openmp_count)
        else get_allowed_cpu_count()
    )


def resolve_thread_count(n_threads: int | None, name: str = "n_threads") -> int:
    """Resolve `n_threads` to a count, 1 inside a task. As in scikit-learn, -1 means all and -2 all but one."""
    if n_threads is None:
        n_threads = -1
    elif n_threads == 1:
        return 1
    if isinstance(n_threads, int) and n_threads < 0:
        thread_count = max(1, default_threads() + 1 + n_threads)
    else:
        thread_count = validate_int(n_threads, name)
    return 1 if getattr(_pool.local, "in_job", False) else thread_count


def split_range(item_count: int, values_per_item: int, thread_count: int, multiple: int = 1) -> list[slice]:
    """Split `range(item_count)` into enough slices to balance the threads, given MIN_VALUES_PER_TASK."""
    n_slices = (
        1
        if thread_count == 1
        else min(thread_count * TASKS_PER_THREAD, item_count * values_per_item // MIN_VALUES_PER_TASK)
    )
    if n_slices > thread_count:
        n_slices -= n_slices % thread_count
    n_units = -(-item_count // multiple)
    n_slices = min(max(1, n_slices), n_units)
    return [
        slice(n_units * i // n_slices * multiple, min(item_count, n_units * (i + 1) // n_slices * multiple))
        for i in range(n_slices)
    ]


def run_in_threads(function: Callable[[Task], object], tasks: Sequence[Task], thread_count: int) -> None:
    """Call `function` on every task, on up to `thread_count` threads including the calling thread.

    After a failure no new task starts, and the exception of the earliest failed task is raised.
    """
    if len(tasks) == 1:
        function(tasks[0])
        return
    job = _Job(function, tasks)
    _pool.submit(job.run_tasks, min(thread_count, len(tasks)) - 1)
    job.run_tasks()
    job.wait_for_tasks()


class _Job(Generic[Task]):
    def __init__(self, function: Callable[[Task], object], tasks: Sequence[Task]) -> None:
        self.function: Callable[[Task], object] | None = function
        self.tasks = enumerate(tasks)
        self.errors: dict[int, BaseException] = {}
        self.running_count = 0
        self.gpu_index = get_current_gpu()  # the workers use the caller's GPU
        self.condition = threading.Condition()

    def run_tasks(self) -> None:
        was_in_job, _pool.local.in_job = getattr(_pool.local, "in_job", False), True
        try:
            while self.run_next_task():
                pass
        except BaseException:  # Ctrl-C between two tasks
            self.function = None
            raise
        finally:
            _pool.local.in_job = was_in_job

    def run_next_task(self) -> bool:
        with self.condition:
            function = self.function
            if function is None or self.errors or (indexed_task := next(self.tasks, None)) is None:
                return False
            self.running_count += 1
        try:
            with use_gpu(self.gpu_index) if self.gpu_index else nullcontext():
                function(indexed_task[1])
        except BaseException as error:
            self.errors[indexed_task[0]] = error
        with self.condition:
            self.running_count -= 1
            self.condition.notify()
        return True

    def wait_for_tasks(self) -> None:
        with self.condition:
            self.function = None  # a worker that is still queued must not keep the caller's arrays alive
            self.condition.wait_for(lambda: not self.running_count)
        if self.errors:
            raise self.errors[min(self.errors)]


class _Pool:
    def __init__(self) -> None:
        self.local = threading.local()
        self.reset()

    def reset(self) -> None:
        self.queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.lock = threading.Lock()
        self.size = 0

    def submit(self, callback: Callable[[], None], n_workers: int) -> None:
        with self.lock:
            while self.size < n_workers:
                threading.Thread(target=self.run_worker, name=f"fastcxr-{self.size}", daemon=True).start()
                self.size += 1
        for _ in range(n_workers):
            self.queue.put(callback)

    def run_worker(self) -> None:
        while True:
            self.queue.get()()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # threads do not survive a fork
