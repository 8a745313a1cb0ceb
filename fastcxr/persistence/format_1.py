"""In-memory migration of the entries of a format 1 model file to version 1 of each estimator's state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.preprocessing import StandardScaler

from fastcxr._utils.registration import Migration
from fastcxr.datasets.privacy import compute_key_id, compute_keyed_hashes
from fastcxr.exceptions import KeyFileError
from fastcxr.features.perceptual_hash import PERCEPTUAL_HASH_LENGTH
from fastcxr.models.classifiers import ClassifierScaler
from fastcxr.store.migration import migrate_format_1_radiomics

# Format 1 identified features by their class name only.
_FEATURE_NAMES = {"HOG": "hog", "LBP": "lbp", "Radiomics": "radiomics", "CNNFeatures": "cnn", "BagOfFeatures": "bof"}


def _migrate_calibrated(parameters: dict[str, Any], fitted: dict[str, Any]) -> None:
    """Add equal thresholds, because format 1 predicted the most probable class."""
    class_count = len(fitted["classes_"])
    fitted["thresholds_"] = np.full(class_count, 1 / class_count)
    fitted["inner_auc_"] = None
    fitted["has_signal_"] = fitted["slope_"] > 0
    fitted.setdefault("encoder_", None)
    fitted["covariates_alone_"] = fitted.get("clinical_weights_")


def is_migrated_calibrator(calibrator: object) -> bool:
    """Return whether a `Calibrated` was fitted in format 1, the only one that recorded no `inner_auc_`."""
    return getattr(calibrator, "inner_auc_", 0) is None


def _migrate_pipeline(parameters: dict[str, Any], fitted: dict[str, Any]) -> None:
    """Convert the classifier's scaler, whose role format 1 recorded only in the step name."""
    for step_name, step in parameters["steps"]:
        if step_name == "classifier_scaler" and type(step) is StandardScaler:
            step.__class__ = ClassifierScaler


def _migrate_radiomics(parameters: dict[str, Any], fitted: dict[str, Any]) -> None:
    parameters.update(migrate_format_1_radiomics(parameters))


def _migrate_svm(parameters: dict[str, Any], fitted: dict[str, Any]) -> None:
    fitted.update(scale_=1.0, vector_classes_=None)


_MIGRATIONS: dict[str, Migration] = {
    "Calibrated": _migrate_calibrated,
    "Pipeline": _migrate_pipeline,
    "Radiomics": _migrate_radiomics,
    "SVM": _migrate_svm,
}


def migrate_entry(entry: dict[str, Any], parameters: dict[str, Any], fitted: dict[str, Any]) -> dict[str, Any]:
    """Migrate the decoded `parameters` and `fitted` in place, and return `entry` with the keys of format 2."""
    class_name = entry["estimator"]
    if migrate := _MIGRATIONS.get(class_name):
        migrate(parameters, fitted)
    _migrate_training_record(fitted)
    if class_name in _FEATURE_NAMES:
        return {"features": _FEATURE_NAMES[class_name]} | entry
    return entry


def _migrate_training_record(fitted: dict[str, Any]) -> None:
    """Add the label keys that format 1 lacks, and replace its patient digests with keyed tags."""
    if record := fitted.get("training_"):
        positive, classes = record["positive"], record["images_per_class"]
        record |= {"positive_labels": (positive,) if positive else (), "labels": {}}
        record["labels_seen"] = None if positive and {"other", "rest"} & set(classes) else tuple(classes)
        update_state = record.get("memory", {})
        record |= _tag_patients(update_state.pop("patients", [b""]))
        record["signatures"] = np.zeros((len(record["patient_tags"]), -(-PERCEPTUAL_HASH_LENGTH // 8)), dtype=np.uint8)
        update_state |= {key: record[key] for key in ("patient_tags", "signatures") if update_state}


def _tag_patients(digests: Sequence[bytes]) -> dict[str, Any]:
    """Return keyed tags for format 1's digests. Without a usable key the patients are unknown, and the model loads."""
    try:
        return {"patient_tags": compute_keyed_hashes(digests), "keys": [compute_key_id()]}
    except KeyFileError:
        return {"patient_tags": np.zeros(len(digests), dtype="S16"), "keys": [""]}
