"""Local binary patterns on a GPU. `Backend` describes the parameters of its entry."""

from __future__ import annotations

from fastcxr.kernels._lbp_plan import LbpPattern
from fastcxr.kernels.cuda.batches import map_batches
from fastcxr.kernels.cuda.launch import (
    cache_per_stream,
    count_blocks,
    divide_up,
    get_constant,
    launch_kernel,
    upload_table,
)
from fastcxr.kernels.device import DeviceArray


@cache_per_stream
def _upload_taps(pattern: LbpPattern) -> list[DeviceArray]:
    return [upload_table(table, table.dtype) for table in (pattern.tap_starts, pattern.taps, pattern.weights)]


def lbp(
    stack: DeviceArray,
    white: float,
    is_single: bool,
    pattern: LbpPattern,
    out: DeviceArray | None,
    n_threads: int | None,
) -> DeviceArray:
    _, height, width = stack.shape
    block_count = count_blocks("lbp", divide_up(height, get_constant("lbp", "THREAD_ROWS")) * width)
    point_count = len(pattern.tap_starts) - 1

    def write_batch(rows: slice, codes: DeviceArray) -> None:
        launch_kernel(
            "lbp",
            (block_count, len(codes)),
            *(stack[rows], height, width, *_upload_taps(pattern), point_count, pattern.method, codes.itemsize, codes),
            dtype=stack.dtype,
        )

    return map_batches(write_batch, stack, (height, width), pattern.code_dtype, out, is_single)
