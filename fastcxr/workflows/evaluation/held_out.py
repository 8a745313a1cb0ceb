"""Cross-validates candidate pipelines, and stores their held-out predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.exceptions import InputError
from fastcxr.metrics.bootstrap import RESAMPLE_COUNT, Estimates
from fastcxr.model_selection.folds import fit_folds, get_training_rows
from fastcxr.models.calibrator import get_calibrator
from fastcxr.tasks.base import ScoredRows
from fastcxr.tasks.predictions import Predictions, scatter_predictions, select_predictions
from fastcxr.workflows.data.prepared_dataset import PreparedDataset
from fastcxr.workflows.evaluation.splits import Split


@dataclass(frozen=True)
class HeldOutPredictions:
    """The predictions for the test rows of `split`, with the labels and groups for scoring them."""

    prepared: PreparedDataset
    extractor: Pipeline  # with `head`, the first fold's steps; `head` is fitted
    head: Pipeline
    split: Split
    seed: int  # of the bootstrap
    thresholds: Floats  # of each fold, for the positive class or for each finding
    outputs: Predictions  # for every row of `prepared`

    def __post_init__(self) -> None:
        if not len(self.answered_rows):
            raise InputError(
                f"All {len(self.test_rows):,} test images are withheld as unsure: they may not be upright frontal "
                f"chest radiographs. See `fastcxr lungs`, set {format_parameter('answer_unsure', True)}, or train "
                f"with {format_parameter('recipe', 'hog-dcv')}, which needs no lungs."
            )

    @cached_property
    def test_rows(self) -> Indices:
        return np.flatnonzero(self.split.folds >= 0)

    @cached_property
    def answered_rows(self) -> Indices:
        """The test rows that are not withheld."""
        return self.test_rows[~self.outputs.withheld[self.test_rows]]

    @property
    def is_training_only(self) -> Flags:
        """The mask of rows that are used for training and never for testing."""
        folds, held_out_folds = self.split.folds, self.split.held_out_folds
        is_trained = np.zeros(len(folds), dtype=bool)
        if folds.min() >= 0:
            return is_trained
        for fold in range(folds.max() + 1):
            is_trained[get_training_rows(held_out_folds == fold, self.prepared.groups)] = True
        return is_trained & (folds < 0)

    def get_scored_rows(self, rows: Indices) -> ScoredRows:
        return ScoredRows(self.prepared.y_true[rows], self.prepared.groups[rows], self.split.folds[rows])

    def score_rows(self, rows: Indices, resamples: int = RESAMPLE_COUNT) -> tuple[Estimates, dict[str, Any]]:
        """Return the metrics of the test rows `rows`, overall and by class."""
        return self.prepared.task.compute_metrics(
            self.get_scored_rows(rows), self.outputs.take(rows), self.seed, resamples
        )


class _CandidateRun(NamedTuple):
    outputs: Predictions
    losses: Floats  # of each fold, on its training rows alone
    thresholds: Floats
    first_head: Pipeline  # the first fold's steps, fitted


def cross_validate(
    prepared: PreparedDataset,
    candidates: Sequence[tuple[Pipeline, Pipeline]],
    split: Split,
    seed: int,
    answer_unsure: bool = False,
) -> tuple[HeldOutPredictions, Indices]:
    """Return the held-out predictions, and the index of the candidate that each fold chose by its inner loss."""
    runs, candidate_data = [], prepared
    for extractor, head in candidates:
        candidate_data = candidate_data.with_features(extractor)
        head = prepared.task.configure_head(head)
        runs.append(_run_candidate(candidate_data, head, split, answer_unsure, len(candidates) > 1))
    best_indices = np.argmin([run.losses for run in runs], axis=0)
    held_out = HeldOutPredictions(
        prepared=replace(prepared, records=candidate_data.records),
        extractor=candidates[best_indices[0]][0],
        head=runs[best_indices[0]].first_head,
        split=split,
        seed=seed,
        thresholds=np.array([runs[index].thresholds[fold] for fold, index in enumerate(best_indices)]),
        outputs=select_predictions([run.outputs for run in runs], best_indices[split.folds]),
    )
    return held_out, best_indices


def _run_candidate(
    prepared: PreparedDataset, head: Pipeline, split: Split, answer_unsure: bool, is_tuning: bool
) -> _CandidateRun:
    task, first_head, folds = prepared.task, None, split.held_out_folds
    fold_outputs, fold_rows, losses, thresholds = [], [], [], []
    for fold in fit_folds(
        head, prepared.get_samples(head), prepared.labels, prepared.groups, folds, prepared.features.products
    ):
        task.finalize_model(fold.model)
        first_head = first_head or fold.model
        test_rows = fold.test[split.folds[fold.test] >= 0]
        fold_outputs.append(task.predict(fold.model, fold.take_rows(test_rows), task.threshold_override))
        fold_rows.append(test_rows)
        losses.append(get_calibrator(fold.model).get_inner_loss() if is_tuning else 0)
        thresholds.append(task.get_thresholds(fold.model, task.threshold_override))
    outputs = scatter_predictions(fold_outputs, fold_rows, len(folds)).withhold_rows(
        prepared.find_withheld(answer_unsure)
    )
    assert first_head is not None
    return _CandidateRun(outputs, np.array(losses), np.array(thresholds), first_head)
