"""Dispatches to the NRRD, NIfTI or MetaImage reader, which is imported on first use."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastcxr.exceptions import ImageError
from fastcxr.io.image.types import translate_decoder_errors
from fastcxr.io.sources import is_path, read_bytes
from fastcxr.io.volume.payload import resolve_detached_path

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fastcxr._utils.typing import StrPath
    from fastcxr.io.volume.header import VolumeGeometry

_DETACHED_HEADER_FORMATS = {"nhdr": "NRRD", "mhd": "MetaImage"}  # by file extension


def decode_slice(data: bytes, image_format: str, source: object) -> tuple[NDArray[Any], VolumeGeometry]:
    """Return the stored (rows, columns) values of the file `data`, which was read from `source`, and its geometry."""
    reader = import_module(f"fastcxr.io.volume.{image_format.lower()}")
    path = os.fsdecode(source) if is_path(source) else None
    with translate_decoder_errors(image_format):
        geometry: VolumeGeometry = reader.read_geometry(data)
        geometry.validate_single_slice(image_format)
        values = reader.read_values(data, geometry.shape, path)
    return values.astype(values.dtype.newbyteorder("=")), geometry


def find_detached_data_path(path: StrPath) -> str | None:
    """Return the path of the data file that the .nhdr or .mhd file `path` names. For any other file, return None."""
    path = os.fspath(path)
    if not (image_format := _DETACHED_HEADER_FORMATS.get(path.rpartition(".")[2].lower())):
        return None
    reader = import_module(f"fastcxr.io.volume.{image_format.lower()}")
    try:
        with translate_decoder_errors(image_format):
            name = reader.read_data_file_name(read_bytes(path))
        return resolve_detached_path(name, path) if name else None
    except ImageError:  # decoding the file reports it
        return None
