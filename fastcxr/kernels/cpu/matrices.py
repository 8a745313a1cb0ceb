"""The matrix kernels on the CPU: nearest words, distances and projection."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastcxr.kernels import _native
from fastcxr.kernels._arrays import check_finite_rows, convert_to_matrix, make_invalid_row_error, make_output
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads, split_range

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


_DESCRIPTOR_BLOCK = 64  # descriptors that the widest ISA processes at once

# `split_range` measures cost in pixels of HoG.
_PRODUCTS_PER_PIXEL = 200
_VALUES_PER_PIXEL = 10


def assign_words(
    descriptors: ArrayLike, words: NDArray[np.float32], out: NDArray[np.int32] | None, n_threads: int | None
) -> NDArray[np.int32]:
    x = convert_to_matrix(descriptors, "descriptors", np.float32, words.shape[1])
    vocabulary = _native.Vocabulary(words)
    labels, _ = make_output(out, (len(x),), np.int32, False, x)

    def assign_rows(rows: slice) -> None:
        if (invalid_row := vocabulary.assign(x[rows], labels[rows])) >= 0:
            raise make_invalid_row_error(rows.start + invalid_row, "descriptors")

    thread_count = resolve_thread_count(n_threads)
    tasks = split_range(len(x), words.size // _PRODUCTS_PER_PIXEL + 4, thread_count, _DESCRIPTOR_BLOCK)
    run_in_threads(assign_rows, tasks, thread_count)
    return labels


def compute_squared_distances(
    x: NDArray[np.float32], words: NDArray[np.float32], labels: NDArray[np.int32], thread_count: int
) -> NDArray[np.float32]:
    """Return the squared distance of each `x[i]` to `words[labels[i]]`."""
    out = np.empty(len(x), dtype=np.float32)
    tasks = split_range(len(x), x.shape[1] // _VALUES_PER_PIXEL + 1, thread_count)
    run_in_threads(
        lambda rows: _native.compute_squared_distances(x[rows], words, labels[rows], out[rows]), tasks, thread_count
    )
    return out


def project(samples: ArrayLike, directions: ArrayLike, out: NDArray[Any] | None, n_threads: int | None) -> NDArray[Any]:
    samples = np.asarray(samples)
    dtype = np.float32 if samples.dtype.char == "f" else np.float64
    x = convert_to_matrix(samples, "samples", dtype)
    basis = convert_to_matrix(directions, "directions", dtype, x.shape[1])
    result, _ = make_output(out, (len(x), len(basis)), dtype, False, x, basis)
    thread_count = resolve_thread_count(n_threads)
    if result.size:
        tasks = split_range(len(x), x.shape[1] // _VALUES_PER_PIXEL + 1, thread_count, multiple=4)
        run_in_threads(lambda rows: _native.project(x[rows], basis, result[rows]), tasks, thread_count)
    if not np.isfinite(result).all():
        check_finite_rows(basis, "directions")
        check_finite_rows(result, "samples")
    return result
