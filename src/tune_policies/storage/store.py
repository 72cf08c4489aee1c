"""`Store`, the interface that the package needs from any place that holds files."""

import copy
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from tune_policies import runtime
from tune_policies.errors import StorageError
from tune_policies.runtime.threads import DaemonPool, in_turn
from tune_policies.storage import disk

# A function that is called with each count of bytes as they move, and with 0 when a file is done.
# It may raise an error to cancel the work.
Progress = Callable[[int], None]

CHUNK = 1 << 20
TEMPORARY = ".tmp"
_ATTEMPTS = 20
# These schemes have no folders, and show a file only once it is whole.
OBJECT_STORES = frozenset({"s3", "gs", "gcs", "abfs"})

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
    has_uri = True  # Whether `open_store(url())` leads to the same folder.
    options: Mapping[str, Any] = {}  # The options that it was opened with, if it was opened by URI.

    @property
    def local(self) -> Path | None:
        """The folder itself, if it is on this machine."""
        return None

    @property
    def is_own_disk(self) -> bool:
        """Whether the folder is on a disk of this machine. A mounted network disk is not."""
        return self.local is not None and disk.is_own(str(self.local))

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

    def read(self, path: str, limit: int | None = None) -> bytes:
        """A file's bytes, or the first `limit` of them."""
        with self.open(path) as file:
            return read_up_to(file, limit)

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Replace a file durably, and in one step where the store can."""

    @abstractmethod
    def receive(self, path: str, source: "Store", name: str, size: int, progress: Progress) -> None:
        """Copy in the file `name` of another store. A failure may leave a part of it."""

    def receive_hashed(
        self, path: str, source: "Store", size: int, progress: Progress
    ) -> str | None:
        """Copy in the file of the same path. Returns its SHA-256, if that costs no extra read."""
        self.receive(path, source, path, size, progress)
        return None

    @abstractmethod
    def children(self, path: str = "") -> list[Item]:
        """What is directly in a folder; nothing if there is no such folder."""

    @abstractmethod
    def walk(self, path: str) -> dict[str, int]:
        """The size of each file below a folder, by its path there. An empty folder ends in `/`."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def remove_folder(self, path: str) -> None:
        """Delete a folder and all in it, if it is there."""

    @abstractmethod
    def arrow(self, path: str) -> tuple[Any, str]:
        """The pyarrow file system and path, which is how Ray names a folder."""

    def move(self, old: str, new: str) -> None:
        """Move a file."""
        self.receive(new, self, old, self._size(old), no_progress)
        self.remove(old)

    def move_folder(self, old: str, new: str) -> bool:
        """Rename a folder in one step, or return False where the store cannot."""
        return False

    def is_hard_link(self, path: str) -> bool:
        """Whether the file has a second name, under which an edit would show too."""
        return False

    def has(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return any(item.name == name for item in self.children(folder))

    def make_folder(self, path: str) -> None:
        """Make a folder for files that follow, where the store needs one."""
        return

    def make_empty_folder(self, path: str) -> None:
        self.make_folder(path)

    def flush(self, path: str) -> None:
        """Make a folder that another process wrote outlast a power cut."""
        return

    def abort_uploads(self, prefix: str) -> None:
        """Discard unfinished uploads to paths that start so."""
        return

    def s3_object(self, path: str) -> S3Object | None:
        """Where the file is on S3, for a copy within the server."""
        return None

    # Two writers are kept apart by a lock, by a conditional write, or not at all.

    def lock(self, path: str) -> AbstractContextManager[object]:
        return nullcontext()

    def version(self, path: str) -> str | None:
        """A tag for the file's present content, for `write_if`, or None if there is
        no such file.
        """
        return None

    def write_if(self, path: str, data: bytes, version: str | None) -> bool:
        """Replace a file unless it has changed since `version`. Returns whether it did."""
        self.write(path, data)
        return True

    def excludes_writers(self, path: str) -> bool:
        """Try, on a file that exists, whether `lock` or `write_if` really works here."""
        return False

    def _size(self, path: str) -> int:
        return self.walk(posixpath.dirname(path))[posixpath.basename(path)]

    def _write_by_move(
        self, path: str, data: bytes, put: Callable[[str], None], move: Callable[[str], None]
    ) -> None:
        """Write a temporary file and move it into place.

        The result is read back, since some file systems refuse to move onto a file, and WebHDFS
        silently does nothing.
        """

        def holds_data() -> bool:
            with suppress(FileNotFoundError):
                return self.read(path, len(data) + 1) == data
            return False

        temporary = temporary_beside(path)
        put(temporary)
        with suppress(FileExistsError, FileNotFoundError, NotImplementedError):
            move(temporary)
        if not holds_data():
            self.remove(temporary)
            put(path)
            if not holds_data():
                raise StorageError(f"{self.url(path)} did not come back as it was written")


def attempts(problem: str) -> Iterator[int]:
    """Count the attempts at work that another writer can undo.

    Raises `StorageError` after the last.
    """
    for attempt in range(_ATTEMPTS):
        yield attempt
        runtime.sleep(0.01 * attempt)
    raise StorageError(f"{problem}, {_ATTEMPTS} times in a row")


def temporary_beside(path: str) -> str:
    return posixpath.join(posixpath.dirname(path), runtime.token(4) + TEMPORARY)


def with_empty_folders(sizes: dict[str, int], folders: Iterable[str]) -> dict[str, int]:
    """What `walk` returns, from all the files and all the folders."""
    folders, filled = set(folders), set[str]()
    for name in (*sizes, *folders):
        while (name := posixpath.dirname(name)) and name not in filled:
            filled.add(name)
    return {**sizes, **{f"{folder}/": 0 for folder in folders - filled if folder}}


def read_up_to(file: IO[bytes], limit: int | None) -> bytes:
    data = bytearray()
    while (limit is None or len(data) < limit) and (chunk := file.read(CHUNK)):
        data += chunk
    return bytes(data[:limit])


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
        with in_turn(len(items)):
            return [work(item) for item in items]
    with DaemonPool(8) as pool:
        return list(pool.map(work, items))
