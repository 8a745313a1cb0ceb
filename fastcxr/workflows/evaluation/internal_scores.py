"""The ranking metric that a model reached within its training set, for comparison with that on a test set."""

from dataclasses import dataclass
from statistics import fmean

from sklearn.pipeline import Pipeline

from fastcxr.models.multilabel import CalibratedFindings
from fastcxr.models.training_record import TrainingRecord


@dataclass(frozen=True)
class InternalScores:
    """The AUC, or for a score the rank correlation, of held-out predictions for images of the training site."""

    value: float
    by_finding: dict[str, float]  # empty unless the task is multilabel
    is_cross_validated: bool  # on the calibrator's inner folds; otherwise on a published model's held-out images


def get_internal_scores(
    head: Pipeline, record: TrainingRecord | None, finding_names: list[str]
) -> InternalScores | None:
    """Return the scores that the fitted `head` or its `record` stores, or None if there are none.

    The mean of a multilabel model is over `finding_names`, so that it covers the same findings as the test's mean.
    """
    calibrator, recorded_aucs = head[-1], record.finding_aucs if record else None
    if not isinstance(calibrator, CalibratedFindings):
        value = getattr(calibrator, "inner_auc_", getattr(calibrator, "inner_correlation_", None))
        return None if value is None else InternalScores(float(value), {}, True)
    members = zip(calibrator.classes_, calibrator.members_, strict=True)
    aucs = recorded_aucs or {str(name): member.inner_auc_ for name, member in members if member}
    by_finding = {name: aucs[name] for name in finding_names if aucs.get(name) is not None}
    return InternalScores(fmean(by_finding.values()), by_finding, not recorded_aucs) if by_finding else None
