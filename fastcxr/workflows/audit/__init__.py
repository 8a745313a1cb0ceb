"""Checks a collection for unusable images and, if it has labels, for leaks and shortcuts, which inflate metrics."""

from collections.abc import Sequence
from typing import Any, LiteralString

import numpy as np

from fastcxr._utils.messages import format_message, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.validation import validate_int, validate_names
from fastcxr.datasets.dataset import Dataset, DatasetLike
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.datasets.schema import COLUMN_NAMES
from fastcxr.exceptions import ParameterError
from fastcxr.tables.values import encode_categories
from fastcxr.tasks.selection import LabelMap, LabelNames, create_task
from fastcxr.workflows.audit import checks
from fastcxr.workflows.audit.embedding import compute_embedding
from fastcxr.workflows.audit.images import AuditedImages, build_extractor, has_image_files, read_unlabelled_images
from fastcxr.workflows.audit.labelled import check_shortcuts, prepare_labelled_dataset
from fastcxr.workflows.audit.outliers import find_outliers
from fastcxr.workflows.audit.result import RECORD_COLUMNS, Audit
from fastcxr.workflows.data.prepared_dataset import validate_covariate_columns

__all__ = ["Audit", "audit"]


def audit(
    data: DatasetLike,
    *,
    positive: LabelNames = None,
    findings: LabelNames = None,
    score_column: str | None = None,
    map_labels: LabelMap = None,
    split_column: str | None = None,
    harmonise: str | None = None,
    labels: bool = True,
    by: str | Sequence[str] = (),
    read_options: dict[str, Any] | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    skip_unreadable: bool = False,
) -> Audit:
    """Find unreadable, duplicate, non-frontal and unusual images. With labels, also check for leaks and shortcuts.

    All images are checked. Above 4,000 images, the classifiers that find shortcuts use a random sample of patients.

    Parameters
    ----------
    split_column : str, optional
        The column that assigns each row to the training or test set. By default, it is detected by name.
    harmonise : str, optional
        A column of sites. The source classifier is then also run after ComBat, fitted inside its folds.
    labels : bool
        Whether to use the labels, if there are at least two distinct ones. If False, only the images are checked.
    by : str or sequence of str
        The columns by which `write_report` colours the map of the collection: those of the input, "image_height",
        "image_width" or "image_decoding". By default, those of label, source, view and maker that have several values.
    skip_unreadable : bool
        Unreadable images are always listed, and excluded from the other checks. If True, they cause no warning.
    read_options, n_jobs
        As for `HOG`.
    data, positive, findings, score_column, map_labels, seed
        As for `evaluate`.

    Returns
    -------
    Audit
        Its `findings`, each with a check, a severity and a message, its `verdict`, and its `table` of images.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> result = fastcxr.audit(manifest, labels=False)
    >>> result.findings[0]["check"], result.findings[0]["severity"]
    ('duplicates', 'ok')
    """
    dataset = ensure_dataset(data)
    validate_int(seed, "seed", min_value=0)
    table = dataset.table
    split = table.require_column(split_column) if split_column else table.find_first_column(COLUMN_NAMES["split"])
    map_columns = _resolve_map_columns(dataset, validate_names(by, "by"))
    extractor = build_extractor(read_options, n_jobs)
    label_parameters: dict[LiteralString, LabelNames | LabelMap] = {
        "positive": positive,
        "findings": findings,
        "score_column": score_column,
        "map_labels": map_labels or None,
        "harmonise": harmonise,
    }
    # The command line passes an empty tuple for a repeatable option.
    explicit_names = [name for name, value in label_parameters.items() if value is not None and np.asarray(value).size]

    prepared, shortcut_results = None, []
    if _should_use_labels(dataset, labels, explicit_names):
        sites = [harmonise] if harmonise else []
        dataset.select_columns(sites)  # validates `harmonise` before any image is read
        validate_covariate_columns(dataset, sites)
        task, has_pixels = create_task(positive, map_labels, None, findings, score_column), has_image_files(dataset)
        prepared = prepare_labelled_dataset(dataset, task, extractor, has_pixels)
        images = AuditedImages.from_prepared(dataset, prepared, has_pixels)
        shortcut_results = check_shortcuts(prepared, has_pixels, harmonise, seed, n_jobs)
    else:
        images = read_unlabelled_images(dataset, extractor)

    embedding = compute_embedding(images.split_features()[1], seed)
    outliers = find_outliers(images, embedding, seed, n_jobs)
    results = [
        checks.check_duplicates(images, split, prepared.y_true if prepared else None),
        *([checks.check_patient_splits(images, split)] if prepared or split else []),
        checks.check_lung_confidence(images),
        *shortcut_results,
        checks.check_readability(images, skip_unreadable),
        *checks.check_views(images),
        checks.check_outliers(images, outliers),
    ]
    return Audit(prepared, seed, results, images, outliers.scores, embedding, map_columns, n_jobs)


def _should_use_labels(dataset: Dataset, labels: bool, label_parameters: list[LiteralString]) -> bool:
    """Return whether to run the checks that need labels. `label_parameters` names those that the caller set."""
    if label_parameters and not labels:
        raise ParameterError(
            f"{format_parameter(label_parameters[0])} requires labels, so it conflicts with "
            f"{format_parameter('labels', False)}. Remove one of them."
        )
    if label_parameters or not labels:
        return labels
    if not (has_classes := _count_categories(dataset.role("label") or []) > 1):
        log.info(format_message("The input has no labels, or only one, so only its images are checked."))
    return has_classes


def _count_categories(values: Sequence[str]) -> int:
    return len(set(encode_categories(values).values()) - {""})


def _resolve_map_columns(dataset: Dataset, names: Sequence[str]) -> tuple[str, ...]:
    """Return the columns that `names` refer to, by name or by role, or the default columns if it is empty."""
    table = dataset.table
    if not names:
        roles = [dataset.roles.get(role) for role in ("label", "source")]
        columns = dict.fromkeys([*roles, *(table.find_first_column(COLUMN_NAMES[name]) for name in ("view", "maker"))])
        return tuple(column for column in columns if column and _count_categories(table.columns[column]) > 1)
    columns = dict.fromkeys(
        table.find_column(name)
        or dataset.roles.get(name)
        or (name if name in RECORD_COLUMNS else table.require_column(name))
        for name in names
    )
    return tuple(filter(None, columns))
