"""Saved and documented results are keyed by benchmark name, so a renamed benchmark would lose its regression check."""

import ast
import json
import re

import pytest
from repository_paths import REPOSITORY_ROOT

BENCHMARKS_DIRECTORY = REPOSITORY_ROOT / "benchmarks"

pytestmark = pytest.mark.skipif(not BENCHMARKS_DIRECTORY.is_dir(), reason="requires the benchmarks directory")


def find_unknown_keys(keys):
    """Return the `keys`, of the form "module::function[case]", whose benchmark function does not exist."""
    benchmark_names = {
        f"{path.stem}::{node.name}"
        for path in BENCHMARKS_DIRECTORY.glob("test_*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef)
    }
    return [key for key in keys if key.partition("[")[0] not in benchmark_names]


def test_find_unknown_keys_reports_missing_benchmark():
    assert find_unknown_keys(["test_lungs::test_missing[1]"]) == ["test_lungs::test_missing[1]"]


def test_saved_keys_name_existing_benchmarks():
    saved = json.loads((BENCHMARKS_DIRECTORY / "saved.json").read_text("utf-8"))
    keys = [key for results in (*saved["timings"].values(), saved["measurements"]) for key in results]
    assert keys
    assert find_unknown_keys(keys) == []


def test_documented_keys_name_existing_benchmarks():
    keys = re.findall(r"test_\w+::test_\w+", (BENCHMARKS_DIRECTORY / "saved_results.py").read_text("utf-8"))
    assert keys
    assert find_unknown_keys(keys) == []
