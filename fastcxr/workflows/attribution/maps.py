"""The result type of every attribution method."""

from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.summary import Summary, SummaryRepr
from fastcxr.features.probes import get_centre_slices

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class AttributionMethod(Enum):
    """How an attribution map was computed. The value is its name in captions."""

    FEATURE_MAP = "network feature map"
    WEIGHTS = "linear weights"
    LINEARIZATION = "linearised model"
    OCCLUSION = "occlusion"


class _AttributionFields(NamedTuple):
    image: NDArray[np.float32]
    map: NDArray[np.float32]
    label: object
    probability: float


class AttributionMap(SummaryRepr, _AttributionFields):
    """The named tuple `(image, map, label, probability)`. Positive values of `map` support `label`.

    Values are log-odds. For a regression model they are in units of the score, and `probability` is that score.

    Attributes
    ----------
    method : AttributionMethod
        With OCCLUSION, `map` is the decrease when the area around each pixel is blurred. With any other method, it is
        each pixel's contribution to the difference from the mean training image.
    remainder : float
        The part of that difference that has no location in the image, or NaN with OCCLUSION. It includes the spatial
        median of a network's feature map.
    """

    # These are not fields, because programs unpack the tuple into four names.
    method = AttributionMethod.OCCLUSION
    remainder = np.nan

    def _build_summary(self) -> Summary:
        fields = {
            "Label": str(self.label),
            "Probability or score": f"{self.probability:.3g}",
            "Method": self.method.value,
            "Shape": str(self.map.shape),
        }
        return Summary("Attribution map", fields)

    def plot(self) -> "Figure":
        """Plot the image beside its map, in which red supports `label` and blue opposes it.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from fastcxr._utils.plotting import create_panels, truncate_label

        limit = float(np.abs(self.map).max()) or 1
        with create_panels(2, size=(3.6, 3.6)) as (figure, all_axes):
            for axes in all_axes:
                axes.imshow(self.image, cmap="gray")
                axes.set_axis_off()
            opacity = 0.8 * np.sqrt(np.abs(self.map) / limit)
            overlay = all_axes[1].imshow(self.map, cmap="RdBu_r", vmin=-limit, vmax=limit, alpha=opacity)
            figure.colorbar(overlay, ax=all_axes[1], shrink=0.8)
            figure.suptitle(f"{truncate_label(self.label)}: {self.probability:.3g} ({self.method.value})")
        return figure

    def set_method(self, method: AttributionMethod, remainder: float) -> Self:
        """Set `method` and `remainder`, and return this map."""
        self.method, self.remainder = method, remainder
        return self

    def _replace(self, **fields: Any) -> Self:
        return super()._replace(**fields).set_method(self.method, self.remainder)

    @property
    def border_fraction(self) -> float:
        """The fraction of positive attribution in the outer 44 % of the area, outside the central 75 % of each side."""
        positive_map = np.maximum(self.map, 0)
        return (
            float(1 - positive_map[get_centre_slices(positive_map.shape)].sum() / positive_map.sum())
            if positive_map.any()
            else np.nan
        )
