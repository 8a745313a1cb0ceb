"""The base class of a recipe's last step, which computes out-of-fold scores for the training samples."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import ClassVar, NamedTuple, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted

from fastcxr._utils.messages import log, mark_public
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr._utils.validation import validate_int
from fastcxr.base import Role, get_first_step, get_role, validate_rows
from fastcxr.exceptions import ParameterError
from fastcxr.linalg.samples import ModelInput, Refit, Samples, unpack_samples
from fastcxr.linalg.streaming import compute_column_means
from fastcxr.model_selection.folds import SampleSource, count_groups, encode_groups, fit_folds, fit_with_groups
from fastcxr.model_selection.shared_fits import can_share_fits, share_fits
from fastcxr.models.types import RandomStateLike, TargetArray
from fastcxr.preprocessing.clinical import Clinical

_UNSUPERVISED_ROLES = (Role.HARMONISER, Role.SCALER, Role.ENCODER)
MIN_CALIBRATION_GROUPS = 10  # in each class; with fewer, `Samples.calibration_mask` is ignored

ScoreFunction = Callable[[BaseEstimator, ModelInput], Floats]


class CrossFitResult(NamedTuple):
    """The out-of-fold scores of the samples in the inner folds, and the scale of the scores of `estimator_`."""

    rows: Indices
    scores: Floats  # standardised over the training samples of each clone, so that all clones share a scale
    covariates: Floats
    groups: Indices
    folds: Indices
    score_mean: Floats
    score_std: float


class Calibrator(MetaEstimatorMixin, BaseEstimator):
    """Base class of the meta-estimators that calibrate `estimator` on out-of-fold scores."""

    role = Role.CALIBRATOR
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}
    # The mean training row, which is the baseline of attribution maps. It is None in a model saved by version 0.2.
    feature_mean_: NDArray[np.float32] | None

    def __init__(
        self,
        estimator: BaseEstimator,
        *,
        clinical: Sequence[str] = (),
        n_folds: int = 3,
        random_state: RandomStateLike = 0,
    ) -> None:
        self.estimator = estimator
        self.clinical = clinical
        self.n_folds = n_folds
        self.random_state = random_state

    def assign_inner_folds(self, y: TargetArray, groups: Indices) -> Indices:
        """Return the inner fold index of each sample, keeping equal `groups` in one fold."""
        raise NotImplementedError

    def are_folds_usable(self, y: TargetArray, folds: Indices) -> bool:
        """Return whether the estimator can be fitted on every training set of `folds`. Fold -1 is ignored."""
        raise NotImplementedError

    def get_inner_loss(self) -> float:
        """Return the loss on the inner folds, which parameter tuning minimises. It is not saved with the model."""
        raise NotImplementedError

    def format_no_signal_warning(self) -> str:
        """Return a warning if the model was not significantly better than chance on its inner folds, else ""."""
        raise NotImplementedError

    def _count_calibration_groups(self, y: TargetArray, groups: Indices, mask: Flags) -> int:
        """Return the number of `groups` in `mask` that the smallest class of `y` has."""
        return min(count_groups(groups[mask & (y == label)]) for label in np.unique(y))

    def _resolve_fold_parameters(self, group_count: int) -> tuple[int, int]:
        """Return `n_folds`, limited to `group_count`, and an integer seed drawn from `random_state`."""
        n_folds = min(validate_int(self.n_folds, "n_folds", min_value=2), group_count)
        return n_folds, check_random_state(self.random_state).randint(2**31)

    def _cross_fit(
        self, X: ModelInput, y: TargetArray, groups: ArrayLike | None, compute_scores: ScoreFunction
    ) -> CrossFitResult:
        """Fit a clone of `estimator` on each inner fold, and `estimator_` on all samples."""
        samples, covariates, group_indices = self._prepare_fit(X, y, groups)
        refit, calibration_mask = samples.refit, samples.calibration_mask
        samples = self._select_estimator_input(samples)
        self.estimator_ = estimator = clone(self.estimator)
        inner_samples: SampleSource
        if refit is None:
            if shared_count := _count_shared_steps(estimator):
                samples = unpack_samples(estimator[:shared_count].fit_transform(samples.pack()))
                estimator = estimator[shared_count:]
            samples, folds = self._prepare_inner_folds(estimator, samples, y, group_indices)
            inner_samples = (samples if folds.min() >= 0 else samples[np.flatnonzero(folds >= 0)]).pack()
        else:
            folds = self.assign_inner_folds(y, group_indices)
            inner_samples = partial(_refit_samples, refit, samples)

        rows = np.flatnonzero(folds >= 0)
        fold_rows, fold_scores = [], []
        for fold in fit_folds(estimator, inner_samples, y[rows], group_indices[rows], folds[rows]):
            train_mean, train_std = compute_score_scale(compute_scores(fold.model, fold.take_rows(fold.train)))
            test_scores = compute_scores(fold.model, fold.take_rows(fold.test))
            fold_rows.append(rows[fold.test])
            fold_scores.append((test_scores - train_mean) / train_std)

        test_rows, scores = np.concatenate(fold_rows), np.concatenate(fold_scores)
        if calibration_mask is not None:
            mask = calibration_mask[test_rows]
            if self._count_calibration_groups(y[test_rows], group_indices[test_rows], mask) >= MIN_CALIBRATION_GROUPS:
                test_rows, scores = test_rows[mask], scores[mask]
        final_estimator = fit_with_groups(estimator, samples.pack(), y, group_indices)
        score_mean, score_std = compute_score_scale(compute_scores(final_estimator, samples.pack()))
        return CrossFitResult(
            rows=test_rows,
            scores=scores,
            covariates=covariates[test_rows],
            groups=group_indices[test_rows],
            folds=folds[test_rows],
            score_mean=score_mean,
            score_std=score_std,
        )

    def _prepare_fit(self, X: ModelInput, y: TargetArray, groups: ArrayLike | None) -> tuple[Samples, Floats, Indices]:
        """Set `encoder_` and `feature_mean_`. Return the validated samples, their covariates and group indices."""
        samples = unpack_samples(X)
        table = cast(pd.DataFrame, samples.table)  # Clinical raises InputError for None
        self.encoder_ = Clinical(self.clinical).fit(table) if self.clinical else None
        samples, covariates = self._validate_samples(samples, reset=True)
        # Fits that share a fold cache do not read the features. `ensure_feature_mean` completes a model that is kept.
        self.feature_mean_ = None if samples.fold_cache else compute_column_means(samples.matrix)
        group_indices = np.arange(len(y)) if groups is None else encode_groups(groups)
        check_consistent_length(range(len(samples)), y, group_indices)
        return samples, covariates, group_indices

    def _prepare_prediction(self, X: ModelInput, warn: bool = False) -> tuple[ModelInput, Floats]:
        """Return the input of `estimator_` and the encoded covariates for the samples `X`."""
        samples, covariates = self._validate_samples(unpack_samples(X), warn=warn)
        return self._select_estimator_input(samples).pack(), covariates

    def _validate_samples(self, samples: Samples, reset: bool = False, warn: bool = False) -> tuple[Samples, Floats]:
        """Return `samples` with a validated matrix, and their encoded covariates."""
        if not reset:
            check_is_fitted(self)
        matrix = validate_rows(self, samples.matrix, dtype=[np.float64, np.float32], reset=reset)
        table = cast(pd.DataFrame, samples.table)  # Clinical raises InputError for None
        covariates = self.encoder_.encode(table, warn) if self.encoder_ else np.empty((len(matrix), 0))
        return replace(samples, matrix=matrix), covariates

    def _select_estimator_input(self, samples: Samples) -> Samples:
        """Return `samples` without the metadata that `estimator` does not use. Only a harmoniser reads the table."""
        needs_table = samples.table is not None and get_role(get_first_step(self.estimator)[1]) is Role.HARMONISER
        return replace(samples, table=samples.table if needs_table else None, refit=None, calibration_mask=None)

    def _prepare_inner_folds(
        self, estimator: BaseEstimator, samples: Samples, y: TargetArray, groups: Indices
    ) -> tuple[Samples, Indices]:
        """Return `samples`, with a fold cache if `estimator` supports one, and their inner fold indices."""
        if samples.fold_cache and (cached_folds := samples.fold_cache.get_inner_folds()) is not None:
            return samples, cached_folds
        folds = self.assign_inner_folds(y, groups)
        if can_share_fits(estimator, samples):
            [samples] = share_fits(estimator, samples, y, [np.arange(len(y))], [folds])
        return samples, folds

    @staticmethod
    def _format_no_signal_message(detail: str, subject: str = "its predictions") -> str:
        return (
            f"The model shows no clear signal{detail}: in cross-validation within the training set, its performance is "
            f"not significantly above chance. Do not rely on {subject}."
        )


def _count_shared_steps(estimator: BaseEstimator) -> int:
    """Return the number of leading steps to fit once for all inner folds, because they are costly and unsupervised."""
    steps = estimator.steps if isinstance(estimator, Pipeline) else []
    roles = takewhile(_UNSUPERVISED_ROLES.__contains__, (get_role(step) for _, step in steps))
    return max((index + 1 for index, role in enumerate(roles) if role is Role.ENCODER), default=0)


def _refit_samples(refit: Refit, samples: Samples, train_rows: Indices) -> ModelInput:
    return replace(samples, matrix=refit(train_rows)).pack()


def compute_score_scale(scores: Floats) -> tuple[Floats, float]:
    """Return the column means of `scores`, and one pooled standard deviation.

    The deviation is taken across the centred columns or, for a single column, across the rows. It is 1 if negligible.
    """
    columns = np.ascontiguousarray(scores.T)
    means = columns.mean(axis=1)
    variances = (columns - means[:, None]).var(axis=0 if len(means) > 1 else 1)
    std = float(np.sqrt(variances.mean()))
    return means, std if std > 1e-12 * np.abs(means).max() else 1.0


def get_calibrator(pipeline: Pipeline, operation: str = "parameter tuning or a threshold") -> Calibrator:
    """Return the last step of `pipeline`. Raise ParameterError, naming `operation`, if it is not a Calibrator."""
    last_step = pipeline[-1]
    if not isinstance(last_step, Calibrator):
        raise ParameterError(
            f"For {operation}, the recipe's last step must be Calibrated, not {type(last_step).__name__}. "
            "Wrap the classifier in `fastcxr.Calibrated`."
        )
    return last_step


def ensure_feature_mean(head: Pipeline, X: ModelInput) -> None:
    """Set `feature_mean_` of the calibrator of `head` from its training samples `X`, if `fit` skipped it."""
    if len(head) == 1 and isinstance(head[0], Calibrator) and head[0].feature_mean_ is None:
        head[0].feature_mean_ = compute_column_means(unpack_samples(X).matrix)


def add_feature_mean(parameters: dict[str, object], fitted: dict[str, object]) -> None:
    """Migrate the `fitted` state of a calibrator that has no `feature_mean_`, by setting it to None."""
    fitted["feature_mean_"] = None


def get_no_signal_warning(model: BaseEstimator) -> str:
    """Return the warning of the calibrator of `model` that it found no signal, or "" if there is none."""
    last_step = model[-1] if isinstance(model, Pipeline) else model
    return last_step.format_no_signal_warning() if isinstance(last_step, Calibrator) else ""


def warn_if_no_signal(model: BaseEstimator) -> None:
    """Log a warning if `model` was not significantly better than chance on its inner folds."""
    if warning := get_no_signal_warning(model):
        log.warning(mark_public(warning))
