"""Decodes the commonest JPEG files with little Python code, because that code holds the GIL."""

from __future__ import annotations

from types import ModuleType

from fastcxr.exceptions import MissingDependencyError
from fastcxr.io.image.types import DecodedImage
from fastcxr.kernels.internal import MAX_PIXELS, is_plain_jpeg


def import_simplejpeg() -> ModuleType:
    try:
        import simplejpeg
    except ImportError as error:
        raise MissingDependencyError(
            "Decoding JPEG requires simplejpeg, which is not installed by default on Python 3.15 and later because it "
            "has no wheel. Run `pip install simplejpeg`, or use Python 3.14."
        ) from error
    return simplejpeg


def decode_plain_jpeg(data: bytes) -> DecodedImage | None:
    """Return the grey image in `data`, or None if it needs the general decoder, which also reports every error."""
    if not is_plain_jpeg(data, MAX_PIXELS):
        return None
    try:
        samples = import_simplejpeg().decode_jpeg(data, "GRAY", strict=True)
    except ValueError:
        return None
    return DecodedImage(samples[..., 0], 255, "JPEG, 8 bits")
