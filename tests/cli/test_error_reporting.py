"""Bad input and bugs are reported differently, and no option is silently ignored."""

import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import fastcxr
from fastcxr._utils.registration import SAVED_STATES
from fastcxr.cli import main
from fastcxr.cli.value_parsing import parse_assignments, parse_grid

SMALL_RECIPE = ("--recipe", "hog-dcv", "--set", "size=32", "--positive", "opacity")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    path = fastcxr.write_phantom_study(tmp_path_factory.mktemp("phantoms"), patients=12, size=64)
    table = pd.read_csv(path)
    table.assign(ward=np.where(table.index % 3, "east", "west")).to_csv(path, index=False)
    return path


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_raising_function(error):
    def raise_error(*arguments, **keywords):
        raise error

    return raise_error


@pytest.mark.parametrize("traceback_variable", ["", "1"])
@pytest.mark.parametrize("error", [ValueError("x"), KeyError("x"), ImportError("x"), np.linalg.LinAlgError("x")])
def test_main_reports_internal_error_as_bug(error, traceback_variable, monkeypatch):
    monkeypatch.setattr("fastcxr.datasets.loading.load_dataset", make_raising_function(error))
    result = CliRunner().invoke(
        main, ["manifest", "a.csv", "-o", "b.csv"], env={"FASTCXR_TRACEBACK": traceback_variable}
    )
    assert result.exit_code == 3
    assert "report" in result.output
    assert ("Traceback" in result.output) == bool(traceback_variable)


@pytest.mark.parametrize(
    "error_type", [fastcxr.InputError, fastcxr.TableError, fastcxr.MissingDependencyError, OSError]
)
def test_main_reports_bad_input_without_traceback(error_type, monkeypatch, run):
    monkeypatch.setattr("fastcxr.datasets.loading.load_dataset", make_raising_function(error_type("x")))
    assert run("manifest", "a.csv", "-o", "b.csv", status=2).output == "Error: x\n"


@pytest.mark.parametrize(
    "options",
    [
        *(
            f"--set {assignment}"
            for assignment in ["C=abc", "C=-1", "C=none", "degree=1.5", "class_weight=heavy", "self=1"]
        ),
        *(f"--set {assignment}" for assignment in ["random_state=-1", "read_options=1", "estimator=svm", "features=1"]),
        *(
            f"--set {assignment}"
            for assignment in ["clinical=1", "harmonise=1", "n_jobs=abc", "classifier=none", "C={[]}"]
        ),
        "--set read_options={'a':1}",
        "--tune C=1,abc",
        "--set class_weight={5:1}",
        "--set model=passthrough",
        "--set C=1 --set C=2",
        "--align lungs --set align=none",
        "--classifier logistic --set solver=abc",
        "--classifier logistic --set dual=true",
        "--classifier logistic --set class_weight={5:1}",
        "--classifier logistic --set class_weight={0:'a'}",
        "--classifier network --set classifier.steps=0",
        "--classifier anomaly --set quantile=2",
        "--classifier late-fusion --set blocks=abc",
        "--reducer pca --set n_components=1.5",
    ],
)
def test_train_rejects_invalid_parameter(options, manifest, run):
    run("train", manifest, *SMALL_RECIPE, *options.split(), "-o", "model", status=2)


@pytest.mark.parametrize(
    ("method", "samples", "labels"),
    [("lda", np.eye(2), [0, 1]), ("lda", np.ones((4, 3)), [0, 1] * 2), ("kernel-pca", np.zeros((4, 3)), None)],
)
def test_projection_rejects_samples_without_variance(method, samples, labels):
    with pytest.raises(fastcxr.InputError):
        fastcxr.Projection(method).fit(samples, labels)


def test_feature_check_value_error_is_parameter_error():
    feature_type = type("Checked", (fastcxr.LBP,), {"check": make_raising_function(ValueError("x"))})
    with pytest.raises(fastcxr.ParameterError):
        feature_type().fit([fastcxr.draw_phantom(size=64)])


def test_load_model_propagates_internal_error(monkeypatch):
    fastcxr.save_model(fastcxr.KNN(1).fit(np.eye(2), [0, 1]), "model")
    state = SAVED_STATES[fastcxr.KNN]
    migrations = {state.version: make_raising_function(ZeroDivisionError())}
    monkeypatch.setitem(SAVED_STATES, fastcxr.KNN, replace(state, version=state.version + 1, migrations=migrations))
    with pytest.raises(ZeroDivisionError):
        fastcxr.load_model("model")


@pytest.mark.parametrize(
    "entry",
    [
        '"other": 1',
        '"model": {"tuple": 1}',
        '"model": {"float": "x"}',
        '"model": {"array": 0}',
        '"model": {"estimator": "Pipeline", "parameters": {}, "fitted": {}}',
        '"model": {"estimator": "KNN", "version": "x", "parameters": {}, "fitted": {}}',
    ],
)
def test_load_model_rejects_malformed_document(entry):
    with zipfile.ZipFile("model", "w") as archive:
        archive.writestr("model.json", f'{{"format": "fastcxr-model", "format_version": 2, {entry}}}')
    with pytest.raises(fastcxr.ModelFileError):
        fastcxr.load_model("model")


@pytest.mark.parametrize("option", ["--align lungs", "--scheduler unused", "--seed 1", "--bits 12", "--findings all"])
def test_train_update_rejects_recipe_option(option, manifest, run):
    result = run("train", manifest, "--update", "old.model", *option.split(), "-o", "new.model", status=2)
    assert option.split()[0] in result.output


@pytest.mark.parametrize("option", ["--no-images", "--distinct-patients", "--root .", "--columns path"])
def test_evaluate_warns_about_unused_option(option, manifest, run):
    result = run("evaluate", manifest.parent, *SMALL_RECIPE, "--folds", 2, "--no-baselines", *option.split())
    assert f"{option.split()[0]} has no effect" in result.stderr


def test_monitor_rejects_parameter_that_names_an_option(manifest, run):
    assert "--set folds" in run("monitor", manifest, "--positive", "opacity", "--set", "folds=3", status=2).output


def test_parse_assignments_converts_none():
    assert parse_assignments(("class_weight=none", "size=NONE")) == {"class_weight": None, "size": None}
    assert parse_grid(("reducer=none,dcv", "align=none,lungs")) == {
        "reducer": ["none", "dcv"],
        "align": [None, "lungs"],
    }


def test_train_applies_none(manifest, run):
    run("train", manifest, *SMALL_RECIPE, "--set", "class_weight=none", "--set", "reducer=none", "-o", "model")
    (classifier,) = fastcxr.load_model("model")[-1].estimator_
    assert classifier.class_weight is None


def test_evaluate_takes_string_as_one_name(manifest):
    recipe = fastcxr.make_recipe("hog-dcv", size=32)
    result = fastcxr.evaluate(manifest, recipe, by="ward", tune={"kernel": "rbf"}, folds=3, baselines=False)
    assert list(result.subgroups) == ["ward"]
    assert result.chosen == [{"kernel": "rbf"}] * 3


def test_estimators_take_string_as_one_column(manifest):
    dataset = fastcxr.load_dataset(manifest)
    assert list(dataset.select_columns("ward")) == ["ward"]
    table = dataset.rows.assign(path=dataset.paths)
    samples = fastcxr.Features([("hog", fastcxr.HOG(size=32))], columns="ward").fit_transform(table)
    model = fastcxr.Calibrated(fastcxr.SVM(), clinical="ward").fit(samples, table.label)
    assert list(model.encoder_.encodings_) == ["ward"]
