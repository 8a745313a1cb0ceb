"""Adapts a trained model's probabilities and thresholds to another site."""

import copy
from dataclasses import replace

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr.datasets.dataset import DatasetLike
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.datasets.privacy import compute_key_id
from fastcxr.exceptions import InputError
from fastcxr.linalg.samples import take_samples
from fastcxr.models.calibrator import get_calibrator, warn_if_no_signal
from fastcxr.models.shift import MIN_REFERENCE_PATIENTS
from fastcxr.models.training_record import CalibrationRecord, get_training_record
from fastcxr.tasks.selection import LabelMap, LabelNames, get_model_task
from fastcxr.workflows.data.overlap import compute_row_hashes, merge_hashes, validate_model_overlap
from fastcxr.workflows.data.prepared_dataset import InputRows, prepare_dataset
from fastcxr.workflows.data.pretraining import drop_pretraining_rows, mark_pretraining_rows
from fastcxr.workflows.data.shift_reference import build_dataset_reference


def calibrate(
    model: Pipeline,
    data: DatasetLike,
    *,
    positive: LabelNames = None,
    score_column: str | None = None,
    map_labels: LabelMap = None,
    target_sensitivity: float | None = None,
    target_specificity: float | None = None,
    distinct_patients: bool = False,
    skip_unreadable: bool = False,
) -> Pipeline:
    """Return a copy of a model whose probabilities and thresholds are refitted on labelled local images.

    The slope is shrunk towards the original one, so 20 to 50 images suffice. The local images become the reference
    for shift detection, and `score` rejects them as it does training images. Images and patients on which the
    model's features were pretrained are excluded.

    Parameters
    ----------
    model : Pipeline
        From `train` or `load_model`. It is not changed.
    data : Dataset, or any input of `load_dataset`
        Images of at least 10 patients outside the training set. Probabilities are calibrated to their prevalence.
    positive, score_column, map_labels, distinct_patients, skip_unreadable
        As for `score`.
    target_sensitivity, target_specificity : float, optional
        As for `train`. By default, the model's threshold rule applies.

    Returns
    -------
    Pipeline
        Its `training_["calibration"]` records the counts, and the findings that were too rare for a full refit.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> model = fastcxr.train(manifest, "aligned", positive="opacity")
    >>> others = fastcxr.write_phantom_study("others", patients=12, size=128, seed=1)
    >>> fastcxr.calibrate(model, others).training_["calibration"]["patients"]
    12
    """
    task = get_model_task(model, positive, map_labels).with_operating_point(target_sensitivity, target_specificity)
    get_calibrator(model, "calibrate")
    record = get_training_record(model)
    if record is None:
        raise InputError(
            "The model has no training record, so overlap with its training set cannot be checked. Fit it with `train`."
        )
    task = task.with_score_column(score_column)
    compute_key_id()  # an unusable key file fails before any image is read
    model = copy.deepcopy(model)
    head = model[-1]
    prepared = prepare_dataset(
        InputRows.from_dataset(ensure_dataset(data)), task, model[:1], model[1:], skip_unreadable=skip_unreadable
    )
    prepared, _ = drop_pretraining_rows(mark_pretraining_rows(prepared, [model[:1]]), set_name="calibration set")
    validate_model_overlap(record, prepared, distinct_patients)

    rows = np.flatnonzero(~prepared.find_withheld(answer_unsure=False, model=model))
    y_true, groups = prepared.y_true[rows], prepared.groups[rows]
    if (patient_count := len(np.unique(groups))) < MIN_REFERENCE_PATIENTS:
        raise InputError(
            f"Calibration requires usable images of at least {MIN_REFERENCE_PATIENTS} patients, but the input has "
            f"{patient_count}. Add patients; 20 to 50 are recommended."
        )
    _, features = prepared.fit_extractor(np.arange(0), model[1:])  # the extractor is already fitted
    X = take_samples(features, rows)
    X = model[1:-1].transform(X) if len(model) > 2 else X
    prevalence = {name: count / record.image_count for name, count in record.images_per_class.items()}
    refit_result = task.refit_calibrator(head, X, y_true, groups, prevalence)

    model.training_ = replace(
        record,
        **task.to_threshold_record(),
        hashes=merge_hashes(
            record.hashes, compute_row_hashes(prepared.dataset, prepared.records, prepared.perceptual_hashes)
        ),
        shift_reference=build_dataset_reference(prepared, features),
        calibration=CalibrationRecord(
            image_count=len(rows),
            patient_count=patient_count,
            images_per_class=task.encoder.count_cohorts(y_true),
            withheld_count=len(prepared.y_true) - len(rows),
            skipped_count=len(prepared.failures),
            rare_findings=list(refit_result.rare_findings),
            retained_thresholds=list(refit_result.retained_thresholds),
        ),
    )
    warn_if_no_signal(model)
    return model
