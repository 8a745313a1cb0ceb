"""Evaluates a recipe on held-out patients."""

from collections.abc import Sequence

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.validation import validate_int
from fastcxr.datasets.dataset import DatasetLike
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.exceptions import ParameterError
from fastcxr.recipes.recipe import Grid, Recipe, expand_parameter_grid
from fastcxr.tasks.base import Task
from fastcxr.tasks.selection import LabelMap, LabelNames, create_task
from fastcxr.tasks.threshold_overrides import ALL_FINDINGS, Threshold, parse_threshold
from fastcxr.workflows.data.default_recipe import validate_default_recipe
from fastcxr.workflows.data.overlap import MISSING_PATIENT_IDS_WARNING, validate_extractor_overlap
from fastcxr.workflows.data.prepared_dataset import InputRows, PreparedDataset, prepare_dataset, split_recipe
from fastcxr.workflows.data.pretraining import drop_pretraining_rows, mark_pretraining_rows, record_exclusion
from fastcxr.workflows.data.shift_reference import detect_held_out_shift
from fastcxr.workflows.evaluation.baselines import (
    score_baselines,
    score_baselines_within,
    select_probes,
    select_site_probes,
)
from fastcxr.workflows.evaluation.factors import compute_odds_ratios
from fastcxr.workflows.evaluation.held_out import cross_validate
from fastcxr.workflows.evaluation.performance import compute_performance
from fastcxr.workflows.evaluation.result import Evaluation
from fastcxr.workflows.evaluation.sites import summarise_training_site
from fastcxr.workflows.evaluation.splits import (
    build_fold_split,
    build_held_out_split,
    build_source_split,
    build_test_rows,
    get_min_patients,
)
from fastcxr.workflows.evaluation.subgroups import find_subgroups


