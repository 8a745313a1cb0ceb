"""Writes result files atomically."""

import csv
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fastcxr._utils.typing import StrPath
from fastcxr.io.urls import reject_url

_FORMULA_PREFIX = re.compile(r"(?![+-]\d+\.?\d*$)[\s]*[=+\-@]|[\t\r]")


def copy_permissions(source: Path, destination: Path) -> None:
    """Copy the group and mode of `source` to `destination`, ignoring operating system errors."""
    if os.name == "posix":
        with suppress(OSError):
            os.chown(destination, -1, source.stat().st_gid)
    with suppress(OSError):
        shutil.copymode(source, destination)


def sync_paths(*paths: Path) -> None:
    """Flush the files and directories at `paths` to disk with fsync."""
    for path in paths:
        is_directory = path.is_dir()
        # Not every platform can fsync a directory, and another shard may be replacing a file.
        with suppress(OSError if is_directory else FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def attribute_write_errors(path: StrPath, temporary_path: Path | None = None) -> Iterator[None]:
    """Re-raise an OSError with `path` as its filename, if it names no file or only `temporary_path`."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and str(error.filename) != str(temporary_path):
            raise
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error


@contextmanager
def replace_atomically(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path`, keeping its mode, if the block succeeds."""
    reject_url(path)
    if Path(path).exists() and not Path(path).is_file():  # a device or a pipe must not be replaced
        with attribute_write_errors(path):
            yield Path(path)
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{os.urandom(6).hex()}.partial")
    with attribute_write_errors(path, temporary_path):
        try:
            if target.exists():
                temporary_path.touch(0o600)
            yield temporary_path
            sync_paths(temporary_path)
            if target.exists():
                copy_permissions(target, temporary_path)
            os.replace(temporary_path, target)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_json(path: StrPath, content: object) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def write_csv(path: StrPath, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and `rows` to `path`. NaN is empty, and spreadsheet formulas are escaped with an apostrophe."""
    with (
        replace_atomically(path) as temporary_path,
        open(temporary_path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_format_csv_value, header))
        writer.writerows(map(_format_csv_value, row) for row in rows)


def _format_csv_value(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA_PREFIX.match(value) else value
    return "" if value != value else value


def make_png_filename(row: int, image_path: str, max_stem_length: int) -> str:
    """Return a PNG file name from the stem of `image_path`, prefixed with `row + 1` to make it unique."""
    stem = re.sub(r"[^\w.-]+", "_", Path(image_path).stem)[:max_stem_length]
    return f"{row + 1:06}_{stem}.png"
