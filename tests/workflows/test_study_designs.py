import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import recall_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline

import fastcxr
from fastcxr.exceptions import InputError
from fastcxr.model_selection.folds import assign_folds
from fastcxr.phantoms import write_phantom_study

FAST_OPTIONS = ("--recipe", "hog-dcv", "--set", "size=96", "--no-baselines")
RECIPE = fastcxr.make_recipe("hog-dcv", size=96)


@pytest.fixture(scope="module")
def other_study(tmp_path_factory):
    return write_phantom_study(tmp_path_factory.mktemp("other"), patients=40, size=120, seed=1)


@pytest.mark.slow
def test_evaluate_on_a_test_set_matches_train_and_predict(run, study, other_study, tmp_path):
    assert (
        "for testing"
        in run("evaluate", study, "--test", other_study, *FAST_OPTIONS, "--predictions", tmp_path / "p.csv").stdout
    )
    expected, table = fastcxr.predict(fastcxr.train(study, RECIPE), other_study), pd.read_csv(tmp_path / "p.csv")
    assert table.columns.tolist() == ["path", "label", "fold", "prediction", "p_clear", "p_opacity"]
    assert table.path.tolist() == expected.path.tolist()
    assert_allclose(table.p_clear, expected.p_clear, atol=2e-3)


@pytest.mark.slow
def test_evaluate_rejects_an_overlapping_test_set(run, study):
    assert "shares a patient ID" in run("evaluate", study, "--test", study, *FAST_OPTIONS, status=2).stderr
    assert (
        "shares an image"
        in run("evaluate", study, "--test", study, "--distinct-patients", *FAST_OPTIONS, status=2).stderr
    )
    assert (
        "2 patients for 'clear'"
        in run("evaluate", study, "--test-where", "label == clear", *FAST_OPTIONS, status=2).stderr
    )


@pytest.mark.slow
def test_evaluate_has_no_auc_for_a_single_class_test_set(run, study, other_study, tmp_path):
    held_out = ("--test", other_study, "--test-where", "label == opacity", "--positive", "opacity")
    run(
        "evaluate",
        study,
        "--recipe",
        "hog-dcv",
        *held_out,
        "--json",
        tmp_path / "a.json",
        "--report",
        tmp_path / "a.html",
    )
    metrics = json.loads((tmp_path / "a.json").read_text())["metrics"]
    assert (metrics["auc"]["value"], metrics["specificity"]["value"]) == (None, None)
    assert metrics["sensitivity"]["value"] > 0.5


@pytest.mark.slow
def test_evaluate_leave_source_out_exposes_a_shortcut(confounded):
    result = fastcxr.evaluate(confounded, RECIPE, positive="ill", leave_source_out=True)
    assert result.folds.tolist() == [0, 1] * 30
    assert result.metrics["auc"]["low"] < 0.5
    assert result.verdict[0] != "ok"
    with pytest.raises(InputError, match="No source can be left out"):
        fastcxr.evaluate(fastcxr.load_dataset(confounded, where="patient > 3"), RECIPE, leave_source_out=True)


@pytest.mark.slow
def test_evaluate_tunes_parameters_inside_each_fold(study):
    dataset, grid = fastcxr.load_dataset(study), {"cell_size": [48, 8], "alpha": [0.08, 0.5]}
    result = fastcxr.evaluate(dataset, RECIPE, folds=3, tune=grid, baselines=False)
    for fold in range(3):
        model = fastcxr.train(dataset.take(np.flatnonzero(result.folds != fold)), RECIPE, tune=grid)
        assert model.training_["chosen"] == result.chosen[fold]
        test = np.flatnonzero(result.folds == fold)
        assert_allclose(model.predict_proba(dataset.take(test).paths), result.probabilities[test], atol=5e-3)


@pytest.mark.slow
def test_evaluate_fits_a_threshold_for_target_sensitivity(study):
    points = [
        fastcxr.evaluate(study, RECIPE, positive="opacity", target_sensitivity=t, baselines=False).operating_point
        for t in (0.5, 0.95)
    ]
    assert [point["sensitivity"]["value"] for point in points] == pytest.approx([0.5, 0.95], abs=0.2)
    assert points[0]["threshold"] > points[1]["threshold"]
    assert points[0]["specificity"]["value"] >= points[1]["specificity"]["value"]
    with pytest.raises(InputError, match="positive"):
        fastcxr.evaluate(study, "hog-dcv", target_sensitivity=0.9)


