"""Simulates the extraction of an archive in memory, to list the files that it would create."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple
from zipfile import ZipInfo

_MAX_LINK_HOPS = 40  # as in Linux


class Member(NamedTuple):
    size: int
    location: int | ZipInfo  # in a tar, the offset of the data; in a zip, the entry
    extents: tuple[tuple[int, int], ...] | None = None  # of a sparse file: the offset and size of each stored part


class HardLink(NamedTuple):
    target: str  # relative to the archive's root


class SymbolicLink(NamedTuple):
    target: str  # relative to the link's directory


class OtherEntry(Enum):
    DIRECTORY = auto()
    DEVICE = auto()


Entry = Member | HardLink | SymbolicLink | OtherEntry


def index_directories(paths: Iterable[str]) -> dict[str, set[str]]:
    """Return the names in each directory of `paths`. The root directory is ""."""
    children: dict[str, set[str]] = defaultdict(set, {"": set()})
    for path in paths:
        while path:
            path, _, name = path.rpartition("/")
            if name in children[path]:
                break
            children[path].add(name)
    return dict(children)


class MemberTree:
    """An in-memory model of the extracted directory tree. Links to targets outside the archive are broken."""

    def __init__(self) -> None:
        self.files: dict[str, Member | SymbolicLink] = {}
        self.skipped: list[str] = []
        self._has_symbolic_links = False

    def add_entry(self, name: str, entry: Entry) -> None:
        """Add `entry` under `name`, replacing any earlier entry of that name."""
        path = self._normalize_name(name)
        source = self.files.get(self._normalize_name(entry.target)) if isinstance(entry, HardLink) else entry
        if path and isinstance(source, Member | SymbolicLink):
            self.files[path] = source
            self._has_symbolic_links |= isinstance(source, SymbolicLink)
            return
        if source is not None:
            self.files.pop(path, None)
        if source is not OtherEntry.DIRECTORY:
            self.skipped.append(name)

    def iterate_paths(self) -> Iterator[tuple[str, Member | OtherEntry | None]]:
        """Yield each file with its data, following links. A broken link has None; a linked directory has DIRECTORY."""
        children = index_directories(self.files) if self._has_symbolic_links else {}
        for path, entry in self.files.items():
            if isinstance(entry, Member):
                yield path, entry
            else:
                yield from self._expand_link(path, children)

    def _expand_link(
        self, link_path: str, children: Mapping[str, set[str]]
    ) -> Iterator[tuple[str, Member | OtherEntry | None]]:
        parts = link_path.split("/")
        parents = frozenset("/".join(parts[:depth]) for depth in range(len(parts)))
        pending = [(link_path, link_path, parents)]
        while pending:
            path, unresolved_path, ancestors = pending.pop()
            real_path = self._resolve_path(unresolved_path)
            if real_path is None or real_path not in children:
                member = self.files.get(real_path or "")
                yield path, member if isinstance(member, Member) else None
                continue
            yield path, OtherEntry.DIRECTORY
            if real_path not in ancestors:
                ancestors |= {real_path}
                pending += [(f"{path}/{name}", f"{real_path}/{name}", ancestors) for name in children[real_path]]

    def _normalize_name(self, name: str) -> str:
        """Return the relative path to which the entry `name` would be extracted, or "" if it is invalid."""
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        if ".." in parts or not parts:
            return ""
        if not self._has_symbolic_links:
            return "/".join(parts)
        directory = self._resolve_path("/".join(parts[:-1]))
        return "" if directory is None else f"{directory}/{parts[-1]}".lstrip("/")

    def _resolve_path(self, path: str) -> str | None:
        """Return `path` without symbolic links, or None if they form a cycle or point outside the archive."""
        resolved: list[str] = []
        pending, hop_count = path.split("/")[::-1], 0
        while pending:
            part = pending.pop()
            if part == "..":
                if not resolved:
                    return None
                resolved.pop()
            elif part not in ("", "."):
                resolved.append(part)
                if isinstance(link := self.files.get("/".join(resolved)), SymbolicLink):
                    hop_count += 1
                    if hop_count > _MAX_LINK_HOPS or link.target.startswith("/"):
                        return None
                    resolved.pop()
                    pending += link.target.split("/")[::-1]
        return "/".join(resolved)
