"""Compiles a CUDA kernel with g++ and runs it on NumPy arrays. It checks values and limits, and says nothing of speed.

Unlike CuPy, it checks the arguments against the kernel's signature. Libraries are cached by the hash of their source.
"""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

IS_AVAILABLE = sys.platform == "linux" and shutil.which("g++") is not None
SANITIZER_VARIABLE = "FASTCXR_EMULATOR_SANITIZE"  # the process must also preload libasan

MAX_GRID = (2**31 - 1, 65_535, 65_535)
MAX_SHARED_BYTES = 48 * 1024  # without opting in to more
POISON = np.array([0x7FF7F7F7], np.uint32)  # as in runtime.cpp

is_reversed = False  # the order of blocks and threads

_DIRECTORY = Path(__file__).parent
_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-strict-aliasing"]
_KERNEL_FLAGS = ["-shared", "-O1", "-ffp-contract=off", "-fno-math-errno", f"-I{_DIRECTORY}"]
_SANITIZER_FLAGS = ["-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
_DTYPES = {
    "unsigned char": np.uint8,
    "short unsigned int": np.uint16,
    "unsigned int": np.uint32,
    "int": np.int32,
    "long long int": np.int64,
    "float": np.float32,
    "float4": np.float32,
    "double": np.float64,
}


class LaunchError(Exception):
    """A launch that would fail, hang or read garbage on a GPU."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("thread_count", ctypes.c_uint),
        ("dynamic_shared_bytes", ctypes.c_uint),
        ("is_reversed", ctypes.c_int),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
    )


def allocate_poisoned(shape, dtype):
    """Return an array of NaN, or of integers that are far out of range as indices."""
    array = np.empty(shape, dtype)
    data = array.reshape(-1).view(np.uint8)
    data[-3:] = 0xF7
    data[: len(data) // 4 * 4].view(np.uint32)[:] = POISON
    return array


def _compile_cached(source, flags, suffix, objects=()):
    """Return the path of the compiled `source`."""
    headers = [path.read_text("ascii") for path in sorted(_DIRECTORY.glob("*.h"))]
    options = [flag for flag in flags if not flag.startswith("-I")]
    digest = hashlib.sha256(repr([source, headers, _FLAGS, options, objects, os.uname().machine]).encode())
    directory = Path(tempfile.gettempdir(), f"fastcxr-cuda-emulator-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.stat().st_uid != os.getuid():
        raise PermissionError(f"{directory} belongs to another user. Set TMPDIR to a private directory.")
    path = directory / (digest.hexdigest()[:32] + suffix)
    if not path.exists():
        temporary_path = path.with_suffix(f".{os.urandom(8).hex()}")  # other processes may compile the same source
        command = ["g++", *_FLAGS, *flags, *objects, "-xc++", "-", "-o", temporary_path]
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        result = subprocess.run(command, input=source, text=True, capture_output=True, env=environment)
        assert result.returncode == 0, result.stderr
        temporary_path.replace(path)
    return str(path)


@cache
def _compile_runtime():
    # A context switch returns to a saved frame, which a tail call would have released.
    flags = ["-c", "-O2", "-fno-optimize-sibling-calls", "-fcf-protection=none", f"-I{_DIRECTORY}"]
    return _compile_cached((_DIRECTORY / "runtime.cpp").read_text("ascii"), flags, ".o")


class EmulatedKernel:
    """The kernel `name` of the CUDA source `code`, which must define THREAD_COUNT."""

    def __init__(self, code, name):
        code = re.sub(r"extern __shared__ (\w+) (\w+)\[\];", r"\1* \2 = (\1*)emulator::get_dynamic_shared();", code)
        source = f'#include "device.h"\n{code}\nEXPORT_KERNEL({name})\n'
        flags = _KERNEL_FLAGS + (_SANITIZER_FLAGS if os.environ.get(SANITIZER_VARIABLE) else [])
        # PyDLL holds the GIL, which protects the scheduler's globals.
        self.name, self._library = name, ctypes.PyDLL(_compile_cached(source, flags, ".so", [_compile_runtime()]))
        self._library.describe_signature.restype = self._library.launch_kernel.restype = ctypes.c_char_p
        self._parameter_types = re.search(r"\{(.*)\}", self._library.describe_signature().decode())[1].split(", ")

    def launch(self, grid, block, arguments, shared_bytes=0):
        """Run the kernel. A pointer is a NumPy array or None, and a scalar is a NumPy scalar of the exact type."""
        self._check_limits(grid, block, shared_bytes)
        if len(arguments) != len(self._parameter_types):
            raise LaunchError(f"{self.name} has {len(self._parameter_types)} parameters, not {len(arguments)}")
        buffers = [self._pack_argument(index, argument) for index, argument in enumerate(arguments)]
        addresses = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
        launch = _Launch((*grid, 1, 1)[:3], block[0], shared_bytes, is_reversed, addresses)
        if error := self._library.launch_kernel(ctypes.byref(launch)):
            raise LaunchError(f"{self.name}: {error.decode()}")

    def _check_limits(self, grid, block, shared_bytes):
        if len(grid) > 3 or not all(1 <= size <= limit for size, limit in zip(grid, MAX_GRID, strict=False)):
            raise LaunchError(f"{self.name}: the grid {grid} is empty or exceeds {MAX_GRID}")
        max_thread_count = min(1024, self._library.get_max_thread_count())
        if len(block) != 1 or block[0] % 32 or not 0 < block[0] <= max_thread_count:
            raise LaunchError(
                f"{self.name}: the block {block} must be whole warps, of up to {max_thread_count} threads"
            )
        if (total := shared_bytes + self._library.get_static_shared_bytes()) > MAX_SHARED_BYTES:
            raise LaunchError(f"{self.name}: {total} bytes of shared memory exceed {MAX_SHARED_BYTES}")

    def _pack_argument(self, index, argument):
        """Return an array that contains the bytes of the parameter at `index`."""
        parameter_type = self._parameter_types[index]
        value_type = parameter_type.removeprefix("const ").removesuffix("*")
        if not parameter_type.endswith("*"):
            is_valid = type(argument) is _DTYPES[value_type]
        elif isinstance(argument, np.ndarray):
            is_valid = (
                (value_type == "void" or argument.dtype == _DTYPES[value_type])
                and argument.flags.c_contiguous
                and argument.ctypes.data % (16 if value_type == "float4" else argument.itemsize) == 0
                and (argument.flags.writeable or parameter_type.startswith("const "))
            )
        else:
            is_valid = argument is None
        if not is_valid:
            actual = f"{type(argument).__name__} of {getattr(argument, 'dtype', None)}"
            raise LaunchError(f"{self.name}: argument {index}, {actual}, is no contiguous, aligned {parameter_type}")
        if parameter_type.endswith("*"):
            return np.array(0 if argument is None else argument.ctypes.data, np.uintp)
        return np.array(argument)


load_kernel = cache(EmulatedKernel)
