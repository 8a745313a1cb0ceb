"""Computes the inputs of the view classifier, as the lung finder does at run time."""

from typing import NamedTuple

import numpy as np
from lung_training.stages import IMAGE_SIZE, make_grid_view

from fastcxr.anatomy.cascade import load_cascade
from fastcxr.kernels.internal import GEOMETRY_CONFIDENCE, GEOMETRY_OUTLINE, Stage, make_source_image

LUNG_WEIGHTS = "lungs-1"
CLASSIFIER_VIEW = make_grid_view(1.4, 96, 8)


class Examples(NamedTuple):
    """Each image in an even row, followed by its mirror image."""

    inputs: np.ndarray
    lung_confidences: np.ndarray


def compute_examples(images):
    """Return the `Examples` of uint8 `images` of shape (IMAGE_SIZE, IMAGE_SIZE)."""
    cascade = load_cascade(LUNG_WEIGHTS)
    stage = Stage(cascade.mean_outline, CLASSIFIER_VIEW)
    inputs, confidences = [], []
    for start in range(0, len(images), 8):
        group = [copy for image in images[start : start + 8] for copy in (image, image[:, ::-1])]
        geometries = cascade.finder.locate(list(map(make_source_image, group)))
        confidences += geometries[:, GEOMETRY_CONFIDENCE].tolist()
        for image, outline in zip(group, geometries[:, GEOMETRY_OUTLINE], strict=True):
            assert image.shape == (IMAGE_SIZE, IMAGE_SIZE)
            inputs.append(stage.run(image / np.float32(255), outline.reshape(-1, 2))[0].astype(np.float16))
    return Examples(np.array(inputs), np.array(confidences))
