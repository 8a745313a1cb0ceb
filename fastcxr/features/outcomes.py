"""Builds warnings and errors from the `ImageRecord`s of a batch."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, join_messages, log, mark_public
from fastcxr.anatomy.finder import CONFIDENCE_THRESHOLD
from fastcxr.exceptions import ImageError
from fastcxr.features.preprocessing import Source, get_image_source
from fastcxr.io.image.types import ImageRecord, ImageStatus
from fastcxr.io.sources import is_path

_MAX_LISTED_CAUSES = 20


def format_image_name(sources: Sequence[Source], row: int) -> str:
    """Return "image 3", followed by the path if `sources[row]` is a file."""
    source = get_image_source(sources[row])
    return f"image {row} ({os.fspath(source)})" if is_path(source) else f"image {row}"


def format_non_finite_features(feature_name: str) -> str:
    return f"The {feature_name} features contain NaN or infinity. Exclude the image."


def validate_image_records(records: Mapping[int, ImageRecord], sources: Sequence[Source]) -> None:
    """Raise an error that lists the failed `sources`. If none failed, warn about unsure images."""
    format_row = partial(format_image_name, sources)
    if failure_report := _format_failures(records, len(sources), format_row):
        statuses = {record.status for record in records.values()} - {ImageStatus.OK}
        error_type = FileNotFoundError if statuses == {ImageStatus.MISSING_FILE} else ImageError
        raise error_type(failure_report)
    _warn_unsure_images(records, format_row)


def report_image_records(records: Mapping[int, ImageRecord], row_count: int, format_row: Callable[[int], str]) -> str:
    """Log the warnings for `records`, and return a message that lists the failed images, or "" if none failed."""
    if names := [format_row(row) for row, record in records.items() if record.is_constant]:
        log.warning(
            format_message(
                "Found {}, in which all pixels have the same value: {}.",
                format_count(len(names), "constant image"),
                format_truncated_list(names),
            )
        )
    if names := [format_row(row) for row, record in records.items() if record.has_ignored_display]:
        log.warning(
            format_message(
                "Ignored the DICOM window or lookup table of {}, because it would remove the contrast: {}.",
                format_count(len(names), "image"),
                format_truncated_list(names),
            )
        )
    _warn_unsure_images(records, format_row)
    return _format_failures(records, row_count, format_row)


def is_reportable(record: ImageRecord) -> bool:
    """Return whether `report_image_records` lists `record` in a warning or as a failure."""
    has_warning = record.is_constant or record.has_ignored_display or is_unsure(record) or _is_mirrored(record)
    return bool(record.error or has_warning)


def has_low_lung_confidence(record: ImageRecord) -> bool:
    return record.lung_confidence is not None and record.lung_confidence < CONFIDENCE_THRESHOLD


def has_rejected_view(record: ImageRecord) -> bool:
    """Return whether the view check rejected the image. For a row of an older store, the lung confidence decides."""
    return has_low_lung_confidence(record) if record.view_check is None else not record.view_check.accepted


def is_unsure(record: ImageRecord) -> bool:
    return has_low_lung_confidence(record) or has_rejected_view(record) or record.has_withheld_features


def format_unsure_reason(record: ImageRecord) -> str:
    """Return why `record` is unsure, or "" if it is not."""
    if record.view_check and not record.view_check.accepted:
        return record.view_check.reason
    if has_low_lung_confidence(record):
        return "low lung confidence"
    return "cardiothoracic ratio withheld" if record.has_withheld_features else ""


def clear_withheld_flag(record: ImageRecord) -> ImageRecord:
    """Return `record` for use with features that have no validity column."""
    return record._replace(has_withheld_features=False) if record.has_withheld_features else record


def _is_mirrored(record: ImageRecord) -> bool:
    return record.view_check is not None and record.view_check.mirrored


def _warn_unsure_images(records: Mapping[int, ImageRecord], format_row: Callable[[int], str]) -> None:
    rejected_rows = defaultdict(list)
    for row, record in records.items():
        if record.view_check and not record.view_check.accepted:
            rejected_rows[record.view_check.reason].append(row)
    for reason, rows in rejected_rows.items():
        log.warning(
            format_message(
                "The view check rejects {} ({}): {}.",
                format_count(len(rows), "image"),
                mark_public(reason),
                format_truncated_list(map(format_row, rows)),
            )
        )
    if rows := [row for row, record in records.items() if _is_mirrored(record)]:
        log.warning(
            format_message(
                "Found {} that may be mirrored left to right, or show situs inversus: {}.",
                format_count(len(rows), "image"),
                format_truncated_list(map(format_row, rows)),
            )
        )
    if rows := [row for row, record in records.items() if has_low_lung_confidence(record)]:
        log.warning(
            format_message(
                "Lung finder confidence is below {} for {}, which may not show an upright frontal chest: {}. Run "
                "`fastcxr lungs` to inspect the outlines.",
                CONFIDENCE_THRESHOLD,
                format_count(len(rows), "image"),
                format_truncated_list(map(format_row, rows)),
            )
        )
    if rows := [row for row, record in records.items() if record.has_withheld_features]:
        log.warning(
            format_message(
                "The cardiothoracic ratio is withheld for {}, whose 'anatomy' features are therefore all 0, including "
                "is_measured: {}. Run `fastcxr lungs` for the causes.",
                format_count(len(rows), "image"),
                format_truncated_list(map(format_row, rows)),
            )
        )


def _format_failures(records: Mapping[int, ImageRecord], row_count: int, format_row: Callable[[int], str]) -> str:
    """Return a message that lists the failed images grouped by error, or "" if none failed."""
    rows_by_error = defaultdict(list)
    for row, record in records.items():
        if record.error:
            rows_by_error[record.error].append(row)
    if not rows_by_error:
        return ""
    lines = [
        format_message("  {}: {}", format_truncated_list(map(format_row, rows)), error)
        for error, rows in rows_by_error.items()
    ]
    if (omitted_count := len(lines) - _MAX_LISTED_CAUSES) > 0:
        lines[_MAX_LISTED_CAUSES:] = [format_message("  and {}", format_count(omitted_count, "other cause"))]
    failure_count = sum(map(len, rows_by_error.values()))
    heading = format_message("{} of {:,} cannot be used:", format_count(failure_count, "image"), row_count)
    return join_messages("\n", [heading, *lines])
