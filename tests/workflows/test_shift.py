"""Shift detection, and recalibration on local images."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter
from release_cases import mark_release

import fastcxr
from fastcxr.exceptions import InputError
from fastcxr.models.shift import compute_sketches, detect_shift, summarize_sketches
from fastcxr.models.thresholds import fit_primary_threshold
from fastcxr.report.tables import build_metric_table


def draw_sketches(rng, patient_count, images_per_patient, prevalence, offset=0.0, feature_count=200):
    """Return heavy-tailed sketches with a strong class effect and patient effect, their groups and classes."""
    groups = np.repeat(np.arange(patient_count), images_per_patient)
    classes = (rng.random(patient_count) < prevalence)[groups]
    features = rng.standard_t(4, (patient_count, feature_count))[groups]
    features += 0.5 * rng.standard_normal(features.shape) + offset + np.outer(classes, np.cos(np.arange(feature_count)))
    return compute_sketches(features), groups, classes


def compute_alarm_rate(rng, reference_size, repeat_count, *batch_parameters):
    alarms = []
    for _ in range(repeat_count):
        sketches, groups, classes = draw_sketches(rng, reference_size, 2, 0.5)
        summary = summarize_sketches(sketches, groups, np.array([classes, ~classes]))
        sketches, groups, _ = draw_sketches(rng, *batch_parameters)
        alarms.append(detect_shift(summary, summary.compute_directions(sketches), groups).detected)
    return np.mean(alarms)


@pytest.mark.slow
@pytest.mark.parametrize("reference_size", [16, mark_release(150)])
@pytest.mark.parametrize("batch_parameters", [(1, 1, 0.5), (3, 20, 0.5), (40, 3, 1.0), (600, 1, 0.1)])
def test_detect_shift_has_few_false_alarms(rng, reference_size, batch_parameters):
    assert compute_alarm_rate(rng, reference_size, 60, *batch_parameters) <= 0.05


def test_detect_shift_finds_an_offset(rng):
    assert compute_alarm_rate(rng, 150, 5, 40, 1, 0.5, 0.3) == 1


def test_summarize_sketches_omits_small_cohorts(rng):
    sketches, groups, _ = draw_sketches(rng, 12, 2, 0.5)
    assert summarize_sketches(sketches[:18], groups[:18], np.ones((1, 18), bool)) is None
    summary = summarize_sketches(sketches, groups, np.array([groups < 4, groups >= 4]))
    assert len(summary.cohort_means) == 2  # all patients, and the cohort of eight
    np.testing.assert_array_equal(summary.whitening, np.eye(64))


def write_site(directory, first_patient, patient_count, blur_radius=0):
    directory.mkdir()
    records = []
    for patient in range(first_patient, first_patient + patient_count):
        image = Image.fromarray(fastcxr.draw_phantom(patient, 0, float(patient % 2), 160))
        image.filter(ImageFilter.GaussianBlur(blur_radius)).save(directory / f"{patient}.png")
        records.append((f"{patient}.png", f"p{patient}", "opacity" if patient % 2 else "clear", 3.0 * (patient % 2)))
    pd.DataFrame(records, columns=["path", "patient", "label", "grade"]).to_csv(directory / "rows.csv", index=False)
    return directory / "rows.csv"


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    root = tmp_path_factory.mktemp("sites")
    layout = {"training": (0, 48), "same": (100, 24), "local": (200, 24, 2), "test": (300, 24, 2)}
    return {name: write_site(root / name, *arguments) for name, arguments in layout.items()}


@pytest.fixture(scope="module")
def model(sites):
    return fastcxr.train(sites["training"], "aligned", positive="opacity")


def test_predict_reports_a_shift(model, sites, caplog):
    assert fastcxr.predict(model, sites["same"]).attrs["shift"]["detected"] is False
    assert "calibrate" not in caplog.text
    assert fastcxr.predict(model, sites["test"]).attrs["shift"]["detected"] is True
    assert "calibrate" in caplog.text


@pytest.mark.slow
def test_score_and_evaluate_report_the_same_shift(model, sites):
    scored = fastcxr.score(model, sites["test"], baselines=False)
    evaluated = fastcxr.evaluate(sites["training"], "aligned", positive="opacity", test=sites["test"], baselines=False)
    for result in (scored, evaluated):
        assert result.to_dict()["shift"]["detected"] is True
        assert "calibrate" in result.verdict[1]
    assert scored.shift.distance == pytest.approx(evaluated.shift.distance, rel=1e-3)


@pytest.mark.slow
def test_update_gives_the_reference_of_training_on_all(sites):
    model = fastcxr.train(sites["training"], "hog-dcv", positive="opacity", updatable=True)
    expected = model.training_["shift_reference"]["summary"]
    updated = fastcxr.update(model, sites["local"])
    assert updated.training_["shift_reference"]["summary"]["patient_count"] == 72
    restored = fastcxr.update(updated, sites["local"], forget=True).training_["shift_reference"]["summary"]
    np.testing.assert_allclose(restored["center"], expected["center"])
    np.testing.assert_allclose(restored["whitening"], expected["whitening"], atol=1e-4)


def test_calibrate_restores_accuracy_and_replaces_the_shift_reference(model, sites, run, tmp_path):
    fastcxr.save_model(model, tmp_path / "original")
    run("calibrate", tmp_path / "original", sites["local"], "-o", tmp_path / "local")
    run("score", tmp_path / "local", sites["test"], "--no-baselines", "--json", tmp_path / "result.json")
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["metrics"]["accuracy"]["value"] > 0.85
    assert result["shift"]["detected"] is False
    assert result["calibration"]["images"] == 24
    assert "24 local images" in run("info", tmp_path / "local").stdout
    run("score", tmp_path / "local", sites["local"], status=2)


def test_calibrate_rejects_unsuitable_images(model, sites):
    local = fastcxr.load_dataset(sites["local"])
    for data in (sites["training"], local.take(range(6)), local.take(range(0, 24, 2))):
        with pytest.raises(InputError):
            fastcxr.calibrate(model, data)
    assert "calibration" not in model.training_


@pytest.mark.parametrize("metric", ["sensitivity", "specificity"])
def test_calibrate_meets_a_target(model, sites, metric):
    calibrated = fastcxr.calibrate(model, sites["local"], **{f"target_{metric}": 0.6})
    table = fastcxr.predict(calibrated, sites["local"], keep="label")
    rows = table[table["label"] == ("opacity" if metric == "sensitivity" else "clear")]
    assert rows["prediction"].eq(rows["label"]).sum() == 8  # the 8th of 13 gaps between 12 images


def test_calibrate_reports_a_rare_finding(sites):
    model = fastcxr.train(sites["training"], "aligned", findings="opacity")
    local = fastcxr.load_dataset(sites["local"])
    assert fastcxr.calibrate(model, local).training_["calibration"]["rare_findings"] == []
    calibrated = fastcxr.calibrate(model, local.take([1, *range(0, 24, 2)]))
    assert calibrated.training_["calibration"]["rare_findings"] == ["opacity"]
    assert calibrated[-1].members_[0].slope_ == model[-1].members_[0].slope_


@pytest.mark.parametrize(("metric", "expected"), [("sensitivity", ["opacity"]), ("specificity", [])])
def test_calibrate_records_retained_thresholds(run, sites, tmp_path, metric, expected):
    model = fastcxr.train(sites["training"], "aligned", findings="opacity", target_specificity=0.9)
    local = fastcxr.load_dataset(sites["local"]).take([1, *range(0, 24, 2)])
    fastcxr.save_model(fastcxr.calibrate(model, local, **{f"target_{metric}": 0.8}), tmp_path / "model")
    result = fastcxr.score(fastcxr.load_model(tmp_path / "model"), sites["test"], baselines=False)
    assert result.to_dict()["calibration"]["retained_thresholds"] == expected
    assert result.operating_point.get("retained_thresholds", []) == expected
    for text in (result.rule, " ".join(run("info", tmp_path / "model").stdout.split())):
        assert ("except for opacity" in text) == bool(expected)
    assert f"{result.per_class['opacity']['threshold']:#.4g}" in build_metric_table(result).rows[0]


def test_calibrate_fits_primary_thresholds_of_a_saved_model_on_the_local_images(sites, tmp_path):
    fastcxr.save_model(fastcxr.train(sites["training"], "aligned", findings="opacity"), tmp_path / "model")
    calibrated = fastcxr.calibrate(fastcxr.load_model(tmp_path / "model"), sites["local"])
    table = fastcxr.predict(calibrated, sites["local"], keep="label")
    expected = fit_primary_threshold(table["p_opacity"].to_numpy(), table["label"].eq("opacity").to_numpy())
    assert calibrated[-1].primary_thresholds_ == pytest.approx([expected])


def test_calibrate_removes_the_bias_of_a_score(sites):
    model = fastcxr.train(sites["training"], "aligned", score_column="grade")
    model[-1].intercept_ += 5
    y_pred = fastcxr.predict(fastcxr.calibrate(model, sites["local"]), sites["test"])["prediction"]
    assert np.abs(y_pred - pd.read_csv(sites["test"])["grade"]).mean() < 1
