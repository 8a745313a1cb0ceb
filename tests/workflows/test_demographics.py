import html
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fastcxr
from fastcxr.workflows.evaluation.subgroups import find_subgroups


@pytest.fixture(scope="module")
def demographics_manifest(tmp_path_factory):
    path = fastcxr.write_phantom_study(tmp_path_factory.mktemp("demographics"), patients=20, size=64)
    rows = pd.read_csv(path)
    rows["age"] = np.resize([-1.0, 10, 45, 50, 70], len(rows))
    rows["sex"] = np.resize(["m", "Male", "F", "female"], len(rows))
    rows["split"] = np.where(rows.patient.isin(rows.patient.unique()[:6]), "test", "train")
    rows.to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    ("column", "is_missing"), [("Age", True), ("age_in_months", True), ("PatientAge", True), ("age_centred", False)]
)
def test_clinical_reads_negative_age_as_missing(column, is_missing):
    table = pd.DataFrame({column: ["-1.0", "0", "40"]})
    values = fastcxr.Clinical().fit(table).read_column(table, column)
    assert_array_equal(values.ravel(), [np.nan if is_missing else -1, 0, 40])


@pytest.mark.parametrize(
    ("condition", "expected_age"), [("age < 18", 10), ("age == -1", -1), ("age <= -1", -1), ("age < 0", -1)]
)
def test_load_dataset_selects_negative_age_only_explicitly(demographics_manifest, condition, expected_age):
    dataset = fastcxr.load_dataset(demographics_manifest, where=condition)
    assert set(map(float, dataset.table.columns["age"])) == {expected_age}


def test_find_subgroups_normalizes_age_and_sex(demographics_manifest):
    subgroups = find_subgroups(fastcxr.load_dataset(demographics_manifest), ["age", "sex"])
    labels, indices = subgroups["age"]
    assert [labels[index] for index in indices[:2]] == ["unknown", "under 18"]
    assert subgroups["sex"][0] == ["F", "M"]


def test_clinical_merges_sex_spellings():
    table = pd.DataFrame({"Sex": ["m", "Male", "M", "F", "female"]})
    encoder = fastcxr.Clinical().fit(table)
    assert encoder.get_feature_names_out().tolist() == ["Sex=m", "Sex=f"]
    assert encoder.read_column(table, "Sex")[:, 0].tolist() == [1, 1, 1, 0, 0]


def test_clinical_preserves_sex_categories_of_released_model():
    encoder = fastcxr.Clinical()
    encoder.encodings_ = {"sex": {"categories": ["m", "male", "f"], "shares": np.zeros(3)}}
    assert_array_equal(encoder.transform(pd.DataFrame({"sex": ["M", "Male", "F"]})), np.eye(3))


def test_evaluate_reports_training_odds_ratios_and_threshold(run, demographics_manifest, tmp_path):
    run(
        *("evaluate", demographics_manifest, "--positive", "opacity", "--clinical", "age"),
        *("--recipe", "hog-dcv", "--set", "size=32"),
        *("--test-where", "split == test", "--threshold", "0.3", "--answer-unsure", "--no-baselines", "--no-images"),
        *("--json", tmp_path / "result.json", "--report", tmp_path / "report.html"),
    )
    training_rows = pd.read_csv(demographics_manifest).query("split == 'train' and age >= 0")
    expected = fastcxr.ClinicalFactors(["age"]).fit(training_rows, training_rows.label == "opacity")
    factors = json.loads((tmp_path / "result.json").read_text())["factors"]
    assert factors["terms"]["age"]["odds_ratio"] == pytest.approx(expected.table_.odds_ratio.item())
    report = html.unescape((tmp_path / "report.html").read_text())
    for expected_text in (f"{len(training_rows)} complete training rows", "--threshold 0.3", "--answer-unsure"):
        assert expected_text in report
    assert "Age: unknown" in report
    assert "Sex: female" not in report


def test_evaluate_logs_excluded_labels_with_counts(demographics_manifest, caplog):
    rows = pd.read_csv(demographics_manifest)
    rows.loc[:3, "label"] = "-1.0"
    rows.to_csv(path := demographics_manifest.with_name("uncertain.csv"), index=False)
    with caplog.at_level("INFO", logger="fastcxr"):
        fastcxr.evaluate(
            path, fastcxr.make_recipe("hog-dcv", size=32), map_labels={"-1.0": None}, folds=2, baselines=False
        )
    assert "'-1.0' (4)" in caplog.text


def test_clinical_keeps_standardized_ages():
    table = pd.DataFrame({"age": [-1.0, -0.4, 0.2, 1.2]})
    encoded = fastcxr.Clinical(["age"]).fit_transform(table)
    assert encoded.shape == (4, 1)
    assert (np.diff(encoded[:, 0]) > 0).all()
