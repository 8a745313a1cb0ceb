"""Dataset preparation, image-level and patient-level folds, and metrics that all reproductions share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.summary import Summary, SummaryRepr
from fastcxr._utils.text_table import Table
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import ParameterError
from fastcxr.features.base import Feature
from fastcxr.features.parameters import set_shared_parameters
from fastcxr.metrics.bootstrap import compute_metrics
from fastcxr.model_selection.folds import SampleSource, assign_folds, count_groups_per_class, fit_folds
from fastcxr.models.calibration import compute_class_scores
from fastcxr.recipes.recipe import Recipe
from fastcxr.tables.values import normalize_category
from fastcxr.tasks.selection import LabelMap, create_task
from fastcxr.workflows.data.prepared_dataset import InputRows, PreparedDataset, prepare_dataset
from fastcxr.workflows.evaluation.result import build_provenance

SCHEMES = ("image folds", "patient folds")
CAUTION = (
    "These are not the paper's images, so the metrics can differ. If the classes come from different sources, neither "
    "fold scheme prevents a model from learning the source: run `fastcxr audit`."
)


class ScatterPlot(NamedTuple):
    title: str
    points: Floats
    classes: Indices
    is_test: Flags


@dataclass(repr=False)
class Reproduction(SummaryRepr):
    """The result of `reproduce`."""

    title: str
    study: PreparedDataset
    seed: int
    tables: list[Table]
    scatters: list[ScatterPlot] = field(default_factory=list)

    def _build_summary(self) -> Summary:
        titles = "; ".join(table.title for table in self.tables)
        fields = {"Paper": self.title, "Data": self.study.format_counts(), "Tables": titles, "Caution": CAUTION}
        return Summary("Reproduction", fields, self.tables[0])

    def to_dict(self) -> dict[str, Any]:
        """Return the results and their provenance as JSON values.

        Returns
        -------
        dict
        """
        tables = [
            {"title": table.title, "header": table.header, "rows": table.rows, "note": table.note}
            for table in self.tables
        ]
        return {"paper": self.title, "tables": tables, **build_provenance(self.study, self.seed)}


@dataclass
class Setup:
    """The dataset and the parameters of `reproduce`."""

    dataset: Dataset
    positive: str = "covid"
    normal: str = "normal"
    backbones: Sequence[str] = ()
    map_labels: LabelMap = None
    seed: int = 0
    n_jobs: int | None = None
    read_options: dict[str, Any] | None = None
    skip_unreadable: bool = False

    def build_steps(self, name: str, **parameters: object) -> tuple[Pipeline, Pipeline]:
        """Return the extractor and the uncalibrated head of the recipe `name`."""
        parameters |= {"random_state": self.seed, "n_jobs": self.n_jobs, "read_options": self.read_options}
        pipeline = Recipe(name).with_parameters(**parameters).build()
        set_shared_parameters(pipeline, class_weight=None)  # as in the papers
        return pipeline[:1], pipeline[-1].estimator

    def prepare_rows(
        self,
        extractor: Pipeline,
        *labels: str,
        positive: str | None = None,
        probes: Mapping[str, Feature] | None = None,
    ) -> PreparedDataset:
        """Return the prepared dataset of the rows that have one of `labels`, or of all rows if there are none."""
        dataset, task = self.dataset, create_task(positive, self.map_labels)
        encoder, y_true = task.encoder.encode(dataset)
        class_indices = [find_label_index(label, encoder.names) for label in labels or (self.positive,)]
        if labels:
            dataset = dataset.take(np.flatnonzero(np.isin(y_true, class_indices)))
            log.info(
                format_message(
                    "Using the {} labelled {}.", format_count(len(dataset), "row"), mark_public(" or ".join(labels))
                )
            )
        rows = InputRows.from_dataset(dataset)
        return prepare_dataset(
            rows,
            task,
            extractor,
            min_patients=3,
            purpose="reproducing a paper",
            probes=probes,
            skip_unreadable=self.skip_unreadable,
        )


def find_label_index(label: str, names: Sequence[str]) -> int:
    for index, name in enumerate(names):
        if normalize_category(name) == normalize_category(label):
            return index
    raise ParameterError(
        f"No row has the label {label!r}. The labels are: {format_truncated_list(names, 30)}. "
        f"Set {format_parameter('positive')} and {format_parameter('normal')} to two of them."
    )


def build_fold_schemes(y_true: Indices, groups: Indices, n_folds: int, seed: int) -> list[tuple[Indices, Indices]]:
    """Return (groups, folds) by image and by patient. `n_folds` is limited to the smallest class's patient count."""
    n_folds = min(n_folds, int(count_groups_per_class(y_true, groups).min()))
    return [(units, assign_folds(y_true, units, n_folds, seed)) for units in (np.arange(len(y_true)), groups)]


def score_heads(
    transformer: BaseEstimator,
    heads: Mapping[str, BaseEstimator],
    X: SampleSource,
    y_true: Indices,
    groups: Indices,
    folds: Indices,
) -> dict[str, Floats]:
    """Return the out-of-fold scores of each of `heads`. The shared `transformer` is fitted once per fold."""
    scores = {name: np.zeros((len(y_true), y_true.max() + 1)) for name in heads}
    for fold in fit_folds(transformer, X, y_true, groups, folds):
        train, test = (fold.model.transform(fold.take_rows(rows)) for rows in (fold.train, fold.test))
        for name, head in heads.items():
            scores[name][fold.test] = compute_class_scores(clone(head).fit(train, y_true[fold.train]), test)
    return scores


def compute_point_metrics(y_true: Indices, scores: Floats, positive: int) -> dict[str, float]:
    """Return the accuracy and the metrics of the class `positive`, for predictions by the highest of `scores`."""
    overall, _ = compute_metrics(
        y_true,
        scores.argmax(axis=1),
        scores,
        np.arange(len(y_true)),
        0 * y_true,
        positive,
        resamples=0,
        probabilities=False,
    )
    return {name: np.nan if estimate["value"] is None else estimate["value"] for name, estimate in overall.items()}
