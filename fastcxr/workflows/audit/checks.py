"""The checks of an audit that need no labels."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, mark_public
from fastcxr._utils.severity import Severity
from fastcxr._utils.typing import Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.features.outcomes import has_low_lung_confidence
from fastcxr.model_selection.folds import count_groups_per_class
from fastcxr.tables.categories import factorize_categories
from fastcxr.tables.values import is_missing
from fastcxr.tasks.encoders.base import EncodedLabels
from fastcxr.workflows.audit.images import AuditedImages
from fastcxr.workflows.audit.outliers import MIN_IMAGE_COUNT, Outliers
from fastcxr.workflows.evaluation.shortcuts import CheckResult, make_check_result

_EXPECTED_UNSURE_FRACTION = 0.02  # of real frontal radiographs
_SERIOUS_FRACTION = 0.1


def _make_row_result(
    check: str, dataset: Dataset, reasons: Mapping[int, str], description: str, ok_message: str, *, can_be_serious: bool
) -> CheckResult:
    """Return the result of a check that flags the rows of `dataset` in `reasons`, whose values must be public."""
    severity, message = Severity.OK, ok_message
    if reasons:
        is_serious = can_be_serious and len(reasons) > _SERIOUS_FRACTION * len(dataset)
        severity = Severity.SERIOUS if is_serious else Severity.WARNING
        counts = Counter(reason.partition(", ")[0] for reason in reasons.values())
        message = format_message(
            "{} of {:,} {} ({}); see {}.",
            format_count(len(reasons), "image"),
            len(dataset),
            mark_public(description),
            mark_public("; ".join(f"{reason}: {count:,}" for reason, count in counts.most_common())),
            format_truncated_list(map(dataset.format_row, reasons), 3),
        )
    paths = [dataset.names[row] for row in reasons]
    return make_check_result(
        check, severity, len(reasons), message, paths=paths, rows=list(reasons), reasons=list(reasons.values())
    )


def check_readability(images: AuditedImages, skip_unreadable: bool) -> CheckResult:
    """Report the rows of the input that have no usable image. With `skip_unreadable`, they are expected."""
    dataset, failed_rows = images.input_dataset, list(images.errors)
    missing_rows = {failed_rows[index] for index in dataset.take(failed_rows).missing_rows()} if failed_rows else set()
    reasons = {row: "no file" if row in missing_rows else "corrupt or unsupported" for row in failed_rows}
    result = _make_row_result(
        "unreadable", dataset, reasons, "cannot be read", "Every image can be read.", can_be_serious=True
    )
    return result | {"severity": Severity.OK} if skip_unreadable else result


def check_views(images: AuditedImages) -> list[CheckResult]:
    """Report the images that the view check rejects, the mirrored ones, and those whose lungs are cut off."""
    view_checks = {row: record.view_check for row, record in enumerate(images.records) if record.view_check}
    if not view_checks:
        message = "Not checked: the store predates the view check, and its images are missing."
        return [make_check_result(check, Severity.SKIPPED, None, message) for check in ("view", "mirrored", "cut_off")]
    rejected = {row: view.reason for row, view in view_checks.items() if not view.accepted}
    mirrored = {row: "mirrored or situs inversus" for row, view in view_checks.items() if view.mirrored}
    cut_off = {row: f"cut off at the {' and '.join(view.cut_off)}" for row, view in view_checks.items() if view.cut_off}
    make_result = partial(_make_row_result, dataset=images.dataset)
    return [
        make_result(
            "view",
            reasons=rejected,
            description="may not show an upright frontal chest",
            ok_message="Every checked image is an upright frontal chest view.",
            can_be_serious=True,
        ),
        make_result(
            "mirrored",
            reasons=mirrored,
            description="may be flipped left to right",
            ok_message="No image appears to be mirrored.",
            can_be_serious=True,
        ),
        make_result(
            "cut_off",
            reasons=cut_off,
            description="may not contain both lungs completely",
            ok_message="No lung appears to be cut off by the frame.",
            can_be_serious=False,
        ),
    ]


def check_outliers(images: AuditedImages, outliers: Outliers) -> CheckResult:
    if not outliers.reasons and np.isnan(outliers.scores).all():
        message = f"Not checked: there are fewer than {MIN_IMAGE_COUNT} distinct images."
        return make_check_result("outliers", Severity.SKIPPED, None, message)
    ok_message = "No image differs greatly from the others."
    description = "may be unusual"
    return _make_row_result("outliers", images.dataset, outliers.reasons, description, ok_message, can_be_serious=False)


def _has_patient_id(dataset: Dataset, patient: str, row: int) -> bool:
    """Return whether `patient` is a real ID. A file without a PatientID tag has its path instead."""
    [real_id] = dataset.table.pseudonym_map.resolve_values([patient])
    return not is_missing(real_id) and real_id != dataset.paths[row]


def check_duplicates(images: AuditedImages, split_column: str | None, y_true: EncodedLabels | None) -> CheckResult:
    """Report each set of duplicate images, and whether it spans patients, labels or splits."""
    set_indices = images.duplicate_set_indices
    rows_by_set = np.split(np.argsort(set_indices, kind="stable"), np.cumsum(np.bincount(set_indices))[:-1])
    duplicate_sets = [rows for rows in rows_by_set if len(rows) > 1]
    if not duplicate_sets:
        message = "No image is an exact, rescaled, re-compressed or cropped duplicate of another."
        return make_check_result("duplicates", Severity.OK, 0, message, sets=[])

    # Without IDs, each image counts as a separate patient, but that is no evidence of a conflict.
    patient_ids = images.dataset.role("patient")
    partitions = {"patients": images.patients} if patient_ids else {}
    if y_true is not None:
        partitions["labels"] = y_true
    if split_column:
        partitions["splits"] = factorize_categories(images.dataset.table.columns[split_column])[1]

    def spans_partition(name: str, rows: Indices) -> bool:
        if name == "patients" and patient_ids:
            rows = rows[[_has_patient_id(images.dataset, patient_ids[row], row) for row in rows]]
        values = partitions[name][rows]
        return bool((values != values[:1]).any())

    summaries = [
        {
            "paths": [images.dataset.names[row] for row in rows],
            "rows": rows.tolist(),
            "exact": len({images.records[row].fingerprint for row in rows}) == 1,
            "across": [name for name in partitions if spans_partition(name, rows)],
        }
        for rows in duplicate_sets
    ]
    spanning_counts = {name: sum(name in summary["across"] for summary in summaries) for name in partitions}
    spanning_note = "".join(f", {count:,} across {name}" for name, count in spanning_counts.items() if count)
    duplicate_count = sum(map(len, duplicate_sets)) - len(duplicate_sets)
    exact_count = sum(bool(summary["exact"]) for summary in summaries)
    message = (
        f"Found {format_count(duplicate_count, 'duplicate')} in {format_count(len(duplicate_sets), 'set')} "
        f"({exact_count:,} exact{spanning_note}). fastcxr assigns each set to one fold; other splits may not."
    )
    severity = Severity.SERIOUS if spanning_note else Severity.WARNING
    return make_check_result("duplicates", severity, duplicate_count, message, sets=summaries)


def check_lung_confidence(images: AuditedImages) -> CheckResult:
    if all(image_record.lung_confidence is None for image_record in images.records):
        return make_check_result(
            "lungs", Severity.SKIPPED, None, "Not checked: the store contains no lung confidences."
        )
    rows = [row for row, record in enumerate(images.records) if has_low_lung_confidence(record)]
    unsure_fraction, names = len(rows) / len(images.records), [images.dataset.names[row] for row in rows]
    message = "The lungs were located with high confidence in every image."
    if rows:
        message = format_message(
            "Lung confidence is low for {}, which may not show an upright frontal chest: {}.",
            format_count(len(rows), "image"),
            format_truncated_list(map(images.dataset.format_row, rows), 3),
        )
    severity = Severity.WARNING if unsure_fraction > _EXPECTED_UNSURE_FRACTION else Severity.OK
    return make_check_result(
        "lungs",
        Severity.SERIOUS if unsure_fraction > _SERIOUS_FRACTION else severity,
        len(rows),
        message,
        paths=names,
        rows=rows,
        reasons=["low lung confidence"] * len(rows),
    )


def check_patient_splits(images: AuditedImages, split_column: str | None) -> CheckResult:
    if "patient" not in images.dataset.roles:
        message = "There is no patient column, so a patient may occur in both the training and test sets."
        return make_check_result("patients", Severity.WARNING, None, message)
    if split_column is None:
        multi_image_count = int((np.bincount(images.patients) > 1).sum())
        message = f"Not checked: there is no split column. Patients with several images: {multi_image_count:,}."
        return make_check_result("patients", Severity.SKIPPED, None, message)
    values = images.dataset.table.columns[split_column]
    assigned_rows = np.flatnonzero(values)
    split_counts = count_groups_per_class(
        images.patients[assigned_rows], factorize_categories(values)[1][assigned_rows], images.patients.max() + 1
    )
    shared_patients = [
        images.dataset.format_row(row)
        for row in np.unique(images.patients, return_index=True)[1].tolist()
        if split_counts[images.patients[row]] > 1
    ]
    if not shared_patients:
        return make_check_result(
            "patients", Severity.OK, 0, f"Column {split_column!r} assigns every patient to one split."
        )
    message = format_message(
        "Column {} assigns {} to several splits; see {}.",
        mark_public(repr(split_column)),
        format_count(len(shared_patients), "patient"),
        format_truncated_list(shared_patients, 3),
    )
    return make_check_result(
        "patients", Severity.SERIOUS, len(shared_patients), message, examples=list(map(str, shared_patients))
    )
