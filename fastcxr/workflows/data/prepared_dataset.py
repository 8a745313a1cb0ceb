"""Validates a dataset and reads its usable rows, with their encoded labels, patient groups and features."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, join_messages, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import FeatureMatrix, Flags, Indices
from fastcxr._utils.validation import validate_names
from fastcxr.base import Role, get_role, get_steps
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.duplicates import find_exact_duplicates, find_near_duplicates
from fastcxr.datasets.labels import encode_patients, merge_groups
from fastcxr.datasets.pretraining_overlap import PretrainingExclusion, PretrainingOverlap
from fastcxr.datasets.public_values import has_record_numbers
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.features.base import Feature
from fastcxr.features.batch_extractor import find_withheld
from fastcxr.features.outcomes import clear_withheld_flag, is_unsure, report_image_records
from fastcxr.features.union import add_passthrough_columns
from fastcxr.features.view_policy import is_frontal_training_set
from fastcxr.io.image.types import ImageRecord
from fastcxr.linalg.samples import ModelInput, Samples
from fastcxr.model_selection.folds import SampleSource, encode_groups, fit_with_groups, prepare_fold_samples
from fastcxr.models.calibrator import ensure_feature_mean
from fastcxr.models.image_pipeline import ImagePipeline, get_requires_frontal
from fastcxr.preprocessing.clinical import Clinical
from fastcxr.recipes.recipe import Recipe
from fastcxr.recipes.stores import load_store_extractor
from fastcxr.tables.values import normalize_name
from fastcxr.tasks.base import Task
from fastcxr.tasks.encoders.base import EncodedLabels, format_cohort_counts
from fastcxr.workflows.data.dataset_features import (
    BatchConsumer,
    DatasetFeatures,
    has_same_features,
    prepare_extractor,
    read_features,
)
from fastcxr.workflows.data.row_flow import FlowStep, build_exclusion_steps, build_input_flow


@dataclass(frozen=True)
class InputRows:
    """The rows of one input dataset, or of a training dataset and a test dataset."""

    dataset: Dataset  # all rows, in one table
    inputs: tuple[Dataset, ...]  # the same rows by input, since each input has a root directory and a store
    is_test: NDArray[np.bool_]

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> InputRows:
        return cls(dataset, (dataset,), np.zeros(len(dataset), dtype=bool))

    def take(self, rows: Indices) -> InputRows:
        if len(rows) == len(self.dataset):
            return self
        starts = np.cumsum([0, *map(len, self.inputs)])
        input_indices = (rows[(rows >= start) & (rows < stop)] - start for start, stop in pairwise(starts))
        inputs = tuple(
            dataset.take(indices) for dataset, indices in zip(self.inputs, input_indices, strict=True) if len(indices)
        )
        return InputRows(self.dataset.take(rows), inputs, self.is_test[rows])

    def get_row_dataset(self, row: int) -> Dataset:
        return self.take(np.array([row])).inputs[0]

    def compute_checksums(self, records: Sequence[ImageRecord], model_digest: str | None = None) -> dict[str, str]:
        """Return the SHA-256 of each input table and list, and an order-independent one of the pixels of `records`."""
        checksums = {name: digest for dataset in (self.dataset, *self.inputs) for name, digest in dataset.digests}
        for dataset in self.inputs:
            if not dataset.sha256:  # a directory or a DataFrame has no file to hash
                checksums[f"the rows of {dataset.origin}"] = _compute_sha256(dataset.table.columns)
        if model_digest:
            checksums["the store's model"] = model_digest
        checksums["the images' pixels"] = _compute_sha256(sorted(record.fingerprint for record in records))
        return checksums


@dataclass(frozen=True, repr=False)
class PreparedDataset:
    """The labelled, readable rows of a dataset, with the values that fitting and scoring need."""

    rows: InputRows
    task: Task
    y_true: EncodedLabels
    label_counts: dict[str, dict[str, int]]  # row counts by class, then by source label
    patients: Indices
    groups: Indices  # patients, merged where they share an image; a group is never split across folds
    duplicate_pairs: list[tuple[int, int]]  # pairs of rows whose images are identical or near-duplicates
    records: list[ImageRecord]
    perceptual_hashes: NDArray[np.float32]
    failures: list[dict[str, str]]  # the path and error of each skipped image
    features: DatasetFeatures
    flow: tuple[FlowStep, ...] = ()  # the row counts from the inputs to these rows
    # Both are None unless a feature is pretrained:
    pretraining_overlap: PretrainingOverlap | None = None
    pretraining_exclusion: PretrainingExclusion | None = None  # the rows that were kept out of the test set

    @property
    def dataset(self) -> Dataset:
        return self.rows.dataset

    @property
    def labels(self) -> NDArray[Any]:
        """The targets in the form that the estimator's `fit` takes."""
        return self.task.encoder.get_fit_targets(self.y_true)

    @property
    def is_unsure(self) -> NDArray[np.bool_]:
        """The mask of rows with low lung confidence or a rejected view."""
        return np.array(list(map(is_unsure, self.records)))

    @property
    def is_pretraining(self) -> Flags:
        """The mask of rows whose image or patient was used to pretrain a feature. They must not be tested."""
        return self.pretraining_overlap.mask if self.pretraining_overlap else np.zeros(len(self.y_true), dtype=bool)

    def __repr__(self) -> str:
        return f"<PreparedDataset: {self.format_counts()}>"

    def format_counts(self) -> str:
        """Format the number of images and, if their IDs are known, of patients."""
        images, patients = format_count(len(self.y_true), "image"), format_count(len(set(self.patients)), "patient")
        return f"{images} of {patients}" if "patient" in self.dataset.roles else images

    def take(self, rows: Indices) -> PreparedDataset:
        """Return the subset of the ascending `rows`. The caller records the exclusion in `flow`."""
        input_rows, y_true = self.rows.take(rows), self.y_true[rows]
        new_rows = {row: index for index, row in enumerate(rows.tolist())}
        return replace(
            self,
            rows=input_rows,
            y_true=y_true,
            label_counts=self.task.encoder.count_source_labels(input_rows.dataset, y_true),
            patients=encode_groups(self.patients[rows]),
            groups=encode_groups(self.groups[rows]),
            duplicate_pairs=[
                (new_rows[left], new_rows[right])
                for left, right in self.duplicate_pairs
                if left in new_rows and right in new_rows
            ],
            records=[self.records[row] for row in rows],
            perceptual_hashes=self.perceptual_hashes[rows],
            features=self.features.take(rows),
            pretraining_overlap=self.pretraining_overlap and self.pretraining_overlap.take(rows),
        )

    @property
    def is_frontal(self) -> bool | None:
        """Whether a model that is trained on these rows, without the test set, requires frontal chest views."""
        rows = np.flatnonzero(~self.rows.is_test)
        class_masks = self.task.encoder.get_cohort_masks(self.y_true[rows]).values()
        return is_frontal_training_set([self.records[row] for row in rows], class_masks)

    def find_withheld(self, answer_unsure: bool, model: Pipeline | None = None) -> NDArray[np.bool_]:
        """Return the mask of rows whose prediction `model` withholds; by default, a model trained on these rows."""
        requires_frontal = self.is_frontal if model is None else get_requires_frontal(model)
        return find_withheld(self.records, self.features.extractor[0].get_extractors(), answer_unsure, requires_frontal)

    def with_features(self, extractor: Pipeline) -> PreparedDataset:
        """Return a copy with the features of `extractor`, or `self` if it already has them."""
        if has_same_features(extractor, self.features.extractor) and self.features.matrix is not None:
            return self
        features, records, _ = read_features(extractor, self.rows.inputs, {})
        if report := report_image_records(dict(enumerate(records)), len(self.dataset), self.dataset.format_row):
            raise InputError(
                f"{report}\nExclude them with {format_parameter('where')}, so that all candidates use the same images."
            )
        # The new extractor may have computed lung confidences that the previous one did not.
        records = [
            clear_withheld_flag(old) if new.lung_confidence is None else new
            for old, new in zip(self.records, records, strict=True)
        ]
        return replace(self, records=records, features=replace(features, probed=self.features.probed))

    def drop_features(self) -> PreparedDataset:
        return replace(self, features=replace(self.features, matrix=None, images={}, probed={}))

    def get_samples(self, head: Pipeline) -> SampleSource:
        """Return the `X` of `fit_folds` for `head`: samples, or a function of the training rows that fits them."""
        if self.features.images:
            return lambda train: self.fit_extractor(train, head)[1]
        return self.fit_extractor(np.arange(0), head)[1]

    def fit_extractor(self, train: Indices, head: Pipeline) -> tuple[Pipeline, FeatureMatrix | Samples]:
        """Fit the extractor on the rows `train`. Return it, and the input of `head` for all rows."""

        def fit_on_rows(rows: Indices) -> tuple[Pipeline, FeatureMatrix]:
            return self.features.fit_extractor(rows, self.task.encoder.get_extractor_targets(self.y_true[rows]))

        extractor, matrix = fit_on_rows(train)
        needs_refit = bool(self.features.images) and extractor[0].is_supervised()
        refit = (lambda rows: fit_on_rows(rows)[1]) if needs_refit else None
        columns = get_required_columns(head)
        # The categorical dtype lists every category, so one that a training fold lacks is not rejected as a typo.
        table = self.dataset.select_columns(columns).astype("category") if columns else None
        # Out-of-fold scores of pretraining images are optimistic, because the features have seen their labels.
        is_masked = self.is_pretraining.any() and get_role(head[0]) is Role.CALIBRATOR
        calibration_mask = ~self.is_pretraining if is_masked else None
        return extractor, Samples(matrix, table, refit, calibration_mask=calibration_mask).pack()

    def fit(self, head: Pipeline) -> tuple[Pipeline, ModelInput]:
        """Fit the extractor and `head` on all rows. Return the complete pipeline, and the input of `head`."""
        rows = np.arange(len(self.y_true))
        extractor, X = self.fit_extractor(rows, head)
        products = None if self.features.images else self.features.products  # learned features differ between fits
        [samples] = prepare_fold_samples(head, X, self.labels, self.groups, [rows], products)
        self.task.finalize_model(fit_with_groups(head, samples, self.labels, self.groups))
        ensure_feature_mean(head, X)
        model = join_steps(extractor, head)
        model.requires_frontal_ = self.is_frontal
        return model, X

    def compute_checksums(self) -> dict[str, str]:
        """Return the SHA-256 of each input table and list, and an order-independent one of the decoded pixels."""
        return self.rows.compute_checksums(self.records, getattr(self.features.extractor, "digest", None))

    def build_summary(self) -> dict[str, Any]:
        return {
            "manifest_sha256": self.dataset.sha256,
            "filters": list(self.dataset.filters),
            "positive": self.task.positive,
            "images_per_class": self.task.encoder.count_cohorts(self.y_true),
            "labels": self.label_counts,
            "images": len(self.y_true),
            "images_unsure": int(self.is_unsure.sum()),
            "patients": len(np.unique(self.patients)),
            "grouped_by_patient": "patient" in self.dataset.roles,
        }


