"""Dask task submission, with timeouts and a check that workers run the same versions as the client."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from fastcxr import __version__
from fastcxr._utils.messages import log, require_extra
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import ClusterError, ParameterError

if TYPE_CHECKING:
    from distributed import Client, Future

CONNECT_TIMEOUT_SECONDS = 10
_DEFAULT_CLUSTER_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.5
Versions = dict[tuple[str, str], object]  # by module name and dotted attribute name


def is_importable(class_: type) -> bool:
    """Return False for a class that is defined in a script, a notebook or a function."""
    return class_.__module__ != "__main__" and "<" not in class_.__qualname__


def get_versions(feature_classes: Iterable[Any]) -> Versions:
    """Return the versions that workers must have. A class that is not importable is sent to them by value."""
    versions: Versions = {("fastcxr", "__version__"): __version__}
    for class_ in filter(is_importable, feature_classes):
        versions[class_.__module__, f"{class_.__qualname__}.version"] = class_.version
    return versions


def make_version_guard(versions: Versions) -> Callable[..., object]:
    """Return a function that checks `versions`, and only then unpickles a function and calls it.

    It is a closure over the standard library, so it is pickled by value and runs with any fastcxr, or none.
    """

    def call_if_versions_match(pickled_function: bytes, *arguments: object) -> object:
        import importlib
        import operator
        import pickle
        import socket

        for (module_name, attribute), expected in versions.items():
            try:
                actual = operator.attrgetter(attribute)(importlib.import_module(module_name))
            except (ImportError, AttributeError) as error:
                actual = f"unavailable ({error})"
            if actual != expected:
                raise ImportError(
                    f"{module_name}.{attribute} is {expected} on the client, but {actual} on {socket.gethostname()}"
                )
        return pickle.loads(pickled_function)(*arguments)

    return call_if_versions_match


def serialize_object(value: object) -> bytes:
    """Pickle `value`, including the code of classes that are not importable."""
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:  # __reduce__ may raise any type
        raise ClusterError(
            f"The features cannot be pickled for the Dask workers ({error}). "
            "Define them in a module that is installed on every worker."
        ) from error


def _get_cluster_timeout() -> float:
    text = os.environ.get("FASTCXR_CLUSTER_TIMEOUT") or str(_DEFAULT_CLUSTER_TIMEOUT_SECONDS)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ParameterError(f"FASTCXR_CLUSTER_TIMEOUT must be a positive number of seconds, not {text!r}.")


class Cluster:
    """A connection to a scheduler. Every task checks the versions, because workers can join at any time."""

    def __init__(self, client: Client, address: str, versions: Versions, timeout: float) -> None:
        self.client, self.address, self.timeout = client, address, timeout
        self._guard = make_version_guard(versions)
        self._task_finished = threading.Event()

    def get_thread_counts(self) -> list[int]:
        """Return the thread count of each worker."""
        with self._translate_connection_errors():
            return list(self.client.sync(self.client.scheduler.ncores, callback_timeout=self.timeout).values())

    def run_on_workers(self, function: Callable[[], object]) -> None:
        """Call `function` on every current worker, and raise ClusterError on a version mismatch."""
        with self._translate_connection_errors():
            results = self.client.run(
                self._guard, serialize_object(function), on_error="return", callback_timeout=self.timeout
            )
        for result in results.values():
            if isinstance(result, ImportError):
                raise self._make_version_error(result)

    def submit_task(self, function: Callable[..., object], *arguments: object) -> Future:
        """Submit `function(*arguments)`. `arguments` are unpickled before the version check: pass futures only."""
        pickled_function = serialize_object(function)
        with self._translate_connection_errors():
            future = self.client.submit(self._guard, pickled_function, *arguments, key=f"fastcxr-{os.urandom(8).hex()}")
        future.add_done_callback(lambda _: self._task_finished.set())
        return future

    def wait_for_result(self, futures: Collection[Future]) -> tuple[Future, Any]:
        """Return the first of `futures` to finish, and its result."""
        from distributed import KilledWorker

        poll_count_without_workers = 0  # not a deadline, which would expire while this process is suspended
        while True:
            self._task_finished.clear()
            if (future := next((future for future in futures if future.done()), None)) is not None:
                break
            if self._task_finished.wait(_POLL_SECONDS):
                continue
            poll_count_without_workers = 0 if self.get_thread_counts() else poll_count_without_workers + 1
            if poll_count_without_workers == 1:
                log.warning(f"The Dask scheduler at {self.address} has no workers. Waiting up to {self.timeout:g} s.")
            if poll_count_without_workers * _POLL_SECONDS > self.timeout:
                raise ClusterError(
                    f"The Dask scheduler at {self.address} had no workers for {self.timeout:g} s. Start workers with "
                    "`dask worker`, or increase FASTCXR_CLUSTER_TIMEOUT, and run the same command again."
                )
        with self._translate_connection_errors():
            if future.status != "error":
                return future, future.result()
            error = future.exception()
        if isinstance(error, ImportError):
            raise self._make_version_error(error) from error
        if isinstance(error, KilledWorker):
            raise ClusterError(
                f"Several Dask workers of {self.address} terminated while running the same task. Check their logs and "
                "memory limits, and run the same command again."
            ) from error
        raise error

    def _make_version_error(self, error: ImportError) -> ClusterError:
        return ClusterError(
            f"Version mismatch between the client and a Dask worker of {self.address}: {error}. "
            "Install the same versions on every machine, and restart the workers."
        )

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A closed client raises various types, depending on the call and on Dask's version.
            if self.client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise ClusterError(
                f"The Dask cluster at {self.address} disconnected, or did not respond within {self.timeout:g} s. "
                "Restart it, and run the same command again."
            ) from error


@contextmanager
def connect_cluster(address: str, feature_classes: Iterable[type] = ()) -> Iterator[Cluster]:
    """Connect to a scheduler, and check the versions of fastcxr and `feature_classes` on its current workers."""
    require_extra("cluster", "distributed", format_parameter("scheduler"))
    from distributed import Client

    timeout = _get_cluster_timeout()
    try:
        client = Client(address, set_as_default=False, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"Cannot connect to {format_parameter('scheduler', address)} within {CONNECT_TIMEOUT_SECONDS} s. "
            "Check the address, or start a Dask scheduler with `dask scheduler`."
        ) from error
    try:
        cluster = Cluster(client, address, get_versions(feature_classes), timeout)
        cluster.run_on_workers(int)
        yield cluster
    finally:
        with suppress(OSError, CancelledError):
            client.close(timeout=CONNECT_TIMEOUT_SECONDS)
