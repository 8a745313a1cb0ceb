"""The CUDA sources compile for every supported GPU, and the emulator detects the faults that it is meant to."""

import os
import re
import subprocess
import sys
from pathlib import Path

import cuda_emulator
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastcxr.kernels.cuda import launch

requires_emulator = pytest.mark.skipif(not cuda_emulator.IS_AVAILABLE, reason="the CUDA emulator needs g++ on Linux")

FAULTY_KERNEL = """
constexpr int THREAD_COUNT = 64;
extern "C" __global__ void faulty(float* out, int fault) {
  __shared__ float values[THREAD_COUNT];
  values[threadIdx.x] = threadIdx.x;
  if (fault == 1 && threadIdx.x >= 32) __syncthreads();
  if (fault == 2 && threadIdx.x % 2) __shfl_xor_sync(~0u, fault, 1);
  if (fault != 3) __syncthreads();
  out[threadIdx.x] = values[threadIdx.x % 32];
}
"""


@pytest.mark.native
@pytest.mark.compatibility
def test_variants_list_every_source():
    """On an installed wheel, this also checks that it contains the sources."""
    sources = Path(launch.__file__).with_name("sources").glob("*.cu")
    assert sorted(launch.VARIANTS) == sorted(path.stem for path in sources)


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "architecture", [*(pytest.param(f"sm_{n}", marks=pytest.mark.release) for n in (75, 80, 86, 89)), "sm_90"]
)
def test_variants_compile_with_nvrtc_without_spills(architecture):
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    cupy_options = ("-ftz=true", "--device-as-default-execution-space")  # which CuPy always adds
    options = (*launch.COMPILER_OPTIONS, *cupy_options, f"-arch={architecture}", "--ptxas-options=-v")
    if nvrtc.getVersion() >= (12, 9):
        options += ("--no-cache",)  # a cached result has no log
    failures = {}
    for name, dtype_names in launch.VARIANTS.items():
        for dtype_name in dtype_names:
            program = nvrtc.createProgram(launch.build_source(name, dtype_name), f"{name}.cu", (), ())
            try:
                nvrtc.compileProgram(program, options)
            except nvrtc.NVRTCError:
                pytest.fail(nvrtc.getProgramLog(program))
            log = nvrtc.getProgramLog(program)
            nvrtc.destroyProgram(program)
            local_bytes = set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log))
            if local_bytes != {"0"} or "warning" in log:
                failures[name, dtype_name] = log
    assert not failures, "\n".join(failures.values())


@requires_emulator
@pytest.mark.release
@pytest.mark.cuda_emulated
def test_kernels_pass_under_address_sanitizer(tmp_path):
    library = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(library):
        pytest.skip("libasan is not installed")
    environment = {
        **os.environ,
        cuda_emulator.SANITIZER_VARIABLE: "1",
        "LD_PRELOAD": library,
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:detect_stack_use_after_return=0",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
    }
    options = ["-qx", "--capture=no", "--noconftest", "--basetemp", tmp_path, "-m", "cuda_emulated", "-k", "reversed"]
    command = [sys.executable, "-m", "pytest", *options, Path(__file__).with_name("test_cuda_kernels.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:3000]


@pytest.fixture
def faulty_kernel():
    return cuda_emulator.load_kernel(FAULTY_KERNEL, "faulty")


@requires_emulator
@pytest.mark.cuda_emulated
def test_emulator_rejects_invalid_launches(faulty_kernel):
    out = np.zeros(64, np.float32)
    valid = {"grid": (1,), "block": (64,), "arguments": (out, np.int32(0))}
    for change in [
        {"arguments": (out,)},
        {"arguments": (out, 0)},
        {"arguments": (out, np.int64(0))},
        {"arguments": (np.zeros(64), np.int32(0))},
        {"arguments": (np.zeros(128, np.float32)[::2], np.int32(0))},
        {"arguments": (out, np.int32(1))},
        {"arguments": (out, np.int32(2))},
        {"grid": (0,)},
        {"grid": (1, 65_536)},
        {"block": (96,)},
        {"shared_bytes": cuda_emulator.MAX_SHARED_BYTES},
    ]:
        with pytest.raises(cuda_emulator.LaunchError):
            faulty_kernel.launch(**valid | change)
    faulty_kernel.launch(**valid)
    assert_array_equal(out, np.arange(64) % 32)


@requires_emulator
@pytest.mark.cuda_emulated
def test_emulator_exposes_missing_barrier_in_reversed_order(faulty_kernel, monkeypatch):
    monkeypatch.setattr(cuda_emulator, "is_reversed", True)
    out = np.zeros(64, np.float32)
    faulty_kernel.launch((1,), (64,), (out, np.int32(3)))
    assert np.isnan(out[32:]).all()
