"""Reconciling Tune's snapshot, which is seconds behind, with the records, which are not."""

from collections.abc import Sequence
from typing import NamedTuple

from tune_policies.core import commands
from tune_policies.core.core import Core
from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, Saved
from tune_policies.core.rules.reasons import WINNER
from tune_policies.core.rules.scores import Result, iteration_of, seconds_of, timestamp_of
from tune_policies.core.trial import Ending, TrialRecord
from tune_policies.experiment.checksums import is_hashed, mismatches
from tune_policies.experiment.writer.inventory import Found, take_stock
from tune_policies.experiment.writer.writer import Writer
from tune_policies.storage.store import no_progress
from tune_policies.text import log


class Remembered(NamedTuple):
    """A trial as Tune's snapshot has it."""

    trial: TrialRecord
    registered: Sequence[Saved] = ()
    latest: Saved | None = None
    next_number: int = 0
    is_waiting: bool = True  # Whether Tune means to start it.


class Restore:
    def __init__(
        self, core: Core, writer: Writer, trials: Sequence[Remembered], resumes_finished: bool
    ) -> None:
        """Fill the index from storage, and correct Tune's trials by it. Nothing has started yet."""
        self._core, self._writer, self._index = core, writer, core.index
        self._resumes_finished = resumes_finished
        self._unclaimed: dict[str, str] = {}  # Folders of trials that the snapshot lacks, by id.
        known = {one.trial.folder: one for one in trials}
        found = take_stock(writer, core.index)
        for folder, there in found.items():
            for entry in there.manifest.entries:
                names = (
                    why.removeprefix(WINNER) for why in entry.reasons if why.startswith(WINNER)
                )
                core.winners.kept.update(dict.fromkeys(names, entry))
            if folder in known:
                self._adopt(known[folder], there)
            elif folder in core.index.manifests:
                self._unclaimed[there.manifest.trial_id] = folder
        for one in trials:
            self._correct(one)
        # First, so that the manifests that the review rewrites go on listing them.
        writer.delete(path for there in found.values() for path in there.half_deleted)
        change = core.reviews.review()
        bests = [
            f"{top.objective.metric} {top.best.score(top.objective):.6g}" for top in change.tops
        ]
        so_far = f" Best so far: {', '.join(bests) or 'none'}." * bool(core.index.plans)
        log.info("Restored: %d checkpoints are kept.%s", core.index.count(), so_far)

    def claim(self, trial_id: str, config: Result) -> str | None:
        """The folder of a trial that the searcher makes a second time, if it has one."""
        manifest = self._index.manifests.get(self._unclaimed.pop(trial_id, ""))
        if manifest is None:
            return None
        if not self._index.is_trial_of(manifest, config):  # It drew other values for the same id.
            self._core.reviews.abandon(manifest.folder)
            return None
        self._correct(Remembered(TrialRecord(manifest.folder, trial_id, config)))
        return manifest.folder

    def _adopt(self, known: Remembered, there: Found) -> None:
        """Enter what Tune registered and the records lack, as after a start without the pack."""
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
            index.admit(index.label(path, trial.trial_id, result, requested=False))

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
        # The snapshot would lend its label to a new checkpoint under a number that it lists.
        for saved in known.registered:
            core.reserved(layout.join(folder, layout.name_of(saved.path)))
        self._index.dirty.add(folder)
        manifest = self._index.manifests.get(folder)
        newest = manifest.entries[-1] if manifest and manifest.entries else None
        final = None
        if manifest is not None and known.is_waiting:
            # From its final checkpoint a trial would train past its end.
            final = manifest.last_result if manifest.ended else None
            if newest is not None and newest.metrics.get("done"):
                final = final or newest.metrics
            if not final or self._resumes_finished:
                final = None
                self._index.amend(folder, ended=False, last_result=None)
        is_borrowed = known.latest is not None and layout.folder_of(known.latest.path) != folder
        borrowed = self._index.entry(known.latest.path) if known.latest and is_borrowed else None
        number = layout.checkpoint_number(layout.name_of(newest.path)) if newest else None
        if borrowed and (number is None or number < known.next_number):
            trial.borrowed = borrowed.path
            core.reviews.borrowers.add(trial)
        core.reviews.relist(folder, ends_loan=True, latest=borrowed if trial.borrowed else None)
        if final:
            trial.ending = Ending(final, self._index.needs.last_score(final), len(core.trials) - 1)
            core.send(commands.EndTrial(folder, final))
