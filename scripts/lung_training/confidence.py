"""Fits the confidence stage, which predicts whether an image is an upright chest and the outline fits it."""

import cv2
import numpy as np
import torch
from torch.nn import functional

from fastcxr import draw_phantom
from fastcxr.anatomy.finder import fill_polygons
from fastcxr.kernels import resize
from fastcxr.kernels.internal import Stage, run_stages
from lung_training.augmentation import make_smooth_noise, stretch_contrast
from lung_training.outlines import compute_dice
from lung_training.stages import IMAGE_SIZE, StageNetwork, compute_stage_inputs, make_grid_view

CONFIDENCE_VIEW = make_grid_view(1.25, 64, 8)
MIDPOINT_DICE = 0.78  # the Dice coefficient that maps to a confidence of 0.5


def make_mask_image(image, outline, rng):
    mask = fill_polygons(outline.reshape(2, -1, 2), IMAGE_SIZE)
    mask = stretch_contrast(mask if rng.random() < 0.4 else mask.clip(0, 1))
    mask = cv2.GaussianBlur(mask, (5, 5), rng.uniform(0.2, 1))
    return mask if rng.random() < 0.6 else 1 - mask


def make_noise_image(image, outline, rng):
    grid_sizes = np.geomspace(2, IMAGE_SIZE, 200).round().astype(int)
    field = sum(
        make_smooth_noise(IMAGE_SIZE, grid_size, rng) / grid_size ** rng.random()
        for grid_size in rng.choice(grid_sizes, 3)
    )
    return (field > 0).astype(np.float32) if rng.random() < 0.2 else field


def draw_random_shapes(image, outline, rng):
    canvas = np.full((IMAGE_SIZE, IMAGE_SIZE), rng.integers(256), np.uint8)
    for x, y, a, b, intensity in rng.integers(0, IMAGE_SIZE, (rng.integers(0, 12), 5)).tolist():
        if rng.random() < 0.5:
            cv2.rectangle(canvas, (x, y), (a, b), intensity, int(rng.choice([-1, 1, 3])))
        else:
            cv2.ellipse(canvas, (x, y), (a // 2, b // 2), rng.uniform(0, 180), 0, 360, intensity, -1)
    return canvas


def crop_detail(image, outline, rng):
    """Return a random crop that is too small to contain both lungs."""
    rows, columns = rng.integers(IMAGE_SIZE // 6, IMAGE_SIZE * 2 // 5), rng.integers(IMAGE_SIZE // 6, IMAGE_SIZE // 2)
    top, left = rng.integers(IMAGE_SIZE - rows), rng.integers(IMAGE_SIZE - columns)
    return image[top : top + rows, left : left + columns]


NEGATIVE_TRANSFORMS = [
    lambda image, outline, rng: 1 - image,
    lambda image, outline, rng: 1 - image,
    lambda image, outline, rng: image[::-1, :: rng.choice([-1, 1])],
    lambda image, outline, rng: image[::-1, :: rng.choice([-1, 1])],
    lambda image, outline, rng: image.T[:: rng.choice([-1, 1]), :: rng.choice([-1, 1])],
    lambda image, outline, rng: image.T[:: rng.choice([-1, 1]), :: rng.choice([-1, 1])],
    lambda image, outline, rng: np.rot90(1 - image, rng.integers(1, 4)),
    make_mask_image,
    make_mask_image,
    lambda image, outline, rng: image > np.quantile(image, rng.uniform(0.2, 0.7)),
    make_noise_image,
    draw_random_shapes,
    crop_detail,
]


def train_confidence_stage(mean_outline, initial_outline, stages, images, true_outlines, rng):
    """Return the layers of the confidence stage. `images` must differ from those that `stages` were fitted on."""
    feature_stage, examples = Stage(mean_outline, CONFIDENCE_VIEW), []

    def add_example(image, outline=None, target=0.0):
        resized = resize(image, IMAGE_SIZE, stretch=True, n_threads=1)
        predicted_outline, _ = run_stages(stages, feature_stage, resized, initial_outline)
        if outline is not None:
            overlap = compute_dice(predicted_outline, fill_polygons(outline.reshape(2, -1, 2), IMAGE_SIZE))
            target = 1 / (1 + np.exp((MIDPOINT_DICE - overlap) / 0.035))
        examples.append((np.rint(255 * resized).astype(np.uint8), predicted_outline, target))

    for index, (image, outline) in enumerate(zip(images, true_outlines, strict=True)):
        add_example(image, outline)
        add_example(NEGATIVE_TRANSFORMS[index % len(NEGATIVE_TRANSFORMS)](image / np.float32(255), outline, rng))
    for index in range(len(images) // 40):
        phantom = draw_phantom(10**6 + index, index, rng.uniform(-0.5, 1.2), int(rng.integers(100, 260)))
        add_example(phantom, target=0.99)
        add_example(NEGATIVE_TRANSFORMS[index % 7](phantom / np.float32(255), None, rng))
    example_images, outlines, targets = zip(*examples, strict=True)
    inputs, targets = (
        compute_stage_inputs(feature_stage, example_images, np.array(outlines)[:, None]),
        torch.tensor(targets).float(),
    )

    def compute_loss(logits, rows):
        return functional.binary_cross_entropy_with_logits(logits[:, 0], targets[rows])

    return (
        StageNetwork(inputs, 1, (128, 64, 64))
        .fit(inputs, compute_loss, epochs=12, learning_rate=3e-3)
        .quantize_layers()
    )
