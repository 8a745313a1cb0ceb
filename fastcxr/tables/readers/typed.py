"""Converts Parquet files and DataFrames, whose values are typed, to tables of strings."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastcxr._utils.messages import require_extra
from fastcxr.exceptions import TableError
from fastcxr.tables.readers.spreadsheet_artifacts import ColumnPredicate, check_rounded_ids, clean_table
from fastcxr.tables.table import Table, check_byte_count, check_cell_count, check_header, check_row_count
from fastcxr.tables.typed_values import format_typed_value, may_be_rounded

if TYPE_CHECKING:
    import pandas as pd


def read_dataframe(frame: pd.DataFrame, origin: object, is_identifier: ColumnPredicate) -> Table:
    """Convert `frame` to a table. A named index becomes a column, and line numbers are row positions from 1."""
    check_row_count(len(frame), origin)
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(level=levels)
    header = [format_typed_value(name) for name in frame.columns]
    check_header(header, origin)
    table = Table({}, list(range(1, len(frame) + 1)))
    for name, (_, series) in zip(header, frame.items(), strict=True):
        is_float32 = str(series.dtype) in ("float32", "Float32", "float[pyarrow]")
        values = series.to_numpy(np.float32, na_value=np.nan) if is_float32 else series.to_numpy(object)
        pairs = zip(values, series.isna(), strict=True)
        table.columns[name] = ["" if is_null else format_typed_value(value) for value, is_null in pairs]
        if is_identifier(name):
            check_rounded_ids(
                table, name, set(map(format_typed_value, filter(may_be_rounded, values))), origin, is_identifier
            )
    return clean_table(table, origin, is_identifier)


def read_parquet(data: bytes, origin: object, is_identifier: ColumnPredicate) -> Table:
    require_extra("parquet", "pyarrow", "Reading Parquet")
    import pyarrow as pa
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(data))
        metadata = file.metadata
        check_row_count(metadata.num_rows, origin)
        check_cell_count(metadata.num_rows * metadata.num_columns, origin)
        check_byte_count(
            sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)), origin
        )
        # A list of fixed length is a vector of features, as `fastcxr export` writes them.
        names = [field.name for field in file.schema_arrow if not pa.types.is_fixed_size_list(field.type)]
        frame = file.read(names).to_pandas(integer_object_nulls=True)
    except (pa.ArrowException, OSError) as error:
        raise TableError(f"Corrupt Parquet file {origin} ({error}). Copy it again from its source.") from None
    return read_dataframe(frame, origin, is_identifier)
