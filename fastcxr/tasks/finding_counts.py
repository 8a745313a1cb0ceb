"""Counts of predicted findings: on normal images, and in total compared with the labels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fastcxr._utils.messages import format_count
from fastcxr._utils.severity import Severity, Verdict
from fastcxr._utils.typing import Flags, Indices
from fastcxr.metrics.bootstrap import Estimate, estimate_proportion
from fastcxr.tasks.encoders.base import EncodedLabels

_WARNING_RATE, _SERIOUS_RATE = 0.5, 0.8  # of normal images with a predicted finding
_MAX_COUNT_RATIO = 2
_MIN_COUNT = 20  # with fewer findings, that ratio is exceeded by chance


@dataclass(frozen=True)
class FindingCounts:
    """Counts of predicted and labelled findings. An image is normal if every evaluated finding is labelled absent."""

    normal_images: int
    normal_answered: int  # the remaining normal images are withheld
    normal_without_finding: int
    normal_with_finding: int
    false_positive_rate: Estimate  # normal_with_finding / normal_answered
    predicted_findings: int  # excluding those whose label is unknown
    labelled_findings: int

    @classmethod
    def from_predictions(
        cls, y_true: EncodedLabels, y_pred: EncodedLabels, withheld: Flags, groups: Indices, folds: Indices, seed: int
    ) -> Self:
        is_known, is_predicted = y_true >= 0, y_pred == 1
        is_normal = (y_true[:, is_known.any(axis=0)] == 0).all(axis=1)
        is_answered_normal = is_normal & ~withheld
        has_prediction = is_predicted.any(axis=1)
        return cls(
            normal_images=int(is_normal.sum()),
            normal_answered=int(is_answered_normal.sum()),
            normal_without_finding=int((is_answered_normal & ~has_prediction).sum()),
            normal_with_finding=int((is_answered_normal & has_prediction).sum()),
            false_positive_rate=estimate_proportion(
                has_prediction[is_answered_normal], groups[is_answered_normal], seed, folds[is_answered_normal]
            ),
            predicted_findings=int((is_predicted & is_known).sum()),
            labelled_findings=int(np.sum(y_true == 1)),
        )

    def format_summary(self) -> str:
        totals = f"Findings: {self.predicted_findings:,} predicted, {self.labelled_findings:,} in the labels"
        totals += f" (ratio {self.predicted_findings / self.labelled_findings:.2f})." if self.labelled_findings else "."
        if not self.normal_images:
            return f"No normal image was tested. {totals}"
        if not self.normal_answered:
            return f"Every normal image was withheld. {totals}"
        withheld_count = self.normal_images - self.normal_answered
        exclusion = f", excluding {withheld_count:,} withheld" if withheld_count else ""
        rate = "{value:.2f} ({low:.2f} to {high:.2f})".format(**self.false_positive_rate)
        return (
            f"Normal images: {self.normal_without_finding:,} of {self.normal_answered:,} "
            f"({self.normal_without_finding / self.normal_answered:.0%}) have no predicted finding; "
            f"false-positive rate {rate}{exclusion}. {totals}"
        )

    def assess_counts(self, expects_equal_counts: bool) -> list[Verdict]:
        """Return the verdict on the false-positive rate and, if `expects_equal_counts`, on the total."""
        verdicts = []
        if (rate := self.false_positive_rate["value"]) is not None:
            if rate >= _SERIOUS_RATE:
                severity = Severity.SERIOUS
            else:
                severity = Severity.WARNING if rate > _WARNING_RATE else Severity.OK
            counts = f"{self.normal_with_finding:,} of {self.normal_answered:,}"
            verdicts.append((severity, f"The false-positive rate on normal images is {rate:.0%} ({counts})."))
        smaller, larger = sorted((self.predicted_findings, self.labelled_findings))
        if expects_equal_counts and larger >= _MIN_COUNT and larger > _MAX_COUNT_RATIO * smaller:
            predicted = format_count(self.predicted_findings, "finding")
            message = f"The model predicts {predicted}, but the labels contain {self.labelled_findings:,}."
            verdicts.append((Severity.WARNING, message))
        return verdicts
