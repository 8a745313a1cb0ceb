"""The `extract` function, which writes the features of a dataset to a feature store."""

from __future__ import annotations

import copy
import errno
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastcxr._utils.messages import format_count, format_truncated_list, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.summary import Summary, SummaryRepr
from fastcxr._utils.typing import StrPath
from fastcxr._utils.validation import validate_int
from fastcxr.datasets.dataset import Dataset, DatasetLike
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.datasets.sources import load_store_dataset
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.extraction import incremental
from fastcxr.extraction.store_builder import StoreBuilder
from fastcxr.extraction.worker import (
    DEFAULT_IMAGE_TIMEOUT_SECONDS,
    Job,
    RowFailedError,
    RowSource,
    prestart_processes,
)
from fastcxr.features.base import ImageTransformer, infer_attributes
from fastcxr.features.outcomes import is_reportable, report_image_records
from fastcxr.features.parameters import apply_parameters, get_short_name, set_shared_parameters
from fastcxr.features.preprocessing import SourceWithMasks
from fastcxr.features.recipe_specs import GENERIC_RECIPE
from fastcxr.features.registry import make_recipe_features, serialize_features
from fastcxr.io.filesystem import preload_metadata
from fastcxr.io.image.types import ImageRecord, ImageStatus
from fastcxr.io.remote.objects import clear_metadata_cache
from fastcxr.io.run_length import is_run_length_text
from fastcxr.io.urls import reject_url
from fastcxr.kernels.device import should_use_gpu
from fastcxr.kernels.threads import resolve_thread_count
from fastcxr.persistence.shipped_models import resolve_model_path
from fastcxr.store.format import read_description
from fastcxr.store.locking import lock_store
from fastcxr.store.migration import get_migrated_defaults
from fastcxr.store.output_checks import check_no_overlap
from fastcxr.store.reader import CorruptStoreError, FeatureStore, StoreChangedError
from fastcxr.store.writer import MIN_CHUNK_ROWS, remove_store

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline

_MAX_IMAGE_TIMEOUT_SECONDS = 1_000_000


@dataclass(repr=False)
class Extraction(SummaryRepr):
    """The result of `extract`: the store, and the counts of extracted, failed and pending rows."""

    store: FeatureStore
    extracted: int  # rows, in this run
    failed: int  # rows, in the whole store
    pending: int  # rows that other shards must extract

    def _build_summary(self) -> Summary:
        counts = f"{self.extracted:,} extracted by this call, {self.failed:,} failed, {self.pending:,} pending"
        return Summary("Extraction", {"Store": str(self.store.path), "Rows": counts})


