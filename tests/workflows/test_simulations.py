"""Statistical properties of the metrics, over hundreds of simulated datasets with known parameters."""

import itertools

import numpy as np
import pytest
from release_cases import mark_release
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline
from threadpoolctl import threadpool_limits

from fastcxr import Features
from fastcxr.datasets.dataset import Dataset
from fastcxr.io.image.types import ImageRecord
from fastcxr.metrics.bootstrap import compute_auc_by_class, compute_metrics
from fastcxr.model_selection.folds import predict_out_of_fold
from fastcxr.models.calibration import compute_class_scores
from fastcxr.recipes.recipe import Recipe
from fastcxr.tables.table import Table
from fastcxr.tasks.encoders.multiclass import MulticlassEncoder
from fastcxr.tasks.multiclass import MulticlassTask
from fastcxr.workflows.data.dataset_features import DatasetFeatures
from fastcxr.workflows.data.prepared_dataset import InputRows, PreparedDataset
from fastcxr.workflows.evaluation.held_out import cross_validate
from fastcxr.workflows.evaluation.performance import compute_performance
from fastcxr.workflows.evaluation.result import Evaluation
from fastcxr.workflows.evaluation.splits import build_fold_split, build_held_out_split, build_source_split

pytestmark = pytest.mark.slow

DESIGNS = ("folds", "test set", "sources", "tuning", "covariates")
PREVALENCES = (0.03, 0.1, 0.25, 0.5)
NULL_AUC_STANDARD_DEVIATION = 0.168  # assumed for one dataset; gives a tolerance of 0.04 at 160 seeds
TASK = MulticlassTask(MulticlassEncoder(("yes",), names=("no", "yes")))
EMPTY_EXTRACTOR = Pipeline([("features", Features([]))])
LINEAR_RECIPE = Recipe("hog-dcv").with_parameters(features="lbp")  # the default head for low-dimensional features


@pytest.fixture(autouse=True)
def limit_to_one_thread():
    with threadpool_limits(1):
        yield


def simulate_dataset(seed, patients, prevalence, feature_count, signal=0.0):
    """Return patients with one or two images each, from three sources with unequal prevalence."""
    rng = np.random.default_rng([seed, patients, feature_count])
    positive_count = round(patients * prevalence)
    source = np.r_[
        np.resize([0, 1, 2, 0, 1, 0], positive_count), np.resize([2, 1, 0, 2, 1, 2], patients - positive_count)
    ]
    groups = np.repeat(np.arange(patients), rng.integers(1, 3, patients))
    y = (groups < positive_count).astype(np.intp)
    X = 0.8 * rng.standard_normal((patients, feature_count))[groups] + 0.6 * rng.standard_normal(
        (len(y), feature_count)
    )
    X[:, :4] += signal / 2 * y[:, None]
    columns = {"path": groups, "patient": groups, "source": source[groups], "age": rng.random(patients)[groups]}
    table = Table({name: list(map(str, values)) for name, values in columns.items()}, [0] * len(y))
    dataset = Dataset("", table, {role: role for role in ("path", "patient", "source")}, table.columns["path"])
    rows, features = (
        InputRows(dataset, (dataset,), groups % 2 == 1),
        DatasetFeatures(EMPTY_EXTRACTOR, X, {}, groups, {}),
    )
    return PreparedDataset(rows, TASK, y, {}, groups, groups, [], [ImageRecord()] * len(y), X[:, :0], [], features)


def evaluate_design(prepared, design, recipe, seed, folds=5):
    recipe = recipe.with_parameters(clinical="age") if design == "covariates" else recipe
    recipes = [recipe.with_parameters(C=C) for C in (0.1, 1)] if design == "tuning" else [recipe]
    split = {"test set": build_held_out_split, "sources": build_source_split}.get(
        design, lambda s: build_fold_split(s, folds, seed)
    )
    held_out, _ = cross_validate(
        prepared, [(EMPTY_EXTRACTOR, candidate.build()[1:]) for candidate in recipes], split(prepared), seed
    )
    return Evaluation(held_out, compute_performance(held_out))


def is_covered(estimate, true_value):
    return estimate["low"] <= true_value <= estimate["high"]


