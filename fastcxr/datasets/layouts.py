"""Infers images, masks, classes and splits from the layout of a directory."""

import os
import re
from collections import defaultdict
from functools import cache

from fastcxr._utils.messages import format_count, format_message, format_truncated_list, log
from fastcxr.datasets.directory_names import SPLIT_NAME, find_label_candidates, is_container_name
from fastcxr.datasets.discovery import find_mask_directory, scan_directory
from fastcxr.datasets.sidecars import read_sidecar_columns
from fastcxr.exceptions import ImageError
from fastcxr.io import filesystem
from fastcxr.io.filesystem import ARCHIVE_SUFFIX
from fastcxr.io.image.formats import remove_image_suffix
from fastcxr.io.sources import read_bytes
from fastcxr.io.urls import join_path
from fastcxr.tables.table import Table

_MASK_SUFFIX = re.compile(r"(?i)[ ._-]mask$")


def read_directory_table(root: str) -> Table:
    """Return a table of the images under `root`, with the split, label, mask and sidecar columns of its layout."""
    names, other_files = scan_directory(root)
    images, masks = _separate_masks(_exclude_duplicate_tree(names, root))
    columns, sidecar_columns = infer_directory_columns(images), read_sidecar_columns(images, other_files, root)
    if (
        "label" in columns
        and "label" in sidecar_columns
        and _are_labels_equivalent(columns["label"], sidecar_columns["label"])
    ):
        del sidecar_columns["label"]  # directory names are more informative than class indices
    return Table({"path": images} | columns | sidecar_columns | masks, [0] * len(images))


def _are_labels_equivalent(left: list[str], right: list[str]) -> bool:
    return all(left) and len(set(zip(left, right, strict=True))) == len(set(left)) == len(set(right)) > 1


def infer_directory_columns(images: list[str]) -> dict[str, list[str]]:
    """Return the split and label columns inferred from the directories of `images`, omitting empty columns."""
    directories = [name.rpartition("/")[0] for name in images]
    split_and_label = _infer_splits_and_labels(find_label_candidates(images))
    columns = {}
    for index, column in enumerate(("split", "label")):
        if any(values := [split_and_label[directory][index] for directory in directories]):
            columns[column] = values
    return columns


def _exclude_duplicate_tree(names: list[str], root: str) -> list[str]:
    """Exclude a directory that repeats the tree around it byte for byte, as in Kaggle's chest_xray/chest_xray."""
    present, candidates = set(names), defaultdict(list)
    for name in names:
        parts = name.split("/")
        for depth in range(1, min(len(parts), 4)):
            original = "/".join(parts[: depth - 1] + parts[depth:])
            candidates["/".join(parts[:depth]) + "/"].append((name, original if len(parts) > depth + 1 else ""))

    # The deepest directory first: an archive's top directory also repeats its duplicate's name.
    for directory in sorted(candidates, key=len, reverse=True):
        pairs = candidates[directory]
        path_pairs = ((join_path(root, name), join_path(root, original)) for name, original in pairs)
        if all(original in present for _, original in pairs) and all(
            filesystem.map_files(lambda paths: _have_equal_content(*paths), path_pairs, root)
        ):
            file_count = format_count(len(pairs), "file")
            log.info(format_message("Excluded {}, which duplicates {} of its parent directory.", directory, file_count))
            return [name for name in names if not name.startswith(directory)]
    return names


def _have_equal_content(left: str, right: str) -> bool:
    try:
        return filesystem.get_size(left) == filesystem.get_size(right) and read_bytes(left) == read_bytes(right)
    except (OSError, ImageError):
        return False


