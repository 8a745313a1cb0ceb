"""An S3 client that sends requests with obstore, which needs a fifth of the CPU time of s3fs and releases the GIL.

s3fs defines the behaviour. It repeats each request that obstore fails, which covers the keys and endpoints that obstore
does not support, and gives the error code of a real failure.
"""

import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from pickle import PickleBuffer
from typing import Any, TypeVar

import botocore.session
import obstore
import obstore.exceptions
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError
from obstore.store import S3Store

from fastcxr.io.remote import errors
from fastcxr.io.remote.fsspec_client import FsspecClient, get_configured_options
from fastcxr.io.remote.types import Client, Content, Entries, ObjectInfo
from fastcxr.io.urls import split_url

Result = TypeVar("Result")

_SUPPORTED_OPTIONS = {"anon", "profile", "key", "secret", "token", "endpoint_url", "client_kwargs"}
_SUPPORTED_CLIENT_OPTIONS = {"endpoint_url", "region_name"}
_DEFAULT_ENDPOINT = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")
_MAX_INITIAL_FAILURES = 8  # of requests that s3fs then completed
_CREDENTIAL_LIFETIME = timedelta(minutes=6)  # obstore asks again 5 minutes before the end
_IMPORTING_PROCESS_ID = os.getpid()  # obstore's threads do not survive a fork


class S3Client:
    """Implements `Client` for the bucket of `url`."""

    def __init__(self, url: str) -> None:
        self._url, self._lock = url, threading.Lock()
        self._has_succeeded, self._failure_count = False, 0
        self._obstore_client: _ObstoreClient | None = None
        options = get_configured_options("s3")
        client_options = options.get("client_kwargs", {})
        has_supported_options = set(options) <= _SUPPORTED_OPTIONS and set(client_options) <= _SUPPORTED_CLIENT_OPTIONS
        if has_supported_options and os.getpid() == _IMPORTING_PROCESS_ID:
            with suppress(obstore.exceptions.BaseError):
                self._obstore_client = _ObstoreClient(_create_store(split_url(url).authority, options))

    def read_info(self, url: str) -> ObjectInfo:
        # A listing follows a missing object, and reports a missing bucket.
        return self._send_request(lambda client: client.read_info(url), final_errors=(FileNotFoundError,))

    def list_entries(self, url: str, is_recursive: bool) -> Entries:
        return self._send_request(lambda client: client.list_entries(url, is_recursive))

    def read_object(self, url: str, max_bytes: int, listed_info: ObjectInfo | None) -> Content:
        return self._send_request(lambda client: client.read_object(url, max_bytes, listed_info))

    def read_range(self, url: str, start: int, stop: int) -> tuple[ObjectInfo, bytes]:
        return self._send_request(lambda client: client.read_range(url, start, stop))

    @cached_property
    def _s3fs_client(self) -> FsspecClient:
        return FsspecClient(self._url)

    def _send_request(
        self, request: Callable[[Client], Result], final_errors: tuple[type[Exception], ...] = ()
    ) -> Result:
        if self._obstore_client and (self._has_succeeded or self._failure_count < _MAX_INITIAL_FAILURES):
            try:
                result = request(self._obstore_client)
            except Exception as error:
                if isinstance(error, final_errors):
                    raise
            else:
                self._has_succeeded = True
                return result
        with self._lock:
            s3fs_client = self._s3fs_client
        result = request(s3fs_client)
        self._failure_count += 1
        return result


