"""Lists and reads the members of tar and zip archives. Nothing is extracted to disk."""

from __future__ import annotations

import os
import stat
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import chain
from typing import IO, cast

from fastcxr.exceptions import ImageError, InputError
from fastcxr.io.archives.gzip_index import GzipIndex
from fastcxr.io.archives.members import Entry, HardLink, Member, MemberTree, OtherEntry, SymbolicLink, index_directories
from fastcxr.io.remote import objects
from fastcxr.io.remote.random_access import RemoteFile
from fastcxr.io.urls import is_url

MAX_MEMBERS = 5_000_000
_MAX_HEADER_BYTES = 2**20
_MAX_LINK_BYTES = 4096
_ZIP_HEADER_BYTES = 4096  # enough for the name and extra fields of most entries, and for the read buffer of zipfile
_MAX_CHECKPOINTS = 4096  # in total, for the gzip files of one directory
_MIN_CHECKPOINT_SPACING = 2**18
_CORRUPTION_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


class Archive:
    """An index of the files in a tar or zip archive, by the path that extraction would give them.

    `members` includes links to members, `broken_links` have no target in the archive, and `skipped` lists the rest.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._remote_info = objects.require_info(path) if is_url(path) else None
        self.members: dict[str, Member] = {}
        self.broken_links: list[str] = []
        self.gzip_index: GzipIndex | None = None
        self._zip: zipfile.ZipFile | None = None
        self._zip_lock = threading.Lock()
        self._process_id = os.getpid()
        tree = MemberTree()
        with self._open_file() as file:
            try:
                for name, entry in self._list_entries(file):
                    tree.add_entry(name, entry)
                    self._validate_member_count(len(tree.files) + len(tree.skipped))
            except _CORRUPTION_ERRORS as error:
                raise ImageError(
                    f"The file {path} is not a valid tar or zip archive ({error}). Copy it again from its source."
                ) from None
        self.skipped = tree.skipped
        for path_count, (name, member) in enumerate(tree.iterate_paths(), 1):
            self._validate_member_count(path_count)  # links to directories multiply the paths
            if isinstance(member, Member):
                self.members[name] = member
            elif member is None:
                self.broken_links.append(name)

    @cached_property
    def directories(self) -> dict[str, set[str]]:
        """The entry names of each directory, by its path. The path of the root is ""."""
        return index_directories(chain(self.members, self.broken_links))

    def read_member(self, name: str, max_bytes: int) -> bytes:
        """Return up to `max_bytes` bytes of the member `name`, and at most its declared size."""
        member = self.members[name]
        entry, size = member.location, min(member.size, max_bytes)
        if isinstance(entry, zipfile.ZipInfo) and not _is_readable(entry):
            raise ImageError(
                f"The member is encrypted or uses an unsupported compression method in {self.path}. "
                "Extract the archive first."
            )
        try:
            if isinstance(entry, zipfile.ZipInfo):
                data = self._read_zip_entry(entry, size)
            else:
                contiguous_size = 0 if self.gzip_index else size
                with self._open_file(buffering=0) as file, _preload_range(file, entry, contiguous_size):
                    data = _TarStream(file, self.gzip_index).read_member(entry, size, member.extents)
            if len(data) < size:
                raise EOFError
        except _CORRUPTION_ERRORS:
            raise ImageError(
                f"The member is corrupt in the archive {self.path}. Copy it again from its source."
            ) from None
        return data

    def _open_file(self, buffering: int = -1) -> IO[bytes]:
        if self._remote_info:
            return cast("IO[bytes]", RemoteFile(self.path, self._remote_info))
        return open(self.path, "rb", buffering=buffering)

    def _open_zip(self) -> zipfile.ZipFile:
        """Open the zip file, decoding unflagged member names as UTF-8 (macOS) or else CP437 (Windows)."""
        source = self._open_file() if self._remote_info else self.path
        try:
            return zipfile.ZipFile(source, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            return zipfile.ZipFile(source)

    def _compute_gzip_total_size(self) -> int:
        """Return the total size of the gzip files in the directory of this one."""
        directory = os.path.dirname(self.path)
        if self._remote_info:
            siblings = listing.files.items() if (listing := objects.get_listing(directory)) else ()
            return sum(info.size for name, info in siblings if name.lower().endswith("gz")) or self._remote_info.size
        with os.scandir(directory) as entries:
            gzip_files = (sibling for sibling in entries if sibling.name.lower().endswith("gz"))
            return sum(sibling.stat().st_size for sibling in gzip_files if sibling.is_file())

    def _validate_member_count(self, member_count: int) -> None:
        if member_count > MAX_MEMBERS:
            raise MemoryError(f"The archive {self.path} exceeds the limit of {MAX_MEMBERS:,} members. Split it.")

    def _list_entries(self, file: IO[bytes]) -> Iterator[tuple[str, Entry]]:
        first_block = file.read(tarfile.BLOCKSIZE)
        # A tar starts with a member's name, which may look like another format's signature.
        if _is_tar_header(first_block):
            return self._list_tar_entries(file, is_gzip=False)
        is_gzip = first_block.startswith(b"\x1f\x8b")
        return self._list_zip_entries() if first_block.startswith(b"PK") else self._list_tar_entries(file, is_gzip)

    def _list_zip_entries(self) -> Iterator[tuple[str, Entry]]:
        self._zip = self._open_zip()
        for entry in self._zip.infolist():
            file_type = stat.S_IFMT(entry.external_attr >> 16)
            if entry.filename.endswith(("/", "\\")) or file_type == stat.S_IFDIR:
                yield entry.filename, OtherEntry.DIRECTORY
            elif file_type == stat.S_IFLNK and _is_readable(entry):
                yield entry.filename, SymbolicLink(os.fsdecode(self._read_zip_entry(entry, _MAX_LINK_BYTES)))
            else:  # unzip writes every other type as a regular file
                yield entry.filename, Member(entry.file_size, entry)

    def _read_zip_entry(self, entry: zipfile.ZipInfo, size: int) -> bytes:
        with self._zip_lock:
            if self._process_id != os.getpid():  # a forked child would share its parent's position in the file
                self._zip, self._process_id = self._open_zip(), os.getpid()
            assert self._zip is not None
        compressed_size = entry.compress_size if size >= entry.file_size else min(entry.compress_size, size)
        with _preload_range(self._zip.fp, entry.header_offset, compressed_size + _ZIP_HEADER_BYTES):
            with self._zip_lock:
                member = self._zip.open(entry)
            try:
                return member.read(size)
            finally:
                with self._zip_lock:
                    member.close()

    def _list_tar_entries(self, file: IO[bytes], is_gzip: bool) -> Iterator[tuple[str, Entry]]:
        if is_gzip:
            total_size = self._compute_gzip_total_size()
            self.gzip_index = GzipIndex(max(_MIN_CHECKPOINT_SPACING, total_size // _MAX_CHECKPOINTS))
        stream = _TarStream(file, self.gzip_index)
        with tarfile.TarFile(fileobj=cast("IO[bytes]", stream)) as tar:
            while entry := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                yield entry.name, _convert_tar_entry(entry)
        # tarfile treats a corrupt or missing header as the end of the archive.
        if stream.last_block != bytes(tarfile.BLOCKSIZE):
            raise EOFError("The end-of-archive block is missing")
        if self.gzip_index:
            self.gzip_index.verify_checksum(file, stream.tell(), file.seek(0, os.SEEK_END))


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _convert_tar_entry(entry: tarfile.TarInfo) -> Entry:
    if entry.isdir():
        return OtherEntry.DIRECTORY
    if entry.islnk():
        return HardLink(entry.linkname)
    if entry.issym():
        return SymbolicLink(entry.linkname)
    if not entry.isreg() or entry.size < 0:
        return OtherEntry.DEVICE
    extents = cast("list[tuple[int, int]] | None", entry.sparse)
    return Member(entry.size, entry.offset_data, None if extents is None else tuple(extents))


def _preload_range(file: object, start: int, size: int) -> AbstractContextManager[None]:
    """Return a context in which reads of a range of a remote `file` need no further request."""
    return file.preload_range(start, size) if isinstance(file, RemoteFile) else nullcontext()


def _is_readable(entry: zipfile.ZipInfo) -> bool:
    """Return whether `entry` is unencrypted, and uses a compression method whose output zipfile bounds."""
    return not entry.flag_bits & 1 and entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class _TarStream:
    """A file-like view of the uncompressed bytes of a tar archive, from which tarfile reads the headers."""

    def __init__(self, file: IO[bytes], gzip_index: GzipIndex | None) -> None:
        self.file = file
        self.gzip_index = gzip_index
        self.position = 0
        self.last_block = b""

    def read_range(self, start: int, size: int) -> bytes:
        if self.gzip_index:
            return self.gzip_index.read_range(self.file, start, size)
        self.file.seek(start)
        return self.file.read(size)

    def read_member(self, start: int, size: int, extents: Sequence[tuple[int, int]] | None) -> bytes:
        """Return the first `size` bytes of the member at `start`. Outside its `extents`, a sparse member is zero."""
        if extents is None:
            return self.read_range(start, size)
        data = bytearray(size)
        for offset, extent_size in extents:
            if min(offset, extent_size) < 0:
                raise InputError(f"A sparse member has a negative extent: offset {offset:,}, size {extent_size:,}")
            if (needed_size := min(extent_size, size - offset)) > 0:
                data[offset : offset + needed_size] = self.read_range(start, needed_size)
            start += extent_size
        return bytes(data)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise InputError(f"The tar header size {size:,} is not between 0 and {_MAX_HEADER_BYTES:,} bytes")
        self.last_block = self.read_range(self.position, size)
        self.position += len(self.last_block)
        return self.last_block

    def seek(self, position: int) -> None:
        if position < self.position:
            raise InputError(f"A tar header at offset {self.position:,} points backwards, to offset {position:,}")
        self.position = position

    def tell(self) -> int:
        return self.position
