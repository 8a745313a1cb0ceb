"""Parses and applies DICOM modality, VOI and presentation lookup tables (PS3.3 C.11.1.1)."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastcxr.io.image.types import CorruptDataError

if TYPE_CHECKING:
    from pydicom import Dataset

    from fastcxr._utils.typing import Floats


class LookupTable(NamedTuple):
    first_input: int  # the input value that maps to the first entry
    entries: Floats
    white: float

    def map_values(self, inputs: Floats) -> Floats:
        """Return the entry for each of `inputs`, clipping values outside the table to its first or last entry."""
        indices = np.rint(inputs) - self._resolve_first_input(inputs.min(), inputs.max())
        return self.entries[np.clip(indices, 0, len(self.entries) - 1).astype(np.intp)]

    def _resolve_first_input(self, min_input: float, max_input: float) -> int:
        """Return `first_input` as signed or unsigned, whichever covers more of `min_input` to `max_input`.

        Implicit VR encoding does not record its signedness.
        """
        reinterpreted = self.first_input
        if self.first_input < 0:
            reinterpreted += 65536
        elif self.first_input > 32767:
            reinterpreted -= 65536

        def compute_overlap(first_input: int) -> float:
            return min(max_input, first_input + len(self.entries)) - max(min_input, first_input)

        return max((self.first_input, reinterpreted), key=compute_overlap)


def read_lookup_table(item: Dataset) -> LookupTable | None:
    """Return the lookup table in the sequence item `item`, or None if it is empty."""
    data, descriptor = item.get("LUTData"), item.get("LUTDescriptor")
    if data is None or (not isinstance(data, int) and len(data) == 0) or not descriptor:
        return None
    entry_count, first_input, bit_depth = descriptor
    entry_count = entry_count % 65536 or 65536
    if isinstance(data, bytes):
        byte_order = ">" if item.original_encoding[1] is False and item["LUTData"].VR == "OW" else "<"
        words = np.frombuffer(data + b"\0" * (len(data) % 2), f"{byte_order}u2").astype("<u2")
    else:
        words = np.atleast_1d(data).astype("<u2")
    # The standard packs two 8-bit entries per word, and notes that some writers use one word per entry.
    entries = words.view(np.uint8) if bit_depth <= 8 and len(words) < entry_count else words
    if len(entries) < entry_count:
        raise CorruptDataError(f"LUTData has {len(entries):,} entries, but LUTDescriptor declares {entry_count:,}")
    entries = entries[:entry_count].astype(np.float64)
    return LookupTable(first_input, entries, max(2.0 ** min(bit_depth, 16) - 1, entries.max(), 1))
