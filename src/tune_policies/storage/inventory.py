"""The files of checkpoints: their sizes and hashes, each worked out once."""

import hashlib
import threading
from collections.abc import Iterable
from dataclasses import replace

from tune_policies.storage.records import Entry, File
from tune_policies.storage.store import Progress, Store, each, no_progress, pump


def sha256(store: Store, path: str, progress: Progress = no_progress) -> str:
    digest = hashlib.sha256()
    with store.open(path) as file:
        pump(file, digest.update, progress)
    return digest.hexdigest()


def list_files(store: Store, path: str) -> tuple[File, ...]:
    return tuple(File(name, size) for name, size in sorted(store.walk(path).items()))


def flaws(
    store: Store, path: str, files: Iterable[File], hashing: Progress | None = None
) -> list[str]:
    """How a folder differs from its record, by size, and by hash too if `hashing` is given."""
    try:
        found = store.walk(path)
    except FileNotFoundError:
        return ["the folder is missing"]

    def flaw(file: File) -> str | None:
        if file.name not in found:
            return f"{file.name} is missing"
        if found[file.name] != file.size:
            return f"{file.name} has {found[file.name]} bytes, not {file.size}"
        if hashing is None or file.sha256 is None:
            return None
        try:
            same = sha256(store.at(path), file.name, hashing) == file.sha256
        except FileNotFoundError:
            return f"{file.name} is missing"
        return None if same else f"{file.name} does not match its checksum"

    return list(filter(None, each(store, flaw, files) if hashing else map(flaw, files)))


class Inventory:
    """Shared by the background threads of one experiment."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.total_size = 0
        self._lock = threading.Lock()
        self._files: dict[str, tuple[File, ...]] = {}
        self._hashing: dict[str, threading.Lock] = {}

    def learn(self, entry: Entry) -> None:
        """Take the files of an entry that was read from a record."""
        self._note(entry.path, entry.files)

    def forget(self, path: str) -> None:
        with self._lock:
            self.total_size -= sum(file.size for file in self._files.pop(path, ()))
            self._hashing.pop(path, None)

    def is_hashed(self, entry: Entry) -> bool:
        return entry.path in self._files and all(f.sha256 for f in self._files[entry.path])

    def listed(self, entry: Entry) -> Entry:
        """The entry with its files, which are now safely on disk."""
        files = self._files.get(entry.path)
        if files is None:
            self.store.flush(entry.path)
            files = self._note(entry.path, list_files(self.store, entry.path))
        return replace(entry, files=files)

    def hashed(self, entry: Entry, progress: Progress) -> Entry:
        folder = self.store.at(entry.path)

        def seal(file: File) -> File:
            return replace(file, sha256=file.sha256 or sha256(folder, file.name, progress))

        with self._hashing.setdefault(entry.path, threading.Lock()):
            files = self._files[entry.path] = tuple(each(folder, seal, self.listed(entry).files))
        return replace(entry, files=files)

    def _note(self, path: str, files: tuple[File, ...]) -> tuple[File, ...]:
        with self._lock:
            if path not in self._files:
                self._files[path] = files
                self.total_size += sum(file.size for file in files)
            return self._files[path]
