"""The attribution maps of `predict --explain` and of reports."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fastcxr
from fastcxr.report import attribution_maps


@pytest.fixture(scope="module")
def findings(study):
    return study.with_name("findings.csv")


@pytest.fixture(scope="module")
def model_path(findings, tmp_path_factory):
    path = tmp_path_factory.mktemp("explain") / "model"
    dataset = fastcxr.load_dataset(findings, where="split == train")
    fastcxr.save_model(fastcxr.train(dataset, "aligned", findings="all", baselines=False), path)
    return path


@pytest.fixture
def image_directory(tmp_path, rng):
    """A phantom, and noise that the model withholds."""
    directory = tmp_path / "images"
    directory.mkdir()
    Image.fromarray(fastcxr.draw_phantom(500, opacity=1, size=200)).save(directory / "a.png")
    Image.fromarray(rng.integers(0, 255, (200, 200), dtype=np.uint8)).save(directory / "b.png")
    return directory


def test_predict_writes_one_map_per_selected_finding(run, model_path, image_directory, tmp_path):
    options = ["-o", tmp_path / "p.csv", "--explain", tmp_path / "maps", "--explain-labels"]
    assert "'large heart'" in run("predict", model_path, image_directory, *options, "hernia", status=2).stderr
    run("predict", model_path, image_directory, *options, "OPACITY, Large Heart")
    table = pd.read_csv(tmp_path / "p.csv", keep_default_na=False)
    assert table.evidence_for.tolist() == ["opacity|large heart", ""]
    assert table.evidence.tolist() == ["|".join(map(str, sorted((tmp_path / "maps").iterdir()))), ""]


def test_write_attribution_maps_marks_labels_that_are_not_predicted(model_path, image_directory, tmp_path, monkeypatch):
    captions = []
    monkeypatch.setattr(attribution_maps, "_draw_caption", lambda overlay, text: captions.append(text))
    model, dataset = fastcxr.load_model(model_path), fastcxr.load_dataset(image_directory / "a.png")
    for prediction in ("No Finding", "large heart|opacity"):
        attribution_maps.write_attribution_maps(model, dataset, [prediction], tmp_path)
    assert ["not predicted" in caption for caption in captions] == [True, False]


def test_predict_keeps_predictions_of_a_model_without_maps(run, model_path, image_directory, tmp_path):
    model = fastcxr.load_model(model_path)
    model[-1].feature_mean_ = None
    fastcxr.save_model(model, tmp_path / "model")
    result = run("predict", tmp_path / "model", image_directory, "-o", tmp_path / "p.csv", "--explain", tmp_path / "m")
    table = pd.read_csv(tmp_path / "p.csv")
    assert (table.evidence.count(), table.p_opacity.count(), result.stderr.count("Cannot draw")) == (0, 1, 1)


def test_evaluate_rejects_unknown_label_before_reading_images(run, findings, tmp_path):
    options = ["--findings", "all", "--report", tmp_path / "a.html", "--json", tmp_path / "a.json"]
    assert "--explain-labels" in run("evaluate", findings, *options, "--explain-labels", "hernia", status=2).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_evaluate_report_shows_selected_finding_and_method(run, findings, tmp_path):
    options = ["--recipe", "aligned", "--findings", "all", "--folds", 2, "--no-baselines"]
    run("evaluate", findings, *options, "--report", tmp_path / "a.html", "--explain-labels", "Large heart")
    gallery = (tmp_path / "a.html").read_text().split("<h2>Attribution maps")[1].split("<h2>")[0]
    assert gallery.count("large heart (") == gallery.count("method: linear weights") == 4
    assert "opacity" not in gallery
