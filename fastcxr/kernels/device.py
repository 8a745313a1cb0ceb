"""Detection of GPU arrays, device selection and transfers. CuPy is imported only when a GPU is used."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from fastcxr._utils.optional_types import is_instance
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.resource_limits import get_allowed_cpu_count
from fastcxr._utils.validation import validate_choice
from fastcxr.exceptions import GpuError, GpuMemoryError, InputError, MissingDependencyError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# A NumPy or CuPy array. CuPy is optional and has no type annotations.
DeviceArray: TypeAlias = Any
Method = TypeVar("Method", bound=Callable[..., Any])

_DLPACK_GPUS = (2, 10, 13)  # CUDA, ROCm and CUDA managed memory
_FREE_MEMORY_FRACTION = 0.25

# Estimates, not measurements, for choosing between the CPU and a GPU.
_ROUND_TRIP_SECONDS = 3e-4  # the Python calls of a few launches, and a synchronisation
TRANSFER_BYTES_PER_SECOND = 6e9  # one thread's copy to or from pinned memory, and PCIe
_MULTIPLY_ADDS_PER_CPU_SECOND = 5e10


def is_on_gpu(array: object) -> bool:
    """Return whether `array` is in GPU memory, whichever library owns it."""
    if type(array) is np.ndarray:
        return False
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in _DLPACK_GPUS
    return hasattr(array, "__cuda_array_interface__")


def load_cupy() -> Any:
    """Import and return CuPy. Raises an error if no GPU is available, instead of falling back to the CPU."""
    try:
        import cupy
    except ImportError as error:
        raise MissingDependencyError(
            "GPU use requires the extra 'gpu' ('gpu-cuda12' on CUDA 12). In the checkout, run pip install \".[gpu]\""
        ) from error
    try:
        if cupy.cuda.runtime.getDeviceCount() > 0:
            return cupy
        cause = "CUDA reports 0 devices"
    except RuntimeError as error:
        cause = str(error)
    raise InputError(f"a GPU was requested, but none is available ({cause}). Check the driver, or set device to cpu.")


def should_use_gpu(device: object) -> bool:
    """Validate `device`, and return whether it is "cuda". Raises an error if it is and no GPU is available."""
    return validate_choice(device, "device", ("cpu", "cuda")) == "cuda" and load_cupy() is not None


def is_gpu_faster(cpu_seconds: float, transfer_seconds: float, round_trip_count: int = 1) -> bool:
    """Return whether work on host data is worth sending to a GPU, whose own computation is assumed to take no time."""
    return cpu_seconds > transfer_seconds + round_trip_count * _ROUND_TRIP_SECONDS


def select_device(device: str, shape: tuple[int, ...], products_per_value: float, round_trip_count: int = 1) -> str:
    """Validate `device`. Return "cpu" if uploading a float32 matrix of `shape` would take longer than its products."""
    if not should_use_gpu(device):
        return "cpu"
    value_count = math.prod(shape)
    cpu_seconds = value_count * products_per_value / (_MULTIPLY_ADDS_PER_CPU_SECOND * get_allowed_cpu_count())
    transfer_seconds = 4 * value_count / TRANSFER_BYTES_PER_SECOND
    return "cuda" if is_gpu_faster(cpu_seconds, transfer_seconds, round_trip_count) else "cpu"


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is CuPy's, PyTorch's or fastcxr's report of exhausted GPU memory."""
    return isinstance(error, GpuMemoryError) or type(error).__name__ == "OutOfMemoryError"


@contextmanager
def translate_gpu_errors() -> Iterator[None]:
    """Re-raise the errors of CuPy and of PyTorch's CUDA back end as GpuError."""
    try:
        yield
    except GpuError:
        raise
    except Exception as error:
        hint = f"with nvidia-smi, or use {format_parameter('device', 'cpu')}."
        if is_out_of_memory(error):
            raise GpuMemoryError(f"The GPU is out of memory ({error}). Look for other processes {hint}") from error
        if type(error).__module__.startswith("cupy") or is_instance(error, "torch", "AcceleratorError"):
            raise GpuError(f"The GPU failed ({error}). Check it {hint}") from error
        raise


