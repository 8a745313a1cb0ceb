"""The row flow table and the cohort table of an evaluation."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastcxr._utils.messages import format_message, join_messages, mark_public
from fastcxr._utils.text_table import Table
from fastcxr._utils.typing import Flags, Floats
from fastcxr.datasets.filters import redact_filter
from fastcxr.datasets.public_values import redact_values
from fastcxr.model_selection.folds import count_groups
from fastcxr.report.task_presenters import get_presenter
from fastcxr.workflows.evaluation.subgroups import (
    factorize_column,
    find_standard_column,
    read_durations,
)

if TYPE_CHECKING:
    from fastcxr.workflows.evaluation.result import Evaluation

_MAX_CATEGORY_COUNT = 8  # per column; less frequent values are counted together


def build_flow_table(result: Evaluation) -> Table:
    """Return the number of rows that each step removed, from the input table to the evaluated dataset."""
    steps = result.flow
    splits = ["training", "test"] if any(step.test is not None for step in steps) else []
    rows = [
        [step.description, *map(_format_row_count, (step.rows, step.training, step.test)[: 1 + len(splits)])]
        for step in steps
    ]
    filters = [
        redact_filter(text, data.table, data.roles)
        for data in result.study.rows.inputs
        if data.stored
        for text in data.stored[0].description["filters"]
    ]
    note = (
        format_message("The store contains only the rows that match these filters: {}.", join_messages("; ", filters))
        if filters
        else ""
    )
    return Table("Included and excluded rows", ["", "rows", *splits], rows, note, ends_in_total=True)


def build_cohort_table(result: Evaluation) -> Table:
    """Return the patient and image counts of each split, by class, age, sex, view and source."""
    prepared, test_mask = result.study, result.folds >= 0
    note = "Counts, percentages and ages are of images, not of patients."
    if not result.is_training_only.any():
        splits = {"test" if result.is_pretrained else "all (each tested once)": test_mask}
    elif result.folds.max() > 0:
        splits = {"training only": result.is_training_only, "cross-validated": test_mask}
        note += " A cross-validated image is tested in one fold, and used for training in the others."
    else:
        splits = {"training": result.is_training_only, "test": test_mask}

    def format_fraction_row(name: str, mask: Flags) -> list[str]:
        return [name, *(_format_fraction((mask & rows).sum(), rows.sum()) for rows in splits.values())]

    has_patient_ids = "patient" in prepared.dataset.roles
    table = [
        [
            "Patients",
            *(
                f"{count_groups(prepared.patients[rows]):,}" if has_patient_ids else "unknown"
                for rows in splits.values()
            ),
        ],
        ["Images", *(f"{rows.sum():,}" for rows in splits.values())],
        *(
            format_fraction_row(f"{get_presenter(prepared.task).cohort_title}: {name}", class_mask)
            for name, class_mask in prepared.task.encoder.get_cohort_masks(prepared.y_true).items()
        ),
    ]
    if not np.isnan(ages := read_durations(prepared.dataset, "age")).all():
        table.append(["Age, median (quartiles)", *(_format_quartiles(ages[rows]) for rows in splits.values())])
        table += [format_fraction_row("Age: unknown", np.isnan(ages))] if np.isnan(ages).any() else []
    for column in ("sex", "view", "source"):
        if (column_name := find_standard_column(prepared.dataset, column)) is None:
            continue
        values, codes = factorize_column(prepared.dataset, column_name)
        names = [
            format_message("{}: {}", mark_public(column.title()), label)
            for label in redact_values(prepared.dataset, column_name, values)
        ]
        frequent_codes = np.argsort(-np.bincount(codes), kind="stable")[:_MAX_CATEGORY_COUNT]
        table += [format_fraction_row(names[code], codes == code) for code in frequent_codes]
        table += (
            [format_fraction_row(f"{column.title()}: others", ~np.isin(codes, frequent_codes))]
            if len(names) > _MAX_CATEGORY_COUNT
            else []
        )
    header = ["", *splits]
    if record := result.training:  # a saved model records only the counts of its training set
        training_counts = {
            f"{get_presenter(prepared.task).cohort_title}: {name}": n for name, n in record.images_per_class.items()
        }
        training_values = [
            f"{record.patient_count:,}" if record.is_grouped_by_patient else "unknown",
            f"{record.image_count:,}",
        ]
        training_values += [
            _format_fraction(training_counts[row[0]], record.image_count) if row[0] in training_counts else ""
            for row in table[2:]
        ]
        header.insert(1, "training")
        if "" in training_values:
            note += " The empty cells are not recorded in the model file."
        table = [[row[0], value, *row[1:]] for row, value in zip(table, training_values, strict=True)]
    return Table("Cohort", header, table, note)


def _format_row_count(count: int | None) -> str:
    return "" if count is None else f"{count:,}".replace("-", "−")


def _format_fraction(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})"


def _format_quartiles(values: Floats) -> str:
    known_values = values[~np.isnan(values)]
    return (
        "{1:.3g} ({0:.3g} to {2:.3g})".format(*np.percentile(known_values, [25, 50, 75]))
        if len(known_values)
        else "unknown"
    )
