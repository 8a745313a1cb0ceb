"""Summarises a training site for reports. `train` stores the summary, since `score` has no training images."""

import numpy as np

from fastcxr._utils.typing import Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.public_values import redact_values
from fastcxr.features.base import Feature
from fastcxr.models.training_record import TrainingSite
from fastcxr.tables.categories import factorize_categories
from fastcxr.workflows.data.prepared_dataset import PreparedDataset
from fastcxr.workflows.data.pretraining import find_leaked_labels
from fastcxr.workflows.evaluation.baselines import PROBES, score_baselines_within
from fastcxr.workflows.evaluation.subgroups import find_standard_column

_BASELINE_SEED = 0  # fixed, so that `train` and `evaluate` report the same values for one training set


def get_site_names(dataset: Dataset, rows: Indices) -> list[str]:
    """Return the sources of `rows`, most frequent first. Sources that may identify a patient are omitted."""
    column = find_standard_column(dataset, "source")
    if column is None:
        return []
    names, indices = factorize_categories([dataset.table.columns[column][row] for row in rows])
    labels = redact_values(dataset, column, names)
    ordered_labels = (labels[index] for index in np.argsort(-np.bincount(indices), kind="stable"))
    return [str(label) for label in ordered_labels if label.public == label and label != "unknown"]


def summarise_training_site(
    prepared: PreparedDataset, rows: Indices, baselines: bool, probes: dict[str, Feature] = PROBES
) -> TrainingSite:
    """Return the sources of the training `rows` and, if `baselines` is true, the baselines within those rows."""
    scores = score_baselines_within(prepared, rows, _BASELINE_SEED, probes) if baselines else {}
    return TrainingSite(get_site_names(prepared.dataset, rows), scores, find_leaked_labels(prepared, rows))
