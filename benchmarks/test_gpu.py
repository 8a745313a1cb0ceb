"""Times the GPU against its peers, per image of a large batch. `.ci/gpu` runs these benchmarks, in this order."""

import os
import statistics
import subprocess
import sys
import time
from collections import Counter

import cv2
import numpy as np
import pytest
import simulated_gpu
from numpy.testing import assert_allclose
from sample_data import load_xray, load_xray_stack

from fastcxr import DCV, HOG, BagOfFeatures, CNNFeatures, Codebook, kernels
from fastcxr.features.networks.backbones import SHORT_NAMES
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.reader import decode_image
from fastcxr.kernels.cuda import launch
from fastcxr.kernels.internal import run_lloyd, write_warped
from fastcxr.kernels.threads import run_in_threads

TOPIC = "GPU"
IS_SIMULATED = bool(os.environ.get("FASTCXR_SIMULATED_GPU"))
IMAGE_COUNT, FILE_COUNT, ROUND_COUNT = (1, 2, 1) if IS_SIMULATED else (512, 2048, 5)
DISTINCT_IMAGE_COUNT = min(IMAGE_COUNT, 8)

# Runs in a built checkout of commit 9d73e82, whose GPU path was CuPy array operations.
BASELINE_SCRIPT = """
import sys, timeit, cupy, numpy
from fastcxr import kernels
from fastcxr.kernels import portable  # fails on any other version
kernel, stack = getattr(kernels, sys.argv[1]), cupy.asarray(numpy.load(sys.argv[2]))
print(min(timeit.repeat(lambda: (kernel(stack), cupy.cuda.runtime.deviceSynchronize()), number=1, repeat=4)))
"""

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def cupy(monkeypatch):
    """CuPy, with `device="cuda"` using the GPU even where the CPU is estimated to be faster."""
    yield (module := simulated_gpu.load_cupy_backend("simulated" if IS_SIMULATED else "cuda", monkeypatch))
    if not IS_SIMULATED:
        module.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def torch(cupy, monkeypatch):
    module = pytest.importorskip("torch")
    if IS_SIMULATED:
        simulated_gpu.patch_pytorch(monkeypatch)
    yield module
    module.cuda.empty_cache()


@pytest.fixture
def report(record_measurement):
    """Record a line, and print it at once in case the run is interrupted."""

    def report_line(line):
        record_measurement(line)
        print(f"\n- {line}", flush=True)

    return report_line


@pytest.fixture
def measure_seconds(cupy):
    """Return the median wall time of each function, over alternating rounds after one that compiles."""

    def time_call(function):
        start = time.perf_counter()
        function()
        cupy.cuda.runtime.deviceSynchronize()
        return time.perf_counter() - start

    def measure_functions(*functions):
        rounds = [list(map(time_call, functions)) for _ in range(ROUND_COUNT + (not IS_SIMULATED))]
        return [statistics.median(times[-ROUND_COUNT:]) for times in zip(*rounds, strict=True)]

    return measure_functions


@pytest.fixture
def report_ratio(report):
    def report_times(work, peer, seconds, peer_seconds, target=None, count=IMAGE_COUNT):
        ratio, scale = peer_seconds / seconds, 1e6 / count
        verdict = f", {'meets' if ratio >= target else 'MISSES'} {target}×" if target else ""
        report(f"{work}: {scale * seconds:.2f} µs; {peer}: {scale * peer_seconds:.2f} µs; {ratio:.2f}×{verdict}")

    return report_times