def _compute_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def split_recipe(recipe: Recipe, rows: InputRows) -> tuple[Pipeline, Pipeline]:
    """Build `recipe` and return its extractor and head. Any store in `rows` must contain the extractor's features."""
    pipeline = recipe.build()
    extractor, head = load_store_extractor(recipe.store) or pipeline[:1], pipeline[1:]
    if len(extractor) > 1 and get_required_columns(head):
        raise ParameterError(
            f"{format_parameter('clinical')} and {format_parameter('harmonise')} cannot be used with a store of "
            "reduced features. Use the manifest as the input."
        )
    validate_covariate_columns(rows.dataset, get_required_columns(head))
    prepare_extractor(extractor, rows.inputs)
    return extractor, head


def validate_covariate_columns(dataset: Dataset, columns: Sequence[str]) -> None:
    """Raise ParameterError if one of `columns` contains patient IDs or other record numbers."""
    for name in columns:
        column = dataset.table.find_column(name) or dataset.roles.get(name) or name
        is_patient_column = column == dataset.roles.get("patient")
        if is_patient_column or (column in dataset.table.columns and has_record_numbers(dataset, column)):
            raise ParameterError(
                f"Column {name!r} contains patient IDs or other identifiers, so it is invalid for "
                f"{format_parameter('clinical')} and {format_parameter('harmonise')}: it cannot generalise to new "
                "patients, and the model would store the IDs. Use another column, such as age or source."
            )


