"""The `PyRadiomics` transformer."""

import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.registration import register_description
from fastcxr._utils.typing import StrPath
from fastcxr._utils.validation import validate_int
from fastcxr.exceptions import ImageError, ParameterError
from fastcxr.features.base import Feature, IntOrPair
from fastcxr.features.parameters import to_json_value
from fastcxr.features.preprocessing import (
    UNDECODED_MASK,
    MaskKey,
    PreparedImage,
    Source,
    SourceWithMasks,
    View,
    get_image_source,
    resolve_lung_weights,
)
from fastcxr.features.pyradiomics import inputs
from fastcxr.features.pyradiomics.configuration import ConfigurationMethods
from fastcxr.features.pyradiomics.diagnostics import compute_diagnostics
from fastcxr.features.pyradiomics.extraction import Columns, iterate_feature_blocks, log_warning, select_columns
from fastcxr.features.pyradiomics.grid import GridImage
from fastcxr.features.pyradiomics.parameters import (
    Plan,
    format_document,
    load_document,
    make_plan,
    make_voxel_error,
    serialize_document,
)
from fastcxr.features.pyradiomics.preprocessing import prepare_region
from fastcxr.features.pyradiomics.settings import Settings
from fastcxr.io.image.geometry import revert_orientation
from fastcxr.io.intensities import read_intensities

_LARGE_SIGMA_MESSAGE = "The image is too small for LoG: each side needs 4 pixels, and 1 more than sigma / spacing."
_WHOLE_IMAGE_MESSAGE = (
    "PyRadiomics measures the whole image, because neither mask_column nor mask is set. To use the masks of a table, "
    "set mask_column to their column."
)


