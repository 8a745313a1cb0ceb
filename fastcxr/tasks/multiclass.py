"""The task of predicting one class per image."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_truncated_list
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.severity import Severity, Verdict
from fastcxr._utils.typing import Floats, Indices
from fastcxr.base import get_steps
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.linalg.samples import ModelInput
from fastcxr.metrics.bootstrap import (
    Estimate,
    Estimates,
    compute_auc_by_class,
    compute_confusion_matrix,
    compute_metrics,
)
from fastcxr.model_selection.folds import assign_folds, count_groups_per_class
from fastcxr.models.calibration import Calibrated
from fastcxr.models.calibrator import Calibrator, get_calibrator
from fastcxr.models.networks import Anomaly
from fastcxr.models.recalibration import recalibrate_classes
from fastcxr.persistence.format_1 import is_migrated_calibrator
from fastcxr.tasks.assessment import assess_false_positive_rates, assess_target
from fastcxr.tasks.base import MetricsByName, RefitResult, ScoredRows, Task
from fastcxr.tasks.decision_rule import DecisionMethod, DecisionRule
from fastcxr.tasks.encoders.base import EncodedLabels, RecordEntries
from fastcxr.tasks.encoders.multiclass import MulticlassEncoder
from fastcxr.tasks.predictions import Predictions
from fastcxr.tasks.threshold_overrides import Threshold, override_thresholds, validate_threshold_names

_MIN_CALIBRATION_PATIENTS = 2  # in each class


@dataclass(frozen=True)
class MulticlassTask(Task):
    calibrator = Calibrated

    encoder: MulticlassEncoder

    def to_threshold_record(self) -> RecordEntries:
        positive_class = {"positive": self.positive, "positive_labels": self.encoder.positive_labels}
        return super().to_threshold_record() | positive_class

    def validate_threshold(self, threshold: Threshold) -> None:
        if self.positive is None:
            raise ParameterError(
                f"Setting {format_parameter('threshold')} requires a positive class. For a model with two classes, "
                f"add {format_parameter('positive', 'LABEL')}."
            )
        validate_threshold_names(threshold, [self.positive])

    def assign_folds(self, y_true: EncodedLabels, groups: Indices, n_folds: int, seed: int) -> Indices:
        return assign_folds(y_true, groups, n_folds, seed)

    def configure_head(self, head: Pipeline) -> Pipeline:
        """Set the positive class of any anomaly detector in `head`, and require a calibrator for a threshold target."""
        if self.sensitivity or self.specificity:
            get_calibrator(head)
        for step in get_steps(head):
            if isinstance(step, Anomaly) and self.positive is not None:
                if step.positive not in (None, self.positive):
                    raise ParameterError(
                        f"The anomaly detector's positive class {step.positive!r} conflicts with "
                        f"{format_parameter('positive', self.positive)}. Set only one of them."
                    )
                step.positive = self.positive
        return head

    def finalize_model(self, model: Pipeline) -> None:
        if self.sensitivity or self.specificity:
            calibrator = get_calibrator(model)
            assert isinstance(calibrator, Calibrated)
            calibrator.set_thresholds(self.threshold_rule, self.positive_index or 0)

    def refit_calibrator(
        self,
        calibrator: Calibrator,
        X: ModelInput,
        y_true: EncodedLabels,
        groups: Indices,
        training_prevalence: Mapping[str, float],
    ) -> RefitResult:
        assert isinstance(calibrator, Calibrated)
        counts = zip(self.names, count_groups_per_class(y_true, groups, len(self.names)), strict=True)
        if small_classes := [f"{name!r} has {count}" for name, count in counts if count < _MIN_CALIBRATION_PATIENTS]:
            raise InputError(
                f"Calibration requires at least {_MIN_CALIBRATION_PATIENTS} patients in each class, but "
                f"{format_truncated_list(small_classes)}. Add labelled images of that class."
            )
        positive_index = 1 if self.positive_index is None else self.positive_index
        recalibrate_classes(calibrator, calibrator.compute_logits(X), y_true, self.threshold_rule, positive_index)
        return RefitResult()

    def predict(self, head: Pipeline, X: ModelInput, threshold: Threshold = None) -> Predictions:
        classifier = head[-1]
        cutoff = self.get_thresholds(head, threshold) if threshold else None
        X = head[:-1].transform(X) if len(head) > 1 else X
        probabilities = classifier.predict_proba(X)
        withheld = np.zeros(len(probabilities), dtype=bool)
        if cutoff is None and not isinstance(classifier, Calibrated):
            y_pred = np.searchsorted(classifier.classes_, classifier.predict(X))
            return Predictions(predicted=y_pred, probabilities=probabilities, withheld=withheld)
        if cutoff is None:
            thresholds = classifier.thresholds_
        else:
            thresholds = np.where(np.arange(2) == self.positive_index, cutoff, 1 - cutoff)
        component_scores = classifier.compute_component_scores(X) if getattr(classifier, "clinical", ()) else {}
        return Predictions(
            predicted=(probabilities / thresholds).argmax(axis=1),
            probabilities=probabilities,
            withheld=withheld,
            image_scores=component_scores.get("image"),
            covariate_scores=component_scores.get("covariates"),
        )

    def get_thresholds(self, head: Pipeline, threshold: Threshold = None) -> float:
        if self.positive is None:
            return np.nan
        fitted_threshold = head[-1].thresholds_[self.positive_index] if isinstance(head[-1], Calibrated) else np.nan
        return float(override_thresholds(np.array([fitted_threshold]), [self.positive], threshold)[0])

    def _get_fitted_rule(self, head: Pipeline) -> DecisionRule:
        if not isinstance(head[-1], Calibrated):
            return DecisionRule(DecisionMethod.CLASSIFIER_PREDICT)
        if is_migrated_calibrator(head[-1]) and not self.is_recalibrated:
            return DecisionRule(DecisionMethod.MOST_PROBABLE_CLASS)
        return DecisionRule(DecisionMethod.FITTED_THRESHOLDS, self.threshold_rule, self.is_recalibrated)

    def compute_metrics(
        self, test_rows: ScoredRows, predictions: Predictions, seed: int, n_resamples: int
    ) -> tuple[Estimates, MetricsByName]:
        y_true, groups, folds = test_rows
        y_pred, probabilities = predictions.predicted, predictions.probabilities
        overall, by_class = compute_metrics(
            y_true, y_pred, probabilities, groups, folds, self.positive_index, seed, n_resamples, predictions.withheld
        )
        return overall, dict(zip(self.names, by_class, strict=True))

    def compute_ranking_metric(
        self, test_rows: ScoredRows, scores: Floats, seed: int
    ) -> tuple[Estimate, dict[str, Estimate]]:
        overall, by_class = compute_auc_by_class(
            test_rows.y_true, scores, test_rows.groups, test_rows.folds, self.positive_index, seed
        )
        return overall, dict(zip(self.names, by_class, strict=True))

    def compute_confusion_matrix(self, y_true: EncodedLabels, predictions: Predictions) -> Indices:
        return compute_confusion_matrix(y_true, predictions.predicted, len(self.names))

    def assess_predictions(
        self, metrics: Estimates, metrics_by_name: MetricsByName, is_external: bool, is_pretrained: bool
    ) -> list[Verdict]:
        verdicts = assess_false_positive_rates(metrics_by_name, is_external)
        if not verdicts and self.threshold_override is None:
            verdicts = assess_target(metrics, self.threshold_rule, is_external)
        if verdicts:
            return verdicts
        for name, class_metrics in metrics_by_name.items():
            sensitivity = class_metrics["sensitivity"]["value"]
            if sensitivity is not None and sensitivity < 1 / len(metrics_by_name):
                return [(Severity.WARNING, f"The sensitivity for the class {name!r} is only {sensitivity:.0%}.")]
        return []
