"""The shipped model `chest-findings`. No test depends on its weights."""

import json
import logging
import shutil
import zipfile
from dataclasses import replace

import pandas as pd
import pytest

import fastcxr
from fastcxr.models.cautions import format_finding_auc
from fastcxr.persistence.shipped_models import resolve_model_path

NAME = "chest-findings"


@pytest.fixture(autouse=True)
def _work_without_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTCXR_KEY", str(tmp_path / "key"))


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Fourteen patients, of whom the first two have the IDs of pretraining patients."""
    path = fastcxr.write_phantom_study(tmp_path_factory.mktemp("phantoms"), patients=14, size=128)
    table = pd.read_csv(path).drop_duplicates("patient")
    table["label"] = table["label"].map({"clear": "No Finding", "opacity": "Infiltration"})
    numbers = sorted(set(fastcxr.ChestEmbedding().load_pretraining_hashes().patient_numbers))[:2]
    table.iloc[:2, table.columns.get_loc("patient")] = [f"nih-{number:08}" for number in numbers]
    table.to_csv(path, index=False)
    return path


def load_with_aucs(finding_aucs):
    model = fastcxr.load_model(NAME)
    model.training_ = replace(model.training_, finding_aucs=finding_aucs)
    return model


def test_predict_accepts_the_name_and_prints_the_notice_once(run, manifest, tmp_path):
    output = run("predict", NAME, manifest, "-o", "out.csv").output

    assert len(pd.read_csv("out.csv").filter(like="p_").columns) == 14
    assert output.count("not a diagnosis") == 1
    assert not (tmp_path / "key").exists()


def test_predict_marks_findings_below_the_minimum_auc(caplog):
    model = load_with_aucs({"Mass": 0.65, "Nodule": 0.6, "Pneumonia": 0.649})

    with caplog.at_level(logging.WARNING, "fastcxr"):
        table = fastcxr.predict(model, [fastcxr.draw_phantom(patient) for patient in range(2)])

    assert table["unreliable"].tolist() == ["Nodule|Pneumonia"] * 2
    assert table.attrs["unreliable"] == {"Nodule": 0.6, "Pneumonia": 0.649}
    assert (caplog.text.count("not a diagnosis"), caplog.text.count("Nodule (0.600)")) == (1, 1)


@pytest.mark.parametrize(
    ("auc", "expected"), [(0.5956, "0.596"), (0.64993, "0.6499"), (0.649996, "0.649996"), (0.65, "0.650")]
)
def test_format_finding_auc_never_rounds_up_to_the_minimum(auc, expected):
    assert format_finding_auc(auc) == expected


@pytest.mark.parametrize(("threshold", "expected_count"), [(0.999999, 1), (1e-9, 0)])
def test_predict_states_once_that_no_finding_is_not_normal(caplog, threshold, expected_count):
    images = [fastcxr.draw_phantom(patient) for patient in range(2)]

    fastcxr.predict(fastcxr.load_model(NAME), images, threshold=threshold)

    assert caplog.text.count("does not mean normal") == expected_count


def test_predict_omits_the_column_if_all_findings_are_reliable():
    assert "unreliable" not in fastcxr.predict(load_with_aucs({"Mass": 0.9}), [fastcxr.draw_phantom(0)])


def test_predict_proba_logs_the_notice(caplog):
    fastcxr.load_model(NAME).predict_proba([fastcxr.draw_phantom(0)])

    assert caplog.text.count("not a diagnosis") == 1


def test_score_excludes_pretraining_patients_without_a_key(run, manifest, tmp_path):
    run("score", NAME, manifest, "--no-baselines", "--answer-unsure", "--json", "score.json")

    result = json.loads((tmp_path / "score.json").read_text())
    assert (result["pretraining"]["excluded"], len(result["rows"])) == (2, 12)
    assert "cannot be ruled out" not in result["verdict"]["message"]
    assert not (tmp_path / "key").exists()


def test_calibrate_keeps_the_cautions_and_records_the_local_images(run, manifest):
    run("calibrate", NAME, manifest, "-o", "local.model")

    local, shipped = fastcxr.load_model("local.model").training_, fastcxr.load_model(NAME).training_
    assert (local.notice, local.finding_aucs) == (shipped.notice, shipped.finding_aucs)
    assert len(local.hashes.fingerprints) == 12


@pytest.mark.parametrize("command", ["calibrate", "predict"])
def test_command_never_overwrites_the_shipped_file(run, manifest, tmp_path, monkeypatch, command):
    packaged_copy = shutil.copy(resolve_model_path(NAME), tmp_path)
    monkeypatch.setattr("fastcxr.persistence.shipped_models.MODEL_DIRECTORY", tmp_path)

    run(command, NAME, manifest, "-o", packaged_copy, "--overwrite", status=2)

    assert fastcxr.load_model(NAME).training_.calibration is None


@pytest.mark.slow
def test_info_and_extract_accept_the_name(run, manifest):
    assert "Held-out AUC" in run("info", NAME).output

    fastcxr.extract(manifest, "log-odds.zarr", model=NAME, n_jobs=1)
    assert len(fastcxr.open_features("log-odds.zarr").feature_names) == 14


def test_load_model_prefers_a_file_and_rejects_a_directory_of_that_name(tmp_path):
    fastcxr.save_model(fastcxr.LinearRidge().fit([[0.0], [1.0]], [0, 1]), NAME)
    assert isinstance(fastcxr.load_model(NAME), fastcxr.LinearRidge)

    (tmp_path / NAME).unlink()
    (tmp_path / NAME).mkdir()
    with pytest.raises(fastcxr.ModelFileError):
        fastcxr.load_model(NAME)


def test_shipped_file_contains_no_path_or_key():
    record = fastcxr.load_model(NAME).training_
    with zipfile.ZipFile(resolve_model_path(NAME)) as archive:
        document = archive.read("model.json").decode()

    assert not set(document) & set("/\\")
    assert (record["keys"], len(record["patient_tags"]), len(record["finding_aucs"])) == ([], 0, 14)
