"""Noticing that a script cannot give a plugin what it needs, and saying so once."""

import json
import math

from tune_policies.core.records.plain import plain
from tune_policies.core.records.secrets import Secrets
from tune_policies.core.records.types import Entry
from tune_policies.core.rules.scores import (
    MISSING,
    Objective,
    Result,
    as_number,
    beats,
    find,
    iteration_of,
    keys,
    suggest,
)
from tune_policies.text import Once, log

# A script may report a metric only every so many steps, so the warning waits this long.
_RESULTS_BEFORE_DOUBT = 50
_MAX_KEYS = 500

_FUNCTION_FIX = (
    "Tune cannot make a function save. Report with "
    "tune_policies.report(metrics, save=lambda folder: ...), which saves only when needed."
)
_JOIN_FIX = (
    "The scores and the checkpoints come in separate reports, so no checkpoint has a score and "
    "none is deleted. Join them, as in tune.report({'score': score}, checkpoint=checkpoint)."
)


class MetricWatch:
    """Gives one message if a metric never appears, or is not a number."""

    def __init__(self, owner: str, metric: str) -> None:
        self._owner, self._metric = owner, metric
        self._keys: set[str] = set()
        self._results = 0
        self.appeared, self.said = False, ""

    def see(self, result: Result) -> None:
        value = find(result, self._metric)
        if value is MISSING or value is None:
            if not self.appeared and not self.said:
                self._results += 1
                if len(self._keys) < _MAX_KEYS:
                    self._keys.update(keys(result))
                if self._results >= _RESULTS_BEFORE_DOUBT:
                    self.conclude()
            return
        self.appeared = True
        if not self.said and as_number(value) is None:
            self._say(
                f"{self._metric!r} is a {type(value).__name__} ({value!r:.60}), which is not a "
                f"score. Report one number. {suggest(self._metric, keys(result))}"
            )

    def conclude(self) -> None:
        """Warn if the metric has not appeared. Call this when a trial or the run ends."""
        if self._results and not self.appeared and not self.said:
            missing = "a value for " if self._metric in self._keys else ""
            self._say(
                f"no result has {missing}{self._metric!r}. {suggest(self._metric, self._keys)}"
            )

    def _say(self, message: str) -> None:
        self.said = f"{self._owner}: {message}"
        log.warning("%s", self.said)


class GroupWatch:
    """Gives one message if no config has the key that `over` names."""

    def __init__(self, owner: str, over: str) -> None:
        self._owner, self._over = owner, over
        self._keys: set[str] = set()
        self.appeared = self._said = False

    def see(self, result: Result) -> None:
        if not self.appeared and not self._said:
            config = result.get("config", {})
            self.appeared = find(config, self._over) is not MISSING
            self._keys.update(keys(config) if len(self._keys) < _MAX_KEYS else ())

    def conclude(self) -> None:
        if self._keys and not self.appeared and not self._said:
            self._said = True
            log.warning(
                "%s: no config has %r, so no group can fill and every trial's best stays. %s",
                self._owner,
                self._over,
                suggest(self._over, self._keys, "Configs"),
            )


