"""A policy with every default filled in."""

from dataclasses import dataclass

from tune_policies.rules.keep import KeepRule, Latest, TopK
from tune_policies.rules.save import SaveRule, Step
from tune_policies.rules.scores import Objective, Result


@dataclass(frozen=True)
class Plan:
    objective: Objective
    save: tuple[SaveRule, ...]
    keep: tuple[KeepRule, ...]

    @property
    def keeps_last(self) -> bool:
        return any(isinstance(rule, Latest) for rule in self.keep)

    @property
    def ranks_trials(self) -> bool:
        return any(isinstance(rule, TopK) and rule.scope == "trial" for rule in self.keep)

    def wants(
        self, trial_id: str, iteration: int, result: Result, bar: float | None, unsaved_s: float
    ) -> bool:
        """Whether a save rule wants this result. The driver and the workers both ask here."""
        step = Step(
            trial_id=trial_id,
            iteration=iteration,
            score=self.objective.score(result, iteration),
            mode=self.objective.mode,
            bar=bar,
            seconds_since_save=unsaved_s,
            metrics=result,
        )
        return any(rule.wants(step) for rule in self.save)
