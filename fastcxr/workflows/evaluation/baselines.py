"""Scores shortcut baselines, whose inputs show little or no pathology: the border, a thumbnail and file metadata."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fastcxr._utils.messages import format_count, format_message, log
from fastcxr._utils.typing import Floats, Indices
from fastcxr.base import limit_blas_threads
from fastcxr.datasets.dataset import Dataset
from fastcxr.features.base import Feature
from fastcxr.features.batch_extractor import BatchExtractor
from fastcxr.features.probes import Border, OutsideLungs, Thumbnail
from fastcxr.io.filesystem import has_storage_access
from fastcxr.io.image.types import ImageRecord
from fastcxr.linalg.scatter import compute_centered_gram
from fastcxr.metrics.bootstrap import Estimate, Flags
from fastcxr.model_selection.folds import get_training_rows
from fastcxr.models.ridge import solve_penalized_system
from fastcxr.preprocessing.combat import ComBat
from fastcxr.tables.categories import factorize_categories
from fastcxr.tasks.base import ScoredRows, Task
from fastcxr.workflows.data.prepared_dataset import PreparedDataset

PROBES: dict[str, Feature] = {"border": Border(), "outside": OutsideLungs(), "thumbnail": Thumbnail()}
DESCRIPTIONS = {
    "border": "the border alone",
    "outside": "the region outside the lungs",
    "thumbnail": "an 8 × 8 thumbnail",
    "file": "the file's size and format",
}
MAX_BASELINE_IMAGES = 4000  # beyond this, baselines use a random sample of patients
# The minimum number of standard errors above chance. It is strict because several metrics are tested.
_MIN_Z_SCORE = 2.5
_CLOSE_MARGIN_FRACTION = 0.75
_MIN_MARGIN = 0.2  # over chance; an AUC of 0.6
SERIOUS_MARGIN = 0.5  # an AUC of 0.75
_FOLD_COUNT = 5
_MIN_GRAM_FEATURES = 1000


def select_probes(dataset: Dataset) -> dict[str, Feature]:
    """Return the probes to compute in the first pass: none for a large `dataset`, whose sample is read again."""
    return PROBES if len(dataset) <= MAX_BASELINE_IMAGES else {}


def select_site_probes(is_test: Flags) -> dict[str, Feature]:
    """Return the probes to compute in the first pass, if the training and test rows are sampled separately.

    If the two samples cover at most half of the rows, decoding them again is cheaper than probing every row.
    """
    sample_size = np.minimum(np.bincount(is_test), MAX_BASELINE_IMAGES).sum()
    return PROBES if 2 * sample_size > len(is_test) else {}


def sample_baseline_rows(prepared: PreparedDataset, seed: int, rows: Indices | None = None) -> Indices:
    """Return `rows` (by default all), or a per-class sample of patients if they exceed `MAX_BASELINE_IMAGES`."""
    rows = np.arange(len(prepared.y_true)) if rows is None else rows
    if len(rows) <= MAX_BASELINE_IMAGES:
        return rows
    groups = np.unique(prepared.groups[rows], return_inverse=True)[1]
    group_ranks = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
    is_selected = np.zeros(len(rows), dtype=bool)
    cohorts = prepared.task.encoder.get_cohort_masks(prepared.y_true[rows]).values()
    for cohort_rows in map(np.flatnonzero, cohorts):
        is_selected[
            cohort_rows[np.argsort(group_ranks[cohort_rows], kind="stable")[: MAX_BASELINE_IMAGES // len(cohorts)]]
        ] = True
    log.info(format_message("The baselines use a random sample of {}.", format_count(int(is_selected.sum()), "image")))
    return rows[is_selected]


def compute_probe_features(
    prepared: PreparedDataset, rows: Indices, probes: dict[str, Feature]
) -> dict[str, NDArray[np.float32]]:
    """Return the features of each of `probes` for `rows`, reading the images again unless they are cached."""
    if all(name in prepared.features.probed for name in probes):
        return {name: prepared.features.probed[name][rows] for name in probes}
    if prepared.dataset.stored and not has_storage_access(prepared.dataset.paths):
        return {}
    features = prepared.features.extractor[0]
    batch_extractor = BatchExtractor(list(probes.values()), features.get_read_options(), compute_hashes=True)
    matrix, records, _ = batch_extractor.extract_batch(
        [prepared.dataset.paths[row] for row in rows], features.get_runtime_parameter("n_jobs")
    )
    if any(
        image_record.fingerprint != prepared.records[row].fingerprint
        for row, image_record in zip(rows, records, strict=True)
    ):
        log.warning(
            format_message(
                "Some image files of the store are missing or modified, so the checks that require pixels were skipped."
            )
        )
        return {}
    return dict(zip(probes, np.split(matrix, batch_extractor.bounds[1:-1], axis=1), strict=True))


def compute_file_features(records: Sequence[ImageRecord]) -> Floats:
    """Return the log height, log width, log aspect ratio, a square flag and the one-hot format of each image."""
    rows, columns = np.log([(image_record.rows, image_record.columns) for image_record in records]).T
    formats = encode_one_hot([image_record.decoding for image_record in records])
    return np.c_[rows, columns, np.abs(rows - columns), rows == columns, formats]


def encode_one_hot(values: Sequence[str], max_categories: int = 30) -> Floats:
    """Return indicator columns for the `max_categories` most frequent categories in `values`."""
    codes = factorize_categories(values)[1]
    frequent_codes = np.argsort(-np.bincount(codes), kind="stable")[:max_categories]
    return (codes[:, None] == frequent_codes).astype(np.float64)


class BaselineModel:
    """Cross-validated ridge regression on fixed features `X`. All folds and tasks share one Gram matrix."""

    def __init__(self, X: Any, n_jobs: int | None) -> None:
        self.X, self.n_jobs, self.gram = X, n_jobs, None
        if X.shape[1] >= _MIN_GRAM_FEATURES:  # wide features come from one extractor, so they share a scale
            with limit_blas_threads(n_jobs):
                self.gram = compute_centered_gram(X, alpha=1)
        else:
            self.X = X[:, np.ptp(X, axis=0) > 0]

    def take(self, rows: Indices) -> "BaselineModel":
        return self if len(rows) == len(self.X) else BaselineModel(self.X[rows], self.n_jobs)

    def compute_ranking_metric(
        self, task: Task, rows: ScoredRows, seed: int, sites: pd.DataFrame | None = None
    ) -> tuple[Estimate, dict[str, Estimate]]:
        """Return the out-of-fold ranking metric, overall and by class. With `sites`, each fold applies ComBat first."""
        targets, is_tested = task.encoder.get_regression_targets(rows.y_true), rows.folds >= 0
        scores = np.zeros_like(targets)
        for fold in np.unique(rows.folds[is_tested]):
            train = get_training_rows(rows.folds == fold, rows.groups)
            test = np.flatnonzero(rows.folds == fold)
            fold_model = self
            if sites is not None:
                site_column = sites.iloc[:, 0]
                combat = ComBat(sites.columns[0]).fit(self.X[train], sites=site_column.iloc[train])
                fold_model = BaselineModel(combat.transform(self.X, sites=site_column), self.n_jobs)
            known_targets = np.ma.masked_invalid(targets[train])
            scores[test] = fold_model._predict_fold(train, (known_targets - known_targets.mean(axis=0)).filled(0), test)
        return task.compute_ranking_metric(ScoredRows(*(values[is_tested] for values in rows)), scores[is_tested], seed)

    def _predict_fold(self, train: Indices, centered_targets: Floats, test: Indices) -> Floats | float:
        if not (self.X.shape[1] and len(train)):
            return 0
        with limit_blas_threads(1 if self.gram is None else self.n_jobs):
            if self.gram is not None:
                gram = self.gram[train].take(train, axis=1).T
                return self.gram[test].take(train, axis=1) @ solve_penalized_system(
                    gram, gram.diagonal().mean() or 1, centered_targets
                )
            std = self.X[train].std(axis=0, dtype=np.float64)
            X = (self.X - self.X[train].mean(axis=0, dtype=np.float64)) / np.where(std > 1e-9, std, np.inf)
            return X[test] @ solve_penalized_system(
                X[train].T @ X[train], len(train) / 10, X[train].T @ centered_targets
            )


def score_baselines(
    prepared: PreparedDataset, folds: Indices, seed: int, rows: Indices | None = None
) -> dict[str, Estimate]:
    """Return the ranking metric of each baseline on `folds`: value, low, high, and their values "by_class".

    Only `rows`, by default all, are used.
    """
    rows = sample_baseline_rows(prepared, seed, rows)
    return _score_sample(
        prepared, rows, ScoredRows(prepared.y_true[rows], prepared.groups[rows], folds[rows]), seed, PROBES
    )


def score_baselines_within(
    prepared: PreparedDataset, rows: Indices, seed: int, probes: dict[str, Feature] = PROBES
) -> dict[str, Estimate]:
    """Return the result of `score_baselines` for new folds within `rows`, ignoring all other rows."""
    rows = sample_baseline_rows(prepared, seed, rows)
    y_true, groups = prepared.y_true[rows], np.unique(prepared.groups[rows], return_inverse=True)[1]
    folds = prepared.task.assign_folds(y_true, groups, _FOLD_COUNT, seed)
    return _score_sample(prepared, rows, ScoredRows(y_true, groups, folds), seed, probes)


def _score_sample(
    prepared: PreparedDataset, rows: Indices, sample: ScoredRows, seed: int, probes: dict[str, Feature]
) -> dict[str, Estimate]:
    y_true, groups, folds = sample
    n_jobs = prepared.features.extractor[0].get_runtime_parameter("n_jobs")
    training_sets = [get_training_rows(folds == fold, groups) for fold in np.unique(folds[folds >= 0])]
    if not training_sets or any(
        prepared.task.encoder.find_underrepresented_names(y_true[train], groups[train]) for train in training_sets
    ):
        return {}
    features = compute_probe_features(prepared, rows, probes) | {
        "file": compute_file_features([prepared.records[row] for row in rows])
    }
    estimates = {
        name: BaselineModel(X, n_jobs).compute_ranking_metric(prepared.task, sample, seed)
        for name, X in features.items()
    }
    return {name: overall | {"by_class": by_class} for name, (overall, by_class) in estimates.items()}


def is_above_chance(task: Task, estimate: Estimate) -> bool:
    """Return whether `estimate` exceeds the chance level significantly, and by at least `_MIN_MARGIN`."""
    if estimate["value"] is None or estimate["low"] is None:
        return False
    standard_error = (estimate["value"] - estimate["low"]) / 1.96
    return bool(
        estimate["value"] - task.chance_level > _MIN_Z_SCORE * standard_error
        and task.compute_margin_over_chance(estimate["value"]) >= _MIN_MARGIN
    )


def is_close_to_model(task: Task, baseline: Estimate, model: Estimate) -> bool:
    """Return whether `baseline` has at least 75% of the margin over chance of `model`, and either is above chance."""
    if None in (baseline["low"], baseline["value"], model["low"]):
        return False
    if not max(baseline["low"], model["low"]) > task.chance_level:
        return False
    baseline_margin = task.compute_margin_over_chance(baseline["value"])
    return bool(baseline_margin >= _CLOSE_MARGIN_FRACTION * task.compute_margin_over_chance(model["value"]))
