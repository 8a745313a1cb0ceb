"""Finds pairs of similar vectors, in bounded batches: exhaustively, or by locality-sensitive hashing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.typing import Flags, Indices
from fastcxr.kernels.internal import find_top_k

Floats32 = NDArray[np.float32]
Vectors = NDArray[np.float32] | NDArray[np.int8]
PairFilter = Callable[[Indices, Indices], NDArray[np.bool_]]  # takes reference indices and query indices

MAX_EXHAUSTIVE_PAIRS = 50_000_000  # up to this count, matrix products are faster than hashing
_REFERENCE_TILE, _QUERY_TILE, _PAIR_BATCH = 256, 512, 4096
_TABLE_COUNT, _BUCKET_BITS, _NEIGHBOUR_COUNT = 64, 15, 8  # neighbours on each side of a query, in key order
_MAX_KEY_DISTANCE = 18  # Hamming distance between two 64-bit keys of one bucket
_MAX_SIGN_MISMATCH = 0.3  # fraction of all signs
_BIT_VALUES = 2 ** np.arange(7, -1, -1, dtype=np.uint8)


class Matches(NamedTuple):
    references: Indices
    queries: Indices
    similarities: Floats32


@dataclass(frozen=True)
class PairSearch:
    """A search for rows of `references` and `queries` whose similarity is at least `threshold`.

    The similarity is the inner product. If `blocks` divides the columns into four, it is the maximum inner product over
    the negations of zero, two or all four blocks. `symmetric` means that the similarity of rows (i, j) equals that of
    (j, i), so that only pairs with reference index < query index are returned.
    """

    references: Vectors
    queries: Floats32
    threshold: float
    blocks: tuple[slice, ...] = (slice(None),)
    symmetric: bool = False

    def iterate_matches(self, is_needed: PairFilter) -> Iterator[Matches]:
        """Yield batches of the matches that pass `is_needed`, which may change between batches. A pair may repeat."""
        if not (self.references.any() and self.queries.any()):
            return iter(())
        if len(self.references) * len(self.queries) <= MAX_EXHAUSTIVE_PAIRS:
            return self._search_tiles(is_needed)
        return self._search_hash_tables(is_needed)

    def find_nearest(self, max_count: int, is_query_needed: Flags, groups: Indices | None = None) -> Matches:
        """Return the `max_count` most similar matches of each needed query, the most similar first.

        Requires one block, and references that are zero or of one norm. `groups` has shape (rows, groupings), and
        applies to references and queries alike: rows that share a group do not match.
        """
        if len(self.references) * len(self.queries) <= MAX_EXHAUSTIVE_PAIRS:
            return self._find_top_k(max_count, is_query_needed, groups)
        nearest_references = np.full((len(self.queries), max_count), -1, dtype=np.intp)
        nearest_similarities = np.full(nearest_references.shape, -np.inf, dtype=np.float32)

        def is_new(references: Indices, queries: Indices) -> NDArray[np.bool_]:
            is_listed = np.logical_or.reduce([column[queries] == references for column in nearest_references.T])
            is_needed = is_query_needed[queries] & ~is_listed
            for grouping in () if groups is None else groups.T:
                is_needed &= grouping[references] != grouping[queries]
            return is_needed

        for batch in self.iterate_matches(is_new):
            is_closer = batch.similarities > nearest_similarities[batch.queries, -1]
            updated = np.unique(batch.queries[is_closer])
            queries = np.r_[updated.repeat(max_count), batch.queries[is_closer]]
            references = np.r_[nearest_references[updated].ravel(), batch.references[is_closer]]
            similarities = np.r_[nearest_similarities[updated].ravel(), batch.similarities[is_closer]]
            order = np.lexsort((-similarities, queries))
            selected = order[np.searchsorted(queries[order], updated)[:, None] + np.arange(max_count)]
            nearest_references[updated], nearest_similarities[updated] = references[selected], similarities[selected]
        queries, ranks = np.nonzero(nearest_references >= 0)
        return Matches(nearest_references[queries, ranks], queries, nearest_similarities[queries, ranks])

    def _find_top_k(self, max_count: int, is_query_needed: Flags, groups: Indices | None) -> Matches:
        """Search exhaustively. References of one norm rank the same by inner product as by cosine."""
        reference_rows = np.flatnonzero(self.references.any(axis=1))
        reference_norm = np.linalg.norm(self.references[reference_rows[:1]].astype(np.float32))
        max_similarities = reference_norm * np.sqrt(np.einsum("ij,ij->i", self.queries, self.queries))
        query_rows = np.flatnonzero(is_query_needed & (max_similarities >= self.threshold))
        max_similarities = max_similarities[query_rows]
        nearest = find_top_k(
            self.references,
            self.queries[query_rows],
            max_count,
            metric="cosine",
            reference_rows=reference_rows,
            groups=None if groups is None else (groups, groups[query_rows]),
            index_stops=query_rows if self.symmetric else None,
            max_distances=1 - self.threshold / max_similarities,
        )
        queries, ranks = np.nonzero(nearest.indices >= 0)
        similarities = (1 - nearest.distances[queries, ranks]) * max_similarities[queries]
        return Matches(nearest.indices[queries, ranks], query_rows[queries], similarities.astype(np.float32))

    def _search_tiles(self, is_needed: PairFilter) -> Iterator[Matches]:
        for reference_start in range(0, len(self.references), _REFERENCE_TILE):
            left = self.references[reference_start : reference_start + _REFERENCE_TILE].astype(np.float32)
            for query_start in range(reference_start if self.symmetric else 0, len(self.queries), _QUERY_TILE):
                right = self.queries[query_start : query_start + _QUERY_TILE]
                similarities = _combine_blocks([left[:, block] @ right[:, block].T for block in self.blocks]).ravel()
                hits = np.flatnonzero(similarities >= self.threshold)
                references, queries = hits // len(right) + reference_start, hits % len(right) + query_start
                selected = is_needed(references, queries)
                if self.symmetric:
                    selected &= references < queries
                if selected.any():
                    yield Matches(references[selected], queries[selected], similarities[hits[selected]])

    def _search_hash_tables(self, is_needed: PairFilter) -> Iterator[Matches]:
        """Compare each query with its neighbours among the references, sorted by a key of 64 randomly chosen signs."""
        reference_signs = _SignIndex(self.references, self.blocks)
        query_signs = reference_signs if self.queries is self.references else _SignIndex(self.queries, self.blocks)
        columns, generator = np.arange(self.queries.shape[1]), np.random.default_rng(0)
        for table in range(_TABLE_COUNT):
            key_columns = generator.choice(columns[self.blocks[table % len(self.blocks)]], 64, replace=False)
            reference_keys = reference_signs.sort_keys(key_columns)
            query_keys = reference_keys if query_signs is reference_signs else query_signs.sort_keys(key_columns)
            references, queries = _find_key_neighbours(reference_keys, query_keys)
            if self.symmetric:
                references, queries = np.minimum(references, queries), np.maximum(references, queries)
                references, queries = references[references < queries], queries[references < queries]
            for start in range(0, len(queries), _PAIR_BATCH):
                left, right = references[start : start + _PAIR_BATCH], queries[start : start + _PAIR_BATCH]
                selected = is_needed(left, right)
                left, right = left[selected], right[selected]
                selected = reference_signs.count_mismatches(left, query_signs, right) < _MAX_SIGN_MISMATCH * len(
                    columns
                )
                if selected.any():
                    yield self._verify_pairs(left[selected], right[selected])

    def _verify_pairs(self, references: Indices, queries: Indices) -> Matches:
        references, queries = np.divmod(np.unique(references * len(self.queries) + queries), len(self.queries))
        left, right = self.references[references].astype(np.float32, copy=False), self.queries[queries]
        products = [np.einsum("ij,ij->i", left[:, block], right[:, block]) for block in self.blocks]
        similarities = _combine_blocks(products)
        selected = similarities >= self.threshold
        return Matches(references[selected], queries[selected], similarities[selected])


def _combine_blocks(products: list[Floats32]) -> Floats32:
    """Return the only product, or the maximum sum of four products when an even number of them is negated."""
    if len(products) == 1:
        return products[0]
    a, b, c, d = products
    return np.maximum(np.abs(a + b) + np.abs(c + d), np.abs(a - b) + np.abs(c - d))


class _SortedKeys(NamedTuple):
    keys: NDArray[np.uint64]
    rows: Indices


class _SignIndex:
    """The sign bits of `vectors`. With several `blocks`, keys and distances are invariant to negating a block."""

    def __init__(self, vectors: Vectors, blocks: tuple[slice, ...]) -> None:
        signs = vectors > 0
        self._ignores_negation = len(blocks) > 1
        self._rows = np.flatnonzero(vectors.any(axis=1))  # zero vectors would all share one key
        self._by_column = np.ascontiguousarray(signs[self._rows].T).view(np.uint8)
        self._block_widths = [signs[:, block].shape[1] for block in blocks]
        self._block_words = [
            np.packbits(np.pad(signs[:, block], ((0, 0), (0, -width % 64))), axis=1).view(np.uint64)
            for block, width in zip(blocks, self._block_widths, strict=True)
        ]

    def sort_keys(self, key_columns: Indices) -> _SortedKeys:
        bits = self._by_column[key_columns]
        if self._ignores_negation:
            bits = bits ^ bits[-1]
        key_bytes = np.einsum("ijn,j->ni", bits.reshape(8, 8, -1), _BIT_VALUES)
        keys = np.ascontiguousarray(key_bytes).view(">u8").ravel().astype(np.uint64)
        order = np.argsort(keys)
        return _SortedKeys(keys[order], self._rows[order])

    def count_mismatches(self, rows: Indices, other: "_SignIndex", other_rows: Indices) -> Indices:
        total = np.zeros(len(rows), dtype=np.intp)
        for width, words, other_words in zip(self._block_widths, self._block_words, other._block_words, strict=True):
            counts = np.bitwise_count(words.take(rows, axis=0) ^ other_words.take(other_rows, axis=0))
            distances = np.einsum("ij->i", counts, dtype=np.intp)
            total += np.minimum(distances, width - distances) if self._ignores_negation else distances
        return total


def _find_key_neighbours(references: _SortedKeys, queries: _SortedKeys) -> tuple[Indices, Indices]:
    """Return the reference rows and query rows whose keys are close in order, share a bucket and differ in few bits."""
    positions = np.searchsorted(references.keys, queries.keys)
    reference_rows, query_rows = [], []
    for offset in range(-_NEIGHBOUR_COUNT, _NEIGHBOUR_COUNT):
        differences = references.keys.take(positions + offset, mode="clip") ^ queries.keys
        shares_bucket = differences < 1 << (64 - _BUCKET_BITS)
        hits = np.flatnonzero(shares_bucket & (np.bitwise_count(differences) <= _MAX_KEY_DISTANCE))
        reference_rows.append(references.rows.take(positions[hits] + offset, mode="clip"))
        query_rows.append(queries.rows[hits])
    return np.concatenate(reference_rows), np.concatenate(query_rows)
