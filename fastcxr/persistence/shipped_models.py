"""The model files that ship in the package, and that a name selects wherever a model path is accepted."""

import os
from pathlib import Path

from fastcxr._utils.typing import StrPath
from fastcxr.exceptions import ModelFileError

MODEL_DIRECTORY = Path(__file__).parent / "shipped"
SHIPPED_MODEL_NAMES = ("chest-findings",)


def resolve_model_path(path: StrPath) -> StrPath:
    """Return the packaged file if `path` is the name of a shipped model and of no existing file, else `path`."""
    name = os.fspath(path)
    if name not in SHIPPED_MODEL_NAMES:
        return path
    packaged_path = MODEL_DIRECTORY / f"{name}.model"
    if os.path.isdir(name):
        raise ModelFileError(
            f"The model {name!r} is ambiguous: it names a shipped model, and a directory in the working directory. "
            f"Rename the directory, or specify the shipped file, {packaged_path}."
        )
    return path if os.path.lexists(name) else packaged_path
