"""Renders attribution maps, as one PNG file per prediction and as a gallery in a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from sklearn.pipeline import Pipeline

from fastcxr import kernels
from fastcxr._utils.messages import format_count, format_message, log, suppress_repeated_messages, track_progress
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import InputError, MissingDependencyError, NoAttributionError, StorageError
from fastcxr.io.output import make_png_filename, replace_atomically
from fastcxr.models.image_pipeline import UNSURE_LABEL
from fastcxr.report.page import Block, Gallery
from fastcxr.workflows.attribution import AttributionMap, AttributionMethod, compute_attribution
from fastcxr.workflows.data.prepared_dataset import PreparedDataset

_IMAGE_ERRORS = (OSError, InputError, StorageError, MissingDependencyError)  # a store may outlive its images
_GALLERY_TITLE = "Attribution maps"
_MIN_LONG_SIDE = 400  # pixels; a smaller overlay is enlarged, so that its text is legible
_MAX_OPACITY = 0.65
_RED, _BLUE = (1, 0, 0), (0, 0, 1)
_FONT_PATH = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
_LINES_PER_SIDE = 30  # the long side of an overlay divided by its font size
_MIN_REPORTED_REMAINDER = 0.1  # as a fraction of the total magnitude of the contributions
_CONTRIBUTION_NOTE = "Each pixel shows its contribution, relative to the mean of the training images."
_METHOD_NOTES = {
    AttributionMethod.FEATURE_MAP: "Each pixel shows its contribution, relative to the median location in its image.",
    AttributionMethod.OCCLUSION: "Occlusion blurs each patch in turn.",
}


class MapFile(NamedTuple):
    path: str
    label: str


def write_attribution_maps(
    model: Pipeline, dataset: Dataset, y_pred: Sequence[object], output_directory: Path, labels: Sequence[str] = ()
) -> list[list[MapFile]]:
    """Write one PNG per row and each of `labels`, by default for the prediction, and return the files of each row.

    File names start with the row number, so that equal names do not collide. A row without a prediction has no file.
    """
    files: list[list[MapFile]] = [[] for _ in range(len(dataset))]
    classes, errors = list(getattr(model, "classes_", ())), []
    with track_progress("Computing attribution maps", len(dataset), "images") as advance, suppress_repeated_messages():
        for row, prediction in enumerate(y_pred):
            is_class = prediction in classes
            has_prediction = is_class or not (pd.isna(prediction) or prediction in ("", UNSURE_LABEL))
            row_labels: Sequence[object] = labels or [prediction if is_class else None]
            for index, label in enumerate(row_labels if has_prediction else []):
                try:
                    attribution = compute_attribution(model, dataset.take([row]), label, answer_unsure=True)
                except _IMAGE_ERRORS as error:
                    errors.append(error.with_traceback(None))  # the frames hold the image
                    continue
                path = output_directory / make_png_filename(row, dataset.paths[row], 60)
                if len(labels) > 1:
                    path = path.with_name(f"{path.stem}_{_format_label_suffix(index, str(label))}.png")
                predicted_labels = [str(prediction)] if is_class else str(prediction).split("|")
                is_predicted = not classes or str(attribution.label) in predicted_labels
                with replace_atomically(path) as temporary_path:
                    Image.fromarray(render_overlay(attribution, is_predicted)).save(temporary_path, "PNG")
                files[row].append(MapFile(str(path), str(attribution.label)))
            advance(1)
    _warn_about_missing_maps(errors)
    return files


def _format_label_suffix(index: int, label: str) -> str:
    """Return a file name component for `label`. `index` distinguishes labels that differ only in punctuation."""
    return f"{index + 1}-" + "".join(character if character.isalnum() else "_" for character in label[:30])


def build_attribution_blocks(
    model: Pipeline, prepared: PreparedDataset, examples: Sequence[tuple[int, str]]
) -> list[Block]:
    """Return a gallery with the map of each (row, label) pair in `examples`, or with the reason that there is none."""
    if not examples:
        return [
            Gallery(
                _GALLERY_TITLE,
                [],
                "No maps: the first fold has no correct prediction of the labels.",
            )
        ]
    images, errors, methods = [], [], set()
    is_regression = not hasattr(model, "classes_")  # a fold's regressor does not know the name of its score column
    for row, label in examples:
        try:
            image = prepared.rows.get_row_dataset(row)
            attribution = compute_attribution(model, image, None if is_regression else label, answer_unsure=True)
        except _IMAGE_ERRORS as error:
            errors.append(error)
            continue
        caption = [prepared.dataset.format_row(row), *format_caption(attribution), *_format_statistics(attribution)]
        images.append((render_overlay(attribution), caption))
        methods.add(attribution.method)
    _warn_about_missing_maps(errors)
    if not images:
        # Other errors may contain file names.
        reasons = [f"None are drawn. {error}" for error in errors if isinstance(error, NoAttributionError)]
        return [Gallery(_GALLERY_TITLE, [], reasons[0])] if reasons else []
    notes = [
        "Correct predictions on held-out images.",
        "Red raises the score of the label and blue lowers it; each map has its own scale.",
        *sorted({_METHOD_NOTES.get(method, _CONTRIBUTION_NOTE) for method in methods}),
        "The border, outside the central three quarters of each side, is 44 % of the area and contains little lung.",
    ]
    return [Gallery(_GALLERY_TITLE, images, " ".join(notes))]


def _warn_about_missing_maps(errors: Sequence[Exception]) -> None:
    if errors:
        log.warning(format_message("Cannot draw {}: {}", format_count(len(errors), "attribution map"), errors[0]))


def format_caption(attribution: AttributionMap, is_predicted: bool = True) -> list[str]:
    """Return one line with the label, its probability and whether it is predicted, and one with the method."""
    suffix = "" if is_predicted else ", not predicted"
    return [f"{attribution.label} ({attribution.probability:.2f}){suffix}", f"method: {attribution.method.value}"]


def _format_statistics(attribution: AttributionMap) -> list[str]:
    if np.isnan(attribution.border_fraction):
        lines = ["no evidence found"]
    else:
        lines = [f"{attribution.border_fraction:z.0%} of the red is in the border"]
    remainder_fraction = abs(attribution.remainder) / (abs(attribution.remainder) + np.abs(attribution.map).sum() or 1)
    if remainder_fraction >= _MIN_REPORTED_REMAINDER:
        lines.append(f"{remainder_fraction:.0%} of the contributions are not on the map")
    return lines


def render_overlay(attribution: AttributionMap, is_predicted: bool = True) -> NDArray[np.uint8]:
    """Return the captioned RGB image of `attribution`, tinted red for positive values and blue for negative ones."""
    zoom = max(1, _MIN_LONG_SIDE / max(attribution.map.shape))
    height, width = (round(zoom * side) for side in attribution.map.shape)
    pixels, values = kernels.resize(np.stack([attribution.image, attribution.map]), (height, width))[..., None]
    opacity = _MAX_OPACITY * np.abs(values) / (np.abs(values).max() or 1)
    blended = (1 - opacity) * pixels + opacity * np.where(values > 0, _RED, _BLUE)
    overlay = Image.fromarray(np.rint(255 * blended).astype(np.uint8))
    _draw_caption(overlay, "\n".join(format_caption(attribution, is_predicted)))
    return np.asarray(overlay)


def _draw_caption(overlay: Image.Image, text: str) -> None:
    """Draw `text` in the lower left corner of `overlay`, below the lungs, in a font small enough to fit."""
    canvas = ImageDraw.Draw(overlay)
    font_size = max(overlay.size) / _LINES_PER_SIDE
    margin = font_size / 3
    text_width = canvas.multiline_textbbox((0, 0), text, ImageFont.truetype(_FONT_PATH, font_size))[2]
    font = ImageFont.truetype(_FONT_PATH, max(6, font_size * min(1, (overlay.width - 2 * margin) / text_width)))
    position = margin, overlay.height - margin
    canvas.multiline_text(position, text, "white", font, anchor="ld", stroke_width=2, stroke_fill="black")
