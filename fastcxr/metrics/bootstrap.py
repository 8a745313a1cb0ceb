"""Classification metrics, with confidence intervals from a Bayesian bootstrap over patients.

Every metric is a function of a few sums over the images, so all resamples are computed by one matrix product.

A withheld image has no prediction. It counts as incorrect in accuracy, sensitivity, specificity and F1. The other
metrics are computed on the images that have a prediction.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.metrics.calibration_slope import fit_calibration_slope

Estimate = dict[str, Any]  # value, low and high
Estimates = dict[str, Estimate]

METRICS = (
    "accuracy",
    "sensitivity",
    "specificity",
    "precision",
    "f1",
    "auc",
    "mcc",
    "npv",
    "brier",
    "calibration_slope",
)
METRIC_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys((*METRICS, "average_precision"), (0, 1)),
    **dict.fromkeys(("mcc", "spearman"), (-1, 1)),
    **dict.fromkeys(("mae", "mae_of_mean"), (0, np.inf)),
    **dict.fromkeys(("calibration_slope", "mae_saved"), (-np.inf, np.inf)),
}
_BRIER, _SLOPE = METRICS.index("brier"), METRICS.index("calibration_slope")
# The first sums of `_compute_count_terms` come in pairs: a total count, then the correct count.
_PAIRED_SUM_COUNT = 8
_WITHHELD_SUMS = slice(8, 10)
RESAMPLE_COUNT = 2000
_MAX_BATCH_WEIGHTS = 2_000_000
_MAX_THRESHOLDS = 40  # on the precision-recall curve of a resample


class BinaryPredictions(NamedTuple):
    """One-vs-rest predictions of one class or finding, on the `rows` where its label is known."""

    rows: Indices | Flags | slice
    y_true: Flags
    y_pred: Flags
    scores: Floats
    withheld: Flags | None = None  # where True, `y_pred` and `scores` are ignored

    @property
    def has_prediction(self) -> Flags:
        return np.ones(len(self.y_true), dtype=bool) if self.withheld is None else ~self.withheld


def compute_metrics(
    y_true: Indices,
    y_pred: Indices,
    scores: Floats,
    groups: Indices,
    folds: Indices,
    positive: int | None = None,
    seed: int = 0,
    resamples: int = RESAMPLE_COUNT,
    withheld: Flags | None = None,
    probabilities: bool = True,
) -> tuple[Estimates, list[Estimates]]:
    """Return the overall metrics and the one-vs-rest metrics of each class. An undefined value is None.

    The overall metrics are those of class `positive` or, if it is None, macro averages; accuracy is the fraction of
    correct predictions. The Brier score and calibration slope are None unless `probabilities` is true.
    """
    binaries = [
        BinaryPredictions(slice(None), y_true == class_index, y_pred == class_index, class_scores, withheld)
        for class_index, class_scores in enumerate(scores.T)
    ]
    bootstrap = Bootstrap(binaries, groups, folds, seed, resamples, probabilities=probabilities)
    by_class = bootstrap.compute_binary_estimates()
    if positive is not None:
        return by_class[positive], by_class
    tables = bootstrap.compute_metric_tables(1 / len(binaries))
    overall = [_average_binaries(table) for table in tables]
    for means, table, sums in zip(overall, tables, bootstrap.compute_sums(1 / len(binaries)), strict=True):
        # A wrong prediction is an error for two classes, and a withheld one for every class.
        withheld_fraction = sums[:, _WITHHELD_SUMS].sum(axis=1) / (sums[:, 0] + sums[:, 2])
        wrong_fraction = (1 - table[:, 0] - withheld_fraction).sum(axis=1) / 2
        means[:, 0] = 1 - wrong_fraction - withheld_fraction.mean(axis=1)
    return build_estimates(METRICS, *overall), by_class


class Bootstrap:
    """Computes the metrics of several binary problems under the same random patient weights.

    The AUC compares only images of the same fold, because each fold's model has a different score offset. Average
    precision is pooled over the folds, because it is biased upwards when there are few positives.

    As in the Clopper-Pearson interval, the lower limit adds one misclassified pseudo-patient per class, and the upper
    limit one correctly classified, so that a metric of 0 or 1 also has an interval.
    """

    def __init__(
        self,
        binaries: Sequence[BinaryPredictions],
        groups: Indices,
        folds: Indices,
        seed: int,
        resamples: int,
        curves: bool = False,
        probabilities: bool = False,
    ) -> None:
        patients = np.unique(groups, return_inverse=True)[1]
        n_patients = patients.max() + 1
        rng = np.random.default_rng(seed)
        self.names = (*METRICS, "average_precision") if curves else METRICS
        self.slopes, sums_by_binary = np.full(len(binaries), np.nan), []
        self.probabilities = probabilities
        for index, binary in enumerate(binaries):
            probability_terms = np.zeros((2, len(binary.y_true)))
            if probabilities:
                self.slopes[index], probability_terms = _compute_probability_terms(binary)
            terms = [*_compute_count_terms(binary, folds[binary.rows]), *probability_terms]
            sums_by_binary.append([np.bincount(patients[binary.rows], term, n_patients) for term in terms])
        by_patient = np.array(sums_by_binary, dtype=np.float64).T
        flat_sums, self.sums = by_patient.reshape(n_patients, -1), by_patient.sum(axis=0)
        self.curves = [
            _PrecisionRecallCurve(binary, patients[binary.rows], n_patients) for binary in binaries if curves
        ]
        resampled = [np.empty((0, flat_sums.shape[1]))]
        for weights in generate_bootstrap_weights(n_patients, folds, resamples, rng):
            resampled.append(weights @ flat_sums)
            if curves:
                weights_by_patient = np.ascontiguousarray(weights.T, np.float32)
                for curve in self.curves:
                    curve.add_resamples(weights_by_patient)
        self.resampled = np.concatenate(resampled).reshape(resamples, *self.sums.shape)
        effective_size = _get_effective_sample_size(folds)
        # A pseudo-patient has the size of the patient of a randomly chosen image.
        counts = by_patient[:, :_PAIRED_SUM_COUNT:2]
        pseudo_patient_sizes = np.square(counts).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
        patient_fractions = np.array([1, 1, 0.5, 0.5])[:, None]  # for the AUC, each class gets half a patient
        self.pseudo_counts = (
            pseudo_patient_sizes
            * rng.standard_gamma(effective_size * patient_fractions, (resamples, *pseudo_patient_sizes.shape))
            / effective_size
        )

    def compute_sums(self, weight: float) -> list[Floats]:
        """Return the observed sums, and the resampled sums with incorrect and with correct pseudo-patients.

        Each has shape (n_resamples, n_sums, n_binaries). `weight` scales the pseudo-patients.
        """
        pseudo_counts = weight * self.pseudo_counts
        lower_sums, upper_sums = self.resampled.copy(), self.resampled.copy()
        lower_sums[:, :_PAIRED_SUM_COUNT:2] += pseudo_counts
        lower_sums[:, -2] += pseudo_counts[:, :2].sum(axis=1)  # the squared error of each is 1
        upper_sums[:, :_PAIRED_SUM_COUNT] += np.repeat(pseudo_counts, 2, axis=1)
        return [self.sums[None], lower_sums, upper_sums]

    def compute_metric_tables(self, weight: float) -> list[Floats]:
        """Return the observed metrics, and the resampled metrics for the lower and for the upper limits.

        Each has shape (n_resamples, n_metrics, n_binaries). `weight` scales the pseudo-patients.
        """
        sums = self.compute_sums(weight)
        observed, lower, upper = tables = [_compute_metric_table(table, self.sums, self.slopes) for table in sums]
        lower[:, _BRIER], upper[:, _BRIER] = upper[:, _BRIER].copy(), lower[:, _BRIER].copy()  # lower is better
        if not self.probabilities:
            observed[:, _BRIER] = np.nan
        if not self.curves:
            return tables
        values = np.array([[curve.value for curve in self.curves]])
        precision = np.array([np.concatenate(curve.resampled) for curve in self.curves]).T
        pseudo_fraction = weight * self.pseudo_counts[:, 0] / np.maximum(sums[1][:, 0], 1e-9)
        precision_tables = (
            values,
            precision * (1 - pseudo_fraction),
            precision * (1 - pseudo_fraction) + pseudo_fraction,
        )
        return [
            np.concatenate([table, precision_table[:, None]], axis=1)
            for table, precision_table in zip(tables, precision_tables, strict=True)
        ]

    def compute_binary_estimates(self) -> list[Estimates]:
        tables = self.compute_metric_tables(1)
        return [
            build_estimates(self.names, *(table[..., index] for table in tables)) for index in range(self.sums.shape[1])
        ]

    def compute_mean_estimates(self) -> Estimates:
        """Return the metrics averaged over the binary problems whose AUC is defined."""
        has_auc = self.sums[4] > 0
        if not has_auc.any():
            return build_estimates(self.names, np.full((1, len(self.names)), np.nan), np.empty(0), np.empty(0))
        tables = self.compute_metric_tables(1 / has_auc.sum())
        return build_estimates(self.names, *(_average_binaries(table[..., has_auc]) for table in tables))


def _average_binaries(table: Floats) -> Floats:
    """Return the means of `table` over its last axis, ignoring undefined calibration slopes."""
    means: Floats = table.mean(axis=2)
    means[:, _SLOPE] = np.ma.masked_invalid(table[:, _SLOPE]).mean(axis=1).filled(np.nan)
    return means


class _PrecisionRecallCurve:
    """Computes average precision. Resamples use a curve with fewer thresholds, plus a correction for its bias."""

    def __init__(self, binary: BinaryPredictions, patients: Indices, n_patients: int) -> None:
        has_prediction = binary.has_prediction
        patients = patients[has_prediction]
        binary = binary._replace(y_true=binary.y_true[has_prediction], scores=binary.scores[has_prediction])
        thresholds = np.unique(binary.scores[binary.y_true])
        self.value, self.resampled = np.nan, [np.empty(0)]
        if len(thresholds) and not binary.y_true.all():
            counts = np.bincount(self._compute_bin_indices(binary, thresholds), minlength=2 * len(thresholds) + 2)
            self.value = np.float64(_compute_average_precision(counts))
        thresholds = thresholds[:: len(thresholds) // _MAX_THRESHOLDS + 1]
        bin_indices, shape = self._compute_bin_indices(binary, thresholds), (2 * len(thresholds) + 2, n_patients)
        self.table = sparse.csc_array((np.ones(len(bin_indices), np.float32), (bin_indices, patients)), shape=shape)
        self.bias_correction = self.value - _compute_average_precision(self.table.sum(axis=1))

    @staticmethod
    def _compute_bin_indices(binary: BinaryPredictions, thresholds: Floats) -> Indices:
        """Return each image's bin index: twice its threshold interval, counted from the highest, plus its label."""
        return 2 * (len(thresholds) - np.searchsorted(thresholds, binary.scores, side="right")) + binary.y_true

    def add_resamples(self, weights: NDArray[Any]) -> None:
        self.resampled.append(np.clip(_compute_average_precision(self.table @ weights) + self.bias_correction, 0, 1))


