"""Builds the report page for each type of result."""

from collections.abc import Sequence
from dataclasses import replace

from fastcxr._utils.messages import format_count, select_public_text
from fastcxr._utils.severity import Severity
from fastcxr._utils.typing import StrPath
from fastcxr._utils.validation import validate_names
from fastcxr.metrics import plots as metric_plots
from fastcxr.report import plots, tables
from fastcxr.report.audit import build_audit_page
from fastcxr.report.cohort import build_cohort_table, build_flow_table
from fastcxr.report.external_test import build_internal_score_tables
from fastcxr.report.inspection import build_inspection_blocks
from fastcxr.report.methods import MethodsBuilder
from fastcxr.report.neighbors import build_neighbors_page
from fastcxr.report.page import Block, Page, Plot
from fastcxr.report.provenance import build_provenance_table
from fastcxr.report.sites import format_title, rename_sites
from fastcxr.store.output_checks import check_no_overlap
from fastcxr.workflows.audit import Audit
from fastcxr.workflows.compare import Comparison
from fastcxr.workflows.data.prepared_dataset import InputRows
from fastcxr.workflows.evaluation.curves import get_class_curves
from fastcxr.workflows.evaluation.result import Evaluation
from fastcxr.workflows.monitor import Monitoring
from fastcxr.workflows.neighbors.result import Neighbors
from fastcxr.workflows.reproduce.common import CAUTION, Reproduction


def write_report(
    result: Evaluation | Comparison | Audit | Monitoring | Neighbors | Reproduction,
    path: StrPath,
    *,
    title: str | None = None,
    training_site: str | None = None,
    test_site: str | None = None,
    images: bool = True,
    explain_labels: str | Sequence[str] = (),
    show_identifiers: bool = False,
    command: str = "",
    notes: Sequence[str] = (),
) -> None:
    """Write the result of `evaluate`, `compare`, `audit`, `monitor` or `reproduce` as one self-contained HTML page.

    Parameters
    ----------
    result : Evaluation, Comparison, Audit, Monitoring, Neighbors or Reproduction
        The result to report. That of `find_neighbors` gives a contact sheet of its first 20 queries.
    path : str or path-like
        The HTML file to write.
    title : str, optional
        The heading. By default, it names the type of result and any sites.
    training_site, test_site : str, optional
        The names of the two sites of a result with a test set. By default, they are read from the source column.
    images : bool
        Include patients' images.
    explain_labels : str or sequence of str
        The classes or findings whose attribution maps an evaluation shows, or "all". By default, the first eight.
    show_identifiers : bool
        Include file names, paths and identifying values. By default, the report refers to rows by their position.
    command, notes
        Text to record: how the result was made, and any warnings of the run. It is included as given.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> result = fastcxr.evaluate(manifest, "aligned", folds=3, baselines=False)
    >>> fastcxr.write_report(result, "report.html", images=False)
    """
    if isinstance(result, Neighbors):
        check_no_overlap(path, result.list_input_paths())
        page = build_neighbors_page(result, images)
        page.title = title or page.title
        page.notes = list(validate_names(notes, "notes")) + ([command] if command else [])
        page.write(path, show_identifiers)
        return
    result = rename_sites(result, training_site, test_site)
    if isinstance(result, Comparison) and not show_identifiers:
        # Method names enter plots and sentences, which have no public version.
        result = replace(result, results=select_public_text(result.results))
    if isinstance(result, Evaluation):
        page = _build_evaluation_page(result, images, explain_labels)
    elif isinstance(result, Comparison):
        page = _build_comparison_page(result, images, explain_labels)
    elif isinstance(result, Audit):
        page = build_audit_page(result, images, show_identifiers)
    elif isinstance(result, Monitoring):
        page = Page("Monitoring", f"{format_count(len(result.study.y_true), 'image')}.", result.verdict)
        page.blocks += [
            Plot("AUC by number of images", result.plot()),
            *tables.build_monitoring_tables(result),
        ]
    else:
        summary = f"{format_count(len(result.study.y_true), 'image')}: {', '.join(result.study.task.names)}."
        page = Page(result.title, summary, (Severity.WARNING, CAUTION), list(result.tables))
        if result.scatters:
            page.blocks.insert(
                1, Plot("Reduced spaces", plots.plot_reduced_spaces(result.scatters, result.study.task.names))
            )
    if isinstance(result, Audit):
        rows = InputRows.from_dataset(result.images.input_dataset)
    else:
        rows = (result.results[result.best] if isinstance(result, Comparison) else result).study.rows
    check_no_overlap(path, [rows.dataset.origin, *rows.dataset.list_input_files(), *rows.dataset.paths])
    page.blocks.append(build_provenance_table(result.to_dict(), rows, command))
    page.title = title or page.title
    page.notes = list(validate_names(notes, "notes"))
    page.write(path, show_identifiers)


