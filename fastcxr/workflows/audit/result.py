"""The result of an audit: its checks, its verdict and its table of images."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fastcxr import __version__, kernels
from fastcxr._utils.severity import Severity, Verdict
from fastcxr._utils.summary import Summary, SummaryRepr, format_verdict_field
from fastcxr._utils.text_table import Table
from fastcxr._utils.typing import Floats, StrPath
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.manifest import write_manifest
from fastcxr.store.output_checks import check_no_overlap
from fastcxr.workflows.audit.embedding import CollectionMap, compute_map
from fastcxr.workflows.audit.images import AuditedImages
from fastcxr.workflows.data.prepared_dataset import InputRows, PreparedDataset
from fastcxr.workflows.evaluation.result import build_provenance
from fastcxr.workflows.evaluation.shortcuts import CheckResult
from fastcxr.workflows.evaluation.verdict import serialize_verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

# These flag single images. With labels, the verdict is about bias, so they do not set its severity.
_IMAGE_CHECKS = ("unreadable", "view", "mirrored", "cut_off", "outliers")
RECORD_COLUMNS = {"image_height": "rows", "image_width": "columns", "image_decoding": "decoding"}  # ImageRecord fields
_NUMERIC_COLUMNS = ("duplicate_set", "outlier_score", "map_x", "map_y", "image_height", "image_width")


@dataclass(frozen=True, repr=False)
class Audit(SummaryRepr):
    """The result of `audit`.

    Attributes
    ----------
    findings : list of dict
        One result per check, with the keys "check", "severity", "figure" and "message". The severity is ok, warning or
        serious, or skipped if the check could not run. A check that flags images also has "paths" and "reasons".
    verdict : (str, str)
        The overall severity, and a message.
    table : DataFrame
        The rows of the input, with each image's problems, outlier score and map coordinates.
    """

    study: PreparedDataset | None  # None without labels
    seed: int
    findings: list[CheckResult]
    images: AuditedImages
    outlier_scores: Floats
    embedding: NDArray[np.float32]
    map_columns: tuple[str, ...]
    n_jobs: int | None

    def _build_summary(self) -> Summary:
        fields = {"Images": f"{len(self.images.input_dataset):,}", **format_verdict_field(self.verdict)}
        rows = [[result["check"], result["severity"]] for result in self.findings]
        return Summary("Audit", fields, Table("", ["check", "severity"], rows, text_columns=2))

    def plot(self) -> Figure:
        """Plot the map of the images, on which similar images are close, and mark those that a check flagged.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from fastcxr._utils.plotting import create_panels, get_colour

        x, y = self.collection_map.coordinates.T
        with create_panels(size=(4.8, 4.4)) as (figure, (axes,)):
            axes.scatter(x, y, s=10, color="lightgrey", linewidth=0, label="not flagged")
            for index, (check, reasons) in enumerate(self.get_flagged_rows().items()):
                axes.scatter(
                    x[list(reasons)], y[list(reasons)], s=14, color=get_colour(index), linewidth=0, label=check
                )
            axes.set(xticks=[], yticks=[])
            figure.legend(loc="outside lower center", ncols=3)
        return figure

    @property
    def verdict(self) -> Verdict:
        results = [result for result in self.findings if not (self.study and result["check"] in _IMAGE_CHECKS)]
        max_severity = max((result["severity"] for result in results), key=lambda severity: severity.rank)
        skipped = _join_check_names(self.findings, Severity.SKIPPED)
        skipped_note = f" (not run: {skipped})" if skipped else ""
        if not self.study:
            flagging_checks = _join_check_names(results, Severity.WARNING, Severity.SERIOUS)
            review_message = f"Some images need review; see the checks: {flagging_checks}."
            return max_severity, review_message if flagging_checks else f"No check found a problem{skipped_note}."
        image_results = [result for result in self.findings if result["check"] in _IMAGE_CHECKS]
        flagging_checks = _join_check_names(image_results, Severity.WARNING, Severity.SERIOUS)
        checks, subject = _join_check_names(results, max_severity), "a bias" if flagging_checks else "a problem"
        message = {
            Severity.OK: f"No check found {subject}{skipped_note}. Other shortcuts are not ruled out.",
            Severity.WARNING: f"Metrics on this dataset may be biased; see the checks: {checks}.",
            Severity.SERIOUS: f"Metrics on this dataset may not measure disease detection; see the checks: {checks}.",
        }[max_severity]
        return max_severity, message + (f" Some images need review; see: {flagging_checks}." if flagging_checks else "")

    @cached_property
    def collection_map(self) -> CollectionMap:
        """The map's coordinates. They take seconds, so only the table and the report compute them."""
        return compute_map(self.embedding, self.images.distinct_rows, self.seed, self.n_jobs)

    def get_flagged_rows(self) -> dict[str, dict[int, str]]:
        """Return, for each check, the reason by index of readable image."""
        flag_counts = Counter(
            row for result in self.findings if result["check"] != "unreadable" for row in result.get("rows", ())
        )

        def compute_rank(row: int) -> tuple[int, int, int]:
            record = self.images.records[row]
            return flag_counts[row], -record.rows * record.columns, row

        flagged_rows = {}
        for result in self.findings:
            if sets := result.get("sets"):
                # Keeping a flagged or reduced copy would exclude the original, or the whole set.
                redundant_rows = (row for summary in sets for row in sorted(summary["rows"], key=compute_rank)[1:])
                flagged_rows["duplicates"] = dict.fromkeys(redundant_rows, "duplicate")
            elif result.get("rows") and result["check"] != "unreadable":
                flagged_rows[result["check"]] = dict(zip(result["rows"], result["reasons"], strict=True))
        return flagged_rows

    @cached_property
    def _columns(self) -> dict[str, list[str]]:
        """The columns that the audit adds to its input, as text. They are empty for an excluded row."""
        images, input_rows = self.images, self.images.input_rows.tolist()
        problems, details = defaultdict(list), defaultdict(list)
        for row, error in images.errors.items():
            problems[row], details[row] = ["unreadable"], [error]
        for check, reasons in self.get_flagged_rows().items():
            for row, reason in reasons.items():
                problems[input_rows[row]].append(check)
                details[input_rows[row]].append(reason)
        duplicate_sets = next(result["sets"] for result in self.findings if result["check"] == "duplicates")
        set_numbers = {row: number for number, summary in enumerate(duplicate_sets, 1) for row in summary["rows"]}
        readable_columns = {
            "duplicate_set": [str(set_numbers.get(row, "")) for row in range(len(input_rows))],
            "outlier_score": ["" if np.isnan(score) else f"{score:.2f}" for score in self.outlier_scores.tolist()],
            "map_x": [f"{x:.3f}" for x in self.collection_map.coordinates[:, 0].tolist()],
            "map_y": [f"{y:.3f}" for y in self.collection_map.coordinates[:, 1].tolist()],
            **{name: get_record_column(images, name) for name in RECORD_COLUMNS},
        }
        rows = range(len(images.input_dataset))
        columns = {
            "problems": ["|".join(problems.get(row, ())) for row in rows],
            "problem_details": ["; ".join(details.get(row, ())) for row in rows],
        }
        for name, values in readable_columns.items():
            value_by_row = dict(zip(input_rows, values, strict=True))
            columns[name] = [value_by_row.get(row, "") for row in rows]
        return columns

    def _build_dataset(self) -> Dataset:
        dataset = self.images.input_dataset
        input_columns = dataset.table.columns
        renamed_columns = {f"input_{name}": input_columns[name] for name in self._columns if name in input_columns}
        return replace(dataset, table=dataset.table.with_columns(self._columns | renamed_columns))

    @property
    def table(self) -> pd.DataFrame:
        """The rows of the input, with each image's problems, outlier score and map coordinates."""
        table = self._build_dataset().rows
        return table.assign(**{name: pd.to_numeric(table[name], errors="coerce") for name in _NUMERIC_COLUMNS})

    def write_table(self, path: StrPath) -> None:
        """Write `table` as a manifest, which any other function accepts.

        Parameters
        ----------
        path : str or path-like
            The CSV file. Image paths are written relative to its directory.
        """
        dataset = self._build_dataset()
        check_no_overlap(path, [dataset.origin, *dataset.list_input_files(), *dataset.paths])
        write_manifest(dataset, path)

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict, the checks and the provenance as JSON values.

        Returns
        -------
        dict
        """
        provenance = build_provenance(self.study, self.seed) if self.study else self._build_unlabelled_provenance()
        return {"verdict": serialize_verdict(self.verdict), "findings": self.findings, **provenance}

    def _build_unlabelled_provenance(self) -> dict[str, Any]:
        images, dataset = self.images, self.images.dataset
        return {
            "data": {
                "input": dataset.origin,
                "checksums": InputRows.from_dataset(dataset).compute_checksums(images.records),
                "manifest_sha256": dataset.sha256,
                "filters": list(dataset.filters),
                "images": len(dataset),
                "patients": len(np.unique(images.patients)),
                "grouped_by_patient": "patient" in dataset.roles,
                "failed": images.failures,
            },
            "run": {"version": __version__, "isa": kernels.active_isa(), "seed": self.seed},
        }


def get_record_column(images: AuditedImages, name: str) -> list[str]:
    """Return the text of the column `name` of RECORD_COLUMNS for each readable image."""
    return [str(getattr(record, RECORD_COLUMNS[name])) for record in images.records]


def _join_check_names(results: list[CheckResult], *severities: Severity) -> str:
    return ", ".join(result["check"] for result in results if result["severity"] in severities)
