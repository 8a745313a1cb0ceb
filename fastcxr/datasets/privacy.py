"""Computes the keyed hashes of patient IDs that a model stores, and manages the key file."""

import hashlib
import hmac
import os
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastcxr.exceptions import KeyFileError
from fastcxr.io.output import sync_paths
from fastcxr.tables.values import normalize_persisted_text

# Format constant: saved models hold its HMAC, to identify their key. Changing it disables their patient check.
_KEY_ID_MESSAGE = b"the name of the key"


def compute_patient_tags(patients: Sequence[str]) -> NDArray[np.bytes_]:
    """Return the keyed hash of each ID in `patients`. An empty ID gives an empty tag."""
    digests = [
        patient and hashlib.sha256(normalize_persisted_text(patient).encode()).hexdigest()[:32] for patient in patients
    ]
    return compute_keyed_hashes(digest.encode() for digest in digests)


def compute_keyed_hashes(digests: Iterable[bytes]) -> NDArray[np.bytes_]:
    """Return the truncated HMAC-SHA256 of each of `digests` under the user's secret key.

    An unkeyed or salted hash of a record number could be reversed by brute force.
    """
    key = _load_key(get_key_path())
    return np.array([digest and hmac.new(key, digest, "sha256").hexdigest()[:16] for digest in digests], dtype="S16")


def get_key_path() -> str:
    return os.environ.get("FASTCXR_KEY") or os.path.expanduser("~/.config/fastcxr/key")


def compute_key_id() -> str:
    return str(compute_keyed_hashes([_KEY_ID_MESSAGE])[0].decode())


def find_key_id() -> str | None:
    """Return `compute_key_id()`, or None if there is no usable key file. No key is created."""
    try:
        return compute_key_id() if os.path.exists(get_key_path()) else None
    except KeyFileError:
        return None


def validate_existing_key() -> None:
    """Raise KeyFileError if the key file exists but is unusable."""
    if os.path.exists(get_key_path()):
        _load_key(get_key_path())


@cache
def _load_key(key_path: str) -> bytes:
    """Return the key in `key_path`, which is created on first use."""
    if key_path.startswith("~"):
        raise KeyFileError(f"Cannot locate the key file {key_path}. Set FASTCXR_KEY to an absolute path.")
    path = Path(os.path.realpath(key_path))
    try:
        if not path.exists():
            _create_key(path)
        key = path.read_bytes().strip()
    except OSError as error:
        raise KeyFileError(
            f"Cannot create or read the key file {key_path}: {error.strerror}. A model needs the key to recognise its "
            "training patients. Set FASTCXR_KEY to a path in a writable directory."
        ) from error
    if not key:
        raise KeyFileError(
            f"Key file {key_path} is empty. Restore it from a backup, or delete it so that a new key is created. "
            "With a new key, existing models cannot recognise their training patients."
        )
    return key


def _create_key(path: Path) -> None:
    """Write a random key to `path` atomically. Only the first of several concurrent calls creates it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(6)}.partial")
    _write_random_key(temporary_path)
    try:
        with suppress(FileExistsError):
            try:
                os.link(temporary_path, path)  # unlike a rename, this never replaces a key that is in use
            except OSError:  # no hard links, as on FAT: a concurrent reader may see an empty file, which is an error
                _write_random_key(path)
    finally:
        temporary_path.unlink()
    sync_paths(path.parent)


def _write_random_key(path: Path) -> None:
    """Create `path`, readable only by its owner. Raise FileExistsError if it exists; leave no file after a failure."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as stream:
            stream.write(secrets.token_hex(32).encode())
        sync_paths(path)
    except BaseException:
        path.unlink()
        raise
