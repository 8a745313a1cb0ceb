"""Decodes a DICOM radiograph: unpacks its pixel cells, extracts their stored values and applies the display."""

from __future__ import annotations

import io
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pydicom

from fastcxr.exceptions import ImageError
from fastcxr.io.dicom.attributes import (
    find_functional_group,
    read_declared_view,
    read_orientation,
    read_pixel_aspect,
    read_pixel_spacing,
)
from fastcxr.io.dicom.display import apply_rescale, choose_display, find_padding_values
from fastcxr.io.dicom.header import is_inflated_size_above
from fastcxr.io.dicom.pixel_data import PixelCells, unpack_cells
from fastcxr.io.image.types import (
    CorruptDataError,
    DecodedImage,
    ReadOptions,
    translate_decoder_errors,
    validate_frame_count,
    validate_image_size,
)
from fastcxr.io.sources import MAX_DEFLATE_RATIO, MAX_FILE_BYTES
from fastcxr.kernels.internal import apply_lookup_table, to_grey

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr._utils.typing import Floats, Indices

_SAMPLE_GRID_SIZE = 48  # rows and columns of the pixel sample on which the contrast of a display is tested


def decode_dicom(data: bytes, options: ReadOptions) -> DecodedImage:
    """Return the greyscale image in the DICOM file `data`, with the display and orientation that `options` select."""
    with translate_decoder_errors("DICOM"):
        dataset, cells = _read_cells(data)
        image = _render_colour(dataset, cells) if cells.codes.ndim == 3 else _render_monochrome(dataset, cells, options)
        orientation = read_orientation(dataset) if options.exif else None
        image = image.apply_geometry(orientation or 1, read_pixel_aspect(dataset), read_pixel_spacing(dataset))
        decoding = image.decoding + ("" if orientation in (None, 1) else ", reoriented")
        return image._replace(
            decoding=decoding, patient_orientation=orientation, declared_view=read_declared_view(dataset)
        )


def decode_modality_values(data: bytes) -> tuple[NDArray[Any], pydicom.Dataset]:
    """Return the rescaled values of the DICOM file `data` in their stored layout, and its dataset.

    As in SimpleITK, MONOCHROME1 is inverted before the rescale, and a modality lookup table is ignored.
    """
    with translate_decoder_errors("DICOM"):
        dataset, cells = _read_cells(data)
        if cells.codes.ndim == 3:
            return _render_colour(dataset, cells).pixels, dataset
        values = _list_stored_values(dataset.BitsStored, bool(dataset.PixelRepresentation))
        if dataset.PhotometricInterpretation == "MONOCHROME1":
            values = values[::-1]
        values, _ = apply_rescale(find_functional_group(dataset, "PixelValueTransformationSequence"), values)
        return _narrow_dtype(values)[_get_value_indices(dataset, cells)][cells.codes], dataset


def _narrow_dtype(values: Floats) -> NDArray[Any]:
    """Return `values` in the smallest integer dtype that represents all of them exactly, or else unchanged."""
    if np.array_equal(values, np.rint(values)):
        for dtype in (np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32):
            if np.iinfo(dtype).min <= values.min() and values.max() <= np.iinfo(dtype).max:
                return values.astype(dtype)
    return values


def _read_cells(data: bytes) -> tuple[pydicom.Dataset, PixelCells]:
    _validate_inflated_size(data)
    dataset = pydicom.dcmread(io.BytesIO(data), force=True)
    _validate_pixel_attributes(dataset)
    if not dataset.BitsStored - 1 <= (dataset.get("HighBit") or -1) < dataset.BitsAllocated:
        dataset.HighBit = dataset.BitsStored - 1
    return dataset, unpack_cells(dataset)


def _validate_inflated_size(data: bytes) -> None:
    """Raise ImageError if pydicom would inflate `data` to more than MAX_FILE_BYTES."""
    if len(data) * MAX_DEFLATE_RATIO > MAX_FILE_BYTES and is_inflated_size_above(io.BytesIO(data), MAX_FILE_BYTES):
        raise ImageError("The inflated size of the DICOM file exceeds the limit of 2 GiB. Downscale the image.")


def _validate_pixel_attributes(dataset: pydicom.Dataset) -> None:
    """Raise unless `dataset` has exactly one frame, with a supported size and pixel format."""
    if "PixelData" not in dataset:
        sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
        class_note = f" ({sop_class.name})" if sop_class and sop_class.keyword else ""
        raise ImageError(
            f"The DICOM object{class_note} has no PixelData element: it is not an integer image, or it is truncated. "
            "Exclude the file, or export it again."
        )
    validate_image_size(dataset.Rows, dataset.Columns)
    validate_frame_count(int(dataset.get("NumberOfFrames") or 1), "DICOM")
    has_supported_colours = dataset.PhotometricInterpretation != "PALETTE COLOR" and dataset.SamplesPerPixel in (1, 3)
    if not has_supported_colours or dataset.BitsAllocated not in (8, 16):
        raise ImageError(
            f"DICOM with PhotometricInterpretation={dataset.PhotometricInterpretation} and "
            f"BitsAllocated={dataset.BitsAllocated} is not supported. Export it as 8-bit or 16-bit MONOCHROME2."
        )
    if not 0 < dataset.BitsStored <= dataset.BitsAllocated:
        raise CorruptDataError(
            f"BitsStored={dataset.BitsStored} is not between 1 and BitsAllocated={dataset.BitsAllocated}"
        )


