"""What is recorded about checkpoints and runs."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from tune_policies import runtime
from tune_policies.core.records.plain import comparable, plain
from tune_policies.core.rules.groups import TrialState
from tune_policies.core.rules.identity import Fold, Identities, Identity
from tune_policies.core.rules.keep import Candidate
from tune_policies.core.rules.scores import Objective, Result, iteration_of, merit

Kind = Literal["experiment", "trial", "mirror"]

PAGE_SIZE = 16


@dataclass(frozen=True)
class File:
    """A file of a checkpoint, or an empty folder, whose name ends in `/`."""

    name: str
    size: int
    sha256: str | None = None

    @property
    def is_folder(self) -> bool:
        return self.name.endswith("/")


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
    identity: Identity | None = None  # Of its trial's config, in a run with groups.
    # Under `smooth`, by metric: its trial's last scores, up to its own.
    windows: Mapping[str, tuple[float, ...]] = field(default_factory=dict)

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

    @property
    def result(self) -> Result:
        return {**self.metrics, "config": self.config}

    def score(self, objective: Objective) -> float | None:
        if objective.metric in self.scores:
            return self.scores[objective.metric]
        return objective.score(self.result, self.iteration)

    def standing(self, objective: Objective) -> tuple[float | None, bool]:
        """What ranks it, and whether that is the mean of a window that is not full."""
        window = self.windows.get(objective.metric, ())[-objective.smooth :]
        return objective.standing(self.score(objective), window)

    def candidate(self, objective: Objective) -> Candidate:
        score, is_partial = self.standing(objective)
        return Candidate(
            id=self.path,
            trial_id=self.trial_id,
            iteration=self.iteration,
            sequence=self.sequence,
            metric=objective.metric,
            mode=objective.mode,
            score=score,
            _partial=is_partial,
            metrics=self.metrics,
            config=self.config,
            tie=objective.tie(self.metrics, self.sequence),
            _fold=None if objective.over is None else self._fold(objective.over),
        )

    def _fold(self, over: str) -> Fold:
        if self.identity is not None and over in self.identity.folds:
            return self.identity.folds[over]
        # The first two releases recorded only a description. For plain values that is the same.
        return Identities().of(json.loads(comparable(self.config)), [over]).folds[over]

    def same_result(self, other: "Entry") -> bool:
        """Whether both were saved for one result, wherever their files are."""
        return (
            self.iteration == other.iteration
            and self.trial_id == other.trial_id
            and all(
                other.scores.get(metric, score) == score for metric, score in self.scores.items()
            )
            and self.metrics.get("time_total_s") == other.metrics.get("time_total_s")
        )


class Saved(NamedTuple):
    """A checkpoint and its result, as Tune has them."""

    path: str
    result: dict[str, Any]


def ranked(entries: Iterable[Entry], objective: Objective) -> list[Entry]:
    """The scored entries, best first."""
    keyed = [
        (
            is_partial,
            -merit(score, objective.mode),
            -objective.tie(e.metrics, e.sequence),
            e.sequence,
            e,
        )
        for e in entries
        for score, is_partial in [e.standing(objective)]
        if score is not None
    ]
    return [key[4] for key in sorted(keyed, key=lambda key: key[:4])]


def oldest_first(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """One trial's entries by their numbers, which follow the order of its steps."""
    return tuple(sorted(entries, key=lambda entry: (len(entry.path), entry.path)))


@dataclass(frozen=True, eq=False)
class Page:
    """Entries that stay for good. In a file of their own, they need not be written again."""

    entries: tuple[Entry, ...]
    name: str = field(default_factory=lambda: runtime.token(4))


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What one run keeps in one trial's folder. Its entries are oldest first."""

    run: str
    folder: str
    trial_id: str
    objectives: tuple[Objective, ...]
    entries: tuple[Entry, ...] = ()
    pages: tuple[Page, ...] = ()
    next_number: int = 0  # The first checkpoint number that is safe to use.
    foreign: frozenset[str] = frozenset()  # Checkpoint folders that are not this run's to delete.
    discarded: frozenset[str] = frozenset()  # Those that it has dropped, and may be deleting.
    ended: bool = False
    ending: Literal["cut short", "abandoned"] | None = None  # If it did not end by itself.
    last_result: Mapping[str, Any] | None = None  # Once it has ended.
    identity: Identity | None = None  # Of the config that the trial started with.

    @property
    def state(self) -> TrialState:
        return (self.ending or "ended") if self.ended else "unfinished"

    @property
    def all_entries(self) -> tuple[Entry, ...]:
        if not self.pages:
            return self.entries
        return oldest_first([*(e for page in self.pages for e in page.entries), *self.entries])

    @property
    def parts(self) -> Iterator[tuple[Entry, ...]]:
        """Its entries, newest part first, for a search that need not put them in order."""
        yield self.entries
        yield from (page.entries for page in reversed(self.pages))

    def unpaged(self) -> "Manifest":
        return replace(self, entries=self.all_entries, pages=())

    @property
    def is_spent(self) -> bool:
        """The trial has ended, and there is nothing left to keep or to spare."""
        return self.ended and not (self.entries or self.pages or self.foreign)