def _compute_average_precision(counts: NDArray[Any]) -> NDArray[Any]:
    """Return the average precision, given `counts` of negatives and positives in alternating rows."""
    positives, predicted_positives = counts[1::2], np.cumsum(counts, axis=0)[1::2]
    precision = np.cumsum(positives, axis=0) / np.maximum(predicted_positives, 1e-30)
    return (positives * precision).sum(axis=0) / np.maximum(positives.sum(axis=0), 1e-30)


def compute_auc_by_class(
    y_true: Indices, scores: Floats, groups: Indices, folds: Indices, positive: int | None = None, seed: int = 0
) -> tuple[Estimate, list[Estimate]]:
    """Return the overall AUC and the one-vs-rest AUC of each class."""
    y_pred = scores.argmax(axis=1)
    overall, by_class = compute_metrics(
        y_true, y_pred, scores, groups, folds, positive, seed, RESAMPLE_COUNT // 2, probabilities=False
    )
    return overall["auc"], [estimates["auc"] for estimates in by_class]


def estimate_proportion(hits: NDArray[np.bool_], groups: Indices, seed: int, folds: Indices | None = None) -> Estimate:
    """Return the fraction of true values in `hits`, with a bootstrap interval over `groups`."""
    if not len(hits):
        return dict.fromkeys(("value", "low", "high"))
    ones = np.ones_like(groups)
    folds = ones if folds is None else folds
    scores = np.zeros((len(hits), 2))
    estimates, _ = compute_metrics(ones, hits.astype(np.intp), scores, groups, folds, 1, seed, probabilities=False)
    return estimates["sensitivity"]