def _build_evaluation_page(result: Evaluation, images: bool, explain_labels: str | Sequence[str]) -> Page:
    blocks: list[Block] = [
        *build_internal_score_tables(result),
        tables.build_metric_table(result),
        *_build_finding_plots(result),
        *tables.build_baseline_tables(result),
    ]
    blocks += [
        *_build_prediction_plots(result),
        build_flow_table(result),
        build_cohort_table(result),
        *tables.build_detail_tables(result),
    ]
    blocks += [
        MethodsBuilder().build_evaluation_section(result),
        *build_inspection_blocks(result, images, explain_labels),
    ]
    return Page(format_title(result), tables.format_run_summary(result), result.verdict, blocks)


def _build_finding_plots(result: Evaluation) -> list[Plot]:
    if result.confusion_matrix is not None or len(result.per_class) < 2:
        return []
    aucs = {name: metrics["auc"] for name, metrics in result.per_class.items()}
    ranked = dict(sorted(aucs.items(), key=lambda item: -(item[1]["value"] or 0)))
    figure = metric_plots.plot_intervals(ranked | {"Mean": result.metrics["auc"]}, "AUC", 0.5)
    return [Plot("AUC by finding", figure, "The dotted line is chance.")]


def _build_comparison_page(comparison: Comparison, images: bool, explain_labels: str | Sequence[str]) -> Page:
    best = comparison.results[comparison.best]
    curves = _build_prediction_plots(best)
    if best.study.task.positive:
        curves = _build_curve_plots(
            [(name, *get_class_curves(result.held_out)[0][1:]) for name, result in comparison.results.items()]
        )
    blocks: list[Block] = [Plot("Mean over folds", comparison.plot())]
    blocks += [*tables.build_comparison_tables(comparison), *tables.build_comparison_detail_tables(comparison), *curves]
    blocks += [
        build_flow_table(best),
        build_cohort_table(best),
        MethodsBuilder().build_comparison_section(comparison.results),
    ]
    details = [
        tables.build_metric_table(best),
        *tables.build_class_tables(best),
        *build_inspection_blocks(best, images, explain_labels),
    ]
    blocks += [block._replace(title=f"{block.title} ({comparison.best})") for block in details]
    return Page("Comparison", tables.format_run_summary(best), comparison.verdict, blocks)


def _build_prediction_plots(result: Evaluation) -> list[Plot]:
    if series := get_class_curves(result.held_out):
        return _build_curve_plots(series)
    y_true, y_pred = result.study.y_true[result.answered_rows], result.predicted[result.answered_rows]
    figure = metric_plots.plot_predictions(y_true, y_pred, result.study.task.names[0])
    return [Plot("Predicted against true", figure, "Held-out predictions. The dotted line is agreement.")]


def _build_curve_plots(series: list[metric_plots.Curve]) -> list[Plot]:
    note = "From held-out predictions. Dotted lines are chance, or perfect calibration."
    if len(series) <= metric_plots.MAX_CURVES_PER_PANEL:
        return [Plot("Curves", metric_plots.plot_curves(series), note)]
    return [
        Plot(curve_type, metric_plots.plot_curve_grid(series, curve_type), note)
        for curve_type in metric_plots.CURVE_PLOTTERS
    ]
