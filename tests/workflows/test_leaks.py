"""Outputs never overwrite inputs or contain patient IDs, and models are never scored on their training set."""

import hashlib
import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from repository_paths import FORMATS_DIRECTORY

import fastcxr
from fastcxr.exceptions import InputError

FAST_OPTIONS = ("--recipe", "hog-dcv", "--set", "size=96")
RECIPE = fastcxr.make_recipe("hog-dcv", size=96)


@pytest.fixture
def records(study, tmp_path):
    """A copy of `study` whose patient IDs are record numbers, which also occur in the file names."""
    rows = pd.read_csv(study)
    rows["patient"] = (7_654_300 + pd.factorize(rows.patient)[0]).astype(str)
    rows["path"] = [f"{patient}_{row}.png" for row, patient in enumerate(rows.patient)]
    for old, new in zip(fastcxr.load_dataset(study).paths, rows.path, strict=True):
        shutil.copy(old, tmp_path / new)
    rows.assign(split=["train", "test"] * (len(rows) // 2) + ["test"] * (len(rows) % 2)).to_csv(
        tmp_path / "m.csv", index=False
    )
    return tmp_path / "m.csv"


@pytest.mark.slow
def test_commands_reject_an_output_that_is_an_input(run, records, tmp_path):
    model, image = tmp_path / "model", tmp_path / "7654300_0.png"
    run("train", records, *FAST_OPTIONS, "--updatable", "-o", model)
    (tmp_path / "link").symlink_to(records)
    key = Path(os.environ["FASTCXR_KEY"])
    before = {path: path.read_bytes() for path in (records, model, image, key)}
    for command in [
        ("evaluate", records, "--json", key),
        ("train", records, "-o", key),
        ("train", records, "-o", records),
        ("train", records, "--update", model, "--forget", "-o", model),
        ("predict", model, records, "-o", tmp_path / "link"),
        ("predict", model, records, "-o", model),
        ("predict", model, records, "-o", tmp_path / "p.csv", "--explain", tmp_path),
        ("score", model, records, "--json", model),
        ("evaluate", records, "--predictions", records),
        ("evaluate", image, "--test", records, "--report", records),
        ("compare", records, "--json", image),
        ("audit", records, "--report", records),
        ("monitor", records, "--positive", "clear", "--plot", image),
        ("reproduce", "gil2020", records, "--json", records),
    ]:
        assert "the input" in run(*command, "--overwrite", status=2).stderr
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.slow
def test_save_model_stores_no_recoverable_patient_id(records, tmp_path, monkeypatch):
    tags = []
    for user in ("one", "another"):
        monkeypatch.setenv("FASTCXR_KEY", str(tmp_path / user))
        model = fastcxr.train(fastcxr.load_dataset(records, where="patient != 7654301"), RECIPE, updatable=True)
        fastcxr.save_model(model, tmp_path / "model")
        with zipfile.ZipFile(tmp_path / "model") as archive:
            content = b"".join(map(archive.read, archive.namelist()))
        for secret in (b"76543", hashlib.sha256(b"7654300").hexdigest()[:16].encode(), (tmp_path / user).read_bytes()):
            assert secret not in content
        tags.append(set(model.training_["patient_tags"]))
    assert len(tags[0]) == 39
    assert not tags[0] & tags[1]


@pytest.mark.slow
@pytest.mark.parametrize(("training_format", "test_format"), [("{}", "{}.0"), ("00{}", "{}"), ("{}.0", "0{}")])
def test_evaluate_and_score_match_patient_ids_across_number_formats(
    run, records, tmp_path, training_format, test_format
):
    rows = pd.read_csv(records)
    for split, id_format in [("train", training_format), ("test", test_format)]:
        subset = rows[rows.split == split]
        subset.assign(patient=subset.patient.map(id_format.format)).to_csv(tmp_path / f"{split}.csv", index=False)
    train, test, model = tmp_path / "train.csv", tmp_path / "test.csv", tmp_path / "model"
    assert "shares a patient ID" in run("evaluate", train, "--test", test, *FAST_OPTIONS, status=2).stderr
    run("train", train, *FAST_OPTIONS, "-o", model)
    assert "--distinct-patients" in run("score", model, test, status=2).stderr


def test_save_model_drops_unkeyed_hashes_of_a_format_1_model(tmp_path):
    old = FORMATS_DIRECTORY / "v1-films" / "v1-updatable.model"
    fastcxr.save_model(fastcxr.load_model(old), tmp_path / "model")
    digest = hashlib.sha256(b"p3").hexdigest()[:16].encode()
    assert (digest in old.read_bytes(), digest in (tmp_path / "model").read_bytes()) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ("audit",),
        ("evaluate", *FAST_OPTIONS, "--by", "patient", "--test-where", "patient>7654320 & (patient != 7654399)"),
    ],
)
def test_report_contains_no_patient_id(run, records, tmp_path, command):
    filters = ("--where", "label != x and Patient not in ('7654301', 7654302)", "--where", "patient < 7654330")
    run(command[0], records, *command[1:], *filters, "--where", "label != x", "--report", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "76543" not in page
    assert "label != x" in page


@pytest.mark.slow
def test_commands_detect_reencoded_training_images(run, study, tmp_path):
    rows = pd.read_csv(study)
    for row, path in enumerate(fastcxr.load_dataset(study).paths):
        Image.open(path).resize((170, 170)).save(tmp_path / f"{row}.jpg", quality=70)
    reencoded, model = tmp_path / "again.csv", tmp_path / "model"
    rows.assign(path=[f"{row}.jpg" for row in rows.index], patient=rows.patient + "x").to_csv(reencoded, index=False)
    run("train", study, *FAST_OPTIONS, "-o", model)
    run("extract", reencoded, "--model", model, "-o", tmp_path / "store")
    for command in [("evaluate", tmp_path / "store"), ("score", model, reencoded, "--distinct-patients")]:
        assert f"or duplicates of them, of {len(rows)} rows" in run(*command, status=2).stderr
    assert f"trained on {len(rows)} images" in run("predict", model, reencoded, "-o", tmp_path / "p.csv").stderr


def test_score_detects_training_patients_only_with_the_key(study, tmp_path, monkeypatch):
    dataset = fastcxr.load_dataset(study)
    model = fastcxr.train(dataset.take(range(30)), RECIPE)
    new_images = dataset.rows.assign(path=dataset.paths)[40:].assign(
        patient=dataset.role("patient")[: len(dataset) - 40]
    )
    with pytest.raises(InputError, match=r"the patients of.*distinct_patients=True"):
        fastcxr.score(model, new_images)
    assert "ruled out" not in fastcxr.score(model, new_images, distinct_patients=True, baselines=False).verdict[1]
    monkeypatch.setenv("FASTCXR_KEY", str(tmp_path / "another"))
    severity, message = fastcxr.score(model, new_images).verdict
    assert severity != "ok"
    assert "Shared patients cannot be ruled out" in message


@pytest.mark.slow
def test_evaluate_omits_identifiers_of_excluded_rows(run, records, tmp_path):
    rows = pd.read_csv(records, dtype=str)
    rows["ward_code"] = "W-" + rows.patient.str[::-1]
    rows["film"] = [f"F-{row}-x" for row in rows.index]
    rows.loc[rows.patient == "7654305", "label"] = ""
    rows.to_csv(records, index=False)
    for name in rows.path[rows.patient == "7654303"]:
        (tmp_path / name).unlink()
    filters = ["path not contains 7654301", "ward_code != W-2034567", "film not in (F-20-x, F-21-x)", "split != x"]
    options = [*(f"--where={text}" for text in filters), "--test-where", "path contains 765432", "--skip-missing"]
    outputs = ("--json", tmp_path / "r.json", "--report", tmp_path / "r.html", "--no-images")
    run("evaluate", records, *FAST_OPTIONS, *options, "--map-label==", "--no-baselines", *outputs)
    written = json.loads(outputs[1].read_text())
    del written["rows"]  # like --predictions, these are identified by path
    for text in (json.dumps(written), outputs[3].read_text()):
        assert [secret for secret in ("76543", "34567", "F-20-x") if secret in text] == []
        assert "split != x" in text
        assert "without a file" in text


def test_commands_reject_the_patient_column_as_covariate_or_site(run, records, tmp_path):
    for command in [
        ("train", "--harmonise", "patient", "-o", tmp_path / "model"),
        ("evaluate", "--clinical", "split,Patient"),
        ("audit", "--harmonise", "patient"),
    ]:
        assert "contains patient IDs" in run(command[0], records, *command[1:], status=2).stderr


@pytest.mark.slow
def test_report_warns_once_about_missing_images(run, records, tmp_path):
    run("extract", records, *FAST_OPTIONS, "-o", tmp_path / "store")
    for image_path in tmp_path.glob("*.png"):
        image_path.unlink()
    result = run("evaluate", tmp_path / "store", "--folds", 3, "--report", tmp_path / "page.html")
    assert result.stderr.count("Cannot draw") == 1


def test_evaluate_assigns_a_near_duplicate_cluster_to_one_fold(study, tmp_path):
    rows = pd.read_csv(study).assign(path=lambda rows: str(study.parent) + "/" + rows.path)
    for quality in range(70, 90):
        Image.fromarray(fastcxr.draw_phantom(500)).save(path := str(tmp_path / f"{quality}.jpg"), quality=quality)
        rows.loc[len(rows)] = path, "opacity", f"other-{quality}", "synthetic"
    result = fastcxr.evaluate(rows, fastcxr.make_recipe("hog-dcv", cell_size=64), folds=3, baselines=False)
    assert len(set(result.folds[-20:])) == 1


def test_report_contains_no_patient_id_with_distinct_patients(run, tmp_path):
    for site, n in enumerate((12, 8)):
        rows = [
            (f"MRN77{p:02}_ACC{site}5{p:02}.png", "ab"[p % 2], f"MRN77{p:02}", f"ACC{site}5{p:02}") for p in range(n)
        ]
        for index, (name, *_) in enumerate([*rows, (f"MRN77{site}99.png",)]):
            Image.fromarray(fastcxr.draw_phantom(50 * site + index, size=96)).save(tmp_path / name)
        pd.DataFrame(rows, columns=["path", "label", "patient", "accession"]).to_csv(
            tmp_path / f"{site}.csv", index=False
        )
    options = ["--distinct-patients", "--no-images", "--no-baselines", "--report", tmp_path / "r.html", *FAST_OPTIONS]
    run("evaluate", tmp_path / "0.csv", "--recipe", "hog-dcv", "--test", tmp_path / "1.csv", *options)
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "test line " in page
    assert not re.search(r"MRN77\d\d|ACC\d5\d\d", re.sub('base64,[^"]*', "", page))
