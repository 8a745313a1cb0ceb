"""Explicit parameters are applied or rejected, never overridden, and all entry points build the same model."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import get_tags

import fastcxr
from fastcxr import DCV, HOG, LBP, MRMR, SVM, Calibrated, Features, SparseAutoencoder, make_recipe
from fastcxr.exceptions import InputError, StoreError
from fastcxr.model_selection.folds import predict_out_of_fold
from fastcxr.models.calibration import compute_class_scores
from fastcxr.phantoms import write_phantom_study
from fastcxr.recipes.components import CLASSIFIERS
from fastcxr.workflows.data.dataset_features import has_same_features

FAST_OPTIONS = {"folds": 3, "baselines": False}


@pytest.fixture(scope="module")
def other_manifest(tmp_path_factory):
    return write_phantom_study(tmp_path_factory.mktemp("other"), patients=40, size=200, seed=1)


@pytest.fixture(scope="module")
def store(study, tmp_path_factory):
    return fastcxr.extract(study, tmp_path_factory.mktemp("stores") / "s", HOG(32, size=128)).store.path


@pytest.mark.parametrize(
    "options",
    [
        ("evaluate", "--set", "cell_size=16"),
        ("evaluate", "--tune", "cell_size=32,16"),
        ("compare", "--vary", "cell_size=32,16"),
        ("evaluate", "--set", "size=400"),
        ("evaluate", "--voi", "none"),
    ],
)
def test_cli_rejects_explicit_default_that_conflicts_with_store(run, store, options):
    assert str(store) in run(options[0], store, *options[1:], status=2).stderr


def test_train_rejects_parameter_that_conflicts_with_store(store):
    assert fastcxr.train(store, make_recipe("hog-dcv", cell_size=32))[0].size == 128
    custom_pipeline = make_pipeline(HOG(size=128), Calibrated(SVM()))
    for recipe in (
        make_recipe("hog-dcv", cell_size=16),
        make_recipe("hog-dcv").set_params(features__cell_size=8),
        custom_pipeline,
    ):
        with pytest.raises(StoreError, match=r"hog\.cell_size=32"):
            fastcxr.train(store, recipe)


@pytest.mark.slow
def test_evaluate_applies_store_parameters_to_test_set(study, store, other_manifest, tmp_path):
    expected = fastcxr.evaluate(
        study, make_recipe("hog-dcv", cell_size=32, size=128), test=other_manifest, baselines=False
    )
    copy = shutil.copytree(other_manifest.parent, tmp_path / "images") / "manifest.csv"
    fastcxr.extract(copy, tmp_path / "same", cell_size=32, size=128)
    fastcxr.extract(copy, tmp_path / "other", size=128)
    shutil.rmtree(copy.parent)
    for data, test in [(store, tmp_path / "same"), (store, other_manifest), (study, tmp_path / "same")]:
        assert_allclose(fastcxr.evaluate(data, test=test, baselines=False).probabilities, expected.probabilities)
    with pytest.raises(StoreError, match=r"hog\.cell_size=16, not 32"):
        fastcxr.evaluate(store, test=tmp_path / "other")


@pytest.mark.slow
def test_evaluate_resolves_masks_per_dataset(study, other_manifest, tmp_path):
    manifests = []
    for name, source, width in [("a", study, 100), ("b", other_manifest, 180)]:
        manifest = shutil.copytree(source.parent, tmp_path / name) / "manifest.csv"
        Image.fromarray(np.tile(np.arange(200) < width, (200, 1))).save(manifest.parent / "mask.png")
        pd.read_csv(manifest).assign(mask="mask.png").to_csv(manifest, index=False)
        manifests.append(manifest)
    recipe = make_recipe(features="radiomics", mask_column="mask", size=64)
    result = fastcxr.evaluate(manifests[0], recipe, test=manifests[1], baselines=False)
    expected = fastcxr.predict(fastcxr.train(manifests[0], recipe), manifests[1]).p_clear
    assert_allclose(result.probabilities[result.test_rows, 0], expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("varied", ["features=hog,lbp,hog+lbp", "classifier=svm,cubic-svm", "reducer=none,pca"])
def test_compare_preserves_fixed_parameters_when_varying_component(run, study, tmp_path, varied):
    fixed_options = (
        "--recipe",
        "hog-dcv",
        "--set",
        "size=96",
        "--set",
        "C=100",
        "--seed",
        7,
        "--folds",
        3,
        "--no-baselines",
    )
    run("compare", study, "--vary", varied, *fixed_options, "--json", tmp_path / "a.json")
    for method in json.loads((tmp_path / "a.json").read_text())["methods"].values():
        parameters = {(name.rpartition("__")[2], str(value)) for name, value in method["run"]["settings"].items()}
        assert {pair for pair in parameters if pair[0] in ("size", "C", "random_state")} == {
            ("size", "96"),
            ("C", "100"),
            ("random_state", "7"),
        }


@pytest.mark.slow
def test_compare_rejects_unused_or_conflicting_parameter(run, study):
    command = (
        "compare",
        study,
        "--recipe",
        "hog-dcv",
        "--vary",
        "classifier=svm,fine-knn",
        "--folds",
        3,
        "--no-baselines",
        "--set",
        "size=64",
    )
    assert "C does not apply to hog-dcv classifier=fine-knn" in run(*command, "--set", "C=9").stderr
    assert "n_trees" in run(*command, "--set", "n_trees=9", status=2).stderr
    assert "size" in run(*command, "--vary", "size=32,48", status=2).stderr


class PathFeature(fastcxr.Feature):
    file: object = None


def test_has_same_features_compares_path_parameters(tmp_path):
    first, second = (Pipeline([("features", PathFeature(tmp_path / name))]) for name in "ab")
    assert has_same_features(first, clone(first))
    assert not has_same_features(first, second)


@pytest.mark.parametrize("classifier", ["cosine-knn", "cubic-svm", "svm", "logistic", "fine-tree", "bare"])
def test_predict_out_of_fold_matches_refit_for_each_classifier(classifier, rng):
    y, folds = np.arange(60) % 3, np.arange(60) // 20
    X = rng.random((60, 300)) + 0.03 * y[:, None] * rng.standard_normal(300) + 3
    steps = CLASSIFIERS.get(classifier) or [("knn", fastcxr.KNN(3, metric="cosine"))]
    model = Pipeline([("dcv", DCV()), *steps])
    shared = predict_out_of_fold(model, X, y, np.arange(60), folds, compute_class_scores)
    assert_allclose(shared[:20], compute_class_scores(clone(model).fit(X[20:], y[20:]), X[:20]), atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parameters",
    [
        {"name": "fusion", "features": "lbp,hog"},
        {"name": "fusion", "features": "lbp,vlad", "n_words": 3},
        {"features": "radiomics"},
        {"classifier": "ridge"},
        {"classifier": RidgeClassifier()},
        {"reducer": make_pipeline(MRMR(9), SparseAutoencoder(4, epochs=5))},
    ],
    ids=str,
)
def test_evaluate_fold_matches_fit_and_train(study, parameters, tmp_path):
    dataset, recipe = fastcxr.load_dataset(study), make_recipe(**{"name": "hog-dcv"} | parameters, size=64)
    result = fastcxr.evaluate(dataset, recipe, positive="opacity", **FAST_OPTIONS)
    train, test = (dataset.take(np.flatnonzero((result.folds == 0) == is_test)) for is_test in (False, True))
    fastcxr.save_model(fastcxr.train(train, recipe, positive="opacity"), tmp_path / "model")
    recipe.fit(train.paths, train.role("label"), model__groups=train.role("patient"))
    for model in (recipe, fastcxr.load_model(tmp_path / "model")):
        assert_allclose(model.predict_proba(test.paths), result.probabilities[result.folds == 0], atol=2e-3)


def test_calibrated_refits_selector_before_autoencoder_in_each_inner_fold(rng):
    X, y = rng.standard_normal((40, 2000)), np.arange(40) % 2
    assert not Calibrated(make_pipeline(MRMR(5), SparseAutoencoder(4, epochs=20), SVM())).fit(X, y).has_signal_


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [Calibrated, lambda steps: steps])
def test_extract_accepts_custom_pipeline_as_model(study, tmp_path, wrap):
    dataset = fastcxr.load_dataset(study)
    model = make_pipeline(HOG(size=64), wrap(make_pipeline(DCV(), SVM()))).fit(dataset.paths, dataset.role("label"))
    fastcxr.save_model(model, tmp_path / "model")
    X = HOG(size=64).transform(dataset.paths)
    expected = DCV().fit(X, dataset.role("label")).transform(X)
    assert_allclose(
        fastcxr.extract(study, tmp_path / "s", model=tmp_path / "model").store.features, expected, atol=1e-5
    )
    with pytest.raises(InputError, match="cell_size"):
        fastcxr.train(tmp_path / "s", make_recipe("hog-dcv", cell_size=8))


def test_features_union_uses_transformer_options_without_mutating_them(study):
    hog, paths = HOG(size=64, read_options={"voi": "none"}, n_jobs=1), fastcxr.load_dataset(study).paths[:2]
    get_tags(union := Features([("h", hog), ("l", LBP())]))
    union.fit_transform(paths)
    assert (hog.read_options, hog.n_jobs, union.get_read_options().voi) == ({"voi": "none"}, 1, "none")
    with pytest.raises(ValueError, match="read_options"):
        union.set_params(read_options={"exif": False}).transform(paths)


def test_make_recipe_selects_default_reducer_by_feature_type():
    def has_dcv(**components):
        return any(isinstance(step, DCV) for step in make_recipe(**components)[-1].estimator)

    assert [has_dcv(features=names) for names in ("hog", "hog,lbp", "lbp", "radiomics", "bof")] == [1, 1, 0, 0, 0]
    assert has_dcv(features="radiomics", reducer="dcv")


def test_extract_and_make_recipe_accept_same_parameter_names(study, tmp_path):
    parameters = {"hog.cell_size": 32, "size": 64}
    stored = fastcxr.extract(study, tmp_path / "store", **parameters).store.features
    assert_array_equal(stored, make_recipe("hog-dcv", **parameters)[0].transform(fastcxr.load_dataset(study).paths))


def test_make_recipe_parses_and_validates_boolean_parameters():
    def parse_fit_intercept(value):
        return make_recipe("hog-dcv", classifier="logistic", fit_intercept=value)[-1].estimator[-1].fit_intercept

    assert all(parse_fit_intercept(value) is False for value in ("no", "OFF", "False", 0, "0", False, np.False_))
    assert all(parse_fit_intercept(value) is True for value in ("Yes", "on", "TRUE", 1, True))
    for value in ("nope", "", 2, 0.5, None):
        with pytest.raises(ValueError, match="fit_intercept"):
            parse_fit_intercept(value)


def test_train_treats_default_from_set_params_as_explicit(store):
    recipe = make_recipe("hog-dcv").set_params(features__cell_size=16)
    for candidate in (recipe, clone(recipe)):
        with pytest.raises(StoreError, match=r"hog\.(cell_size=32, not 16|size)"):
            fastcxr.train(store, candidate)
    assert fastcxr.train(store, make_recipe("hog-dcv").set_params(features__signed=False))[0].cell_size == 32


@pytest.mark.parametrize("transformer", [HOG(norm=2), LBP(method=1), fastcxr.Radiomics(filters=2)])
def test_check_rejects_number_for_string_parameter(transformer):
    with pytest.raises(ValueError, match=r"(norm|method|filters).*\b[12]\b"):
        transformer.check()
