"""File access by path or URL, treating an archive as a directory, as in data/images.tar.gz/images/1.png."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from io import BufferedReader, BytesIO
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar, cast

from fastcxr._utils.messages import format_message, log, track_progress
from fastcxr._utils.typing import StrPath
from fastcxr.exceptions import ImageError, MissingDependencyError
from fastcxr.io.locking import acquire_read_lock
from fastcxr.io.remote import objects
from fastcxr.io.remote.errors import (
    AccessDeniedError,
    MissingBucketError,
    MissingCredentialsError,
    ObjectChangedError,
    make_missing_file_error,
)
from fastcxr.io.remote.prefetch import prefetcher
from fastcxr.io.remote.tasks import map_concurrently
from fastcxr.io.remote.types import Content, ObjectInfo
from fastcxr.io.urls import decode_name, is_url, make_absolute
from fastcxr.kernels import internal as native
from fastcxr.kernels.threads import resolve_thread_count, run_in_threads

if TYPE_CHECKING:
    from fastcxr.io.archives.reader import Archive

Item = TypeVar("Item")
Result = TypeVar("Result")

ARCHIVE_SUFFIX = re.compile(r"(?i)\.(?:zip|tar|tar\.gz|tgz)(?=[/\\]|$)")
_MAX_RECEIVED_FILES = 64
_MAX_RECEIVED_FILE_BYTES = 2**28
_MAX_CHEAP_SEEK_BYTES = 2**20  # inflating this many bytes to reach a member is faster than decoding the member


class ArchivePath(NamedTuple):
    """A path that is split at the archive file."""

    archive_path: str  # an absolute path or a URL
    member_name: str  # "" for the archive itself


class _CacheEntry(NamedTuple):
    file_stat: str
    result: Archive | str  # the error message, if the archive is corrupt


_archive_cache: dict[str, _CacheEntry] = {}  # by absolute path


class MemberReader(Protocol):
    """Reads archive members and URLs on behalf of this process, which then needs no index, listing or client."""

    def call_function(self, function: Callable[..., Result], *arguments: object) -> Result: ...

    def get_size(self, path: StrPath) -> int | None: ...

    def read(self, path: StrPath, max_bytes: int) -> bytes: ...


_member_reader: ContextVar[MemberReader | None] = ContextVar("member_reader", default=None)
_received_contents: dict[str, Content] = {}  # by URL: files that the member reader has sent before they are read


@contextmanager
def use_member_reader(reader: MemberReader) -> Iterator[None]:
    """Read archive members and URLs through `reader` in the current thread, until the block exits."""
    token = _member_reader.set(reader)
    try:
        yield
    finally:
        _member_reader.reset(token)
        _received_contents.clear()


def split_archive_path(path: StrPath) -> ArchivePath | None:
    """Split `path` into an archive and a member name, or return None if no component of it is an archive file."""
    path = os.fsdecode(path)
    for match in ARCHIVE_SUFFIX.finditer(path):
        archive_path = path[: match.end()]
        is_remote = is_url(archive_path)
        if objects.get_info(archive_path) if is_remote else os.path.isfile(archive_path):
            member_name = path[match.end() :].replace("\\", "/").strip("/")
            if is_remote:
                return ArchivePath(archive_path, decode_name(member_name, path))
            return ArchivePath(os.path.abspath(archive_path), member_name)
    return None


def _split_member_path(path: StrPath) -> ArchivePath | None:
    """Return `split_archive_path(path)`, or None if `path` is the archive itself."""
    location = split_archive_path(path)
    return location if location and location.member_name else None


def get_disk_path(path: StrPath) -> StrPath:
    """Return the path of the archive that contains `path`, or `path` itself if it is not in a local archive."""
    location = None if is_url(path) else split_archive_path(path)
    return location.archive_path if location else path


def get_archive(path: str) -> Archive:
    """Return the index of the archive at `path`, which is cached until the file changes."""
    if not _is_cached(path):
        with acquire_read_lock():
            _cache_archive(path)
    result = _archive_cache[path].result
    if isinstance(result, str):
        raise ImageError(result)
    return result


def index_archives(paths: Sequence[str]) -> None:
    """Index and cache the archives at `paths` in parallel threads."""
    uncached_paths = [path for path in map(make_absolute, paths) if not _is_cached(path)]
    with track_progress("Listing", len(uncached_paths), "archives") as advance:

        def index_archive(path: str) -> None:
            _cache_archive(path)
            advance(1)

        thread_count = max(1, min(resolve_thread_count(None, "n_jobs"), len(uncached_paths)))
        run_in_threads(index_archive, uncached_paths, thread_count)


def is_valid_archive(path: str) -> bool:
    """Return whether the archive at `path` can be indexed, and log a warning if not."""
    try:
        get_archive(make_absolute(path))
    except ImageError as error:
        log.warning(str(error))
        return False
    return True


def _is_cached(path: str) -> bool:
    return path in _archive_cache and _archive_cache[path].file_stat == _get_disk_file_stat(path)


def _cache_archive(path: str) -> None:
    from fastcxr.io.archives.reader import Archive

    if not _is_cached(path):
        file_stat = _get_disk_file_stat(path)  # first, so that a change during indexing invalidates the entry
        try:
            _archive_cache[path] = _CacheEntry(file_stat, Archive(path))
        except ImageError as error:
            _archive_cache[path] = _CacheEntry(file_stat, str(error))


def get_size(path: StrPath) -> int | None:
    """Return the size of `path` in bytes, or None for a directory or a device. Raise OSError if it is missing."""
    if not (location := _split_member_path(path)):
        if is_url(path):
            return objects.get_size(str(path))
        stat_result = os.stat(path)
        return stat_result.st_size if stat.S_ISREG(stat_result.st_mode) else None
    if reader := _member_reader.get():
        return reader.get_size(path)
    archive = get_archive(location.archive_path)
    if member := archive.members.get(location.member_name):
        return member.size
    if location.member_name in archive.directories:
        return None
    raise make_missing_file_error(os.fspath(path))


def read_file(path: StrPath, max_bytes: int) -> bytes:
    """Return up to `max_bytes` bytes of the regular file or archive member at `path`."""
    if not (location := _split_member_path(path)):
        if is_url(path):
            return objects.read_prefix(str(path), max_bytes)
        with open(path, "rb") as file:
            return file.read(max_bytes)
    if reader := _member_reader.get():
        return reader.read(path, max_bytes)
    return get_archive(location.archive_path).read_member(location.member_name, max_bytes)


def read_url(url: str, max_bytes: int) -> Content:
    """Return the current content of the object or archive member at `url`, unless its size exceeds `max_bytes`."""
    if reader := _member_reader.get():
        received_content = _receive_content(reader, url)
        del _received_contents[url]
        is_complete = received_content.data is not None
        return received_content if is_complete else reader.call_function(read_url, url, max_bytes)
    content = prefetcher.get().wait_for_content(url, remove=True)
    return content if content and content.data is not None else _download_file(url, max_bytes)


def _receive_content(reader: MemberReader, url: str) -> Content:
    """Return the content of `url` from `reader`. One call transfers several files, because each call is expensive."""
    if url not in _received_contents:
        for unread_url in list(_received_contents)[:-_MAX_RECEIVED_FILES]:
            del _received_contents[unread_url]
        _received_contents.update(reader.call_function(_read_url_and_successors, url))
    return _received_contents[url]


def _read_url_and_successors(url: str) -> dict[str, Content]:
    urls = [url, *prefetcher.get().list_finished_successors(url)]
    return {file_url: read_url(file_url, _MAX_RECEIVED_FILE_BYTES) for file_url in urls}


def _download_file(url: str, max_bytes: int, is_prefetch: bool = False) -> Content:
    def download_once() -> Content:
        if not (location := _split_member_path(url)):
            return objects.read_object(url, max_bytes)
        archive = get_archive(location.archive_path)
        if not (member := archive.members.get(location.member_name)):
            raise make_missing_file_error(url)
        info = ObjectInfo(member.size, _get_disk_file_stat(archive.path))
        # Concurrent reads of a gzip file would each inflate it from a checkpoint. Its blocks are read ahead instead.
        if member.size > max_bytes or (is_prefetch and archive.gzip_index):
            return Content(info, None)
        return Content(info, archive.read_member(location.member_name, max_bytes))

    try:
        return download_once()
    except ObjectChangedError:  # the archive is indexed again
        return download_once()


def prefetch_files(paths: Iterable[object], n_jobs: int | None = 1) -> AbstractContextManager[None]:
    """Return a context in which the URLs among `paths` are downloaded in order, for `read_url` on `n_jobs` threads."""
    if _member_reader.get() or not (urls := [str(path) for path in paths if is_url(path)]):
        return nullcontext()
    fetch = partial(_download_file, is_prefetch=True)
    return prefetcher.get().open_plan(urls, fetch, resolve_thread_count(n_jobs, "n_jobs"))


def preload_metadata(paths: Iterable[object]) -> None:
    """Cache the sizes and versions of the URLs among `paths`, with as few requests as possible."""
    urls = (str(path) for path in paths if is_url(path))
    objects.preload_infos({url[: match.end()] if (match := ARCHIVE_SUFFIX.search(url)) else url for url in urls})


def has_storage_access(paths: Iterable[object]) -> bool:
    """Return False, after a warning, if this installation or user has no access to the first URL among `paths`."""
    try:
        if url := next(filter(is_url, paths), None):
            exists(str(url))
    except (MissingDependencyError, MissingCredentialsError, AccessDeniedError, MissingBucketError) as error:
        log.warning(format_message("The checks that require pixels were skipped. {}", str(error)))
        return False
    return True


def map_files(function: Callable[[Item], Result], items: Iterable[Item], root: str) -> Iterator[Result]:
    """Return `map(function, items)` for a function that reads files under `root`. Requests to a URL overlap."""
    return map_concurrently(function, items) if is_url(root) else map(function, items)


def is_streamed(path: StrPath) -> bool:
    """Return whether `open_binary` reads `path` incrementally, which it does not for an archive member or a URL."""
    return not (is_url(path) or _split_member_path(path))


# Reads a small regular file on disk, releasing the GIL once. For any other path it returns None.
read_small_file = native.read_small_file


def start_readahead(sources: Iterable[object]) -> None:
    """Start loading those `sources` that are paths of regular files into the page cache, without waiting for them."""
    with suppress(UnicodeError):  # reading the path reports it
        if paths := [source for source in sources if isinstance(source, (str, os.PathLike))]:
            native.start_file_readahead(paths)


def open_binary(path: StrPath) -> BufferedReader:
    """Open a file or a pipe. Unless it `is_streamed`, it is loaded into memory, so check `get_size` first."""
    if not is_streamed(path) and is_file(path):
        return BufferedReader(BytesIO(read_file(path, get_size(path) or 0)))
    return open(path, "rb")


def walk_directory(root: str, is_excluded: Callable[[str], bool]) -> Iterator[tuple[str, bool]]:
    """Yield the relative path of each file under `root`, in sorted order, and whether its name `is_excluded`.

    An excluded directory is yielded instead of entered. Symbolic links are followed, unless they form a cycle.
    """
    if is_url(root):
        return objects.walk_directory(root, is_excluded)

    def walk_subdirectory(prefix: str, ancestors: frozenset[str]) -> Iterator[tuple[str, bool]]:
        directory = os.path.join(root, prefix)
        real_path = os.path.realpath(directory)
        if real_path in ancestors:
            return
        with os.scandir(directory) as entries:
            sorted_entries = sorted(entries, key=lambda entry: entry.name)
        for entry in sorted_entries:
            if entry.is_dir() and not is_excluded(entry.name):
                yield from walk_subdirectory(f"{prefix}{entry.name}/", ancestors | {real_path})
            else:
                yield prefix + entry.name, is_excluded(entry.name)

    return walk_subdirectory("", frozenset())


def is_archive(path: StrPath) -> bool:
    """Return whether `path` is an archive on disk, rather than a member of one."""
    location = split_archive_path(path)
    return location is not None and not location.member_name


def exists(path: StrPath) -> bool:
    """Return whether `path` exists on disk or in an archive, like `os.path.exists`."""
    try:
        get_size(path)
    except (OSError, ValueError):
        return False
    return True


def is_file(path: StrPath) -> bool:
    return exists(path) and get_size(path) is not None


def is_directory(path: StrPath) -> bool:
    """Return whether `path` is a directory, an archive or a directory in one. Raise ImageError on a corrupt archive."""
    if location := split_archive_path(path):
        return location.member_name in get_archive(location.archive_path).directories
    return objects.is_directory(str(path)) if is_url(path) else os.path.isdir(path)


def is_listable(directory: str) -> bool:
    """Return False for a URL whose files can be read but not listed, as in HTTP or without the permission."""
    return not is_url(directory) or bool(split_archive_path(directory) or objects.get_listing(directory))


def list_directory(directory: str) -> set[str]:
    """Return the names of the entries in `directory`, or an empty set if it cannot be read."""
    with suppress(OSError, ImageError):
        if location := split_archive_path(directory):
            return get_archive(location.archive_path).directories.get(location.member_name, set())
        if is_url(directory):
            listing = objects.get_listing(directory.rstrip("/"))
            return listing.files.keys() | listing.subdirectories if listing else set()
        return set(os.listdir(directory))
    return set()


def get_file_stat(path: StrPath) -> str:
    """Return the size and the modification time or ETag of `path` for change detection, or "" if it is missing."""
    try:
        if is_url(path):
            if reader := _member_reader.get():
                with suppress(ImageError):  # a corrupt archive member has a file stat too
                    return _receive_content(reader, str(path)).info.format_file_stat()
                return reader.call_function(get_file_stat, path)
            if content := prefetcher.get().wait_for_content(str(path), remove=False):
                return content.info.format_file_stat()
        if location := _split_member_path(path):
            return f"{get_size(path)} {_get_disk_file_stat(location.archive_path)}"
        return _get_disk_file_stat(path)
    except (OSError, ValueError):
        return ""


def _get_disk_file_stat(path: StrPath) -> str:
    if is_url(path):
        return objects.require_info(str(path)).format_file_stat()
    stat_result = os.stat(path)
    return f"{stat_result.st_size} {stat_result.st_mtime_ns}"


def compute_read_order(paths: Sequence[str]) -> list[int] | None:
    """Return the indices of `paths` sorted by offset in their gzip archives, or None if the input order is fast enough.

    Reordering is needed if seeks are expensive, and more than 10% of the files would require one.
    """
    sort_keys = [("", 0)] * len(paths)
    has_expensive_seeks = False
    for row, path in enumerate(paths):
        location = _split_member_path(path)
        if not (location and is_file(path)):
            continue
        archive = get_archive(location.archive_path)
        if archive.gzip_index:
            sort_keys[row] = archive.path, cast(int, archive.members[location.member_name].location)
            has_expensive_seeks |= archive.gzip_index.spacing > _MAX_CHEAP_SEEK_BYTES or is_url(path)
    if not has_expensive_seeks:
        return None
    order = sorted(range(len(paths)), key=sort_keys.__getitem__)
    seek_count = sum(row != previous_row + 1 for previous_row, row in pairwise(order))
    return order if seek_count > len(paths) / 10 else None