def make_stack(size):
    images = load_xray_stack(DISTINCT_IMAGE_COUNT, size)
    return np.tile(images, (IMAGE_COUNT // len(images), 1, 1))


def make_bag(encoding="histogram"):
    """Return a bag of 200 words, which are sampled instead of fitted."""
    bag = BagOfFeatures(encoding=encoding)
    bag.words_, bag.n_descriptors_ = kernels.grid_surf(load_xray(1))[::50].copy(), 200
    return bag


@pytest.fixture
def paths(tmp_path):
    for index in range(DISTINCT_IMAGE_COUNT):
        cv2.imwrite(str(tmp_path / f"{index}.png"), load_xray(index, 1024))
    return [tmp_path / f"{index % DISTINCT_IMAGE_COUNT}.png" for index in range(FILE_COUNT)]


def test_kernel_times(cupy, report, monkeypatch):
    """Report each kernel's time per image. For matrices, an image is 10,000 descriptors or one HoG vector."""
    seconds, load_kernel = Counter(), launch.load_kernel

    def load_timed_kernel(module, name, dtype):
        def run_timed(*arguments, **options):
            cupy.cuda.runtime.deviceSynchronize()
            start = time.perf_counter()
            load_kernel(module, name, dtype)(*arguments, **options)
            cupy.cuda.runtime.deviceSynchronize()
            seconds[name] += time.perf_counter() - start

        return run_timed

    originals, stack = cupy.asarray(make_stack(1024)), cupy.asarray(make_stack(400))
    prepared, features = kernels.resize(stack, 400, stretch=True), kernels.hog(stack)
    descriptors, words = kernels.grid_surf(stack).reshape(-1, 64), make_bag().words_
    affines = np.tile([[900.0, 30, 40], [-30, 900, 80]], (IMAGE_COUNT, 1, 1))
    workloads = {
        "resize 1024² to 400², stretched": lambda: kernels.resize(originals, 400, stretch=True),
        "warp 1024² to 256²": lambda: write_warped(originals, 255.0, affines, cupy.empty((IMAGE_COUNT, 256, 256), "f")),
        "HoG, cell 16": lambda: kernels.hog(stack),
        "HoG, cell 16, float32": lambda: kernels.hog(prepared),
        "HoG, cell 8": lambda: kernels.hog(stack, 8),
        "HoG, skimage": lambda: kernels.hog(stack, 16, "skimage"),
        "integral image": lambda: kernels.integral_image(stack),
        "grid SURF": lambda: kernels.grid_surf(stack),
        "LBP": lambda: kernels.lbp(stack),
        "histogram, float32": lambda: make_bag().compute_features_on_gpu(prepared),
        "VLAD, float32": lambda: make_bag("vlad").compute_features_on_gpu(prepared),
        "k-means, 2 assignments": lambda: run_lloyd(descriptors, words, 1, 0, 1),
        "projection on 3": lambda: kernels.project(features, features[:3]),
    }
    monkeypatch.setattr(launch, "load_kernel", load_timed_kernel)
    timed_names = set()
    for work, function in workloads.items():
        for _ in range(min(ROUND_COUNT, 2)):  # the first round compiles
            seconds.clear()
            function()
        timed_names.update(seconds)
        report(
            f"µs for {work}: " + ", ".join(f"{name} {1e6 * total / IMAGE_COUNT:.2f}" for name, total in seconds.items())
        )
    assert timed_names == set(launch.VARIANTS)


def test_resize_against_torch(cupy, torch, measure_seconds, report_ratio):
    stack = cupy.asarray(make_stack(1024))
    tensor = torch.from_dlpack(stack)[:, None] / 255

    def resize_in_torch():
        return torch.nn.functional.interpolate(tensor, 400, mode="bilinear", antialias=True)

    times = measure_seconds(lambda: kernels.resize(stack, 400), resize_in_torch)
    report_ratio("Resize 1024² to 400²", "antialiased interpolate, from float32", *times, target=2)
    assert_allclose(kernels.resize(stack, 400)[-1].get(), resize_in_torch()[-1, 0].cpu().numpy(), atol=1e-4)


def test_assign_words_against_torch(cupy, torch, measure_seconds, report_ratio):
    descriptors, words = kernels.grid_surf(cupy.asarray(make_stack(400))).reshape(-1, 64), make_bag().words_
    tensor, word_tensor = torch.from_dlpack(descriptors), torch.from_dlpack(cupy.asarray(words))
    biases = -(word_tensor**2).sum(1) / 2

    def assign_in_torch():
        return torch.addmm(biases, tensor, word_tensor.T).argmax(1)

    times = measure_seconds(lambda: kernels.assign_words(descriptors, words), assign_in_torch)
    report_ratio("Nearest of 200 words", "addmm and argmax", *times, target=1.5)
    assert np.mean(kernels.assign_words(descriptors, words).get() == assign_in_torch().cpu().numpy()) > 0.98


@pytest.mark.parametrize(("work", "name"), [("HoG 400², cell 16", "hog"), ("Grid SURF 400²", "grid_surf")])
def test_kernel_against_array_operations(cupy, measure_seconds, report_ratio, tmp_path, work, name):
    kernel, stack = getattr(kernels, name), make_stack(400)
    gpu_stack = cupy.asarray(stack)
    (seconds,) = measure_seconds(lambda: kernel(gpu_stack))
    assert_allclose(kernel(gpu_stack)[-1].get(), kernel(stack[-1]), atol=1e-4)
    report_ratio(work, "all CPUs", seconds, *measure_seconds(lambda: kernel(stack)))
    if IS_SIMULATED or not (directory := os.environ.get("FASTCXR_BASELINE")):
        pytest.skip("the comparison with commit 9d73e82 needs a GPU, and its checkout in FASTCXR_BASELINE")
    np.save(tmp_path / "stack.npy", stack)
    command = [sys.executable, "-c", BASELINE_SCRIPT, name, tmp_path / "stack.npy"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr[-1000:]
    report_ratio(work, "commit 9d73e82", seconds, float(result.stdout), target=10)


@pytest.mark.parametrize(("work", "make_transformer", "target"), [("bag of words", make_bag, 1.5), ("HoG", HOG, None)])
def test_transform_from_files(measure_seconds, report_ratio, paths, work, make_transformer, target):
    on_gpu, on_cpu = make_transformer().set_params(device="cuda"), make_transformer()
    thread_count = kernels.default_threads()
    seconds, cpu_seconds, decoding_seconds = measure_seconds(
        lambda: on_gpu.transform(paths),
        lambda: on_cpu.transform(paths),
        lambda: run_in_threads(lambda path: decode_image(path, ReadOptions()), paths, thread_count),
    )
    report_ratio(f"PNG files to {work}", f"{thread_count} CPUs", seconds, cpu_seconds, target, len(paths))
    report_ratio(f"PNG files to {work}", "decoding alone", seconds, decoding_seconds, count=len(paths))
    assert_allclose(on_gpu.transform(paths[:8]), on_cpu.transform(paths[:8]), atol=2e-2)


def test_hog_against_torch_compile(cupy, torch, measure_seconds, report_ratio):
    functional = torch.nn.functional

    def compute_hog_in_torch(images):
        """This does less work than `kernels.hog`: no spatial interpolation, and no Gaussian window."""
        padded = functional.pad(images.float()[:, None], (1, 1, 1, 1), mode="replicate")
        gx, gy = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        position = torch.atan2(gy, gx) * (9 / torch.pi) - 0.5
        distance = (position - torch.arange(9, device=images.device)[:, None, None] + 4.5) % 9 - 4.5
        votes = torch.sqrt(gx * gx + gy * gy) * (1 - distance.abs()).clamp(min=0)
        cells = votes.reshape(len(images), 9, 25, 16, 25, 16).sum(dim=(3, 5))
        blocks = torch.cat([cells[..., :-1, :-1], cells[..., 1:, :-1], cells[..., :-1, 1:], cells[..., 1:, 1:]], dim=1)
        return functional.normalize(functional.normalize(blocks, dim=1).clamp(max=0.2), dim=1)

    stack = cupy.asarray(make_stack(400))
    tensor = torch.from_dlpack(stack)
    compiled = compute_hog_in_torch if IS_SIMULATED else torch.compile(compute_hog_in_torch)
    times = measure_seconds(lambda: kernels.hog(stack), lambda: compiled(tensor))
    report_ratio("HoG 400², cell 16", "torch.compile, without spatial weights", *times, target=2)
    assert compiled(tensor).numel() == kernels.hog(stack).size


def test_codebook_fit(cupy, measure_seconds, report_ratio):
    x = kernels.grid_surf(load_xray_stack(min(IMAGE_COUNT, 10))).reshape(-1, 64)
    options = {"init": x[::47][:200], "max_iter": 4 * ROUND_COUNT, "tol": 0}
    on_gpu, on_cpu = Codebook(200, device="cuda", **options), Codebook(200, **options)
    times = measure_seconds(lambda: on_gpu.fit(x), lambda: on_cpu.fit(x))
    report_ratio(f"k-means of {len(x):,} × 64, per iteration", "all CPUs", *times, count=on_gpu.n_iter_)
    assert on_gpu.inertia_ == pytest.approx(on_cpu.inertia_, rel=1e-2)


def test_dcv_fit(measure_seconds, report_ratio):
    X = np.random.default_rng(0).standard_normal((20 * IMAGE_COUNT, 4 * IMAGE_COUNT), dtype=np.float32)
    y = np.arange(len(X)) % 2
    times = measure_seconds(lambda: DCV(device="cuda").fit(X, y), lambda: DCV().fit(X, y))
    report_ratio(f"DCV fit of {len(X):,} × {X.shape[1]:,}, per row", "all CPUs", *times, count=len(X))


def test_cnn_transform_from_files(torch, measure_seconds, report_ratio, paths, tmp_path):
    """Random weights take as long as trained ones, and need no download."""
    timm = pytest.importorskip("timm")
    from timm.models._hub import save_for_hf

    save_for_hf(timm.create_model(SHORT_NAMES["efficientnet-b0"]), tmp_path / "network", safe_serialization=True)
    on_gpu, on_cpu = (CNNFeatures(tmp_path / "network", device=device) for device in ("cuda", "cpu"))
    times = measure_seconds(lambda: on_gpu.transform(paths[:256]), lambda: on_cpu.transform(paths[:256]))
    report_ratio("PNG files to efficientnet-b0", "all CPUs", *times, count=len(paths[:256]))