@pytest.mark.parametrize(("seed_count", "min_coverage"), [(10, 0.7), mark_release(160, 0.9)])
@pytest.mark.parametrize("design", DESIGNS)
def test_cross_validate_gives_chance_auc_and_covering_intervals_on_noise(design, seed_count, min_coverage):
    """High-dimensional features with the head of hog-dcv, for 15 + 15 patients and for lower prevalences.

    Intervals with 95% coverage fall below `min_coverage` with a probability under 0.005.
    """
    sizes = [(30, 0.5), (30, 0.5), (40, 0.25), (70, 0.1), (200, 0.03)]
    folds = 10 if design == "folds" else 2
    aucs = [
        evaluate_design(
            simulate_dataset(seed, *sizes[seed % 5], 320), design, Recipe("hog-dcv"), seed, min(folds, 10 - seed % 5)
        ).metrics["auc"]
        for seed in range(seed_count)
    ]
    standard_error = NULL_AUC_STANDARD_DEVIATION / seed_count**0.5
    assert np.mean([auc["value"] for auc in aucs]) == pytest.approx(0.5, abs=3 * standard_error)
    assert np.mean([is_covered(auc, 0.5) for auc in aucs]) >= min_coverage


@pytest.mark.parametrize(
    ("design", "seed_count"), [("folds", 8), ("test set", 8), *(mark_release(design, 24) for design in DESIGNS)]
)
def test_cross_validate_matches_logistic_regression_on_simulated_signal(design, seed_count):
    auc_differences, balanced = [], []
    for seed in range(seed_count):
        prepared = simulate_dataset(seed, 300 if seed % 4 == 0 else 120, PREVALENCES[seed % 4], 12, signal=1.6)
        result, y, X = (
            evaluate_design(prepared, design, LINEAR_RECIPE, seed, 3),
            prepared.y_true,
            prepared.features.matrix,
        )
        scores = predict_out_of_fold(LogisticRegression(), X, y, prepared.groups, result.folds, compute_class_scores)[
            result.test_rows
        ]
        reference = compute_auc_by_class(
            y[result.test_rows], scores, result.test_rows, result.folds[result.test_rows], 1
        )[0]
        auc_differences.append(reference["value"] - result.image_ranking["value"])
        balanced.append(result.metrics["sensitivity"]["value"] + result.metrics["specificity"]["value"])
    assert np.mean(auc_differences) < 0.03 * (24 / seed_count) ** 0.5
    assert np.mean(balanced) / 2 > 0.65


@pytest.mark.parametrize(
    ("prevalence", "separation"),
    [
        case if case in [(0.03, 1.5), (0.25, 4)] else mark_release(*case)
        for case in itertools.product(PREVALENCES, [0, 1.5, 4])
    ],
)
def test_compute_metrics_intervals_cover_the_true_values(prevalence, separation):
    """Scores have known distributions and are correlated within a patient. A wide separation gives metrics of 1."""
    rng, rate = np.random.default_rng(0), norm.cdf(separation / 2)
    precision = prevalence * rate / (prevalence * rate + (1 - prevalence) * (1 - rate))
    true_values = dict.fromkeys(("accuracy", "sensitivity", "specificity"), rate)
    true_values |= {"auc": norm.cdf(separation / 2**0.5), "precision": precision, "f1": 2 / (1 / precision + 1 / rate)}
    coverage = []
    for seed in range(150):
        groups = np.repeat(np.arange(100), rng.integers(1, 4, 100))
        y = (groups < 100 * prevalence).astype(np.intp)
        z = separation * (y - 0.5) + 0.8 * rng.standard_normal(100)[groups] + 0.6 * rng.standard_normal(len(y))
        estimates = compute_metrics(y, (z > 0).astype(np.intp), np.c_[-z, z], groups, 0 * y, 1, seed, 500)[0]
        coverage.append([is_covered(estimates[name], true_value) for name, true_value in true_values.items()])
    assert np.mean(coverage, axis=0).min() >= 0.9


def test_cross_validate_reaches_target_sensitivity_on_new_patients():
    sensitivities = []
    for seed in range(40):
        prepared = simulate_dataset(seed, 200, 0.3, 12, signal=1.6)
        prepared = PreparedDataset(**vars(prepared) | {"task": TASK.with_operating_point(0.9, None)})
        sensitivities.append(evaluate_design(prepared, "test set", LINEAR_RECIPE, seed).metrics["sensitivity"]["value"])
    assert 0.88 <= np.mean(sensitivities) <= 0.96