def _separate_masks(names: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Split `names` into images and one column per mask type. A mask has its image's name, optionally with _mask."""

    @cache
    def get_significant_components(directory: str) -> tuple[str, ...]:
        return tuple(
            name for name in directory.split("/") if name and not (is_container_name(name) or find_mask_directory(name))
        )

    def compute_image_key(name: str) -> tuple[tuple[str, ...], str]:
        directory, _, base_name = name.rpartition("/")
        stem = _MASK_SUFFIX.sub("", remove_image_suffix(base_name))
        return get_significant_components(ARCHIVE_SUFFIX.sub("", directory)), stem

    mask_types = {}
    for name in names:
        if mask_directory := find_mask_directory(name.rpartition("/")[0]):
            mask_types[name] = re.sub(r"\W+", "_", mask_directory.lower()).removesuffix("s")
        elif _MASK_SUFFIX.search(remove_image_suffix(name)):
            mask_types[name] = "mask"
    if not mask_types or len(mask_types) == len(names):
        return names, {}
    images, rows_by_key = [name for name in names if name not in mask_types], defaultdict(list)
    for row, name in enumerate(images):
        rows_by_key[compute_image_key(name)].append(row)
    columns: dict[str, list[str]] = defaultdict(lambda: [""] * len(images))
    for name, mask_type in mask_types.items():
        rows = rows_by_key.get(compute_image_key(name), [])
        if len(rows) > 1:  # each patient's directory uses the same file names
            prefix_lengths = {row: len(os.path.commonpath([images[row], name])) for row in rows}
            rows = [row for row in rows if prefix_lengths[row] == max(prefix_lengths.values())]
        if len(rows) == 1:
            columns[mask_type][rows[0]] = name
    mask_directories = format_truncated_list(dict.fromkeys(name.rpartition("/")[0] or "." for name in mask_types), 3)
    column_note = f" The mask paths are in column {format_truncated_list(map(repr, columns))}." if columns else ""
    log.info(
        format_message(
            "Treating {} in {} as masks instead of images.{}",
            format_count(len(mask_types), "file"),
            mask_directories,
            column_note,
        )
    )
    return images, dict(columns)


def _infer_splits_and_labels(candidates: dict[str, list[str]]) -> dict[str, tuple[str, str]]:
    """Map each directory to its (split, label), given the candidate names in its path."""
    directories = list(candidates)
    # A common top directory is not a class if it contains splits or several classes.
    while _has_wrapper_directory(list(candidates.values())):
        candidates = {directory: components[1:] for directory, components in candidates.items()}
    matches = {
        directory: next(filter(None, map(SPLIT_NAME.fullmatch, components[:2])), None)
        for directory, components in candidates.items()
    }
    splits = {directory: match[1] for directory, match in matches.items() if match}
    # Without a training set, "test" next to "control" is a class.
    if len(splits) < len(directories) and not any(split.lower().startswith("train") for split in splits.values()):
        return {directory: ("", label) for directory, label in _select_labels(candidates).items()}
    if unassigned_directories := [directory or "." for directory in directories if directory not in splits]:
        log.warning(
            format_message(
                "The images in {} are outside the split directories, so they have no label.",
                format_truncated_list(unassigned_directories, 3),
            )
        )
    splits_and_labels = dict.fromkeys(directories, ("", ""))
    for directory, split in splits.items():
        label = next((name for name in candidates[directory] if not SPLIT_NAME.fullmatch(name)), "")
        splits_and_labels[directory] = split, label
    return splits_and_labels


def _select_labels(candidates: dict[str, list[str]]) -> dict[str, str]:
    """Map each directory to its outermost candidate name, or to the next if the first only nests its siblings."""
    children = defaultdict(set)
    for components in filter(None, candidates.values()):
        children[components[0]].add(components[1] if len(components) > 1 else "")
    wrappers = {name for name, names in children.items() if len(names) > 1 and names <= children.keys() - {name}}
    return {
        directory: components[1 if components[0] in wrappers else 0] if components else ""
        for directory, components in candidates.items()
    }


def _has_wrapper_directory(candidates: list[list[str]]) -> bool:
    """Return whether all `candidates` start with the same name, which is neither a split nor a class."""
    if (
        min(map(len, candidates), default=0) < 2
        or len({components[0] for components in candidates}) > 1
        or SPLIT_NAME.fullmatch(candidates[0][0])
    ):
        return False
    return len(set(map(tuple, candidates))) > 1 or any(map(SPLIT_NAME.fullmatch, candidates[0][:-1]))
