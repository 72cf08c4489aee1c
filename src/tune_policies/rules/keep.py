"""Keep rules: which checkpoints stay, and why."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tune_policies.rules import arguments
from tune_policies.rules.arguments import Mode, Scope
from tune_policies.rules.scores import Result, merit
from tune_policies.rules.union import Joinable


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """One stored checkpoint, as a keep rule sees it.

    Attributes:
        id: Names the checkpoint in the rule's answer.
        sequence: Grows with each checkpoint of the experiment.
        score: None where the checkpoint's result had no score.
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


class KeepRule(Protocol):
    """Picks from the experiment's checkpoints, oldest first: a reason for each id to keep."""

    def keep(self, checkpoints: Sequence[Candidate], /) -> Mapping[str, str]: ...


def best_first(checkpoints: Iterable[Candidate]) -> list[Candidate]:
    """The scored checkpoints in order. On a tie the earlier wins."""
    ranks = [(-merit(c.score, c.mode), c.sequence, c) for c in checkpoints if c.score is not None]
    return [rank[2] for rank in sorted(ranks, key=lambda rank: rank[:2])]


def _by_trial(checkpoints: Iterable[Candidate]) -> Iterable[Sequence[Candidate]]:
    trials = defaultdict(list)
    for checkpoint in checkpoints:
        trials[checkpoint.trial_id].append(checkpoint)
    return trials.values()


@dataclass(frozen=True)
class TopK(Joinable):
    """Keep the `k` best of each trial, or of the experiment. An unscored one is not ranked."""

    _method = "keep"
    k: int
    scope: Scope = "trial"

    def __post_init__(self) -> None:
        arguments.whole("TopK", "k", self.k, 1)
        arguments.scope("TopK", self.scope)

    def keep(self, checkpoints: Sequence[Candidate]) -> dict[str, str]:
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
