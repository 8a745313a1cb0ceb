"""Times `extract` from a MinIO server on loopback, behind a proxy that adds latency, against the same local files."""

import resource
import time

import psutil
import pytest
from processes import run_python
from s3_server import Proxy, configure_clients, find_minio, run_server
from sample_data import DATA_DIRECTORY, requires_real_data

TOPIC = "Extraction"
IMAGE_COUNT = 2000
LATENCY_SECONDS = 0.02


def get_child_cpu_seconds():
    """Return the CPU time of the processes that have exited, which excludes the server."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@requires_real_data
@pytest.mark.skipif(not find_minio(), reason="minio is not on PATH")
def test_extract_from_s3(compare_timing, record_measurement, tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    files = sorted((DATA_DIRECTORY / "originals" / "nih").iterdir())
    (tmp_path / "in").mkdir()
    for row in range(IMAGE_COUNT):
        (tmp_path / "in" / f"{row:06}.png").symlink_to(files[row % len(files)])
    cpu_seconds = {}  # of the last run of each source: the command, the server and the proxy

    with run_server(tmp_path) as server, Proxy(server, LATENCY_SECONDS) as proxy:
        configure_clients(monkeypatch, proxy.endpoint)
        server.connect().mkdir("xrays")
        server.connect().put(str(tmp_path / "in"), "xrays/in", recursive=True, batch_size=8)
        server_process = psutil.Process(server.process_id)

        def read_cpu_seconds():
            return get_child_cpu_seconds(), sum(server_process.cpu_times()[:2]), time.process_time()

        def run_extract(source):
            start = read_cpu_seconds()
            run_python("-m", "fastcxr", "extract", source, "-o", tmp_path / "store", "--overwrite")
            cpu_seconds[source] = [stop - first for first, stop in zip(start, read_cpu_seconds(), strict=True)]

        compare_timing(
            f"`extract`, {IMAGE_COUNT:,} NIH PNGs from S3 with 20 ms of latency, all cores",
            lambda: run_extract("s3://xrays/in"),
            {"the same local files": lambda: run_extract(tmp_path / "in")},
            rounds=2,
        )
    command_ms, server_ms, proxy_ms = (1000 * seconds / IMAGE_COUNT for seconds in cpu_seconds["s3://xrays/in"])
    local_ms = 1000 * cpu_seconds[tmp_path / "in"][0] / IMAGE_COUNT
    record_measurement(
        f"CPU time per image: {local_ms:.1f} ms from local files and {command_ms:.1f} ms from S3, a ratio of "
        f"{local_ms / command_ms:.2f}. On the same cores, the server takes {server_ms:.1f} ms and the proxy "
        f"{proxy_ms:.1f} ms."
    )
