"""Prints the scores of docs/heart-finder.md on the `test` images. Requires the extra `test`."""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from heart_training.outlines import compute_mask_dice, compute_mask_ratio
from heart_training.training_images import read_masks
from lung_training.training_images import read_rows
from sklearn.metrics import roc_auc_score

from fastcxr import measure_anatomy


def format_statuses(results):
    return dict(Counter(anatomy.status.value for anatomy in results))


def print_mask_scores(directory):
    rows = read_rows(directory, "test")
    results = [measure_anatomy(directory / row["path"]) for row in rows]
    dice_scores, errors = [], []
    for row, anatomy in zip(rows, results, strict=True):
        right_lung, left_lung, heart = read_masks(directory, row) > 0.5
        dice_scores.append(compute_mask_dice(anatomy.heart_mask, heart))
        errors.append(anatomy.cardiothoracic_ratio - compute_mask_ratio(heart, right_lung | left_lung))
    print(f"Masks: {format_statuses(results)}")
    print(f"Dice: mean {np.mean(dice_scores):.4f}, minimum {min(dice_scores):.4f}")
    print(
        f"Ratio: mean absolute error {np.nanmean(np.abs(errors)):.4f}, mean error {np.nanmean(errors):+.4f}, "
        f"largest error {np.nanmax(np.abs(errors)):.4f}"
    )


def print_cardiomegaly_scores(directory):
    rows = read_rows(directory, "test")
    results = [measure_anatomy(directory / row["path"]) for row in rows]
    print(f"NIH: {format_statuses(results)}")
    ratios = np.array([anatomy.cardiothoracic_ratio for anatomy in results])
    y_true = np.array(["Cardiomegaly" in row["label"].split("|") for row in rows])
    subsets = {"all": np.ones(len(rows), dtype=bool)}
    for column, value in (("view", "PA"), ("view", "AP"), ("origin", "random")):
        subsets[value] = np.array([row.get(column) == value for row in rows])
    for name, in_subset in subsets.items():
        is_measured = in_subset & ~np.isnan(ratios)
        if not y_true[is_measured].any():
            continue
        positive_median, negative_median = (np.median(ratios[is_measured & mask]) for mask in (y_true, ~y_true))
        print(
            f"{name}: {is_measured.sum()} of {in_subset.sum()} measured, {y_true[is_measured].sum()} of "
            f"{y_true[in_subset].sum()} positive, AUC {roc_auc_score(y_true[is_measured], ratios[is_measured]):.4f}, "
            f"median ratio {positive_median:.3f} with Cardiomegaly and {negative_median:.3f} without"
        )
    unchecked_ratios = [np.ptp(item.heart_outline[:, 0]) / np.ptp(item.thorax_outline[:, 0]) for item in results]
    print(f"AUC if no ratio were withheld: {roc_auc_score(y_true, unchecked_ratios):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heart", type=Path, help="the directory of the images with heart masks")
    parser.add_argument("nih", type=Path, help="the directory of NIH's images")
    arguments = parser.parse_args()
    print_mask_scores(arguments.heart)
    print_cardiomegaly_scores(arguments.nih)
