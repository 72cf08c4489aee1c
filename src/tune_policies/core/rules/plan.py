"""A plan: one policy's objective and rules, with every default filled in.

The core uses it in the driver, and it travels to each function inside the gate.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tune_policies.core.rules.keep import KeepRule, Latest, ParetoFront, Point, TopK, gain_on
from tune_policies.core.rules.save import OnImprovement, SaveRule, Step
from tune_policies.core.rules.scores import Bar, Objective, Result, beats

# The rules answer with the seconds for which a checkpoint may be held on its node before its write
# begins. With 0, it is written in the background from the start. This answer is lower than any
# other, and means that the trial waits until the checkpoint is on storage.
AT_ONCE = -math.inf
# A Pareto front can have any size. A trial that holds more than this many of its checkpoints writes
# the oldest.
_HELD_OF_A_FRONT = 4
_UNBEATABLE = {"max": Bar(math.inf, math.inf), "min": Bar(-math.inf, math.inf)}


class Context(NamedTuple):
    """What a trial's next result is judged by, beside the score to beat."""

    window: tuple[float, ...] = ()  # The trial's last scores.
    fronts: tuple[tuple[Point, ...], ...] = ()  # The points on each of the plan's Pareto fronts.


@dataclass(frozen=True)
class Plan:
    objective: Objective
    save: tuple[SaveRule, ...]
    keep: tuple[KeepRule, ...]
    hold_seconds: float = 0.0  # A policy's `hold_seconds=None` is `AT_ONCE` here.
    max_bytes: int | None = None
    mirrored: int = 1  # How many places of the experiment's ranking its mirrors hold.

    @property
    def tops(self) -> list[TopK]:
        return [rule for rule in self.keep if isinstance(rule, TopK)]

    @property
    def fronts(self) -> list[ParetoFront]:
        return [rule for rule in self.keep if isinstance(rule, ParetoFront)]

    @property
    def keeps_last(self) -> bool:
        return any(isinstance(rule, Latest) for rule in self.keep)

    @property
    def ranks_trials(self) -> bool:
        return any(rule.scope == "trial" for rule in self.tops) or any(
            rule.scope == "trial" for rule in self.fronts
        )

    @property
    def most_per_trial(self) -> int:
        """How many bests one trial can have at a time."""
        if self.objective.over is not None:
            return 1
        most = max((min(top.k, top.per_trial or top.k) for top in self.tops), default=1)
        return max(most, _HELD_OF_A_FRONT) if self.fronts else most

    def save_within(
        self,
        trial_id: str,
        iteration: int,
        result: Result,
        bar: Bar | None,
        unsaved_s: float,
        context: Context = Context(),  # noqa: B008
    ) -> float | None:
        """How many seconds this result's checkpoint may be held, or None if no rule wants one.

        The driver and the workers both ask here.
        """
        goal, gain = self.objective, 0.0
        score = goal.score(result, iteration)
        score, is_partial = goal.standing(score, goal.window(context.window, score))
        unbeatable = _UNBEATABLE[goal.mode]
        if bar is not None and is_partial != bar.partial:
            bar = unbeatable if is_partial else None
        if context.fronts and score is not None:
            points = (rule.point(result) for rule in self.fronts)
            gain = max(
                gain_on(f, p) if p else 0.0 for f, p in zip(context.fronts, points, strict=True)
            )
            if not self.tops:  # Without a `TopK`, a bar can come only from `max_bytes`.
                gain, bar = gain if beats(score, bar and bar.score, goal.mode) else 0.0, unbeatable
        is_tie = bar is not None and score == bar.score
        step = Step(
            trial_id=trial_id,
            iteration=iteration,
            score=score,
            mode=self.objective.mode,
            bar=None if bar is None else bar.score,
            seconds_since_save=unsaved_s,
            metrics=result,
            _front_gain=gain,
            wins_tie=bar is not None and is_tie and self.objective.tie(result, math.inf) > bar.tie,
        )
        within = None
        for rule in self.save:
            if rule.wants(step):
                if not isinstance(rule, OnImprovement):
                    return min(self.hold_seconds, 0.0)  # Only a new best is worth delaying.
                within = self.hold_seconds
        return within
