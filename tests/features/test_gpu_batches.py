"""`device="cuda"` for a whole batch: transfers, streams, memory limits, errors, and the work that stays on the CPU."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import simulated_gpu
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import load_xray, load_xray_stack

from fastcxr import DCV, HOG, LBP, BagOfFeatures, Codebook, Features, kernels
from fastcxr.exceptions import GpuError, GpuMemoryError, ImageError
from fastcxr.features import gpu_batch, gpu_queue
from fastcxr.features.preprocessing import PreparedImage
from fastcxr.kernels import device

emulated = pytest.mark.cuda_emulated


@pytest.fixture
def batches(monkeypatch):
    """The images of each batch that this process sends to the GPU."""
    observed = []

    def record_batch(extractors, batch):
        observed.append(batch.images)
        return gpu_batch.compute_gpu_batch(extractors, batch)

    monkeypatch.setattr(gpu_queue, "compute_gpu_batch", record_batch)
    return observed


def make_bag(**parameters):
    bag = BagOfFeatures(5, **parameters)
    bag.words_, bag.n_descriptors_ = kernels.grid_surf(load_xray(0, 40))[::20].copy(), 5
    return bag


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_transform_uploads_mixed_images_as_decoded(cupy, batches, monkeypatch, rng, n_jobs):
    monkeypatch.setattr(gpu_queue, "_MAX_BATCH_BYTES", 16_000)
    noise = rng.integers(256, size=(140, 141), dtype=np.uint8)
    images = [noise[:41, :43], noise[1:42, :43], noise[:40, :37] * np.uint16(200), noise[:50, :40] / 7, noise] * 3
    transformers = [("a", HOG(8, size=32)), ("b", LBP(size=32)), ("c", HOG(size=32)), ("d", HOG(size=(32, 48)))]
    expected = Features(transformers).transform(images)
    assert_allclose(Features(transformers, device="cuda", n_jobs=n_jobs).transform(images), expected, atol=1e-4)
    formats = {(image.shape, image.dtype.name) for batch in batches for image in batch}
    assert formats >= {((41, 43), "uint8"), ((40, 37), "uint16"), ((140, 141), "uint8"), ((32, 48), "float32")}
    assert sum(map(len, batches)) == 2 * len(images)  # once per view


def test_transform_aligns_images_on_gpu(cupy, batches):
    images, hog = load_xray_stack(2, 150), HOG(size=48, align="lungs")
    expected = hog.transform(images)
    assert_allclose(hog.set_params(device="cuda").transform(images), expected, atol=1e-3)
    assert [image.affine.shape for image in batches[0]] == [(2, 3)] * 2


def test_extract_batch_does_not_rescale_prepared_views(cupy, rng):
    hog, view = HOG(size=32, norm="none", device="cuda"), 0.5 * rng.random((32, 32), dtype=np.float32)
    image = PreparedImage(np.zeros((32, 32), np.uint8), "array", {hog.view: view}, {})
    assert_allclose(hog.make_batch_extractor().transform([image])[0], hog.describe(view), atol=1e-6)


@pytest.mark.parametrize("align", [None, "lungs"])
def test_extract_batch_fails_only_invalid_image_on_gpu(cupy, align):
    images, hog = load_xray_stack(3, 100) / 255, HOG(size=32, align=align, device="cuda")
    expected = HOG(size=32, align=align).transform(images)
    images[1, 50, 50] = expected[1] = np.nan
    assert_allclose(hog.make_batch_extractor().extract_batch(list(images)).features, expected, atol=1e-4)
    with pytest.raises(ImageError, match="image 1"):
        hog.transform(images)


@emulated
def test_transform_uses_pinned_memory_and_pooled_streams(monkeypatch):
    cupy, pinned_sizes = simulated_gpu.load_cupy_backend("simulated", monkeypatch), []
    allocate = cupy.cuda.alloc_pinned_memory
    cupy.cuda.alloc_pinned_memory = lambda size: pinned_sizes.append(size) or allocate(size)
    HOG(size=32, device="cuda", n_jobs=1).transform(np.tile(load_xray(0, 70), (130, 1, 1)))
    stream_addresses = {launch.stream_address for launch in simulated_gpu.launches}
    assert (pinned_sizes, len(stream_addresses - {0})) == ([64 * 70 * 70] * 3, 2)


@emulated
def test_bag_of_features_never_holds_all_descriptors_on_gpu(monkeypatch):
    cupy = simulated_gpu.load_cupy_backend("simulated", monkeypatch)
    monkeypatch.setattr("fastcxr.kernels.cuda.encoding.MAX_BAND_DESCRIPTORS", 100)
    bag = make_bag(size=40, step=2, block_widths=(8, 16))
    bag.transform(cupy.asarray(load_xray_stack(2, 40)))
    assert max(max(launch.array_bytes) for launch in simulated_gpu.launches) == 2 * 100 * 64 * 4


@emulated
@pytest.mark.parametrize("transformer", [HOG(8, size=48), make_bag(size=48, encoding="vlad")], ids=type)
def test_transform_halves_batches_when_gpu_memory_runs_out(monkeypatch, transformer):
    simulated_gpu.load_cupy_backend("simulated", monkeypatch)
    images, transformer = load_xray_stack(7, 50), transformer.set_params(device="cuda")
    expected = transformer.transform(images)
    cupy = simulated_gpu.install_mock_cupy(monkeypatch, max_array_bytes=50_000)
    assert_array_equal(transformer.transform(images), expected)
    assert_array_equal(transformer.transform(cupy.asarray(images)).get(), expected)
    assert max(launch.grid[1] for launch in simulated_gpu.launches if len(launch.grid) > 1) < len(images)

    cupy = simulated_gpu.install_mock_cupy(monkeypatch, max_array_bytes=5_000)
    for call in (lambda: transformer.transform(images), lambda: kernels.hog(cupy.asarray(images[0]), 4)):
        with pytest.raises(GpuMemoryError):
            call()


@pytest.mark.gpu
def test_hog_halves_batches_within_memory_pool_limit(monkeypatch):
    cupy = simulated_gpu.load_cupy_backend("cuda", monkeypatch)
    stack, pool = cupy.asarray(np.tile(load_xray(), (100, 1, 1))), cupy.get_default_memory_pool()
    expected = kernels.hog(stack).get()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 2 * expected.nbytes)
    try:
        assert_array_equal(kernels.hog(stack).get(), expected)
    finally:
        pool.set_limit(0)


def test_kernels_translate_gpu_errors(cupy, monkeypatch):
    def fail_launch(*arguments):
        raise cupy.cuda.runtime.CUDARuntimeError(700)

    monkeypatch.setattr("fastcxr.kernels.cuda.launch.load_kernel", fail_launch)
    x = np.eye(40, dtype=np.float32)
    for call in (lambda: kernels.lbp(cupy.asarray(x)), lambda: Codebook(2, device="cuda").fit(x)):
        with pytest.raises(GpuError):
            call()


@emulated
def test_hog_runs_on_stream_of_caller(monkeypatch):
    cupy = simulated_gpu.load_cupy_backend("simulated", monkeypatch)

    class Tensor(simulated_gpu.ForeignArray):
        device = "cuda:0"

        def detach(self):
            return self

    cuda = SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=77))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=cuda))
    image = cupy.asarray(load_xray(0, 32))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        kernels.hog(image)
        kernels.hog(Tensor(image))
    assert [launch.stream_address for launch in simulated_gpu.launches] == [stream.ptr] * 2 + [77] * 2
    assert set(stream._awaited_addresses) == {77}


@pytest.mark.gpu
def test_hog_writes_to_tensor_in_order_with_torch_stream(monkeypatch):
    cupy, torch = simulated_gpu.load_cupy_backend("cuda", monkeypatch), pytest.importorskip("torch")
    image = load_xray() / np.float32(255)
    expected = kernels.hog(cupy.asarray(image)).get()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor, out = torch.zeros((256, *image.shape), device="cuda"), torch.zeros((256, len(expected)), device="cuda")
        source = torch.from_numpy(image).cuda()
        torch.cuda._sleep(10**8)  # a kernel on another stream would read the zeros
        tensor += source
        result = kernels.hog(tensor.requires_grad_(), out=out)
        assert_array_equal(out[-1].cpu().numpy(), expected)
    assert result.data.ptr == out.data_ptr()


@pytest.mark.parametrize(
    ("extractor", "row_count", "cpu_count", "expected"),
    [
        (HOG(), 1000, 4, True),
        (HOG(), 1, 2, False),
        (HOG(), 1000, 16, False),
        (HOG(), None, 2, False),
        (BagOfFeatures(), 1000, 16, True),
        (BagOfFeatures(), None, 16, True),
        (LBP(size=None), 1000, 1, False),
    ],
)
def test_should_offload_compares_transfer_with_cpu_time(monkeypatch, extractor, row_count, cpu_count, expected):
    monkeypatch.setattr(gpu_queue, "get_allowed_cpu_count", lambda: cpu_count)
    assert gpu_queue.should_offload(extractor, row_count) is expected


def test_select_device_compares_transfer_with_cpu_time(monkeypatch):
    simulated_gpu.install_mock_cupy(monkeypatch)
    monkeypatch.setattr(device, "get_allowed_cpu_count", lambda: 16)
    assert [device.select_device("cuda", (10**5, 5000), products) for products in (3, 2500)] == ["cpu", "cuda"]


def test_estimators_keep_small_work_on_cpu(monkeypatch, rng):
    simulated_gpu.install_mock_cupy(monkeypatch)
    monkeypatch.delattr("cupy.asarray")
    images, X, y = load_xray_stack(2, 40), rng.random((20, 30), dtype=np.float32), np.arange(20) % 2
    assert_array_equal(HOG(size=32, device="cuda").transform(images), HOG(size=32).transform(images))
    assert_array_equal(Codebook(3, device="cuda").fit(X).predict(X), Codebook(3).fit(X).predict(X))
    assert_array_equal(DCV(device="cuda").fit(X, y).transform(X), DCV().fit(X, y).transform(X))
