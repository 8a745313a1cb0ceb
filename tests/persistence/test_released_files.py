"""Models and stores written by released versions load, and reproduce the values of those versions.

The files in formats/v1-films were written by version 0.1.0, from the phantoms in films.npy. Those in formats/v2-films
were written by version 0.2.0, from the same phantoms.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose
from PIL import Image
from repository_paths import FORMATS_DIRECTORY

import fastcxr
from fastcxr.exceptions import InputError

pytestmark = [pytest.mark.native, pytest.mark.compatibility]

FORMAT_1_DIRECTORY = FORMATS_DIRECTORY / "v1-films"
EXPECTED = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("v2-films")
X, Y = np.load(FORMAT_1_DIRECTORY / "features.npy"), np.arange(20) % 2
TABLE = pd.read_csv(FORMAT_1_DIRECTORY / "films.csv", dtype=str)


@pytest.fixture(autouse=True)
def prepare_working_directory(tmp_path, monkeypatch):
    """Change to a copy of the format 1 files, write the images there, and update the paths in the stores."""
    directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "released")
    monkeypatch.chdir(directory)
    for name, pixels in zip(TABLE.path, np.load("films.npy"), strict=True):
        Image.fromarray(pixels).save(name)
    for store in directory.glob("*.zarr"):
        zarr.open_array(store / "files", mode="r+")[:] = np.array([str(directory / n) for n in TABLE.path], dtype="T")


def assert_predictions_match(model, expected):
    table = fastcxr.predict(model, "films.csv")
    assert_allclose(table.p_opacity, expected["p"], atol=2e-4)
    assert table.prediction.tolist() == expected["prediction"]


@pytest.mark.parametrize(
    "name", ["clinical-combat", "texture", "updatable", "words", pytest.param("cnn", marks=pytest.mark.deep)]
)
def test_load_model_reproduces_format_1_predictions(name):
    assert_predictions_match(model := fastcxr.load_model(f"v1-{name}.model"), EXPECTED[name])
    fastcxr.save_model(model, "resaved.model")
    assert_predictions_match(fastcxr.load_model("resaved.model"), EXPECTED[name])


METHOD_CALLS = {
    "codebook": lambda model: model.predict(X),
    "gru": lambda model: model.predict_proba(X),
    "signature": lambda model: model.predict_proba(X),
    "dcv-state": lambda model: model.partial_fit(X[14:], Y[14:]).transform(X),
    "svm": lambda model: model.decision_function(X),
    "clinical": lambda model: model.transform(TABLE),
    "combat": lambda model: model.transform(X[:3], TABLE.site[:3]),
}


@pytest.mark.parametrize("name", METHOD_CALLS)
def test_load_model_reproduces_format_1_estimator_output(name):
    assert_allclose(METHOD_CALLS[name](fastcxr.load_model(f"v1-{name}.model")), EXPECTED[name], atol=1e-5)


def test_update_extends_format_1_model():
    new_rows = fastcxr.load_dataset("films.csv").take(range(14, 20))
    released_model = fastcxr.load_model("v1-updatable.model")
    recipe = fastcxr.make_recipe("hog-dcv", size=32, class_weight=None)
    retrained_table = fastcxr.predict(fastcxr.train("films.csv", recipe, positive="opacity"), "films.csv")
    assert_predictions_match(
        fastcxr.update(released_model, new_rows),
        {"p": retrained_table.p_opacity, "prediction": retrained_table.prediction.tolist()},
    )
    Path("returning.csv").write_text("path,label,patient\n19.png,clear,P3")
    with pytest.raises(InputError, match="patient"):
        fastcxr.score(released_model, "returning.csv")


def test_predict_warns_about_constant_format_1_model(caplog):
    fastcxr.predict(fastcxr.load_model("v1-updatable.model"), "films.csv")
    assert "no clear signal" in caplog.text


def test_open_features_reads_format_1_store_extracted_with_model():
    assert_allclose(fastcxr.open_features("v1-from-model.zarr").features, EXPECTED["from-model"], atol=1e-6)
    with pytest.raises(InputError, match="optimistically biased"):
        fastcxr.evaluate("v1-from-model.zarr", folds=3)


def test_extract_resumes_format_1_store():
    statuses = fastcxr.open_features("v1-unfinished.zarr", allow_incomplete=True).rows.status
    assert statuses.tolist() == ["ok"] * 8 + ["pending"] * 8 + ["ok"] * 4
    assert fastcxr.extract("films.csv", "v1-unfinished.zarr", "hog,lbp", size=32, grid=1).extracted == 8
    assert_allclose(fastcxr.open_features("v1-unfinished.zarr").features, EXPECTED["finished"], atol=1e-5)


@pytest.mark.parametrize("name", ["aligned", "dcv", "findings", "score"])
def test_load_model_reproduces_format_2_predictions(name):
    table = fastcxr.predict(fastcxr.load_model(FORMAT_2_DIRECTORY / f"{name}.model"), "films.csv", answer_unsure=True)
    expected = pd.read_csv(FORMAT_2_DIRECTORY / f"{name}.csv")
    assert_allclose(table[expected.columns], expected, atol=0.02 if name == "aligned" else 1e-3)


def test_open_features_reads_format_2_store():
    store = fastcxr.open_features(FORMAT_2_DIRECTORY / "store.zarr")
    assert (store.rows.status.tolist(), store.rows.label.tolist()) == (["ok"] * 20, TABLE.label.tolist())
    assert_allclose(store.features, EXPECTED["finished"], atol=1e-5)


@pytest.mark.slow
def test_score_and_write_report_accept_format_1_model(study):
    result = fastcxr.score(fastcxr.load_model("v1-texture.model"), study, distinct_patients=True, baselines=False)
    fastcxr.write_report(result, "report.html", images=False)
    assert "Cohort" in Path("report.html").read_text("utf-8")
