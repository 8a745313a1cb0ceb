"""Finds image files: all those under a directory, or those that a manifest names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import InputError, TableError
from fastcxr.io import filesystem
from fastcxr.io.image.formats import (
    IMAGE_SUFFIXES,
    SIGNATURE_BYTES,
    detect_format,
    has_image_suffix,
    remove_image_suffix,
    remove_mask_suffix,
)
from fastcxr.io.urls import OBJECT_STORAGE_PROTOCOLS, is_url, join_path, make_absolute, resolve_path, split_url

_MASK_DIRECTORY = re.compile(r"(?i).*(masks?|segmentations?)([ _-]?(\d+|images?|png|files))?|masks?[ _-].*|segs?")
_CHEXPERT_BATCH = re.compile(r"(?i)CheXpert-v1\.0[ _]batch")
_HOSTLESS_PROTOCOLS = OBJECT_STORAGE_PROTOCOLS | {"file", "memory"}
_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "dicomdir"}


@lru_cache(maxsize=1024)
def find_mask_directory(directory: str) -> str | None:
    """Return the innermost component of `directory`, a path with forward slashes, that is named as a mask directory."""
    return next((name for name in reversed(directory.split("/")) if _MASK_DIRECTORY.fullmatch(name)), None)


def scan_directory(root: str) -> tuple[list[str], list[str]]:
    """Return the images under `root`, and the other entries, sorted, as relative paths with forward slashes."""
    images, skipped = _partition_images(root, list_files(root))
    if not images and (archives := _find_archives(root, skipped)):
        for name in archives:
            filesystem.get_archive(join_path(root, name))  # raises if the archive is corrupt
        images, skipped_members = _partition_images(root, _iterate_members(root, archives))
        skipped = sorted(set(skipped) - set(archives)) + skipped_members
    if skipped:
        log.info(
            format_message(
                "Skipped {} other than images: {}.",
                format_count(len(skipped), "entry", "entries"),
                format_truncated_list(skipped),
            )
        )
    return images, skipped


def _partition_images(root: str, entries: Iterator[tuple[str, bool]]) -> tuple[list[str], list[str]]:
    """Split `entries` into the relative paths of images and those of other files."""
    images, others = list[str](), list[str]()
    all_entries = list(entries)
    # A file with an image suffix is included even if it is corrupt, so that its decoding error is reported.
    names = [name for name, is_ignored in all_entries if not (is_ignored or has_image_suffix(name))]
    results = filesystem.map_files(lambda name: _has_image_signature(join_path(root, name)), names, root)
    for relative_path, is_ignored in all_entries:
        is_image = not is_ignored and (has_image_suffix(relative_path) or next(results))
        (images if is_image else others).append(relative_path)
    return images, others


def locate_files(names: Sequence[str], root: str, *, are_masks: bool = False) -> list[str]:
    """Return the path of the file for each of `names`, or its expected path if the file is missing.

    A name is a URL, an absolute path or a path relative to `root`, with forward slashes or backslashes. A name without
    a directory is also searched in all directories under `root`, ignoring letter case, with or without its suffix. Mask
    directories are excluded from the search, unless `are_masks` is true, in which case they take precedence. Names that
    remain unresolved are searched in the archives under `root`.
    """
    if is_url(root):
        relative_names = [name for name in names if name and not is_url(name)]
        if relative_names and not filesystem.is_listable(root):
            return [
                _validate_row_url(name, root) if is_url(name) else name and resolve_path(root, name) for name in names
            ]
        filesystem.preload_metadata(resolve_path(root, name) for name in relative_names)
    root_name = os.path.basename(root)
    list_directory = cache(filesystem.list_directory)
    unresolved_names: set[str] = set()
    archives: list[str] = []

    @cache
    def index_files() -> tuple[dict[str, str], dict[str, list[str]]]:
        """Map each normalised name to its first matching file and, separately, to any further matches."""
        first_matches, further_matches = dict.fromkeys(map(_normalize_file_name, names), ""), defaultdict(list)
        for relative_path, is_ignored in list_files(root):
            if is_ignored:
                continue
            if filesystem.ARCHIVE_SUFFIX.search(relative_path):
                archives.append(relative_path)
            name = _normalize_file_name(relative_path.rpartition("/")[2])
            keys: tuple[str, ...] = (name, name.rpartition(".")[0]) if name.endswith(IMAGE_SUFFIXES) else (name,)
            if are_masks:
                keys = tuple({name, remove_mask_suffix(name)})
            for key in keys:
                if first_matches.get(key):
                    further_matches[key].append(relative_path)
                elif key in first_matches:
                    first_matches[key] = relative_path
        return first_matches, further_matches

    index_batches = cache(_index_chexpert_batches)

    def find_in_batches(relative_path: str) -> str | None:
        patient, _, remainder = relative_path.partition("/")[2].partition("/")  # after train/ or valid/
        directory = index_batches(root).get(patient)
        return directory and join_path(directory, f"{patient}/{remainder}")

    def locate_file(name: str) -> str:
        if is_url(name):
            return _validate_row_url(name, root)
        relative_path = name.replace("\\", "/")
        top_directory, slash, subpath = relative_path.partition("/")
        # A table inside its collection's directory may still prefix each path with that directory, as in CheXpert.
        is_chexpert = top_directory.startswith("CheXpert-v")
        if slash and (top_directory == root_name or is_chexpert) and top_directory not in list_directory(root):
            relative_path = subpath
        path = resolve_path(root, relative_path)
        directory, base_name = os.path.split(path)
        if base_name in list_directory(directory):
            return path
        if slash and is_chexpert and (batch_path := find_in_batches(subpath)):
            return batch_path
        if base_name == name:
            key = _normalize_file_name(name)
            first_matches, further_matches = index_files()
            candidates = [first_matches[key], *further_matches.get(key, ())] if first_matches[key] else []
            matches = _filter_candidates(candidates, root, are_masks)
        else:
            variants = index_directory(directory).get(_normalize_file_name(base_name), [])
            matches = [join_path(directory, variant) for variant in variants]
        if not matches:
            unresolved_names.add(name)
        return _get_unique_match(name, matches) or path

    @cache
    def index_directory(directory: str) -> dict[str, list[str]]:
        variants = defaultdict(list)
        for name in sorted(list_directory(directory)):
            variants[_normalize_file_name(name)].append(name)
        return variants

    paths = [locate_file(name) if name else "" for name in names]
    if not unresolved_names:
        return paths
    member_paths = _locate_archive_members(unresolved_names, root, archives or sorted(list_directory(root)), are_masks)
    return [member_paths.get(name, path) for name, path in zip(names, paths, strict=True)]


def _validate_row_url(url: str, root: str) -> str:
    """Return the normalised `url` of a table's row, which may name a bucket, but no host other than `root`'s."""
    parts = split_url(url)
    if parts.protocol not in _HOSTLESS_PROTOCOLS and not (is_url(root) and split_url(root)[:2] == parts[:2]):
        origin = f"{parts.protocol}://{parts.authority}"
        raise TableError(
            f"The table names a file at {origin}, which is neither object storage nor the location of the table. To "
            f"allow requests to it, set {format_parameter('root', origin)}."
        )
    return make_absolute(url)


def _index_chexpert_batches(root: str) -> dict[str, str]:
    """Map each patient to its parent directory, among the CheXpert batches in or next to `root`."""
    batch = _CHEXPERT_BATCH.search(root)
    download_directory = os.path.dirname(root[: batch.end()]) if batch else root
    batch_names = sorted(filter(_CHEXPERT_BATCH.match, filesystem.list_directory(download_directory)))
    pending, patient_directories = [join_path(download_directory, name) for name in batch_names], dict[str, str]()
    for _ in range(3):  # a batch may contain a directory of its own name, and then train/ or valid/
        directories, pending = pending, []
        for directory in directories:
            for name in filesystem.list_directory(directory):
                if name.startswith("patient"):
                    patient_directories.setdefault(name, directory)
                elif name in ("train", "valid") or name.startswith("CheXpert"):
                    pending.append(join_path(directory, name))
    return patient_directories


def _locate_archive_members(names: set[str], root: str, entry_names: list[str], are_masks: bool) -> dict[str, str]:
    """Map `names` to archive members under `root`.

    A name matches a member whose path would end with it after extraction, either in place or into a directory named
    after the archive.
    """
    names_by_base_name: dict[str, dict[str, list[str]]] = defaultdict(dict)
    candidates_by_name = defaultdict(list)
    for name in names:
        directory, _, base_name = _normalize_file_name(name.replace("\\", "/").removeprefix("./")).rpartition("/")
        names_by_base_name[base_name].setdefault(directory, []).append(name)
    if filesystem.split_archive_path(root):
        entries = list_files(root)
    else:
        archives = _find_archives(root, entry_names)
        valid_archives = [name for name in archives if filesystem.is_valid_archive(join_path(root, name))]
        entries = _iterate_members(root, valid_archives)
    for relative_path, is_ignored in entries:
        if is_ignored:
            continue
        directory, _, base_name = _normalize_file_name(relative_path).rpartition("/")
        stem = remove_mask_suffix(base_name) if are_masks else remove_image_suffix(base_name)
        for key in {base_name, stem} & names_by_base_name.keys():
            for subpath in _list_trailing_subpaths(directory):
                for name in names_by_base_name[key].get(subpath, ()):
                    candidates_by_name[name].append(relative_path)
    paths = {
        name: _get_unique_match(name, _filter_candidates(candidates, root, are_masks, name))
        for name, candidates in candidates_by_name.items()
    }
    return {name: path for name, path in paths.items() if path}


@lru_cache(maxsize=1024)
def _list_trailing_subpaths(directory: str) -> set[str]:
    """Return every trailing subpath of `directory`, with archive components either removed or stripped of suffixes."""
    parts = directory.split("/")
    without_archives = [part for part in parts if not filesystem.ARCHIVE_SUFFIX.search(part)]
    without_suffixes = [filesystem.ARCHIVE_SUFFIX.sub("", part) for part in parts]
    return {
        "/".join(components[start:])
        for components in (without_archives, without_suffixes)
        for start in range(len(components) + 1)
    }


def _filter_candidates(candidates: list[str], root: str, are_masks: bool, name: str = "") -> list[str]:
    """Return the paths of the `candidates` that are masks if `are_masks`, and otherwise of those that are images.

    If there are none, all `candidates` are used, provided that `are_masks` is true or `name` includes a directory.
    """
    matches = [path for path in candidates if bool(find_mask_directory(path.rpartition("/")[0])) == are_masks]
    if not matches and (are_masks or "/" in name):
        matches = candidates
    return [join_path(root, path) for path in matches]


def _get_unique_match(name: str, matches: list[str]) -> str | None:
    if len(matches) > 1:
        raise InputError(
            f"File name {name!r} matches several files: {format_truncated_list(matches)}. Include its "
            f"directory in the manifest, or set {format_parameter('root')} to a subdirectory."
        )
    return matches[0] if matches else None


def _find_archives(root: str, names: list[str]) -> list[str]:
    """Return the `names` that are archives under `root`, after indexing their members."""
    candidates = [name for name in names if filesystem.ARCHIVE_SUFFIX.search(name) and not _is_ignored_path(name)]
    archives = [name for name in candidates if filesystem.is_archive(join_path(root, name))]
    filesystem.index_archives([join_path(root, name) for name in archives])
    return archives


def _iterate_members(root: str, archives: list[str]) -> Iterator[tuple[str, bool]]:
    for archive in archives:
        yield from ((f"{archive}/{name}", is_ignored) for name, is_ignored in list_files(join_path(root, archive)))


def find_unlisted_images(paths: Sequence[str]) -> list[str]:
    """Return the images that share a directory with one of `paths` but are not in `paths`."""
    listed = defaultdict(set)
    for path in filter(None, paths):
        directory, name = os.path.split(path)
        listed[directory].add(name)
    return [
        join_path(directory, name)
        for directory, names in listed.items()
        for name in sorted(filesystem.list_directory(directory) - names)
        if has_image_suffix(name) and not _is_ignored_name(name)
    ]


def list_files(root: str) -> Iterator[tuple[str, bool]]:
    """Yield the relative path of each file and each ignored directory under `root`, and whether it is ignored."""
    if not (archive_location := filesystem.split_archive_path(root)):
        return filesystem.walk_directory(root, _is_ignored_name)
    archive = filesystem.get_archive(archive_location[0])
    prefix = archive_location[1] + "/" if archive_location[1] else ""
    names = [
        name.removeprefix(prefix) for name in chain(archive.members, archive.broken_links) if name.startswith(prefix)
    ]
    names.sort(key=lambda name: name.split("/"))
    return chain(((name, _is_ignored_path(name)) for name in names), ((name, True) for name in archive.skipped))


def _is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def _is_ignored_path(relative_path: str) -> bool:
    return any(map(_is_ignored_name, relative_path.split("/")))


def _normalize_file_name(name: str) -> str:
    folded = unicodedata.normalize("NFC", name).casefold()
    return name if folded == name else folded  # avoids a second string object for most names


def _has_image_signature(path: str) -> bool:
    try:
        return filesystem.is_file(path) and detect_format(filesystem.read_file(path, SIGNATURE_BYTES)) is not None
    except (OSError, ValueError):
        return True