def test_evaluate_scores_subgroups_and_stages(confounded):
    result, rows = fastcxr.evaluate(confounded, RECIPE, positive="ill", folds=3), pd.read_csv(confounded)
    assert {column: list(subgroups) for column, subgroups in result.subgroups.items()} == {
        "sex": ["F", "M"],
        "age": ["18 to 39", "40 to 59", "60 to 79"],
        "source": ["north", "south"],
    }
    women = rows.Sex.str.upper() == "F"
    assert result.subgroups["sex"]["F"]["sensitivity"]["value"] == pytest.approx(
        recall_score(rows.label[women] == "ill", result.predicted[women] == 0)
    )
    offsets = rows.offset[rows.label == "ill"]
    assert [stage["images"] for stage in result.stages["stages"].values()] == [
        (offsets <= 3).sum(),
        offsets.between(4, 10).sum(),
        (offsets > 10).sum(),
    ]
    with pytest.raises(InputError, match="'ward'"):
        fastcxr.evaluate(confounded, "hog-dcv", by=["ward"])


@pytest.mark.slow
def test_compare_uses_the_folds_of_evaluate(run, study, tmp_path):
    command = ("compare", study, "--recipe", "hog-dcv", "--vary", "cell_size=8,48", "--vary", "classifier=svm,fine-knn")
    output = run(*command, *FAST_OPTIONS, "--folds", 5, "--json", tmp_path / "a.json").stdout
    record = json.loads((tmp_path / "a.json").read_text())
    assert len(record["mixed_model"]["pairs"]) == 6
    assert "Tukey" in output
    expected_result = fastcxr.evaluate(
        study, fastcxr.make_recipe("hog-dcv", size=96, cell_size=48, classifier="fine-knn"), folds=5
    )
    assert record["methods"]["hog-dcv cell_size=48 classifier=fine-knn"]["metrics"] == expected_result.metrics
    assert "needs two methods" in run("compare", study, "--recipe", "hog-dcv", status=2).stderr


@pytest.mark.slow
def test_reproduce_tabulates_the_published_experiments(run, confounded, tmp_path):
    rows = pd.read_csv(confounded).head(24)
    rows = rows.assign(path=str(confounded.parent) + "/" + rows.path, label=["COVID", "normal", "pneumonia"] * 8)
    rows.to_csv(tmp_path / "three.csv", index=False)
    run(
        "reproduce",
        "gil2020",
        tmp_path / "three.csv",
        "--json",
        tmp_path / "gil.json",
        "--report",
        tmp_path / "gil.html",
    )
    tables = json.loads((tmp_path / "gil.json").read_text())["tables"]
    assert [(table["title"][0], len(table["rows"])) for table in tables] == [
        ("1", 4),
        ("2", 8),
        ("2", 12),
        ("3", 12),
        ("4", 5),
    ]
    assert tables[1]["header"][2:] == ["published", "image folds", "patient folds"]
    assert tables[1]["rows"][2][:3] == ["precision", 16, "0.835"]
    # The reference implementation: COVID against normal, on folds of single images.
    pair = rows[rows.label != "pneumonia"]
    X, y = fastcxr.HOG().transform(pair.path), (pair.label == "normal").to_numpy().astype(int)
    folds = PredefinedSplit(assign_folds(y, np.arange(16), 8, 0))
    y_pred = cross_val_predict(make_pipeline(fastcxr.DCV(), fastcxr.SVM()), X, y, cv=folds)
    expected = [(y_pred == y).mean(), recall_score(y, y_pred, pos_label=0), recall_score(y, y_pred)]
    assert [float(row[3]) for row in tables[3]["rows"][:3]] == pytest.approx(expected, abs=1e-3)
    assert "Reduced spaces" in (tmp_path / "gil.html").read_text()
    output = run("reproduce", "ashour2021", tmp_path / "three.csv", "--where", "patient < 9").stdout
    assert output.count("subspace-discriminant") == output.count("coarse-tree") == 2
    assert "No row has the label 'covid'" in run("reproduce", "gil2020", confounded, status=2).stderr
