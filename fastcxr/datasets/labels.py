"""Parses and compares the labels and patient IDs of a dataset."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.label_tables import NEGATIONS, find_presence_column
from fastcxr.datasets.schema import get_column_type
from fastcxr.exceptions import InputError
from fastcxr.tables.values import (
    BINARY_LABELS,
    is_missing,
    is_plus_grade,
    normalize_category,
    normalize_identifier,
    normalize_name,
)

_UNCERTAIN_LABELS = {
    *("tbd", "todo", "pending", "unlabelled", "unlabeled", "uncertain", "unsure", "unclear", "equivocal"),
    *("indeterminate", "inconclusive", "undetermined", "nottested", "notdone", "unread", "maybe", "possible"),
    *("probable", "suspected"),
}
_PENDING_LABEL = re.compile(
    r"(await|waiting|pending).*|.+(pending|awaited)|no(report|result|label|data)s?(yet|available)?"
    r"|(not(yet)?|un|tobe)(reported|read|reviewed|assessed|recorded|labell?ed|specified|stated|determined|tested)(yet)?"
)
_NEGATING_PREFIXES = {"a", "ab", "an", "fe", "in", "no", "non", "un"}  # as prefixes
_SYNONYMS = [{"1", "y", "yes", "t", "true", "pos", "positive"}, {"covid", "covid19", "sarscov2", "2019ncov", "corona"}]

_HAS_PATIENT_FILTER = 'patient != ""'


def split_labels(dataset: Dataset) -> list[tuple[str, ...]]:
    """Return the labels of each row, each in its most frequent variant. An empty value gives the single label ""."""
    values, separator = dataset.role("label"), dataset.label_separator
    if values is None:
        raise InputError(
            f"No labels were found in {dataset.origin}. Put each class in a subdirectory, or set "
            f"{format_parameter('label_column')} to a manifest column. The columns are: "
            f"{format_truncated_list(dataset.table.columns, 40)}."
        )
    parts = {
        value: [part.strip() for part in (value.split(separator) if separator else [value]) if part.strip()] or [""]
        for value in set(values)
    }
    canonical_by_key: dict[str, str] = {}
    counts = Counter(part for value in values for part in parts[value])
    canonical_labels = {
        label: canonical_by_key.setdefault(normalize_category(label), label) for label, _ in counts.most_common()
    }
    _reject_conflicting_binary_columns(dataset, set(map(normalize_name, canonical_labels)))
    variants = defaultdict(list)
    for label, canonical_label in canonical_labels.items():
        variants[canonical_label].append(repr(label))
    if merges := [" = ".join(spellings) for spellings in variants.values() if len(spellings) > 1]:
        log.info(format_message("Merged the spellings of labels: {}.", mark_public(format_truncated_list(merges))))
    labels = {
        value: tuple(dict.fromkeys(canonical_labels[part] for part in value_labels))
        for value, value_labels in parts.items()
    }
    return [labels[value] for value in values]


def _reject_conflicting_binary_columns(dataset: Dataset, labels: set[str]) -> None:
    """Raise InputError if merged rows differ in a binary column, which may mark some of their findings as absent."""
    separator = dataset.label_separator
    for name, values in dataset.table.columns.items() if separator else ():
        if name in (*dataset.roles.values(), find_presence_column(dataset.table)) or normalize_name(name) in labels:
            continue
        if len(distinct := set(values)) > 20 or get_column_type(name):
            continue
        parts = [set(map(normalize_category, value.split(separator))) - {"", "-1"} for value in distinct]
        if all(keys <= BINARY_LABELS.keys() for keys in parts) and any(
            len(set(map(BINARY_LABELS.get, keys))) > 1 for keys in parts
        ):
            raise InputError(
                f"Rows with the same path differ in the binary column {name!r}. If it indicates whether the "
                "row's finding is present, rename it to 'present'. Otherwise, remove it."
            )


def is_unknown_label(label: str) -> bool:
    """Return whether `label` is missing or uncertain. `+`, `++` and `-` are results; `+/-` and `-1` are uncertain."""
    key, name = normalize_category(label), normalize_name(label)
    if not name:
        return key != "-" and set(key.strip("()")) != {"+"}
    return (
        key == "-1"
        or is_missing(key)
        or is_missing(name)
        or name in _UNCERTAIN_LABELS
        or bool(_PENDING_LABEL.fullmatch(name))
    )


def is_similar_label(label: str, other: str) -> bool:
    """Return whether `label` is probably a variant or a subtype of `other`."""
    if is_plus_grade(label) and is_plus_grade(other):
        return not is_unknown_label(label)
    words, other_words = (
        re.findall(r"[^\W\d_]+|\d+", normalize_category(text).replace("ies", "y")) for text in (label, other)
    )
    joined, other_joined = "".join(words), "".join(other_words)
    numbers = [{int(word) for word in tokens if word.isdecimal()} for tokens in (words, other_words)]
    if (set(words) ^ set(other_words)) & NEGATIONS or normalize_category(label) == "-1" or not (words and other_words):
        return False
    if joined == other_joined or any({joined, other_joined} <= synonyms for synonyms in _SYNONYMS):
        return True
    if all(numbers) and numbers[0] != numbers[1]:  # grade 1 and grade 2
        return False
    if (
        all(any(_contains_term(word, part) for word in words) for part in other_words)
        or other_words[: len(words)] == words
    ):
        return True
    return len(words) == len(other_words) and all(map(_is_typo, words, other_words))


def _contains_term(word: str, term: str) -> bool:
    """Return whether `word` contains `term` without a negating affix: "bronchopneumonia" does, "abnormal" does not."""
    prefix, match, suffix = word.partition(term)
    return word == term or (len(match) > 3 and prefix not in _NEGATING_PREFIXES | NEGATIONS and suffix not in NEGATIONS)


def _is_typo(word: str, other: str) -> bool:
    short, long = sorted((word, other), key=len)
    is_antonym = long.endswith(short) and long.removesuffix(short) in _NEGATING_PREFIXES
    return word == other or (len(short) > 3 and not is_antonym and SequenceMatcher(None, word, other).ratio() >= 0.8)


def encode_patients(dataset: Dataset) -> NDArray[np.intp]:
    """Return the patient index of each row, in order of appearance, or the row index if there is no patient column."""
    values = dataset.role("patient")
    if values is None:
        log.warning(
            format_message(
                "The dataset has no patient column, so each image is treated as a separate patient. If a "
                "patient has several images, scores and probabilities will be optimistically biased. Use a "
                "manifest with a 'patient' column."
            )
        )
        return np.arange(len(dataset))
    keys = {value: normalize_identifier(value) for value in set(values) if not is_missing(value)}
    if missing_rows := [row for row, value in enumerate(values) if value not in keys]:
        raise InputError(
            f"The patient ID is missing in {format_count(len(missing_rows), 'row')}: "
            f"{format_truncated_list(map(dataset.format_row, missing_rows), 3)}. Add the IDs, or exclude "
            f"these rows with {format_parameter('where', _HAS_PATIENT_FILTER)}."
        )
    index_by_key: dict[str, int] = {}
    return np.array([index_by_key.setdefault(keys[value], len(index_by_key)) for value in values], dtype=np.intp)


def merge_groups(groups: NDArray[np.intp], pairs: Sequence[tuple[int, int]]) -> NDArray[np.intp]:
    """Merge the `groups` of each of the row `pairs`, and return consecutive group indices from 0."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = groups[np.array(pairs, dtype=np.intp).reshape(-1, 2).T]
    adjacency = coo_array((np.ones(len(pairs)), edges), shape=(groups.max() + 1,) * 2)
    _, components = connected_components(adjacency, directed=False)
    return np.unique(components[groups], return_inverse=True)[1]
