"""Keep rules: which checkpoints stay, and why."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tune_policies.core.rules import arguments
from tune_policies.core.rules.arguments import Mode, Scope
from tune_policies.core.rules.identity import Fold
from tune_policies.core.rules.scores import Objective, Result, iteration_of, merit
from tune_policies.core.rules.union import Joinable


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """One stored checkpoint, as a keep rule sees it.

    Attributes:
        id: Names the checkpoint in the rule's answer.
        sequence: Grows with each checkpoint of the experiment.
        score: None where the checkpoint's result had no score. With `smooth`, it is the mean.
        tie: Of two equal scores, the one with more of this ranks first. It follows `tie_break`.
    """

    id: str
    trial_id: str
    iteration: int
    sequence: int
    metric: str
    mode: Mode
    score: float | None
    metrics: Result
    config: Result
    tie: float = 0.0
    # Under `smooth`, the trial had too few scores for a full window.
    _partial: bool = field(default=False, repr=False)
    # Under `over`, the trial's group and fold.
    _fold: Fold | None = field(default=None, repr=False)


class KeepRule(Protocol):
    """Picks from the experiment's checkpoints, oldest first: a reason for each id to keep."""

    def keep(self, checkpoints: Sequence[Candidate], /) -> Mapping[str, str]: ...


def rank(checkpoint: Candidate) -> tuple[bool, float, float, int]:
    """Sorts checkpoints best first, and the unscored last."""
    score = -math.inf if checkpoint.score is None else merit(checkpoint.score, checkpoint.mode)
    is_late = checkpoint._partial or checkpoint.score is None
    return is_late, -score, -checkpoint.tie, checkpoint.sequence


def best_first(checkpoints: Iterable[Candidate]) -> list[Candidate]:
    """The scored checkpoints in order."""
    return sorted((c for c in checkpoints if c.score is not None), key=rank)


def _by_trial(checkpoints: Iterable[Candidate]) -> Iterable[Sequence[Candidate]]:
    trials = defaultdict(list)
    for checkpoint in checkpoints:
        trials[checkpoint.trial_id].append(checkpoint)
    return trials.values()


@dataclass(frozen=True)
class TopK(Joinable):
    """Keep the `k` best of each trial, or of the experiment. An unscored one is not ranked.

    Under `scope="experiment"`, `per_trial` is the most that one trial may have among them.
    """

    _method = "keep"
    k: int
    scope: Scope = "trial"
    per_trial: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        arguments.whole("TopK", "k", self.k, 1)
        arguments.scope("TopK", self.scope)
        if self.per_trial is not None:
            arguments.whole("TopK", "per_trial", self.per_trial, 1)
            if self.scope == "trial":
                arguments.refuse("TopK", "scope", "'experiment' with per_trial", self.scope)

    def keep(self, checkpoints: Sequence[Candidate]) -> dict[str, str]:
        if self.per_trial is not None:
            trials = _by_trial(checkpoints)
            checkpoints = [c for trial in trials for c in best_first(trial)[: self.per_trial]]
        groups = _by_trial(checkpoints) if self.scope == "trial" else [checkpoints]
        return {
            checkpoint.id: f"{self._place(checkpoint.metric)} of the {self.scope}"
            for group in groups
            for checkpoint in best_first(group)[: self.k]
        }

    def _place(self, metric: str) -> str:
        return f"best {metric}" if self.k == 1 else f"top {self.k} {metric}"


@dataclass(frozen=True)
class Latest(Joinable):
    """Keep the `n` newest of each trial, whatever their scores."""

    _method = "keep"
    n: int = 1

    def __post_init__(self) -> None:
        arguments.whole("Latest", "n", self.n, 1)

    def keep(self, checkpoints: Sequence[Candidate]) -> dict[str, str]:
        reason = "newest of the trial" if self.n == 1 else f"newest {self.n} of the trial"
        return {c.id: reason for trial in _by_trial(checkpoints) for c in trial[-self.n :]}


Point = tuple[float, ...]  # A result's scores, each turned so that more is better.


@dataclass(frozen=True, init=False, repr=False)
class ParetoFront(Joinable):
    """Keep what nothing else of the trial, or of the experiment, equals or beats in every metric.

    Of two equal results the earlier stays. One that lacks a metric, or has NaN, is not on it.

    Example:
        ParetoFront({"accuracy": "max", "latency": "min"}, scope="experiment")
    """

    _method = "keep"

    goals: tuple[Objective, ...]
    scope: Scope

    def __init__(self, metrics: Mapping[str, Mode], scope: Scope = "trial") -> None:
        name = type(self).__name__
        if not isinstance(metrics, Mapping) or len(metrics) < 2:
            expected = "two or more, as in {'accuracy': 'max', 'latency': 'min'}"
            arguments.refuse(name, "metrics", expected, metrics)
        goals = (
            Objective(arguments.metric(name, k), arguments.mode(name, v))
            for k, v in metrics.items()
        )
        object.__setattr__(self, "goals", tuple(goals))
        object.__setattr__(self, "scope", arguments.scope(name, scope))

    @classmethod
    def _of(cls, objective: Objective, scope: Scope) -> "ParetoFront":
        """The front of an objective that has several metrics."""
        return cls(dict([(objective.metric, objective.mode), *objective.others]), scope)

    def __repr__(self) -> str:
        metrics = {goal.metric: goal.mode for goal in self.goals}
        return f"ParetoFront({metrics}, scope={self.scope!r})"

    def point(self, result: Result) -> Point | None:
        scores = [(goal.score(result, iteration_of(result)), goal.mode) for goal in self.goals]
        point = tuple(merit(score, mode) for score, mode in scores if score is not None)
        return point if len(point) == len(scores) else None

    def point_of(self, checkpoint: Candidate) -> Point | None:
        return self.point({**checkpoint.metrics, "config": checkpoint.config})

    def keep(self, checkpoints: Sequence[Candidate]) -> dict[str, str]:
        kept = {}
        for group in _by_trial(checkpoints) if self.scope == "trial" else [checkpoints]:
            found = [
                (p, -c.sequence, c.id)
                for c in group
                if c.score is not None and (p := self.point_of(c))
            ]
            front: list[Point] = []
            # In this order, no point is beaten by one that follows it.
            for point, _, id in sorted(found, reverse=True):
                if gain_on(front, point) > 0:
                    front.append(point)
                    kept[id] = f"{self._place('')} of the {self.scope}"
        return kept

    def _place(self, metric: str) -> str:
        return "on the front"


def gain_on(front: Iterable[Point], point: Point) -> float:
    """By how much the point beats each point of the front in some metric.

    Above 0, it joins the front.
    """
    gains = (
        max(0.0 if a == b else a - b for a, b in zip(point, other, strict=True)) for other in front
    )
    return min(gains, default=math.inf)
