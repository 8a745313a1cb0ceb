"""A report draws attribution maps only for correct predictions."""

from types import SimpleNamespace

import numpy as np
import pytest

import fastcxr
from fastcxr.report.attribution_maps import build_attribution_blocks
from fastcxr.report.task_presenters import MulticlassPresenter, MultilabelPresenter, RegressionPresenter
from fastcxr.tasks.predictions import Predictions
from fastcxr.workflows.attribution import AttributionMethod


@pytest.mark.parametrize(
    ("presenter_type", "y_true", "y_pred", "expected_rows"),
    [
        (MulticlassPresenter, [0, 0, 1], [1, 0, 0], {"a": [1], "b": []}),
        (MultilabelPresenter, [[1, 1], [1, 0], [-1, 1]], [[0, 0], [1, 1], [1, 0]], {"a": [1], "b": []}),
        (RegressionPresenter, [10.0, 5.0, 0.0], [7.0, 5.5, 3.0], {"a": [1]}),
    ],
)
def test_compute_example_scores_excludes_incorrect_predictions(presenter_type, y_true, y_pred, expected_rows):
    task = SimpleNamespace(names=list(expected_rows), is_multilabel=presenter_type is MultilabelPresenter)
    predictions = Predictions(
        predicted=np.array(y_pred), probabilities=np.full((3, 2), 0.5), withheld=np.zeros(3, dtype=bool)
    )

    scores = presenter_type(task).compute_example_scores(np.array(y_true), predictions, task.names)

    assert {label: np.flatnonzero(~np.isnan(values)).tolist() for label, values in scores.items()} == expected_rows


def test_build_attribution_blocks_explains_an_empty_gallery():
    [gallery] = build_attribution_blocks(None, None, [])

    assert "no correct prediction" in gallery.note


@pytest.mark.slow
def test_write_report_draws_maps_of_a_named_score_column(study, tmp_path):
    recipe = fastcxr.make_recipe("hog-dcv", size=64)
    table_path = study.with_name("findings.csv")
    result = fastcxr.evaluate(table_path, recipe, score_column="severity", folds=2, baselines=False)

    fastcxr.write_report(result, tmp_path / "report.html")

    assert AttributionMethod.WEIGHTS.value in (tmp_path / "report.html").read_text("utf-8")
