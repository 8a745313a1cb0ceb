"""The result of a neighbour search, and its table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr._utils.messages import format_count
from fastcxr._utils.typing import Floats, Indices
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import ParameterError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Neighbors:
    """The nearest images of each query, from `find_neighbors`.

    Attributes
    ----------
    table : DataFrame
        One row per query and neighbour: query, rank (from 1), neighbor, distance, and the kept columns of both images.
    indices : ndarray of shape (n_queries, k)
        The neighbours' row indices in the store, nearest first. -1 where there are fewer than `k`, or the query failed.
    distances : ndarray of shape (n_queries, k)
        Infinite where `indices` is -1.
    failures : dict
        The error of each query that has no features, by its index.
    """

    queries: Dataset
    references: Dataset  # the store's rows before any filter
    reference_rows: Indices  # as `indices`, but into `references`
    distances: Floats
    failures: dict[int, str]
    searched_count: int
    metric: str
    is_standardized: bool
    excludes_patient: bool
    kept_columns: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)

    @property
    def indices(self) -> Indices:
        assert self.references.stored is not None
        return np.where(self.reference_rows < 0, -1, self.references.stored[1][self.reference_rows])

    @property
    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.build_columns())

    def build_columns(self) -> dict[str, list[Any]]:
        """Return the columns of `table`."""
        query_rows, ranks = np.nonzero(self.reference_rows >= 0)
        neighbor_rows = self.reference_rows[query_rows, ranks]
        columns = {
            "query": _take_values(self.queries.names, query_rows),
            "rank": (ranks + 1).tolist(),
            "neighbor": _take_values(self.references.names, neighbor_rows),
            "distance": self.distances[query_rows, ranks].tolist(),
        }
        for name, (query_column, neighbor_column) in self.kept_columns.items():
            if query_column:
                columns[f"query_{name}"] = _take_values(self.queries.table.columns[query_column], query_rows)
            if neighbor_column:
                columns[f"neighbor_{name}"] = _take_values(
                    self.references.table.columns[neighbor_column], neighbor_rows
                )
        return columns

    def list_input_paths(self) -> list[str]:
        """Return the stores, tables and image files of the search."""
        return [
            path
            for dataset in (self.references, self.queries)
            for path in (dataset.origin, *dataset.list_input_files(), *dataset.paths)
            if isinstance(path, str)
        ]

    def format_summary(self) -> str:
        query_count = format_count(len(self.queries) - len(self.failures), "query", "queries")
        return (
            f"{format_count(int((self.reference_rows >= 0).sum()), 'neighbour')} of {query_count} among "
            f"{format_count(self.searched_count, 'image')}, by {self.metric.replace('eucl', 'Eucl')} distance"
            f"{' between standardised features' if self.is_standardized else ''}"
        )

    def __repr__(self) -> str:
        return f"<Neighbors: {self.format_summary()}>"


def resolve_kept_columns(
    queries: Dataset, references: Dataset, names: Sequence[str]
) -> dict[str, tuple[str | None, str | None]]:
    """Return the column of `queries` and of `references` for each of `names`, which may be roles, and for the label."""
    datasets = (queries, references)
    if list(names) == ["all"]:
        names = [name for dataset in datasets for name in dataset.table.columns if name != dataset.roles["path"]]
    columns = {"label": (queries.roles.get("label"), references.roles.get("label"))}
    for name in names:
        query_column, neighbor_column = (
            dataset.table.find_column(name) or dataset.roles.get(name) for dataset in datasets
        )
        if not (query_column or neighbor_column):
            raise ParameterError(
                f"Neither the store nor the queries have a column {name!r}. The store's columns are "
                f"{', '.join(references.table.columns)}."
            )
        columns[name] = query_column, neighbor_column
    return columns


def _take_values(values: list[str], rows: Indices) -> list[Any]:
    return [values[row] for row in rows.tolist()]
