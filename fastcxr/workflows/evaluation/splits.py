"""Assigns each row to the fold in which it is tested. Rows of fold -1 are used only for training."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastcxr._utils.messages import (
    Message,
    format_count,
    format_list,
    format_message,
    format_truncated_list,
    log,
    mark_public,
)
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import Flags, Indices
from fastcxr.datasets.concatenation import concatenate_datasets
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.filters import compute_filter_file_digests, select_rows
from fastcxr.datasets.public_values import redact_values
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.model_selection.folds import encode_groups, get_training_rows
from fastcxr.tables.categories import factorize_categories
from fastcxr.workflows.data.prepared_dataset import InputRows, PreparedDataset
from fastcxr.workflows.data.pretraining import MIN_TEST_PATIENTS, validate_remaining_rows
from fastcxr.workflows.evaluation.subgroups import find_standard_column

# Published splits of large datasets share a few images. Exceeding either fraction raises an error.
_MAX_EXCLUDED_FRACTION, _MAX_SHARED_FRACTION = 0.01, 0.02


class Split(NamedTuple):
    folds: Indices
    design: str  # a short description, for summaries
    external: bool = False  # whether the test images may come from another distribution than the training images
    methods_sentence: str = ""  # for the methods section of a report
    # The fold of each row that is neither tested nor trained on in that fold, else -1. None if there is no such row.
    untested_folds: Indices | None = None

    @property
    def held_out_folds(self) -> Indices:
        """The fold from whose training set each row is excluded, or -1."""
        return self.folds if self.untested_folds is None else np.maximum(self.folds, self.untested_folds)


def get_min_patients(n_folds: int) -> int:
    """Return the minimum patient count of a class: one per fold, and two per training set for calibration."""
    return 4 if n_folds == 2 else n_folds


def build_fold_split(prepared: PreparedDataset, n_folds: int, seed: int) -> Split:
    design = f"{n_folds} folds {'' if 'patient' in prepared.dataset.roles else 'NOT '}grouped by patient"
    sentence = f"Performance was estimated by stratified {n_folds}-fold cross-validation (seed {seed})."
    if not prepared.is_pretraining.any():
        folds = prepared.task.assign_folds(prepared.y_true, prepared.groups, n_folds, seed)
        return Split(folds, design, False, sentence)
    validate_remaining_rows(prepared, np.ones(len(prepared.y_true), dtype=bool), n_folds)
    folds, rows = np.full(len(prepared.y_true), -1), np.flatnonzero(~prepared.is_pretraining)
    folds[rows] = prepared.task.assign_folds(prepared.y_true[rows], encode_groups(prepared.groups[rows]), n_folds, seed)
    return Split(folds, design, False, sentence)


def build_test_rows(data: Dataset, test: Dataset | str, distinct_patients: bool) -> InputRows:
    """Return the training and test rows. `test` is a second dataset, or a filter that selects test rows of `data`."""
    if not isinstance(test, str):
        is_test = np.arange(len(data) + len(test)) >= len(data)
        return InputRows(concatenate_datasets(data, test, distinct_patients), (data, test), is_test)
    is_test = select_rows(data.table, test, data.roles, data.encoding)
    if is_test.all() or not is_test.any():
        raise ParameterError(
            f"The test filter {test!r} selects {is_test.sum():,} of {len(data):,} rows. "
            f"{format_parameter('test_where')} must select at least one row, and not all rows."
        )
    return InputRows(replace(data, digests=(*data.digests, *compute_filter_file_digests(test))), (data,), is_test)


def build_held_out_split(prepared: PreparedDataset) -> Split:
    """Return a split whose only fold is the test set, after validating that it is disjoint from the training set."""
    is_test = prepared.rows.is_test
    shares_patient = is_test & np.isin(prepared.patients, prepared.patients[~is_test])
    hint = f" If equal IDs refer to different patients, set {format_parameter('distinct_patients', True)}."
    _validate_no_shared_rows(prepared, shares_patient, "a patient ID", hint)

    train = get_training_rows(is_test, prepared.groups)
    shares_group = is_test & np.isin(prepared.groups, prepared.groups[~is_test])
    excludes_too_many = len(train) < (1 - _MAX_EXCLUDED_FRACTION) * (~is_test).sum()
    shares_too_many = shares_group.sum() > _MAX_SHARED_FRACTION * is_test.sum()
    if excludes_too_many or shares_too_many:
        _validate_no_shared_rows(prepared, shares_group, "an image, or an image of the same patient,", "")
    elif excluded_rows := np.setdiff1d(np.flatnonzero(~is_test), train).tolist():
        log.warning(
            format_message(
                "Excluded {} of patients who share an image with the test set: {}.",
                format_count(len(excluded_rows), "training image"),
                format_truncated_list(map(prepared.dataset.format_row, excluded_rows), 3),
            )
        )

    if not is_test.any():
        raise InputError(
            f"The test set has no usable image. Check {format_parameter('map_labels')}, and that its files exist."
        )
    if rare_classes := _find_rare_classes(prepared, train):
        raise InputError(
            f"The training set has fewer than 2 patients for {format_truncated_list(map(repr, rare_classes))}. "
            f"Map these labels to another class, or exclude their rows, with {format_parameter('map_labels')}."
        )
    origin = "from a separate dataset" if len(prepared.rows.inputs) > 1 else "held-out images"
    sentence = f"One model was trained on {len(train):,} of them, and tested on {is_test.sum():,} {origin}."
    return Split(np.where(is_test, 0, -1), "a held-out test set", True, sentence)


def _validate_no_shared_rows(prepared: PreparedDataset, is_shared: Flags, description: str, hint: str) -> None:
    if rows := np.flatnonzero(is_shared).tolist():
        examples = format_truncated_list(map(prepared.dataset.format_row, rows), 3)
        raise InputError(
            f"The training set shares {description} with {format_count(len(rows), 'test image')}: {examples}. "
            f"Remove them from one of the sets.{hint}"
        )


def build_source_split(prepared: PreparedDataset) -> Split:
    """Return a split with one fold per source, except sources whose removal leaves a class with too few patients.

    A source's pretraining rows are left out with it, but are not tested.
    """
    if (column := find_standard_column(prepared.dataset, "source")) is None:
        raise InputError(
            f"{format_parameter('leave_source_out')} requires a 'source' column. "
            f"Specify it with {format_parameter('source_column')}."
        )
    values = prepared.dataset.table.columns[column]
    names, sources = factorize_categories(values)
    folds = np.full(len(values), -1)
    is_testable = np.zeros(len(values), dtype=bool)
    tested_sources: list[str] = []
    for source, name in enumerate(redact_values(prepared.dataset, column, names)):
        if rare_classes := _find_rare_classes(prepared, get_training_rows(sources == source, prepared.groups)):
            log.warning(
                format_message(
                    "The source {} is not tested: the other sources have too few patients of {}.",
                    Message(repr(name), repr(name.public)),
                    mark_public(format_truncated_list(rare_classes)),
                )
            )
            continue
        is_testable |= sources == source
        if not prepared.is_pretraining[sources == source].all():
            folds[sources == source] = len(tested_sources)
            tested_sources.append(name.public)
    validate_remaining_rows(prepared, is_testable, MIN_TEST_PATIENTS)
    if not tested_sources:
        raise InputError(
            "No source can be left out, because each contains nearly all patients of some class: the label is "
            "confounded with the source. Add a source that contains both classes."
        )
    source_list = format_list(tested_sources)
    sentence = f"Each source ({source_list}) was tested in turn, with a model trained on the other sources' patients."
    design = f"each source left out in turn ({', '.join(tested_sources)})"
    is_pretraining = prepared.is_pretraining
    return Split(np.where(is_pretraining, -1, folds), design, True, sentence, np.where(is_pretraining, folds, -1))


def _find_rare_classes(prepared: PreparedDataset, train: Indices) -> list[str]:
    return prepared.task.encoder.find_underrepresented_names(prepared.y_true[train], prepared.groups[train])
