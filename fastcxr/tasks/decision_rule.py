"""The description of the rule by which a model converts its scores to predictions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from fastcxr._utils.messages import format_truncated_list
from fastcxr.models.thresholds import ThresholdRule


class DecisionMethod(Enum):
    FITTED_THRESHOLDS = auto()
    FIXED_THRESHOLD = auto()  # one threshold from the user replaces all fitted ones
    MOST_PROBABLE_CLASS = auto()  # models of format 1
    CLASSIFIER_PREDICT = auto()  # the classifier has no calibrator
    RESCALED_SCORE = auto()


@dataclass(frozen=True)
class DecisionRule:
    """The method and thresholds by which a model converts its scores to predictions."""

    method: DecisionMethod
    threshold_rule: ThresholdRule = field(default_factory=ThresholdRule)
    is_recalibrated: bool = False
    overrides: Mapping[str, float] = field(default_factory=dict)  # the user's thresholds, by finding
    default_override: float | None = None  # the user's threshold for the findings that are not in `overrides`
    retained_thresholds: tuple[str, ...] = ()  # the findings to which `calibrate` did not apply `threshold_rule`
    has_validation_set: bool = False

    @property
    def calibration_samples(self) -> str:
        """The name of the samples on which probabilities and thresholds were fitted."""
        if self.is_recalibrated:
            return "local images"
        return "validation images" if self.has_validation_set else "inner folds"

    def format_summary(self) -> str:
        """Return the value of "rule" in JSON results."""
        summary = {
            DecisionMethod.FITTED_THRESHOLDS: self.threshold_rule.format_summary(self.calibration_samples),
            DecisionMethod.FIXED_THRESHOLD: "set by the user",
            DecisionMethod.MOST_PROBABLE_CLASS: "the most probable class",
            DecisionMethod.CLASSIFIER_PREDICT: "the classifier's predict method",
            DecisionMethod.RESCALED_SCORE: (
                f"rescaled on {self.calibration_samples}, and clipped to the range of the training scores"
            ),
        }[self.method]
        if self.retained_thresholds:
            names = format_truncated_list(self.retained_thresholds, 30)
            summary += f", except for {names} (unchanged, because of too few local patients)"
        if not self.overrides:
            return summary
        overrides = format_truncated_list((f"{name} above {value:g}" for name, value in self.overrides.items()), 30)
        default = summary if self.default_override is None else f"above {self.default_override:g}"
        return f"{overrides}, set by the user; other findings: {default}"
