"""Prediction in batches: bounded memory, one withholding rule, and the same inputs in every interface."""

import io
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.model_selection import cross_val_score

import fastcxr
from fastcxr.exceptions import InputError
from fastcxr.features import batch_extractor


@pytest.fixture(scope="module")
def model(study):
    return fastcxr.train(study, "aligned", positive="opacity")


@pytest.fixture(scope="module")
def images():
    """Three phantoms, and noise at index 1."""
    phantoms = [fastcxr.draw_phantom(900 + patient, size=200) for patient in range(3)]
    noise = np.random.default_rng(0).integers(0, 256, phantoms[0].shape).astype(phantoms[0].dtype)
    return [phantoms[0], noise, *phantoms[1:]]


def use_batch_size(monkeypatch, batch_size):
    for name in ("_MIN_BATCH_ROWS", "_MAX_BATCH_ROWS"):
        monkeypatch.setattr(batch_extractor, name, batch_size)
    monkeypatch.setattr(batch_extractor, "_BATCH_ROWS_PER_THREAD", 0)


def encode_png(image):
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "PNG")
    return stream.getvalue()


def test_predict_proba_withholds_what_predict_withholds(model, images, tmp_path):
    fastcxr.save_model(model, tmp_path / "model")
    table = fastcxr.predict(model, images)
    assert table["prediction"].eq("unsure").tolist() == [False, True, False, False]
    for estimator in (model, fastcxr.load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(estimator.predict_proba(images), table.filter(like="p_"))
        assert estimator.predict(images).tolist() == table["prediction"].tolist()
        assert np.isfinite(estimator.predict_proba(images, answer_unsure=True)).all()


@pytest.mark.slow
def test_predict_withholds_findings_and_scores(study, images):
    table = pd.read_csv(study).assign(path=fastcxr.load_dataset(study).paths)
    table["grade"] = table["label"].eq("opacity") * 2.0 + np.arange(len(table)) % 2
    findings = fastcxr.train(table, "aligned", findings="opacity")
    assert (findings.predict(images)[:, 0] == -1).tolist() == [False, True, False, False]
    assert np.isnan(findings.decision_function(images)[:, 0]).tolist() == [False, True, False, False]
    scores = fastcxr.train(table, "aligned", score_column="grade")
    np.testing.assert_array_equal(scores.predict(images), fastcxr.predict(scores, images)["prediction"])
    assert np.isnan(scores.predict(images)[1])


@pytest.mark.slow
def test_make_recipe_withholds_and_still_cross_validates(images):
    X = [fastcxr.draw_phantom(patient, 0, float(patient % 2), 200) for patient in range(15)] + [images[1]]
    y = np.arange(16) % 2
    assert np.isfinite(cross_val_score(fastcxr.make_recipe("aligned"), X, y, cv=2, scoring="roc_auc")).all()
    assert fastcxr.make_recipe("aligned").fit(X, y).predict(images)[1] == "unsure"


@pytest.mark.parametrize(
    "convert",
    [
        np.stack,
        iter,
        lambda images: list(map(Image.fromarray, images)),
        lambda images: list(map(encode_png, images)),
        lambda images: pd.DataFrame({"path": images, "age": 50}),
    ],
)
def test_predict_takes_images_in_memory(model, images, convert):
    table = fastcxr.predict(model, convert(images))
    assert table["path"].tolist() == [f"image {index}" for index in range(4)]
    np.testing.assert_array_equal(table.filter(like="p_"), model.predict_proba(convert(images)))


def test_predict_rejects_a_bare_image(model, images):
    for data in (images[0], encode_png(images[0]), 5, []):
        with pytest.raises(InputError):
            fastcxr.predict(model, data)


def test_predict_is_independent_of_batch_size(model, study, monkeypatch, tmp_path):
    paths = fastcxr.load_dataset(study).paths[:10]
    paths[7] = str(tmp_path / "missing.png")
    expected = fastcxr.predict(model, paths)
    use_batch_size(monkeypatch, 3)
    pd.testing.assert_frame_equal(fastcxr.predict(model, paths), expected, rtol=1e-5)
    assert expected["error"].ne("").tolist() == [index == 7 for index in range(10)]
    with pytest.raises(FileNotFoundError, match="image 7 "):
        model.predict_proba(paths)


@pytest.mark.slow
def test_predict_reads_a_store_in_batches(model, study, monkeypatch, tmp_path):
    fastcxr.extract(study, tmp_path / "store", "aligned")
    use_batch_size(monkeypatch, 7)
    stored, expected = (fastcxr.predict(model, data).filter(like="p_") for data in (tmp_path / "store", study))
    np.testing.assert_allclose(stored, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("predict", [fastcxr.predict, lambda model, images: model.predict_proba(images)])
def test_predict_peak_memory_grows_slowly(study, monkeypatch, rng, predict):
    model = fastcxr.train(study, "hog-dcv", positive="opacity")
    use_batch_size(monkeypatch, 20)
    images, peaks = list(rng.integers(0, 256, (400, 48, 48), np.uint8)), []
    for row_count in (100, 400):
        tracemalloc.start()
        predict(model, images[:row_count])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 300 < 2000
