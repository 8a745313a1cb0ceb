"""Translates the exceptions of storage clients, and retries the requests whose failure may be transient."""

import errno
import os
import random
import time
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from fastcxr.exceptions import StorageError
from fastcxr.io.urls import OBJECT_STORAGE_PROTOCOLS, is_http_url, split_url

Result = TypeVar("Result")

MAX_ATTEMPTS = 6
INITIAL_BACKOFF_SECONDS = 0.25
CONNECT_TIMEOUT_SECONDS = 10.0
READ_TIMEOUT_SECONDS = 20.0  # between two packets, so that a large object has no deadline

_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded"}
_CREDENTIAL_CODES = {
    *("ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"),
    *("InvalidAccessKeyId", "SignatureDoesNotMatch"),
}
# By name, so that the libraries that define them need not be installed.
_NO_CREDENTIALS_TYPES = {
    *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "CredentialRetrievalError"),
    *("TokenRetrievalError", "SSOTokenLoadError", "UnauthorizedSSOTokenError", "DefaultCredentialsError"),
}
_PERMANENT_TYPES = {"ValueError", "TypeError", "NotImplementedError", "ParamValidationError", "InvalidURL"}
_RESUME_HINT = "run the same command again; an extraction resumes where it stopped"


class TransientStorageError(StorageError):
    """Every attempt of a request failed with a timeout, a lost connection, throttling or a server error."""


class AccessDeniedError(StorageError):
    """The credentials do not permit the request."""


class MissingBucketError(StorageError):
    """The bucket does not exist."""


class MissingCredentialsError(StorageError):
    """No credentials are configured."""


class InvalidCredentialsError(StorageError):
    """The credentials are wrong, or have expired."""


class ObjectChangedError(StorageError):
    """An object was replaced or deleted between two range requests."""


class TruncatedResponseError(OSError):
    """A response has fewer bytes than were requested."""


def make_missing_file_error(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)


def call_with_retries(request: Callable[[], Result], url: str) -> Result:
    """Return `request()`, which accesses `url`. Raise FileNotFoundError for a missing object, or StorageError."""
    for attempt in count(1):
        try:
            return request()
        except (StorageError, ImportError, MemoryError):
            raise
        except Exception as error:  # each fsspec implementation has its own types
            translated_error = translate_error(error, url)
        if attempt == MAX_ATTEMPTS or not isinstance(translated_error, TransientStorageError):
            break
        # Jitter keeps concurrent requests from retrying at the same time.
        time.sleep(INITIAL_BACKOFF_SECONDS * 2 ** (attempt - 1) * random.SystemRandom().uniform(0.5, 1.5))
    raise translated_error


def translate_error(error: BaseException, url: str) -> Exception:
    """Return the exception to raise for `error`, omitting its text, which may contain a signed URL or a password."""
    # fsspec wraps errors, and its HTTP file system reports every failure as FileNotFoundError.
    while not any(_get_response_status(error)) and _get_type_name(error) not in _NO_CREDENTIALS_TYPES:
        if error.__cause__ is None:
            break
        error = error.__cause__
    (status, code), type_name = _get_response_status(error), _get_type_name(error)
    cause = f"HTTP status {status} {code}".strip() if status else type_name
    if type_name in _NO_CREDENTIALS_TYPES:
        return MissingCredentialsError(
            f"No usable credentials were found for {url} ({cause}). Log in, or set them in the provider's "
            "configuration, such as AWS_PROFILE or AWS_ACCESS_KEY_ID. For a public bucket, set FSSPEC_S3_ANON=true."
        )
    if code == "NoSuchBucket":
        return MissingBucketError(
            f"The bucket {split_url(url).authority!r} of {url} does not exist. Check its name and the endpoint."
        )
    if code in _CREDENTIAL_CODES:
        return InvalidCredentialsError(
            f"The credentials for {url} are invalid or have expired ({cause}). Renew them, and {_RESUME_HINT}."
        )
    if status in (401, 403) or isinstance(error, PermissionError):
        return AccessDeniedError(
            f"Access to {url} was denied ({cause}). Check that the credentials are current, and that they permit "
            "listing and reading it."
        )
    if status == 404 or _is_missing_object(error, url):
        return make_missing_file_error(url)
    is_rejected = 0 < status < 500 and status not in (408, 429) and code not in _TRANSIENT_CODES
    if is_rejected or isinstance(error, FileNotFoundError) or type_name in _PERMANENT_TYPES:
        return StorageError(
            f"The request for {url} was rejected ({cause}). Check the URL, the endpoint, the region and the "
            "credentials."
        )
    return TransientStorageError(
        f"Reading {url} failed {MAX_ATTEMPTS} times (last error: {cause}). Check the network and the endpoint, and "
        f"{_RESUME_HINT}."
    )


def _is_missing_object(error: BaseException, url: str) -> bool:
    """Return whether `error` is about `url`, not about a local file such as a token or a certificate."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return False
    uses_http = is_http_url(url) or split_url(url).protocol in OBJECT_STORAGE_PROTOCOLS
    return not uses_http or error.errno is None or error.filename == url


def _get_type_name(error: BaseException) -> str:
    return type(error).__name__


def _get_response_status(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and the S3 error code of `error`, or 0 and ""."""
    if isinstance(response := getattr(error, "response", None), dict):  # botocore
        code = str(response.get("Error", {}).get("Code", ""))
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), "" if code.isdecimal() else code
    # Of aiohttp, Azure and gcsfs. aiohttp's parser errors also have a `code`, which no server sent.
    for name in ("status", "status_code", *(["code"] if _get_type_name(error) == "HttpError" else [])):
        if isinstance(status := getattr(error, name, None), int):
            return (status if status >= 300 else 0), ""
    return 0, ""
