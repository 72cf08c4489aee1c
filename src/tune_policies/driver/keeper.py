"""Keeping the index in step with Tune's trials, and Tune's lists in step with the index."""

from collections.abc import Iterable, Iterator, Sequence

from ray.tune.experiment import Trial

from tune_policies.driver.saves import Saves
from tune_policies.maintenance.recovery import orphans
from tune_policies.observers.warnings import MissWatch
from tune_policies.ray_compat.ray_private import Tune
from tune_policies.records import layout
from tune_policies.records.plain import plain
from tune_policies.records.types import BORROWED, RESUME_POINT, Manifest
from tune_policies.retention.index import Change, CheckpointIndex
from tune_policies.rules.gate import Gate
from tune_policies.rules.plan import Plan
from tune_policies.rules.scores import Result, iteration_of, seconds_of
from tune_policies.rules.stop import Mark
from tune_policies.stores.store import Store, each
from tune_policies.text import Once, cause
from tune_policies.writer.background import patience

# An actor that Tune has given up on may still write this many checkpoints: its own save and PBT's.
_UNSEEN_SAVES = 2
# Where a folder that was there before cannot be listed, its numbers are assumed to end below this.
_UNSEEN_HISTORY = 100_000
_RESULT_STAMP = ("trial_id", "training_iteration", "time_total_s")
# An actor that builds its own config, as RLlib's do, never learns its trial's id, and gives this.
_NO_TRIAL_ID = "default"


