"""Measures shift detection and recalibration on real X-rays: python benchmarks/shift.py [FEATURE_CACHE_DIRECTORY]

FASTCXR_DATA must name the data directory. The results are those of docs/another-hospital.md.
"""

import copy
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter
from sklearn.metrics import balanced_accuracy_score

import fastcxr
from fastcxr.models.recalibration import recalibrate_classes
from fastcxr.models.shift import compute_sketches, detect_shift, summarize_sketches
from fastcxr.models.thresholds import ThresholdRule
from fastcxr.recipes.recipe import Recipe
from fastcxr.tasks.selection import create_task
from fastcxr.workflows.data.prepared_dataset import InputRows, prepare_dataset, split_recipe
from fastcxr.workflows.data.pretraining import mark_pretraining_rows

REPEAT_COUNT = 20
BATCH_SIZES = (1, 5, 20, 50, 1000)
PERTURBATIONS = {
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "sharpen": lambda image: image.filter(ImageFilter.SHARPEN),
    "resize": lambda image: image.resize((224, 224), Image.BILINEAR),
}
ROOT = Path(os.environ["FASTCXR_DATA"]) / "cxr"
TABLE = pd.read_csv(ROOT / "manifest.csv")
GROUPS, LABELS, SOURCES = pd.factorize(TABLE["patient"])[0], TABLE["label"].to_numpy(), TABLE["source"].to_numpy()
PERTURBED_ROWS = np.flatnonzero(SOURCES == "nih")[::4]
rng = np.random.default_rng(1)


def load_features(cache_directory, recipe, perturbation=None):
    path = Path(cache_directory) / f"{recipe}_{perturbation}.npy"
    if not path.exists():
        images = [ROOT / name for name in TABLE["path"]]
        if perturbation:
            images = [PERTURBATIONS[perturbation](Image.open(images[row])) for row in PERTURBED_ROWS]
        np.save(path, fastcxr.make_recipe(recipe)[0].transform(images))
    return np.load(path)


def sample_rows(rows, row_count):
    """Return up to `row_count` of `rows`, taking whole patients in random order."""
    return rows[np.argsort(rng.permutation(GROUPS.max() + 1)[GROUPS[rows]], kind="stable")[:row_count]]


def measure_alarms(features, perturbed):
    """Yield the case, batch size and alarm of each trial. The reference is half of one source's patients."""
    sketches = compute_sketches(features)
    perturbed_sketches = {name: compute_sketches(values) for name, values in perturbed.items()}
    for source in np.repeat(np.unique(SOURCES), REPEAT_COUNT):
        patients = np.unique(GROUPS[source == SOURCES])
        is_reference = np.isin(GROUPS, rng.choice(patients, len(patients) // 2, replace=False))
        cohorts = np.unique(LABELS)[:, None] == LABELS[is_reference]
        summary = summarize_sketches(sketches[is_reference], GROUPS[is_reference], cohorts)
        held_out = np.flatnonzero((source == SOURCES) & ~is_reference)
        cases = {"same source": held_out, "without IDs": held_out}
        cases["one class"] = held_out[LABELS[held_out] == rng.choice(LABELS[held_out])]
        cases |= {f"{source} > {other}": np.flatnonzero(other == SOURCES) for other in sorted({*SOURCES} - {source})}
        if source == "nih":
            cases |= dict.fromkeys(perturbed, np.intersect1d(held_out, PERTURBED_ROWS))
        for case, candidates in cases.items():
            for batch_size in BATCH_SIZES:
                rows, has_patients = sample_rows(candidates, batch_size), case != "without IDs"
                batch = sketches[rows]
                if case in perturbed:
                    batch = perturbed_sketches[case][np.searchsorted(PERTURBED_ROWS, rows)]
                groups = GROUPS[rows] if has_patients else rows
                shift = detect_shift(summary, summary.compute_directions(batch), groups, has_patients)
                yield case, batch_size, shift.detected


def prepare_source(recipe, source):
    """Return the normal and pneumonia images of `source`, with their pretraining rows marked, and an unfitted head."""
    dataset = fastcxr.load_dataset(ROOT / "manifest.csv", where=f"source == {source} and label in (normal, pneumonia)")
    rows = InputRows.from_dataset(dataset)
    extractor, head = split_recipe(Recipe(recipe), rows)
    return mark_pretraining_rows(prepare_dataset(rows, create_task(), extractor, head), [extractor]), head


def measure_recalibration(recipe, features, training_source, local_source):
    """Print the balanced accuracy and Brier score of normal against pneumonia, before and after recalibration."""
    is_used, classes = np.isin(LABELS, ["normal", "pneumonia"]), (LABELS == "pneumonia").astype(int)
    training, unfitted_head = prepare_source(recipe, training_source)
    head = training.fit(unfitted_head)[0][-1]
    local = np.flatnonzero(is_used & (local_source == SOURCES))[~prepare_source(recipe, local_source)[0].is_pretraining]
    logits = head.compute_logits(features[local])
    for image_count in (0, 20, 50):
        scores = []
        for _ in range(REPEAT_COUNT if image_count else 1):
            rows, refitted = sample_rows(local, image_count), copy.copy(head)
            if image_count:
                recalibrate_classes(refitted, logits[np.searchsorted(local, rows)], classes[rows], ThresholdRule(), 1)
            test = local[~np.isin(GROUPS[local], GROUPS[rows])]
            y_true, probabilities = classes[test], refitted.predict_proba(features[test])[:, 1]
            accuracy = balanced_accuracy_score(y_true, probabilities > refitted.thresholds_[1])
            scores.append((accuracy, np.square(probabilities - y_true).mean()))
        print(recipe, f"{training_source} > {local_source}", image_count, np.mean(scores, axis=0).round(3))


def main(cache_directory):
    for recipe in ("chest", "aligned", "hog-dcv"):
        features = load_features(cache_directory, recipe)
        perturbed = {name: load_features(cache_directory, recipe, name) for name in PERTURBATIONS}
        trials = pd.DataFrame(measure_alarms(features, perturbed), columns=["case", "batch_size", "alarm"])
        print(recipe, trials.pivot_table("alarm", "case", "batch_size").round(3).to_string(), sep="\n", flush=True)
        measure_recalibration(recipe, features, "nih", "kermany")
        measure_recalibration(recipe, features, "kermany", "nih")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(sys.argv[1] if len(sys.argv) > 1 else temporary_directory)