def extract(
    data: DatasetLike,
    output: StrPath,
    features: str | Sequence[str] | ImageTransformer | None = None,
    *,
    recipe: str | None = None,
    model: StrPath | None = None,
    read_options: dict[str, Any] | None = None,
    device: str = "cpu",
    n_jobs: int | None = None,
    shard: tuple[int, int] = (0, 1),
    scheduler: str | None = None,
    strict: bool = False,
    overwrite: bool = False,
    image_timeout: float = DEFAULT_IMAGE_TIMEOUT_SECONDS,
    feature_params: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Extraction:
    """Extract the features of every row of `data` to the store `output`, with bounded memory use.

    Repeating the call resumes an interrupted extraction. If the input has changed, only new or modified images are
    extracted. A file that is unreadable, or that crashes or hangs its decoder, fails only its own row.

    Parameters
    ----------
    data : Dataset, or any input of `load_dataset`
        The images.
    output : str or path-like
        The directory of the store.
    features : str, sequence of str or image transformer
        Names such as "hog,lbp", or a transformer such as `HOG(32)`. The default is "hog". Each image is decoded once.
    recipe : str, optional
        Extract the features that this recipe requires.
    model : str or path-like, optional
        A model file, instead of `features`. The extracted features are the input of its classifier.
    read_options : dict, optional
        Keyword arguments of `read_image`.
    device : {"cpu", "cuda"}
        The device that computes the features. "cuda" needs the extra `gpu`.
    n_jobs : int, optional
        The number of worker processes. Defaults to the number of CPUs that this process may use.
    shard : (i, n)
        Extract only the chunks whose index equals i modulo n. i may range from 0 to n - 1, or from 1 to n.
    scheduler : str, optional
        The address of a Dask scheduler to run on.
    strict : bool
        Raise an error at the first image that fails.
    overwrite : bool
        Replace an existing store instead of resuming it. The existing store is kept until the new one is complete.
    image_timeout : float
        Seconds that a worker process may spend on one image. An image that exceeds it twice fails.
    feature_params : mapping, optional
        Parameters of the features by name, including those that are also keywords of this function, as in
        `{"output": "pooled"}`.
    **settings
        Parameters of the features, as in `cell_size=32`.

    Returns
    -------
    Extraction
        The `store`, and the numbers of `extracted`, `failed` and `pending` rows.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> fastcxr.extract(manifest, "aligned.zarr", recipe="aligned", n_jobs=1).failed
    0
    """
    reject_url(output)
    reject_url(model or "")
    output_path = Path(os.path.realpath(output))
    store_path = output_path.with_name(f".{output_path.name}.next") if overwrite else output_path
    _validate_run_parameters(shard, overwrite, image_timeout)
    shard_count = shard[1]
    parameters = _merge_feature_params(feature_params or {}, settings, read_options, device)
    _validate_output_type(output, output_path)
    _validate_feature_selection(features, recipe, model, parameters)
    dataset, description = ensure_dataset(data), read_description(store_path)
    if description is not None and dataset is data:
        clear_metadata_cache()  # objects may have changed since the dataset was loaded

    if isinstance(features, ImageTransformer):
        transformer = copy.deepcopy(features)
    else:
        migrated_defaults = {} if overwrite else get_migrated_defaults(description)
        transformer = make_recipe_features(recipe or GENERIC_RECIPE, features, migrated_defaults)
    apply_parameters(transformer, parameters)
    model = None if model is None else resolve_model_path(model)
    model_bytes = _serialize_fitted_features(transformer) if model is None else Path(model).read_bytes()
    reducer = None
    if model_bytes is not None:
        transformer, reducer = _load_extractor(model_bytes if model is None else model)
    if should_use_gpu(device):
        set_shared_parameters(transformer, device=device)
    transformer.infer_native_shapes(dataset.paths)
    infer_attributes(transformer, dataset.paths)
    job = Job(transformer.make_batch_extractor(compute_hashes=True), reducer, strict, float(image_timeout))
    sources = job.batch_extractor.loader.build_sources(dataset.paths, dataset.resolve_file_column)
    n_jobs = n_jobs or transformer.get_runtime_parameter("n_jobs")
    feature_names = (transformer if reducer is None else reducer[-1]).get_feature_names_out().tolist()
    store_settings = _make_store_settings(transformer, model_bytes)

    check_no_overlap(output, _list_input_paths(dataset, sources, model, parameters), is_store=True)
    _check_missing_files(dataset, strict)
    preload_metadata(_list_mask_paths(sources))

    store_path.parent.mkdir(parents=True, exist_ok=True)
    # A new store always needs workers, so they start while it is being created.
    prestart_count = 0
    if not description and not scheduler and job.is_importable:
        max_chunk_count = -(-len(dataset) // (MIN_CHUNK_ROWS * shard_count))
        prestart_count = min(resolve_thread_count(n_jobs, "n_jobs"), max_chunk_count)
    with (
        _translate_write_errors(output, output_path),
        prestart_processes(prestart_count) as idle_processes,
        lock_store(output_path, shard),
    ):
        incremental.complete_interrupted_update(output_path, is_exclusive=shard_count == 1)
        builder = StoreBuilder(
            job, feature_names, store_settings, model_bytes, output_path, shard, scheduler, n_jobs, idle_processes
        )
        store, extracted_count = builder.build_store(store_path, dataset, sources, overwrite)
        is_part = store.path != store_path
        failed_count, pending_count = _report_row_statuses(store, load_store_dataset(store) if is_part else dataset)
        if pending_count and shard_count == 1:
            raise StoreChangedError.from_path(output_path)
        if is_part:
            log.warning(
                f"When every shard has finished, run the same command without {format_parameter('shard')} to add the "
                f"new rows to {output}."
            )
        elif overwrite:
            store = _replace_output(store, output_path, failed_count)
    return Extraction(store, extracted_count, failed_count, pending_count)


def _validate_run_parameters(shard: tuple[int, int], overwrite: bool, image_timeout: float) -> None:
    shard_count = validate_int(shard[1], f"The count in {format_parameter('shard')}")
    validate_int(shard[0], f"The index in {format_parameter('shard')}", min_value=0, max_value=shard_count)
    if overwrite and shard_count > 1:
        raise ParameterError(
            f"{format_parameter('overwrite', True)} cannot be combined with {format_parameter('shard')}, because it "
            "would delete the chunks of the other shards. Delete the store first."
        )
    if not isinstance(image_timeout, Real) or not 0 < image_timeout <= _MAX_IMAGE_TIMEOUT_SECONDS:
        raise ParameterError(
            f"{format_parameter('image_timeout')} must be above 0 and at most {_MAX_IMAGE_TIMEOUT_SECONDS:,} seconds, "
            f"not {image_timeout!r}."
        )


def _validate_output_type(output: StrPath, output_path: Path) -> None:
    """Raise InputError if `output_path` exists and is neither a store nor an empty directory."""
    if not output_path.exists() or read_description(output_path) is not None:
        return
    if output_path.is_file() or any(output_path.iterdir()):
        raise InputError(
            f"The output {output} exists and is not a feature store, so it cannot be replaced. Choose another output."
        )


def _validate_feature_selection(
    features: object, recipe: str | None, model: StrPath | None, parameters: Mapping[str, object]
) -> None:
    """Raise ParameterError if the features are selected in two conflicting ways."""
    if model is not None and (features or recipe or parameters):
        raise ParameterError(
            f"{format_parameter('model')} determines the features, so it cannot be combined with "
            f"{format_parameter('features')}, {format_parameter('recipe')}, feature parameters or read options."
        )
    if recipe and isinstance(features, ImageTransformer):
        raise ParameterError(
            f"{format_parameter('recipe', recipe)} cannot be combined with a transformer in "
            f"{format_parameter('features')}. Remove one of them."
        )


def _make_store_settings(transformer: ImageTransformer, model_bytes: bytes | None) -> dict[str, Any]:
    """Return the attribute `settings` of the store, which a resumed run must match."""
    return {
        "features": {} if model_bytes else serialize_features(transformer),
        "reading": asdict(transformer.get_read_options()),
        "model": model_bytes and hashlib.sha256(model_bytes).hexdigest(),
        "device": transformer.get_runtime_parameter("device"),
    }


def _list_mask_paths(sources: Sequence[RowSource]) -> list[str]:
    masks = (mask for source in sources if isinstance(source, SourceWithMasks) for mask in source.masks.values())
    return [mask for mask in masks if not is_run_length_text(mask)]


def _list_input_paths(
    dataset: Dataset, sources: Sequence[RowSource], model: StrPath | None, parameters: Mapping[str, object]
) -> list[StrPath]:
    """Return every path that the extraction reads: tables, the model, network weights, images and masks."""
    mask_paths = _list_mask_paths(sources)
    weight_paths = [value for value in parameters.values() if isinstance(value, str | Path) and os.path.isfile(value)]
    paths = [dataset.origin, *dataset.list_input_files(), model, *weight_paths, *dataset.paths, *mask_paths]
    return [path for path in paths if path]


def _replace_output(store: FeatureStore, output_path: Path, failed_count: int) -> FeatureStore:
    """Move `store` to `output_path` and return it, unless that would replace a store with failed rows only."""
    if failed_count == store.n_rows and output_path.exists():
        remove_store(store.path)
        raise InputError(
            f"Extraction failed for every row ({failed_count:,}), so the store {output_path} was not replaced. "
            "Repair the image files first."
        )
    store.verify_identity()
    remove_store(output_path, successor=store.path)
    incremental.remove_parts(output_path)
    return store.reopen(output_path)


@contextmanager
def _translate_write_errors(output: StrPath, output_path: Path) -> Iterator[None]:
    """Re-raise an OSError with the name of `output`, or as StoreChangedError if another writer caused it."""
    try:
        yield
    except OSError as error:
        if not error.strerror:
            raise
        # Without working locks, another writer can take this one's destination, or delete its temporary stores.
        relative_name = str(error.filename).removeprefix(os.path.join(output_path.parent, ""))
        is_store_file = relative_name.lstrip(".").startswith(output_path.name.lstrip("."))
        if is_store_file and error.errno in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            raise StoreChangedError.from_path(Path(output)) from error
        raise OSError(
            f"Cannot write {output}: {error.strerror}. Fix the cause, then run the same command to resume."
        ) from error


def _merge_feature_params(
    feature_params: Mapping[str, Any], settings: dict[str, Any], read_options: dict[str, Any] | None, device: str
) -> dict[str, Any]:
    """Return all parameters of the features. Raise ParameterError if one is given twice with different values."""
    keyword_params = settings | ({"read_options": read_options} if read_options else {})
    for name, value in feature_params.items():
        is_device = get_short_name(name.replace(".", "__")) == "device" and should_use_gpu(device)
        other_value = device if is_device else keyword_params.get(name, value)
        if other_value is not value and other_value != value:
            raise ParameterError(f"{name} is given twice, as {other_value!r} and as {value!r}. Remove one of them.")
    return keyword_params | dict(feature_params)


def _serialize_fitted_features(transformer: ImageTransformer) -> bytes | None:
    """Return `transformer` as the content of a model file, or None if it has no extractor that requires fitting."""
    trainable_extractors = [extractor for extractor in transformer.get_extractors() if extractor.learned]
    if not trainable_extractors:
        return None
    if not transformer.__sklearn_is_fitted__():
        raise ParameterError(
            f"The feature extractor {trainable_extractors[0].name!r} must be fitted first. Run `fastcxr train` with "
            f"the same {format_parameter('features')}, then extract with {format_parameter('model')}."
        )
    from fastcxr.persistence.models import save_model

    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model")
        save_model(transformer, model_path)
        return model_path.read_bytes()


def _load_extractor(model: StrPath | bytes) -> tuple[ImageTransformer, Pipeline | None]:
    """Return the image transformer of a model file, and the steps between it and the classifier, if any."""
    from fastcxr.persistence.models import load_model
    from fastcxr.recipes.stores import build_model_extractor

    pipeline = build_model_extractor(load_model(model))
    return pipeline[0], pipeline[1:] if len(pipeline) > 1 else None


def _check_missing_files(dataset: Dataset, strict: bool) -> None:
    """Log a warning for missing image files. Raise instead if all are missing, or if `strict`."""
    missing_rows = replace(dataset, stored=None).missing_rows()  # check the files even if the input is a store
    if not missing_rows:
        return
    row_list = format_truncated_list(map(dataset.format_row, missing_rows))
    message = f"No file was found for {format_count(len(missing_rows), 'row')}: {row_list}."
    if len(missing_rows) == len(dataset):
        raise InputError(
            f"{message} The first path is {dataset.paths[0]}. Set the image directory with {format_parameter('root')}."
        )
    if strict:
        raise RowFailedError(message)
    log.warning(
        f"{message} These rows fail unless the store already contains their features. Exclude them with "
        f"{format_parameter('skip_missing', True)}."
    )


def _report_row_statuses(store: FeatureStore, dataset: Dataset) -> tuple[int, int]:
    """Log the failures and warnings of the rows of `store`, and return the counts of failed and pending rows."""
    reportable_records, pending_count = {}, 0
    for rows in map(store.get_chunk_slice, range(store.n_chunks)):
        try:
            records = store.read_outcomes(rows)
        except CorruptStoreError:  # the shard that owns the chunk will extract it again
            records = [ImageRecord.from_pending()] * (rows.stop - rows.start)
        for row, record in enumerate(records, rows.start):
            if record.status is ImageStatus.PENDING:
                pending_count += 1
            elif is_reportable(record):
                reportable_records[row] = record
    if report := report_image_records(reportable_records, len(dataset), dataset.format_row):
        log.warning(report)
    return sum(bool(record.error) for record in reportable_records.values()), pending_count
