"""Makes the kernels callable inside `numba.njit`. Numba finds this module through an entry point.

In compiled code they take one image, run on the calling thread, and accept only their leading parameters.
"""

from typing import Any

import numpy as np

from fastcxr import kernels
from fastcxr.exceptions import InputError


def register() -> None:
    from llvmlite import binding
    from numba import types
    from numba.extending import get_cython_function_address, overload, register_jitable

    pointer, size, int32 = types.voidptr, types.intp, types.int32
    pixel_types = {types.uint8: 0, types.uint16: 1, types.float32: 2, types.float64: 3}

    def declare_function(name: str, result: Any, *arguments: Any) -> Any:
        binding.add_symbol(f"fastcxr_{name}", get_cython_function_address("fastcxr.kernels.capi", name))
        return types.ExternalFunction(f"fastcxr_{name}", result(*arguments))

    hog_plan = declare_function("hog_plan", size, size, size, int32, int32, int32, int32, int32)
    surf_plan = declare_function("surf_plan", size, size, size, int32, int32, pointer, int32)
    output_length = declare_function("output_length", size, size)
    run_hog, run_surf = (declare_function(name, int32, size, pointer, pointer) for name in ("hog", "grid_surf"))
    run_integral = declare_function("integral_image", int32, pointer, int32, size, size, pointer)
    run_assign, run_project = (
        declare_function(name, int32, pointer, size, pointer, size, size, pointer)
        for name in ("assign_words", "project")
    )

    def get_pixel_type(image: Any) -> int | None:
        return pixel_types.get(image.dtype) if isinstance(image, types.Array) and image.ndim == 2 else None

    # Numba frees an array after its last mention, so the inputs are passed on until the native call has returned.
    @register_jitable
    def check_status(status: int, *inputs: Any) -> None:
        if status == 1:
            raise InputError("the kernel's parameters or shapes are invalid. Call it outside numba.njit for details.")
        if status == 2:
            raise InputError("the input contains NaN, infinity or an out-of-range value. Correct or exclude it.")
        if status:
            raise MemoryError("cannot allocate the kernel's scratch memory.")

    @register_jitable
    def get_convention_code(convention: str) -> int:
        if convention == "dalal-triggs":
            return 0
        if convention == "opencv":
            return 1
        return 2 if convention == "skimage" else 3  # capi rejects 3

    def hog(images, cell_size=16, convention="dalal-triggs", block_size=2, bins=9):  # type: ignore[no-untyped-def]
        pixel_type = get_pixel_type(images)

        def run_kernel(images, cell_size=16, convention="dalal-triggs", block_size=2, bins=9):  # type: ignore[no-untyped-def]
            code = get_convention_code(convention)
            pixels = np.ascontiguousarray(images)
            plan = hog_plan(pixels.shape[0], pixels.shape[1], pixel_type, cell_size, block_size, bins, code)
            out = np.empty(output_length(plan), np.float32)
            check_status(run_hog(plan, pixels.ctypes.data, out.ctypes.data), pixels)
            return out

        return None if pixel_type is None else run_kernel

    def grid_surf(image, step=8, block_widths=(32, 64, 96, 128)):  # type: ignore[no-untyped-def]
        pixel_type = get_pixel_type(image)

        def run_kernel(image, step=8, block_widths=(32, 64, 96, 128)):  # type: ignore[no-untyped-def]
            pixels, widths = np.ascontiguousarray(image), np.array(block_widths, np.int32)
            plan = surf_plan(pixels.shape[0], pixels.shape[1], pixel_type, step, widths.ctypes.data, len(widths))
            out = np.empty((output_length(plan) // 64, 64), np.float32)
            check_status(run_surf(plan, pixels.ctypes.data, out.ctypes.data), pixels, widths)
            return out

        return None if pixel_type is None else run_kernel

    def integral_image(image):  # type: ignore[no-untyped-def]
        pixel_type = get_pixel_type(image)
        sum_type = np.int64 if pixel_type in (0, 1) else np.float64

        def run_kernel(image):  # type: ignore[no-untyped-def]
            pixels, (rows, columns) = np.ascontiguousarray(image), image.shape
            out = np.empty((rows + 1, columns + 1), sum_type)
            check_status(run_integral(pixels.ctypes.data, pixel_type, rows, columns, out.ctypes.data), pixels)
            return out

        return None if pixel_type is None else run_kernel

    @register_jitable
    def convert_matrix_pair(rows: Any, basis: Any) -> Any:
        check_status(rows.shape[1] != basis.shape[1])
        return np.ascontiguousarray(np.asarray(rows, np.float32)), np.ascontiguousarray(np.asarray(basis, np.float32))

    def assign_words(descriptors, words):  # type: ignore[no-untyped-def]
        def run_kernel(descriptors, words):  # type: ignore[no-untyped-def]
            (x, c), out = convert_matrix_pair(descriptors, words), np.empty(len(descriptors), np.int32)
            check_status(run_assign(x.ctypes.data, len(x), c.ctypes.data, len(c), c.shape[1], out.ctypes.data), x, c)
            return out

        return run_kernel

    def project(samples, directions):  # type: ignore[no-untyped-def]
        def run_kernel(samples, directions):  # type: ignore[no-untyped-def]
            (x, w), out = (
                convert_matrix_pair(samples, directions),
                np.empty((len(samples), len(directions)), np.float32),
            )
            check_status(run_project(x.ctypes.data, len(x), w.ctypes.data, len(w), w.shape[1], out.ctypes.data), x, w)
            return out

        return run_kernel if samples.dtype == types.float32 else None

    for implementation in (hog, grid_surf, integral_image, assign_words, project):
        overload(getattr(kernels, implementation.__name__))(implementation)
