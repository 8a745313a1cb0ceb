"""The command neighbors."""

import os
import sys
from functools import partial
from typing import Any

import click

from fastcxr.cli import options
from fastcxr.cli.console import EXIT_ROWS_FAILED, echo
from fastcxr.cli.outputs import list_input_paths
from fastcxr.exceptions import ParameterError


@click.command()
@click.argument("store", metavar="STORE")
@click.argument("query", metavar="[QUERY]...", nargs=-1)
@click.option("--output", "-o", metavar="FILE.csv", required=True, help="Write one row per query and neighbour.")
@click.option(
    "--k", "-k", metavar="N", type=click.IntRange(min=1), default=10, help="Neighbours per query.  [default: 10]"
)
@click.option(
    "--metric",
    type=click.Choice(["euclidean", "cosine"]),
    default="euclidean",
    show_default=True,
    help="Distance between features.",
)
@click.option(
    "--standardize/--no-standardize",
    default=None,
    help="Scale each feature to unit variance.  [default: only for radiomics, or several types of features]",
)
@click.option("--same-patient", is_flag=True, help="Also return other images of the query's patient.")
@click.option(
    "--distinct-patients", is_flag=True, help="Treat equal patient IDs in STORE and QUERY as different patients."
)
@click.option("--keep", metavar="all|A,B", multiple=True, help="Copy these columns of both images to the table.")
@click.option("--report", metavar="FILE.html", help="Write a contact sheet of each query beside its neighbours.")
@click.option(
    "--sheet",
    metavar="N",
    type=click.IntRange(1, 500),
    default=20,
    help="Show the first N queries on the contact sheet, from 1 to 500.  [default: 20]",
)
@options.show_identifiers
@options.overwrite
@click.option("--where", metavar="FILTER", multiple=True, help='Search only the rows that match, as in "view == PA".')
@click.option("--root", metavar="DIRECTORY", help="Current directory of the store's images, if they have moved.")
@click.option("--patient-column", metavar="NAME", help="Column that holds the patient.")
@click.option("--patient-pattern", metavar="REGEX", help="Extract the patient ID from each path, in STORE and QUERY.")
@click.option(
    "--query-where",
    metavar="FILTER",
    multiple=True,
    help="Keep the queries that match. Without QUERY, it selects among all rows of STORE.",
)
@click.option("--query-root", metavar="DIRECTORY", help="Directory or archive of the images that QUERY lists.")
@click.option("--query-path-column", metavar="NAME", help="Column of QUERY that holds the path.")
@click.option("--query-patient-column", metavar="NAME", help="Column of QUERY that holds the patient.")
@click.option("--encoding", default="utf-8-sig", help="Text encoding of the tables.  [default: UTF-8]")
@options.threads
def neighbors(
    store: str,
    query: tuple[str, ...],
    output: str,
    keep: tuple[str, ...],
    report: str | None,
    sheet: int,
    show_identifiers: bool,
    overwrite: bool,
    threads: int | None,
    **params: Any,
) -> None:
    """Find the most similar images of other patients in a feature store.

    QUERY is image files, a directory, a table, another store, or names of images in STORE. Without it, every row of
    STORE is a query. The search is exact, and uses the features and settings of STORE.
    """
    from fastcxr.datasets.filters import apply_filters
    from fastcxr.datasets.loading import load_dataset
    from fastcxr.io.output import write_csv
    from fastcxr.store.output_checks import check_output
    from fastcxr.store.reader import FeatureStore
    from fastcxr.workflows.neighbors.catalog import Catalog
    from fastcxr.workflows.neighbors.queries import load_queries
    from fastcxr.workflows.neighbors.search import search_catalog

    if report and os.path.realpath(report) == os.path.realpath(output):
        raise ParameterError("--output and --report resolve to the same file. Pass a different path for each.")
    store_params = {name: params.pop(name) for name in ("where", "root", "patient_column", "patient_pattern")}
    query_params = {name: params.pop(f"query_{name}") for name in ("root", "path_column", "patient_column")}
    query_params["patient_pattern"] = None if query_params["patient_column"] else store_params["patient_pattern"]
    query_filters, load_source = params.pop("query_where"), partial(load_dataset, encoding=params.pop("encoding"))

    FeatureStore(store)  # rejects a table or a directory before its images are listed
    references = load_source(store, **store_params)
    catalog = Catalog(references)
    queries = catalog.dataset if query_filters else references
    if query:
        queries = load_queries(catalog, query, partial(load_source, **query_params))
    queries = apply_filters(queries, query_filters)
    input_paths = set(list_input_paths(catalog.dataset, references, queries))
    for path in filter(None, (output, report)):
        check_output(path, overwrite, input_paths)

    result = search_catalog(catalog, queries, keep=",".join(keep), n_jobs=threads, **params)
    columns = result.build_columns()
    write_csv(output, list(columns), zip(*columns.values(), strict=True))
    if report:
        from fastcxr.report.neighbors import build_neighbors_page

        page, log_collector = build_neighbors_page(result, True, sheet, threads), click.get_current_context().obj
        page.notes = list(log_collector.messages) if show_identifiers else log_collector.get_public_notes()
        page.write(report, show_identifiers)
    echo(f"Found {result.format_summary()}. Wrote {' and '.join(filter(None, (output, report)))}.")
    if result.failures:
        sys.exit(EXIT_ROWS_FAILED)
