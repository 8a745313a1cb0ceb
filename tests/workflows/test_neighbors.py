"""`find_neighbors` and its command: every type of query, the exclusions, the table and the contact sheet."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from dicom_files import make_radiograph, save_dicom
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from repository_paths import REPOSITORY_ROOT
from scipy.spatial.distance import cdist

import fastcxr
from fastcxr.exceptions import ImageError, InputError, ParameterError, StoreError
from fastcxr.workflows.neighbors import search

PATIENTS = np.arange(18) // 3
FAILED_ROW = 4


def draw_image(row):
    return fastcxr.draw_phantom(row // 3, row % 3, size=96)


def make_features():
    return fastcxr.HOG(cell_size=16, size=64, bins=5)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Three images of each of six patients, one of them corrupt, with manifest.csv and store.zarr."""
    directory = tmp_path_factory.mktemp("neighbors")
    (directory / "images").mkdir()
    names = [f"images/scan{row}.png" for row in range(len(PATIENTS))]
    for row, name in enumerate(names):
        Image.fromarray(draw_image(row)).save(directory / name)
    (directory / names[FAILED_ROW]).write_bytes(b"corrupt")
    table = pd.DataFrame({"path": names, "label": ["=clear", "<b>"] * 9, "patient": [f"{p:03}" for p in PATIENTS]})
    table.assign(split=np.where(PATIENTS < 4, "train", "test")).to_csv(directory / "manifest.csv", index=False)
    fastcxr.extract(directory / "manifest.csv", directory / "store.zarr", make_features(), n_jobs=1)
    return directory


@pytest.fixture(scope="module")
def store(directory):
    return directory / "store.zarr"


@pytest.fixture(scope="module")
def distances(store):
    """All distances between the rows of the store. Those of the failed row are infinite."""
    features = fastcxr.open_features(store).features[:]
    return np.nan_to_num(cdist(features, features), nan=np.inf)


def rank_rows(distances, is_excluded, k=3):
    distances = np.where(is_excluded, np.inf, distances)
    order = np.argsort(distances, axis=-1, kind="stable")[..., :k]
    return np.where(np.isinf(np.take_along_axis(distances, order, -1)), -1, order)


def rank_other_patients(distances, rows):
    return rank_rows(distances[rows], PATIENTS[rows, None] == PATIENTS)


def test_find_neighbors_searches_every_row_in_batches(store, distances, monkeypatch):
    monkeypatch.setattr(search, "_MAX_BATCH_ROWS", 5)
    result = fastcxr.find_neighbors(store, k=3, keep="patient")
    assert_array_equal(result.indices, rank_other_patients(distances, np.arange(18)))
    assert_allclose(result.distances[0], distances[0, result.indices[0]])
    assert list(result.failures) == [FAILED_ROW]
    assert len(result.table) == 17 * 3
    assert (result.table["query_patient"] != result.table["neighbor_patient"]).all()


def test_find_neighbors_same_patient_excludes_only_the_query(store, distances):
    result = fastcxr.find_neighbors(fastcxr.open_features(store), k=10**9, same_patient=True)
    assert_array_equal(result.indices, rank_rows(distances, np.eye(18, dtype=bool), 17))


@pytest.mark.slow
def test_find_neighbors_excludes_the_patient_for_every_type_of_query(directory, store, distances, tmp_path):
    rows, paths = [0, 7], [directory / "images/scan0.png", directory / "images/scan7.png"]
    (tmp_path / "copies").mkdir()
    copies = [shutil.copy(path, tmp_path / "copies") for path in paths]
    table = pd.DataFrame({"path": copies, "patient": [0, 2]})  # a spreadsheet has removed the leading zeros
    for name, features in [("same", make_features()), ("other", "lbp")]:
        fastcxr.extract(table, tmp_path / name, features, n_jobs=1)
    queries = [paths, ["scan0.png", "images/scan7.png"], tmp_path / "copies", table, [draw_image(row) for row in rows]]
    for query in [*queries, tmp_path / "same", tmp_path / "other"]:
        assert_array_equal(fastcxr.find_neighbors(store, query, k=3).indices, rank_other_patients(distances, rows))


def test_find_neighbors_reports_a_copy_under_another_patient(directory, store, tmp_path):
    copy = shutil.copy(directory / "images/scan7.png", tmp_path)
    for patient, options in [("099", {}), ("002", {"distinct_patients": True}), ("002", {"same_patient": True})]:
        result = fastcxr.find_neighbors(store, pd.DataFrame({"path": [copy], "patient": [patient]}), k=1, **options)
        assert (result.indices.item(), result.distances.item()) == (7, 0)


def test_find_neighbors_knows_the_patient_of_a_filtered_row(directory, store, distances):
    references = fastcxr.load_dataset(store, where="label == '=clear'")
    result = fastcxr.find_neighbors(references, directory / "images/scan7.png", k=3)
    assert_array_equal(result.indices[0], rank_rows(distances[7], (PATIENTS == 2) | (np.arange(18) % 2 == 1)))


@pytest.mark.slow
def test_find_neighbors_reads_a_changed_file_and_tolerates_a_missing_one(tmp_path):
    paths = [tmp_path / f"{row}.png" for row in range(3)]
    for row, path in enumerate(paths):
        Image.fromarray(draw_image(3 * row)).save(path)
    fastcxr.extract(paths, tmp_path / "store", make_features(), n_jobs=1)
    shutil.move(paths[2], paths[0])
    result = fastcxr.find_neighbors(tmp_path / "store", [paths[0], paths[2]], k=1)
    assert (result.indices[0, 0], result.distances[0, 0], result.failures) == (2, 0, {})
    fastcxr.write_report(result, tmp_path / "sheet.html")
    assert (tmp_path / "sheet.html").read_text("utf-8").count("<img") == 4


