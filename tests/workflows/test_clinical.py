import json

import cv2
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastcxr
from fastcxr import Clinical, ClinicalFactors, ComBat
from fastcxr.exceptions import InputError
from fastcxr.tables.column_parsers import read_times
from fastcxr.tables.table import Table


def test_clinical_encodes_numbers_categories_and_missing_values():
    encoder = Clinical().fit(pd.DataFrame({"age": ["20", "30,0", "70", "", "NA"], "sex": ["M", "m", "F", "M", None]}))
    assert encoder.get_feature_names_out().tolist() == ["age", "sex=m", "sex=f"]
    std = np.std([20, 30, 70])
    assert_allclose(
        encoder.transform(pd.DataFrame({"age": [40, np.nan], "sex": ["f", ""]})),
        [[0, -0.75, 0.75], [-10 / std, 0, 0]],
    )
    with pytest.raises(InputError, match=r"(?i)'sex'.*'other'.*'m', 'f'"):
        encoder.transform(pd.DataFrame({"age": [40], "sex": ["Other"]}))
    with pytest.raises(InputError, match="'50s'"):
        Clinical().fit(pd.DataFrame({"age": [*"123456", "50s"]}))


@pytest.mark.slow
def test_evaluate_and_train_fit_covariates_on_training_rows(run, confounded, tmp_path, rng):
    rows = pd.read_csv(confounded).assign(path=fastcxr.load_dataset(confounded).paths, label=rng.permutation(60) % 2)
    rows = rows.assign(crp=np.where(np.arange(60) % 9, 2 * rows.label + rng.standard_normal(60), np.nan))
    rows.to_csv(tmp_path / "m.csv", index=False)
    options = (
        tmp_path / "m.csv",
        "--positive",
        1,
        "--set",
        "size=64",
        "--clinical",
        "crp,sex",
        "--harmonise",
        "source",
    )
    output = run(
        "evaluate",
        "--recipe",
        "hog-dcv",
        *options,
        "--folds",
        4,
        "--json",
        tmp_path / "a.json",
        "--report",
        tmp_path / "a.html",
    ).stdout
    record = json.loads((tmp_path / "a.json").read_text())
    assert record["metrics"]["auc"]["value"] > 0.75
    assert record["factors"]["terms"]["crp"]["low"] > 1
    assert "crp" in output

    test = np.array([row["fold"] == 0 for row in record["rows"]])
    table = rows.rename(columns={"Sex": "sex"})
    recipe = fastcxr.make_recipe("hog-dcv", size=64, clinical=["crp", "sex"], harmonise="source").fit(
        table[~test], table.label[~test]
    )
    assert_allclose(
        recipe.predict_proba(table[test]), np.array([row["probabilities"] for row in record["rows"]])[test], atol=2e-3
    )

    run("train", "--recipe", "hog-dcv", *options, "-o", tmp_path / "model")
    run("predict", tmp_path / "model", tmp_path / "m.csv", "-o", tmp_path / "p.csv")
    assert_allclose(
        pd.read_csv(tmp_path / "p.csv").p_1, fastcxr.load_model(tmp_path / "model").predict_proba(table)[:, 1]
    )
    assert "'crp'" in run("predict", tmp_path / "model", confounded, "-o", tmp_path / "q.csv", status=2).stderr


def test_clinical_factors_clusters_intervals_by_patient():
    exposed, is_positive = np.repeat([["yes", "yes", "no", "no"], [1, 0, 1, 0]], [40, 20, 30, 60], axis=1)
    table, is_positive = pd.DataFrame({"smoker": exposed}), is_positive == "1"
    unclustered = ClinicalFactors().fit(table, is_positive).table_.loc["smoker: yes against no"]
    assert unclustered.odds_ratio == pytest.approx(4)
    assert np.log(unclustered.high / 4) == pytest.approx(1.96 * np.sqrt(1 / 40 + 1 / 20 + 1 / 30 + 1 / 60), rel=0.03)
    rows = np.repeat(np.arange(150), 4)
    assert ClinicalFactors().fit(table.iloc[rows], is_positive[rows], groups=rows).table_.high.item() == pytest.approx(
        unclustered.high, rel=0.01
    )
    with pytest.raises(InputError, match="separates the classes"):
        ClinicalFactors().fit(table, exposed == "yes")


