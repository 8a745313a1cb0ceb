"""Decides from its training images whether a model withholds predictions for the images that the view check rejects."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.features.batch_extractor import BatchExtractor
from fastcxr.features.outcomes import has_rejected_view
from fastcxr.features.preprocessing import Source
from fastcxr.io.image.types import ImageRecord, ReadOptions

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Collections of frontal views contain some lateral ones by mistake. Above this fraction, they are intended.
MAX_REJECTED_FRACTION = 0.25
_MIN_REJECTED_IN_CLASS = 5  # so that one lateral view in a rare class does not disable the check


def is_frontal_training_set(records: Sequence[ImageRecord], class_masks: Iterable[NDArray[np.bool_]]) -> bool | None:
    """Return False if the view check rejects many of `records`, or most of a class, as for a classifier of views.

    Return None if no record has a lung confidence, as in a store of format 1.
    """
    if all(record.lung_confidence is None for record in records):
        return None
    is_rejected = np.fromiter(map(has_rejected_view, records), dtype=bool, count=len(records))
    if is_rejected.sum() > MAX_REJECTED_FRACTION * len(records):
        return False
    counts = ((is_rejected[mask].sum(), mask.sum()) for mask in class_masks)
    return not any(rejected >= _MIN_REJECTED_IN_CLASS and 2 * rejected > total for rejected, total in counts)


def check_source_views(sources: Sequence[Source], options: ReadOptions, n_jobs: int | None) -> list[ImageRecord]:
    """Return the record of each of `sources`, with its fingerprint and view check. No feature is computed."""
    return BatchExtractor([], options, compute_hashes=True).extract_batch(sources, n_jobs).outcomes
