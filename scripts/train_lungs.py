"""Trains the lung finder's weights. Requires the extras `deep` and `test`; docs/lung-finder.md describes the data.

python scripts/train_lungs.py DATA WEIGHTS.npz
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
from lung_training import confidence, stages
from lung_training.outlines import compute_mean_outline
from lung_training.teacher import create_teacher, predict_outline, train_teacher
from lung_training.training_images import load_annotated_images, load_nih_images

from fastcxr.kernels.internal import Stage

MIN_AGREEMENT = 0.93  # Dice coefficient between the teacher's views of an image
SAMPLE_COUNT, CONFIDENCE_SAMPLE_COUNT = 80_000, 16_000


def pseudo_label_nih(data_directory, images):
    """Train the teacher on `images`, and return each NIH image with its predicted outline and agreement."""
    # The first round holds out the validation adults, to check hyperparameters. The second includes them.
    training_images = [image for image in images if not (image.is_validation and image.is_adult)]
    network = train_teacher(create_teacher(), training_images, np.random.default_rng(0), learning_rate=6e-3)
    network = train_teacher(network, images, np.random.default_rng(2), learning_rate=4e-3)
    return [(image, *predict_outline(network, image.pixels)) for image in load_nih_images(data_directory)]


def train_cascade(annotated_images, pseudo_labels):
    rng = np.random.default_rng(1)
    nih = [image._replace(outline=outline) for image, outline, agreement in pseudo_labels if agreement > MIN_AGREEMENT]
    images, sample_weights = (
        annotated_images + nih,
        np.array([12 if image.is_adult else 1.2 for image in annotated_images] + [1] * len(nih)),
    )
    mean = (
        compute_mean_outline([image.outline for image in annotated_images if image.is_adult])
        .astype(np.float32)
        .astype(float)
    )
    augmented_images, true_outlines = stages.make_samples(images, sample_weights, SAMPLE_COUNT, rng)
    start = true_outlines.mean(axis=0)
    layers = list(stages.train_stages(mean, start, augmented_images, true_outlines, rng))
    views = [view for view, _, _ in stages.STAGE_SPECS]
    fitted = [Stage(mean, *stage) for stage in zip(views, layers, strict=True)]
    layers.append(
        confidence.train_confidence_stage(
            mean, start, fitted, *stages.make_samples(images, sample_weights, CONFIDENCE_SAMPLE_COUNT, rng), rng
        )
    )
    arrays = {"side": stages.IMAGE_SIZE, "mean": mean, "start": start, "views": [*views, confidence.CONFIDENCE_VIEW]}
    for stage, stage_layers in enumerate(layers):
        arrays |= stages.get_named_arrays(stage, stage_layers)
    return arrays


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains lungs/ and nih14/")
    parser.add_argument("weights", type=Path, help="the file to write")
    arguments = parser.parse_args()
    if arguments.weights.exists():
        parser.error(f"{arguments.weights} exists, and saved models rely on it. Give new weights a new name.")
    cv2.setNumThreads(1)
    torch.set_num_threads(1)  # for a deterministic summation order
    images = load_annotated_images(arguments.data)
    np.savez_compressed(arguments.weights, **train_cascade(images, pseudo_label_nih(arguments.data, images)))


if __name__ == "__main__":
    main()
