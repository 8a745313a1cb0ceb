"""Recognizes the supported image formats by file name suffix or by signature."""

import re
import zlib

SIGNATURE_BYTES = 132
RASTER_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
IMAGE_SUFFIXES = (*RASTER_SUFFIXES, ".dcm", ".dicom")
MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".gif", ".seg.nrrd", ".nrrd", ".nhdr", ".nii", ".nii.gz", ".mha", ".mhd")
_NIFTI_1_BYTES, _NIFTI_2_BYTES = 348, 540
_TEXT_HEADER_BYTES = 2**12


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def remove_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def remove_mask_suffix(name: str) -> str:
    return next((name[: -len(suffix)] for suffix in MASK_SUFFIXES if name.lower().endswith(suffix)), name)


def detect_format(head: bytes) -> str | None:
    """Return the format whose signature matches `head`, the first SIGNATURE_BYTES of a file, or else None."""
    if head[128:132] == b"DICM":  # first, because a DICOM preamble may be a TIFF header
        return "DICOM"
    if head.startswith(b"\x89PNG\r\n\x1a\n"):
        return "PNG"
    if head.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "TIFF"
    if head.startswith(b"RIFF") and head[8:12] == b"WEBP":
        return "WebP"
    if head.startswith(b"BM") and head[15:18] == b"\0\0\0":
        return "BMP"
    # Without its preamble, DICOM starts with an element of the file meta or the identifying group.
    if head.startswith((b"\x02\0", b"\x08\0", b"\0\x08")):
        return "DICOM"
    return None


def detect_volume_format(data: bytes) -> str | None:
    """Return "NRRD", "NIfTI" or "MetaImage" if the file that starts with `data` has that format, or else None.

    These are separate from `detect_format`, so that a directory scan does not mistake masks for images.
    """
    if data.startswith(b"NRRD000"):
        return "NRRD"
    if re.match(rb"\w+ *=", data) and re.search(rb"(?m)^NDims *=", data[:_TEXT_HEADER_BYTES]):
        return "MetaImage"
    return "NIfTI" if read_nifti_header(data) else None


def read_nifti_header(data: bytes) -> bytes:
    """Return the header of a single-file NIfTI image, which may be in gzip, or b"" for any other `data`."""
    if data.startswith(b"\x1f\x8b"):
        try:
            data = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(data, _NIFTI_2_BYTES)
        except zlib.error:
            return b""
    if data[_NIFTI_1_BYTES - 4 : _NIFTI_1_BYTES] == b"n+1\0":
        return data[:_NIFTI_1_BYTES]
    return data[:_NIFTI_2_BYTES] if data[4:8] == b"n+2\0" else b""
