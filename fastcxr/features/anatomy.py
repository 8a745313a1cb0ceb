"""The cardiothoracic ratio and other proportions of the heart, lungs and thorax."""

from dataclasses import KW_ONLY
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.registration import register_description
from fastcxr.anatomy.cascade import load_cascade
from fastcxr.anatomy.heart import DEFAULT_HEART_WEIGHTS, load_heart_finder
from fastcxr.anatomy.measurements import Anatomy, downsample_chest, measure_heart
from fastcxr.anatomy.view import LUNG_WEIGHTS
from fastcxr.exceptions import ImageError, ParameterError
from fastcxr.features.base import Feature, IntOrPair
from fastcxr.features.preprocessing import PreparedImage, View
from fastcxr.io.image.types import DecodedImage

_PROPORTION_NAMES = (
    "cardiothoracic_ratio",
    "heart_offset",
    "heart_height_ratio",
    "heart_area_ratio",
    "thoracic_height_ratio",
    "right_lung_area_ratio",
    "left_lung_area_ratio",
)
_MILLIMETRE_NAMES = ("heart_width_mm", "thoracic_width_mm")


@register_description("the cardiothoracic ratio and other proportions of the heart and lungs ({weights})")
class AnatomyFeatures(Feature):
    """The cardiothoracic ratio and other proportions of the outlines that `measure_anatomy` finds.

    Features cannot be NaN. Where the ratio is withheld, all values are therefore 0, including `is_measured`. A model
    that uses these features then withholds its prediction.

    Parameters
    ----------
    weights : str
        The name of a packaged weights file for the heart. Released weights never change.
    millimetres : bool
        Add `heart_width_mm` and `thoracic_width_mm`. An image that declares no pixel spacing is then an error.
    size : 160
        The input size of the heart finder, which is fixed.
    align : "lungs"
        The heart is always located relative to the lungs.
    read_options, n_jobs
        As for `HOG`.

    Returns
    -------
    float32 ndarray of shape (n_images, 8), or (n_images, 10) with `millimetres`
        From `transform`. `get_feature_names_out` names the columns.

    Examples
    --------
    >>> import fastcxr
    >>> images = [fastcxr.draw_phantom(patient) for patient in range(4)]
    >>> fastcxr.AnatomyFeatures().transform(images).shape
    (4, 8)
    """

    name = "anatomy"
    suits = ("none", "ridge")
    mixed_units = True
    supports_occlusion = False
    has_validity_column = True

    weights: str = DEFAULT_HEART_WEIGHTS
    _: KW_ONLY
    millimetres: bool = False
    size: IntOrPair | None = 160
    align: str | None = "lungs"

    def check(self) -> None:
        super().check()
        load_heart_finder(str(self.weights))
        side_length = load_cascade(LUNG_WEIGHTS).side_length
        if self.lung_weights != [LUNG_WEIGHTS] or self.shape != (side_length, side_length):
            raise ParameterError(
                f"The features 'anatomy' require {format_parameter('align', 'lungs')} and size={side_length}, but "
                f"align is {self.align!r} and size is {self.size!r}."
            )

    @cached_property
    def view(self) -> View:
        """The whole image. The heart finder aligns it by itself, starting from the lungs."""
        return View(self.shape)

    @property
    def depends_on_file_header(self) -> bool:
        return self.millimetres

    def feature_names(self) -> list[str]:
        return [*_PROPORTION_NAMES, *(_MILLIMETRE_NAMES if self.millimetres else ()), "is_measured"]

    def compute_features(self, image: PreparedImage) -> list[float]:
        if self.millimetres and not image.spacing:
            raise ImageError("The image declares no pixel spacing. Use its DICOM file, or set millimetres=False.")
        anatomy = measure_prepared_image(image, self.weights, image.prepared[self.view])
        if not anatomy.sure:
            return [0.0] * self.n_features
        widths = (anatomy.heart_width_mm, anatomy.thoracic_width_mm) if self.millimetres else ()
        return [*_compute_proportions(anatomy), *widths, 1.0]


def measure_prepared_image(image: PreparedImage, weights: str, resized: NDArray[np.float32] | None = None) -> Anatomy:
    """Return the anatomy of `image`, which has its lungs and view check. `resized` is as for `downsample_chest`."""
    assert image.lungs is not None
    assert image.view_check is not None
    downsampled = downsample_chest(DecodedImage(image.pixels, 1, image.decoding, image.pixel_aspect), resized)
    pixel_spacing = image.spacing.width if image.spacing else None
    return measure_heart(downsampled, image.lungs, image.view_check, pixel_spacing, weights)


def _compute_proportions(anatomy: Anatomy) -> list[float]:
    """Return the values of `_PROPORTION_NAMES`. The unit of length is the thoracic width."""
    outlines = np.stack([anatomy.heart_outline, anatomy.thorax_outline, *anatomy.lungs.outline])
    outlines *= np.array([1, anatomy.lungs.pixel_aspect]) / anatomy.thoracic_width
    low, high = outlines.min(axis=1), outlines.max(axis=1)
    heart_centre, thorax_centre = (low[:2, 0] + high[:2, 0]) / 2
    heart_height, thoracic_height = high[:2, 1] - low[:2, 1]
    x, y = outlines.transpose(2, 0, 1)
    twice_signed_areas = (x * (np.roll(y, -1, axis=1) - np.roll(y, 1, axis=1))).sum(axis=1)
    heart_area, _, *lung_areas = np.abs(twice_signed_areas) / 2
    offset = heart_centre - thorax_centre
    return [anatomy.cardiothoracic_ratio, offset, heart_height, heart_area, thoracic_height, *lung_areas]
