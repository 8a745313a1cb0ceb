"""The DICOM greyscale pipeline (PS3.3 C.11): the modality, VOI and presentation transforms, in that order.

The transforms are applied to an array of all possible stored values, so the pixels need at most one table lookup.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr.io.dicom.attributes import find_functional_group, read_numbers
from fastcxr.io.dicom.lookup_table import read_lookup_table

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from pydicom import Dataset

    from fastcxr._utils.typing import Flags, Floats, Indices
    from fastcxr.io.image.types import ReadOptions

# A transform must preserve this many distinct values, and this fraction of the pixels outside the background.
_MIN_DISTINCT_VALUES = 8
_MIN_PRESERVED_FRACTION = 0.2


class Display(NamedTuple):
    """A mapping from stored values to output levels."""

    levels: Floats  # for each stored value, from 0 to `white`; a linear mapping has one level per stored value
    white: float
    rule: str  # a description that stores record
    has_ignored_step: bool = False  # a window or lookup table was ignored, as it removes the contrast


def choose_display(
    dataset: Dataset, values: Floats, is_present: Flags | None, sample_indices: Indices, options: ReadOptions
) -> Display:
    """Return the first display of `dataset` that preserves contrast. Its `rule` also names the first ignored one.

    `values` are all possible stored values. `is_present` marks those that occur, and is None if the file declares no
    padding. `sample_indices` are the indices into `values` of a sample of the pixels.
    """
    is_padding = find_padding_values(dataset, values)
    is_included = np.ones(len(values), dtype=bool)  # the values that determine the range if there is no window
    if is_present is not None and (is_present & is_padding).any():
        if (is_present & ~is_padding).any():
            is_included = is_present & ~is_padding
        else:
            is_padding = ~is_included
    sample_indices = sample_indices[~is_padding[sample_indices]]

    ignored_rule = None
    for candidate, note in _iterate_displays(dataset, values, is_included, options):
        display = candidate._replace(rule=candidate.rule + note) if note else candidate
        if _preserves_contrast(candidate.levels[sample_indices], candidate.white, sample_indices):
            break
        ignored_rule = ignored_rule or candidate.rule
    if ignored_rule:
        display = display._replace(rule=display.rule + _format_ignored_note(ignored_rule), has_ignored_step=True)

    display = _apply_presentation_transform(dataset, display, sample_indices)
    display = _apply_intensity_sign(dataset, display)
    if is_padding.any():
        display.levels[is_padding] = display.levels[is_included].min()
    return display


def find_padding_values(dataset: Dataset, values: Floats) -> Flags:
    """Return a mask of the `values` from PixelPaddingValue to PixelPaddingRangeLimit."""
    attributes = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if attributes[0] is None:
        return np.zeros(len(values), dtype=bool)
    bounds = [bound for bound in attributes if bound is not None]
    if dataset.PixelRepresentation:  # writers often encode the padding of a signed image as unsigned
        bounds = [bound - 65536 if bound > 32767 else bound for bound in bounds]
    return (values >= min(bounds)) & (values <= max(bounds))


def _format_ignored_note(rule: str) -> str:
    """Return the note that `rule` was ignored. Stores record it, and store/migration.py matches "would hide"."""
    return f" ({rule} would hide the picture)"


def _preserves_contrast(output_levels: Floats, white: float, input_levels: NDArray[Any]) -> bool:
    """Return whether `output_levels`, quantized to 16 bits, retain enough of the variation in `input_levels`."""
    if np.array_equal(output_levels, input_levels):
        return True
    quantized = np.rint(output_levels * (65535 / white))
    input_counts = np.sort(np.unique(input_levels, return_counts=True)[1])
    output_counts = np.sort(np.unique(quantized, return_counts=True)[1])
    if len(input_counts) < 4 * _MIN_DISTINCT_VALUES:  # a mask or a chart
        return len(output_counts) >= min(2, len(input_counts))
    if len(output_counts) < _MIN_DISTINCT_VALUES:
        return False
    # The two most frequent values are the background or saturated.
    return output_counts[:-2].sum() >= _MIN_PRESERVED_FRACTION * input_counts[:-2].sum()


def _iterate_displays(
    dataset: Dataset, values: Floats, is_included: Flags, options: ReadOptions
) -> Iterator[tuple[Display, str]]:
    """Yield the displays in order of preference, each with a note to append to its rule. The last one is lossless."""
    modality_group = find_functional_group(dataset, "PixelValueTransformationSequence")
    modality_values, step = _apply_modality_transform(modality_group, values)
    voi_group = find_functional_group(dataset, "FrameVOILUTSequence")
    if options.voi == "auto" and (items := voi_group.get("VOILUTSequence")):
        index = min(options.window, len(items) - 1)
        if table := read_lookup_table(items[index]):
            yield Display(table.map_values(modality_values), table.white, f"VOI table {index}"), ""
    window = None if options.voi == "none" else _apply_window(voi_group, modality_values, step, options.window)
    if window:
        yield window, ""
    rule = "stored range" if is_included.all() else "range without padding"
    note = "" if options.voi == "none" or window else " (no usable window)"
    yield _make_linear_display(modality_values, *_compute_range(modality_values, is_included), step, rule), note
    yield _make_linear_display(values, *_compute_range(values, is_included), 1, "unscaled values"), ""


def _compute_range(values: Floats, is_included: Flags) -> tuple[float, float]:
    included_values = values if is_included.all() else values[is_included]
    return included_values.min(), included_values.max()


def _apply_modality_transform(dataset: Dataset, values: Floats) -> tuple[Floats, float]:
    """Return `values` after the modality lookup table or rescale, and the step between adjacent output values."""
    if (items := dataset.get("ModalityLUTSequence")) and (table := read_lookup_table(items[0])):
        return table.map_values(values), 1
    return apply_rescale(dataset, values)


def apply_rescale(dataset: Dataset, values: Floats) -> tuple[Floats, float]:
    """Return `values` after RescaleSlope and RescaleIntercept, and the step between adjacent output values."""
    keywords = "RescaleSlope", "RescaleIntercept"
    slope, intercept = (next(iter(read_numbers(dataset, keyword, strict=True)), 0) for keyword in keywords)
    slope = slope if slope and np.isfinite(slope) else 1
    intercept = intercept if np.isfinite(intercept) else 0
    rescaled = values if (slope, intercept) == (1, 0) else values * slope + intercept
    return rescaled, abs(slope)


def _apply_window(dataset: Dataset, values: Floats, step: float, window_index: int) -> Display | None:
    """Return the display for window `window_index`, limited to the last one, or None if it is absent or invalid."""
    windows = list(zip(read_numbers(dataset, "WindowCenter"), read_numbers(dataset, "WindowWidth"), strict=False))
    function = dataset.get("VOILUTFunction") or "LINEAR"
    if not windows:
        return None
    index = min(window_index, len(windows) - 1)
    centre, width = windows[index]
    width_bound = 1 if function == "LINEAR" else 0
    if not (np.isfinite(windows[index]).all() and width > width_bound):
        return None
    if function == "SIGMOID":
        return Display(32767.5 * (1 + np.tanh(2 * (values - centre) / width)), 65535, f"sigmoid window {index}")
    minimum = centre - width / 2
    maximum = centre + width / 2 - (0 if function == "LINEAR_EXACT" else 1)
    return _make_linear_display(values, minimum, maximum, step, f"window {index}")


def _make_linear_display(values: Floats, minimum: float, maximum: float, step: float, rule: str) -> Display:
    """Return the display that maps `minimum` to black and `maximum` to white, with one level per `step`."""
    levels = np.clip(values, minimum, maximum)
    levels -= minimum
    return Display(levels if step == 1 else levels / step, float(maximum - minimum) / step or 1, rule)


def _apply_presentation_transform(dataset: Dataset, display: Display, sample_indices: Indices) -> Display:
    """Apply the presentation lookup table to `display`, and invert at most once: a decreasing table already inverts."""
    levels, white, rule, has_ignored_step = display
    invert = dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    if (items := dataset.get("PresentationLUTSequence")) and (table := read_lookup_table(items[0])):
        # The table spans the full output range of the VOI transform (C.11.6.1).
        output_levels = table.entries[np.rint(levels * ((len(table.entries) - 1) / white)).astype(np.intp)]
        if _preserves_contrast(output_levels[sample_indices], table.white, levels[sample_indices]):
            levels, white, rule = output_levels, table.white, f"{rule}, presentation table"
            invert = invert and table.entries[0] <= table.entries[-1]
        else:
            rule += _format_ignored_note("the presentation table")
            has_ignored_step = True
    if invert:
        levels, rule = white - levels, f"{rule}, inverted"
    return Display(levels, white, rule, has_ignored_step)


def _apply_intensity_sign(dataset: Dataset, display: Display) -> Display:
    """Invert `display` if it would render bone dark in a FOR PROCESSING image (PS3.3 C.8.11.3.1.2)."""
    sign = dataset.get("PixelIntensityRelationshipSign")
    if sign not in (1, -1) or not _is_for_processing(dataset):
        return display
    levels, white, rule, has_ignored_step = display
    is_bone_low = sign == 1  # low stored values mean a low beam intensity
    if is_bone_low != (levels[-1] > levels[0]):
        return display
    return Display(white - levels, white, f"{rule}, polarity reversed for processing", has_ignored_step)


def _is_for_processing(dataset: Dataset) -> bool:
    if intent := dataset.get("PresentationIntentType"):
        return bool(intent == "FOR PROCESSING")
    return "For Processing" in getattr(dataset.get("SOPClassUID"), "name", "")
