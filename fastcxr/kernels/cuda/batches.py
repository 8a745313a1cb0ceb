"""Splits work into batches that fit CUDA's grid, 32-bit indices and the free GPU memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.exceptions import InputError
from fastcxr.kernels._arrays import check_out
from fastcxr.kernels.cuda.launch import MAX_GRID_HEIGHT, is_aligned
from fastcxr.kernels.device import DeviceArray, get_gpu_index, is_on_gpu, is_out_of_memory, load_cupy, to_gpu

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# Of a batch's input, scratch and output together. Counts within a batch therefore fit in 32 bits.
MAX_BATCH_BYTES = 2**30
_VECTOR_BYTES = 16  # kernels may store float4s


def run_in_batches(
    process_batch: Callable[[slice], object], item_count: int, item_bytes: int, are_images: bool = True
) -> None:
    """Call `process_batch` on consecutive slices of `range(item_count)`. Images are also limited by the grid's height.

    A batch that exhausts the GPU's memory is halved and run again, so `process_batch` must allocate before it updates
    any running total.
    """
    batch_size = max(1, MAX_BATCH_BYTES // item_bytes)
    if are_images:
        batch_size = min(batch_size, MAX_GRID_HEIGHT)
    start = 0
    while start < item_count:
        stop = min(start + batch_size, item_count)
        try:
            process_batch(slice(start, stop))
        except Exception as error:
            if stop - start == 1 or not is_out_of_memory(error):
                raise
            batch_size = (stop - start) // 2
        else:
            start = stop


def map_batches(
    write_batch: Callable[[slice, DeviceArray], object],
    items: DeviceArray,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    out: DeviceArray | None = None,
    is_single: bool = False,
    scratch_bytes: int = 0,
) -> DeviceArray:
    """Return the results of all `items`, each of `shape`. `write_batch(rows, out)` writes those of `items[rows]`.

    `out` may be in host memory, and then the GPU holds only one batch of results at a time.
    """
    cupy = load_cupy()
    result_shape = shape if is_single else (len(items), *shape)
    result: DeviceArray
    if out is None:
        result = cupy.empty(result_shape, dtype)
    else:
        result = check_out(_validate_out(out, items), result_shape, dtype)
    stacked_result = result[None] if is_single else result
    is_on_host = not is_on_gpu(result)
    is_direct = not is_on_host and is_aligned(result, _VECTOR_BYTES)

    def process_batch(rows: slice) -> None:
        if is_direct:
            write_batch(rows, stacked_result[rows])
            return
        buffer = cupy.empty((rows.stop - rows.start, *shape), dtype)
        write_batch(rows, buffer)
        stacked_result[rows] = buffer.get() if is_on_host else buffer

    if result.size:
        item_bytes = (items.nbytes + result.nbytes) // len(items) + scratch_bytes
        run_in_batches(process_batch, len(items), item_bytes, are_images=items.ndim == 3)
    return result


def _validate_out(out: DeviceArray, items: DeviceArray) -> DeviceArray:
    if isinstance(out, np.ndarray) and out.flags.writeable:
        return out
    if not is_on_gpu(out) or get_gpu_index(out) != get_gpu_index(items):
        raise InputError("out must be a writable NumPy array, or an array on the same GPU as the input.")
    if load_cupy().may_share_memory(out := to_gpu(out), items):
        raise InputError("out must not overlap an input.")
    return out
