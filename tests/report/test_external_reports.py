"""The report of an external test names both sites, counts rows once, and reports the training site's shortcut."""

import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import fastcxr
from fastcxr.report.external_test import build_finding_subgroup_tables, build_internal_score_tables
from fastcxr.report.sites import format_title, rename_sites
from fastcxr.workflows.evaluation.verdict import find_training_shortcuts

RECIPE = fastcxr.make_recipe("hog-dcv", size=96)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Three sites. Only in north, the positive images have a marker in the border."""
    path = fastcxr.write_phantom_study(tmp_path_factory.mktemp("sites"), patients=50, size=96)
    table = pd.read_csv(path).drop_duplicates("patient").reset_index(drop=True)
    table["source"] = ["north"] * 26 + ["south"] * 20 + ["west"] * 4
    for name in table.path[(table.source == "north") & (table.label == "opacity")]:
        pixels = np.array(Image.open(path.parent / name))
        pixels[:10] = np.tile([255, 255, 0, 0], 24)
        Image.fromarray(pixels).save(path.parent / name)
    table.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def sites(manifest):
    return [fastcxr.load_dataset(manifest, where=f"source == {name}") for name in ("north", "south")]


@pytest.fixture(scope="module")
def evaluation(sites):
    return fastcxr.evaluate(sites[0], RECIPE, test=sites[1], positive="opacity")


@pytest.fixture(scope="module")
def unnamed_site_result(manifest):
    """A saved model's result on another split of its own table, which has no source column."""
    training, test = (
        fastcxr.load_dataset(manifest.with_name("findings.csv"), where=f"split == {name}") for name in ("train", "test")
    )
    return fastcxr.score(fastcxr.train(training, RECIPE, positive="opacity", baselines=False), test, baselines=False)


def test_flow_counts_a_shared_table_once(evaluation):
    counts = [(step.rows, step.training, step.test) for step in evaluation.flow]
    assert counts == [(50, None, None), (-4, None, None), (46, 26, 20), (46, 26, 20)]


def test_subgroup_of_all_test_images_has_the_overall_interval(evaluation):
    assert evaluation.subgroups["source"]["south"] == {"images": 20, **evaluation.metrics}


@pytest.mark.slow
def test_write_report_names_both_sites(evaluation, tmp_path):
    fastcxr.write_report(evaluation, tmp_path / "report.html", images=False)
    report = (tmp_path / "report.html").read_text("utf-8")
    assert re.findall("<h1>(.*)</h1>", report) == ["External test: trained on north, tested on south"]
    assert len(re.findall("<h2>Baselines", report)) == 2
    assert report.count("Brier score<") == 1


def test_score_reports_the_training_shortcut_like_evaluate(sites, evaluation, tmp_path):
    fastcxr.save_model(fastcxr.train(sites[0], RECIPE, positive="opacity"), tmp_path / "model")
    result = fastcxr.score(fastcxr.load_model(tmp_path / "model"), sites[1])
    assert format_title(result) == format_title(evaluation)
    assert find_training_shortcuts(result.study.task, result.training_baselines)["border"] > 0.9
    assert find_training_shortcuts(result.study.task, result.training_baselines) == pytest.approx(
        find_training_shortcuts(evaluation.study.task, evaluation.training_baselines)
    )
    assert "training set has a shortcut" in result.verdict[1]
    assert result.verdict[0] != "ok"


@pytest.mark.parametrize(
    ("training_site", "test_site", "expected"),
    [
        (None, None, "Held-out test"),
        ("North", None, "Held-out test"),
        ("NIH ChestX-ray14", "nih", "Held-out test"),
        ("Hospital A", "Hospital B", "External test"),
    ],
)
def test_format_title_requires_distinct_named_sites_for_external_test(
    unnamed_site_result, training_site, test_site, expected
):
    assert format_title(rename_sites(unnamed_site_result, training_site, test_site)).partition(":")[0] == expected


def test_train_omits_sources_that_identify_patients(manifest):
    dataset = fastcxr.load_dataset(manifest, source_column="patient")
    assert fastcxr.train(dataset, RECIPE, baselines=False).training_["site"] == {"sources": [], "baselines": {}}


def test_internal_scores_are_equal_in_evaluate_and_score(sites, evaluation):
    model = fastcxr.train(sites[0], RECIPE, positive="opacity", baselines=False)
    result = fastcxr.score(model, sites[1], baselines=False)

    [table] = build_internal_score_tables(result)

    assert result.internal_scores.value == pytest.approx(evaluation.internal_scores.value)
    assert table.header[1:3] == ["internal: north", "external: south"]
    assert table.rows[0][1] == f"{model[-1].inner_auc_:.3f}"
    assert result.recipe == evaluation.recipe


def test_evaluate_scores_each_finding_in_each_subgroup(manifest):
    result = fastcxr.evaluate(
        manifest.with_name("findings.csv"), RECIPE, findings="all", test_where="age > 60", by="sex", baselines=False
    )
    rows = result.test_rows[result.study.dataset.rows["sex"][result.test_rows] == "F"]
    y_true = result.study.y_true[rows]

    [table] = build_finding_subgroup_tables(result)

    for index, name in enumerate(result.study.task.names):
        summary = result.subgroups["sex"]["F"]["per_class"][name]
        assert summary["images"] == y_true[:, index].sum()
        assert summary["auc"]["value"] == pytest.approx(
            roc_auc_score(y_true[:, index], result.probabilities[rows, index])
        )
    assert [row[0] for row in table.rows] == list(result.internal_scores.by_finding) == list(result.per_class)


@pytest.mark.slow
def test_evaluate_command_names_the_report_and_its_sites(run, manifest, tmp_path):
    arguments = ["evaluate", manifest, "--features", "lbp", "--test-where", "source == south", "--no-baselines"]
    names = ["--title", "<A study>", "--training-site", "St Anne", "--test-site", "St Bede"]

    run(*arguments, *names, "--report", tmp_path / "report.html", "--no-images")

    report = (tmp_path / "report.html").read_text("utf-8")
    assert re.findall("<h1>(.*)</h1>", report) == ["&lt;A study&gt;"]
    assert re.findall(r">(\w+: St \w+)</th>", report) == ["internal: St Anne", "external: St Bede"]
