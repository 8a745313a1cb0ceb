"""A mock of CuPy. Its array operations are NumPy's, and its kernels run on `cuda_emulator`.

Like CuPy, it rejects unknown arguments and arrays on other devices. Unlike CuPy, it poisons uninitialised arrays.
"""

import itertools
import math
import sys
import threading
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import cuda_emulator
import numpy as np
import pytest

from fastcxr.kernels import device

# Only the listed names are supported, also through NumPy's dispatch. A test checks them against CuPy.
# Parameters before the asterisk can also be positional.
UNARY_UFUNCS = "abs absolute isfinite log negative sqrt tanh"
BINARY_UFUNCS = (
    "add divide equal greater greater_equal less less_equal maximum minimum multiply not_equal power subtract"
)
FUNCTIONS = {
    **dict.fromkeys(UNARY_UFUNCS.split(), "x out * dtype"),
    **dict.fromkeys(BINARY_UFUNCS.split(), "x1 x2 out * dtype"),
    "asarray": "a dtype order",
    "ascontiguousarray": "a dtype",
    "asnumpy": "a",
    "clip": "a a_min a_max out",
    "concatenate": "tup axis",
    "empty": "shape dtype",
    "empty_like": "prototype dtype order * shape",
    "from_dlpack": "array",
    "full": "shape fill_value dtype",
    "matmul": "*args * out",
    "may_share_memory": "a b",
    "ones_like": "a dtype order * shape",
    "stack": "tup axis",
    "vdot": "a b",
    "zeros": "shape dtype order",
    "zeros_like": "a dtype order * shape",
}
METHODS = {
    **dict.fromkeys(["all", "any", "max", "min"], "axis out keepdims"),
    **dict.fromkeys(["mean", "sum"], "axis dtype out keepdims"),
    "astype": "dtype order * copy",
    "copy": "order",
    "ravel": "order",
    "reshape": "*shape",
    "tolist": "",
    "transpose": "*axes",
    "view": "dtype",
}
PROPERTIES = ["dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size"]


class CUDARuntimeError(RuntimeError):
    __module__ = "cupy_backends.cuda.api.runtime"


class OutOfMemoryError(MemoryError):
    __module__ = "cupy.cuda.memory"


class ThreadState(threading.local):
    """Each thread's stacks of current GPUs and streams. As in CUDA, it starts on the default stream of GPU 0."""

    def __init__(self):
        self.devices, self.streams = [0], []


thread_state = ThreadState()


class Device:
    def __init__(self, device=None):
        self.id = thread_state.devices[-1] if device is None else device

    def __enter__(self):
        thread_state.devices.append(self.id)
        return self

    def __exit__(self, *error):
        thread_state.devices.pop()


class Stream:
    """Work runs at once, so a stream only records which streams it was made to wait for."""

    _addresses = itertools.count(1000)

    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(self._addresses), Device().id)
        self._awaited_addresses = []

    @classmethod
    def from_external(cls, obj):
        stream = cls(null=True)
        version, stream.ptr = obj.__cuda_stream__()
        assert version == 0
        return stream

    def __enter__(self):
        if self.device_id not in (-1, Device().id):
            raise RuntimeError(f"A stream of GPU {self.device_id} was used on GPU {Device().id}")
        thread_state.streams.append(self)
        return self

    def __exit__(self, *error):
        thread_state.streams.pop()

    def record(self):
        return SimpleNamespace(stream_address=self.ptr)

    def wait_event(self, event):
        self._awaited_addresses.append(event.stream_address)

    def synchronize(self):
        """Return at once, since no work is pending."""


def get_current_stream():
    return thread_state.streams[-1] if thread_state.streams else Stream(null=True)


class KernelLaunch(NamedTuple):
    name: str
    grid: tuple
    stream_address: int
    array_bytes: list


launches = []  # since `install_mock_cupy`


class RawKernel:
    def __init__(self, code, name, options=()):
        assert isinstance(options, tuple)
        self._code, self._name = code, name

    def __call__(self, grid, block, args, shared_mem=0):
        if not cuda_emulator.IS_AVAILABLE:
            pytest.skip("the CUDA emulator needs g++ on Linux")
        assert all(isinstance(value, tuple) for value in (grid, block, args))
        arguments = unwrap_device_arrays(args)
        array_bytes = [argument.nbytes for argument in arguments if isinstance(argument, np.ndarray)]
        launches.append(KernelLaunch(self._name, grid, get_current_stream().ptr, array_bytes))
        cuda_emulator.load_kernel(self._code, self._name).launch(grid, block, arguments, shared_mem)


def add_signature_check(name, table, function):
    if name not in table:
        raise (TypeError if table is FUNCTIONS else AttributeError)(f"{name} is not a listed CuPy function or method")
    positional = table[name].partition(" * ")[0].split()

    def call_checked(*arguments, **options):
        has_extra_arguments = len(arguments) > len(positional) and not table[name].startswith("*")
        if has_extra_arguments or set(options) - set(table[name].split()):
            raise TypeError(f"{name} accepts only ({table[name]}) in CuPy")
        return function(*arguments, **options)

    return call_checked


