"""Local binary patterns."""

import math
from dataclasses import KW_ONLY
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.registration import register_description
from fastcxr._utils.typing import Floats
from fastcxr._utils.validation import validate_int_pair
from fastcxr.exceptions import ParameterError
from fastcxr.features.base import Feature, IntOrPair
from fastcxr.kernels.internal import NativeFeature, compute_native_feature, make_lbp_feature, prepare_lbp

_MAX_FEATURE_COUNT = 2**22


@register_description(
    "histograms of local binary patterns ({points} points at radius {radius}, on a grid of {grid})",
    references=("lbp",),
)
class LBP(Feature):
    """Histograms of local binary patterns, one for each cell of a grid, each summing to 1.

    Parameters
    ----------
    points, radius, method
        As for `fastcxr.kernels.lbp`.
    grid : int or (rows, columns)
        The number of cells along each axis.
    size, align, read_options, n_jobs
        As for `HOG`, except that with `size=None` the images may differ in size.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        From `transform`. `get_feature_names_out` names the columns.

    Notes
    -----
    Departures from the references: the image is divided into cells, each with its own histogram.

    References
    ----------
    .. [1] Ojala T, Pietikäinen M, Mäenpää T. Multiresolution gray-scale and rotation invariant texture classification
       with local binary patterns. IEEE Trans Pattern Anal Mach Intell 2002;24:971-987.

    Examples
    --------
    >>> import fastcxr
    >>> images = [fastcxr.draw_phantom(patient) for patient in range(4)]
    >>> fastcxr.LBP(grid=8).fit_transform(images).shape
    (4, 640)
    """

    name = "lbp"

    points: int = 8
    radius: float = 1
    _: KW_ONLY
    method: str = "uniform"
    grid: IntOrPair = 8

    def check(self) -> None:
        super().check()
        if self.n_features > _MAX_FEATURE_COUNT:
            raise ParameterError(
                f"LBP would have {self.n_features:,} features, which exceeds the limit of {_MAX_FEATURE_COUNT:,}. Use "
                "method='uniform', or reduce points."
            )

    @cached_property
    def _histogram_shape(self) -> tuple[int, int, int]:
        """The numbers of cell rows, cell columns and LBP codes."""
        grid = validate_int_pair(self.grid, "grid", max_value=min(self.shape or self.min_shape))
        return *grid, prepare_lbp(self.points, self.radius, self.method)[2]

    @property
    def n_features(self) -> int:
        return math.prod(self._histogram_shape)

    def feature_names(self) -> list[str]:
        return [f"lbp_y{y}_x{x}_code{code}" for y, x, code in np.ndindex(self._histogram_shape)]

    @cached_property
    def native_feature(self) -> NativeFeature:
        return make_lbp_feature(self._histogram_shape[:2], self.points, self.radius, self.method)

    def describe(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        return compute_native_feature(self.native_feature, image)

    def locate_contributions(self, image: NDArray[np.float32], weights: Floats, baseline: Floats) -> Floats:
        """Return the contribution of each cell of the grid."""
        contributions: Floats = weights * (self.describe(image) - baseline)
        return np.asarray(contributions.reshape(self._histogram_shape).sum(axis=2))
