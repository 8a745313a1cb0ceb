"""Trains the view check's weights. Requires the extras `deep` and `test`; docs/view.md describes the data.

python scripts/train_view.py NIH_MANIFEST LUNGS_MANIFEST HEART_MANIFEST WORK_DIRECTORY WEIGHTS.npz
"""

import argparse
import pickle
from pathlib import Path

import cv2
import numpy as np
import torch
from lung_training.stages import get_named_arrays
from view_training.classifier import quantize_classifier, train_classifier
from view_training.examples import FAMILIES, generate_images
from view_training.features import CLASSIFIER_VIEW, Examples, compute_examples
from view_training.sources import load_sources

COLLECTIONS = ("nih", "lungs", "heart")


def prepare_sources(manifests, cache_path):
    if not cache_path.exists():
        sources = [source for collection, path in manifests.items() for source in load_sources(path, collection)]
        cache_path.write_bytes(pickle.dumps(sources))
    return pickle.loads(cache_path.read_bytes())


def prepare_examples(name, sources, cache_path):
    """Return the examples of the family `name`. Frontal validation images are held out, for choosing thresholds."""
    if not cache_path.exists():
        family = FAMILIES[name]
        sources = [source for source in sources if family.real_sources or not source.is_validation]
        np.savez(cache_path, **compute_examples(generate_images(name, sources, family.count, seed=0))._asdict())
    with np.load(cache_path) as arrays:
        return Examples(**arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for collection in COLLECTIONS:
        parser.add_argument(collection, type=Path, help="a manifest with the columns path and split")
    parser.add_argument("work_directory", type=Path, help="caches the images and examples, so that a run can resume")
    parser.add_argument("weights", type=Path, help="the file to write")
    arguments = parser.parse_args()
    if arguments.weights.exists():
        parser.error(f"{arguments.weights} exists, and stores rely on it. Give new weights a new name.")
    cv2.setNumThreads(1)
    torch.set_num_threads(1)  # for a deterministic summation order
    directory = arguments.work_directory
    directory.mkdir(parents=True, exist_ok=True)
    sources = prepare_sources({name: getattr(arguments, name) for name in COLLECTIONS}, directory / "sources.pickle")
    examples = {name: prepare_examples(name, sources, directory / f"examples-{name}.npz") for name in FAMILIES}
    layers = quantize_classifier(train_classifier(examples))
    np.savez_compressed(arguments.weights, views=[CLASSIFIER_VIEW], **get_named_arrays(0, layers))


if __name__ == "__main__":
    main()
