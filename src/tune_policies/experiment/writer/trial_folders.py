"""Writing each trial's `best/` and its checkpoints' hashes.

This work is not urgent, and has a task of its own.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import filterfalse, islice

from tune_policies import runtime
from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, Manifest
from tune_policies.experiment.writer import best_dir
from tune_policies.experiment.writer.background import Task, TaskGroup
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.experiment.writer.in_use import InUse
from tune_policies.experiment.writer.pending import Pending
from tune_policies.experiment.writer.recorder import collecting, trial_best

# A trial that is improving soon drops its checkpoint, so copying and hashing wait this long, or
# until the trial ends. A burst of bests then costs one copy.
_SETTLE_S = 10.0


class TrialFolders:
    """Works on local disks only: elsewhere there is no `best/`, and a hash costs a download."""

    def __init__(
        self,
        tasks: TaskGroup,
        files: FileCache,
        in_use: InUse,
        pending: Pending,
        *,
        trial_dirs: bool,
        hashed_elsewhere: Callable[[str], bool],
    ) -> None:
        self._tasks, self._files, self._trial_dirs = tasks, files, trial_dirs
        self._in_use, self._pending, self._hashed_elsewhere = in_use, pending, hashed_elsewhere
        self._task = Task(tasks, "write the trials' best/ folders and checksums", self._step, 0.25)
        self._lock = threading.Lock()
        self._wanted: dict[str, str] = {}  # What each trial's best/ was last asked to hold.
        # The copies to make, by folder, each with the time at which it is due.
        self._to_copy: dict[str, tuple[float, Manifest]] = {}
        # The checkpoints to hash later, by path, soonest first.
        self._settling: dict[str, tuple[float, Entry]] = {}
        self._ready: dict[str, Entry] = {}

    def offer(self, manifest: Manifest, entries: Iterable[Entry]) -> None:
        """Take a manifest, and those of its entries that have just been recorded."""
        if self._files.store.local is None or not manifest.objectives:
            return
        folder, best = manifest.folder, trial_best(manifest) if self._trial_dirs else None
        with self._lock:
            was_idle = not (self._settling or self._to_copy)
            # With no best, a `best/` may be left from this start or from an earlier one.
            wanted = layout.join(folder, best.path if best else layout.BEST_DIR)
            is_new = self._wanted.get(folder, None if best or manifest.ended else wanted) != wanted
            is_due = manifest.ended and (is_new or folder in self._to_copy)
            if is_new or is_due:
                due = self._to_copy.get(folder, (runtime.now() + _SETTLE_S,))[0]
                self._to_copy[folder] = 0 if is_due else due, manifest
                self._wanted[folder] = wanted
                self._in_use.set((self, folder), [wanted])
            for entry in entries:
                if self._files.is_hashed(entry) or entry.path in self._ready:
                    continue
                if manifest.ended:
                    self._settling.pop(entry.path, None)
                    self._ready[entry.path] = entry
                else:
                    self._settling.setdefault(entry.path, (runtime.now() + _SETTLE_S, entry))
            has_work = bool(self._settling or self._to_copy)
            wake = is_due or bool(self._ready) or (has_work and (was_idle or self._tasks.closing))
        if wake:
            self._task.wake()

    def withdraw(self, paths: Iterable[str]) -> None:
        """Cancel the hashing of checkpoints that are no longer kept."""
        with self._lock:
            for path in paths:
                self._settling.pop(path, None)
                self._ready.pop(path, None)

    def _step(self) -> float | None:
        errors: list[Exception] = []
        now = float("inf") if self._tasks.closing else runtime.now()
        for folder, (due, _) in list(self._to_copy.items()):
            if due <= now:
                with collecting(errors):
                    self._copy_best(folder)
        with self._lock:
            while self._settling and next(iter(self._settling.values()))[0] <= now:
                path = next(iter(self._settling))
                self._ready[path] = self._settling.pop(path)[1]
        started = runtime.now()
        # A checkpoint that another task will hash is skipped, but stays in the list. If a better
        # one displaces it there, that offer brings another turn.
        for path in filterfalse(self._hashed_elsewhere, list(self._ready)):
            folder = layout.folder_of(path)
            if folder in self._to_copy and self._wanted[folder] == path and not errors:
                continue  # Its copy will hash it.
            with collecting(errors):
                self._hash(path)
            if self._to_copy and not errors and runtime.now() - started > 0.1:
                return 0
        if errors:
            raise errors[0]
        with self._lock:
            times = [at for at, _ in (*self._to_copy.values(), *islice(self._settling.values(), 1))]
        return max(min(times) - runtime.now(), 0.25) if times else None

    def _copy_best(self, folder: str) -> None:
        with self._lock:
            job, path = self._to_copy[folder], self._wanted[folder]
            self._in_use.set(self, [path])
        files, manifest = self._files, job[1]
        with self._reading():
            if self._trial_dirs and (best := trial_best(manifest)) is not None:
                source, progress = replace(best, path=path), self._task.progress
                best_dir.refresh(files, folder, manifest.run, source, progress, check=False)
            # If `best/` holds a checkpoint that is still kept, that is an earlier start's best.
            else:
                kept = [layout.name_of(entry.path) for entry in manifest.entries]
                best_dir.remove(files.store.at(folder), manifest.run, unless=kept)
        with self._lock:
            # The same manifest may have been offered again meanwhile, and needs no second copy.
            if self._to_copy[folder] == job:
                del self._to_copy[folder]
                self._in_use.set((self, folder))
            elif not self._to_copy[folder][1].ended:  # A better one came during the copy.
                self._to_copy[folder] = runtime.now() + _SETTLE_S, self._to_copy[folder][1]
        self._pending.touch(folder)  # The manifest can now get the hashes, or be removed.

    def _hash(self, path: str) -> None:
        with self._lock:
            entry = self._ready.get(path)
            self._in_use.set(self, [path] if entry else [])
        with self._reading():
            if entry is not None:
                self._files.hashed(entry, self._task.progress)
                self._task.progress(0)
                self._pending.touch(layout.folder_of(path))
        with self._lock:
            self._ready.pop(path, None)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            # Someone else deleted it. The check for losses finds that; there is nothing to retry.
            with suppress(FileNotFoundError):
                yield
        finally:
            self._in_use.set(self)
