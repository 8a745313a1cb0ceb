"""Radiomic features, by mask, zone and filter."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY
from functools import cached_property
from itertools import pairwise, product
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastcxr import kernels
from fastcxr._utils.registration import register_description
from fastcxr._utils.validation import validate_choice, validate_int, validate_int_pair
from fastcxr.exceptions import ImageError, InputError, ParameterError
from fastcxr.features.base import Feature, IntOrPair
from fastcxr.features.filters import apply_filter
from fastcxr.features.preprocessing import MaskKey, PreparedImage, View, get_image_source, resolve_lung_weights
from fastcxr.io.image.geometry import apply_orientation, compute_physical_shape
from fastcxr.io.intensities import read_intensities
from fastcxr.kernels.internal import LevelCountError, compute_region_features, find_bounding_box, validate_binning

_FILTER_BANKS = {
    "log": [f"log-{sigma}" for sigma in (1, 2, 4)],
    "gabor": [f"gabor-{wavelength}-{angle}" for wavelength in (8, 16) for angle in (0, 45, 90, 135)],
}
_FILTER_NAME_PATTERN = re.compile(r"original|log-[1-9]\d?(\.\d+)?|gabor-([2-9]|[1-9]\d)-\d{1,3}")


@register_description(
    "radiomic features over {bin_count} grey levels",
    references=("radiomics",),
)
class Radiomics(Feature):
    """pyradiomics' 93 features of the prepared image, for each filter and zone.

    Parameters
    ----------
    bin_count : int
        The number of grey levels over the intensity range of each region.
    bin_width : float, optional
        Instead of `bin_count`, the width of a grey level, in the file's own intensities. The image is then resized
        without a display window or scaling, and first-order features are in those units too.
    zones : int or (rows, columns), optional
        A grid over the image, or over the mask's bounding box. By default there is one zone, or three in each lung.
    filters : str or sequence of str
        "original", "log-SIGMA", "gabor-WAVELENGTH-DEGREES", or the banks "log" (3 filters) and "gabor" (8).
    mask : "lungs", optional
        Find the lungs, and compute for each lung its shape features, and the features of the whole lung and its zones.
    mask_column : str, optional
        Restrict the features to a mask, and add its nine shape features. The input must then be a DataFrame with
        the column "path" and this column, which contains files or arrays with the shapes of the images.
    mask_label : int, optional
        The value to select from a label mask. By default, all non-background pixels are selected.
    true_shape : bool
        Whether to compute shape features in physical proportions, at the pixel count of `size`. If False, the mask is
        resampled like the image.
    shape_unit : "mm", optional
        Measure shape on the mask at its full resolution, with the pixel spacing of the DICOM, NRRD, NIfTI or MetaImage
        image or mask. An image without one is an error. By default, shape is in pixels of `size`.
    size, align, read_options, n_jobs
        As for `LBP`.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        From `transform`. `get_feature_names_out` names the columns.

    Notes
    -----
    Departures from the references: the definitions are pyradiomics', in two dimensions. By default, intensities are
    discretised with a fixed bin count over the region's range, not a fixed bin width.

    References
    ----------
    .. [1] van Griethuysen JJM, Fedorov A, Parmar C, et al. Computational radiomics system to decode the radiographic
       phenotype. Cancer Res 2017;77:e104-e107.

    Examples
    --------
    >>> import fastcxr
    >>> images = [fastcxr.draw_phantom(patient) for patient in range(4)]
    >>> fastcxr.Radiomics().fit_transform(images).shape
    (4, 93)
    """

    name = "radiomics"
    suits = ("none", "svm")
    mixed_units = True

    bin_count: int = 32
    _: KW_ONLY
    bin_width: float | None = None
    zones: IntOrPair | None = None
    filters: str | Sequence[str] = "original"
    mask: str | None = None
    mask_column: str | None = None
    mask_label: int | None = None
    true_shape: bool = True
    shape_unit: str | None = None

    def check(self) -> None:
        super().check()
        validate_binning(self.bin_count, self.bin_width)
        if self.shape_unit is not None:
            validate_choice(self.shape_unit, "shape_unit", ("mm",))
            if not (self._mask_weights or self.mask_column):
                raise ParameterError("shape_unit='mm' requires shape features. Set mask or mask_column.")
        validate_int_pair(self._zones, "zones", max_value=max(1, min(self.shape or self.min_shape) // 4))
        if self._mask_weights and self.mask_column:
            raise ParameterError(
                f"mask={self.mask!r} and mask_column={self.mask_column!r} are mutually exclusive. Set only one of them."
            )
        if self.mask_label is not None and validate_int(self.mask_label, "mask_label") and not self.mask_column:
            raise ParameterError(
                f"mask_label={self.mask_label} requires masks. Set mask_column to the column that contains them."
            )
        if not self._filter_names or not all(map(_FILTER_NAME_PATTERN.fullmatch, self._filter_names)):
            raise ParameterError(
                f"filters must be original, log, gabor, log-SIGMA or gabor-WAVELENGTH-DEGREES, not {self.filters!r}."
            )

    @property
    def _description_template(self) -> str | None:
        """The phrase in a report's methods paragraph, if the registered one does not apply."""
        return None if self.bin_width is None else "radiomic features over grey levels of width {bin_width}"

    @property
    def supports_occlusion(self) -> bool:  # type: ignore[override]
        return self.bin_width is None  # occlusion changes the prepared image, and not the file's intensities

    @property
    def depends_on_file_header(self) -> bool:
        return self.bin_width is not None or self.shape_unit is not None

    @property
    def mask_source(self) -> MaskKey | None:
        return (self.mask_column, self.mask_label) if self.mask_column else None

    @property
    def lung_weights(self) -> list[str | None]:
        return [*super().lung_weights, self._mask_weights]

    def resolve_parameters(self) -> Self:
        return super().resolve_parameters().set_params(mask=self._mask_weights, zones=self._zones)

    @cached_property
    def _mask_weights(self) -> str | None:
        """The lung finder weights that `mask` selects, or None."""
        return resolve_lung_weights(self.mask, "mask")

    @property
    def _zones(self) -> IntOrPair:
        if self.zones is not None:
            return self.zones
        return (3, 1) if self._mask_weights else 1

    @cached_property
    def _zone_grids(self) -> list[tuple[int, int]]:
        whole_lung_grids = [(1, 1)] if self._mask_weights else []
        return list(dict.fromkeys([*whole_lung_grids, validate_int_pair(self._zones, "zones")]))

    @cached_property
    def _filter_names(self) -> list[str]:
        """The normalised names in `filters`, with each bank expanded."""
        items = re.split("[,+]", str(self.filters)) if np.isscalar(self.filters) else self.filters
        names = [str(item).strip().lower() for item in items]
        return [filter_name for name in names for filter_name in _FILTER_BANKS.get(name, [name])]

    def feature_names(self) -> list[str]:
        zone_prefixes = [
            "" if grid == (1, 1) else f"zone_y{y}_x{x}_" for grid in self._zone_grids for y, x in np.ndindex(grid)
        ]
        names = [
            prefix + name.replace("original", filter_name)
            for filter_name, prefix, name in product(self._filter_names, zone_prefixes, kernels.RADIOMICS_NAMES)
        ]
        if self._mask_weights:
            return [f"{lung}_lung_{name}" for lung in ("right", "left") for name in (*kernels.SHAPE_NAMES, *names)]
        return [*kernels.SHAPE_NAMES, *names] if self.mask_source else names

    def compute_features(self, image: PreparedImage) -> NDArray[Any]:
        pixels = image.prepared[self.view] if self.bin_width is None else self._resample_intensities(image)
        if not (self._mask_weights or self.mask_source):
            return self.describe(pixels)
        if self.shape_unit and not image.spacing:
            raise ImageError(
                "Neither the image nor its mask declares a pixel spacing, which shape_unit='mm' requires. Use DICOM, "
                "NRRD, NIfTI or MetaImage files that have one, or unset shape_unit."
            )
        spacing = image.spacing if self.shape_unit and image.spacing else (1.0, 1.0)
        regions = self._compute_region_masks(image)
        filtered_images = self._apply_filters(pixels)
        blocks = []
        try:
            for masks in regions:
                blocks.append(kernels.shape_features(masks[-1], spacing))
                blocks.append(self._compute_zone_features(filtered_images, masks[0]))
        except ImageError:
            raise
        except InputError as error:
            raise ImageError(f"{error} With zones, every zone must overlap the mask.") from None
        return np.concatenate(blocks)

    def _resample_intensities(self, image: PreparedImage) -> NDArray[np.float32]:
        """Return the file's own intensities in the view of this extractor."""
        intensities = read_intensities(get_image_source(image.source))
        upright = apply_orientation(intensities.values, intensities.orientation if self.get_read_options().exif else 1)
        return image.resample_to_view(upright.astype(np.float32), self.view)

    def _compute_region_masks(self, image: PreparedImage) -> list[list[NDArray[np.bool_]]]:
        """Return the masks of each region: the first for intensity and texture, and the last for shape features."""
        views = [self.view]
        if self.shape_unit:
            views.append(View(None))
        elif self.true_shape:
            height, width = compute_physical_shape(image.pixels.shape, image.pixel_aspect)
            scale = (image.prepared[self.view].size / image.pixels.size) ** 0.5
            physical_view = View((max(1, round(height * scale)), max(1, round(width * scale))))
            if physical_view != self.view:
                views.append(physical_view)
        if self.mask_source:
            native_mask = image.masks[self.mask_source].view(np.uint8)
            return [[image.resample_to_view(native_mask, view) >= 0.5 / 255 for view in views]]
        label_masks = [image.compute_lung_mask(view) for view in views]
        return [[label_mask == label for label_mask in label_masks] for label in (1, 2)]

    def describe(self, image: NDArray[np.float32]) -> NDArray[Any]:
        return self._compute_zone_features(self._apply_filters(image), None)

    def _apply_filters(self, image: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        return [apply_filter(image, name) for name in self._filter_names]

    def _compute_zone_features(
        self, filtered_images: list[NDArray[np.float32]], mask: NDArray[np.bool_] | None
    ) -> NDArray[Any]:
        """Return the concatenated features of every zone of every filtered image, restricted to `mask` if not None."""
        image_box = tuple(slice(0, length) for length in filtered_images[0].shape)
        box = image_box if mask is None else find_bounding_box(mask)
        zones = [zone for grid in self._zone_grids for zone in product(*map(_split_slice, box, grid))]
        zone_masks = [None if mask is None else mask[zone] for zone in zones]
        try:
            return np.concatenate(
                [
                    compute_region_features(image[zone], zone_mask, self.bin_count, self.bin_width)[0]
                    for image in filtered_images
                    for zone, zone_mask in zip(zones, zone_masks, strict=True)
                ]
            )
        except LevelCountError as error:
            raise ImageError(str(error)) from None


def _split_slice(span: slice, count: int) -> list[slice]:
    """Split `span` into `count` consecutive slices of nearly equal length."""
    boundaries = [span.start + (span.stop - span.start) * index // count for index in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]
