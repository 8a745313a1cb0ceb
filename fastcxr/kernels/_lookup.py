"""Table look-up over an image's stored values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import make_contiguous

if TYPE_CHECKING:
    from numpy.typing import NDArray


def apply_lookup_table(values: NDArray[Any], table: NDArray[Any]) -> NDArray[Any]:
    """Return `table[values]` for uint8 or uint16 arrays, without NumPy's copy of the values as 64-bit indices."""
    if len(table) != 256**values.itemsize:
        raise InputError(f"table must have {256**values.itemsize} entries for {values.dtype}, not {len(table)}.")
    out = np.empty(values.shape, table.dtype)
    _native.apply_lookup_table(
        make_contiguous(values, values.dtype).ravel(), make_contiguous(table, table.dtype), out.ravel()
    )
    return out
