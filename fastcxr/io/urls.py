"""Path operations that accept URLs as well as local paths. None of them sends a request.

After the bucket, an object storage URL contains the key verbatim. Only an HTTP URL is percent-encoded.
"""

import os
import posixpath
import re
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import quote, unquote

from fastcxr._utils.typing import StrPath
from fastcxr.exceptions import InputError

S3_PROTOCOLS = ("s3", "s3a")
# Their host comes from the user's configuration, not from the URL.
OBJECT_STORAGE_PROTOCOLS = frozenset({*S3_PROTOCOLS, "gs", "gcs", "az", "abfs", "abfss"})

_PROTOCOL = r"[A-Za-z][A-Za-z0-9+.-]+"  # a single letter is a Windows drive
_URL = re.compile(rf"(?s)(?:{_PROTOCOL}::)*({_PROTOCOL})://([^/]*)/?(.*)")
_URL_OR_PATH_OBJECT = re.compile(rf"(?:{_PROTOCOL}::)*({_PROTOCOL}):[/\\]")  # Path() turns s3://a into s3:/a
_CHAINED_PROTOCOL = re.compile(rf"::{_PROTOCOL}://")
_PASSWORD = re.compile(r"(?!\[)[^:]*:(?!\d+$)")  # in an authority: a colon that starts neither a port nor IPv6
_SIGNED_QUERY = re.compile(r"(?i)\?(?:.*&)?[\w.-]*(?:sig|signature|token|credential|key|keyid|password|secret)=")


class UrlParts(NamedTuple):
    protocol: str  # in lower case
    authority: str  # the bucket or the host
    key: str


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path and _URL.match(path) is not None


def is_http_url(path: object) -> bool:
    return isinstance(path, str) and path[:8].lower().startswith(("http://", "https://"))


def split_url(url: str) -> UrlParts:
    """Return the parts of `url`. Raise InputError, without quoting it, if it is chained or may contain a secret."""
    match = _URL.match(url)
    assert match is not None
    protocol, authority = match[1].lower(), match[2]
    if "::" in url and _CHAINED_PROTOCOL.search(url):
        raise InputError(
            "A URL chains several protocols with '::', which is not supported. Specify one protocol, and treat an "
            "archive as a directory, as in s3://bucket/images.zip/1.png."
        )
    has_http_secret = is_http_url(url) and ("?" in url or "@" in authority)
    if has_http_secret or _PASSWORD.match(authority) or ("?" in url and _SIGNED_QUERY.search(url)):
        raise InputError(
            f"A URL of protocol {protocol}:// contains credentials or a query string, which stores and reports would "
            "record. Remove them, and set the credentials in the configuration of the provider or of fsspec."
        )
    return UrlParts(protocol, authority, match[3])


def make_absolute(path: StrPath) -> str:
    """Return the absolute local `path`, or the validated URL without a trailing slash."""
    if not is_url(path):
        reject_url_path_object(path)
        return os.path.abspath(path)
    protocol, authority, key = split_url(str(path))
    return f"{protocol}://{authority}" + f"/{key}".rstrip("/")


def get_parent(path: StrPath) -> str:
    """Return the absolute path or the URL of the directory that contains `path`."""
    return os.path.dirname(make_absolute(path))


def join_path(directory: str, name: str) -> str:
    """Return the path of `name`, a relative path with forward slashes, in `directory`."""
    if not is_url(directory):
        return os.path.join(directory, name)
    return f"{directory}/{quote(name, errors='surrogateescape') if is_http_url(directory) else name}"


def resolve_path(root: str, name: str) -> str:
    """Return the path of `name`, which a user wrote: a URL, an absolute path or a path relative to `root`."""
    if is_url(name):
        return make_absolute(name)
    if not is_url(root) or os.path.isabs(name):
        return os.path.join(root, name)
    protocol, authority, key = split_url(join_path(root, name.replace("\\", "/")))
    # Object storage does not interpret "." and "..".
    return f"{protocol}://{authority}/" + posixpath.normpath(f"/{key}").lstrip("/")


def find_common_url(urls: Iterable[str]) -> str:
    """Return the longest run of leading components that all `urls` share."""
    component_sets = zip(*(url.split("/") for url in urls), strict=False)
    return "/".join(components[0] for components in takewhile(lambda parts: len(set(parts)) == 1, component_sets))


def decode_name(name: str, url: str) -> str:
    """Return the file name that `name`, a part of the path `url`, stands for."""
    return unquote(name, errors="surrogateescape") if is_http_url(url) else name


def reject_url(path: StrPath) -> None:
    """Raise InputError if `path`, an output, a store or a model, is a URL."""
    if match := _URL_OR_PATH_OBJECT.match(os.fspath(path)):
        raise InputError(
            f"The path starts with the URL scheme {match[1]}://, but stores, models and outputs must be on a file "
            "system. Specify a local path, and copy the files separately."
        )


def reject_url_path_object(path: StrPath) -> None:
    """Raise InputError if `path`, which is not a URL, is one that `pathlib.Path` has normalised."""
    if (match := _URL_OR_PATH_OBJECT.match(os.fspath(path))) and not os.path.exists(path):
        raise InputError(
            f"The path starts with {match[1]}:/ instead of {match[1]}://. Pass a URL as a str, because pathlib.Path "
            "removes the second slash."
        )
