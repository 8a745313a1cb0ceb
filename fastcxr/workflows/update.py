"""Adds images to a trained model, or removes them, without reading the other training images."""

import copy
import operator
from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.datasets.dataset import DatasetLike
from fastcxr.datasets.duplicates import find_near_duplicates, find_sign_bit_duplicates, match_sign_bits
from fastcxr.datasets.labels import merge_groups
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.datasets.privacy import compute_key_id
from fastcxr.exceptions import InputError
from fastcxr.features.perceptual_hash import PERCEPTUAL_HASH_LENGTH
from fastcxr.linalg.samples import ModelInput, Samples
from fastcxr.metrics.bootstrap import Flags
from fastcxr.model_selection.folds import count_groups, encode_groups
from fastcxr.models.calibration import Calibrated
from fastcxr.models.calibrator import warn_if_no_signal
from fastcxr.models.training_record import ShiftReference, TrainingHashes, UpdateState, get_training_record
from fastcxr.reduction.dcv import DCV
from fastcxr.tables.issuers import qualify_ambiguous_ids
from fastcxr.tasks.selection import LabelMap, LabelNames, get_model_task
from fastcxr.workflows.data.overlap import compute_row_hashes, merge_hashes
from fastcxr.workflows.data.prepared_dataset import InputRows, PreparedDataset, get_required_columns, prepare_dataset
from fastcxr.workflows.data.pretraining import log_calibration_rows, mark_pretraining_rows, select_leaked_labels
from fastcxr.workflows.data.shift_reference import build_reference, compute_shift_samples
from fastcxr.workflows.evaluation.sites import get_site_names

_PRESERVED_ATTRIBUTES = ("estimator", "estimator_", "n_features_in_")  # not copied from the refitted clone


def get_updatable_dcv(model: Pipeline) -> DCV:
    """Return the DCV step of `model`. Raise InputError unless it is the first learned step."""
    head = model[-1]
    estimator = getattr(head, "estimator_", getattr(head, "estimator", None))
    is_image_classifier = len(model) == 2 and isinstance(head, Calibrated) and not get_required_columns(model[1:])
    if not (
        is_image_classifier
        and isinstance(estimator, Pipeline)
        and isinstance(estimator[0], DCV)
        and estimator[0].state_rank is None
    ):
        raise InputError(
            "Only a multiclass recipe whose first learned step is DCV can be updated. Train with "
            f"{format_parameter('recipe', 'hog-dcv')}."
        )
    if any(feature.learned for feature in model[0].get_extractors()):
        raise InputError("A model with a learned vocabulary cannot be updated. Retrain it on all images.")
    return estimator[0]


def build_update_state(dcv: DCV, X: ModelInput, prepared: PreparedDataset, row_hashes: TrainingHashes) -> UpdateState:
    """Return the per-row state that `update` requires, given the features `X` of `prepared`."""
    issuer_tags = row_hashes.issuer_tags
    return UpdateState(
        coordinates=dcv.get_state().compute_coordinates(np.asarray(X)).astype(np.float32),
        labels=prepared.labels,
        fingerprints=row_hashes.fingerprints,
        sign_bits=row_hashes.sign_bits,
        patient_tags=row_hashes.patient_tags,
        issuer_tags=np.zeros_like(row_hashes.patient_tags) if issuer_tags is None else issuer_tags,
        is_pretraining=prepared.is_pretraining,
        perceptual_hashes=prepared.perceptual_hashes,
        shift_samples=compute_shift_samples(prepared, X),
    )


