"""Noticing that a script cannot give a plugin what it needs, and saying so once."""

from tune_policies.records.types import Entry
from tune_policies.rules.scores import (
    MISSING,
    Objective,
    Result,
    as_number,
    beats,
    find,
    keys,
    suggest,
)
from tune_policies.text import Once, log

# A metric may come only every so many steps, so its absence is not news at once.
_RESULTS_BEFORE_DOUBT = 50
_MAX_KEYS = 500

_FUNCTION_FIX = (
    "Tune cannot make a function save. Report with "
    "tune_policies.report(metrics, save=lambda folder: ...), which saves only when needed."
)


class MetricWatch:
    """Gives one message if a metric never appears, or is not a number."""

    def __init__(self, owner: str, metric: str) -> None:
        self._owner, self._metric = owner, metric
        self._keys: set[str] = set()
        self._results = 0
        self._appeared = self._said = False

    def see(self, result: Result) -> None:
        value = find(result, self._metric)
        if value is MISSING or value is None:
            if not self._appeared and not self._said:
                self._results += 1
                if len(self._keys) < _MAX_KEYS:
                    self._keys.update(keys(result))
                if self._results >= _RESULTS_BEFORE_DOUBT:
                    self.conclude()
            return
        self._appeared = True
        if not self._said and as_number(value) is None:
            self._say(
                f"{self._metric!r} is a {type(value).__name__} ({value!r:.60}), which is not a "
                f"score. Report one number. {suggest(self._metric, keys(result))}"
            )

    def conclude(self) -> None:
        """A trial, or the run, has ended."""
        if self._results and not self._appeared and not self._said:
            missing = "a value for " if self._metric in self._keys else ""
            self._say(
                f"no result has {missing}{self._metric!r}. {suggest(self._metric, self._keys)}"
            )

    def _say(self, message: str) -> None:
        self._said = True
        log.warning("%s: %s", self._owner, message)


class MissWatch:
    """Gives one message if a result that a plugin wanted saved was not, and that mattered."""

    def __init__(self) -> None:
        self._once = Once()
        self._wanted: dict[Objective, tuple[float, str, int]] = {}
        self._function_fell_short = self._function_saved = False

    def wanted(self, objective: Objective, score: float, trial_id: str, iteration: int) -> None:
        best = self._wanted.get(objective)
        if best is None or beats(score, best[0], objective.mode):
            self._wanted[objective] = (score, trial_id, iteration)

    def function_reported(self, result: Result, *, wanted: bool) -> None:
        if result.get("checkpoint_dir_name"):
            self._function_saved = True
        elif result.get("checkpoint_path"):
            self._once.warn(
                "miss",
                "Results carry a checkpoint_path from Ray Train. Train owns those folders and may "
                "delete the best, so they are not ranked. Use TuneReportCallback from "
                "tune_policies.integrations.ray_train in place of Ray's.",
            )
        elif wanted:
            self._function_fell_short = True

    def conclude(self) -> None:
        """A trial, or the run, has ended."""
        if self._function_fell_short and not self._function_saved:
            self._once.warn(
                "miss", "The function reports no checkpoint, so no model is kept. %s", _FUNCTION_FIX
            )

    def compare(self, objective: Objective, kept: Entry | None) -> None:
        """At the end: was a better result seen than the best that is kept?"""
        if objective not in self._wanted:
            return
        score, trial_id, iteration = self._wanted[objective]
        if kept is None or beats(score, kept.score(objective), objective.mode):
            self._once.warn(
                "miss",
                "The best %s, %.6g in trial %s at iteration %d, has no checkpoint. %s",
                objective.metric,
                score,
                trial_id,
                iteration,
                _FUNCTION_FIX
                if self._function_fell_short
                else "Its save failed, or Tune stopped or replaced the trial first.",
            )

    def winner_unsaved(self) -> None:
        self._once.warn("miss", "The winning result has no checkpoint. %s", _FUNCTION_FIX)
