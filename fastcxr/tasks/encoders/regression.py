"""Encodes a number per image, such as a severity grade."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastcxr._utils.messages import format_count, format_message, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import InputError
from fastcxr.model_selection.folds import count_groups
from fastcxr.models.regression import assign_quantile_bins
from fastcxr.tables.units import convert_quantity, infer_column_unit, mask_unknown_ages, parse_quantity
from fastcxr.tables.values import find_missing_values, is_missing, resolve_thousands_separators
from fastcxr.tasks.encoders.base import EncodedLabels, LabelEncoder, RecordEntries
from fastcxr.tasks.encoders.label_map import apply_label_map, is_mapped, warn_about_unused_mappings

_MISSING_VALUE_CODES = (-1, -8, -9, -88, -99, -999, -9999, 9, 88, 98, 99, 888, 998, 999, 9999)


@dataclass(frozen=True)
class RegressionEncoder(LabelEncoder):
    """Encodes each row's score as a float, or NaN if missing. `names` contains the name of the training column."""

    label_type = "scores"
    exclusion_reason = "Without a score"

    column: str = ""
    limits: tuple[float, float] | None = None  # of the training scores

    @property
    def probability_columns(self) -> list[str]:
        return []

    def to_record(self) -> RecordEntries:
        return super().to_record() | {"names": self.names}

    def encode(self, dataset: Dataset) -> tuple[Self, EncodedLabels]:
        try:
            column = dataset.table.require_column(self.column or self.names[0])
        except InputError as error:
            raise InputError(
                f"{dataset.origin}: {error} Select the score column with {format_parameter('score_column')}."
            ) from None
        scores = mask_unknown_ages(self._parse_column(dataset, column), column)
        is_unscored = np.isnan(scores)
        if is_unscored.all() or not (self.names or np.ptp(scores[~is_unscored])):
            raise InputError(
                f"The column {column!r} has fewer than 2 distinct scores. Check the row filters and the joins."
            )
        if is_unscored.any():
            row_count = format_count(int(is_unscored.sum()), "row")
            log.info(format_message("Excluded {} without a score in {}.", row_count, mark_public(repr(column))))

        min_score, max_score = float(np.nanmin(scores)), float(np.nanmax(scores))
        lower_limit, upper_limit = self.limits or (min_score, max_score)
        if max(lower_limit - min_score, max_score - upper_limit) > (upper_limit - lower_limit) / 2:
            log.warning(
                format_message(
                    "The scores range from {:g} to {:g}, but the training scores range from {:g} to {:g}.",
                    min_score,
                    max_score,
                    lower_limit,
                    upper_limit,
                )
            )
        return replace(self, names=self.names or (column,), limits=(lower_limit, upper_limit)), scores

    def _parse_column(self, dataset: Dataset, column: str) -> Floats:
        """Return the values of `column` as floats, after applying `label_map`."""
        values = dataset.table.columns[column]
        distinct_values = set(values)
        if not self.names:
            warn_about_unused_mappings(distinct_values, self.label_map)
        # In a column coded `+` and `-`, `-` is a score that must be mapped to a number, and not a missing value.
        sign_values = set(filter(is_missing, distinct_values)) - find_missing_values(values)
        mapped_values = apply_label_map(distinct_values, self.label_map)
        normalized_numbers = resolve_thousands_separators(mapped_values.values())
        score_by_value = {}
        for value, mapped_value in mapped_values.items():
            text = normalized_numbers.get(mapped_value, mapped_value)
            allow_missing = mapped_value not in sign_values
            score_by_value[value] = _parse_score(dataset, column, value, text, allow_missing)
        known_scores = {value: score for value, score in score_by_value.items() if not np.isnan(score)}
        self._reject_missing_value_codes(column, known_scores, Counter(values))
        return np.array([score_by_value[value] for value in values])

    def _reject_missing_value_codes(self, column: str, score_by_value: dict[str, float], counts: Counter[str]) -> None:
        """Raise InputError if an unmapped score is both a common missing-value code and an outlier in `column`."""
        regular_scores = np.array(
            [score for score in score_by_value.values() if score not in _MISSING_VALUE_CODES] or [np.nan]
        )
        for value, score in score_by_value.items():
            is_outlier = score < 0 <= regular_scores.min() or abs(score) > 2 * np.abs(regular_scores).max()
            if score in _MISSING_VALUE_CODES and is_outlier and not is_mapped(value, self.label_map):
                raise InputError(
                    f"In the column {column!r}, the value {value} ({format_count(counts[value], 'row')}) may be a "
                    f"missing-value code. Exclude those rows with {format_parameter('map_labels', {value: ''})}, or "
                    f"keep them with {format_parameter('map_labels', {value: value})}."
                )

    def get_known_mask(self, y_true: EncodedLabels) -> Flags:
        return ~np.isnan(y_true)

    def get_regression_targets(self, y_true: EncodedLabels) -> Floats:
        return y_true[:, None]

    def decode(self, y: EncodedLabels) -> list[str | float]:
        return list(y.tolist())

    def get_placeholder(self, reason: str) -> float:
        return np.nan

    def get_cohort_masks(self, y_true: EncodedLabels) -> dict[str, Flags]:
        bins = assign_quantile_bins(y_true)
        masks = {}
        for bin_index in range(bins.max() + 1):
            mask = bins == bin_index
            bounds = dict.fromkeys((y_true[mask].min(), y_true[mask].max()))  # one bound if they are equal
            masks[" to ".join(f"{bound:g}" for bound in bounds)] = mask
        return masks

    def validate_group_counts(
        self, y_true: EncodedLabels, groups: Indices, train_mask: Flags, min_group_count: int, purpose: str
    ) -> tuple[Self, EncodedLabels]:
        if (group_count := count_groups(groups)) < min_group_count:
            raise InputError(
                f"{purpose}, but there are {group_count}. Add patients, or use fewer {format_parameter('folds')}."
            )
        return self, y_true

    def find_underrepresented_names(self, y_true: EncodedLabels, groups: Indices) -> list[str]:
        return [] if count_groups(groups) > 1 and np.ptp(y_true) else list(self.names)


def _parse_score(dataset: Dataset, column: str, value: str, mapped_value: str | None, allow_missing: bool) -> float:
    """Return `mapped_value` as a number in the unit of `column`. Error messages quote the original `value`."""
    unit = infer_column_unit(column)
    quantity = None if mapped_value is None else parse_quantity(mapped_value, unit)
    score = None if quantity is None else convert_quantity(quantity, unit)
    if score is None or np.isinf(score) or (np.isnan(score) and not allow_missing):
        row_name = dataset.format_row(dataset.table.columns[column].index(value))
        if dataset.label_separator and dataset.label_separator in value:
            raise InputError(
                f"The image {row_name} has several scores, {value!r}, possibly from merged rows. "
                "Keep one score, or their mean."
            )
        raise InputError(
            f"The column {column!r} has the non-numeric value {value!r} for {row_name}. Correct it, map it to a number "
            f"with {format_parameter('map_labels', {value: 'NUMBER'})}, or exclude its rows with "
            f"{format_parameter('map_labels', {value: ''})}."
        )
    return score
