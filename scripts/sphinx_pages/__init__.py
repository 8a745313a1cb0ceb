"""A Sphinx extension that generates the navigation, the API reference and the CLI reference."""

import re
from pathlib import Path

from pygments.lexers.special import TextLexer
from sphinx.application import Sphinx

from sphinx_pages.api import generate_api_pages
from sphinx_pages.cli import generate_cli_pages


def append_navigation(app: Sphinx, page_name: str, source: list[str]) -> None:
    """Append a hidden toctree for each section of index.md, with the page that starts each of its table rows."""
    if page_name != "index":
        return
    for caption, section in re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", source[0], re.DOTALL | re.MULTILINE):
        rows = re.findall(r"^\| \[(.+?)\]\(([\w-]+)\.md\)", section, re.MULTILINE)
        entries = "".join(f"{title} <{name}>\n" for title, name in rows)
        if entries:
            source[0] += f"\n:::{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}:::\n"


def write_reference_pages(app: Sphinx) -> None:
    """Write the generated pages, and delete outdated ones. An unchanged file keeps its time, and is not rebuilt."""
    output_directory = Path(app.srcdir, "generated")
    output_directory.mkdir(exist_ok=True)
    pages = generate_api_pages() | generate_cli_pages()
    for path in output_directory.iterdir():
        if path.is_file() and path.name not in pages:
            path.unlink()
    for name, text in pages.items():
        path = output_directory / name
        if not path.exists() or path.read_text("utf-8") != text:
            path.write_text(text, "utf-8")


def prepare_docstring(
    app: Sphinx, object_type: str, name: str, value: object, options: object, lines: list[str]
) -> None:
    """Edit the `lines` of a docstring in place, before Napoleon parses them."""
    if object_type in ("property", "attribute") and lines:
        lines[:0] = ["..", ""]  # an empty comment, or Napoleon would read the text before a colon as a type
    # A page has many docstrings, and each numbers its references from 1.
    prefix = name.replace(".", "-")
    lines[:] = [re.sub(r"(?<=^\.\. )\[(\d+)\]|\[(\d+)\](?=_)", rf"[#{prefix}-\1\2]", line) for line in lines]


def insert_dashes(app: Sphinx, object_type: str, name: str, obj: object, options: object, lines: list[str]) -> None:
    """Replace the two hyphens that Napoleon puts before a description, since smart quotes are disabled."""
    lines[:] = [re.sub(r"(?<=[)*`]) --(?= |$)", " \N{EN DASH}", line) for line in lines]


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_lexer("output", TextLexer)
    app.connect("builder-inited", write_reference_pages)
    app.connect("source-read", append_navigation)
    app.connect("autodoc-process-docstring", prepare_docstring, priority=400)
    app.connect("autodoc-process-docstring", insert_dashes, priority=600)
    return {"parallel_read_safe": True}
