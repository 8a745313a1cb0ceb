"""Finds the nearest images of each query in a feature store."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from fastcxr._utils.memory import check_memory
from fastcxr._utils.messages import format_count, format_message, log, track_progress
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import FeatureMatrix, StrPath
from fastcxr._utils.validation import validate_choice, validate_int, validate_names
from fastcxr.datasets.dataset import Dataset, DatasetLike
from fastcxr.datasets.loading import load_dataset
from fastcxr.datasets.sources import load_store_dataset
from fastcxr.exceptions import ImageError, ParameterError
from fastcxr.features.outcomes import is_reportable, report_image_records
from fastcxr.io.image.types import ImageRecord
from fastcxr.io.sources import is_path
from fastcxr.kernels.internal import DISTANCE_METRICS, find_top_k
from fastcxr.kernels.threads import resolve_thread_count
from fastcxr.store.reader import FeatureStore
from fastcxr.workflows.neighbors.catalog import Catalog
from fastcxr.workflows.neighbors.exclusions import Exclusions
from fastcxr.workflows.neighbors.queries import QueryFeatures, load_queries
from fastcxr.workflows.neighbors.result import Neighbors, resolve_kept_columns
from fastcxr.workflows.neighbors.scaling import ColumnScaler, ScaledMatrix, has_mixed_units

_MAX_BATCH_VALUES, _MAX_BATCH_ROWS = 2**25, 8192  # of queries; the store is read once per batch
_BYTES_PER_NEIGHBOR = 150  # in the table
_WITHHELD_RECORD = ImageRecord.from_error(
    "The cardiothoracic ratio is withheld, so the 'anatomy' features are placeholders. Use a store of other features."
)


def find_neighbors(
    store: StrPath | FeatureStore | Dataset,
    query: DatasetLike | FeatureStore | Iterable[object] | None = None,
    *,
    k: int = 10,
    metric: str = "euclidean",
    standardize: bool | None = None,
    same_patient: bool = False,
    distinct_patients: bool = False,
    keep: str | Sequence[str] = (),
    n_jobs: int | None = None,
) -> Neighbors:
    """Find the `k` nearest images of each query in a feature store, excluding the query's patient.

    The search is exact, and reads the store in blocks. Equal distances go to the earlier row. Failed rows, rows
    with withheld `anatomy` features and the query's own file are never neighbours.

    Parameters
    ----------
    store : str, path-like, FeatureStore or Dataset
        The store to search. To search only some of its rows, pass `load_dataset(store, where=...)`.
    query : any input of `load_dataset`, or images, optional
        Image files, a directory, a table, another store, names of the store's images, or images in memory. Their
        features are computed with the store's settings. By default, every row of `store` is a query.
    k : int
        The number of neighbours per query, limited to the number of searched rows.
    metric : {"euclidean", "cosine"}
        The distance between two rows of features. The cosine distance is 1 - cosine.
    standardize : bool, optional
        Scale each column to a mean of 0 and a standard deviation of 1 over the searched rows. By default, only if the
        columns have mixed units: radiomics, or several types of features.
    same_patient : bool
        Also return other images of the query's patient.
    distinct_patients : bool
        Treat equal patient IDs in the store and in queries from outside it as different patients.
    keep : str or sequence of str
        The columns to copy to the table in addition to the label, or "all".
    n_jobs : int, optional
        The number of threads. Defaults to all CPUs available to this process, and never changes the result.

    Returns
    -------
    Neighbors
        Has `table`, a DataFrame with one row per query and neighbour; `indices` into the store and `distances`, of
        shape (n_queries, k); and `failures`, the error of each unusable query by its index. `write_report` draws a
        contact sheet from it.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> extraction = fastcxr.extract(manifest, "lbp.zarr", "lbp", n_jobs=1)
    >>> list(fastcxr.find_neighbors("lbp.zarr", "phantoms/clear", k=3).table.columns)
    ['query', 'rank', 'neighbor', 'distance', 'neighbor_label']
    """
    references = load_references(store)
    catalog = Catalog(references)
    return search_catalog(
        catalog,
        references if query is None else load_queries(catalog, query),
        k=k,
        metric=metric,
        standardize=standardize,
        same_patient=same_patient,
        distinct_patients=distinct_patients,
        keep=keep,
        n_jobs=n_jobs,
    )


def load_references(store: object) -> Dataset:
    if isinstance(store, Dataset):
        return store
    if isinstance(store, FeatureStore):
        return load_store_dataset(store)
    if not is_path(store):
        raise ParameterError(f"store must be a feature store or its path, not {type(store).__name__}.")
    FeatureStore(store)  # rejects a table or a directory before its images are listed
    return load_dataset(store)


def search_catalog(
    catalog: Catalog,
    queries: Dataset,
    *,
    k: int,
    metric: str,
    standardize: bool | None,
    same_patient: bool,
    distinct_patients: bool,
    keep: str | Sequence[str],
    n_jobs: int | None,
) -> Neighbors:
    """Search the selected rows of `catalog` for `queries`. The parameters are those of `find_neighbors`."""
    searched_rows, thread_count = catalog.reference_rows, resolve_thread_count(n_jobs, "n_jobs")
    k, metric = min(validate_int(k, "k"), len(searched_rows)), validate_choice(metric, "metric", DISTANCE_METRICS)
    kept_columns = resolve_kept_columns(queries, catalog.dataset, validate_names(keep, "keep", separator=","))
    check_memory(_BYTES_PER_NEIGHBOR * len(queries) * k, "The table of neighbours", f"Lower {format_parameter('k')}.")
    query_features = QueryFeatures(catalog, queries, n_jobs)
    exclusions = Exclusions(catalog, query_features, same_patient, distinct_patients)
    matrix = catalog.store.features.select_subset(catalog.store_rows[searched_rows])
    matrix.n_jobs = n_jobs
    is_standardized = has_mixed_units(catalog.store) if standardize is None else bool(standardize)
    scaler = ColumnScaler.from_matrix(matrix) if is_standardized else None

    def scale_features(features: FeatureMatrix) -> FeatureMatrix:
        return ScaledMatrix(features, scaler) if scaler else features

    neighbor_rows, distances = np.full((len(queries), k), -1, dtype=np.intp), np.full((len(queries), k), np.inf)
    reportable_records: dict[int, ImageRecord] = {}
    batch_size = int(np.clip(_MAX_BATCH_VALUES // matrix.shape[1], 1, _MAX_BATCH_ROWS))
    with track_progress("Searching", len(queries), "queries") as advance_progress:
        for start in range(0, len(queries), batch_size):
            rows = np.arange(start, min(start + batch_size, len(queries)))
            features, records = query_features.read_batch(rows, advance_progress)
            records = [_WITHHELD_RECORD if record.has_withheld_features else record for record in records]
            reportable_records.update(item for item in enumerate(records, start) if is_reportable(item[1]))
            is_valid = np.array([not record.error for record in records])
            groups = exclusions.reference_groups, exclusions.find_query_groups(rows, records)[is_valid]
            scaled_features = scale_features(features if is_valid.all() else features[is_valid])
            nearest = find_top_k(
                scale_features(matrix), scaled_features, k, metric=metric, groups=groups, n_threads=thread_count
            )
            neighbor_rows[rows[is_valid]] = np.where(nearest.indices < 0, -1, searched_rows[nearest.indices])
            distances[rows[is_valid]] = nearest.distances

    failures = {row: record.error for row, record in reportable_records.items() if record.error}
    if failure_report := report_image_records(reportable_records, len(queries), queries.format_row):
        if len(failures) == len(queries):
            raise ImageError(failure_report)
        log.warning(failure_report)
    if catalog.withheld_count:
        log.warning(
            format_message(
                "Excluded {} from the search, because a withheld cardiothoracic ratio leaves no 'anatomy' features.",
                format_count(catalog.withheld_count, "stored image"),
            )
        )
    exclusions.log_counts()
    return Neighbors(
        queries=queries,
        references=catalog.dataset,
        reference_rows=neighbor_rows,
        distances=distances,
        failures=failures,
        searched_count=len(searched_rows),
        metric=metric,
        is_standardized=is_standardized,
        excludes_patient=exclusions.is_patient_excluded(),
        kept_columns=kept_columns,
    )
