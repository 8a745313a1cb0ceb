"""The metadata that `train` stores about a model's training set. docs/file-formats.md lists the serialised keys."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from fastcxr._utils.messages import format_count, format_truncated_list
from fastcxr._utils.summary import Summary, SummaryRepr
from fastcxr._utils.typing import Flags, Indices
from fastcxr.base import get_steps
from fastcxr.models.shift import FeatureSummary


@dataclass(frozen=True, eq=False)
class TrainingHashes:
    """Hashes that detect the training images and patients in another dataset without identifying them."""

    fingerprints: NDArray[np.bytes_]  # of the decoded pixels
    sign_bits: NDArray[np.uint8]  # of the perceptual hashes
    patient_tags: NDArray[np.bytes_]  # keyed hashes of the patient IDs; empty where the ID is unknown
    key_names: list[str]  # of the keys used for the tags; "" denotes pseudonymous IDs
    issuer_tags: NDArray[np.bytes_] | None = None  # keyed hashes of (patient tag, issuer); None without any issuer

    @property
    def is_empty(self) -> bool:
        """Whether there is no hash, because the pretraining hashes of the features cover all training images."""
        return not len(self.fingerprints)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        return cls(
            fingerprints=entries["fingerprints"],
            sign_bits=entries["signatures"],
            patient_tags=entries["patient_tags"],
            key_names=entries["keys"],
            issuer_tags=entries.get("issuer_tags"),
        )

    def to_dict(self) -> dict[str, Any]:
        return _omit_none_values(
            fingerprints=self.fingerprints,
            signatures=self.sign_bits,
            patient_tags=self.patient_tags,
            issuer_tags=self.issuer_tags,
            keys=self.key_names,
        )


@dataclass(frozen=True, eq=False)
class ShiftSamples:
    """The per-row values from which a `ShiftReference` is built."""

    sketches: NDArray[np.float32]
    strata: NDArray[np.uint32]
    withheld: Flags

    def take(self, rows: Indices | Flags) -> ShiftSamples:
        return ShiftSamples(self.sketches[rows], self.strata[rows], self.withheld[rows])

    def concatenate(self, other: ShiftSamples) -> ShiftSamples:
        return ShiftSamples(
            np.concatenate([self.sketches, other.sketches]),
            np.concatenate([self.strata, other.strata]),
            np.concatenate([self.withheld, other.withheld]),
        )


@dataclass(frozen=True, eq=False)
class ShiftReference:
    """The summary of the reference images' features, taken after the model's first `step_count` steps."""

    summary: FeatureSummary
    step_count: int

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        return cls(FeatureSummary(**entries["summary"]), entries["step_count"])

    def to_dict(self) -> dict[str, Any]:
        return {"summary": dict(vars(self.summary)), "step_count": self.step_count}


@dataclass(frozen=True, eq=False)
class UpdateState:
    """The per-image training data that `update` requires. Every array has one row per image."""

    coordinates: NDArray[np.float32]  # in the basis of the DCV state
    labels: NDArray[np.str_]
    fingerprints: NDArray[np.bytes_]
    sign_bits: NDArray[np.uint8]
    patient_tags: NDArray[np.bytes_]
    issuer_tags: NDArray[np.bytes_]  # empty where the issuer is unknown
    is_pretraining: Flags  # whether a feature was pretrained on the image or its patient
    # Models of 0.2.0 and earlier have neither of these:
    perceptual_hashes: NDArray[np.float32] | None
    shift_samples: ShiftSamples | None

    def take(self, rows: Indices | Flags) -> UpdateState:
        return UpdateState(
            coordinates=self.coordinates[rows],
            labels=self.labels[rows],
            fingerprints=self.fingerprints[rows],
            sign_bits=self.sign_bits[rows],
            patient_tags=self.patient_tags[rows],
            issuer_tags=self.issuer_tags[rows],
            is_pretraining=self.is_pretraining[rows],
            perceptual_hashes=None if self.perceptual_hashes is None else self.perceptual_hashes[rows],
            shift_samples=self.shift_samples and self.shift_samples.take(rows),
        )

    def concatenate(self, added: UpdateState) -> UpdateState:
        """Return these rows followed by those of `added`, whose DCV basis may have more dimensions."""
        assert added.perceptual_hashes is not None
        assert added.shift_samples is not None
        added_dimension_count = added.coordinates.shape[1] - self.coordinates.shape[1]
        coordinates = np.pad(self.coordinates, ((0, 0), (0, added_dimension_count)))
        perceptual_hashes = self.perceptual_hashes
        if perceptual_hashes is None:
            perceptual_hashes = np.zeros((len(self.labels), added.perceptual_hashes.shape[1]), dtype=np.float32)
        return UpdateState(
            coordinates=np.concatenate([coordinates, added.coordinates]),
            labels=np.concatenate([self.labels, added.labels]),
            fingerprints=np.concatenate([self.fingerprints, added.fingerprints]),
            sign_bits=np.concatenate([self.sign_bits, added.sign_bits]),
            patient_tags=np.concatenate([self.patient_tags, added.patient_tags]),
            issuer_tags=np.concatenate([self.issuer_tags, added.issuer_tags]),
            is_pretraining=np.concatenate([self.is_pretraining, added.is_pretraining]),
            perceptual_hashes=np.concatenate([perceptual_hashes, added.perceptual_hashes]),
            shift_samples=self.shift_samples and self.shift_samples.concatenate(added.shift_samples),
        )

    def get_hashes(self, key_names: list[str]) -> TrainingHashes:
        issuer_tags = self.issuer_tags if self._has_issuers else None
        return TrainingHashes(self.fingerprints, self.sign_bits, self.patient_tags, key_names, issuer_tags)

    @property
    def _has_issuers(self) -> bool:
        return bool((self.issuer_tags != b"").any())

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        shift_samples = None
        if "sketches" in entries:
            shift_samples = ShiftSamples(entries["sketches"], entries["strata"], entries["withheld"])
        return cls(
            coordinates=entries["coordinates"],
            labels=entries["labels"],
            fingerprints=entries["fingerprints"],
            sign_bits=entries["signatures"],
            patient_tags=entries["patient_tags"],
            issuer_tags=entries.get("issuer_tags", np.zeros_like(entries["patient_tags"])),
            is_pretraining=entries.get("pretraining", np.zeros(len(entries["labels"]), dtype=bool)),
            perceptual_hashes=entries.get("perceptual_hashes"),
            shift_samples=shift_samples,
        )

    def to_dict(self) -> dict[str, Any]:
        return _omit_none_values(
            coordinates=self.coordinates,
            labels=self.labels,
            perceptual_hashes=self.perceptual_hashes,
            **(vars(self.shift_samples) if self.shift_samples else {}),
            fingerprints=self.fingerprints,
            signatures=self.sign_bits,
            patient_tags=self.patient_tags,
            issuer_tags=self.issuer_tags if self._has_issuers else None,
            pretraining=self.is_pretraining if self.is_pretraining.any() else None,
        )


@dataclass(frozen=True)
class CalibrationRecord:
    """The counts of the local images on which `calibrate` refitted a model."""

    image_count: int
    patient_count: int
    images_per_class: dict[str, int]
    withheld_count: int
    skipped_count: int
    rare_findings: list[str]  # whose slope was not refitted
    retained_thresholds: list[str]  # the rare findings whose threshold was not refitted either

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        return cls(
            image_count=entries["images"],
            patient_count=entries["patients"],
            images_per_class=entries["images_per_class"],
            withheld_count=entries["images_withheld"],
            skipped_count=entries["images_skipped"],
            rare_findings=entries["rare_findings"],
            retained_thresholds=entries.get("retained_thresholds", []),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "images": self.image_count,
            "patients": self.patient_count,
            "images_per_class": self.images_per_class,
            "images_withheld": self.withheld_count,
            "images_skipped": self.skipped_count,
            "rare_findings": self.rare_findings,
            "retained_thresholds": self.retained_thresholds,
        }


@dataclass(frozen=True)
class TrainingSite:
    """The sources of a training set, and the baselines cross-validated within it."""

    sources: list[str] = field(default_factory=list)
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The classes, findings or score whose inner folds were scored on pretraining images, for lack of other patients.
    leaked_labels: list[str] = field(default_factory=list)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        return cls(entries["sources"], entries["baselines"], entries.get("leaked_labels", []))

    def to_dict(self) -> dict[str, Any]:
        return _omit_none_values(
            sources=self.sources, baselines=self.baselines, leaked_labels=self.leaked_labels or None
        )


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TrainingRecord(SummaryRepr, Mapping[str, Any]):
    """The `training_` attribute of a model. It contains no file name, filter or patient ID, since models are shared.

    It is also a read-only mapping of its serialised keys, as in `model.training_["patients"]`. A default is the value
    for a model file that predates the field.
    """

    # The training set
    manifest_sha256: str | None
    image_count: int
    patient_count: int
    is_grouped_by_patient: bool
    images_per_class: dict[str, int]
    label_counts: dict[str, dict[str, int]]  # by class, the row count of each label that maps to it
    unsure_count: int | None = None
    skipped_count: int | None = None

    # The task
    positive: str | None
    positive_labels: tuple[str, ...] | None = None  # only for classes
    names: tuple[str, ...] | None = None  # only for a score
    label_map: dict[str, str] = field(default_factory=dict)
    labels_seen: tuple[str, ...] | None
    too_rare: tuple[str, ...] = ()
    target_sensitivity: float | None = None
    target_specificity: float | None = None

    recipe: str | None = None  # the name and replaced components
    tuned_parameters: dict[str, Any] = field(default_factory=dict)  # the values that tuning selected
    hashes: TrainingHashes
    site: TrainingSite | None = None
    shift_reference: ShiftReference | None = None
    calibration: CalibrationRecord | None = None
    update_state: UpdateState | None = None

    # Of a model that is published:
    validation_count: int | None = None  # of the held-out images that replaced inner folds in its calibration
    finding_aucs: dict[str, float] | None = None  # on held-out images
    notice: str | None = None  # logged with each prediction

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        site, shift_reference = entries.get("site"), entries.get("shift_reference")
        calibration, update_state = entries.get("calibration"), entries.get("memory")
        return cls(
            manifest_sha256=entries["manifest_sha256"],
            image_count=entries["images"],
            patient_count=entries["patients"],
            is_grouped_by_patient=entries["grouped_by_patient"],
            images_per_class=entries["images_per_class"],
            label_counts=entries["labels"],
            unsure_count=entries.get("images_unsure"),
            skipped_count=entries.get("images_skipped"),
            positive=entries["positive"],
            positive_labels=entries.get("positive_labels"),
            names=entries.get("names"),
            label_map=entries.get("label_map", {}),
            labels_seen=entries["labels_seen"],
            too_rare=tuple(entries.get("too_rare", ())),
            target_sensitivity=entries.get("target_sensitivity"),
            target_specificity=entries.get("target_specificity"),
            recipe=entries.get("recipe"),
            tuned_parameters=entries.get("chosen", {}),
            hashes=TrainingHashes.from_dict(entries),
            site=TrainingSite.from_dict(site) if site else None,
            shift_reference=ShiftReference.from_dict(shift_reference) if shift_reference else None,
            calibration=CalibrationRecord.from_dict(calibration) if calibration else None,
            update_state=UpdateState.from_dict(update_state) if update_state else None,
            validation_count=entries.get("images_validation"),
            finding_aucs=entries.get("finding_aucs"),
            notice=entries.get("notice"),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of the model file."""
        required_entries = {
            "manifest_sha256": self.manifest_sha256,
            "images": self.image_count,
            "patients": self.patient_count,
            "grouped_by_patient": self.is_grouped_by_patient,
            "images_per_class": self.images_per_class,
            "labels": self.label_counts,
            "positive": self.positive,
            "label_map": self.label_map,
            "labels_seen": self.labels_seen,
            "too_rare": self.too_rare,
            "target_sensitivity": self.target_sensitivity,
            "target_specificity": self.target_specificity,
            "chosen": self.tuned_parameters,
            "shift_reference": self.shift_reference and self.shift_reference.to_dict(),
        }
        optional_entries = _omit_none_values(
            recipe=self.recipe,
            images_unsure=self.unsure_count,
            images_skipped=self.skipped_count,
            positive_labels=self.positive_labels,
            names=self.names,
            site=self.site and self.site.to_dict(),
            calibration=self.calibration and self.calibration.to_dict(),
            memory=self.update_state and self.update_state.to_dict(),
            images_validation=self.validation_count,
            finding_aucs=self.finding_aucs,
            notice=self.notice,
        )
        return required_entries | optional_entries | self.hashes.to_dict()

    def format_fields(self) -> dict[str, str]:
        """Return the recipe and the counts of the training set, as text by field name."""
        patients = format_count(self.patient_count, "patient") if self.is_grouped_by_patient else "unknown patients"
        class_counts = (f"{name} {count:,}" for name, count in self.images_per_class.items())
        return {
            "Recipe": self.recipe or "",
            "Trained on": f"{format_count(self.image_count, 'image')} of {patients}",
            "Images by label": format_truncated_list(class_counts, 20),
            "Positive class": self.positive or "",
            "Calibrated on": format_count(self.calibration.image_count, "local image") if self.calibration else "",
        }

    def _build_summary(self) -> Summary:
        return Summary("Training record", self.format_fields() | {"Keys": ", ".join(self)})

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def __len__(self) -> int:
        return len(self.to_dict())


def get_training_record(model: object) -> TrainingRecord | None:
    """Return the training record of `model`, or None if `train` did not fit it."""
    return getattr(model, "training_", None)


def format_recipe(model: BaseEstimator) -> str:
    """Return the recipe that `train` recorded for `model`, or else the class names of its steps."""
    record = get_training_record(model)
    if record and record.recipe:
        return record.recipe
    return " + ".join(type(step).__name__ for step in get_steps(model))


def _omit_none_values(**entries: object) -> dict[str, object]:
    return {key: value for key, value in entries.items() if value is not None}
