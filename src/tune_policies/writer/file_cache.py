"""The files of checkpoints: their sizes and hashes, each worked out once."""

import threading
from dataclasses import replace

from tune_policies.records.checksums import list_files, sha256
from tune_policies.records.types import Entry, File
from tune_policies.stores.store import Progress, Store, each


class FileCache:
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
