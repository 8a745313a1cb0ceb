"""Measures the detection of duplicates and of pretraining images: python benchmarks/duplicates.py NIH_MANIFEST

FASTCXR_DATA must name the data directory. NIH_MANIFEST lists the chest network's images, with the columns `path`,
`name`, `origin`, `patient` and `split`. The results are those of docs/evaluation.md.
"""

import io
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

import fastcxr
from fastcxr.datasets.duplicates import find_near_duplicates, match_sign_bits
from fastcxr.datasets.labels import merge_groups
from fastcxr.features.batch_extractor import BatchExtractor
from fastcxr.io.image.types import ReadOptions

DATA_DIRECTORY = Path(os.environ["FASTCXR_DATA"])
SAMPLE_SIZE = 100
LARGE_COLLECTION_SIZE = 8000  # large enough for locality-sensitive hashing


def recompress_image(image):
    image.save(buffer := io.BytesIO(), "JPEG", quality=60)
    return Image.open(buffer)


REORIENTATIONS = {
    "mirrored": ImageOps.mirror,
    "rotated": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "inverted": ImageOps.invert,
}
CONVERSIONS = {
    "resized": lambda image: image.resize((224, 224), Image.Resampling.BILINEAR),
    "recompressed": recompress_image,
    "mirrored": ImageOps.mirror,
    "equalised": ImageOps.equalize,
}


def read_manifest(path):
    table = pd.read_csv(path, dtype=str)
    return table.assign(path=[str(path.parent / name) for name in table.path])


def transform_images(paths, transform):
    return [transform(Image.open(path).convert("L")) for path in paths]


def compute_hashes(images):
    return BatchExtractor([], ReadOptions(), compute_hashes=True).extract_batch(list(images)).perceptual_hashes


def find_groups(hashes, patients):
    """Return `patients`, with those that share a near-duplicate merged."""
    return merge_groups(patients, find_near_duplicates(hashes, list(map(str, range(len(hashes)))), patients))


def print_pair_count(name, first_hashes, second_hashes, *other_hashes):
    """Print how many corresponding rows of the first two arrays match, if every row is a different patient."""
    hashes, count = np.concatenate([first_hashes, second_hashes, *other_hashes]), len(first_hashes)
    groups = find_groups(hashes, np.arange(len(hashes)))
    print(f"{name}: {np.sum(groups[:count] == groups[count : 2 * count])} of {count} among {len(hashes)} images")


def measure_duplicates(public, nih):
    sample = public.path.sample(SAMPLE_SIZE, random_state=0)
    for name, transform in REORIENTATIONS.items():
        print_pair_count(name, compute_hashes(sample), compute_hashes(transform_images(sample, transform)))

    pairs = pd.read_csv(DATA_DIRECTORY / "lungs" / "copies.csv").map(lambda name: str(DATA_DIRECTORY / "lungs" / name))
    first_hashes, second_hashes = compute_hashes(pairs["first"]), compute_hashes(pairs["second"])
    mirrored_hashes = compute_hashes(transform_images(pairs["second"], ImageOps.mirror))
    print_pair_count("published pairs", first_hashes, second_hashes)
    print_pair_count("published pairs, one image mirrored", first_hashes, mirrored_hashes)

    unrelated = pd.concat([public[public.source != "nih"], nih[nih.origin != "random"][:LARGE_COLLECTION_SIZE]])
    hashes, patients = compute_hashes(unrelated.path), pd.factorize(unrelated.patient)[0]
    print_pair_count("published pairs", first_hashes, second_hashes, hashes[-LARGE_COLLECTION_SIZE:])
    merge_count = patients.max() + 1 - len(np.unique(find_groups(hashes, patients)))
    print(f"merged patients: {merge_count} of {patients.max() + 1}, with {len(hashes)} images")


def measure_pretraining_overlap(public, nih):
    sign_bits = fastcxr.ChestEmbedding().load_pretraining_hashes().sign_bits
    pretraining = nih[nih.split != "test"]
    sample = pretraining.path.sample(SAMPLE_SIZE, random_state=0)
    cases = {name: transform_images(sample, transform) for name, transform in CONVERSIONS.items()}
    cases["published copies"] = public.path[public.original_name.isin(pretraining.name)]
    cases["other hospitals"] = public.path[public.source != "nih"]
    cases["other NIH patients"] = nih.path[nih.split == "test"]
    for name, images in cases.items():
        match_count = np.sum(match_sign_bits(compute_hashes(images), sign_bits) >= 0)
        print(f"pretraining, {name}: {match_count} of {len(images)}")


if __name__ == "__main__":
    manifests = read_manifest(DATA_DIRECTORY / "cxr" / "manifest.csv"), read_manifest(Path(sys.argv[1]))
    measure_duplicates(*manifests)
    measure_pretraining_overlap(*manifests)
