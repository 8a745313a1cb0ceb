"""Report sections that show individual images and the fitted model's reduced space."""

import heapq
from collections.abc import Sequence

import numpy as np
from sklearn.decomposition import PCA
from sklearn.pipeline import Pipeline

from fastcxr._utils.matrix import RowSubset
from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.text_table import Table
from fastcxr._utils.typing import FeatureMatrix, Indices
from fastcxr.anatomy.finder import CONFIDENCE_THRESHOLD
from fastcxr.base import get_steps_before_classifier
from fastcxr.linalg.samples import Samples, unpack_samples
from fastcxr.model_selection.folds import get_training_rows
from fastcxr.models.calibrator import ensure_feature_mean
from fastcxr.report import plots
from fastcxr.report.attribution_maps import build_attribution_blocks
from fastcxr.report.gallery import Renderer, build_gallery
from fastcxr.report.lungs import COLOUR_LEGEND, render_outlined_thumbnail
from fastcxr.report.page import Block, Plot
from fastcxr.report.task_presenters import get_presenter
from fastcxr.report.thumbnails import make_thumbnail
from fastcxr.workflows.attribution import resolve_labels
from fastcxr.workflows.data.prepared_dataset import PreparedDataset, join_steps
from fastcxr.workflows.evaluation.result import Evaluation
from fastcxr.workflows.reproduce.common import ScatterPlot

_MAX_ERROR_COUNT = 8
_MAP_COUNT = 4
_OUTLINE_COUNT = 4
_MAX_POINT_COUNT = 3000


def build_inspection_blocks(
    result: Evaluation, include_images: bool, explain_labels: str | Sequence[str] = ()
) -> list[Block]:
    """Return sections for the largest errors, and the first fold's reduced space and attribution maps."""
    prepared, task, predicted_rows = result.study, result.study.task, result.answered_rows
    presenter = get_presenter(task)
    error_sizes = presenter.compute_error_sizes(prepared.y_true[predicted_rows], result.get_outputs(predicted_rows))
    rows = predicted_rows[np.argsort(-error_sizes)[: np.count_nonzero(error_sizes)]]
    first_per_patient = np.sort(np.unique(prepared.patients[rows], return_index=True)[1])
    rows = rows[first_per_patient[:_MAX_ERROR_COUNT]]
    largest_errors = [
        (row, [prepared.dataset.format_row(row), presenter.format_error(prepared.y_true[row], result.get_outputs(row))])
        for row in rows
    ]
    error_table: Block = Table(
        "Largest errors", ["image", ""], [lines for _, lines in largest_errors], "" if largest_errors else "None.", 2
    )
    blocks = [
        _build_row_gallery("Largest errors", prepared, largest_errors)
        if include_images and largest_errors
        else error_table
    ]

    test, extractor = predicted_rows[result.folds[predicted_rows] == 0], result.extractor
    if not result.is_pretrained:
        train = get_training_rows(result.split.held_out_folds == 0, prepared.groups)
        extractor, X = prepared.with_features(extractor).fit_extractor(train, result.head)
        if result.confusion_matrix is not None:
            note = (
                "From the first fold's model. It is overfitted if training images separate far better than test images."
            )
            figure = plots.plot_reduced_spaces([_project_samples(prepared, X, result.head, train, test)], task.names)
            blocks.insert(0, Plot("The reduced space", figure, note))
        if include_images:
            ensure_feature_mean(result.head, RowSubset(unpack_samples(X).matrix, train))
    if include_images:
        examples = _select_examples(result, test, explain_labels)
        blocks += build_attribution_blocks(join_steps(extractor, result.head), prepared, examples)
        blocks += _build_outline_blocks(prepared)
    return blocks


def _select_examples(result: Evaluation, test: Indices, explain_labels: str | Sequence[str]) -> list[tuple[int, str]]:
    """Return a (row, label) pair for the most confident correct predictions of each label, among the rows `test`."""
    task, y_true = result.study.task, result.study.y_true[test]
    labels = resolve_labels(explain_labels, [*task.names, *task.encoder.too_rare])
    example_scores = get_presenter(task).compute_example_scores(y_true, result.get_outputs(test), labels)
    examples = [
        (test[index], label)
        for label, scores in example_scores.items()
        for index in np.argsort(-scores)[: max(1, _MAP_COUNT // len(example_scores))]
        if not np.isnan(scores[index])
    ]
    if missing_labels := [label for label in labels if all(label != name for _, name in examples)]:
        names = mark_public(format_truncated_list(missing_labels))
        log.warning(format_message("No attribution map for {}: the first fold has no correct prediction.", names))
    return examples if labels else examples[: 2 * _MAP_COUNT]


def _build_outline_blocks(prepared: PreparedDataset) -> list[Block]:
    """Return a gallery of the lung outlines with the lowest confidence, if the lungs were located."""
    confidences = [
        (record.lung_confidence, row)
        for row, record in enumerate(prepared.records)
        if record.lung_confidence is not None
    ]
    captioned_rows = [
        (
            row,
            [
                prepared.dataset.format_row(row),
                f"confidence {confidence:.2f}{', unsure' if confidence < CONFIDENCE_THRESHOLD else ''}",
            ],
        )
        for confidence, row in heapq.nsmallest(_OUTLINE_COUNT, confidences)
    ]
    note = f"Unsure: {prepared.is_unsure.sum():,} of {format_count(len(prepared.records), 'image')}. {COLOUR_LEGEND}"
    return (
        [
            _build_row_gallery(
                "Lung outlines, lowest confidence first", prepared, captioned_rows, render_outlined_thumbnail, note
            )
        ]
        if confidences
        else []
    )


def _project_samples(
    prepared: PreparedDataset, X: FeatureMatrix | Samples, head: Pipeline, train: Indices, test: Indices
) -> ScatterPlot:
    """Project a sample of the `train` and `test` rows of `X` with the steps of `head` before its classifier."""
    rng = np.random.default_rng(0)
    train, test = (np.sort(rng.permutation(rows)[:_MAX_POINT_COUNT]) for rows in (train, test))
    rows = np.r_[train, test]
    points = X[rows]
    for step in get_steps_before_classifier(head):
        points = step.transform(points)
    points = np.asarray(points)
    title = "Reduced"
    if points.shape[1] > len(prepared.task.names):
        title = "Principal components"
        points = PCA(2, random_state=0).fit(points[: len(train)]).transform(points)
    return ScatterPlot(title, points, prepared.y_true[rows], np.arange(len(rows)) >= len(train))


def _build_row_gallery(
    title: str,
    prepared: PreparedDataset,
    captioned_rows: list[tuple[int, list[str]]],
    render: Renderer = make_thumbnail,
    note: str = "",
) -> Block:
    read_options = prepared.features.extractor[0].get_read_options()
    return build_gallery(title, prepared.dataset, read_options, captioned_rows, render, note)
