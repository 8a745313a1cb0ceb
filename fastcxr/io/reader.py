"""Reads an image from a path, bytes, a file object, a PIL image or an array, detecting the format by content."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.exceptions import ImageError
from fastcxr.io.image.formats import SIGNATURE_BYTES, detect_format, detect_volume_format
from fastcxr.io.image.geometry import compute_pixel_aspect, is_flipped_by_itk
from fastcxr.io.image.plain_jpeg import decode_plain_jpeg
from fastcxr.io.image.raster import decode_raster
from fastcxr.io.image.samples import Samples
from fastcxr.io.image.types import DecodedImage, ReadOptions, translate_decoder_errors, validate_image_size
from fastcxr.io.locking import acquire_read_lock
from fastcxr.io.sources import is_pillow_image, read_bytes
from fastcxr.io.volume.decoder import decode_slice
from fastcxr.kernels.internal import check_array_convertible, check_images

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr.io.sources import ImageInput


def read_image(
    path: ImageInput, *, bits: int | None = None, exif: bool = True, voi: str = "auto", window: int = 0
) -> NDArray[np.float32]:
    """Read a PNG, JPEG, TIFF, BMP, WebP or DICOM file as grey values in [0, 1], bone bright, at full size.

    Parameters
    ----------
    path : str, path-like, bytes, binary file object or PIL image
        A file object is read from its start. A PIL image gives the same result as its file.
    bits : int, optional
        Number of significant bits in a 16-bit PNG or TIFF, such as 12. By default 65535 is white. DICOM and JPEG
        files declare their bit depth.
    exif : bool
        Apply the EXIF orientation, or DICOM's PatientOrientation.
    voi : {"auto", "window", "none"}
        DICOM's VOI transform. "auto" uses the VOI lookup table if there is one, and otherwise the window.
    window : int
        Zero-based index of the DICOM window or VOI lookup table, if the file has several.

    Returns
    -------
    float32 ndarray of shape (rows, columns)

    Raises
    ------
    OSError
        If the file cannot be opened.
    ImageError
        If the file is corrupt, too large, or not a single greyscale or colour image.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> fastcxr.read_image("phantoms/clear/phantom_000_0.png").shape
    (128, 128)
    """
    try:
        return decode_image(path, ReadOptions(bits, exif, voi, window)).to_float()
    except ImageError as error:
        raise ImageError(f"{_get_source_name(path)}: {error}") from error.__cause__


def _get_source_name(source: object) -> str:
    for name in (source, getattr(source, "filename", None), getattr(source, "name", None)):
        if isinstance(name, (str, os.PathLike)) and name:
            return os.fsdecode(name)
    return f"<{type(source).__name__}>"


def decode_image(source: object, options: ReadOptions) -> DecodedImage:
    """Return the greyscale image in `source`, without converting it to float. This function is thread-safe.

    `source` is a path, bytes, a binary file object, a PIL image or a 2-D array. Error messages omit its name, which the
    caller adds.
    """
    if type(source) is np.ndarray:
        return _convert_array(source)
    if (data := read_bytes(source)) and (plain_image := decode_plain_jpeg(data)):
        return plain_image
    decoded, image_format = decode_source(source, options, as_grey=True, data=data)
    image = decoded.to_image(image_format, options.bits, options.exif) if isinstance(decoded, Samples) else decoded
    if isinstance(decoded, Samples) and options.exif and _has_exif_orientation(image_format, decoded.orientation):
        image = image._replace(exif_orientation=decoded.orientation)
    return image if image_format == "array" else image.reduce_bit_depth()


def _has_exif_orientation(image_format: str, orientation: int) -> bool:
    """Return whether `orientation` is a valid tag of a raster file that ITK-based annotation tools ignore."""
    is_volume = image_format in ("NRRD", "NIfTI", "MetaImage")
    return 1 < orientation <= 8 and not is_volume and not is_flipped_by_itk(image_format, orientation)


def decode_source(
    source: object, options: ReadOptions, as_grey: bool, data: bytes | None = None
) -> tuple[Samples | DecodedImage, str]:
    """Return the decoded content of `source`, and its format. With `as_grey`, colour may be converted to grey.

    `data` is the result of `read_bytes(source)`, if the caller already has it.
    """
    if data is None and (data := read_bytes(source)) is None:
        if not is_pillow_image(source):
            return _convert_array(source), "array"
        from fastcxr.io.image.pillow import extract_samples

        pillow_format = source.format or "PIL"
        with acquire_read_lock(), translate_decoder_errors(pillow_format):
            return extract_samples(source), pillow_format
    if not data:
        raise ImageError("The file is empty. Copy it again from its source.")
    if (image_format := detect_format(data[:SIGNATURE_BYTES])) is None:
        if data.startswith((b"GIF87a", b"GIF89a")):  # not in `detect_format`, so that a directory scan skips masks
            return decode_raster(data, "GIF", options, as_grey), "GIF"
        if volume_format := detect_volume_format(data):
            return _decode_volume_samples(data, volume_format, source), volume_format
        raise ImageError(
            "The data is not a PNG, JPEG, TIFF, BMP, WebP or DICOM file, nor GIF, NRRD, NIfTI or MetaImage. Convert "
            "it to one of these formats; headerless raw pixel data declares no shape, byte order or polarity."
        )
    if image_format == "DICOM":
        from fastcxr.io.dicom.decoder import decode_dicom

        return decode_dicom(data, options), image_format
    return decode_raster(data, image_format, options, as_grey), image_format


def _decode_volume_samples(data: bytes, image_format: str, source: object) -> Samples:
    values, geometry = decode_slice(data, image_format, source)
    spacing = geometry.pixel_spacing
    pixel_aspect = (spacing and compute_pixel_aspect(*spacing)) or 1.0
    return Samples(values[..., None], None, geometry.compute_orientation(), pixel_aspect=pixel_aspect, spacing=spacing)


def _convert_array(source: object) -> DecodedImage:
    try:
        check_array_convertible(source)
        pixels = np.asarray(source)
    except (ValueError, TypeError, RuntimeError) as error:  # ragged lists; tensors on a GPU or with a gradient
        raise ImageError(str(error)) from None
    if pixels.ndim == 3 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim != 2 or pixels.dtype.kind not in "buif" or not pixels.size:
        raise ImageError(
            f"Expected a path or a numeric array of shape (rows, columns), got {type(source).__name__} of shape "
            f"{pixels.shape}. Fill in missing paths, and convert colour to grey."
        )
    validate_image_size(*pixels.shape)
    return DecodedImage(pixels, check_images(pixels.dtype, pixels.shape)[1], "array")
