"""Applies a trained model to a dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_count, log
from fastcxr._utils.typing import Flags, Floats
from fastcxr.datasets.dataset import Dataset, DatasetLike
from fastcxr.datasets.label_tables import NO_FINDING
from fastcxr.datasets.pretraining_overlap import match_without_search
from fastcxr.features.batch_extractor import ExtractedBatch
from fastcxr.features.outcomes import format_unsure_reason, is_reportable, report_image_records
from fastcxr.features.pretraining import collect_pretraining_hashes
from fastcxr.io.image.types import ImageRecord
from fastcxr.models.calibrator import warn_if_no_signal
from fastcxr.models.cautions import get_unreliable_findings, log_cautions
from fastcxr.models.image_pipeline import UNSURE_LABEL
from fastcxr.models.training_record import get_training_record
from fastcxr.tasks.base import Task
from fastcxr.tasks.selection import LabelNames, get_model_task
from fastcxr.tasks.threshold_overrides import Threshold
from fastcxr.workflows.batch_prediction import BatchPredictor
from fastcxr.workflows.data.dataset_features import iterate_features, prepare_extractor
from fastcxr.workflows.data.image_inputs import ensure_image_dataset
from fastcxr.workflows.data.overlap import find_overlap
from fastcxr.workflows.data.prepared_dataset import get_required_columns
from fastcxr.workflows.data.shift_reference import format_shift_warning


def predict(
    model: Pipeline,
    data: "DatasetLike | Iterable[object]",
    *,
    threshold: Threshold = None,
    positive: LabelNames = None,
    keep: str | Sequence[str] = (),
    answer_unsure: bool = False,
) -> pd.DataFrame:
    """Return the columns path, prediction and one p_<label> per class or finding, for every row of `data`.

    The prediction is a class, the findings joined by "|", or a score.

    If an image is unreadable, its row is empty and a last column, error, gives the cause. If `check_view` rejects an
    image, or its lung confidence is low, a column, unsure, flags it, and a column, unsure_reason, gives the cause.

    If the model records a held-out AUC below 0.65 for some findings, a column, unreliable, lists them in every row.

    Parameters
    ----------
    model : Pipeline
        From `train` or `load_model`.
    data : Dataset, any input of `load_dataset`, or images
        Images are a stack, or a sequence of arrays, PIL images, bytes and paths. Their path is "image <index>".
    threshold : float or dict, optional
        The minimum probability of a positive prediction, which replaces the model's threshold. A dict has one
        per finding, as in {"Effusion": 0.3}.
    positive : str, optional
        The class that `threshold` applies to, if the model has two classes and was trained without `positive`.
    keep : str or sequence of str
        The columns of `data` to copy to the result, or "all".
    answer_unsure : bool
        Also predict unsure images. By default, a model returns "unsure" for a rejected view if it was trained on
        frontal chest views, and for low lung confidence if it requires the lungs.

    Returns
    -------
    DataFrame
        Its `attrs["shift"]` has `detected`, `p_value`, `distance` and `image_count`; None if the test did not run.
        `attrs["unreliable"]` has the AUC of each unreliable finding.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> model = fastcxr.train(manifest, "aligned", positive="opacity")
    >>> list(fastcxr.predict(model, "phantoms/clear").columns)
    ['path', 'prediction', 'p_clear', 'p_opacity']
    """
    task, dataset = get_model_task(model, positive), ensure_image_dataset(data)
    column_names = ["path", "prediction", *task.encoder.probability_columns]
    unreliable_findings = get_unreliable_findings(model)
    caution_columns = {"unreliable": ["|".join(unreliable_findings)] * len(dataset)} if unreliable_findings else {}
    reserved_names = [*column_names, *caution_columns, "unsure", "unsure_reason", "error", "evidence", "evidence_for"]
    kept_columns = _select_kept_columns(dataset, keep, reserved_names)
    if threshold is not None:
        task.validate_threshold(threshold)  # like the covariates, before any image is read
    covariates = dataset.select_columns(get_required_columns(model[1:]))
    if encoder := getattr(model[-1], "encoder_", None):
        encoder.transform(covariates)

    predictor, overlap = BatchPredictor(model, task, threshold, answer_unsure), _OverlapCounter(model, dataset)
    reportable_records: dict[int, ImageRecord] = {}
    image_keys = np.zeros(len(dataset), dtype=np.int64)
    [stored_columns] = prepare_extractor(model[:1], [dataset], fall_back=True)
    for rows, subset, batch, _ in iterate_features(model[:1], dataset, stored_columns):
        predictor.add_batch(subset, batch)
        overlap.add_batch(rows, subset, batch)
        reportable_records.update(pair for pair in zip(rows, batch.outcomes, strict=True) if is_reportable(pair[1]))
        image_keys[rows.start : rows.stop] = [hash(image_record.fingerprint) for image_record in batch.outcomes]
    is_failed, unsure_reasons = np.zeros(len(dataset), dtype=bool), np.full(len(dataset), "", dtype=object)
    is_failed[list(reportable_records)] = [bool(image_record.error) for image_record in reportable_records.values()]
    unsure_reasons[list(reportable_records)] = list(map(format_unsure_reason, reportable_records.values()))

    y_pred, probabilities = _expand_predictions(model, task, predictor, is_failed)
    columns = dict(zip(column_names, [dataset.names, y_pred, *probabilities.T], strict=True))
    columns |= caution_columns | kept_columns
    if (is_unsure := unsure_reasons != "").any():
        columns |= {"unsure": is_unsure | is_failed, "unsure_reason": unsure_reasons}
    if report := report_image_records(reportable_records, len(dataset), dataset.format_row):
        log.warning(report)
        columns["error"] = [
            reportable_records[row].error if row in reportable_records else "" for row in range(len(dataset))
        ]
    if overlap.count:
        log.warning(
            f"The model was trained on {format_count(overlap.count, 'image')} of the input, or on duplicates. "
            "Their probabilities are optimistically biased."
        )
    if overlap.pretraining_count:
        log.warning(
            f"The model's features were pretrained on at least {format_count(overlap.pretraining_count, 'image')} of "
            "the input, or on their patients. Their probabilities are optimistically biased."
        )
    warn_if_no_signal(model)
    log_cautions(model, predicts_no_finding=task.is_multilabel and NO_FINDING in y_pred)
    patients = dataset.role("patient") or [""] * len(dataset)
    groups = np.where(list(map(bool, patients)), list(map(hash, patients)), image_keys)
    shift = predictor.detect_shift(groups[~is_failed], has_patients=all(patients))
    if shift and shift.detected:
        log.warning(format_shift_warning(shift, get_training_record(model)))
    table = pd.DataFrame(columns).infer_objects()
    table.attrs["shift"] = shift and asdict(shift)
    table.attrs["unreliable"] = unreliable_findings
    return table


def _expand_predictions(
    model: Pipeline, task: Task, predictor: BatchPredictor, is_failed: Flags
) -> tuple[NDArray[Any], Floats]:
    """Return the prediction and probabilities of every row, with placeholders where `is_failed` is true."""
    probabilities = np.full((len(is_failed), len(task.encoder.probability_columns)), np.nan)
    y_pred = np.full(len(is_failed), task.encoder.get_placeholder(""), dtype=object)
    if not is_failed.all():
        predictions = predictor.get_predictions()
        readable = np.flatnonzero(~is_failed)
        probabilities[readable] = predictions.probabilities
        y_pred[readable] = task.encoder.decode_predictions(model, predictions.predicted)
        y_pred[readable[predictions.withheld]] = task.encoder.get_placeholder(UNSURE_LABEL)
    return y_pred, probabilities


class _OverlapCounter:
    """Counts the rows of `dataset` that the model was trained or pretrained on, given all its batches in order."""

    def __init__(self, model: Pipeline, dataset: Dataset) -> None:
        self._training, self._dataset = get_training_record(model), dataset
        self._pending: list[ExtractedBatch] = []
        self._pretraining_hashes = collect_pretraining_hashes(model[0].get_extractors())
        self._first_pending_row = self.count = self.pretraining_count = 0

    def add_batch(self, rows: range, subset: Dataset, batch: ExtractedBatch) -> None:
        # A search for copies among the pretraining images would cost as much as the prediction itself.
        matches = [match_without_search(hashes, subset, batch.outcomes) for hashes in self._pretraining_hashes]
        self.pretraining_count += int(np.any(matches, axis=0).sum())
        if self._training is None:
            return
        self._pending.append(batch._replace(features=None))
        pending_rows = range(self._first_pending_row, rows.stop)
        # A search costs at least the size of the training set, so queries are buffered until they reach half that size.
        if 2 * len(pending_rows) < len(self._training.hashes.sign_bits) and rows.stop < len(self._dataset):
            return
        records = [image_record for pending in self._pending for image_record in pending.outcomes]
        perceptual_hashes = np.concatenate([pending.perceptual_hashes for pending in self._pending])
        overlap = find_overlap(self._training.hashes, self._dataset.take(pending_rows), records, perceptual_hashes)
        self.count += int(overlap.images.sum())
        self._pending, self._first_pending_row = [], rows.stop


def _select_kept_columns(dataset: Dataset, keep: str | Sequence[str], reserved_names: list[str]) -> dict[str, Any]:
    """Return the columns of `dataset` named in `keep`, prefixing "input_" to any name in `reserved_names`."""
    names = [name.strip() for name in keep.split(",")] if isinstance(keep, str) else list(keep)
    if names == ["all"]:
        names = [name for name in dataset.table.columns if name != dataset.roles["path"]]
    return {
        f"input_{name}" if name in reserved_names else str(name): values
        for name, values in dataset.select_columns(names).items()
    }
