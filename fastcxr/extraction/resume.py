"""Validation of an existing store against the input and parameters, and selection of the chunks to extract."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

from fastcxr._utils.messages import format_truncated_list, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import StoreError
from fastcxr.extraction.worker import RowSource
from fastcxr.features.preprocessing import are_files_unchanged_or_missing, get_image_source, read_source_stats
from fastcxr.features.registry import iterate_parameter_changes
from fastcxr.io.image.types import ImageRecord, ReadOptions, compute_fingerprint
from fastcxr.io.reader import decode_image
from fastcxr.store.migration import migrate_settings
from fastcxr.store.reader import CorruptStoreError, FeatureStore
from fastcxr.store.writer import StaticArray, escape_surrogates, repair_static_array

# With more modified files than this, an incremental update compares them in parallel and stores their new file stats.
_MAX_SERIAL_COMPARISONS = 20


def format_conflict_hint() -> str:
    """Return the hint for an existing store whose input or parameters differ from the requested ones."""
    overwrite = format_parameter("overwrite", True)
    return f"Run the command that created it, choose another output, or replace it with {overwrite}."


class InputChangedError(StoreError):
    """The rows, table values or pixels of the input differ from those of the store."""


def prepare_resume(
    store: FeatureStore,
    dataset: Dataset,
    settings: dict[str, Any],
    static_arrays: dict[str, StaticArray],
    sources: Sequence[RowSource],
    shard: tuple[int, int],
    depends_on_file_header: bool,
) -> list[int]:
    """Repair the corrupt static arrays of `store`, and return the indices of the chunks that `shard` must extract.

    Raise StoreError if the store has other `settings`, and InputChangedError if it does not match `dataset`.
    """
    if parameter_changes := find_parameter_changes(store.description, settings):
        raise StoreError(
            f"The store {store.path} was created with different parameters: "
            f"{format_truncated_list(parameter_changes, 10)}. {format_conflict_hint()}"
        )
    repairable_names = _find_repairable_arrays(store, dataset, static_arrays)
    if input_change := next(_iter_input_changes(store, dataset, repairable_names), None):
        if shard[1] == 1 or "files" in repairable_names or not _has_same_paths(store, dataset):
            raise InputChangedError(input_change)
        log.warning(
            f"The input table has changed: {input_change}. To update the table of the store, run the same command "
            f"without {format_parameter('shard')}."
        )
        repairable_names = []
    chunk_indices = _find_chunks_to_extract(store, sources, shard, depends_on_file_header)
    for name in repairable_names:
        repair_static_array(store, name, static_arrays[name])
        log.info(f"Repaired the store's array {name!r} from the input.")
    return chunk_indices


def _find_repairable_arrays(store: FeatureStore, dataset: Dataset, names: Iterable[str]) -> list[str]:
    """Return those of `names` whose arrays are corrupt. Manifest columns count only if the manifest is unchanged."""
    has_same_manifest = store.description["manifest_sha256"] == dataset.sha256
    repairable_names = []
    for name in names:
        try:
            store.read_array(name)
        except CorruptStoreError:
            if has_same_manifest or not name.startswith("manifest/"):
                repairable_names.append(name)
    return repairable_names


def _has_same_paths(store: FeatureStore, dataset: Dataset) -> bool:
    return store.read_strings("files") == list(map(escape_surrogates, dataset.paths))


def _find_chunks_to_extract(
    store: FeatureStore, sources: Sequence[RowSource], shard: tuple[int, int], depends_on_file_header: bool
) -> list[int]:
    """Return the chunks of `shard` that are missing or corrupt, or have a failed row whose file has since changed."""
    comparison_counter = count()

    def should_retry_row(source: RowSource, record: ImageRecord) -> bool:
        file_stats = read_source_stats(source)
        if record.file_stat == file_stats:
            return False
        if record.error:
            return True
        if can_retain_deleted_row(record, file_stats):
            return False
        if next(comparison_counter) >= _MAX_SERIAL_COMPARISONS and shard[1] == 1:
            raise InputChangedError(f"More than {_MAX_SERIAL_COMPARISONS} files have new modification times.")
        # A copied file has a new modification time but the same pixels.
        is_comparable = not depends_on_file_header and has_same_masks(record, file_stats)
        if is_comparable and compute_file_fingerprint(source, store) == record.fingerprint:
            return False
        raise InputChangedError(f"The file {get_image_source(source)} has changed since it was extracted.")

    def should_extract_chunk(index: int) -> bool:
        rows = store.get_chunk_slice(index)
        if not store.is_chunk_valid(index):
            return True
        records = store.read_outcomes(rows)
        retry_count = sum(map(should_retry_row, sources[rows], records))  # not `any`: every row must be checked
        if not retry_count:
            return False
        # Extracting the whole chunk again would lose the features of rows whose files have been deleted.
        for source, record in zip(sources[rows], records, strict=True):
            if not record.error and not has_image_file(read_source_stats(source)):
                raise InputChangedError(f"The file {get_image_source(source)} was deleted after it was extracted.")
        return True

    shard_index, shard_count = shard
    return list(filter(should_extract_chunk, range(shard_index % shard_count, store.n_chunks, shard_count)))


def has_image_file(file_stats: str) -> bool:
    """Return whether `file_stats`, a result of `read_source_stats`, shows that the image file exists."""
    return bool(file_stats.partition("|")[0])


def can_retain_deleted_row(record: ImageRecord, file_stats: str) -> bool:
    """Return whether the image file is missing, and `record` has features that were computed with the current masks."""
    return not (record.error or has_image_file(file_stats)) and are_files_unchanged_or_missing(
        record.file_stat, file_stats
    )


def has_same_masks(record: ImageRecord, file_stats: str) -> bool:
    """Return whether the mask files have the same stats in `record` as in `file_stats`."""
    return record.file_stat.split("|")[1:] == file_stats.split("|")[1:]


def compute_file_fingerprint(source: RowSource, store: FeatureStore) -> str:
    """Return the fingerprint of `source`, decoded with the read options of `store`, or "" if it is unreadable."""
    try:
        decoded = decode_image(get_image_source(source), ReadOptions(**store.settings["reading"]))
        return compute_fingerprint(decoded.pixels, decoded.pixel_aspect)
    except (OSError, ValueError):
        return ""


def find_parameter_changes(description: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """Return one phrase for each parameter that differs between a store's `description` and `settings`."""
    return list(_iter_value_changes(migrate_settings(description), settings))