def _get_value_indices(dataset: pydicom.Dataset, cells: PixelCells) -> Indices:
    """Return, for each possible cell code, its stored value minus the lowest possible one (PS3.5 8.1.1)."""
    is_signed = bool(dataset.PixelRepresentation)
    return _compute_value_indices(cells.codes.itemsize, cells.precision, dataset.BitsStored, dataset.HighBit, is_signed)


@lru_cache(maxsize=8)
def _compute_value_indices(
    cell_bytes: int, precision: int, bits_stored: int, high_bit: int, is_signed: bool
) -> Indices:
    bit_count, shift = bits_stored, high_bit + 1 - bits_stored
    if precision <= high_bit:  # the encoder compressed the stored values instead of the complete cells
        bit_count, shift = min(bits_stored, precision), 0
    indices = (np.arange(256**cell_bytes) >> shift) & (2**bit_count - 1)
    if not is_signed:
        return indices
    sign_bit = 2 ** (bit_count - 1)
    return (indices ^ sign_bit) + (2 ** (bits_stored - 1) - sign_bit)


@lru_cache(maxsize=8)
def _list_stored_values(bits_stored: int, is_signed: bool) -> Floats:
    """Return all possible stored values in ascending order, as a read-only array."""
    values = np.arange(2.0**bits_stored) - (2 ** (bits_stored - 1) if is_signed else 0)
    values.flags.writeable = False
    return values


def _render_colour(dataset: pydicom.Dataset, cells: PixelCells) -> DecodedImage:
    colours = cells.codes
    if dataset.BitsStored < 8 * colours.itemsize or dataset.PixelRepresentation:
        colours = apply_lookup_table(colours, _get_value_indices(dataset, cells).astype(colours.dtype))
    return DecodedImage(to_grey(colours), 2**dataset.BitsStored - 1, "DICOM, colour")


def _render_monochrome(dataset: pydicom.Dataset, cells: PixelCells, options: ReadOptions) -> DecodedImage:
    bits_stored, codes = dataset.BitsStored, cells.codes
    value_indices = _get_value_indices(dataset, cells)
    values = _list_stored_values(bits_stored, bool(dataset.PixelRepresentation))
    is_present = None
    if "PixelPaddingValue" in dataset and find_padding_values(dataset, values).any():
        is_code_present = np.zeros(len(value_indices), dtype=bool)
        is_code_present[codes.ravel()] = True
        is_present = np.zeros(len(values), dtype=bool)
        is_present[value_indices[is_code_present]] = True
    row_step, column_step = (max(1, length // _SAMPLE_GRID_SIZE) for length in codes.shape)
    sample_indices = value_indices[codes[::row_step, ::column_step].ravel()]
    levels, white, rule, has_ignored_step = choose_display(dataset, values, is_present, sample_indices, options)
    decoding = f"DICOM, {bits_stored} bits, {rule}"

    are_codes_indices = value_indices[1] == 1 and value_indices[len(values) - 1] == len(values) - 1
    is_identity = are_codes_indices and levels[-1] == values[-1] and np.array_equal(levels, values)
    has_minimal_dtype = codes.itemsize == (2 if bits_stored > 8 else 1)
    if is_identity and has_minimal_dtype and (len(values) == len(value_indices) or codes.max() < len(values)):
        return DecodedImage(codes, white, decoding, has_ignored_display=has_ignored_step)

    table, white = _quantize_levels(levels, white)
    table = np.tile(table, len(value_indices) // len(table)) if are_codes_indices else table.take(value_indices)
    return DecodedImage(apply_lookup_table(codes, table), white, decoding, has_ignored_display=has_ignored_step)


def _quantize_levels(levels: Floats, white: float) -> tuple[NDArray[np.uint8 | np.uint16], float]:
    """Return `levels` as integers, and the new `white`. Fractional or large levels are rescaled to use 16 bits."""
    gain, rounded = 1.0, np.rint(levels)
    if white > 65535 or not np.array_equal(levels, rounded):
        gain = 2.0 ** np.floor(np.log2(65535 / white))
        np.rint(levels * gain, out=rounded)
    np.minimum(rounded, np.floor(white * gain), out=rounded)
    return rounded.astype(np.uint8 if white * gain <= 255 else np.uint16), float(white * gain)
