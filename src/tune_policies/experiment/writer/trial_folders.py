"""The unhurried work on each trial's folder: its `best/`, and its checkpoints' hashes."""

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
from tune_policies.experiment.writer.follower import delay_for
from tune_policies.experiment.writer.pending import Pending
from tune_policies.experiment.writer.pins import Pins
from tune_policies.experiment.writer.recorder import collecting, trial_best

# A trial that is improving soon drops its checkpoint, so hashing waits for it to settle.
_SETTLE_S = 10.0


class TrialFolders:
    """Works on local disks only: elsewhere there is no `best/`, and a hash costs a download."""

    def __init__(
        self,
        tasks: TaskGroup,
        files: FileCache,
        pins: Pins,
        pending: Pending,
        *,
        trial_dirs: bool,
        hashed_elsewhere: Callable[[str], bool],
    ) -> None:
        self._tasks, self._files, self._trial_dirs = tasks, files, trial_dirs
        self._pins, self._pending, self._hashed_elsewhere = pins, pending, hashed_elsewhere
        self._task = Task(tasks, "write the trials' best/ folders and checksums", self._step, 0.25)
        self._lock = threading.Lock()
        self._linked: dict[str, str] = {}  # What each trial's best/ was last asked to hold.
        self._to_link: dict[str, tuple[float, Manifest]] = {}  # By folder, with when it is due.
        self._settling: dict[str, tuple[float, Entry]] = {}  # By path, soonest first.
        self._ready: dict[str, Entry] = {}

    def offer(self, manifest: Manifest, entries: Iterable[Entry]) -> None:
        """Take a manifest, and those of its entries that have just been recorded."""
        if self._files.store.local is None or not manifest.objectives:
            return
        folder, best = manifest.folder, trial_best(manifest) if self._trial_dirs else None
        with self._lock:
            wake = not self._settling
            # With no best, a `best/` may be left from this start or from an earlier one.
            wanted = layout.join(folder, best.path if best else layout.BEST_DIR)
            if self._linked.get(folder, None if best or manifest.ended else wanted) != wanted:
                soon = runtime.now() + delay_for(len(self._files.known(wanted) or ()))
                self._to_link[folder] = self._to_link.get(folder, (soon,))[0], manifest
                self._linked[folder] = wanted
                self._pins.set((self, folder), [wanted])
            for entry in entries:
                if self._files.is_hashed(entry) or entry.path in self._ready:
                    continue
                if manifest.ended:
                    self._settling.pop(entry.path, None)
                    self._ready[entry.path] = entry
                else:
                    self._settling.setdefault(entry.path, (runtime.now() + _SETTLE_S, entry))
            wake = bool((wake and self._settling) or self._to_link or self._ready)
        if wake or (self._tasks.closing and self._settling):
            self._task.wake()

    def withdraw(self, paths: Iterable[str]) -> None:
        """These are no longer kept."""
        with self._lock:
            for path in paths:
                self._settling.pop(path, None)
                self._ready.pop(path, None)

    def _step(self) -> float | None:
        errors: list[Exception] = []
        now = float("inf") if self._tasks.closing else runtime.now()
        for folder, (due, _) in list(self._to_link.items()):
            if due <= now:
                with collecting(errors):
                    self._link(folder)
        with self._lock:
            while self._settling and next(iter(self._settling.values()))[0] <= now:
                path = next(iter(self._settling))
                self._ready[path] = self._settling.pop(path)[1]
        started = runtime.now()
        # One that is passed over stays ready: the offer of a better one brings another turn.
        for path in filterfalse(self._hashed_elsewhere, list(self._ready)):
            with collecting(errors):
                self._hash(path)
            if self._to_link and not errors and runtime.now() - started > 0.1:
                return 0
        if errors:
            raise errors[0]
        with self._lock:
            times = [at for at, _ in (*self._to_link.values(), *islice(self._settling.values(), 1))]
        return max(min(times) - runtime.now(), 0.25) if times else None

    def _link(self, folder: str) -> None:
        with self._lock:
            job, path = self._to_link[folder], self._linked[folder]
            self._pins.set(self, [path])
        trial, manifest = self._files.store.at(folder), job[1]
        with self._reading():
            if self._trial_dirs and (best := trial_best(manifest)) is not None:
                best = replace(best, files=self._files.files(path))
                best_dir.refresh(trial, manifest.run, best, self._task.progress, link=True)
            else:  # One that is still kept is the best by an earlier start's metric.
                kept = [layout.name_of(entry.path) for entry in manifest.entries]
                best_dir.remove(trial, manifest.run, unless=kept)
        with self._lock:
            if self._to_link[folder] is job:
                del self._to_link[folder]
                self._pins.set((self, folder))
        if manifest.is_spent:
            self._pending.touch(folder)  # Its manifest has waited for this.

    def _hash(self, path: str) -> None:
        with self._lock:
            entry = self._ready.get(path)
            self._pins.set(self, [path] if entry else [])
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
            self._pins.set(self)
