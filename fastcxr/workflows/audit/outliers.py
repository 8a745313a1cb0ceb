"""Scores how much each image differs from the rest of its collection, in its statistics and in its appearance."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastcxr._utils.typing import Floats, Indices
from fastcxr.features.quality import ASPECT_RATIO, PIXEL_STATISTICS, Statistic
from fastcxr.kernels.internal import find_top_k
from fastcxr.workflows.audit.embedding import sample_rows
from fastcxr.workflows.audit.images import AuditedImages

if TYPE_CHECKING:
    from numpy.typing import NDArray

MIN_IMAGE_COUNT = 20  # distinct images; fewer do not determine what is typical
SCORE_THRESHOLD = 5.0
_CONSTANT_IMAGE_SCORE = 100.0
_NEIGHBOUR_COUNT = 10
_MAX_REFERENCE_COUNT = 5000
_NORMAL_DECILE = 1.2816  # the 90th percentile of the standard normal distribution

_SIZE = Statistic("log_size", "small", "", 0.2)
_DISTANCE = Statistic("log_distance", "", "unlike the other images", 0.05)


class Outliers(NamedTuple):
    scores: Floats  # each row's largest robust z-score; NaN if the collection is too small
    reasons: dict[int, str]  # for the rows above SCORE_THRESHOLD, in descending order of score


def find_outliers(images: AuditedImages, embedding: NDArray[np.float32], seed: int, n_jobs: int | None) -> Outliers:
    """Return the outliers of `images`. Duplicates count once, so that a repeated placeholder is not typical."""
    distinct_rows = images.distinct_rows
    scores, reasons = np.full(len(embedding), np.nan), dict[int, list[tuple[float, str]]]()
    if len(distinct_rows) >= MIN_IMAGE_COUNT:
        for statistic, values in _iterate_statistics(images, embedding, distinct_rows, seed, n_jobs):
            for description, sign in ((statistic.low_description, -1), (statistic.high_description, 1)):
                if description:
                    z_scores = _compute_upper_z_scores(sign * values, distinct_rows, statistic.min_scale)
                    np.fmax(scores, z_scores, out=scores)
                    for row in np.flatnonzero(z_scores > SCORE_THRESHOLD).tolist():
                        reasons.setdefault(row, []).append((z_scores[row], description))
    for row, record in enumerate(images.records):
        if record.is_constant:
            scores[row], reasons[row] = _CONSTANT_IMAGE_SCORE, [(_CONSTANT_IMAGE_SCORE, "constant")]
    rows = sorted(reasons, key=lambda row: (-scores[row], row))
    return Outliers(scores, {row: ", ".join(text for _, text in sorted(reasons[row], reverse=True)) for row in rows})


def _iterate_statistics(
    images: AuditedImages, embedding: NDArray[np.float32], distinct_rows: Indices, seed: int, n_jobs: int | None
) -> Iterator[tuple[Statistic, NDArray[np.floating]]]:
    if (pixel_statistics := images.split_features()[0]) is not None:
        yield from zip(PIXEL_STATISTICS, pixel_statistics.T, strict=True)
    log_heights, log_widths = np.log([(max(record.rows, 1), max(record.columns, 1)) for record in images.records]).T
    yield _SIZE, (log_heights + log_widths) / 2
    if pixel_statistics is None:  # a store does not record the pixel aspect ratio
        yield ASPECT_RATIO, log_heights - log_widths
    # The distance to a sample has the same distribution for every row, and costs linear time.
    references, groups = sample_rows(distinct_rows, _MAX_REFERENCE_COUNT, seed), images.duplicate_set_indices
    neighbours = find_top_k(
        embedding[references], embedding, _NEIGHBOUR_COUNT, groups=(groups[references], groups), n_threads=n_jobs
    )
    yield _DISTANCE, np.log(neighbours.distances.mean(axis=1) + 1e-6)


def _compute_upper_z_scores(values: NDArray[np.floating], reference_rows: Indices, min_scale: float) -> Floats:
    """Return the z-scores of `values`, with the scale estimated from the median and the 90th percentile.

    Unlike the median absolute deviation, that scale includes a second site or scanner with over a tenth of the rows.
    """
    median, decile = np.quantile(values[reference_rows], [0.5, 0.9])
    return (values.astype(np.float64) - median) / max((decile - median) / _NORMAL_DECILE, min_scale)
