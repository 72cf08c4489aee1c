"""From a result to its checkpoint in the index: saved now, held, or skipped."""

import time
from dataclasses import replace

from ray.tune.experiment import Trial

from tune_policies.driver.decisions import Decisions
from tune_policies.driver.holds import Holds
from tune_policies.driver.keeper import Keeper
from tune_policies.driver.reporter import Reporter
from tune_policies.driver.saves_in_flight import SavesInFlight, result_of
from tune_policies.driver.winners import Winners
from tune_policies.in_trial.messages import Notes, take_notes
from tune_policies.in_trial.staging import remove_abandoned
from tune_policies.ray_compat import checkpoint_lists, saves
from tune_policies.ray_compat.controller import Tune, actor_of, folder_of
from tune_policies.ray_compat.mailbox import Mailbox
from tune_policies.ray_compat.trainables import Trainables
from tune_policies.records import layout, reasons
from tune_policies.records.types import Entry
from tune_policies.rules.scores import Result, iteration_of


class Saving:
    """With no policy there is no keeper, and only a stopper or a suspension asks for a save."""

    def __init__(
        self,
        tune: Tune,
        keeper: Keeper | None,
        decisions: Decisions,
        winners: Winners,
        reporter: Reporter,
        mailbox: Mailbox,
    ) -> None:
        self._tune, self._keeper, self._decisions = tune, keeper, decisions
        self._winners, self._reporter = winners, reporter
        self._trainables, self._in_flight = Trainables(), SavesInFlight()
        self._requested: dict[Trial, tuple[int, float]] = {}  # For which iteration, and when.
        self.holds: Holds | None = None
        if keeper is not None and keeper.index.held is not None:
            remove_abandoned()
            self.holds = Holds(keeper, keeper.index.held, mailbox, self._written_late)
            keeper.is_holding = self.holds.is_holding

    def is_function(self, trial: Trial) -> bool:
        return self._trainables.is_function(trial.trainable_name)

    def on_result(
        self, trial: Trial, result: Result, notes: Notes, *, must: bool, may_hold: bool
    ) -> None:
        within = self._decisions.save_within(trial, result)
        if self._winners.take(trial, result) or must:
            within = 0.0
        if self.is_function(trial):
            self._reporter.misses.function_reported(
                result, wanted=within is not None, held=bool(notes.token)
            )
            self._take_report(trial, result, notes)
        elif actor_of(trial) is None:
            # The scheduler has just replaced it. A replay of PBT saves first, behind Tune's back.
            latest = checkpoint_lists.latest(trial)
            is_own = latest is not None and layout.folder_of(latest.path) == folder_of(trial)
            if latest and is_own and iteration_of(latest.result) == iteration_of(result):
                self._enter(trial, self._label(trial, latest.path, result))
        elif within is not None and not saves.is_due(trial, result):
            if within and may_hold and self.holds is not None:
                path = layout.join(folder_of(trial), self.holds.new_token())
                self.holds.ask(
                    self._tune, trial, self._label(trial, path, result, requested=True), within
                )
            elif self._trainables.can_save(trial.trainable_name):
                saves.request(self._tune, trial, result)
                self._requested[trial] = iteration_of(result), time.monotonic()
                self._in_flight.watch(trial)

    def on_registered(self, trial: Trial) -> None:
        self._in_flight.arrived(trial)
        if (latest := checkpoint_lists.latest(trial)) is None:
            return
        take_notes(latest.result)
        if self._keeper is not None:
            self._keeper.touch(trial)
        # A function's checkpoint came with its result, and may have been dropped since.
        if not (self.is_function(trial) and latest.result.get("checkpoint_dir_name")):
            self._take_save(trial, latest.path, latest.result)

    def step(self, active: list[Trial], timeout_s: float = 0) -> None:
        """Follow the saves of the `active` trials, and take in what has landed outside Tune."""
        for trial in active:
            if trial.is_saving and not self.is_function(trial):
                self._in_flight.watch(trial)
        if self._in_flight:
            for trial in self._in_flight.newly_cancelled():
                if self._keeper is not None:
                    self._keeper.numbering.leave_gap(trial)
            for trial, saved in self._in_flight.collect(timeout_s):
                self._take_save(trial, *saved)
        if self.holds is not None:
            self.holds.poll()

    def write_holds(self, trial: Trial | None = None) -> None:
        if self.holds is not None:
            self.holds.wait(trial)

    def _take_report(self, trial: Trial, result: Result, notes: Notes) -> None:
        """A function has stored or held its checkpoint, whether or not Tune registers it."""
        folder = folder_of(trial)
        if name := result.get("checkpoint_dir_name"):
            entry = self._label(trial, layout.join(folder, name), result)
            if notes.forced and self._keeper and self._keeper.index.needs.is_unscored(entry):
                entry = replace(entry, reasons=(reasons.FORCED,))
            if notes.save_s and not notes.forced:
                self._reporter.cost.saved(entry.path, notes.save_s)
            self._enter(trial, entry)
        elif notes.token and self.holds is not None:
            self.holds.told(
                trial, self._label(trial, layout.join(folder, notes.token), result), notes
            )

    def _take_save(self, trial: Trial, path: str, saved: Result) -> None:
        result = result_of(trial, saved)
        iteration, asked_at = self._requested.get(trial, (None, 0.0))
        if requested := iteration == iteration_of(result):
            del self._requested[trial]
            self._reporter.cost.saved(path, time.monotonic() - asked_at, outside_steps=True)
        self._enter(trial, self._label(trial, path, result, requested=requested))

    def _written_late(self, trial: Trial, entry: Entry) -> None:
        saves.count_to(self._tune, trial, layout.number_after([layout.name_of(entry.path)]))
        self._enter(trial, entry)

    def _label(self, trial: Trial, path: str, result: Result, *, requested: bool = False) -> Entry:
        if self._keeper is None:
            return Entry.label(path, trial.trial_id, result, (), sequence=0)
        return self._keeper.index.label(path, trial.trial_id, result, requested=requested)

    def _enter(self, trial: Trial, entry: Entry) -> None:
        self._winners.arrived(trial, entry)
        if self._keeper is not None and self._keeper.index.admit(entry):
            self._reporter.state.written += 1
            self._decisions.saved(trial, entry.metrics)
            if self.holds is not None:
                self.holds.drop_displaced()
