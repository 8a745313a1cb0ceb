"""Creation, replacement and chunk-wise writing of feature stores.

A writer may be suspended at any point while another replaces the store, and file locks may not work. Two rules hold:

- A chunk is staged under a random name inside the store, the store's identity is verified, and only then is the file
  renamed. A store that replaces this one later lacks the staged file, so the rename fails.
- The array `checksums` binds each chunk's files to each other and to the store's identity. Readers verify it.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr import __version__, kernels
from fastcxr.exceptions import StoreError
from fastcxr.features.perceptual_hash import PERCEPTUAL_HASH_LENGTH
from fastcxr.io.image.types import ImageRecord
from fastcxr.io.output import copy_permissions, sync_paths
from fastcxr.store.codecs import ChunkCodec
from fastcxr.store.format import (
    CHECKSUMS,
    FORMAT,
    FORMAT_VERSION,
    OUTCOME_FIELDS,
    ROW_ARRAYS,
    compute_checksum,
    hash_payload,
    read_description,
    read_metadata,
)
from fastcxr.store.migration import encode_image_record
from fastcxr.store.reader import CorruptStoreError, FeatureStore, StoreChangedError, format_reextract_hint

if TYPE_CHECKING:
    from numpy.typing import NDArray


MIN_CHUNK_ROWS = 8  # unless rows are very wide
_MAX_CHUNK_ROWS = 256
_TARGET_CHUNK_COUNT = 64
_CHUNK_BYTES = 2**23
_TEXT_CHUNK_LENGTH = 16_384
StaticArray = Sequence[str] | bytes

_DIMENSION_NAMES = {  # required by xarray
    "features": ("row", "feature"),
    "feature_names": ("feature",),
    "signatures": ("row", "signature"),
    "outcomes": ("row", "outcome"),
    "model": ("byte",),
    CHECKSUMS: ("chunk", "checksum"),
}


@dataclass(frozen=True)
class StoreManifest:
    """The rows of a store, and their provenance."""

    columns: dict[str, list[str]]
    paths: list[str]
    roles: dict[str, str]
    label_separator: str
    sha256: str | None
    root: str
    filters: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.paths)


def get_static_arrays(
    manifest: StoreManifest, feature_names: list[str], model_bytes: bytes | None
) -> dict[str, StaticArray]:
    """Return the content of the arrays that are written once, before any image is read, by array name."""
    arrays: dict[str, StaticArray] = {
        f"manifest/{index}": values for index, values in enumerate(manifest.columns.values())
    }
    arrays |= {"files": manifest.paths, "feature_names": feature_names}
    if model_bytes is not None:
        arrays["model"] = model_bytes
    return arrays


def _compute_chunk_rows(row_count: int, feature_count: int) -> int:
    """Return the number of rows per chunk.

    Small chunks balance the load between workers and lose little work when interrupted. Large chunks need fewer files.
    """
    preferred_rows = max(MIN_CHUNK_ROWS, -(-row_count // _TARGET_CHUNK_COUNT))
    return max(1, min(preferred_rows, _MAX_CHUNK_ROWS, _CHUNK_BYTES // (4 * feature_count)))


def create_store(
    path: Path,
    manifest: StoreManifest,
    feature_names: list[str],
    settings: dict[str, Any],
    model_bytes: bytes | None,
    replaced_path: Path | None = None,
    isa: str | None = None,
) -> None:
    """Atomically create an empty store at `path`, unless another shard creates it first.

    The store inherits the permissions of `replaced_path`, if that exists.
    """
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec

    chunk_rows = _compute_chunk_rows(len(manifest), len(feature_names))
    description: dict[str, Any] = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": f"fastcxr {__version__}",
        "isa": isa or kernels.active_isa(),
        "settings": settings,
        "rows": len(manifest),
        "chunk_rows": chunk_rows,
        "columns": list(manifest.columns),
        "roles": manifest.roles,
        "label_separator": manifest.label_separator,
        "manifest_sha256": manifest.sha256,
        "root": escape_surrogates(manifest.root),
        "filters": list(manifest.filters),
        "arrays": {},
        "chunk_hashes": {},
    }
    partial_path = _make_partial_path(path)
    try:
        partial_path.mkdir()
        if replaced_path and replaced_path.exists():
            copy_permissions(replaced_path, partial_path)
        group = zarr.create_group(partial_path, zarr_format=3)

        def create_array(
            name: str, shape: tuple[int, ...], chunk_length: int, dtype: str | type[str], **options: Any
        ) -> ChunkCodec:
            # Numeric arrays compress poorly, so they have only a checksum.
            codecs = [ZstdCodec(), Crc32cCodec()] if dtype is str else [Crc32cCodec()]
            layout: dict[str, Any] = {"shape": shape, "chunks": (chunk_length, *shape[1:]), "dtype": dtype}
            dimension_names = _DIMENSION_NAMES.get(name, ("row",))
            group.create_array(name, **layout, dimension_names=dimension_names, compressors=codecs, **options)
            if not (metadata := read_metadata(partial_path / name)):
                raise StoreChangedError.from_path(path)
            description["arrays"][name] = compute_checksum(metadata)
            return ChunkCodec.from_metadata(metadata)

        create_array("features", (len(manifest), len(feature_names)), chunk_rows, "float32", fill_value=np.nan)
        create_array("signatures", (len(manifest), PERCEPTUAL_HASH_LENGTH), chunk_rows, "int8")
        create_array("outcomes", (len(manifest), len(OUTCOME_FIELDS)), chunk_rows, str)
        create_array(CHECKSUMS, (-(-len(manifest) // chunk_rows), 1 + len(ROW_ARRAYS)), 1, "uint64")
        for name, values in get_static_arrays(manifest, feature_names, model_bytes).items():
            chunk_length, dtype = (_CHUNK_BYTES, "uint8") if isinstance(values, bytes) else (_TEXT_CHUNK_LENGTH, str)
            codec = create_array(name, (len(values),), min(len(values), chunk_length), dtype)
            (partial_path / name / "c").mkdir()
            for index, payload in enumerate(_serialize_chunks(codec, values)):
                _write_chunk_file(partial_path / name / "c" / str(index), codec, payload)
                description["chunk_hashes"].setdefault(name, []).append(hash_payload(payload))
        group.update_attributes(description | {"checksum": compute_checksum(description)})
        sync_paths(*partial_path.rglob("*"), partial_path)
        # Zarr recreates the directory if another writer has removed it as a stale partial store.
        if not (partial_path / "features" / "zarr.json").exists():
            raise StoreChangedError.from_path(path)
        try:
            os.rename(partial_path, path)
        except OSError:
            if read_description(path) is None:
                raise
        sync_paths(path.parent)
    finally:
        shutil.rmtree(partial_path, ignore_errors=True)


def repair_static_array(store: FeatureStore, name: str, values: StaticArray) -> None:
    """Rewrite the static array `name`. `values` must be those that the store was created with."""
    codec = store.get_codec(name)
    for index, payload in enumerate(_serialize_chunks(codec, values)):
        if store.has_bound_chunks and [hash_payload(payload)] != store.description["chunk_hashes"][name][index:][:1]:
            raise CorruptStoreError.from_path(
                store.path / name,
                f"It cannot be repaired, because the input differs from the original. {format_reextract_hint()}",
            )
        with _detect_replacement(store):
            _publish_files(store, [_stage_file(store, name, index, payload)])


def remove_store(path: Path, successor: Path | None = None) -> None:
    """Delete the store at `path`, or replace it with `successor`. An interruption leaves no partial store there."""
    discarded_path = _make_partial_path(path)
    with suppress(FileNotFoundError):
        os.rename(path, discarded_path)
    if successor:
        try:
            os.rename(successor, path)
        except OSError:
            with suppress(OSError):
                os.rename(discarded_path, path)
            raise
        sync_paths(path.parent)
    remove_partial_stores(path)


def _make_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")


def remove_partial_stores(path: Path) -> None:
    """Delete the temporary directories that an interrupted creation or removal of the store `path` left."""
    for partial_path in path.parent.glob(f".{escape(path.name)}.{'[0-9a-f]' * 12}.partial"):
        with suppress(OSError):  # renamed first, so that its creator cannot publish it half deleted
            shutil.rmtree(partial_path.rename(_make_partial_path(path)), ignore_errors=True)


def escape_surrogates(text: str) -> str:
    """Return `text` as valid UTF-8, escaping the surrogates that undecodable file names contain."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def _serialize_chunks(codec: ChunkCodec, values: StaticArray) -> Iterator[NDArray[np.uint8]]:
    for start in range(0, len(values), codec.chunk_shape[0]):
        chunk = values[start : start + codec.chunk_shape[0]]
        if isinstance(chunk, bytes):
            yield codec.serialize_values(np.frombuffer(chunk, np.uint8))
        else:
            yield codec.serialize_values(np.array(list(map(escape_surrogates, chunk)), dtype=object))