@pytest.mark.slow
def test_find_neighbors_compares_real_ids_instead_of_pseudonyms(tmp_path):
    for name, row in [("stored/a", 0), ("stored/b", 3), ("stored/c", 6), ("new/a", 4)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save_dicom(make_radiograph(draw_image(row), 8, PatientID=f"MRN{row // 3}"), tmp_path / f"{name}.dcm")
    fastcxr.extract(tmp_path / "stored", tmp_path / "store", make_features(), n_jobs=1)
    result = fastcxr.find_neighbors(tmp_path / "store", tmp_path / "new", keep="all")
    assert sorted(result.table["neighbor"]) == ["a.dcm", "c.dcm"]
    assert "MRN" not in result.table.to_csv()


@pytest.mark.slow
def test_find_neighbors_standardizes_mixed_units(directory, tmp_path):
    union = fastcxr.Features([("a", make_features()), ("b", fastcxr.LBP(grid=1)), ("c", fastcxr.HOG(32, size=64))])
    store = fastcxr.extract(directory / "manifest.csv", tmp_path / "store", union, n_jobs=1).store
    features = np.delete(store.features[:], FAILED_ROW, axis=0).astype(np.float64)
    scaled = (features - features.mean(axis=0)) / np.where(features.std(axis=0), features.std(axis=0), 1)
    for metric, standardize, values in [
        ("euclidean", None, scaled),
        ("cosine", None, scaled),
        ("cosine", False, features),
    ]:
        result = fastcxr.find_neighbors(store, [draw_image(0)], k=3, metric=metric, standardize=standardize)
        assert_allclose(result.distances[0], np.sort(cdist(values[:1], values[3:], metric)[0])[:3])


@pytest.mark.parametrize("name", ["v1.zarr", "v1-films/v1-from-model.zarr", "v2-films/store.zarr"])
def test_find_neighbors_searches_released_stores_with_new_images(name):
    path = REPOSITORY_ROOT / "tests/formats" / name
    result = fastcxr.find_neighbors(path, [fastcxr.draw_phantom(0)], k=2)
    assert np.isfinite(result.distances).all()


def test_find_neighbors_rejects_invalid_input(directory, store):
    for error_type, arguments, options in [
        (StoreError, [directory / "manifest.csv"], {}),
        (InputError, [fastcxr.load_dataset(directory / "manifest.csv")], {}),
        (ParameterError, [np.eye(3)], {}),
        (ParameterError, [store], {"k": 0}),
        (ParameterError, [store], {"metric": "manhattan"}),
        (ParameterError, [store], {"keep": "absent"}),
        (InputError, [store, []], {}),
        (FileNotFoundError, [store, "absent.png"], {}),
        (ImageError, [store, directory / f"images/scan{FAILED_ROW}.png"], {}),
    ]:
        with pytest.raises(error_type):
            fastcxr.find_neighbors(*arguments, **options)


def test_neighbors_command_writes_table_and_sheet(store, distances, run, tmp_path):
    output, report = tmp_path / "out.csv", tmp_path / "sheet.html"
    filters = ["--where", "split == train", "--query-where", "split == test"]
    run("neighbors", store, "-o", output, "-k", 3, "--report", report, "--sheet", 2, *filters)
    table, page = pd.read_csv(output), report.read_text("utf-8")
    expected = rank_rows(distances[12:], PATIENTS >= 4)
    assert list(table["neighbor"]) == [f"images/scan{row}.png" for row in expected.ravel()]
    assert set(table["query_label"]) == {"'=clear", "<b>"}
    assert page.count("<img") == 2 * 4
    assert "<b>" not in page
    assert ".png" not in page


def test_neighbors_command_exit_status(directory, store, run, tmp_path):
    image = directory / "images/scan0.png"
    run("neighbors", store, "-o", tmp_path / "out.csv", status=1)
    run("neighbors", store, image, "-o", tmp_path / "out.csv", status=2)
    for output in (directory / "images/scan1.png", store / "out.csv"):
        run("neighbors", store, image, "-o", output, "--overwrite", status=2)


@pytest.mark.slow
def test_neighbors_command_imports_no_heavy_library_for_stored_queries(store, tmp_path):
    arguments = ["neighbors", str(store), "scan0.png", "-o", str(tmp_path / "out.csv")]
    program = (
        f"import sys; from fastcxr.cli import main; main({arguments!r}, standalone_mode=False); "
        "assert not {'sklearn', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_knn_is_exact_with_a_large_offset():
    rng = np.random.default_rng(0)
    X, y = (1e9 + rng.standard_normal((80, 20))), rng.integers(0, 3, 60)
    expected = np.eye(3)[y][np.argsort(cdist(X[60:], X[:60]))[:, :5]].mean(axis=1)
    assert_array_equal(fastcxr.KNN(5).fit(X[:60], y).predict_proba(X[60:]), expected)


def test_knn_gives_ties_to_earlier_samples():
    assert fastcxr.KNN(2).fit(np.ones((40, 3)), [1, 1] + [0] * 38).predict(np.zeros((1, 3))).tolist() == [1]
