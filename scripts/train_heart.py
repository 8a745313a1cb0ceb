"""Trains the heart finder's weights. Requires the extras `deep` and `test`; docs/heart.md describes the data.

python scripts/train_heart.py HEART NIH LUNGS WEIGHTS.npz
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
from heart_training import cascade
from heart_training.samples import PseudoLabel, Samples, compute_ratio_weights, draw_samples, obscure_heart_border
from heart_training.teacher import create_teacher, predict_annotation, train_teacher
from heart_training.training_images import load_annotated_images, load_unlabelled_images
from lung_training.stages import get_named_arrays
from lung_training.training_images import TrainingImage

from fastcxr import draw_phantom

NIH_IMAGE_COUNT, LUNGS_IMAGE_COUNT, PHANTOM_COUNT = 2900, 400, 60
ANNOTATED_SAMPLE_COUNT, PSEUDO_LABELLED_SAMPLE_COUNT = 9600, 24_000
CONFIDENCE_SAMPLE_COUNT, OBSCURED_SAMPLE_COUNT = 5600, 1120


def compute_pseudo_labels(annotated_images, nih_directory, lungs_directory):
    """Train the teacher on `annotated_images`, and return its labels for images of other hospitals and for phantoms."""
    network = train_teacher(create_teacher(), annotated_images, np.random.default_rng(0))
    rng = np.random.default_rng(1)
    images = load_unlabelled_images(nih_directory, NIH_IMAGE_COUNT, rng)
    images += load_unlabelled_images(lungs_directory, LUNGS_IMAGE_COUNT, rng)
    for index in range(PHANTOM_COUNT):
        images.append(TrainingImage(draw_phantom(10**6 + index, index, rng.random(), 256), None, True, index % 5 == 0))
    predictions = ((image, *predict_annotation(network, image.pixels)) for image in images)
    return [
        PseudoLabel(image._replace(outline=annotation), *agreement)
        for image, annotation, *agreement in predictions
        if annotation is not None
    ]


def draw_training_samples(annotated_images, pseudo_labels, rng):
    """Return the annotated and the pseudo-labelled samples, then the plain and obscured ones for the confidence."""
    consistent = [label.image for label in pseudo_labels if label.is_consistent and not label.image.is_validation]
    held_out = [label.image for label in pseudo_labels if label.image.is_validation]
    obscured = [obscure_heart_border(image, rng) for image in held_out + consistent[::4]]
    return (
        draw_samples(annotated_images, compute_ratio_weights(annotated_images), ANNOTATED_SAMPLE_COUNT, rng),
        draw_samples(consistent, compute_ratio_weights(consistent), PSEUDO_LABELLED_SAMPLE_COUNT, rng),
        draw_samples(held_out, np.ones(len(held_out)), CONFIDENCE_SAMPLE_COUNT, rng),
        draw_samples(obscured, np.ones(len(obscured)), OBSCURED_SAMPLE_COUNT, rng),
    )


def train_cascade(annotated_samples, pseudo_labelled_samples, confidence_samples, obscured_samples, rng):
    """Return the arrays of a weights file."""
    mean, initial_matrix = cascade.fit_initial_outline(pseudo_labelled_samples)
    corrected_samples = cascade.correct_walls(pseudo_labelled_samples, initial_matrix)
    samples = Samples(*map(np.concatenate, zip(annotated_samples, corrected_samples, strict=True)))
    layers = cascade.train_regression_stages(mean, initial_matrix, cascade.widen_hearts(samples), rng)
    confidence_layers = cascade.train_confidence_stage(
        mean, initial_matrix, layers, confidence_samples, obscured_samples
    )
    views = [*(view for view, _, _ in cascade.STAGE_SPECS), cascade.CONFIDENCE_VIEW]
    arrays = {"mean": mean, "initial": initial_matrix, "views": views}
    for stage_index, stage_layers in enumerate([*layers, confidence_layers]):
        arrays |= get_named_arrays(stage_index, stage_layers)
    return arrays


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("heart", type=Path, help="the directory of the images with heart masks")
    parser.add_argument("nih", type=Path, help="the directory of NIH's images")
    parser.add_argument("lungs", type=Path, help="the directory of the lung finder's images, mostly of children")
    parser.add_argument("weights", type=Path, help="the file to write")
    arguments = parser.parse_args()
    if arguments.weights.exists():
        parser.error(f"{arguments.weights} exists, and saved models rely on it. Give new weights a new name.")
    cv2.setNumThreads(1)
    torch.set_num_threads(1)  # for a deterministic summation order
    # The validation images were used only to select hyperparameters.
    images = [image for image in load_annotated_images(arguments.heart) if not image.is_validation]
    rng = np.random.default_rng(2)
    pseudo_labels = compute_pseudo_labels(images, arguments.nih, arguments.lungs)
    np.savez_compressed(arguments.weights, **train_cascade(*draw_training_samples(images, pseudo_labels, rng), rng))


if __name__ == "__main__":
    main()
