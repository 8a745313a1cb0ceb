"""The 93 first-order and texture features of pyradiomics, in two dimensions."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr._utils.validation import validate_int, validate_positive_float
from fastcxr.exceptions import InputError
from fastcxr.kernels import _native
from fastcxr.kernels._arrays import convert_images, convert_to_stack, make_contiguous, make_output
from fastcxr.kernels._images import PixelValueError, check_valid_pixels
from fastcxr.kernels._neighbourhoods import RUN_DIRECTIONS, BinnedRegion, Neighbourhood, compute_second_singular_value
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

MAX_LEVELS = 1024
MAX_NATIVE_LEVELS = 8192  # see csrc/texture.pxi
_MAX_RUN_COUNTS = 2**27

# The features in the order of csrc/native_radiomics.pxi. Runs, zones and dependence share formulas, of which
# pyradiomics omits the last two for dependence.
_BY_SIZE = (
    "{Small}{Size}Emphasis {Large}{Size}Emphasis LowGrayLevel{Unit}Emphasis HighGrayLevel{Unit}Emphasis "
    "{Small}{Size}LowGrayLevelEmphasis {Small}{Size}HighGrayLevelEmphasis {Large}{Size}LowGrayLevelEmphasis "
    "{Large}{Size}HighGrayLevelEmphasis GrayLevelVariance {Kind}Variance {Kind}Entropy GrayLevelNonUniformity "
    "{Length}NonUniformity {Length}NonUniformityNormalized GrayLevelNonUniformityNormalized {Kind}Percentage"
)
COMPUTED_ORDER = {
    "firstorder": (
        "10Percentile 90Percentile InterquartileRange Median Minimum Maximum Range Mean MeanAbsoluteDeviation "
        "RobustMeanAbsoluteDeviation Variance Skewness Kurtosis RootMeanSquared Energy TotalEnergy Entropy Uniformity"
    ),
    "glszm": _BY_SIZE.format(Small="Small", Large="Large", Size="Area", Unit="Zone", Kind="Zone", Length="SizeZone"),
    "gldm": _BY_SIZE.format(
        Small="Small", Large="Large", Size="Dependence", Unit="", Kind="Dependence", Length="Dependence"
    ).rsplit(" ", 2)[0],
    "ngtdm": "Busyness Coarseness Complexity Contrast Strength",
    "glcm": (
        "Contrast DifferenceAverage Id Idm Idmn Idn InverseVariance DifferenceVariance DifferenceEntropy JointAverage "
        "SumAverage SumSquares ClusterTendency ClusterShade ClusterProminence SumEntropy Autocorrelation Correlation "
        "JointEnergy JointEntropy MaximumProbability Imc1 Imc2 MCC"
    ),
    "glrlm": _BY_SIZE.format(Small="Short", Large="Long", Size="Run", Unit="Run", Kind="Run", Length="RunLength"),
}
_COMPUTED = [f"{family}_{name}" for family, names in COMPUTED_ORDER.items() for name in names.split()]
_ORDER = np.argsort([f"{name}FeatureValue" for name in _COMPUTED])  # as pyradiomics sorts them
RADIOMICS_NAMES = tuple(f"original_{_COMPUTED[index]}" for index in _ORDER)
_N_ISOTROPIC = _COMPUTED.index("glcm_Contrast")  # the others are means over the directions
_N_GLCM = len(COMPUTED_ORDER["glcm"].split())
_FIRST_GLSZM, _FIRST_GLDM = _COMPUTED.index("glszm_SmallAreaEmphasis"), _COMPUTED.index("gldm_SmallDependenceEmphasis")


class LevelCountError(InputError):
    """Binning gives more grey levels than the limit."""


@dataclass(frozen=True)
class TextureOptions:
    """The settings of pyradiomics, other than binning, that change the texture features of a region."""

    neighbourhood: Neighbourhood | None = None  # None is the default, and the fastest
    spacing: tuple[float, float] = (1.0, 1.0)  # (y, x); only weighted directions depend on it
    with_mcc: bool = True  # False leaves it 0; its time is cubic in the level count
    max_level_count: int = MAX_LEVELS


_DEFAULT_OPTIONS = TextureOptions()


def radiomics(
    images: ArrayLike,
    mask: ArrayLike | None = None,
    bin_count: int = 32,
    *,
    bin_width: float | None = None,
    out: NDArray[np.float64] | None = None,
    n_threads: int | None = None,
) -> NDArray[np.float64]:
    """Return the first-order, GLCM, GLDM, GLRLM, GLSZM and NGTDM features, named by `RADIOMICS_NAMES`.

    Values are not scaled, with a pixel spacing of 1. Neighbours lie at distance 1, and pairs that
    leave the mask are not counted. A region of one grey level gives pyradiomics' values for it, and a warning.

    Parameters
    ----------
    images : array-like of shape (rows, columns) or (n_images, rows, columns)
    mask : array-like of shape (rows, columns), or the images' shape, optional
        Non-zero is inside. By default, the whole image.
    bin_count : int
        Grey levels, spread evenly over each region's range. At most 1,024.
    bin_width : float, optional
        Instead of `bin_count`, the width of a level. Edges are its multiples.
    out : array, optional
        Output buffer: C-contiguous, with the shape and dtype of the result.
    n_threads : int, optional
        The images of a stack are distributed over the threads. Never changes the result.

    Returns
    -------
    float64 ndarray of shape (93,) or (n_images, 93)

    Notes
    -----
    Departures from the references: the definitions are pyradiomics', in two dimensions. By default the levels are a
    count over the region's range, not a fixed width.

    References
    ----------
    .. [1] van Griethuysen JJM, Fedorov A, Parmar C, et al. Computational radiomics system to decode the radiographic
       phenotype. Cancer Res 2017;77:e104-e107.

    Examples
    --------
    >>> from fastcxr import draw_phantom, kernels
    >>> len(dict(zip(kernels.RADIOMICS_NAMES, kernels.radiomics(draw_phantom()))))
    93
    """
    stack, _, is_single = convert_to_stack(images)
    bins = validate_binning(bin_count, bin_width)
    masks = None if mask is None else validate_mask(mask, stack.shape)
    result, out = make_output(out, (len(stack), len(RADIOMICS_NAMES)), np.float64, is_single, stack)
    level_counts = [0] * len(stack)
    exact_edges = np.asarray(images).dtype.kind != "f"

    def compute_image_features(index: int) -> None:
        try:
            out[index], level_counts[index] = compute_region_features(
                stack[index], None if masks is None else masks[index], *bins, exact_edges
            )
        except PixelValueError:
            check_valid_pixels(index)
        except InputError as error:
            raise InputError(f"image {index}: {error}") from None

    run_in_threads(compute_image_features, range(len(stack)), min(resolve_thread_count(n_threads), len(stack)))
    if 1 in level_counts:
        constant_index = level_counts.index(1)
        message = (
            f"binning leaves image {constant_index} one grey level, so it has no texture. Check the mask and bin_width."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


def validate_binning(bin_count: object, bin_width: object) -> tuple[int, float | None]:
    """Return the validated `bin_count` and `bin_width`."""
    width = None if bin_width is None else validate_positive_float(bin_width, "bin_width")
    return validate_int(bin_count, "bin_count", max_value=MAX_LEVELS), width


def validate_mask(mask: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return `mask` as booleans, broadcast to `shape`."""
    array = convert_images(mask)
    if array.dtype.kind not in "buif" or array.shape not in (shape, shape[-2:]):
        raise InputError(
            f"the mask must be an array of numbers of shape {shape[-2:]}, like the image, not {array.shape}."
        )
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise InputError("the mask contains NaN. Use 0 for the background.")
    return np.broadcast_to(array.astype(bool, copy=False), shape)


