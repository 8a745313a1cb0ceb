"""Replaces identifying values in tables by pseudonyms, so that no output contains them.

Pseudonyms, such as hidden-patient-12, are numbered in order of appearance. They are not derived from the IDs, because a
hash of a record number can be reversed by brute force. The real values stay in memory. For a table loaded from a store
or a file, they are read from the images' DICOM tags when a comparison needs them.
"""

import re
from collections.abc import Iterable, Sequence

from fastcxr.io.dicom.tags import IDENTIFYING_TAGS, read_tags
from fastcxr.tables.issuers import ISSUER_SEPARATOR, qualify_ambiguous_ids
from fastcxr.tables.values import normalize_identifier

# Format constant: stores and manifests contain pseudonyms with this prefix, so it must never change.
_PSEUDONYM_PREFIX = "hidden-"
_PSEUDONYM = re.compile(_PSEUDONYM_PREFIX + r"(\w+)-\d+")


def has_pseudonyms(values: Iterable[str]) -> bool:
    return any(map(_PSEUDONYM.fullmatch, values))


class PseudonymMap:
    """Maps pseudonyms to real values. Unknown ones are located in `columns` and read from the files at `paths`."""

    def __init__(self, columns: Iterable[list[str]] = (), paths: Sequence[str] = ()) -> None:
        self._real_values: dict[str, str] = {}
        self._issuers: dict[str, str] = {}  # by pseudonym
        self._columns, self._paths = list(columns), paths

    def pseudonymize(self, id_type: str, values: Sequence[str], issuers: Sequence[str] = ()) -> list[str]:
        """Return a pseudonym for each non-empty item of `values`. Call this at most once per `id_type`.

        Equal IDs with different `issuers` get different pseudonyms.
        """
        qualified_ids = qualify_ambiguous_ids(values, issuers)
        pseudonyms, pseudonym_by_key = {"": ""}, dict[str, str]()
        for qualified_id, value in dict(zip(qualified_ids, values, strict=True)).items():
            if value:
                next_pseudonym = f"{_PSEUDONYM_PREFIX}{id_type}-{len(pseudonym_by_key) + 1}"
                pseudonym = pseudonym_by_key.setdefault(normalize_identifier(qualified_id), next_pseudonym)
                pseudonyms[qualified_id] = pseudonym
                self._real_values.setdefault(pseudonym, value)
        column = [pseudonyms[qualified_id] for qualified_id in qualified_ids]
        self._issuers |= {pseudonym: issuer for pseudonym, issuer in zip(column, issuers, strict=False) if issuer}
        return column

    def get_issuers(self, values: list[str]) -> list[str]:
        """Return the issuer of each pseudonym or qualified ID, or "" if it is unknown."""
        self.resolve_values(values)
        return [self._issuers.get(value) or value.partition(ISSUER_SEPARATOR)[2] for value in values]

    def resolve_qualified(self, values: list[str]) -> list[str]:
        """Return the real values, with the issuer appended where it distinguishes two patients."""
        return qualify_ambiguous_ids(self.resolve_values(values), self.get_issuers(values))

    def resolve_values(self, values: list[str]) -> list[str]:
        """Return the real value of each of `values`. A pseudonym whose files are missing is returned unchanged."""
        matches = (_PSEUDONYM.fullmatch(value) for value in set(values) if value not in self._real_values)
        if id_types := {match[0]: match[1] for match in matches if match and match[1] in IDENTIFYING_TAGS}:
            self._read_real_values(id_types)
        return [self._real_values.get(value, value) for value in values]

    def _read_real_values(self, id_types: dict[str, str]) -> None:
        occurrences = [
            (value, row) for values in self._columns for row, value in enumerate(values) if value in id_types
        ]
        tags = read_tags([self._paths[row] for _, row in occurrences])
        for index, (value, _) in enumerate(occurrences):
            if id_types[value] in tags and (real_value := tags[id_types[value]][index]):
                self._real_values.setdefault(value, real_value)
                if (
                    id_types[value] == "patient"
                    and "patient_issuer" in tags
                    and (issuer := tags["patient_issuer"][index])
                ):
                    self._issuers[value] = issuer
