"""pyradiomics' shape features of a two-dimensional mask, and of a volume of one slice."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastcxr._utils.validation import validate_positive_float
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.kernels._radiomics import find_bounding_box, validate_mask

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import ArrayLike, NDArray

SHAPE_NAMES = tuple(
    f"original_shape2D_{name}"
    for name in (
        *("Elongation", "MajorAxisLength", "MaximumDiameter", "MeshSurface", "MinorAxisLength"),
        *("Perimeter", "PerimeterSurfaceRatio", "PixelSurface", "Sphericity"),
    )
)


class _Outline(NamedTuple):
    """The measurements of a mask from which all shape features follow. Points are complex, x + iy, in pixels."""

    pixel_count: int
    cell_counts: NDArray[np.intp]  # of each 2 × 2 pattern, with bit 0 at the top left and bit 3 at the bottom right
    run_starts: NDArray[np.complex128]  # the left sides of the runs along x
    run_stops: NDArray[np.complex128]
    vertical_changes: NDArray[np.complex128]  # the top and bottom sides of the runs along y
    covariance: NDArray[np.float64]  # of (y, x)

    def count_cells(self) -> tuple[int, ...]:
        """Return the counts of corners, horizontal sides, vertical sides, saddles, inner corners and full cells."""
        groups = ([1, 2, 4, 8], [3, 12], [5, 10], [6, 9], [7, 11, 13, 14], [15])
        return tuple(int(self.cell_counts[patterns].sum()) for patterns in groups)

    def find_hull(self, spacing: Sequence[float]) -> NDArray[np.complex128]:
        return _find_hull(np.concatenate([self.run_starts, self.run_stops, self.vertical_changes]), spacing)

    def compute_axis_lengths(self, spacing: Sequence[float]) -> tuple[float, float]:
        """Return the minor and the major axis length."""
        minor, major = 4 * np.sqrt(np.maximum(np.linalg.eigvalsh(self.covariance * np.outer(spacing, spacing)), 0))
        return minor, major


def shape_features(mask: ArrayLike, spacing: Sequence[float] = (1.0, 1.0)) -> NDArray[np.float64]:
    """Return the nine features named by `SHAPE_NAMES` of the non-zero region of `mask`.

    The outline is that of marching squares, through the midpoints of the pixels' sides.

    Parameters
    ----------
    mask : array-like of shape (rows, columns)
    spacing : (float, float)
        The height and the width of a pixel. The result is in their unit.

    Returns
    -------
    float64 ndarray of shape (9,)

    Notes
    -----
    Departures from the references: the elongation of a single pixel is 1, not NaN.

    References
    ----------
    .. [1] van Griethuysen JJM, Fedorov A, Parmar C, et al. Computational radiomics system to decode the radiographic
       phenotype. Cancer Res 2017;77:e104-e107.

    Examples
    --------
    >>> import numpy as np
    >>> from fastcxr import kernels
    >>> kernels.shape_features(np.pad(np.ones((4, 6)), 1)).shape
    (9,)
    """
    if np.ndim(mask) != 2:
        raise InputError(f"the mask must have shape (rows, columns), not {np.shape(mask)}.")
    if np.shape(spacing) != (2,):
        raise ParameterError(f"spacing must be a pair (height, width), not {spacing!r}.")
    height, width = (validate_positive_float(length, "spacing") for length in spacing)
    outline = _measure_outline(validate_mask(mask, np.shape(mask)))
    corners, horizontal, vertical, saddles, inner_corners, full = outline.count_cells()
    area = ((corners + 4 * (horizontal + vertical) + 2 * saddles + 7 * inner_corners) / 8 + full) * height * width
    diagonal_count = corners + inner_corners + 2 * saddles
    perimeter = diagonal_count * np.hypot(height, width) / 2 + horizontal * width + vertical * height

    hull = outline.find_hull((height, width))
    diameter, pixel_area = _compute_max_distance(hull, hull), outline.pixel_count * height * width
    minor, major = outline.compute_axis_lengths((height, width))
    elongation, sphericity = minor / major if major else 1.0, 2 * np.sqrt(np.pi * area) / perimeter
    return np.array([elongation, major, diameter, area, minor, perimeter, perimeter / area, pixel_area, sphericity])


def compute_slice_shape_features(
    mask: NDArray[np.bool_], spacing: Sequence[float], thickness: float, slice_axis: int
) -> dict[str, float]:
    """Return pyradiomics' 3-D shape features, by name, of the volume `np.expand_dims(mask, slice_axis)`.

    The marching-cubes mesh of one slice joins the 2-D outline to the pixel centres half a `thickness` above and below.
    """
    height, width = spacing
    outline = _measure_outline(mask)
    corners, horizontal, vertical, saddles, inner_corners, full = outline.count_cells()
    # For one of the two saddles, pyradiomics' table joins the diagonal pixels on one side of the slice.
    joined = outline.cell_counts[9 if slice_axis == 2 else 6]
    voxel_volume = height * width * thickness
    volume_24ths = corners + 2 * saddles + 6 * (horizontal + vertical) + 17 * inner_corners + 24 * full
    volume = (volume_24ths + 8 * joined * (slice_axis == 2)) / 24 * voxel_volume
    corner_area = np.linalg.norm([height * width, height * thickness, width * thickness]) / 4
    area = (
        (corners + 2 * saddles + 2 * joined + 3 * inner_corners) * corner_area
        + horizontal * width * np.hypot(height, thickness)
        + vertical * height * np.hypot(width, thickness)
        + (inner_corners + 2 * full) * height * width
    )

    hull = outline.find_hull(spacing)
    centre_hull = _find_hull(np.concatenate([outline.run_starts + 0.5, outline.run_stops - 0.5]), spacing)
    plane_diameter = _compute_max_distance(hull, hull)
    diameters = [_compute_line_diameter(mask, width, thickness), _compute_line_diameter(mask.T, height, thickness)]
    diameters.insert(slice_axis, plane_diameter)
    diameter = max(plane_diameter, np.hypot(_compute_max_distance(centre_hull, centre_hull), thickness))
    diameter = max(diameter, np.hypot(_compute_max_distance(hull, centre_hull), thickness / 2))
    minor, major = outline.compute_axis_lengths(spacing)
    sphericity = (36 * np.pi * volume**2) ** (1 / 3) / area
    return {
        "Compactness1": volume / (area**1.5 * np.sqrt(np.pi)),
        "Compactness2": sphericity**3,
        "Elongation": minor / major,
        "Flatness": 0.0,
        "LeastAxisLength": 0.0,
        "MajorAxisLength": major,
        "Maximum2DDiameterColumn": diameters[1],
        "Maximum2DDiameterRow": diameters[2],
        "Maximum2DDiameterSlice": diameters[0],
        "Maximum3DDiameter": diameter,
        "MeshVolume": volume,
        "MinorAxisLength": minor,
        "SphericalDisproportion": 1 / sphericity,
        "Sphericity": sphericity,
        "SurfaceArea": area,
        "SurfaceVolumeRatio": area / volume,
        "VoxelVolume": outline.pixel_count * voxel_volume,
    }


def _compute_line_diameter(mask: NDArray[np.bool_], width: float, thickness: float) -> float:
    """Return the largest distance between two vertices of the slice's mesh that have the same row coordinate."""

    def find_max_extent(rows: NDArray[np.bool_]) -> int:
        extents = rows.shape[1] - 1 - rows[:, ::-1].argmax(axis=1) - rows.argmax(axis=1)
        return int(extents[rows.any(axis=1)].max(initial=0))

    extent = find_max_extent(mask)
    return max(
        (extent + 1) * width, np.hypot(extent * width, thickness), find_max_extent(mask[1:] != mask[:-1]) * width
    )


