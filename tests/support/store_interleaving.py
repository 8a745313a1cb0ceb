"""Interleaves, suspends and kills store operations at random. Usage: DIRECTORY SEED locks|no-locks STEP_COUNT

Each operation is a forked process that sends itself SIGSTOP after a random number of file system calls. This script
runs one at a time, and checks every row against its image after each step. It is a script so that it can fork safely.
"""

import fcntl
import json
import logging
import os
import random
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import zarr

import fastcxr
from fastcxr.exceptions import StoreError
from fastcxr.extraction.worker import Job
from fastcxr.store import locking

COMPLETED, REJECTED, FAILED = 0, 10, 11
FILE_EVENTS = {"open", "os.rename", "os.mkdir", "os.remove", "os.rmdir"}
SIGNED_VALUES = (False, True)  # two parameter values that give the same array shapes


class Scenario:
    def __init__(self, directory):
        self.store_path = directory / "output" / "store"
        self.dataset = fastcxr.load_dataset(fastcxr.write_phantom_study(directory / "images", patients=18, size=64))
        self.expected = {}
        for signed in SIGNED_VALUES:
            store = fastcxr.extract(self.dataset, directory / f"{signed}", size=32, signed=signed, n_jobs=1).store
            values = zip(store.features[:], store.rows.fingerprint, store.read_array("signatures"), strict=True)
            self.expected[signed] = dict(zip(store.rows.path, values, strict=True))
        rows = list(range(len(self.dataset)))
        self.row_orders = [rows, rows[::-1], rows[5:] + rows[:5], rows[:-7], rows[:3:-1]]

    def write_store(self, rng):
        options = rng.choice([{}, {}, {"shard": (0, 2)}, {"shard": (1, 2)}, {"overwrite": True}])
        signed = "overwrite" in options and rng.random() < 0.2
        Job.is_importable = rng.random() < 0.1  # worker processes start slowly
        dataset = self.dataset.take(rng.choice(self.row_orders))
        store = fastcxr.extract(dataset, self.store_path, size=32, signed=signed, n_jobs=1, **options).store
        self.assert_rows_match(store)
        if store.path == self.store_path and "shard" not in options:
            assert store.read_strings("files") == dataset.paths

    def read_store(self, rng):
        store = fastcxr.open_features(self.store_path, allow_incomplete=rng.random() < 0.5)
        for _ in range(3):  # later passes use the memory-mapped files
            self.assert_rows_match(store)

    def assert_rows_match(self, store):
        rows, features, signatures = store.rows, store.features[:], store.read_array("signatures")
        expected = self.expected[store.settings["features"]["hog"]["signed"]]
        for index in np.flatnonzero(rows.status != "pending"):
            expected_features, expected_fingerprint, expected_signature = expected[rows.path[index]]
            assert np.array_equal(features[index], expected_features)
            assert np.array_equal(signatures[index], expected_signature)
            assert rows.fingerprint[index] == expected_fingerprint

    def assert_store_valid(self):
        """Even without fastcxr's checks, a Zarr reader must find no other row's features."""
        if not self.store_path.exists():
            return
        store = fastcxr.open_features(self.store_path, allow_incomplete=True)
        self.assert_rows_match(store)
        expected = self.expected[store.settings["features"]["hog"]["signed"]]
        raw_features = zarr.open_array(self.store_path / "features", mode="r")[:]
        for path, features in zip(store.rows.path, raw_features, strict=True):
            assert np.isnan(features).all() or np.array_equal(features, expected[path][0])


def run_operation(operation, seed, directory):
    """Run `operation` in a forked process, and exit."""
    rng, operation_rng = random.Random(seed), random.Random(seed + 1)
    remaining_count = rng.randrange(150)

    def suspend_at_random(event, arguments):
        nonlocal remaining_count
        if event in FILE_EVENTS and str(arguments[0]).startswith(str(directory)):
            remaining_count -= 15 if event == "os.rename" else 1
            if remaining_count < 0:
                remaining_count = rng.randrange(rng.choice([30, 300, 3000]))
                os.kill(os.getpid(), signal.SIGSTOP)

    sys.addaudithook(suspend_at_random)
    try:
        operation(operation_rng)
    except BaseException as error:
        if isinstance(error, StoreError) or "no new images" in str(error):
            os._exit(REJECTED)
        traceback.print_exc()
        os._exit(FAILED)
    os._exit(COMPLETED)


def interleave_operations(scenario, rng, step_count):
    suspended_pids, counts = [], Counter()
    try:
        for _ in range(step_count):
            if len(suspended_pids) < rng.choice([1, 2, 3, 4]):
                operation = rng.choice([scenario.write_store, scenario.write_store, scenario.read_store])
                seed = rng.getrandbits(32)
                if not (pid := os.fork()):
                    run_operation(operation, seed, scenario.store_path.parent)
            else:
                pid = suspended_pids.pop(rng.randrange(len(suspended_pids)))
                os.kill(pid, signal.SIGKILL if rng.random() < 0.12 else signal.SIGCONT)
            status = os.waitpid(pid, os.WUNTRACED)[1]
            if os.WIFSTOPPED(status):
                suspended_pids.append(pid)
                counts["suspended"] += 1
            else:
                exit_code = os.waitstatus_to_exitcode(status)
                counts[{COMPLETED: "completed", REJECTED: "rejected", -signal.SIGKILL: "killed"}[exit_code]] += 1
            scenario.assert_store_valid()
    finally:
        for pid in suspended_pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return counts


def main(directory, seed, lock_mode, step_count):
    logging.disable(logging.WARNING)
    locking.LOCK_TIMEOUT_SECONDS, Job.is_importable = 0, False
    if lock_mode == "no-locks":
        fcntl.flock = lambda descriptor, operation: None  # as on a file system whose locks are local to each machine
    scenario = Scenario(Path(directory).resolve())
    counts = interleave_operations(scenario, random.Random(int(seed)), int(step_count))
    try:
        fastcxr.extract(scenario.dataset, scenario.store_path, size=32, signed=False)
    except StoreError:  # the last replacement had the other parameter value
        fastcxr.extract(scenario.dataset, scenario.store_path, size=32, signed=True)
    store = fastcxr.open_features(scenario.store_path)
    assert store.read_strings("files") == scenario.dataset.paths
    scenario.assert_rows_match(store)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
