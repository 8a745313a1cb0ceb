"""Validation and conversion of arrays. The native code does not check its arguments, so every wrapper uses these."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fastcxr.exceptions import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

Result = TypeVar("Result")

MAX_PIXELS = 150_000_000
_WHITE_LEVELS = {np.dtype("u1"): 255.0, np.dtype("u2"): 65535.0, np.dtype("f4"): 1.0, np.dtype("f8"): 1.0}


def cache_if_hashable(function: Callable[..., Result]) -> Callable[..., Result]:
    """Memoise a function of parameters: on a small image, validating them takes longer than the kernel."""
    cached = lru_cache(maxsize=256, typed=True)(function)

    def call_cached(*parameters: object) -> Result:
        try:
            return cached(*parameters)
        except TypeError:  # an unhashable parameter, such as a list
            return function(*parameters)

    return call_cached


def check_pixel_count(rows: int, columns: int, name: str = "image") -> None:
    """Raise InputError if `rows * columns` exceeds MAX_PIXELS."""
    if rows * columns > MAX_PIXELS:
        raise InputError(f"{name} of {rows:,} × {columns:,} pixels exceeds the limit of {MAX_PIXELS:,}. Resize it.")


def check_array_convertible(image: object) -> None:
    """Reject palette images and masked arrays, whose palette or mask `np.asarray` would silently drop."""
    if type(image) is np.ndarray:
        return
    if getattr(image, "mode", None) in ("P", "PA"):
        raise InputError("a palette image contains indices, not grey values. Pass it through read_image first.")
    if hasattr(image, "filled") and np.ma.is_masked(image):
        raise InputError("the array has masked values. Fill them with .filled(value), or pass the mask separately.")


def convert_images(images: ArrayLike) -> NDArray[Any]:
    """Convert one image, or a sequence of images of one shape, to a NumPy array."""
    if type(images) is np.ndarray:
        return images
    for image in images if isinstance(images, (list, tuple)) else [images]:
        check_array_convertible(image)
    try:
        return np.asarray(images)
    except TypeError:
        raise TypeError("this kernel runs only on the CPU. Copy the images to the host first.") from None
    except ValueError:
        raise InputError("images differ in shape. Pass them one at a time, or resize them to one size.") from None


def convert_to_stack(images: ArrayLike) -> tuple[NDArray[Any], float, bool]:
    """Return a contiguous 3-D array of a supported dtype, its white level, and whether the input was 2-D.

    The white level is 255 for uint8, 65535 for uint16 and 1 for every other dtype.
    """
    array = convert_images(images)
    dtype, white, is_single = check_images(array.dtype, array.shape)
    stack = make_contiguous(array, dtype)
    return (stack[None] if is_single else stack), white, is_single


@lru_cache(maxsize=256)
def check_images(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[np.dtype[Any], float, bool]:
    """Validate `dtype` and `shape`. Return the dtype that kernels read, its white level, and whether it is 2-D."""
    if dtype.kind not in "buif":
        raise TypeError(f"images must be arrays of real numbers, not of {dtype}. Load files with read_image.")
    if len(shape) not in (2, 3) or 0 in shape[-2:]:
        raise InputError(
            f"images must have shape (rows, columns) or (images, rows, columns), not {shape}. "
            "Convert colour to grey first."
        )
    if len(shape) == 3 and shape[2] in (1, 3, 4):
        raise InputError(
            f"an array of shape {shape} may be a colour image, but 3-D input must be (images, rows, columns). "
            "Drop the last axis, or convert colour to grey first."
        )
    check_pixel_count(shape[-2], shape[-1])
    dtype = dtype.newbyteorder("=")
    if dtype not in _WHITE_LEVELS:
        dtype = np.dtype(np.float32 if dtype.itemsize <= 2 else np.float64)
    return dtype, _WHITE_LEVELS[dtype], len(shape) == 2


def make_contiguous(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Return `array` as a C-contiguous, aligned array of `dtype`, copying it only if necessary."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


def convert_to_matrix(values: ArrayLike, name: str, dtype: DTypeLike, n_columns: int | None = None) -> NDArray[Any]:
    """Return a contiguous 2-D array with at least one column."""
    array = np.asarray(values)
    check_matrix(array, name, n_columns)
    if array.dtype == dtype:
        return make_contiguous(array, dtype)
    with np.errstate(over="ignore"):  # the kernel reports the infinity, with its row
        return make_contiguous(array, dtype)


def check_matrix(array: NDArray[Any], name: str, n_columns: int | None) -> None:
    """Raise an error unless `array` is real and 2-D, with `n_columns` columns if that is not None."""
    if array.dtype.kind not in "buif":
        raise TypeError(f"{name} must be an array of real numbers, not of {array.dtype}.")
    if array.ndim != 2 or array.shape[1] == 0 or n_columns not in (None, array.shape[1]):
        raise InputError(f"{name} must have shape (rows, {n_columns or 'columns'}), not {array.shape}.")


def check_out(out: NDArray[Any], shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return `out` if it is a C-contiguous array of `shape` and `dtype`, else raise InputError."""
    if getattr(out, "shape", None) != shape or out.dtype != dtype or not out.flags.c_contiguous:
        actual = f"{out.dtype} of shape {out.shape}" if hasattr(out, "shape") else type(out).__name__
        raise InputError(f"out must be a C-contiguous {np.dtype(dtype)} array of shape {shape}, not {actual}.")
    return out


def make_output(
    out: NDArray[Any] | None, shape: tuple[int, ...], dtype: DTypeLike, is_single: bool, *inputs: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Validate `out`, or allocate it if None. Return it, and a view of it with the leading axis of a stack."""
    if out is None:
        out = np.empty(shape[is_single:], dtype)
        return out, out[None] if is_single else out
    check_out(out, shape[is_single:], dtype)
    if not (isinstance(out, np.ndarray) and out.flags.writeable and out.flags.aligned):
        raise InputError("out must be a writable, aligned array on the same device as the input.")
    if any(np.may_share_memory(out, array) for array in inputs):
        raise InputError("out must not overlap an input.")
    return out, out[None] if is_single else out


def check_finite_rows(values: NDArray[Any], name: str, first_row: int = 0) -> None:
    """Raise an error that names the first row with a NaN or an infinity."""
    finite = np.isfinite(values)
    if not finite.all():
        row = first_row + np.argmin(finite.reshape(len(values), -1).all(axis=1))
        raise make_invalid_row_error(int(row), name)


def make_invalid_row_error(row: int, name: str) -> InputError:
    return InputError(f"row {row} of {name} contains NaN, infinity or a value too large. Remove or correct it.")