def _iter_value_changes(stored: object, requested: object, name: str = "") -> Iterator[str]:
    for key, old_value, new_value in iterate_parameter_changes(stored, requested, name):
        yield f"{key.removeprefix('features.')} was {old_value}, now {new_value}"


def _iter_input_changes(store: FeatureStore, dataset: Dataset, corrupt_names: list[str]) -> Iterator[str]:
    """Yield one phrase for each difference between `store` and `dataset`, skipping the arrays in `corrupt_names`."""
    description, columns = store.description, dataset.table.columns
    if store.n_rows != len(dataset):
        yield f"the row count was {store.n_rows:,}, now {len(dataset):,}"
    if description["columns"] != list(columns):
        old_names, new_names = format_truncated_list(description["columns"], 40), format_truncated_list(columns, 40)
        yield f"the columns were {old_names}, now {new_names}"
    yield from _iter_value_changes(description["roles"], dataset.roles, "the column for")
    yield from _iter_value_changes(description["label_separator"], dataset.label_separator, "the label separator")
    arrays = [(f"manifest/{index}", repr(name), values) for index, (name, values) in enumerate(columns.items())]
    for array_name, label, values in [*arrays, ("files", "the file path", dataset.paths)]:
        if array_name in corrupt_names:
            continue
        for row, (old_value, new_value) in enumerate(zip(store.read_strings(array_name), values, strict=True)):
            if old_value != escape_surrogates(new_value):
                yield f"{label} differs in row {row}"