def join_steps(extractor: Pipeline, head: Pipeline) -> ImagePipeline:
    """Return the `ImagePipeline` of `extractor` and `head`, passing through the columns that `head` requires."""
    (name, features), *others = extractor.steps
    return ImagePipeline([(name, add_passthrough_columns(features, get_required_columns(head))), *others, *head.steps])


def get_required_columns(head: Pipeline) -> list[str]:
    """Return the clinical and site columns that `head` requires in addition to the features."""
    sites = [step.column for step in get_steps(head) if get_role(step) is Role.HARMONISER]
    return list(dict.fromkeys([*validate_names(getattr(head[-1], "clinical", None) or (), "clinical"), *sites]))


def prepare_dataset(
    rows: InputRows,
    task: Task,
    extractor: Pipeline,
    head: Pipeline | None = None,
    *,
    min_patients: int = 0,
    purpose: str = "",
    probes: Mapping[str, Feature] | None = None,
    skip_unreadable: bool = False,
    report_duplicates: bool = True,
    consume_batch: BatchConsumer | None = None,
) -> PreparedDataset:
    """Validate the labels, patients and columns of `rows`, then read each image once.

    Each class needs `min_patients` patients, and `purpose` names the operation in that error message. If `task` already
    has class names, it belongs to a trained model, whose features are computed from the images unless a store contains
    them. With `consume_batch`, each batch of features is passed to it, and the result has no feature matrix.
    """
    is_trained = bool(task.names)
    encoder, y_true = task.encoder.encode_inputs(rows.dataset, rows.inputs)
    task = task.with_encoder(encoder)

    is_labelled = encoder.get_known_mask(y_true)
    flow = build_input_flow(rows.inputs)
    if rows.is_test.any() and len(rows.inputs) == 1:
        training_count, test_count = int((~rows.is_test).sum()), int(rows.is_test.sum())
        flow.append(FlowStep("Split by the test filter", len(is_labelled), training_count, test_count))
    exclusion_reason = encoder.exclusion_reason.format(map_labels=format_parameter("map_labels"))
    flow += build_exclusion_steps(exclusion_reason, ~is_labelled, rows.is_test)
    rows, y_true = rows.take(np.flatnonzero(is_labelled)), y_true[is_labelled]

    patients = encode_patients(rows.dataset)
    counts = format_cohort_counts(encoder.count_source_labels(rows.dataset, y_true), encoder.count_cohorts(y_true))
    log.info(format_message("{}: {}.", mark_public(encoder.label_type.title()), mark_public(counts)))
    requirement = f"{purpose} needs at least {min_patients} patients"
    encoder, y_true = encoder.validate_group_counts(y_true, patients, ~rows.is_test, min_patients, requirement)
    if head is not None and (columns := get_required_columns(head)):
        _validate_covariates(rows, head, columns, encoder.get_label_columns(rows.dataset))
    if not skip_unreadable:
        for dataset in rows.inputs:
            _validate_files_exist(dataset)

    features, records, hashes = read_features(extractor, rows.inputs, probes or {}, is_trained, consume_batch)
    failures = [
        {"path": rows.dataset.names[row], "error": record.error} for row, record in enumerate(records) if record.error
    ]
    if report := report_image_records(dict(enumerate(records)), len(rows.dataset), rows.dataset.format_row):
        if not skip_unreadable or len(failures) == len(records):
            raise InputError(
                f"{report}\nRepair the files, or skip them with {format_parameter('skip_unreadable', True)}."
            )
        log.warning(report)
        is_failed = np.array([bool(record.error) for record in records])
        flow += build_exclusion_steps("Image not usable", is_failed, rows.is_test)
        readable = np.flatnonzero(~is_failed)
        rows, features = rows.take(readable), features.take(readable)
        records = [records[row] for row in readable]
        y_true, patients, hashes = y_true[readable], patients[readable], hashes[readable]

    duplicate_pairs = _find_duplicate_pairs(rows.dataset, records, hashes, y_true, patients, report_duplicates)
    groups = merge_groups(patients, duplicate_pairs)
    label_counts = encoder.count_source_labels(rows.dataset, y_true)
    requirement += " with distinct, readable images"
    encoder, y_true = encoder.validate_group_counts(y_true, groups, ~rows.is_test, min_patients, requirement)
    return PreparedDataset(
        rows=rows,
        task=replace(task, encoder=encoder),
        y_true=y_true,
        label_counts=label_counts,
        patients=patients,
        groups=groups,
        duplicate_pairs=duplicate_pairs,
        records=records,
        perceptual_hashes=hashes,
        failures=failures,
        features=features,
        flow=tuple(flow),
    )


