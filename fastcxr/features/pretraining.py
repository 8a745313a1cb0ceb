"""The hashes by which a pretrained feature declares the images that shaped its weights, so that none is ever tested."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from fastcxr._utils.typing import Indices, StrPath

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FINGERPRINT_DIGITS = 16  # hexadecimal; the leading 64 bits


@dataclass(frozen=True)
class Collection:
    """A public image collection whose patients are numbered. The patterns are case-insensitive regular expressions."""

    name: str
    name_pattern: str  # matches the collection's name in a source column, or before the number in a patient ID
    file_stem_pattern: str  # matches the start of its file names; the only group is the patient number


NIH_COLLECTION = Collection(
    name="NIH ChestX-ray14",
    name_pattern=r"nih(?:cc)?|chest[-_ ]?x[-_ ]?ray[-_ ]?(?:8|14)|cxr[-_ ]?(?:8|14)",
    file_stem_pattern=r"(000\d{5})_\d{3}",
)


@dataclass(frozen=True, eq=False)
class PretrainingHashes:
    """The hashes and patient number of each pretraining image. They describe public data, so they are not keyed."""

    collection: Collection
    fingerprints: NDArray[np.uint64]  # from `truncate_fingerprints`
    sign_bits: NDArray[np.uint8]  # of the perceptual hashes
    patient_numbers: NDArray[np.int32]

    def find_fingerprints(self, fingerprints: Sequence[str]) -> Indices:
        """Return the index of the pretraining image that has each of `fingerprints`, or -1."""
        keys, order = truncate_fingerprints(fingerprints), np.argsort(self.fingerprints)
        indices = order.take(np.searchsorted(self.fingerprints, keys, sorter=order), mode="clip")
        return np.where(self.fingerprints[indices] == keys, indices, -1)


@runtime_checkable
class PretrainedFeature(Protocol):
    """A `Feature` whose weights were fitted on, or selected with, images that a user's dataset may contain."""

    def load_pretraining_hashes(self) -> PretrainingHashes:
        """Return the hashes of those images. Features that share their weights should return the same object."""
        ...


def collect_pretraining_hashes(features: Iterable[object]) -> list[PretrainingHashes]:
    """Return the distinct hashes that `features` declare."""
    pretrained_features = (feature for feature in features if isinstance(feature, PretrainedFeature))
    return list(dict.fromkeys(feature.load_pretraining_hashes() for feature in pretrained_features))


def truncate_fingerprints(fingerprints: Sequence[str]) -> NDArray[np.uint64]:
    """Return the leading bits of each hexadecimal pixel fingerprint. An unreadable image, which has none, gives 0."""
    return np.array([int(fingerprint[:_FINGERPRINT_DIGITS] or "0", 16) for fingerprint in fingerprints], np.uint64)


def write_hash_file(path: StrPath, hashes: PretrainingHashes) -> None:
    np.savez_compressed(
        path, fingerprints=hashes.fingerprints, sign_bits=hashes.sign_bits, patient_numbers=hashes.patient_numbers
    )


@cache
def read_hash_file(path: Path, collection: Collection) -> PretrainingHashes:
    """Return the hashes that `write_hash_file` wrote to `path`, which describe images of `collection`."""
    with np.load(path) as arrays:
        return PretrainingHashes(collection, arrays["fingerprints"], arrays["sign_bits"], arrays["patient_numbers"])