def unwrap_device_arrays(value):
    if isinstance(value, list | tuple):
        return type(value)(map(unwrap_device_arrays, value))
    if isinstance(value, np.ndarray):
        raise TypeError("A host array was passed to a device operation")
    if isinstance(value, DeviceArray) and value.device.id != Device().id:
        raise ValueError(f"An array on GPU {value.device.id} was passed to an operation on GPU {Device().id}")
    return value.values if isinstance(value, DeviceArray) else value


def wrap_numpy_function(function):
    def call_on_host(*arguments, **options):
        result = function(
            *unwrap_device_arrays(arguments), **{name: unwrap_device_arrays(value) for name, value in options.items()}
        )
        return DeviceArray(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result

    return call_on_host


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values, device=None):
        self.values, self.device = values, device or Device()

    def get(self):
        return self.values.copy()

    @property
    def data(self):
        return SimpleNamespace(ptr=self.values.ctypes.data)

    @property
    def T(self):
        return DeviceArray(self.values.T, self.device)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return add_signature_check(name, FUNCTIONS, wrap_numpy_function(ufunc))(*arguments, **options)

    def __array_function__(self, function, types, arguments, options):
        return add_signature_check(function.__name__, FUNCTIONS, wrap_numpy_function(function))(*arguments, **options)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __getattr__(self, name):
        if name in PROPERTIES:
            return getattr(self.values, name)
        return add_signature_check(
            name, METHODS, lambda *a, **k: wrap_numpy_function(getattr(np.ndarray, name))(self, *a, **k)
        )

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if all(
            isinstance(part, int | np.integer | slice | type(...) | None) for part in parts
        ):  # a view runs no kernel
            return DeviceArray(np.asarray(self.values[index]), self.device)
        return wrap_numpy_function(np.ndarray.__getitem__)(self, index)

    def __setitem__(self, index, value):
        wrap_numpy_function(np.ndarray.__setitem__)(self, index, value)

    def __len__(self):
        return len(self.values)

    def __bool__(self):
        return bool(self.values)

    def __int__(self):
        return int(self.values)

    def __float__(self):
        return float(self.values)


class ForeignArray:
    """A GPU array of another library, which implements only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def asarray(a, dtype=None, order=None):
    """Convert `a` to an array on the current GPU, copying it from another GPU as CuPy does."""
    if isinstance(a, DeviceArray) and a.device.id == Device().id:
        return DeviceArray(np.asarray(a.values, dtype, order))
    return DeviceArray(np.array(a.values if isinstance(a, DeviceArray) else a, dtype, order=order))


def from_dlpack(array):
    return DeviceArray(unwrap_device_arrays(array.array) if isinstance(array, ForeignArray) else np.from_dlpack(array))


def asnumpy(a):
    return a.get() if isinstance(a, DeviceArray) else np.asarray(a)


def install_mock_cupy(monkeypatch, free_bytes=2**26, devices=2, max_array_bytes=math.inf):
    """Replace CuPy by the mock. `empty` raises OutOfMemoryError for an array of more than `max_array_bytes`."""

    def empty(shape, dtype=float):
        if np.prod(shape, dtype=float) * np.dtype(dtype).itemsize > max_array_bytes:
            raise OutOfMemoryError(f"Out of memory allocating an array of shape {shape}")
        return DeviceArray(cuda_emulator.allocate_poisoned(shape, dtype))

    cupy = ModuleType("cupy")
    overrides = {function.__name__: function for function in (asarray, asnumpy, empty, from_dlpack)}
    for name in FUNCTIONS:
        function = overrides.get(name) or wrap_numpy_function(getattr(np, name))
        setattr(cupy, name, add_signature_check(name, FUNCTIONS, function))
    cupy.ndarray, cupy.RawKernel = DeviceArray, RawKernel
    cupy.get_default_memory_pool = lambda: SimpleNamespace(free_bytes=lambda: 0)
    runtime = SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        deviceSynchronize=lambda: None,
        getDevice=lambda: Device().id,
        getDeviceCount=lambda: devices,
        memGetInfo=lambda: (free_bytes, free_bytes),
    )
    cupy.cuda = SimpleNamespace(
        runtime=runtime,
        Device=Device,
        Stream=Stream,
        get_current_stream=get_current_stream,
        alloc_pinned_memory=lambda size: cuda_emulator.allocate_poisoned(size, np.uint8).data,
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    launches.clear()
    return cupy


def patch_pytorch(monkeypatch):
    """Patch PyTorch to accept simulated arrays, as CPU tensors."""
    monkeypatch.setattr("torch.from_dlpack", lambda array: sys.modules["torch"].from_numpy(unwrap_device_arrays(array)))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)


BACKEND_PARAMS = [
    pytest.param("simulated", marks=pytest.mark.cuda_emulated),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
REVERSED_BACKEND_PARAM = pytest.param("reversed", marks=pytest.mark.cuda_emulated)  # threads run in reverse order


def load_cupy_backend(name, monkeypatch):
    """Return CuPy for "cuda", and else the mock. Test inputs, however small, are not kept on the CPU."""
    monkeypatch.setattr(device, "_ROUND_TRIP_SECONDS", -math.inf)
    monkeypatch.setattr(cuda_emulator, "is_reversed", name == "reversed")
    if name != "cuda":
        return install_mock_cupy(monkeypatch)
    try:
        return device.load_cupy()
    except (ImportError, ValueError):
        pytest.skip("there is no GPU")