def compute_placement_values(is_positive: NDArray[np.bool_], scores: Floats, folds: Indices) -> tuple[Floats, Floats]:
    """Return each image's number of positive-negative pairs within its fold, and the number that are concordant."""
    pairs, concordant = np.zeros((2, len(scores)))
    for fold in np.flatnonzero(np.bincount(folds)):
        rows = np.flatnonzero(folds == fold)
        rows = rows[np.argsort(scores[rows])]
        sorted_scores, sorted_labels = scores[rows], is_positive[rows]
        tie_groups = np.cumsum(np.r_[False, sorted_scores[1:] != sorted_scores[:-1]])
        negatives, positives = np.bincount(tie_groups, ~sorted_labels), np.bincount(tie_groups, sorted_labels)
        negatives_below = np.cumsum(negatives) - negatives / 2
        positives_above = sorted_labels.sum() - np.cumsum(positives) + positives / 2
        pairs[rows] = np.where(sorted_labels, (~sorted_labels).sum(), sorted_labels.sum())
        concordant[rows] = np.where(sorted_labels, negatives_below[tie_groups], positives_above[tie_groups])
    return pairs, concordant


def compute_confusion_matrix(y_true: Indices, y_pred: Indices, n_classes: int) -> Indices:
    """Return the confusion matrix, with true classes as rows and predicted classes as columns."""
    return np.bincount(y_true * n_classes + y_pred, minlength=n_classes**2).reshape(n_classes, n_classes)