def get_current_gpu() -> int:
    """Return the index of the calling thread's current GPU. Every new thread starts on 0."""
    with suppress(AttributeError, RuntimeError):  # CuPy is not in use, or has no driver
        return int(sys.modules.get("cupy").cuda.runtime.getDevice())  # type: ignore[union-attr]
    return 0


def use_gpu(gpu_index: int) -> AbstractContextManager[object]:
    """Return a context manager that makes `gpu_index` the thread's current GPU."""
    return nullcontext() if gpu_index == get_current_gpu() else load_cupy().cuda.Device(gpu_index)


def get_gpu_index(array: DeviceArray) -> int:
    """Return the index of the GPU that holds `array`, or of the current GPU for a host array."""
    return (
        int(array.__dlpack_device__()[1])
        if is_on_gpu(array) and hasattr(array, "__dlpack_device__")
        else get_current_gpu()
    )


def use_device(array: DeviceArray) -> AbstractContextManager[object]:
    """Return a context manager that selects the GPU and the stream of `array`, and translates GPU errors."""
    return _use_array_gpu(array) if is_on_gpu(array) else nullcontext()


@contextmanager
def _use_array_gpu(array: DeviceArray) -> Iterator[None]:
    use_stream = _use_torch_stream(array) if is_instance(array, "torch", "Tensor") else nullcontext()
    with translate_gpu_errors(), use_gpu(get_gpu_index(array)), use_stream:
        yield


class _StreamHandle(NamedTuple):
    """A stream of another library, in the CUDA stream protocol."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


@contextmanager
def _use_torch_stream(tensor: DeviceArray) -> Iterator[None]:
    """Make PyTorch's current stream CuPy's too, so that PyTorch reads or frees no array before a kernel is done."""
    cuda = load_cupy().cuda
    cupy_stream = cuda.get_current_stream()
    address = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream
    if address == cupy_stream.ptr:
        yield
        return
    with cuda.Stream.from_external(_StreamHandle(address)) as torch_stream:
        torch_stream.wait_event(cupy_stream.record())
        try:
            yield
        finally:
            cupy_stream.wait_event(torch_stream.record())  # the results are CuPy arrays


def use_input_device(method: Method) -> Method:
    """Decorate an estimator's method to run on the GPU that holds its `X`, and to translate GPU errors."""

    @wraps(method)
    def run_on_device(self: object, X: object, *args: object, **kwargs: object) -> object:
        with translate_gpu_errors(), use_device(X):
            return method(self, X, *args, **kwargs)

    return cast(Method, run_on_device)


def to_gpu(array: DeviceArray) -> DeviceArray:
    """Return a CuPy array. A GPU array stays on its device, and is not copied even if another library owns it."""
    cupy = load_cupy()
    is_foreign = is_on_gpu(array) and not isinstance(array, cupy.ndarray) and hasattr(array, "__dlpack__")
    with translate_gpu_errors(), use_device(array):
        if not is_foreign:
            return cupy.asarray(array)
        return cupy.from_dlpack(array.detach() if is_instance(array, "torch", "Tensor") else array)


def to_host(array: DeviceArray) -> DeviceArray:
    """Copy a GPU array to a NumPy array. Any other value is returned unchanged."""
    if not is_on_gpu(array):
        return array
    with use_device(array):
        return to_gpu(array).get()


def get_namespace(array: DeviceArray) -> Any:
    """Return the module, NumPy or CuPy, that owns an array."""
    return sys.modules["cupy"] if is_on_gpu(array) else np


def to_same_device(reference: DeviceArray, values: DeviceArray, dtype: DTypeLike | None = None) -> DeviceArray:
    """Return `values` as an array on the same device as `reference`."""
    is_same_gpu = is_on_gpu(reference) and get_gpu_index(reference) == get_gpu_index(values)
    with use_device(reference):
        return get_namespace(reference).asarray(values if is_same_gpu else to_host(values), dtype=dtype)


def compute_batch_size(bytes_per_item: float) -> int:
    """Return how many items fit in a fraction of the free GPU memory, including unused blocks in CuPy's pool."""
    cupy = load_cupy()
    free_bytes = cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()
    return max(1, int(_FREE_MEMORY_FRACTION * free_bytes / bytes_per_item))