def _create_store(bucket: str, options: Mapping[str, Any]) -> S3Store:
    """Return a store with the endpoint, region and credentials that s3fs would derive from `options`."""
    is_anonymous = bool(options.get("anon"))
    session = botocore.session.Session(profile=options.get("profile"))
    if options.get("key"):
        session.set_credentials(options["key"], options.get("secret"), options.get("token"))
    credentials = None if is_anonymous else session.get_credentials()
    if credentials is None and not is_anonymous:
        raise NoCredentialsError
    config = Config(
        connect_timeout=errors.CONNECT_TIMEOUT_SECONDS,
        read_timeout=errors.READ_TIMEOUT_SECONDS,
        retries={"total_max_attempts": 1},
        signature_version=UNSIGNED if is_anonymous else None,
    )
    client_options = {"endpoint_url": options.get("endpoint_url")} | options.get("client_kwargs", {})
    client = session.create_client("s3", config=config, **client_options)
    endpoint, region = client.meta.endpoint_url, client.meta.region_name or "us-east-1"
    if _DEFAULT_ENDPOINT.fullmatch(endpoint):  # unlike botocore, obstore follows no redirect to the bucket's region
        try:
            response = client.head_bucket(Bucket=bucket)
        except ClientError as error:
            response = error.response
        region = response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", "us-east-1")
        endpoint = f"https://s3.{region}.amazonaws.com"
    client.close()

    def get_credentials() -> Any:
        assert credentials is not None
        current = credentials.get_frozen_credentials()  # botocore renews temporary credentials
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.now(UTC) + _CREDENTIAL_LIFETIME,
        }

    http_options: Any = {
        "allow_http": endpoint.startswith("http://"),
        "connect_timeout": timedelta(seconds=errors.CONNECT_TIMEOUT_SECONDS),
        "read_timeout": timedelta(seconds=errors.READ_TIMEOUT_SECONDS),
        "timeout": timedelta(hours=1),
    }
    if endpoint.startswith("https://") and (ca_bundle := session.get_config_variable("ca_bundle")):
        with suppress(OSError):
            http_options["root_certificate"] = Path(ca_bundle).read_bytes()
    return S3Store(
        bucket,
        endpoint=endpoint,
        region=region,
        virtual_hosted_style_request=False,
        skip_signature=is_anonymous,
        credential_provider=None if is_anonymous else get_credentials,
        client_options=http_options,
        retry_config={"max_retries": 0},
    )


class _ObstoreClient:
    def __init__(self, store: S3Store) -> None:
        self._store = store

    def read_info(self, url: str) -> ObjectInfo:
        return _convert_metadata(obstore.head(self._store, _get_key(url)))

    def list_entries(self, url: str, is_recursive: bool) -> Entries:
        key = _get_key(url)
        entries: Entries
        if is_recursive:
            objects, entries = obstore.list(self._store, key or None).collect(), {}
        else:
            listing = obstore.list_with_delimiter(self._store, key or None)
            objects, entries = listing["objects"], dict.fromkeys(listing["common_prefixes"])
        entries |= {metadata["path"]: _convert_metadata(metadata) for metadata in objects}
        prefix = key and f"{key}/"
        return {path.removeprefix(prefix): info for path, info in entries.items() if path.startswith(prefix)}

    def read_object(self, url: str, max_bytes: int, listed_info: ObjectInfo | None) -> Content:
        response = obstore.get(self._store, _get_key(url))
        info = _convert_metadata(response.meta)
        if info.size > max_bytes:
            return Content(info, None)
        if len(data := response.bytes()) != info.size:
            raise errors.TruncatedResponseError
        return Content(info, PickleBuffer(data))

    def read_range(self, url: str, start: int, stop: int) -> tuple[ObjectInfo, bytes]:
        response = obstore.get(self._store, _get_key(url), options={"range": (start, stop)})
        return _convert_metadata(response.meta), response.bytes().to_bytes()


def _get_key(url: str) -> str:
    if (key := split_url(url).key) != key.strip("/"):
        raise NotImplementedError("obstore removes a leading or trailing slash from a key.")
    return key


def _convert_metadata(metadata: Mapping[str, Any]) -> ObjectInfo:
    return ObjectInfo(metadata["size"], (metadata["e_tag"] or str(metadata["last_modified"].timestamp())).strip('"'))
