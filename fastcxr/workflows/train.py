"""Trains a recipe on a dataset."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr.datasets.dataset import DatasetLike
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.datasets.privacy import compute_key_id
from fastcxr.features.parameters import to_json_value
from fastcxr.models.calibrator import get_calibrator, warn_if_no_signal
from fastcxr.models.training_record import (
    ShiftReference,
    TrainingHashes,
    TrainingRecord,
    TrainingSite,
    UpdateState,
    get_training_record,
)
from fastcxr.recipes.recipe import Grid, Recipe, expand_parameter_grid
from fastcxr.tasks.selection import LabelMap, LabelNames, create_task
from fastcxr.workflows.data.default_recipe import validate_default_recipe
from fastcxr.workflows.data.overlap import (
    compute_row_hashes,
    merge_hashes,
    validate_extractor_overlap,
)
from fastcxr.workflows.data.prepared_dataset import InputRows, PreparedDataset, prepare_dataset, split_recipe
from fastcxr.workflows.data.pretraining import log_calibration_rows, mark_pretraining_rows
from fastcxr.workflows.data.shift_reference import build_dataset_reference
from fastcxr.workflows.evaluation.baselines import PROBES, select_site_probes
from fastcxr.workflows.evaluation.sites import summarise_training_site
from fastcxr.workflows.update import build_update_state, get_updatable_dcv


class _FittedCandidate(NamedTuple):
    model: Pipeline
    parameters: dict[str, Any]
    loss: float
    shift_reference: ShiftReference | None
    update_state: UpdateState | None


def train(
    data: DatasetLike,
    recipe: str | Pipeline | Recipe | None = None,
    *,
    positive: LabelNames = None,
    findings: LabelNames = None,
    score_column: str | None = None,
    map_labels: LabelMap = None,
    target_sensitivity: float | None = None,
    target_specificity: float | None = None,
    tune: Grid | None = None,
    updatable: bool = False,
    baselines: bool = True,
    skip_unreadable: bool = False,
) -> Pipeline:
    """Fit `recipe` on all rows of `data`. The calibration folds are grouped by patient and by duplicate image.

    Parameters
    ----------
    data : Dataset, or any input of `load_dataset`
        The labelled images.
    recipe : str or Pipeline, optional
        A name for `make_recipe`, or a pipeline that starts with an image transformer. It is not changed. The
        default is as for `evaluate`.
    positive, findings, score_column, map_labels, target_sensitivity, target_specificity
        As for `evaluate`. The model stores them.
    tune : dict of lists, optional
        A parameter grid. The parameters with the lowest loss on the inner folds are selected.
    updatable : bool
        Store the state that `update` requires. It is large, and contains the features of every training image.
    baselines : bool
        Cross-validate the baselines within `data` and record them, so that `score` can report a shortcut in it.
        For a feature store, whose images are not read, only the file baseline is recorded.
    skip_unreadable : bool
        Skip unreadable images instead of raising an error.

    Returns
    -------
    Pipeline
        Fitted. Its `training_` records the counts, hashes of the training images and patients, and a
        summary of its features for shift detection.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> model = fastcxr.train(manifest, "aligned", positive="opacity")
    >>> model.training_["patients"]
    12
    """
    rows = InputRows.from_dataset(ensure_dataset(data))
    compute_key_id()  # an unusable key file fails before any image is read
    task = create_task(positive, map_labels, target_sensitivity, findings, score_column, target_specificity)
    recipe = Recipe.from_spec(recipe).with_inputs(rows.dataset)
    grid_points = expand_parameter_grid({"": recipe}, tune, task.adapt_recipe)
    candidates = [split_recipe(candidate, rows) for _, _, candidate in grid_points]
    if updatable:
        for extractor, head in candidates:
            get_updatable_dcv(Pipeline(extractor.steps + head.steps)).set_params(keep_state=True)
    probes = select_site_probes(rows.is_test) if baselines else {}
    prepared = prepare_dataset(
        rows, task, *candidates[0], min_patients=2, purpose="training", probes=probes, skip_unreadable=skip_unreadable
    )
    validate_default_recipe(grid_points[0][2], prepared)
    prepared = mark_pretraining_rows(prepared, [extractor for extractor, _ in candidates])
    hashes = [compute_row_hashes(prepared.dataset, prepared.records, prepared.perceptual_hashes)]
    if extractor_record := get_training_record(prepared.features.extractor):
        validate_extractor_overlap(prepared)
        hashes.append(extractor_record.hashes)
    # A store must suffice for training, so it gets only the baseline that needs no pixels.
    site_probes = {} if rows.dataset.stored else PROBES
    site = summarise_training_site(prepared, np.arange(len(prepared.y_true)), baselines, site_probes)
    log_calibration_rows(prepared.is_pretraining, site.leaked_labels)

    best: _FittedCandidate | None = None
    for (_, parameters, _), (extractor, head) in zip(grid_points, candidates, strict=True):
        prepared = prepared.with_features(extractor)
        model, X = prepared.fit(prepared.task.configure_head(head))
        loss = get_calibrator(model).get_inner_loss() if tune else 0
        if best is None or loss < best.loss:
            update_state = build_update_state(get_updatable_dcv(model), X, prepared, hashes[0]) if updatable else None
            best = _FittedCandidate(model, parameters, loss, build_dataset_reference(prepared, X), update_state)
    assert best is not None
    best.model.training_ = _build_record(prepared, best, site, merge_hashes(*hashes), recipe.format_label(tune or ()))
    warn_if_no_signal(best.model)
    return best.model


def _build_record(
    prepared: PreparedDataset, best: _FittedCandidate, site: TrainingSite, hashes: TrainingHashes, recipe_label: str
) -> TrainingRecord:
    parameters = {
        name: value if isinstance(value, tuple) else to_json_value(value) for name, value in best.parameters.items()
    }
    return TrainingRecord(
        manifest_sha256=prepared.dataset.sha256,
        image_count=len(prepared.y_true),
        patient_count=len(np.unique(prepared.patients)),
        is_grouped_by_patient="patient" in prepared.dataset.roles,
        images_per_class=prepared.task.encoder.count_cohorts(prepared.y_true),
        label_counts=prepared.label_counts,
        unsure_count=int(prepared.is_unsure.sum()),
        skipped_count=len(prepared.failures),
        **prepared.task.to_record(),
        recipe=recipe_label,
        tuned_parameters=parameters,
        hashes=hashes,
        site=site,
        shift_reference=best.shift_reference,
        update_state=best.update_state,
    )
