"""The files of checkpoints: their sizes and hashes, each worked out once."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from tune_policies import runtime
from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, File
from tune_policies.experiment.checksums import is_hashed, list_files, sha256
from tune_policies.experiment.copying import copy_files
from tune_policies.storage.store import Progress, Store, each


class FileCache:
    """Shared by the background tasks of one experiment."""

    def __init__(self, store: Store, known: Iterable[Entry] = ()) -> None:
        self.store = store
        self.total_size = 0  # The bytes of the checkpoints that are on storage now.
        self.written_size = 0  # The bytes of all that have arrived there since this process began.
        self.has_files = False  # Whether any checkpoint of the run has had a file in it.
        self.empty: set[str] = set()
        self._lock = threading.Lock()
        self._files: dict[str, tuple[File, ...]] = {}
        self._hashing: dict[str, AbstractContextManager[object]] = {}
        self._new_sizes: dict[str, int] = {}
        for entry in known:
            self.learn(entry)

    def learn(self, entry: Entry) -> None:
        """Take the files of an entry that was read from a record."""
        self._note(entry.path, entry.files)

    def forget(self, path: str) -> None:
        with self._lock:
            self.total_size -= sum(file.size for file in self._files.pop(path, ()))
            self._hashing.pop(path, None)
            self.empty.discard(path)

    def known(self, path: str) -> tuple[File, ...] | None:
        return self._files.get(path)

    def take_sizes(self) -> dict[str, int]:
        """The sizes that were found since the last call."""
        with self._lock:
            sizes, self._new_sizes = self._new_sizes, {}
        return sizes

    @property
    def has_new_sizes(self) -> bool:
        return bool(self._new_sizes)

    def is_hashed(self, entry: Entry) -> bool:
        files = self._files.get(entry.path)
        return files is not None and is_hashed(files)

    def files(self, path: str) -> tuple[File, ...]:
        """A checkpoint's files, which are now safely on disk. Raises `FileNotFoundError`.

        An object store lists a vanished folder as an empty one. So an empty checkpoint counts only
        while its folder is there and none of the run's has had a file.
        """
        if (files := self._files.get(path)) is None:
            self.store.flush(path)
            files = list_files(self.store, path)
            if _is_empty(files) and (
                self.has_files
                or layout.name_of(path)
                not in layout.checkpoints_in(self.store, layout.folder_of(path))
            ):
                raise FileNotFoundError(f"{self.store.url(path)} is missing or empty")
            files = self._note(path, files, is_new=True)
        return files

    def count_unlisted(self, path: str) -> None:
        """Add to `written_size` a checkpoint that is to be deleted before anything listed it."""
        with suppress(FileNotFoundError):
            size = sum(self.store.walk(path).values())
            with self._lock:
                self.written_size += size

    def listed(self, entry: Entry) -> Entry:
        return replace(entry, files=self.files(entry.path))

    def copy(self, entry: Entry, target: Store, progress: Progress) -> Entry:
        """Copy a checkpoint to a disk, and hash it in the same reading."""
        source, digests = self.store.at(entry.path), dict[str, str]()
        with self._hashing.setdefault(entry.path, runtime.lock()):
            files = self.files(entry.path)
            copy_files(
                source, target, files, progress, digests=None if is_hashed(files) else digests
            )
            known = (replace(f, sha256=f.sha256 or digests.get(f.name)) for f in files)
            self._files[entry.path] = tuple(known)
        return self.hashed(entry, progress)

    def hashed(self, entry: Entry, progress: Progress) -> Entry:
        folder = self.store.at(entry.path)

        def with_hash(file: File) -> File:
            if file.sha256 or file.is_folder:
                return file
            return File(file.name, file.size, sha256(folder, file.name, progress))

        with self._hashing.setdefault(entry.path, runtime.lock()):
            files = self._files[entry.path] = tuple(each(folder, with_hash, self.files(entry.path)))
        return replace(entry, files=files)

    def _note(
        self, path: str, files: tuple[File, ...], *, is_new: bool = False
    ) -> tuple[File, ...]:
        with self._lock:
            if path not in self._files:
                self._files[path] = files
                self._new_sizes[path] = sum(file.size for file in files)
                self.total_size += self._new_sizes[path]
                self.written_size += self._new_sizes[path] * is_new
                if _is_empty(files):
                    self.empty.add(path)
                else:
                    self.has_files = True
            return self._files[path]


def _is_empty(files: tuple[File, ...]) -> bool:
    return all(file.is_folder for file in files)
