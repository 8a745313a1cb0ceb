"""The base class of tasks, which implement the fitting, prediction and scoring that depend on the label type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.severity import Verdict
from fastcxr._utils.typing import FeatureMatrix, Floats, Indices
from fastcxr._utils.validation import validate_positive_float
from fastcxr.exceptions import ParameterError
from fastcxr.linalg.samples import ModelInput, Samples
from fastcxr.metrics.bootstrap import METRICS, Estimate, Estimates
from fastcxr.models.calibrator import Calibrator
from fastcxr.models.thresholds import ThresholdRule
from fastcxr.recipes.recipe import Recipe
from fastcxr.tables.values import normalize_category
from fastcxr.tasks.decision_rule import DecisionMethod, DecisionRule
from fastcxr.tasks.encoders.base import EncodedLabels, LabelEncoder, RecordEntries
from fastcxr.tasks.finding_counts import FindingCounts
from fastcxr.tasks.predictions import Predictions
from fastcxr.tasks.threshold_overrides import ALL_FINDINGS, Threshold, parse_threshold

# For each class or finding: an Estimate for each metric, and plain values such as "false_positive_rate".
MetricsByName = dict[str, dict[str, Any]]


class ScoredRows(NamedTuple):
    """The labels, group indices and fold indices of the test rows on which metrics are computed."""

    y_true: EncodedLabels
    groups: Indices
    folds: Indices


class RefitResult(NamedTuple):
    """The findings with too few patients for `refit_calibrator` to refit all of their parameters."""

    rare_findings: tuple[str, ...] = ()  # their slope is unchanged
    retained_thresholds: tuple[str, ...] = ()  # the subset whose threshold is unchanged too


@dataclass(frozen=True)
class Task(ABC):
    """A learning task: a label `encoder`, and the parameters that determine the decision thresholds."""

    calibrator: ClassVar[type[Calibrator]]
    metrics: ClassVar[tuple[str, ...]] = METRICS
    is_multilabel: ClassVar[bool] = False
    # The ranking metric, on which baselines and verdicts are based:
    ranking_metric: ClassVar[str] = "auc"
    ranking_metric_name: ClassVar[str] = "AUC"
    chance_level: ClassVar[float] = 0.5

    encoder: LabelEncoder
    _: KW_ONLY
    sensitivity: float | None = None  # the target of the fitted thresholds; at most one of these two is set
    specificity: float | None = None
    threshold_override: Threshold = None  # replaces fitted thresholds in an evaluation
    is_recalibrated: bool = False  # by `calibrate`
    has_validation_set: bool = False  # which replaced inner folds in the original calibration
    retained_thresholds: tuple[str, ...] = ()  # the findings whose threshold `calibrate` did not refit

    @property
    def names(self) -> tuple[str, ...]:
        return self.encoder.names

    @property
    def positive(self) -> str | None:
        return self.encoder.positive

    @property
    def positive_index(self) -> int | None:
        return self.encoder.positive_index

    @property
    def has_threshold(self) -> bool:
        """Whether the decision is one threshold for the positive class, or one for each finding."""
        return self.positive is not None

    @property
    def threshold_rule(self) -> ThresholdRule:
        """The rule by which `finalize_model` sets thresholds."""
        return ThresholdRule(self.sensitivity, self.specificity)

    # Configuration

    def with_encoder(self, encoder: LabelEncoder) -> Self:
        """Return the task with the fitted `encoder`, against whose names `threshold_override` is validated."""
        return replace(self, encoder=encoder).with_threshold_override(self.threshold_override)

    def with_operating_point(self, sensitivity: float | None, specificity: float | None) -> Self:
        """Return the task with a target `sensitivity` or `specificity`, or unchanged if both are None."""
        if sensitivity is None and specificity is None:
            return self
        if sensitivity is not None:
            sensitivity = validate_positive_float(sensitivity, "target_sensitivity", max_value=1)
        if specificity is not None:
            specificity = validate_positive_float(specificity, "target_specificity", max_value=1)
        sensitivity_name = format_parameter("target_sensitivity")
        specificity_name = format_parameter("target_specificity")
        if sensitivity is not None and specificity is not None:
            raise ParameterError(f"Both {sensitivity_name} and {specificity_name} are set. Set only one of them.")
        if not self.has_threshold:
            parameter_name = specificity_name if sensitivity is None else sensitivity_name
            raise ParameterError(
                f"Setting {parameter_name} requires a positive class or findings. "
                f"Add {format_parameter('positive', 'LABEL')}."
            )
        return replace(self, sensitivity=sensitivity, specificity=specificity)

    def with_threshold_override(self, threshold: Threshold) -> Self:
        """Return the task with `threshold` overriding its fitted thresholds, or unchanged if it is None."""
        if threshold is None:
            return self
        self.validate_threshold(threshold)
        return replace(self, threshold_override=threshold)

    def with_score_column(self, score_column: str | None) -> Self:
        """Return the task of a trained model, reading its scores from `score_column` unless that is None."""
        if score_column is not None:
            raise ParameterError(
                f"The model predicts {self.encoder.label_type}, so {format_parameter('score_column', score_column)} "
                "does not apply. Remove it."
            )
        return self

    @abstractmethod
    def validate_threshold(self, threshold: Threshold) -> None:
        """Raise ParameterError if `threshold` does not apply to this task."""

    def to_record(self) -> RecordEntries:
        """Return the entries of the training record from which `get_model_task` restores this task."""
        return self.encoder.to_record() | self.to_threshold_record()

    def to_threshold_record(self) -> RecordEntries:
        """Return the entries of `to_record` that determine the thresholds, and that `calibrate` may change."""
        return {"target_sensitivity": self.sensitivity, "target_specificity": self.specificity}

    # Fitting

    @abstractmethod
    def assign_folds(self, y_true: EncodedLabels, groups: Indices, n_folds: int, seed: int) -> Indices:
        """Return each row's fold index, stratified by `y_true` and with equal `groups` in one fold."""

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the calibrator, and any other steps, that this task requires."""
        return recipe

    def configure_head(self, head: Pipeline) -> Pipeline:
        """Validate the unfitted `head` for this task, and set its parameters that depend on the encoded labels."""
        return head

    def finalize_model(self, model: Pipeline) -> None:  # noqa: B027
        """Set the thresholds and label names of a `model` that has just been fitted."""

    @abstractmethod
    def refit_calibrator(
        self,
        calibrator: Calibrator,
        X: ModelInput,
        y_true: EncodedLabels,
        groups: Indices,
        training_prevalence: Mapping[str, float],
    ) -> RefitResult:
        """Refit `calibrator` in place. Return the findings with too few `groups` for a full refit."""

    # Prediction

    @abstractmethod
    def predict(self, head: Pipeline, X: ModelInput, threshold: Threshold = None) -> Predictions:
        """Return the predictions for the rows of `X`, with none withheld."""

    @abstractmethod
    def get_thresholds(self, head: Pipeline, threshold: Threshold = None) -> float | Floats:
        """Return the threshold, or thresholds, that `predict` applies."""

    def get_decision_rule(self, head: Pipeline) -> DecisionRule:
        """Return the rule of the fitted `head`, including any `threshold_override`."""
        rule = replace(self._get_fitted_rule(head), has_validation_set=self.has_validation_set)
        overrides = parse_threshold(self.threshold_override)
        if not overrides:
            return rule
        default_override = overrides.pop(ALL_FINDINGS, None)
        if not overrides or self.positive is not None:
            return DecisionRule(DecisionMethod.FIXED_THRESHOLD)
        retained = tuple(name for name in rule.retained_thresholds if not self.is_overridden(name))
        return replace(rule, overrides=overrides, default_override=default_override, retained_thresholds=retained)

    def is_overridden(self, name: str) -> bool:
        """Return whether `threshold_override` replaces the fitted threshold of the class or finding `name`."""
        overrides = parse_threshold(self.threshold_override)
        return ALL_FINDINGS in overrides or normalize_category(name) in overrides

    @abstractmethod
    def _get_fitted_rule(self, head: Pipeline) -> DecisionRule: ...

    def compute_label_scores(
        self, head: Pipeline, X: FeatureMatrix | Samples, label: object
    ) -> tuple[object, Floats, float]:
        """Return the class `label`, its log-odds for each row of `X`, and its probability for the first row.

        If `label` is None, the class predicted for the first row is used.
        """
        probabilities = head.predict_proba(X)
        class_index = self._predict_top_index(head, X[:1]) if label is None else list(head.classes_).index(label)
        clipped = np.clip(probabilities[:, class_index], 1e-12, 1 - 1e-12)
        return head.classes_[class_index], np.log(clipped / (1 - clipped)), float(probabilities[0, class_index])

    def _predict_top_index(self, head: Pipeline, X: ModelInput) -> int:
        return int(self.predict(head, X).predicted[0])

    # Scoring

    @abstractmethod
    def compute_metrics(
        self, test_rows: ScoredRows, predictions: Predictions, seed: int, n_resamples: int
    ) -> tuple[Estimates, MetricsByName]:
        """Return the metrics of `predictions` on `test_rows`: overall, and for each class or finding."""

    @abstractmethod
    def compute_ranking_metric(
        self, test_rows: ScoredRows, scores: Floats, seed: int
    ) -> tuple[Estimate, dict[str, Estimate]]:
        """Return the `ranking_metric` of `scores` on `test_rows`: overall, and for each class or finding."""

    def compute_margin_over_chance(self, value: float) -> float:
        """Rescale a `value` of the ranking metric so that chance is 0 and perfect is 1."""
        return (value - self.chance_level) / (1 - self.chance_level)

    def compute_confusion_matrix(self, y_true: EncodedLabels, predictions: Predictions) -> Indices | None:
        """Return the confusion matrix of `predictions`, or None if the task is not multiclass."""
        return None

    def count_findings(self, test_rows: ScoredRows, predictions: Predictions, seed: int) -> FindingCounts | None:
        """Return the counts of predicted and labelled findings, or None if the task has no findings."""
        return None

    @abstractmethod
    def assess_predictions(
        self, metrics: Estimates, metrics_by_name: MetricsByName, is_external: bool, is_pretrained: bool
    ) -> list[Verdict]:
        """Return the verdicts on `metrics` and `metrics_by_name`, except that on the overall ranking metric."""
