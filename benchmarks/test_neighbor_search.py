"""The 10 nearest of 112,120 rows, the size of ChestX-ray14, for 1,000 queries."""

from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from processes import run_python
from sample_data import DATA_DIRECTORY, FOUR_CLASSES, load_real_dataset

import fastcxr
from fastcxr.features.perceptual_hash import PERCEPTUAL_HASH_LENGTH
from fastcxr.io.image.types import ImageRecord
from fastcxr.kernels.internal import find_top_k
from fastcxr.store.reader import FeatureStore
from fastcxr.store.writer import ChunkWriter, StoreManifest, create_store

TOPIC = "Nearest neighbours"
FEATURES = {"chest": fastcxr.ChestEmbedding, "hog": lambda: fastcxr.HOG(size=256)}

faiss = pytest.importorskip("faiss")


def mix_rows(features, row_count):
    """Return scaled sums of three random rows, which have the mean and covariance of `features`."""
    mean, rng = features.mean(axis=0), np.random.default_rng(0)
    centred, rows = (features - mean) / np.float32(np.sqrt(3)), np.tile(mean, (row_count, 1))
    for block in np.array_split(rows, row_count // 50):
        for _ in range(3):
            block += centred[rng.integers(len(centred), size=len(block))]
    return rows


@cache
def make_references_and_queries(name):
    """The queries are mixed from other images than the references."""
    if DATA_DIRECTORY is None:
        images = [fastcxr.draw_phantom(index, opacity=index % 4 / 3) for index in range(800)]
    else:
        images = np.random.default_rng(0).choice(load_real_dataset(FOUR_CLASSES).paths, 800, replace=False).tolist()
    features = FEATURES[name]().transform(images)
    return mix_rows(features[200:], 112_120), mix_rows(features[:200], 1_000)


def write_store(path, features):
    """Write `features` as a store with four images per patient, and return its path."""
    names = [f"{path.stem}/{row:08}.png" for row in range(len(features))]
    columns = {"path": names, "patient": [f"{path.stem}-{row // 4}" for row in range(len(features))]}
    paths = [str(path.parent / name) for name in names]
    manifest = StoreManifest(columns, paths, {name: name for name in columns}, "|", None, str(path.parent), ())
    settings = {"features": {"chest": {}}, "reading": {}, "model": None, "device": "cpu"}
    create_store(path, manifest, list(map(str, range(features.shape[1]))), settings, None)
    store = FeatureStore(path)
    writer = ChunkWriter(store)
    for index in range(store.n_chunks):
        rows = store.get_chunk_slice(index)
        records = [ImageRecord(fingerprint=name, rows=1024, columns=1024) for name in names[rows]]
        writer.write(index, features[rows], np.zeros((len(records), PERCEPTUAL_HASH_LENGTH), np.float32), records)
    return path


@pytest.mark.parametrize("name", ["chest", pytest.param("hog", marks=pytest.mark.scale)])
def test_find_top_k(compare_timing, name):
    references, queries = make_references_and_queries(name)
    index, peer_indices = faiss.IndexFlatL2(queries.shape[1]), []
    index.add(references)
    nearest = compare_timing(
        f"10 neighbours of 1,000 queries among 112,120 × {queries.shape[1]:,}",
        lambda: find_top_k(references, queries, 10),
        {"faiss, flat index": lambda: peer_indices.append(index.search(queries, 10)[1])},
        rounds=3 if name == "chest" else 1,
    )
    assert (nearest.indices == peer_indices[0]).mean() > 0.98  # faiss misorders near ties


def test_neighbors_command(compare_timing, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    references, queries = make_references_and_queries("chest")
    stores = write_store(tmp_path / "store.zarr", references), write_store(tmp_path / "queries.zarr", queries)
    script, outputs = Path(__file__).with_name("faiss_script.py"), (tmp_path / f"{index}.csv" for index in count())
    compare_timing(
        "`neighbors`, 1,000 queries among 112,120 × 384, from stores to CSV",
        lambda: run_python("-m", "fastcxr", "neighbors", *stores, "-o", next(outputs), "-j", 1),
        {
            "a Zarr and faiss script, which ignores patients": lambda: run_python(
                script, *stores, tmp_path / "peer.csv", 1
            )
        },
        rounds=2,
    )
