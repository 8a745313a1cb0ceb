"""The incremental state of DCV's `partial_fit` and `forget`.

It consists of an orthonormal basis of all samples seen, and the class means and within-class scatter in that basis. New
samples only append rows to the basis. Rotating the basis to the eigenvectors of the scatter would cost more than a
refit, so it is done only to truncate the state to a maximum rank.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcxr import kernels
from fastcxr._utils.typing import Floats
from fastcxr.linalg.scatter import Solution, solve_from_scatter

_BATCH_ROWS = 512
_MAX_KERNEL_ROWS = 24  # up to this row count, the projection kernel is faster than BLAS
_MAX_BLOCKS = 16


@dataclass
class IncrementalState:
    origin: NDArray[Any]  # its dtype is that of the basis
    blocks: list[NDArray[Any]]  # the basis, (rank, features) when stacked
    means: Floats
    counts: NDArray[np.int64]
    scatter: Floats
    lost: float = 0.0  # the scatter trace removed by truncation; the field names are keys in model files

    @classmethod
    def create_empty(cls, origin: NDArray[Any]) -> "IncrementalState":
        return cls(origin, [], np.zeros((0, 0)), np.zeros(0, dtype=np.int64), np.zeros((0, 0)))

    def compute_coordinates(self, X: NDArray[Any]) -> Floats:
        """Return the coordinates of `X - origin` in the basis."""
        return self._project_onto_basis(np.subtract(X, self.origin, dtype=self.origin.dtype))

    def reconstruct_vectors(self, coordinates: Floats) -> NDArray[Any]:
        """Return the feature vectors with these `coordinates`, relative to `origin`."""
        vectors, start = np.zeros((len(coordinates), len(self.origin)), dtype=self.origin.dtype), 0
        for block in self.blocks:
            vectors += coordinates[:, start : start + len(block)].astype(block.dtype) @ block
            start += len(block)
        return vectors

    def update(self, X: NDArray[Any], classes: NDArray[np.intp], sign: int, max_rank: int | None) -> None:
        """Add (`sign=1`) or remove (`sign=-1`) samples. `means` and `counts` must have a row for each of `classes`."""
        for start in range(0, len(X), _BATCH_ROWS):
            rows = slice(start, start + _BATCH_ROWS)
            points = self._extend_basis(X[rows]) if sign > 0 or max_rank else self.compute_coordinates(X[rows])
            for class_index in np.unique(classes[rows]):
                self._update_class(class_index, points[classes[rows] == class_index], sign)
            if max_rank and len(self.scatter) > max_rank + max_rank // 4 + len(self.counts):
                self._truncate_basis(max_rank)

    def solve_directions(self, alpha: float) -> tuple[Solution, NDArray[Any]]:
        """Return the DCV directions and the class means in feature space, from one pass over the basis."""
        total = self.scatter.trace() + self.lost
        directions, n_removed = solve_from_scatter(self.scatter.T.copy(order="F"), self.means, alpha, total)
        means, directions = np.split(self.reconstruct_vectors(np.r_[self.means, directions.T]), [len(self.means)])
        return Solution(directions.T.astype(np.float64), n_removed), means + self.origin

    def _update_class(self, class_index: int, points: Floats, sign: int) -> None:
        old_count, mean = self.counts[class_index], points.mean(axis=0)
        new_count = old_count + sign * len(points)
        mean_shift = (
            np.sqrt(old_count * len(points) / new_count) * (self.means[class_index] - mean) if new_count else 0 * mean
        )
        rows = np.vstack([points - mean, mean_shift])
        self.scatter += (sign * rows.T) @ rows
        self.means[class_index] = (old_count * self.means[class_index] + sign * len(points) * mean) / max(new_count, 1)
        self.counts[class_index] = new_count

    def _project_onto_basis(self, vectors: NDArray[Any]) -> Floats:
        projections = [
            kernels.project(block, vectors).T if len(vectors) <= _MAX_KERNEL_ROWS else vectors @ block.T
            for block in self.blocks
        ]
        return np.hstack([np.zeros((len(vectors), 0)), *projections])

    def _extend_basis(self, X: NDArray[Any]) -> Floats:
        """Extend the basis to span the rows of `X`, and return their coordinates."""
        vectors = np.subtract(X, self.origin, dtype=self.origin.dtype)
        coordinates = self._project_onto_basis(vectors)
        max_squared_norm = float(np.einsum("ij,ij->i", vectors, vectors).max())
        vectors -= self.reconstruct_vectors(coordinates)
        epsilon = np.finfo(vectors.dtype).eps
        new_rows, smallest_eigenvalue = _orthonormalize_rows(
            vectors, min_eigenvalue=max_squared_norm * (100 * epsilon) ** 2
        )
        if (
            smallest_eigenvalue < max_squared_norm / 100
        ):  # cancellation has reduced orthogonality, so orthogonalise again
            new_rows = _orthonormalize_rows(
                new_rows - self.reconstruct_vectors(self._project_onto_basis(new_rows)), min_eigenvalue=0.25
            )[0]
        if len(new_rows):
            self.blocks = [*self.blocks, new_rows]
            if len(self.blocks) > _MAX_BLOCKS:
                self.blocks = [np.concatenate(self.blocks)]
            self.means = np.pad(self.means, ((0, 0), (0, len(new_rows))))
            self.scatter = np.pad(self.scatter, (0, len(new_rows)))
        return np.hstack([coordinates, vectors @ new_rows.T])

    def _truncate_basis(self, rank: int) -> None:
        """Reduce the basis to the span of the `rank` leading eigenvectors of the scatter and the class means."""
        leading = np.linalg.eigh(self.scatter)[1][:, -rank:]
        rotation = np.linalg.qr(np.c_[leading, self.means.T])[0]
        old_trace = self.scatter.trace()
        self.blocks, self.means = [self.reconstruct_vectors(rotation.T)], self.means @ rotation
        self.scatter = rotation.T @ self.scatter @ rotation
        self.lost += float(old_trace - self.scatter.trace())


def _orthonormalize_rows(vectors: NDArray[Any], min_eigenvalue: float) -> tuple[NDArray[Any], float]:
    """Return orthonormal rows that span `vectors`, and the smallest retained eigenvalue of their Gram matrix."""
    vectors_float64 = vectors.astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(vectors_float64 @ vectors_float64.T)
    is_retained = eigenvalues > max(min_eigenvalue, 1e-13 * eigenvalues.max(initial=0))
    rows = (eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained])).T @ vectors_float64
    return rows.astype(vectors.dtype), float(eigenvalues[is_retained].min(initial=np.inf))
