"""Builds the summary of a model's reference images, and tests new images against it."""

import zlib
from collections.abc import Iterable

import numpy as np

from fastcxr._utils.messages import Message, format_count, format_message, mark_public
from fastcxr._utils.typing import Flags, Indices
from fastcxr.linalg.samples import ModelInput, unpack_samples
from fastcxr.models.shift import (
    ShiftResult,
    compute_sketches,
    detect_shift,
    summarize_sketches,
)
from fastcxr.models.training_record import ShiftReference, ShiftSamples, TrainingRecord
from fastcxr.workflows.data.prepared_dataset import PreparedDataset

_MAX_STRATA = 16
_MIN_STRATUM_FRACTION = 0.05  # the variance of a smaller stratum's mean would reduce the power of the test


def compute_shift_samples(prepared: PreparedDataset, X: ModelInput) -> ShiftSamples:
    """Return the sketch, stratum and withheld flag of each row of `prepared`, given its features `X`."""
    dataset = prepared.dataset
    # A batch may come from one of several training sources, or hold one of the labels that a class merges.
    roles = ("source", "label") if prepared.task.positive else ("source",)
    columns = [dataset.role(role) or [""] * len(dataset) for role in roles]
    strata = [zlib.crc32(repr(values).encode()) for values in zip(*columns, strict=True)]
    return ShiftSamples(
        sketches=compute_sketches(unpack_samples(X).matrix),
        strata=np.array(strata, dtype=np.uint32),
        withheld=prepared.find_withheld(answer_unsure=False),
    )


def build_reference(
    samples: ShiftSamples, groups: Indices, cohorts: Iterable[Flags], has_patients: bool, step_count: int = 1
) -> ShiftReference | None:
    """Return the reference for shift detection, or None if there are too few patients for one.

    `samples` were computed from the output of the model's first `step_count` steps.
    """
    strata, sizes = np.unique(samples.strata, return_counts=True)
    is_large = sizes >= _MIN_STRATUM_FRACTION * sizes.sum()
    strata, sizes = strata[is_large], sizes[is_large]
    largest = strata[np.argsort(-sizes, kind="stable")[:_MAX_STRATA]]
    masks = np.unique([*cohorts, *(samples.strata == stratum for stratum in largest)], axis=0)
    is_usable = ~samples.withheld & np.isfinite(samples.sketches).all(axis=1)
    summary = summarize_sketches(samples.sketches[is_usable], groups[is_usable], masks[:, is_usable], has_patients)
    return None if summary is None else ShiftReference(summary, step_count)


def build_dataset_reference(prepared: PreparedDataset, X: ModelInput) -> ShiftReference | None:
    """Return the shift reference of all rows of `prepared`, given its features `X`."""
    cohorts = prepared.task.encoder.get_cohort_masks(prepared.y_true).values()
    has_patients, step_count = "patient" in prepared.dataset.roles, len(prepared.features.extractor)
    return build_reference(compute_shift_samples(prepared, X), prepared.groups, cohorts, has_patients, step_count)


def detect_held_out_shift(prepared: PreparedDataset, train_mask: Flags, test_mask: Flags) -> ShiftResult | None:
    """Test the rows of `test_mask` for a shift from those of `train_mask`. Return None for learned features."""
    if prepared.features.images:
        return None
    samples, has_patients = (
        compute_shift_samples(prepared, prepared.features.matrix),
        "patient" in prepared.dataset.roles,
    )
    cohorts = prepared.task.encoder.get_cohort_masks(prepared.y_true[train_mask]).values()
    reference = build_reference(samples.take(train_mask), prepared.groups[train_mask], cohorts, has_patients)
    is_answered = test_mask & ~samples.withheld
    if reference is None or not is_answered.any():
        return None
    directions = reference.summary.compute_directions(samples.sketches[is_answered])
    return detect_shift(reference.summary, directions, prepared.groups[is_answered], has_patients)


def format_shift_warning(shift: ShiftResult, training: TrainingRecord | None) -> Message:
    return format_message(
        "Distribution shift: the features of these {} differ from those of the model's {} images (p {}). The "
        "model's thresholds, probabilities and scores are unreliable for them. Run `fastcxr calibrate` on "
        "labelled images from this source.",
        format_count(shift.image_count, "image"),
        mark_public("calibration" if training and training.calibration else "training"),
        mark_public("< 0.001" if shift.p_value < 0.001 else f"= {shift.p_value:.3f}"),
    )
