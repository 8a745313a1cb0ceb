"""Encodes clinical covariates in a manifest as features."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fastcxr._utils.messages import format_message, format_truncated_list, log, mark_public
from fastcxr._utils.registration import register_estimator
from fastcxr.datasets.schema import get_column_type
from fastcxr.exceptions import InputError, TableError
from fastcxr.tables.categories import match_sex_category, merge_sex_spellings
from fastcxr.tables.typed_values import format_typed_value
from fastcxr.tables.units import (
    NumericColumn,
    infer_column_unit,
    mask_unknown_ages,
    parse_numeric_column,
    parse_quantity,
)
from fastcxr.tables.values import encode_categories, match_categories, resolve_thousands_separators

_MAX_CATEGORIES = 50
_MIN_ROWS_FOR_SHIFT_CHECK = 20  # with fewer rows, only a much larger shift causes a warning
_MAX_NUMERIC_CATEGORIES = 10  # more values such as `4 stone` or `<0.5` are measurements, not categories
_NUMBER_WITH_AFFIX = re.compile(r"[<>≤≥~$€£]?=? ?\d[\d.,]* ?([^\d\s.,-].*)?")


def read_text_column(table: object, column: str) -> list[str]:
    """Return a DataFrame's column as text, with "" for null values."""
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"Column {column!r} is required, but the input is not a DataFrame. Pass a DataFrame.")
    if column not in table:
        raise InputError(
            f"Required column {column!r} is missing. Available columns: {format_truncated_list(table.columns, 40)}."
        )
    return [_format_value(value) for value in table[column]]


def _read_declared_categories(table: pd.DataFrame, column: str) -> list[str]:
    """Return the categories of the column's dtype. They give every fold the same context for parsing."""
    return [_format_value(value) for value in getattr(table[column].dtype, "categories", [])]


def _format_value(value: object) -> str:
    if pd.isna(value) is True:
        return ""
    return str(value) if isinstance(value, float) else format_typed_value(value)  # a float keeps all its digits


def _parse_covariate(values: list[str], column: str, unit: str | None, is_fitting: bool) -> NumericColumn | None:
    """Parse `values` as numbers, or return None if `is_fitting` and the column is categorical.

    Text among many numbers is treated as a typo, not a category. Numbers in incompatible units are never categories.
    """
    parsed = parse_numeric_column(values, unit or infer_column_unit(column), infer_unit=is_fitting)
    invalid_values = [*parsed.invalid_values, *{values[row] for row in np.flatnonzero(np.isinf(parsed.numbers))}]
    if not invalid_values:
        return replace(parsed, numbers=mask_unknown_ages(parsed.numbers, column))
    number_count = len(np.unique(parsed.numbers[np.isfinite(parsed.numbers)]))
    has_unit_conflict = all(parse_quantity(value, parsed.unit) for value in invalid_values)
    min_number_count = len(invalid_values) if parsed.unit else max(len(invalid_values), 4) + 1
    ambiguous_values = [value for value, text in resolve_thousands_separators(values).items() if text is None]
    if ambiguous_values and set(invalid_values) == set(ambiguous_values):
        raise TableError(
            f"Column {column!r} contains {format_truncated_list(map(repr, sorted(ambiguous_values)), 3)}, whose "
            "separator could mark thousands or decimals. Write numbers without a thousands separator, and with a "
            "decimal point."
        )
    affixed_count = sum(_NUMBER_WITH_AFFIX.fullmatch(value) is not None for value in invalid_values)
    is_numeric = has_unit_conflict or number_count >= min_number_count or affixed_count > _MAX_NUMERIC_CATEGORIES
    if is_numeric or not is_fitting:
        raise TableError(
            f"Numeric column {column!r} contains invalid values: {format_truncated_list(map(repr, invalid_values))}. "
            f"Write them as {f'numbers of {parsed.unit}' if parsed.unit else 'plain numbers'}, or leave them empty."
        )
    return None


def _add_units(parameters: dict[str, Any], fitted: dict[str, Any]) -> None:
    """Migrate a version 1 state by setting each numeric column's unit to None, which infers it from the name."""
    for encoding in fitted.get("encodings_", {}).values():
        if "median" in encoding:
            encoding["unit"] = None


