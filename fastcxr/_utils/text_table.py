"""A table of formatted values, independent of whether it is rendered as text, HTML or JSON."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_METRIC_NAMES = {
    "auc": "AUC",
    "f1": "F1",
    "mcc": "MCC",
    "npv": "NPV",
    "brier": "Brier score",
    "mae": "mean absolute error",
    "mae_of_mean": "error of predicting the mean",
    "mae_saved": "MAE reduction",
    "spearman": "rank correlation",
}


class Table(NamedTuple):
    """A titled table of formatted values, with an optional footnote."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    note: str = ""
    text_columns: int = 1  # the number of leading columns that are not numeric
    ends_in_total: bool = False


def format_metric(value: float | None) -> str:
    """Format `value` with three decimals, or as "-" if it is None or NaN."""
    return "-" if value is None or value != value else f"{value:.3f}"


def format_p_value(p_value: float | None) -> str:
    """Format a p-value with three decimals, or as "<0.001"."""
    return "<0.001" if p_value is not None and p_value < 0.001 else format_metric(p_value)


def format_metric_name(metric: str) -> str:
    return _METRIC_NAMES.get(metric, metric.replace("_", " "))


def format_interval(estimate: dict[str, Any]) -> str:
    return "-" if estimate["low"] is None else f"{format_metric(estimate['low'])} to {format_metric(estimate['high'])}"


def format_estimate(estimate: dict[str, Any]) -> str:
    """Format the value of `estimate`, followed by its interval if it has one."""
    return format_metric(estimate["value"]) + ("" if estimate["low"] is None else f" ({format_interval(estimate)})")


def format_table_lines(table: Table) -> Iterator[str]:
    """Yield the header and the rows, with text columns left-aligned and numeric columns right-aligned."""
    rows = [[_format_table_value(value) for value in row] for row in (table.header, *table.rows)]
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded_values = [
            value.ljust(width) if column_index < table.text_columns else value.rjust(width)
            for column_index, (value, width) in enumerate(zip(row, column_widths, strict=True))
        ]
        yield ("  " + "  ".join(padded_values)).rstrip()


def _format_table_value(value: object) -> str:
    return escape_unprintable(str(value)).replace("\n", " ")


def escape_unprintable(text: str) -> str:
    # File names and labels must not be able to inject terminal control sequences.
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
