"""Encodes several findings per image, from a column that lists them or from a binary column for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.finding_columns import (
    ABSENT,
    EMPTY,
    UNKNOWN,
    find_binary_columns,
    mark_unlabeled_sources,
    read_binary_labels,
)
from fastcxr.datasets.finding_names import is_finding_name
from fastcxr.datasets.label_tables import NO_FINDING, is_no_finding_label
from fastcxr.datasets.labels import is_unknown_label
from fastcxr.exceptions import InputError, TableError
from fastcxr.model_selection.folds import count_groups
from fastcxr.tables.values import normalize_category, normalize_name
from fastcxr.tasks.encoders.base import BinaryLabels, EncodedLabels, LabelEncoder
from fastcxr.tasks.encoders.label_map import MappedLabels, apply_label_map, is_mapped

_MAX_FINDINGS = 200
_MIN_PATIENTS = 5  # positive patients, and negative patients, per finding, for any number of folds


@dataclass(frozen=True)
class MultilabelEncoder(LabelEncoder):
    """Encodes the findings as one column each: 1 if present, 0 if absent, and -1 if unknown."""

    label_type = "findings"
    exclusion_reason = "No finding is known"

    requested_names: tuple[str, ...] = ()  # empty selects all findings

    def encode(self, dataset: Dataset) -> tuple[Self, EncodedLabels]:
        binary_columns, ignored_columns = find_binary_columns(dataset)
        requested_names = self.names or self.requested_names
        name_by_column = apply_label_map(list(dataset.table.columns), self.label_map)
        column_by_name = {normalize_name(name): column for column, name in name_by_column.items() if name}
        requested_columns = [column_by_name.get(normalize_name(name)) for name in requested_names]
        has_all_columns = bool(requested_columns) and all(requested_columns)
        if "label" in dataset.roles and not has_all_columns:
            if not requested_names and len(binary_columns) > 1:
                log.info(
                    format_message(
                        "Reading the findings from the column {}. To use binary columns instead, list them in {}.",
                        mark_public(repr(dataset.roles["label"])),
                        format_parameter("findings"),
                    )
                )
            encoder, y_true = self._encode_label_column(dataset)
        else:
            if ignored_columns and not requested_names:
                log.warning(
                    format_message(
                        "These columns are not treated as findings: {}. To include them, list them in {}.",
                        mark_public(format_truncated_list(map(repr, ignored_columns), 30)),
                        format_parameter("findings"),
                    )
                )
            encoder, y_true = self._encode_binary_columns(dataset, binary_columns, name_by_column, requested_columns)
        if not encoder.names:
            raise InputError(
                f"No findings were found in {dataset.origin}. Check {format_parameter('label_column')} and the row "
                "filters."
            )
        return encoder, y_true

    def _encode_label_column(self, dataset: Dataset) -> tuple[Self, EncodedLabels]:
        """Return the fitted encoder and `y_true` from a label column that lists each row's findings."""
        labels = MappedLabels(dataset, self.label_map, self.names)
        present_names = labels.names
        finding_names = [
            name for name in sorted(present_names) if not is_no_finding_label(name) and not is_unknown_label(name)
        ]
        names = self.names or labels.resolve_names(self.requested_names) or tuple(finding_names)
        _validate_finding_count(names)
        labels_seen = tuple(sorted({label for row in labels.included_rows for label in row}))
        labels.validate_negative_labels(names, self.labels_seen if self.names else None, is_multilabel=True)
        if missing_names := [name for name in names if name not in present_names]:
            _warn_about_missing_findings(dataset, "row", missing_names)

        # Each distinct combination of labels is encoded once.
        encoding_by_row = {
            row: [UNKNOWN if name in missing_names else name in row_names for name in names]
            for row, row_names in labels.included_rows.items()
        }
        index_by_row = {row: index for index, row in enumerate(set(labels.row_labels))}
        encodings = np.array([encoding_by_row.get(row, [UNKNOWN] * len(names)) for row in index_by_row], dtype=np.int8)
        y_true = encodings[[index_by_row[row] for row in labels.row_labels]]
        labels.log_excluded_rows()
        return replace(self, names=names, labels_seen=labels_seen), y_true

    def _encode_binary_columns(
        self,
        dataset: Dataset,
        binary_columns: list[str],
        name_by_column: dict[str, str],
        requested_columns: list[str | None],
    ) -> tuple[Self, EncodedLabels]:
        """Return the fitted encoder and `y_true` from one binary column per finding."""
        names, columns = self._select_columns(dataset, binary_columns, name_by_column, requested_columns)
        labels_by_column = {
            column: read_binary_labels(dataset, column, self.label_map)
            for column in {*binary_columns, *filter(None, columns)}
        }
        y_true = np.full((len(dataset), len(names)), UNKNOWN, dtype=np.int8)
        for index, column in enumerate(columns):
            if column:
                y_true[:, index] = mark_unlabeled_sources(dataset, column, labels_by_column[column])
        _reject_conflicting_rows(dataset, y_true)

        # A column such as `died`, which has a value in every row, is no evidence that an image was annotated.
        annotations = {
            column: values
            for column, values in labels_by_column.items()
            if column in columns or is_finding_name(column) or is_no_finding_label(column) or (values == EMPTY).any()
        }
        unannotated_rows = _find_unannotated_rows(dataset, annotations)
        y_true[unannotated_rows] = UNKNOWN
        _log_incomplete_labels(np.delete(y_true, unannotated_rows, axis=0), [bool(column) for column in columns])
        return replace(self, names=names, labels_seen=None), np.where(y_true == EMPTY, ABSENT, y_true)

    def _select_columns(
        self,
        dataset: Dataset,
        binary_columns: list[str],
        name_by_column: dict[str, str],
        requested_columns: list[str | None],
    ) -> tuple[tuple[str, ...], Sequence[str | None]]:
        """Return the finding names and their columns. A fitted finding that `dataset` lacks has the column None."""
        requested = zip(self.names or self.requested_names, requested_columns, strict=True)
        missing_names = [name for name, column in requested if column is None]
        if (missing_names and not self.names) or not any(requested_columns or binary_columns):
            missing_text = f"column {format_truncated_list(map(repr, missing_names))}"
            raise InputError(
                f"Found no label column and no {missing_text if missing_names else 'binary column'} in "
                f"{dataset.origin}. The columns are: {format_truncated_list(dataset.table.columns, 40)}. "
                f"Select the column that lists the findings with {format_parameter('label_column')}."
            )
        if missing_names:
            _warn_about_missing_findings(dataset, "column", missing_names)

        columns: Sequence[str | None] = requested_columns
        if not requested_columns:
            columns = finding_columns = [
                column for column in binary_columns if name_by_column[column] and not is_no_finding_label(column)
            ]
            self._validate_finding_columns(finding_columns)
        names = self.names or tuple(name_by_column[column] for column in columns if column is not None)
        _validate_finding_count(names)
        name_counts = Counter(map(normalize_name, name_by_column.values()))
        if duplicate_names := [name for name in names if name_counts[normalize_name(name)] > 1]:
            raise InputError(f"Several columns are named, or mapped to, {duplicate_names[0]!r}. Keep only one of them.")
        return names, columns

    def _validate_finding_columns(self, columns: list[str]) -> None:
        """Raise TableError if one of `columns`, which "all" selects, is neither a known finding nor mapped."""
        if unknown := [name for name in columns if not (is_finding_name(name) or is_mapped(name, self.label_map))]:
            raise TableError(
                f"These binary columns are not known findings: {format_truncated_list(map(repr, unknown), 30)}. "
                f"List the columns to train on, as in {format_parameter('findings', 'A,B')}. Or exclude each with "
                f"{format_parameter('map_labels', {unknown[0]: ''})}, or include it with "
                f"{format_parameter('map_labels', {unknown[0]: unknown[0]})}."
            )

    def get_known_mask(self, y_true: EncodedLabels) -> Flags:
        return np.asarray((y_true >= 0).any(axis=1))

    def get_regression_targets(self, y_true: EncodedLabels) -> Floats:
        return np.where(y_true < 0, np.nan, y_true)

    def binarize_labels(self, y_true: EncodedLabels) -> list[BinaryLabels]:
        return [
            BinaryLabels(name, index, y_true[:, index] >= 0, y_true[:, index] == 1)
            for index, name in enumerate(self.names)
        ]

    def decode(self, y: EncodedLabels) -> list[str | float]:
        # The text of each finding for the labels -1, 0 and 1.
        texts = np.array([[f"{name}?", "", name] for name in self.names], dtype=object)
        row_texts = texts[np.arange(len(self.names)), y + 1].tolist()
        return ["|".join(filter(None, row)) or NO_FINDING for row in row_texts]

    def get_cohort_masks(self, y_true: EncodedLabels) -> dict[str, Flags]:
        return dict(zip(self.names, y_true.T == 1, strict=True)) | {"none of these": (y_true != 1).all(axis=1)}

    def validate_group_counts(
        self, y_true: EncodedLabels, groups: Indices, train_mask: Flags, min_group_count: int, purpose: str
    ) -> tuple[Self, EncodedLabels]:
        if not min_group_count:
            return self, y_true
        min_group_count = max(min_group_count, _MIN_PATIENTS)
        minority_counts = _count_minority_groups(y_true[train_mask], groups[train_mask])
        rare_counts = {}
        for name, labels, count in zip(self.names, y_true.T, minority_counts, strict=True):
            if count < min_group_count:
                positive_count = count_groups(groups[train_mask & (labels == 1)])
                rare_counts[name] = f"{count}" if count == positive_count else f"{count} negative"
        rare_text = format_truncated_list((f"{name} ({count})" for name, count in rare_counts.items()), 30)
        requirement = f"{min_group_count} positive and {min_group_count} negative training patients"
        if len(rare_counts) == len(self.names):
            raise InputError(
                f"No finding has {requirement}: {rare_text}. Add patients, use fewer {format_parameter('folds')}, or "
                "check whether the label -1 means unknown."
            )
        if rare_counts:
            log.warning(
                format_message(
                    "Excluded the findings that have fewer than {}: {}.",
                    mark_public(requirement),
                    mark_public(rare_text),
                )
            )
        names = tuple(name for name in self.names if name not in rare_counts)
        encoder = replace(self, names=names, too_rare=(*self.too_rare, *rare_counts))
        return encoder, y_true[:, minority_counts >= min_group_count]

    def find_underrepresented_names(self, y_true: EncodedLabels, groups: Indices) -> list[str]:
        return [] if _count_minority_groups(y_true, groups).max() >= _MIN_PATIENTS - 1 else list(self.names)


