"""Converts a mask file or array to the boolean region that is visible in it."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr._utils.messages import format_message, log, mark_public
from fastcxr.exceptions import ImageError
from fastcxr.io.image.formats import SIGNATURE_BYTES, detect_format, detect_volume_format
from fastcxr.io.image.geometry import PixelSpacing, is_transposed
from fastcxr.io.image.samples import Samples
from fastcxr.io.image.types import DecodedImage, ReadOptions
from fastcxr.io.reader import decode_source
from fastcxr.io.sources import read_bytes
from fastcxr.io.volume.decoder import decode_slice
from fastcxr.kernels.internal import to_grey

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MIN_VISIBLE_LEVEL = 64  # a mask with a lower maximum contains label indices, not intensities
# More distinct levels indicate compression or soft edges, unless nearly all of them occur in uniform regions.
_MAX_NOISE_FREE_LEVELS = 16
_MAX_LISTED_LABELS = 10


class DecodedMask(NamedTuple):
    """A mask in the layout of its decoded image."""

    foreground: NDArray[np.bool_]
    spacing: PixelSpacing | None = None
    has_offset: bool = False  # the file declares a non-zero origin, as a mask that is cropped to its content does


def decode_mask(
    source: object, options: ReadOptions, label: int | None, image_orientation: int, exif_orientation: int
) -> DecodedMask:
    """Decode the mask `source`, which may be of any type that `decode_image` accepts.

    In an array, NRRD, NIfTI or MetaImage of integers, the foreground is non-zero. In another file, it differs from the
    background in opacity, colour or intensity. Probabilities, soft edges and JPEG ringing are thresholded at half the
    maximum. If `label` is set, the foreground is instead the pixels with that grey value or palette index.

    A file that declares no orientation has the stored layout of its image, so `image_orientation` is applied.
    The image's `exif_orientation` is applied only to the formats of ITK, which ignores EXIF tags.
    Error messages omit the name of `source`, which the caller adds.
    """
    data = read_bytes(source)
    if data and not detect_format(data[:SIGNATURE_BYTES]) and (volume_format := detect_volume_format(data)):
        values, geometry = decode_slice(data, volume_format, source)
        if geometry.directions is None and volume_format != "MetaImage" and values.shape[0] == values.shape[1]:
            _warn_of_undeclared_axes(volume_format)
        samples = Samples(values[..., None], orientation=geometry.compute_orientation(), spacing=geometry.pixel_spacing)
        if options.exif:
            # ITK places an image without ImageOrientationPatient in the axial plane, whatever its PatientOrientation.
            stored_orientation = exif_orientation if image_orientation == 1 else image_orientation
            orientation = 1 if geometry.is_frontal_or_lateral else stored_orientation
            samples = samples.apply_orientation()._replace(orientation=orientation).apply_orientation()
        return DecodedMask(_select_foreground(samples, "array", label), samples.spacing, geometry.has_offset)
    decoded, image_format = decode_source(source, replace(options, voi="none"), as_grey=False, data=data)
    if isinstance(decoded, DecodedImage):
        orientation = 1 if image_format == "array" or decoded.patient_orientation is not None else image_orientation
        decoded = Samples(decoded.pixels[..., None], orientation=orientation, spacing=decoded.spacing)
    elif decoded.orientation == 1:
        # After a quarter turn, the shape of a mask that is not square shows its layout.
        if exif_orientation != 1 and (not is_transposed(exif_orientation) or len(set(decoded.values.shape[:2])) == 1):
            _warn_of_ambiguous_layout()
        decoded = decoded._replace(orientation=image_orientation)
    samples = decoded.apply_orientation() if options.exif else decoded
    return DecodedMask(_select_foreground(samples, image_format, label), samples.spacing)


@cache  # once per process
def _warn_of_undeclared_axes(image_format: str) -> None:
    log.warning(
        format_message(
            "A square {} mask declares no axis directions, so its first axis is read as the columns, as in ITK. If it "
            "was saved from a (rows, columns) array with NiBabel or pynrrd, it is transposed: save array.T instead.",
            mark_public(image_format),
        )
    )


@cache  # once per process
def _warn_of_ambiguous_layout() -> None:
    log.warning(
        format_message(
            "An image has an EXIF orientation but its mask has none, so the mask is read as upright. If the mask was "
            "drawn on the stored pixels, it is misaligned: copy the image's orientation tag to it."
        )
    )


def _select_foreground(samples: Samples, image_format: str, label: int | None) -> NDArray[np.bool_]:
    values = samples.values
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ImageError("The mask contains NaN or infinity. Use 0 for the background.")
    if image_format == "JPEG" and (label is not None or 0 < values.max() < _MIN_VISIBLE_LEVEL // 4):
        raise ImageError("JPEG compression does not preserve the values of a label mask. Save the original as PNG.")
    if label is not None:
        return _select_label(values, label)
    if image_format == "array":
        plane = values[..., 0]
        has_fractions = plane.dtype.kind == "f" and (plane != np.rint(plane)).any()
        return np.greater(plane, plane.max() / 2) if has_fractions else np.not_equal(plane, 0)
    if samples.palette is not None:
        colours = samples.pad_palette()[values[..., 0]]
        values = values[..., :1] if (colours == colours[0, 0]).all() else colours
    elif samples.zero_is_white:
        values = values.max() - values[..., :1]
    return _find_foreground(values)


def _select_label(values: NDArray[Any], label: int) -> NDArray[np.bool_]:
    if _has_colour(values):
        raise ImageError(
            f"Label {label} cannot be selected, because the mask contains RGB colours. "
            "Save the labels as grey values or palette indices."
        )
    foreground: NDArray[np.bool_] = values[..., 0] == label
    if not foreground.any():
        labels = np.unique(values[..., 0]).tolist()
        label_list = ", ".join(map(str, labels[:_MAX_LISTED_LABELS]))
        ellipsis = ", …" if len(labels) > _MAX_LISTED_LABELS else ""
        raise ImageError(f"The mask has no pixel of label {label}, only of {label_list}{ellipsis}. Choose one of them.")
    return foreground


def _has_colour(values: NDArray[Any]) -> bool:
    return values.shape[2] > 2 and any((values[..., 0] != values[..., channel]).any() for channel in (1, 2))


def _find_foreground(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return the pixels of `values`, of shape (rows, columns, channels), that differ from the background."""
    if values.shape[2] in (1, 3):
        return _threshold_contrast(_compute_contrast(values))
    colours, alpha = values[..., :-1], values[..., -1]
    if alpha.min() == alpha.max():
        return _find_foreground(colours)
    is_opaque = _threshold_contrast(alpha * (alpha > alpha.min()))
    # Transparent pixels are the background, unless they are only the margin of a plot with a dark background.
    opaque_luma = to_grey(colours)[is_opaque]
    dark_fraction = np.mean(opaque_luma <= opaque_luma.max() / 8)
    if dark_fraction < 0.5 or opaque_luma.min() == opaque_luma.max():
        return is_opaque
    background = colours[is_opaque][opaque_luma.argmin()]
    return is_opaque & _find_foreground(np.where(is_opaque[..., None], colours, background))


