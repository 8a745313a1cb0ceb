"""The kernels inside Numba, joblib and PyTorch."""

import os
import subprocess
import sys

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from release_cases import mark_release
from sample_data import load_xray, load_xray_stack

from fastcxr import HOG, kernels
from fastcxr.exceptions import InputError
from fastcxr.kernels import assign_words, grid_surf, hog, integral_image, project


def run_all_kernels(image):
    descriptors = grid_surf(image, 9, (20, 40))
    return (
        hog(image),
        hog(image, 8, "skimage", bins=6),
        integral_image(image),
        grid_surf(image),
        assign_words(descriptors, descriptors[:30]),
        project(descriptors, descriptors[:3]),
    )


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.compatibility
@pytest.mark.slow
def test_kernels_match_python_inside_numba(dtype):
    compiled = pytest.importorskip("numba").njit(nogil=True)(run_all_kernels)
    image = load_xray(0, (90, 140)).astype(dtype)[:, ::2]
    for actual, expected in zip(compiled(image), run_all_kernels(image), strict=True):
        assert actual.dtype == expected.dtype
        assert_array_equal(actual, expected)
    with pytest.raises(InputError, match="invalid"):
        compiled(image[:9])
    if dtype == "float32":
        image[5, 5] = np.nan
        with pytest.raises(InputError, match="NaN"):
            compiled(image)


@pytest.mark.compatibility
@pytest.mark.slow
@pytest.mark.release
def test_hog_runs_inside_numba_prange():
    code = """
import numba, numpy as np
from fastcxr.kernels import hog

@numba.njit(parallel=True)
def describe(stack):
    out = np.empty((len(stack), 324), np.float32)
    for i in numba.prange(len(stack)):
        out[i] = hog(stack[i])
    return out

stack = np.random.default_rng(0).random((50, 64, 64))
print(np.array_equal(describe(stack), hog(stack)))
"""
    pytest.importorskip("numba")
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300).stdout == "True\n"


@pytest.mark.parametrize("backend", ["loky", "threading"])
@pytest.mark.compatibility
@pytest.mark.slow
def test_default_threads_respects_joblib_worker_limit(backend, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with joblib.Parallel(2, backend=backend) as parallel:
        assert_array_equal(
            parallel(joblib.delayed(HOG().transform)(load_xray_stack(4)) for _ in range(3)),
            [HOG().transform(load_xray_stack(4))] * 3,
        )
        if backend == "loky":
            assert parallel([joblib.delayed(kernels.default_threads)()]) == [max(1, joblib.cpu_count() // 2)]


@pytest.mark.deep
@pytest.mark.parametrize(
    "order", ["torch, sklearn.cluster, fastcxr.kernels", mark_release("fastcxr.kernels, sklearn.cluster, torch")]
)
def test_kernels_run_in_forked_pytorch_data_loader(order):
    code = f"""
import numpy as np, {order}
stack = np.random.default_rng(0).random((8, 300, 300), dtype=np.float32)

def describe(batch):
    descriptors = fastcxr.kernels.grid_surf(np.stack(batch), n_threads=2).reshape(-1, 64)
    return fastcxr.Codebook(20, max_iter=3, n_jobs=2).fit(descriptors).cluster_centers_

torch.ones(500, 500) @ torch.ones(500, 500)
expected = [describe(stack[:4]), describe(stack[4:])]
loader = torch.utils.data.DataLoader(stack, 4, num_workers=2, collate_fn=describe, multiprocessing_context="fork")
print(np.array_equal(list(loader), expected), end=" ")
print(np.array_equal(fastcxr.kernels.hog(torch.from_numpy(stack)), fastcxr.kernels.hog(stack)))
"""
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300).stdout
        == "True True\n"
    )


def test_radiomics_needs_no_home_directory_and_sets_no_environment_variable(study, tmp_path):
    code = f"""
import os, fastcxr
before = dict(os.environ)
fastcxr.kernels.radiomics(fastcxr.read_image({str(study.parent / "clear" / "phantom_000_0.png")!r}))
print(before == dict(os.environ))
"""
    environment = os.environ | {"HOME": str(tmp_path / "absent")}
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment).stdout == "True\n"
    )
    assert not os.listdir(tmp_path)