def test_combat_aligns_sites_and_preserves_within_site_variation(rng, caplog):
    sites, signal = np.arange(1200) % 2, rng.standard_normal((1200, 30))
    X = np.c_[
        signal * (1 + sites[:, None] * rng.uniform(0, 2, 30)) + sites[:, None] * rng.normal(0, 2, 30), np.ones(1200)
    ]
    combat = ComBat().fit(X[:800], sites=sites[:800])
    aligned = combat.transform(X[800:], sites[800:])[:, :30]
    assert np.abs((aligned[::2].mean(axis=0) - aligned[1::2].mean(axis=0)) / aligned.std(axis=0)).max() < 0.4
    assert_allclose(aligned[::2].std(axis=0), aligned[1::2].std(axis=0), rtol=0.3)
    assert np.corrcoef(aligned[:, 0], signal[800:, 0])[0, 1] > 0.99
    assert_allclose(combat.transform(X[:2], ["new"] * 2), X[:2])
    assert "'new'" in caplog.text


def test_audit_reports_source_auc_after_combat(confounded):
    check_result = next(
        item for item in fastcxr.audit(confounded, harmonise="source").findings if item["check"] == "source_classifier"
    )
    assert check_result["auc"]["value"] > 0.99
    assert check_result["auc_harmonised"]["value"] < 0.9
    assert "After ComBat" in check_result["message"]


@pytest.fixture(scope="module")
def serial_manifest(tmp_path_factory):
    """Four images per patient. Half of the patients have opacities from the third image on."""
    directory, rows = tmp_path_factory.mktemp("serial"), []
    for patient, visit in np.ndindex(32, 4):
        cv2.imwrite(
            str(directory / f"{patient}_{3 - visit}.png"),
            fastcxr.draw_phantom(patient, visit, patient % 2 * (visit >= 2) * 1.3, 96),
        )
        rows.append(
            (
                f"{patient}_{3 - visit}.png",
                patient,
                f"{9 + 7 * visit}/02/2021" if visit < 3 else "02/03/2021",
                "NY"[patient % 2],
                "NY"[patient % 2 * (visit >= 2)],
            )
        )
    pd.DataFrame(rows, columns=["path", "patient", "date", "icu", "in_icu"]).sample(frac=1, random_state=0).to_csv(
        directory / "m.csv", index=False
    )
    return directory / "m.csv"


@pytest.mark.slow
@pytest.mark.parametrize("model", fastcxr.features.recipe_specs.SEQUENCE_MODELS)
def test_monitor_detects_a_simulated_progression(run, serial_manifest, tmp_path, model):
    files = ("--json", tmp_path / "a.json", "--plot", tmp_path / "a.png", "--report", tmp_path / "a.html")
    output = run(
        "monitor",
        serial_manifest,
        "--outcome",
        "icu",
        "--positive",
        "y",
        "--model",
        model,
        "--set",
        "size=96",
        "--folds",
        4,
        "--target",
        0.9,
        *files,
    ).output
    record = json.loads((tmp_path / "a.json").read_text())
    assert (record["least_films"], len(record["by_films"])) == (3, 4)
    assert record["by_films"][0]["auc"]["low"] < 0.5
    assert model == "gru" or record["by_films"][2]["signature"][0]["film"] == 3
    assert "reaches an AUC of 0.9 is 3" in output
    assert cv2.imread(str(tmp_path / "a.png")).std() > 0


@pytest.mark.slow
def test_monitor_excludes_images_from_the_outcome_onwards(serial_manifest):
    result = fastcxr.monitor(
        serial_manifest, outcome="in_icu", positive="Y", features=fastcxr.Radiomics(size=96), folds=4, target=0.9
    )
    assert (len(result.by_films), result.least_films) == (2, None)
    with pytest.raises(InputError, match="`max_films`"):
        fastcxr.monitor(serial_manifest, outcome="icu", positive="Y", max_films=5)


@pytest.mark.parametrize(
    "values",
    [
        ["-1", "0", "12,0", ""],
        ["2020-02-29", "2020-03-01", "2020-03-13 00:00", "NA"],
        ["29/02/2020", "01/03/2020", "13/03/2020", ""],
        ["2/29/20", "3/1/20", "3/13/20", ""],
        ["February 29, 2020", "1 Mar 2020", "13.03.2020", ""],
        ["20200229", "20200301", "20200313", ""],
    ],
)
def test_read_times_parses_common_formats(values):
    assert_allclose(np.diff(read_times(Table({"when": values}, [2, 3, 4, 5]), "when")), [1, 12, np.nan])


def test_read_times_rejects_ambiguous_dates():
    table = Table({"when": ["01/02/2024", "03/02/2024"]}, [2, 3])
    with pytest.raises(InputError, match=r"'01/02/2024'.*`date_format`"):
        read_times(table, "when")
    assert np.diff(read_times(table, "when", "%d/%m/%Y")) == 2
