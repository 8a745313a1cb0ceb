"""Terminal output: log messages, tables and verdicts, and the exit statuses."""

from __future__ import annotations

import logging
import shutil
import textwrap
from collections.abc import Sequence

import click

from fastcxr._utils.messages import Message, format_count
from fastcxr._utils.severity import Severity, Verdict
from fastcxr._utils.text_table import Table, escape_unprintable, format_table_lines

EXIT_ROWS_FAILED = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERNAL_ERROR = 3
EXIT_INTERRUPTED = 130

_MIN_LINE_WIDTH, _MAX_LINE_WIDTH = 60, 120


class LogCollector(logging.Handler):
    """Prints each distinct log message on standard error, and keeps it for result files."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: dict[str, logging.LogRecord] = {}

    def emit(self, record: logging.LogRecord) -> None:
        text = _get_prefix(record) + record.getMessage()
        if text not in self.messages:
            self.messages[text] = record
            self.echo_stderr(text)

    def get_public_notes(self) -> list[str]:
        """Return the public version of each `Message`, and a count of the other log messages."""
        records = self.messages.values()
        notes = [_get_prefix(record) + record.msg.public for record in records if isinstance(record.msg, Message)]
        private_records = [record for record in records if not isinstance(record.msg, Message)]
        warning_count = sum(record.levelno >= logging.WARNING for record in private_records)
        for count, noun in [(warning_count, "more warning"), (len(private_records) - warning_count, "more note")]:
            if count:
                notes.append(f"{format_count(count, noun)} appeared only in the terminal, to keep file names private.")
        return notes

    def echo_stderr(self, text: str) -> None:
        click.echo(escape_unprintable(text), err=True)


def _get_prefix(record: logging.LogRecord) -> str:
    return "Warning: " if record.levelno >= logging.WARNING else ""


def echo(text: str = "") -> None:
    click.echo(escape_unprintable(text))


def echo_wrapped(text: str, prefix: str = "") -> None:
    """Print `text` after `prefix`, wrapped to the terminal's width with a hanging indent."""
    terminal_width = shutil.get_terminal_size((_MAX_LINE_WIDTH, 0)).columns
    wrapped_text = textwrap.fill(
        text,
        width=max(_MIN_LINE_WIDTH, min(terminal_width, _MAX_LINE_WIDTH)),
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_on_hyphens=False,
        break_long_words=False,
    )
    echo(wrapped_text)


def echo_verdict(verdict: Verdict) -> None:
    severity, message = verdict
    echo()
    echo_wrapped(message, "" if severity == Severity.OK else f"{severity.upper()}: ")


def echo_tables(tables: Sequence[Table]) -> None:
    """Print each table with its title and note."""
    for table in tables:
        echo(f"\n{table.title}")
        if table.rows:
            for line in format_table_lines(table):
                echo(line)
        if table.note:
            echo_wrapped(table.note, "  ")
