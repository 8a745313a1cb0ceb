"""Filters, merged rows and checks interpret a hospital's spreadsheet as its subgroups do."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fastcxr
from fastcxr.tables.units import mask_unknown_ages
from fastcxr.workflows.evaluation.subgroups import parse_durations


def load_rows(where=(), **columns):
    paths = [f"{row}.png" for row in range(len(next(iter(columns.values()))))]
    return fastcxr.load_dataset(pd.DataFrame({"path": paths} | columns), where=where).rows


@pytest.mark.parametrize("negation", ["no pneumonia", "Non-Pneumonia", "pneumonia negative", "not_pneumonia"])
def test_load_dataset_keeps_negated_label_separate(negation):
    rows = load_rows(path=["a.png"] * 3, label=["pneumonia", negation, "effusion"])
    assert rows["label"].tolist() == ["pneumonia|effusion", negation]


def test_load_dataset_merges_negation_of_other_finding():
    assert load_rows(path=["a.png"] * 2, label=["pneumonia", "no effusion"])["label"].size == 1


@pytest.mark.parametrize(("where", "expected"), [("sex == M", ["M", "male"]), ("sex != male", ["F", "Female", "O"])])
def test_filter_matches_every_spelling_of_sex(where, expected):
    assert load_rows(where, Gender=["M", "male", "F", "Female", "O"])["Gender"].tolist() == expected


def test_filter_finds_age_column_with_unit():
    assert load_rows("age >= 80", **{"Age (years)": [30, 85, 999]})["path"].tolist() == ["1.png"]


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("age", [40, 999, 9999, -1], [40, np.nan, np.nan, np.nan]),
        ("age", [999], [np.nan]),
        ("age_days", [40, 999], [40, 999]),
        ("age", [15000, 999], [15000, 999]),
        ("weight", [40, 999], [40, 999]),
    ],
)
def test_mask_unknown_ages_masks_large_codes_only_in_years(column, values, expected):
    assert_array_equal(mask_unknown_ages(np.array(values, float), column), expected)


def test_parse_durations_applies_age_codes_in_unit_of_column():
    assert_array_equal(parse_durations(["24", "999", "-1"], "age", "age_months"), [2, 999 / 12, np.nan])
    assert_array_equal(parse_durations(["24", "999"], "age", "age"), [24, np.nan])


@pytest.mark.slow
def test_audit_checks_hospital_column_as_source(study):
    table = pd.read_csv(study).drop(columns="source")
    table["Hospital"] = table["label"].map({"clear": "north", "opacity": "south"})

    findings = fastcxr.audit(fastcxr.load_dataset(table, root=study.parent)).findings

    assert {finding["check"]: finding["severity"] for finding in findings}["source"] == "serious"
