"""The multilabel task of predicting, for each finding, whether it is present in an image."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.severity import Severity, Verdict
from fastcxr._utils.typing import FeatureMatrix, Flags, Floats, Indices
from fastcxr.base import get_steps
from fastcxr.datasets.finding_columns import UNKNOWN
from fastcxr.linalg.samples import ModelInput, Samples
from fastcxr.metrics.bootstrap import METRICS, RESAMPLE_COUNT, BinaryPredictions, Bootstrap, Estimate, Estimates
from fastcxr.model_selection.folds import count_groups
from fastcxr.models.calibrator import Calibrator
from fastcxr.models.multilabel import CalibratedFindings, assign_multilabel_folds
from fastcxr.models.networks import Anomaly
from fastcxr.models.recalibration import recalibrate_classes, recalibrate_rare_finding
from fastcxr.models.thresholds import ThresholdRule, fit_primary_threshold
from fastcxr.recipes.recipe import Recipe
from fastcxr.tasks.assessment import assess_false_positive_rates, assess_target, average_estimates
from fastcxr.tasks.base import MetricsByName, RefitResult, ScoredRows, Task
from fastcxr.tasks.decision_rule import DecisionMethod, DecisionRule
from fastcxr.tasks.encoders.base import EncodedLabels
from fastcxr.tasks.finding_counts import FindingCounts
from fastcxr.tasks.predictions import Predictions
from fastcxr.tasks.threshold_overrides import Threshold, override_thresholds, parse_threshold, validate_threshold_names

_MIN_CALIBRATION_PATIENTS = 5  # positive patients, and negative patients, per finding


@dataclass(frozen=True)
class MultilabelTask(Task):
    calibrator = CalibratedFindings
    metrics = (*METRICS, "average_precision")
    is_multilabel = True
    ranking_metric_name = "mean AUC"

    @property
    def has_threshold(self) -> bool:
        return True

    @property
    def threshold_rule(self) -> ThresholdRule:
        # Class-balanced thresholds would predict several rare findings for nearly every normal image.
        has_target = bool(self.sensitivity or self.specificity)
        return ThresholdRule(self.sensitivity, self.specificity, match_prevalence=not has_target)

    def validate_threshold(self, threshold: Threshold) -> None:
        if self.names:
            validate_threshold_names(threshold, self.names)
        else:  # `with_encoder` validates the names once they are known
            parse_threshold(threshold)

    def assign_folds(self, y_true: EncodedLabels, groups: Indices, n_folds: int, seed: int) -> Indices:
        return assign_multilabel_folds(y_true, groups, n_folds, seed)

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        return replace(recipe, calibrator=CalibratedFindings)

    def configure_head(self, head: Pipeline) -> Pipeline:
        for step in get_steps(head):
            if isinstance(step, Anomaly):
                step.positive = 1
        return head

    def finalize_model(self, model: Pipeline) -> None:
        model[-1].classes_ = np.array(self.names, dtype=object)
        model[-1].set_thresholds(self.threshold_rule)

    def refit_calibrator(
        self,
        calibrator: Calibrator,
        X: ModelInput,
        y_true: EncodedLabels,
        groups: Indices,
        training_prevalence: Mapping[str, float],
    ) -> RefitResult:
        assert isinstance(calibrator, CalibratedFindings)
        rare_findings, retained_thresholds = [], []
        if calibrator.primary_thresholds_ is None:
            primary_thresholds = calibrator.thresholds_
        else:
            primary_thresholds = calibrator.primary_thresholds_.copy()
        for index, (name, member) in enumerate(zip(self.names, calibrator.members_, strict=True)):
            labels = y_true[:, index].astype(np.intp)
            if member is None:
                continue
            logits, is_known = member.compute_logits(X), labels >= 0
            negative_count, positive_count = (count_groups(groups[labels == value]) for value in (0, 1))
            if min(negative_count, positive_count) >= _MIN_CALIBRATION_PATIENTS:
                recalibrate_classes(member, logits[is_known], labels[is_known], self.threshold_rule, 1)
                local_probabilities = member.predict_proba(X)[is_known, 1]
                primary_thresholds[index] = fit_primary_threshold(local_probabilities, labels[is_known] == 1)
                continue
            specificity = self.specificity if negative_count >= _MIN_CALIBRATION_PATIENTS else None
            recalibrate_rare_finding(member, logits, labels, training_prevalence[name], specificity)
            rare_findings.append(name)
            if specificity is None:
                retained_thresholds.append(name)
        calibrator.primary_thresholds_ = primary_thresholds if self.threshold_rule.match_prevalence else None
        if rare_findings:
            log.warning(
                format_message(
                    "These findings have fewer than {} in one class: {}. Only their intercepts were "
                    "refitted, so their sensitivity is not verified.",
                    format_count(_MIN_CALIBRATION_PATIENTS, "local patient"),
                    mark_public(format_truncated_list(rare_findings, 30)),
                )
            )
        return RefitResult(tuple(rare_findings), tuple(retained_thresholds))

    def predict(self, head: Pipeline, X: ModelInput, threshold: Threshold = None) -> Predictions:
        probabilities = head[-1].predict_proba(X)
        component_scores = head[-1].compute_component_scores(X) if head[-1].clinical else {}
        overrides = override_thresholds(np.full(len(self.names), np.nan), self.names, threshold)
        is_predicted = head[-1].apply_thresholds(probabilities, overrides)
        predicted = np.where(np.isnan(probabilities), UNKNOWN, is_predicted)
        return Predictions(
            predicted=predicted,
            probabilities=probabilities,
            withheld=np.zeros(len(predicted), dtype=bool),
            image_scores=component_scores.get("image"),
            covariate_scores=component_scores.get("covariates"),
        )

    def get_thresholds(self, head: Pipeline, threshold: Threshold = None) -> Floats:
        return override_thresholds(head[-1].thresholds_, self.names, threshold)

    def _get_fitted_rule(self, head: Pipeline) -> DecisionRule:
        threshold_rule = replace(self.threshold_rule, match_prevalence=head[-1].primary_thresholds_ is not None)
        return DecisionRule(
            DecisionMethod.FITTED_THRESHOLDS,
            threshold_rule,
            self.is_recalibrated,
            retained_thresholds=self.retained_thresholds,
        )

    def compute_label_scores(
        self, head: Pipeline, X: FeatureMatrix | Samples, label: object
    ) -> tuple[object, Floats, float]:
        index = self._predict_top_index(head, X[:1]) if label is None else list(head.classes_).index(label)
        samples = head[:-1].transform(X) if len(head) > 1 else X
        log_odds = np.diff(head[-1].members_[index].compute_logits(samples))[:, 0]  # skips the other findings
        return head.classes_[index], log_odds, float(expit(log_odds[0]))

    def _predict_top_index(self, head: Pipeline, X: ModelInput) -> int:
        return int(np.nanargmax(head.predict_proba(X)[0] / head[-1].thresholds_))

    def compute_metrics(
        self, test_rows: ScoredRows, predictions: Predictions, seed: int, n_resamples: int
    ) -> tuple[Estimates, MetricsByName]:
        y_true, groups, folds = test_rows
        findings = _split_by_finding(
            y_true, predictions.probabilities, predictions.predicted == 1, predictions.withheld
        )
        bootstrap = Bootstrap(findings, groups, folds, seed, n_resamples, curves=True, probabilities=True)
        return self._collect_estimates(bootstrap)

    def compute_ranking_metric(
        self, test_rows: ScoredRows, scores: Floats, seed: int
    ) -> tuple[Estimate, dict[str, Estimate]]:
        y_true, groups, folds = test_rows
        findings = _split_by_finding(y_true, scores, scores > 0, np.zeros(len(scores), dtype=bool))
        bootstrap = Bootstrap(findings, groups, folds, seed, RESAMPLE_COUNT // 2)
        overall, metrics_by_name = self._collect_estimates(bootstrap)
        return overall["auc"], {name: estimates["auc"] for name, estimates in metrics_by_name.items()}

    def _collect_estimates(self, bootstrap: Bootstrap) -> tuple[Estimates, MetricsByName]:
        mean_estimates = bootstrap.compute_mean_estimates()
        return mean_estimates, dict(zip(self.names, bootstrap.compute_binary_estimates(), strict=True))

    def count_findings(self, test_rows: ScoredRows, predictions: Predictions, seed: int) -> FindingCounts:
        y_true, groups, folds = test_rows
        return FindingCounts.from_predictions(y_true, predictions.predicted, predictions.withheld, groups, folds, seed)

    def assess_predictions(
        self, metrics: Estimates, metrics_by_name: MetricsByName, is_external: bool, is_pretrained: bool
    ) -> list[Verdict]:
        scored = {name: values for name, values in metrics_by_name.items() if values["auc"]["value"] is not None}
        warnings = []

        low_sensitivities = [
            f"{name} ({values['sensitivity']['value']:.0%})"
            for name, values in scored.items()
            if values["sensitivity"]["high"] < 0.5
        ]
        if low_sensitivities:
            advice = (
                "Calibrate the model with a target sensitivity, or set a lower threshold,"
                if is_pretrained
                else "Set a target sensitivity"
            )
            warnings.append(
                f"Sensitivity is significantly below 50% for {format_truncated_list(low_sensitivities, 3)}. "
                f"{advice} to increase it, at the cost of more false positives."
            )

        chance_level_names = [name for name, values in scored.items() if values["auc"]["low"] <= 0.5]
        if chance_level_names and metrics["auc"]["low"] > 0.5:
            warnings.append(
                f"The interval of the AUC includes chance for {format_truncated_list(chance_level_names, 30)}. "
                "The cause may be too few positive patients."
            )

        unscored_names = [*self.encoder.too_rare, *(name for name in metrics_by_name if name not in scored)]
        if unscored_names:
            warnings.append(
                "These findings are too rare to score or are not labelled, and are excluded from the mean metrics: "
                f"{format_truncated_list(unscored_names, 30)}."
            )

        retained_names = [name for name in self.retained_thresholds if not self.is_overridden(name)]
        if retained_names and (self.sensitivity or self.specificity):
            warnings.append(
                f"Calibration did not apply the target to {format_truncated_list(retained_names, 30)}. "
                f"Calibrate on at least {_MIN_CALIBRATION_PATIENTS} patients with each finding, and as many without it."
            )

        verdicts = assess_false_positive_rates(scored, is_external) or self._assess_target(metrics, scored, is_external)
        return verdicts + [(Severity.WARNING, warning) for warning in warnings]

    def _assess_target(self, metrics: Estimates, metrics_by_name: MetricsByName, is_external: bool) -> list[Verdict]:
        """Compare the target with the mean over the findings whose threshold was fitted to that target."""
        names = [
            name for name in metrics_by_name if name not in self.retained_thresholds and not self.is_overridden(name)
        ]
        if not names:
            return []
        if len(names) == len(metrics_by_name):
            return assess_target(metrics, self.threshold_rule, is_external)
        mean_metrics = {
            metric: average_estimates([metrics_by_name[name][metric] for name in names])
            for metric in ("sensitivity", "specificity")
        }
        return assess_target(mean_metrics, self.threshold_rule, is_external, names)


def _split_by_finding(y_true: EncodedLabels, scores: Floats, y_pred: Flags, withheld: Flags) -> list[BinaryPredictions]:
    """Return the BinaryPredictions of each finding, on the rows that have both a known label and a model."""
    is_scored = (y_true >= 0) & (~np.isnan(scores) | withheld[:, None])
    return [
        BinaryPredictions(rows, y_true[rows, index] == 1, y_pred[rows, index], scores[rows, index], withheld[rows])
        for index, rows in enumerate(map(np.flatnonzero, is_scored.T))
    ]
