"""Reconciling Tune's snapshot, which is seconds behind, with the records, which are not."""

from ray.tune.experiment import Trial

from tune_policies.driver.keeper import Keeper
from tune_policies.driver.winners import Winners
from tune_policies.files.checksums import is_hashed, mismatches
from tune_policies.ray_compat import checkpoint_lists, restoring, saves
from tune_policies.ray_compat.controller import Tune, folder_of
from tune_policies.records import layout
from tune_policies.records.reasons import WINNER
from tune_policies.records.types import Entry
from tune_policies.rules.scores import Result, iteration_of, seconds_of, timestamp_of
from tune_policies.stores.store import no_progress
from tune_policies.text import log
from tune_policies.writer.inventory import Found, take_stock


class Restore:
    def __init__(self, tune: Tune, keeper: Keeper, winners: Winners) -> None:
        """Fill the index from storage, and correct Tune's trials by it. Nothing has started yet."""
        self._tune, self._keeper, self._index = tune, keeper, keeper.index
        self._unclaimed: dict[str, str] = {}  # Folders of trials that the snapshot lacks, by id.
        trials = {folder: trial for trial in tune.trials if (folder := folder_of(trial))}
        found = take_stock(keeper.writer, keeper.index)
        for folder, there in found.items():
            for entry in there.manifest.entries:
                names = (
                    why.removeprefix(WINNER) for why in entry.reasons if why.startswith(WINNER)
                )
                winners.kept.update(dict.fromkeys(names, entry))
            if folder in trials:
                self._adopt(trials[folder], there)
            elif folder in keeper.index.manifests:
                self._unclaimed[there.manifest.trial_id] = folder
        for trial in trials.values():
            self._correct(trial)
        change = keeper.review()
        keeper.writer.deleter.add(path for there in found.values() for path in there.half_deleted)
        bests = [
            f"{top.objective.metric} {top.best.score(top.objective):.6g}" for top in change.tops
        ]
        log.info(
            "Restored: %d checkpoints are kept. Best so far: %s.",
            keeper.index.count(),
            ", ".join(bests) or "none",
        )

    def claim(self) -> None:
        """Give a trial that the searcher makes a second time its folder and checkpoints back."""
        while trials := restoring.new_trials(self._tune):
            for trial in trials:
                manifest = self._index.manifests.get(self._unclaimed.pop(trial.trial_id, ""))
                if manifest is None:
                    continue
                # A searcher may draw other values for the same id. That is another trial.
                if self._index.is_trial_of(manifest, trial.config):
                    restoring.assign_folder(trial, manifest.folder)
                    self._correct(trial)
                else:
                    self._keeper.abandon(manifest.folder)

    def _adopt(self, trial: Trial, there: Found) -> None:
        """Enter what Tune registered and the records lack, as after a start without the pack."""
        index, folder = self._index, there.manifest.folder
        if folder not in index.manifests:
            index.put(there.manifest)
        index.amend(folder, trial_id=trial.trial_id)
        index.identify(folder, trial.config)
        recorded = {
            entry.path: entry for entry in (there.stored.all_entries if there.stored else ())
        }
        present = {layout.join(folder, name) for name in there.present}.difference(
            there.half_deleted
        )
        for path, result in checkpoint_lists.registered(trial):
            if path not in present or (
                path in recorded and not self._replaces(result, recorded[path])
            ):
                continue
            if path in recorded:
                index.forget([path])
                self._keeper.writer.files.forget(path)
            index.admit(index.label(path, trial.trial_id, result, requested=False))

    def _replaces(self, result: Result, entry: Entry) -> bool:
        """Whether Tune, running alone, has since saved another result into the entry's folder."""
        step, its_step = ((iteration_of(r), seconds_of(r)) for r in (result, entry.metrics))
        when, its_when = map(timestamp_of, (result, entry.metrics))
        if step == its_step or not step[0] or when < its_when:
            return False
        store = self._keeper.writer.store
        return not is_hashed(entry.files) or bool(
            mismatches(store, entry.path, entry.files, no_progress)
        )

    def _correct(self, trial: Trial) -> None:
        """Point a trial at its newest whole checkpoint, or end it if it has ended since."""
        tune, keeper, folder = self._tune, self._keeper, folder_of(trial)
        keeper.adopt(trial)
        manifest = self._index.manifests.get(folder)
        newest = manifest.entries[-1] if manifest and manifest.entries else None
        latest = checkpoint_lists.latest(trial)
        final = None
        if manifest is not None and trial.status == Trial.PENDING:
            # From its final checkpoint a trial would train past its end.
            final = manifest.last_result if manifest.ended else None
            if newest is not None and newest.metrics.get("done"):
                final = final or newest.metrics
            if not final or tune.settings.resumes_finished:
                final = None
                self._index.amend(folder, ended=False, last_result=None)
        keeper.sync(trial, own=True)

        is_borrowed = latest is not None and layout.folder_of(latest.path) != folder
        borrowed = self._index.entry(latest.path) if latest and is_borrowed else None
        number = layout.checkpoint_number(layout.name_of(newest.path)) if newest else None
        if borrowed and (number is None or number < saves.next_number(trial)):
            checkpoint_lists.set_latest(tune, trial, borrowed)
        if final:
            restoring.finish(tune, trial, final)