def evaluate(
    data: DatasetLike,
    recipe: str | Pipeline | Recipe | None = None,
    *,
    positive: LabelNames = None,
    findings: LabelNames = None,
    score_column: str | None = None,
    map_labels: LabelMap = None,
    folds: int = 10,
    seed: int = 0,
    test: "DatasetLike | None" = None,
    test_where: str | None = None,
    distinct_patients: bool = False,
    leave_source_out: bool = False,
    tune: Grid | None = None,
    by: Sequence[str] | None = None,
    target_sensitivity: float | None = None,
    target_specificity: float | None = None,
    threshold: Threshold = None,
    answer_unsure: bool = False,
    baselines: bool = True,
    skip_unreadable: bool = False,
) -> Evaluation:
    """Cross-validate a recipe. Every learned step, calibration included, is fitted inside each training fold.

    All images of a patient, and all duplicates of an image, are assigned to one fold. Images and patients on which a
    feature was pretrained may be trained on, but are never tested.

    Parameters
    ----------
    data : Dataset, or any input of `load_dataset`
        The labelled images.
    recipe : str or Pipeline, optional
        A name for `make_recipe`, or a pipeline from an image transformer to a classifier with `predict_proba`.
        The default is "chest", or "hog-dcv" for a feature store without chest features.
    positive : str or sequence of str, optional
        The labels to train and score against all others. By default, metrics are means over the classes.
    findings : "all", or names, optional
        The findings of a multilabel task, listed in the label or given as one column each. Metrics are their means.
    score_column : str, optional
        The column of a regression target. A named recipe then passes its features to ridge regression.
    map_labels : dict, optional
        A mapping of labels to classes, as in {"COVID-19": "covid", "": "normal"}. None excludes a label's rows.
    folds : int
        The number of folds.
    seed : int
        The seed of the folds, the bootstrap and a recipe given by name.
    test, test_where : optional
        Instead of cross-validating, train on `data` and score the dataset `test`, or hold out the rows that match the
        filter `test_where`. Shared patients or images raise an error.
    distinct_patients : bool
        Whether equal patient IDs in `data` and `test` refer to different patients.
    leave_source_out : bool
        Instead of using folds, test each source on a model fitted on the other sources.
    tune : dict of lists, optional
        A parameter grid, as in {"penalty": [1, 10]}. Each fold selects the parameters with the lowest inner loss.
    by : sequence of str, optional
        The columns whose subgroups are scored. By default view, sex, age and source, where they exist.
    target_sensitivity, target_specificity : float, optional
        Fit thresholds that reach one of these values on each fold's inner predictions. By default the classes have
        equal weight, and the predicted rate of a finding approximates its prevalence.
    threshold : float or dict, optional
        A probability that replaces the fitted thresholds, or one per finding, as in {"Effusion": 0.3}.
    answer_unsure : bool
        Also score the unsure images that `predict` withholds by default.
    baselines : bool
        Also score the border alone, a thumbnail, and the file's size and format.
    skip_unreadable : bool
        Skip unreadable images instead of raising an error.

    Returns
    -------
    Evaluation
        The `metrics`, `per_class`, `baselines` and `verdict`, and the held-out prediction of each row.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> result = fastcxr.evaluate(manifest, "aligned", positive="opacity", folds=3)
    >>> list(result.metrics["auc"])
    ['value', 'low', 'high']
    """
    folds, seed = validate_int(folds, "folds", min_value=2), validate_int(seed, "seed", min_value=0)
    task = create_task(positive, map_labels, target_sensitivity, findings, score_column, target_specificity)
    task = task.with_threshold_override(threshold)
    _validate_threshold_source(task, threshold)
    has_test_set = test is not None or test_where is not None
    if (test is not None) + (test_where is not None) + leave_source_out > 1:
        raise ParameterError(
            f"{format_parameter('test')}, {format_parameter('test_where')} and {format_parameter('leave_source_out')} "
            "are mutually exclusive. Set at most one of them."
        )
    rows = InputRows.from_dataset(ensure_dataset(data))
    if has_test_set:
        test_rows = (test_where or "") if test is None else ensure_dataset(test)
        rows = build_test_rows(rows.dataset, test_rows, distinct_patients)
    find_subgroups(rows.dataset, by)  # validates `by` before any image is read
    recipe = Recipe.from_spec(recipe, seed).with_inputs(*rows.inputs)
    grid_points = expand_parameter_grid({"": recipe}, tune, task.adapt_recipe)
    candidates = [split_recipe(candidate, rows) for _, _, candidate in grid_points]

    min_patients, purpose = get_min_patients(folds), f"evaluating in {folds} folds"
    if has_test_set or leave_source_out:
        min_patients, purpose = 2, "training"
    probes = select_site_probes(rows.is_test) if has_test_set else select_probes(rows.dataset)
    prepared = prepare_dataset(
        rows,
        task,
        *candidates[0],
        min_patients=min_patients,
        purpose=purpose,
        probes=probes if baselines else {},
        skip_unreadable=skip_unreadable,
    )
    validate_default_recipe(grid_points[0][2], prepared, answer_unsure)
    unchecked = validate_extractor_overlap(prepared, distinct_patients)
    prepared = mark_pretraining_rows(prepared, [extractor for extractor, _ in candidates])

    if has_test_set:
        prepared, _ = drop_pretraining_rows(prepared, prepared.rows.is_test)
        split = build_held_out_split(prepared)
    else:
        split = build_source_split(prepared) if leave_source_out else build_fold_split(prepared, folds, seed)
        prepared = record_exclusion(prepared)
    held_out, best_indices = cross_validate(prepared, candidates, split, seed, answer_unsure)
    prepared.features.products.clear()
    performance = compute_performance(held_out, by)
    factors = compute_odds_ratios(held_out.prepared, held_out.head, held_out.is_training_only if has_test_set else None)

    if has_test_set:  # as in `score`, the training set and the test set are checked separately
        is_training = held_out.is_training_only
        unchecked = unchecked or _check_patient_columns(prepared, distinct_patients)
        shift = detect_held_out_shift(prepared, is_training, split.folds >= 0)
        training_site = summarise_training_site(prepared, np.flatnonzero(is_training), baselines)
        baseline_scores = score_baselines_within(prepared, held_out.answered_rows, seed) if baselines else {}
    else:
        shift, training_site = None, None
        # A baseline must not learn from the untested rows of the source that it is tested on.
        baseline_rows = np.flatnonzero(split.folds == split.held_out_folds)
        baseline_scores = score_baselines(prepared, split.folds, seed, baseline_rows) if baselines else {}

    return Evaluation(
        held_out,
        performance,
        recipe=recipe.format_label(tune or ()),
        baselines=baseline_scores,
        factors=factors,
        training_site=training_site,
        shift=shift,
        unchecked=unchecked,
        distinct_patients=distinct_patients,
        parameter_grid=tune or {},
        chosen=[grid_points[index][1] for index in best_indices] if tune else [],
    )


def _validate_threshold_source(task: Task, threshold: Threshold) -> None:
    overrides = parse_threshold(threshold)
    if (task.sensitivity or task.specificity) and overrides and (ALL_FINDINGS in overrides or task.positive):
        raise ParameterError(
            f"{format_parameter('threshold')} conflicts with {format_parameter('target_sensitivity')} and "
            f"{format_parameter('target_specificity')}, which fit the same threshold. Set only one of them."
        )


def _check_patient_columns(prepared: PreparedDataset, distinct_patients: bool) -> str:
    """Return a warning if the training and test sets may share patients unnoticed, else an empty string."""
    is_checked = distinct_patients or all("patient" in dataset.roles for dataset in prepared.rows.inputs)
    return "" if is_checked else MISSING_PATIENT_IDS_WARNING
