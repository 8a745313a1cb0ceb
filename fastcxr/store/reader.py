"""Read access to a feature store: a Zarr group of features, their names and a row table. See docs/file-formats.md."""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import xxhash

from fastcxr._utils.matrix import LazyMatrix
from fastcxr._utils.messages import format_count, format_truncated_list, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.summary import Summary, SummaryRepr
from fastcxr._utils.typing import ArrayIndex, Indices, StrPath
from fastcxr.exceptions import StoreError
from fastcxr.features.perceptual_hash import PERCEPTUAL_HASH_LENGTH
from fastcxr.io.image.types import ImageRecord, ImageStatus
from fastcxr.io.image.view_check import VIEW_COLUMNS, format_view_columns
from fastcxr.io.urls import reject_url
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads
from fastcxr.store.codecs import CRC_SIZE, ChunkCodec, get_trailing_crc
from fastcxr.store.format import (
    CHECKSUMS,
    FORMAT_VERSION,
    OUTCOME_FIELDS,
    ROW_ARRAYS,
    compute_checksum,
    hash_payload,
    read_description,
    read_metadata,
)
from fastcxr.store.migration import (
    FormatCapabilities,
    decode_image_record,
    get_stored_error,
    is_omitted_text_chunk,
    pad_columns,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

_COLUMN_COUNTS = {"signatures": PERCEPTUAL_HASH_LENGTH, "outcomes": len(OUTCOME_FIELDS)}
_MIN_PARALLEL_READ_SIZE = 2**22  # values
_MAX_PLOTTED_ROWS = 1000
_MAX_PLOTTED_VALUES = 2**24
_STATUS_NAMES = {  # the documented values of the column `status`
    ImageStatus.OK: "ok",
    ImageStatus.PENDING: "pending",
    ImageStatus.MISSING_FILE: "failed",
    ImageStatus.FAILED: "failed",
}
_RESUME_HINT = "Run the same extract command again to repair it."


def format_reextract_hint() -> str:
    """Return the hint for corruption that resuming the extraction cannot repair."""
    return f"Copy the store again, or extract it again with {format_parameter('overwrite', True)}."


class CorruptStoreError(StoreError):
    """A file of a store is missing, or does not match its checksum."""

    @classmethod
    def from_path(cls, file: Path, hint: str = _RESUME_HINT) -> CorruptStoreError:
        return cls(f"The store file {file.as_posix()} is corrupt or missing. {hint}")


class StoreChangedError(StoreError):
    """Another process replaced a store, or rewrote a chunk of it, while this process had it open."""

    @classmethod
    def from_path(cls, path: Path) -> StoreChangedError:
        return cls(
            f"The store {path} was modified, replaced or deleted by another process while it was open. "
            "Once that process has exited, open the store or run the command again."
        )


def open_features(path: StrPath, *, allow_incomplete: bool = False) -> FeatureStore:
    """Open a store written by `extract`.

    Parameters
    ----------
    path : str or path-like
        The directory of the store.
    allow_incomplete : bool
        Read rows that are not extracted yet as NaN, with the status "pending". By default, an incomplete store raises a
        `StoreError` that lists the missing rows.

    Returns
    -------
    FeatureStore
        The store, with its lazily read `features`, its `rows` and its `feature_names`.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> result = fastcxr.extract(manifest, "lbp.zarr", "lbp", n_jobs=1)
    >>> fastcxr.open_features("lbp.zarr").features[:2].shape
    (2, 640)
    """
    store = FeatureStore(path, allow_incomplete)
    if not allow_incomplete and (missing_indices := store.find_missing_chunks()):
        store.verify_identity()
        raise StoreError(
            f"The store {store.path} is incomplete: {store.format_chunk_rows(missing_indices)} missing. "
            "To complete it, run the same extract command again. If it used shards, run each unfinished shard."
        )
    if not allow_incomplete:
        store.pin_chunks()
    return store


class FeatureStore(SummaryRepr):
    """The extracted features of a dataset, stored on disk.

    Every read is checked against the store that was opened. If `extract` has replaced it since, reading raises
    `StoreError` instead of returning other rows' values.

    Attributes
    ----------
    features : StoredMatrix
        (rows, features), float32. Indexing reads only the chunks needed. Failed rows are NaN.
    rows : DataFrame
        Every manifest column as text, then status, error, fingerprint, decoding, height, width, blank,
        lung_confidence, view_check, mirrored and cut_off.
    feature_names : list of str
    settings : dict
        The feature parameters, read options, model hash and device of the extraction.
    """

    def __init__(self, path: StrPath, allow_incomplete: bool = True) -> None:
        reject_url(path)
        self._header = _read_header(Path(path))  # first, so that a replacement during this call is detected
        description = read_description(path)
        if description is None:
            raise StoreError(f"{os.fspath(path)} is not a fastcxr feature store. Create one with `fastcxr extract`.")
        if description.get("format_version", 0) > FORMAT_VERSION:
            raise StoreError(
                f"{os.fspath(path)} has store format {description['format_version']}, but this fastcxr supports up to "
                f"{FORMAT_VERSION}. Upgrade fastcxr."
            )
        self.path, self.description, self.allow_incomplete = Path(path), description, allow_incomplete
        self._capabilities = FormatCapabilities.from_description(description)
        if self._capabilities.has_metadata_checksums and description.pop("checksum", None) != compute_checksum(
            description
        ):
            raise CorruptStoreError.from_path(self.path / "zarr.json", format_reextract_hint())
        self.has_bound_chunks = self._capabilities.has_bound_chunks
        # From format 3 on, the description holds the hashes of the table, so it identifies the rows and their order.
        self.identity = xxhash.xxh3_128_hexdigest(json.dumps(description).encode())
        if _read_header(self.path) != self._header:
            raise StoreChangedError.from_path(self.path)
        self._codecs: dict[str, ChunkCodec] = {}
        self._pinned_checksums: dict[int, list[int]] = {}
        self._verified_files: dict[int, tuple[int, ...]] = {}  # by chunk of features: inode, size, mtime and CRC
        self.settings: dict[str, Any] = description["settings"]
        self.n_rows: int = description["rows"]
        self.chunk_rows: int = description["chunk_rows"]
        self.n_chunks = -(-self.n_rows // self.chunk_rows)

    def _build_summary(self) -> Summary:
        """Summarise the metadata that was read on opening, so that a corrupt or replaced store can be displayed."""
        fields = {
            "Path": str(self.path),
            "Rows": f"{self.n_rows:,}",
            "Features": ", ".join(self.settings["features"]) or "computed by a model",
            "Columns": format_truncated_list(self.description["columns"], 20),
        }
        with suppress(StoreError):
            fields["Features"] += f" ({format_count(self.features.shape[1], 'value')} per row)"
        return Summary("Feature store", fields)

    def plot(self) -> Figure:
        """Plot the first two principal components of up to 1,000 evenly spaced rows, coloured by label.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from fastcxr.store.plots import plot_principal_components

        sample_size = min(self.n_rows, _MAX_PLOTTED_ROWS, max(3, _MAX_PLOTTED_VALUES // self.features.shape[1]))
        rows = np.linspace(0, self.n_rows - 1, sample_size).round().astype(np.intp)
        labels = self.read_manifest_columns().get(self.description["roles"].get("label"), [""] * self.n_rows)
        return plot_principal_components(self.features[rows], [labels[row] for row in rows], self.n_rows)

    def verify_identity(self) -> None:
        """Raise StoreChangedError unless `path` still refers to the store that was opened."""
        content, modification_time = _read_header(self.path)
        # In formats 1 and 2, stores with different rows can have equal descriptions.
        if content != self._header[0] or not (self.has_bound_chunks or modification_time == self._header[1]):
            raise StoreChangedError.from_path(self.path)

    def reopen(self, path: Path | None = None) -> FeatureStore:
        """Reopen this store, to include the chunks written since. `path` is its new location after a rename."""
        try:
            store = FeatureStore(path or self.path)
        except StoreError as error:
            raise StoreChangedError.from_path(path or self.path) from error
        if store.identity != self.identity or not (self.has_bound_chunks or store._header == self._header):
            raise StoreChangedError.from_path(store.path)
        return store

    def get_chunk_key(self, index: int) -> int:
        """Return the value that binds a chunk to this store's rows and parameters, and to its index."""
        return xxhash.xxh3_64_intdigest(f"{self.identity}/{index}".encode())

    def pin_chunks(self) -> None:
        """Record the checksums of all chunks, so that reading one that is rewritten later raises an error."""
        for index in range(self.n_chunks if self.has_bound_chunks else 0):
            self._get_checksums(index)

    def get_codec(self, name: str) -> ChunkCodec:
        """Return the codec of the array `name`, verifying its metadata on first use."""
        if name not in self._codecs:
            metadata = read_metadata(self.path / name)
            has_checksum = self._capabilities.has_metadata_checksums
            if not metadata or (has_checksum and compute_checksum(metadata) != self.description["arrays"].get(name)):
                self._raise_corrupt(self.path / name / "zarr.json", format_reextract_hint())
            if not self.has_bound_chunks:
                self.verify_identity()
            self._codecs[name] = ChunkCodec.from_metadata(metadata)
        return self._codecs[name]

    def get_chunk_path(self, name: str, index: int) -> Path:
        return self.path / name / "c" / (f"{index}/0" if name in (*ROW_ARRAYS, CHECKSUMS) else str(index))

    def read_chunk(self, name: str, index: int) -> NDArray[Any]:
        """Return one chunk of the array `name`, with the columns of the current format."""
        chunk = self._read_chunk(name, index)
        return pad_columns(chunk, _COLUMN_COUNTS[name]) if name in _COLUMN_COUNTS else chunk

    def _read_chunk(self, name: str, index: int) -> NDArray[Any]:
        """Read and verify one chunk. Zarr would silently substitute the fill value for a missing one."""
        codec, file = self.get_codec(name), self.get_chunk_path(name, index)
        if name in ROW_ARRAYS and self.allow_incomplete and self.find_missing_chunks([index]):
            self.verify_identity()
            return np.full(codec.get_valid_shape(index), codec.fill_value, codec.dtype)
        try:
            with open(file, "rb", buffering=0) as stream:
                file_stat, content = os.fstat(stream.fileno()), np.fromfile(stream, np.uint8)
            payload = codec.decode_payload(content)
            values = codec.deserialize_values(payload, index)
        except (FileNotFoundError, ValueError, RuntimeError):
            self._raise_corrupt(file)
        except OSError:
            self.verify_identity()  # on NFS, a replaced store gives ESTALE
            raise
        if not self.has_bound_chunks:
            self.verify_identity()
        elif name in ROW_ARRAYS:
            self._verify_crc(name, index, get_trailing_crc(content))
        elif name != CHECKSUMS and hash_payload(payload) != self.description["chunk_hashes"][name][index]:
            self._raise_corrupt(file)
        if name == "features" and codec.has_crc and not codec.is_compressed:
            self._verified_files[index] = _get_file_state(file_stat, content)
        return values

    def _read_checksums(self, index: int) -> list[int]:
        key, *crcs = self._read_chunk(CHECKSUMS, index)[0].tolist()
        if key != self.get_chunk_key(index):
            self._raise_corrupt(self.get_chunk_path(CHECKSUMS, index))
        return crcs

    def _get_checksums(self, index: int) -> list[int]:
        if index not in self._pinned_checksums:
            self._pinned_checksums.setdefault(index, self._read_checksums(index))
        return self._pinned_checksums[index]

    def _verify_crc(self, name: str, index: int, crc: int) -> None:
        expected_crcs = self._get_checksums(index)
        if crc != expected_crcs[ROW_ARRAYS.index(name)]:
            if self._read_checksums(index) != expected_crcs:
                raise StoreChangedError.from_path(self.path)
            self._raise_corrupt(self.get_chunk_path(name, index))

    def _raise_corrupt(self, file: Path, hint: str = _RESUME_HINT) -> NoReturn:
        self.verify_identity()
        raise CorruptStoreError.from_path(file, hint)

    def read_feature_chunk(self, index: int) -> NDArray[np.float32]:
        """Return a chunk of features. A verified file is memory-mapped, so that reading a few rows of it is cheap."""
        if index in self._verified_files:
            # The state is that of the open file, which a rename cannot change.
            with (
                suppress(OSError, ValueError),
                open(self.get_chunk_path("features", index), "rb", buffering=0) as stream,
            ):
                content = np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
                if _get_file_state(os.fstat(stream.fileno()), content) == self._verified_files[index]:
                    return self.get_codec("features").deserialize_values(content[:-CRC_SIZE], index)
        return self.read_chunk("features", index)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state with an absolute `path` and no verified files, for use in another process."""
        return vars(self) | {"path": self.path.absolute(), "_verified_files": {}}

    def read_array(self, name: str) -> NDArray[Any]:
        """Read and verify all chunks of the array `name`."""
        return np.concatenate([self.read_chunk(name, index) for index in range(self.get_codec(name).chunk_count)])

    def read_strings(self, name: str) -> list[str]:
        """Read and verify all values of the string vector `name`."""
        codec, strings = self.get_codec(name), []
        for index in range(codec.chunk_count):
            file = self.get_chunk_path(name, index)
            if self._capabilities.omits_empty_text_chunks and is_omitted_text_chunk(self.description, name, file):
                self.verify_identity()
                log.warning(
                    f"{file} is missing, which in store format 1 denotes empty values. If the values were not empty, "
                    f"the store is corrupt. {_RESUME_HINT}"
                )
                strings += [""] * codec.chunk_shape[0]
            else:
                strings += self.read_chunk(name, index).tolist()
        return strings[: codec.shape[0]]

    @cached_property
    def features(self) -> StoredMatrix:
        return StoredMatrix(self, np.arange(self.n_rows), self.get_codec("features").shape[1])

    @cached_property
    def feature_names(self) -> list[str]:
        return self.read_strings("feature_names")

    @cached_property
    def rows(self) -> pd.DataFrame:
        import pandas as pd

        records = self.read_outcomes()
        record_columns = {
            "status": [_STATUS_NAMES[record.status] for record in records],
            "error": [get_stored_error(record) for record in records],
            "fingerprint": [record.fingerprint for record in records],
            "decoding": [record.decoding for record in records],
            "height": [record.rows for record in records],
            "width": [record.columns for record in records],
            "blank": [record.is_constant for record in records],
            "lung_confidence": [
                np.nan if record.lung_confidence is None else record.lung_confidence for record in records
            ],
        }
        view_values = [format_view_columns(record.view_check) for record in records]
        record_columns |= {name: [values[index] for values in view_values] for index, name in enumerate(VIEW_COLUMNS)}
        manifest_columns = self.read_manifest_columns()
        renamed_columns = {
            f"fastcxr_{name}" if name in manifest_columns else name: values for name, values in record_columns.items()
        }
        return pd.DataFrame(manifest_columns | renamed_columns)

    def read_manifest_columns(self) -> dict[str, list[str]]:
        return {name: self.read_strings(f"manifest/{index}") for index, name in enumerate(self.description["columns"])}

    def read_outcomes(self, rows: slice = slice(None)) -> list[ImageRecord]:
        """Return the `ImageRecord` of each of the contiguous `rows`."""
        start, stop, _ = rows.indices(self.n_rows)
        chunk_indices = range(start // self.chunk_rows, -(-stop // self.chunk_rows))
        stored_rows = [row for index in chunk_indices for row in self.read_chunk("outcomes", index).tolist()]
        offset = start % self.chunk_rows
        return [decode_image_record(fields) for fields in stored_rows[offset : offset + stop - start]]

    def read_perceptual_hashes(self, rows: Indices) -> NDArray[np.float32]:
        """Return the perceptual hash of each of `rows`: two concatenated unit vectors for near-duplicate detection."""
        chunk_indices, positions = np.unique(rows // self.chunk_rows, return_inverse=True)
        quantized = np.concatenate([self.read_chunk("signatures", int(index)) for index in chunk_indices])
        vectors = quantized[positions * self.chunk_rows + rows % self.chunk_rows].astype(np.float32)
        vectors = vectors.reshape(2 * len(rows), -1)
        vectors /= np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1)[:, None]
        return vectors.reshape(len(rows), -1)

    def read_model_bytes(self) -> bytes:
        """Return the content of the model file that computed the features."""
        return self.read_array("model").tobytes()

    def get_chunk_slice(self, index: int) -> slice:
        return slice(index * self.chunk_rows, min(self.n_rows, (index + 1) * self.chunk_rows))

    def get_chunk_paths(self, index: int) -> list[Path]:
        return [self.get_chunk_path(name, index) for name in self._get_chunk_arrays()]

    def _get_chunk_arrays(self) -> tuple[str, ...]:
        return (CHECKSUMS, *ROW_ARRAYS) if self.has_bound_chunks else ROW_ARRAYS

    def find_missing_chunks(self, indices: Iterable[int] | None = None) -> list[int]:
        """Return those of the chunk `indices` (default: all) that lack a file.

        Each file is published atomically by a rename, and the file of the array `outcomes` is published last.
        """
        indices = range(self.n_chunks) if indices is None else indices
        return [index for index in indices if not all(map(_is_written, self.get_chunk_paths(index)))]

    def is_chunk_valid(self, index: int) -> bool:
        """Read chunk `index`, and return whether it is complete and passes its checksums."""
        for name in self._get_chunk_arrays():
            self.get_codec(name)  # corrupt metadata cannot be repaired by extracting the chunk again
        if self.find_missing_chunks([index]):
            self.verify_identity()
            return False
        try:
            for name in ROW_ARRAYS:
                self.read_chunk(name, index)
        except CorruptStoreError:
            return False
        return not self.find_missing_chunks([index])

    def format_chunk_rows(self, indices: list[int]) -> str:
        """Format the count and ranges of the rows in the sorted chunk `indices`, as "8 of 20 rows (0-7) are"."""
        index_set = set(indices)
        first_rows = [self.get_chunk_slice(index).start for index in indices if index - 1 not in index_set]
        last_rows = [self.get_chunk_slice(index).stop - 1 for index in indices if index + 1 not in index_set]
        row_count = sum(last_rows) - sum(first_rows) + len(first_rows)
        ranges = format_truncated_list(f"{first}-{last}" for first, last in zip(first_rows, last_rows, strict=True))
        return f"{row_count:,} of {format_count(self.n_rows, 'row')} ({ranges}) are"


def _read_header(path: Path) -> tuple[bytes, int]:
    """Return the content and modification time of a store's root metadata file; empty if it is missing."""
    try:
        with open(path / "zarr.json", "rb") as stream:
            return stream.read(), os.fstat(stream.fileno()).st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return b"", 0


def _get_file_state(file_stat: os.stat_result, content: NDArray[np.uint8]) -> tuple[int, ...]:
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, get_trailing_crc(content)


def _is_written(file: Path) -> bool:
    try:
        return file.stat().st_size > 0  # a power failure can leave a file empty
    except FileNotFoundError:
        return False


def _convert_to_slice(indices: Indices) -> Indices | slice:
    """Return a slice if `indices` are consecutive, because indexing with a slice avoids a copy."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices


class StoredMatrix(LazyMatrix):
    """A read-only matrix on disk. Indexing returns NumPy arrays; row and column index arrays apply independently."""

    dtype = np.dtype(np.float32)
    n_jobs: int | None = None  # the number of reader threads

    def __init__(
        self, store: FeatureStore, rows: Indices, stored_column_count: int, columns: Indices | None = None
    ) -> None:
        self._store, self._rows, self._columns = store, rows, columns
        self._stored_column_count = stored_column_count
        self.shape = (len(rows), stored_column_count if columns is None else len(columns))

    def __repr__(self) -> str:
        return f"<FeatureMatrix {self.shape[0]:,} × {self.shape[1]:,}, float32>"

    def __getitem__(self, index: ArrayIndex) -> NDArray[np.float32]:
        rows, columns = (*index, slice(None))[:2] if isinstance(index, tuple) else (index, slice(None))
        selected_rows = self._rows[rows]
        columns = columns if self._columns is None else self._columns[columns]
        store_rows, chunk_rows = np.ravel(selected_rows), self._store.chunk_rows
        row_shape = np.empty(self._stored_column_count, bool)[columns].shape
        result = np.empty((len(store_rows), *row_shape), dtype=self.dtype)

        def copy_chunk_rows(task: tuple[int, Indices]) -> None:
            chunk_index, result_rows = task
            chunk, offsets = self._store.read_feature_chunk(chunk_index), store_rows[result_rows] % chunk_rows
            if isinstance(columns, slice):
                values = chunk[:, columns][_convert_to_slice(offsets)]
            else:
                values = chunk[offsets][:, columns]
            result[_convert_to_slice(result_rows)] = values

        order = np.argsort(store_rows, kind="stable")
        chunk_indices, starts = np.unique(store_rows[order] // chunk_rows, return_index=True)
        tasks = list(zip(chunk_indices.tolist(), np.split(order, starts[1:]), strict=False))
        thread_count = resolve_thread_count(self.n_jobs, "n_jobs") if result.size > _MIN_PARALLEL_READ_SIZE else 1
        run_in_threads(copy_chunk_rows, tasks, thread_count)
        return result if np.ndim(selected_rows) else result[0]

    def select_subset(self, rows: ArrayIndex = slice(None), columns: Indices | None = None) -> StoredMatrix:
        """Return a lazy matrix of the selected `rows` and `columns`, without reading them."""
        if self._columns is not None:
            columns = self._columns if columns is None else self._columns[columns]
        matrix = StoredMatrix(self._store, self._rows[rows], self._stored_column_count, columns)
        matrix.n_jobs = self.n_jobs
        return matrix
