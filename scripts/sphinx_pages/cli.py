"""Generates the CLI reference from the commands' help, so that it has the same option groups as `--help`."""

import re
from collections.abc import Iterable
from textwrap import dedent

import click

from fastcxr.cli import main


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with options as code and no other markup."""
    parts = re.split(r"`([^`]+)`|(?<![\w-])(--[a-z][\w-]*)", " ".join(text.split()))
    return "".join(
        f"`{part}`" if index % 3 else re.sub(r"[\\`*_<>\[\]|#]", r"\\\g<0>", part)
        for index, part in enumerate(parts)
        if part
    )


class MarkdownFormatter(click.HelpFormatter):
    """Writes a command's help as MyST Markdown."""

    def write_usage(self, prog: str, args: str = "", prefix: str | None = None) -> None:
        self.write(f"```text\n{prog} {args}\n```\n\n")

    def write_heading(self, heading: str) -> None:
        self.write(f"\n## {heading}\n\n")

    def write_text(self, text: str) -> None:
        for paragraph in text.split("\n\n"):
            if "\b" in paragraph:  # Click's marker for a preformatted paragraph
                self.write("```text\n" + dedent(paragraph.partition("\b\n")[2]) + "\n```\n\n")
            else:
                self.write(f"{escape_markdown(paragraph)}\n\n")

    def write_dl(self, rows: Iterable[tuple[str, str]], col_max: int = 30, col_spacing: int = 2) -> None:
        for term, definition in rows:
            self.write(f"`{term}`\n: {escape_markdown(definition)}\n\n")


def generate_cli_pages() -> dict[str, str]:
    """Return the text of each page by file name. docs/cli.md includes cli.inc, which lists every command."""
    group_context = click.Context(main, info_name="fastcxr", **main.context_settings)
    pages, table, toctree = {}, "| Command | Purpose |\n|---|---|\n", ":::{toctree}\n:hidden:\n\n"
    for name in main.list_commands(group_context):
        command, formatter = main.commands[name], MarkdownFormatter()
        command.format_help(click.Context(command, group_context, name), formatter)
        pages[f"cli-{name}.md"] = f"# fastcxr {name}\n\n{formatter.getvalue()}"
        table += f"| [`{name}`](generated/cli-{name}.md) | {escape_markdown(command.get_short_help_str(200))} |\n"
        toctree += f"{name} <generated/cli-{name}>\n"
    return pages | {"cli.inc": f"{table}\n{toctree}:::\n"}
