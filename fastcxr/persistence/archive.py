"""The container of a model file: a ZIP archive of one JSON document and NPY arrays, without executable code."""

import io
import json
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastcxr import __version__
from fastcxr._utils.typing import StrPath
from fastcxr.exceptions import ModelFileError
from fastcxr.io.output import replace_atomically
from fastcxr.io.urls import reject_url
from fastcxr.persistence.shipped_models import resolve_model_path

FORMAT = "fastcxr-model"
FORMAT_VERSION = 2
MAX_MODEL_BYTES = 16_000_000_000

Model = TypeVar("Model")


class UnsupportedStepError(ModelFileError):
    """A valid model file contains an estimator that this installation cannot construct."""


def write_model_file(path: StrPath, document: dict[str, Any], arrays: list[NDArray[Any]]) -> None:
    """Atomically write `document` and `arrays` to a model file at `path`."""
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "written_by": f"fastcxr {__version__}"}
    with replace_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        # ZipInfo's fixed date gives equal models equal bytes.
        archive.writestr(zipfile.ZipInfo("model.json"), json.dumps(header | document, indent=1, allow_nan=False))
        for index, array in enumerate(arrays):
            entry = zipfile.ZipInfo(f"arrays/{index}.npy")
            if np.count_nonzero(array) <= array.size / 2:  # such as the leaves of trees with many classes
                entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(entry, "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def read_model_file(
    path: StrPath | bytes, build: Callable[[dict[str, Any], Callable[[int], NDArray[Any]]], Model]
) -> Model:
    """Return `build(document, read_array)`. A corrupt file raises a ModelFileError that names it."""
    name = "The model in the store" if isinstance(path, bytes) else os.fspath(path)
    reject_url(name)
    with io.BytesIO(path) if isinstance(path, bytes) else open(resolve_model_path(path), "rb") as stream:
        try:
            archive, document = _open_archive(stream)
            if document["format_version"] <= FORMAT_VERSION:
                return build(document, partial(_read_array, archive))
        except UnsupportedStepError as error:
            raise ModelFileError(
                f"{name} (written by {document.get('written_by')}) cannot be loaded. {error}"
            ) from None
        except (ModelFileError, KeyError, RecursionError) as error:  # KeyError: the document lacks an entry
            raise ModelFileError(
                f"{name} is not a valid fastcxr model file ({error}). "
                "Specify a file written by `fastcxr train` or `save_model`, or copy the file again."
            ) from error
    raise ModelFileError(
        f"{name} has model format {document['format_version']}, but this fastcxr supports up to "
        f"{FORMAT_VERSION}. Upgrade fastcxr."
    )


@contextmanager
def _translate_parser_errors() -> Iterator[None]:
    """Re-raise errors of the ZIP, JSON and NPY parsers, which raise many types on corrupt data, as ModelFileError."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ModelFileError(str(error)) from error


def _open_archive(stream: BinaryIO) -> tuple[zipfile.ZipFile, dict[str, Any]]:
    with _translate_parser_errors():
        archive = zipfile.ZipFile(stream)
    if sum(entry.file_size for entry in archive.infolist()) > MAX_MODEL_BYTES:
        raise ModelFileError(f"the uncompressed size exceeds the limit of {MAX_MODEL_BYTES:,} bytes")
    with _translate_parser_errors():
        document = json.loads(archive.read("model.json"))
    if not (isinstance(document, dict) and document.get("format") == FORMAT):
        raise ModelFileError(f"the key 'format' is not {FORMAT!r}")
    if not isinstance(document.get("format_version"), int):
        raise ModelFileError("the key 'format_version' is not an integer")
    return archive, document


def _read_array(archive: zipfile.ZipFile, index: int) -> NDArray[Any]:
    with _translate_parser_errors(), archive.open(f"arrays/{index}.npy") as file:
        return np.lib.format.read_array(file, allow_pickle=False)
