"""The worker process of an extraction, and the class that supervises it from the parent.

Processes, not threads, because a decoder can crash. They are subprocesses on pipes: they need no `__main__`
guard, no port and no fork, and they exit when their parent does. Only the parent uses the GPU: workers send it
batches of images.
"""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from io import BufferedReader
from typing import IO, TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import numpy as np

from fastcxr import kernels
from fastcxr._utils.cluster import is_importable
from fastcxr._utils.parameter_names import (
    ParameterFormatter,
    format_parameter,
    get_parameter_formatter,
    use_parameter_formatter,
)
from fastcxr._utils.typing import StrPath
from fastcxr.exceptions import InputError, StoreError
from fastcxr.features.batch_extractor import BatchExtractor, reduce_batch
from fastcxr.features.gpu_batch import PackedBatch, compute_gpu_batch
from fastcxr.features.gpu_queue import GpuBatchRunner
from fastcxr.features.preprocessing import get_image_source
from fastcxr.io import filesystem as files
from fastcxr.io.image.types import ImageRecord
from fastcxr.kernels.device import get_current_gpu, use_gpu
from fastcxr.store.reader import FeatureStore
from fastcxr.store.writer import ChunkWriter, StagedChunk

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from sklearn.pipeline import Pipeline

Result = TypeVar("Result")
Process: TypeAlias = subprocess.Popen[bytes]
RowSource: TypeAlias = Any  # the path of a row's image, or a `SourceWithMasks`
ChunkTask: TypeAlias = tuple[int, list[RowSource]]  # the index of a chunk, and its rows
ProgressCallback: TypeAlias = Callable[[int], object]

DEFAULT_IMAGE_TIMEOUT_SECONDS = 120.0

