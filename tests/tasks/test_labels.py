"""Encoding of labels as classes, and rejection of ambiguous labels that would count as negative."""

import json

import pandas as pd
import pytest

import fastcxr
from fastcxr.datasets.labels import is_similar_label, is_unknown_label
from fastcxr.tasks.selection import create_task

SMALL_IMAGE_OPTIONS = ("--recipe", "hog-dcv", "--set", "size=64")


@pytest.fixture
def write_manifest(study, tmp_path):
    """Return a function that writes a manifest of the study's images from index `start`, one patient per image."""

    def write_rows(labels, start=0, name="m.csv"):
        paths = fastcxr.load_dataset(study).paths[start : start + len(labels)]
        rows = {"path": paths, "label": labels, "patient": range(start, start + len(labels))}
        pd.DataFrame(rows).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write_rows


@pytest.mark.parametrize(
    ("label", "positive"),
    [
        *((label, "covid") for label in ("COVID-19", "covid 19", "Covid+", "SARS-CoV-2", "covd", "covid pneumonia")),
        ("covid", "COVID-19"),
        ("Efusion", "Effusion"),
        ("Pleural effusion", "Effusion"),
        ("Pleural thickening", "Pleural_Thickening"),
        ("opacities", "opacity"),
        ("bronchopneumonia", "pneumonia"),
        ("Left hydropneumothorax", "Pneumothorax"),
        ("Yes", "Y"),
        ("true", "1"),
    ],
)
def test_is_similar_label_matches_variants(label, positive):
    assert is_similar_label(label, positive)


@pytest.mark.parametrize(
    ("label", "positive"),
    [
        *((label, "covid") for label in ("non-covid", "noncovid", "No COVID", "covid negative", "normal", "SARS")),
        ("normal", "abnormal"),
        ("abnormal", "normal"),
        ("covidfree", "covid"),
        ("No Finding", "Nodule"),
        ("Pneumothorax", "Pneumonia"),
        ("viral pneumonia", "bacterial pneumonia"),
        ("atypical", "typical"),
        ("grade 2", "grade 1"),
        ("stage II", "stage I"),
        ("10", "1"),
        ("0", "1"),
        ("N", "Y"),
    ],
)
def test_is_similar_label_distinguishes_different_labels(label, positive):
    assert not is_similar_label(label, positive)
    assert not is_unknown_label(label)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ambiguous_label", ["COVID-19", "unknown", "Pending", "-1", "-1.0", "?", "N/A", "not reported", "Awaiting result"]
)
def test_train_rejects_ambiguous_label_unless_mapped(run, write_manifest, ambiguous_label, tmp_path):
    command = (
        "train",
        write_manifest(["covid", "normal", ambiguous_label] * 4),
        "--positive",
        "covid",
        *SMALL_IMAGE_OPTIONS,
        "-o",
        tmp_path / "m",
    )
    assert f"{ambiguous_label!r} (4 rows)" in run(*command, status=2).stderr
    for mapped_label, classes in [
        ("covid", f"covid 8 (covid 4, {ambiguous_label} 4), normal 4."),
        ("", "covid 4, normal 4."),
        (ambiguous_label, f"covid 4, other 8 (normal 4, {ambiguous_label} 4)."),
    ]:
        assert (
            f"Classes: {classes}"
            in run(*command, f"--map-label={ambiguous_label}={mapped_label}", "--overwrite").stderr
        )


def test_encode_handles_empty_numeric_and_multiple_positive_labels(write_manifest):
    def encode_labels(labels, *task_arguments):
        encoder, classes = create_task(*task_arguments).encoder.encode(fastcxr.load_dataset(write_manifest(labels)))
        return [encoder.names[index] if index >= 0 else None for index in classes]

    assert encode_labels(["1.0", "", "-1.0", "0.0", "1"], 1, {"": 0, -1: None}) == ["1.0", "0.0", None, "0.0", "1.0"]
    assert encode_labels(["1", "-1"], "1") == ["1", "-1"]
    assert encode_labels(["A|C", "b", "C", "D"], ["a", "B"]) == ["A+b", "A+b", "other", "other"]
    assert encode_labels(["a", "None", "NA"], None) == ["a", "None", "NA"]
    with pytest.raises(fastcxr.InputError, match=r"line 3.*`map_labels=\{'': ''\}"):
        encode_labels(["a", "", "b"], "a")
    with pytest.raises(fastcxr.InputError, match=r"'c'.*a, b"):
        encode_labels(["a", "b"], ["a", "c"])


@pytest.mark.slow
def test_commands_reject_unseen_label_unless_mapped(run, write_manifest, tmp_path):
    first, model = write_manifest(["covid", "normal", "flu"] * 4), tmp_path / "model"
    later = write_manifest(["covid", "normal", "ncov"] * 3, start=20, name="later.csv")
    run("train", first, "--positive", "covid", *SMALL_IMAGE_OPTIONS, "--updatable", "-o", model)
    for command in [
        ("evaluate", first, "--test", later, "--positive", "covid", *SMALL_IMAGE_OPTIONS, "--json"),
        ("score", model, later, "--json"),
        ("train", later, "--update", model, "-o"),
    ]:
        assert "'ncov' (3 rows)" in run(*command, tmp_path / "out", status=2).stderr
        run(*command, tmp_path / command[0], "--map-label", "ncov=covid")
    for command in ("evaluate", "score"):
        assert json.loads((tmp_path / command).read_text())["per_class"]["covid"]["images"] == 6
    assert fastcxr.load_model(tmp_path / "train").training_["labels"]["covid"] == {"covid": 7, "ncov": 3}


def test_update_keeps_label_map_and_rejects_misspelled_class(write_manifest):
    recipe = fastcxr.make_recipe("hog-dcv", size=64)
    model = fastcxr.train(write_manifest(["covid", "normal", "?"] * 4), recipe, map_labels={"?": None}, updatable=True)
    assert fastcxr.update(model, write_manifest(["covid", "?", "flu", "flu"], 20)).training_["images"] == 11
    with pytest.raises(fastcxr.InputError, match="'COVID-19': 'CLASS'"):
        fastcxr.update(model, write_manifest(["COVID-19"] * 3, 20))
    with pytest.raises(fastcxr.InputError, match="'flu': 'CLASS'"):
        fastcxr.score(model, write_manifest(["covid", "flu"], 20))


@pytest.mark.parametrize(
    ("labels", "warns"), [(["a", "b", "Unknown"], True), (["a", "b"], False), (["1", "-1"], False)]
)
def test_encode_warns_about_missing_value_class(write_manifest, caplog, labels, warns):
    create_task(None).encoder.encode(fastcxr.load_dataset(write_manifest(labels)))
    assert any(record.levelname == "WARNING" and "map_labels" in record.message for record in caplog.records) == warns


def test_evaluate_accepts_negative_label_only_in_test_rows(run, write_manifest):
    manifest = write_manifest(["covid", "normal"] * 8 + ["Hernia"])
    run(
        "evaluate",
        manifest,
        "--positive",
        "covid",
        "--test-where",
        "patient > 11",
        *SMALL_IMAGE_OPTIONS,
        "--no-baselines",
    )
