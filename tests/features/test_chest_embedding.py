"""`ChestEmbedding` and the recipe chest. No test depends on the values of the weights."""

import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from repository_paths import FORMATS_DIRECTORY

import fastcxr
from fastcxr import ChestEmbedding, InputError, ParameterError, draw_phantom
from fastcxr.features.networks import packaged, sessions
from fastcxr.report.methods import MethodsBuilder

IMAGES = [draw_phantom(patient, opacity=patient % 2, size=200) for patient in range(3)]


@pytest.fixture(scope="module")
def expected():
    return ChestEmbedding(n_jobs=1).transform(IMAGES)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return fastcxr.write_phantom_study(tmp_path_factory.mktemp("chest"), patients=16, size=200)


@pytest.fixture(scope="module")
def store(manifest, tmp_path_factory):
    return fastcxr.extract(manifest, tmp_path_factory.mktemp("store") / "chest.zarr", recipe="chest", n_jobs=1).store


@pytest.fixture
def _without_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    packaged._read_cached_network.cache_clear()
    yield
    packaged._read_cached_network.cache_clear()


def assert_equal_up_to_rounding(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_transform_returns_distinct_named_rows(expected):
    assert (expected.shape, expected.dtype) == ((3, 384), np.float32)
    assert len(np.unique(expected, axis=0)) == 3
    assert len(set(ChestEmbedding().get_feature_names_out())) == 384


def test_transform_is_independent_of_batch_and_thread_count(expected):
    assert_array_equal(ChestEmbedding(n_jobs=3).transform(IMAGES[::-1] * 2), np.tile(expected[::-1], (2, 1)))
    assert_array_equal(ChestEmbedding().transform(IMAGES[1:2]), expected[1:2])


def test_transform_is_independent_of_bit_depth(expected):
    twelve_bit_image = IMAGES[0].astype(np.uint16) * 16
    assert_allclose(ChestEmbedding().transform([twelve_bit_image])[0], expected[0], atol=0.01 * expected.max())


def test_transform_returns_bounded_values_for_constant_images(expected):
    with_marker = np.zeros((200, 200), np.uint8)
    with_marker[:30, :30] = 255
    features = ChestEmbedding().transform([np.zeros((64, 64)), np.full((200, 200), 77, np.uint8), with_marker])
    assert np.abs(features).max() < 1000 * expected.max()


@pytest.mark.usefixtures("_without_onnxruntime")
def test_transform_runs_without_onnxruntime(expected, run):
    embedding = ChestEmbedding(n_jobs=2)
    features = embedding.transform(IMAGES)
    assert embedding.network.get_session() is None
    assert_equal_up_to_rounding(features, expected)
    assert_array_equal(ChestEmbedding(n_jobs=1).transform(IMAGES[2:]), features[2:])
    assert "chest-1, on NumPy" in run("info").stdout


def test_transform_on_gpu_matches_cpu(expected, cupy, monkeypatch):
    monkeypatch.setattr("fastcxr.features.chest.compute_batch_size", lambda _: 2)
    monkeypatch.delattr(packaged.PackagedNetwork, "compute_embedding")
    assert_equal_up_to_rounding(ChestEmbedding(device="cuda").transform(IMAGES), expected)


def test_compute_feature_map_averages_to_embedding(expected):
    embedding = ChestEmbedding()
    feature_map = embedding.compute_feature_map(embedding.prepare_image(IMAGES, 1, embedding.get_read_options()))
    assert feature_map.shape == (384, 14, 14)
    assert_equal_up_to_rounding(feature_map.mean(axis=(1, 2)), expected[1])


@pytest.mark.parametrize("view", [np.zeros((200, 200)), np.full((224, 224), np.nan)])
def test_compute_feature_map_rejects_invalid_view(view):
    with pytest.raises(InputError, match="prepared_view"):
        ChestEmbedding().compute_feature_map(view)


@pytest.mark.parametrize(
    "parameters",
    [{"weights": "chest-0"}, {"weights": ["chest-1"]}, {"size": 256}, {"size": None}, {"align": None}, {"device": "x"}],
    ids=str,
)
def test_fit_rejects_invalid_parameter(parameters):
    with pytest.raises(ParameterError, match=next(iter(parameters))):
        ChestEmbedding(**parameters).fit(IMAGES)


def test_pickle_omits_weights_and_session(expected):
    embedding = ChestEmbedding().fit(IMAGES)
    embedding.transform(IMAGES[:1])
    assert len(pickle.dumps(embedding)) < 1000
    assert_array_equal(pickle.loads(pickle.dumps(embedding)).transform(IMAGES[:1]), expected[:1])


@pytest.mark.forks
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(sys.platform == "win32", reason="requires fork")
def test_transform_runs_in_child_forked_while_load_lock_is_held(expected):
    assert_array_equal(ChestEmbedding().transform(IMAGES[:1]), expected[:1])  # the parent has a session
    is_locked, can_release = threading.Event(), threading.Event()

    def hold_load_lock():
        with sessions.get_load_lock():
            is_locked.set()
            can_release.wait(60)

    with ThreadPoolExecutor(1) as executor:
        executor.submit(hold_load_lock)
        assert is_locked.wait(60)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            can_release.set()
            assert_array_equal(pool.apply_async(ChestEmbedding(n_jobs=2).transform, (IMAGES,)).get(60), expected)


@pytest.mark.slow
def test_transform_imports_no_training_library_and_imports_onnxruntime_lazily():
    program = """
import sys, fastcxr
embedding = fastcxr.ChestEmbedding().fit([])
print("onnxruntime" in sys.modules)
embedding.transform([fastcxr.draw_phantom()])
print(*{"onnx", "torch", "timm", "sklearn"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False"]


def test_load_model_reads_released_file(expected):
    embedding = fastcxr.load_model(FORMATS_DIRECTORY / "v3" / "chest.model")
    assert (type(embedding), embedding.weights, embedding.align) == (ChestEmbedding, "chest-1", "lungs-1")
    assert_array_equal(embedding.transform(IMAGES), expected)


@pytest.mark.slow
def test_extract_stores_transform_output_and_resumes(manifest, store):
    paths = fastcxr.load_dataset(manifest).paths
    assert_array_equal(store.features[:3], ChestEmbedding().transform(paths[:3]))
    assert fastcxr.extract(manifest, store.path, recipe="chest", n_jobs=1).extracted == 0


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore")
def test_extract_on_dask_matches_local_store(manifest, store, tmp_path):
    distributed = pytest.importorskip("distributed")
    loopback_options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "processes": False}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **loopback_options) as cluster:
        result = fastcxr.extract(manifest, tmp_path / "store", "chest", scheduler=cluster.scheduler_address)
    assert_array_equal(result.store.features[:], store.features[:])


@pytest.mark.slow
def test_model_trained_on_store_survives_saving_and_withholds_blank_image(store, tmp_path):
    model = fastcxr.train(store.path, "chest", positive="opacity", baselines=False)
    fastcxr.save_model(model, tmp_path / "model")
    loaded = fastcxr.load_model(tmp_path / "model")
    assert_allclose(loaded.predict_proba(IMAGES), model.predict_proba(IMAGES), atol=1e-6)
    predictions = fastcxr.predict(loaded, [IMAGES[0], np.zeros((200, 200), np.uint8)])
    assert (predictions["prediction"] == "unsure").tolist() == [False, True]


@pytest.mark.slow
def test_methods_section_names_weights_and_cites_sources(store):
    builder = MethodsBuilder()
    sentences = builder.format_model(fastcxr.evaluate(store.path, "chest", folds=2, baselines=False))
    assert "chest-1" in sentences[0]
    assert {"mobilenet", "nih", "ridge"} <= set(builder.cited_keys)
