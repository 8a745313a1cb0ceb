"""The key file is created atomically. Training fails without it; loading and predicting do not need it."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from repository_paths import FORMATS_DIRECTORY

import fastcxr
from fastcxr.datasets import privacy
from fastcxr.exceptions import KeyFileError

RECIPE = fastcxr.make_recipe("hog-dcv", size=96)


@pytest.fixture
def key_path(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCXR_KEY", str(tmp_path / "config" / "key"))
    return tmp_path / "config" / "key"


def raise_os_error(*arguments):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("content", [b"", b" \n"])
def test_train_rejects_empty_key_file(study, key_path, content):
    key_path.parent.mkdir()
    key_path.write_bytes(content)
    with pytest.raises(KeyFileError):
        fastcxr.train(study, RECIPE)
    assert key_path.read_bytes() == content


def test_compute_key_id_leaves_no_file_after_failed_write(key_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", raise_os_error)
    with pytest.raises(KeyFileError):
        privacy.compute_key_id()
    assert list(key_path.parent.iterdir()) == []


def test_compute_key_id_works_without_hard_links(key_path, monkeypatch):
    monkeypatch.setattr(os, "link", raise_os_error)
    privacy.compute_key_id()
    assert [len(path.read_bytes()) for path in key_path.parent.iterdir()] == [64]


def test_load_key_returns_same_key_to_concurrent_callers(key_path, monkeypatch):
    barrier, link = Barrier(4, timeout=30), os.link

    def link_simultaneously(*arguments):
        barrier.wait()
        link(*arguments)

    monkeypatch.setattr(os, "link", link_simultaneously)
    with ThreadPoolExecutor(4) as pool:
        keys = set(pool.map(privacy._load_key.__wrapped__, [str(key_path)] * 4))
    assert keys == {key_path.read_bytes()}
    assert list(key_path.parent.iterdir()) == [key_path]


def test_predict_requires_no_key_file(study, tmp_path, monkeypatch):
    dataset = fastcxr.load_dataset(study)
    model = fastcxr.train(dataset.take(range(20)), RECIPE)
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTCXR_KEY", str(tmp_path / "file" / "key"))
    with pytest.raises(KeyFileError):
        fastcxr.train(dataset, RECIPE)
    assert len(fastcxr.predict(model, dataset.take([30, 31]))) == 2
    old_model = fastcxr.load_model(FORMATS_DIRECTORY / "v1-films" / "v1-updatable.model")
    assert old_model.training_["keys"] == [""]
