"""Opens a table, directory, store, DataFrame or list of paths as an unfiltered dataset."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from fastcxr._utils.optional_types import is_instance
from fastcxr._utils.typing import StrPath
from fastcxr.datasets.dataset import Dataset, DatasetSource
from fastcxr.datasets.discovery import locate_files
from fastcxr.datasets.layouts import infer_directory_columns, read_directory_table
from fastcxr.datasets.schema import ROLE_NAMES, find_roles, is_identifier_name
from fastcxr.exceptions import InputError
from fastcxr.io import filesystem
from fastcxr.io.image.formats import SIGNATURE_BYTES, detect_format, has_image_suffix
from fastcxr.io.urls import (
    decode_name,
    find_common_url,
    get_parent,
    is_url,
    join_path,
    make_absolute,
    reject_url,
    resolve_path,
)
from fastcxr.store.format import read_description
from fastcxr.store.reader import FeatureStore, open_features
from fastcxr.tables.pseudonyms import PseudonymMap
from fastcxr.tables.readers.files import read_table, split_sheet_name
from fastcxr.tables.readers.typed import read_dataframe
from fastcxr.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd
    from typing_extensions import TypeIs

_PATH_LIST_ORIGIN = "the list of paths"


def open_source(
    source: DatasetSource, root: str | None, path_column: str | None, header: list[str], encoding: str
) -> Dataset:
    """Return the unfiltered rows of `source`, with their image paths resolved."""
    sha256, input_paths = None, tuple[str, ...]()
    paths: list[str] | None = None
    if is_dataframe(source):
        origin, base_directory = "the DataFrame", root or os.getcwd()
        table = read_dataframe(source, origin, is_identifier_name)
    elif not isinstance(source, str | os.PathLike):
        origin, base_directory = _PATH_LIST_ORIGIN, root or os.getcwd()
        table = _build_path_table(source, base_directory)
        paths = [resolve_path(base_directory, name) for name in table.columns["path"]]
    else:
        path, _ = split_sheet_name(source)
        origin = path
        is_directory = filesystem.is_directory(path)
        if not is_directory and not filesystem.exists(path):
            raise FileNotFoundError(
                f"Path {path} does not exist. Specify a table, such as a CSV file, or a directory of images."
            )
        if is_url(path):
            if is_directory and {"zarr.json", "features", "outcomes"} <= filesystem.list_directory(path):
                reject_url(path)
        elif read_description(path) is not None:
            return load_store_dataset(open_features(path), root)
        if is_directory:
            base_directory = make_absolute(path)
            table = read_directory_table(base_directory)
            paths = [join_path(base_directory, name) for name in table.columns["path"]]
        elif _is_image_file(path):
            table = Table({"path": [decode_name(os.path.basename(path), path)]}, [0])
            base_directory, paths = get_parent(path), [make_absolute(path)]
        else:
            table, sha256 = read_table(
                source,
                [path_column] if path_column else ROLE_NAMES["path"],
                encoding,
                header,
                is_identifier=is_identifier_name,
            )
            base_directory, input_paths = root or get_parent(path), (make_absolute(path),)
    roles = find_roles(table, {"path": path_column}, origin)
    if not len(table):
        raise InputError(
            f"No images were found in {origin}. Specify a table with rows, or a directory with image files."
        )
    names = table.columns[roles["path"]]
    if paths is None:
        paths = locate_files(names, base_directory)
    elif roles["path"] != "path":
        paths = [resolve_path(base_directory, name) for name in names]
    filesystem.preload_metadata(paths)
    table.pseudonym_map = PseudonymMap(table.columns.values(), paths)
    digests = ((origin, sha256),) if sha256 else ()
    return Dataset(origin, table, roles, paths, sha256, root=base_directory, input_paths=input_paths, digests=digests)


def is_dataframe(source: object) -> TypeIs[pd.DataFrame]:
    return is_instance(source, "pandas", "DataFrame")


def _build_path_table(source: Iterable[StrPath], root: str) -> Table:
    try:
        names = [os.fsdecode(path) for path in source]
    except TypeError:
        raise InputError(
            "Expected a table file, a directory, a feature store, a DataFrame or a list of paths as the "
            f"dataset, but got {type(source).__name__}."
        ) from None
    paths = [make_absolute(resolve_path(root, name)) for name in names]
    prefix_length = len(_find_common_directory(paths))
    directory_columns = infer_directory_columns([path[prefix_length:].replace(os.sep, "/") for path in paths])
    return Table({"path": names} | directory_columns, [0] * len(names))


def read_store_table(store: FeatureStore) -> Table:
    return Table(store.read_manifest_columns(), [0] * store.n_rows)


def load_store_dataset(store: FeatureStore, root: str | None = None) -> Dataset:
    """Return the rows of `store` as a dataset. `root` is the current directory of its images, if they have moved."""
    table, metadata, paths = read_store_table(store), store.description, store.read_strings("files")
    if root:
        paths = _relocate_files(table.columns[metadata["roles"]["path"]], paths, metadata.get("root", ""), root)
    table.pseudonym_map = PseudonymMap(table.columns.values(), paths)
    sha256 = metadata["manifest_sha256"]
    return Dataset(
        origin=str(store.path),
        table=table,
        roles=metadata["roles"],
        paths=paths,
        sha256=sha256,
        filters=tuple(metadata["filters"]),
        label_separator=metadata["label_separator"],
        root=root or metadata.get("root", ""),
        stored=(store, np.arange(len(table))),
        input_paths=(os.path.abspath(store.path),),
        digests=((f"the table behind {store.path}", sha256),) if sha256 else (),
    )


def _relocate_files(names: list[str], old_paths: list[str], old_root: str, new_root: str) -> list[str]:
    """Return the paths of `names` under `new_root`.

    Absolute names are made relative to `old_root` or to their common directory, whichever locates more files.
    """
    if not any(os.path.isabs(name) or is_url(name) for name in names):
        return locate_files(names, new_root)
    prefixes = [join_path(directory, "") for directory in (old_root, _find_common_directory(old_paths))]
    candidates = [locate_files([path.removeprefix(prefix) for path in old_paths], new_root) for prefix in prefixes]
    return max(candidates, key=lambda paths: sum(map(filesystem.exists, paths)))


def _find_common_directory(paths: list[str]) -> str:
    directories = list({os.path.dirname(path) for path in paths if path})
    try:
        return find_common_url(directories) if any(map(is_url, directories)) else os.path.commonpath(directories)
    except ValueError:  # there are none, or they are on several drives
        return ""


def has_directory_labels(dataset: Dataset) -> bool:
    return not dataset.stored and (dataset.origin == _PATH_LIST_ORIGIN or filesystem.is_directory(dataset.origin))


def _is_image_file(path: str) -> bool:
    # A pipe can be read only once.
    return filesystem.is_file(path) and (
        has_image_suffix(path) or detect_format(filesystem.read_file(path, SIGNATURE_BYTES)) is not None
    )
