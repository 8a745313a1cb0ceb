"""The options --explain and --explain-labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastcxr._utils.messages import log

if TYPE_CHECKING:
    import pandas as pd
    from sklearn.pipeline import Pipeline

    from fastcxr.datasets.dataset import Dataset


def resolve_model_labels(explain_labels: Sequence[str], model: Pipeline) -> list[str]:
    """Return the classes or findings of `model` that `explain_labels` selects. An unknown name is an error."""
    from fastcxr.tasks.selection import get_model_task
    from fastcxr.workflows.attribution import resolve_labels

    return resolve_labels(explain_labels, get_model_task(model).names)


def validate_dataset_labels(explain_labels: Sequence[str], dataset: Dataset, params: Mapping[str, Any]) -> None:
    """Reject a name that the task of the command's `params` lacks in `dataset`, before any image is read."""
    if not explain_labels:
        return
    from fastcxr.tasks.selection import create_task
    from fastcxr.workflows.attribution import resolve_labels

    task = create_task(**{name: params[name] for name in ("positive", "map_labels", "findings", "score_column")})
    was_disabled, log.disabled = log.disabled, True  # the workflow encodes the labels again, with the same messages
    try:
        encoder, _ = task.encoder.encode(dataset)
    finally:
        log.disabled = was_disabled
    resolve_labels(explain_labels, encoder.names)


def add_attribution_columns(
    table: pd.DataFrame, model: Pipeline, dataset: Dataset, output_directory: str, labels: Sequence[str]
) -> None:
    """Write the maps of the predictions in `table`, and add their paths and, unless implied, their labels to it."""
    from fastcxr.report.attribution_maps import write_attribution_maps
    from fastcxr.tasks.selection import get_model_task

    files = write_attribution_maps(model, dataset, table["prediction"].tolist(), Path(output_directory), labels)
    table["evidence"] = ["|".join(file.path for file in row_files) for row_files in files]
    if labels or get_model_task(model).is_multilabel:
        table["evidence_for"] = ["|".join(file.label for file in row_files) for row_files in files]
