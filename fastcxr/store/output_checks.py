"""Validation that an output path is writable, and does not overwrite an input or write into an input store."""

import os
from collections.abc import Iterable
from pathlib import Path

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import StrPath
from fastcxr.exceptions import InputError
from fastcxr.io.filesystem import get_disk_path
from fastcxr.io.urls import reject_url
from fastcxr.store.format import read_description


def check_output(path: StrPath, overwrite: bool, inputs: Iterable[StrPath] = ()) -> None:
    """Raise InputError if the output file `path` is not writable, or exists and `overwrite` is False.

    Even with `overwrite`, `path` may not be one of `inputs`, or be inside a store among them. It may be inside an input
    directory of images.
    """
    output_path = Path(path)
    if output_path.is_dir():
        raise InputError(f"The output {output_path} is a directory. Specify a file path.")
    check_no_overlap(path, inputs)
    if output_path.exists() and not overwrite:
        raise InputError(
            f"The output {output_path} already exists. Choose another path, or set "
            f"{format_parameter('overwrite', True)}."
        )
    ancestor = next(parent for parent in output_path.absolute().parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"Cannot write {output_path}: {ancestor} is not a writable directory. Choose another path.")


def check_no_overlap(path: StrPath, inputs: Iterable[StrPath], is_store: bool = False) -> None:
    """Raise InputError if the output `path` is, contains or is inside one of `inputs`, after resolving links.

    Unless `is_store`, `path` may be inside an input directory that is not a store.
    """
    reject_url(path)
    output_path = Path(os.path.realpath(path))
    relations = {
        parent: "is inside" for parent in output_path.parents if is_store or read_description(parent) is not None
    }
    for directory, directory_names, file_names in os.walk(output_path):
        relations |= {Path(directory, name): "contains" for name in directory_names + file_names}
    if output_path.is_file() or output_path.is_dir():  # a terminal can be both input and output
        relations[output_path] = "is"
    relations_by_id = {
        file_id: relation for related_path, relation in relations.items() if (file_id := _get_file_id(related_path))
    }
    if not relations_by_id:
        return
    for input_path in inputs:
        file_id = _get_file_id(get_disk_path(input_path))
        if file_id is not None and file_id in relations_by_id:
            raise InputError(
                f"The output {path} {relations_by_id[file_id]} the input {input_path}. Choose another output path."
            )


def _get_file_id(path: StrPath) -> tuple[int, int | str] | None:
    """Return the device and inode of `path`, or None if it does not exist."""
    try:
        file_stat = os.stat(path)
    except (OSError, ValueError):
        return None
    return file_stat.st_dev, file_stat.st_ino or os.path.realpath(path)  # some network file systems report inode 0
