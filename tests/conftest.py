import gc
import os
import socket

import cv2
import numpy as np
import pytest
import s3_server
import simulated_gpu
from click.testing import CliRunner
from sample_data import DATA_DIRECTORY

from fastcxr import draw_phantom, kernels
from fastcxr.cli import main
from fastcxr.phantoms import write_phantom_study


def pytest_configure(config):
    """Set the environment that xdist's workers and the tests' subprocesses inherit."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every subprocess compiles the package again
    if worker_count := config.getoption("numprocesses", None):
        # fastcxr, OpenBLAS and scikit-learn all size their thread pools by this variable.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, kernels.default_threads() // worker_count)))


def pytest_collection_finish():
    gc.freeze()  # so that garbage collections skip the imported modules and the collected tests


def pytest_runtest_setup(item):
    if DATA_DIRECTORY is None and item.get_closest_marker("real_data"):
        pytest.skip("FASTCXR_DATA is not set")


@pytest.fixture(autouse=True, scope="session")
def _temporary_key(tmp_path_factory):
    """Keep the key for patient tags in a temporary directory instead of the home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTCXR_KEY", str(tmp_path_factory.mktemp("key") / "key"))
        yield


@pytest.fixture(autouse=True, scope="session")
def _loopback_s3_endpoint():
    """Keep an s3:// URL in any test from reaching AWS, and the user's credentials from being read."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as unused_socket:
        unused_socket.bind((s3_server.LOOPBACK, 0))
        s3_server.configure_clients(patch, f"http://{s3_server.LOOPBACK}:{unused_socket.getsockname()[1]}")
        yield


@pytest.fixture(params=kernels.available_isas())
def every_isa(request):
    original_isa = kernels.active_isa()
    kernels.use_isa(request.param)
    yield request.param
    kernels.use_isa(original_isa)


@pytest.fixture(params=simulated_gpu.BACKEND_PARAMS)
def cupy(request, monkeypatch):
    """A mock of CuPy and, under the marker `gpu`, CuPy itself."""
    return simulated_gpu.load_cupy_backend(request.param, monkeypatch)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """The manifest of 40 phantom patients. Tests must not modify its directory."""
    return write_phantom_study(tmp_path_factory.mktemp("study"), patients=40, size=200)


@pytest.fixture
def run():
    """A function that runs a command, and asserts its exit status and that it raised no exception."""

    def run_command(*arguments, status=0):
        result = CliRunner().invoke(
            main, [str(argument) for argument in arguments], catch_exceptions=False, env={"FASTCXR_TRACEBACK": "1"}
        )
        assert result.exit_code == status, result.output
        return result

    return run_command


@pytest.fixture(scope="session")
def confounded(tmp_path_factory):
    """A manifest of healthy phantoms. The label follows the source, and one source has a marker and another size."""
    directory, rows = tmp_path_factory.mktemp("confounded"), ["path,label,patient,source,Sex,age,offset"]
    for patient in range(60):
        is_south = patient % 2
        image = draw_phantom(patient, size=160 + 40 * is_south)
        if is_south:
            image[4:18, 4:40] = 255
        cv2.imwrite(str(directory / f"{patient}.png"), image)
        source, sex = ("north", "south")[is_south], "MFfm"[patient // 2 % 4]
        label = "ill" if is_south != (patient < 4) else "well"
        rows.append(f"{patient}.png,{label},{patient},{source},{sex},{20 + patient}Y,{patient % 15}")
    (directory / "manifest.csv").write_text("\n".join(rows))
    return directory / "manifest.csv"