def _compute_contrast(values: NDArray[Any]) -> NDArray[Any]:
    """Return each pixel's distance from the background, which in a grey mask is black unless the border is white."""
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]]).astype(np.float32)
    if not _has_colour(values):
        grey = values[..., 0]
        minimum, maximum = float(grey.min()), float(grey.max())
        is_label_mask = grey.dtype.kind != "f" and maximum < _MIN_VISIBLE_LEVEL
        if not is_label_mask and minimum < 0.75 * maximum <= border.min():
            return maximum - grey.astype(np.float32)
        if minimum in (0, maximum) or is_label_mask:
            return np.abs(grey)
        return grey.astype(np.float32) - minimum
    background = np.median(border, axis=0)
    matches_background = np.abs(border - background).max(axis=1) <= float(values.max()) / 16
    if np.mean(matches_background) < 0.75:  # the border is not uniform, so use the darkest colour
        background = values.reshape(-1, 3)[to_grey(values).argmin()].astype(np.float32)
    return np.maximum.reduce([np.abs(values[..., channel] - background[channel]) for channel in range(3)])


def _threshold_contrast(contrast: NDArray[Any]) -> NDArray[np.bool_]:
    """Threshold `contrast` at half the lowest level of any uniform region. Other levels are edges, ringing or noise."""
    maximum = float(contrast.max())
    is_positive: NDArray[np.bool_] = contrast > 0
    if np.count_nonzero(contrast == maximum) == np.count_nonzero(is_positive):
        return is_positive
    levels = np.unique(contrast[is_positive])
    if maximum < _MIN_VISIBLE_LEVEL and (levels == np.rint(levels)).all():
        return is_positive

    interior = contrast[1:-1, 1:-1]
    neighbours = contrast[:-2, 1:-1], contrast[2:, 1:-1], contrast[1:-1, :-2], contrast[1:-1, 2:]
    is_uniform = np.all([interior == neighbour for neighbour in neighbours], axis=0)
    region_levels, areas = np.unique(interior[is_uniform], return_counts=True)
    if len(levels) <= max(_MAX_NOISE_FREE_LEVELS, 1.1 * np.count_nonzero(region_levels)):
        return contrast >= min(region_levels[region_levels > 0], default=levels[0]) / 2
    is_bright = region_levels >= maximum / 4
    is_large = areas >= areas[is_bright].max(initial=0) / 100
    return contrast >= min(region_levels[is_bright & is_large], default=maximum) / 2
