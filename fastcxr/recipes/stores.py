"""Uses the features in a store instead of running a pipeline's extraction steps."""

import copy
from functools import lru_cache
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import Indices
from fastcxr.base import get_steps, get_steps_before_classifier
from fastcxr.datasets.dataset import Dataset
from fastcxr.exceptions import InputError, StoreError
from fastcxr.features.base import ImageTransformer
from fastcxr.features.batch_extractor import ExtractedBatch
from fastcxr.features.outcomes import clear_withheld_flag
from fastcxr.features.parameters import set_shared_parameters
from fastcxr.features.registry import iterate_parameter_changes, make_features, serialize_features
from fastcxr.features.union import Features
from fastcxr.io.image.types import ReadOptions
from fastcxr.models.multilabel import CalibratedFindings
from fastcxr.models.training_record import get_training_record
from fastcxr.persistence.models import load_model
from fastcxr.store.migration import migrate_settings
from fastcxr.store.reader import FeatureStore

_MAX_IN_MEMORY_VALUES = 2**27  # a larger matrix stays on disk


def build_model_extractor(model: BaseEstimator) -> Pipeline:
    """Return the steps of a fitted `model` that precede its classifier, with its training record.

    For a multilabel model, the last step is included, and outputs one score per finding.
    """
    steps = get_steps_before_classifier(model)
    if isinstance(model, Pipeline) and isinstance(model[-1], CalibratedFindings):  # each finding has separate steps
        steps = [*get_steps(model[:-1]), model[-1]]
    if not steps or not isinstance(steps[0], ImageTransformer):
        raise InputError("The model cannot be an extractor: its input is not images. Use a model from `fastcxr train`.")
    if getattr(steps[0], "columns", ()):
        raise InputError(
            "The model cannot be an extractor: it uses clinical or site columns. Train it without "
            f"{format_parameter('clinical')} and {format_parameter('harmonise')}."
        )
    extractor = Pipeline([("features", steps[0]), *((f"reducer{n}", step) for n, step in enumerate(steps[1:], 1))])
    extractor.training_ = get_training_record(model)
    return extractor


@lru_cache(maxsize=1)
def load_store_extractor(store: FeatureStore | None) -> Pipeline | None:
    """Return the extractor of the model that computed the features in `store`, or None if there is no model."""
    if store is None or not store.settings["model"]:
        return None
    extractor = build_model_extractor(load_model(store.read_model_bytes()))
    extractor.digest = store.settings["model"]
    return extractor


def rebuild_store_extractor(store: FeatureStore, n_jobs: int | None) -> Pipeline:
    """Return the steps that compute the features of `store` for other images, on the CPU.

    Raise StoreError if this installation would compute different features.
    """
    extractor = copy.deepcopy(load_store_extractor(store))
    if extractor is None:
        settings = migrate_settings(store.description)
        try:
            transformers = [_rebuild_transformer(store, *item) for item in settings["features"].items()]
        except InputError as error:
            raise StoreError(
                f"Cannot compute the features of the store {store.path} for other images: {error} Install or import "
                "the package that defines them, or extract the images to a store with the same features."
            ) from error
        named_transformers = [(f"transformer{index}", transformer) for index, transformer in enumerate(transformers)]
        extractor = Pipeline([("features", Features(named_transformers, read_options=settings["reading"]))])
        find_stored_columns(store, extractor)
    set_shared_parameters(extractor, device="cpu", n_jobs=n_jobs)
    return extractor


def find_stored_columns(store: FeatureStore, extractor: Pipeline) -> Indices | None:
    """Return the indices of the columns of `store` that `extractor` computes, or None if it computes all of them.

    Raise StoreError if the store lacks those features or was extracted with other parameters.
    """
    settings = migrate_settings(store.description)
    hint = "Omit that parameter, extract the features again, or pass the manifest."
    if settings["model"] != getattr(extractor, "digest", None):
        raise StoreError(
            f"The store {store.path} and the other input were extracted with different models. Use one model for both."
        )
    if settings["model"]:
        return None
    if extractor[0].get_read_options() != ReadOptions(**settings["reading"]):
        raise StoreError(f"The store {store.path} was extracted with other read options: {settings['reading']}. {hint}")
    columns_by_name, start = {}, 0
    for name, stored_params in settings["features"].items():
        stop = start + sum(
            block_extractor.n_features
            for block_extractor in _rebuild_transformer(store, name, stored_params).get_extractors()
        )
        columns_by_name[name], start = np.arange(start, stop), stop
    column_blocks = []
    for transformer, (name, requested_params) in zip(
        extractor[0].get_transformers(), serialize_features(extractor[0]).items(), strict=True
    ):
        candidate_names = [key for key in columns_by_name if key.partition("#")[0] == transformer.name]
        if not candidate_names:
            raise StoreError(
                f"The store contains {','.join(columns_by_name)}, but the recipe needs {type(transformer).__name__}. "
                f"Select stored features with {format_parameter('recipe')} or {format_parameter('features')}, or pass "
                "the manifest as the input."
            )
        match = next(
            (
                key
                for key in candidate_names
                if not any(iterate_parameter_changes(settings["features"][key], requested_params))
            ),
            None,
        )
        if match is None:
            key, stored_value, requested_value = next(
                iterate_parameter_changes(settings["features"][candidate_names[0]], requested_params, name)
            )
            raise StoreError(f"The store has {key}={stored_value}, not {requested_value} ({store.path}). {hint}")
        column_blocks.append(columns_by_name[match])
    columns = np.concatenate(column_blocks)
    return None if np.array_equal(columns, np.arange(start)) else columns


def read_stored_features(
    dataset: Dataset, extractor: Pipeline, columns: Indices | None, n_jobs: int | None
) -> ExtractedBatch:
    """Return the stored `columns` of `dataset`, with the records that `extractor` would produce from the images."""
    assert dataset.stored is not None
    store, rows = dataset.stored
    start = int(rows.min())
    matrix, records = (
        store.features.select_subset(rows, columns),
        store.read_outcomes(slice(start, int(rows.max()) + 1)),
    )
    if not any(feature.has_validity_column for feature in extractor[0].get_extractors()):
        records = [clear_withheld_flag(record) for record in records]
    matrix.n_jobs = n_jobs
    in_memory = matrix.shape[0] * matrix.shape[1] <= _MAX_IN_MEMORY_VALUES
    return ExtractedBatch(
        matrix[:] if in_memory else matrix, [records[row] for row in rows - start], store.read_perceptual_hashes(rows)
    )


def get_stored_shape(store: FeatureStore) -> tuple[int, int] | None:
    """Return the shape of the store's first usable image."""
    return next(((record.rows, record.columns) for record in store.read_outcomes() if not record.error), None)


def _rebuild_transformer(store: FeatureStore, name: str, parameters: dict[str, Any]) -> ImageTransformer:
    feature_type = name.partition("#")[0]
    features: ImageTransformer = make_features(feature_type, {feature_type: parameters})
    features.infer_native_shapes([], known_shape=get_stored_shape(store) if parameters.get("size", 0) is None else None)
    return features