def update(
    model: Pipeline,
    data: DatasetLike,
    *,
    forget: bool = False,
    positive: LabelNames = None,
    map_labels: LabelMap = None,
    target_sensitivity: float | None = None,
    target_specificity: float | None = None,
    skip_unreadable: bool = False,
) -> Pipeline:
    """Add images to the training set of a model, or remove them, without reading its other training images.

    Without a positive class, new labels become new classes. DCV is updated; the classifier and the calibration are
    refitted on the stored coordinates, so the result equals that of training on all the images.

    Parameters
    ----------
    model : Pipeline
        From `train` with `updatable=True`. It is not changed.
    data : Dataset, or any input of `load_dataset`
        The labelled images to add or remove.
    forget : bool
        Remove `data` instead of adding it.
    positive, map_labels, target_sensitivity, target_specificity
        As for `train`. They default to the values stored in the model.
    skip_unreadable : bool
        Skip unreadable images instead of raising an error.

    Returns
    -------
    Pipeline
        The updated copy of `model`.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> model = fastcxr.train(manifest, "hog-dcv", updatable=True)
    >>> others = fastcxr.write_phantom_study("others", patients=12, size=128, seed=1)
    >>> fastcxr.update(model, others).training_["patients"]
    24
    """
    record = get_training_record(model)
    if record is None or record.update_state is None:
        raise InputError(f"The model stores no update state. Retrain it with {format_parameter('updatable', True)}.")
    model = copy.deepcopy(model)
    dcv, head = get_updatable_dcv(model), model[-1]
    task = get_model_task(model, positive, map_labels).with_operating_point(target_sensitivity, target_specificity)
    rows = InputRows.from_dataset(ensure_dataset(data))
    task = task.with_encoder(replace(task.encoder, allow_new_classes=True))
    prepared = prepare_dataset(rows, task, model[:1], skip_unreadable=skip_unreadable)

    fingerprints = [image_record.fingerprint.encode() for image_record in prepared.records]
    is_new = ~np.isin(fingerprints, record.update_state.fingerprints)
    key_names, site = record.hashes.key_names, record.site
    if forget:
        changed_rows = np.arange(len(is_new))
        state = _forget_rows(dcv, record.update_state, prepared, is_new)
    else:
        changed_rows = np.flatnonzero(is_new)
        prepared = mark_pretraining_rows(prepared, [model[:1]])
        row_hashes = compute_row_hashes(prepared.dataset, prepared.records, prepared.perceptual_hashes)
        key_names = sorted({*key_names, *row_hashes.key_names})
        if key_names != [compute_key_id()] and "patient" in prepared.dataset.roles:
            log.warning(
                "Patients cannot be matched without the original IDs and the key file that was used for training "
                "(FASTCXR_KEY). A returning patient counts as a new one, so probabilities may be overconfident."
            )
        state = _add_rows(dcv, record.update_state, prepared, is_new, row_hashes)
        if site:  # the baselines remain those of the first training set
            sources = [*site.sources, *get_site_names(prepared.dataset, changed_rows)]
            site = replace(site, sources=list(dict.fromkeys(sources)))

    groups = _compute_groups(state)
    calibration_mask, leaked_labels = _select_calibration_rows(state, groups)
    _refit_head(head, dcv, state, groups, calibration_mask)
    task.with_encoder(replace(prepared.task.encoder, names=tuple(head.classes_))).finalize_model(model)
    if record.calibration:
        log.warning(format_message("The update discards the local calibration. Run `fastcxr calibrate` again."))

    class_names, class_sizes = np.unique(state.labels, return_counts=True)
    changed_counts = prepared.task.encoder.count_source_labels(
        prepared.dataset.take(changed_rows), prepared.y_true[changed_rows]
    )
    combine = operator.sub if forget else operator.add
    label_counts = {
        name: dict(combine(Counter(record.label_counts.get(name, {})), Counter(changed_counts.get(name, {}))))
        for name in class_names.tolist()
    }
    model.training_ = replace(
        record,
        manifest_sha256=None,
        image_count=len(state.labels),
        patient_count=len(set(_get_patient_keys(state))),
        images_per_class=dict(zip(class_names.tolist(), class_sizes.tolist(), strict=True)),
        label_counts=label_counts,
        skipped_count=len(prepared.failures),
        **prepared.task.to_record(),
        hashes=merge_hashes(state.get_hashes(key_names)),
        site=site and replace(site, leaked_labels=leaked_labels),
        shift_reference=_build_shift_reference(state, groups),
        calibration=None,
        update_state=state,
    )
    warn_if_no_signal(model)
    return model


def _forget_rows(dcv: DCV, state: UpdateState, prepared: PreparedDataset, is_new: Flags) -> UpdateState:
    """Remove the images of `prepared` from `dcv` in place, and return `state` without them."""
    if is_new.any():
        names = format_truncated_list(prepared.dataset.names[row] for row in np.flatnonzero(is_new))
        raise InputError(
            f"The model was not trained on {names}, so they cannot be removed. Exclude them from the input."
        )
    first_rows: dict[bytes, int] = {}
    for row, image_record in enumerate(prepared.records):
        first_rows.setdefault(image_record.fingerprint.encode(), row)
    is_removed = np.array([fingerprint in first_rows for fingerprint in state.fingerprints])
    rows = [first_rows[fingerprint] for fingerprint in state.fingerprints[is_removed]]
    dcv.forget(np.asarray(prepared.features.matrix)[rows], state.labels[is_removed])
    return state.take(~is_removed)