def _write_chunk_file(file: Path, codec: ChunkCodec, payload: NDArray[np.uint8]) -> int:
    """Write `payload` to `file`, and return the file's CRC-32C."""
    body, crc = codec.encode_payload(payload)
    with open(file, "wb") as stream:
        stream.writelines([body.data, crc])
    return int.from_bytes(crc, "little")


@dataclass(frozen=True)
class StagedFile:
    """A chunk file that has been written under a temporary name, in its destination's directory."""

    temporary_path: Path
    destination: Path
    crc: int


def _make_staging_path(destination: Path) -> Path:
    return destination.with_name(f"{destination.name}.{os.urandom(6).hex()}.partial")


def _stage_file(store: FeatureStore, name: str, index: int, payload: NDArray[np.uint8]) -> StagedFile:
    destination = store.get_chunk_path(name, index)
    # Not parents=True, which would recreate a store that is being replaced.
    (store.path / name / "c").mkdir(exist_ok=True)
    destination.parent.mkdir(exist_ok=True)
    temporary_path = _make_staging_path(destination)
    return StagedFile(temporary_path, destination, _write_chunk_file(temporary_path, store.get_codec(name), payload))


def _publish_files(store: FeatureStore, files: Sequence[StagedFile]) -> None:
    """Rename staged files in order, and delete those that earlier writers staged for the same destinations."""
    sync_paths(*(file.temporary_path for file in files))
    # Listed before the identity check, so that no file of a later store is deleted.
    staged_paths = [
        path for file in files for path in file.destination.parent.glob(f"{file.destination.name}.*.partial")
    ]
    store.verify_identity()
    for file in files:
        os.replace(file.temporary_path, file.destination)
    for path in staged_paths:
        path.unlink(missing_ok=True)
    sync_paths(*(file.destination.parent for file in files))


