"""Feature parameters that share a name with a keyword of `extract`, and the timeout for one image."""

import inspect
import math

import numpy as np
import pytest
from faulty_features import FaultyFeature
from PIL import Image

import fastcxr
from fastcxr.exceptions import ParameterError
from fastcxr.extraction import extract as extraction
from fastcxr.features.base import FEATURE_TYPES

INHERITED_NAMES = {"device", "n_jobs", "read_options", "settings"}
KEYWORDS = sorted(set(inspect.signature(extraction.extract).parameters) - INHERITED_NAMES)


@pytest.fixture
def manifest(tmp_path):
    return fastcxr.write_phantom_study(tmp_path / "images", patients=3, size=64)


@pytest.fixture
def colliding_feature():
    namespace = dict.fromkeys(KEYWORDS, 0) | {
        "__annotations__": dict.fromkeys(KEYWORDS, int),
        "__module__": "__main__",
        "name": "colliding",
        "feature_names": lambda self: KEYWORDS,
        "describe": lambda self, image: [getattr(self, name) for name in KEYWORDS],
    }
    yield type("Colliding", (fastcxr.Feature,), namespace)
    del FEATURE_TYPES["colliding"]


def test_extract_command_sets_parameters_named_like_keywords(run, manifest, tmp_path, colliding_feature):
    arguments = [f"--set={name}=7" for name in KEYWORDS]
    run("extract", manifest, "-o", tmp_path / "store", "--features", "colliding", *arguments)
    assert (fastcxr.open_features(tmp_path / "store").features[:] == 7).all()


def test_extract_applies_feature_params(manifest, tmp_path, colliding_feature):
    store = fastcxr.extract(manifest, tmp_path / "store", colliding_feature(), feature_params={"output": 3}).store
    assert store.features[0, KEYWORDS.index("output")] == 3


def test_extract_rejects_conflicting_feature_params(manifest, tmp_path):
    with pytest.raises(ParameterError):
        fastcxr.extract(manifest, tmp_path / "store", size=32, feature_params={"size": 64})


@pytest.mark.parametrize("name", ["output", "strict", "overwrite", "recipe"])
def test_extract_command_rejects_unknown_parameter(run, manifest, tmp_path, name):
    assert repr(name) in run("extract", manifest, "-o", tmp_path / "store", "--set", f"{name}=1", status=2).stderr


def test_extract_command_applies_set_device(run, manifest, tmp_path, monkeypatch):
    def reject_device(*arguments, device, **options):
        raise ParameterError(f"received {device}")

    monkeypatch.setattr(extraction, "extract", reject_device)
    command = ("extract", manifest, "-o", tmp_path / "store", "--set", "device=cuda")
    assert "received cuda" in run(*command, status=2).stderr
    assert "--device cpu" in run(*command, "--device", "cpu", status=2).stderr


@pytest.mark.parametrize("timeout", [0, -1, math.nan, math.inf, "5"])
def test_extract_rejects_invalid_image_timeout(manifest, tmp_path, timeout):
    with pytest.raises(ParameterError):
        fastcxr.extract(manifest, tmp_path / "store", image_timeout=timeout)


@pytest.mark.slow
def test_extract_fails_only_hanging_row_and_retries_it(manifest, tmp_path):
    Image.fromarray(np.zeros((64, 64), np.uint8)).save(fastcxr.load_dataset(manifest).paths[1])
    (switch := tmp_path / "switch").touch()
    feature = FaultyFeature(str(switch), "hang")
    rows = fastcxr.extract(manifest, tmp_path / "store", feature, image_timeout=2).store.rows
    assert np.flatnonzero(rows.error).tolist() == [1]
    assert "image_timeout" in rows.error[1]
    switch.unlink()
    assert fastcxr.extract(manifest, tmp_path / "store", feature).failed == 0
