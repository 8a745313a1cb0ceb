"""Short representations of large objects, as text for a terminal and as HTML for a notebook."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

from fastcxr._utils.severity import Verdict
from fastcxr._utils.text_table import Table, escape_unprintable, format_table_lines

_MAX_ROW_COUNT = 20
_MAX_FIELD_LENGTH = 800
_MAX_VALUE_LENGTH = 60  # in a table
_LINE_WIDTH = 100


@dataclass(frozen=True)
class Summary:
    """A title, named fields and an optional table. Empty fields are omitted, and long text is truncated."""

    title: str
    fields: Mapping[str, str]
    table: Table | None = None

    def format_text(self) -> str:
        lines = [self.title]
        for name, text in self._get_fields():
            lines += textwrap.wrap(f"{name}: {text}", _LINE_WIDTH, initial_indent="  ", subsequent_indent="    ")
        if table := self._get_table():
            lines += ["", *format_table_lines(table)]
        return "\n".join(lines)

    def format_html(self) -> str:
        rows = "".join(
            f"<tr>{_format_element('th', name)}{_format_element('td', text)}</tr>" for name, text in self._get_fields()
        )
        html = f"<p><strong>{escape(self.title)}</strong></p><table>{rows}</table>"
        if table := self._get_table():
            header = "".join(_format_element("th", name) for name in table.header)
            rows = "".join(f"<tr>{''.join(_format_element('td', text) for text in row)}</tr>" for row in table.rows)
            html += f"<table><thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table>"
        # Otherwise a notebook typesets the text between two dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'

    def _get_fields(self) -> list[tuple[str, str]]:
        return [(name, _truncate_text(text, _MAX_FIELD_LENGTH)) for name, text in self.fields.items() if text]

    def _get_table(self) -> Table | None:
        if self.table is None or not self.table.rows:
            return None
        rows = [[_truncate_text(value, _MAX_VALUE_LENGTH) for value in row] for row in self.table.rows[:_MAX_ROW_COUNT]]
        if omitted_count := len(self.table.rows) - len(rows):
            rows.append([f"({omitted_count:,} more)", *[""] * (len(self.table.header) - 1)])
        return self.table._replace(rows=rows)


class SummaryRepr:
    """Represents an object by its `_build_summary`. A dataclass must be declared with `repr=False`."""

    def _build_summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._build_summary().format_text()

    def _repr_html_(self) -> str:
        return self._build_summary().format_html()


def format_verdict_field(verdict: Verdict) -> dict[str, str]:
    severity, message = verdict
    return {f"Verdict ({severity})": message}


def _truncate_text(value: object, max_length: int) -> str:
    text = escape_unprintable(str(value)).replace("\n", " ")
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _format_element(tag: str, text: str) -> str:
    return f'<{tag} style="text-align:left">{escape(text)}</{tag}>'
