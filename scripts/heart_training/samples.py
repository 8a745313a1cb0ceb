"""Selects pseudo-labels, and draws augmented training samples with the outlines that the lung finder gives them."""

from typing import NamedTuple

import cv2
import numpy as np
from lung_training.augmentation import augment_image, make_smooth_noise, pad_or_crop
from lung_training.stages import IMAGE_SIZE
from lung_training.training_images import TrainingImage

from fastcxr.anatomy.cascade import load_cascade
from fastcxr.anatomy.finder import CONFIDENCE_THRESHOLD, fill_polygons
from fastcxr.kernels.internal import GEOMETRY_CONFIDENCE, GEOMETRY_OUTLINE, make_source_image
from heart_training.outlines import MIRRORED_ORDER, compute_outline_ratio, convert_to_outline

LUNG_WEIGHTS = "lungs-1"
MIN_VIEW_DICE, MAX_VIEW_RATIO_DIFFERENCE = 0.94, 0.025
MIRROR_PROBABILITY = 0.04  # a mirrored image is flipped back before it is measured, unless the view check misses it
GROUP_SIZE = 16


class PseudoLabel(NamedTuple):
    image: TrainingImage  # with the teacher's annotation as its outline
    view_dice: float
    view_ratio_difference: float

    @property
    def is_consistent(self):
        return self.view_dice > MIN_VIEW_DICE and self.view_ratio_difference < MAX_VIEW_RATIO_DIFFERENCE


class Samples(NamedTuple):
    images: np.ndarray  # uint8, of shape (samples, IMAGE_SIZE, IMAGE_SIZE)
    true_outlines: np.ndarray  # (samples, 64, 2)
    lung_outlines: np.ndarray  # (samples, 64, 2), from the lung finder


def compute_ratio_weights(images):
    """Return sampling weights with a mean of 1 that favour rare ratios, which regression would shrink to the mean."""
    ratios = np.array([compute_outline_ratio(convert_to_outline(image.outline)) for image in images])
    weights = 1 + np.minimum(np.abs(ratios - ratios.mean()) / ratios.std(), 2.5) ** 2 / 2
    return weights / weights.mean()


def draw_samples(images, weights, count, rng):
    """Augment `count` of `images`, drawn in proportion to `weights`. Exclude those with a low lung confidence."""
    finder, samples = load_cascade(LUNG_WEIGHTS).finder, []
    for indices in rng.choice(len(images), (count // GROUP_SIZE, GROUP_SIZE), p=weights / weights.sum()):
        group = [augment_sample(images[index], rng) for index in indices]
        geometries = finder.locate([make_source_image(pixels) for pixels, _ in group])
        samples += [
            (pixels, outline, geometry[GEOMETRY_OUTLINE].reshape(-1, 2))
            for (pixels, outline), geometry in zip(group, geometries, strict=True)
            if geometry[GEOMETRY_CONFIDENCE] >= CONFIDENCE_THRESHOLD
        ]
    return Samples(*map(np.array, zip(*samples, strict=True)))


def augment_sample(image, rng):
    image = pad_or_crop(image, rng) if rng.random() < 0.1 else image
    pixels, annotation = augment_image(image, IMAGE_SIZE, rng, MIRRORED_ORDER, MIRROR_PROBABILITY)
    return (255 * pixels + 0.5).astype(np.uint8), convert_to_outline(annotation)


def obscure_heart_border(image, rng):
    """Return `image` with an opacity like a massive effusion, which hides all of one heart border or both."""
    pixels, (*lungs, heart) = image.pixels.astype(np.float32), image.outline.reshape(3, -1, 2)
    opaque_lungs = [lungs[:1], lungs[1:], lungs[1:], lungs][rng.integers(4)]
    kernel_size = max(3, round(np.ptp(heart[:, 0]) / 8))
    region = cv2.dilate(fill_polygons(opaque_lungs, pixels.shape).clip(0, 1), np.ones((kernel_size, kernel_size)))
    region[: max(0, round(heart[:, 1].min() + rng.uniform(-0.8, 0.1) * np.ptp(heart[:, 1])))] = 0
    alpha = cv2.GaussianBlur(region.astype(np.float32), (0, 0), kernel_size / 4) * rng.uniform(0.93, 1)
    intensity = np.median(pixels[fill_polygons([heart], pixels.shape) > 0])
    noise = make_smooth_noise(max(pixels.shape), 6, rng)[: pixels.shape[0], : pixels.shape[1]]
    obscured = pixels + alpha * (intensity * (1 + 0.025 * noise) - pixels)
    return image._replace(pixels=obscured.clip(0, 255).astype(np.uint8))
