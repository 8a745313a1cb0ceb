"""Threads that wait for requests. They are separate from the pool of the kernels, which has one thread per core."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Generic, TypeVar

from fastcxr._utils.resource_limits import get_allowed_cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")


class ProcessLocal(Generic[Result]):
    """One value per process. A forked child neither uses nor finalises its parent's threads, locks and sockets."""

    def __init__(self, create_value: Callable[[], Result]) -> None:
        self._create_value = create_value
        self._values: dict[int, Result] = {}

    def get(self) -> Result:
        if (process_id := os.getpid()) not in self._values:
            self._values.setdefault(process_id, self._create_value())
        return self._values[process_id]


class Task(Generic[Result]):
    """A call that runs once: on a pool thread or, if none has started it, on the thread that needs its result."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._results: list[Result] = []
        self.error: Exception | None = None
        self.is_cancelled = False

    def run(self) -> None:
        with self._lock:
            if not self._results and self.error is None:
                try:
                    self._results.append(self._function())
                except Exception as error:
                    self.error = error

    def get_finished_result(self) -> Result | None:
        """Return the result without waiting, or None if the call has not succeeded yet."""
        return self._results[0] if self._results else None

    def get_result(self) -> Result:
        self.run()
        if self.error:
            raise self.error
        return self._results[0]


class RequestPool:
    """Daemon threads, so that an unresponsive server does not delay the exit of the process."""

    def __init__(self) -> None:
        self.max_thread_count = min(max(32, 4 * get_allowed_cpu_count()), 256)
        self._unstarted_threads = threading.Semaphore(self.max_thread_count)
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def submit(self, function: Callable[[], Result]) -> Task[Result]:
        task = Task(function)
        self._queue.put(lambda: None if task.is_cancelled else task.run())
        if self._unstarted_threads.acquire(blocking=False):
            threading.Thread(target=self._run_tasks, name="fastcxr-request", daemon=True).start()
        return task

    def _run_tasks(self) -> None:
        while True:
            self._queue.get()()


request_pool = ProcessLocal(RequestPool)


def map_concurrently(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, with a bounded number of calls in progress."""
    pool, tasks = request_pool.get(), deque[Task[Result]]()
    try:
        for item in items:
            tasks.append(pool.submit(partial(function, item)))
            if len(tasks) >= pool.max_thread_count:
                yield tasks.popleft().get_result()
        while tasks:
            yield tasks.popleft().get_result()
    finally:
        for task in tasks:
            task.is_cancelled = True