@dataclass(frozen=True)
class Top:
    """The head of a ranking. A place holds one checkpoint, or a group's members, best first."""

    objective: Objective
    places: Sequence[Sequence[Entry]]
    mean: float | None = None  # Of the first place, if that is a full group.

    @property
    def best(self) -> Entry:
        return self.places[0][0]

    @property
    def entries(self) -> list[Entry]:
        return [entry for place in self.places for entry in place]

    @property
    def identity(self) -> tuple[object, ...]:
        return self.mean, *(entry.path for entry in self.entries)

    def head(self, places: int) -> "Top":
        """A front is never cut."""
        return self if self.objective.others else replace(self, places=self.places[:places])


class Named(NamedTuple):
    """Enough of a checkpoint to tell people which one is meant."""

    run: str
    metric: str
    score: float
    trial_id: str
    iteration: int

    @classmethod
    def of(cls, run: str, objective: Objective, entry: Entry) -> "Named":
        score = entry.score(objective) or 0.0
        return cls(run, objective.metric, score, entry.trial_id, entry.iteration)

    def __str__(self) -> str:
        return f"{self.metric} {self.score:.6g} (trial {self.trial_id}, iteration {self.iteration})"


@dataclass(frozen=True, kw_only=True)
class Promotion:
    """One move of a mirror's record of a best."""

    id: str
    time: float
    by_hand: bool
    new: Named
    old: Named | None = None
    previous: str | None = None  # The id of the promotion that was in effect.
    note: str | None = None
    pin: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Best:
    run: str
    kind: Kind
    objective: Objective
    entry: Entry
    mean: float | None = None  # Of the entry's group, if that is full.
    # A mirror's record also has these:
    others: tuple[Entry, ...] = ()  # The rest of its top k, best first.
    experiment: str | None = None
    time: float | None = None
    running: bool = False
    tags: Mapping[str, str] = field(default_factory=dict)
    promotion: Promotion | None = None  # Only in a mirror's own record, not in a run's.

    @property
    def named(self) -> Named:
        return Named.of(self.run, self.objective, self.entry)

    @property
    def is_pinned(self) -> bool:
        return self.promotion is not None and self.promotion.pin

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.entry, *self.others

    @property
    def standing(self) -> float | None:
        """What two runs are compared by."""
        score, is_partial = self.entry.standing(self.objective)
        return self.mean if self.objective.over is not None else None if is_partial else score


@dataclass(frozen=True)
class Marker:
    """Says that `best/` is the package's own, and which checkpoint it holds."""

    run: str
    path: str | None  # None during the swap.
    entry: Entry | None = None  # The first release did not record it.


@dataclass(frozen=True, kw_only=True)
class Run:
    id: str
    objectives: tuple[Objective, ...] = ()
    state: Literal["running", "interrupted", "finished"] = "running"
    stop_reason: str | None = None
    counts: Mapping[str, int] = field(default_factory=dict)
    resumable: bool = False  # Whether a restore trains on despite the stop.
    winner: tuple[Objective, Entry] | None = None
    listener: str | None = None  # What a request to stop must quote, if the run takes requests.
    hints: Mapping[str, str] = field(default_factory=dict)  # By metric: why it has no best.
    failed: bool = False  # Whether a trial's error ended it, under `fail_fast`.

    @property
    def succeeded(self) -> bool:
        """Whether it has ended normally, by a stopper or by its time budget."""
        return self.state == "finished" and not self.failed


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    """What a run says of itself while it goes. Times are Unix times."""

    run: str
    time: float
    counts: Mapping[str, int]
    trials: Mapping[str, int]  # By Tune's state.
    held: Named | None = None  # A checkpoint on a node that beats the stored best.
    last_result: float | None = None
    last_best: float | None = None
    deadline: float | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)  # By metric: the distance left.
    mirror_lag: Mapping[str, float] = field(default_factory=dict)
    saves: Sequence[tuple[float, float]] = ()  # A sample, for the plot.
