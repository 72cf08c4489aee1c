"""The unhurried work on each trial's folder: its `best/`, and its checkpoints' hashes."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from tune_policies.records import layout
from tune_policies.records.types import Manifest
from tune_policies.stores.local import LocalStore
from tune_policies.writer import best_dir
from tune_policies.writer.background import Task, TaskGroup
from tune_policies.writer.file_cache import FileCache
from tune_policies.writer.recorder import collecting, trial_best

# A trial that is improving soon drops its checkpoint, so hashing waits for it to settle.
_SETTLE_S = 10.0


class Hasher:
    """Works on local disks only: elsewhere there is no `best/`, and a hash costs a download."""

    def __init__(
        self,
        tasks: TaskGroup,
        file_cache: FileCache,
        *,
        trial_dirs: bool,
        hashed: Callable[[str], None],
        released: Callable[[], None],
    ) -> None:
        self._tasks, self._file_cache, self._trial_dirs = tasks, file_cache, trial_dirs
        self._hashed, self._released = hashed, released
        self._worker = Task(tasks, "write the trials' best/ folders and checksums", self._step)
        self._lock = threading.Lock()
        self._to_link: dict[str, Manifest] = {}
        self._to_hash: dict[str, tuple[float, Manifest]] = {}
        self._current: Manifest | None = None

    def offer(self, manifest: Manifest) -> None:
        """Take a manifest that has just been recorded."""
        if self._file_cache.store.local is None:
            return
        with self._lock:
            self._to_link.pop(manifest.folder, None)
            self._to_hash.pop(manifest.folder, None)
            if not manifest.entries:
                return
            if self._trial_dirs:
                self._to_link[manifest.folder] = manifest
            if not all(map(self._file_cache.is_hashed, manifest.entries)):
                due = time.monotonic() + (0 if manifest.ended else _SETTLE_S)
                self._to_hash[manifest.folder] = (due, manifest)
        self._worker.wake()

    def in_use(self) -> list[str]:
        with self._lock:
            return [entry.path for entry in self._current.entries] if self._current else []

    def _step(self) -> float | None:
        errors: list[Exception] = []
        for folder in list(self._to_link):
            with collecting(errors):
                self._work(folder, link=True)
        with self._lock:
            waiting = sorted((due, folder) for folder, (due, _) in self._to_hash.items())
        for due, folder in waiting:
            if due <= time.monotonic() or self._tasks.closing:
                with collecting(errors):
                    self._work(folder, link=False)
                if self._to_link and not errors:
                    break
        if errors:
            raise errors[0]
        with self._lock:
            soonest = min((due for due, _ in self._to_hash.values()), default=None)
        return None if soonest is None else max(soonest - time.monotonic(), 0)

    def _work(self, folder: str, *, link: bool) -> None:
        with self._lock:
            hashing = self._to_hash.get(folder)
            manifest = self._current = self._to_link.get(folder) if link else hashing and hashing[1]
        if manifest is None:
            return
        try:
            (self._link if link else self._hash)(manifest)
        except FileNotFoundError:
            # Someone else deleted it. The driver finds out at the end; there is nothing to retry.
            if all(self._is_there(entry.path) for entry in manifest.entries):
                raise
        finally:
            with self._lock:
                self._current = None
            self._released()
        with self._lock:
            if link and self._to_link.get(folder) is manifest:
                del self._to_link[folder]
            if not link and self._to_hash.get(folder) is hashing:
                del self._to_hash[folder]

    def _is_there(self, path: str) -> bool:
        present = layout.checkpoints_in(self._file_cache.store, layout.folder_of(path))
        return layout.name_of(path) in present

    def _link(self, manifest: Manifest) -> None:
        trial = self._file_cache.store.at(manifest.folder)
        listed = replace(manifest, entries=tuple(map(self._file_cache.listed, manifest.entries)))
        if isinstance(trial, LocalStore) and (best := trial_best(listed)):
            best_dir.refresh(trial, manifest.run, best, self._worker.progress, link=True)

    def _hash(self, manifest: Manifest) -> None:
        for entry in manifest.entries:
            self._file_cache.hashed(entry, self._worker.progress)
        self._hashed(manifest.folder)
