"""Reviews what the trials have saved, and takes what is deleted out of Tune's results."""

from collections.abc import Callable, Collection

from ray.tune.experiment import Trial

from tune_policies.driver.loans import update_loans
from tune_policies.driver.numbering import Numbering
from tune_policies.driver.winners import Winners
from tune_policies.ray_compat import checkpoint_lists
from tune_policies.ray_compat.controller import Tune, folder_of, last_result, last_score
from tune_policies.ray_compat.schedulers import Scheduler
from tune_policies.records import layout
from tune_policies.records.plain import plain
from tune_policies.records.reasons import WINNER
from tune_policies.records.types import Entry, Manifest
from tune_policies.retention.index import Change, CheckpointIndex
from tune_policies.writer.writer import Writer

_MOST_LOSS_ROUNDS = 20


class Keeper:
    def __init__(
        self,
        tune: Tune,
        scheduler: Scheduler,
        index: CheckpointIndex,
        writer: Writer,
        winners: Winners,
    ) -> None:
        self.index, self.writer = index, writer
        self.numbering = Numbering(tune, writer.store, index)
        self.trials: dict[str, Trial] = {}  # By folder.
        self.is_holding: Callable[[str], bool] = lambda folder: False
        self.was_cut_short: Callable[[Trial], bool] = lambda trial: False
        self._tune, self._scheduler, self._winners = tune, scheduler, winners
        self._order: dict[Trial, int] = {}

    def started(self, trial: Trial) -> None:
        folder = folder_of(trial)
        if folder.lower() in (layout.BEST_DIR, layout.RECORDS, layout.USER_FILES):
            raise ValueError(
                f"A trial's folder cannot be named {folder!r}, which tune-policies uses. "
                "Have trial_dirname_creator add the trial's id."
            )
        self.adopt(trial)
        self.numbering.started(trial)
        self.index.identify(folder, trial.config)
        if self.index.manifests[folder].ended:
            self.index.amend(folder, ended=False, last_result=None, trial_id=trial.trial_id)

    def adopt(self, trial: Trial) -> None:
        self.trials[folder_of(trial)] = trial
        checkpoint_lists.take_over_retention(self._tune, trial)
        self.touch(trial)

    def touch(self, trial: Trial) -> None:
        if folder := folder_of(trial):
            self.index.dirty.add(folder)

    def abandon(self, folder: str) -> None:
        """Tune has forgotten its trial, so nothing will resume it."""
        if not self.index.manifests[folder].ended:
            self.index.amend(folder, ended=True, ending="abandoned")

    def step(self) -> Change | None:
        """At the end of each of Tune's steps."""
        return self.review() if self.index.dirty or self.writer.has_news_for(self.index) else None

    def finish(self) -> None:
        """When the last trial has ended, and before Tune's last snapshot."""
        index = self.index
        index.dirty.update(index.manifests)
        for folder in index.manifests.keys() - self.trials.keys():
            self.abandon(folder)
        self.review()
        if all(manifest.ended for manifest in index.manifests.values()):  # Else one can be resumed.
            index.close_groups()
            self.step()
        self.writer.check(index)
        for _ in range(_MOST_LOSS_ROUNDS):
            if not self.writer.has_news_for(index):
                break
            self.review()
            self.writer.flush()

    def review(self, *, final: bool = False) -> Change:
        """`final` is for after Tune's last snapshot, which must stay true: nothing is dropped.

        By then Tune has marked as ended the trials that a restore will resume.
        """
        index, needs = self.index, self.index.needs
        for folder in () if final else index.dirty & self.trials.keys():
            self._note_state(folder, self.trials[folder])
        winners = {WINNER + name: entry.path for name, entry in self._winners.kept.items()}
        index.dirty.update(
            layout.folder_of(path) for _, path in winners.items() ^ needs.winners.items()
        )
        needs.winners = winners
        borrowers = (
            update_loans(self._scheduler, index, self.trials) if self._scheduler.lends else {}
        )

        folders = set(index.dirty)
        change = self.writer.hand_over(index, drop=not final)
        dropped = [entry.path for entry in change.dropped]
        for folder in folders.union(m.folder for m in change.manifests) & self.trials.keys():
            self.sync(self.trials[folder], dropped=dropped)
        for path in borrowers.keys() & dropped:
            for trial in borrowers[path]:
                self.sync(trial, own=True)
        return change

    def sync(
        self, trial: Trial, *, own: bool = False, dropped: Collection[str] | None = None
    ) -> None:
        """Make Tune's results for a trial name what the index keeps. `own` ends any borrowing."""
        folder = folder_of(trial)
        manifest = self.index.manifests.get(folder)
        if manifest and manifest.pages and dropped is not None and trial.status == Trial.RUNNING:
            gone = [path for path in dropped if layout.folder_of(path) == folder]
            checkpoint_lists.strike_out(self._tune, trial, gone)  # At a cost that does not grow.
        else:
            checkpoint_lists.set_all(self._tune, trial, manifest.all_entries if manifest else ())
        latest = checkpoint_lists.latest(trial)
        if own or latest is None or layout.folder_of(latest.path) == folder:
            checkpoint_lists.set_latest(
                self._tune, trial, self._latest(manifest) if manifest else None
            )

    def _latest(self, manifest: Manifest) -> Entry | None:
        """What a trial resumes from; once it has ended, what the script would get without us."""
        if not manifest.entries:
            return next(reversed(manifest.all_entries), None)
        newest = manifest.entries[-1]
        if not manifest.ended or newest.path in self.index.needs.winners.values():
            return newest
        return next((e for e in reversed(manifest.all_entries) if not e.requested), newest)

    def _note_state(self, folder: str, trial: Trial) -> None:
        index, needs = self.index, self.index.needs
        needs.restoring.pop(folder, None)
        if restoring := checkpoint_lists.restoring(trial):
            needs.restoring[folder] = restoring
        if trial.status != Trial.TERMINATED or self.is_holding(folder):
            return
        if folder in index.manifests and not index.manifests[folder].ended:
            ending = "cut short" if self.was_cut_short(trial) else None
            index.amend(folder, ended=True, ending=ending, last_result=plain(last_result(trial)))
        if folder != needs.leader:
            index.dirty |= needs.trial_ended(
                folder,
                last_score(trial, needs.judge.metric),
                lambda other: self._place(trial) < self._place(self.trials[other]),
            )

    def _place(self, trial: Trial) -> int:
        """Tune gives a tie to the trial that is first in its list."""
        if trial not in self._order:
            trials = self._tune.trials
            fresh = range(len(self._order), len(trials))
            self._order.update((trials[at], at) for at in fresh)
        if trial not in self._order:  # A retry has moved a trial to the end.
            self._order = {one: at for at, one in enumerate(self._tune.trials)}
        return self._order[trial]
