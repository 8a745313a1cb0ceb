"""Task-specific text for reports and commands, and the selection of example images."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_list, format_truncated_list
from fastcxr._utils.typing import Floats
from fastcxr.models.calibration import Calibrated
from fastcxr.tasks.base import Task
from fastcxr.tasks.decision_rule import DecisionMethod
from fastcxr.tasks.encoders.base import EncodedLabels
from fastcxr.tasks.multiclass import MulticlassTask
from fastcxr.tasks.multilabel import MultilabelTask
from fastcxr.tasks.predictions import Predictions
from fastcxr.tasks.regression import RegressionTask

if TYPE_CHECKING:
    import pandas as pd

_REGRESSION_TOLERANCE = 0.1  # the maximum error of a correct score, as a fraction of the range of `y_true`


class TaskPresenter(ABC):
    cohort_title: ClassVar[str]

    def __init__(self, task: Task) -> None:
        self.task = task

    @property
    def subgroup_metrics(self) -> tuple[str, ...]:
        """The names of the metrics in the subgroup table."""
        return "sensitivity", "specificity"

    @abstractmethod
    def format_metric_scope(self) -> str:
        """Return a sentence that states what the overall metrics refer to."""

    @abstractmethod
    def format_objective(self) -> str:
        """Return the sentence of the methods section that states the task."""

    def format_metric_method(self, several_folds: bool) -> str:
        """Return the sentence of the methods section that names the ranking metric."""
        fold_clause = ", from pairs of images within one fold" if several_folds else ""
        return f"Ranking was measured by the area under the ROC curve (AUC){fold_clause}."

    def format_decision_method(self, head: Pipeline) -> str:
        """Return the sentence of the methods section that states the decision rule of the fitted `head`."""
        rule = self.task.get_decision_rule(head)
        if rule.method is DecisionMethod.FIXED_THRESHOLD:
            threshold = np.ravel(self.task.get_thresholds(head, self.task.threshold_override))[0]
            return f"A probability above {threshold:g} counted as positive."
        if rule.method is DecisionMethod.FITTED_THRESHOLDS and not rule.is_recalibrated and not rule.overrides:
            goal = rule.threshold_rule.format_goal()
            return f"Decision thresholds were set on the {rule.calibration_samples}, so as to {goal}."
        return f"Decision rule: {rule.format_summary()}."

    @abstractmethod
    def format_decision(self, model: Pipeline) -> str:
        """Return the thresholds and the decision rule of `model`, as `fastcxr info` prints them."""

    def format_prediction_counts(self, predictions: pd.Series) -> str:
        """Summarise the "prediction" column of `predict`."""
        counts = predictions.value_counts()
        return ", ".join(f"{'failed' if name == '' else name} {count:,}" for name, count in counts.items())

    @abstractmethod
    def format_error(self, y_true: EncodedLabels, prediction: Predictions) -> str:
        """Return the caption of one mispredicted row."""

    @abstractmethod
    def compute_error_sizes(self, y_true: EncodedLabels, predictions: Predictions) -> Floats:
        """Return the size of each row's error, which is 0 for a correct prediction."""

    def compute_example_scores(
        self, y_true: EncodedLabels, predictions: Predictions, labels: Sequence[str]
    ) -> dict[str, Floats]:
        """Return, for `labels` or else each scored label, how suitable each row is for an attribution map.

        It is NaN unless the row both has that label and is predicted to have it.
        """
        names = self.task.names
        is_positive, is_predicted = (
            y == 1 if self.task.is_multilabel else y[:, None] == np.arange(len(names))
            for y in (y_true, predictions.predicted)
        )
        scores = np.where(is_positive & is_predicted, predictions.probabilities, np.nan)
        labels = labels or [binary_labels.name for binary_labels in self.task.encoder.binarize_labels(y_true)]
        return {label: scores[:, names.index(label)] for label in labels if label in names}


class MulticlassPresenter(TaskPresenter):
    cohort_title = "Class"
    task: MulticlassTask

    @property
    def subgroup_metrics(self) -> tuple[str, ...]:
        return ("accuracy", *super().subgroup_metrics) if self.task.positive else ("accuracy",)

    def format_metric_scope(self) -> str:
        return (
            f"Positive class: {self.task.positive}."
            if self.task.positive
            else "Metrics are one-vs-rest means over the classes."
        )

    def format_objective(self) -> str:
        names = self.task.names
        if self.task.positive_index is None:
            classes = format_list(names)
            return f"The task was to distinguish {classes}; metrics are one-vs-rest means over these classes."
        negative_class = names[1 - self.task.positive_index]
        return f"The task was to distinguish {' or '.join(self.task.encoder.positive_labels)} from {negative_class}."

    def format_decision(self, model: Pipeline) -> str:
        rule, head = self.task.get_decision_rule(model).format_summary(), model[-1]
        if not isinstance(head, Calibrated):
            return rule
        if len(self.task.names) > 2:
            thresholds = format_truncated_list(
                (f"{name} {threshold:.3g}" for name, threshold in zip(self.task.names, head.thresholds_, strict=True)),
                30,
            )
            return f"the class with the largest ratio of probability to threshold ({thresholds}); {rule}"
        index = 1 if self.task.positive_index is None else self.task.positive_index
        return f"{self.task.names[index]} if its probability exceeds {head.thresholds_[index]:.3g}; {rule}"

    def format_error(self, y_true: EncodedLabels, prediction: Predictions) -> str:
        names, y_pred = self.task.names, prediction.predicted
        # The decision applies a threshold to the positive class, so the predicted class may be the less probable one.
        index = y_pred if self.task.positive_index is None else self.task.positive_index
        probability = f"probability of {names[index]} {prediction.probabilities[index]:.2f}"
        return f"labelled {names[y_true]}, predicted {names[y_pred]}; {probability}"

    def compute_error_sizes(self, y_true: EncodedLabels, predictions: Predictions) -> Floats:
        error_probability = 1 - predictions.probabilities[np.arange(len(y_true)), y_true]
        return np.asarray((predictions.predicted != y_true) * error_probability)


