"""The core of a run. Call a method for each event, and then carry out `take_commands()`."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tune_policies import runtime
from tune_policies.core import commands
from tune_policies.core.holds import Holds
from tune_policies.core.messages import Notes
from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, Heartbeat, Run, Saved
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.core.reviews import Reviews, Storage
from tune_policies.core.rules import reasons
from tune_policies.core.rules.gate import ALWAYS, Gate, Pause
from tune_policies.core.rules.plan import Plan
from tune_policies.core.rules.sample import Sample
from tune_policies.core.rules.scores import Objective, Result, iteration_of, seconds_of
from tune_policies.core.rules.script import Script
from tune_policies.core.rules.stop import AllMarks
from tune_policies.core.save_cost import SaveCost
from tune_policies.core.trial import Ending, TrialRecord
from tune_policies.core.warnings import MissWatch
from tune_policies.core.winners import Winners
from tune_policies.text import Once, cause

# An actor that Tune has given up on may still write this many checkpoints: its own save and PBT's.
_UNSEEN_SAVES = 2
# Where a folder that was there before cannot be listed, its numbers are assumed to end below this.
_UNSEEN_HISTORY = 100_000
_SAMPLED_SAVES = 200


class Core:
    """A trial is named by its folder. With no plans, it keeps what the script alone would keep."""

    def __init__(
        self,
        run: Run,
        plans: Sequence[Plan],
        script: Script,
        storage: Storage,
        channel: str = "",
        now: Callable[[], float] = runtime.now,
    ) -> None:
        self.run, self.index = run, CheckpointIndex(run.id, plans, script)
        self.trials: dict[str, TrialRecord] = {}
        self.results: int = run.counts.get("results", 0)
        self.written: int = run.counts.get("written", 0)
        self._own_before: int = run.counts.get("own", 0)
        self.finished = False  # Whether no trial is left, as opposed to an interruption.
        self.winners, self.misses, self.cost = Winners(), MissWatch(), SaveCost()
        self.saves = Sample(_SAMPLED_SAVES)
        self._commands: list[commands.Command] = []
        self.send = send = self._commands.append
        self.holds = Holds(self.index, send, self._written_late, now)
        self.reviews = Reviews(self.index, storage, self.trials, self.holds, self.winners, send)
        self._storage, self._channel, self._now = storage, channel, now
        self._script, self._tokens = script, itertools.count()
        self._once = Once()

    def take_commands(self) -> list[commands.Command]:
        taken, self._commands[:] = list(self._commands), []
        return taken

    @property
    def counts(self) -> dict[str, int]:
        skipped = max(self.results - self.written, 0)
        own = self.cost.own + self._own_before
        counts = {"results": self.results, "written": self.written, "skipped": skipped}
        return counts | ({"own": own} if own else {})

    def carry_on(self, earlier: Heartbeat) -> None:
        """After a kill, the heartbeat has later counts than the run's record."""
        self.saves = Sample(_SAMPLED_SAVES, earlier.saves)
        if (counts := earlier.counts)["results"] > self.results:
            self.results, self.written = counts["results"], counts["written"]
            self._own_before = counts.get("own", 0)

    def first_free(self, folder: str) -> int:
        """The first checkpoint number that nothing has or may be writing."""
        manifest = self.index.manifests.get(folder)
        return max(manifest.next_number if manifest else 0, self.trials[folder].reserved)

    # A trial's events

    def started(self, new: TrialRecord, latest: Saved | None = None, next_number: int = 0) -> None:
        """Its actor is up, and is about to load `latest`. Tune would number from `next_number`."""
        index, folder = self.index, new.folder
        if index.plans and folder.lower() in (layout.BEST_DIR, layout.RECORDS, layout.USER_FILES):
            raise ValueError(
                f"A trial's folder cannot be named {folder!r}, which tune-policies uses. "
                "Have trial_dirname_creator add the trial's id."
            )
        trial = self.trials.setdefault(folder, new)
        trial.trial_id, trial.is_function, trial.can_save = (
            new.trial_id,
            new.is_function,
            new.can_save,
        )
        trial.saved_at_s = seconds_of(latest.result) if latest else 0.0
        trial.gate = trial.ending = None
        if folder not in index.manifests:
            self._open(trial)
        index.identify(folder, trial.config)
        number = max(self.first_free(folder), next_number)
        index.amend(folder, next_number=number, trial_id=trial.trial_id)
        if index.manifests[folder].ended:
            index.amend(folder, ended=False, last_result=None)
        # Another trial's weights, which PBT has lent it, did not earn this one's scores.
        own = (
            index.entry(latest.path) if latest and layout.folder_of(latest.path) == folder else None
        )
        trial.windows = dict(own.windows) if own else {}
        if latest is not None:
            index.needs.restoring[folder] = latest.path
        self.send(commands.NumberFrom(folder, number, starting=True))

    def result(
        self,
        folder: str,
        result: Result,
        notes: Notes = Notes(),  # noqa: B008
        *,
        wins: Iterable[str] = (),
        tune_saves: bool = False,
        must: bool = False,
        may_hold: bool = True,
    ) -> bool:
        """`wins` names the stoppers whose winner it is. `tune_saves`: no save may be asked for.

        Returns whether the trial's holds must be written before Tune goes on: the scheduler may
        pause it here, and what it would resume from is still held.
        """
        trial, iteration = self.trials[folder], iteration_of(result)
        self.results += 1
        self.cost.stepped(result)
        self._has_loaded(folder)
        trial.was_replaced = tune_saves
        within = self._save_within(trial, result)
        self._take_scores(trial, result)
        for name in wins:
            self.winners.awaited[name], must = (folder, iteration), True
        within = 0.0 if must else within
        if trial.is_function:
            self.misses.function_reported(result, wanted=within is not None, held=bool(notes.token))
            return self._take_report(trial, result, notes, wanted=within is not None)
        if within is None or tune_saves:
            return False
        if within and may_hold:
            self.cost.held(on_disk=not trial.has_snapshot)
            entry = self._label(
                trial, f"{folder}/hold-{next(self._tokens)}", result, requested=True
            )
            self.holds.ask(entry, within, self._channel)
        elif trial.can_save:
            trial.requested = iteration, self._now()
            self.send(commands.Save(folder))
        return False

    def update_gate(
        self,
        folder: str,
        marks: tuple[AllMarks, ...] = (),
        pause: Pause | None = None,
        may_suspend: bool = False,
    ) -> None:
        """Before a function's step: tell it what it needs in order to decide by itself."""
        trial, plans = self.trials[folder], self.index.plans
        bars = tuple(zip(plans, self.index.bars(folder), strict=True))
        pause = pause if plans else ALWAYS  # With no policy, a function always saves.
        gate = Gate(
            trial.trial_id,
            self._channel,
            bars,
            trial.saved_at_s,
            marks,
            pause,
            may_suspend,
            self.index.contexts(folder, trial.windows),
        )
        if gate != trial.gate:
            trial.gate = gate
            self.send(commands.SendGate(folder, gate))

    def saved(self, folder: str, path: str, result: Result) -> None:
        """A checkpoint has reached storage, whether or not Tune has registered it."""
        trial = self.trials[folder]
        iteration, asked_at = trial.requested or (None, 0.0)
        if requested := iteration == iteration_of(result):
            trial.requested = None
            self.cost.saved(path, self._now() - asked_at, outside_steps=True)
        elif (every := self._script.frequency) and iteration_of(result) % every == 0:
            self.cost.periodic += 1
        self._enter(trial, self._label(trial, path, result, requested=requested))

    def reserved(self, path: str) -> None:
        """A hold has taken this number, or Tune's snapshot lists it."""
        trial, after = (
            self.trials[layout.folder_of(path)],
            layout.number_after([layout.name_of(path)]),
        )
        trial.reserved = max(trial.reserved, after)

    def gave_up(self, folder: str, next_number: int) -> None:
        """Tune has given up on a trial's actor, or on its save, which may yet write a folder."""
        if folder in self.index.manifests:
            used = max(self.first_free(folder), next_number)
            self.index.amend(folder, next_number=used + _UNSEEN_SAVES)

    def ended(self, folder: str, ending: Ending) -> None:
        trial = self.trials[folder]
        trial.ending, trial.gate = ending, None
        self._has_loaded(folder)
        self.index.dirty.add(folder)

    # The run's events

    def lent(self, donors: Collection[str], borrowed: Mapping[str, str]) -> None:
        """What the scheduler keeps for copying, and by folder what trials are to resume from."""
        for trial in self.reviews.borrowers:
            trial.borrowed = None
        for folder, path in borrowed.items():
            self.trials[folder].borrowed = path
        self.reviews.donors = set(donors)
        self.reviews.borrowers = {self.trials[folder] for folder in borrowed}

    def stopped(
        self, reason: str, winner: tuple[str, Objective] | None = None, *, resumable: bool = False
    ) -> None:
        """Only once the winner is safe: a restore that finds a stop trains no further."""
        name, goal = winner or (None, None)
        if name in self.winners.awaited and self.trials[self.winners.awaited[name][0]].is_function:
            self.misses.winner_unsaved()
        if self.reviews.is_due:
            self.reviews.review()
        entry = self.winners.of(name)
        recorded = (goal.bare, entry) if goal and entry else None
        self.record(stop_reason=reason, resumable=resumable, winner=recorded)

    def finish(self) -> None:
        """When the last trial has ended, and before Tune's last snapshot."""
        self.finished = True
        self.reviews.finish()

    def close(self, unreported: Iterable[str] = (), *, failed: bool = False) -> None:
        """After Tune's last snapshot. The `unreported` were stored for results that never came."""
        self.reviews.review(final=True)
        strays = (*unreported, *self.holds.unclaimed())
        self._storage.delete([path for path in strays if self.index.entry(path) is None])
        state = "finished" if self.finished else "interrupted"
        self.record(state=state, failed=failed, hints=self.hints())

    def record(self, **changes: Any) -> None:
        self.run = replace(self.run, counts=self.counts, **changes)
        self._storage.record_run(self.run)

    def hints(self) -> dict[str, str]:
        """For `best()`'s error: by metric, why no checkpoint has a score."""
        lacking = [goal for goal in self.index.objectives if self.index.best(goal) is None]
        found = {g.metric: self.misses.hint(g) or self.run.hints.get(g.metric) for g in lacking}
        if self.holds.wanted():  # It is not missed, only not written yet.
            return {}
        return {metric: hint for metric, hint in found.items() if hint}

    def _open(self, trial: TrialRecord) -> None:
        """If another run has used this folder's name, its checkpoints stay as they are."""
        self.index.open(trial.folder, trial.trial_id)
        try:
            foreign = self._storage.foreign_checkpoints(trial.folder)
            self.index.amend(
                trial.folder, foreign=foreign, next_number=layout.number_after(foreign)
            )
        except Exception as error:
            self._once.warn("list", "Could not list %s: %s.", trial.folder, cause(error))
            self.index.amend(trial.folder, next_number=_UNSEEN_HISTORY)

    def _has_loaded(self, folder: str) -> None:
        if self.index.needs.restoring.pop(folder, None):
            self.index.dirty.add(folder)

    def _save_within(self, trial: TrialRecord, result: Result) -> float | None:
        """How many seconds this result's checkpoint may be held, or None if no policy wants one."""
        iteration, answers = iteration_of(result), []
        unsaved_s = seconds_of(result) - trial.saved_at_s
        bars, contexts = (
            self.index.bars(trial.folder),
            self.index.contexts(trial.folder, trial.windows),
        )
        for plan, bar, context in zip(self.index.plans, bars, contexts, strict=True):
            try:
                within = plan.save_within(
                    trial.trial_id, iteration, result, bar, unsaved_s, context
                )
            except Exception as error:
                within = 0.0
                self._once.warn(
                    plan.objective, "A save rule failed, so it saves: %s.", cause(error)
                )
            if within is not None:
                answers.append(within)
                self.misses.wanted(plan.objective, trial.trial_id, result)
        return min(answers, default=None)

    def _take_scores(self, trial: TrialRecord, result: Result) -> None:
        iteration = iteration_of(result)
        for goal in self.index.objectives:
            score = goal.score(result, iteration)
            self.misses.scored(goal, trial.trial_id, result, score)
            if goal.smooth > 1:
                window = goal.window(trial.windows.get(goal.metric, ()), score)
                trial.windows = {**trial.windows, goal.metric: window}
        if trial.windows:
            trial.earlier_windows = {
                **dict(list(trial.earlier_windows.items())[-2:]),
                iteration: trial.windows,
            }

    def _take_report(
        self, trial: TrialRecord, result: Result, notes: Notes, *, wanted: bool
    ) -> bool:
        """A function has stored or held its checkpoint before the driver hears of it."""
        trial.skipped_last, name = notes.skipped, result.get("checkpoint_dir_name")
        for warning in notes.warnings:
            self._once.warn(warning, "%s", warning)
        if notes.by_train:  # One that was copied to the trial is counted when it is entered.
            self.cost.by_train += 1
            self.written += not (name or notes.token)
        self.cost.by_trainer += trial.is_trainer and bool(name)
        if is_own := bool(name or notes.token) and not notes.asked:
            self.cost.made_by_script(wanted=wanted, held=bool(notes.token))
        if notes.token:
            self.reserved(notes.path)
            entry = self._label(trial, layout.join(trial.folder, notes.token), result)
            self.holds.told(entry, notes.within_s, own=is_own)
            self.cost.held(on_disk=notes.on_disk)
        elif name:
            entry = self._label(trial, layout.join(trial.folder, name), result)
            if notes.forced and self.index.plans and self.index.needs.is_unscored(entry):
                entry = replace(entry, reasons=(reasons.FORCED,))
            if not notes.forced:
                self.cost.saved(entry.path, notes.save_s)
            self._enter(trial, entry)
        elif trial.gate and trial.gate.pause and trial.gate.pause.due(result):
            own = [hold for hold in self.holds.wanted(trial.folder) if hold.is_own]
            for hold in own:
                self.holds.released(hold.token)
            return bool(own)
        return False

    def _written_late(self, entry: Entry) -> None:
        folder, after = (
            layout.folder_of(entry.path),
            layout.number_after([layout.name_of(entry.path)]),
        )
        self.send(commands.NumberFrom(folder, after))
        self._enter(trial := self.trials[folder], entry)
        is_newest = self.index.manifests[folder].entries[-1].path == entry.path
        if trial.is_function and is_newest and not trial.was_replaced:
            # As Tune's registering it would have, it takes the place of what the trial borrowed.
            self.reviews.relist(folder, ends_loan=True, dropped=())

    def _label(
        self, trial: TrialRecord, path: str, result: Result, *, requested: bool = False
    ) -> Entry:
        if trial.folder not in self.index.manifests:  # It has ended with nothing, or so it seemed.
            self.index.open(trial.folder, trial.trial_id)
            self.index.identify(trial.folder, trial.config)
        requested = requested and bool(self.index.plans)
        entry = self.index.label(path, trial.trial_id, result, requested=requested)
        windows = trial.earlier_windows.get(entry.iteration)
        return replace(entry, windows=windows) if windows else entry

    def _enter(self, trial: TrialRecord, entry: Entry) -> None:
        self.winners.arrived(entry)
        self.index.dirty.add(trial.folder)
        if self.index.admit(entry):
            self.written += 1
            trial.saved_at_s = max(trial.saved_at_s, seconds_of(entry.metrics))
            self.holds.drop_displaced()
            for goal in self.index.objectives[:1]:
                self.saves.add(goal.point(entry.result))
