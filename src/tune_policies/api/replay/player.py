"""Plays logged results to the core of a live run. Its checkpoints exist only as entries."""

from collections.abc import Callable, Iterable

from tune_policies.api.replay.events import Event
from tune_policies.core import commands
from tune_policies.core.core import Core
from tune_policies.core.holds import Hold
from tune_policies.core.messages import HoldOutcome, Notes
from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry, Run
from tune_policies.core.retention.index import Change, CheckpointIndex
from tune_policies.core.rules.plan import Plan
from tune_policies.core.rules.scores import Objective, Result, iteration_of
from tune_policies.core.rules.script import Script
from tune_policies.core.rules.stop import Patience, Threshold
from tune_policies.core.trial import Ending, TrialRecord

_STOPPER = "--stop-at"


class Player:
    """Drives the core as Tune and the trials would.

    It is also the core's `Storage`, and writes nothing. The logs do not say how long a write took,
    so each takes no time here, as on a disk of the node's own.
    """

    def __init__(
        self,
        plan: Plan,
        stop_at: float | None,
        size: int,
        on_write: Callable[[Entry], None],
        script: Script = Script(),  # noqa: B008
        *,
        saves_own: bool = False,
        patience: int | None = None,
        is_on_disk: bool = False,
    ) -> None:
        """With `saves_own`, a function does not use `report`, and has a checkpoint wherever the log
        has one.
        """
        self.copies_trial_bests = plan.ranks_trials and is_on_disk
        self.core = Core(Run(id="replay"), [plan], script, self, now=lambda: self._time)
        self._script, self._saves_own = script, saves_own
        self.most_kept = self._kept = 0
        self.stop: tuple[float, str] | None = None  # The time and the reason of the stop.
        self._size, self._on_write, self._time = size, on_write, 0.0
        goal = Objective(plan.objective.metric, plan.objective.mode, plan.objective.warmup)
        if stop_at is not None:
            self.core.stopper_joined(_STOPPER, [Threshold(goal, stop_at, 1)])
        self._patience = Patience(goal, patience, 0.0) if patience else None
        self._last: dict[str, float | None] = {}  # Each running trial's last score.
        # Each running trial's place in the order of their starts.
        self._places: dict[str, int] = {}
        self._paths: dict[str, str] = {}  # The path that each hold would get, by its token.

    def take(self, event: Event) -> None:
        if self.stop is not None or (
            event.folder in self.core.trials and event.folder not in self._last
        ):
            return
        core, folder, self._time = self.core, event.folder, event.time
        result: Result = event.result
        self._write_due_holds(folder)
        trial_id, iteration = str(result.get("trial_id", folder)), iteration_of(result)
        if folder not in self._last:
            config = event.config or result.get("config") or {}
            core.started(TrialRecord(folder, trial_id, config, "checkpoint_dir_name" in result))
        score = core.index.needs.last_score(result)
        self._last[folder] = self._last.get(folder) if score is None else score
        result, notes = (
            self._report(folder, result) if core.trials[folder].is_function else (result, Notes())
        )
        reason = core.stops.observe(_STOPPER, trial_id, result) if core.stops.rules else None
        is_out = self._patience is not None and self._patience.is_out(folder, iteration, result)
        is_last = event.is_last or is_out or bool(reason)
        self._save(folder, result, notes, is_last=is_last)
        if is_last and core.trials[folder].is_function:
            returned = not (is_out or reason or result.get("done"))
            core.about_to_end(folder, result, self._last[folder], event.place, returned=returned)
            self._carry_out(result)
        self._places[folder] = event.place
        if reason:
            self.stop = event.time, reason
        if event.is_last or is_out:
            self._end(folder)

    def finish(self) -> None:
        for folder in list(self._last):
            self._end(folder)
        self.core.finish()

    def _write_due_holds(self, folder: str) -> None:
        if self._paths:
            self._write_holds(lambda hold: hold.due <= self._time)
            # Like a real trial, write the oldest holds to make room for the next.
            most = self.core.index.most_held
            self._write_holds(lambda hold: hold in self.core.holds.wanted(folder)[:-most])

    def _save(self, folder: str, result: Result, notes: Notes, *, is_last: bool) -> None:
        """Show the core a result, and make the saves that it or the script asks for."""
        core, script = self.core, self._script
        is_due = not core.trials[folder].is_function and (
            (script.at_end and is_last)
            or bool(script.frequency and iteration_of(result) % script.frequency == 0)
        )
        core.result(folder, result, notes, tune_saves=is_due, is_own_disk=True)
        if name := result.get("checkpoint_dir_name"):
            self._stored(layout.join(folder, name))
        elif is_due:
            core.send(commands.Save(folder))
        self._carry_out(result)

    def _report(self, folder: str, logged: Result) -> tuple[Result, Notes]:
        """What a function would send."""
        self.core.update_gate(folder)
        gate, result = self.core.trials[folder].gate, {**logged, "checkpoint_dir_name": None}
        result.pop("checkpoint_path", None)
        within, notes = None, Notes(asked=not self._saves_own)
        if gate is not None and (logged["checkpoint_dir_name"] or not self._saves_own):
            within = gate.save_within(result, own=self._saves_own)
        if within is None:
            return result, notes._replace(skipped=not self._saves_own)
        name = layout.name_of(path := self._next_path(folder))
        if within <= 0:
            return {**result, "checkpoint_dir_name": name}, notes
        self._paths[token := f"{len(self.core.trials)}-{self.core.results}"] = path
        return result, notes._replace(token=token, path=path, within_s=within)

    def _carry_out(self, result: Result) -> None:
        core = self.core
        while (todo := core.take_commands()) or core.reviews.is_due:
            if not todo:
                core.reviews.review()
            for command in todo:
                match command:
                    case commands.Save(folder) | commands.SaveAtEnd(folder):
                        core.saved(folder, path := self._next_path(folder), result)
                        self._stored(path)
                    case commands.CopyState(folder, order):
                        path = self._paths[order.token] = self._next_path(folder)
                        core.copy_made(core.holds.pending(folder)[-1], path)
                    case commands.UpdateHolds(trial_id, updates):
                        for token in updates.drop:
                            if self._paths.pop(token, None):
                                core.holds.take(HoldOutcome(trial_id, token, "dropped"))

    def _end(self, folder: str) -> None:
        self._write_holds(lambda hold: hold.folder == folder)
        self.core.ended(folder, Ending({}, self._last.pop(folder), self._places.pop(folder)))
        self._carry_out({})

    def _write_holds(self, is_due: Callable[[Hold], bool]) -> None:
        for hold in filter(is_due, self.core.holds.wanted()):
            if hold.token in self._paths:
                path = self._paths.pop(hold.token)
                self.core.holds.take(HoldOutcome(hold.entry.trial_id, hold.token, "written", path))
                self._stored(path)
                self._carry_out({})

    def _next_path(self, folder: str) -> str:
        self.core.reserved(
            path := f"{folder}/{layout.checkpoint_name(self.core.first_free(folder))}"
        )
        return path

    def _stored(self, path: str) -> None:
        self.core.index.sized({path: self._size})
        self._kept += 1
        self.most_kept = max(self.most_kept, self._kept)
        if (entry := self.core.index.entry(path)) is not None:
            self._on_write(entry)

    # As the core's storage

    def hand_over(self, index: CheckpointIndex, *, drop: bool = True) -> Change:
        change = index.review(drop=drop)
        self._kept -= len(change.dropped)
        return change

    def foreign_checkpoints(self, folder: str) -> frozenset[str]:
        return frozenset()

    def has_news_for(self, index: CheckpointIndex) -> bool:
        return False

    def record_run(self, run: Run) -> None:
        """A replay writes nothing."""

    def check(self, index: CheckpointIndex) -> None:
        """Nothing can have gone missing."""

    def delete(self, paths: Iterable[str]) -> None:
        """A replay deletes nothing."""
