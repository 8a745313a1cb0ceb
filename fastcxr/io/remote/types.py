"""The values that storage clients return, and their interface."""

from pickle import PickleBuffer
from typing import NamedTuple, Protocol


class ObjectInfo(NamedTuple):
    size: int
    version: str  # the ETag, or else the modification time

    def format_file_stat(self) -> str:
        return f"{self.size} {self.version}"


class Content(NamedTuple):
    info: ObjectInfo
    # None if the size exceeds the requested limit. A PickleBuffer is sent to a worker process without a copy.
    data: bytes | PickleBuffer | None


# By path relative to the listed directory. A subdirectory has None.
Entries = dict[str, ObjectInfo | None]


class Client(Protocol):
    """Accesses one bucket or host. Each method makes one attempt, and raises FileNotFoundError for a missing object."""

    def read_info(self, url: str) -> ObjectInfo: ...

    def list_entries(self, url: str, is_recursive: bool) -> Entries: ...

    def read_object(self, url: str, max_bytes: int, listed_info: ObjectInfo | None) -> Content: ...

    def read_range(self, url: str, start: int, stop: int) -> tuple[ObjectInfo, bytes]:
        """Return the bytes from `start` to `stop`, and the version of the object that they belong to."""
