"""Selects and computes the feature columns of a `Plan`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from fastcxr import kernels
from fastcxr._utils.messages import log, mark_public
from fastcxr.exceptions import ImageError, InputError
from fastcxr.features.pyradiomics.image_types import DerivedImage, ImageDeriver, list_filter_axes, list_image_names
from fastcxr.features.pyradiomics.parameters import DEFAULT_FEATURES, REMOVED_FEATURES, Plan
from fastcxr.kernels import internal

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr.features.pyradiomics.grid import Grid
    from fastcxr.features.pyradiomics.preprocessing import PreparedRegion
    from fastcxr.features.pyradiomics.settings import Settings

_SHAPE_CLASSES = ("shape", "shape2D")
# The index of each feature in the result of `_compute_image_features`.
_INDICES = {
    name.removeprefix("original_"): index
    for index, name in enumerate((*kernels.RADIOMICS_NAMES, "firstorder_StandardDeviation"))
}


@dataclass(frozen=True, eq=False)
class Columns:
    """The columns that pyradiomics outputs for a plan. They differ between 2-D images and volumes of one slice."""

    shape_features: dict[str, tuple[str, ...]]  # by feature class
    feature_indices: NDArray[np.intp]  # into the features of each derived image
    blocks: list[list[str]]  # the names of the shape features, then those of each derived image
    warnings: list[str]

    @property
    def names(self) -> list[str]:
        return [name for block in self.blocks for name in block]


@lru_cache(maxsize=32)
def select_columns(plan: Plan, slice_axis: int | None) -> Columns:
    shape_features, suffixes, warnings = {}, [], []
    for feature_class in filter(plan.features.__contains__, _SHAPE_CLASSES):
        if obstacle := _explain_missing_shape_class(feature_class, plan.settings, slice_axis):
            warnings.append(f"As in pyradiomics, the feature class {feature_class} is omitted: {obstacle}")
        else:
            shape_features[feature_class] = plan.features[feature_class]
    for feature_class, names in plan.features.items():
        for name in () if feature_class in _SHAPE_CLASSES else names:
            if name in REMOVED_FEATURES.get(feature_class, ()):
                warnings.append(f"As in pyradiomics, the redundant feature {feature_class} {name} is omitted.")
            else:
                suffixes.append(f"{feature_class}_{name}")

    blocks = [[f"original_{shape_class}_{name}" for shape_class, names in shape_features.items() for name in names]]
    for image_type, settings in plan.image_types.items() if suffixes else ():
        prefixes = list_image_names(image_type, settings, slice_axis)
        blocks += [[f"{prefix}_{suffix}" for suffix in suffixes] for prefix in prefixes]
        if not prefixes:
            obstacle = "it needs a 2-D image, not a volume of one slice." if settings.sigmas else "sigma is not set."
            warnings.append(f"As in pyradiomics, the image type {image_type} is omitted: {obstacle}")
        if _find_excluded_axis(settings, slice_axis) is not None:
            hint = "Disable force2D" if slice_axis is None else f"Set force2Ddimension to {slice_axis}"
            warnings.append(
                "As in pyradiomics, force2D removes one of the image's two axes, so texture is measured along the "
                f"other axis only. {hint} to use both."
            )
    return Columns(shape_features, np.array([_INDICES[suffix] for suffix in suffixes], np.intp), blocks, warnings)


def _explain_missing_shape_class(feature_class: str, settings: Settings, slice_axis: int | None) -> str | None:
    if slice_axis is None:
        return "it needs a volume. Enable shape2D for 2-D images." if feature_class == "shape" else None
    if feature_class == "shape2D" and not (settings.forces_2d and settings.forced_axis == slice_axis):
        return f"for a volume of one slice, it needs force2D with force2Ddimension {slice_axis}."
    return None


def _find_excluded_axis(settings: Settings, slice_axis: int | None) -> int | None:
    axes = list_filter_axes(settings, slice_axis)
    return next((axis for axis in (0, 1) if axis not in axes), None)


@cache  # once per process
def log_warning(text: str) -> None:
    log.warning(mark_public(text))


def iterate_feature_blocks(
    plan: Plan, columns: Columns, region: PreparedRegion
) -> Iterator[NDArray[np.float64] | None]:
    """Yield the values of each of `columns.blocks`, or None for a LoG image that pyradiomics omits."""
    yield _compute_shape_features(columns, region, plan.settings)
    if not len(columns.feature_indices):
        return
    deriver, grid = ImageDeriver(region), region.image.grid
    mask = None if deriver.mask.all() else deriver.mask
    with_mcc = "MCC" in plan.features.get("glcm", ())
    for image_type, settings in plan.image_types.items():
        options = internal.TextureOptions(
            _make_neighbourhood(settings, grid.slice_axis), grid.plane_spacing, with_mcc, internal.MAX_NATIVE_LEVELS
        )
        for image in deriver.iterate_images(image_type, settings):
            try:
                yield image and _compute_image_features(image, mask, grid, settings, options)[columns.feature_indices]
            except internal.LevelCountError:
                raise ImageError(
                    f"The {image_type} image has too many grey levels for its size, or more than "
                    f"{internal.MAX_NATIVE_LEVELS:,}. Increase binWidth, or set a smaller binCount."
                ) from None
            except InputError as error:
                raise ImageError(f"In the {image_type} image, {error}") from None


def _make_neighbourhood(settings: Settings, slice_axis: int | None) -> internal.Neighbourhood | None:
    neighbourhood = internal.Neighbourhood(
        settings.distances,
        _find_excluded_axis(settings, slice_axis),
        settings.weighting_norm,
        settings.is_glcm_symmetric,
        settings.dependence_tolerance,
    )
    return None if neighbourhood == internal.Neighbourhood() else neighbourhood


def _compute_image_features(
    image: DerivedImage,
    mask: NDArray[np.bool_] | None,
    grid: Grid,
    settings: Settings,
    options: internal.TextureOptions,
) -> NDArray[np.float64]:
    is_integer = image.pixels.dtype.kind != "f"
    pixels = image.pixels if np.can_cast(image.pixels.dtype, np.float32) else np.asarray(image.pixels, np.float64)
    bin_count, bin_width = (settings.bin_count, None) if settings.bin_count else (1, settings.bin_width)
    features, _ = internal.compute_region_features(
        pixels, mask, bin_count, bin_width, is_integer, options, image.sorted_values
    )
    mean, variance = features[_INDICES["firstorder_Mean"]], features[_INDICES["firstorder_Variance"]]
    mean_square = variance + (mean + settings.intensity_shift) ** 2
    energy = mean_square * (pixels.size if mask is None else np.count_nonzero(mask))
    features[_INDICES["firstorder_RootMeanSquared"]] = np.sqrt(mean_square)
    features[_INDICES["firstorder_Energy"]] = energy
    features[_INDICES["firstorder_TotalEnergy"]] = energy * grid.spacing.prod()
    return np.append(features, np.sqrt(variance))


def _compute_shape_features(columns: Columns, region: PreparedRegion, settings: Settings) -> NDArray[np.float64]:
    # pyradiomics crops even the unresegmented mask to the bounding box of the resegmented one.
    mask = (region.intensity_mask if settings.resegments_shape else region.label_mask)[region.box]
    grid, values = region.image.grid, []
    for feature_class, names in columns.shape_features.items():
        if feature_class == "shape":
            assert grid.slice_axis is not None
            thickness = grid.spacing[::-1][grid.slice_axis]
            features = internal.compute_slice_shape_features(mask, grid.plane_spacing, thickness, grid.slice_axis)
        else:
            short_names = DEFAULT_FEATURES["shape2D"]
            features = dict(zip(short_names, kernels.shape_features(mask, grid.plane_spacing), strict=True))
        features["SphericalDisproportion"] = 1 / features["Sphericity"]
        values += [features[name] for name in names]
    return np.array(values)
