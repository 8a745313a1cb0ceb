"""Encodes one class per image: its label or, if `positive_labels` is set, whether it has one of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.labels import is_similar_label, is_unknown_label, split_labels
from fastcxr.exceptions import InputError
from fastcxr.model_selection.folds import count_groups_per_class
from fastcxr.models.types import TargetArray
from fastcxr.tables.values import normalize_category
from fastcxr.tasks.encoders.base import BinaryLabels, EncodedLabels, LabelEncoder, RecordEntries
from fastcxr.tasks.encoders.label_map import MappedLabels, RowLabels, apply_label_map, is_mapped


@dataclass(frozen=True)
class MulticlassEncoder(LabelEncoder):
    """Encodes each row's class as an index into `names`, or as -1 if `label_map` excludes the row."""

    label_type = "classes"

    positive_labels: tuple[str, ...] = ()

    @property
    def positive(self) -> str | None:
        return "+".join(self.positive_labels) or None

    @property
    def _known_names(self) -> tuple[str, ...]:
        return (*self.names, *self.positive_labels) if self.names else ()

    def to_record(self) -> RecordEntries:
        return super().to_record() | {"positive_labels": self.positive_labels}

    def encode_inputs(self, combined: Dataset, inputs: Sequence[Dataset]) -> tuple[Self, EncodedLabels]:
        if unlabelled := [test.origin for test in inputs[1:] if "label" not in test.roles]:
            raise InputError(
                f"The test set {unlabelled[0]} has no labels, so it cannot be scored. Use `fastcxr predict`."
            )
        # A table spells its labels consistently, so one that occurs only in its test rows is not treated as unseen.
        return self.encode(combined, len(inputs[0]))

    def encode(self, dataset: Dataset, training_row_count: int | None = None) -> tuple[Self, EncodedLabels]:
        """Return the fitted encoder and `y_true`. Only the first `training_row_count` rows add to `labels_seen`."""
        is_fitted = bool(self.names)
        labels = MappedLabels(dataset, self.label_map, self._known_names)
        encoder = self if is_fitted else replace(self, positive_labels=labels.resolve_names(self.positive_labels))
        class_by_row = encoder._assign_classes(labels.included_rows)
        class_names = set(class_by_row.values())
        training_rows = set(labels.row_labels[:training_row_count]) & set(labels.included_rows)
        training_labels = sorted({label for row in training_rows for label in row})

        if encoder.positive is not None:
            labels.validate_negative_labels(encoder.positive_labels, self.labels_seen if is_fitted else training_labels)
        elif not is_fitted:
            self._warn_about_missing_value_classes(class_names)
        elif unseen_names := sorted(class_names - set(self.names)):
            self._validate_new_classes(unseen_names)

        names = tuple(sorted({*self.names, *class_names}))
        if len(names) < 2:
            raise InputError(
                f"Every row has the class {names[0]!r}, but at least 2 classes are required. Check the row filters."
            )
        index_by_row = {row: names.index(name) for row, name in class_by_row.items()}
        y_true = np.array([index_by_row.get(row, -1) for row in labels.row_labels], dtype=np.intp)
        labels.log_excluded_rows()
        if is_fitted and self.labels_seen is None:
            labels_seen = None
        else:
            labels_seen = tuple(sorted({*(self.labels_seen or ()), *training_labels}))
        return replace(encoder, names=names, labels_seen=labels_seen), y_true

    def _assign_classes(self, names_by_row: dict[RowLabels, set[str]]) -> dict[RowLabels, str]:
        """Return the class name for each key of `names_by_row`, whose values are the mapped labels."""
        if self.positive is None:
            if multilabel_rows := sorted(row for row, names in names_by_row.items() if len(names) > 1):
                raise InputError(
                    f"Some rows have several findings, such as {'|'.join(multilabel_rows[0])!r}. Train on all with "
                    f"{format_parameter('findings', 'all')}, select one with {format_parameter('positive')}, or filter "
                    f"for rows with one finding with {format_parameter('where')}."
                )
            return {row: min(names) for row, names in names_by_row.items()}
        negative_rows = {row for row, names in names_by_row.items() if names.isdisjoint(self.positive_labels)}
        fitted_negative_names = set(self.names) - {self.positive}
        negative_names = fitted_negative_names or {name for row in negative_rows for name in names_by_row[row]}
        default_name = "rest" if self.positive == "other" else "other"
        negative_class = min(negative_names) if len(negative_names) == 1 else default_name
        return {row: negative_class if row in negative_rows else self.positive for row in names_by_row}

    def _warn_about_missing_value_classes(self, names: set[str]) -> None:
        ambiguous_names = [
            name for name in sorted(names) if is_unknown_label(name) and not is_mapped(name, self.label_map)
        ]
        is_sign_coded = set(map(normalize_category, names)) == {"1", "-1"}
        if ambiguous_names and not is_sign_coded:
            log.warning(
                format_message(
                    "The label {} may denote a missing value, but is treated as a class. Exclude its rows with {}.",
                    mark_public(format_truncated_list(map(repr, ambiguous_names))),
                    mark_public(format_parameter("map_labels", {ambiguous_names[0]: ""})),
                )
            )

    def _validate_new_classes(self, unseen_names: list[str]) -> None:
        """Raise InputError unless new classes are allowed, and each of `unseen_names` is unambiguous or mapped."""
        for name in unseen_names:
            is_ambiguous = is_unknown_label(name) or any(is_similar_label(name, known) for known in self.names)
            if self.allow_new_classes and (not is_ambiguous or is_mapped(name, self.label_map)):
                continue
            message = (
                f"The model has no class {name!r}. Its classes are {format_truncated_list(map(repr, self.names), 30)}. "
                f"Map the label to a class with {format_parameter('map_labels', {name: 'CLASS'})}, or exclude its rows "
                f"with {format_parameter('map_labels', {name: ''})}."
            )
            if self.allow_new_classes:
                message += f" To add it as a new class, use {format_parameter('map_labels', {name: name})}."
            raise InputError(message)
        new_classes = mark_public(format_truncated_list(map(repr, unseen_names)))
        log.warning(format_message("Adding the new class {} to the model.", new_classes))

    def get_label_columns(self, dataset: Dataset) -> list[str]:
        return [dataset.roles["label"], "label"]

    def get_known_mask(self, y_true: EncodedLabels) -> Flags:
        return y_true >= 0

    def get_fit_targets(self, y_true: EncodedLabels) -> TargetArray:
        return np.array(self.names, dtype=object)[y_true]

    def get_extractor_targets(self, y_true: EncodedLabels) -> TargetArray:
        return self.get_fit_targets(y_true)

    def get_regression_targets(self, y_true: EncodedLabels) -> Floats:
        return np.eye(len(self.names))[y_true]

    def binarize_labels(self, y_true: EncodedLabels) -> list[BinaryLabels]:
        class_indices = range(len(self.names)) if self.positive_index is None else [self.positive_index]
        return [BinaryLabels(self.names[index], index, y_true >= 0, y_true == index) for index in class_indices]

    def decode(self, y: EncodedLabels) -> list[str | float]:
        return list(self.get_fit_targets(y))

    def decode_predictions(self, model: Pipeline, y_pred: EncodedLabels) -> TargetArray:
        return model.classes_[y_pred]

    def get_cohort_masks(self, y_true: EncodedLabels) -> dict[str, Flags]:
        return {name: y_true == class_index for class_index, name in enumerate(self.names)}

    def count_source_labels(self, dataset: Dataset, y_true: EncodedLabels) -> dict[str, dict[str, int]]:
        row_counts = Counter(zip(y_true.tolist(), split_labels(dataset), strict=True))
        distinct_labels = {label for _, labels in row_counts for label in labels}
        mapped_names = apply_label_map(distinct_labels, self.label_map, self._known_names)
        label_counts = Counter[tuple[int, str]]()
        for (class_index, labels), row_count in row_counts.items():
            for label in labels:
                if class_index != self.positive_index or mapped_names[label] in self.positive_labels:
                    label_counts[class_index, label or "(blank)"] += row_count
        return {
            name: {label: count for (index, label), count in label_counts.most_common() if index == class_index}
            for class_index, name in enumerate(self.names)
        }

    def validate_group_counts(
        self, y_true: EncodedLabels, groups: Indices, train_mask: Flags, min_group_count: int, purpose: str
    ) -> tuple[Self, EncodedLabels]:
        group_counts = count_groups_per_class(y_true, groups, len(self.names))
        named_counts = zip(self.names, group_counts, strict=True)
        if small_classes := [f"{name!r} has {count}" for name, count in named_counts if count < min_group_count]:
            max_folds = int(group_counts.min())
            folds_hint = f"use {format_parameter('folds', max_folds)}, " if max_folds >= 3 else ""
            raise InputError(
                f"{purpose} in each class, but {format_truncated_list(small_classes)}. Add patients, {folds_hint}or "
                f"exclude or merge classes with {format_parameter('map_labels')} or {format_parameter('positive')}."
            )
        return self, y_true

    def find_underrepresented_names(self, y_true: EncodedLabels, groups: Indices) -> list[str]:
        counts = count_groups_per_class(y_true, groups, len(self.names))
        return [name for name, count in zip(self.names, counts, strict=True) if count < 2]
