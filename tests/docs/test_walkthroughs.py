"""Runs the manual's walk-throughs on phantoms with the file layout of the real data."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from documented_commands import parse_commands
from repository_paths import REPOSITORY_ROOT
from tutorial_inputs import NIH_FINDINGS, install_example_package, write_hospital_exports, write_nih_download

DOCS = REPOSITORY_ROOT / "docs"


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_page_commands(page):
    return parse_commands(DOCS / page)


@pytest.mark.slow
def test_nih_walkthrough_runs(run):
    write_nih_download()
    outputs = [run(*command).stdout for command in read_page_commands("walk-nih.md")]
    for text in outputs[1:3]:
        assert all(re.search(rf"^  {finding} +\d+ +[01]\.\d+", text, re.MULTILINE) for finding in NIH_FINDINGS)
        assert len(text.splitlines()) <= 30
    assert float(re.search(r"Infiltration +\d+ +([\d.]+)", outputs[2])[1]) > 0.9
    assert pd.read_csv("predictions.csv").filter(like="p_").shape == (28, 14)


@pytest.mark.slow
def test_hospital_walkthrough_runs(run):
    write_hospital_exports()
    *earlier, last = read_page_commands("walk-hospital.md")
    for command in earlier:
        run(*command)
    run(*last, "--json", "external.json")
    result, page = json.loads(Path("external.json").read_text()), Path("external.html").read_text("utf-8")
    assert [step["rows"] for step in result["flow"]] == [14, -1, -1, 12]
    assert result["metrics"]["auc"]["value"] > 0.9
    assert {"south.csv", "north.model", "the images' pixels"} <= set(result["data"]["checksums"])
    assert not re.search("000007|s00007|image/jpeg", re.sub(r"[0-9a-f]{64}|png;base64,[^\"]*", "", page))


@pytest.mark.slow
def test_package_walkthrough_runs(tmp_path):
    pytest.importorskip("setuptools", "70.1")
    install_example_package()
    commands = read_page_commands("walk-package.md")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    program = f"from fastcxr.cli import main\nfor line in {commands}: main(line, standalone_mode=False)"
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)
    assert (pd.read_csv("edges.csv").prediction == "clear").mean() > 0.7
