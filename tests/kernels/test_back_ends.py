"""One contract for every back end: native kernels, CUDA kernels on the emulator, and a real GPU if present."""

import inspect
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import naive
import numpy as np
import pytest
import simulated_gpu
from assertions import assert_nearest
from feature_matrices import make_samples
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import load_xray, load_xray_stack

import fastcxr
from fastcxr import DCV, HOG, BagOfFeatures, Codebook, SparseAutoencoder, kernels
from fastcxr.exceptions import InputError, MissingDependencyError
from fastcxr.kernels.device import get_current_gpu
from fastcxr.kernels.internal import PixelValueError
from fastcxr.kernels.threads import run_in_threads


@pytest.fixture
def two_gpus(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is one GPU")
    return cupy


@pytest.fixture(params=["native", *simulated_gpu.BACKEND_PARAMS])
def back_end(request, monkeypatch):
    """`put` moves an array to the back end; `get` checks that a result is there, and fetches it."""
    xp = np if request.param == "native" else simulated_gpu.load_cupy_backend(request.param, monkeypatch)

    def get(array):
        assert isinstance(array, xp.ndarray)
        return array if xp is np else array.get()

    return SimpleNamespace(put=xp.asarray, get=get)


def make_images(dtype, shape=(45, 70), count=3):
    stack = load_xray_stack(count, shape)
    return {"uint8": stack, "uint16": stack * np.uint16(201)}.get(dtype, stack / 255).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
def test_image_kernels_match_reference(back_end, dtype):
    stack = make_images(dtype)
    for kernel, reference, tolerance in [
        (lambda x: kernels.resize(x, (31, 99)), lambda x: naive.resize_image(x, (31, 99)), 1e-6),
        (
            lambda x: kernels.hog(x, (6, 8), block_size=(3, 2), bins=7, signed=True),
            lambda x: naive.compute_hog(x, (6, 8), (3, 2), 7, True),
            2e-5,
        ),
        (lambda x: kernels.hog(x, 8, norm="L1"), lambda x: naive.compute_hog(x, (8, 8), norm="L1"), 2e-5),
        (kernels.integral_image, lambda x: np.pad(x.astype(float).cumsum(0).cumsum(1), ((1, 0), (1, 0))), 1e-9),
        (kernels.grid_surf, naive.compute_grid_surf, 1e-5),
    ]:
        assert_allclose(back_end.get(kernel(back_end.put(stack)))[2], reference(stack[2]), atol=tolerance)
        assert_allclose(back_end.get(kernel(back_end.put(stack[1]))), reference(stack[1]), atol=tolerance)
        assert len(back_end.get(kernel(back_end.put(stack[:0])))) == 0


def test_image_kernels_give_zeros_for_constant_images_and_reject_nan(back_end):
    stack = np.full((3, 50, 60), 0.3, np.float32)
    for kernel in (lambda x: kernels.resize(x, 33, stretch=True), kernels.hog, kernels.grid_surf):
        assert_array_equal(back_end.get(kernel(back_end.put(stack[:2]))), 0)
        stack[2, 9, 9] = np.nan
        with pytest.raises(PixelValueError, match="image 2 contains NaN"):
            kernel(back_end.put(stack))


def test_kernels_write_to_out(back_end, rng):
    x = back_end.put(rng.random((70, 64), dtype=np.float32))
    for kernel in (
        lambda **o: kernels.resize(x, 9, **o),
        lambda **o: kernels.hog(x[None], **o),
        lambda **o: kernels.integral_image(x, **o),
        lambda **o: kernels.grid_surf(x, **o),
        lambda **o: kernels.assign_words(x, x[:9], **o),
        lambda **o: kernels.project(x, x[:2], **o),
    ):
        expected = back_end.get(kernel())
        out = back_end.put(np.zeros_like(expected))
        assert_array_equal(back_end.get(kernel(out=out)), expected)
        assert_array_equal(back_end.get(out), expected)
        with pytest.raises(InputError, match="out must be a C-contiguous"):
            kernel(out=back_end.put(expected.astype(np.int8)))


KERNELS = {
    "resize": lambda x, **o: kernels.resize(x, 9, **o),
    "hog": kernels.hog,
    "integral_image": kernels.integral_image,
    "grid_surf": kernels.grid_surf,
    "lbp": kernels.lbp,
    "assign_words": lambda x, **o: kernels.assign_words(x, np.eye(64)[:9], **o),
    "project": lambda x, **o: kernels.project(x, np.eye(64)[:2], **o),
}


@pytest.mark.parametrize("name", KERNELS)
def test_gpu_kernels_write_to_numpy_out(cupy, rng, name):
    x = rng.random((70, 64), dtype=np.float32)
    out = np.zeros_like(expected := KERNELS[name](x))
    assert KERNELS[name](cupy.asarray(x), out=out) is out
    assert_allclose(out, expected, atol=1e-4)
    out.flags.writeable = False
    with pytest.raises(InputError, match="out must be a writable"):
        KERNELS[name](cupy.asarray(x), out=out)
    with pytest.raises(InputError, match="on the same device as the input"):
        KERNELS[name](x, out=cupy.asarray(expected))


def test_resize_rejects_out_aliasing_input(back_end, rng):
    with pytest.raises(InputError, match="must not overlap"):
        kernels.resize(x := back_end.put(rng.random((9, 9), dtype=np.float32)), 9, out=x)


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_gpu_kernels_run_on_input_device(two_gpus, rng, name, foreign):
    x = rng.random((70, 64), dtype=np.float32)
    with two_gpus.cuda.Device(1):
        device_array = two_gpus.asarray(x)
    actual = KERNELS[name](simulated_gpu.ForeignArray(device_array) if foreign else device_array)
    assert (actual.device.id, get_current_gpu()) == (1, 0)
    assert_allclose(actual.get(), KERNELS[name](x), atol=1e-4)
    with pytest.raises(InputError, match="on the same GPU as the input"):
        KERNELS[name](device_array, out=two_gpus.asarray(actual.get()))


@pytest.mark.parametrize(
    "model", [Codebook(3), DCV(), SparseAutoencoder(3, epochs=3), BagOfFeatures(4, size=64)], ids=str
)
def test_estimators_run_on_input_device(two_gpus, rng, model):
    X, y = load_xray_stack(8, 64) if isinstance(model, BagOfFeatures) else rng.random((8, 20)), np.arange(8) % 2
    method = model.predict if isinstance(model, Codebook) else model.transform
    with two_gpus.cuda.Device(1):
        device_array = two_gpus.asarray(X)
    model.fit(device_array, y)
    assert method(device_array).device.id == 1
    assert_allclose(method(device_array).get(), method(X), atol=5e-3)


def test_run_in_threads_propagates_current_gpu(two_gpus):
    barrier, observed = threading.Barrier(3, timeout=20), []
    for gpu_index in (1, 0):
        with two_gpus.cuda.Device(gpu_index):
            run_in_threads(lambda _: (barrier.wait(), observed.append(two_gpus.zeros(1).device.id)), range(3), 3)
    assert observed == [1, 1, 1, 0, 0, 0]


def test_assign_words_and_codebook_match_reference(back_end, rng):
    x = rng.standard_normal((1500, 17), dtype=np.float32) + 100
    assert_nearest(x, x[:33], back_end.get(kernels.assign_words(back_end.put(x), back_end.put(x[:33]))))
    codebook = Codebook(8, init=x[:8], max_iter=6, tol=0).fit(back_end.put(x))
    assert_allclose(codebook.cluster_centers_, naive.run_lloyd_iterations(x, x[:8], 6), atol=1e-4)
    assert_array_equal(back_end.get(codebook.predict(back_end.put(x))), codebook.labels_)
    assert Codebook(4, init=np.zeros((4, 17))).fit(back_end.put(x)).counts_.all()
    seeded = Codebook(5).fit(back_end.put(x))
    assert seeded.inertia_ == pytest.approx(
        naive.compute_squared_distances(x, seeded.cluster_centers_).min(axis=1).sum(), rel=1e-3
    )


def test_codebook_gpu_seeding_matches_cpu(cupy, rng):
    x = rng.standard_normal((1500, 17), dtype=np.float32) + 100
    assert Codebook(5).fit(cupy.asarray(x)).inertia_ == pytest.approx(Codebook(5).fit(x).inertia_, rel=1e-3)


@pytest.mark.parametrize("shape", [(60, 300), (300, 40)])
def test_dcv_matches_reference(back_end, shape):
    X, y = make_samples(*shape, 3, np.float32)
    dcv = DCV().fit(back_end.put(X), back_end.put(y))
    assert_allclose(np.abs(dcv.components_ @ naive.fit_dcv(X, y, 0.08)[0]), np.eye(2), atol=1e-3)
    assert_allclose(back_end.get(dcv.transform(back_end.put(X))), X @ dcv.components_.T, atol=1e-4)


def test_sparse_autoencoder_gpu_matches_cpu(cupy, rng):
    X = rng.random((50, 12))
    model, expected = (SparseAutoencoder(5, epochs=15).fit(samples) for samples in (cupy.asarray(X), X))
    assert_allclose(model.transform(cupy.asarray(X)).get(), expected.transform(X), atol=1e-6)
    assert_allclose(model.reconstruction_error(cupy.asarray(X)).get(), expected.reconstruction_error(X), atol=1e-6)


def test_hog_accepts_dlpack_arrays_without_copy(cupy):
    out = cupy.asarray(np.zeros(36, np.float32))
    kernels.hog(simulated_gpu.ForeignArray(cupy.asarray(load_xray(0, 32))), out=simulated_gpu.ForeignArray(out))
    assert_allclose(out.get(), kernels.hog(load_xray(0, 32)), atol=1e-5)


@pytest.mark.parametrize(
    "transformer",
    [HOG(size=200), *(BagOfFeatures(6, encoding=e, size=200) for e in ("histogram", "pyramid", "vlad"))],
    ids=str,
)
@pytest.mark.slow
def test_transform_gpu_matches_cpu(cupy, transformer):
    images = load_xray_stack(7, 90)
    expected = transformer.set_params(device="cpu").fit(images).transform(images)
    assert_allclose(transformer.transform(cupy.asarray(images)).get(), expected, atol=5e-3)
    assert_allclose(transformer.set_params(device="cuda").transform(list(images)), expected, atol=5e-3)


@pytest.fixture
def batches(monkeypatch):
    """The GPU and the length of each batch that HOG computes in this process."""
    observed, describe = [], HOG.compute_features_on_gpu
    monkeypatch.setattr(
        HOG, "compute_features_on_gpu", lambda *a: observed.append((a[1].device.id, len(a[1]))) or describe(*a)
    )
    return observed


@pytest.mark.slow
def test_transform_sends_batches_to_current_gpu(two_gpus, batches):
    with two_gpus.cuda.Device(1):
        actual = HOG(size=32, device="cuda", n_jobs=3).transform(load_xray_stack(150, 40))
    assert sorted(batches) == [(1, 22), (1, 64), (1, 64)]
    assert_allclose(actual, HOG(size=32).transform(load_xray_stack(150, 40)), atol=1e-4)


def test_extract_uses_gpu_only_in_parent_process(cupy, batches, study, tmp_path):
    """The workers import neither the simulated GPU nor the `batches` patch."""
    dataset = fastcxr.load_dataset(study)
    (broken := tmp_path / "broken.png").write_bytes(b"\x89PNG")
    (tmp_path / "rows.csv").write_text("\n".join(["path", str(broken), *dataset.paths]), "utf-8")
    with cupy.cuda.Device(last := cupy.cuda.runtime.getDeviceCount() - 1):
        result = fastcxr.extract(tmp_path / "rows.csv", tmp_path / "store", "lbp,hog", size=96, device="cuda", n_jobs=2)
    assert ({gpu for gpu, _ in batches}, sum(length for _, length in batches)) == ({last}, len(dataset))
    assert len(batches) == result.store.n_chunks
    assert (result.failed, np.isnan(result.store.features[0]).all()) == (1, True)
    expected = fastcxr.Features([("a", fastcxr.LBP(size=96)), ("b", HOG(size=96))]).transform(dataset.paths)
    assert_allclose(result.store.features[1:], expected, atol=1e-4)


def test_extract_reports_gpu_failure_without_failing_images(cupy, run, study, tmp_path, monkeypatch):
    def fail(self, stack):
        raise cupy.cuda.runtime.CUDARuntimeError(700)

    monkeypatch.setattr(HOG, "compute_features_on_gpu", fail)
    assert (
        "Error: The GPU failed"
        in run("evaluate", study, "--recipe", "hog-dcv", "--device", "cuda", "--skip-unreadable", status=2).stderr
    )
    assert "The GPU failed" in run("extract", study, "-o", tmp_path / "store", "--device", "cuda", status=2).stderr
    assert set(fastcxr.open_features(tmp_path / "store", allow_incomplete=True).rows.status) == {"pending"}
    monkeypatch.setattr(HOG, "compute_features_on_gpu", lambda self, stack: cupy.full((len(stack), 36), np.nan))
    with pytest.raises(ValueError, match=r"HOG.*NaN"):
        HOG(size=32, device="cuda").transform(load_xray_stack(2, 40))


@pytest.mark.slow
def test_train_command_gpu_matches_cpu(cupy, run, study, tmp_path):
    run("train", study, "--recipe", "hog-dcv", "--set", "size=96", "--device", "cuda", "-o", tmp_path / "model")
    model, paths = fastcxr.load_model(tmp_path / "model"), fastcxr.load_dataset(study).paths
    assert model[0].device == "cpu"
    assert_allclose(
        model.predict_proba(paths),
        fastcxr.train(study, fastcxr.make_recipe("hog-dcv", size=96)).predict_proba(paths),
        atol=5e-3,
    )


@pytest.mark.parametrize("command", [["evaluate"], ["extract", "-o", "unused"]])
def test_commands_reject_unavailable_gpu(run, study, monkeypatch, command):
    simulated_gpu.install_mock_cupy(monkeypatch, devices=0)
    assert "none is available" in run(*command, study, "--device", "cuda", status=2).stderr
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert 'pip install ".[gpu]"' in run(*command, study, "--device", "cuda", status=2).stderr
    with pytest.raises(MissingDependencyError, match="extra 'gpu'"):
        DCV(device="cuda").fit(np.eye(4), [0, 0, 1, 1])


def test_simulated_gpu_rejects_unlisted_api(monkeypatch):
    array = (cupy := simulated_gpu.install_mock_cupy(monkeypatch)).asarray(np.ones(3))
    for method in (
        np.spacing,
        np.maximum.accumulate,
        lambda a: np.insert(a, 0, 1),
        lambda a: a.resize(2),
        lambda a: a.max(initial=0),
        lambda a: cupy.sqrt(a, where=True),
        lambda a: cupy.stack([a], 0, None),
    ):
        with pytest.raises((TypeError, AttributeError), match="CuPy"):
            method(array)


@pytest.mark.deep
def test_cupy_nvrtc_version_matches_pytorch():
    pytest.importorskip("cupy")
    code = "import torch, cupy; print(cupy.cuda.nvrtc.getVersion()[0], torch.version.cuda.split('.')[0])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout in ("12 12\n", "13 13\n"), result.stderr


def get_parameter_names(function):
    """Compiled functions give their signature only in their docstring."""
    try:
        text = str(inspect.signature(function))
    except ValueError:
        text = function.__doc__.strip().splitlines()[0].replace("\\", "")
    names = re.findall(r"[(,] *(\**\w*)", re.sub("'[^']*'", "", text))
    return [name for name in names if name not in ("", "self")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.extras
def test_simulated_gpu_api_is_subset_of_cupy(monkeypatch):
    real, simulated = pytest.importorskip("cupy"), simulated_gpu.install_mock_cupy(monkeypatch)
    for owner, table in [(real, simulated_gpu.FUNCTIONS), (real.ndarray, simulated_gpu.METHODS)]:
        for name, listed in table.items():
            cupy_api, positional = get_parameter_names(getattr(owner, name)), listed.partition(" * ")[0].split()
            assert cupy_api[: len(positional)] == positional, name
            assert set(listed.split()) - {"*"} <= set(cupy_api), name
    for cupy_api, names in [
        (real, vars(simulated)),
        (real.cuda, vars(simulated.cuda)),
        (real.cuda.runtime, vars(simulated.cuda.runtime)),
        (real.cuda.MemoryPool, vars(simulated.get_default_memory_pool())),
        (real.ndarray, [*simulated_gpu.PROPERTIES, "T", "data", "device", "get", "__dlpack_device__"]),
        (real.cuda.Stream, [name for name in vars(simulated.cuda.Stream) if not name.startswith("_")]),
    ]:
        assert [name for name in names if not hasattr(cupy_api, name)] == []
