"""A storage client for any protocol of fsspec."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from typing import Any

import fsspec

from fastcxr.exceptions import MissingDependencyError, StorageError
from fastcxr.io.remote import errors
from fastcxr.io.remote.types import Content, Entries, ObjectInfo
from fastcxr.io.urls import OBJECT_STORAGE_PROTOCOLS, S3_PROTOCOLS, is_http_url, split_url

# In order of preference. Each implementation has its own names.
_VERSION_KEYS = ("ETag", "etag", "mtime", "LastModified", "last_modified", "Last-Modified", "modify")


def get_configured_options(protocol: str) -> dict[str, Any]:
    """Return the options for `protocol` from fsspec's configuration files and environment variables."""
    options: dict[str, Any] = {}
    for name in S3_PROTOCOLS if protocol in S3_PROTOCOLS else ("http", "https") if "http" in protocol else (protocol,):
        options |= fsspec.config.conf.get(name, {})
    return options


def _create_file_system(url: str) -> fsspec.AbstractFileSystem:
    """Return an uncached file system for `url`, with timeouts, and without retries of its own where possible."""
    protocol, authority, _ = split_url(url)
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise MissingDependencyError(f"Reading {protocol}:// URLs requires another package: {error}.") from None
    except ValueError:
        raise StorageError(f"fsspec does not know the protocol {protocol}:// of {url}. Check the URL.") from None
    configured_options, options = get_configured_options(protocol), dict[str, object]()
    if protocol in S3_PROTOCOLS:
        defaults = {
            "connect_timeout": errors.CONNECT_TIMEOUT_SECONDS,
            "read_timeout": errors.READ_TIMEOUT_SECONDS,
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 64,
        }
        options["config_kwargs"] = defaults | configured_options.get("config_kwargs", {})
        options["max_concurrency"] = 1  # otherwise each read starts with a HEAD request
    elif is_http_url(url):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=errors.CONNECT_TIMEOUT_SECONDS, sock_read=errors.READ_TIMEOUT_SECONDS)
        options["client_kwargs"] = {"timeout": timeout} | configured_options.get("client_kwargs", {})
        options["retries"] = 0
    root_url = f"{protocol}://{authority}/"
    file_system, _ = fsspec.core.url_to_fs(root_url, skip_instance_cache=True, use_listings_cache=False, **options)
    if protocol in S3_PROTOCOLS:
        file_system.retries = 1
    return file_system


class FsspecClient:
    """Implements `Client` for the bucket or host of `url`."""

    def __init__(self, url: str) -> None:
        self._file_system = _create_file_system(url)
        self._has_flat_keys = split_url(url).protocol in OBJECT_STORAGE_PROTOCOLS
        # A synchronous implementation, such as FTP, has one connection.
        self._lock: AbstractContextManager[object] = nullcontext() if self._file_system.async_impl else threading.Lock()

    def read_info(self, url: str) -> ObjectInfo:
        with self._lock:
            details = self._file_system.info(self._get_path(url))
        if details["type"] == "directory":
            raise errors.make_missing_file_error(url)
        if details["size"] is None:
            raise StorageError(f"The server does not report the size of {url}. Download the file instead.")
        return self._convert_details(details)

    def list_entries(self, url: str, is_recursive: bool) -> Entries:
        path = self._get_path(url).rstrip("/")
        with self._lock:
            if is_recursive and self._has_flat_keys:
                listing = list(self._file_system.find(path, detail=True).values())
            else:  # the default `find` omits the directories whose listing fails
                listing = self._file_system.ls(path or "/", detail=True)
        entries: Entries = {}
        for details in map(self._follow_link, listing):
            is_directory = details["type"] == "directory"
            name = details["name"].removeprefix(f"{path}/")
            if name == details["name"] or not name or (name.endswith("/") and not is_directory):
                continue  # `url` itself, or the empty object that marks a directory
            name = name.rstrip("/")
            if not is_directory:
                entries[name] = self._convert_details(details)
            elif not is_recursive:
                entries.setdefault(name, None)
            else:
                subentries = self.list_entries(f"{url}/{name}", is_recursive)
                entries |= {f"{name}/{subpath}": info for subpath, info in subentries.items()}
        return entries

    def read_object(self, url: str, max_bytes: int, listed_info: ObjectInfo | None) -> Content:
        info = listed_info or self.read_info(url)
        if info.size > max_bytes:
            return Content(info, None)
        with self._lock:
            data = self._file_system.cat_file(self._get_path(url))
        if len(data) == info.size:
            return Content(info, data)
        if listed_info:  # the object may have changed since it was listed
            return self.read_object(url, max_bytes, None)
        raise errors.TruncatedResponseError

    def read_range(self, url: str, start: int, stop: int) -> tuple[ObjectInfo, bytes]:
        with self._lock:
            data = self._file_system.cat_file(self._get_path(url), start=start, end=stop)
        return self.read_info(url), data

    def _follow_link(self, details: dict[str, Any]) -> dict[str, Any]:
        """Return the details of the target if `details`, an entry of a listing, is a valid symbolic link."""
        if details.get("islink") or details["type"] == "link":
            with self._lock, suppress(FileNotFoundError):
                return {**self._file_system.info(details["name"]), "name": details["name"]}
        return details

    def _get_path(self, url: str) -> str:
        return str(self._file_system._strip_protocol(url))

    def _convert_details(self, details: Mapping[str, Any]) -> ObjectInfo:
        version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
        if not version:
            with self._lock, suppress(NotImplementedError):
                version = self._file_system.modified(details["name"])
        text = str(version.timestamp() if isinstance(version, datetime) else version)
        return ObjectInfo(details["size"], text.strip('"').replace("|", "/"))  # "|" separates the stats of masks
