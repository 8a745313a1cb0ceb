"""The heart's columns, captions and overlay in the outputs of the command `lungs`."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ImageDraw

from fastcxr._utils.messages import format_count
from fastcxr.anatomy.heart import DEFAULT_HEART_WEIGHTS
from fastcxr.anatomy.measurements import Anatomy, MeasurementStatus

HEART_COLOUR, THORAX_COLOUR = (255, 90, 120), (90, 230, 120)
HEART_LEGEND = "Where the ratio is measured, the heart and its width are pink, and the thoracic width is green."
_TICK_LENGTH = 6  # in pixels, on each side of the end of a line
_REASONS = {
    MeasurementStatus.REJECTED_VIEW: "rejected view",
    MeasurementStatus.LOW_LUNG_CONFIDENCE: "low lung confidence",
    MeasurementStatus.CUT_OFF: "cut off by the frame",
    MeasurementStatus.LOW_HEART_CONFIDENCE: "low heart confidence",
}


class HeartRow(NamedTuple):
    """The text of the heart's columns for one image. A value that is withheld or unknown is empty."""

    cardiothoracic_ratio: str = ""
    heart_status: str = ""
    heart_confidence: str = ""
    heart_width: str = ""
    thoracic_width: str = ""
    heart_width_mm: str = ""
    thoracic_width_mm: str = ""
    heart_weights: str = ""


def format_heart_row(anatomy: Anatomy) -> HeartRow:
    widths = anatomy.heart_width, anatomy.thoracic_width, anatomy.heart_width_mm, anatomy.thoracic_width_mm
    heart_width, thoracic_width, heart_width_mm, thoracic_width_mm = (_format_number(width, 1) for width in widths)
    return HeartRow(
        cardiothoracic_ratio=_format_number(anatomy.cardiothoracic_ratio, 4),
        heart_status=anatomy.status,
        heart_confidence=_format_number(anatomy.heart_confidence, 3),
        heart_width=heart_width,
        thoracic_width=thoracic_width,
        heart_width_mm=heart_width_mm,
        thoracic_width_mm=thoracic_width_mm,
        heart_weights=DEFAULT_HEART_WEIGHTS,
    )


def _format_number(value: float, decimals: int) -> str:
    return "" if math.isnan(value) else f"{value:.{decimals}f}"


def format_heart_caption(row: HeartRow) -> str:
    if row.cardiothoracic_ratio:
        return f"Cardiothoracic ratio {float(row.cardiothoracic_ratio):.2f}"
    return f"Ratio withheld: {_REASONS[MeasurementStatus(row.heart_status)]}"


def format_heart_summary(rows: Iterable[HeartRow]) -> str:
    """Return a sentence that counts the measured ratios, and the withheld ones by cause."""
    counts = Counter(row.heart_status for row in rows)
    summary = f"Measured the cardiothoracic ratio in {format_count(counts[MeasurementStatus.MEASURED], 'image')}"
    causes = ", ".join(f"{reason}: {counts[status]:,}" for status, reason in _REASONS.items() if counts[status])
    withheld_count = sum(counts[status] for status in _REASONS)
    return f"{summary}, and withheld it in {withheld_count:,} ({causes})." if causes else f"{summary}."


def get_overlay_points(anatomy: Anatomy) -> NDArray[np.float64] | None:
    """Return the ends of the heart line and of the thoracic line, then the heart outline. None if they are withheld."""
    if anatomy.heart_line is None or anatomy.thoracic_line is None:
        return None
    return np.concatenate([anatomy.heart_line, anatomy.thoracic_line, anatomy.heart_outline])


def draw_heart_overlay(canvas: ImageDraw.ImageDraw, points: NDArray[np.float64]) -> None:
    """Draw a result of `get_overlay_points`, in the coordinates of `canvas`."""
    heart_line, thoracic_line, outline = np.split(points, [2, 4])
    canvas.line([*outline.ravel(), *outline[0]], HEART_COLOUR, width=1)
    for line, colour in ((thoracic_line, THORAX_COLOUR), (heart_line, HEART_COLOUR)):
        canvas.line(line.ravel().tolist(), colour, width=2)
        for x, y in line.tolist():
            canvas.line([x, y - _TICK_LENGTH, x, y + _TICK_LENGTH], colour, width=2)
