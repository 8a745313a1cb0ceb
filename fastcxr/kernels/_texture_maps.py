"""First-order and GLCM features in a window around each pixel, as in pyradiomics' voxel mode."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr._utils.validation import validate_int, validate_names
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import convert_to_stack, make_contiguous
from fastcxr.kernels._images import check_valid_pixels
from fastcxr.kernels._radiomics import (
    COMPUTED_ORDER,
    MAX_LEVELS,
    RADIOMICS_NAMES,
    compute_bin_edges,
    find_bounding_box,
    validate_binning,
    validate_mask,
)
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import ArrayLike, NDArray

MAX_RADIUS = 32  # the fixed-point entropy of a larger window would overflow
MAX_MAP_VALUES = 2**31
_ROW_PADDING = 16  # as WindowJob in csrc/contract.pxd requires
_TILE_COLUMNS = 512
_MIN_TILE_ROWS = 32

_FAMILIES = ("firstorder", "glcm")
_NATIVE_NAMES = [f"original_{family}_{name}" for family in _FAMILIES for name in COMPUTED_ORDER[family].split()]
_FIRST_LEVEL_FEATURE = _NATIVE_NAMES.index("original_firstorder_Entropy")  # from here on, features read grey levels
TEXTURE_MAP_NAMES = tuple(name for name in RADIOMICS_NAMES if name in _NATIVE_NAMES)


@dataclass(frozen=True)
class _WindowParameters:
    radius: int
    offsets: NDArray[np.int32]
    bin_count: int
    bin_width: float | None
    has_exact_edges: bool  # as for integer pixels
    masked_window: bool


def texture_maps(
    images: ArrayLike,
    mask: ArrayLike | None = None,
    bin_count: int = 32,
    *,
    bin_width: float | None = None,
    radius: int = 1,
    features: str | Sequence[str] | None = None,
    distances: Sequence[int] = (1,),
    masked_window: bool = True,
    fill_value: float = 0.0,
    n_threads: int | None = None,
) -> dict[str, NDArray[np.float64]]:
    """Return maps of the first-order and GLCM features of a square window around each pixel.

    Grey levels are assigned once per image, over the whole region. Windows are cropped at the image's border.

    Parameters
    ----------
    images : array-like of shape (rows, columns) or (n_images, rows, columns)
    mask : array-like of shape (rows, columns), or the images' shape, optional
        Non-zero is inside. By default, the whole image.
    bin_count : int
        Grey levels, spread evenly over each region's range. At most 1,024.
    bin_width : float, optional
        Instead of `bin_count`, the width of a level. Edges are its multiples.
    radius : int
        A window has a side of `2 * radius + 1` pixels. At most 32.
    features : str or sequence of str, optional
        Names in `TEXTURE_MAP_NAMES`, with or without `original_`, or the families "firstorder" and "glcm". By
        default, all 42.
    distances : sequence of int
        Of the GLCM's pairs, as the larger of their row and column offsets. At most `2 * radius`.
    masked_window : bool
        Exclude the pixels outside the mask from the windows and from binning. If False, the mask only selects the
        pixels to compute.
    fill_value : float
        The value of the maps outside the mask.
    n_threads : int, optional
        Defaults to `default_threads()`. Never changes the result.

    Returns
    -------
    dict of float64 ndarray
        A map in the shape of `images` for each selected name, in the order of `TEXTURE_MAP_NAMES`. GLCM features are
        NaN where a window has no pair, and the robust deviation where it has only two pixels, which differ.

    Notes
    -----
    Departures from the references: the definitions are pyradiomics', with a pixel spacing of 1. A direction without a
    pair in a window is excluded from every mean, where pyradiomics gives no JointAverage and no MCC.

    References
    ----------
    .. [1] van Griethuysen JJM, Fedorov A, Parmar C, et al. Computational radiomics system to decode the radiographic
       phenotype. Cancer Res 2017;77:e104-e107.

    Examples
    --------
    >>> from fastcxr import draw_phantom, kernels
    >>> maps = kernels.texture_maps(draw_phantom(), radius=2, features="glcm_JointEntropy")
    >>> maps["original_glcm_JointEntropy"].shape
    (400, 400)
    """
    stack, _, is_single = convert_to_stack(images)
    masks = validate_mask(np.ones(stack.shape[1:], bool) if mask is None else mask, stack.shape)
    names = _select_features(features)
    radius = validate_int(radius, "radius", max_value=MAX_RADIUS)
    parameters = _WindowParameters(
        radius,
        _list_offsets(distances, radius),
        *validate_binning(bin_count, bin_width),
        has_exact_edges=np.asarray(images).dtype.kind != "f",
        masked_window=bool(masked_window),
    )
    thread_count = resolve_thread_count(n_threads)
    maps = _allocate_maps((len(names), *stack.shape), fill_value)

    for index, image in enumerate(stack):
        if _native.find_value_range(stack, index) is None:
            _check_region_pixels(image[masks[index]] if masked_window else image, index)
        image_maps = {_NATIVE_NAMES.index(name): stack_map[index] for name, stack_map in zip(names, maps, strict=True)}
        try:
            is_constant = _write_maps(image, masks[index], parameters, image_maps, thread_count)
        except InputError as error:
            raise InputError(f"image {index}: {error}") from None
        if is_constant:
            message = (
                f"binning leaves image {index} one grey level, so it has no texture. Check the mask and bin_width."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return dict(zip(names, maps[:, 0] if is_single else maps, strict=True))


def _select_features(features: object) -> list[str]:
    """Return the full names that `features` selects, in the order of TEXTURE_MAP_NAMES."""
    selected_names: set[str] = set()
    for selector in _FAMILIES if features is None else validate_names(features, "features", ","):
        full_name = "original_" + selector.removeprefix("original_")
        matches = [name for name in TEXTURE_MAP_NAMES if full_name in (name, name.rpartition("_")[0])]
        if not matches:
            closest_name = get_close_matches(full_name, TEXTURE_MAP_NAMES, n=1, cutoff=0)[0]
            raise ParameterError(
                f"features has the unknown name {selector!r}. Use 'firstorder', 'glcm' or a name in TEXTURE_MAP_NAMES, "
                f"such as {closest_name!r}."
            )
        selected_names.update(matches)
    if not selected_names:
        raise ParameterError("features is empty. Name at least one feature, or pass None for all.")
    return [name for name in TEXTURE_MAP_NAMES if name in selected_names]


def _list_offsets(distances: Sequence[int], radius: int) -> NDArray[np.int32]:
    """Return the (row, column) offsets at `distances`, with one of each two opposite offsets."""
    items = distances if np.iterable(distances) else [distances]
    lengths = {validate_int(distance, f"distances, with radius={radius},", max_value=2 * radius) for distance in items}
    if not lengths:
        raise ParameterError("distances is empty. Pass at least one distance, such as [1].")
    span = range(-max(lengths), max(lengths) + 1)
    offsets = [(dy, dx) for dx, dy in product(span, span) if (dx, dy) > (0, 0) and max(dx, abs(dy)) in lengths]
    return np.array(offsets, np.int32)


def _allocate_maps(shape: tuple[int, ...], fill_value: float) -> NDArray[np.float64]:
    if not isinstance(fill_value, Real):
        raise ParameterError(f"fill_value must be a number or NaN, not {fill_value!r}.")
    if (value_count := np.prod(shape, dtype=float)) > MAX_MAP_VALUES:
        raise InputError(
            f"{shape[0]} maps of shape {shape[1:]} have {value_count:,.0f} values, which exceeds the limit of "
            f"{MAX_MAP_VALUES:,}. Select fewer features, or pass fewer or smaller images."
        )
    return np.zeros(shape) if fill_value == 0 else np.full(shape, float(fill_value))


def _check_region_pixels(values: NDArray[Any], image_index: int) -> None:
    if not (np.abs(values) <= _native.MAX_PIXEL_VALUE).all():
        check_valid_pixels(image_index)


def _write_maps(
    image: NDArray[Any],
    mask: NDArray[np.bool_],
    parameters: _WindowParameters,
    maps: dict[int, NDArray[np.float64]],
    thread_count: int,
) -> bool:
    """Write `maps`, keyed by native feature index, inside `mask`. Return whether binning leaves one grey level."""
    tiles = _list_tiles(mask, parameters.radius)
    region = mask if parameters.masked_window and not mask.all() else None
    values = levels = None
    max_level, is_constant = 0, False
    if min(maps) < _FIRST_LEVEL_FEATURE:
        values = _pad_region(image, region, parameters.radius, np.float64(np.inf))
    if max(maps) >= _FIRST_LEVEL_FEATURE:
        level_image, min_level, max_level = _assign_levels(image, region, parameters)
        is_constant = min_level == max_level
        levels = _pad_region(level_image.T, None if region is None else region.T, parameters.radius, np.int32(0))
    job = _native.TextureMaps(
        mask=make_contiguous(mask, bool).view(np.uint8),
        values=values,
        levels=levels,
        max_level=max_level,
        is_constant=is_constant,
        radius=parameters.radius,
        offsets=parameters.offsets,
        maps=maps,
    )
    run_in_threads(lambda tile: job.write_tile(*tile), tiles, thread_count)
    return is_constant


def _list_tiles(mask: NDArray[np.bool_], radius: int) -> list[tuple[int, int, int, int]]:
    """Return the (top, bottom, left, right) of tiles that cover `mask`."""
    rows, columns = find_bounding_box(mask)
    tile_rows = max(_MIN_TILE_ROWS, 8 * radius)  # each tile first fills its windows, which takes 2 * radius rows
    tiles = [
        (top, min(top + tile_rows, rows.stop), left, min(left + _TILE_COLUMNS, columns.stop))
        for top in range(rows.start, rows.stop, tile_rows)
        for left in range(columns.start, columns.stop, _TILE_COLUMNS)
    ]
    return [(top, bottom, left, right) for top, bottom, left, right in tiles if mask[top:bottom, left:right].any()]


def _assign_levels(
    image: NDArray[Any], region: NDArray[np.bool_] | None, parameters: _WindowParameters
) -> tuple[NDArray[Any], int, int]:
    """Return the grey level of each pixel, and the lowest and highest level in `region`."""
    values = image if region is None else image[region]
    extremes = np.array([values.min(), values.max()], np.float64 if parameters.has_exact_edges else image.dtype)
    edges = compute_bin_edges(extremes, parameters.bin_count, parameters.bin_width, MAX_LEVELS)
    min_level, max_level = edges.searchsorted(extremes, "right").tolist()
    if image.dtype.kind == "u":
        table = edges.searchsorted(np.arange(extremes[1] + 1), "right").astype(np.int32)
        return table.take(image, mode="clip"), min_level, max_level
    return edges.searchsorted(image, "right"), min_level, max_level


def _pad_region(
    image: NDArray[Any], region: NDArray[np.bool_] | None, radius: int, fill_value: np.generic
) -> NDArray[Any]:
    """Return `image` with a margin of `radius`. The margin and the pixels outside `region` are `fill_value`."""
    rows, columns = image.shape
    padded = np.full((rows + 2 * radius, columns + 2 * radius + _ROW_PADDING), fill_value)
    interior = padded[radius : radius + rows, radius : radius + columns]
    np.copyto(interior, image, where=True if region is None else region)
    return padded
