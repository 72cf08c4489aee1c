"""The unhurried work on each trial's folder: its `best/`, and its checkpoints' hashes."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice

from tune_policies.records import layout
from tune_policies.records.types import Entry, Manifest
from tune_policies.stores.local import LocalStore
from tune_policies.writer import best_dir
from tune_policies.writer.background import Task, TaskGroup
from tune_policies.writer.file_cache import FileCache
from tune_policies.writer.follower import delay_for
from tune_policies.writer.recorder import collecting, trial_best

# A trial that is improving soon drops its checkpoint, so hashing waits for it to settle.
_SETTLE_S = 10.0


class TrialFolders:
    """Works on local disks only: elsewhere there is no `best/`, and a hash costs a download."""

    def __init__(
        self,
        tasks: TaskGroup,
        files: FileCache,
        *,
        trial_dirs: bool,
        hashed: Callable[[str], None],
        released: Callable[[], None],
    ) -> None:
        self._tasks, self._files, self._trial_dirs = tasks, files, trial_dirs
        self._hashed, self._released = hashed, released
        self._task = Task(tasks, "write the trials' best/ folders and checksums", self._step, 0.25)
        self._lock = threading.Lock()
        self._linked: dict[str, str] = {}  # What each unfinished trial's best/ was last asked for.
        self._to_link: dict[str, tuple[str, Entry]] = {}  # By folder: the run and the trial's best.
        self._link_at: dict[str, float] = {}  # By folder.
        self._settling: dict[str, tuple[float, Entry]] = {}  # By path, soonest first.
        self._ready: dict[str, Entry] = {}
        self._current: str | None = None

    def offer(self, manifest: Manifest, entries: Iterable[Entry]) -> None:
        """Take a manifest, and those of its entries that have just been recorded."""
        if self._files.store.local is None:
            return
        folder, best = manifest.folder, trial_best(manifest) if self._trial_dirs else None
        with self._lock:
            wake = not self._settling
            if best is None:
                self._to_link.pop(folder, None)
                self._link_at.pop(folder, None)
            elif self._linked.get(folder) != best.path:
                self._to_link[folder], self._linked[folder] = (manifest.run, best), best.path
                files = self._files.known(layout.join(folder, best.path)) or ()
                self._link_at.setdefault(folder, time.monotonic() + delay_for(len(files)))
            for entry in entries:
                if self._files.is_hashed(entry) or entry.path in self._ready:
                    continue
                if manifest.ended:
                    self._settling.pop(entry.path, None)
                    self._ready[entry.path] = entry
                else:
                    self._settling.setdefault(entry.path, (time.monotonic() + _SETTLE_S, entry))
            wake = bool((wake and self._settling) or self._to_link or self._ready)
        if wake or (self._tasks.closing and self._settling):
            self._task.wake()

    def withdraw(self, paths: Iterable[str]) -> None:
        """These are no longer kept."""
        with self._lock:
            for path in paths:
                self._settling.pop(path, None)
                self._ready.pop(path, None)

    def in_use(self) -> list[str]:
        with self._lock:
            linking = [
                layout.join(folder, best.path) for folder, (_, best) in self._to_link.items()
            ]
            return [*filter(None, [self._current]), *linking]

    def _step(self) -> float | None:
        errors: list[Exception] = []
        now = float("inf") if self._tasks.closing else time.monotonic()
        for folder in list(self._to_link):
            if self._link_at.get(folder, 0.0) <= now:
                with collecting(errors):
                    self._link(folder)
        with self._lock:
            while self._settling and next(iter(self._settling.values()))[0] <= now:
                path = next(iter(self._settling))
                self._ready[path] = self._settling.pop(path)[1]
        started = time.monotonic()
        for path in list(self._ready):
            with collecting(errors):
                self._hash(path)
            if self._to_link and not errors and time.monotonic() - started > 0.1:
                return 0
        if errors:
            raise errors[0]
        with self._lock:
            times = [*self._link_at.values(), *(at for at, _ in islice(self._settling.values(), 1))]
        return max(min(times) - time.monotonic(), 0.25) if times else None

    def _link(self, folder: str) -> None:
        with self._lock:
            job = self._to_link.get(folder)
            self._current = job and layout.join(folder, job[1].path)
        with self._reading():
            trial = self._files.store.at(folder)
            if job and self._current and isinstance(trial, LocalStore):
                best = replace(job[1], files=self._files.files(self._current))
                best_dir.refresh(trial, job[0], best, self._task.progress, link=True)
        with self._lock:
            if self._to_link.get(folder) is job:
                self._to_link.pop(folder, None)
                self._link_at.pop(folder, None)
        self._released()

    def _hash(self, path: str) -> None:
        with self._lock:
            entry = self._ready.get(path)
            self._current = path if entry else None
        with self._reading():
            if entry is not None:
                self._files.hashed(entry, self._task.progress)
                self._task.progress(0)
                self._hashed(layout.folder_of(path))
        with self._lock:
            self._ready.pop(path, None)
        self._released()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            # Someone else deleted it. The check for losses finds that; there is nothing to retry.
            with suppress(FileNotFoundError):
                yield
        finally:
            self._current = None