def find_bounding_box(mask: NDArray[np.bool_]) -> tuple[slice, slice]:
    """Return the row and column slices that enclose `mask`. Raises InputError if it is empty."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        raise InputError("the mask is empty. Mark the region with non-zero values, or pass mask=None.")
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def compute_region_features(
    image: NDArray[Any],
    mask: NDArray[np.bool_] | None,
    bin_count: int,
    bin_width: float | None,
    exact_edges: bool = False,
    options: TextureOptions = _DEFAULT_OPTIONS,
    sorted_values: NDArray[Any] | None = None,
) -> tuple[NDArray[np.float64], int]:
    """Return the features of one image, and how many grey levels it has.

    A caller that knows the region's `sorted_values` may pass them, in float32 or in the float64 of `image`.
    """
    if mask is not None:
        box = find_bounding_box(mask)
        image, mask = image[box], make_contiguous(mask[box], bool)
    image = make_contiguous(image, np.float64 if image.dtype == np.float64 else np.float32)
    if sorted_values is None:
        sorted_values = image.flatten() if mask is None else image[mask]
        sorted_values.sort()
    extremes = np.array([sorted_values[0], sorted_values[-1]], np.float64 if exact_edges else sorted_values.dtype)
    if not all(abs(value) <= _native.MAX_PIXEL_VALUE for value in extremes.tolist()):  # NaN is sorted last
        raise PixelValueError(f"the image {PixelValueError.reason}")
    edges = compute_bin_edges(extremes, bin_count, bin_width, options.max_level_count)
    n, run_length_count = len(edges), max(image.shape) + 1
    if 4 * n * run_length_count > _MAX_RUN_COUNTS:
        raise LevelCountError(
            f"the run-length matrices of {n - 1} grey levels and a side of {run_length_count - 1:,} pixels exceed "
            f"the limit of {_MAX_RUN_COUNTS:,} entries. Decrease bin_count or increase bin_width."
        )

    features, by_direction = np.empty(len(_ORDER)), np.empty((4, len(_ORDER) - _N_ISOTROPIC))
    inside, neighbourhood = None if mask is None else mask.view(np.uint8), options.neighbourhood
    scaled = np.zeros((4, n, n)) if options.with_mcc and neighbourhood is None else None
    levels = None if neighbourhood is None else np.empty(image.shape, np.int32)
    region = _native.Region(image.shape[0], image.shape[1], n, len(sorted_values))
    n_levels, has_pairs = region.compute_features(
        image, inside, sorted_values, edges, features, by_direction, scaled, levels
    )
    if not any(has_pairs):
        raise InputError("the region has no two neighbouring pixels, so it has no texture. Enlarge it.")
    if scaled is not None:
        by_direction[:, _N_GLCM - 1] = _compute_maximal_correlation(scaled)
    # As in pyradiomics, a direction has runs if some line along it meets the region twice.
    has_runs = has_pairs if all(has_pairs) else _find_directions_with_runs(image.shape, mask)
    if neighbourhood is not None and levels is not None:
        binned = BinnedRegion(region, levels, n, neighbourhood, options.spacing)
        features[_N_ISOTROPIC : _N_ISOTROPIC + _N_GLCM] = binned.compute_glcm_features(options.with_mcc, n_levels == 1)
        _write_neighbourhood_features(binned, by_direction[:, _N_GLCM:], has_runs, features)
    elif all(has_pairs):
        features[_N_ISOTROPIC:] = by_direction.sum(axis=0) / 4
    else:
        features[_N_ISOTROPIC:] = np.r_[
            by_direction[has_pairs, :_N_GLCM].mean(0), by_direction[has_runs, _N_GLCM:].mean(0)
        ]
    return features[_ORDER], n_levels


def _write_neighbourhood_features(
    binned: BinnedRegion, run_features: NDArray[np.float64], has_runs: list[bool], features: NDArray[np.float64]
) -> None:
    """Write the GLRLM, GLSZM, GLDM and NGTDM `features`. `run_features` has those of each direction."""
    neighbourhood = binned.neighbourhood
    offsets = neighbourhood.list_offsets([1], binned.levels.shape)
    directions = [index for index, offset in enumerate(RUN_DIRECTIONS) if offset in offsets and has_runs[index]]
    if neighbourhood.weighting_norm is None:
        features[_N_ISOTROPIC + _N_GLCM :] = run_features[directions].mean(axis=0)
    else:
        features[_N_ISOTROPIC + _N_GLCM :] = binned.compute_weighted_run_features(directions)
    if neighbourhood.excluded_axis is not None:  # a zone is then a run
        features[_FIRST_GLSZM:_FIRST_GLDM] = run_features[directions[0]]
    features[_FIRST_GLDM:_N_ISOTROPIC] = binned.compute_gldm_and_ngtdm_features()


def count_components(mask: NDArray[np.bool_]) -> int:
    """Return the number of 8-connected components of `mask`."""
    inside = make_contiguous(mask, bool).view(np.uint8)
    region = _native.Region(mask.shape[0], mask.shape[1], 2, mask.size)
    return region.count_zones(np.zeros(mask.shape, np.float32), inside, np.array([0, np.inf]))


def _compute_maximal_correlation(scaled: NDArray[np.float64]) -> NDArray[np.float64] | int:
    """Return each matrix's second largest singular value, or 1 if all pairs are of one level."""
    if np.count_nonzero(scaled.any(axis=(0, 2))) == 1 and not np.tril(scaled, -1).any():
        return 1
    return compute_second_singular_value(scaled, is_symmetric=True)


