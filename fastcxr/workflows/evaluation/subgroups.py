"""Defines subgroups by view, sex, age, source or any column, and computes the sensitivity by disease stage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastcxr._utils.messages import format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr._utils.validation import validate_names
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.public_values import redact_values
from fastcxr.datasets.schema import (
    SUBGROUP_COLUMNS,
    find_duration_column,
    find_source_column,
    get_column_type,
    is_duration_column,
)
from fastcxr.exceptions import ParameterError
from fastcxr.metrics.bootstrap import estimate_proportion
from fastcxr.metrics.statistical_tests import compare_rates
from fastcxr.tables.categories import factorize_categories, merge_sex_spellings
from fastcxr.tables.units import (
    Quantity,
    convert_quantity,
    infer_column_unit,
    mask_unknown_ages,
    parse_numeric_column,
)
from fastcxr.tables.values import normalize_text

STAGES = ("up to 3 days", "4 to 10 days", "over 10 days")
MAX_SUBGROUPS = 30
_AGE_BANDS = {"under 18": 18, "18 to 39": 40, "40 to 59": 60, "60 to 79": 80, "80 and over": np.inf}


def find_standard_column(dataset: Dataset, name: str) -> str | None:
    """Return the name of the column for `name`, such as "age" or "view", or None if `dataset` has none."""
    table = dataset.table
    if name == "source":
        return find_source_column(table, dataset.roles)
    column = table.find_first_column(SUBGROUP_COLUMNS.get(name, ())) or dataset.roles.get(name)
    return column or find_duration_column(table, name)


def get_standard_column(dataset: Dataset, name: str) -> list[str] | None:
    """Return the values of the column that `find_standard_column` finds, or None."""
    column = find_standard_column(dataset, name)
    return dataset.table.columns[column] if column else None


def factorize_column(dataset: Dataset, column: str) -> tuple[list[str], Indices]:
    """Return the categories of `column` and each row's index among them. Spellings of one sex are one category."""
    values = dataset.table.columns[column]
    return factorize_categories(merge_sex_spellings(values) if get_column_type(column) == "sex" else values)


def read_durations(dataset: Dataset, name: str) -> Floats:
    """Return the result of `parse_durations` for the standard column `name`, or NaN if `dataset` has none."""
    column = find_standard_column(dataset, name)
    return parse_durations(dataset.table.columns[column], name, column) if column else np.full(len(dataset), np.nan)


def parse_durations(values: Sequence[str], name: str, column: str = "") -> Floats:
    """Return `name="age"` in years, or `name="offset"` in days. A unit in `column` applies to plain numbers.

    These columns are read without being requested, so an invalid value is NaN, with a warning, and not an error.
    """
    unit = infer_column_unit(name)
    parsed = parse_numeric_column(values, infer_column_unit(column) or unit)
    is_valid = np.isfinite(parsed.numbers)
    if parsed.invalid_values and is_valid.any():
        log.warning(
            format_message(
                "The {} values {} cannot be converted to {}, so they count as unknown.",
                mark_public(name),
                format_truncated_list(map(repr, parsed.invalid_values), 3),
                mark_public(parsed.unit),
            )
        )
    numbers = mask_unknown_ages(np.where(is_valid, parsed.numbers, np.nan), f"{name} in {parsed.unit}")
    if parsed.unit == unit:
        return numbers
    distinct_numbers, indices = np.unique(numbers, return_inverse=True)
    converted = [convert_quantity(Quantity(number, parsed.unit), unit) for number in distinct_numbers.tolist()]
    return np.array(converted, dtype=np.float64)[indices]


def find_subgroups(dataset: Dataset, columns: Sequence[str] | None) -> dict[str, tuple[list[str], Indices]]:
    """Return the subgroup labels and the subgroup index of each row, for each of `columns`.

    If `columns` is None, use view, sex, age and source, where they exist.
    """
    subgroups = {}
    for name in ("view", "sex", "age", "source") if columns is None else validate_names(columns, "by"):
        column = find_standard_column(dataset, normalize_text(name))
        if column is None and columns is None:
            continue
        column = column or dataset.table.require_column(name)
        values = dataset.table.columns[column]
        if is_duration_column(column, "age") and not np.isnan(ages := parse_durations(values, "age", column)).all():
            bands = np.searchsorted(list(_AGE_BANDS.values()), ages, side="right")
            labels, indices = [*_AGE_BANDS, "unknown"], bands
        else:
            categories, indices = factorize_column(dataset, column)
            labels = list(redact_values(dataset, column, categories))
        if len(labels) > MAX_SUBGROUPS and columns is not None:
            raise ParameterError(
                f"Column {name!r} has {len(labels):,} distinct values, but {format_parameter('by')} allows at most "
                f"{MAX_SUBGROUPS}. Bin its values."
            )
        if columns is not None or 1 < len(set(indices)) <= MAX_SUBGROUPS:
            subgroups[name] = labels, indices
    return subgroups


def compute_stage_sensitivity(
    offsets: Floats, is_detected: Flags, groups: Indices, folds: Indices, seed: int
) -> dict[str, Any] | None:
    """Return the sensitivity at each stage, and tests of equal sensitivity. The arguments cover the positive rows."""
    has_offset = ~np.isnan(offsets)
    if not has_offset.any():
        return None
    stage_indices = np.searchsorted([3, 10], offsets)
    stage_rows = [np.flatnonzero(has_offset & (stage_indices == stage)) for stage in range(len(STAGES))]
    detected_counts, image_counts = [int(is_detected[rows].sum()) for rows in stage_rows], list(map(len, stage_rows))
    stages = {
        name: {
            "images": len(rows),
            "detected": detected_count,
            "sensitivity": estimate_proportion(is_detected[rows], groups[rows], seed, folds[rows]),
        }
        for name, rows, detected_count in zip(STAGES, stage_rows, detected_counts, strict=True)
    }
    return {
        "stages": stages,
        "without_offset": int((~has_offset).sum()),
        **compare_rates(detected_counts, image_counts),
    }
