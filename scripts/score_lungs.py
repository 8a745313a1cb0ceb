"""Prints the scores of docs/lung-finder.md. Some images in cxr/ were in the training set. Needs the extra `test`."""

import argparse
from pathlib import Path

import cv2
import numpy as np
from lung_training.outlines import compute_dice
from lung_training.training_images import read_grey_image, read_rows

from fastcxr import find_lungs, load_dataset


def make_pink_noise(shape, rng):
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.fftfreq(shape[1])) + 0.002
    return np.fft.ifft2(np.fft.fft2(rng.normal(size=shape)) / frequency ** rng.uniform(1, 2)).real


NEGATIVE_TRANSFORMS = {
    "inverted": lambda image, mask, rng: 255 - image,
    "upside down": lambda image, mask, rng: np.rot90(image, 2),
    "flipped top to bottom": lambda image, mask, rng: image[::-1],
    "turned left": lambda image, mask, rng: np.rot90(image),
    "turned right": lambda image, mask, rng: np.rot90(image, 3),
    "mask": lambda image, mask, rng: mask > 0,
    "label mask": lambda image, mask, rng: mask,
    "mask, black on white": lambda image, mask, rng: mask == 0,
    "thresholded image": lambda image, mask, rng: image > np.median(image),
    "uniform noise": lambda image, mask, rng: rng.random(image.shape),
    "Gaussian noise": lambda image, mask, rng: rng.normal(size=image.shape),
    "specks": lambda image, mask, rng: rng.random(image.shape) < 0.02,
    "smooth noise": lambda image, mask, rng: cv2.GaussianBlur(rng.random(image.shape), (0, 0), rng.uniform(2, 20)),
    "pink noise": lambda image, mask, rng: make_pink_noise(image.shape, rng),
}


def main(data_directory):
    rows, rng = read_rows(data_directory / "lungs", "test"), np.random.default_rng(0)
    samples = [[read_grey_image(data_directory / "lungs" / row[column]) for column in ("path", "mask")] for row in rows]
    predictions = [find_lungs(image) for image, _ in samples]
    scores = np.array(
        [compute_dice(lungs.outline, mask) for lungs, (_, mask) in zip(predictions, samples, strict=True)]
    )
    sources = np.array([row["source"] for row in rows])
    for name, values in {"all": scores, **{source: scores[sources == source] for source in np.unique(sources)}}.items():
        minimum, fifth_percentile = np.percentile(values, [0, 5])
        print(
            f"Dice, {name}: {len(values)} images, mean {values.mean():.4f}, "
            f"5th percentile {fifth_percentile:.4f}, minimum {minimum:.3f}"
        )
    print(f"Unsure, lungs: {sum(not lungs.sure for lungs in predictions)} of {len(predictions)}")
    datasets = {"nih14": load_dataset(data_directory / "nih14/manifest.csv", where="split == test")}
    for source in ("cohen", "hannover", "nih", "kermany"):
        datasets[f"cxr {source}"] = load_dataset(data_directory / "cxr/manifest.csv", where=f"source == {source}")
    for name, dataset in datasets.items():
        print(f"Unsure, {name}: {sum(not find_lungs(path).sure for path in dataset.paths)} of {len(dataset)}")
    samples += [(image := read_grey_image(path), find_lungs(image).mask) for path in datasets["nih14"].paths]
    for name, transform in NEGATIVE_TRANSFORMS.items():
        unsure_count = sum(not find_lungs(transform(*sample, rng)).sure for sample in samples)
        print(f"Unsure, {name}: {unsure_count} of {len(samples)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with lungs/, nih14/ and cxr/, as FASTCXR_DATA names")
    main(parser.parse_args().data)
