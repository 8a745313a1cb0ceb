"""The Dataset type: image paths, and a table with one row for each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fastcxr._utils.messages import Message, format_truncated_list
from fastcxr._utils.summary import Summary, SummaryRepr
from fastcxr._utils.typing import StrPath
from fastcxr.datasets.discovery import locate_files
from fastcxr.io import filesystem
from fastcxr.io.run_length import is_run_length_text
from fastcxr.io.urls import resolve_path
from fastcxr.store.reader import FeatureStore
from fastcxr.store.writer import StoreManifest
from fastcxr.tables.issuers import remove_issuer
from fastcxr.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray

TableSource: TypeAlias = "StrPath | pd.DataFrame"
DatasetSource: TypeAlias = "TableSource | Iterable[StrPath]"
DatasetLike: TypeAlias = "Dataset | DatasetSource"


@dataclass(frozen=True, repr=False)
class Dataset(SummaryRepr):
    """Image paths and their metadata, from a manifest or a directory. Create one with `load_dataset`."""

    origin: str
    table: Table
    roles: dict[str, str]  # the column name for each of path, label, patient and source that is present
    paths: list[str]
    sha256: str | None = None  # of the manifest, and of the tables joined to it
    filters: tuple[str, ...] = ()  # with identifiers redacted
    label_separator: str = "|"
    root: str = ""  # the base directory of relative paths
    stored: tuple[FeatureStore, NDArray[np.intp]] | None = None  # the source store, and the rows' indices in it
    roots: list[str] | None = None  # the root of each row, if they differ
    input_paths: tuple[str, ...] = ()
    digests: tuple[tuple[str, str], ...] = ()  # the name and SHA-256 of each table and list
    input_row_count: int = 0
    # For each exclusion: the reason, the row count, and whether the user requested it.
    excluded: tuple[tuple[str, int, bool], ...] = ()
    unfiltered: Dataset | None = field(default=None, repr=False, compare=False)  # before any filter
    # By row: the index of its input (1 for a test set), and its index in that input. None means (0, row).
    row_origins: NDArray[np.intp] | None = field(default=None, repr=False, compare=False)
    encoding: str = "utf-8-sig"  # of the tables, and of the lists that filters read

    def __len__(self) -> int:
        return len(self.paths)

    def _build_summary(self) -> Summary:
        patients, label_counts = set(self.role("patient") or ()) - {""}, Counter(self.role("label") or ())
        labels = (f"{label or '(empty)'} {count:,}" for label, count in label_counts.most_common())
        fields = {
            "Source": self.origin,
            "Rows": f"{len(self):,}",
            "Patients": f"{len(patients):,}" if patients else "unknown",
            "Labels": format_truncated_list(labels, 10),
            "Columns": format_truncated_list(self.table.columns, 20),
            "Filters": "; ".join(self.filters),
        }
        return Summary("Dataset", fields)

    @property
    def rows(self) -> pd.DataFrame:
        """All columns, as text."""
        import pandas as pd

        return pd.DataFrame(self.table.columns, dtype=str)

    @property
    def names(self) -> list[str]:
        """The paths as written in the manifest."""
        return self.table.columns[self.roles["path"]]

    def role(self, role: str) -> list[str] | None:
        """Return the values of the column that has `role`.

        Parameters
        ----------
        role : {"path", "label", "patient", "source"}
            The purpose of the column, whatever its name.

        Returns
        -------
        list of str or None
            None if there is no such column.
        """
        return self.table.columns[self.roles[role]] if role in self.roles else None

    def resolve_file_column(self, column: str) -> list[str]:
        """Return the paths of the files, such as masks, that `column` names, each resolved against its row's root.

        Run-length text is returned unchanged.
        """
        names = self.table.columns[self.table.require_column(column)]
        roots = self.roots or [self.root] * len(self)
        paths = [name if is_run_length_text(name) else "" for name in names]
        for root in dict.fromkeys(roots):
            rows = [row for row, row_root in enumerate(roots) if row_root == root and not paths[row]]
            for row, path in zip(rows, locate_files([names[row] for row in rows], root, are_masks=True), strict=True):
                # A missing mask must not resolve to the image of the same name.
                paths[row] = resolve_path(root, names[row]) if path and path == self.paths[row] else path
        return paths

    def resolve_patient_ids(self) -> list[str] | None:
        """Return the real patient IDs without issuers, for comparison with another dataset and never for output."""
        return (
            list(map(remove_issuer, self.table.resolve_column(self.roles["patient"])))
            if "patient" in self.roles
            else None
        )

    def get_patient_issuers(self) -> list[str]:
        """Return the issuer of each row's patient ID, or "" if it is unknown."""
        return self.table.pseudonym_map.get_issuers(self.role("patient") or [""] * len(self))

    def list_input_files(self) -> list[str]:
        """Return the paths of the tables, lists and stores that the rows were read from, excluding images."""
        return list(dict.fromkeys(self.input_paths))

    def select_columns(self, columns: str | Sequence[str]) -> pd.DataFrame:
        """Return `columns` as a DataFrame with the requested names. A role name selects the role's column."""
        import pandas as pd

        columns = [columns] if isinstance(columns, str) else columns
        column_by_name = {
            name: self.table.find_column(name) or self.roles.get(name) or self.table.require_column(name)
            for name in columns
        }
        return pd.DataFrame({name: self.table.columns[column] for name, column in column_by_name.items()}, dtype=str)

    def to_store_manifest(self) -> StoreManifest:
        return StoreManifest(
            self.table.columns, self.paths, self.roles, self.label_separator, self.sha256, self.root, self.filters
        )

    def take(self, rows: Iterable[int]) -> Dataset:
        """Return a dataset with a subset of the rows.

        Parameters
        ----------
        rows : iterable of int
            The row indices.

        Returns
        -------
        Dataset
        """
        rows = list(rows)
        stored = self.stored and (self.stored[0], self.stored[1][rows])
        paths = [self.paths[row] for row in rows]
        roots = self.roots and [self.roots[row] for row in rows]
        origins = self.get_row_origins(rows)
        return replace(self, table=self.table.take(rows), paths=paths, stored=stored, roots=roots, row_origins=origins)

    def get_row_origins(self, rows: Sequence[int]) -> NDArray[np.intp]:
        """Return, for each of `rows`, the index of its input and its index there before any filter."""
        indices = np.asarray(rows, dtype=np.intp)
        if self.row_origins is not None:
            return self.row_origins[indices]
        return np.column_stack([np.zeros_like(indices), np.where(indices < 0, indices + len(self), indices)])

    def keep_rows(self, rows: Sequence[int], reason: str, is_requested: bool = True) -> Dataset:
        """Return the subset `rows`, and record the `reason` for excluding the other rows."""
        return replace(self.take(rows), excluded=(*self.excluded, (reason, len(self) - len(rows), is_requested)))

    def format_row(self, row: int) -> Message:
        """Return the file name and line of `row`. The public version has only the line, or else the row number."""
        line, name = self.table.lines[row], self.names[row]
        input_index, row_index = (0, row) if self.row_origins is None else self.row_origins[row]
        position = f"line {line}" if line else f"row {row_index + 1}"
        return Message(
            f"{name} ({position})".strip() if line else name, f"test {position}" if input_index else position
        )

    def missing_rows(self) -> list[int]:
        """Return the indices of the rows whose file is missing, or for a store, was missing at extraction."""
        if self.stored:
            store, store_rows = self.stored
            records = store.read_outcomes()
            return [
                row for row, index in enumerate(store_rows) if records[index].error and not records[index].file_stat
            ]
        filesystem.preload_metadata(self.paths)
        return [row for row, path in enumerate(self.paths) if not filesystem.exists(path)]
