"""Wraps in-memory images (arrays, PIL images, bytes, open files) in a Dataset."""

import os
from typing import Any

import pandas as pd

from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.datasets.schema import ROLE_NAMES, is_identifier_name
from fastcxr.exceptions import ParameterError
from fastcxr.features.preprocessing import get_image_source, is_dataframe, to_source_sequence
from fastcxr.io.sources import is_path
from fastcxr.kernels.device import to_host
from fastcxr.tables.readers.typed import read_dataframe
from fastcxr.tables.table import Table

_ORIGIN = "the images in memory"


class InMemoryDataset(Dataset):
    """A dataset whose `paths` are image sources, including their masks, instead of file names."""


def ensure_image_dataset(data: Any) -> Dataset:
    """Convert `data`, which is any input of `load_dataset` or of an image transformer, to a Dataset."""
    if isinstance(data, Dataset) or is_path(data):
        return ensure_dataset(data)
    if is_dataframe(data) and ("path" not in data or not any(map(_is_in_memory, data["path"]))):
        return ensure_dataset(data)
    if not (hasattr(data, "__iter__") or hasattr(data, "__getitem__") or hasattr(data, "getpixel")):
        raise ParameterError(f"`data` must be a dataset or a sequence of images, got {type(data).__name__}.")
    sources = list(to_source_sequence(to_host(data)))
    if all(map(is_path, sources)):
        return ensure_dataset(sources)
    images = map(get_image_source, sources)
    names = [os.fspath(image) if is_path(image) else f"image {index}" for index, image in enumerate(images)]
    table = Table({"path": names}, [0] * len(names))
    if is_dataframe(data):
        columns = [name for name in data if all(map(pd.api.types.is_scalar, data[name])) and name != "path"]
        table = read_dataframe(data[columns].assign(path=names), _ORIGIN, is_identifier_name)
    patient_column = table.find_first_column(ROLE_NAMES["patient"])
    roles = {"path": "path"} | ({"patient": patient_column} if patient_column else {})
    return InMemoryDataset(_ORIGIN, table, roles, sources)


def _is_in_memory(value: object) -> bool:
    return isinstance(value, bytes) or not (is_path(value) or pd.api.types.is_scalar(value))
