"""Scores a trained model on labelled data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_count
from fastcxr.datasets.dataset import DatasetLike
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.models.calibrator import warn_if_no_signal
from fastcxr.models.cautions import log_cautions
from fastcxr.models.training_record import TrainingSite, format_recipe, get_training_record
from fastcxr.tasks.selection import LabelMap, LabelNames, get_model_task
from fastcxr.tasks.threshold_overrides import Threshold
from fastcxr.workflows.batch_prediction import BatchPredictor
from fastcxr.workflows.data.overlap import validate_model_overlap
from fastcxr.workflows.data.prepared_dataset import InputRows, prepare_dataset
from fastcxr.workflows.data.pretraining import drop_pretraining_rows, mark_pretraining_rows
from fastcxr.workflows.evaluation.baselines import score_baselines_within, select_probes
from fastcxr.workflows.evaluation.held_out import HeldOutPredictions
from fastcxr.workflows.evaluation.performance import compute_performance
from fastcxr.workflows.evaluation.result import Evaluation
from fastcxr.workflows.evaluation.splits import Split
from fastcxr.workflows.evaluation.subgroups import find_subgroups


def score(
    model: Pipeline,
    data: DatasetLike,
    *,
    positive: LabelNames = None,
    score_column: str | None = None,
    map_labels: LabelMap = None,
    threshold: Threshold = None,
    answer_unsure: bool = False,
    distinct_patients: bool = False,
    by: Sequence[str] | None = None,
    baselines: bool = True,
    seed: int = 0,
    skip_unreadable: bool = False,
) -> Evaluation:
    """Score a trained model on labelled data. Images or patients from its training set raise an error.

    Images and patients on which its features were pretrained are excluded, and counted in the result.

    Parameters
    ----------
    model : Pipeline
        From `train` or `load_model`. It supplies the task, the label map and the threshold.
    positive, threshold, answer_unsure
        As for `predict`.
    score_column : str, optional
        The column of scores, if it has another name than in training.
    data, map_labels, distinct_patients, by, baselines, seed, skip_unreadable
        As for `evaluate`. The baselines are cross-validated within `data`.

    Returns
    -------
    Evaluation
        As from `evaluate`.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> model = fastcxr.train(manifest, "aligned", positive="opacity")
    >>> others = fastcxr.write_phantom_study("others", patients=12, size=128, seed=1)
    >>> fastcxr.score(model, others, baselines=False).metrics["auc"]["value"] > 0.5
    True
    """
    dataset, task = ensure_dataset(data), get_model_task(model, positive, map_labels)
    task = task.with_score_column(score_column)
    find_subgroups(dataset, by)  # validates `by` before any image is read
    task = task.with_threshold_override(threshold)
    extractor, head, probes = model[:1], model[1:], select_probes(dataset) if baselines else {}
    predictor = BatchPredictor(model, task, threshold, answer_unsure)
    prepared = prepare_dataset(
        InputRows.from_dataset(dataset),
        task,
        extractor,
        head,
        probes=probes,
        skip_unreadable=skip_unreadable,
        consume_batch=predictor.add_batch,
    )
    readable_groups = prepared.groups
    prepared, rows = drop_pretraining_rows(mark_pretraining_rows(prepared, [extractor]))
    record = get_training_record(model)
    unchecked = validate_model_overlap(record, prepared, distinct_patients)
    warn_if_no_signal(model)
    log_cautions(model)

    training_phrase = f"on {format_count(record.image_count, 'other image')}" if record else "previously"
    methods_sentence = f"All of them were used to test a model that had been trained {training_phrase}."
    split = Split(np.zeros_like(prepared.groups), "tested with a saved model", True, methods_sentence)
    thresholds = np.array([task.get_thresholds(head, threshold)])
    predictions = predictor.get_predictions().take(rows)
    held_out = HeldOutPredictions(prepared, extractor, head, split, seed, thresholds, predictions)
    site = record.site if record and record.site else TrainingSite()
    return Evaluation(
        held_out,
        compute_performance(held_out, by),
        baselines=score_baselines_within(prepared, held_out.answered_rows, seed) if baselines else {},
        recipe=format_recipe(model),
        is_pretrained=True,
        training=record,
        training_site=site if baselines else replace(site, baselines={}),
        shift=predictor.detect_shift(readable_groups, "patient" in dataset.roles, rows),
        unchecked=unchecked,
        distinct_patients=distinct_patients,
    )
