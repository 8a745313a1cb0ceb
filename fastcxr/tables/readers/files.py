"""Reads a table file, detecting its format from its content. Errors identify formats that are not tables."""

import codecs
import gzip
import hashlib
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import StrPath
from fastcxr.exceptions import ParameterError, TableError
from fastcxr.io import filesystem
from fastcxr.io.urls import is_http_url, is_url, make_absolute
from fastcxr.tables import table as limits
from fastcxr.tables.readers.delimited import read_delimited
from fastcxr.tables.readers.spreadsheet_artifacts import ColumnPredicate, clean_table
from fastcxr.tables.readers.typed import read_parquet
from fastcxr.tables.readers.workbooks import read_workbook
from fastcxr.tables.table import Table, check_byte_count

_GZIP, _ZIP, _OLD_EXCEL, _PARQUET = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"
_ARCHIVE_DESCRIPTION = (
    "an archive, not a table. Specify a table inside it, as in data.zip/labels.csv. Extract it first, unless "
    "its suffix is .zip, .tar, .tar.gz or .tgz"
)
_RAW_IMAGE_DESCRIPTION = (
    "neither a table nor a PNG, JPEG, TIFF, BMP, WebP or DICOM image. If it is a headerless raw image, such as JSRT's "
    ".IMG, load it with numpy.fromfile, giving its shape and byte order, and save it as a 16-bit PNG with bright bone"
)
_DESCRIPTIONS_BY_SIGNATURE = {
    b"%PDF": "a PDF document, not a table. Export the table as CSV or .xlsx",
    b"\x93NUMPY": "a NumPy array, not a table. Specify a table or a directory of images",
    b"\x89HDF": "an HDF5 file, not a table. Specify a table or a directory of images",
    **dict.fromkeys((b"7z\xbc\xaf", b"Rar!\x1a", b"\xfd7zXZ", b"BZh9", b"\x28\xb5\x2f\xfd"), _ARCHIVE_DESCRIPTION),
}


def split_sheet_name(source: StrPath) -> tuple[str, str]:
    """Split a `source` such as "labels.xlsx#2021" into the path or URL and the sheet name, which may be ""."""
    absolute_path = make_absolute(source)  # validates a URL
    path = absolute_path if is_url(source) else str(Path(source))
    match = re.fullmatch(r"(?is)(.+\.(?:xls[xmb]?|ods))#(.+)", path)
    return (match[1], match[2]) if match and (is_http_url(path) or not filesystem.exists(path)) else (path, "")


def read_table(
    source: StrPath,
    keys: Collection[str],
    encoding: str = "utf-8-sig",
    columns: Sequence[str] = (),
    *,
    is_identifier: ColumnPredicate,
) -> tuple[Table, str]:
    """Return the table in `source` and the SHA-256 of its bytes.

    The header is the row that contains one of `keys`, or else `columns`. `is_identifier` selects the columns that must
    not contain rounded numbers.
    """
    path, sheet = split_sheet_name(source)
    data = _read_bytes(path)
    if data.startswith((_ZIP, _OLD_EXCEL)):
        table = clean_table(read_workbook(data, sheet, keys, columns, path, is_identifier), path, is_identifier)
    elif data.startswith(_PARQUET):
        table = read_parquet(data, path, is_identifier)
    else:
        table = clean_table(
            read_delimited(_decode_text(data, encoding, path), keys, columns, path), path, is_identifier
        )
    return table, hashlib.sha256(data).hexdigest()


def read_name_list(source: StrPath, keys: Sequence[str], encoding: str, is_identifier: ColumnPredicate) -> list[str]:
    """Return the names in `source`: one per line, or the table column that matches one of `keys`."""
    table, _ = read_table(source, keys, encoding, columns=keys[:1], is_identifier=is_identifier)
    if (column := table.find_first_column(keys)) is None and len(table.columns) > 1:
        raise TableError(
            f"Table {os.fspath(source)} has no column {keys[0]!r}. Rename a column, or delete all but one."
        )
    return [value for value in table.columns[column or next(iter(table.columns))] if value]


def _read_bytes(path: str) -> bytes:
    """Return the decompressed content of `path`. Raise TableError if it is too large, or is not a table."""
    if not filesystem.exists(path):
        raise FileNotFoundError(f"Path {path} does not exist. Specify a table file.")
    if not filesystem.is_archive(path) and filesystem.is_directory(path):
        raise FileNotFoundError(f"Path {path} is a directory. Specify a table file.")
    size = filesystem.get_size(path) or 0
    if not filesystem.is_streamed(path):
        check_byte_count(size, path)
    try:
        with filesystem.open_binary(path) as raw_stream:
            stream = gzip.GzipFile(fileobj=raw_stream) if raw_stream.peek(2).startswith(_GZIP) else raw_stream
            head = stream.read(512)
            if description := _detect_unsupported_format(head, path):
                raise TableError(f"File {path} is {description}.")
            check_byte_count(size, path)
            data = head + stream.read(limits.MAX_TABLE_BYTES)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TableError(f"Corrupt gzip file {path} ({error}). Copy it again from its source.") from None
    check_byte_count(len(data), path)
    return data


def _detect_unsupported_format(head: bytes, path: str) -> str | None:
    """Return a description and a remedy if `head` identifies a format that is not a table, or else None."""
    if head[257:262] == b"ustar":
        return _ARCHIVE_DESCRIPTION
    if head.startswith(_ZIP) and filesystem.is_file(path):
        with suppress(zipfile.BadZipFile), filesystem.open_binary(path) as stream, zipfile.ZipFile(stream) as archive:
            names = set(archive.namelist())
            if "model.json" in names:
                return "a model, not a dataset. Pass the model first, as in: predict MODEL INPUT"
            if not names & {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}:
                return _ARCHIVE_DESCRIPTION
    fallback = _RAW_IMAGE_DESCRIPTION if _is_raw_image(head, path) else None
    return next(
        (description for signature, description in _DESCRIPTIONS_BY_SIGNATURE.items() if head.startswith(signature)),
        fallback,
    )


def _is_raw_image(head: bytes, path: str) -> bool:
    if head.startswith((_ZIP, _OLD_EXCEL, _PARQUET, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    # Without a suffix, control characters distinguish pixel data from text.
    suffix = Path(path).suffix
    return suffix.lower() in (".img", ".raw") or not (suffix or set(head).isdisjoint(range(1, 9)))


def _decode_text(data: bytes, encoding: str, path: str) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise ParameterError(
            f"Unknown encoding in {format_parameter('encoding', encoding)}. Use utf-8, cp1252 or utf-16."
        ) from None
    except UnicodeError as error:
        raise TableError(
            f'File {path} is not {encoding.removesuffix("-sig")} text ({error}). If it is a CSV file, save it as "CSV '
            f'UTF-8", or set its encoding, as in {format_parameter("encoding", "cp1252")} or '
            f"{format_parameter('encoding', 'utf-16')}."
        ) from None
