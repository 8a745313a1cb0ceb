"""Projection on a GPU. `Backend` describes the parameters of its entry."""

from __future__ import annotations

import numpy as np

from fastcxr.kernels._arrays import check_finite_rows, convert_to_matrix
from fastcxr.kernels.cuda.batches import map_batches
from fastcxr.kernels.cuda.inputs import check_finite_gpu_rows, convert_to_gpu_matrix
from fastcxr.kernels.cuda.launch import WARP_SIZE, divide_up, get_constant, launch_kernel
from fastcxr.kernels.device import DeviceArray, is_on_gpu, to_gpu, to_same_device

_MIN_COLUMNS_PER_THREAD = 16  # with fewer, adding up the threads' sums costs more than the products


def project(
    samples: DeviceArray, directions: DeviceArray, out: DeviceArray | None, n_threads: int | None
) -> DeviceArray:
    array = to_gpu(samples)
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    x = convert_to_gpu_matrix(array, "samples", dtype)
    length = x.shape[1]
    convert = convert_to_gpu_matrix if is_on_gpu(directions) else convert_to_matrix
    basis = to_same_device(x, convert(directions, "directions", dtype, length))
    tile_side = get_constant("project", "TILE_SIDE")
    thread_count = min(get_constant("project"), WARP_SIZE * divide_up(length, WARP_SIZE * _MIN_COLUMNS_PER_THREAD))

    def write_batch(rows: slice, batch_out: DeviceArray) -> None:
        launch_kernel(
            "project",
            (divide_up(len(batch_out), tile_side) * divide_up(len(basis), tile_side),),
            *(x[rows], len(batch_out), length, basis, len(basis), batch_out),
            dtype=dtype,
            thread_count=thread_count,
        )

    check_finite_gpu_rows(basis, "directions")
    result = map_batches(write_batch, x, (len(basis),), dtype, out)
    # NaN and infinity in the samples reach the result, which is much smaller.
    if is_on_gpu(result):
        check_finite_gpu_rows(result, "samples")
    else:
        check_finite_rows(result, "samples")
    return result
