"""Creates one storage client per process and bucket, and sends requests through it."""

import threading
from collections.abc import Callable
from typing import TypeVar

from fastcxr._utils.messages import require_extra
from fastcxr.exceptions import StorageError
from fastcxr.io.remote.errors import AccessDeniedError, call_with_retries
from fastcxr.io.remote.tasks import ProcessLocal
from fastcxr.io.remote.types import Client
from fastcxr.io.urls import S3_PROTOCOLS, split_url

Result = TypeVar("Result")

_clients: ProcessLocal[dict[tuple[str, str], Client]] = ProcessLocal(dict)  # by protocol and authority
_creation_lock = ProcessLocal(threading.Lock)


def send_request(url: str, request: Callable[[Client], Result], is_denial_expected: bool = False) -> Result:
    """Return `request(client)` for the client of `url`, with retries."""
    key = split_url(url)[:2]

    def send_once() -> Result:
        with _creation_lock.get():
            if (client := _clients.get().get(key)) is None:
                client = _clients.get()[key] = _create_client(url)
        return request(client)

    try:
        return call_with_retries(send_once, url)
    except StorageError as error:
        if not (is_denial_expected and isinstance(error, AccessDeniedError)):
            _clients.get().pop(key, None)  # so that the next call reads the credentials and the endpoint again
        raise


def discard_clients() -> None:
    _clients.get().clear()


def _create_client(url: str) -> Client:
    protocol = split_url(url).protocol
    is_s3 = protocol in S3_PROTOCOLS
    for module in ("fsspec", "s3fs", "obstore") if is_s3 else ("fsspec",):
        require_extra("s3", module, f"Reading {protocol}:// URLs")
    if is_s3:
        from fastcxr.io.remote.s3_client import S3Client

        return S3Client(url)
    from fastcxr.io.remote.fsspec_client import FsspecClient

    return FsspecClient(url)
