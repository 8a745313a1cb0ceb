"""The dtypes and shapes of `integral_image`, shared by the back ends."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from fastcxr.exceptions import InputError
from fastcxr.kernels._arrays import check_images
from fastcxr.kernels.device import DeviceArray


@lru_cache(maxsize=256)
def plan_integral_image(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[type, type, tuple[int, ...], bool]:
    """Return the pixel dtype, the sum dtype, the stacked output shape, and whether the input is one image."""
    is_single = check_images(dtype, shape)[2]
    table_shape = (1 if is_single else shape[0], shape[-2] + 1, shape[-1] + 1)
    if dtype.kind == "f":
        return np.float32 if dtype.itemsize <= 4 else np.float64, np.float64, table_shape, is_single
    lossless_types = [candidate for candidate in (np.uint8, np.uint16, np.int16) if np.can_cast(dtype, candidate)]
    return lossless_types[0] if lossless_types else np.int64, np.int64, table_shape, is_single


def check_integer_sums(images: DeviceArray) -> None:
    """Raise InputError if the sums of 64-bit integer `images` could overflow. Narrower integers cannot."""
    if images.dtype.kind == "f" or images.itemsize <= 4 or not images.size:
        return
    if abs(images.astype(np.float64)).sum(axis=(-2, -1)).max() >= 2.0**63:
        raise InputError("the absolute values of image sum to 2**63 or more, which overflows int64. Use float64.")
