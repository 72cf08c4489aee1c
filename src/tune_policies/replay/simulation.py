"""A run with no trials: the same index and rules, and checkpoints that exist only as entries."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tune_policies.records import layout
from tune_policies.records.reasons import WINNER
from tune_policies.records.types import Entry
from tune_policies.replay.events import Event
from tune_policies.retention.held import Hold
from tune_policies.retention.index import CheckpointIndex
from tune_policies.rules.plan import Plan
from tune_policies.rules.scores import as_number, find, iteration_of, seconds_of
from tune_policies.rules.script import Script
from tune_policies.rules.stop import Threshold, judge


class Simulation:
    def __init__(
        self, plan: Plan, stop_at: float | None, size: int, on_write: Callable[[Entry], None]
    ) -> None:
        self.index = CheckpointIndex("replay", [plan], Script())
        self.writes = self.most_kept = 0
        self.stop: tuple[float, str] | None = None  # When, and why.
        self._plan, self._size, self._on_write = plan, size, on_write
        self._stop_rules = [] if stop_at is None else [Threshold(plan.objective, stop_at, 1)]
        self._running: dict[str, tuple[float, float | None]] = {}  # Its last save, and score.
        self._numbers: Counter[str] = Counter()
        self._holds: list[Hold] = []
        self._kept = 0

    def take(self, event: Event) -> None:
        if self.stop is not None:
            return
        self._write_holds(lambda hold: hold.due <= event.time)
        folder, result, goal = event.folder, event.result, self._plan.objective
        trial_id, iteration = str(result.get("trial_id", folder)), iteration_of(result)
        if folder not in self._running:
            self.index.open(folder, trial_id)
            self.index.identify(folder, event.config or result.get("config") or {})
        saved_at_s, last_score = self._running.get(folder, (0.0, None))
        if (value := as_number(find(result, goal.metric))) is not None:
            last_score = value
        self._running[folder] = min(saved_at_s, seconds_of(result)), last_score

        bar, unsaved_s = self.index.bars(folder)[0], seconds_of(result) - saved_at_s
        within = self._plan.save_within(trial_id, iteration, result, bar, unsaved_s)
        reason = self._stop_rules and judge(self._stop_rules, trial_id, iteration, result).reason
        if within is not None or reason:
            path = layout.join(folder, layout.checkpoint_name(self._numbers[folder]))
            self._numbers[folder] += 1
            # Only a function's results have this key, and its saves count as the script's own.
            entry = self.index.label(
                path, trial_id, result, requested="checkpoint_dir_name" not in result
            )
            if reason:
                self.stop = event.time, reason
                self.index.needs.winners[WINNER + "--stop-at"] = path
            if within and not reason and self.index.held is not None:
                self._holds.append(hold := Hold(entry, event.time + within))
                self._forget(self.index.held.add(hold, event.time))
            else:
                self._write(entry, event.time)
        if event.is_last:
            self._end(folder)

    def finish(self) -> None:
        for folder in list(self._running):
            self._end(folder)
        self.index.close_groups()
        self._review()

    def _end(self, folder: str) -> None:
        self._write_holds(lambda hold: hold.folder == folder)
        if folder in self.index.manifests:
            self.index.amend(folder, ended=True)
        last_score = self._running.pop(folder)[1]
        self.index.dirty |= self.index.needs.trial_ended(folder, last_score, lambda other: False)
        self._review()

    def _write_holds(self, is_due: Callable[[Hold], bool]) -> None:
        for hold in [hold for hold in self._holds if is_due(hold)]:
            if self.index.held is not None:
                self.index.held.remove(hold)
            self._forget([hold])
            self._write(hold.entry, None)

    def _forget(self, holds: list[Hold]) -> None:
        self._holds = [hold for hold in self._holds if hold not in holds]

    def _write(self, entry: Entry, now: float | None) -> None:
        folder = layout.folder_of(entry.path)
        saved_at_s, last_score = self._running[folder]
        self._running[folder] = max(saved_at_s, seconds_of(entry.metrics)), last_score
        self.index.admit(entry)
        self.index.sized({entry.path: self._size})
        self.writes += 1
        self._kept += 1
        self.most_kept = max(self.most_kept, self._kept)
        self._on_write(replace(entry, metrics={}))
        if now is not None and self.index.held is not None:
            self._forget(self.index.held.displaced(now))
        self._review()

    def _review(self) -> None:
        self._kept -= len(self.index.review().dropped)
