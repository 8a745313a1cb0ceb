"""Applies `map_labels` to a dataset's labels, and rejects ambiguous labels that would count as negative."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.label_tables import is_no_finding_label
from fastcxr.datasets.labels import is_similar_label, is_unknown_label, split_labels
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.tables.values import find_missing_values, normalize_category

RowLabels = tuple[str, ...]  # the labels of one row

_CANDIDATE_SEPARATORS = (*",;/+&", " and ")


class _Ambiguity(NamedTuple):
    """The reason why a label may not be negative."""

    reason: str  # completes a sentence whose subject is the label
    similar_positive: str = ""  # the positive label that it resembles, if any


_POSSIBLY_MISSING = _Ambiguity("may denote a missing value")


def is_mapped(label: str, label_map: Mapping[str, str]) -> bool:
    """Return whether `label` is a key of `label_map`, after normalisation."""
    return normalize_category(label) in map(normalize_category, label_map)


def apply_label_map(
    labels: Collection[str], label_map: Mapping[str, str], known_names: Sequence[str] = ()
) -> dict[str, str]:
    """Return the mapped name of each of `labels`, in its canonical form: that of `known_names`, else of `labels`."""
    normalized_map = {normalize_category(old): new.strip() for old, new in label_map.items()}
    canonical_names = {normalize_category(name): name for name in (*normalized_map.values(), *labels, *known_names)}
    mapped_names = {}
    for label in labels:
        mapped_name = normalized_map.get(normalize_category(label), label)
        mapped_names[label] = canonical_names[normalize_category(mapped_name)]
    return mapped_names


def warn_about_unused_mappings(labels: Iterable[str], label_map: Mapping[str, str]) -> None:
    """Log a warning if a key of `label_map` matches none of `labels`."""
    if unused_keys := set(map(normalize_category, label_map)) - set(map(normalize_category, labels)):
        log.warning(
            format_message(
                "No row has the label {}, so its entry in {} has no effect.",
                mark_public(format_truncated_list(map(repr, sorted(unused_keys)))),
                format_parameter("map_labels"),
            )
        )


class MappedLabels:
    """The labels of `dataset`, before and after `label_map`. `known_names` are those of a fitted encoder.

    Attributes
    ----------
    row_labels : the original labels of each row
    counts : the number of rows with each original label
    mapped_names : the name to which each original label maps, or "" if its rows are excluded
    included_rows : the mapped names of each distinct value of `row_labels` that is not excluded
    """

    def __init__(self, dataset: Dataset, label_map: Mapping[str, str], known_names: Sequence[str]) -> None:
        self.label_map, self.known_names = label_map, known_names
        self.row_labels = split_labels(dataset)
        self.counts = Counter(label for labels in self.row_labels for label in labels)
        self.mapped_names = apply_label_map(self.counts, label_map, known_names)
        if not known_names:
            warn_about_unused_mappings(self.counts, label_map)
        if "" in self.counts and not is_mapped("", label_map):
            empty_rows = [row for row, labels in enumerate(self.row_labels) if labels == ("",)]
            raise InputError(
                f"The label is empty in {format_count(len(empty_rows), 'row')}: "
                f"{format_truncated_list(map(dataset.format_row, empty_rows), 3)}. Add the labels, exclude those rows "
                f"with {format_parameter('map_labels', {'': ''})}, or map them to a class, as in "
                f"{format_parameter('map_labels', {'': 'normal'})}."
            )
        self.included_rows = {
            labels: {self.mapped_names[label] for label in labels}
            for labels in set(self.row_labels)
            if all(map(self.mapped_names.get, labels))
        }
        if not self.included_rows:
            raise ParameterError(
                f"Every row is excluded by {format_parameter('map_labels')}. Map at least one label to a class."
            )

    @property
    def names(self) -> set[str]:
        """The mapped names that occur in the included rows."""
        return set().union(*self.included_rows.values())

    def resolve_names(self, requested_names: Sequence[str]) -> tuple[str, ...]:
        """Return the element of `names` that matches each of `requested_names`. Raise InputError if there is none."""
        canonical_names = {normalize_category(name): name for name in self.names}
        for requested_name in requested_names:
            if normalize_category(requested_name) in canonical_names:
                continue
            for name in sorted(self.names):
                _reject_unsplit_label(name, [requested_name])
            raise InputError(
                f"No row has the label {requested_name!r}. "
                f"The labels are: {format_truncated_list(sorted(self.names), 30)}."
            )
        return tuple(dict.fromkeys(canonical_names[normalize_category(name)] for name in requested_names))

    def validate_negative_labels(
        self, positives: Sequence[str], training_labels: Sequence[str] | None, is_multilabel: bool = False
    ) -> None:
        """Raise InputError if an ambiguous label would count as negative for `positives`.

        With `is_multilabel`, each of `positives` is a separate positive class.
        """
        ambiguities = self._find_ambiguities(positives, training_labels, is_multilabel)
        if not ambiguities:
            return
        reasons = (
            f"{label!r} ({format_count(self.counts[label], 'row')}) {ambiguity.reason}"
            for label, ambiguity in ambiguities.items()
        )
        example = next(iter(ambiguities))
        positive = ambiguities[example].similar_positive or ("FINDING" if is_multilabel else positives[0])
        raise InputError(
            f"Ambiguous labels would count as negative: {format_truncated_list(reasons, 20)}. Map each explicitly: "
            f"{format_parameter('map_labels', {example: positive})} makes it positive, "
            f"{format_parameter('map_labels', {example: ''})} excludes its rows, and "
            f"{format_parameter('map_labels', {example: example})} keeps it negative."
        )

    def _find_ambiguities(
        self, positives: Sequence[str], training_labels: Sequence[str] | None, is_multilabel: bool
    ) -> dict[str, _Ambiguity]:
        """Return the ambiguity of each label that would count as negative for `positives` but may not be."""
        ambiguities: dict[str, _Ambiguity] = {}
        positive_classes = [[name] for name in positives] if is_multilabel else [positives]
        for class_labels in positive_classes:
            negative_rows = (labels for labels, names in self.included_rows.items() if names.isdisjoint(class_labels))
            negative_labels = {label for labels in negative_rows for label in labels}
            all_labels = [*negative_labels, *class_labels]
            is_sign_coded = set(map(normalize_category, all_labels)) == {"1", "-1"}
            # A dash is the negative label only if the column is sign-coded, or has no other negative label.
            placeholders = find_missing_values(all_labels) if len(negative_labels) > 1 else set()
            for label in sorted(negative_labels):
                ambiguity = self._detect_ambiguity(label, class_labels, training_labels, is_sign_coded, is_multilabel)
                if label in placeholders and not ambiguity and not is_mapped(label, self.label_map):
                    ambiguity = _POSSIBLY_MISSING
                # Similarity to a positive label takes precedence over the other reasons.
                if ambiguity and not (label in ambiguities and ambiguities[label].similar_positive):
                    ambiguities[label] = ambiguity
        return ambiguities

    def _detect_ambiguity(
        self,
        label: str,
        positives: Sequence[str],
        training_labels: Sequence[str] | None,
        is_sign_coded: bool,
        is_multilabel: bool,
    ) -> _Ambiguity | None:
        """Return why `label` may not be negative for `positives`, or None if it is unambiguous."""
        name, has_mapping = self.mapped_names[label], is_mapped(label, self.label_map)
        if has_mapping and normalize_category(name) == normalize_category(label):
            return None
        _reject_unsplit_label(name, positives)
        seen_labels = map(normalize_category, (*(training_labels or ()), *self.known_names))
        is_unseen = not has_mapping and normalize_category(label) not in seen_labels
        # For a fitted model, an unseen "Effusion" may also mean its "Pleural Effusion".
        is_unseen_finding = is_multilabel and bool(self.known_names) and is_unseen
        for positive in positives:
            if is_similar_label(name, positive) or (is_unseen_finding and is_similar_label(positive, name)):
                return _Ambiguity(f"is similar to {positive!r}", positive)
        if is_unknown_label(name) and not is_sign_coded:
            return _POSSIBLY_MISSING
        if training_labels is not None and is_unseen and not (is_multilabel and is_no_finding_label(name)):
            return _Ambiguity("is not among the training labels")
        return None

    def log_excluded_rows(self) -> None:
        """Log the number of rows that the label map excludes, by label."""
        excluded_labels = [
            f"{label!r} ({count:,})" for label, count in self.counts.items() if not self.mapped_names[label]
        ]
        if excluded_labels:
            row_count = sum(labels not in self.included_rows for labels in self.row_labels)
            log.info(
                format_message(
                    "Excluded {} by label: {}.",
                    format_count(row_count, "row"),
                    mark_public(format_truncated_list(excluded_labels, 30)),
                )
            )


def _reject_unsplit_label(label: str, positives: Sequence[str]) -> None:
    """Raise InputError if `label` is a delimited list that contains one of `positives`."""
    for positive in positives:
        for separator in _CANDIDATE_SEPARATORS:
            items = [item for item in label.split(separator) if item]
            if len(items) > 1 and normalize_category(positive) in map(normalize_category, items):
                raise InputError(
                    f"The label {label!r} appears to be a list of findings that contains {positive!r}, but would count "
                    f"as negative. Add {format_parameter('label_separator', separator)}, or map the label with "
                    f"{format_parameter('map_labels')}."
                )