def _measure_outline(mask: NDArray[np.bool_]) -> _Outline:
    inside = np.pad(mask[find_bounding_box(mask)], 1)
    flat, stride = inside.ravel().view(np.uint8), inside.shape[1]
    pair_codes = flat[:-1] + 2 * flat[1:]
    cell_codes = pair_codes[:-stride] + 4 * pair_codes[stride:]
    cell_counts = np.bincount(cell_codes[(cell_codes != 0) & (cell_codes != 15)], minlength=16)
    cell_counts[15] = np.count_nonzero(cell_codes == 15)

    rows, columns = np.divmod(np.flatnonzero(flat[1:] != flat[:-1]), stride)
    sides = columns + 0.5 + 1j * rows
    starts, stops = sides[::2], sides[1::2]
    rows, columns = np.divmod(np.flatnonzero(flat[stride:] != flat[:-stride]), stride)

    # A run of n pixels contributes its midpoint n times, and the variance (n² - 1) / 12 along x.
    lengths, midpoints = (stops - starts).real, (starts + stops) / 2
    covariance = np.cov(midpoints.imag, midpoints.real, bias=True, aweights=lengths)
    covariance[1, 1] += np.average((lengths**2 - 1) / 12, weights=lengths)
    return _Outline(int(lengths.sum()), cell_counts, starts, stops, columns + 1j * (rows + 0.5), covariance)


def _find_hull(points: NDArray[np.complex128], spacing: Sequence[float]) -> NDArray[np.complex128]:
    """Return the vertices of the convex hull of `points`, scaled by `spacing`, (y, x)."""
    sorted_points, corners = np.unique(points), []
    for chain in (sorted_points, sorted_points[::-1]):
        # Drop every point at which the chain does not turn one way, until half of the hull is left.
        while len(chain) > 2:
            steps = chain[1:] - chain[:-1]
            is_vertex = np.ones(len(chain), bool)
            is_vertex[1:-1] = (steps[:-1].conj() * steps[1:]).imag > 0
            if is_vertex.all():
                break
            chain = chain[is_vertex]
        corners.append(chain)
    hull = np.concatenate(corners)
    return hull.real * spacing[1] + 1j * spacing[0] * hull.imag


def _compute_max_distance(first: NDArray[np.complex128], second: NDArray[np.complex128]) -> float:
    return float(np.abs(first[:, None] - second).max())