@contextmanager
def _detect_replacement(store: FeatureStore) -> Iterator[None]:
    """Raise StoreChangedError instead of an OSError that another writer caused."""
    try:
        yield
    except FileNotFoundError as error:
        raise StoreChangedError.from_path(store.path) from error
    except OSError:
        store.verify_identity()
        raise


class ChunkWriter:
    """Writes chunks in two steps: a worker stages the files without syncing, and the parent commits them."""

    def __init__(self, store: FeatureStore) -> None:
        self.store = store
        # In format 1, the arrays `signatures` and `outcomes` have fewer columns.
        self.column_counts = {name: store.get_codec(name).shape[1] for name in ROW_ARRAYS}

    def write(
        self, index: int, features: NDArray[np.float32], hashes: NDArray[np.float32], records: list[ImageRecord]
    ) -> None:
        """Stage and commit chunk `index`. `hashes` are the perceptual hashes."""
        self.commit_chunk(self.stage_chunk(index, features, hashes, records))

    def stage_chunk(
        self, index: int, features: NDArray[np.float32], hashes: NDArray[np.float32], records: list[ImageRecord]
    ) -> StagedChunk:
        """Write the features and the quantized perceptual `hashes` of chunk `index` to temporary files."""
        hashes = hashes[:, : self.column_counts["signatures"]]
        max_magnitudes = np.abs(hashes).max(axis=1, keepdims=True) + 1e-30
        quantized = np.rint(127 * hashes / max_magnitudes).astype(np.int8)
        files = (self._stage_rows("features", index, features), self._stage_rows("signatures", index, quantized))
        return StagedChunk(index, files, records)

    def commit_chunk(self, chunk: StagedChunk) -> None:
        """Publish a staged chunk. The file of `outcomes` marks it as complete, so it is renamed last."""
        fields = [encode_image_record(record) for record in chunk.records]
        texts = np.array(
            [[escape_surrogates(value) for value in row[: self.column_counts["outcomes"]]] for row in fields], object
        )
        files = [*chunk.files, self._stage_rows("outcomes", chunk.index, texts)]
        if self.store.has_bound_chunks:
            checksums = np.array([[self.store.get_chunk_key(chunk.index), *(file.crc for file in files)]], np.uint64)
            files.insert(-1, self._stage_rows(CHECKSUMS, chunk.index, checksums))
        try:
            with _detect_replacement(self.store):
                if not self.store.has_bound_chunks:
                    files.insert(0, _stage_empty_file(files[-1].destination))
                _publish_files(self.store, files)
        except StoreChangedError:
            for file in files:
                file.temporary_path.unlink(missing_ok=True)
            # A Dask task can run twice. The first to finish deletes the other's staged files.
            if not self.store.reopen().is_chunk_valid(chunk.index):
                raise

    def _stage_rows(self, name: str, index: int, rows: NDArray[Any]) -> StagedFile:
        codec = self.store.get_codec(name)
        if rows.shape != codec.get_valid_shape(index):
            raise StoreError(
                f"Chunk {index} of the array {name!r} must have shape {codec.get_valid_shape(index)}, not {rows.shape}."
            )
        with _detect_replacement(self.store):
            return _stage_file(self.store, name, index, codec.serialize_values(rows))


@dataclass(frozen=True)
class StagedChunk:
    """A chunk whose numeric files are staged. Its `records` are written when it is committed."""

    index: int
    files: tuple[StagedFile, StagedFile]  # features and perceptual hashes
    records: list[ImageRecord]


def _stage_empty_file(destination: Path) -> StagedFile:
    """Stage an empty file for `destination`, which marks a chunk as missing while it is rewritten.

    Formats 1 and 2 need this, because they have no `checksums` array.
    """
    temporary_path = _make_staging_path(destination)
    temporary_path.touch()
    return StagedFile(temporary_path, destination, 0)