class MissWatch:
    """Warns once if a result that a plugin wanted has no checkpoint, and that cost the best."""

    def __init__(self) -> None:
        self._once = Once()
        self._wanted: dict[Objective, tuple[float, str, Result]] = {}
        self._function_fell_short = self._function_saved = self._saved_when_wanted = False
        # For each objective, the result that came nearest to meeting its `where`.
        self._nearest: dict[Objective, tuple[float, str, Result]] = {}
        # For each objective, the best score and how many results had it.
        self._highest: dict[Objective, tuple[float, int]] = {}

    def scored(self, goal: Objective, trial_id: str, result: Result, score: float | None) -> None:
        if score is not None:
            highest, count = self._highest.get(goal, (None, 0))
            if beats(score, highest, goal.mode) or score == highest:
                self._highest[goal] = score, count * (score == highest) + 1
        elif goal.where and goal not in self._highest and (unmet := goal.unmet(result)):
            gaps = (_gap(as_number(find(result, one.key)), one.limit) for one in unmet)
            if (gap := sum(gaps)) < self._nearest.get(goal, (math.inf,))[
                0
            ] or goal not in self._nearest:
                self._nearest[goal] = gap, trial_id, result

    def ties(self, goal: Objective, kept: Entry | None) -> int:
        """How many other results had the score of the best."""
        highest, count = self._highest.get(goal, (None, 0))
        is_plain = goal.smooth == 1 and goal.over is None and not goal.others
        return count - 1 if is_plain and kept and kept.score(goal) == highest else 0

    def _nearest_miss(self, goal: Objective) -> str | None:
        if goal not in self._nearest or goal in self._highest:
            return None
        _, trial_id, result = self._nearest[goal]
        unmet = goal.unmet(result)
        values = {one.key: as_number(find(result, one.key)) for one in unmet}
        conditions = " and ".join(map(str, goal.where))
        for key in (key for key, value in values.items() if value is None):
            known = [*keys(result), *keys(result.get("config", {}), "config/")]
            return f"No result met {conditions}: none has a number {key!r}. {suggest(key, known)}"
        had = ", ".join(f"{key} {value:.6g}" for key, value in values.items())
        return (
            f"No result met {conditions}. The nearest had {had}, in trial {trial_id} at iteration "
            f"{iteration_of(result)}."
        )

    def wanted(self, objective: Objective, trial_id: str, result: Result) -> None:
        score, best = objective.score(result, iteration_of(result)), self._wanted.get(objective)
        if score is not None and beats(score, best and best[0], objective.mode):
            self._wanted[objective] = (score, trial_id, result)

    def function_reported(self, result: Result, *, wanted: bool, held: bool) -> None:
        if result.get("checkpoint_dir_name") or held:
            self._function_saved = True
            iteration = iteration_of(result)
            self._saved_when_wanted |= any(
                g.score(result, iteration) is not None for g in self._wanted
            )
        elif result.get("checkpoint_path"):
            self._once.warn(
                "miss",
                "Results carry a checkpoint_path from Ray Train. Train owns those folders and may "
                "delete the best, so they are not ranked. Use run_config() from "
                "tune_policies.integrations.ray_train in place of Ray's callback.",
            )
        elif wanted:
            self._function_fell_short = True

    def conclude(self) -> None:
        """Warn if the function has saved nothing that can be ranked.

        Call this when a trial or the run ends.
        """
        if self._function_fell_short and not self._function_saved:
            self._once.warn(
                "miss", "The function reports no checkpoint, so no model is kept. %s", _FUNCTION_FIX
            )
        elif self._reports_apart:
            self._once.warn("miss", "%s", _JOIN_FIX)

    def hint(self, objective: Objective) -> str | None:
        """Describe the best result, for the error that says that it has no checkpoint."""
        if objective not in self._wanted:
            return self._nearest_miss(objective)
        score, trial_id, result = self._wanted[objective]
        config = json.dumps(Secrets(plain(result.get("config", {}))).config, ensure_ascii=False)
        return (
            f"The best score was {score:.6g}, in trial {trial_id} at iteration "
            f"{iteration_of(result)}, with the config {config:.400}. {self._fix}"
        )

    def compare(self, objective: Objective, kept: Entry | None) -> None:
        """At the end of the run, warn if a better result was seen than the best that is kept."""
        if kept is None and (nearest := self._nearest_miss(objective)):
            self._once.warn("miss", "%s", nearest)
        if objective not in self._wanted or (kept is not None and objective.smooth > 1):
            return
        score, trial_id, result = self._wanted[objective]
        if kept is None or beats(score, kept.score(objective), objective.mode):
            self._once.warn(
                "miss",
                "The best %s, %.6g in trial %s at iteration %d, has no checkpoint. %s",
                objective.metric,
                score,
                trial_id,
                iteration_of(result),
                self._fix,
            )

    @property
    def _reports_apart(self) -> bool:
        return bool(self._wanted) and self._function_saved and not self._saved_when_wanted

    @property
    def _fix(self) -> str:
        if self._reports_apart:
            return _JOIN_FIX
        if self._function_fell_short:
            return _FUNCTION_FIX
        return "Its save failed or is not done, or Tune stopped or replaced the trial first."

    def winner_unsaved(self) -> None:
        self._once.warn("miss", "The winning result has no checkpoint. %s", _FUNCTION_FIX)


def _gap(value: float | None, limit: float) -> float:
    """How far a value is from its limit, as a share of that."""
    return (
        math.inf if value is None or math.isnan(value) else abs(value - limit) / (abs(limit) or 1)
    )
