"""A failed write raises an OSError whose `filename` is the output path."""

import errno
import os
import tempfile
from contextlib import contextmanager

import numpy as np
import pytest
from repository_paths import FORMATS_DIRECTORY

import fastcxr
from fastcxr._utils.spill import SpillCache
from fastcxr.io.output import replace_atomically, write_csv, write_json

resource = pytest.importorskip("resource")
STORE_PATH = FORMATS_DIRECTORY / "v2-films" / "store.zarr"
WRITERS = {
    "table.csv": lambda path: write_csv(path, ["name"], [["value"]] * 100),
    "result.json": lambda path: write_json(path, list(range(100))),
    "hog.model": lambda path: fastcxr.save_model(fastcxr.HOG(), path),
    "features.npy": lambda path: fastcxr.export_features(STORE_PATH, path),
    "features.parquet": lambda path: fastcxr.export_features(STORE_PATH, path),
    "phantoms": lambda path: fastcxr.write_phantom_study(path, patients=2, size=64),
}


@contextmanager
def limit_file_size():
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.extras] if name.endswith(".parquet") else []) for name in WRITERS]
)
def test_writer_error_names_output_path(tmp_path, name):
    if name.endswith(".parquet"):
        pytest.importorskip("pyarrow")
    WRITERS[name](tmp_path / f"unlimited-{name}")  # lazy imports must not write bytecode under the limit
    with pytest.raises(OSError, match=name) as caught, limit_file_size():
        WRITERS[name](tmp_path / name)
    assert caught.value.errno == errno.EFBIG
    assert caught.value.filename.startswith(str(tmp_path / name))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")
def test_write_json_error_names_device():
    with pytest.raises(OSError, match="/dev/full"):
        write_json("/dev/full", [1])


def test_replace_atomically_keeps_path_of_read_error(tmp_path):
    with pytest.raises(FileNotFoundError) as caught, replace_atomically(tmp_path / "output"):
        (tmp_path / "input").read_bytes()
    assert caught.value.filename == str(tmp_path / "input")


def test_spill_error_names_temporary_directory():
    spill = SpillCache(0)
    with pytest.raises(OSError, match="TMPDIR") as caught, limit_file_size():
        spill["key"] = np.zeros(100)
    assert tempfile.gettempdir() in str(caught.value)
