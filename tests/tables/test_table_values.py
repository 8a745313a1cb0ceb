"""Labels, filters, joins, covariates, subgroups, scores and monitoring parse values in the same way."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastcxr import Clinical, load_dataset, load_model, save_model
from fastcxr.datasets.filters import select_rows
from fastcxr.datasets.finding_columns import read_binary_labels
from fastcxr.datasets.labels import encode_patients
from fastcxr.exceptions import InputError, TableError
from fastcxr.tables.dates import parse_dates
from fastcxr.tables.units import infer_column_unit, parse_numeric_column
from fastcxr.tables.values import find_missing_values, normalize_persisted_text, parse_number
from fastcxr.tasks.encoders.regression import RegressionEncoder
from fastcxr.tasks.selection import create_task
from fastcxr.workflows.evaluation.subgroups import find_subgroups, parse_durations, read_durations
from fastcxr.workflows.monitor import _build_patient_sequences

pytestmark = pytest.mark.compatibility


def make_dataset(join=(), **columns):
    row_count = len(next(iter(columns.values())))
    paths = [f"{row}.png" for row in range(row_count)]
    return load_dataset(pd.DataFrame({"path": paths, **columns}), join=join, tags=False)


def filter_rows(expression, **columns):
    dataset = make_dataset(**columns)
    return np.flatnonzero(select_rows(dataset.table, expression, dataset.roles)).tolist()


def test_tables_package_imports_neither_pandas_nor_sklearn():
    program = "import sys, fastcxr.tables.dates; sys.exit(bool({'pandas', 'sklearn'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_normalize_persisted_text_keeps_released_form():
    assert normalize_persisted_text(" E\u0301\u2013\uff17.0  Aß ") == "\xe9\u2013\uff17.0 ass"


@pytest.mark.parametrize(
    ("text", "expected"),
    [("−1,5", -1.5), ("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1\xa0234", 1234), ("1e-3", 0.001), ("0,125", 0.125)],
)
def test_parse_number_accepts_local_formats(text, expected):
    assert parse_number(text) == expected


@pytest.mark.parametrize("text", ["1,234", "1_000", "1-2", "+", "1,2,3", "30 days"])
def test_parse_number_rejects_ambiguous_text(text):
    assert parse_number(text) is None


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["+", "-", "NA", ""], {"NA", ""}),
        (["++", "+/-", "−", "\u2013"], set()),
        (["1+", "2+", "-"], set()),
        (["yes", "-"], set()),
        (["yes", "no", "-"], {"-"}),
        (["1", "-"], {"-"}),
        (["61", "90+", "−", "#N/A"], {"−", "#N/A"}),
    ],
)
def test_find_missing_values_distinguishes_sign_from_placeholder(values, expected):
    assert find_missing_values(values) == expected


@pytest.mark.parametrize(
    ("column", "text", "expected"),
    [
        ("age", "30 days", 30 / 365.25),
        ("PatientAge", "018M", 1.5),
        ("age", "2 years, 6 months", 2.5),
        ("age", "45-year-old", 45),
        ("age_months", "2y", 24),
        ("offset", "2 years", 730.5),
        ("offset", "-72h", -3),
        ("offset", "2 days 12:00:00", 2.5),
        ("weight (kg)", "500 g", 0.5),
    ],
)
def test_parse_numeric_column_converts_units(column, text, expected):
    assert_allclose(parse_numeric_column([text], infer_column_unit(column)).numbers, [expected])


@pytest.mark.parametrize("text", ["70 kg", "5 m", "3 fortnights", "2-3 days", "2 days 3 days"])
def test_parse_numeric_column_rejects_incompatible_units(text):
    assert parse_numeric_column(["3", text], "days").invalid_values == [text]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["4,500", "2,5"], [4.5, 2.5]),
        (["4,500", "1,002.5"], [4500, 1002.5]),
        (["4,500", "2.5"], [np.nan, 2.5]),
        (["4.500", "1.000.000"], [np.nan, 1e6]),
        (["4.500", "0.800"], [4.5, 0.8]),
        (["4.512", "8"], [4.512, 8]),
    ],
)
def test_parse_numeric_column_resolves_thousands_separators(values, expected):
    assert_allclose(parse_numeric_column(values, None).numbers, expected)


@pytest.mark.parametrize("values", [["4,500", "800"], ["4.500", "800"], [f"{n} stone" for n in range(5, 20)]])
def test_clinical_rejects_unparsed_measurements(values):
    with pytest.raises(TableError):
        Clinical().fit(pd.DataFrame({"x": values}))


def test_load_dataset_reads_exact_exponent_notation():
    values = [f"{number:.18e}" for number in (1, 0, -1)]
    dataset = make_dataset(Mass=values, patient=["1001", f"{1001:.18e}", "7"])
    assert read_binary_labels(dataset, "Mass", {}).tolist() == [1, 0, -1]
    assert encode_patients(dataset).tolist() == [0, 0, 1]


def test_parse_dates_keeps_local_day():
    values = ["2020-03-01T23:30:00-05:00", "1 March 2020 23:30 -05:00", "20200301.0", "NaT"]
    assert parse_dates(values, "date") == ["20200301"] * 3 + [""]


@pytest.mark.parametrize("text", ["2020-13-45", "March", "today", "43891", "3 days"])
def test_parse_dates_rejects_invalid_date(text):
    with pytest.raises(TableError):
        parse_dates([text], "date")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("x != -1", [2, 3, 4]), ("x == 1", [2]), ("x in (−1, 0.5)", [0, 1, 3]), ("x < −0.5", [0, 1]), ("x == ''", [4])],
)
def test_select_rows_compares_numbers_by_value(expression, expected):
    assert filter_rows(expression, x=["-1.0", "−1", "1e0", "0,50", "NA"]) == expected


@pytest.mark.parametrize("column", ["patient", "code"])
def test_select_rows_keeps_identifiers_distinct(column):
    columns = {column: ["007", "7", "7.0", str(2**60), str(2**60 + 1)]}
    assert filter_rows(f"{column} == 7", **columns) == [1, 2]
    assert filter_rows(f"{column} in (007, {2**60 + 1})", **columns) == [0, 4]


def test_select_rows_compares_listed_numbers_by_value(tmp_path):
    (tmp_path / "list.txt").write_text("-1\n0.5\n")
    assert filter_rows(f"x in @'{tmp_path}/list.txt'", x=["-1.00", "1", "0.50"]) == [0, 2]


def test_select_rows_converts_units():
    ages = ["30 days", "030Y", "30", "18 months"]
    assert filter_rows("age >= 18", age=ages) == filter_rows("age == 30", age=ages) == [1, 2]
    assert filter_rows("age < 2 months", age=ages) == [0]
    assert filter_rows("weight > 75 kg", weight=["80 kg", "154 lb"]) == [0]


@pytest.mark.parametrize("expression", ["weight > 75", "weight > 3 days", "duration > 2"])
def test_select_rows_rejects_ambiguous_units(expression):
    with pytest.raises(TableError):
        filter_rows(expression, weight=["80 kg", "154 lb"], duration=["3", "2 weeks"])


def test_select_rows_compares_dates_by_day():
    assert filter_rows("date == 2020-03-01", date=["20200301", "2020-03-01 14:30:00", "2020-03-02"]) == [0, 1]


def test_join_table_does_not_match_missing_ids():
    joined = make_dataset(pd.DataFrame({"mrn": ["N/A", "7"], "x": ["a", "b"]}), patient=["N/A", "7"])
    assert joined.table.columns["x"] == ["", "b"]
    with pytest.raises(InputError):
        encode_patients(joined)
    assert filter_rows("patient != ''", patient=["N/A", "7"]) == [1]


def test_clinical_encodes_signs_as_categories():
    encoder = Clinical().fit(pd.DataFrame({"pcr": ["-", "−", "+", ""], "crp": ["1", "-", "3", "#N/A"]}))
    assert encoder.get_feature_names_out().tolist() == ["pcr=-", "pcr=+", "crp"]
    features = encoder.transform(pd.DataFrame({"pcr": ["\u2013", "+"], "crp": ["-", "3"]}))
    assert_allclose(features, [[1 / 3, -1 / 3, 0], [-2 / 3, 2 / 3, 1]])


def test_clinical_uses_declared_categories_in_fold():
    table = pd.DataFrame({"pcr": ["-", "-", "+"]}, dtype="category")
    assert Clinical().fit(table[:2]).get_feature_names_out().tolist() == ["pcr=-"]
    table = pd.DataFrame({"x": ["2,5", "4,500"]}, dtype="category")
    assert Clinical().fit(table).transform(table[1:]).item() == 1


def test_clinical_saves_unit(tmp_path):
    encoder = Clinical().fit(pd.DataFrame({"age": ["6 months", "2"], "weight": ["60 kg", "80 kg"]}))
    save_model(encoder, tmp_path / "encoder.model")
    table = pd.DataFrame({"age": [0.5, "24 months"], "weight": ["60000 g", 80]})
    assert_allclose(load_model(tmp_path / "encoder.model").transform(table), [[-1, -1], [1, 1]])


@pytest.mark.parametrize("columns", [{"age": ["3", "70 kg"]}, {"x": ["5 mg/L", "2 mg/dL"]}, {"x": ["3", "2 weeks"]}])
def test_clinical_rejects_mixed_units(columns):
    with pytest.raises(TableError):
        Clinical().fit(pd.DataFrame(columns))


def test_clinical_keeps_released_categories():
    encoder = Clinical()
    encoder.encodings_ = {"x": {"categories": ["+", "1.0", "1", "missing", "a\u2013b"], "shares": np.zeros(5)}}
    features = encoder.transform(pd.DataFrame({"x": ["+", "1.0", "1", "Missing", "A\u2013B", "-"]}))
    assert_array_equal(features, np.eye(6, 5))


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("Age (years)", ["2", "18", "-1"]),
        ("Age (y)", ["2", "18", ""]),
        ("PatientAgeYrs", ["24 months", "18", ""]),
        ("age_in_months", ["2 years", "216", "-1"]),
    ],
)
def test_find_subgroups_recognises_age_column_with_unit(column, values):
    dataset = make_dataset(**{column: values})
    assert_allclose(read_durations(dataset, "age"), [2, 18, np.nan])
    for columns in (None, [column]):
        [(labels, indices)] = find_subgroups(dataset, columns).values()
        assert [labels[index] for index in indices] == ["under 18", "18 to 39", "unknown"]


@pytest.mark.parametrize("column", ["Gestational age (weeks)", "age (m)", "age group", "days"])
def test_read_durations_ignores_other_columns(column):
    assert np.isnan(read_durations(make_dataset(**{column: ["2", "18"]}), "age")).all()


def test_find_subgroups_uses_hospital_column_as_source():
    assert find_subgroups(make_dataset(Hospital=["a", "b"] * 3), None)["source"][0] == ["a", "b"]


def test_find_subgroups_parses_units_and_missing_values():
    dataset = make_dataset(
        age=["30 days", "030Y", "70 kg", "85"], pcr=["+", "-", "NA", ""], grade=["1", "1.0", "2", "-"]
    )
    subgroups = find_subgroups(dataset, ["age", "pcr", "grade"])
    assert {name: [labels[index] for index in indices] for name, (labels, indices) in subgroups.items()} == {
        "age": ["under 18", "18 to 39", "unknown", "80 and over"],
        "pcr": ["+", "-", "unknown", "unknown"],
        "grade": ["1", "1", "2", "unknown"],
    }
    assert_allclose(parse_durations(["2 years", "3"], "offset"), [730.5, 3])


def test_monitor_reads_signs_and_units():
    dataset = make_dataset(
        patient=["a", "a", "a", "b"],
        label=["+", "+", "+", "−"],
        offset=["2 years", "3", "1 day", "1 week"],
        icu_hours=["96", "96", "96", "-"],
    )
    sequences, outcomes, _ = _build_patient_sequences(dataset, None, create_task("+"), None, "icu_hours", None)
    assert (sequences, outcomes) == ([[2, 1], [3]], [True, False])


def test_encode_requires_mapping_of_plus_grades():
    dataset = make_dataset(label=["+", "++", "-", "−"])
    with pytest.raises(InputError):
        create_task("+").encoder.encode(dataset)
    assert create_task(["+", "++"]).encoder.encode(dataset)[1].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("placeholder", ["-", "−"])
def test_encode_rejects_dash_placeholder_as_negative(placeholder):
    with pytest.raises(InputError):
        create_task("covid").encoder.encode(make_dataset(label=["covid", "normal", placeholder]))


def test_read_binary_labels_distinguishes_sign_from_placeholder():
    dataset = make_dataset(signs=["+", "−", "++", "+/-"], numbers=["1", "0", "-", "#DIV/0!"])
    assert read_binary_labels(dataset, "signs", {}).tolist() == [1, 0, 1, -1]
    assert read_binary_labels(dataset, "numbers", {}).tolist() == [1, 0, -1, -1]


def test_regression_encoder_distinguishes_sign_from_placeholder():
    assert_allclose(
        RegressionEncoder(column="x").encode(make_dataset(x=["1", "2,5", "-", "#N/A"]))[1], [1, 2.5, np.nan, np.nan]
    )
    with pytest.raises(InputError):
        RegressionEncoder(column="x", label_map={"+": "1", "++": "2"}).encode(make_dataset(x=["+", "++", "-"]))