def _warn_about_missing_findings(dataset: Dataset, axis_name: str, names: list[str]) -> None:
    """Log a warning that `dataset` has no "row" or "column" (`axis_name`) for the findings `names`."""
    log.warning(
        format_message(
            "No {} of {} has these findings, so they are not scored: {}. If they have other names there, add {}.",
            mark_public(axis_name),
            dataset.origin,
            mark_public(format_truncated_list(names, 30)),
            mark_public(format_parameter("map_labels", {"DATASET NAME": "MODEL NAME"})),
        )
    )


def _log_incomplete_labels(y_true: EncodedLabels, has_column: list[bool]) -> None:
    """Log the number of empty and of uncertain values in `y_true`, and of the rows with no known finding."""
    counts = Counter(y_true[:, has_column].ravel().tolist())
    if counts[EMPTY] or counts[UNKNOWN]:
        log.info(
            format_message(
                "In the finding columns, treating {} as absent and {} as unknown. Use {} to change this.",
                format_count(counts[EMPTY], "empty value"),
                format_count(counts[UNKNOWN], "uncertain value"),
                format_parameter("map_labels"),
            )
        )
    if row_count := int((y_true == UNKNOWN).all(axis=1).sum()):
        log.info(format_message("Excluded {} in which every finding is unknown.", format_count(row_count, "row")))


