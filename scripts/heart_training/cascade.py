"""Fits the stages that move the outline of the heart and chest walls, and the stage that estimates its confidence."""

import numpy as np
import torch
from lung_training.stages import StageNetwork, compute_stage_inputs, make_grid_view, make_strip_view, train_stages
from torch.nn import functional

from fastcxr.anatomy.cascade import load_cascade
from fastcxr.kernels.internal import OUTLINE_POINT_COUNT, Stage, run_stages
from heart_training.outlines import (
    CURVE_POINT_COUNT,
    compute_mask_dice,
    compute_outline_ratio,
    convert_to_outline,
    fill_heart,
)
from heart_training.samples import LUNG_WEIGHTS

# Each stage's view, the rows in which its first layer reads the features, and the widths of its hidden layers.
STAGE_SPECS = [
    (make_grid_view(1.1, 64, 8), 1, (192, 128)),
    (make_strip_view(0.42), 32, (64,)),
    (make_strip_view(0.24, rows=16), 32, (64,)),
]
CONFIDENCE_VIEW = make_grid_view(1.0, 64, 8)
HEART_WIDTH_GAIN = 1.008  # the 32 points cut the corners of a mask, which makes their extent too small
MAX_WALL_INSET = 0.015  # of a pseudo-labelled chest wall from the lung outline, as a fraction of its width
FRAME_ORIGIN, FRAME_SIZE = (0.05, 0.22), 0.9  # of the heart's frame, in the aligned frame of the lungs
MIDPOINT_RATIO_ERROR, MIDPOINT_DICE = 0.045, 0.8  # each maps to a confidence of 0.5


def fit_initial_outline(samples):
    """Return the mean outline, and the matrix that maps a lung outline to the initial outline.

    The initial heart is the mean heart in the frame of the lungs. The initial chest walls are those of the lungs.
    """
    lung_fit = np.linalg.pinv(np.c_[load_cascade(LUNG_WEIGHTS).mean_outline, np.ones(OUTLINE_POINT_COUNT)])
    frames = lung_fit @ samples.lung_outlines
    aligned_mean = np.median((samples.true_outlines - frames[:, 2:]) @ np.linalg.inv(frames[:, :2]), axis=0)
    # `convert_to_outline` is linear, so its result for each unit vector is a column of its matrix.
    unit_vectors = np.eye(OUTLINE_POINT_COUNT + CURVE_POINT_COUNT)[:OUTLINE_POINT_COUNT]
    matrix = np.stack([convert_to_outline(np.c_[vector, vector])[:, 0] for vector in unit_vectors], axis=1)
    matrix[:CURVE_POINT_COUNT] = np.c_[aligned_mean, np.ones(OUTLINE_POINT_COUNT)][:CURVE_POINT_COUNT] @ lung_fit
    return (aligned_mean - FRAME_ORIGIN) / FRAME_SIZE, matrix


def train_regression_stages(mean_outline, initial_matrix, samples, rng, epochs=6):
    """Return the layers of each of `STAGE_SPECS`."""
    initial_outlines = initial_matrix @ samples.lung_outlines
    arguments = mean_outline, initial_outlines, samples.images, samples.true_outlines, rng, STAGE_SPECS, epochs
    return list(train_stages(*arguments, dtype=torch.float32))


def train_confidence_stage(mean_outline, initial_matrix, stage_layers, samples, obscured_samples):
    """Return the layers of the confidence stage. The stages must not have been fitted on the images of `samples`."""
    stages = [Stage(mean_outline, view, layers) for (view, _, _), layers in zip(STAGE_SPECS, stage_layers, strict=True)]
    feature_stage = Stage(mean_outline, CONFIDENCE_VIEW)
    images = np.concatenate([samples.images, obscured_samples.images])
    initial_outlines = initial_matrix @ np.concatenate([samples.lung_outlines, obscured_samples.lung_outlines])
    outlines = np.array(
        [
            run_stages(stages, feature_stage, image / np.float32(255), outline)[0]
            for image, outline in zip(images, initial_outlines, strict=True)
        ]
    )
    targets = torch.zeros(len(images))
    for index, true_outline in enumerate(samples.true_outlines):
        targets[index] = compute_confidence_target(outlines[index], true_outline, images[index].shape)
    inputs = compute_stage_inputs(feature_stage, images, outlines[:, None])

    def compute_loss(logits, rows):
        return functional.binary_cross_entropy_with_logits(logits[:, 0], targets[rows])

    network = StageNetwork(inputs, 1, (64, 64, 64), torch.float32)
    return network.fit(inputs, compute_loss, epochs=8, learning_rate=3e-3).quantize_layers()


def compute_confidence_target(outline, true_outline, shape):
    ratio_error = abs(compute_outline_ratio(outline) - compute_outline_ratio(true_outline))
    dice = compute_mask_dice(fill_heart(outline, shape), fill_heart(true_outline, shape))
    log_odds = min((MIDPOINT_RATIO_ERROR - ratio_error) / 0.008, (dice - MIDPOINT_DICE) / 0.02)
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


def correct_walls(samples, initial_matrix):
    """Return pseudo-labelled `samples` with the lung finder's chest wall wherever the teacher's lies further inside.

    The teacher outlines only aerated lung, so an effusion narrows its thorax.
    """
    true_outlines, initial_outlines = samples.true_outlines.copy(), initial_matrix @ samples.lung_outlines
    max_insets = MAX_WALL_INSET * np.ptp(samples.lung_outlines[..., 0], axis=1)
    for points, sign in zip(np.split(np.arange(CURVE_POINT_COUNT, OUTLINE_POINT_COUNT), 2), (-1, 1), strict=True):
        true_x, lung_x = ((sign * outlines[:, points, 0]).max(axis=1) for outlines in (true_outlines, initial_outlines))
        indices = np.ix_(lung_x - true_x > max_insets, points)
        true_outlines[indices] = initial_outlines[indices]
    return samples._replace(true_outlines=true_outlines)


def widen_hearts(samples):
    """Return `samples` with each heart widened by `HEART_WIDTH_GAIN`."""
    true_outlines = samples.true_outlines.copy()
    heart_x = true_outlines[:, :CURVE_POINT_COUNT, 0]
    heart_x += (HEART_WIDTH_GAIN - 1) * (heart_x - heart_x.mean(axis=1, keepdims=True))
    return samples._replace(true_outlines=true_outlines)
