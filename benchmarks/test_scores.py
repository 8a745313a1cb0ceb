"""The recipes' scores on the public data: means of three seeds, on the same patient folds."""

import time
from functools import cache
from itertools import product

import numpy as np
import pytest
from sample_data import (
    COVID_AND_NORMAL,
    COVID_AND_PNEUMONIA,
    DATA_DIRECTORY,
    ONE_SOURCE,
    load_real_dataset,
    requires_real_data,
)

import fastcxr
from fastcxr.recipes.recipe import Recipe
from fastcxr.report.tables import format_estimate
from fastcxr.tasks.selection import create_task
from fastcxr.workflows.data.prepared_dataset import InputRows, prepare_dataset, split_recipe
from fastcxr.workflows.evaluation.baselines import PROBES, score_baselines
from fastcxr.workflows.evaluation.held_out import cross_validate
from fastcxr.workflows.evaluation.performance import compute_performance
from fastcxr.workflows.evaluation.splits import build_fold_split

pytestmark = [requires_real_data, pytest.mark.scale]
TASKS = {"normal": COVID_AND_NORMAL, "pneumonia": COVID_AND_PNEUMONIA, "one_source": ONE_SOURCE}
RECIPES = {
    **{name: Recipe(name) for name in ("chest", "hog-dcv", "aligned", "bof", "cnn-sae", "fusion", "anomaly")},
    "cnn-sae-int8": Recipe("cnn-sae").with_parameters(int8=True),
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_evaluate_auc(record_measurement, task, recipe):
    """Equivalent to `evaluate --seed N`, with the features computed once for all seeds."""
    rows, runs = InputRows.from_dataset(load_real_dataset(TASKS[task])), []
    study = prepare_dataset(rows, create_task("covid"), *split_recipe(RECIPES[recipe], rows), probes=PROBES)
    for seed in range(3):
        steps, split = (
            split_recipe(RECIPES[recipe].with_parameters(random_state=seed), rows),
            build_fold_split(study, 10, seed),
        )
        held_out, _ = cross_validate(study, [steps], split, seed)
        runs.append({recipe: compute_performance(held_out).metrics["auc"]})
        runs[-1] |= score_baselines(study, split.folds, seed) if recipe == "hog-dcv" else {}
    for name in runs[0]:
        value, low, high = (np.mean([run[name][key] for run in runs]) for key in ("value", "low", "high"))
        assert 0.4 < value <= 1
        record_measurement(f"AUC of {name} on {task}: {value:.3f} ({low:.3f} to {high:.3f}).")


@pytest.mark.parametrize("recipe", RECIPES)
def test_score_at_another_site(record_measurement, recipe):
    """Pneumonia against normal: trained on NIH's adults, and scored on Kermany's children."""
    train, test = (
        load_real_dataset(f"source == {name} and label in (normal, pneumonia)") for name in ("nih", "kermany")
    )
    model = fastcxr.train(train, RECIPES[recipe], positive="pneumonia")
    result = fastcxr.score(model, test, baselines=False)
    start = time.process_time()
    model[0].transform(test.paths)
    milliseconds_per_image = 1e3 * (time.process_time() - start) / len(test)
    record_measurement(
        f"Transfer of {recipe}: {format_estimate(result.metrics['auc'])}; "
        f"{milliseconds_per_image:.2g} ms of CPU time per image."
    )


@pytest.fixture(scope="module")
def get_nih_store(tmp_path_factory):
    """A cached function that returns the store of the NIH images for a recipe."""
    directory, manifest = tmp_path_factory.mktemp("nih"), DATA_DIRECTORY / "nih14" / "manifest.csv"
    return cache(lambda recipe: fastcxr.extract(manifest, directory / recipe, recipe=recipe).store.path)


def format_mean_estimate(estimates):
    return format_estimate(
        {key: np.mean([estimate[key] for estimate in estimates]) for key in ("value", "low", "high")}
    )


def evaluate_official_split(data, recipe, baselines=False):
    return fastcxr.evaluate(data, recipe, findings="all", test_where="split == test", by=(), baselines=baselines)


@pytest.mark.parametrize("recipe", ["aligned", "hog-dcv"])
def test_evaluate_nih_findings(record_measurement, get_nih_store, recipe):
    result = evaluate_official_split(get_nih_store(recipe), recipe, baselines=True)
    assert len(result.per_class) == 14
    for name, metrics in (result.per_class | {"Mean": result.metrics}).items():
        summary = (
            f"AUC {format_estimate(metrics['auc'])}, average precision {metrics['average_precision']['value']:.3f}"
        )
        record_measurement(f"{recipe}, {name} ({metrics.get('images', 'all')}): {summary}.")
    record_measurement(", ".join(f"{name} {metrics['value']:.3f}" for name, metrics in result.baselines.items()))


def test_evaluate_auc_by_training_size(record_measurement, get_nih_store):
    """Reports the mean over three random samples of the training patients."""
    dataset = fastcxr.load_dataset(get_nih_store("aligned"))
    patients, is_test = np.unique(dataset.role("patient"), return_inverse=True)[1], dataset.rows.split == "test"
    for fraction in (1 / 4, 1 / 2, 1):
        training_masks = [
            np.random.default_rng(seed).random(patients.max() + 1)[patients] < fraction for seed in range(3)
        ]
        runs = [
            evaluate_official_split(dataset.take(np.flatnonzero(mask | is_test)), "aligned") for mask in training_masks
        ]
        image_count = np.mean([(mask & ~is_test).sum() for mask in training_masks])
        aucs = {name: np.mean([run.per_class[name]["auc"]["value"] for run in runs]) for name in runs[0].per_class}
        record_measurement(
            f"{image_count:.0f} images: mean {np.mean([*aucs.values()]):.3f}; "
            f"{', '.join(f'{x:.3f}' for x in aucs.values())}."
        )


def test_evaluate_with_nih_model_as_extractor(record_measurement, get_nih_store, tmp_path):
    """Uses a model trained on all NIH images as the feature extractor for COVID-19 within Cohen's dataset."""
    fastcxr.save_model(fastcxr.train(get_nih_store("aligned"), "aligned", findings="all"), tmp_path / "model")
    store = fastcxr.extract(load_real_dataset(ONE_SOURCE), tmp_path / "store", model=tmp_path / "model").store.path
    aligned_store = fastcxr.extract(load_real_dataset(ONE_SOURCE), tmp_path / "plain", recipe="aligned").store.path
    patients = np.unique(load_real_dataset(ONE_SOURCE).role("patient"), return_inverse=True)[1]
    for fraction, (name, data) in product((1, 1 / 4), {"14 log-odds": store, "aligned": aligned_store}.items()):
        aucs, dataset = [], fastcxr.load_dataset(data)
        for seed in range(3 if fraction == 1 else 12):
            rows = np.flatnonzero(np.random.default_rng(seed).random(patients.max() + 1)[patients] < fraction)
            parameters = {"positive": "covid", "seed": seed, "folds": 10 if fraction == 1 else 5, "baselines": False}
            aucs.append(fastcxr.evaluate(dataset.take(rows), "aligned", **parameters).metrics["auc"])
        record_measurement(f"{name}, {fraction:.0%} of the patients: {format_mean_estimate(aucs)}.")


@pytest.mark.parametrize(
    ("recipe", "tune"), [("aligned", None), ("aligned", {"penalty": [0.1, 1, 10]}), ("hog-dcv", None)]
)
def test_evaluate_brixia_score(record_measurement, recipe, tune):
    join = {"join": DATA_DIRECTORY / "metadata" / "brixia_scores.csv", "on": "original_name=filename"}
    dataset = fastcxr.load_dataset(DATA_DIRECTORY / "cxr" / "manifest.csv", **join)
    runs = [fastcxr.evaluate(dataset, recipe, score_column="S-Global", seed=seed, tune=tune) for seed in range(3)]
    assert len(runs[0].test_rows) == 138
    for name in ("spearman", "mae", "mae_of_mean"):
        record_measurement(
            f"Brixia, {recipe}, tuning {tune}: {name} {format_mean_estimate([run.metrics[name] for run in runs])}."
        )
    record_measurement(f"A thumbnail: {format_mean_estimate([run.baselines['thumbnail'] for run in runs])}.")
