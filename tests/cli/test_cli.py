import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest

import fastcxr
from fastcxr.io.output import write_csv
from fastcxr.metrics.bootstrap import METRICS

SMALL_RECIPE = ("--recipe", "hog-dcv", "--set", "size=128")


@pytest.fixture
def corrupt_manifest(study, tmp_path):
    """A copy of the phantom dataset whose first three images are truncated, too small and constant."""
    manifest = shutil.copytree(study.parent, tmp_path / "study") / "manifest.csv"
    first, second, third = fastcxr.load_dataset(manifest).paths[:3]
    with open(first, "r+b") as file:
        file.truncate(900)
    cv2.imwrite(second, np.eye(9, dtype=np.uint8))
    cv2.imwrite(third, np.full((99, 99), 7, np.uint8))
    return manifest


def test_info_prints_version_and_environment(run):
    output = run("info").stdout
    assert fastcxr.__version__ in output
    assert f"ISA:      {fastcxr.kernels.active_isa()}" in output
    assert "Threads:" in output
    assert "Extras:" in output


def test_info_runs_without_package_metadata(run, monkeypatch):
    def raise_not_found(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "distribution", raise_not_found)
    assert "Extras:   unknown" in run("info").stdout


def test_help_imports_no_numerical_library():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fastcxr", "--help"], capture_output=True, text=True
    )
    assert "evaluate" in process.stdout
    assert "numpy" not in process.stderr


@pytest.mark.slow
@pytest.mark.compatibility
def test_demo_evaluates_synthetic_images(run, tmp_path):
    output = run("demo", "--keep", tmp_path / "new").output
    assert "SYNTHETIC" in output
    assert "Recipe: chest." in output
    assert not re.search("warning|serious", output, re.IGNORECASE)
    assert float(output.split("\n  AUC")[1].split()[0]) > 0.85
    assert str(tmp_path / "new") in run("demo", "--keep", tmp_path / "new", status=2).stderr


@pytest.mark.slow
def test_evaluate_json_matches_printed_metrics(run, study, tmp_path):
    command = (
        "evaluate",
        study,
        "--positive",
        "Opacity",
        *SMALL_RECIPE,
        "--json",
        tmp_path / "a.json",
    )
    output = run(*command).stdout
    result = json.loads((tmp_path / "a.json").read_text())
    for name in METRICS:
        estimate = result["metrics"][name]
        assert estimate["low"] <= estimate["value"] <= estimate["high"]
        assert f"{estimate['value']:.3f}  " in output
    assert np.sum(result["confusion_matrix"]) == len(result["rows"]) == result["data"]["images"]
    assert result["run"]["settings"]["features__size"] == 128
    rows = pd.read_csv(study).assign(fold=[row["fold"] for row in result["rows"]])
    assert (rows.groupby("patient").fold.nunique() == 1).all()
    assert rows.fold.nunique() == 10

    assert "--overwrite" in run(*command, status=2).stderr
    assert run(*command, "--overwrite").stdout == output


@pytest.mark.slow
def test_evaluate_warns_that_directory_has_no_patient_ids(run, study):
    result = run("evaluate", study.parent, *SMALL_RECIPE, "--folds", 3)
    assert "patient" in result.stderr
    assert "NOT grouped by patient" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "expected_values"),
    [
        (["--folds", 21], ["21", "'clear'", "20"]),
        (["--patient-column", "who"], ["'who'", "path, label, patient, source"]),
        (["--where", "label == clear"], ["class", "'clear'"]),
        (["--positive", "covid"], ["covid", "clear, opacity"]),
        (["--recipe", "magic"], ["recipe", "hog-dcv"]),
        (["--set", "cell_size=big"], ["cell_size"]),
        (["--set", "alpha=3"], ["alpha", "3"]),
        (["--set", "C=-1"], ["-1"]),
        (["--set", "size"], ["NAME=VALUE"]),
        (["--root", "."], ["phantom_000_0.png", "--root"]),
        (["--json", Path(__file__).parent], [str(Path(__file__).parent), " is a "]),
    ],
)
def test_evaluate_rejects_invalid_input_with_status_2(run, study, arguments, expected_values):
    stderr = run("evaluate", study, *SMALL_RECIPE, *arguments, status=2).stderr
    assert all(value in stderr for value in expected_values), stderr


@pytest.mark.slow
def test_fit_rejects_unreadable_images_unless_skipped(run, corrupt_manifest, tmp_path):
    constant_path = fastcxr.load_dataset(corrupt_manifest).paths[2]
    for command in (("evaluate", corrupt_manifest), ("train", corrupt_manifest, "-o", tmp_path / "model")):
        errors = run(*command, *SMALL_RECIPE, status=2).stderr
        assert re.search(r"phantom_000_0\.png \(line 2\): .*truncated", errors, re.IGNORECASE)
        assert "9 × 9" in errors
        assert not (tmp_path / "model").exists()
        assert Path(constant_path).name in run(*command, *SMALL_RECIPE, "--skip-unreadable", status=1).stderr


@pytest.mark.slow
def test_predict_keeps_every_row(run, study, corrupt_manifest, tmp_path):
    model, output = tmp_path / "model", tmp_path / "out.csv"
    run("train", study, *SMALL_RECIPE, "-o", model)
    assert "train" in run("predict", model, study, "-o", output).stderr
    table, manifest = pd.read_csv(output), pd.read_csv(study)
    assert table.columns.tolist() == ["path", "prediction", "p_clear", "p_opacity"]
    assert table.path.equals(manifest.path)
    assert np.allclose(table.p_clear + table.p_opacity, 1)
    assert ((table.p_opacity > fastcxr.load_model(model)[-1].thresholds_[1]) == (table.prediction == "opacity")).all()

    run("predict", model, corrupt_manifest, "-o", output, "--overwrite", status=1)
    partial_table = pd.read_csv(output)
    assert partial_table.iloc[:2, 1:4].isna().all(axis=None)
    assert partial_table.error.notna().sum() == 2
    assert np.allclose(partial_table.p_clear[3:], table.p_clear[3:])

    run("predict", model, study.parent / manifest.path[0], "-o", output, "--overwrite")
    assert pd.read_csv(output).p_clear.tolist() == pytest.approx([table.p_clear[0]])
    stderr = run("predict", study, model, "-o", tmp_path / "b.csv", status=2).stderr
    assert study.name in stderr
    assert "model" in stderr


def test_train_accepts_two_patients_per_class(run, study, tmp_path):
    where = "patient in (phantom-000, phantom-001, phantom-002, phantom-003)"
    run("train", study, "--recipe", "hog-dcv", "--where", where, "-o", tmp_path / "model")
    assert fastcxr.load_model(tmp_path / "model").training_["patients"] == 4


def test_outputs_escape_formulas_and_control_characters(tmp_path, run):
    write_csv(tmp_path / "a.csv", ["path"], [["=1+1"], ["@cmd"], ["-2+3"], ["-1"], ["a,b"], [-0.5]])
    assert (tmp_path / "a.csv").read_text().split() == ["path", "'=1+1", "'@cmd", "'-2+3", "-1", '"a,b"', "-0.5"]
    assert r"\x1b[2J" in run("evaluate", "\x1b[2J", "--recipe", "hog-dcv", status=2).stderr


@pytest.mark.slow
def test_evaluate_rejects_parameter_of_wrong_type_without_traceback(study):
    command = [sys.executable, "-m", "fastcxr", "evaluate", study, "--set", "read_options=3"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, "Traceback" in process.stderr, "read_options" in process.stderr) == (2, False, True)
