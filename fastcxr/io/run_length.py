"""Decodes masks that a table stores as run-length text."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from fastcxr.exceptions import ImageError, ParameterError

if TYPE_CHECKING:
    from numpy.typing import NDArray

CONVENTIONS = {
    "kaggle": "1-based starts and lengths, column by column",
    "chexmask": "1-based starts and lengths, row by row",
    "siim": "gaps and lengths, column by column",
    "coco": "the same as siim, up to the last pixel",
}
_RUN_LENGTH_TEXT = re.compile(r"\s*(?:-1\s*|\[?\s*[0-9]++[\s,]++[0-9][0-9\s,]*+\]?\s*)")  # -1 is SIIM's empty mask


def is_run_length_text(value: object) -> TypeGuard[str]:
    """Return whether `value` is a list of integers as text, and therefore not a path."""
    return isinstance(value, str) and _RUN_LENGTH_TEXT.fullmatch(value) is not None


def split_mask_column(mask_column: str) -> tuple[str, str | None]:
    """Split a value such as "EncodedPixels:siim" into the column name and the convention, which may be None."""
    column, separator, convention = mask_column.rpartition(":")
    return (column, convention.lower()) if separator and convention.lower() in CONVENTIONS else (mask_column, None)


def make_missing_convention_error(column: str) -> ParameterError:
    choices = "; ".join(f"{name} ({description})" for name, description in CONVENTIONS.items())
    return ParameterError(
        f"Column {column!r} contains run-length text, whose convention cannot be detected. Append it to the column "
        f"name, as in mask_column={column}:siim. The conventions are: {choices}."
    )


def decode_run_lengths(text: object, convention: str, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return the mask of `shape` that `text` encodes under `convention`, a key of CONVENTIONS."""
    if not is_run_length_text(text):
        raise ImageError(f"The convention {convention!r} requires run-length text, such as '15 3 40 5'.")
    pixel_count = shape[0] * shape[1]
    # As float64, overlong integers cannot overflow, and valid ones are exact.
    numbers = np.array([] if text.strip() == "-1" else re.findall(r"[0-9]+", text), np.float64)
    hint = "Check the convention, and that the image has the size for which the mask was encoded."
    if convention == "coco":
        if numbers.sum() != pixel_count:
            raise ImageError(f"The runs cover {numbers.sum():,.0f} pixels, but the image has {pixel_count:,}. {hint}")
        numbers = numbers[: len(numbers) // 2 * 2]
    if len(numbers) % 2:
        raise ImageError(f"The run-length text has {len(numbers):,} numbers, but pairs are required. {hint}")
    if convention in ("siim", "coco"):
        starts, stops = np.cumsum(numbers).reshape(-1, 2).T
    else:
        starts = numbers[::2] - 1
        stops = starts + numbers[1::2]
        if starts.min(initial=0) < 0 or (starts[1:] < stops[:-1]).any():
            raise ImageError(f"The runs are not 1-based, ascending and disjoint, as {convention!r} requires. {hint}")
    if stops.max(initial=0) > pixel_count:
        raise ImageError(f"A run ends at pixel {stops.max():,.0f}, but the image has {pixel_count:,}. {hint}")
    boundaries = np.r_[0, np.column_stack([starts, stops]).ravel(), pixel_count].astype(np.intp)
    flat_mask = np.repeat(np.arange(len(boundaries) - 1) % 2 == 1, np.diff(boundaries))
    return flat_mask.reshape(shape, order="C" if convention == "chexmask" else "F")