def _add_rows(
    dcv: DCV, state: UpdateState, prepared: PreparedDataset, is_new: Flags, row_hashes: TrainingHashes
) -> UpdateState:
    """Add the new images of `prepared` to `dcv` in place, and return `state` with them."""
    if not is_new.any():
        raise InputError("The model was already trained on all images of the input. Pass new images.")
    if not is_new.all():
        log.warning(f"Skipped {format_count(int((~is_new).sum()), 'image')} that the model was already trained on.")
    X = np.asarray(prepared.features.matrix)
    dcv.partial_fit(X[is_new], prepared.labels[is_new])
    return state.concatenate(build_update_state(dcv, X, prepared, row_hashes).take(is_new))


def _build_shift_reference(state: UpdateState, groups: NDArray[np.intp]) -> ShiftReference | None:
    if state.shift_samples is None:
        return None
    cohorts = (state.labels == name for name in np.unique(state.labels))
    return build_reference(state.shift_samples, groups, cohorts, bool(state.patient_tags.any()))


def _get_patient_keys(state: UpdateState) -> NDArray[np.str_]:
    """Return a key for each row that is equal within a patient. An image without a patient ID counts as one patient."""
    tags = np.where(state.patient_tags == b"", state.fingerprints, state.patient_tags)
    return np.array(qualify_ambiguous_ids(tags.astype(str).tolist(), state.issuer_tags.astype(str).tolist()))


def _compute_groups(state: UpdateState) -> NDArray[np.intp]:
    """Return the group of each row, joining patients, identical images and near-duplicates as `train` does."""
    patients = encode_groups(_get_patient_keys(state))
    hashes = state.perceptual_hashes
    if hashes is None:  # models of 0.2.0 and earlier kept only the sign bits
        hashes = np.zeros((len(patients), PERCEPTUAL_HASH_LENGTH), dtype=np.float32)
    _, first_rows, image_ids = np.unique(state.fingerprints, return_index=True, return_inverse=True)
    pairs = [
        *enumerate(first_rows[image_ids].tolist()),
        *find_near_duplicates(hashes, state.fingerprints.tolist(), patients),
    ]
    if len(rows_without_hash := np.flatnonzero(~hashes.any(axis=1))):
        sign_bits = state.sign_bits[rows_without_hash]
        pairs += [(rows_without_hash[a], rows_without_hash[b]) for a, b in find_sign_bit_duplicates(sign_bits)]
        matches = match_sign_bits(hashes, sign_bits)
        pairs += [(row, rows_without_hash[match]) for row, match in enumerate(matches) if match >= 0]
    return merge_groups(patients, pairs)


def _select_calibration_rows(state: UpdateState, groups: NDArray[np.intp]) -> tuple[Flags | None, list[str]]:
    """Return the mask of the rows outside the pretraining data (None for all rows), and the classes too rare in it."""
    mask = ~np.isin(groups, groups[state.is_pretraining])
    if mask.all():
        return None, []
    counts = {str(name): count_groups(groups[mask & (state.labels == name)]) for name in np.unique(state.labels)}
    leaked_labels = select_leaked_labels(counts)
    log_calibration_rows(~mask, leaked_labels)
    return mask, leaked_labels


def _refit_head(
    head: Calibrated, dcv: DCV, update_state: UpdateState, groups: NDArray[np.intp], calibration_mask: Flags | None
) -> None:
    """Refit the classifier and calibration of `head` in place, keeping its updated DCV.

    A clone is fitted on the stored coordinates, in which DCV finds the same directions as in the features.
    """
    coordinates = update_state.coordinates
    refitted, state = clone(head), dcv.get_state()
    refitted.estimator[0].set_params(keep_state=False)
    refitted.fit(Samples(coordinates, calibration_mask=calibration_mask).pack(), update_state.labels, groups)
    head.__dict__.update({name: value for name, value in vars(refitted).items() if name not in _PRESERVED_ATTRIBUTES})
    head.feature_mean_ = (state.origin + state.reconstruct_vectors(refitted.feature_mean_[None])[0]).astype(np.float32)
    reduced = coordinates @ state.compute_coordinates(dcv.components_ + state.origin).T + dcv.components_ @ state.origin
    head.estimator_[1:].fit(reduced, update_state.labels)
