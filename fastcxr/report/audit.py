"""The tables and the report page of an audit. Their size does not depend on the number of images."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, islice, zip_longest

from fastcxr._utils.messages import Message, format_count, format_message, join_messages
from fastcxr._utils.text_table import Table
from fastcxr.metrics import plots
from fastcxr.report.collection_map import build_map_blocks
from fastcxr.report.gallery import build_gallery
from fastcxr.report.page import Block, Page, Plot
from fastcxr.tasks.base import Task
from fastcxr.tasks.encoders.base import format_cohort_counts
from fastcxr.workflows.audit import Audit
from fastcxr.workflows.evaluation.shortcuts import CheckResult

_MAX_TABLE_ROWS = 20
_MAX_SET_NAMES = 4
_MAX_GALLERY_IMAGES = 12
_GALLERY_TITLES = {
    "view": "Not upright frontal chest views",
    "mirrored": "Possibly mirrored",
    "cut_off": "Lungs cut off by the frame",
    "outliers": "Outliers",
    "lungs": "Other images with low lung confidence",
}


def build_audit_tables(audit: Audit) -> list[Table]:
    tables = []
    for check_result in audit.findings:
        if table := check_result.get("table"):
            rows = [[label, *counts.values()] for label, counts in table.items()]
            tables.append(Table("Images by label and source", ["label", *next(iter(table.values()))], rows))
        if duplicate_sets := check_result.get("sets"):
            rows = [
                [
                    "exact" if duplicate_set["exact"] else "near",
                    ", ".join(duplicate_set["across"]),
                    _format_duplicate_set(audit, duplicate_set["rows"]),
                ]
                for duplicate_set in duplicate_sets[:_MAX_TABLE_ROWS]
            ]
            tables.append(Table("Duplicates", ["type", "across", "images"], rows, _format_note(len(duplicate_sets)), 3))
        if check_result["check"] == "unreadable" and check_result["rows"]:
            rows = [
                [audit.images.input_dataset.format_row(row), Message(audit.images.errors[row], reason)]
                for row, reason in zip(check_result["rows"][:_MAX_TABLE_ROWS], check_result["reasons"], strict=False)
            ]
            tables.append(Table("Unreadable images", ["image", "cause"], rows, _format_note(check_result["figure"]), 2))
    return tables


def _format_duplicate_set(audit: Audit, rows: list[int]) -> Message:
    names = join_messages(" = ", map(audit.images.dataset.format_row, rows[:_MAX_SET_NAMES]))
    omitted_count = len(rows) - _MAX_SET_NAMES
    return format_message("{} and {:,} more", names, omitted_count) if omitted_count > 0 else names


def _format_note(row_count: int) -> str:
    return "The JSON lists them all." if row_count > _MAX_TABLE_ROWS else ""


def build_audit_page(audit: Audit, include_images: bool, show_identifiers: bool) -> Page:
    checks = {check_result["check"]: check_result for check_result in audit.findings}
    blocks: list[Block] = [*build_audit_tables(audit)]
    summary = f"{format_count(len(audit.images.dataset), 'readable image')}. No labels were used."
    if prepared := audit.study:
        blocks.insert(0, _build_shortcut_plot(checks, prepared.task))
        cohort_counts = format_cohort_counts(
            prepared.label_counts, prepared.task.encoder.count_cohorts(prepared.y_true)
        )
        summary = f"{format_count(len(prepared.y_true), 'image')}: {cohort_counts}."
    include_images = include_images and audit.images.has_pixels
    blocks += _build_example_blocks(audit, checks["duplicates"], include_images)
    blocks += build_map_blocks(audit, include_images, show_identifiers)
    return Page("Audit", summary, audit.verdict, blocks, audit.findings)


def _build_shortcut_plot(checks: Mapping[str, CheckResult], task: Task) -> Plot:
    estimates = {"whole images": checks["border"][f"whole_image_{task.ranking_metric}"]}
    estimates |= {
        check: check_result[task.ranking_metric]
        for check, check_result in checks.items()
        if task.ranking_metric in check_result
    }
    estimates.pop("source_classifier", None)
    note = "Only whole images should lie to the right of the dotted line, which is chance."
    return Plot(
        "What predicts the label", plots.plot_intervals(estimates, task.ranking_metric_name, task.chance_level), note
    )


def _build_example_blocks(audit: Audit, duplicates: CheckResult, include_images: bool) -> list[Block]:
    """Return a gallery, or a table without `include_images`, of the images that each check flags."""
    dataset, read_options = audit.images.dataset, audit.images.read_options
    blocks = []
    captioned_rows = [
        (row, [dataset.format_row(row), f"set {set_number}"])
        for set_number, duplicate_set in enumerate(duplicates["sets"][: _MAX_GALLERY_IMAGES // 2], 1)
        for row in duplicate_set["rows"][:2]
    ]
    if include_images and captioned_rows:
        blocks.append(build_gallery("Examples of duplicates", dataset, read_options, captioned_rows))
    flagged_rows, earlier_rows = audit.get_flagged_rows(), set[int]()
    for check, title in _GALLERY_TITLES.items():
        reasons = flagged_rows.get(check, {})
        if check == "lungs":
            reasons = {row: reason for row, reason in reasons.items() if row not in earlier_rows}
        earlier_rows.update(reasons)
        captioned_rows = [(row, [dataset.format_row(row), reasons[row]]) for row in _select_examples(reasons)]
        note = f"{len(captioned_rows)} of {len(reasons):,} are shown." if len(reasons) > len(captioned_rows) else ""
        if captioned_rows and include_images:
            blocks.append(build_gallery(title, dataset, read_options, captioned_rows, note=note))
        elif captioned_rows:
            blocks.append(Table(title, ["image", "reason"], [lines for _, lines in captioned_rows], note, 2))
    return blocks


def _select_examples(reasons: Mapping[int, str]) -> list[int]:
    """Return the first rows of each main reason in turn, so that a frequent reason does not displace the others."""
    rows_by_reason = defaultdict(list)
    for row, reason in reasons.items():
        rows_by_reason[reason.partition(", ")[0]].append(row)
    rows = chain.from_iterable(zip_longest(*rows_by_reason.values()))
    return list(islice((row for row in rows if row is not None), _MAX_GALLERY_IMAGES))
