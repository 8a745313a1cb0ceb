"""Counts the rows that are read and excluded at each step between the inputs and scoring."""

from collections.abc import Sequence
from typing import NamedTuple

from fastcxr._utils.typing import Flags
from fastcxr.datasets.dataset import Dataset


class FlowStep(NamedTuple):
    """A row count, negative for excluded rows. `training` and `test` are None before the rows are split."""

    description: str
    rows: int
    training: int | None = None
    test: int | None = None
    is_requested: bool = True  # False if the rows were unusable, True if a filter or a parameter selected them


def _is_same_input(first: Dataset, second: Dataset) -> bool:
    """Return whether both datasets listed the same files before any filter."""
    return (first.unfiltered or first).paths == (second.unfiltered or second).paths


def build_input_flow(inputs: Sequence[Dataset]) -> list[FlowStep]:
    """Return the steps of loading `inputs`, which are a training set and optionally a test set."""
    has_test_set = len(inputs) == 2
    if has_test_set and _is_same_input(*inputs):
        return _build_shared_input_flow(*inputs)
    row_counts = [dataset.input_row_count or len(dataset) for dataset in inputs]
    if has_test_set:
        steps = [FlowStep("Rows read", sum(row_counts), row_counts[0], row_counts[1])]
    else:
        steps = [FlowStep("Rows read", row_counts[0])]
    for index, dataset in enumerate(inputs):
        unselected_count = row_counts[index] - sum(count for _, count, _ in dataset.excluded) - len(dataset)
        for description, count, is_requested in (*dataset.excluded, ("Selected in Python", unselected_count, True)):
            training, test = ((-count, 0), (0, -count))[index] if has_test_set else (None, None)
            steps.append(FlowStep(description, -count, training, test, is_requested))
    return [step for step in steps if step.rows]


def _build_shared_input_flow(training: Dataset, test: Dataset) -> list[FlowStep]:
    """Return the flow of two selections from one input, in which each row counts once."""
    image_count = len(training.unfiltered or training)
    row_count = training.input_row_count or image_count
    unusable_counts = [
        [(description, count) for description, count, is_requested in dataset.excluded if not is_requested]
        for dataset in (training, test)
    ]
    training_count = len(training) + sum(count for _, count in unusable_counts[0])
    test_count = len(test) + sum(count for _, count in unusable_counts[1])
    steps = [
        FlowStep("Rows read", row_count),
        FlowStep("Merged into another row of the same file", image_count - row_count),
        FlowStep("Selected for neither set", training_count + test_count - image_count),
        FlowStep("Split into training and test", training_count + test_count, training_count, test_count),
        *(FlowStep(description, -count, -count, 0, is_requested=False) for description, count in unusable_counts[0]),
        *(FlowStep(description, -count, 0, -count, is_requested=False) for description, count in unusable_counts[1]),
    ]
    return [step for step in steps if step.rows]


def build_exclusion_steps(description: str, is_excluded: Flags, is_test: Flags) -> list[FlowStep]:
    """Return a list with one step for the rows in `is_excluded`, or an empty list if there are none."""
    row_count, test_count = int(is_excluded.sum()), int((is_excluded & is_test).sum())
    training, test = (test_count - row_count, -test_count) if is_test.any() else (None, None)
    return [FlowStep(description, -row_count, training, test, is_requested=False)] if row_count else []
