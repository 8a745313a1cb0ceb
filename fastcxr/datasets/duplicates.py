"""Finds near-duplicates by perceptual hash: rescaled, re-compressed, cropped, mirrored, rotated, inverted.

The framed half of a hash is compared under all 16 combinations of flips, transposition and inversion. The aligned half,
which finds crops, is compared as it is and mirrored: the lung finder cannot align a rotated or inverted image.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.typing import Indices
from fastcxr.features.perceptual_hash import (
    PARITY_BLOCKS,
    PARITY_ORDER,
    TRANSPOSED_ORDER,
    compute_registered_cosine,
    mirror_aligned_hashes,
)
from fastcxr.linalg.pair_search import Floats32, Matches, PairFilter, PairSearch, Vectors

Pair = tuple[int, int]
SignBits = NDArray[np.uint8]

# The cosine from which two images are duplicates, in the frame or once aligned and registered. Among 5,000 public
# X-rays, unrelated pairs reach 0.81 (phantoms 0.90), and nine duplicates in ten stay above 0.97.
_MIN_COSINE = 0.92
_MIN_SIGN_CORRELATION = 1 - 2 * float(np.arccos(_MIN_COSINE)) / np.pi  # its equivalent between two sign vectors
_MIN_CANDIDATE_COSINE, _MIN_CANDIDATE_SIGN_SCORE = 0.55, 0.65  # for a pair to be registered
_MAX_CANDIDATES = 3  # per image, so that a cluster of similar images costs linear time


class _SpanningForest:
    """Union-find over rows, which records the pairs that joined two clusters."""

    def __init__(self, row_count: int) -> None:
        self.pairs: list[Pair] = []
        self.cluster_ids = np.arange(row_count)
        self._members: dict[int, list[int]] = {}

    def are_separate(self, left: Indices, right: Indices) -> NDArray[np.bool_]:
        return np.not_equal(self.cluster_ids[left], self.cluster_ids[right])

    def add_pair(self, left: int, right: int) -> None:
        cluster_ids = {int(self.cluster_ids[left]), int(self.cluster_ids[right])}
        if len(cluster_ids) == 2:
            smaller, larger = sorted((self._members.pop(index, [index]) for index in cluster_ids), key=len)
            self.cluster_ids[smaller] = larger[0]
            larger += smaller
            self._members[larger[0]] = larger
            self.pairs.append((min(left, right), max(left, right)))

    def add_matches(self, matches: Matches) -> None:
        """Add one pair per query at a time: in a dense cluster, that makes nearly all other pairs redundant."""
        references, queries = matches.references, matches.queries
        while len(queries):
            for index in np.unique(queries, return_index=True)[1]:
                self.add_pair(int(references[index]), int(queries[index]))
            is_separate = self.are_separate(references, queries)
            references, queries = references[is_separate], queries[is_separate]


def find_exact_duplicates(fingerprints: Sequence[str]) -> list[Pair]:
    """Return a pair of the first row and a later row for each repetition of a fingerprint."""
    first_rows: dict[str, int] = {}
    return [(first_rows[key], row) for row, key in enumerate(fingerprints) if first_rows.setdefault(key, row) != row]


def find_near_duplicates(perceptual_hashes: Floats32, fingerprints: Sequence[str], patients: Indices) -> list[Pair]:
    """Return pairs of rows that are near-duplicates with different pixels: n - 1 pairs that connect each cluster of n.

    Crops are searched across patients only: once aligned, two images of one chest can be as similar as duplicates.
    """
    rows = np.sort(np.unique(fingerprints, return_index=True)[1])
    framed, aligned = np.split(perceptual_hashes[rows], 2, axis=1)
    patients, forest = patients[rows], _SpanningForest(len(rows))
    for matches in _match_framed_hashes(framed, framed, _MIN_COSINE, forest.are_separate):
        forest.add_matches(matches)

    # Without the component that all aligned chests share, few pairs are similar enough to be registered.
    mean = aligned.sum(axis=0) / (len(rows) + 50)
    residuals, has_hash = _compute_residuals(aligned, mean), np.asarray(aligned.any(axis=1))
    for is_mirrored in (False, True):
        oriented = mirror_aligned_hashes(aligned) if is_mirrored else aligned
        queries = _compute_residuals(oriented, mean) if is_mirrored else residuals
        search = PairSearch(residuals, queries, _MIN_CANDIDATE_COSINE, symmetric=not is_mirrored)
        groups = np.column_stack([forest.cluster_ids, patients])
        for reference, query, _ in zip(*search.find_nearest(_MAX_CANDIDATES, has_hash, groups), strict=True):
            if (
                forest.are_separate(reference, query)
                and compute_registered_cosine(aligned[reference], oriented[query]) >= _MIN_COSINE
            ):
                forest.add_pair(int(reference), int(query))
    return sorted((int(rows[left]), int(rows[right])) for left, right in forest.pairs)


def pack_sign_bits(perceptual_hashes: Floats32) -> SignBits:
    """Return the signs of `perceptual_hashes`, packed as one bit per value for storage in a model."""
    return np.packbits(perceptual_hashes > 0, axis=1)


def match_sign_bits(perceptual_hashes: Floats32, sign_bits: SignBits) -> Indices:
    """Return, for each row of `perceptual_hashes`, the index of a near-duplicate in `sign_bits`, or -1."""
    stored_framed, stored_aligned = _unpack_sign_bits(sign_bits)
    framed, aligned = np.split(perceptual_hashes, 2, axis=1)
    duplicate_indices = np.full(len(perceptual_hashes), -1, dtype=np.intp)

    def is_candidate_pair(_: Indices, queries: Indices) -> NDArray[np.bool_]:
        return duplicate_indices[queries] < 0

    for matches in _match_framed_hashes(stored_framed, _normalize_l1(framed), _MIN_COSINE, is_candidate_pair):
        duplicate_indices[matches.queries] = matches.references
    for oriented in (aligned, mirror_aligned_hashes(aligned)):
        min_cosines = _MIN_COSINE * np.abs(oriented).sum(axis=1) / np.sqrt(aligned.shape[1])
        search = PairSearch(stored_aligned, _normalize_l1(oriented), _MIN_CANDIDATE_SIGN_SCORE)
        for reference, query, _ in zip(*search.find_nearest(_MAX_CANDIDATES, duplicate_indices < 0), strict=True):
            stored = stored_aligned[reference].astype(np.float32)
            if (
                is_candidate_pair(reference, query)
                and compute_registered_cosine(oriented[query], stored) >= min_cosines[query]
            ):
                duplicate_indices[query] = reference
    return duplicate_indices


def find_sign_bit_duplicates(sign_bits: SignBits) -> list[Pair]:
    """Return pairs of near-duplicate rows of `sign_bits`. Unlike `find_near_duplicates`, this does not detect crops."""
    framed = _unpack_sign_bits(sign_bits)[0].astype(np.float32)
    forest = _SpanningForest(len(framed))
    for matches in _match_framed_hashes(framed, framed, _MIN_SIGN_CORRELATION * framed.shape[1], forest.are_separate):
        forest.add_matches(matches)
    return forest.pairs


def _match_framed_hashes(
    references: Vectors, queries: Floats32, threshold: float, is_candidate_pair: PairFilter
) -> Iterator[Matches]:
    """Yield the matches under any flip, quarter turn or inversion of the query."""
    ordered = references.take(PARITY_ORDER, axis=1)
    for columns in (PARITY_ORDER, TRANSPOSED_ORDER[PARITY_ORDER]):
        search = PairSearch(ordered, queries.take(columns, axis=1), threshold, PARITY_BLOCKS, queries is references)
        yield from search.iterate_matches(is_candidate_pair)


def _compute_residuals(aligned: Floats32, mean: Floats32) -> Floats32:
    residuals = (aligned - mean) * aligned.any(axis=1, keepdims=True)
    residuals /= np.sqrt(np.einsum("ij,ij->i", residuals, residuals))[:, None] + 1e-9
    return residuals


def _normalize_l1(vectors: Floats32) -> Floats32:
    """Scale each row so that its product with its signs is 1. Its product with other signs then estimates a cosine."""
    return vectors / (np.abs(vectors).sum(axis=1, keepdims=True) + 1e-9)


def _unpack_sign_bits(sign_bits: SignBits) -> tuple[NDArray[np.int8], NDArray[np.int8]]:
    """Return the framed and aligned halves as -1 and 1. A half that format 1 did not store is 0."""
    width = len(PARITY_ORDER)
    bits = np.unpackbits(sign_bits, axis=1, count=2 * width).view(np.int8).reshape(len(sign_bits), 2, width)
    signs = (2 * bits - 1) * bits.any(axis=2, keepdims=True)
    return signs[:, 0], signs[:, 1]
