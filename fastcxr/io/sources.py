"""Reads the bytes of an image file from a path, a URL, an archive member, a buffer, a file object or a PIL image."""

from __future__ import annotations

import io
import os
from typing import IO, TYPE_CHECKING, BinaryIO, TypeAlias, TypeGuard, cast

from fastcxr._utils.optional_types import is_instance
from fastcxr.exceptions import ImageError
from fastcxr.io import filesystem
from fastcxr.io.locking import acquire_read_lock
from fastcxr.io.urls import is_url

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

    from fastcxr._utils.typing import StrPath

    ImageInput: TypeAlias = StrPath | bytes | bytearray | memoryview | IO[bytes] | Image | ArrayLike

MAX_FILE_BYTES = 2**31 - 1
MAX_DEFLATE_RATIO = 1032  # uncompressed size divided by compressed size
_READ_BLOCK_BYTES = 2**24
_LAZY_PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")  # the supported formats that Pillow decodes lazily


def is_path(source: object) -> TypeGuard[StrPath]:
    return isinstance(source, (str, os.PathLike))


def is_pillow_image(source: object) -> TypeGuard[Image]:
    """Return whether `source` is a PIL image, without importing Pillow."""
    return is_instance(source, "PIL.Image", "Image")


def read_bytes(source: object) -> bytes | None:
    """Return the encoded content of `source`, or None if it is an array or a decoded PIL image."""
    if is_url(source):
        info, content = filesystem.read_url(str(source), MAX_FILE_BYTES)
        _validate_file_size(info.size)
        assert content is not None
        return bytes(content)
    if isinstance(source, (str, os.PathLike)):
        if (data := filesystem.read_small_file(source)) is not None:
            return data
        if (size := filesystem.get_size(source)) is None:
            raise ImageError("The path is a directory or a device, not a regular file. Pass the path of an image file.")
        _validate_file_size(size)
        return filesystem.read_file(source, size)
    if isinstance(source, (bytes, bytearray, memoryview)):
        _validate_file_size(memoryview(source).nbytes)
        return bytes(source)
    if is_pillow_image(source):
        with acquire_read_lock():
            # Pillow would reduce 16-bit colour to 8 bits, and compute the luma of a JPEG from its rounded RGB.
            file = _get_undecoded_file(cast("ImageFile", source))
            return None if file is None else _read_file_object(file)
    if is_file_object(source):
        with acquire_read_lock():
            return _read_file_object(source)
    return None


def _get_undecoded_file(image: ImageFile) -> IO[bytes] | None:
    """Return the file of `image` if it has one frame that Pillow has neither decoded nor downscaled, or else None."""
    if not (getattr(image, "tile", None) and image.format in _LAZY_PILLOW_FORMATS and not image.decoderconfig):
        return None
    if image.fp is None or getattr(image.fp, "closed", False):
        raise ImageError(
            "The file of the PIL image was closed before it was read. Call load() before closing it, or pass its path."
        )
    return None if getattr(image, "is_animated", False) else image.fp


def _read_file_object(file: IO[bytes]) -> bytes:
    """Return the content of `file` from offset 0, and restore its position so that it can be read again."""
    if isinstance(file, io.TextIOBase):
        raise ImageError("The file is open in text mode. Open it with mode 'rb'.")
    if getattr(file, "closed", False):
        raise ImageError("The file is closed. Pass an open file, a path or bytes.")
    position = file.tell() if hasattr(file, "seekable") and file.seekable() else None
    if position is not None:
        file.seek(0)
    blocks, byte_count = [], 0
    while block := file.read(_READ_BLOCK_BYTES):
        blocks.append(block)
        byte_count += len(block)
        _validate_file_size(byte_count)
    if position is not None:
        file.seek(position)
    return b"".join(blocks)


def _validate_file_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ImageError(f"The file size of {byte_count:,} bytes exceeds the limit of 2 GiB. Downscale the image.")


def is_file_object(source: object) -> TypeGuard[BinaryIO]:
    """Return whether `source` can be read like a file. Wrappers such as tempfile's share no base class."""
    return hasattr(source, "read")
