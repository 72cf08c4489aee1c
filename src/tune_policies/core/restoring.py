"""Correcting the trials of Tune's snapshot, which is seconds behind, from the records."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tune_policies.core import commands
from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, Manifest, Reopened, Run, Saved
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.core.reviews import Reviews
from tune_policies.core.rules.scores import Result
from tune_policies.core.trial import Ending, TrialRecord


class Remembered(NamedTuple):
    """A trial as Tune's snapshot has it."""

    trial: TrialRecord
    registered: Sequence[Saved] = ()
    latest: Saved | None = None
    next_number: int = 0
    is_waiting: bool = True  # Whether Tune means to start it.
    reopened: Reopened | None = None
    last_result: Result | None = None


class Corrections:
    def __init__(
        self,
        run: Run,
        index: CheckpointIndex,
        trials: dict[str, TrialRecord],
        reviews: Reviews,
        send: Callable[[commands.Command], None],
        *,
        resumes_finished: bool,
    ) -> None:
        self._run, self._index, self._trials = run, index, trials
        self._reviews, self._send, self._resumes_finished = reviews, send, resumes_finished
        # By trial id, the folders that the records have and Tune's snapshot lacks.
        self._unclaimed: dict[str, str] = {}

    def correct_all(self, known: Sequence[Remembered]) -> None:
        folders = {one.trial.folder for one in known}
        for folder, manifest in self._index.manifests.items():
            if folder not in folders:
                self._unclaimed[manifest.trial_id] = folder
        for one in known:
            self.correct(one)

    def claim(self, trial_id: str, config: Result) -> str | None:
        """The folder of a trial that the searcher makes a second time, if it has one."""
        manifest = self._index.manifests.get(self._unclaimed.pop(trial_id, ""))
        if manifest is None:
            return None
        # The searcher has drawn another config for the same id.
        if not self._index.is_trial_of(manifest, config):
            self._reviews.abandon(manifest.folder)
            return None
        return manifest.folder

    def correct(self, known: Remembered) -> None:
        """Point a trial at its newest whole checkpoint, or end it if it has ended since."""
        trial, folder = known.trial, known.trial.folder
        self._trials[folder] = trial
        # A new checkpoint with a number that Tune's snapshot lists would get the old one's metrics.
        for saved in known.registered:
            trial.reserve(saved.path)
        self._index.dirty.add(folder)
        manifest = self._index.manifests.get(folder)
        newest = manifest.entries[-1] if manifest and manifest.entries else None
        number = layout.checkpoint_number(layout.name_of(newest.path)) if newest else None
        final = None
        if manifest is not None and known.is_waiting:
            final = None if self._resumes_finished else self._final_result(known, manifest)
            if not final:
                self._reopen(known, number)
        self._reviews.relist(
            folder, replaces_borrowed=True, latest=self._still_borrowed(known, number)
        )
        if final:
            score, place = self._index.needs.last_score(final), len(self._trials) - 1
            trial.ending = Ending(final, score, place)
            self._send(commands.EndTrial(folder, final))

    def _reopen(self, known: Remembered, newest: int | None) -> None:
        """The trial trains on. `newest` is the number of its newest checkpoint."""
        manifest = self._index.manifests[known.trial.folder]
        if manifest.stopped and manifest.entries and manifest.entries[-1].metrics.get("done"):
            # The stop had marked this result as done, which would end the trial at a later restore.
            *older, last = manifest.entries
            last = replace(last, metrics={**last.metrics, "done": False})
            self._index.put(replace(manifest, entries=(*older, last)))
        self._index.reopen(known.trial.folder)
        if (how := known.reopened) and (newest or 0) < how.first_checkpoint:
            self._reviews.go_back(known.trial.folder, how.start)

    def _still_borrowed(self, known: Remembered, newest: int | None) -> Entry | None:
        """The other trial's checkpoint that PBT had given this one, unless it has saved since."""
        if known.latest is None or layout.folder_of(known.latest.path) == known.trial.folder:
            return None
        borrowed = self._index.entry(known.latest.path)
        if borrowed is None or (newest is not None and newest >= known.next_number):
            return None
        known.trial.borrowed = borrowed.path
        self._reviews.borrowers.add(known.trial)
        return borrowed

    def _final_result(self, known: Remembered, manifest: Manifest) -> Result | None:
        """The result with which a trial ended after Tune's snapshot, if it did.

        A trial that resumed from its final checkpoint would train past its end. An ending from
        before an extension does not count.
        """
        run, reopened = self._run, known.reopened or Reopened(0, 0, False)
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