def _compute_count_terms(binary: BinaryPredictions, folds: Indices) -> list[NDArray[Any]]:
    """Return the per-image terms whose sums are the class, pair and withheld counts."""
    y_true, y_pred, has_prediction = binary.y_true, binary.y_pred, binary.has_prediction
    pairs, concordant = np.zeros((2, len(y_true)))
    pairs[has_prediction], concordant[has_prediction] = compute_placement_values(
        y_true[has_prediction], binary.scores[has_prediction], folds[has_prediction]
    )
    counts = [y_true, y_true & y_pred & has_prediction, ~y_true, ~y_true & ~y_pred & has_prediction]
    pair_counts = [pairs * y_true, concordant * y_true, pairs * ~y_true, concordant * ~y_true]
    return [*counts, *pair_counts, y_true & ~has_prediction, ~y_true & ~has_prediction]


def _compute_probability_terms(binary: BinaryPredictions) -> tuple[float, Floats]:
    """Return the calibration slope, and two terms per image: its squared error and its influence on the slope."""
    has_prediction = binary.has_prediction
    y_true, probabilities = binary.y_true[has_prediction], binary.scores[has_prediction].astype(np.float64)
    terms = np.zeros((2, len(has_prediction)))
    terms[0, has_prediction] = np.square(probabilities - y_true)
    slope, terms[1, has_prediction] = fit_calibration_slope(y_true, probabilities)
    return slope, terms


