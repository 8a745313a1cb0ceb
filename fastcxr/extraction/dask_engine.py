"""Extraction of chunks on a Dask cluster. Each Dask thread supervises one worker process, as in a local run."""

import os
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from fastcxr._utils.cluster import connect_cluster, get_versions, make_version_guard, serialize_object
from fastcxr.exceptions import ClusterError
from fastcxr.extraction.engines import Chunks
from fastcxr.extraction.worker import ChunkTask, Job, ProgressCallback, Worker
from fastcxr.features.prefetching import prefetch_sources
from fastcxr.io.remote.objects import clear_metadata_cache
from fastcxr.store.reader import FeatureStore
from fastcxr.store.writer import ChunkWriter

if TYPE_CHECKING:
    from distributed import Future

_TASKS_PER_THREAD = 4
_IDLE_TIMEOUT_SECONDS = 5.0  # a killed client never tells the Dask workers that its job has ended


class _VersionCheckedPickle:
    """Unpickles to `value` after a version check. A new process imports from disk, which may have changed."""

    def __init__(self, value: object, feature_classes: list[type]) -> None:
        self._guard = make_version_guard(get_versions(feature_classes))
        self._pickled_loader = serialize_object(partial(pickle.loads, serialize_object(value)))

    def __reduce__(self) -> tuple[Callable[..., object], tuple[bytes]]:
        return self._guard, (self._pickled_loader,)


def run_on_cluster(
    job: Job, chunks: Chunks, advance_progress: ProgressCallback, store: FeatureStore, address: str
) -> None:
    """Extract `chunks` into `store` on the cluster at `address`. Every machine must see the same file paths."""
    job_id = os.urandom(8).hex()
    with connect_cluster(address, job.feature_classes) as cluster:
        setup = serialize_object(_VersionCheckedPickle((job, store), job.feature_classes))
        # The result of a task, unlike scattered data, is recomputed if the worker that held it is lost.
        shared_setup = cluster.submit_task(partial(bytes, setup))
        futures: set[Future] = set()
        try:
            while True:
                free_slot_count = _TASKS_PER_THREAD * max(1, sum(cluster.get_thread_counts())) - len(futures)
                for chunk in islice(chunks, max(0, free_slot_count)):
                    futures.add(cluster.submit_task(partial(_extract_chunk, job_id, chunk), shared_setup))
                if not futures:
                    return
                future, row_count = cluster.wait_for_result(futures)
                futures.remove(future)
                advance_progress(row_count)
        finally:
            with suppress(ClusterError):
                cluster.run_on_workers(partial(_end_job, job_id))


# State of a Dask worker. An ended job's ID is kept, because its queued tasks may still start.
_idle_workers: dict[Worker, tuple[str, threading.Timer]] = {}
_ended_job_ids: set[str] = set()
_state_lock = threading.Lock()


def _extract_chunk(job_id: str, chunk: ChunkTask, setup: bytes) -> int:
    if job_id in _ended_job_ids:
        return 0
    if (worker := _take_idle_worker(job_id)) is None:
        job, store = pickle.loads(setup)
        worker = Worker(job, store, setup=setup)
        clear_metadata_cache()  # of an earlier job
    try:
        _verify_store_visible(worker.store)
        with prefetch_sources(chunk[1], worker.job.batch_extractor.loader):
            staged_chunk = worker.extract_chunk(*chunk, lambda step_count: None)
        assert staged_chunk is not None
        ChunkWriter(worker.store).commit_chunk(staged_chunk)
    except BaseException:
        worker.shut_down()
        raise
    with _state_lock:
        if job_id in _ended_job_ids:
            worker.shut_down()
        else:
            timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, _stop_idle_worker, [worker])
            timer.daemon = True
            _idle_workers[worker] = job_id, timer
            timer.start()
    return len(staged_chunk.records)


def _verify_store_visible(store: FeatureStore) -> None:
    if not store.path.exists():
        raise ClusterError(
            f"The store {store.path} does not exist on a Dask worker. "
            "All machines must mount the images and the store at the same paths."
        )


def _take_idle_worker(job_id: str) -> Worker | None:
    with _state_lock:
        for worker, (worker_job_id, timer) in _idle_workers.items():
            if worker_job_id == job_id:
                timer.cancel()
                del _idle_workers[worker]
                return worker
    return None


def _stop_idle_worker(worker: Worker) -> None:
    with _state_lock:
        if _idle_workers.pop(worker, None):
            worker.shut_down()


def _end_job(job_id: str) -> None:
    with _state_lock:
        _ended_job_ids.add(job_id)
    while worker := _take_idle_worker(job_id):
        worker.shut_down()
