"""Finds and hashes the files of an ONNX model, whose weights may be in external data files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fastcxr._utils.messages import require_extra
from fastcxr.exceptions import InputError

_LOCATION_KEY = b"\x0a\x08location"  # the serialised key that every external tensor has


class OnnxHashes(NamedTuple):
    graph: str  # of the .onnx file alone
    weights: str  # of all files; equal to `graph` for a self-contained model


def get_onnx_cache_key(path: Path) -> str:
    """Return a string that changes when the model at `path` or one of its external data files does."""
    return " ".join(map(_get_file_stat, [path, *_find_external_files(path, _get_file_stat(path))]))


def compute_onnx_hashes(path: Path) -> OnnxHashes:
    graph_hash = _hash_file(path)
    external_hashes = [_hash_file(file) for file in _find_external_files(path, _get_file_stat(path))]
    combined_hash = hashlib.sha256("".join([graph_hash, *external_hashes]).encode()).hexdigest()
    return OnnxHashes(graph_hash, combined_hash if external_hashes else graph_hash)


def _get_file_stat(path: Path) -> str:
    stat = os.stat(path)
    # Retrained weights have the same size, and a copy may preserve the modification time.
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _hash_file(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _find_external_files(path: Path, file_stat: str) -> list[Path]:
    files = [path.parent / location for location in _read_external_locations(path, file_stat)]
    for file in files:
        if not file.is_file():
            raise InputError(f"The external weights file {file} of {path} does not exist. Copy it with the model.")
    return files


@lru_cache(maxsize=8)
def _read_external_locations(path: Path, file_stat: str) -> list[str]:
    """Return the relative paths of the external data files. `file_stat` is part of the cache key."""
    content = path.read_bytes()
    if _LOCATION_KEY not in content:
        return []
    require_extra("deep", "onnx", "An ONNX file with external weights")
    import onnx

    try:
        model = onnx.load_model_from_string(content)
    except Exception as error:  # protobuf's DecodeError
        raise InputError(f"Cannot parse the ONNX file {path} ({error}). Export or copy it again.") from error
    tensors = [tensor for tensor in _iterate_tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    return sorted({entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"})


def _iterate_tensors(message: Any) -> Iterator[Any]:
    """Yield every TensorProto in a protobuf `message`: initialisers, attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _iterate_tensors(child)
