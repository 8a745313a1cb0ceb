"""Parses the numeric and geometric attributes of a DICOM dataset."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from fastcxr.exceptions import ImageError
from fastcxr.io.image.geometry import PixelSpacing, compute_pixel_aspect, make_pixel_spacing
from fastcxr.io.image.view_check import ViewStatus

if TYPE_CHECKING:
    from pydicom import Dataset

# The EXIF code for each pair of row and column directions. A frontal view becomes L\F.
_ORIENTATIONS = {"LF": 1, "RF": 2, "RH": 3, "LH": 4, "FL": 5, "FR": 6, "HR": 7, "HL": 8}
# A lateral view has no conventional horizontal direction, so it is rotated but never mirrored.
_ORIENTATIONS |= {"AF": 1, "PF": 1, "AH": 3, "PH": 3, "FA": 6, "FP": 6, "HA": 8, "HP": 8}
# Modalities (PS3.3 C.7.3.1.1.1) that are never chest radiographs. Converters write OT or SC for anything.
_OTHER_MODALITIES = {"CT", "MR", "US", "PT", "NM", "MG", "IO", "PX", "ES", "SM", "OP", "OPT", "OCT", "IVUS"}
_LATERAL_VIEW_POSITIONS = {"LL", "RL", "LAT", "LATERAL"}
_SPACING_KEYWORDS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
_STORAGE_CLASS_PREFIX = "1.2.840.10008.5.1.4.1.1."
# GDCM's spacing attributes by the next component of SOPClassUID: CR and DX, XA and XRF, and Secondary Capture.
_ITK_SPACING_KEYWORDS = {
    "1": ("ImagerPixelSpacing",),
    "12": ("ImagerPixelSpacing",),
    "7": ("PixelSpacing", "NominalScannedPixelSpacing"),
}


def find_functional_group(dataset: Dataset, sequence: str) -> Dataset:
    """Return the item of `sequence` in the per-frame or shared functional group, or else `dataset` itself."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dataset.get(groups) and (items := dataset[groups][0].get(sequence)):
            return items[0]
    return dataset


def read_numbers(dataset: Dataset, keyword: str, *, strict: bool = False) -> list[float]:
    """Return the values of a DS or IS attribute, accepting a decimal comma.

    An empty value is NaN. So is a non-numeric one, unless `strict` makes it an ImageError.
    """
    numbers = []
    for text in _read_strings(dataset, keyword):
        try:
            numbers.append(float(text.replace(",", ".") or "nan"))
        except ValueError:
            if strict:
                raise ImageError(f"The DICOM attribute {keyword} is not a number. Correct or remove it.") from None
            numbers.append(math.nan)
    return numbers


def _read_strings(dataset: Dataset, keyword: str) -> list[str]:
    """Return the values of a text attribute without pydicom's conversion, which raises on malformed ones."""
    if keyword not in dataset or (value := dataset.get_item(keyword, keep_deferred=True).value) is None:
        return []
    if isinstance(value, bytes):
        value = value.decode("latin-1").split("\\")
    elif isinstance(value, str | int | float):
        value = [value]
    return [str(item).strip(" \0") for item in value]


def read_orientation(dataset: Dataset) -> int | None:
    """Return PatientOrientation (PS3.3 C.7.6.1.1.1) as an EXIF code, or None if it is absent or inapplicable."""
    if _read_strings(dataset, "AnatomicalOrientationType") == ["QUADRUPED"]:  # the letters have other meanings
        return None
    # Letters after the first refine an oblique direction.
    return _ORIENTATIONS.get("".join(text[:1].upper() for text in _read_strings(dataset, "PatientOrientation")))


def read_declared_view(dataset: Dataset) -> ViewStatus | None:
    """Return the status of an image whose Modality or ViewPosition rules out a frontal radiograph, or else None."""
    if "".join(_read_strings(dataset, "Modality")).upper() in _OTHER_MODALITIES:
        return ViewStatus.OTHER_MODALITY
    if "".join(_read_strings(dataset, "ViewPosition")).upper() in _LATERAL_VIEW_POSITIONS:
        return ViewStatus.OTHER_VIEW
    return None


def read_pixel_aspect(dataset: Dataset) -> float:
    """Return a stored pixel's height divided by its width, from the first usable attribute (PS3.3 10.7.1)."""
    spacing = _find_spacing(dataset, _SPACING_KEYWORDS)
    return (spacing and compute_pixel_aspect(*spacing)) or 1.0


def read_pixel_spacing(dataset: Dataset) -> PixelSpacing | None:
    """Return the size of a stored pixel, from the first usable attribute that has a unit."""
    return _find_spacing(dataset, _SPACING_KEYWORDS[:-1])


def read_itk_spacing(dataset: Dataset) -> tuple[float, float, float]:
    """Return the (x, y, z) spacing that SimpleITK reports. For CR and DX, it ignores PixelSpacing."""
    storage_class = str(dataset.get("SOPClassUID")).removeprefix(_STORAGE_CLASS_PREFIX).partition(".")[0]
    height, width = _find_spacing(dataset, _ITK_SPACING_KEYWORDS.get(storage_class, ("PixelSpacing",))) or (1.0, 1.0)
    depth = abs(next(iter(read_numbers(dataset, "SpacingBetweenSlices")), 1.0))
    return width, height, depth if 0 < depth < math.inf else 1.0


def _find_spacing(dataset: Dataset, keywords: tuple[str, ...]) -> PixelSpacing | None:
    pixel_measures = find_functional_group(dataset, "PixelMeasuresSequence")
    for keyword in keywords:
        numbers = read_numbers(pixel_measures if keyword == "PixelSpacing" else dataset, keyword)
        if len(numbers) == 2 and (spacing := make_pixel_spacing(*numbers)):
            return spacing
    return None
