"""The ranking, probabilities and decision thresholds of trained and saved models."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_data import DATA_DIRECTORY
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score

import fastcxr
from fastcxr import SVM, Calibrated
from fastcxr.phantoms import write_phantom_study

SMALL_IMAGE_OPTIONS = ("--recipe", "hog-dcv", "--set", "size=96")


@pytest.fixture(scope="module")
def external_study(tmp_path_factory):
    return write_phantom_study(tmp_path_factory.mktemp("other"), patients=40, size=200, seed=1)


@pytest.fixture(scope="module")
def model(study, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model"
    fastcxr.save_model(fastcxr.train(study, fastcxr.make_recipe("hog-dcv", size=96), positive="opacity"), path)
    return path


@pytest.fixture
def shuffled_manifest(study, tmp_path, rng):
    """Return a manifest of the study with random labels, and a column `crp` that predicts them."""
    rows = pd.read_csv(study).assign(path=fastcxr.load_dataset(study).paths)
    label = rng.permutation(np.arange(40) % 2)[pd.factorize(rows.patient)[0]]
    rows.assign(label=label, crp=4 * label + rng.standard_normal(len(rows))).to_csv(tmp_path / "m.csv", index=False)
    return tmp_path / "m.csv"


@pytest.mark.parametrize("seed", range(6))
def test_calibrated_preserves_ranking_without_signal(seed):
    rng = np.random.default_rng(seed)
    model, X = Calibrated(SVM()).fit(rng.random((40, 30)), np.arange(40) % 2), rng.random((50, 30))
    assert spearmanr(model.predict_proba(X)[:, 1], model.estimator_.decision_function(X))[0] == pytest.approx(1)
    assert not model.has_signal_


def test_calibrated_detects_rare_class_with_calibrated_probabilities(rng):
    y = (rng.random(12_000) < 0.04).astype(int)
    X = rng.standard_normal((12_000, 5)) + 0.6 * y[:, None]
    model = Calibrated(LogisticRegression()).fit(X[:2000], y[:2000])
    assert model.has_signal_
    assert recall_score(y[2000:], model.predict(X[2000:]), average=None) == pytest.approx([0.75, 0.75], abs=0.07)
    assert model.predict_proba(X[2000:])[:, 1].mean() == pytest.approx(0.04, abs=0.01)


@pytest.mark.slow
def test_train_predict_and_info_warn_about_no_signal(run, shuffled_manifest, external_study, tmp_path):
    assert "no clear signal" in run("train", shuffled_manifest, *SMALL_IMAGE_OPTIONS, "-o", tmp_path / "model").stderr
    assert "no clear signal" in run("predict", tmp_path / "model", external_study, "-o", tmp_path / "p.csv").stderr
    assert "no clear signal" in run("info", tmp_path / "model").stdout
    assert pd.read_csv(tmp_path / "p.csv").p_1.is_unique


@pytest.mark.slow
@pytest.mark.parametrize("rule", [(), ("--target-sensitivity", 0.95)])
def test_score_after_train_matches_evaluate_with_test_set(run, study, external_study, tmp_path, rule):
    training_options = (study, "--positive", "opacity", *SMALL_IMAGE_OPTIONS, *rule)
    run("evaluate", "--recipe", "hog-dcv", *training_options, "--test", external_study, "--json", tmp_path / "a.json")
    run("train", "--recipe", "hog-dcv", *training_options, "-o", tmp_path / "model")
    output_options = (
        "--json",
        tmp_path / "b.json",
        "--predictions",
        tmp_path / "b.csv",
        "--report",
        tmp_path / "b.html",
    )
    run("score", tmp_path / "model", external_study, *output_options)
    run("predict", tmp_path / "model", external_study, "-o", tmp_path / "c.csv")
    first, second = (json.loads((tmp_path / name).read_text()) for name in ("a.json", "b.json"))
    assert (first.keys(), first["confusion_matrix"]) == (second.keys(), second["confusion_matrix"])
    assert first["decision"] == pytest.approx(second["decision"], abs=2e-3)
    assert first["metrics"]["auc"] == pytest.approx(second["metrics"]["auc"], abs=0.01)
    assert_array_equal(*(pd.read_csv(tmp_path / name).prediction for name in ("b.csv", "c.csv")))
    assert "Attribution maps" in (tmp_path / "b.html").read_text()


@pytest.mark.slow
def test_update_preserves_target_sensitivity(study):
    dataset, options = fastcxr.load_dataset(study), {"positive": "opacity", "target_sensitivity": 0.9}
    first = fastcxr.train(dataset.take(range(30)), fastcxr.make_recipe("hog-dcv", size=96), updatable=True, **options)
    expected = fastcxr.train(dataset, fastcxr.make_recipe("hog-dcv", size=96), **options)
    updated = fastcxr.update(first, dataset.take(range(30, len(dataset))))
    assert_allclose(updated[-1].thresholds_, expected[-1].thresholds_, atol=2e-3)


@pytest.mark.slow
def test_predict_applies_threshold_and_keeps_columns(run, model, external_study, tmp_path):
    command = ("predict", model, external_study, "-o", tmp_path / "p.csv", "--overwrite")
    run(*command, "--threshold", 0.9, "--keep", "Label,patient")
    table = pd.read_csv(tmp_path / "p.csv")
    assert ((table.p_opacity > 0.9) == (table.prediction == "opacity")).all()
    assert table.Label.equals(pd.read_csv(external_study).label)
    run(*command, "--keep", "all")
    assert pd.read_csv(tmp_path / "p.csv").columns.tolist()[4:] == ["label", "patient", "source"]
    assert "'ward'" in run(*command, "--keep", "ward", status=2).stderr
    assert "--positive clear" in run(*command, "--threshold", 0.2, "--positive", "clear", status=2).stderr


@pytest.mark.slow
def test_score_reports_high_false_positive_rate_as_serious(model, external_study):
    severity, message = fastcxr.score(fastcxr.load_model(model), external_study, threshold=1e-4).verdict
    assert severity == "serious"
    assert message.startswith("The model predicts 'opacity' for")
    assert "external test set" in message
    assert "within one source" not in message


def test_evaluate_reports_image_and_covariates_separately(run, shuffled_manifest, tmp_path):
    command = ("evaluate", shuffled_manifest, "--positive", 1, "--clinical", "crp", *SMALL_IMAGE_OPTIONS, "--folds", 4)
    output = run(*command, "--json", tmp_path / "a.json").stdout
    result = json.loads((tmp_path / "a.json").read_text())
    assert result["parts"]["image"]["low"] < 0.5 < 0.9 < result["parts"]["covariates"]["value"]
    assert f"{result['parts']['image']['value']:.3f}" == output.split("the whole image")[1].split()[0]
    assert "image and covariates" in output
    assert result["verdict"]["message"].startswith("The image alone")
    assert result["verdict"]["severity"] != "ok"


@pytest.mark.slow
def test_evaluate_rejects_unseen_category_only_in_test_set(shuffled_manifest):
    rows = pd.read_csv(shuffled_manifest)
    rows.assign(sex=["M", "F"] * (len(rows) // 2 - 1) + ["Other"] * (2 + len(rows) % 2)).to_csv(
        shuffled_manifest, index=False
    )
    recipe = fastcxr.make_recipe("hog-dcv", size=64, clinical="sex")
    assert fastcxr.evaluate(shuffled_manifest, recipe, folds=3, baselines=False).parts.keys() == {"image", "covariates"}
    with pytest.raises(fastcxr.InputError, match="'other'"):
        fastcxr.evaluate(shuffled_manifest, recipe, test_where=f"patient in ({', '.join(rows.patient[-4:])})")


def test_info_summarizes_model_and_store(run, model, study, tmp_path):
    output = " ".join(run("info", model).stdout.split())
    threshold = fastcxr.load_model(model)[-1].thresholds_[1]
    for expected_text in (
        "HOG",
        "size=96",
        "of 40 patients",
        f"opacity if its probability exceeds {threshold:.3g}",
        "weight the classes equally",
    ):
        assert expected_text in output
    run("extract", study, *SMALL_IMAGE_OPTIONS, "--shard", "0/2", "-o", tmp_path / "store")
    assert all(
        expected_text in run("info", tmp_path / "store").stdout
        for expected_text in ("pending", "900: hog", "size=96", "opacity")
    )
    assert study.name in run("info", study, status=2).stderr


def test_make_recipe_rejects_mask_for_unsupported_feature():
    with pytest.raises(fastcxr.InputError, match=r"mask.*hog"):
        fastcxr.make_recipe(features="hog,radiomics", mask_column="mask")


@pytest.mark.real_data
@pytest.mark.release
def test_evaluate_detects_effusion_on_official_split():
    manifest = DATA_DIRECTORY / "nih14" / "manifest.csv"
    result = fastcxr.evaluate(
        manifest, "hog-dcv", positive="Effusion", test_where="split == test", baselines=False
    ).metrics
    assert min(result["sensitivity"]["value"], result["specificity"]["value"]) >= 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("age_expression", "expected_warning"), [("1000 - 20 * age", "median of"), ("None", "is empty in all")]
)
def test_evaluate_warns_about_covariate_shift_in_test_set(study, caplog, age_expression, expected_warning):
    dataset = fastcxr.load_dataset(study)
    rows = dataset.rows.assign(path=dataset.paths)
    codes = np.unique(rows.label, return_inverse=True)[1]
    rows["age"] = 30 + 10 * codes + np.random.default_rng(0).normal(size=len(rows))
    is_test = np.unique(rows.patient, return_inverse=True)[1] % 4 < 2
    test = rows[is_test].assign(age=rows[is_test].eval(age_expression) if age_expression != "None" else np.nan)
    result = fastcxr.evaluate(
        rows[~is_test], fastcxr.make_recipe("hog-dcv", size=96, clinical=["age"]), test=test, baselines=False
    )
    assert expected_warning in caplog.text
    assert ("covariates lower the AUC" in result.verdict[1]) == (expected_warning == "median of")
