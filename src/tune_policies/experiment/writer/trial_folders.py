"""Writing each trial's `best/` and its checkpoints' hashes, neither of which is urgent."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, Manifest
from tune_policies.experiment.writer import best_dir
from tune_policies.experiment.writer.background import TaskGroup
from tune_policies.experiment.writer.file_cache import FileCache
from tune_policies.experiment.writer.in_use import InUse
from tune_policies.experiment.writer.pending import Pending
from tune_policies.experiment.writer.recorder import trial_best
from tune_policies.experiment.writer.scheduler import Job, Scheduler

# A trial that is improving soon drops its checkpoint, so copying and hashing wait this long, or
# until the trial ends.
_SETTLE_S = 10.0
_LONGEST_REST_S = 0.25


class TrialFolders:
    """Works on local disks only: elsewhere there is no `best/`, and a hash costs a download.

    If someone else has deleted a checkpoint, its job is dropped. The check for losses finds that.
    """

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
        self._files, self._trial_dirs = files, trial_dirs
        self._pending, self._hashed_elsewhere = pending, hashed_elsewhere
        self._copies = Scheduler(tasks, "write the trials' best/ folders", in_use, _LONGEST_REST_S)
        self._hashes = Scheduler(tasks, "write the checkpoints' checksums", in_use, _LONGEST_REST_S)
        self._wanted: dict[str, str | None] = {}  # What each trial's best/ was last asked to hold.
        self._delayed: set[str] = set()  # The folders whose last copy was given a delay.

    def offer(self, manifest: Manifest, entries: Iterable[Entry]) -> None:
        """Take a manifest, and those of its entries that have just been recorded."""
        if self._files.store.local is None or not manifest.objectives:
            return
        folder, best = manifest.folder, trial_best(manifest) if self._trial_dirs else None
        delay_s = 0.0 if manifest.ended else _SETTLE_S
        wanted = layout.join(folder, best.path) if best else None
        # With no best, a `best/` may be left from an earlier start. The trial's end removes that.
        is_new = self._wanted.get(folder, "" if manifest.ended else None) != wanted
        if is_new or (manifest.ended and folder in self._delayed and self._copies.has(folder)):
            self._wanted[folder] = wanted
            (self._delayed.discard if manifest.ended else self._delayed.add)(folder)
            copy = partial(self._copy_best, manifest, best and replace(best, path=wanted or ""))
            self._copies.put(folder, Job(copy, frozenset(filter(None, [wanted])), lambda: delay_s))
        for entry in entries:
            if not self._files.is_hashed(entry):
                delay = partial(self._hash_delay, entry.path, delay_s)
                job = Job(partial(self._hash, entry), frozenset([entry.path]), delay, keeps=False)
                self._hashes.put(entry.path, job)
        self._hashes.look_again()

    def withdraw(self, paths: Iterable[str]) -> None:
        """Cancel the hashing of checkpoints that are no longer kept."""
        self._hashes.cancel(paths)

    def _hash_delay(self, path: str, delay_s: float) -> float:
        """Pass over a checkpoint that is to be copied, since the copy hashes it as it reads."""
        is_copied = self._copies.will_read(layout.folder_of(path), path)
        return math.inf if is_copied or self._hashed_elsewhere(path) else delay_s

    def _copy_best(self, manifest: Manifest, best: Entry | None) -> None:
        files, folder, progress = self._files, manifest.folder, self._copies.task.progress
        with suppress(FileNotFoundError):
            if best is None:
                # If `best/` holds a checkpoint that is still kept, that is an earlier start's best.
                kept = [layout.name_of(entry.path) for entry in manifest.entries]
                best_dir.remove(files.store.at(folder), manifest.run, unless=kept)
                return self._pending.touch(folder)  # The manifest may now be removed.
            try:
                best_dir.refresh(files, folder, manifest.run, best, progress, check=False)
            finally:  # A disk with no room for the copy still has room for the checksums.
                files.hashed(best, progress)
                self._pending.touch(folder)
        return None

    def _hash(self, entry: Entry) -> None:
        with suppress(FileNotFoundError):
            self._files.hashed(entry, self._hashes.task.progress)
            self._hashes.task.progress(0)
            self._pending.touch(layout.folder_of(entry.path))
