"""Reads NRRD with pynrrd."""

from __future__ import annotations

import io
import math
from typing import TYPE_CHECKING, Any

import nrrd
import numpy as np

from fastcxr.io.volume.header import VolumeGeometry, pad_directions
from fastcxr.io.volume.payload import MAX_HEADER_BYTES, decompress_payload, read_detached_file

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_SAMPLE_BYTES = 8
_LPS_SIGNS = {"right-anterior-superior": (-1, -1, 1), "left-anterior-superior": (1, -1, 1)}
_LPS_SIGNS |= {"ras": (-1, -1, 1), "las": (1, -1, 1)}
_MILLIMETRES_PER_UNIT = {"m": 1e3, "cm": 10.0, "um": 1e-3, "micron": 1e-3, "microns": 1e-3}


def read_geometry(data: bytes) -> VolumeGeometry:
    header = nrrd.read_header(io.BytesIO(data[:MAX_HEADER_BYTES]))
    sizes = tuple(header["sizes"].tolist())
    spacings, directions = np.abs(header.get("spacings", np.ones(len(sizes)))), None
    signs = _LPS_SIGNS.get(header.get("space", "").lower().removesuffix("-time"), (1, 1, 1))
    if "space directions" in header:
        directions = pad_directions(np.asarray(header["space directions"], float)) * signs
        spacings = np.linalg.norm(directions, axis=1)
    unit = next(filter(None, header.get("space units") or header.get("units") or []), "mm")
    spacings = np.where(spacings > 0, spacings * _MILLIMETRES_PER_UNIT.get(unit, 1.0), 1.0)
    origin = tuple(sign * value for sign, value in zip(signs, header.get("space origin", ()), strict=False))
    return VolumeGeometry(sizes, tuple(spacings.tolist()), directions, origin)


def read_data_file_name(data: bytes) -> str | None:
    """Return the name of the separate data file, or None if the values follow the header."""
    return _pop_data_file_name(nrrd.read_header(io.BytesIO(data[:MAX_HEADER_BYTES])))


def _pop_data_file_name(header: dict[str, Any]) -> str | None:
    name: str | None = header.pop("data file", None) or header.pop("datafile", None)
    return name and name.removeprefix("./")


def read_values(data: bytes, shape: tuple[int, int], path: str | None) -> NDArray[Any]:
    file = io.BytesIO(data)
    header = nrrd.read_header(file)
    if name := _pop_data_file_name(header):
        file = io.BytesIO(read_detached_file(name, path))
    if header["encoding"] in ("gzip", "gz", "bzip2", "bz2"):  # pynrrd would decompress without a limit
        for _ in range(min(header.pop("line skip", 0) or header.pop("lineskip", 0), len(data))):
            file.readline()
        max_bytes = math.prod(shape) * _MAX_SAMPLE_BYTES + MAX_HEADER_BYTES
        is_gzip = header["encoding"] in ("gzip", "gz")
        file = io.BytesIO(decompress_payload(file.read(), "gzip" if is_gzip else "bzip2", max_bytes))
        header["encoding"] = "raw"
    return np.reshape(nrrd.read_data(header, file, index_order="C"), shape)
