"""Renders a self-contained HTML page, with embedded images, escaped text, and no scripts or links."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jinja2
from numpy.typing import NDArray
from PIL import Image

from fastcxr import __version__
from fastcxr._utils.messages import select_public_text
from fastcxr._utils.severity import Verdict
from fastcxr._utils.typing import StrPath
from fastcxr.io.output import replace_atomically

if TYPE_CHECKING:  # a page with only images must not import Matplotlib or scikit-learn
    from matplotlib.figure import Figure

    from fastcxr._utils.text_table import Table


class Plot(NamedTuple):
    title: str
    figure: Figure
    note: str = ""


class Prose(NamedTuple):
    title: str
    paragraphs: list[str]
    references: list[str]
    note: str = ""


class Gallery(NamedTuple):
    title: str
    images: list[tuple[NDArray[Any], list[str]]]  # uint8 pixels, and the lines of a caption
    note: str = ""
    is_compact: bool = False  # six images per row instead of four


Block: TypeAlias = "Table | Plot | Prose | Gallery"


@dataclass
class Page:
    title: str
    summary: str
    verdict: Verdict
    blocks: list[Block] = field(default_factory=list)
    findings: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def write(self, path: StrPath, show_identifiers: bool = False) -> None:
        """Render the page, with the public version of each `Message` unless `show_identifiers` is set."""
        environment = jinja2.Environment(
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=None if show_identifiers else select_public_text,
        )
        environment.filters |= {
            "type_name": lambda block: type(block).__name__,
            "figure_uri": _encode_figure_uri,
            "image_uri": _encode_image_uri,
        }
        template = environment.from_string(files("fastcxr.report").joinpath("page.html").read_text("utf-8"))
        html = template.render(page=self, version=__version__)
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text(html, encoding="utf-8", errors="backslashreplace")


def write_figure(figure: Figure, path: StrPath) -> None:
    from fastcxr._utils.plotting import encode_figure

    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_figure(figure, Path(path).suffix[1:].lower()))


def _encode_figure_uri(figure: Figure) -> str:
    from fastcxr._utils.plotting import encode_figure

    return f"data:image/png;base64,{base64.b64encode(encode_figure(figure)).decode()}"


def _encode_image_uri(pixels: NDArray[Any]) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
