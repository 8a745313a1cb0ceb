"""Local extraction of chunks, in supervised worker processes or on threads."""

import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack

from fastcxr import kernels
from fastcxr.extraction.worker import ChunkTask, Job, Process, ProgressCallback, Worker, use_store_isa
from fastcxr.features.prefetching import prefetch_sources
from fastcxr.store.reader import FeatureStore
from fastcxr.store.writer import ChunkWriter

Chunks = Iterator[ChunkTask]


def _prefetch_chunks(job: Job, chunks: Chunks, prefetch_contexts: ExitStack) -> Chunks:
    """Yield `chunks`, starting the downloads of each one while the one before it is still being extracted."""
    queued_chunks: list[ChunkTask] = []
    for chunk in chunks:
        prefetch_contexts.enter_context(prefetch_sources(chunk[1], job.batch_extractor.loader))
        yield from queued_chunks
        queued_chunks = [chunk]
    yield from queued_chunks


def run_in_processes(
    job: Job,
    chunks: Chunks,
    advance_progress: ProgressCallback,
    store: FeatureStore,
    worker_count: int,
    idle_processes: list[Process],
) -> None:
    """Extract `chunks` into `store` with `worker_count` processes, taking them from `idle_processes` first."""
    workers = [Worker(job, store, idle_processes.pop() if idle_processes else None) for _ in range(worker_count)]
    writer, lock = ChunkWriter(store), threading.Lock()
    prefetch_contexts = ExitStack()
    chunks = _prefetch_chunks(job, chunks, prefetch_contexts)

    def get_next_chunk() -> ChunkTask | None:
        with lock:
            return next(chunks, None)

    def supervise_worker(worker: Worker) -> None:
        """Send chunks to `worker`, committing each one while the worker extracts the next."""
        pending_commit = commit_pool.submit(lambda: None)
        try:
            while (chunk := get_next_chunk()) and (staged_chunk := worker.extract_chunk(*chunk, advance_progress)):
                pending_commit.result()
                pending_commit = commit_pool.submit(writer.commit_chunk, staged_chunk)
        finally:
            worker.shut_down()
        pending_commit.result()

    with (
        prefetch_contexts,
        ThreadPoolExecutor(worker_count) as commit_pool,
        ThreadPoolExecutor(worker_count) as supervisor_pool,
    ):
        try:
            running = {supervisor_pool.submit(supervise_worker, worker) for worker in workers}
            while running:  # on Windows, Ctrl-C cannot interrupt a wait that has no timeout
                completed, running = wait(running, timeout=0.2, return_when=FIRST_EXCEPTION)
                for future in completed:
                    future.result()
        finally:
            for worker in workers:
                worker.close()


def run_on_threads(
    job: Job, chunks: Chunks, advance_progress: ProgressCallback, store: FeatureStore, n_jobs: int | None
) -> None:
    """Extract `chunks` into `store` on `n_jobs` threads, for a `job` whose classes other processes cannot import."""
    writer, previous_isa = ChunkWriter(store), kernels.active_isa()
    use_store_isa(writer.store)
    try:
        for index, sources in chunks:
            writer.write(index, *job.compute_features(sources, n_jobs, lambda: advance_progress(1)))
    finally:
        kernels.use_isa(previous_isa)