# The first byte of each message from a worker to its parent.
_IMAGE_DONE, _CHUNK_DONE, _FATAL_ERROR, _CALL_REQUEST, _GPU_REQUEST = b".", b"=", b"!", b"?", b"#"
_TIMED_OUT = b"T"  # faulthandler's report begins with "Timeout"

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(["FASTCXR_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
# Otherwise glibc returns each large image's memory to the kernel, and the next image incurs the page faults again.
_MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**26), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
_CRASHED_FILE_STAT = "crashed"  # matches no file, so a resumed run retries the row
_PROGRESS_INTERVAL_SECONDS = 0.1  # waking the parent for every image would cost 2% of the run time
# Beyond these limits, the cause is assumed to be the environment, not the images.
_MAX_CONSECUTIVE_CRASHES = 4
_MAX_CRASHES_PER_ROW = 4


class RowFailedError(InputError):
    """An image failed during an extraction with `strict=True`."""


@dataclass
class Job:
    """The configuration of an extraction that every worker receives, apart from the store and each chunk's sources."""

    batch_extractor: BatchExtractor
    reducer: Pipeline | None = None  # applied to each chunk's features
    strict: bool = False
    image_timeout: float = DEFAULT_IMAGE_TIMEOUT_SECONDS
    parameter_formatter: ParameterFormatter = field(default_factory=get_parameter_formatter)  # the parent's

    @property
    def feature_classes(self) -> list[type]:
        return [type(extractor) for extractor in self.batch_extractor.extractors]

    @property
    def is_importable(self) -> bool:
        """Whether another process can import `feature_classes`: none is defined in a script, notebook or function."""
        return all(map(is_importable, self.feature_classes))

    def compute_features(
        self,
        sources: list[RowSource],
        n_jobs: int | None,
        report_image_done: Callable[[], object],
        excluded_rows: Mapping[int, ImageRecord] | None = None,
        run_gpu_batch: GpuBatchRunner | None = None,
        isolate_rows: bool = False,
    ) -> tuple[NDArray[np.float32], NDArray[np.float32], list[ImageRecord]]:
        """Return the features, perceptual hashes and image records of `sources`."""

        def finish_row(row: int, record: ImageRecord, image: object) -> None:
            if record.error and self.strict:
                raise RowFailedError(f"{get_image_source(sources[row])}: {record.error}")
            report_image_done()

        with use_parameter_formatter(self.parameter_formatter):
            batch = self.batch_extractor.extract_batch(
                sources, n_jobs, finish_row, excluded_rows, run_gpu_batch, isolate_rows
            )
        if self.reducer is not None:
            batch = reduce_batch(batch, self.reducer)
        return batch.features, batch.perceptual_hashes, batch.outcomes


def _start_process() -> Process:
    code = (
        "import sys; sys.path[:] = sys.argv[1:]; from fastcxr.extraction.worker import serve_requests; serve_requests()"
    )
    process = subprocess.Popen(
        [sys.executable, "-c", code, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=_MALLOC_ENVIRONMENT | os.environ | _SINGLE_THREAD_ENVIRONMENT,
        # Ctrl-C reaches only the parent, which then stops its workers.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    _enlarge_pipe_buffer(process.stdin)
    return process


def _kill_process(process: Process) -> int:
    """Kill `process`, close its pipes, and return its exit status."""
    process.kill()
    with contextlib.suppress(OSError), process:  # closing flushes to a pipe without a reader
        pass
    return process.wait()


@contextlib.contextmanager
def prestart_processes(count: int) -> Iterator[list[Process]]:
    """Yield a list of `count` idle worker processes. On exit, kill those that are still in the list."""
    processes: list[Process] = []
    try:
        processes.extend(_start_process() for _ in range(count))
        yield processes
    finally:
        for process in processes:
            _kill_process(process)


class Worker:
    """Extracts chunks in a subprocess, and restarts the subprocess if it crashes."""

    def __init__(self, job: Job, store: FeatureStore, process: Process | None = None, setup: bytes = b"") -> None:
        """`setup` is a pickle of `(job, store)` to send instead of the default one."""
        self.store, self._setup = store, setup or pickle.dumps((job, store), pickle.HIGHEST_PROTOCOL)
        self.job, self.process, self.closed, self._has_job = job, process, False, False
        self.gpu = get_current_gpu()  # `extract_chunk` may be called from another thread

    def extract_chunk(
        self, index: int, sources: list[RowSource], advance_progress: ProgressCallback
    ) -> StagedChunk | None:
        """Extract and stage chunk `index`, and return it. Return None if the worker was closed.

        After a first crash or timeout the chunk is run again one row at a time, with unbuffered progress, which
        identifies the row. A row is excluded after one more timeout, or two more crashes.
        """
        excluded_rows: dict[int, ImageRecord] = {}
        crash_counts: Counter[int] = Counter()  # by row; timeouts count too
        reported_count, is_retry = 0, False
        while not self.closed:
            row, message_type = 0, b""
            try:
                replies = self._send_message((index, sources, is_retry, excluded_rows))
                while (message_type := replies.read(1)) in (_IMAGE_DONE, _CALL_REQUEST, _GPU_REQUEST):
                    if message_type == _CALL_REQUEST:
                        self._handle_call_request(*pickle.load(replies))
                    elif message_type == _GPU_REQUEST:
                        self._handle_gpu_request(*pickle.load(replies))
                    else:
                        row += 1
                        if row > reported_count:
                            reported_count = row
                            advance_progress(1)
                if message_type == _CHUNK_DONE:
                    return cast(StagedChunk, pickle.load(replies))
                fatal_error = pickle.load(replies) if message_type == _FATAL_ERROR else None
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                fatal_error = None
            exit_status = self._stop_process()
            if fatal_error is not None:
                raise fatal_error
            has_timed_out = message_type == _TIMED_OUT
            if is_retry:  # `row` is exact only with unbuffered progress
                crash_counts[row] += 1
                if has_timed_out or crash_counts[row] > 1:
                    excluded_rows[row] = self._make_failure_record(has_timed_out)
            is_retry = True
            has_consecutive_crashes = all(crash_counts[row - offset] for offset in range(_MAX_CONSECUTIVE_CRASHES))
            if crash_counts[row] > _MAX_CRASHES_PER_ROW or has_consecutive_crashes:
                raise self._make_abort_error(has_timed_out, exit_status)
        return None

    def _make_failure_record(self, has_timed_out: bool) -> ImageRecord:
        """Return the record of a row that is excluded after repeated timeouts or crashes."""
        error = "The worker process crashed twice on this image. Copy the file again, or convert it to PNG."
        if has_timed_out:
            error = (
                f"Processing exceeded {format_parameter('image_timeout')} ({self.job.image_timeout:g} s) twice. "
                "Convert the image to PNG, or increase the timeout."
            )
        return ImageRecord.from_error(error, file_stat=_CRASHED_FILE_STAT)

    def _make_abort_error(self, has_timed_out: bool, exit_status: int | None) -> Exception:
        """Return the exception for repeated failures that no single image explains."""
        if has_timed_out:
            return InputError(
                f"{_MAX_CONSECUTIVE_CRASHES} consecutive images exceeded {format_parameter('image_timeout')} "
                f"({self.job.image_timeout:g} s). Check that their file system responds, or increase the timeout."
            )
        return OSError(
            f"A worker process repeatedly exited with status {exit_status}. "
            "Check the available memory and the fastcxr installation."
        )

    def close(self) -> None:
        """Kill the subprocess and prevent a restart. This is safe to call from another thread."""
        self.closed = True
        if process := self.process:
            process.kill()

    def shut_down(self) -> None:
        """Close the worker, and wait until its subprocess has exited."""
        self.close()
        self._stop_process()

    def _handle_call_request(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        """Call the archive reader `function` for the subprocess. Only the parent can seek quickly in a gzip file."""
        try:
            response = function(*arguments)
        except (OSError, ValueError) as error:
            response = error
        self._send_message(response)

    def _handle_gpu_request(self, extractor_indices: Sequence[int], batch: PackedBatch) -> None:
        extractors = [self.job.batch_extractor.extractors[index] for index in extractor_indices]
        with use_gpu(self.gpu):
            self._send_message(compute_gpu_batch(extractors, batch))

    def _send_message(self, message: object) -> IO[bytes]:
        """Send `message` to the subprocess, starting it if necessary, and return the pipe of its replies."""
        self.process = self.process or _start_process()
        setup, self._has_job = b"" if self._has_job else self._setup, True
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        try:
            self.process.stdin.write(setup)
            pickle.dump(message, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
        except OSError as error:  # on Windows, writing to a pipe without a reader raises EINVAL
            raise BrokenPipeError if error.errno == errno.EINVAL else error from None
        return self.process.stdout

    def _stop_process(self) -> int | None:
        process, self.process, self._has_job = self.process, None, False
        return None if process is None else _kill_process(process)


def _enlarge_pipe_buffer(pipe: IO[bytes] | None) -> None:
    """Enlarge the buffer of `pipe` to 1 MiB where supported, so that one write transfers an archive member."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import fcntl

        assert pipe is not None
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 2**20)


class _ParentConnection:
    """The worker's end of the pipes. It is the worker's `MemberReader`, and runs its GPU batches in the parent."""

    def __init__(self, requests: BufferedReader, replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies
        self._image_timeout = DEFAULT_IMAGE_TIMEOUT_SECONDS
        self._is_progress_unbuffered = False
        self._next_progress_time = 0.0
        self._call_parent_cached = lru_cache(maxsize=1)(self._call_parent)  # each member's size is requested twice

    def wait_for_request(self) -> bool:
        """Block until the parent sends data. Return False if it closed the pipe instead."""
        return bool(self._requests.peek(1))

    def receive_message(self) -> Any:
        return pickle.load(self._requests)

    def send_message(self, message_type: bytes, content: object) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._replies.writelines([message_type, pickle.dumps(content, pickle.HIGHEST_PROTOCOL)])
        self._replies.flush()

    @contextlib.contextmanager
    def supervise_chunk(self, image_timeout: float, is_progress_unbuffered: bool) -> Iterator[None]:
        """Exit the process if, within the block, one image takes longer than `image_timeout` seconds."""
        self._image_timeout, self._is_progress_unbuffered = image_timeout, is_progress_unbuffered
        self._restart_watchdog()
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def report_image_done(self) -> None:
        self._replies.write(_IMAGE_DONE)
        if self._is_progress_unbuffered or time.monotonic() > self._next_progress_time:
            self._replies.flush()
            self._restart_watchdog()
            self._next_progress_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS

    def call_function(self, function: Callable[..., Result], *arguments: object) -> Result:
        return cast(Result, self._call_parent(function, *arguments))

    def get_size(self, path: StrPath) -> int | None:
        return cast("int | None", self._call_parent_cached(files.get_size, os.fspath(path)))

    def read(self, path: StrPath, max_bytes: int) -> bytes:
        return cast(bytes, self._call_parent_cached(files.read_file, os.fspath(path), max_bytes))

    def run_gpu_batch(self, extractor_indices: Sequence[int], batch: PackedBatch) -> list[np.ndarray]:
        return cast(list[np.ndarray], self._send_request(_GPU_REQUEST, (extractor_indices, batch)))

    def _call_parent(self, function: Callable[..., object], *arguments: object) -> object:
        response = self._send_request(_CALL_REQUEST, (function, arguments))
        if isinstance(response, Exception):
            raise response
        return response

    def _send_request(self, message_type: bytes, content: object) -> object:
        self.send_message(message_type, content)
        response = self.receive_message()
        self._restart_watchdog()
        return response

    def _restart_watchdog(self) -> None:
        """Exit unless restarted in time. It needs neither the GIL nor the parent, so it also works in an orphan."""
        timeout = self._image_timeout + _PROGRESS_INTERVAL_SECONDS
        faulthandler.dump_traceback_later(timeout, file=self._replies.fileno(), exit=True)


def serve_requests() -> None:
    """Run the worker's main loop: receive a job, then extract chunks until the parent closes the pipe."""
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exit silently when the parent exits
    replies = open(os.dup(1), "wb")  # noqa: SIM115 - lives as long as the process
    os.dup2(2, 1)  # some decoders write to stdout
    parent = _ParentConnection(cast(BufferedReader, sys.stdin.buffer), replies)
    if not parent.wait_for_request():
        return
    try:
        job, store = parent.receive_message()
        writer = ChunkWriter(store)
        use_store_isa(writer.store)
        while parent.wait_for_request():
            index, sources, is_retry, excluded_rows = parent.receive_message()
            with files.use_member_reader(parent), parent.supervise_chunk(job.image_timeout, is_retry):
                results = job.compute_features(
                    sources, 1, parent.report_image_done, excluded_rows, parent.run_gpu_batch, isolate_rows=is_retry
                )
            parent.send_message(_CHUNK_DONE, writer.stage_chunk(index, *results))
    except Exception as error:  # not caused by an image, so the extraction stops
        with contextlib.suppress(OSError):  # without SIGPIPE, the error may be that the parent has exited
            parent.send_message(_FATAL_ERROR, _make_picklable_error(error))
        os._exit(1)


def _make_picklable_error(error: Exception) -> Exception:
    """Return `error`, with its traceback as a note, as an instance of a class that the parent can unpickle."""
    package_name = type(error).__module__.partition(".")[0]
    picklable_error = error if package_name in ("builtins", "fastcxr") else RuntimeError(f"{error!r}")
    picklable_error.add_note("".join(traceback.format_exception(error)))
    return picklable_error


def use_store_isa(store: FeatureStore) -> None:
    """Activate the instruction set of `store`. All chunks use the same one, because rounding differs between them."""
    isa = store.description["isa"]
    if isa not in kernels.available_isas():
        raise StoreError(
            f"The store {store.path} was created with the instruction set {isa}, which this CPU does not support. "
            f"Resume it on a CPU that does, or extract again with FASTCXR_ISA={kernels.available_isas()[-1]} set on "
            "every machine."
        )
    kernels.use_isa(isa)
