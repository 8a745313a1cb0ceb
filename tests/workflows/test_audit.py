import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from release_cases import mark_release
from sample_data import COVID_AND_NORMAL, load_real_dataset, load_xray

import fastcxr
from fastcxr.datasets.duplicates import find_near_duplicates
from fastcxr.features.perceptual_hash import PERCEPTUAL_HASH_LENGTH
from fastcxr.workflows.evaluation import baselines


def index_by_check(result):
    return {check_result["check"]: check_result for check_result in result.findings}


def write_random_labels(dataset, path, seed):
    rows = dataset.rows.assign(path=dataset.paths)
    patients = pd.factorize(rows.patient)[0]
    rows.assign(label=np.random.default_rng(seed).permutation(patients.max() + 1)[patients] % 2).to_csv(
        path, index=False
    )
    return path


@pytest.mark.slow
def test_audit_flags_a_confounded_dataset(run, confounded, tmp_path):
    output = run("audit", confounded, "--json", tmp_path / "a.json").stdout
    checks = {
        check_result["check"]: check_result
        for check_result in json.loads((tmp_path / "a.json").read_text())["findings"]
    }
    assert [checks[check]["severity"] for check in ("source", "source_classifier", "border", "metadata")] == [
        "serious"
    ] * 4
    assert [checks[check]["severity"] for check in ("duplicates", "patients", "permutation")] == ["ok", "skipped", "ok"]
    assert checks["source"]["table"] == {"ill": {"north": 2, "south": 28}, "well": {"north": 28, "south": 2}}
    assert all(check_result["message"].endswith(".") for check_result in checks.values())
    assert [check for check in checks if checks[check]["figure"] is None] == ["patients"]
    assert "SERIOUS  border" in output


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *map(mark_release, (1, 2, 3))])
def test_audit_passes_random_labels(confounded, tmp_path, seed):
    result = fastcxr.audit(write_random_labels(fastcxr.load_dataset(confounded), tmp_path / "random.csv", seed))
    assert result.verdict[0] == "ok"
    assert index_by_check(result)["source_classifier"]["figure"] > 0.95


@pytest.mark.slow
def test_evaluate_reports_close_baselines(run, confounded, study):
    output = " ".join(
        run("evaluate", confounded, "--recipe", "hog-dcv", "--positive", "ill", "--folds", 5).stdout.split()
    )
    assert "SERIOUS: The AUC" in output
    assert "by the border alone (" in output
    assert "the file's size and format (" in output
    assert "border" not in fastcxr.evaluate(study, "hog-dcv", folds=5).close_baselines
    assert "not checked" in run("evaluate", confounded, "--recipe", "hog-dcv", "--no-baselines", "--folds", 3).stdout


@pytest.mark.slow
def test_baselines_sample_a_large_store_and_reread_its_images(confounded, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "fastcxr")
    fastcxr.extract(confounded, tmp_path / "store", size=64)
    monkeypatch.setattr(baselines, "MAX_BASELINE_IMAGES", 40)
    assert fastcxr.evaluate(tmp_path / "store", folds=3).baselines["border"]["value"] > 0.85
    assert index_by_check(fastcxr.audit(tmp_path / "store"))["border"]["severity"] == "serious"
    assert "random sample of 40 images" in caplog.text


