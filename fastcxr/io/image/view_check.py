"""The result of the view check, which image records and stores contain. fastcxr/anatomy/view.py computes it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum


class ViewStatus(StrEnum):
    """What an image shows. Stores and tables contain the values, so they must never change."""

    FRONTAL = "frontal"
    UPSIDE_DOWN = "upside_down"
    ROTATED = "rotated"
    INVERTED = "inverted"
    OTHER_VIEW = "other_view"
    OTHER_MODALITY = "other_modality"


_REASONS = {
    ViewStatus.FRONTAL: "",
    ViewStatus.UPSIDE_DOWN: "upside down",
    ViewStatus.ROTATED: "rotated",
    ViewStatus.INVERTED: "inverted intensities",
    ViewStatus.OTHER_VIEW: "not a frontal chest view",
    ViewStatus.OTHER_MODALITY: "DICOM Modality is not radiography",
}
VIEW_COLUMNS = ("view_check", "mirrored", "cut_off")


@dataclass(frozen=True, slots=True)
class ViewCheck:
    """Whether one image is an upright frontal chest radiograph, and how its lungs are framed.

    Attributes
    ----------
    status : ViewStatus
        "frontal", or the cause of the rejection: "upside_down", "rotated", "inverted" (bone is dark), "other_view"
        (lateral, abdominal or anything else) or "other_modality" (by the DICOM header). Each equals its string.
    confidence : float
        From 0 to 1, rounded down to three decimals. It is at least 0.5 for an accepted image, and is no probability.
    mirrored : bool
        Whether an accepted image appears to be flipped left to right, or to show situs inversus.
    cut_off : tuple of str
        The edges of an accepted image that cut off a lung: any of "left", "top", "right" and "bottom".
    """

    status: ViewStatus
    confidence: float = 0.0
    mirrored: bool = False
    cut_off: tuple[str, ...] = ()

    @property
    def accepted(self) -> bool:
        """Whether `status` is "frontal". An image that is mirrored or cut off is accepted."""
        return self.status is ViewStatus.FRONTAL

    @property
    def reason(self) -> str:
        """`status` as a phrase for messages, or "" for an accepted image."""
        return _REASONS[self.status]


def format_view_columns(check: ViewCheck | None) -> tuple[str, str, str]:
    """Return the text of `VIEW_COLUMNS`. A value that was not determined is empty."""
    if check is None:
        return "", "", ""
    if not check.accepted:
        return check.status.value, "", ""
    return check.status.value, "yes" if check.mirrored else "no", "|".join(check.cut_off) or "no"
