"""The core of a run, which decides what is saved and what is kept.

It runs on the driver's main thread and knows nothing of Ray. Its caller, which is the driver's
session, a replay or the simulator, calls one method for each event and then carries out
`take_commands()`.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tune_policies import runtime
from tune_policies.core import commands
from tune_policies.core.holds import Hold, Holds
from tune_policies.core.messages import NodeFolder, Notes
from tune_policies.core.records import layout
from tune_policies.core.records.plain import plain
from tune_policies.core.records.types import Entry, Heartbeat, Run, Saved
from tune_policies.core.retention.index import CheckpointIndex
from tune_policies.core.reviews import Reviews, Storage
from tune_policies.core.rules.gate import ALWAYS, Gate, Pause, is_resume_point, unless_no_quicker
from tune_policies.core.rules.plan import AT_ONCE, Plan
from tune_policies.core.rules.reasons import Why
from tune_policies.core.rules.sample import Sample
from tune_policies.core.rules.scores import (
    Objective,
    Result,
    as_number,
    find,
    iteration_of,
    seconds_of,
    without_scores,
)
from tune_policies.core.rules.script import Script
from tune_policies.core.rules.stop import StopRule
from tune_policies.core.stops import Stops
from tune_policies.core.trial import Ending, TrialRecord
from tune_policies.core.warnings import MissWatch
from tune_policies.text import Once, cause

# An actor that Tune has given up on may still write this many checkpoints: its own save and PBT's.
_UNSEEN_SAVES = 2
# If a trial's folder cannot be listed, its old checkpoint numbers are assumed to be below this.
_UNSEEN_HISTORY = 100_000
_SAMPLED_SAVES = 200


class Core:
    """The state of one run.

    Every method names a trial by its folder. Each policy gives the core one plan. A run with no
    policy has none, and keeps what the script alone would keep.
    """

    def __init__(
        self,
        run: Run,
        plans: Sequence[Plan],
        script: Script,
        storage: Storage,
        channel: str = "",
        now: Callable[[], float] = runtime.now,
        patience_s: float = math.inf,
    ) -> None:
        """`patience_s` is how long the end of a trial waits for a write that keeps failing."""
        self.run = run
        self.index = CheckpointIndex(run.id, plans, script, storage.copies_trial_bests)
        self.trials: dict[str, TrialRecord] = {}
        self.results: int = run.counts.get("results", 0)
        self.written: int = run.counts.get("written", 0)
        # The checkpoints that functions have made by themselves, for `tune.report`.
        self._own: int = run.counts.get("own", 0)
        self.finished = False  # This stays False if the run is interrupted.
        self.stops, self.misses = Stops(), MissWatch()
        self.saves = Sample(_SAMPLED_SAVES)
        self._commands: list[commands.Command] = []
        self.send = send = self._commands.append
        self.holds = Holds(self.index, send, self._written_late, storage.delete, now, patience_s)
        self.reviews = Reviews(self.index, storage, self.trials, self.holds, self.stops, send)
        self.trials_per_node = 1  # So many trials may share a node's temporary directory.
        self._storage, self._channel, self._now = storage, channel, now
        self._unseen = [goal.metric for goal in self.index.objectives]  # No result has had these.
        self._tokens = itertools.count()
        # A framework's callback may explain why its metric can rank no checkpoint.
        self._why_unranked = ""
        self._once = Once()

    def take_commands(self) -> list[commands.Command]:
        taken, self._commands[:] = list(self._commands), []
        return taken

    @property
    def counts(self) -> dict[str, int]:
        skipped = max(self.results - self.written, 0)
        counts = {"results": self.results, "written": self.written, "skipped": skipped}
        return counts | ({"own": self._own} if self._own else {})

    def carry_on(self, earlier: Heartbeat) -> None:
        """Go on from the counts in the last heartbeat, which after a kill is newer than the run's
        record.
        """
        self.saves = Sample(_SAMPLED_SAVES, earlier.saves)
        if (counts := earlier.counts)["results"] > self.results:
            self.results, self.written = counts["results"], counts["written"]
            self._own = counts.get("own", 0)

    def first_free(self, folder: str) -> int:
        """The first checkpoint number that no checkpoint has, and that no save may be using."""
        manifest = self.index.manifests.get(folder)
        return max(manifest.next_number if manifest else 0, self.trials[folder].reserved)

    # A trial's events

    def started(self, new: TrialRecord, latest: Saved | None = None, next_number: int = 0) -> None:
        """A trial's actor has started, and is about to load `latest`.

        Tune would give its next checkpoint `next_number`.
        """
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
        trial.iteration = iteration_of(latest.result) if latest else 0
        trial.gate = trial.ending = trial.skipped_at = trial.end_label = None
        if folder not in index.manifests:
            self._open(trial)
        index.identify(folder, trial.config)
        number = max(self.first_free(folder), next_number)
        index.amend(folder, next_number=number, trial_id=trial.trial_id)
        index.reopen(folder)
        self._unseen = [goal.metric for goal in index.objectives if self._is_unseen(goal)]
        # If PBT has lent the trial another's checkpoint, its own earlier scores no longer apply.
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
        tune_saves: bool = False,
        must: bool = False,
        may_hold: bool = True,
        is_own_disk: bool = False,
        is_stopped: bool = False,
    ) -> None:
        """A trial has reported a result. Decide whether to save it, hold it or skip it.

        `tune_saves` means that Tune saves this result anyway, or has taken the trial's actor away,
        so the core must not ask for a save. `must` asks for a save whatever the rules say.
        `is_own_disk` means that the storage is a disk of the trial's own node. `is_stopped` means
        that the run's stop ends the trial at this result.
        """
        trial, iteration = self.trials[folder], iteration_of(result)
        self.results += 1
        self._has_loaded(folder)
        trial.was_replaced = tune_saves
        if trial.windows and iteration <= trial.iteration:
            self._roll_windows_back(trial, iteration - 1)
        trial.iteration = iteration
        within = self._save_within(trial, result)
        self._take_scores(trial, result)
        wins = self.stops.take_wins()
        if is_stopped and not wins:  # A restore that finds a winner's checkpoint also stops.
            self.index.amend(folder, stopped=True)
        for name in wins:
            self.stops.awaited[name], must = (folder, iteration), True
        within = AT_ONCE if must else within
        if trial.is_function:
            self.misses.function_reported(result, wanted=within is not None, held=bool(notes.token))
            self._take_report(trial, result, notes)
        elif within is not None and not tune_saves:
            within = unless_no_quicker(
                within, is_own_disk=is_own_disk, has_snapshot=trial.has_snapshot
            )
            self._request_save(trial, result, within if may_hold else AT_ONCE)

    def about_to_end(
        self, folder: str, result: Result, last_score: float | None, place: int, *, returned: bool
    ) -> None:
        """Tune ends the trial after this result, or has found that its function has `returned`.

        Tune's `get_best_result()` pairs the best last score with that trial's newest checkpoint.
        So a trial that takes that lead runs the save that `report` skipped.
        """
        trial = self.trials[folder]
        if not self.index.needs.takes_lead(last_score, place) or trial.skipped_at is None:
            return
        held = [h for h in self.holds.wanted(folder) if h.entry.iteration == trial.skipped_at]
        for hold in held:
            hold.is_resume_point = True
        self.holds.hurry(held, is_ending=True)
        if not held:
            # That save may have no score, so a restore needs this result to end the trial with.
            self.index.amend(folder, last_result=plain(result))
            # Unless the function is still inside that `report`, its state may have changed.
            is_same_state = not returned and trial.skipped_at == iteration_of(result)
            trial.end_label = result if is_same_state else without_scores(result)
            self.send(commands.SaveAtEnd(folder, trial.end_label))

    def update_gate(
        self, folder: str, pause: Pause | None = None, may_suspend: bool = False
    ) -> None:
        """Before a function's step, send it what it needs to decide by itself whether to save."""
        trial = self.trials[folder]
        pause = pause if self.index.plans else ALWAYS  # With no policy, a function always saves.
        gate = self._gate(trial)._replace(
            marks=self.stops.marks, pause=pause, may_suspend=may_suspend
        )
        if gate != trial.gate:
            trial.gate = gate
            self.send(commands.SendGate(folder, gate))

    def saved(self, folder: str, path: str, result: Result, label: Entry | None = None) -> Entry:
        """A checkpoint has reached storage. Every checkpoint enters the index here.

        A function's checkpoint and a held one have had their `label` since their result.
        """
        trial = self.trials[folder]
        entry = replace(label, path=path) if label else self._label_save(trial, path, result)
        self.stops.arrived(entry)
        self.go_back(folder, None)
        if entry.iteration >= (trial.skipped_at or 0):
            trial.skipped_at = None
        self.index.dirty.add(folder)
        if self.index.admit(entry):
            self.written += 1
            trial.saved_at_s = max(trial.saved_at_s, seconds_of(entry.metrics))
            self.holds.stored(entry)
            for goal in self.index.objectives[:1]:
                self.saves.add(goal.point(entry.result))
        return entry

    def copy_made(self, hold: Hold, path: str, on_nodes: Sequence[NodeFolder] = ()) -> None:
        """A trial has made the copy for a hold, and has set `path` aside for it."""
        self.reserved(path)
        self.holds.copy_made(hold, path, on_nodes)

    def go_back(self, folder: str, path: str | None) -> None:
        """Have a trial resume from this checkpoint of its own, or with None from its newest."""
        self.trials[folder].goes_back_to = path
        self.index.needs.spared.pop(folder, None)
        if path is not None:
            self.index.needs.spared[folder] = [(path, Why.RESUME_POINT())]

    def reserved(self, path: str) -> None:
        """Never give out this checkpoint's number again: a hold has it, or Tune's snapshot lists
        it.
        """
        trial, after = (
            self.trials[layout.folder_of(path)],
            layout.number_after([layout.name_of(path)]),
        )
        trial.reserved = max(trial.reserved, after)

    def gave_up(self, folder: str, next_number: int) -> None:
        """Tune has given up on a trial's actor or its save.

        The actor may still write a checkpoint, so the next few numbers are skipped.
        """
        if folder in self.index.manifests:
            used = max(self.first_free(folder), next_number)
            self.index.amend(folder, next_number=used + _UNSEEN_SAVES)

    def failed(self, folder: str, next_number: int) -> None:
        """A trial has failed. Tune would give its next checkpoint `next_number`."""
        self.gave_up(folder, next_number)
        self.stops.trial_failed(folder, self.index.entries())
        self.index.dirty.add(folder)

    def ended(self, folder: str, ending: Ending) -> None:
        """A trial has ended. The next review records that."""
        trial = self.trials[folder]
        trial.ending, trial.gate = ending, None
        self.go_back(folder, None)
        self._has_loaded(folder)
        self.index.dirty.add(folder)

    # The run's events

    def lent(self, donors: Collection[str], borrowed: Mapping[str, str]) -> None:
        """Note which checkpoints the scheduler needs.

        `donors` are those that PBT keeps for copying. `borrowed` has, by folder, another trial's
        checkpoint from which a trial is to resume.
        """
        for trial in self.reviews.borrowers:
            trial.borrowed = None
        for folder, path in borrowed.items():
            self.trials[folder].borrowed = path
        self.reviews.donors = set(donors)
        self.reviews.borrowers = {self.trials[folder] for folder in borrowed}

    def stopper_joined(self, name: str, rules: Sequence[StopRule]) -> None:
        """Add a stopper. Unless the run has stopped already, it catches up with the records."""
        if self.run.stop_reason is not None:
            self.stops.rules[name] = rules
            return
        self.stops.join(name, rules, self.index.entries())
        if name in self.stops.winners:
            self.index.dirty.add(layout.folder_of(self.stops.winners[name].path))

    def stopped(self, reason: str, name: str | None = None, *, resumable: bool = False) -> None:
        """Record why the run has stopped. `name` is that of the stopper that has fired.

        Call this only once the winner's checkpoint is on storage, since a restore that finds a
        recorded stop trains no further.
        """
        if name in self.stops.awaited and self.trials[self.stops.awaited[name][0]].is_function:
            self.misses.winner_unsaved()
        if self.reviews.is_due:
            self.reviews.review()
        entry = self.stops.winner_of(name)
        winner = (self.stops.rules[name][0].objective.bare, entry) if name and entry else None
        self.record(stop_reason=reason, resumable=resumable, winner=winner)

    def finish(self) -> None:
        """Call this when the last trial has ended, and before Tune takes its last snapshot."""
        self.finished = True
        self.reviews.finish()

    def close(
        self, unreported: Iterable[str] = (), *, failed: bool = False, all_failed: bool = False
    ) -> None:
        """Call this after Tune's last snapshot.

        `unreported` are checkpoints that functions stored for results that never reached the
        driver, and they are deleted.
        """
        self.reviews.review(final=True)
        strays = (*unreported, *self.holds.unclaimed())
        self._storage.delete([path for path in strays if self.index.entry(path) is None])
        state = "finished" if self.finished else "interrupted"
        self.record(state=state, failed=failed, all_failed=all_failed, hints=self.hints())

    def record(self, **changes: Any) -> None:
        """Update the run's record, and have it written to storage."""
        self.run = replace(self.run, counts=self.counts, **changes)
        self._storage.record_run(self.run)

    def hints(self) -> dict[str, str]:
        """For each metric that has no best checkpoint, the explanation that `best()` puts in its
        error.
        """
        lacking = [goal for goal in self.index.objectives if self.index.best(goal) is None]
        found = {
            goal.metric: self.misses.hint(goal)
            or self._why_unranked
            or self.run.hints.get(goal.metric)
            for goal in lacking
        }
        if self.holds.wanted():  # A held best has not been missed. It is only not written yet.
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

    def _is_unseen(self, goal: Objective) -> bool:
        """After a restore, a recorded best shows that results have had the metric."""
        return goal.metric in self._unseen and self.index.best(goal) is None

    def _has_loaded(self, folder: str) -> None:
        """The trial no longer needs the checkpoint that it was loading."""
        if self.index.needs.restoring.pop(folder, None):
            self.index.dirty.add(folder)

    def _roll_windows_back(self, trial: TrialRecord, iteration: int) -> None:
        """Roll the smoothing windows back, since Ray Train has retried from this iteration's
        checkpoint.
        """
        manifest = self.index.manifests.get(trial.folder)
        held = [hold.entry for hold in self.holds.wanted(trial.folder)]
        entries = [*(manifest.entries if manifest else ()), *held]
        trial.windows = next(
            (dict(e.windows) for e in entries[::-1] if e.iteration == iteration), {}
        )
        trial.earlier_windows = {}

    def _gate(self, trial: TrialRecord) -> Gate:
        """The gate with which the policies judge this trial's next result."""
        index = self.index
        return Gate(
            trial.trial_id,
            self._channel,
            tuple(zip(index.plans, index.bars(trial.folder), strict=True)),
            trial.saved_at_s,
            contexts=index.contexts(trial.folder, trial.windows),
            most_held=index.most_held,
            trials_per_node=self.trials_per_node,
            unseen=tuple(self._unseen),
        )

    def _save_within(self, trial: TrialRecord, result: Result) -> float | None:
        """How many seconds this result's checkpoint may be held, or None if no policy wants one."""
        answers = self._gate(trial).wanted_by(result, self._save_rule_failed)
        for goal, _ in answers:
            self.misses.wanted(goal, trial.trial_id, result)
        return min((within for _, within in answers), default=None)

    def _save_rule_failed(self, goal: Objective, error: Exception) -> None:
        self._once.warn(
            goal, "A save rule failed, so the result is saved to be safe: %s.", cause(error)
        )

    def _request_save(self, trial: TrialRecord, result: Result, within: float) -> None:
        """Have a class Trainable save this result, or copy its state for a later write."""
        if within != AT_ONCE:
            entry = self._label(
                trial, f"{trial.folder}/hold-{next(self._tokens)}", result, requested=True
            )
            hold = Hold(entry, self._now() + within, is_resume_point(within, own=False), result)
            self.holds.request_copy(hold, self._channel, self.trials_per_node)
            self._count_hold(trial, result, within)
        elif trial.can_save:
            trial.requested = iteration_of(result)
            self.send(commands.Save(trial.folder))

    def _count_hold(self, trial: TrialRecord, result: Result, within: float) -> None:
        if within == 0:  # Otherwise `recovery_seconds` would ask again at each step of the write.
            trial.saved_at_s = max(trial.saved_at_s, seconds_of(result))

    def _take_scores(self, trial: TrialRecord, result: Result) -> None:
        iteration = iteration_of(result)
        self._unseen = [key for key in self._unseen if as_number(find(result, key)) is None]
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

    def _take_report(self, trial: TrialRecord, result: Result, notes: Notes) -> None:
        """Take in a result whose checkpoint the function has already stored, held or skipped."""
        name = result.get("checkpoint_dir_name")
        if notes.skipped or (notes.token and notes.asked):
            trial.skipped_at = iteration_of(result)
        elif name or notes.token:
            trial.skipped_at = None
        self._why_unranked = notes.why_unranked or self._why_unranked
        for warning in filter(None, (*notes.warnings, notes.why_unranked)):
            self._once.warn(warning, "%s", warning)
        if notes.by_train:  # A checkpoint that was also copied to the trial is counted in `saved`.
            self.written += not (name or notes.token)
        if not (name or notes.token):
            return
        is_own = not notes.asked
        self._own += is_own
        entry = self._label(trial, layout.join(trial.folder, notes.token or str(name)), result)
        if notes.token:
            is_newest = is_resume_point(notes.within_s, own=is_own)
            hold = Hold(entry, self._now() + notes.within_s, is_newest, result)
            self.holds.add_reported(hold)
            self.copy_made(hold, notes.path, notes.on_nodes)
            self._count_hold(trial, result, notes.within_s)
        else:
            if notes.forced and self.index.plans and self.index.needs.is_unscored(entry):
                entry = replace(entry, reasons=(Why.FORCED(),))
            self.saved(trial.folder, entry.path, result, entry)

    def _written_late(self, hold: Hold) -> None:
        """A held checkpoint has reached storage. Tune does not see such a write, so tell it."""
        folder, trial, result = hold.folder, self.trials[hold.folder], hold.result or {}
        entry = self.saved(folder, hold.path or "", result, hold.entry)
        self.send(commands.NumberFrom(folder, layout.number_after([layout.name_of(entry.path)])))
        is_newest = self.index.manifests[folder].entries[-1].path == entry.path
        if trial.is_function and is_newest and not trial.was_replaced:
            # The trial now resumes from this checkpoint, and no longer from one that it borrowed.
            self.reviews.relist(folder, ends_loan=True, dropped=())
        self.send(commands.AnnounceSave(folder, entry, result))

    def _label_save(self, trial: TrialRecord, path: str, result: Result) -> Entry:
        """Label a save that Tune has carried out, for the core or for the script."""
        if trial.end_label is not None:
            entry, trial.end_label = self._label(trial, path, trial.end_label), None
            return replace(entry, at_end=True)
        if requested := trial.requested == iteration_of(result):
            trial.requested = None
        return self._label(trial, path, result, requested=requested)

    def _label(
        self, trial: TrialRecord, path: str, result: Result, *, requested: bool = False
    ) -> Entry:
        """Make the entry that ties a checkpoint to the result for which it was saved."""
        # The trial had ended with no checkpoint, and this save has landed since.
        if trial.folder not in self.index.manifests:
            self.index.open(trial.folder, trial.trial_id)
            self.index.identify(trial.folder, trial.config)
        requested = requested and bool(self.index.plans)
        entry = self.index.label(path, trial.trial_id, result, requested=requested)
        windows = trial.earlier_windows.get(entry.iteration)
        return replace(entry, windows=windows) if windows else entry
