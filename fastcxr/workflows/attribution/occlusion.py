"""Attributes a prediction by blurring one patch of the image at a time."""

from itertools import product

import numpy as np
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from fastcxr import kernels
from fastcxr.exceptions import ImageError
from fastcxr.features.filters import apply_gaussian_blur
from fastcxr.features.preprocessing import LazySequence, PreparedImage, make_read_only_view
from fastcxr.tasks.selection import get_model_task
from fastcxr.workflows.attribution.explained_image import ExplainedImage
from fastcxr.workflows.attribution.maps import AttributionMap

_PATCHES_PER_SIDE = 11  # adjacent patches overlap by half


def compute_occlusion_map(model: Pipeline, image: ExplainedImage, label: object) -> AttributionMap:
    """Return the decrease in the log-odds of `label` when each patch of `image` is blurred."""
    loaded = image.loaded
    blurred = {view: apply_gaussian_blur(pixels, max(pixels.shape) / 25) for view, pixels in loaded.prepared.items()}
    row_weights, column_weights = (_compute_patch_weights(side) for side in image.view_shape)

    def occlude_patch(patch: tuple[NDArray[np.float32], NDArray[np.float32]]) -> PreparedImage:
        """Return the image with `patch` blurred. The patch is in image coordinates, and is resampled to each view."""
        weights = {view: loaded.resample_to_view(np.outer(*patch), view) for view in loaded.prepared}
        return loaded._replace(
            prepared={
                view: make_read_only_view(pixels + weights[view] * (blurred[view] - pixels))
                for view, pixels in loaded.prepared.items()
            }
        )

    patches = [(0 * row_weights[0], column_weights[0]), *product(row_weights, column_weights)]  # the first is empty
    X, records, _ = image.batch_extractor.extract_batch(
        LazySequence(occlude_patch, patches), model[0].get_runtime_parameter("n_jobs")
    )
    if error_message := max(image_record.error for image_record in records):
        raise ImageError(f"{image.name}: {error_message}")
    label, scores, prediction = get_model_task(model).compute_label_scores(model[1:], image.pack_samples(X), label)
    decreases = (scores[0] - scores[1:]).reshape(_PATCHES_PER_SIDE, _PATCHES_PER_SIDE)
    return AttributionMap(image.resize_to_map(), kernels.resize(decreases, image.map_shape), label, prediction)


def _compute_patch_weights(side: int) -> NDArray[np.float32]:
    """Return the tapered weight of each patch at each of `side` pixels, with shape (patches, side)."""
    distance = np.abs((np.arange(side) + 0.5) / side * _PATCHES_PER_SIDE - np.arange(_PATCHES_PER_SIDE)[:, None] - 0.5)
    return np.clip(2.5 - 2.5 * distance, 0, 1).astype(np.float32)
