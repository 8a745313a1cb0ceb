"""Attribution maps, which show the regions of an image that raise or lower a prediction."""

from fastcxr.workflows.attribution.compute import compute_attribution, occlusion_map
from fastcxr.workflows.attribution.labels import resolve_labels
from fastcxr.workflows.attribution.maps import AttributionMap, AttributionMethod

__all__ = [
    "AttributionMap",
    "AttributionMethod",
    "compute_attribution",
    "occlusion_map",
    "resolve_labels",
]
