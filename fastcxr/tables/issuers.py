"""Qualifies patient IDs with their issuer.

A PatientID is unique only within its issuer (PS3.3 C.7.1.1). A missing issuer matches any other.
"""

from collections import defaultdict
from collections.abc import Sequence

from fastcxr.tables.values import normalize_identifier

ISSUER_SEPARATOR = "^^^"  # as in HL7's CX type


def qualify_ambiguous_ids(patient_ids: Sequence[str], issuers: Sequence[str]) -> list[str]:
    """Append its issuer to each ID that occurs under several issuers. `issuers` is empty or has one per ID."""
    if len(set(issuers) - {""}) < 2:
        return list(patient_ids)
    compute_id_keys = list(map(normalize_identifier, patient_ids))
    issuers_by_id = defaultdict(set)
    for id_key, issuer in zip(compute_id_keys, issuers, strict=True):
        if id_key and issuer:
            issuers_by_id[id_key].add(issuer)
    return [
        f"{patient_id}{ISSUER_SEPARATOR}{issuer}" if issuer and len(issuers_by_id[id_key]) > 1 else patient_id
        for patient_id, id_key, issuer in zip(patient_ids, compute_id_keys, issuers, strict=True)
    ]


def remove_issuer(patient_id: str) -> str:
    return patient_id.partition(ISSUER_SEPARATOR)[0]
