"""Keep rules: which checkpoints stay, and why."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tune_policies.rules import arguments
from tune_policies.rules.arguments import Mode, Scope
from tune_policies.rules.identity import Fold
from tune_policies.rules.scores import Result, merit
from tune_policies.rules.union import Joinable


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """One stored checkpoint, as a keep rule sees it.

    Attributes:
        id: Names the checkpoint in the rule's answer.
        sequence: Grows with each checkpoint of the experiment.
        score: None where the checkpoint's result had no score.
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
    _fold: Fold | None = field(default=None, repr=False)  # Under `over`.


class KeepRule(Protocol):
    """Picks from the experiment's checkpoints, oldest first: a reason for each id to keep."""

    def keep(self, checkpoints: Sequence[Candidate], /) -> Mapping[str, str]: ...


def rank(checkpoint: Candidate) -> tuple[float, float, int]:
    """Sorts checkpoints best first, and the unscored last."""
    score = -math.inf if checkpoint.score is None else merit(checkpoint.score, checkpoint.mode)
    return -score, -checkpoint.tie, checkpoint.sequence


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
        place = "best" if self.k == 1 else f"top {self.k}"
        return {
            checkpoint.id: f"{place} {checkpoint.metric} of the {self.scope}"
            for group in groups
            for checkpoint in best_first(group)[: self.k]
        }


@dataclass(frozen=True)
class Latest(Joinable):
    """Keep the `n` newest of each trial, whatever their scores."""

    _method = "keep"
    n: int = 1

    def __post_init__(self) -> None:
        arguments.whole("Latest", "n", self.n, 1)

    def keep(self, checkpoints: Sequence[Candidate]) -> dict[str, str]:
        reason = "last of the trial" if self.n == 1 else f"last {self.n} of the trial"
        return {c.id: reason for trial in _by_trial(checkpoints) for c in trial[-self.n :]}
