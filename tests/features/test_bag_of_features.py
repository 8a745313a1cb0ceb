import tracemalloc

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from release_cases import mark_release
from sample_data import COVID_AND_NORMAL, load_real_dataset, load_xray, load_xray_stack
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import fastcxr
from fastcxr import KNN, BagOfFeatures, SubspaceDiscriminant, Trees, kernels
from fastcxr.exceptions import ParameterError
from fastcxr.features.vocabulary import select_strongest_descriptors
from fastcxr.recipes.components import CLASSIFIERS
from fastcxr.workflows.data import dataset_features

SMALL_PARAMETERS = {"size": 96, "n_words": 12}


def compute_descriptors(image, size):
    return kernels.grid_surf(kernels.resize(image, size, stretch=True), return_keypoints=True)


@pytest.mark.parametrize("encoding", ["histogram", "pyramid", "vlad"])
def test_transform_encodings_match_reference(encoding):
    size = (90, 700)  # two tiles wide
    bag = BagOfFeatures(9, encoding=encoding, size=size).fit(load_xray_stack(2))
    descriptors, keypoints = compute_descriptors(load_xray(3), size)
    assignments = np.eye(9)[naive.compute_squared_distances(descriptors, bag.words_).argmin(axis=1)]
    expected = assignments.sum(axis=0)
    if encoding == "vlad":
        residuals = (assignments.T @ descriptors - expected[:, None] * bag.words_).ravel()
        expected = np.sign(residuals) * np.sqrt(np.abs(residuals))
    if encoding == "pyramid":
        expected = np.concatenate(
            [
                weight * assignments[(keypoints[:, 1] * n // 90 == y) & (keypoints[:, 0] * n // 700 == x)].sum(axis=0)
                for n, weight in [(1, 0.25), (2, 0.25), (4, 0.5)]
                for y, x in np.ndindex(n, n)
            ]
        )
    assert_allclose(bag.transform([load_xray(3)])[0], expected / np.linalg.norm(expected), atol=1e-6)


@pytest.mark.slow
def test_select_strongest_descriptors_balances_classes(rng):
    images, classes = load_xray_stack(40, 96), np.arange(40) // 3 > 0
    selected = select_strongest_descriptors(
        BagOfFeatures(**SMALL_PARAMETERS), kernels.resize(images, 96, stretch=True), classes.astype(int), rng
    )
    count_per_class = round(0.8 * 3 * 576)
    assert len(selected) == 2 * count_per_class
    for class_descriptors, class_mask in zip(
        (selected[:count_per_class], selected[count_per_class:]), (~classes, classes), strict=True
    ):
        strengths = np.concatenate([compute_descriptors(image, 96)[0].var(axis=1) for image in images[class_mask]])
        assert_allclose(np.sort(class_descriptors.var(axis=1)), np.sort(strengths)[-count_per_class:], rtol=1e-6)


def test_fit_applies_max_descriptors_deterministically():
    def fit_bag(**parameters):
        return BagOfFeatures(**SMALL_PARAMETERS, max_descriptors=1001, **parameters).fit(
            load_xray_stack(9, 96), list("aaaaaaabb")
        )

    assert fit_bag().n_descriptors_ == 1000
    assert_array_equal(fit_bag(n_jobs=1).words_, fit_bag(n_jobs=3).words_)
    assert not np.array_equal(fit_bag().words_, fit_bag(random_state=1).words_)
    assert BagOfFeatures(**SMALL_PARAMETERS, max_descriptors=None).fit(load_xray_stack(2, 96)).n_descriptors_ == round(
        0.8 * 2 * 576
    )


def test_fit_rejects_fewer_descriptors_than_words():
    with pytest.raises(ParameterError, match=r"n_words=200\b.*\b51\b"):
        BagOfFeatures(size=32).fit(load_xray_stack(1))


def test_transform_assigns_constant_image_to_one_word():
    bag = BagOfFeatures(**SMALL_PARAMETERS).fit(load_xray_stack(2))
    assert_allclose(bag.transform([np.full((50, 50), 3)])[0], np.eye(12)[np.square(bag.words_).sum(axis=1).argmin()])


def test_transform_limits_descriptor_memory():
    bag = BagOfFeatures(**SMALL_PARAMETERS).fit(load_xray_stack(2)).set_params(size=1600, n_jobs=1)
    image = load_xray()  # drawing a phantom takes more memory than extracting its features
    tracemalloc.start()
    bag.transform([image])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - 4 * 1600**2 < 160_000 * 256 / 5


@pytest.mark.slow
@pytest.mark.parametrize("features", ["bof", "hog,vlad"])
def test_evaluate_refits_codebook_in_each_fold(study, features, monkeypatch):
    monkeypatch.setattr(dataset_features, "_MEMORY_BUDGET", 20 * 4 * 96**2)  # so that most images are spilled to disk
    dataset, recipe = (
        fastcxr.load_dataset(study),
        fastcxr.make_recipe("bof", features=features, **SMALL_PARAMETERS, n_learners=3),
    )
    result = fastcxr.evaluate(dataset, recipe, folds=3)
    test, rows = result.folds == 1, dataset.rows
    paths = np.array(dataset.paths)
    recipe.fit(paths[~test], rows.label[~test], model__groups=rows.patient[~test])
    assert_allclose(recipe.predict_proba(paths[test]), result.probabilities[test], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("classifier", [name for name in CLASSIFIERS if name != "anomaly"])
@pytest.mark.parametrize("recipe", [mark_release("bof"), "hog-dcv"])
def test_train_saves_each_classifier_with_two_patients_per_class(run, study, tmp_path, recipe, classifier):
    subset_options = ("--where", "patient in (phantom-000, phantom-001, phantom-002, phantom-003)", "--set", "size=64")
    run("train", study, "--recipe", recipe, "--classifier", classifier, *subset_options, "-o", tmp_path / "model")
    dataset = fastcxr.load_dataset(study, where=subset_options[1])
    model = fastcxr.train(dataset, fastcxr.make_recipe(recipe, classifier=classifier, size=64))
    expected = model.predict_proba(load_xray_stack(3))
    assert np.isfinite(expected).all()
    assert_array_equal(fastcxr.load_model(tmp_path / "model").predict_proba(load_xray_stack(3)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("n_features", [8, 70])
def test_classifiers_match_sklearn(n_classes, n_features, rng):
    y = np.arange(150) % (n_classes + 1) % n_classes
    X = rng.standard_normal((150, n_features)) * rng.uniform(0.01, 9, n_features) + y[:, None] * 0.05 + 3
    for classifier, reference in [
        (SubspaceDiscriminant(2, feature_share=1), LinearDiscriminantAnalysis("lsqr" if n_features == 8 else "svd")),
        (Trees(), RandomForestClassifier(30, random_state=0)),
        (Trees(1, max_splits=4), DecisionTreeClassifier(max_leaf_nodes=5, random_state=0)),
        (KNN(), KNeighborsClassifier(10)),
        (KNN(3, metric="cosine"), KNeighborsClassifier(3, metric="cosine")),
    ]:
        assert_allclose(
            *(model.fit(X[:100], y[:100]).predict_proba(X[100:]) for model in (classifier, reference)), atol=1e-8
        )
    assert (np.count_nonzero(SubspaceDiscriminant().fit(X, y).coef_[:, -1], axis=1) == n_features // 2).all()


@pytest.mark.real_data
def test_evaluate_bof_separates_classes_in_subsample():
    dataset = load_real_dataset(COVID_AND_NORMAL)
    recipe = fastcxr.make_recipe("bof", n_words=50)
    result = fastcxr.evaluate(
        dataset.take(range(0, len(dataset), 5)), recipe, positive="covid", folds=3, baselines=False
    )
    assert result.metrics["auc"]["value"] > 0.75


@pytest.mark.release
@pytest.mark.real_data
def test_evaluate_bof_matches_reference_auc():
    result = fastcxr.evaluate(load_real_dataset(COVID_AND_NORMAL), "bof", positive="covid")
    assert result.metrics["auc"]["value"] == pytest.approx(0.959, abs=0.02)
