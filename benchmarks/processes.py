"""Measures the run time of a function, or the run time and memory of a Python process."""

import os
import subprocess
import sys
import time
import timeit
from contextlib import suppress

import psutil


def measure_best_time(function):
    return min(timeit.repeat(function, number=1, repeat=30))


def run_python(*arguments, measure_memory=False):
    """Run Python, and return the seconds and, if `measure_memory`, the peak resident gigabytes of its process tree."""
    environment = {name: value for name, value in os.environ.items() if name != "FASTCXR_NUM_THREADS"}
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL)
    while measure_memory and process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            peak = max(peak, sum(tree_process.memory_info().rss for tree_process in [parent, *parent.children()]))
        time.sleep(0.1)
    assert process.wait() == 0
    return time.perf_counter() - start, peak / 1e9
