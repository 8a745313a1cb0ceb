"""Attributes a prediction by the weights of the head and the locations of the feature columns."""

from itertools import pairwise

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.typing import Floats
from fastcxr.base import get_steps
from fastcxr.features.contributions import PooledFeatureMap, compute_contribution_grid, is_locatable
from fastcxr.models.calibrator import Calibrator
from fastcxr.models.linearization import find_sensitive_subspace, linearize_score
from fastcxr.models.multilabel import CalibratedFindings
from fastcxr.preprocessing.combat import ComBat
from fastcxr.tasks.selection import get_model_task
from fastcxr.workflows.attribution.explained_image import ExplainedImage
from fastcxr.workflows.attribution.geometry import resample_contributions
from fastcxr.workflows.attribution.maps import AttributionMap, AttributionMethod


def get_training_mean(model: Pipeline) -> Floats | None:
    """Return the mean features of the training images, if the calibrator or the first learned step stores them."""
    first_step = model[1]
    mean = first_step.feature_mean_ if isinstance(first_step, Calibrator) else None
    if mean is None:
        mean = getattr(get_steps(model[1:])[0], "mean_", None)
    return None if mean is None else np.asarray(mean, dtype=np.float64)


def compute_contribution_map(model: Pipeline, image: ExplainedImage, label: object) -> AttributionMap | None:
    """Return each pixel's contribution to the log-odds of `label`, or None if `model` has no usable linear form."""
    extractors, baseline = model[0].get_extractors(), get_training_mean(model)
    if baseline is None or not any(map(is_locatable, extractors)):
        return None
    task, head, features = get_model_task(model), model[1:], image.features.astype(np.float64)
    label, _, prediction = task.compute_label_scores(head, image.pack_samples(image.features[None]), label)
    steps = _get_label_steps(head, label)

    def compute_scores(matrix: Floats) -> Floats:
        return task.compute_label_scores(head, image.pack_samples(matrix), label)[1]

    gains = np.ones(len(features))
    if isinstance(harmoniser := steps[0], ComBat):
        # The baseline becomes the row that is harmonised to the mean at the site of this image.
        offsets, ones = harmoniser.transform(image.pack_samples(np.stack([0 * gains, gains])))
        steps, gains = steps[1:], ones - offsets
        baseline = (baseline - offsets) / np.where(gains == 0, 1, gains)
    subspace = find_sensitive_subspace(steps, gains)
    weights = None if subspace is None else linearize_score(compute_scores, features, baseline, subspace)
    if subspace is None or weights is None:
        return None

    contributions = np.zeros(image.map_shape)
    for extractor, (start, stop) in zip(extractors, pairwise(image.batch_extractor.bounds), strict=True):
        if is_locatable(extractor):
            pixels = image.loaded.prepared[extractor.view]
            grid = compute_contribution_grid(extractor, pixels, weights[start:stop], baseline[start:stop])
            contributions += resample_contributions(grid, image.loaded, extractor.view, image.map_shape)

    method = AttributionMethod.WEIGHTS if subspace.is_linear else AttributionMethod.LINEARIZATION
    if subspace.is_linear and all(isinstance(extractor, PooledFeatureMap) for extractor in extractors):
        method = AttributionMethod.FEATURE_MAP
    remainder = float(weights @ (features - baseline) - contributions.sum())
    attribution = AttributionMap(image.resize_to_map(), contributions.astype(np.float32), label, prediction)
    return attribution.set_method(method, remainder)


def _get_label_steps(head: Pipeline, label: object) -> list[object]:
    """Return the fitted steps of `head` that compute the score of `label`, without the calibration."""
    *transformers, last_step = (step for _, step in head.steps if step not in (None, "passthrough"))
    if isinstance(last_step, CalibratedFindings):
        last_step = last_step.members_[list(last_step.classes_).index(label)]
    return [*transformers, *get_steps(last_step)]
