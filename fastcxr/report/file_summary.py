"""Summaries of a saved model or a feature store, as `fastcxr info` prints them."""

from collections import Counter
from collections.abc import Mapping

from sklearn.base import is_classifier, is_regressor

from fastcxr._utils.messages import format_count, format_truncated_list
from fastcxr._utils.typing import StrPath
from fastcxr.base import get_steps
from fastcxr.datasets.privacy import find_key_id
from fastcxr.datasets.sources import read_store_table
from fastcxr.exceptions import InputError
from fastcxr.features.base import ImageTransformer
from fastcxr.features.parameters import get_short_name, serialize_parameters
from fastcxr.io.image.types import ImageStatus
from fastcxr.models.cautions import format_finding_auc
from fastcxr.models.display import format_cautions
from fastcxr.models.training_record import CalibrationRecord, TrainingRecord, get_training_record
from fastcxr.persistence.archive import read_model_file
from fastcxr.persistence.models import load_model
from fastcxr.report.external_test import INTERNAL_LEAKAGE_REASON
from fastcxr.report.task_presenters import get_presenter
from fastcxr.store.reader import open_features
from fastcxr.tasks.encoders.base import format_cohort_counts
from fastcxr.tasks.selection import get_model_task

_NO_PATIENT_CHECK = "; detecting patients requires patient IDs and the key file of the training"


def summarize_model_file(path: StrPath) -> dict[str, str]:
    """Return the summary of the model file at `path`, as text by field name."""
    model, header = load_model(path), read_model_file(path, lambda document, array: document)
    parameters = {
        get_short_name(name): value for name, value in model.get_params().items() if not hasattr(value, "fit")
    }
    parameters = {
        name: value for name, value in serialize_parameters(model).items() if get_short_name(name) in parameters
    }
    summary = {
        "Model": f"format {header['format_version']}, written by {header['written_by']}",
        "Recipe": record.recipe if (record := get_training_record(model)) else None,
        "Steps": ", ".join(type(step).__name__ for step in get_steps(model)),
        "Settings": _format_assignments({".".join(name.split("__")[-2:]): value for name, value in parameters.items()}),
    }
    if (is_classifier(model) or is_regressor(model)) and isinstance(get_steps(model)[0], ImageTransformer):
        label_type = (task := get_model_task(model)).encoder.label_type.title()
        summary |= {
            label_type: format_truncated_list(task.names, 100),
            **_summarize_training(record, label_type),
        }
        summary |= {"Decision": get_presenter(task).format_decision(model), "Caution": format_cautions(model)}
        summary["Inner AUC"] = _format_inner_auc(getattr(model[-1], "inner_auc_", None), record)
    return {name: text for name, text in summary.items() if text}


def _format_inner_auc(auc: float | None, record: TrainingRecord | None) -> str:
    if not auc or (record and record.validation_count):  # such a model had no inner folds
        return ""
    if record and record.site and record.site.leaked_labels:
        return f"not reported, because {INTERNAL_LEAKAGE_REASON}"
    return f"{auc:.3f}, cross-validated within the training set; `fastcxr score` tests new patients"


def _summarize_training(record: TrainingRecord | None, label_type: str) -> dict[str, str]:
    if record is None:
        return {"Trained on": "not recorded"}
    patients = format_count(record.patient_count, "patient") if record.is_grouped_by_patient else "unknown patients"
    can_match_patients = record.hashes.is_empty or (
        record.hashes.patient_tags.any() and record.hashes.key_names == [find_key_id()]
    )
    finding_aucs = (record.finding_aucs or {}).items()
    return {
        label_type: format_cohort_counts(record.label_counts, record.images_per_class),
        "Positive": record.positive or "",
        "Too rare": format_truncated_list(record.too_rare, 100),
        "Label map": _format_assignments({old: new or "(excluded)" for old, new in record.label_map.items()}),
        "Trained on": f"{format_count(record.image_count, 'image')} of {patients}",
        "Validation": format_count(record.validation_count, "image") if record.validation_count else "",
        "Held-out AUC": ", ".join(f"{name} {format_finding_auc(auc)}" for name, auc in finding_aucs),
        "Calibrated on": format_calibration(record.calibration) if record.calibration else "",
        "Shift check": _format_shift_check(record),
        "Manifest": f"SHA-256 {record.manifest_sha256}" if record.manifest_sha256 else "",
        "Tuned": _format_assignments(record.tuned_parameters),
        "Overlap": f"detects its training images{' and patients' if can_match_patients else _NO_PATIENT_CHECK}",
        "Updatable": "yes; it contains the features of every training image" if record.update_state else "no",
    }


def format_calibration(calibration: CalibrationRecord) -> str:
    """Format the image, patient and class counts of `calibration`."""
    text: str = format_count(calibration.image_count, "local image")
    text += f" of {format_count(calibration.patient_count, 'patient')}"
    text += f" ({format_cohort_counts({}, calibration.images_per_class)})"
    if calibration.withheld_count:
        text += f", excluding {calibration.withheld_count:,} with low lung confidence"
    if calibration.rare_findings:
        text += f"; only the intercept was refitted for {format_truncated_list(calibration.rare_findings, 30)}"
    return text


def _format_shift_check(record: TrainingRecord) -> str:
    if record.shift_reference is None:
        return "none: the model has no feature summary"
    if record.calibration:
        return "against its calibration images"
    return f"against its {'validation' if record.validation_count else 'training'} images"


def summarize_store(path: StrPath) -> dict[str, str]:
    """Return the summary of the feature store at `path`, as text by field name."""
    store = open_features(path, allow_incomplete=True)
    header, settings, table = store.description, store.settings, read_store_table(store)
    corrupt_chunks = [
        index
        for index in range(store.n_chunks)
        if not store.is_chunk_valid(index) and not store.find_missing_chunks([index])
    ]
    if corrupt_chunks:
        raise InputError(
            f"In the store {path}, {store.format_chunk_rows(corrupt_chunks)} corrupt. "
            "Repeat the extraction to repair the store."
        )
    status_names = {ImageStatus.OK: "done", ImageStatus.PENDING: "pending"}
    status_counts = Counter(status_names.get(record.status, "failed") for record in store.read_outcomes())
    labels = Counter(table.columns.get(header["roles"].get("label"), ()))
    extractors = "; ".join(
        f"{name} ({_format_assignments(parameters)})" for name, parameters in settings["features"].items()
    )
    feature_origin = extractors or f"made by the model with SHA-256 {settings['model']}"
    summary = {
        "Store": f"format {header['format_version']}, written by {header['written_by']} with {header['isa']}",
        "Rows": f"{store.n_rows:,}: {', '.join(f'{n:,} {status}' for status, n in status_counts.items())}",
        "Features": f"{len(store.feature_names):,}: {feature_origin}",
        "Reading": _format_assignments(settings["reading"]),
        "Columns": format_truncated_list(table.columns, 40),
        "Labels": format_truncated_list((f"{label or '(empty)'} {n:,}" for label, n in labels.most_common()), 20),
        "Files": f"{format_count(len(store.read_strings('files')), 'path')}, from {header['root']}",
        "Manifest": header["manifest_sha256"] and f"SHA-256 {header['manifest_sha256']}",
        "Filters": "; ".join(header["filters"]),
    }
    return {name: text for name, text in summary.items() if text}


def _format_assignments(parameters: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in parameters.items() if value not in (None, [], ()))
