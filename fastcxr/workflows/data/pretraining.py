"""Keeps the images and patients on which a feature's weights were pretrained out of test and calibration sets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import Message, format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import Flags, Indices
from fastcxr.datasets.pretraining_overlap import PretrainingExclusion, find_pretraining_overlap
from fastcxr.exceptions import InputError
from fastcxr.features.pretraining import collect_pretraining_hashes
from fastcxr.model_selection.folds import count_groups
from fastcxr.models.calibrator import MIN_CALIBRATION_GROUPS
from fastcxr.tasks.encoders.base import format_cohort_counts
from fastcxr.workflows.data.prepared_dataset import PreparedDataset
from fastcxr.workflows.data.row_flow import FlowStep

MIN_TEST_PATIENTS = 2  # in each class
_MIN_REGRESSION_PATIENTS = 5
PRETRAINING_FLOW_STEP = "Image or patient used in pretraining"


def mark_pretraining_rows(prepared: PreparedDataset, extractors: Iterable[Pipeline]) -> PreparedDataset:
    """Return `prepared` with its overlap with the pretraining data of `extractors`, or unchanged if they have none."""
    features = (feature for extractor in extractors for feature in extractor[0].get_extractors())
    if not (hash_sets := collect_pretraining_hashes(features)):
        return prepared
    overlap = find_pretraining_overlap(
        hash_sets,
        prepared.rows.inputs,
        prepared.records,
        prepared.perceptual_hashes,
        prepared.patients,
        prepared.duplicate_pairs,
    )
    return replace(prepared, pretraining_overlap=overlap)


def record_exclusion(
    prepared: PreparedDataset, candidate_mask: Flags | None = None, set_name: str = "test set"
) -> PreparedDataset:
    """Count and log the marked rows of `candidate_mask` (by default, of all rows), which the caller excludes."""
    if prepared.pretraining_overlap is None:
        return prepared
    if candidate_mask is None:
        candidate_mask = np.ones(len(prepared.y_true), dtype=bool)
    exclusion = prepared.pretraining_overlap.count_rows(candidate_mask)
    if exclusion.row_count:
        log.warning(format_exclusion(exclusion, set_name))
    return replace(prepared, pretraining_exclusion=exclusion)


def format_exclusion(exclusion: PretrainingExclusion, set_name: str = "test set") -> Message:
    if not exclusion.other_image_count:
        overlap = "it" if exclusion.row_count == 1 else "them"
    elif not exclusion.image_count:
        overlap = "other images of the same patients"
    else:
        overlap = f"{exclusion.image_count:,} of them, and on the patients of the other {exclusion.other_image_count:,}"
    return format_message(
        "Excluded {} from the {}, because the features were pretrained on {} ({}).",
        format_count(exclusion.row_count, "image"),
        mark_public(set_name),
        mark_public(overlap),
        mark_public(exclusion.collection),
    )


def drop_pretraining_rows(
    prepared: PreparedDataset, candidate_mask: Flags | None = None, set_name: str = "test set"
) -> tuple[PreparedDataset, Indices]:
    """Return `prepared` without the marked rows of `candidate_mask` (by default, all), and the remaining indices."""
    if candidate_mask is None:
        candidate_mask = np.ones(len(prepared.y_true), dtype=bool)
    validate_remaining_rows(prepared, candidate_mask, MIN_TEST_PATIENTS, set_name)
    prepared = record_exclusion(prepared, candidate_mask, set_name)
    is_excluded = candidate_mask & prepared.is_pretraining
    rows, row_count = np.flatnonzero(~is_excluded), int(is_excluded.sum())
    if not row_count:
        return prepared, rows
    training, test = (0, -row_count) if prepared.rows.is_test.any() else (None, None)
    step = FlowStep(PRETRAINING_FLOW_STEP, -row_count, training, test)
    return replace(prepared.take(rows), flow=(*prepared.flow, step)), rows


def validate_remaining_rows(
    prepared: PreparedDataset, candidate_mask: Flags, min_patients: int, set_name: str = "test set"
) -> None:
    """Raise InputError if removing the marked rows from `candidate_mask` leaves a class with under `min_patients`.

    A class that was smaller from the start only has to keep its patients. One finding that can be scored suffices.
    """
    remaining_mask = candidate_mask & ~prepared.is_pretraining
    if np.array_equal(remaining_mask, candidate_mask):
        return
    encoder = prepared.task.encoder
    initial_counts, counts = (_count_minority_patients(prepared, mask) for mask in (candidate_mask, remaining_mask))
    if not encoder.binarize_labels(prepared.y_true[:1]):
        min_patients = max(min_patients, _MIN_REGRESSION_PATIENTS)
    if prepared.task.is_multilabel:
        initial_counts, counts = initial_counts.max(), counts.max()
    if remaining_mask.any() and np.all(counts >= np.minimum(initial_counts, min_patients)):
        return
    assert prepared.pretraining_overlap is not None
    exclusion = prepared.pretraining_overlap.count_rows(candidate_mask)
    class_counts = format_cohort_counts({}, encoder.count_cohorts(prepared.y_true[remaining_mask]))
    remainder = f"The other images are too few ({class_counts})" if remaining_mask.any() else "No image remains"
    fold_hint = f", or fewer {format_parameter('folds')}" if min_patients > _MIN_REGRESSION_PATIENTS else ""
    raise InputError(
        f"The features were pretrained on {exclusion.row_count:,} of the {candidate_mask.sum():,} images or on their "
        f"patients ({exclusion.collection}), so those are excluded from the {set_name}. {remainder}: each class "
        f"requires {min_patients} patients. Use images of other patients{fold_hint}, or train on features without "
        f"pretraining, with {format_parameter('recipe', 'aligned')}."
    )


def _count_minority_patients(prepared: PreparedDataset, mask: Flags) -> Indices:
    """Return the smaller of each class's positive and negative patient counts in `mask`; for a score, the total."""
    groups = prepared.groups[mask]
    counts = [
        min(count_groups(groups[is_positive]), count_groups(groups[is_known & ~is_positive]))
        for _, _, is_known, is_positive in prepared.task.encoder.binarize_labels(prepared.y_true[mask])
    ]
    return np.array(counts or [count_groups(groups)])


