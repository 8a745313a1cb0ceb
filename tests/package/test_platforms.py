"""Platform differences: file name encodings, pipes, memory limits, builds and missing packages."""

import errno
import io
import math
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import fastcxr
from fastcxr import kernels
from fastcxr._utils import memory as _memory
from fastcxr._utils.resource_limits import get_cgroup_available_memory
from fastcxr.extraction import worker

pytestmark = pytest.mark.operating_system


@pytest.mark.slow
def test_commands_accept_names_outside_the_code_page(study, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as for a pipe on Windows
    directory, rows = tmp_path / "Röntgen 胸部", pd.read_csv(study)
    directory.mkdir()
    names = [f"снимок №{row} 🫁.png" for row in rows.index]
    for path, name in zip(rows.path, names, strict=True):
        shutil.copy(study.parent / path, directory / name)
    rows.assign(path=names, label=rows.label.replace("opacity", "肺炎")).to_csv(directory / "列表.csv", index=False)

    def run_command(*arguments, status=0):
        process = subprocess.run([sys.executable, "-m", "fastcxr", *arguments], cwd=directory, capture_output=True)
        assert process.returncode == status, process.stderr

    (directory / names[0]).rename(directory / "moved")
    run_command("extract", "列表.csv", "-o", "χαρακτηριστικά.zarr", "--set", "size=96", status=1)
    (directory / "moved").rename(directory / names[0])
    run_command("extract", "列表.csv", "-o", "χαρακτηριστικά.zarr", "--set", "size=96")
    store = fastcxr.open_features(directory / "χαρακτηριστικά.zarr")
    assert store.rows.path.tolist() == names
    assert_array_equal(store.features, fastcxr.HOG(size=96).transform(fastcxr.load_dataset(study).paths))
    run_command("train", store.path, "--positive", "肺炎", "-o", "模型.model")
    table = fastcxr.predict(fastcxr.load_model(directory / "模型.model"), directory / "列表.csv")
    assert set(table.prediction) == {"肺炎", "clear"}


class ClosedWindowsPipe(io.RawIOBase):
    def write(self, data):
        raise OSError(errno.EINVAL, "Invalid argument")


def test_extract_replaces_worker_that_exits_before_its_first_task(study, tmp_path, monkeypatch):
    start_process, processes = worker._start_process, []

    def start_and_kill_first_process():
        processes.append(process := start_process())
        if len(processes) == 1:
            process.kill()
            process.wait()
            if sys.platform != "win32":
                process.stdin.close()
                process.stdin = ClosedWindowsPipe()
        return process

    monkeypatch.setattr(worker, "_start_process", start_and_kill_first_process)
    assert fastcxr.extract(study, tmp_path / "store", size=96, n_jobs=1).failed == 0
    assert len(processes) == 2


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step/task", {"job/memory.max": "4000", "job/step/task/memory.max": "max"}, 4000),
        ("0::/job/task", {"job/memory.max": "4000", "job/task/memory.max": "3000"}, 3000),
        ("5:memory:/slurm/job/step", {"memory/slurm/job/memory.limit_in_bytes": "2000"}, 2000),
        ("5:memory:/docker/hidden", {"memory/memory.limit_in_bytes": "1000"}, 1000),
        ("5:memory:/job\n3:cpu:/other", {"memory/other/memory.limit_in_bytes": "1000"}, math.inf),
    ],
)
def test_get_cgroup_available_memory_returns_lowest_limit(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert get_cgroup_available_memory(str(tmp_path / "membership"), str(tmp_path)) == expected


def test_check_memory_applies_system_and_cgroup_limits(monkeypatch):
    assert 0 < _memory.get_available_memory() <= psutil.virtual_memory().total
    monkeypatch.setattr(_memory, "get_cgroup_available_memory", lambda: 2e8)
    with pytest.raises(MemoryError, match="200 MB"):
        _memory.check_memory(3e8, "This", "")


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS reports AVX-512 only after its first use")
def test_cpu_supports_matches_numpy():
    cpu_features = np._core._multiarray_umath.__cpu_features__
    required_features = {
        "avx2": ["AVX2", "FMA3"],
        "avx512": ["AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI"],
    }
    for isa, features in required_features.items():
        assert kernels._native.cpu_supports(isa) == all(map(cpu_features.get, features))


def test_info_reports_build_without_vector_instructions(run, monkeypatch):
    monkeypatch.setattr(kernels, "available_isas", lambda: ["scalar", "baseline"])
    assert "without vector instructions" not in run("info").stdout
    monkeypatch.setattr(kernels, "available_isas", lambda: ["scalar"])
    assert "without vector instructions" in run("info").stdout


def test_read_image_raises_import_error_without_jpeg_decoder(monkeypatch):
    Image.new("L", (40, 40)).save(file := io.BytesIO(), "JPEG")
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ImportError, match="pip install simplejpeg"):
        fastcxr.read_image(file.getvalue())