@register_description("radiomic features as pyradiomics defines them", references=("radiomics",))
class PyRadiomics(Feature, ConfigurationMethods):
    """The features of a pyradiomics parameter file, with the same names and values, for 2-D images and single slices.

    It replaces `RadiomicsFeatureExtractor`, and is also a transformer. Intensities are the file's own, with no
    resizing or display window. A setting that is not supported raises ParameterError.

    Parameters
    ----------
    parameters : path or dict, optional
        A YAML or JSON parameter file, or its content. A file is read at once, so stores and models do not need it.
    mask_column : str, optional
        For `transform`, the column of the masks. The input must then be a DataFrame with it and the column "path". By
        default, the region is the whole image.
    mask : "lungs", optional
        For `transform`, find the lungs, and use both as one region.
    dimensions : {2, 3}, optional
        Treat every image as 2-D, or as a volume of one slice, for which pyradiomics has other columns. It reads DICOM
        as a volume. By default, `fit` takes the value from the first image, and `execute` from each image.
    read_options, n_jobs
        As for `LBP`. The read options affect only the lung finder and the search for duplicates.
    size, align : None
        Not supported. Use the setting `resampledPixelSpacing`.
    **settings
        pyradiomics' settings, such as `binWidth=10`. They override those of `parameters`.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        From `transform`. `get_feature_names_out` names the columns.

    Notes
    -----
    Departures from the references: label 1 also selects the foreground of a mask of 0 and 255, and an image or a mask
    without a geometry takes that of the other.

    References
    ----------
    .. [1] van Griethuysen JJM, Fedorov A, Parmar C, et al. Computational radiomics system to decode the radiographic
       phenotype. Cancer Res 2017;77:e104-e107.

    Examples
    --------
    >>> import fastcxr
    >>> image = fastcxr.draw_phantom()
    >>> extractor = fastcxr.PyRadiomics({"imageType": {"Wavelet": {}}, "featureClass": {"glcm": ["Idm"]}}, binWidth=10)
    >>> [name for name in extractor.execute(image, image > 100) if not name.startswith("diagnostics")]
    ['wavelet-LH_glcm_Idm', 'wavelet-HL_glcm_Idm', 'wavelet-HH_glcm_Idm', 'wavelet-LL_glcm_Idm']
    >>> extractor.fit_transform([image, image]).shape
    (2, 4)
    """

    name = "pyradiomics"
    suits = ("none", "svm")
    mixed_units = True
    supports_occlusion = False
    inferred_attributes = ("dimensions_",)
    dimensions_ = None  # type: int | None

    parameters: StrPath | Mapping[str, Any] | None = None
    _: KW_ONLY
    mask_column: str | None = None
    mask: str | None = None
    dimensions: int | None = None
    size: IntOrPair | None = None

    def __init__(
        self,
        parameters: StrPath | Mapping[str, Any] | None = None,
        *,
        mask_column: str | None = None,
        mask: str | None = None,
        dimensions: int | None = None,
        read_options: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        size: IntOrPair | None = None,
        align: str | None = None,
        **settings: object,
    ) -> None:
        self.parameters, self.mask_column, self.mask, self.dimensions = parameters, mask_column, mask, dimensions
        self.read_options, self.n_jobs, self.size, self.align = read_options, n_jobs, size, align
        if settings:
            self.settings.update(settings)
        self._make_plan()  # as in pyradiomics, an invalid parameter file fails here

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(getattr(ConfigurationMethods, name, None), property):  # the base class bypasses setters
            object.__setattr__(self, name, value)
            return
        is_file = name == "parameters" and isinstance(value, str | os.PathLike)
        super().__setattr__(name, load_document(value) if is_file else value)

    def _make_plan(self) -> Plan:
        return make_plan(load_document(self.parameters))

    def execute(
        self,
        imageFilepath: Source,
        maskFilepath: Source = None,
        label: int | None = None,
        label_channel: int | None = None,
        voxelBased: bool = False,
    ) -> OrderedDict[str, Any]:
        """Return the features of one image, as pyradiomics' method does.

        Parameters
        ----------
        imageFilepath : path, array or SimpleITK image
            Or any other source that `read_image` accepts. An array has two axes, or a third of length 1.
        maskFilepath : path, array or SimpleITK image, optional
            The labels. By default, the region is the whole image.
        label, label_channel : int, optional
            They override the settings of these names.
        voxelBased : False
            Not supported. See `fastcxr.kernels.texture_maps`.

        Returns
        -------
        OrderedDict
            The `diagnostics_` entries, unless `additionalInfo` is false, and then each feature as a float64 array of
            shape ().
        """
        if voxelBased:
            raise make_voxel_error("voxelBased=True")
        if maskFilepath is None and (self.mask_column or self._mask_weights):
            raise ParameterError("mask and mask_column apply only to transform. Pass the mask to execute.")
        self._validate_image_parameters()
        document = load_document(self.parameters)
        for name, value in to_json_value({"label": label, "label_channel": label_channel}).items():
            if value is not None:
                document["setting"][name] = int(value) if isinstance(value, float) and value.is_integer() else value
        plan = make_plan(document)
        settings = plan.settings
        with inputs.name_source("image", imageFilepath):
            image = inputs.read_grid_image(imageFilepath)
        if maskFilepath is None:
            _validate_maskless_label(settings, "Pass the mask to execute")
            labels = mask = GridImage(np.ones(image.values.shape, bool), image.grid, has_grid=False)
        else:
            labels, mask = inputs.read_grid_mask(maskFilepath, settings)
        image, mask = self._match_grids(image, mask, settings, self.dimensions)
        region, columns = prepare_region(image, mask, settings), select_columns(plan, image.grid.slice_axis)
        for warning in columns.warnings:
            log_warning(warning)

        result: OrderedDict[str, Any] = OrderedDict()
        if settings.adds_diagnostics:
            result |= compute_diagnostics(document, image, labels, mask, region, bool(settings.resegment_range))
        for names, values in zip(columns.blocks, iterate_feature_blocks(plan, columns, region), strict=True):
            if values is None:
                log_warning(f"{_LARGE_SIGMA_MESSAGE} As in pyradiomics, those features are omitted.")
            else:
                result.update(zip(names, map(np.asarray, values.tolist()), strict=True))
        return result

    @staticmethod
    def _match_grids(
        image: GridImage, mask: GridImage, settings: Settings, dimensions: int | None
    ) -> tuple[GridImage, GridImage]:
        image, mask = inputs.match_grids(image, mask, settings)
        dimensions = dimensions or max(image.grid.dimensions, len(settings.resampled_spacing))
        if dimensions == image.grid.dimensions:
            return image, mask
        return inputs.change_slice_axis(image, mask, _get_slice_axis(settings, dimensions))

    def _validate_image_parameters(self) -> None:
        if self.size is not None or resolve_lung_weights(self.align, "align"):
            raise ParameterError(
                f"PyRadiomics measures the file's own pixels, so it does not support size={self.size!r} or "
                f"align={self.align!r}. Use the setting resampledPixelSpacing, or mask='lungs'."
            )
        if self.dimensions is not None:
            validate_int(self.dimensions, "dimensions", min_value=2, max_value=3)

    def check(self) -> None:
        self._validate_image_parameters()
        if self._mask_weights and self.mask_column:
            raise ParameterError(
                f"mask={self.mask!r} and mask_column={self.mask_column!r} are mutually exclusive. Set only one of them."
            )
        plan = self._make_plan()
        if not self.mask_column:
            _validate_maskless_label(plan.settings, "Set mask_column to the column of the masks")
        columns = self._select_columns(plan)
        if not columns.names:
            raise ParameterError(" ".join(["The parameters select no features.", *columns.warnings]))
        if self.dimensions or self.dimensions_:  # here, because the log of a worker process is not shown
            for warning in columns.warnings:
                log_warning(warning)
            if not (self.mask_column or self._mask_weights):
                log_warning(_WHOLE_IMAGE_MESSAGE)

    def _infer_attributes(self, sources: Sequence[Source], reset: bool) -> None:
        if self.dimensions is not None or (self.dimensions_ and not reset):
            return
        settings = self._make_plan().settings
        for row in range(len(sources)):
            try:
                image = inputs.read_grid_image(get_image_source(sources[row]))
            except (ImageError, OSError):
                continue
            self.set_fitted_attribute("dimensions_", max(image.grid.dimensions, len(settings.resampled_spacing)))
            return

    def _get_dimensions(self, settings: Settings) -> int:
        return self.dimensions or self.dimensions_ or max(2, len(settings.resampled_spacing))

    def _select_columns(self, plan: Plan) -> Columns:
        return select_columns(plan, _get_slice_axis(plan.settings, self._get_dimensions(plan.settings)))

    def resolve_parameters(self) -> Self:
        document = load_document(self.parameters)
        dimensions = self._get_dimensions(make_plan(document).settings)
        resolved = super().resolve_parameters()
        return resolved.set_params(
            parameters=serialize_document(document), mask=self._mask_weights, dimensions=dimensions
        )

    @property
    def _description_template(self) -> str:
        """The phrase in a report's methods paragraph."""
        return format_document(load_document(self.parameters))

    @cached_property
    def _mask_weights(self) -> str | None:
        return resolve_lung_weights(self.mask, "mask")

    @property
    def lung_weights(self) -> list[str | None]:
        return [self._mask_weights]

    @property
    def depends_on_file_header(self) -> bool:
        return True

    @property
    def mask_source(self) -> MaskKey | None:
        return (self.mask_column, UNDECODED_MASK) if self.mask_column else None

    @property
    def min_shape(self) -> tuple[int, int]:
        return super().min_shape if self._mask_weights else (1, 1)

    def feature_names(self) -> list[str]:
        return self._select_columns(self._make_plan()).names

    def describe(self, image: NDArray[np.float32]) -> NDArray[np.float64]:
        return self.compute_features(PreparedImage(image, "array", {}, {}, source=image))

    def compute_features(self, image: PreparedImage) -> NDArray[np.float64]:
        plan = self._make_plan()
        grid_image, mask = self._read_image_and_mask(image, plan.settings)
        grid_image, mask = self._match_grids(grid_image, mask, plan.settings, self.dimensions or self.dimensions_)
        columns, expected_columns = select_columns(plan, grid_image.grid.slice_axis), self._select_columns(plan)
        if columns is not expected_columns and columns.names != expected_columns.names:
            raise ImageError(
                f"The image is a volume of one slice along axis {grid_image.grid.slice_axis}, for which pyradiomics "
                "has other columns. Call fit first or set dimensions, and set force2Ddimension to that axis."
            )
        for warning in () if self.dimensions or self.dimensions_ else columns.warnings:
            log_warning(warning)
        blocks = []
        for values in iterate_feature_blocks(plan, columns, prepare_region(grid_image, mask, plan.settings)):
            if values is None:
                raise ImageError(f"{_LARGE_SIGMA_MESSAGE} Decrease sigma, or increase padDistance.")
            blocks.append(values)
        return np.concatenate(blocks)

    def _read_image_and_mask(self, image: PreparedImage, settings: Settings) -> tuple[GridImage, GridImage]:
        """Return both in the stored layout of the image's file."""
        source = get_image_source(image.source)
        if self._mask_weights:
            intensities = read_intensities(source)
            grid_image = inputs.convert_intensities(intensities)
            orientation = intensities.orientation if self.get_read_options().exif else 1
            inside = revert_orientation(image.compute_lung_mask(View(None)) > 0, orientation)
            return grid_image, GridImage(inside, grid_image.grid, has_grid=False)
        grid_image = inputs.read_grid_image(source)
        if not self.mask_column:
            return grid_image, replace(grid_image, values=np.ones(grid_image.values.shape, bool))
        mask_sources = image.source.masks if isinstance(image.source, SourceWithMasks) else {}
        return grid_image, inputs.read_column_mask(mask_sources, self.mask_column, grid_image, settings)


def _validate_maskless_label(settings: Settings, hint: str) -> None:
    """Raise ParameterError if `settings` select a label, although there is no mask to select it from."""
    if settings.label != 1:
        raise ParameterError(
            f"label={settings.label} has no effect on the whole image or on mask='lungs', which is both lungs. {hint}, "
            "or remove the setting label."
        )


def _get_slice_axis(settings: Settings, dimensions: int) -> int | None:
    """Return the axis of length 1 that `settings` expect of an image with `dimensions`."""
    if dimensions == 2:
        return None
    return settings.forced_axis if settings.forces_2d else 0
