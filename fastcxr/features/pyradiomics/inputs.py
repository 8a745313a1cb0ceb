"""Reads an image and its mask from files, arrays or SimpleITK images, and matches their grids."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr._utils.optional_types import is_instance
from fastcxr.exceptions import ImageError
from fastcxr.features.preprocessing import Source
from fastcxr.features.pyradiomics.grid import Grid, GridImage
from fastcxr.io.image.formats import SIGNATURE_BYTES, detect_format
from fastcxr.io.image.geometry import is_flipped_by_itk
from fastcxr.io.image.samples import Samples
from fastcxr.io.image.types import ReadOptions, validate_image_size
from fastcxr.io.intensities import Intensities, read_intensities
from fastcxr.io.mask_matching import validate_mask_source
from fastcxr.io.reader import decode_source
from fastcxr.io.run_length import decode_run_lengths, split_mask_column
from fastcxr.io.sources import is_path, is_pillow_image, read_bytes
from fastcxr.kernels.internal import Interpolator, to_grey

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr.features.pyradiomics.settings import Settings

_MIN_GEOMETRY_TOLERANCE = 1e-4  # ITK's default of 1e-6 rejects geometries that passed through NIfTI's float32
_MAX_LISTED_LABELS = 16


def read_grid_image(source: Source) -> GridImage:
    """Return the intensities of `source`. Colour is converted to grey, except in an array, which may be a volume."""
    if is_instance(source, "SimpleITK", "Image"):
        return _convert_itk_image(source, channel=None)
    if isinstance(source, np.ndarray):
        values, slice_axis = _squeeze_slice(source)
        return GridImage(values, Grid.from_spacing(np.ones(source.ndim), slice_axis), has_grid=False)
    intensities = read_intensities(source)
    image = convert_intensities(intensities)
    return replace(image, values=image.values[::-1].copy()) if intensities.is_flipped_by_itk else image


def convert_intensities(intensities: Intensities) -> GridImage:
    sizes = intensities.itk_size[:3]
    slice_axis = sizes[::-1].index(1) if len(sizes) == 3 and 1 in sizes else None
    dimensions = 2 if slice_axis is None else 3
    grid = Grid.from_spacing(intensities.itk_spacing[:dimensions], slice_axis)
    if intensities.itk_origin is None:
        return GridImage(intensities.values, grid, has_grid=False)
    grid = replace(grid, origin=np.array([*intensities.itk_origin, 0, 0, 0][:dimensions], float))
    if intensities.itk_directions is not None:
        vectors = intensities.itk_directions[:dimensions, :dimensions].T
        if abs(np.linalg.det(vectors)) > 0:
            grid = replace(grid, direction=vectors / np.linalg.norm(vectors, axis=0))
    return GridImage(intensities.values, grid)


def _convert_itk_image(image: Source, channel: int | None) -> GridImage:
    import SimpleITK

    values = SimpleITK.GetArrayViewFromImage(image)
    if values.ndim > image.GetDimension():
        values = _convert_to_grey(values) if channel is None else _select_channel(values, channel)
    values, slice_axis = _squeeze_slice(values)
    direction = np.reshape(image.GetDirection(), (image.GetDimension(), -1))
    return GridImage(values, Grid(np.array(image.GetSpacing()), np.array(image.GetOrigin()), direction, slice_axis))


def _convert_to_grey(colours: NDArray[Any]) -> NDArray[Any]:
    if (colours[..., :3] == colours[..., :1]).all():
        return colours[..., 0]
    if colours.dtype not in (np.uint8, np.uint16) or colours.shape[-1] not in (3, 4):
        raise ImageError(f"It has {colours.shape[-1]} components of {colours.dtype} per pixel. Select one of them.")
    return to_grey(colours.reshape(-1, *colours.shape[-2:])).reshape(colours.shape[:-1])


def _select_channel(values: NDArray[Any], channel: int) -> NDArray[Any]:
    if channel >= values.shape[-1]:
        raise ImageError(f"label_channel={channel} must be less than the channel count, {values.shape[-1]}.")
    return values[..., channel]


def _squeeze_slice(values: NDArray[Any]) -> tuple[NDArray[Any], int | None]:
    """Return `values` with two axes, and the axis that was removed."""
    if values.ndim == 3 and 1 not in values.shape:
        raise ImageError(
            f"It is a 3-D volume or has colour channels: its shape is {values.shape}. Only 2-D images and single "
            "slices are supported. Select one slice, or convert colour to grey."
        )
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif" or not values.size:
        raise ImageError(f"Expected real numbers of shape (rows, columns), got {values.dtype} of shape {values.shape}.")
    slice_axis = values.shape.index(1) if values.ndim == 3 else None
    plane = values if slice_axis is None else values.squeeze(slice_axis)
    validate_image_size(*plane.shape)
    dtype = np.uint8 if plane.dtype == bool else np.float32 if plane.dtype == np.float16 else plane.dtype
    return np.asarray(plane, np.dtype(dtype).newbyteorder("=")), slice_axis


@contextmanager
def name_source(role: str, source: Source) -> Iterator[None]:
    """Re-raise an error in reading `source` as an ImageError that names it."""
    try:
        yield
    except (ImageError, OSError) as error:
        name = f"The {role} {os.fspath(source)}" if is_path(source) else f"The {role}"
        raise ImageError(f"{name} cannot be used: {getattr(error, 'strerror', None) or error}") from None


def read_grid_mask(source: Source, settings: Settings) -> tuple[GridImage, GridImage]:
    """Return the labels of the mask `source`, and the region of `settings.label` as booleans."""
    with name_source("mask", source):
        labels = _read_labels(source, settings)
        return labels, _select_label(labels, settings.label)


def read_column_mask(
    sources: Mapping[str, Source], mask_column: str, image: GridImage, settings: Settings
) -> GridImage:
    """Return the region for `image` from its table row, `sources`. The value may also be run-length text."""
    column, convention = split_mask_column(mask_column)
    source = sources.get(column)
    validate_mask_source(source, column, convention)
    if convention:
        inside = decode_run_lengths(source, convention, image.values.shape)
        with name_source("mask", None):
            return _select_label(GridImage(inside.view(np.uint8), image.grid, has_grid=False), settings.label)
    return read_grid_mask(source, settings)[1]


def _read_labels(source: Source, settings: Settings) -> GridImage:
    """Return the label values of the mask `source`. Of a colour mask, they are those of `label_channel`."""
    if is_instance(source, "SimpleITK", "Image"):
        return _convert_itk_image(source, settings.label_channel)
    data = read_bytes(source)
    if is_pillow_image(source) or (data and detect_format(data[:SIGNATURE_BYTES]) not in (None, "DICOM")):
        samples, image_format = decode_source(source, ReadOptions(bits=16), as_grey=False, data=data)
        assert isinstance(samples, Samples)
        values = samples.values[::-1] if is_flipped_by_itk(image_format, samples.orientation) else samples.values
        if samples.palette is not None:  # ITK reads the colours, but the indices are usually the labels
            colours = samples.pad_palette()[values[..., 0]]
            values = values if (values == settings.label).any() else colours
        return GridImage(_select_channel(values, settings.label_channel), Grid.from_spacing((1, 1)), has_grid=False)
    labels = read_grid_image(source)
    return replace(labels, values=_select_channel(labels.values[..., None], settings.label_channel))


def _select_label(labels: GridImage, label: int) -> GridImage:
    """Return the pixels of `label` as booleans. Label 1 also selects the foreground of a mask of 0 and 255."""
    values = np.trunc(labels.values) if labels.values.dtype.kind == "f" else labels.values
    inside = values == label
    may_be_binary = label == 1 and values.max() == 255
    if not may_be_binary and inside.any():
        return replace(labels, values=inside)
    present_labels = np.unique(values[values != 0]).tolist()
    if not present_labels:
        raise ImageError("It is empty. Mark the region with a non-zero label.")
    if may_be_binary and present_labels == [255]:
        return replace(labels, values=values == 255)
    if len(present_labels) > _MAX_LISTED_LABELS:
        raise ImageError(
            f"It has {len(present_labels):,} distinct values, so label {label} is absent, or is part of a soft edge or "
            "of JPEG noise. Threshold the mask, or set label to a value in it."
        )
    if label not in present_labels:
        raise ImageError(f"It has no pixel of label {label}, only of {present_labels}. Set label to one of them.")
    return replace(labels, values=inside)


def match_grids(image: GridImage, mask: GridImage, settings: Settings) -> tuple[GridImage, GridImage]:
    """Return `image` and `mask`, with one `Grid` object if their pixels coincide or one of them lacks a geometry.

    Otherwise raise ImageError, unless `settings` resample the mask.
    """

    def lacks_grid(item: GridImage, grid: Grid) -> bool:
        return not item.has_grid or (grid.is_default() and not settings.corrects_mask)

    tolerance = max(settings.geometry_tolerance, _MIN_GEOMETRY_TOLERANCE)
    has_same_axes = image.grid.slice_axis == mask.grid.slice_axis
    if image.values.shape == mask.values.shape:
        image_grid, mask_grid = (item.grid.remove_placeholder_direction() for item in (image, mask))
        has_same_spacing = np.allclose(image.grid.plane_spacing, mask.grid.plane_spacing, rtol=tolerance, atol=0)
        is_mirrored = (np.diag(mask_grid.direction) < 0).any() and np.allclose(np.abs(np.diag(mask_grid.direction)), 1)
        is_close = has_same_axes and (
            image.grid.is_close(mask.grid, tolerance) or image_grid.is_close(mask_grid, tolerance)
        )
        if is_close or lacks_grid(mask, mask_grid):
            return image, replace(mask, grid=image.grid)
        # An image with a placeholder direction keeps it, since a viewer may have reoriented the mask accordingly.
        needs_mask_grid = lacks_grid(image, image.grid)
        if not is_mirrored and (needs_mask_grid or (has_same_spacing and not has_same_axes)):
            grid = mask.grid.with_slice_axis(image.grid.slice_axis) if needs_mask_grid else image.grid
            return replace(image, grid=grid), replace(mask, grid=grid)
        mismatch = "The spacing, origin or direction of the mask differs from that of the image."
    else:
        mismatch = f"The mask has shape {mask.values.shape}, but the image has shape {image.values.shape}."
    if not (mask.has_grid and has_same_axes):
        raise ImageError(f"{mismatch} Save the mask on the grid of the image.")
    if not (settings.corrects_mask or settings.resampled_spacing):
        raise ImageError(f"{mismatch} Set correctMask to resample the mask, or increase geometryTolerance.")
    return image, mask


def change_slice_axis(image: GridImage, mask: GridImage, slice_axis: int | None) -> tuple[GridImage, GridImage]:
    """Convert the results of `match_grids` from 2-D to volumes of one slice, or back."""
    if mask.grid is not image.grid and slice_axis is None:  # their relative position would be lost
        mask = mask.resample(image.grid, image.values.shape, Interpolator.NEAREST)
    grid = image.grid.with_slice_axis(slice_axis)
    mask_grid = grid if mask.grid is image.grid else mask.grid.with_slice_axis(slice_axis)
    return replace(image, grid=grid), replace(mask, grid=mask_grid)
