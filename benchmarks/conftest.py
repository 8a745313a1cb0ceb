"""Times fastcxr and its peers in alternating rounds, so that both run under the same machine load."""

import os
import subprocess
import sys
import time
from collections import defaultdict

import cv2
import isa_selection
import numpy as np
import pytest
import saved_results
from sample_data import DATA_DIRECTORY, FOUR_CLASSES, load_real_dataset
from threadpoolctl import threadpool_limits

from fastcxr import HOG, draw_phantom

TIMINGS, MEASUREMENTS = {}, defaultdict(list)  # by benchmark key


def pytest_addoption(parser):
    parser.addoption(
        "--level",
        choices=isa_selection.ISA_NAMES,
        help="Restrict fastcxr and its peers to this x86 instruction set. By default, each library selects its own.",
    )
    parser.addoption("--shown", action="store_true", help="Run only the benchmarks that docs/speed.md shows.")
    parser.addoption(
        "--write-docs", action="store_true", help="Save this run, and rewrite docs/speed.md and its chart."
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Restart pytest with the environment of `--level`. Libraries select an ISA on import, which plugins have done."""
    if (level := config.getoption("--level")) and (environment := isa_selection.build_environment(level)) != os.environ:
        return subprocess.call([sys.executable, "-m", "pytest", *config.invocation_params.args], env=environment)
    return None


def pytest_configure(config):
    level = config.getoption("--level")
    if not level:
        return
    mismatches = [f"{library} uses {isa}" for library, isa in isa_selection.get_active_isas().items() if isa != level]
    if mismatches:
        raise pytest.UsageError(f"Cannot restrict every library to --level {level}: {'; '.join(mismatches)}.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--shown"):
        items[:] = [item for item in items if saved_results.is_shown(get_benchmark_key(item))]
    level = config.getoption("--level")
    records_other_isa = level != "avx2" and (level or config.getoption("--write-docs"))
    for item in items:
        if records_other_isa and "make_avx2_call" in item.fixturenames:
            item.add_marker(pytest.mark.skip("this benchmark always uses AVX2"))
        uses_onnxruntime = item.originalname == "test_cnn_transform_against_timm" or "run_densenet" in item.fixturenames
        if level and level != "avx512" and uses_onnxruntime:
            item.add_marker(pytest.mark.skip("ONNX Runtime cannot be restricted to a lower ISA"))


def get_benchmark_key(item):
    return f"{item.path.stem}::{item.name}"


@pytest.fixture(autouse=True)
def _single_thread(monkeypatch, request):
    if "compare_timing" not in request.fixturenames:
        yield
        return
    monkeypatch.setenv("FASTCXR_NUM_THREADS", "1")
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        yield


@pytest.fixture
def compare_timing(benchmark, request):
    """Time `function` and each of `peers` (a callable or seconds), and record its best time and the fastest peer's.

    Peer names are printed in full, so they should state how the peer's workload differs.
    """

    def compare_timing(workload, function, peers, rounds=30, peer_rounds=None):
        times = {name: [] if callable(peer) else [peer] for name, peer in peers.items()}

        def time_peers():
            for name, peer in peers.items():
                if callable(peer) and len(times[name]) < (peer_rounds or rounds):
                    start = time.perf_counter()
                    peer()
                    times[name].append(time.perf_counter() - start)

        result = benchmark.pedantic(function, setup=time_peers, rounds=rounds)
        peer = min(times, key=lambda name: min(times[name]))
        seconds, peer_seconds = benchmark.stats.stats.min, min(times[peer])
        TIMINGS[get_benchmark_key(request.node)] = benchmark.extra_info = {
            "work": workload,
            "topic": request.module.TOPIC,
            "seconds": float(f"{seconds:.4g}"),
            "peer": peer,
            "peer_seconds": float(f"{peer_seconds:.4g}"),
        }
        return result

    return compare_timing


@pytest.fixture(scope="session")
def features():
    if DATA_DIRECTORY is None:
        return HOG().transform(draw_phantom(i, opacity=i % 4 / 3) for i in range(1152)), np.arange(1152) % 4
    dataset = load_real_dataset(FOUR_CLASSES).take(range(1152))
    return HOG().transform(dataset.paths), np.unique(dataset.role("label"), return_inverse=True)[1]


@pytest.fixture
def record_measurement(request):
    """Record a measurement that has no peer."""
    return lambda line: MEASUREMENTS[get_benchmark_key(request.node)].append(line)


def pytest_terminal_summary(terminalreporter, config):
    level = config.getoption("--level") or saved_results.UNRESTRICTED
    measurements = [f"- {line}" for lines in MEASUREMENTS.values() for line in lines]
    for line in [
        *saved_results.format_table({level: TIMINGS}, TIMINGS),
        *measurements,
        *saved_results.find_regressions(level, TIMINGS),
    ]:
        terminalreporter.write_line(line)
    if config.getoption("--write-docs"):
        # Scores are documented in docs/results.md instead.
        saved_results.save_results(
            level, TIMINGS, {test: lines for test, lines in MEASUREMENTS.items() if not test.startswith("test_scores")}
        )
        saved_results.write_docs()
