"""Downloads files before they are read, with bounded concurrency and bounded memory."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from fastcxr.io.remote.objects import get_listed_info
from fastcxr.io.remote.tasks import ProcessLocal, Task, request_pool
from fastcxr.io.remote.types import Content

MAX_PREFETCHED_BYTES = 2**29
_MIN_WINDOW, _WINDOW_PER_READER = 32, 8
_MIN_SIZE_ESTIMATE = 2**22
_MAX_SUCCESSOR_BYTES = 2**22

Fetcher = Callable[[str, int], Content]  # takes a URL and a size limit


@dataclass(eq=False)
class _Plan:
    """Files in the order in which they will be read. The `window` files after the last one read are downloaded."""

    fetch: Fetcher
    window: int
    urls: list[str] = field(default_factory=list)
    read_count: int = 0
    started_count: int = 0


class _Download(NamedTuple):
    task: Task[Content]
    reserved_bytes: int


class Prefetcher:
    """The plans of a process, which share one memory limit."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may close a generator that has an open plan
        self._positions: dict[str, tuple[_Plan, int]] = {}  # of the files that have not been read
        self._downloads: dict[str, _Download] = {}
        self._size_estimate = _MIN_SIZE_ESTIMATE  # for a file that was not listed
        self.reserved_bytes = 0

    @contextmanager
    def open_plan(self, urls: Iterable[str], fetch: Fetcher, reader_count: int) -> Iterator[None]:
        """Download `urls` in order while the block runs, except those that another plan contains."""
        plan = _Plan(fetch, max(_MIN_WINDOW, _WINDOW_PER_READER * reader_count))
        try:
            with self._lock:
                for url in urls:
                    if url not in self._positions:
                        self._positions[url] = plan, len(plan.urls)
                        plan.urls.append(url)
                self._start_downloads(plan)
            yield
        finally:
            with self._lock:
                for index, url in enumerate(plan.urls):
                    if self._positions.get(url) == (plan, index) and (task := self._remove_file(url)):
                        task.is_cancelled = True

    def wait_for_content(self, url: str, remove: bool) -> Content | None:
        """Return the result of the download of `url`, or None if none has started. Raise the download's error."""
        with self._lock:
            if url not in self._positions:
                return None
            plan, index = self._positions[url]
            plan.read_count = max(plan.read_count, index + 1)
            self._start_downloads(plan)
            task = self._downloads[url].task if url in self._downloads else None
            if remove:
                self._remove_file(url)
        if task is None:
            return None
        content = task.get_result()
        self._size_estimate = max(self._size_estimate, min(2 * content.info.size, MAX_PREFETCHED_BYTES // 8))
        return content

    def list_finished_successors(self, url: str) -> list[str]:
        """Return the next files of the plan of `url` that have been downloaded, up to half of its window."""
        successors: list[str] = []
        byte_count = 0
        with self._lock:
            if url not in self._positions:
                return []
            plan, index = self._positions[url]
            for next_url in plan.urls[index + 1 : index + plan.window // 2]:
                download = self._downloads.get(next_url)
                content = download.task.get_finished_result() if download else None
                if content is None or content.data is None:
                    break
                if (byte_count := byte_count + content.info.size) > _MAX_SUCCESSOR_BYTES:
                    break
                successors.append(next_url)
        return successors

    def _remove_file(self, url: str) -> Task[Content] | None:
        del self._positions[url]
        if (download := self._downloads.pop(url, None)) is None:
            return None
        self.reserved_bytes -= download.reserved_bytes
        return download.task

    def _start_downloads(self, plan: _Plan) -> None:
        while plan.started_count < min(plan.read_count + plan.window, len(plan.urls)):
            url = plan.urls[plan.started_count]
            if self._positions.get(url) == (plan, plan.started_count):
                max_bytes = info.size if (info := get_listed_info(url)) else self._size_estimate
                if self.reserved_bytes + max_bytes > MAX_PREFETCHED_BYTES:
                    return
                self.reserved_bytes += max_bytes
                task = request_pool.get().submit(partial(plan.fetch, url, max_bytes))
                self._downloads[url] = _Download(task, max_bytes)
            plan.started_count += 1


prefetcher = ProcessLocal(Prefetcher)
