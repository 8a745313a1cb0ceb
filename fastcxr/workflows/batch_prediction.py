"""Applies a trained model to one batch of features at a time, keeping only the predictions."""

import numpy as np
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from fastcxr._utils.matrix import take_rows
from fastcxr._utils.typing import Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.features.batch_extractor import ExtractedBatch, find_withheld
from fastcxr.linalg.samples import Samples
from fastcxr.models.image_pipeline import get_requires_frontal
from fastcxr.models.shift import ShiftResult, compute_sketches, detect_shift
from fastcxr.models.training_record import get_training_record
from fastcxr.tasks.base import Task
from fastcxr.tasks.predictions import Predictions, concatenate_predictions
from fastcxr.tasks.threshold_overrides import Threshold
from fastcxr.workflows.data.prepared_dataset import get_required_columns


class BatchPredictor:
    """Accumulates the predictions for readable rows, in the order in which batches are added."""

    def __init__(self, model: Pipeline, task: Task, threshold: Threshold, answer_unsure: bool) -> None:
        self._model, self._task, self._threshold, self._answer_unsure = model, task, threshold, answer_unsure
        self._head = model[1:]
        self._columns = get_required_columns(self._head)
        record = get_training_record(model)
        self._reference = record.shift_reference if record else None
        self._batches: list[Predictions] = []
        self._directions: list[NDArray[np.float32]] = []

    def add_batch(self, dataset: Dataset, batch: ExtractedBatch) -> None:
        readable = np.flatnonzero([not image_record.error for image_record in batch.outcomes])
        if not len(readable):
            return
        matrix = batch.features if len(readable) == len(dataset) else take_rows(batch.features, readable)
        X = Samples(matrix, dataset.select_columns(self._columns).iloc[readable]) if self._columns else matrix
        extractors, requires_frontal = self._model[0].get_extractors(), get_requires_frontal(self._model)
        withheld = find_withheld(batch.outcomes, extractors, self._answer_unsure, requires_frontal)[readable]
        self._batches.append(self._task.predict(self._head, X, self._threshold).withhold_rows(withheld))
        if self._reference:
            for _, reducer in self._model.steps[1 : self._reference.step_count]:
                matrix = reducer.transform(matrix)
            self._directions.append(self._reference.summary.compute_directions(compute_sketches(matrix)))

    def get_predictions(self) -> Predictions:
        """Return the predictions for the readable rows, of which there must be at least one."""
        return concatenate_predictions(self._batches)

    def detect_shift(self, groups: Indices, has_patients: bool, rows: Indices | None = None) -> ShiftResult | None:
        """Test the non-withheld rows for distribution shift, given the `groups` of the readable rows.

        Only `rows`, by default all, are tested. Return None if the model has no shift reference, or every row was
        withheld.
        """
        if not (self._reference and self._batches):
            return None
        directions = np.concatenate(self._directions)
        is_answered = ~np.concatenate([batch.withheld for batch in self._batches]) & np.isfinite(directions[:, 0])
        if rows is not None:
            is_answered &= np.bincount(rows, minlength=len(groups)) > 0
        if not is_answered.any():
            return None
        directions = directions if is_answered.all() else directions[is_answered]
        return detect_shift(self._reference.summary, directions, groups[is_answered], has_patients)
