"""A policy with every default filled in."""

import math
from dataclasses import dataclass

from tune_policies.rules.keep import KeepRule, Latest, TopK
from tune_policies.rules.save import OnImprovement, SaveRule, Step
from tune_policies.rules.scores import Bar, Objective, Result


@dataclass(frozen=True)
class Plan:
    objective: Objective
    save: tuple[SaveRule, ...]
    keep: tuple[KeepRule, ...]
    hold_seconds: float = 0.0
    max_bytes: int | None = None
    mirrored: int = 1  # How many places of the experiment's ranking its mirrors hold.

    @property
    def tops(self) -> list[TopK]:
        return [rule for rule in self.keep if isinstance(rule, TopK)]

    @property
    def keeps_last(self) -> bool:
        return any(isinstance(rule, Latest) for rule in self.keep)

    @property
    def ranks_trials(self) -> bool:
        return any(rule.scope == "trial" for rule in self.tops)

    @property
    def most_per_trial(self) -> int:
        """How many bests one trial can have at a time."""
        if self.objective.over is not None:
            return 1
        return max((min(top.k, top.per_trial or top.k) for top in self.tops), default=1)

    def save_within(
        self, trial_id: str, iteration: int, result: Result, bar: Bar | None, unsaved_s: float
    ) -> float | None:
        """How many seconds this result's checkpoint may be held, or None if no rule wants one.

        The driver and the workers both ask here.
        """
        score = self.objective.score(result, iteration)
        is_tie = bar is not None and score == bar.score
        step = Step(
            trial_id=trial_id,
            iteration=iteration,
            score=score,
            mode=self.objective.mode,
            bar=None if bar is None else bar.score,
            seconds_since_save=unsaved_s,
            metrics=result,
            wins_tie=bar is not None and is_tie and self.objective.tie(result, math.inf) > bar.tie,
        )
        within = None
        for rule in self.save:
            if rule.wants(step):
                if not isinstance(rule, OnImprovement):
                    return 0.0
                within = self.hold_seconds
        return within
