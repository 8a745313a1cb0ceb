"""Audit checks that fit a classifier to find inputs, other than the pathology, that predict the label."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.severity import Severity
from fastcxr._utils.typing import Indices
from fastcxr.datasets.public_values import redact_values
from fastcxr.metrics.bootstrap import Estimate
from fastcxr.model_selection.folds import count_groups_per_class
from fastcxr.tables.categories import factorize_categories
from fastcxr.tasks.base import ScoredRows, Task
from fastcxr.tasks.encoders.base import EncodedLabels
from fastcxr.tasks.encoders.multiclass import MulticlassEncoder
from fastcxr.tasks.multiclass import MulticlassTask
from fastcxr.workflows.data.prepared_dataset import PreparedDataset
from fastcxr.workflows.evaluation import baselines
from fastcxr.workflows.evaluation.baselines import BaselineModel
from fastcxr.workflows.evaluation.subgroups import find_standard_column, get_standard_column, read_durations

_FOLD_COUNT = 5
_PERMUTATION_COUNT = 3
_MIN_SOURCE_PATIENTS = 3
_MAX_SOURCE_CATEGORIES = 300
CheckResult = dict[str, Any]


def make_check_result(
    check: str, severity: Severity, value: float | None, message: str, **details: object
) -> CheckResult:
    return {"check": check, "severity": severity, "figure": value, "message": message, **details}


class ShortcutChecks:
    """Runs every check on the same `rows` and the same patient folds."""

    def __init__(self, prepared: PreparedDataset, rows: Indices, seed: int, n_jobs: int | None) -> None:
        self.prepared, self.rows, self.seed, self.n_jobs = prepared, rows, seed, n_jobs
        self.dataset = prepared.dataset.take(rows)
        self.task, self.y_true = prepared.task, prepared.y_true[rows]
        self.groups = np.unique(prepared.groups[rows], return_inverse=True)[1]

    def score_model(
        self,
        model: BaselineModel,
        task: Task | None = None,
        y_true: EncodedLabels | None = None,
        subset: Indices | slice = slice(None),
        sites: pd.DataFrame | None = None,
    ) -> tuple[Estimate, dict[str, Estimate]]:
        """Return the out-of-fold ranking metric, overall and by class. `task` and `y_true` default to the dataset's."""
        task = task or self.task
        y_true = self.y_true if y_true is None else y_true
        groups = self.groups[subset]
        folds = task.assign_folds(y_true, groups, _FOLD_COUNT, self.seed)
        return model.compute_ranking_metric(task, ScoredRows(y_true, groups, folds), self.seed, sites)

    def check_features(
        self,
        check: str,
        X: NDArray[np.floating] | None,
        subject: str,
        whole_image: Estimate,
        max_severity: Severity = Severity.SERIOUS,
    ) -> CheckResult:
        """Check whether the features `X` predict the label. `subject` starts the message."""
        task = self.task
        details: dict[str, object] = {f"whole_image_{task.ranking_metric}": whole_image}
        if X is None:
            message = f"Not checked: the image files are missing. Set their directory with {format_parameter('root')}."
            return make_check_result(check, Severity.SKIPPED, None, message, **details)
        overall, by_class = self.score_model(BaselineModel(X, self.n_jobs))
        if overall["value"] is None:  # the rank correlation of constant predictions is undefined
            return make_check_result(check, Severity.OK, None, f"{subject} cannot be predicted.", **details)

        # The best class sets the severity, because a mean would conceal one confounded class.
        significant_classes = [name for name, estimate in by_class.items() if baselines.is_above_chance(task, estimate)]
        best_class = max(significant_classes or by_class, key=lambda name: by_class[name]["value"] or 0)
        best_value = by_class[best_class]["value"]
        if significant_classes:
            is_moderate = task.compute_margin_over_chance(best_value) < baselines.SERIOUS_MARGIN
            severity, conclusion = Severity.WARNING if is_moderate else max_severity, "can be predicted"
        else:
            severity, conclusion = Severity.OK, "is not clearly predicted"
        class_note = f" ({best_value:.2f} for {best_class!r})" if abs(best_value - overall["value"]) > 1e-9 else ""
        message = (
            f"{subject} {conclusion}: {task.ranking_metric_name} {overall['value']:.2f}{class_note}; "
            f"the same classifier on whole images gives {whole_image['value'] or 0:.2f}."
        )
        details |= {task.ranking_metric: overall, f"{task.ranking_metric}_by_class": by_class}
        return make_check_result(check, severity, overall["value"], message, **details)

    def check_source(self, whole_image: Estimate) -> CheckResult:
        """Check whether the source column predicts the label."""
        dataset = self.prepared.dataset
        if (column := find_standard_column(dataset, "source")) is None:
            message = f"Not checked: there is no source column. Name one with {format_parameter('source_column')}."
            return make_check_result("source", Severity.SKIPPED, None, message)
        values = dataset.table.columns[column]
        categories, sources = factorize_categories(values)
        names = redact_values(dataset, column, categories)
        table = {
            label: dict(zip(names, np.bincount(sources[mask], minlength=len(names)).tolist(), strict=True))
            for label, mask in self.task.encoder.get_cohort_masks(self.prepared.y_true).items()
        }
        if len(names) == 1:
            message = "All images have one source, so the source cannot predict the label."
            return make_check_result("source", Severity.OK, self.task.chance_level, message, table=table)
        X = baselines.encode_one_hot([values[row] for row in self.rows], _MAX_SOURCE_CATEGORIES)
        return self.check_features("source", X, "From the source's name alone, the label", whole_image) | {
            "table": table
        }

    def check_source_classifier(
        self, whole_image_model: BaselineModel, source_severity: Severity, harmonise: str | None
    ) -> CheckResult:
        """Check whether the images predict their source, and again after ComBat on the column `harmonise`."""
        check = "source_classifier"
        values = get_standard_column(self.dataset, "source")
        sources = factorize_categories(values or [""] * len(self.rows))[1]
        subset = np.flatnonzero(count_groups_per_class(sources, self.groups)[sources] >= _MIN_SOURCE_PATIENTS)
        if values and not sources.any():
            return make_check_result(check, Severity.SKIPPED, None, "Not checked: all images have one source.")
        if len(set(sources[subset])) < 2:
            message = f"Not checked: fewer than 2 sources have at least {_MIN_SOURCE_PATIENTS} patients."
            return make_check_result(check, Severity.SKIPPED, None, message)

        names, y_true = np.unique(sources[subset], return_inverse=True)
        task = MulticlassTask(MulticlassEncoder(names=tuple(map(str, names))))
        model = whole_image_model.take(subset)
        auc, _ = self.score_model(model, task, y_true, subset)
        is_predictable = baselines.is_above_chance(task, auc)
        severity = source_severity if is_predictable else Severity.OK
        conclusion = "predict" if is_predictable else "do not clearly predict"
        consequence = "No confounding was found." if severity == Severity.OK else "A model can use it as a shortcut."
        message = f"The images {conclusion} their source: AUC {auc['value']:.2f}. {consequence}"
        details = {"auc": auc}
        if harmonise:
            sites = self.dataset.select_columns([harmonise]).iloc[subset]
            details["auc_harmonised"], _ = self.score_model(model, task, y_true, subset, sites)
            message += f" After ComBat on {harmonise!r}, the AUC is {details['auc_harmonised']['value']:.2f}."
        return make_check_result(check, severity, auc["value"], message, **details)

    def check_metadata(self, whole_image: Estimate) -> CheckResult:
        """Check whether the image size, file format, view, sex and age predict the label."""
        names = ["size", "format"]
        columns = [baselines.compute_file_features([self.prepared.records[row] for row in self.rows])]
        for name in ("view", "sex", "age"):
            if (values := get_standard_column(self.dataset, name)) is None:
                continue
            names.append(name)
            if name == "age":
                ages = read_durations(self.dataset, "age")
                columns.append(np.c_[np.nan_to_num(ages), np.isnan(ages)])
            else:
                columns.append(baselines.encode_one_hot(values))
        subject = f"From metadata alone ({', '.join(names)}), the label"
        return self.check_features("metadata", np.hstack(columns), subject, whole_image)

    def check_permutation(self, whole_image_model: BaselineModel) -> CheckResult:
        """Permute the labels among patients. A metric above chance then indicates leakage, in the data or the code."""
        rng = np.random.default_rng(self.seed)
        first_rows = np.unique(self.groups, return_index=True)[1]
        estimates = []
        for _ in range(_PERMUTATION_COUNT):
            y_permuted = self.y_true[rng.permutation(first_rows)][self.groups]
            by_class = self.score_model(whole_image_model, y_true=y_permuted)[1]
            estimates += [estimate for estimate in by_class.values() if estimate["low"] is not None]
        if not estimates:
            message = "Not checked: too few patients have distinct labels."
            return make_check_result("permutation", Severity.SKIPPED, None, message)

        mean = {key: float(np.mean([estimate[key] for estimate in estimates])) for key in estimates[0]}
        has_leakage = baselines.is_above_chance(self.task, mean)
        conclusion = "which indicates leakage between the folds" if has_leakage else "which is consistent with chance"
        metric_name = self.task.ranking_metric_name
        message = f"With labels shuffled among patients, the {metric_name} is {mean['value']:.2f}, {conclusion}."
        severity = Severity.SERIOUS if has_leakage else Severity.OK
        return make_check_result("permutation", severity, mean["value"], message, **{self.task.ranking_metric: mean})
