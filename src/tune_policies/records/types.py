"""What is recorded about checkpoints and runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tune_policies.records.plain import plain
from tune_policies.rules.keep import Candidate
from tune_policies.rules.scores import Objective, Result, iteration_of, merit

Kind = Literal["experiment", "trial", "mirror"]

# Reasons to keep a checkpoint that come from the run's needs, not from a keep rule.
RESUME_POINT = "resume point"
BORROWED = "needed by the scheduler or another trial"
WINNER = "winner of "


@dataclass(frozen=True)
class File:
    name: str
    size: int
    sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A checkpoint, and the result that it was saved for."""

    path: str
    trial_id: str
    iteration: int
    sequence: int
    scores: Mapping[str, float | None]
    config: Mapping[str, Any]
    metrics: Mapping[str, Any]
    requested: bool = False  # A plugin asked for it; the script alone would not have saved it.
    reasons: tuple[str, ...] = ()
    files: tuple[File, ...] = ()

    @classmethod
    def label(
        cls,
        path: str,
        trial_id: str,
        result: Result,
        objectives: Iterable[Objective],
        sequence: int,
    ) -> "Entry":
        iteration, config = iteration_of(result), plain(result.get("config"))
        return cls(
            path=path,
            trial_id=trial_id,
            iteration=iteration,
            sequence=sequence,
            scores={goal.metric: goal.score(result, iteration) for goal in objectives},
            config=config if isinstance(config, dict) else {},
            metrics=plain({key: value for key, value in result.items() if key != "config"}),
        )

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def score(self, objective: Objective) -> float | None:
        if objective.metric in self.scores:
            return self.scores[objective.metric]
        return objective.score(self.metrics, self.iteration)

    def candidate(self, objective: Objective) -> Candidate:
        return Candidate(
            id=self.path,
            trial_id=self.trial_id,
            iteration=self.iteration,
            sequence=self.sequence,
            metric=objective.metric,
            mode=objective.mode,
            score=self.score(objective),
            metrics=self.metrics,
            config=self.config,
        )

    def same_result(self, other: "Entry") -> bool:
        """Whether both were saved for one result, wherever their files are."""
        mine, theirs = (
            (entry.trial_id, entry.iteration, entry.scores, entry.metrics.get("time_total_s"))
            for entry in (self, other)
        )
        return mine == theirs


def ranked(entries: Iterable[Entry], objective: Objective) -> list[Entry]:
    """The scored entries, best first. On a tie the earlier wins."""
    scored = [(score, entry) for entry in entries if (score := entry.score(objective)) is not None]
    scored.sort(key=lambda pair: (-merit(pair[0], objective.mode), pair[1].sequence))
    return [entry for _, entry in scored]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What one run keeps in one trial's folder. Its entries are oldest first."""

    run: str
    folder: str
    trial_id: str
    objectives: tuple[Objective, ...]
    entries: tuple[Entry, ...] = ()
    next_number: int = 0  # A checkpoint below this number that is not an entry was dropped.
    foreign: frozenset[str] = frozenset()  # Checkpoint folders that are not this run's to delete.
    ended: bool = False
    last_result: Mapping[str, Any] | None = None  # Once it has ended.

    @property
    def is_spent(self) -> bool:
        """The trial has ended, and there is nothing left to keep or to spare."""
        return self.ended and not self.entries and not self.foreign


@dataclass(frozen=True)
class Best:
    run: str
    kind: Kind
    objective: Objective
    entry: Entry


@dataclass(frozen=True, kw_only=True)
class Run:
    id: str
    objectives: tuple[Objective, ...] = ()
    state: Literal["running", "interrupted", "finished"] = "running"
    stop_reason: str | None = None
    counts: Mapping[str, int] = field(default_factory=dict)
