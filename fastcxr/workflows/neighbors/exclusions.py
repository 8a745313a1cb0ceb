"""Decides which rows of a store may not be the neighbours of a query."""

from collections.abc import Sequence

import numpy as np

from fastcxr._utils.messages import format_count, format_message, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import Indices
from fastcxr.io.image.types import ImageRecord
from fastcxr.workflows.neighbors.catalog import UNKNOWN, Catalog
from fastcxr.workflows.neighbors.queries import QueryFeatures


class Exclusions:
    """The groups for `find_top_k`: a query's stored image, that image's patient, and the patient of the query's ID.

    With `same_patient`, the last two are UNKNOWN.
    """

    def __init__(self, catalog: Catalog, source: QueryFeatures, same_patient: bool, distinct_patients: bool) -> None:
        self._catalog, self._same_patient, self._distinct_patients = catalog, same_patient, distinct_patients
        self._copy_count = self._unknown_query_count = self._unknown_row_count = 0
        rows, has_row = source.catalog_rows, source.catalog_rows != UNKNOWN
        self._patients, self._query_groups = catalog.image_ids, np.full((len(rows), 3), UNKNOWN)
        self._query_groups[has_row, 0] = catalog.image_ids[rows[has_row]]
        if not same_patient:
            # Comparing IDs with another dataset may read the tags of every file, so it is skipped if rows suffice.
            queries = None if source.are_catalog_rows else source.queries
            patients, query_patients = catalog.match_patients(queries, distinct_patients)
            self._unknown_row_count = int((patients[catalog.reference_rows] == UNKNOWN).sum())
            self._patients = np.where(patients == UNKNOWN, catalog.image_ids, patients)
            self._query_groups[has_row, 1] = self._patients[rows[has_row]]
            if queries:
                self._query_groups[:, 2] = query_patients
        groups = np.column_stack([catalog.image_ids, self._patients, self._patients])
        self.reference_groups = groups[catalog.reference_rows]

    def find_query_groups(self, rows: Indices, records: Sequence[ImageRecord]) -> Indices:
        """Return the groups of the queries `rows`. One without any group takes the patient of a stored copy."""
        groups = self._query_groups[rows]
        is_unknown = (groups == UNKNOWN).all(axis=1) & np.array([not record.error for record in records])
        if is_unknown.any() and not self._same_patient:
            copies = self._catalog.find_copies(records)
            is_copy = is_unknown & (copies != UNKNOWN)
            groups[is_copy, 1] = self._patients[copies[is_copy]]
            self._copy_count += int(is_copy.sum())
            self._unknown_query_count += 0 if self._distinct_patients else int((is_unknown & ~is_copy).sum())
        return groups

    def is_patient_excluded(self) -> bool:
        return not (self._same_patient or self._unknown_query_count or self._unknown_row_count)

    def log_counts(self) -> None:
        if self._same_patient:
            return
        if self._copy_count:
            log.info(
                format_message(
                    "Found a stored image with the same pixels for {}, and excluded its patient. Set {} to include it.",
                    format_count(self._copy_count, "query", "queries"),
                    format_parameter("same_patient", True),
                )
            )
        if self._unknown_row_count:
            images = format_count(self._unknown_row_count, "stored image")
        elif self._unknown_query_count:
            images = format_count(self._unknown_query_count, "query", "queries")
        else:
            return
        log.warning(
            format_message(
                "Found no patient ID for {}, so a neighbour may show the query's patient. Add a patient column, or "
                "set {}.",
                images,
                format_parameter("patient_pattern"),
            )
        )
