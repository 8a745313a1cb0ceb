"""Creates the task that the parameters request, or that a model was trained for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_truncated_list
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.base import get_steps
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.features.base import ImageTransformer
from fastcxr.models.multilabel import CalibratedFindings
from fastcxr.models.regression import CalibratedScore
from fastcxr.models.training_record import get_training_record
from fastcxr.tables.values import normalize_category
from fastcxr.tasks.base import Task
from fastcxr.tasks.encoders.multiclass import MulticlassEncoder
from fastcxr.tasks.encoders.multilabel import MultilabelEncoder
from fastcxr.tasks.encoders.regression import RegressionEncoder
from fastcxr.tasks.multiclass import MulticlassTask
from fastcxr.tasks.multilabel import MultilabelTask
from fastcxr.tasks.regression import RegressionTask

LabelNames = str | Sequence[str] | None
LabelMap = Mapping[str, str | None] | None


def create_task(
    positive: LabelNames = None,
    map_labels: LabelMap = None,
    sensitivity: float | None = None,
    findings: LabelNames = None,
    score_column: str | None = None,
    specificity: float | None = None,
) -> Task:
    """Return the unfitted task that `positive`, `findings` or `score_column` selects, by default multiclass."""
    return _select_task(positive, map_labels, findings, score_column).with_operating_point(sensitivity, specificity)


def _select_task(positive: LabelNames, map_labels: LabelMap, findings: LabelNames, score_column: str | None) -> Task:
    positive_labels = _convert_to_strings(positive)
    finding_names = _convert_to_strings(findings.split(",") if isinstance(findings, str) else findings)
    if bool(positive_labels) + bool(finding_names) + (score_column is not None) > 1:
        raise ParameterError(
            f"The parameters {format_parameter('positive')}, {format_parameter('findings')} and "
            f"{format_parameter('score_column')} are mutually exclusive. Set only one of them."
        )
    label_map = _parse_label_map(map_labels)
    if finding_names:
        names = tuple(dict.fromkeys(name.strip() for name in finding_names if name.strip()))
        if not names:
            raise ParameterError(
                f"The value of {format_parameter('findings')} is empty. Set it to 'all', or to comma-separated names."
            )
        selects_all = len(names) == 1 and names[0].lower() == "all"
        return MultilabelTask(MultilabelEncoder(() if selects_all else names, label_map=label_map))
    if score_column is not None:
        if not score_column.strip():
            raise ParameterError(
                f"The value of {format_parameter('score_column')} is empty. Set it to the name of the score column."
            )
        return RegressionTask(RegressionEncoder(score_column, label_map=label_map))
    return MulticlassTask(MulticlassEncoder(positive_labels, label_map=label_map))


def get_model_task(model: Pipeline, positive: LabelNames = None, map_labels: LabelMap = None) -> Task:
    """Return the task that `model` was trained for. `map_labels` extends and overrides the model's label map."""
    steps = get_steps(model)
    calibrator = model[-1] if len(steps) > 1 else None
    is_fitted = hasattr(model, "classes_") or isinstance(calibrator, CalibratedScore)
    if not (steps and isinstance(steps[0], ImageTransformer) and is_fitted):
        raise InputError(
            "The model is not a fitted pipeline from images to predictions. Use a model from `fastcxr train`."
        )
    record = get_training_record(model)
    names = _convert_to_strings(getattr(model, "classes_", (record and record.names) or "score"))
    encoder_state: dict[str, Any] = {
        "names": names,
        "label_map": (record.label_map if record else {}) | _parse_label_map(map_labels),
        "labels_seen": record.labels_seen if record else names,
        "too_rare": record.too_rare if record else (),
    }
    task: Task
    if isinstance(calibrator, CalibratedFindings):
        task = MultilabelTask(MultilabelEncoder(**encoder_state))
    elif isinstance(calibrator, CalibratedScore):
        task = RegressionTask(RegressionEncoder(limits=calibrator.limits_, **encoder_state))
    else:
        trained_labels = tuple(record.positive_labels or ()) if record else ()
        positive_labels = _resolve_positive_labels(_convert_to_strings(positive), trained_labels, names)
        task = MulticlassTask(MulticlassEncoder(positive_labels, **encoder_state))
    if _convert_to_strings(positive) and task.positive is None:
        raise ParameterError(
            f"The model predicts {task.encoder.label_type}, so {format_parameter('positive')} does not apply. "
            "Remove it."
        )
    if record is None:
        return task
    return replace(
        task,
        sensitivity=record.target_sensitivity,
        specificity=record.target_specificity,
        is_recalibrated=record.calibration is not None,
        has_validation_set=record.validation_count is not None,
        retained_thresholds=tuple(record.calibration.retained_thresholds) if record.calibration else (),
    )


def _resolve_positive_labels(
    requested: Sequence[str], trained: tuple[str, ...], class_names: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the `trained` positive labels or, for a binary model without any, the `requested` class."""
    requested_keys = set(map(normalize_category, requested))
    labels = trained
    if not labels and len(class_names) == 2 and len(requested_keys) == 1:
        labels = tuple(name for name in class_names if normalize_category(name) in requested_keys)
    if requested_keys and requested_keys != set(map(normalize_category, labels)):
        if labels:
            trained_classes = " or ".join(map(repr, labels)) + " against the rest"
        else:
            trained_classes = format_truncated_list(map(repr, class_names))
        raise ParameterError(
            f"The model was trained to predict {trained_classes}, so "
            f"{format_parameter('positive', min(requested_keys))} does not apply. Remove it."
        )
    return labels


def _parse_label_map(map_labels: LabelMap) -> dict[str, str]:
    return {str(old): "" if new is None else str(new) for old, new in (map_labels or {}).items()}


def _convert_to_strings(names: object) -> tuple[str, ...]:
    return () if names is None else tuple(map(str, np.atleast_1d(np.asarray(names)).tolist()))
