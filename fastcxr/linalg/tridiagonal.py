"""Calls SciPy's LAPACK routines without the GIL, so that folds can be decomposed in parallel threads."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cython_lapack

from fastcxr.exceptions import InputError

_MAX_LAPACK_INTEGER = 2**31 - 1
_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def decompose_symmetric(lower: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the ascending eigenvalues, the eigenvectors of the tridiagonal form, and the Householder scales.

    `lower` must be in Fortran order, and is overwritten with the Householder reflectors.
    """
    assert lower.flags.f_contiguous
    n, dtype = len(lower), lower.dtype
    values, off_diagonal, scales = np.zeros((3, n), dtype)
    vectors = np.empty((n, n), dtype, order="F")
    _call_lapack("sytrd", dtype, b"L", n, lower, n, values, off_diagonal, scales, np.empty(32 * n, dtype), 32 * n)
    solve = _solve_with_stevd if _get_stevd_workspace_size(n) <= _MAX_LAPACK_INTEGER else _solve_with_stevr
    return solve(values, off_diagonal, vectors), vectors, scales[:-1]


def _get_stevd_workspace_size(n: int) -> int:
    return n * n + 32 * n + 1


def _solve_with_stevd(diagonal: NDArray[Any], off_diagonal: NDArray[Any], vectors: NDArray[Any]) -> NDArray[Any]:
    """Return the eigenvalues and fill `vectors`, by divide and conquer."""
    n, dtype = len(diagonal), diagonal.dtype
    work, integer_work = np.empty(_get_stevd_workspace_size(n), dtype), np.empty(5 * n + 3, np.int64)
    _call_lapack(
        "stevd", dtype, b"V", n, diagonal, off_diagonal, vectors, n, work, len(work), integer_work, len(integer_work)
    )
    return diagonal


def _solve_with_stevr(diagonal: NDArray[Any], off_diagonal: NDArray[Any], vectors: NDArray[Any]) -> NDArray[Any]:
    """Return the eigenvalues and fill `vectors`, by MRRR, whose workspace is linear in n."""
    n, dtype = len(diagonal), diagonal.dtype
    values, zero = np.empty(n, dtype), np.zeros(1, dtype)
    work, integer_work = np.empty(20 * n, dtype), np.empty(10 * n, np.int64)
    selection = zero, zero, 0, 0, zero  # VL, VU, IL, IU and ABSTOL
    outputs = np.zeros(1, np.int64), values, vectors, n, np.empty(2 * n, np.int64)  # M, W, Z, LDZ and ISUPPZ
    workspaces = work, len(work), integer_work, len(integer_work)
    _call_lapack("stevr", dtype, b"V", b"A", n, diagonal, off_diagonal, *selection, *outputs, *workspaces)
    return values


def _call_lapack(name: str, dtype: np.dtype[Any], *arguments: bytes | int | NDArray[Any]) -> None:
    if (size := max(argument for argument in arguments if isinstance(argument, int))) > _MAX_LAPACK_INTEGER:
        raise InputError(
            f"The size {size:,} exceeds the limit of {_MAX_LAPACK_INTEGER:,} in LAPACK's {name}. "
            "Use fewer rows or features."
        )
    # Integers are 64 bits wide. On a little-endian machine, a LAPACK of 32-bit integers reads the same values.
    info = np.zeros(1, np.int64)
    arrays = [
        np.array(value, np.int64) if isinstance(value, int) else np.asarray(value) for value in (*arguments, info)
    ]
    _load_routine({"f": "s", "d": "d"}[dtype.char] + name, len(arrays))(*(array.ctypes.data for array in arrays))
    if info[0]:
        raise InputError(f"LAPACK's {name} failed with info={info[0]}. Check the features for NaN and extreme values.")


@cache
def _load_routine(name: str, n_arguments: int) -> Callable[..., None]:
    capsule = cython_lapack.__pyx_capi__[name]
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(
        _get_capsule_pointer(capsule, _get_capsule_name(capsule))
    )
