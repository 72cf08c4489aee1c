"""Reconciling Tune's snapshot, which is seconds behind, with the records, which are not."""

from dataclasses import replace

from ray.tune.experiment import Trial

from tune_policies.driver.keeper import Keeper
from tune_policies.maintenance.recovery import Found, orphans, scan
from tune_policies.ray_compat.ray_private import Tune
from tune_policies.records import layout
from tune_policies.records.plain import plain
from tune_policies.records.types import WINNER
from tune_policies.retention.index import Change
from tune_policies.text import log
from tune_policies.writer.writer import Writer


class Restore:
    def __init__(self, tune: Tune, keeper: Keeper) -> None:
        self._tune, self._keeper, self._index = tune, keeper, keeper.index
        self._unclaimed: dict[str, str] = {}  # Folders of trials that the snapshot lacks, by id.

    def load(self, writer: Writer) -> None:
        """Fill the index from storage, and correct Tune's trials by it. Nothing has started yet."""
        tune, index = self._tune, self._index
        tune.forget_decisions()
        trials = {folder: trial for trial in tune.trials if (folder := tune.folder(trial))}
        found = {
            folder: there
            for folder, there in scan(writer.store, index.run, index.objectives).items()
            if there.stored or there.manifest.entries or folder in trials
        }
        for there in found.values():
            self._enter(there, writer)
        leftovers = []
        for folder, there in found.items():
            if folder in trials:
                self._adopt(trials[folder], there)
            else:
                self._unclaimed[there.manifest.trial_id] = folder
            leftovers += orphans(folder, there.present, index.manifests[folder])
        for folder, trial in trials.items():
            self._correct(trial, folder)
        change = self._keeper.review()
        writer.submit(replace(change, dropped=[*change.dropped, *leftovers]))
        self._announce(change, len(leftovers))

    def claim(self) -> None:
        """Give a trial that the searcher makes a second time its folder and checkpoints back."""
        while trials := self._tune.new_trials():
            for trial in trials:
                manifest = self._index.manifests.get(self._unclaimed.pop(trial.trial_id, ""))
                if manifest is None:
                    continue
                configs = [entry.config for entry in manifest.entries]
                configs.append((manifest.last_result or {}).get("config", {}))
                # A searcher may draw other values for the same id. That is another trial.
                if plain(trial.config) in configs:
                    self._tune.assign_folder(trial, manifest.folder)
                    self._correct(trial, manifest.folder)
                else:
                    self._index.amend(manifest.folder, ended=True)

    def _enter(self, there: Found, writer: Writer) -> None:
        if there.stored is not None:
            writer.recorder.learn(there.stored)
        # The extra number is for a worker that has outlived its driver and is still saving.
        after = layout.number_after(there.present) + bool(there.present)
        self._index.put(replace(there.manifest, next_number=max(there.manifest.next_number, after)))
        for entry in there.manifest.entries:
            for reason in entry.reasons:
                if reason.startswith(WINNER):
                    self._keeper.winners[reason] = entry.path

    def _adopt(self, trial: Trial, there: Found) -> None:
        """Enter what Tune registered but the records had not reached."""
        folder = there.manifest.folder
        self._index.amend(folder, trial_id=trial.trial_id)
        for path, result in self._tune.registered(trial):
            name = layout.name_of(path)
            is_newer = (layout.checkpoint_number(name) or 0) >= there.manifest.next_number
            if is_newer and name in there.present and layout.folder_of(path) == folder:
                self._index.admit(path, trial.trial_id, result)

    def _correct(self, trial: Trial, folder: str) -> None:
        """Point a trial at its newest whole checkpoint, or end it if it has ended since."""
        tune, keeper = self._tune, self._keeper
        keeper.trials[folder] = trial
        keeper.touch(trial)
        tune.take_over_retention(trial)
        manifest = self._index.manifests.get(folder)
        newest = manifest.entries[-1] if manifest and manifest.entries else None
        latest = tune.latest(trial)
        keeper.sync(trial, own=True)

        borrowed = latest and layout.folder_of(latest[0]) != folder and self._index.entry(latest[0])
        number = layout.checkpoint_number(layout.name_of(newest.path)) if newest else None
        if borrowed and (number is None or number < tune.next_number(trial)):
            tune.set_latest(trial, borrowed)

        if manifest is None or trial.status != Trial.PENDING:
            return
        # From its final checkpoint a trial would train past its end.
        final = manifest.last_result if manifest.ended else None
        if newest is not None and newest.metrics.get("done"):
            final = final or newest.metrics
        if final and not tune.resumes_finished:
            tune.finish(trial, final)
        else:
            self._index.amend(folder, ended=False, last_result=None)

    def _announce(self, change: Change, cleared: int) -> None:
        kept = sum(len(manifest.entries) for manifest in self._index.manifests.values())
        bests = [f"{goal.metric} {entry.score(goal):.6g}" for goal, entry in change.bests]
        log.info(
            "Restored: %d checkpoints are kept, %d unfinished ones cleared. Best so far: %s.",
            kept,
            cleared,
            ", ".join(bests) or "none",
        )
