"""The result of `evaluate` and `score`, and its serialisation."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from fastcxr import __version__, kernels
from fastcxr._utils.messages import format_count
from fastcxr._utils.severity import Verdict
from fastcxr._utils.summary import Summary, SummaryRepr, format_verdict_field
from fastcxr._utils.text_table import Table, format_estimate, format_metric, format_metric_name
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.base import get_steps
from fastcxr.datasets.pretraining_overlap import PretrainingExclusion
from fastcxr.features.parameters import serialize_parameters
from fastcxr.metrics.bootstrap import RESAMPLE_COUNT, Estimate, Estimates
from fastcxr.models.shift import ShiftResult
from fastcxr.models.training_record import CalibrationRecord, TrainingRecord, TrainingSite
from fastcxr.tasks.finding_counts import FindingCounts
from fastcxr.tasks.predictions import Predictions
from fastcxr.workflows.data.prepared_dataset import PreparedDataset, join_steps
from fastcxr.workflows.data.pretraining import PRETRAINING_FLOW_STEP
from fastcxr.workflows.data.row_flow import FlowStep, build_exclusion_steps
from fastcxr.workflows.evaluation.baselines import is_above_chance, is_close_to_model
from fastcxr.workflows.evaluation.curves import get_class_curves
from fastcxr.workflows.evaluation.held_out import HeldOutPredictions
from fastcxr.workflows.evaluation.internal_scores import InternalScores, get_internal_scores
from fastcxr.workflows.evaluation.performance import Performance, compute_median_threshold
from fastcxr.workflows.evaluation.splits import Split
from fastcxr.workflows.evaluation.verdict import VerdictInputs, compute_verdict, serialize_verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Evaluation(SummaryRepr):
    """Held-out results. Every estimate is a dict of value, low and high.

    Attributes
    ----------
    metrics : dict
        Of the positive class or the score, or else means over the classes or findings.
    per_class : dict
        By class or finding.
    confusion_matrix : ndarray
        Of the answered images. None unless the task is multiclass.
    withheld : dict
        The count of tested "images" that `predict` withholds as unsure, their count "by_class", and the
        "answered_metrics" of the other images.
    finding_counts : FindingCounts
        The false-positive rate on answered normal images, and the totals of predicted and labelled findings. None
        unless the task is multilabel.
    baselines : dict
        The AUC, or rank correlation, of models that see only the border, a thumbnail, or the file's size and format.
    parts : dict
        With covariates, the same metric of the image alone and of the covariates alone.
    pretraining : PretrainingExclusion
        The counts of the images that were not tested, because a feature was pretrained on them or on their patients.
        None unless a feature is pretrained.
    subgroups : dict
        By column and value: the count of "images", the metrics and, for a multilabel task, "per_class".
    decision, operating_point : dict
        The decision rule and its threshold; and with a target sensitivity or specificity, the achieved metrics.
    stages, factors : dict
        The sensitivity by disease stage, and the odds ratios of the clinical columns. None if not applicable.
    chosen : list of dict
        The parameters that tuning selected in each fold.
    folds, probabilities, predicted : ndarray
        For each row of `study.dataset`. Rows that were only trained on have fold -1 and NaN; withheld rows have NaN.
    """

    held_out: HeldOutPredictions
    performance: Performance
    recipe: str | None = None  # the name and replaced components
    is_pretrained: bool = False  # whether `extractor` and `head` are a trained model that was passed to `score`
    training: TrainingRecord | None = None  # that model's training record
    training_site: TrainingSite | None = None  # of a held-out test
    test_site: str | None = None  # the name that replaces those of the test set's source column
    other_checksums: dict[str, str] = field(default_factory=dict)  # such as that of the model file
    shift: ShiftResult | None = None  # of an external test set against the reference images, if that was tested
    unchecked: str = ""  # a warning if overlap with the training set could not be checked
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)
    chosen: list[dict[str, Any]] = field(default_factory=list)  # the parameters selected per fold
    parameter_grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # the value of `tune`
    distinct_patients: bool = False  # whether equal IDs in training and test refer to different patients
    factors: dict[str, Any] | None = None

    # The inputs and outputs of the model

    @property
    def study(self) -> PreparedDataset:
        return self.held_out.prepared

    @property
    def extractor(self) -> Pipeline:
        return self.held_out.extractor

    @property
    def head(self) -> Pipeline:
        return self.held_out.head

    @property
    def split(self) -> Split:
        return self.held_out.split

    @property
    def seed(self) -> int:
        return self.held_out.seed

    @property
    def thresholds(self) -> Floats:
        return self.held_out.thresholds

    @property
    def folds(self) -> Indices:
        return self.held_out.split.folds

    @property
    def predicted(self) -> NDArray[Any]:
        return self.held_out.outputs.predicted

    @property
    def probabilities(self) -> Floats:
        return self.held_out.outputs.probabilities

    @property
    def test_rows(self) -> Indices:
        return self.held_out.test_rows

    @property
    def answered_rows(self) -> Indices:
        return self.held_out.answered_rows

    @property
    def is_training_only(self) -> Flags:
        return self.held_out.is_training_only

    def get_outputs(self, rows: Indices | int) -> Predictions:
        return self.held_out.outputs.take(rows)

    # The metrics

    @property
    def metrics(self) -> Estimates:
        return self.performance.metrics

    @property
    def per_class(self) -> dict[str, dict[str, Any]]:
        return self.performance.per_class

    @property
    def confusion_matrix(self) -> Indices | None:
        return self.performance.confusion_matrix

    @property
    def withheld(self) -> dict[str, Any]:
        return self.performance.withheld

    @property
    def false_positive_rates(self) -> dict[str, float | None]:
        return self.performance.false_positive_rates

    @property
    def finding_counts(self) -> FindingCounts | None:
        return self.performance.finding_counts

    @property
    def parts(self) -> dict[str, Estimate]:
        return self.performance.parts

    @property
    def stages(self) -> dict[str, Any] | None:
        return self.performance.stages

    @property
    def subgroups(self) -> dict[str, dict[str, Any]]:
        return self.performance.subgroups

    # Derived values

    @property
    def rule(self) -> str:
        """A description of the rule that set the threshold."""
        return self.study.task.get_decision_rule(self.head).format_summary()

    @property
    def calibration(self) -> CalibrationRecord | None:
        return self.training.calibration if self.training else None

    @property
    def pretraining(self) -> PretrainingExclusion | None:
        return self.study.pretraining_exclusion

    @property
    def training_sources(self) -> list[str]:
        return self.training_site.sources if self.training_site else []

    @property
    def training_baselines(self) -> dict[str, dict[str, Any]]:
        return self.training_site.baselines if self.training_site else {}

    @property
    def internal_scores(self) -> InternalScores | None:
        """With a test set, the ranking metric within the training set: its `value`, and `by_finding`.

        It is None if it was measured on images that the features were pretrained on.
        """
        if not self.has_test_set or self.has_internal_leakage:
            return None
        return get_internal_scores(self.head, self.training, self._list_scored_names())

    @property
    def has_internal_leakage(self) -> bool:
        """Whether the inner folds of the training set were scored on images that the features were pretrained on."""
        leaked_labels = set(self.training_site.leaked_labels if self.training_site else ())
        if self.study.task.is_multilabel:
            leaked_labels &= set(self._list_scored_names())
        return bool(leaked_labels)

    def _list_scored_names(self) -> list[str]:
        metric = self.study.task.ranking_metric
        return [name for name, metrics in self.per_class.items() if metrics[metric]["value"] is not None]

    @property
    def has_test_set(self) -> bool:
        """Whether one model was scored on a test set. The baselines are then cross-validated within that set."""
        return self.is_pretrained or bool(self.study.rows.is_test.any())

    @property
    def flow(self) -> list[FlowStep]:
        """The row counts at each step, from the rows read to the rows scored."""
        is_test = self.study.rows.is_test
        test_count = len(self.test_rows)
        # A test set's pretraining rows are already in the flow of `study`.
        is_pretraining = self.study.is_pretraining & (not is_test.any())
        training_count = int((self.is_training_only & ~is_pretraining).sum())
        is_excluded = (self.folds < 0) & ~self.is_training_only & ~is_pretraining
        steps = [
            *self.study.flow,
            *build_exclusion_steps("Shares an image or patient with a test image", is_excluded, is_test),
        ]
        if is_test.any():
            return [*steps, FlowStep("Used", training_count + test_count, training_count, test_count)]
        if is_pretraining.any():
            steps.append(FlowStep(PRETRAINING_FLOW_STEP, -int(is_pretraining.sum())))
        if training_count:
            steps.append(FlowStep("From a source that is used only for training", -training_count))
        return [*steps, FlowStep("Scored", test_count)]

    @property
    def unusable_test_count(self) -> int:
        """The number of test rows that no filter excluded but that could not be scored."""
        has_test_rows = self.study.rows.is_test.any()
        return -sum(
            (step.test or 0) if has_test_rows else step.rows for step in self.study.flow if not step.is_requested
        )

    @property
    def decision(self) -> dict[str, Any]:
        """The rule, and the folds' median threshold on the positive class's probability."""
        threshold = compute_median_threshold(self.thresholds) if self.thresholds.ndim == 1 else None
        return {"rule": self.rule, "threshold": threshold}

    @property
    def approximation(self) -> str:
        """A sentence that describes any approximate solver, else an empty string."""
        if not any(getattr(step, "iterated_", False) for step in get_steps(self.head)):
            return ""
        return (
            "DCV was solved approximately: iteratively, with a smooth cutoff between discarded and retained directions."
        )

    @property
    def operating_point(self) -> dict[str, Any] | None:
        task = self.study.task
        if not (task.sensitivity or task.specificity):
            return None
        targets = {"target_sensitivity": task.sensitivity, "target_specificity": task.specificity}
        achieved = {name: self.metrics[name] for name in ("sensitivity", "specificity", "precision", "npv")}
        exceptions = {"retained_thresholds": list(task.retained_thresholds)} if task.retained_thresholds else {}
        return {**targets, **exceptions, "threshold": self.decision["threshold"], **achieved}

    @property
    def image_ranking(self) -> dict[str, Any]:
        return self.parts.get("image", self.metrics[self.study.task.ranking_metric])

    @property
    def close_baselines(self) -> list[str]:
        return [
            name
            for name, estimate in self.baselines.items()
            if is_close_to_model(self.study.task, estimate, self.image_ranking)
        ]

    @property
    def matched_classes(self) -> dict[str, tuple[str, float]]:
        """The name and value of the highest-scoring baseline that is close to the model, by class or finding."""
        task = self.study.task
        if len(task.encoder.binarize_labels(self.study.y_true[:1])) <= 1:
            return {}
        image_rankings = self.performance.image_ranking_by_class
        matches: dict[str, tuple[str, float]] = {}
        for baseline_name, baseline in self.baselines.items():
            for class_name, estimate in baseline["by_class"].items():
                is_close = is_above_chance(task, estimate) and is_close_to_model(
                    task, estimate, image_rankings[class_name]
                )
                _, best_value = matches.get(class_name, ("", 0))
                if is_close and baseline_name != "thumbnail" and estimate["value"] > best_value:
                    matches[class_name] = baseline_name, estimate["value"]
        return matches

    @property
    def verdict(self) -> Verdict:
        """The severity (ok, warning or serious), and a message that assesses the metrics."""
        inputs = VerdictInputs(
            prepared=self.study,
            split=self.split,
            test_rows=self.test_rows,
            unusable_test_count=self.unusable_test_count,
            withheld=self.withheld,
            metrics=self.metrics,
            per_class=self.per_class,
            false_positive_rates=self.false_positive_rates,
            true_positive_rates=self.performance.true_positive_rates,
            finding_counts=self.finding_counts,
            parts=self.parts,
            image_ranking=self.image_ranking,
            image_ranking_by_class=self.performance.image_ranking_by_class,
            baselines=self.baselines,
            close_baselines=self.close_baselines,
            matched_classes=self.matched_classes,
            is_pretrained=self.is_pretrained,
            training=self.training,
            training_baselines=self.training_baselines,
            shift=self.shift,
            unchecked=self.unchecked,
        )
        return compute_verdict(inputs)

    def _build_summary(self) -> Summary:
        task, internal = self.study.task, self.internal_scores
        fields = {
            "Recipe": self.recipe or "",
            "Data": f"{self.study.format_counts()}; {len(self.test_rows):,} tested",
            "Design": self.split.design,
            "Positive class": task.positive or "",
            "Withheld": format_count(count, "image") if (count := self.withheld["images"]) else "",
            f"Internal {task.ranking_metric_name}": format_metric(internal.value) if internal else "",
            "Baselines": ", ".join(f"{name} {format_metric(auc['value'])}" for name, auc in self.baselines.items()),
            **format_verdict_field(self.verdict),
        }
        if task.is_multilabel:
            header = ["finding", "AUC (95% interval)"]
            estimates = [(name, metrics["auc"]) for name, metrics in [("Mean", self.metrics), *self.per_class.items()]]
        else:
            header = ["metric", "value (95% interval)"]
            estimates = [(format_metric_name(name), estimate) for name, estimate in self.metrics.items()]
        rows = [[name, format_estimate(estimate)] for name, estimate in estimates]
        return Summary("Evaluation", fields, Table("", header, rows))

    def plot(self) -> "Figure":
        """Plot the ROC, precision-recall and calibration curves of the held-out predictions.

        With more than 7 classes or findings, plot the AUC of each instead. For a score, plot the predicted values.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from fastcxr.metrics import plots

        curves, rows = get_class_curves(self.held_out), self.answered_rows
        if not curves:
            return plots.plot_predictions(self.study.y_true[rows], self.predicted[rows], self.study.task.names[0])
        if len(curves) <= plots.MAX_CURVES_PER_PANEL:
            return plots.plot_curves(curves)
        return plots.plot_intervals({name: metrics["auc"] for name, metrics in self.per_class.items()}, "AUC", 0.5)

    def build_prediction_table(self) -> tuple[list[str], list[list[Any]]]:
        """Return the header and rows of the held-out predictions."""
        encoder, paths, test_rows = self.study.task.encoder, self.study.dataset.names, self.test_rows
        y_true, y_pred = encoder.decode(self.study.y_true[test_rows]), encoder.decode(self.predicted[test_rows])
        for index in np.flatnonzero(self.held_out.outputs.withheld[test_rows]):
            y_pred[index] = encoder.get_placeholder("unsure")
        header = ["path", "label", "fold", "prediction", *encoder.probability_columns]
        columns = (
            test_rows.tolist(),
            y_true,
            self.folds[test_rows].tolist(),
            y_pred,
            self.probabilities[test_rows].tolist(),
        )
        rows = [[paths[row], *values, *probabilities] for row, *values, probabilities in zip(*columns, strict=True)]
        is_unsure = self.study.is_unsure[test_rows]
        if is_unsure.any():
            return [*header, "unsure"], [[*row, bool(flag)] for row, flag in zip(rows, is_unsure, strict=True)]
        return header, rows

    def to_dict(self) -> dict[str, Any]:
        """Return the results and their provenance as JSON values.

        Returns
        -------
        dict
            The content of the JSON result file of `fastcxr evaluate`.
        """
        return {
            "verdict": serialize_verdict(self.verdict),
            "shift": self.shift and asdict(self.shift),
            "calibration": self.calibration and self.calibration.to_dict(),
            "metrics": self.metrics,
            "baselines": {
                name: {
                    self.study.task.ranking_metric: {key: estimate[key] for key in ("value", "low", "high")},
                    "by_class": estimate["by_class"],
                    "close": name in self.close_baselines,
                }
                for name, estimate in self.baselines.items()
            },
            "withheld": self.withheld,
            "finding_counts": self.finding_counts and asdict(self.finding_counts),
            "training_site": self.training_site and self.training_site.to_dict(),
            "internal_scores": self.internal_scores and asdict(self.internal_scores),
            "parts": self.parts,
            "decision": self.decision,
            "classes": list(self.study.task.names),
            "flow": [
                {"what": step.description, "rows": step.rows, "training": step.training, "test": step.test}
                for step in self.flow
            ],
            "too_rare": list(self.study.task.encoder.too_rare),
            "approximation": self.approximation,
            "per_class": self.per_class,
            "confusion_matrix": None if self.confusion_matrix is None else self.confusion_matrix.tolist(),
            "subgroups": self.subgroups,
            "stages": self.stages,
            "operating_point": self.operating_point,
            "chosen": self.chosen,
            "factors": self.factors,
            **build_provenance(
                self.study,
                self.seed,
                self.other_checksums,
                design=self.split.design,
                folds=int(self.folds.max()) + 1,
                settings=serialize_parameters(join_steps(self.extractor, self.head)),
                **({"recipe": self.recipe} if self.recipe else {}),
            ),
            "rows": [
                {
                    "path": row[0],
                    "label": row[1],
                    "fold": row[2],
                    "prediction": _replace_nan(row[3]),
                    "probabilities": list(map(_replace_nan, row[4 : 4 + self.probabilities.shape[1]])),
                }
                for row in self.build_prediction_table()[1]
            ],
        }


def _replace_nan(value: float | str) -> float | str | None:
    return None if value != value else value


def build_provenance(
    prepared: PreparedDataset, seed: int, checksums: dict[str, str] | None = None, **run: object
) -> dict[str, Any]:
    """Return the "pretraining", "data" and "run" sections of a JSON result. Keyword arguments are added to "run"."""
    unsure_paths = [prepared.dataset.names[row] for row in np.flatnonzero(prepared.is_unsure)]
    return {
        "pretraining": prepared.pretraining_exclusion and prepared.pretraining_exclusion.to_dict(),
        "data": {
            "input": prepared.dataset.origin,
            "checksums": prepared.compute_checksums() | (checksums or {}),
            **prepared.build_summary(),
            "failed": prepared.failures,
            "unsure": unsure_paths,
        },
        "run": {"version": __version__, "isa": kernels.active_isa(), "seed": seed, "resamples": RESAMPLE_COUNT, **run},
    }
