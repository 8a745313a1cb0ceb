"""Reads the unscaled intensities and the pixel spacing of an image file, for quantitative measurements."""

from __future__ import annotations

import io
import math
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcxr.io.image.formats import SIGNATURE_BYTES, detect_format, detect_volume_format
from fastcxr.io.image.geometry import PixelSpacing, is_flipped_by_itk
from fastcxr.io.image.samples import Samples
from fastcxr.io.image.types import ReadOptions, translate_decoder_errors
from fastcxr.io.reader import decode_source
from fastcxr.io.sources import read_bytes
from fastcxr.io.volume.decoder import decode_slice
from fastcxr.kernels.internal import PngChunks

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MILLIMETRES_PER_JFIF_UNIT = {1: 25.4, 2: 10.0}
_MILLIMETRES_PER_TIFF_UNIT = {2: 25.4, 3: 10.0}


class Intensities(NamedTuple):
    """The values of a file in its stored layout, which `SimpleITK.GetArrayFromImage` also returns."""

    values: NDArray[Any]  # (rows, columns); may be read-only
    spacing: PixelSpacing | None  # of `values`; None if the file declares no physical spacing
    orientation: int  # the EXIF code with which `apply_orientation` gives the layout of `read_image`
    itk_size: tuple[int, ...]  # SimpleITK's GetSize(): (x, y), or (x, y, z) for DICOM and single slices
    itk_spacing: tuple[float, ...]  # SimpleITK's GetSpacing(), which defaults to 1 and may be a print resolution
    itk_origin: tuple[float, ...] | None = None  # () if undeclared; None if the format has no physical geometry
    itk_directions: NDArray[Any] | None = None  # as VolumeGeometry.itk_directions
    is_flipped_by_itk: bool = False  # SimpleITK returns the rows of `values` in reverse order


def read_intensities(source: object) -> Intensities:
    """Return the intensities of `source`, without a display window, scaling, reorientation or resizing.

    `source` is anything that `decode_image` accepts. As in SimpleITK, MONOCHROME1 is inverted, and the rescale of DICOM
    and NIfTI is applied. Colour is converted to grey. A 3-D volume raises ImageError before its data is decoded.
    Error messages omit the name of `source`, which the caller adds.
    """
    if data := read_bytes(source):
        if detect_format(data[:SIGNATURE_BYTES]) == "DICOM":
            return _read_dicom_intensities(data)
        if volume_format := detect_volume_format(data):
            values, geometry = decode_slice(data, volume_format, source)
            orientation = geometry.compute_orientation()
            grid = geometry.sizes, geometry.spacings, geometry.origin, geometry.itk_directions
            return Intensities(values, geometry.pixel_spacing, orientation, *grid)
    # With bits=16, a TIFF of 9 to 15 bits is not scaled to 16.
    decoded, image_format = decode_source(source, ReadOptions(bits=16), as_grey=True, data=data)
    if isinstance(decoded, Samples):
        values, orientation = decoded.to_grey(), decoded.orientation
    else:
        values, orientation = decoded.pixels, 1
    is_flipped = is_flipped_by_itk(image_format, orientation)
    itk_spacing = _read_print_spacing(data, image_format) if data else (1.0, 1.0)
    return Intensities(values, None, orientation, values.shape[::-1], itk_spacing, is_flipped_by_itk=is_flipped)


def _read_dicom_intensities(data: bytes) -> Intensities:
    from fastcxr.io.dicom import attributes, decoder

    values, dataset = decoder.decode_modality_values(data)
    with translate_decoder_errors("DICOM"):
        spacing, orientation = attributes.read_pixel_spacing(dataset), attributes.read_orientation(dataset) or 1
        size, origin = (*values.shape[::-1], 1), tuple(attributes.read_numbers(dataset, "ImagePositionPatient"))
        cosines = attributes.read_numbers(dataset, "ImageOrientationPatient")
        directions = (
            np.array([cosines[:3], cosines[3:], np.cross(cosines[:3], cosines[3:])]) if len(cosines) == 6 else None
        )
        return Intensities(values, spacing, orientation, size, attributes.read_itk_spacing(dataset), origin, directions)


def _read_print_spacing(data: bytes, image_format: str) -> tuple[float, ...]:
    """Return the (x, y) spacing that ITK derives from the metadata of a PNG, JPEG or TIFF file, or else (1, 1)."""
    if image_format == "PNG":
        return _read_png_scale(data)
    unit_length, densities = None, [0.0, 0.0]
    with translate_decoder_errors(image_format):
        if image_format == "JPEG":
            from fastcxr.io.image.jpeg import read_header

            jfif = read_header(data).find_application_segment(b"JFIF\0")
            unit, *densities = struct.unpack_from(">BHH", jfif.ljust(12, b"\0"), 7)
            unit_length = _MILLIMETRES_PER_JFIF_UNIT.get(unit)
        elif image_format == "TIFF":
            import tifffile

            with tifffile.TiffFile(io.BytesIO(data)) as file:
                if "XResolution" in (page := file.pages.first).tags:
                    unit_length = _MILLIMETRES_PER_TIFF_UNIT.get(page.resolutionunit)
                    densities = np.array(page.resolution, np.float32).tolist()  # libtiff returns float32
    return tuple(unit_length / density for density in densities) if unit_length and all(densities) else (1.0, 1.0)


def _read_png_scale(data: bytes) -> tuple[float, ...]:
    """Return the (x, y) spacing in the sCAL chunk, or (1, 1) if it is absent or invalid. ITK ignores its unit byte."""
    try:
        width, height = map(float, PngChunks(data).metadata.get(b"sCAL", b"")[1:].split(b"\0"))
    except ValueError:
        return 1.0, 1.0
    return (width, height) if 0 < width < math.inf and 0 < height < math.inf else (1.0, 1.0)
