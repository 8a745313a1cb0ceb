"""No workflow tests, or calibrates on, an image whose patient a feature was pretrained on."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import fastcxr
from fastcxr.features.pretraining import NIH_COLLECTION, PretrainingHashes
from fastcxr.linalg.samples import Samples
from fastcxr.report.cohort import build_cohort_table
from fastcxr.report.file_summary import summarize_model_file
from fastcxr.report.methods import MethodsBuilder
from fastcxr.workflows.data.pretraining import PRETRAINING_FLOW_STEP

PATIENT_COUNT = 36
PRETRAINING_PATIENTS = [0, 1, 2, 3, 4, 5, 30, 31]
FAST = {"baselines": False, "answer_unsure": True}


@pytest.fixture(autouse=True)
def _pretraining_hashes(monkeypatch):
    count = len(PRETRAINING_PATIENTS)
    arrays = np.ones(count, np.uint64), np.zeros((count, 123), np.uint8), np.array(PRETRAINING_PATIENTS, np.int32)
    hashes = PretrainingHashes(NIH_COLLECTION, *arrays)
    monkeypatch.setattr(fastcxr.ChestEmbedding, "load_pretraining_hashes", lambda self: hashes)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """One image per patient, whose number is the row index. Patients from 24 are the test split and source b."""
    phantom_manifest = fastcxr.write_phantom_study(tmp_path_factory.mktemp("nih"), patients=PATIENT_COUNT, size=128)
    table = pd.read_csv(phantom_manifest.with_name("findings.csv")).drop_duplicates("patient")
    numbers = np.arange(PATIENT_COUNT)
    table = table[["path", "severity"]].assign(
        label=np.where(numbers % 2, "opacity", "normal"),
        patient=[f"nih-{number:08}" for number in numbers],
        split=np.where(numbers < 24, "train", "test"),
        source=np.where(numbers < 24, "a", "b"),
        offset=0,
    )
    table.to_csv(phantom_manifest, index=False)
    return phantom_manifest


@pytest.fixture(scope="module")
def store(manifest):
    path = manifest.parent.with_name("chest.zarr")
    fastcxr.extract(manifest, path, features="chest,lbp", n_jobs=1)
    return path


def get_tested_patients(result):
    return sorted(int(result.study.dataset.role("patient")[row][4:]) for row in result.test_rows)


def list_other_patients(start=0):
    return [number for number in range(start, PATIENT_COUNT) if number not in PRETRAINING_PATIENTS]


def assert_flow_reports_exclusion(result, row_count):
    *steps, total = [step for step in result.flow if not step.description.startswith("Split")]
    assert sum(step.rows for step in steps) == total.rows
    assert [step.rows for step in steps if step.description == PRETRAINING_FLOW_STEP] == [-row_count]
    assert result.to_dict()["pretraining"]["excluded"] == row_count


@pytest.mark.parametrize("task", [{"positive": "opacity"}, {"findings": "all"}, {"score_column": "severity"}])
def test_evaluate_trains_on_pretraining_patients_without_testing_them(store, task):
    result = fastcxr.evaluate(store, "chest", folds=3, **task, **FAST)

    assert get_tested_patients(result) == list_other_patients()
    assert np.flatnonzero(result.is_training_only).tolist() == PRETRAINING_PATIENTS
    assert_flow_reports_exclusion(result, 8)


def test_evaluate_excludes_pretraining_patients_from_a_test_set(store):
    result = fastcxr.evaluate(store, "chest", positive="opacity", test_where="split == test", **FAST)

    assert get_tested_patients(result) == list_other_patients(24)
    assert result.is_training_only.sum() == 24
    assert_flow_reports_exclusion(result, 2)


def test_evaluate_leaves_out_the_pretraining_rows_of_the_tested_source(store, monkeypatch):
    training_sizes, fit = [], fastcxr.Calibrated.fit
    monkeypatch.setattr(
        fastcxr.Calibrated, "fit", lambda self, X, y, groups: training_sizes.append(len(y)) or fit(self, X, y, groups)
    )

    result = fastcxr.evaluate(store, "chest", positive="opacity", leave_source_out=True, **FAST)

    assert training_sizes == [12, 24]
    assert get_tested_patients(result) == list_other_patients()
    assert np.isnan(result.probabilities[PRETRAINING_PATIENTS]).all()
    assert_flow_reports_exclusion(result, 8)


@pytest.mark.parametrize(
    ("design", "columns", "sentence_endings"),
    [
        ({"folds": 2}, ["training only", "cross-validated"], ["."]),
        (
            {"leave_source_out": True},
            ["training only", "cross-validated"],
            [", except the fold that tested their source."],
        ),
        ({"test_where": "split == test"}, ["training", "test"], []),
    ],
)
def test_report_distinguishes_training_only_rows_from_a_training_set(store, design, columns, sentence_endings):
    result = fastcxr.evaluate(store, "chest", positive="opacity", **design, **FAST)

    assert build_cohort_table(result).header[1:] == columns
    sentences = MethodsBuilder().format_data(result)
    assert [text.split("every training fold")[1] for text in sentences if "training fold" in text] == sentence_endings


def test_evaluate_tests_every_row_without_pretrained_features(store):
    result = fastcxr.evaluate(store, fastcxr.make_recipe(features="lbp", classifier="ridge"), folds=2, **FAST)

    assert len(result.test_rows) == PATIENT_COUNT
    assert result.to_dict()["pretraining"] is None


@pytest.mark.parametrize("test_where", ["patient == nih-00000000", "patient in (nih-00000001, nih-00000006)", None])
def test_evaluate_rejects_a_test_set_that_loses_a_class(store, test_where):
    with pytest.raises(fastcxr.InputError, match="aligned"):
        fastcxr.evaluate(store, "chest", positive="opacity", test_where=test_where, folds=15, **FAST)


def test_compare_tests_all_recipes_on_the_same_rows(store):
    recipes = {name: fastcxr.make_recipe(features=name, classifier="ridge") for name in ("lbp", "lbp,chest")}

    comparison = fastcxr.compare(store, recipes, positive="opacity", folds=3, **FAST)

    assert [get_tested_patients(result) for result in comparison.results.values()] == [list_other_patients()] * 2
    assert comparison.to_dict()["pretraining"]["excluded"] == 8


def test_monitor_excludes_pretraining_patients(store):
    result = fastcxr.monitor(
        store, positive="opacity", features="chest", model=LogisticRegression(), max_films=1, folds=3
    )

    assert result.to_dict()["pretraining"]["excluded"] == 8
    assert 0 <= result.by_films[0]["auc"]["value"] <= 1


@pytest.mark.slow
def test_audit_ignores_stored_features_that_were_pretrained_on_the_input(manifest, tmp_path, monkeypatch):
    directory = shutil.copytree(manifest.parent, tmp_path / "images")
    fastcxr.extract(directory / "manifest.csv", tmp_path / "chest.zarr", features="chest", n_jobs=1)
    shutil.rmtree(directory)
    widths = []

    def record_width(X, n_jobs):
        widths.append(X.shape[1])
        raise StopIteration

    monkeypatch.setattr("fastcxr.workflows.evaluation.baselines.BaselineModel", record_width)
    with pytest.raises(StopIteration):
        fastcxr.audit(tmp_path / "chest.zarr")

    assert widths == [980]


@pytest.mark.slow
def test_score_excludes_pretraining_patients_that_the_model_was_also_trained_on(store, tmp_path, run):
    model = fastcxr.train(fastcxr.load_dataset(store, where="split == train"), "chest", positive="opacity")
    fastcxr.save_model(model, tmp_path / "chest.model")
    json_path, report_path = tmp_path / "score.json", tmp_path / "score.html"
    rows = ["--where", "split == test or patient == nih-00000000"]
    outputs = ["--json", json_path, "--report", report_path, "--no-images", "--no-baselines"]

    output = run("score", tmp_path / "chest.model", store, *rows, *outputs).output

    result = json.loads(json_path.read_text())
    assert (result["pretraining"]["excluded"], len(result["rows"])) == (3, 10)
    assert "Excluded 3 images" in output
    assert "Excluded 3 images" in report_path.read_text(encoding="utf-8")


@pytest.mark.parametrize("task", [{"positive": "opacity"}, {"findings": "all"}])
def test_evaluate_omits_internal_scores_of_pretraining_images(store, task):
    result = fastcxr.evaluate(store, "chest", test_where="split == test", **task, **FAST)

    assert result.has_internal_leakage
    assert result.internal_scores is None


@pytest.mark.parametrize(("patient_count", "expected_leakage"), [(24, True), (26, False)])
def test_score_omits_internal_scores_of_pretraining_images(store, tmp_path, patient_count, expected_leakage):
    patients = ", ".join(f"nih-{number:08}" for number in range(patient_count))
    training, test = (fastcxr.load_dataset(store, where=f"patient {word} ({patients})") for word in ("in", "not in"))
    fastcxr.save_model(fastcxr.train(training, "chest", positive="opacity", baselines=False), tmp_path / "model")

    result = fastcxr.score(fastcxr.load_model(tmp_path / "model"), test, **FAST)

    assert (result.internal_scores is None) == expected_leakage
    assert summarize_model_file(tmp_path / "model")["Inner AUC"][0].isdigit() != expected_leakage


def test_calibrate_excludes_pretraining_patients(store):
    model = fastcxr.train(fastcxr.load_dataset(store, where="split == test"), "chest", positive="opacity")

    calibrated = fastcxr.calibrate(model, fastcxr.load_dataset(store, where="split == train"))

    record = calibrated.training_.calibration
    assert record.image_count + record.withheld_count == 18


def test_train_calibrates_without_pretraining_patients(store):
    model = fastcxr.train(store, "chest", positive="opacity", baselines=False)

    _, classes = model[-1]._calibration_data
    assert len(classes) == len(list_other_patients())


@pytest.mark.parametrize("calibrator", [fastcxr.Calibrated, fastcxr.CalibratedFindings])
def test_calibration_mask_removes_the_overconfidence_of_memorised_rows(rng, calibrator):
    y, is_memorised = np.arange(900) % 2, np.arange(900) < 600
    X = (rng.standard_normal(900) + np.where(is_memorised, 6, 0.5) * (y - 0.5))[:, None]
    targets = y if calibrator is fastcxr.Calibrated else y[:, None]

    def compute_log_odds(mask):
        model = calibrator(fastcxr.LinearRidge()).fit(Samples(X, calibration_mask=mask).pack(), targets)
        probability = model.predict_proba([[1.0]])[0, -1]
        return np.log(probability / (1 - probability))

    assert compute_log_odds(~is_memorised) == pytest.approx(0.5, abs=0.3)
    assert compute_log_odds(None) > 1
    assert compute_log_odds(np.arange(900) >= 890) == compute_log_odds(None)  # too few rows to calibrate on


@pytest.mark.parametrize("forget", [False, True])
def test_update_calibrates_without_pretraining_patients(store, tmp_path, forget):
    recipe, options = fastcxr.make_recipe("chest", reducer="dcv"), {"positive": "opacity", "baselines": False}
    train_rows, test_rows = (fastcxr.load_dataset(store, where=f"split == {name}") for name in ("train", "test"))
    initial_rows, changed_rows = (store, test_rows.take([0, 1, 6, 7])) if forget else (train_rows, test_rows)
    fastcxr.save_model(fastcxr.train(initial_rows, recipe, updatable=True, **options), tmp_path / "chest.model")

    updated = fastcxr.update(fastcxr.load_model(tmp_path / "chest.model"), changed_rows, forget=forget)

    _, classes = updated[-1]._calibration_data
    assert len(classes) == len(list_other_patients()) - 2 * forget
