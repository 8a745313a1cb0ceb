"""The protocols by which an extractor declares where in the image its columns come from, for attribution maps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr._utils.typing import Floats


@runtime_checkable
class LocatedColumns(Protocol):
    """An extractor whose columns each describe a region of the prepared image."""

    def locate_contributions(self, image: NDArray[np.float32], weights: Floats, baseline: Floats) -> Floats:
        """Return the terms of `weights @ (features - baseline)`, summed on a grid of equal cells that covers `image`.

        `weights` and `baseline` have one value per column. Columns without a location are omitted from the sum.
        """


@runtime_checkable
class PooledFeatureMap(Protocol):
    """An extractor whose columns are the spatial means of the channels of a feature map."""

    def compute_feature_map(self, image: NDArray[np.float32], /) -> NDArray[np.float32]:
        """Return the feature map, of shape (channels, rows, columns), whose cells cover the prepared `image`."""


def is_locatable(extractor: object) -> bool:
    """Return whether `extractor` follows either protocol. A subclass that redefines the columns does not inherit it."""
    for extractor_type in type(extractor).__mro__:
        if {"locate_contributions", "compute_feature_map"} & vars(extractor_type).keys():
            return True
        if "feature_names" in vars(extractor_type):
            return False
    return False


def compute_contribution_grid(
    extractor: object, image: NDArray[np.float32], weights: Floats, baseline: Floats
) -> Floats:
    """Return the grid that `LocatedColumns.locate_contributions` specifies, for any locatable `extractor`.

    The grid of a feature map omits its spatial median, which has no location.
    """
    if isinstance(extractor, LocatedColumns):
        return np.asarray(extractor.locate_contributions(image, weights, baseline), dtype=np.float64)
    assert isinstance(extractor, PooledFeatureMap)
    scores = np.tensordot(weights, extractor.compute_feature_map(image), axes=1)
    # `baseline` is pooled, so subtracting it would offset all cells equally, including those of the background.
    return np.asarray((scores - np.median(scores)) / scores.size)


def split_cells(cells: Floats, factors: tuple[int, int]) -> Floats:
    """Divide each of `cells` equally among a block of shape `factors`, which preserves the sum."""
    row_factor, column_factor = factors
    return cells.repeat(row_factor, axis=0).repeat(column_factor, axis=1) / (row_factor * column_factor)
