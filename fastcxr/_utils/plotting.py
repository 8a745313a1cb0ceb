"""The style of all figures. They are built without pyplot, so they need no display and change no global state."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# The Okabe-Ito palette, which is distinguishable with colour blindness.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLE: dict[Any, object] = {
    "text.parse_math": False,  # labels are user input
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return encode_figure(self, dpi=100)


def encode_figure(figure: Figure, image_format: str = "png", dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show every script; a plot's font may not
        figure.savefig(buffer, format=image_format, dpi=dpi)
    return buffer.getvalue()


@contextmanager
def create_panels(
    columns: int = 1, rows: int = 1, size: tuple[float, float] = (3.3, 3.3)
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield a styled figure and its flattened grid of axes. `size` is that of one panel, in inches."""
    with rc_context(_STYLE):
        figure = NotebookFigure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        yield figure, list(figure.subplots(rows, columns, squeeze=False).ravel())


def get_colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def truncate_label(label: object, max_length: int = 32) -> str:
    """Truncate `label` to `max_length`, and escape a leading underscore, which would hide it in a legend."""
    text = "".join(character if character.isprintable() else "?" for character in str(label))
    return ("\u200b" if text.startswith("_") else "") + (
        text if len(text) <= max_length else text[: max_length - 1] + "…"
    )
