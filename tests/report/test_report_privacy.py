"""Reports contain no file name, path or identifier, unless --show-identifiers is given."""

import ast
import html
import json
import pickle
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import fastcxr
from fastcxr._utils.messages import Message, format_count, format_message, format_truncated_list, log
from fastcxr.datasets.filters import redact_filter

FAST_OPTIONS = ("--recipe", "hog-dcv", "--set", "size=96", "--no-baselines", "--no-images")
PRIVATE_TEXT = re.compile(r"SECRET\w*", re.IGNORECASE)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """24 patients. Every path and identifier contains SECRET, apart from the integers in `patient`."""
    directory = tmp_path_factory.mktemp("SECRET_directory")
    table = pd.read_csv(fastcxr.write_phantom_study(directory, patients=24, size=96))
    patient_indices = pd.factorize(table.patient)[0]
    file_names = [f"SECRET_file{row}.png" for row in table.index]
    for old_name, new_name in zip(table.path, file_names, strict=True):
        (directory / old_name).rename(directory / new_name)
    shutil.copy(directory / file_names[0], directory / file_names[-1])
    (directory / file_names[5]).write_bytes(b"corrupt")
    (directory / "SECRET_list.txt").write_text("\n".join(file_names))
    table.assign(
        path=file_names,
        patient=patient_indices + 2000,
        label=["ab"[index // 2 % 2] for index in patient_indices],
        chart=[f"SECRET_chart{index}" for index in patient_indices],
        ward=[f"ward{index % 3}" if index else "SECRET_ward" for index in patient_indices],
        split=["train", "test"] * (len(table) // 2) + ["test"] * (len(table) % 2),
    ).to_csv(directory / "SECRET_table.csv", index=False)
    return directory / "SECRET_table.csv"


def read_report(path):
    return html.unescape(re.sub(r'base64,[^"]*', "", path.read_text("utf-8")))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ("evaluate", *FAST_OPTIONS, "--folds", 3, "--by", "chart", "--by", "ward", "--source-column", "chart"),
        (
            "evaluate",
            *FAST_OPTIONS,
            "--test-where",
            "chart in (SECRET_chart4, SECRET_chart5, SECRET_chart6, SECRET_chart7)",
        ),
        ("compare", *FAST_OPTIONS, "--folds", 3, "--vary", "cell_size=16,32"),
        ("audit", "--source-column", "chart"),
    ],
)
def test_write_report_omits_identifiers(run, manifest, tmp_path, command):
    filters = ["chart != SECRET_chart9", "ward != SECRET_absent", f"path in @{manifest.parent / 'SECRET_list.txt'}"]
    options = [*(f"--where={text}" for text in filters), "--root", manifest.parent, "--skip-unreadable"]
    report_path = tmp_path / "SECRET_report.html"
    result = run(command[0], manifest, *command[1:], *options, "--report", report_path, status=1)
    assert "SECRET_file5.png" in result.stderr
    assert PRIVATE_TEXT.findall(read_report(report_path)) == []
    assert "line 7" in read_report(report_path)


def test_lungs_sheet_omits_file_names(run, manifest, tmp_path):
    run("lungs", manifest, "-o", tmp_path, "--sheet", 3, status=1)
    assert PRIVATE_TEXT.findall(read_report(tmp_path / "lungs.html")) == []


@pytest.mark.slow
def test_write_report_shows_identifiers_on_request(run, manifest, tmp_path):
    options = ["--folds", 3, "--by", "chart", "--skip-unreadable", "--show-identifiers"]
    run("evaluate", manifest, *FAST_OPTIONS, *options, "--report", tmp_path / "r.html", status=1)
    assert {"SECRET_file5", "SECRET_table", "SECRET_chart8"} <= set(
        PRIVATE_TEXT.findall(read_report(tmp_path / "r.html"))
    )


def test_write_report_keeps_numbers_that_equal_patient_ids(run, manifest, tmp_path):
    options = ["--folds", 3, "--seed", 2011, "--where", "patient != 2017", "--skip-unreadable"]
    run("evaluate", manifest, *FAST_OPTIONS, *options, "--report", tmp_path / "r.html", status=1)
    report = read_report(tmp_path / "r.html")
    assert "CVPR 2005" in report
    assert "--seed 2011" in report
    assert "!= 2017" not in report


def test_notes_omit_unmarked_log_messages(run, manifest, tmp_path, monkeypatch):
    def log_private_values(*arguments):
        log.warning(f"In an f-string: {manifest}")
        log.warning("As an argument: %s", manifest)
        log.warning(format_message("{} rows in {}", 12, manifest))

    monkeypatch.setattr("fastcxr.workflows.evaluate.compute_odds_ratios", log_private_values)
    run("evaluate", manifest, *FAST_OPTIONS, "--folds", 3, "--skip-unreadable", "--json", tmp_path / "r.json", status=1)
    notes = json.loads((tmp_path / "r.json").read_text())["notes"]
    assert PRIVATE_TEXT.findall(" ".join(notes)) == []
    assert "Warning: 12 rows in ..." in notes
    assert any(note.startswith("2 ") and "warnings" in note for note in notes)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("ward == ward1 and label != b", "ward == ward1 and label != b"),
        ("ward == SECRET_ward", "ward == ..."),
        ("chart contains 12", "chart contains ..."),
        ("patient < 3 or chart > 7700000", "patient < ... or chart > ..."),
        ("path in @SECRET.txt and source == synthetic", "path in @... and source == synthetic"),
    ],
)
def test_redact_filter_keeps_only_shared_values(manifest, expression, expected):
    dataset = fastcxr.load_dataset(manifest)
    assert redact_filter(expression, dataset.table, dataset.roles).public == expected


def test_format_row_counts_rows_before_filters(manifest):
    dataset = fastcxr.load_dataset(fastcxr.load_dataset(manifest).paths, where="path not contains file0.png")
    assert dataset.take([4, 1]).format_row(0).public == "row 6"


def test_format_message_survives_nesting_and_pickling():
    message = format_message(
        "{}: {}", format_count(3, "row"), format_truncated_list([Message("a.png", "line 2"), "b.png", "c.png"], 2)
    )
    restored = pickle.loads(pickle.dumps(message))
    assert restored == "3 rows: a.png, b.png and 1 more"
    assert restored.public == "3 rows: line 2, ... and 1 more"


def test_format_message_templates_are_literals():
    violations = [
        f"{path.name}:{node.lineno}"
        for path in Path(fastcxr.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("format_message", "join_messages")
        if not isinstance(node.args[0], ast.Constant)
    ]
    assert violations == []
