"""An image with ITK's physical geometry, and its cropping and resampling."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fastcxr.exceptions import ImageError
from fastcxr.kernels.internal import Box, Interpolator, interpolate_grid

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_MAX_ROTATION = 1e-4  # radians between two grids that count as parallel


@dataclass(frozen=True, eq=False)
class Grid:
    """Maps pixel indices to millimetres. As in ITK, indices and coordinates are in the order (x, y) or (x, y, z)."""

    spacing: NDArray[np.float64]
    origin: NDArray[np.float64]
    direction: NDArray[np.float64]  # a column per axis
    slice_axis: int | None = None  # the axis of length 1 in the NumPy array of a volume; None if there are two axes

    @classmethod
    def from_spacing(cls, spacing: ArrayLike, slice_axis: int | None = None) -> Self:
        spacing = np.array(spacing, float)
        return cls(spacing, np.zeros(len(spacing)), np.eye(len(spacing)), slice_axis)

    @property
    def dimensions(self) -> int:
        return len(self.spacing)

    @property
    def plane_axes(self) -> list[int]:
        """The indices of the coordinates that run along the slice's (rows, columns)."""
        return [self.dimensions - 1 - axis for axis in range(self.dimensions) if axis != self.slice_axis]

    @property
    def plane_spacing(self) -> tuple[float, float]:
        height, width = self.spacing[self.plane_axes].tolist()
        return height, width

    def expand_index(self, plane_values: ArrayLike, slice_value: int = 0) -> NDArray[Any]:
        """Return the (row, column) `plane_values` in ITK's order, with `slice_value` for the third axis."""
        values = np.full(self.dimensions, slice_value, np.asarray(plane_values).dtype)
        values[self.plane_axes] = plane_values
        return values

    def to_points(self, indices: NDArray[Any]) -> NDArray[np.float64]:
        # Not a matrix product, whose fused arithmetic would break ties between two nearest pixels unlike ITK.
        return np.asarray((self.direction * self.spacing * indices[..., None, :]).sum(axis=-1) + self.origin)

    def to_indices(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        inverse = np.linalg.inv(self.direction * self.spacing)
        return np.asarray((inverse * (points - self.origin)[..., None, :]).sum(axis=-1))

    def is_close(self, other: Grid, tolerance: float) -> bool:
        """Apply ITK's test of whether two grids occupy the same space."""
        offsets = np.concatenate([self.spacing - other.spacing, self.origin - other.origin]) / self.spacing[0]
        return bool(max(np.abs(offsets).max(), np.abs(self.direction - other.direction).max()) <= tolerance)

    def is_default(self) -> bool:
        return self.is_close(Grid.from_spacing(np.ones(self.dimensions)), 0)

    def remove_placeholder_direction(self) -> Grid:
        """Return this grid with the identity direction if it has that of NIfTI's placeholder affine, `np.eye(4)`."""
        if self.origin.any() or not np.array_equal(self.direction, np.diag([-1, -1, 1][: self.dimensions])):
            return self
        return replace(self, direction=np.eye(self.dimensions))

    def with_slice_axis(self, slice_axis: int | None) -> Grid:
        """Return the grid of the same pixels with another `slice_axis`. Only a 2-D grid keeps its position."""
        if slice_axis == self.slice_axis:
            return self
        grid = Grid.from_spacing(np.ones(2 if slice_axis is None else 3), slice_axis)
        axes = grid.plane_axes[::-1]
        grid.spacing[axes] = self.plane_spacing[::-1]
        if self.slice_axis is None:
            grid.origin[axes], grid.direction[np.ix_(axes, axes)] = self.origin, self.direction
        return grid


@dataclass(frozen=True, eq=False)
class GridImage:
    """A slice of intensities, labels or booleans, and its grid."""

    values: NDArray[Any]  # (rows, columns)
    grid: Grid
    has_grid: bool = True  # False if the source cannot declare a physical geometry, as for an array or a PNG file

    @property
    def size(self) -> NDArray[np.intp]:
        return self.grid.expand_index(self.values.shape, 1)

    def crop(self, box: Box) -> GridImage:
        origin = self.grid.to_points(self.grid.expand_index([span.start for span in box]))
        return GridImage(self.values[box], replace(self.grid, origin=origin))

    def resample(self, grid: Grid, shape: tuple[int, ...], interpolator: Interpolator) -> GridImage:
        """Return this image on a `grid` of `shape`, whose axes must be parallel or opposite to its own."""
        rotation = np.linalg.solve(self.grid.direction, grid.direction)
        if (
            grid.slice_axis != self.grid.slice_axis
            or np.abs(np.abs(rotation) - np.eye(len(rotation))).max() > _MAX_ROTATION
        ):
            raise ImageError("The mask is rotated against the image. Export it with the geometry of the image.")
        positions = []
        for axis, length in zip(grid.plane_axes, shape, strict=True):
            steps = np.arange(length + 1)
            indices = self.grid.to_indices(grid.to_points(np.outer(steps, np.eye(grid.dimensions)[axis])))[:, axis]
            if axis == 0:  # ITK interpolates between the ends of each scan line
                indices = indices[0] + steps / length * (indices[-1] - indices[0])
            positions.append(indices[:-1])
        y, x = positions
        return GridImage(interpolate_grid(self.values, y, x, interpolator, grid.dimensions == 3), grid)
