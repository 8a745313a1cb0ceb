"""Reads NIfTI-1 and NIfTI-2, optionally in gzip, with NiBabel's header classes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from fastcxr.io.image.formats import read_nifti_header
from fastcxr.io.volume.header import VolumeGeometry
from fastcxr.io.volume.payload import MAX_HEADER_BYTES, decompress_payload, parse_values

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MILLIMETRES_PER_UNIT = {1: 1e3, 3: 1e-3}  # by the low bits of xyzt_units
_RAS_TO_LPS = (-1, -1, 1)


def _parse_header(data: bytes) -> Nifti1Header:
    block = read_nifti_header(data)
    return (Nifti1Header if len(block) == Nifti1Header.sizeof_hdr else Nifti2Header)(block, check=False)


def read_geometry(data: bytes) -> VolumeGeometry:
    header = _parse_header(data)
    sizes = tuple(map(int, header.get_data_shape()))
    while len(sizes) > 3 and sizes[-1] == 1:
        sizes = sizes[:-1]
    spacings = np.abs(header["pixdim"][1 : 1 + len(sizes)].astype(float))
    spacings = np.where(spacings > 0, spacings * _MILLIMETRES_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0), 1.0)
    directions, origin = None, ()
    if header["sform_code"] or header["qform_code"]:
        affine = header.get_best_affine()[:3]
        origin = tuple((affine[:, 3] * _RAS_TO_LPS).tolist())
        directions = np.zeros((max(3, len(sizes)), 3))
        directions[:3] = affine[:, :3].T * _RAS_TO_LPS
        # Scripts pass np.eye(4), possibly scaled, as a placeholder. Applying it would rotate the slice by 180°.
        if np.array_equal(np.sign(affine), np.eye(3, 4)):
            return VolumeGeometry(sizes, tuple(spacings.tolist()), None, origin, placeholder_directions=directions)
    return VolumeGeometry(sizes, tuple(spacings.tolist()), directions, origin)


def read_values(data: bytes, shape: tuple[int, int], path: str | None) -> NDArray[Any]:
    header = _parse_header(data)
    dtype = header.get_data_dtype()
    if dtype.kind not in "uif":
        raise NotImplementedError(f"The NIfTI data type {dtype} is not a real scalar")
    if data.startswith(b"\x1f\x8b"):
        data = decompress_payload(data, "gzip", math.prod(shape) * dtype.itemsize + MAX_HEADER_BYTES)
    values = parse_values(data, dtype, shape, max(header.get_data_offset(), header.single_vox_offset))
    slope, intercept = header.get_slope_inter()
    if slope is None or (slope, intercept) == (1, 0):
        return values
    return (values * np.float64(slope) + intercept).astype(np.float64 if dtype.char == "d" else np.float32)
