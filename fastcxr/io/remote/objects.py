"""Objects and directories by URL. Listings are cached, so that sizes and versions need no request per object."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from fastcxr.io.remote.clients import send_request
from fastcxr.io.remote.errors import (
    AccessDeniedError,
    ObjectChangedError,
    TruncatedResponseError,
    make_missing_file_error,
)
from fastcxr.io.remote.tasks import map_concurrently
from fastcxr.io.remote.types import Client, Content, Entries, ObjectInfo
from fastcxr.io.urls import find_common_url, is_http_url, split_url

_MAX_SEPARATE_LISTINGS = 256  # more directories in a bucket are listed recursively from their common ancestor


@dataclass
class Listing:
    files: dict[str, ObjectInfo] = field(default_factory=dict)
    subdirectories: set[str] = field(default_factory=set)


@dataclass
class _MetadataCache:
    listings: dict[str, Listing] = field(default_factory=dict)
    tree_roots: set[str] = field(default_factory=set)  # all directories under these are in `listings`
    unlistable_urls: set[str] = field(default_factory=set)
    infos: dict[str, ObjectInfo | None] = field(default_factory=dict)  # of objects in directories without a listing


_cache = _MetadataCache()


def clear_metadata_cache() -> None:
    """Discard the cached listings, sizes and versions, so that changed objects are noticed."""
    global _cache
    _cache = _MetadataCache()


def _get_cached_listing(url: str) -> Listing | None:
    cache = _cache
    if listing := cache.listings.get(url):
        return listing
    parent, _, name = url.rpartition("/")
    if not split_url(url).key or (parent_listing := _get_cached_listing(parent)) is None:
        return None
    return None if name in parent_listing.subdirectories else Listing()


def get_listed_info(url: str) -> ObjectInfo | None:
    """Return the size and version of the object at `url` if they are cached. No request is sent."""
    parent, _, name = url.rpartition("/")
    listing = _cache.listings.get(parent)
    return listing.files.get(name) if listing else _cache.infos.get(url)


def _is_info_cached(url: str) -> bool:
    return url in _cache.infos or not split_url(url).key or _get_cached_listing(url.rpartition("/")[0]) is not None


def get_info(url: str) -> ObjectInfo | None:
    """Return the size and version of the object at `url`, or None if there is none."""
    cache = _cache
    if (info := get_listed_info(url)) or (_is_info_cached(url) and cache is _cache):
        return info or get_listed_info(url)  # another thread may have cached it since the first lookup
    with suppress(FileNotFoundError):
        info = send_request(url, lambda client: client.read_info(url))
    cache.infos[url] = info
    return info


def require_info(url: str) -> ObjectInfo:
    if (info := get_info(url)) is None:
        raise make_missing_file_error(url)
    return info


def get_size(url: str) -> int | None:
    """Return the size of the object at `url`, or None for a directory. Raise FileNotFoundError if it is neither."""
    if info := get_info(url):
        return info.size
    if get_listing(url) in (None, Listing()):
        raise make_missing_file_error(url)
    return None


def is_directory(url: str) -> bool:
    """Return whether `url` is a directory that has entries. Raise AccessDeniedError if it may be, but is unlistable."""
    if is_http_url(url) or get_info(url):
        return False
    listing = get_listing(url)
    return listing != Listing() if listing else bool(_list_entries(url, is_recursive=False))


def _list_entries(url: str, is_recursive: bool) -> Entries:
    try:
        return send_request(url, lambda client: client.list_entries(url, is_recursive), is_denial_expected=True)
    except FileNotFoundError:
        return {}


def get_listing(url: str) -> Listing | None:
    """Return the entries of the directory `url`, or None if listing it is denied or, as in HTTP, impossible."""
    cache = _cache
    if (listing := _get_cached_listing(url)) or is_http_url(url) or url in cache.unlistable_urls:
        return listing
    try:
        entries = _list_entries(url, is_recursive=False)
    except AccessDeniedError:
        cache.unlistable_urls.add(url)
        return None
    files = {name: info for name, info in entries.items() if info}
    cache.listings[url] = listing = Listing(files, entries.keys() - files.keys())
    return listing


def _list_tree(url: str) -> dict[str, Listing]:
    """Return listings by URL that include `url` and all directories under it, from at most one recursive listing."""
    cache = _cache
    is_cached = any(f"{url}/".startswith(f"{root}/") for root in list(cache.tree_roots))
    if is_cached or (url in cache.listings and not cache.listings[url].subdirectories):
        return cache.listings
    listings: dict[str, Listing] = defaultdict(Listing, {url: Listing()})
    for path, info in _list_entries(url, is_recursive=True).items():
        directory, _, name = f"{url}/{path}".rpartition("/")
        if info:
            listings[directory].files[name] = info
        while directory != url:
            directory, _, name = directory.rpartition("/")
            if name in listings[directory].subdirectories:
                break
            listings[directory].subdirectories.add(name)
    for listing in listings.values():
        for name in listing.subdirectories & listing.files.keys():
            if not listing.files[name].size:  # the marker of a directory
                del listing.files[name]
    cache.listings |= listings
    cache.tree_roots.add(url)
    return cache.listings


def walk_directory(url: str, is_excluded: Callable[[str], bool]) -> Iterator[tuple[str, bool]]:
    """Yield what `filesystem.walk_directory` yields for a local copy of the directory `url`."""
    listings = _list_tree(url)

    def walk_subdirectory(directory: str, prefix: str) -> Iterator[tuple[str, bool]]:
        listing = listings.get(directory) or Listing()
        for name in sorted(listing.files.keys() | listing.subdirectories):
            if name in listing.files or is_excluded(name):
                yield prefix + name, is_excluded(name)
            if name in listing.subdirectories and not is_excluded(name):
                yield from walk_subdirectory(f"{directory}/{name}", f"{prefix}{name}/")

    return walk_subdirectory(url, "")


def preload_infos(urls: Iterable[str]) -> None:
    """Cache the size and version of each of `urls`, from listings where possible."""
    urls_by_directory = defaultdict(list)
    for url in urls:
        if not get_listed_info(url) and not _is_info_cached(url):
            urls_by_directory[url.rpartition("/")[0]].append(url)
    directories_by_bucket = defaultdict(list)
    for directory in urls_by_directory:
        directories_by_bucket[split_url(directory)[:2]].append(directory)
    for directories in directories_by_bucket.values():
        if len(directories) > _MAX_SEPARATE_LISTINGS and not is_http_url(directories[0]):
            with suppress(AccessDeniedError):
                _list_tree(find_common_url(directories))
    listings = list(map_concurrently(get_listing, urls_by_directory))
    unlisted_groups = [
        group for group, listing in zip(urls_by_directory.values(), listings, strict=True) if not listing
    ]
    list(map_concurrently(get_info, (url for group in unlisted_groups for url in group)))


def read_object(url: str, max_bytes: int) -> Content:
    """Return the current content of the object at `url`, unless it has more than `max_bytes` bytes."""
    return send_request(url, lambda client: client.read_object(url, max_bytes, get_listed_info(url)))


def read_prefix(url: str, max_bytes: int) -> bytes:
    """Return up to `max_bytes` bytes from the start of the object at `url`."""
    return read_range(url, require_info(url), 0, max_bytes)


def read_range(url: str, info: ObjectInfo, start: int, stop: int) -> bytes:
    """Return the bytes from `start` to `stop` of the version `info` of `url`, or raise ObjectChangedError."""
    if start >= (stop := min(stop, info.size)):
        return b""

    def read_once(client: Client) -> bytes | None:
        current_info, data = client.read_range(url, start, stop)
        if current_info == info and len(data) != stop - start:
            raise TruncatedResponseError
        return data if current_info == info else None

    with suppress(FileNotFoundError):
        if (data := send_request(url, read_once)) is not None:
            return data
    clear_metadata_cache()
    raise ObjectChangedError(f"The object {url} was replaced or deleted while it was read. Run the same command again.")
