"""Computes keys for matching IDs and file names between two tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fastcxr._utils.messages import format_message, format_truncated_list, log
from fastcxr.exceptions import InputError
from fastcxr.io.image.formats import remove_image_suffix
from fastcxr.tables.values import is_missing, normalize_identifier

_NamesByDepth = dict[int, list[tuple[str, str]]]


def list_id_variants(identifier: str) -> list[str]:
    """Return the zero-padded and floating-point variants of a numeric `identifier`, including itself."""
    if not (key := normalize_identifier(identifier)).isdecimal():
        return [identifier]
    digits = key.lstrip("0") or "0"
    return list({identifier, f"{digits}.0", *(digits.zfill(width) for width in range(13))})


def compute_id_keys(left_ids: Sequence[str], right_ids: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return a comparison key for each of `left_ids` and `right_ids`. A missing ID has the key "".

    007 and 7 differ, unless one list pads all its numbers to one width and the other has no leading zero at all, which
    indicates that a spreadsheet removed them.
    """
    key_maps = [
        {value: "" if is_missing(value) else normalize_identifier(value) for value in set(ids)}
        for ids in (left_ids, right_ids)
    ]
    numeric_keys = [[key for key in key_map.values() if key.isdecimal()] for key_map in key_maps]
    is_padded = [any(key[0] == "0" and len(key) > 1 for key in keys) for keys in numeric_keys]
    if sum(is_padded) == 1:
        padded_index, unpadded_index = is_padded.index(True), is_padded.index(False)
        width, *other_widths = set(map(len, numeric_keys[padded_index]))
        if not other_widths and any(len(key) < width for key in numeric_keys[unpadded_index]):
            log.info(format_message("The IDs of one table lack leading zeros, and are padded to {} digits.", width))
            key_maps[unpadded_index] = {
                value: key.zfill(width) if key.isdecimal() else key for value, key in key_maps[unpadded_index].items()
            }
    return [key_maps[0][value] for value in left_ids], [key_maps[1][value] for value in right_ids]


def compute_file_keys(paths: Sequence[str], queries: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return a key for each of `paths` and `queries`, such that names of the same file have equal keys.

    Either list may omit leading directories or the suffix. A different suffix matches only if no name matches
    otherwise, as when all files were converted. Raise InputError if a query matches several of `paths`.
    """
    keys = {name: normalize_identifier(name).replace("\\", "/").removeprefix("./") for name in {*paths, *queries}}
    path_keys = {keys[name] for name in paths} - {""}
    query_keys = {keys[name] for name in queries} - {""}
    matches = {key: [key] for key in query_keys & path_keys}
    for strip_paths, strip_queries in [(False, False), (True, False), (False, True), (True, True)]:
        unmatched_keys = query_keys - matches.keys()
        if unmatched_keys and not (strip_paths and strip_queries and matches):
            matches |= _match_trailing_components(
                _group_by_depth(path_keys, strip_paths), _group_by_depth(unmatched_keys, strip_queries)
            )
    for name in queries:
        if len(candidates := matches.get(keys[name], ())) > 1:
            raise InputError(
                f"File name {name!r} matches several files: {format_truncated_list(sorted(candidates), 3)}. "
                "Include its directory."
            )
    return [keys[name] for name in paths], [matches.get(keys[name], [keys[name]])[0] for name in queries]


def _group_by_depth(names: Iterable[str], strip_suffix: bool) -> _NamesByDepth:
    """Group the (name, text to compare) pairs of `names` by their number of path components."""
    by_depth = defaultdict(list)
    for name in names:
        by_depth[name.count("/") + 1].append((name, remove_image_suffix(name) if strip_suffix else name))
    return by_depth


def _match_trailing_components(paths: _NamesByDepth, queries: _NamesByDepth) -> dict[str, list[str]]:
    """Map each query to up to three paths that end with the same components."""
    matches: dict[str, list[str]] = defaultdict(list)
    for path_depth, path_pairs in paths.items():
        for query_depth, query_pairs in queries.items():
            depth = min(path_depth, query_depth)
            queries_by_tail = defaultdict(list)
            for query, text in query_pairs:
                queries_by_tail[text.split("/", query_depth - depth)[-1]].append(query)
            for path, text in path_pairs:
                for query in queries_by_tail.get(text.split("/", path_depth - depth)[-1], ()):
                    if len(matches[query]) < 3:  # enough to report the ambiguity
                        matches[query].append(path)
    return matches
