"""Compiles and launches the kernels in sources/, and keeps their tables on the GPU."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fastcxr.kernels.device import DeviceArray, get_current_gpu, load_cupy

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Tables = TypeVar("Tables")

WARP_SIZE = 32
MAX_GRID_HEIGHT = 65_535  # CUDA's limit for blockIdx.y, which indexes images
COMPILER_OPTIONS = ("--std=c++17",)

_SOURCE_DIRECTORY = os.path.join(os.path.dirname(__file__), "sources")
_C_TYPES = {
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}
_SCALAR_TYPES: dict[type, type[np.generic]] = {bool: np.int32, int: np.int32, float: np.float32}
_FLOAT_TYPES = ("float32", "float64")
_PIXEL_TYPES = ("uint8", "uint16", *_FLOAT_TYPES)

# The dtypes of `Value` for which each kernel is compiled. Every other setting is a run-time argument.
VARIANTS = {
    "assign_words": ("float32",),
    "count_words": ("float32",),
    "encode_histogram": ("float32",),
    "encode_vlad": ("float32",),
    "hog_blocks": ("float32",),
    "hog_cells": _PIXEL_TYPES,
    "integral_columns": (*_PIXEL_TYPES, "int64"),
    "lbp": _PIXEL_TYPES,
    "project": _FLOAT_TYPES,
    "resize": _PIXEL_TYPES,
    "scan_rows": ("uint32", "int64", "float64"),
    "stretch": ("float32",),
    "sum_by_word": ("float32",),
    "surf_columns": _PIXEL_TYPES,
    "surf_descriptors": ("float32",),
    "value_range": _FLOAT_TYPES,
    "warp_affine": _PIXEL_TYPES,
    "word_distances": ("float32",),
}


def divide_up(total: int, size: int) -> int:
    return -(-total // size)


def is_aligned(array: DeviceArray, byte_count: int) -> bool:
    return bool(array.data.ptr % byte_count == 0)


def _read_source(file_name: str) -> str:
    with open(os.path.join(_SOURCE_DIRECTORY, file_name), encoding="ascii") as file:
        return file.read()


def build_source(name: str, dtype_name: str) -> str:
    """Return the complete source of one variant. It includes no file, so CuPy's cache key covers all of it."""
    assert dtype_name in VARIANTS[name]
    sections = [f'#line 1 "{file_name}"\n{_read_source(file_name)}' for file_name in ("common.cuh", f"{name}.cu")]
    return "\n".join([f"typedef {_C_TYPES[dtype_name]} Value;", *sections])


@cache
def get_constant(name: str, constant: str = "THREAD_COUNT") -> int:
    """Return the value of a `constexpr int` of the kernel `name`, so that its source is the only definition."""
    (value,) = re.findall(rf"^constexpr int {constant} = (\d+);", _read_source(f"{name}.cu"), re.MULTILINE)
    return int(value)


def count_blocks(name: str, thread_count: int) -> int:
    """Return the number of blocks of the kernel `name` that have at least `thread_count` threads together."""
    return divide_up(thread_count, get_constant(name))


@cache
def load_kernel(cupy: ModuleType, name: str, dtype: np.dtype[np.generic]) -> Callable[..., None]:
    """Return a variant, which CuPy compiles at its first launch on each type of GPU and caches on disk."""
    return cupy.RawKernel(build_source(name, dtype.name), name, options=COMPILER_OPTIONS)


def launch_kernel(
    name: str,
    grid: tuple[int, ...],
    *arguments: object,
    dtype: DTypeLike = np.float32,
    shared_bytes: int = 0,
    thread_count: int | None = None,
) -> None:
    """Launch the variant of `name` for `dtype` on the current stream.

    Python integers and booleans are passed as `int`, and floats as `float`. For a 64-bit scalar pass a NumPy scalar,
    and for a null pointer None. CuPy checks nothing against the kernel's signature.
    """
    values = tuple(_SCALAR_TYPES[type(value)](value) if type(value) in _SCALAR_TYPES else value for value in arguments)
    kernel = load_kernel(load_cupy(), name, np.dtype(dtype))
    kernel(grid, (thread_count or get_constant(name),), values, shared_mem=shared_bytes)


def upload_table(values: ArrayLike, dtype: DTypeLike) -> DeviceArray:
    """Return a C-contiguous copy of the host array `values` on the GPU."""
    return load_cupy().asarray(np.ascontiguousarray(values, dtype))


def cache_per_stream(upload_tables: Callable[..., Tables]) -> Callable[..., Tables]:
    """Memoise a function that uploads tables.

    Each stream has its own copies, because CuPy reuses an evicted array's memory without waiting for other streams.
    """

    @lru_cache(maxsize=512)
    def upload_once(stream_key: Hashable, *arguments: Hashable) -> Tables:
        tables = upload_tables(*arguments)
        load_cupy().cuda.get_current_stream().synchronize()  # per-thread default streams share one handle
        return tables

    def get_tables(*arguments: Hashable) -> Tables:
        cupy = load_cupy()
        return upload_once((cupy, get_current_gpu(), cupy.cuda.get_current_stream().ptr), *arguments)

    return get_tables