def _find_directions_with_runs(shape: tuple[int, ...], mask: NDArray[np.bool_] | None) -> list[bool]:
    y, x = np.nonzero(np.ones(shape, bool) if mask is None else mask)
    return [len(np.unique(line)) < len(line) for line in (y, x - y, x, x + y)]


def compute_bin_edges(
    extremes: NDArray[Any], bin_count: int, bin_width: float | None, max_level_count: int
) -> NDArray[np.float64]:
    """Return pyradiomics' bin edges in its precision, so that a value on an edge gets the same level."""
    low, high = extremes
    if bin_width is None:
        low, high = (low - 0.5, high + 0.5) if low == high else (low, high)
        edges = np.linspace(low, high, bin_count + 1, dtype=extremes.dtype)
    elif (float(high) - float(low)) / bin_width > max_level_count:
        raise LevelCountError(
            f"bin_width={bin_width:g} produces more than {max_level_count:,} grey levels from {low:g} to {high:g}. "
            "Increase it, or use bin_count."
        )
    else:
        edges = np.arange(low - low % bin_width, high + 2 * bin_width, bin_width)
    widths = np.sort(edges[1:] - edges[:-1])
    if not len(widths) or widths[0] <= 0 or (widths[-1] - widths[0]) * len(edges) > edges[1] - edges[0]:
        # The range is only a few float32 steps wide.
        if extremes.dtype == np.float32:
            return compute_bin_edges(extremes.astype(np.float64), bin_count, bin_width, max_level_count)
        edges = np.array([low, low + max(1.0, abs(low))])
    edges = edges.astype(np.float64)
    edges[0], edges[-1] = min(edges[0], float(extremes[0])), np.inf
    return edges
