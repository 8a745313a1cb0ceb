"""The constants, checksums and metadata of the store format. See docs/file-formats.md."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from fastcxr._utils.typing import StrPath

if TYPE_CHECKING:
    from numpy.typing import NDArray

FORMAT = "fastcxr-features"
FORMAT_VERSION = 3
OUTCOME_FIELDS = ("error", "fingerprint", "decoding", "rows", "columns", "flat", "stamp", "lungs", "view")
ROW_ARRAYS = ("features", "signatures", "outcomes")
CHECKSUMS = "checksums"  # for each chunk of rows: its key, then the CRC-32C of its file in each of ROW_ARRAYS


def hash_payload(payload: NDArray[np.uint8]) -> str:
    return xxhash.xxh3_64_hexdigest(payload.data)


def compute_checksum(document: object) -> int:
    """Return the CRC-32 of the JSON serialization of `document`."""
    return zlib.crc32(json.dumps(document).encode())


def read_metadata(node: StrPath) -> dict[str, Any]:
    """Return the metadata of the Zarr group or array at `node`, or an empty dict if it is missing or corrupt."""
    try:
        return dict(json.loads(Path(node, "zarr.json").read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def read_description(path: StrPath) -> dict[str, Any] | None:
    """Return the Zarr attributes of the store at `path`: empty if they are corrupt, None if it is not a store."""
    description = read_metadata(path).get("attributes", {})
    if description.get("format") == FORMAT:
        return description
    return {} if all(Path(path, name, "zarr.json").exists() for name in ROW_ARRAYS) else None