def _reject_conflicting_rows(dataset: Dataset, y_true: EncodedLabels) -> None:
    """Raise InputError if rows of `dataset` with the same path have different findings in `y_true`."""
    _, first_rows, path_indices = np.unique(dataset.paths, return_index=True, return_inverse=True)
    differs_from_first = ((y_true == 1) != (y_true[first_rows[path_indices]] == 1)).any(axis=1)
    if rows := np.flatnonzero(differs_from_first & (np.array(dataset.paths) != "")).tolist():
        row_names = format_truncated_list(map(dataset.format_row, rows), 3)
        raise InputError(
            f"Several rows have the same path but different findings: {row_names}. "
            "Put all findings of an image in one row."
        )


def _find_unannotated_rows(dataset: Dataset, labels_by_column: dict[str, NDArray[np.int8]]) -> list[int]:
    """Return the rows that are empty in every column of `labels_by_column`.

    Raise InputError if no column marks absence explicitly, because such rows may then be normal images.
    """
    is_empty = np.all([labels == EMPTY for labels in labels_by_column.values()], axis=0)
    rows: list[int] = np.flatnonzero(is_empty).tolist()
    if not rows:
        return rows
    row_names = format_truncated_list(map(dataset.format_row, rows), 3)
    problem = f"Every finding column is empty in {format_count(len(rows), 'row')}: {row_names}"
    map_to_absent = format_parameter("map_labels", {"": "0"})
    has_explicit_absence = any(
        is_no_finding_label(column) or (labels == ABSENT).any() for column, labels in labels_by_column.items()
    )
    if not has_explicit_absence:
        raise InputError(
            f"{problem}. If those images have no finding, add {map_to_absent}. Otherwise exclude them with "
            f"{format_parameter('where')}."
        )
    log.warning(
        format_message(
            "Excluded {} in which every finding column is empty: {}. If those images have no finding, add {}.",
            format_count(len(rows), "row"),
            f"{row_names}",  # as plain text, which reports omit
            mark_public(map_to_absent),
        )
    )
    return rows


def _count_minority_groups(y_true: EncodedLabels, groups: Indices) -> Indices:
    """Return, for each finding in `y_true`, the smaller of its numbers of positive and of negative `groups`."""
    return np.array([min(count_groups(groups[labels == value]) for value in (0, 1)) for labels in y_true.T])


def _validate_finding_count(names: tuple[str, ...]) -> None:
    if len({*map(normalize_category, names)}) > _MAX_FINDINGS:
        raise InputError(
            f"There are {len(names):,} findings, which exceeds the limit of {_MAX_FINDINGS}. Select a subset with "
            f"{format_parameter('findings')} or, if a label lists several findings, set "
            f"{format_parameter('label_separator')}."
        )
