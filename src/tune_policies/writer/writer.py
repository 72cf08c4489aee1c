"""Brings storage into line with the driver's index, off the driver's loop.

The driver hands over changes and never waits. From there a checkpoint moves one way:
recorded, then hashed and copied, and what it displaced is deleted once no copy is reading it.
"""

import threading
import time
from collections.abc import Iterable, Sequence
from functools import partial

from tune_policies.records import layout
from tune_policies.records.types import Entry, Manifest, Run
from tune_policies.retention.index import Change
from tune_policies.rules.scores import Objective
from tune_policies.stores.local import LocalStore
from tune_policies.stores.store import Store, each
from tune_policies.writer import best_dir
from tune_policies.writer.background import Follower, Task, TaskGroup
from tune_policies.writer.file_cache import FileCache
from tune_policies.writer.hasher import Hasher
from tune_policies.writer.mirror import Mirror
from tune_policies.writer.recorder import Recorder, collecting

# Until Tune's snapshot knows that a trial has ended, its empty manifest keeps a restore from
# running it again. Tune takes a snapshot every ten seconds or so.
_EMPTY_MANIFEST_S = 120.0


class Writer:
    def __init__(
        self,
        store: Store,
        run: Run,
        *,
        mirrors: Sequence[Mirror] = (),
        best_dir: bool = False,
        trial_dirs: bool = False,
    ) -> None:
        self.store = store
        self.file_cache = FileCache(store)
        self.recorder = Recorder(self.file_cache, run.id, run.objectives)
        self._run, self._best_dir = run, best_dir
        self._lock = threading.Lock()
        self._manifests: dict[str, Manifest] = {}  # The newest of each folder.
        self._dirty: set[str] = set()
        self._bests: dict[Objective, Entry] = {}
        self._dropped: list[str] = []
        self._deletable: set[str] = set()
        self._empty_since: dict[str, float] = {}
        self._sealed: dict[Objective, str] = {}

        tasks = self._tasks = TaskGroup()
        self._records = Task(tasks, f"write the records in {store.url()}", self._record)
        self._deletes = Task(tasks, "delete the checkpoints that are not kept", self._delete)
        self._hasher = Hasher(
            tasks,
            self.file_cache,
            trial_dirs=trial_dirs,
            hashed=self._touch,
            released=self._release,
        )
        self._copies: dict[Objective, Follower[Entry]] = {
            goal: Follower(
                tasks,
                f"copy and hash the best {goal.metric}",
                partial(self._seal_best, goal),
                self._release,
            )
            for goal in run.objectives
        }
        self.mirrors: dict[Mirror, Follower[Entry]] = {
            mirror: Follower(
                tasks, f"mirror to {mirror.store.url()}", partial(self._send, mirror), self._release
            )
            for mirror in mirrors
        }

    def submit(self, change: Change, run: Run | None = None) -> None:
        with self._lock:
            for manifest in change.manifests:
                self._manifests[manifest.folder] = manifest
                self._dirty.add(manifest.folder)
                self._empty_since.pop(manifest.folder, None)
            stopped = run is not None and run.stop_reason != self._run.stop_reason
            self._run = run or self._run
            before = dict(self._bests)
            self._bests.update(change.bests)
            # A mirror does not wait for the records: it matters most when this disk is failing.
            for mirror, follower in self.mirrors.items():
                old, new = before.get(mirror.objective), self._bests.get(mirror.objective)
                if new is not None and (old is None or old.path != new.path or stopped):
                    follower.offer(new)
            self._dropped += change.dropped
        self._records.wake()

    def close(self) -> list[Task]:
        """Wait for the work in hand. Returns the workers that had to be given up."""
        self._tasks.closing = True
        self._records.wake()
        self._tasks.close()
        return [worker for worker in self._tasks.workers if worker.abandoned]

    def _record(self) -> None:
        with self._lock:
            manifests = [self._manifests[folder] for folder in sorted(self._dirty)]
            bests, run, dropped = list(self._bests.items()), self._run, list(self._dropped)
            self._dirty.clear()
        try:
            self.recorder.commit(manifests, bests, self._records.progress)
        except BaseException:
            with self._lock:
                self._dirty.update(manifest.folder for manifest in manifests)
            raise
        finally:
            self._offer_recorded_bests()
        for manifest in manifests:
            self._hasher.offer(manifest)
        with self._lock:
            del self._dropped[: len(dropped)]
            self._deletable.update(dropped)
            for manifest in manifests:
                if manifest.is_spent and manifest.folder not in self._dirty:
                    self._empty_since[manifest.folder] = time.monotonic()
        self._release()
        self.recorder.write_run(run)
        self._retire()

    def _offer_recorded_bests(self) -> None:
        for objective, entry in self.recorder.bests.items():
            if self._sealed.get(objective) != entry.path:
                self._sealed[objective] = entry.path
                self._copies[objective].offer(entry)

    def _retire(self) -> None:
        oldest = time.monotonic() - (0 if self._tasks.closing else _EMPTY_MANIFEST_S)
        with self._lock:
            # A manifest also tells a restore whose the half-deleted folders beside it are.
            deleting = {layout.folder_of(path) for path in self._deletable}
            folders = [
                f for f, at in self._empty_since.items() if at <= oldest and f not in deleting
            ]
        each(self.store, self.recorder.retire, folders)
        with self._lock:
            for folder in folders:
                if self._empty_since.pop(folder, None) is not None:
                    del self._manifests[folder]

    def _touch(self, folder: str) -> None:
        """Have a folder's records written again, now that its hashes are known."""
        with self._lock:
            if folder in self._manifests and folder not in self._empty_since:
                self._dirty.add(folder)
        self._records.wake()

    def _release(self) -> None:
        if self._deletable:
            self._deletes.wake()

    def _in_use(self) -> Iterable[str]:
        yield from self._hasher.in_use()
        for follower in (*self._copies.values(), *self.mirrors.values()):
            yield from (entry.path for entry in follower.in_use())

    def _delete(self) -> None:
        with self._lock:
            paths = set(self._deletable)
        errors: list[Exception] = []
        # What is deletable is never offered again, so a path that is free now stays free.
        for path in sorted(paths.difference(self._in_use())):
            with collecting(errors):
                self.store.remove_folder(path)
                self.file_cache.forget(path)
                with self._lock:
                    self._deletable.discard(path)
            self._deletes.progress(1)
        if self._tasks.closing and paths - self._deletable:
            self._records.wake()  # To retire the manifests that were waiting for these.
        if errors:
            raise errors[0]

    def _seal_best(self, objective: Objective, entry: Entry, worker: Task) -> None:
        first = objective == self._run.objectives[0]
        if first and self._best_dir and isinstance(self.store, LocalStore):
            best_dir.refresh(self.store, self._run.id, entry, worker.progress, link=False)
        if self._bests[objective].path == entry.path and not self.file_cache.is_hashed(entry):
            self.file_cache.hashed(entry, worker.progress)
        self._touch(layout.folder_of(entry.path))

    def _send(self, mirror: Mirror, entry: Entry, worker: Task) -> None:
        worker.expected = self.file_cache.listed(entry).size
        mirror.publish(self.file_cache, entry, worker.progress)
        if self._run.stop_reason is not None:
            mirror.publish_run(self._run)
        mirror.tidy(worker.progress)
