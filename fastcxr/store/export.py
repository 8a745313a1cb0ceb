"""Export of a feature store to a single NPY, Parquet or CSV file, in blocks of rows."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.messages import require_extra, track_progress
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.typing import StrPath
from fastcxr.exceptions import ParameterError
from fastcxr.io.output import replace_atomically, write_csv
from fastcxr.store.output_checks import check_output
from fastcxr.store.reader import FeatureStore, open_features

_BLOCK_VALUES = 2**23


def export_features(store: StrPath, output: StrPath, overwrite: bool = True) -> None:
    """Export a feature store to a single file. Failed rows are included, with NaN features.

    Parameters
    ----------
    store : str or path-like
        The directory of the store.
    output : str or path-like
        The file to write. Its suffix selects the content: the features (.npy), the row table (.csv) or both (.parquet).
    overwrite : bool
        Replace `output` if it exists, instead of raising an error.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> result = fastcxr.extract(manifest, "hog.zarr", n_jobs=1)
    >>> fastcxr.export_features("hog.zarr", "hog.npy")
    """
    check_output(output, overwrite, [store])
    feature_store, suffix = open_features(store), Path(output).suffix.lower()
    if suffix == ".csv":
        write_csv(output, list(feature_store.rows.columns), feature_store.rows.itertuples(index=False))
    elif suffix in (".npy", ".parquet"):
        with replace_atomically(output) as temporary_path:
            write_file = _write_npy if suffix == ".npy" else _write_parquet
            write_file(feature_store, temporary_path)
    else:
        raise ParameterError(
            f"{format_parameter('output', str(output))} has an unsupported suffix. Use .npy, .parquet or .csv."
        )


def _iter_blocks(store: FeatureStore) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    """Yield the row slice and the features of each block of complete chunks."""
    chunks_per_block = max(1, _BLOCK_VALUES // (store.chunk_rows * store.features.shape[1]))
    block_row_count = store.chunk_rows * chunks_per_block
    with track_progress("Exporting", store.n_rows, "rows") as advance:
        for start in range(0, store.n_rows, block_row_count):
            block = store.features[start : start + block_row_count]
            yield slice(start, start + block_row_count), block
            advance(len(block))


def _write_npy(store: FeatureStore, path: Path) -> None:
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": store.features.shape}
        )
        for _, block in _iter_blocks(store):
            file.write(block.astype("<f4", copy=False).data)


def _write_parquet(store: FeatureStore, path: Path) -> None:
    require_extra("parquet", "pyarrow", "Writing Parquet")
    import pyarrow as pa
    from pyarrow import parquet

    # One list column: tens of thousands of scalar columns would make the footer larger than a row group.
    rows = pa.Table.from_pandas(store.rows, preserve_index=False)
    column_name = "fastcxr_features" if "features" in rows.column_names else "features"
    field = pa.field(column_name, pa.list_(pa.float32(), store.features.shape[1]))
    metadata = json.dumps({"settings": store.settings, "feature_names": store.feature_names})
    schema = rows.schema.append(field).with_metadata({"fastcxr": metadata})
    with parquet.ParquetWriter(path, schema, use_dictionary=rows.column_names) as writer:
        for row_slice, block in _iter_blocks(store):
            vectors = pa.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1])
            writer.write_table(rows[row_slice].append_column(field, vectors))
