import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sample_data import COVID_AND_NORMAL, COVID_AND_PNEUMONIA, FOUR_CLASSES, ONE_SOURCE, load_real_dataset
from scipy import stats
from sklearn import metrics
from sklearn.model_selection import StratifiedGroupKFold

import fastcxr
from fastcxr.metrics.bootstrap import METRICS, compute_metrics
from fastcxr.model_selection.folds import assign_folds


@pytest.mark.parametrize("seed", range(30))
def test_assign_folds_keeps_groups_together_and_covers_every_class(seed):
    rng = np.random.default_rng(seed)
    n_folds = rng.integers(2, 11)
    group_classes = np.repeat(np.arange(3), n_folds + rng.integers(0, [1, 5, 60]))
    groups = rng.permutation(np.repeat(np.arange(len(group_classes)), rng.geometric(0.4, len(group_classes))))
    folds = assign_folds(group_classes[groups], groups, n_folds, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(group_classes)
    assert len(set(zip(group_classes[groups], folds, strict=True))) == 3 * n_folds


def test_assign_folds_is_as_balanced_as_scikit_learn(rng):
    groups = np.repeat(np.arange(150), rng.geometric(0.4, 150))
    classes, reference = rng.choice(3, 150, p=[0.1, 0.3, 0.6])[groups], np.empty(len(groups), dtype=int)
    for fold, (_, test) in enumerate(StratifiedGroupKFold(10).split(groups, classes, groups)):
        reference[test] = fold
    actual, reference = (
        pd.crosstab(folds, classes, normalize="columns") for folds in (assign_folds(classes, groups, 10, 0), reference)
    )
    assert actual.std().mean() <= reference.std().mean() + 1e-3


def test_compute_metrics_matches_scikit_learn(rng):
    classes, probabilities = rng.integers(3, size=200), rng.random((200, 3)).round(1)
    predicted, rows = probabilities.argmax(axis=1), np.arange(200)
    overall, by_class = compute_metrics(classes, predicted, probabilities, rows, 0 * rows, resamples=10)
    for j in range(3):
        pair = classes == j, predicted == j
        expected = [
            metrics.accuracy_score(*pair),
            metrics.recall_score(*pair),
            metrics.recall_score(*pair, pos_label=False),
            metrics.precision_score(*pair),
            metrics.f1_score(*pair),
            metrics.roc_auc_score(classes == j, probabilities[:, j]),
            metrics.matthews_corrcoef(*pair),
            metrics.precision_score(*pair, pos_label=False),
            metrics.brier_score_loss(classes == j, probabilities[:, j]),
        ]
        assert_allclose([by_class[j][name]["value"] for name in METRICS[:-1]], expected, atol=1e-12)
    assert overall["accuracy"]["value"] == pytest.approx(metrics.accuracy_score(classes, predicted))
    assert overall["f1"]["value"] == pytest.approx(metrics.f1_score(classes, predicted, average="macro"))


def test_compute_metrics_auc_is_invariant_to_fold_offsets(rng):
    classes, folds, scores = rng.integers(2, size=90), np.arange(90) % 3, rng.random((90, 2))
    pairs = [(classes[folds == fold] == 1).sum() * (classes[folds == fold] == 0).sum() for fold in range(3)]
    aucs = [metrics.roc_auc_score(classes[folds == fold], scores[folds == fold, 1]) for fold in range(3)]
    auc = compute_metrics(classes, classes, scores + 9 * folds[:, None], np.arange(90), folds, 1)[0]["auc"]
    assert auc["value"] == pytest.approx(np.average(aucs, weights=pairs))


def score_counts(tp, fn, tn, fp, images_per_patient=1):
    classes, predicted = np.repeat([[1, 1, 0, 0], [1, 0, 0, 1]], [tp, fn, tn, fp], axis=1)
    rows = np.repeat(np.arange(len(classes)), images_per_patient)
    return compute_metrics(
        classes[rows], predicted[rows], np.eye(2)[predicted[rows]], rows, 0 * rows, 1, resamples=8000
    )[0]


def test_compute_metrics_matches_published_confusion_counts():
    estimates = score_counts(482, 22, 520, 22)
    assert (estimates["accuracy"]["value"], estimates["mcc"]["value"]) == pytest.approx((0.95793, 0.91576), abs=1e-5)


@pytest.mark.parametrize("images_per_patient", [1, 5])
@pytest.mark.parametrize(("detected_count", "n"), [(26, 26), (0, 15), (1, 4), (482, 504)])
def test_compute_metrics_matches_clopper_pearson_intervals_over_patients(detected_count, n, images_per_patient):
    estimates, exact = (
        score_counts(detected_count, n - detected_count, 30, 0, images_per_patient),
        stats.binomtest(detected_count, n).proportion_ci(),
    )
    assert (estimates["sensitivity"]["low"], estimates["sensitivity"]["high"]) == pytest.approx(exact, abs=0.015)
    del estimates["calibration_slope"]  # undefined for probabilities of 0 and 1
    assert all(estimate["high"] - estimate["low"] > 0.005 for estimate in estimates.values())


@pytest.mark.slow
def test_evaluate_matches_training_on_each_fold(study):
    dataset, recipe = fastcxr.load_dataset(study), fastcxr.make_recipe("hog-dcv", size=200)
    result = fastcxr.evaluate(dataset, recipe, positive="opacity", folds=4)
    assert set(result.metrics) == set(METRICS)
    assert result.metrics["auc"]["value"] > 0.75
    test = result.folds == 2
    model = fastcxr.train(dataset.take(np.flatnonzero(~test)), recipe)
    table = fastcxr.predict(model, dataset.take(np.flatnonzero(test)))
    assert_allclose(table[["p_clear", "p_opacity"]], result.probabilities[test], atol=2e-3)


@pytest.mark.slow
def test_evaluate_assigns_identical_images_to_one_fold(study, tmp_path, caplog):
    dataset = fastcxr.load_dataset(study)
    lines = ["path,label,patient"]
    for row, (path, label) in enumerate(zip(dataset.paths, dataset.role("label"), strict=True)):
        shutil.copy(path, tmp_path / f"{row}.png")
        lines += [f"{path},{label},a{row}", f"{row}.png,{label},b{row}"]
    (tmp_path / "twice.csv").write_text("\n".join(lines))
    folds = fastcxr.evaluate(tmp_path / "twice.csv", fastcxr.make_recipe("hog-dcv", size=64), folds=5).folds
    assert (folds[::2] == folds[1::2]).all()
    assert f"{len(dataset)} pairs of identical images" in caplog.text


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("where", "auc", "margin"),
    [(COVID_AND_NORMAL, 0.953, 0.02), (COVID_AND_PNEUMONIA, 0.931, 0.02), (ONE_SOURCE, 0.683, 0.04)],
)
def test_evaluate_matches_reference_auc(where, auc, margin):
    result = fastcxr.evaluate(load_real_dataset(where), "hog-dcv", positive="covid")
    assert result.metrics["auc"]["value"] == pytest.approx(auc, abs=margin)


@pytest.mark.real_data
@pytest.mark.release
def test_evaluate_matches_reference_metrics_on_four_classes():
    covid = fastcxr.evaluate(load_real_dataset(FOUR_CLASSES), "hog-dcv").per_class["covid"]
    assert (covid["precision"]["value"], covid["sensitivity"]["value"]) == pytest.approx((0.85, 0.77), abs=0.03)