def find_leaked_labels(prepared: PreparedDataset, training_rows: Indices) -> list[str]:
    """Return the labels that have too few patients in `training_rows` to be calibrated without the marked rows."""
    if not prepared.is_pretraining[training_rows].any():
        return []
    mask = np.zeros(len(prepared.y_true), dtype=bool)
    mask[training_rows] = ~prepared.is_pretraining[training_rows]
    names = [labels.name for labels in prepared.task.encoder.binarize_labels(prepared.y_true[:1])]
    counts = _count_minority_patients(prepared, mask)
    return select_leaked_labels(dict(zip(names or prepared.task.names, counts, strict=True)))


def select_leaked_labels(patient_counts: Mapping[str, int]) -> list[str]:
    """Return the labels whose `patient_counts`, outside the pretraining data, are too small to calibrate on."""
    return [str(name) for name, count in patient_counts.items() if count < MIN_CALIBRATION_GROUPS]


def log_calibration_rows(is_pretraining: Flags, leaked_labels: Sequence[str]) -> None:
    """Log the count of `is_pretraining`, and whether the calibration includes those rows."""
    if not is_pretraining.any():
        return
    overlap = format_message(
        "The features were pretrained on {:,} of the {}, or on their patients.",
        int(is_pretraining.sum()),
        format_count(len(is_pretraining), "image"),
    )
    if not leaked_labels:
        log.info(format_message("{} Probabilities and thresholds are fitted on the other images.", overlap))
        return
    log.warning(
        format_message(
            "{} The other images have fewer than {} positive or negative patients for {}. The calibration therefore "
            "includes pretraining images, and may be overconfident. Run `fastcxr calibrate` on other patients.",
            overlap,
            MIN_CALIBRATION_GROUPS,
            mark_public(format_truncated_list(leaked_labels, 30)),
        )
    )
