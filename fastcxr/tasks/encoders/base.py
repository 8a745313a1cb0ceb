"""The interface of label encoders, which convert the values of a table to `y_true` and count its cohorts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_truncated_list
from fastcxr._utils.typing import Flags, Floats, Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.models.types import TargetArray
from fastcxr.tables.values import normalize_category

EncodedLabels = NDArray[Any]  # one entry per row; each encoder defines the shape and dtype
RecordEntries = dict[str, Any]  # keyword arguments of TrainingRecord


class BinaryLabels(NamedTuple):
    """The one-versus-rest labels of one class or finding."""

    name: str
    column: int  # index into the predicted probabilities
    is_known: Flags
    is_positive: Flags


@dataclass(frozen=True, kw_only=True)
class LabelEncoder(ABC):
    """Base class of the immutable label encoders. `encode` returns a fitted copy, which has `names`."""

    label_type: ClassVar[str]  # the plural noun for `names` in messages
    exclusion_reason: ClassVar[str] = "Label excluded by {map_labels}"  # a template for `str.format`

    label_map: dict[str, str] = field(default_factory=dict)  # a label that maps to "" is excluded
    allow_new_classes: bool = False  # whether a fitted multiclass encoder adds unseen labels to `names`
    # Set by `encode`, or from a model's training record:
    names: tuple[str, ...] = ()
    labels_seen: tuple[str, ...] | None = None
    too_rare: tuple[str, ...] = ()

    @property
    def positive(self) -> str | None:
        """The name of the positive class, or None if the labels are not binary with one."""
        return None

    @property
    def positive_index(self) -> int | None:
        return None if self.positive is None else self.names.index(self.positive)

    @property
    def probability_columns(self) -> list[str]:
        return [f"p_{name}" for name in self.names]

    def to_record(self) -> RecordEntries:
        """Return the entries of the training record from which `get_model_task` restores this encoder."""
        return {name: getattr(self, name) for name in ("positive", "label_map", "labels_seen", "too_rare")}

    # Encoding

    @abstractmethod
    def encode(self, dataset: Dataset) -> tuple[Self, EncodedLabels]:
        """Return the encoder, fitted on `dataset` unless it is fitted already, and `y_true`."""

    def encode_inputs(self, combined: Dataset, inputs: Sequence[Dataset]) -> tuple[Self, EncodedLabels]:
        """Fit on `inputs[0]`, and encode it followed by any test set. `combined` is their concatenation."""
        encoder, y_train = self.encode(inputs[0])
        return encoder, np.concatenate([y_train, *(encoder.encode(test)[1] for test in inputs[1:])])

    def get_label_columns(self, dataset: Dataset) -> list[str]:
        """Return the names of the columns from which `y_true` may be read."""
        return list(self.names)

    @abstractmethod
    def get_known_mask(self, y_true: EncodedLabels) -> Flags:
        """Return the mask of the rows of `y_true` with a known label. The other rows are excluded."""

    def get_fit_targets(self, y_true: EncodedLabels) -> TargetArray:
        """Return `y_true` in the form that the head's `fit` takes as `y`."""
        return y_true

    def get_extractor_targets(self, y_true: EncodedLabels) -> TargetArray | None:
        """Return the `y` for the `fit` of the feature extractor, or None to fit it unsupervised."""
        return None

    @abstractmethod
    def get_regression_targets(self, y_true: EncodedLabels) -> Floats:
        """Return a column per name for the ridge baselines to regress on, with NaN where the label is unknown."""

    def binarize_labels(self, y_true: EncodedLabels) -> list[BinaryLabels]:
        """Return the binary labels of each class or finding that has its own ROC curve."""
        return []

    # Decoding

    @abstractmethod
    def decode(self, y: EncodedLabels) -> list[str | float]:
        """Return each row of the encoded labels or predictions `y` as a table value."""

    def decode_predictions(self, model: Pipeline, y_pred: EncodedLabels) -> list[str | float] | TargetArray:
        """Return `y_pred` as the "prediction" column of `predict`."""
        return self.decode(y_pred)

    def get_placeholder(self, reason: str) -> str | float:
        """Return the table value for a row that has no prediction."""
        return reason

    # Counting

    @abstractmethod
    def get_cohort_masks(self, y_true: EncodedLabels) -> dict[str, Flags]:
        """Return a row mask for each class, finding or score range. Counts and stratified samples use them."""

    def count_cohorts(self, y_true: EncodedLabels) -> dict[str, int]:
        return {name: int(mask.sum()) for name, mask in self.get_cohort_masks(y_true).items()}

    def count_source_labels(self, dataset: Dataset, y_true: EncodedLabels) -> dict[str, dict[str, int]]:
        """Return, for each cohort, the row count of each label of `dataset` that maps to it."""
        return {}

    @abstractmethod
    def validate_group_counts(
        self, y_true: EncodedLabels, groups: Indices, train_mask: Flags, min_group_count: int, purpose: str
    ) -> tuple[Self, EncodedLabels]:
        """Return the encoder and `y_true` without the findings that have fewer than `min_group_count` groups.

        Raise InputError, whose message begins with `purpose`, if there are too few groups to fit a model.
        """

    @abstractmethod
    def find_underrepresented_names(self, y_true: EncodedLabels, groups: Indices) -> list[str]:
        """Return the names that have too few distinct `groups` in `y_true` to fit a model."""


def format_cohort_counts(label_counts: dict[str, dict[str, int]], image_counts: Mapping[str, int]) -> str:
    """Return each cohort's image count and source labels, as in "covid 293, other 108 (pneumonia 98, normal 10)"."""

    def format_cohort(name: str) -> str:
        is_score_range = name not in label_counts and name[-1].isdigit()
        summary = f"{name} ({image_counts[name]:,})" if is_score_range else f"{name} {image_counts[name]:,}"
        source_counts = label_counts.get(name, {})
        if set(map(normalize_category, source_counts)) <= {normalize_category(name)}:
            return summary
        sources = format_truncated_list((f"{label} {count:,}" for label, count in source_counts.items()), 40)
        return f"{summary} ({sources})"

    return ", ".join(map(format_cohort, image_counts))
