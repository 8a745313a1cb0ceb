"""The "diagnostics_" entries that pyradiomics puts before its features. Scripts often skip them by count."""

from __future__ import annotations

import hashlib
import platform
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr import __version__
from fastcxr.features.pyradiomics.grid import GridImage
from fastcxr.kernels.internal import count_components, find_bounding_box

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr.features.pyradiomics.parameters import Document
    from fastcxr.features.pyradiomics.preprocessing import PreparedRegion


def compute_diagnostics(
    document: Document,
    image: GridImage,
    labels: GridImage,
    mask: GridImage,
    region: PreparedRegion,
    is_resegmented: bool,
) -> dict[str, object]:
    """Return the entries for the `image` and the `labels` that were read, their boolean `mask`, and `region`."""
    sections: dict[str, dict[str, object]] = {
        "Versions": {
            "PyRadiomics": f"fastcxr {__version__}",
            "Numpy": np.__version__,
            "SimpleITK": _get_loaded_version("SimpleITK"),
            "PyWavelet": _get_loaded_version("pywt"),
            "Python": platform.python_version(),
        },
        "Configuration": {
            "Settings": document["setting"],
            "EnabledImageTypes": dict(document["imageType"]),
        },
        "Image-original": {
            "Hash": _compute_hash(image.values),
            "Dimensionality": f"{image.grid.dimensions}D",
            **_summarize_image(image),
        },
        "Mask-original": {"Hash": _compute_hash(labels.values.astype(np.uint32)), **_summarize_mask(mask)},
    }
    if region.mask_stage == "interpolated":
        sections["Image-interpolated"] = _summarize_image(region.image)
    stages = {region.mask_stage: region.label_mask, is_resegmented and "resegmented": region.intensity_mask}
    for stage, inside in stages.items():
        if stage:
            mask_summary = _summarize_mask(GridImage(inside, region.image.grid))
            sections[f"Mask-{stage}"] = mask_summary | _summarize_values(region.image.values[inside])
    return {f"diagnostics_{name}_{key}": value for name, entries in sections.items() for key, value in entries.items()}


def _get_loaded_version(module_name: str) -> str:
    return str(getattr(sys.modules.get(module_name), "__version__", "not used"))


def _compute_hash(values: NDArray[Any]) -> str:
    little_endian = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    return hashlib.sha1(little_endian.data, usedforsecurity=False).hexdigest()


def _summarize_grid(image: GridImage) -> dict[str, object]:
    return {"Spacing": tuple(image.grid.spacing.tolist()), "Size": tuple(image.size.tolist())}


def _summarize_values(values: NDArray[Any]) -> dict[str, object]:
    return {
        "Mean": values.mean(dtype=np.float64),
        "Minimum": np.float64(values.min()),
        "Maximum": np.float64(values.max()),
    }


def _summarize_image(image: GridImage) -> dict[str, object]:
    return _summarize_grid(image) | _summarize_values(image.values)


def _summarize_mask(mask: GridImage) -> dict[str, object]:
    grid, box = mask.grid, find_bounding_box(mask.values)
    inside, start = mask.values[box], [span.start for span in box]
    counts = [inside.view(np.uint8).sum(axis, np.uint32) for axis in (1, 0)]
    offsets = [np.average(np.arange(len(weights)), weights=weights) for weights in counts]
    centre = grid.expand_index(np.add(start, offsets))
    return _summarize_grid(mask) | {
        "BoundingBox": (*grid.expand_index(start).tolist(), *grid.expand_index(inside.shape, 1).tolist()),
        "VoxelNum": int(counts[0].sum()),
        "VolumeNum": count_components(inside),
        "CenterOfMassIndex": tuple(centre.tolist()),
        "CenterOfMass": tuple(grid.to_points(centre).tolist()),
    }
