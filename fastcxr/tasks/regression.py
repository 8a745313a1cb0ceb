"""The task of predicting a number per image, such as a severity grade."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.base import is_regressor
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_truncated_list
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.severity import Severity, Verdict
from fastcxr._utils.typing import FeatureMatrix, Floats, Indices
from fastcxr.exceptions import ParameterError
from fastcxr.linalg.samples import ModelInput, Samples
from fastcxr.metrics.bootstrap import RESAMPLE_COUNT, Estimate, Estimates
from fastcxr.model_selection.folds import assign_folds
from fastcxr.models.calibrator import Calibrator
from fastcxr.models.recalibration import recalibrate_score
from fastcxr.models.regression import (
    REGRESSION_METRICS,
    CalibratedScore,
    assign_quantile_bins,
    compute_regression_metrics,
)
from fastcxr.models.ridge import RidgeRegressor
from fastcxr.recipes.recipe import Recipe
from fastcxr.tasks.base import MetricsByName, RefitResult, ScoredRows, Task
from fastcxr.tasks.decision_rule import DecisionMethod, DecisionRule
from fastcxr.tasks.encoders.base import EncodedLabels
from fastcxr.tasks.encoders.regression import RegressionEncoder
from fastcxr.tasks.predictions import Predictions
from fastcxr.tasks.threshold_overrides import Threshold

_UNSUPERVISED_REDUCERS = ("none", "pca", "kernel-pca", "autoencoder")


@dataclass(frozen=True)
class RegressionTask(Task):
    calibrator = CalibratedScore
    metrics = REGRESSION_METRICS
    ranking_metric = "spearman"
    ranking_metric_name = "rank correlation"
    chance_level = 0.0

    encoder: RegressionEncoder

    def with_score_column(self, score_column: str | None) -> Self:
        return self if score_column is None else replace(self, encoder=replace(self.encoder, column=score_column))

    def validate_threshold(self, threshold: Threshold) -> None:
        raise ParameterError(
            f"The model predicts a score, so {format_parameter('threshold')} does not apply. Remove it."
        )

    def assign_folds(self, y_true: EncodedLabels, groups: Indices, n_folds: int, seed: int) -> Indices:
        return assign_folds(assign_quantile_bins(y_true), groups, n_folds, seed)

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with a CalibratedScore. A named recipe keeps its features, and gets a ridge regressor."""
        if not recipe.is_custom:
            explicit_parameters = dict(recipe.explicit_parameters)
            reducer = explicit_parameters.get("reducer", "none")
            regressor = explicit_parameters.get("classifier", "ridge")
            if isinstance(reducer, str) and reducer.lower() not in _UNSUPERVISED_REDUCERS:
                raise ParameterError(
                    f"Regression does not support {format_parameter('reducer', reducer)}. "
                    f"Use one of: {format_truncated_list(_UNSUPERVISED_REDUCERS)}."
                )
            if str(regressor).lower() == "ridge":
                regressor = RidgeRegressor()
            recipe = recipe.with_parameters(reducer=reducer, classifier=regressor)
        regressor = dict(recipe.explicit_parameters).get("classifier", recipe.base)
        if isinstance(regressor, str) or not is_regressor(regressor):
            raise ParameterError(
                f"Predicting a score requires a regressor, not a classifier. Use "
                f"{format_parameter('classifier', 'ridge')} or, in Python, any scikit-learn regressor."
            )
        return replace(recipe, calibrator=CalibratedScore)

    def refit_calibrator(
        self,
        calibrator: Calibrator,
        X: ModelInput,
        y_true: EncodedLabels,
        groups: Indices,
        training_prevalence: Mapping[str, float],
    ) -> RefitResult:
        assert isinstance(calibrator, CalibratedScore)
        recalibrate_score(calibrator, X, y_true)
        return RefitResult()

    def predict(self, head: Pipeline, X: ModelInput, threshold: Threshold = None) -> Predictions:
        component_scores = head[-1].compute_component_scores(X) if head[-1].clinical else {}
        predicted = head[-1].predict(X)
        return Predictions(
            predicted=predicted,
            probabilities=np.empty((len(predicted), 0)),
            withheld=np.zeros(len(predicted), dtype=bool),
            training_mean=np.full(len(predicted), head[-1].mean_),
            image_scores=component_scores.get("image"),
            covariate_scores=component_scores.get("covariates"),
        )

    def get_thresholds(self, head: Pipeline, threshold: Threshold = None) -> float:
        return np.nan

    def _get_fitted_rule(self, head: Pipeline) -> DecisionRule:
        return DecisionRule(DecisionMethod.RESCALED_SCORE, is_recalibrated=self.is_recalibrated)

    def compute_label_scores(
        self, head: Pipeline, X: FeatureMatrix | Samples, label: object
    ) -> tuple[object, Floats, float]:
        scores = head[-1].predict_unbounded(X)
        return self.names[0], scores, float(np.clip(scores[0], *head[-1].limits_))

    def compute_metrics(
        self, test_rows: ScoredRows, predictions: Predictions, seed: int, n_resamples: int
    ) -> tuple[Estimates, MetricsByName]:
        assert predictions.training_mean is not None
        is_predicted = ~predictions.withheld
        if not is_predicted.any():
            return {name: dict.fromkeys(("value", "low", "high")) for name in REGRESSION_METRICS}, {}
        metrics = compute_regression_metrics(
            y_true=test_rows.y_true[is_predicted],
            y_pred=predictions.predicted[is_predicted],
            training_mean=predictions.training_mean[is_predicted],
            groups=test_rows.groups[is_predicted],
            folds=test_rows.folds[is_predicted],
            seed=seed,
            n_resamples=n_resamples,
        )
        return metrics, {}

    def compute_ranking_metric(
        self, test_rows: ScoredRows, scores: Floats, seed: int
    ) -> tuple[Estimate, dict[str, Estimate]]:
        y_true, groups, folds = test_rows
        y_pred = scores[:, 0]
        metrics = compute_regression_metrics(y_true, y_pred, y_pred, groups, folds, seed, RESAMPLE_COUNT // 2)
        return metrics["spearman"], {self.names[0]: metrics["spearman"]}

    def assess_predictions(
        self, metrics: Estimates, metrics_by_name: MetricsByName, is_external: bool, is_pretrained: bool
    ) -> list[Verdict]:
        if (metrics["mae_saved"]["low"] or 0) > 0:
            return []
        model_error, baseline_error = metrics["mae"]["value"], metrics["mae_of_mean"]["value"]
        message = (
            f"The mean absolute error of {model_error:.3g} is not significantly below that of predicting the mean, "
            f"{baseline_error:.3g}."
        )
        return [(Severity.WARNING, message)]
