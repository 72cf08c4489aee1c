"""What the package needs from a place that holds files."""

import copy
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

Progress = Callable[[int], None]  # Told of bytes as they move. It may raise, to cancel.

CHUNK = 1 << 20

_S = TypeVar("_S", bound="Store")
_T = TypeVar("_T")
_R = TypeVar("_R")


class Item(NamedTuple):
    name: str
    is_folder: bool
    modified: float | None = None


class S3Object(NamedTuple):
    host: str  # Empty for AWS itself.
    bucket: str
    key: str


class Store(ABC):
    """A folder. Paths are relative to it, with `/` between their parts on every system."""

    root: str

    @property
    def local(self) -> Path | None:
        """The folder itself, if it is on this machine."""
        return None

    def at(self: _S, path: str) -> _S:
        inner = copy.copy(self)
        inner.root = self._full(path)
        return inner

    def split(self: _S) -> tuple[_S, str]:
        """The folder above, and this one's name in it."""
        outer = copy.copy(self)
        outer.root, name = posixpath.split(self.root)
        return outer, name

    def _full(self, path: str) -> str:
        return posixpath.join(self.root, path) if path else self.root

    @abstractmethod
    def url(self, path: str = "") -> str:
        """A name to show, free of secrets."""

    @abstractmethod
    def open(self, path: str) -> IO[bytes]:
        """Open a file to read, or raise `FileNotFoundError`."""

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return file.read()

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Replace a file in one step, durably."""

    @abstractmethod
    def receive(self, path: str, source: "Store", name: str, size: int, progress: Progress) -> None:
        """Copy in the file `name` of another store. A failure may leave a part of it."""

    @abstractmethod
    def children(self, path: str = "") -> list[Item]:
        """What is directly in a folder; nothing if there is no such folder."""

    @abstractmethod
    def walk(self, path: str) -> dict[str, int]:
        """The size of each file below a folder, by its path in that folder."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def remove_folder(self, path: str) -> None:
        """Delete a folder and all in it, if it is there."""

    @abstractmethod
    def arrow(self, path: str) -> tuple[Any, str]:
        """The pyarrow file system and path, which is how Ray names a folder."""

    def make_folder(self, path: str) -> None:
        """Make a folder, where the store has such things."""
        return

    def flush(self, path: str) -> None:
        """Make a folder that another process wrote outlast a power cut."""
        return

    def abort_uploads(self, prefix: str) -> None:
        """Discard unfinished uploads to paths that start so."""
        return

    def s3_object(self, path: str) -> S3Object | None:
        """Where the file is on S3, for a copy within the server."""
        return None


def pump(source: IO[bytes], write: Callable[[bytes], object], progress: Progress) -> None:
    while chunk := source.read(CHUNK):
        write(chunk)
        progress(len(chunk))


def no_progress(_: int) -> None:
    return


def each(store: Store, work: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
    """Do small pieces of I/O, several at a time where each waits on a network."""
    items = list(items)
    if store.local is not None or len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(8, "tune-policies") as pool:
        return list(pool.map(work, items))