@register_estimator(
    fitted_attributes=("encodings_",),
    version=2,
    migrations={1: _add_units},
)
class Clinical(TransformerMixin, BaseEstimator):
    """Encode numeric and categorical columns of a DataFrame as standardised features.

    A missing number is imputed with the training median. A category is one-hot encoded and centred, so a missing one
    equals the training frequencies. Missingness is never a feature, because it often identifies the source. A category
    not seen in `fit` raises an error, unless the column's categorical dtype declared it.

    Parameters
    ----------
    columns : sequence of str, optional
        The columns to encode. By default, all.

    Returns
    -------
    ndarray of shape (n_samples, n_features)
        From `transform`.

    Examples
    --------
    >>> import fastcxr
    >>> import pandas as pd
    >>> table = pd.DataFrame({"age": [40, 60, None], "sex": ["F", "m", "F"]})
    >>> list(fastcxr.Clinical().fit(table).get_feature_names_out())
    ['age', 'sex=f', 'sex=m']
    """

    def __init__(self, columns: Sequence[str] | None = None) -> None:
        self.columns = columns

    def fit(self, X: pd.DataFrame, y: object = None) -> Self:
        """Fit the type, the imputed value and the scale of each column.

        Parameters
        ----------
        X : DataFrame
            Contains `columns`.
        y : None
            Ignored.

        Returns
        -------
        self
        """
        self.encodings_: dict[str, dict[str, Any]] = {}
        columns = [self.columns] if isinstance(self.columns, str) else self.columns
        if columns is None:
            columns = list(X.columns) if isinstance(X, pd.DataFrame) else [""]  # read_text_column rejects other types
        for column in columns:
            values = read_text_column(X, column)
            declared_values = _read_declared_categories(X, column)
            parsed = _parse_covariate([*values, *declared_values], column, None, is_fitting=True)
            numbers = np.empty(0) if parsed is None else parsed.numbers[: len(values)]
            if parsed is not None and (present_numbers := numbers[~np.isnan(numbers)]).size:
                self.encodings_[column] = {
                    "median": np.median(present_numbers),
                    "mean": present_numbers.mean(),
                    "spread": present_numbers.std() or 1.0,
                    "unit": parsed.unit,
                }
                continue
            all_values = [*values, *declared_values]
            if get_column_type(column) == "sex":
                all_values = merge_sex_spellings(all_values)
                values = all_values[: len(values)]
            category_by_value = encode_categories(all_values)
            categories = pd.Series(
                [category_by_value[value] for value in values if category_by_value[value]], dtype=object
            )
            frequencies = categories.value_counts(normalize=True)
            if len(frequencies) > _MAX_CATEGORIES:
                raise InputError(
                    f"Column {column!r} has {len(frequencies):,} categories; the limit is {_MAX_CATEGORIES}. "
                    "Merge categories, or omit the column."
                )
            unseen = sorted(set(category_by_value.values()) - {"", *frequencies.index})
            self.encodings_[column] = {
                "categories": list(frequencies.index),
                "shares": frequencies.to_numpy(),
                "unseen": unseen,
            }
        return self

    def transform(self, X: pd.DataFrame) -> NDArray[np.float64]:
        """Return the encoded columns of `X`.

        Parameters
        ----------
        X : DataFrame
            Contains `columns`.

        Returns
        -------
        float64 ndarray of shape (n_samples, n_features)
        """
        return self.encode(X, warn=False)

    def encode(self, X: pd.DataFrame, warn: bool) -> NDArray[np.float64]:
        check_is_fitted(self)
        blocks = [np.empty((len(X), 0))]
        for column, encoding in self.encodings_.items():
            values = self.read_column(X, column)
            if warn:
                _warn_if_shifted(column, values, encoding)
            if "median" in encoding:
                blocks.append((np.nan_to_num(values, nan=encoding["median"]) - encoding["mean"]) / encoding["spread"])
            else:
                blocks.append(np.nan_to_num(values - encoding["shares"]))
        return np.hstack(blocks)

    def read_column(self, X: pd.DataFrame, column: str) -> NDArray[np.float64]:
        """Return `column` as numbers, or as indicators with the most frequent category first; NaN where missing."""
        values, encoding = read_text_column(X, column), self.encodings_[column]
        if "median" in encoding:
            context = [*values, *_read_declared_categories(X, column)]
            if parsed := _parse_covariate(context, column, encoding["unit"], is_fitting=False):
                return parsed.numbers[: len(values), None]
        known_categories = [*encoding["categories"], *encoding.get("unseen", ())]
        category_by_value = match_categories(values, known_categories)
        if get_column_type(column) == "sex":
            category_by_value = {
                value: match_sex_category(category, known_categories) for value, category in category_by_value.items()
            }
        categories = [category_by_value[value] for value in values]
        if unseen_categories := sorted(set(categories) - {"", *known_categories}):
            training_categories = format_truncated_list(map(repr, encoding["categories"]), _MAX_CATEGORIES)
            raise InputError(
                f"Column {column!r} contains {format_truncated_list(map(repr, unseen_categories))}, but the "
                f"model was trained on {training_categories or 'missing values only'}. Use a training category, or "
                "leave the value empty."
            )
        indicators = np.array(categories, dtype=object)[:, None] == np.array(encoding["categories"], dtype=object)
        return np.where(indicators.any(axis=1, keepdims=True), indicators, np.nan)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return the name of each output column.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        ndarray of str
        """
        names = [
            [column] if "median" in encoding else [f"{column}={category}" for category in encoding["categories"]]
            for column, encoding in self.encodings_.items()
        ]
        return np.array([name for column_names in names for name in column_names], dtype=object)


def _warn_if_shifted(column: str, values: NDArray[np.float64], encoding: dict[str, Any]) -> None:
    """Log a warning if `column` is entirely missing, or if its median is far from the training mean."""
    present_values = values[~np.isnan(values)]
    if not present_values.size and len(values) >= _MIN_ROWS_FOR_SHIFT_CHECK:
        log.warning(
            format_message(
                "Column {} is empty in all input rows, so it does not affect the predictions.",
                mark_public(repr(column)),
            )
        )
    elif present_values.size and "mean" in encoding:
        max_z_score = 3 if present_values.size >= _MIN_ROWS_FOR_SHIFT_CHECK else 8
        if abs((median := np.median(present_values)) - encoding["mean"]) > max_z_score * encoding["spread"]:
            log.warning(
                format_message(
                    "Column {} has a median of {:g} in the input, but {:g} in the training data. Check its unit: a "
                    "different unit makes the predictions invalid.",
                    mark_public(repr(column)),
                    median,
                    encoding["median"],
                )
            )