@pytest.mark.slow
def test_audit_finds_duplicates_and_patients_across_splits(study, tmp_path, caplog):
    directory = shutil.copytree(study.parent, tmp_path / "study")
    rows = pd.read_csv(directory / "manifest.csv").assign(split="train")
    shutil.copy(directory / rows.path[0], directory / "same.png")
    cv2.imwrite(
        str(directory / "small.jpg"),
        cv2.resize(cv2.imread(str(directory / rows.path[5])), (150, 170), interpolation=cv2.INTER_AREA),
        [cv2.IMWRITE_JPEG_QUALITY, 70],
    )
    rows.loc[len(rows)] = ["same.png", rows.label[0], "other-1", "synthetic", "test"]
    rows.loc[len(rows)] = ["small.jpg", rows.label[5], "other-2", "synthetic", "train"]
    rows.loc[rows.index[rows.patient.duplicated()][-1], "split"] = "test"
    rows.to_csv(directory / "manifest.csv", index=False)
    checks = index_by_check(fastcxr.audit(directory / "manifest.csv"))
    assert (checks["duplicates"]["severity"], checks["duplicates"]["figure"]) == ("serious", 2)
    assert [
        (duplicate_set["paths"], duplicate_set["exact"], duplicate_set["across"])
        for duplicate_set in checks["duplicates"]["sets"]
    ] == [
        ([rows.path[0], "same.png"], True, ["patients", "splits"]),
        ([rows.path[5], "small.jpg"], False, ["patients"]),
    ]
    assert (checks["patients"]["severity"], checks["patients"]["figure"]) == ("serious", 1)
    groups = fastcxr.evaluate(directory / "manifest.csv", "hog-dcv", folds=3, baselines=False).study.groups
    assert groups[5] == groups[-1]
    assert "1 pair of near-duplicates" in caplog.text
    fastcxr.extract(directory / "manifest.csv", tmp_path / "store", size=64)
    assert (fastcxr.evaluate(tmp_path / "store", folds=3, baselines=False).study.groups == groups).all()


@pytest.mark.slow
def test_find_near_duplicates_matches_only_rescaled_and_recompressed_images(rng):
    originals, duplicates = [load_xray(index, 1024) for index in range(30)], []
    for image in originals:
        size = rng.integers(160, 1400, 2)
        scaled = cv2.resize(image, size, interpolation=cv2.INTER_AREA if size.max() < 1024 else cv2.INTER_LINEAR)
        duplicates.append(cv2.imdecode(cv2.imencode(".jpg", scaled, [cv2.IMWRITE_JPEG_QUALITY, 50])[1], 0))
    hashes = (
        fastcxr.Features([])
        .make_batch_extractor(compute_hashes=True)
        .extract_batch(originals + duplicates)
        .perceptual_hashes
    )
    assert find_near_duplicates(hashes, list(map(str, range(60))), np.arange(60)) == [
        (index, index + 30) for index in range(30)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [5000, mark_release(30_000)])
def test_find_near_duplicates_scales_to_many_hashes(rng, row_count):
    width = PERCEPTUAL_HASH_LENGTH // 2
    vectors = rng.standard_normal((row_count, width), dtype=np.float32) + rng.standard_normal(width, dtype=np.float32)
    vectors[-100:] = vectors[:100] + 0.22 * rng.standard_normal((100, width))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    pairs = find_near_duplicates(np.c_[vectors, 0 * vectors], list(map(str, range(row_count))), np.arange(row_count))
    assert pairs == [(index, row_count - 100 + index) for index in range(100)]


@pytest.mark.real_data
def test_audit_flags_shortcuts_in_public_datasets(tmp_path):
    dataset = load_real_dataset(COVID_AND_NORMAL)
    checks = index_by_check(fastcxr.audit(dataset, positive="covid"))
    assert (checks["border"]["figure"], checks["thumbnail"]["figure"]) == pytest.approx((0.931, 0.863), abs=0.035)
    assert (checks["border"]["severity"], checks["source"]["severity"], checks["duplicates"]["severity"]) == (
        "serious",
        "serious",
        "ok",
    )
    assert fastcxr.audit(write_random_labels(load_real_dataset(), tmp_path / "random.csv", 0)).verdict[0] == "ok"


def test_audit_marks_inapplicable_checks_as_skipped(confounded):
    result = fastcxr.audit(fastcxr.load_dataset(confounded, where="source == north", label_column="Sex"))
    skipped = {check_result["check"] for check_result in result.findings if check_result["severity"] == "skipped"}
    assert skipped == {
        check_result["check"] for check_result in result.findings if "Not checked" in check_result["message"]
    }
    assert skipped == {"patients", "source_classifier"}
    assert index_by_check(result)["source_classifier"]["message"] == "Not checked: all images have one source."
