"""Restoring a run: correcting Tune's snapshot, which is seconds behind, from the records.

This runs in the driver before any trial starts.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tune_policies.core import commands
from tune_policies.core.core import Core
from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, Manifest, Reopened, Saved
from tune_policies.core.rules.reasons import Why
from tune_policies.core.rules.scores import Result, iteration_of, seconds_of, timestamp_of
from tune_policies.core.trial import Ending, TrialRecord
from tune_policies.experiment.checksums import is_hashed, mismatches
from tune_policies.experiment.writer.inventory import Found, take_stock
from tune_policies.experiment.writer.writer import Writer
from tune_policies.storage.store import no_progress
from tune_policies.text import log, plural


class Remembered(NamedTuple):
    """A trial as Tune's snapshot has it."""

    trial: TrialRecord
    registered: Sequence[Saved] = ()
    latest: Saved | None = None
    next_number: int = 0
    is_waiting: bool = True  # Whether Tune means to start it.
    reopened: Reopened | None = None
    last_result: Result | None = None


class Restore:
    def __init__(
        self,
        core: Core,
        writer: Writer,
        trials: Sequence[Remembered],
        resumes_finished: bool,
        extensions: int = 0,
    ) -> None:
        """Fill the index from storage, and correct Tune's trials by it. Nothing has started yet.

        `extensions` is their number in Tune's snapshot, which has an extension before the records.
        """
        self._core, self._writer, self._index = core, writer, core.index
        self._resumes_finished = resumes_finished
        # By trial id, the folders of trials that the snapshot lacks.
        self._unclaimed: dict[str, str] = {}
        known = {one.trial.folder: one for one in trials}
        found = take_stock(writer, core.index)
        for folder, there in found.items():
            for entry in there.manifest.entries:
                names = (why.detail for why in entry.reasons if why.kind is Why.WINNER)
                core.stops.winners.update(dict.fromkeys(names, entry))
            if folder in known:
                self._adopt(known[folder], there)
            elif folder in core.index.manifests:
                self._unclaimed[there.manifest.trial_id] = folder
        for one in trials:
            self._correct(one)
        # Queue the unfinished deletes before the review, so that the manifests that it rewrites
        # still list them.
        writer.delete(path for there in found.values() for path in there.half_deleted)
        if is_extended := extensions > core.run.extensions:
            core.stops.winners.clear()
        change = core.reviews.review()
        if is_extended:  # The writer records this after the manifests that have just been reopened.
            core.record(extensions=extensions, stop_reason=None, winner=None, stopped_trials=None)
        bests = [
            f"{top.objective.metric} {top.best.score(top.objective):.6g}" for top in change.tops
        ]
        so_far = f" Best so far: {', '.join(bests) or 'none'}." * bool(core.index.plans)
        log.info("Restored the run, with %s.%s", plural(core.index.count(), "checkpoint"), so_far)

    def claim(self, trial_id: str, config: Result) -> str | None:
        """The folder of a trial that the searcher makes a second time, if it has one."""
        manifest = self._index.manifests.get(self._unclaimed.pop(trial_id, ""))
        if manifest is None:
            return None
        # The searcher has drawn another config for the same id.
        if not self._index.is_trial_of(manifest, config):
            self._core.reviews.abandon(manifest.folder)
            return None
        self._correct(Remembered(TrialRecord(manifest.folder, trial_id, config)))
        return manifest.folder

    def _adopt(self, known: Remembered, there: Found) -> None:
        """Enter the checkpoints that Tune has registered and the records lack, as after a start
        with no policy.
        """
        index, trial, folder = self._index, known.trial, there.manifest.folder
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
        for path, result in known.registered:
            if path not in present or (
                path in recorded and not self._replaces(result, recorded[path])
            ):
                continue
            if path in recorded:
                index.forget([path])
                self._writer.files.forget(path)
            entry = index.label(path, trial.trial_id, result, requested=False)
            # Of a function's checkpoints, only the one from after its return has no such key.
            at_end = trial.is_function and "checkpoint_dir_name" not in result
            index.admit(replace(entry, at_end=at_end))

    def _replaces(self, result: Result, entry: Entry) -> bool:
        """Whether Tune, running alone, has since saved another result into the entry's folder."""
        step, its_step = ((iteration_of(r), seconds_of(r)) for r in (result, entry.metrics))
        if step == its_step or not step[0] or timestamp_of(result) < timestamp_of(entry.metrics):
            return False
        return not is_hashed(entry.files) or bool(
            mismatches(self._writer.store, entry.path, entry.files, no_progress)
        )

    def _correct(self, known: Remembered) -> None:
        """Point a trial at its newest whole checkpoint, or end it if it has ended since."""
        core, trial, folder = self._core, known.trial, known.trial.folder
        core.trials[folder] = trial
        # Never reuse a number that Tune's snapshot lists: the new checkpoint would get the old
        # one's metrics.
        for saved in known.registered:
            core.reserved(layout.join(folder, layout.name_of(saved.path)))
        self._index.dirty.add(folder)
        manifest = self._index.manifests.get(folder)
        newest = manifest.entries[-1] if manifest and manifest.entries else None
        number = layout.checkpoint_number(layout.name_of(newest.path)) if newest else None
        final = None
        if manifest is not None and known.is_waiting:
            final = None if self._resumes_finished else self._final_result(known, manifest)
            if not final:
                self._reopen(known, number)
        core.reviews.relist(folder, ends_loan=True, latest=self._still_borrowed(known, number))
        if final:
            trial.ending = Ending(final, self._index.needs.last_score(final), len(core.trials) - 1)
            core.send(commands.EndTrial(folder, final))

    def _reopen(self, known: Remembered, newest: int | None) -> None:
        """The trial trains on. `newest` is the number of its newest checkpoint."""
        self._index.reopen(known.trial.folder)
        if (how := known.reopened) and (newest or 0) < how.first_checkpoint:
            self._core.go_back(known.trial.folder, how.start)

    def _still_borrowed(self, known: Remembered, newest: int | None) -> Entry | None:
        """The other trial's checkpoint that PBT had given this one, unless it has saved since."""
        if known.latest is None or layout.folder_of(known.latest.path) == known.trial.folder:
            return None
        borrowed = self._index.entry(known.latest.path)
        if borrowed is None or (newest is not None and newest >= known.next_number):
            return None
        known.trial.borrowed = borrowed.path
        self._core.reviews.borrowers.add(known.trial)
        return borrowed

    def _final_result(self, known: Remembered, manifest: Manifest) -> Result | None:
        """The result with which a trial ended after Tune's snapshot, if it did.

        A trial that resumed from its final checkpoint would train past its end. An ending from
        before an extension does not count.
        """
        run, reopened = self._core.run, known.reopened or Reopened(0, 0, False)
        if manifest.stopped and run.stop_reason is None:
            return None  # The stop that cut it short was never recorded, so the run may go on.
        if manifest.ended and manifest.last_result and reopened.extension <= run.extensions:
            return manifest.last_result
        for newest in manifest.entries[-1:]:
            number = layout.checkpoint_number(layout.name_of(newest.path)) or 0
            if number < reopened.first_checkpoint:
                return None
            if newest.metrics.get("done"):
                return newest.metrics
            if newest.at_end:  # Tune would refuse this save's metrics, which have no score.
                return manifest.last_result or known.last_result
        return None