def _validate_covariates(rows: InputRows, head: Pipeline, columns: list[str], label_columns: Iterable[str]) -> None:
    """Raise InputError if one of `columns` is a label column, or has a value that `head` cannot encode."""
    if leaked_columns := set(map(normalize_name, columns)) & set(map(normalize_name, label_columns)):
        raise ParameterError(f"Column {min(leaked_columns)!r} is the prediction target. Remove it from the covariates.")
    table = rows.dataset.select_columns(columns)
    fitted_encoder = getattr(head[-1], "encoder_", None)
    encoder = fitted_encoder or Clinical(getattr(head[-1], "clinical", ())).fit(table[~rows.is_test])
    encoder.transform(table)


def _validate_files_exist(dataset: Dataset) -> None:
    if missing_rows := dataset.missing_rows():
        examples = format_truncated_list(map(dataset.format_row, missing_rows))
        first_path = dataset.paths[missing_rows[0]] or "empty"
        raise InputError(
            f"No file was found for {format_count(len(missing_rows), 'row')} of {len(dataset):,}: {examples}. "
            f"The first path is {first_path}. Correct the paths, set their directory with {format_parameter('root')}, "
            f"or exclude these rows with {format_parameter('skip_missing', True)}."
        )


def _find_duplicate_pairs(
    dataset: Dataset,
    records: Sequence[ImageRecord],
    perceptual_hashes: NDArray[np.float32],
    y_true: EncodedLabels,
    patients: Indices,
    log_warnings: bool,
) -> list[tuple[int, int]]:
    """Return the pairs of rows whose images are identical, followed by the pairs of near-duplicates."""
    fingerprints = [record.fingerprint for record in records]
    exact_pairs = find_exact_duplicates(fingerprints)
    near_pairs = find_near_duplicates(perceptual_hashes, fingerprints, patients)
    all_pairs = exact_pairs + near_pairs
    conflicting_pairs = [(first, second) for first, second in all_pairs if (y_true[first] != y_true[second]).any()]
    for pairs, description in [
        (exact_pairs, "identical images; each pair is assigned to one fold"),
        (near_pairs, "near-duplicates; each pair is assigned to one fold"),
        (conflicting_pairs, "duplicates with different labels"),
    ]:
        if pairs and log_warnings:
            examples = format_truncated_list((join_messages(" = ", map(dataset.format_row, pair)) for pair in pairs), 3)
            pair_count = format_count(len(pairs), "pair")
            log.warning(format_message("Found {} of {}: {}.", pair_count, mark_public(description), examples))
    return all_pairs
