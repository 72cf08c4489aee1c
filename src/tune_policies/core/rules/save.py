"""Save rules: which results get a checkpoint."""

from dataclasses import dataclass, field
from typing import Protocol

from tune_policies.core.rules import arguments
from tune_policies.core.rules.arguments import Mode
from tune_policies.core.rules.scores import Result, beats, margin
from tune_policies.core.rules.union import Joinable


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One result of one trial, as a save rule sees it.

    Attributes:
        score: None where the result has no score, and during the warm-up. With `smooth`, it is
            the mean.
        bar: The score to beat to be kept, or None while there is room. Only stored and held
            checkpoints set it.
        wins_tie: Whether the score equals the bar and `tie_break` prefers this result.
        seconds_since_save: The trial's training time since its last checkpoint.
    """

    trial_id: str
    iteration: int
    score: float | None
    mode: Mode
    bar: float | None
    seconds_since_save: float
    metrics: Result
    wins_tie: bool = False
    # This is above 0 if the result would join a Pareto front.
    _front_gain: float = field(default=0.0, repr=False)


class SaveRule(Protocol):
    """Decides from one step, and from nothing else, whether to write a checkpoint."""

    def wants(self, step: Step, /) -> bool: ...


@dataclass(frozen=True)
class OnImprovement(Joinable):
    """Save a result that beats the bar, or a `ParetoFront`, by more than `min_delta`, such as "1%".

    A NaN does not. A tie does only if `tie_break` prefers it and `min_delta` is 0.
    """

    _method = "wants"
    min_delta: float | str = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_delta", arguments.delta("OnImprovement", self.min_delta))

    def wants(self, step: Step) -> bool:
        if (step.wins_tie and not self.min_delta) or step._front_gain > margin(
            self.min_delta, step.score or 0
        ):
            return True
        return step.score is not None and beats(step.score, step.bar, step.mode, self.min_delta)


@dataclass(frozen=True, kw_only=True)
class Every(Joinable):
    """Save at each multiple of `iterations`, and after `seconds` of training with no save."""

    _method = "wants"
    iterations: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        if self.iterations is None and self.seconds is None:
            raise ValueError("Every: give iterations or seconds, as in Every(iterations=10).")
        if self.iterations is not None:
            arguments.whole("Every", "iterations", self.iterations, 1)
        if self.seconds is not None:
            arguments.number("Every", "seconds", self.seconds, 0)

    def wants(self, step: Step) -> bool:
        if self.iterations is not None and step.iteration % self.iterations == 0:
            return True
        return self.seconds is not None and step.seconds_since_save >= self.seconds