def _get_effective_sample_size(folds: Indices) -> float:
    """Return a patient's effective sample size: 0.5 with several folds, else 1.

    In cross-validation, each patient also influences the models of the other folds, which doubles the variance.
    """
    return 0.5 if np.ptp(folds) else 1


def generate_bootstrap_weights(
    n_patients: int, folds: Indices, resamples: int, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield batches of random weights for `n_patients`, with mean 1 and variance 1, or 2 with several `folds`."""
    batch_size = max(1, _MAX_BATCH_WEIGHTS // n_patients)
    for start in range(0, resamples, batch_size):
        shape = min(batch_size, resamples - start), n_patients
        yield (
            rng.standard_exponential(shape)
            if _get_effective_sample_size(folds) == 1
            else np.square(rng.standard_normal(shape))
        )


def _compute_metric_table(table: Floats, observed: Floats, slopes: Floats) -> Floats:
    """Return the metrics, of shape (n_resamples, len(METRICS), n_binaries), from the sums in `table`."""
    sums = np.moveaxis(table, 1, 0)
    positives, tp, negatives, tn, *pair_counts = sums[:_PAIRED_SUM_COUNT]
    withheld_positives, withheld_negatives, squared_error, slope_change = sums[_PAIRED_SUM_COUNT:]
    retained_positives, retained_negatives = positives - withheld_positives, negatives - withheld_negatives
    retained_count = retained_positives + retained_negatives
    predicted_positives = np.maximum(tp + retained_negatives - tn, 0)
    predicted_negatives = np.maximum(retained_count - predicted_positives, 0)
    margins = retained_positives * retained_negatives * predicted_positives * predicted_negatives
    mcc_scale = np.sqrt(np.maximum(margins, 0))
    with np.errstate(invalid="ignore", divide="ignore"):
        # As in DeLong's variance, the positives and the negatives contribute separate terms.
        auc = np.clip(
            pair_counts[1] / pair_counts[0] + pair_counts[3] / pair_counts[2] - observed[5] / observed[4], 0, 1
        )
        # A class that is never predicted has a precision and MCC of 0, as in scikit-learn.
        precision = np.where(observed[0] > 0, tp / np.maximum(predicted_positives, 1e-9), np.nan)
        npv = np.where(observed[2] > 0, tn / np.maximum(predicted_negatives, 1e-9), np.nan)
        covariance = tp * retained_count - retained_positives * predicted_positives
        mcc = np.where(mcc_scale > 1e-9, covariance / mcc_scale, 0 / (positives * negatives))
        f1 = np.where(observed[0] > 0, 2 * tp / (positives + predicted_positives), np.nan)
        accuracy, brier = (tp + tn) / (positives + negatives), squared_error / retained_count
        bounded = np.clip([accuracy, tp / positives, tn / negatives, precision, f1, auc, mcc, npv, brier], -1, 1)
    return np.stack([*bounded, slopes + slope_change], axis=1)


def build_estimates(names: Sequence[str], values: Floats, lower_samples: Floats, upper_samples: Floats) -> Estimates:
    """Return each metric's observed value and 95% percentile interval, with None for NaN."""
    table = np.full((len(names), 3), np.nan)
    table[:, 0] = values[0]
    if len(lower_samples):
        table[:, 1] = np.minimum(values[0], np.percentile(lower_samples, 2.5, axis=0))
        table[:, 2] = np.maximum(values[0], np.percentile(upper_samples, 97.5, axis=0))
    return {
        name: {
            key: None if np.isnan(value) else value for key, value in zip(("value", "low", "high"), row, strict=True)
        }
        for name, row in zip(names, table.tolist(), strict=True)
    }