class MultilabelPresenter(TaskPresenter):
    cohort_title = "Finding"

    def format_metric_scope(self) -> str:
        return "Metrics are means over the findings."

    def format_objective(self) -> str:
        rare_sentence = (
            f" These findings were too rare to train on: {format_list(self.task.encoder.too_rare)}."
            if self.task.encoder.too_rare
            else ""
        )
        findings = format_list(self.task.names)
        return f"The task was to detect each of {findings}, on the images where it was known.{rare_sentence}"

    def format_metric_method(self, several_folds: bool) -> str:
        return f"{super().format_metric_method(several_folds)} Overall metrics are unweighted means over the findings."

    def format_decision(self, model: Pipeline) -> str:
        thresholds = (
            f"{name} {threshold:.3g}" for name, threshold in zip(self.task.names, model[-1].thresholds_, strict=True)
        )
        decision = f"each finding whose probability exceeds its threshold ({format_truncated_list(thresholds, 30)})"
        if (primary := model[-1].primary_thresholds_) is not None:
            values = (f"{value:.3g}" for value in np.maximum(primary, model[-1].thresholds_))
            decision += (
                f", provided that at least one exceeds its primary threshold ({format_truncated_list(values, 30)})"
            )
        return f"{decision}; {self.task.get_decision_rule(model).format_summary()}"

    def format_prediction_counts(self, predictions: pd.Series) -> str:
        return super().format_prediction_counts(predictions.str.split("|").explode())

    def format_error(self, y_true: EncodedLabels, prediction: Predictions) -> str:
        false_negatives = np.flatnonzero((y_true == 1) & (prediction.predicted == 0))
        return "missed " + format_list(
            f"{self.task.names[index]} (p = {prediction.probabilities[index]:.3g})" for index in false_negatives
        )

    def compute_error_sizes(self, y_true: EncodedLabels, predictions: Predictions) -> Floats:
        """Return 1 minus the lowest probability among each row's false negatives, or 0 if it has none."""
        false_negatives = (y_true == 1) & (predictions.predicted == 0)
        return np.asarray(np.where(false_negatives, 1 - predictions.probabilities, 0).max(axis=1))


class RegressionPresenter(TaskPresenter):
    cohort_title = "Score"

    @property
    def subgroup_metrics(self) -> tuple[str, ...]:
        return "mae", "mae_of_mean"

    def format_metric_scope(self) -> str:
        return f"Score: {self.task.names[0]}."

    def format_objective(self) -> str:
        return f"The task was to predict the score {self.task.names[0]}."

    def format_metric_method(self, several_folds: bool) -> str:
        return (
            "Agreement was measured by Spearman's correlation and by the mean absolute error, which was compared with "
            "that of predicting the training mean."
        )

    def format_decision_method(self, head: Pipeline) -> str:
        return "Predictions were clipped to the range of the training scores."

    def format_decision(self, model: Pipeline) -> str:
        low, high = model[-1].limits_
        samples = self.task.get_decision_rule(model).calibration_samples
        return f"{self.task.names[0]} from {low:g} to {high:g}, rescaled on {samples}"

    def format_prediction_counts(self, predictions: pd.Series) -> str:
        return f"{predictions.count():,} scored"

    def format_error(self, y_true: EncodedLabels, prediction: Predictions) -> str:
        return f"labelled {y_true:g}, predicted {prediction.predicted:.3g}"

    def compute_error_sizes(self, y_true: EncodedLabels, predictions: Predictions) -> Floats:
        return np.asarray(np.abs(predictions.predicted - y_true))

    def compute_example_scores(
        self, y_true: EncodedLabels, predictions: Predictions, labels: Sequence[str]
    ) -> dict[str, Floats]:
        tolerance = _REGRESSION_TOLERANCE * np.ptp(y_true) if len(y_true) else 0
        is_correct = self.compute_error_sizes(y_true, predictions) <= tolerance
        return {self.task.names[0]: np.where(is_correct, np.minimum(y_true, predictions.predicted), np.nan)}


_PRESENTERS: dict[type[Task], type[TaskPresenter]] = {
    MulticlassTask: MulticlassPresenter,
    MultilabelTask: MultilabelPresenter,
    RegressionTask: RegressionPresenter,
}


def get_presenter(task: Task) -> TaskPresenter:
    return _PRESENTERS[type(task)](task)
