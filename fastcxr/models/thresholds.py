"""Rules that derive a decision threshold from labelled probabilities."""

from dataclasses import dataclass

import numpy as np

from fastcxr._utils.typing import Flags, Floats

_MARGIN = 1e-9  # relative; it offsets a threshold from an observed probability


@dataclass(frozen=True)
class ThresholdRule:
    """The rule for setting the threshold of one class against the rest. The first field that is set applies.

    With no field set, the threshold is the mean probability, which weights the two classes equally.
    """

    sensitivity: float | None = None
    specificity: float | None = None
    match_prevalence: bool = False  # predict the class as often as it occurs

    def fit_threshold(self, probabilities: Floats, is_positive: Flags) -> float:
        """Return the probability above which a sample is predicted positive. Both classes must be present."""
        if self.sensitivity is not None:
            descending = np.sort(probabilities[is_positive])[::-1]
            threshold = _get_order_statistic(descending, self.sensitivity) * (1 - _MARGIN)
        elif self.specificity is not None:
            ascending = np.sort(probabilities[~is_positive])
            threshold = _get_order_statistic(ascending, self.specificity) * (1 + _MARGIN)
        elif self.match_prevalence:
            threshold = _find_cutoff(probabilities, int(is_positive.sum()))
        else:
            threshold = float(probabilities.mean())
        # Predictions divide by the threshold and by its complement.
        return float(np.clip(threshold, np.finfo(float).tiny, np.nextafter(1, 0)))

    def format_goal(self) -> str:
        """Return the goal of the rule as an infinitive phrase, such as "reach a sensitivity of 0.9"."""
        if self.sensitivity is not None:
            return f"reach a sensitivity of {self.sensitivity:g}"
        if self.specificity is not None:
            return f"reach a specificity of {self.specificity:g}"
        return (
            "predict each finding about as often as it occurs"
            if self.match_prevalence
            else "weight the classes equally"
        )

    def format_summary(self, samples: str = "inner folds") -> str:
        """Return the rule's description for results and `fastcxr info`. `samples` names the calibration data."""
        return f"set on {samples} to {self.format_goal()}"


def fit_primary_threshold(probabilities: Floats, is_positive: Flags) -> float:
    """Return the probability from which a finding is predicted in an image that has no other predicted finding.

    False positives add up over the findings, so this is exceeded half as often as the finding occurs. It is at most
    0.5, so that it suppresses no finding that is more likely than not.
    """
    return min(0.5, _find_cutoff(probabilities, int(is_positive.sum() + 1) // 2))


def _get_order_statistic(ordered: Floats, fraction: float) -> float:
    """Return the first value of `ordered` that `fraction` of new samples are expected to precede."""
    # A new sample is equally likely to fall in each of the n + 1 gaps between n observed ones.
    rank = int(np.ceil(fraction * (len(ordered) + 1) - 1e-9))
    return float(ordered[np.clip(rank, 1, len(ordered)) - 1])


def _find_cutoff(probabilities: Floats, positive_count: int) -> float:
    """Return a cutoff between distinct `probabilities`, above which the count is nearest to `positive_count`."""
    values, counts = np.unique(probabilities, return_counts=True)
    counts_above = len(probabilities) - np.cumsum(counts)
    cutoffs = np.r_[(values[:-1] + values[1:]) / 2, values[-1] * (1 + _MARGIN)]
    return float(cutoffs[np.abs(counts_above - positive_count).argmin()])