class Keeper:
    def __init__(
        self, tune: Tune, store: Store, run: str, plans: Sequence[Plan], misses: MissWatch
    ) -> None:
        self.index = CheckpointIndex(run, plans, tune.script)
        self.trials: dict[str, Trial] = {}  # By folder.
        self.winners: dict[str, str] = {}  # The path that each stopper's reason holds.
        self.written = 0
        self._tune, self._store, self._plans, self._misses = tune, store, plans, misses
        self._saves = Saves(tune)
        self._older_folders = set(layout.trial_folders(store))
        self._sweepable: set[str] = set()
        self._active: list[Trial] = []  # Those that had an event in this step.
        self._saved_at_s: dict[Trial, float] = {}
        self._requested: dict[Trial, int] = {}
        self._leaders: dict[str, tuple[Trial, int]] = {}
        self._gates: dict[Trial, Gate] = {}
        self._lent: set[str] = set()
        self._once = Once()

    # Tune's events

    def started(self, trial: Trial) -> None:
        folder = self._folder(trial)
        if folder.lower() in (layout.BEST_DIR, layout.RECORDS):
            raise ValueError(
                f"A trial's folder cannot be named {folder!r}, which tune-policies uses. "
                "Have trial_dirname_creator add the trial's id."
            )
        self.trials[folder] = trial
        self._tune.take_over_retention(trial)
        is_new = folder not in self.index.manifests
        if self.index.open(folder, trial.trial_id).ended:
            self.index.amend(folder, ended=False, last_result=None, trial_id=trial.trial_id)
        self._sweepable.add(folder)
        if is_new and folder in self._older_folders:
            self._inherit(folder)
        self._tune.skip_to(trial, self.index.manifests[folder].next_number)
        if (number := self._tune.next_number(trial)) > self.index.manifests[folder].next_number:
            self.index.amend(folder, next_number=number)
        latest = self._tune.latest(trial)
        self._saved_at_s[trial] = seconds_of(latest[1]) if latest else 0.0
        self._gates.pop(trial, None)

    def wants(self, trial: Trial, result: Result) -> bool:
        folder, iteration = self._folder(trial), iteration_of(result)
        unsaved_s = seconds_of(result) - self._saved_at_s.get(trial, 0.0)
        self._active.append(trial)
        wanted = False
        for plan, standings in zip(self._plans, self.index.standings, strict=True):
            try:
                if not plan.wants(
                    trial.trial_id, iteration, result, standings.bar(folder), unsaved_s
                ):
                    continue
            except Exception as error:
                self._once.warn(
                    plan.objective, "A save rule failed, so it saves: %s.", cause(error)
                )
            wanted = True
            if (score := plan.objective.score(result, iteration)) is not None:
                self._misses.wanted(plan.objective, score, trial.trial_id, iteration)
        return wanted

    def requested(self, trial: Trial, result: Result) -> None:
        self._requested[trial] = iteration_of(result)
        self._saves.watch(trial)

    def leads(self, reasons: Iterable[str], trial: Trial, result: Result) -> None:
        """The winner so far of some stoppers: its checkpoint, once there, stays."""
        self._leaders.update(dict.fromkeys(reasons, (trial, iteration_of(result))))

    def reported(self, trial: Trial, name: str, result: Result) -> None:
        """A function has stored its checkpoint already, whether or not Tune registers it."""
        self._admit(trial, layout.join(self._folder(trial), name), result)

    def saved(self, trial: Trial) -> None:
        """Tune has registered a checkpoint."""
        self._saves.arrived(trial)
        self.touch(trial)
        latest = self._tune.latest(trial)
        is_function = self._tune.is_function(trial.trainable_name)
        # A function's checkpoint came with its result, and may have been dropped since.
        if latest is None or (is_function and latest[1].get("checkpoint_dir_name")):
            return
        if not is_function:
            self._spare_skipped(latest[0])
        self._admit_save(trial, *latest)

    def failed(self, trial: Trial) -> None:
        self._leave_gap(trial)
        self.touch(trial)

    def touch(self, trial: Trial) -> None:
        if (folder := self._tune.folder(trial)) is not None:
            self.index.dirty.add(folder)

    def update_gate(self, trial: Trial, marks: tuple[Mark, ...]) -> None:
        folder = self._folder(trial)
        bars = [standings.bar(folder) for standings in self.index.standings]
        gate = Gate(
            trial.trial_id,
            tuple(zip(self._plans, bars, strict=True)),
            self._saved_at_s.get(trial, 0.0),
            marks,
            self._tune.next_pause(trial),
        )
        if gate != self._gates.get(trial):
            self._gates[trial] = gate
            self._tune.send_gate(trial, gate)

    # Reviews

    def step(self) -> Change | None:
        """At the end of each of Tune's steps: what has changed for storage, if anything."""
        for trial in self._tune.running if self._tune.lends else self._active:
            if trial.is_saving and not self._tune.is_function(trial.trainable_name):
                self._saves.watch(trial)
        self._active.clear()
        if self._saves:
            self._rescue(0)
        return self.review() if self.index.dirty else None

    def finish(self) -> Change:
        """When the last trial has ended, and before Tune's last snapshot."""
        self._rescue(patience())
        self.index.dirty.update(self.index.manifests)
        for folder, manifest in list(self.index.manifests.items()):
            if folder not in self.trials and not manifest.ended:
                self.index.amend(folder, ended=True)
        holding = [folder for folder, manifest in self.index.manifests.items() if manifest.entries]
        for folder, present in self._list(holding):
            entries = self.index.manifests[folder].entries
            if gone := [e.path for e in entries if layout.name_of(e.path) not in present]:
                self.index.forget(folder, gone)
        return self.review()

    def interrupt(self) -> Change:
        """After Tune's last snapshot, which must stay true: record what landed, drop nothing.

        Tune has by now marked as ended the trials that a restore will resume.
        """
        self._rescue(0)
        return self.index.review(
            lambda manifest: [
                (entry.path, why)
                for entry in manifest.entries
                for why in entry.reasons or [RESUME_POINT]
            ]
        )

    def leftovers(self) -> list[str]:
        """Once the actors are gone: what they wrote that the driver never heard of."""
        found = self._list(sorted(self._sweepable))
        paths = [
            p for f, present in found for p in orphans(f, present, self.index.manifests.get(f))
        ]
        return [path for path in paths if path not in self._lent]

    def review(self) -> Change:
        index = self.index
        borrowers = self._borrowers() if self._tune.lends else {}
        for folder in index.dirty & index.manifests.keys():
            trial = self.trials.get(folder)
            if trial and trial.status == Trial.TERMINATED and not index.manifests[folder].ended:
                index.amend(folder, ended=True, last_result=plain(self._tune.last_result(trial)))
                for memory in (self._saved_at_s, self._requested, self._gates):
                    memory.pop(trial, None)
        folders = set(index.dirty)
        change = index.review(self._holds)
        for folder in folders & self.trials.keys():
            self.sync(self.trials[folder])
        for path in borrowers.keys() & change.dropped:
            for trial in borrowers[path]:
                self.sync(trial, own=True)
        return change

    def sync(self, trial: Trial, *, own: bool = False) -> None:
        """Make Tune's results for a trial name what the index keeps. `own` ends any borrowing."""
        folder = self._folder(trial)
        manifest = self.index.manifests.get(folder)
        entries = manifest.entries if manifest else ()
        self._tune.set_checkpoints(trial, entries)
        latest = self._tune.latest(trial)
        if own or latest is None or layout.folder_of(latest[0]) == folder:
            self._tune.set_latest(trial, entries[-1] if entries else None)

    def _borrowers(self) -> dict[str, list[Trial]]:
        """The trials whose latest checkpoint is another's. Updates what is on loan."""
        borrowers: dict[str, list[Trial]] = {}
        lent, keeps_last = self._tune.donors(), any(plan.keeps_last for plan in self._plans)
        for folder, trial in self.trials.items():
            latest = self._tune.latest(trial)
            if latest is not None and layout.folder_of(latest[0]) != folder:
                borrowers.setdefault(latest[0], []).append(trial)
                if keeps_last or trial.status != Trial.TERMINATED:
                    lent.add(latest[0])
            lent.update(filter(None, [self._tune.restoring(trial)]))
        self.index.dirty.update(map(layout.folder_of, lent ^ self._lent))
        self._lent = lent
        return borrowers

    def _holds(self, manifest: Manifest) -> Iterator[tuple[str, str]]:
        if manifest.entries and not manifest.ended:
            yield manifest.entries[-1].path, RESUME_POINT
            trial = self.trials.get(manifest.folder)
            if trial and (restoring := self._tune.restoring(trial)):
                yield restoring, RESUME_POINT
        yield from ((path, BORROWED) for path in self._lent)
        yield from ((path, reason) for reason, path in self.winners.items())

    def _rescue(self, timeout_s: float) -> None:
        for trial in self._saves.newly_cancelled():
            self._leave_gap(trial)
        for trial, path, result in self._saves.collect(timeout_s):
            self._admit_save(trial, path, result)

    def _admit_save(self, trial: Trial, path: str, saved: Result) -> None:
        """Enter a class's checkpoint under the result that the actor stored with it."""
        last = self._tune.last_result(trial)
        if saved.get("trial_id") == _NO_TRIAL_ID and saved.get("pid") == last.get("pid"):
            saved = {**saved, "trial_id": trial.trial_id}
        is_last = all(saved.get(key) == last.get(key) for key in _RESULT_STAMP)
        if is_last or "training_iteration" not in saved:
            saved = {**saved, **last}  # The same result, with what the driver added to it.
        # A reused actor that has not stepped yet still holds another trial's result.
        self._admit(trial, path, saved if saved.get("trial_id") == trial.trial_id else {})

    def _admit(self, trial: Trial, path: str, result: Result) -> None:
        iteration = iteration_of(result)
        requested = self._requested.get(trial) == iteration
        if not self.index.admit(path, trial.trial_id, result, requested=requested):
            return
        self.written += 1
        self._saved_at_s[trial] = seconds_of(result)
        for reason, leader in list(self._leaders.items()):
            if leader == (trial, iteration):
                del self._leaders[reason]
                self.index.dirty.add(layout.folder_of(self.winners.get(reason, path)))
                self.winners[reason] = path

    def _spare_skipped(self, path: str) -> None:
        """Numbers that a class passed over are its own calls of save(), which Tune never sees."""
        manifest = self.index.manifests[layout.folder_of(path)]
        number = layout.checkpoint_number(layout.name_of(path)) or 0
        if own := set(map(layout.checkpoint_name, range(manifest.next_number, number))):
            self.index.amend(manifest.folder, foreign=manifest.foreign | own)

    def _leave_gap(self, trial: Trial) -> None:
        """Keep the trial's next actor clear of any folder that its last may still be writing."""
        manifest = self.index.manifests.get(self._tune.folder(trial) or "")
        if manifest is not None:
            used = max(manifest.next_number, self._tune.next_number(trial))
            self.index.amend(manifest.folder, next_number=used + _UNSEEN_SAVES)

    def _inherit(self, folder: str) -> None:
        """Another run has used this folder's name. Its checkpoints stay as they are."""
        for _, present in self._list([folder]):
            foreign = frozenset(present)
            self.index.amend(folder, foreign=foreign, next_number=layout.number_after(foreign))
            return
        self._sweepable.discard(folder)
        self.index.amend(folder, next_number=_UNSEEN_HISTORY)

    def _list(self, folders: Sequence[str]) -> Iterable[tuple[str, set[str]]]:
        """The checkpoints in each folder, or nothing at all if storage fails."""
        try:
            found = each(
                self._store, lambda name: layout.checkpoints_in(self._store, name), folders
            )
        except Exception as error:
            self._once.warn("list", "Could not list %s: %s.", self._store.url(), cause(error))
            return ()
        return zip(folders, found, strict=True)

    def _folder(self, trial: Trial) -> str:
        return self._tune.folder(trial) or ""
