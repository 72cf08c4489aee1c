"""Stop rules: when a whole experiment has gone far enough."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tune_policies.core.rules.scores import Objective, Result, beats, merit, shown


class Verdict(NamedTuple):
    wins: bool = False  # This result is the winner, unless a later one wins.
    reason: str | None = None  # Why to stop now.


@dataclass(frozen=True)
class Mark:
    """A score at which a result may be the winner, for a worker to check by itself."""

    objective: Objective
    score: float | None
    inclusive: bool

    def reached(self, result: Result, iteration: int) -> bool:
        score = self.objective.score(result, iteration)
        if score is None:
            return False
        return beats(score, self.score, self.objective.mode) or (
            self.inclusive and score == self.score
        )


@dataclass(frozen=True)
class AllMarks:
    marks: tuple[Mark, ...]

    def reached(self, result: Result, iteration: int) -> bool:
        return all(mark.reached(result, iteration) for mark in self.marks)


class StopRule(Protocol):
    objective: Objective

    def observe(self, trial_id: str, iteration: int, score: float) -> Verdict: ...

    def mark(self) -> Mark: ...


def judge(rules: Sequence[StopRule], trial_id: str, iteration: int, result: Result) -> Verdict:
    """Show a result to rules that must all hold in it. One with no score is passed over."""
    verdicts = [
        Verdict() if score is None else rule.observe(trial_id, iteration, score)
        for rule in rules
        for score in [rule.objective.score(result, iteration)]
    ]
    wins, reasons = all(v.wins for v in verdicts), [v.reason for v in verdicts if v.reason]
    if len(reasons) < len(rules):
        return Verdict(wins)
    *first, last = reasons
    where = f" in trial {trial_id} at iteration {iteration}"
    return Verdict(wins, " and ".join([*(reason.removesuffix(where) for reason in first), last]))


@dataclass
class Threshold:
    objective: Objective
    threshold: float
    confirm: int
    streaks: dict[str, int] = field(default_factory=dict)

    def observe(self, trial_id: str, iteration: int, score: float) -> Verdict:
        mode = self.objective.mode
        streak = self.streaks.pop(trial_id, 0) + 1
        if merit(score, mode) < merit(self.threshold, mode):
            return Verdict()
        self.streaks[trial_id] = streak  # After `&`, it must go on holding until the others do.
        if streak < self.confirm:
            return Verdict()
        times = f", {streak} times in a row" if self.confirm > 1 else ""
        return Verdict(
            True,
            f"{self.objective.metric} reached {score:.6g} ({'>=' if mode == 'max' else '<='} "
            f"{self.threshold:g}{times}) in trial {trial_id} at iteration {iteration}",
        )

    def mark(self) -> Mark:
        return Mark(self.objective, self.threshold, inclusive=True)


@dataclass
class Plateau:
    objective: Objective
    patience: int
    min_delta: float | str
    best: float | None = None
    # Moves only by more than `min_delta`, so that small gains can add up to one that counts.
    reference: float | None = None
    waited: int = 0
    by_trials: bool = False
    improving: frozenset[str] = frozenset()  # The running trials that have set a new best.

    def observe(self, trial_id: str, iteration: int, score: float) -> Verdict:
        wins = beats(score, self.best, self.objective.mode)
        if wins:
            self.best = score
        if beats(score, self.reference, self.objective.mode, self.min_delta):
            self.reference, self.waited = score, 0
            self.improving |= {trial_id} if self.by_trials else set()
        elif not self.by_trials:
            self.waited += 1
        return Verdict(wins, self.reason)

    def trial_ended(self, trial_id: str) -> None:
        self.waited += (
            self.by_trials and self.reference is not None and trial_id not in self.improving
        )
        self.improving -= {trial_id}

    @property
    def reason(self) -> str | None:
        if self.waited < self.patience:
            return None
        margin = f" by more than {shown(self.min_delta)}" if self.min_delta else ""
        return (
            f"{self.objective.metric} did not improve on {self.reference:.6g}{margin} "
            f"in {self.waited} {'trials' if self.by_trials else 'scores'}"
        )

    def mark(self) -> Mark:
        return Mark(self.objective, self.best, inclusive=False)


@dataclass
class Patience:
    """A plateau for each trial."""

    objective: Objective
    patience: int
    min_delta: float | str
    # By trial: the score to beat, how long it has stood, and the last iteration that was counted.
    trials: dict[str, tuple[float, int, int]] = field(default_factory=dict)

    def is_out(self, trial_id: str, iteration: int, result: Result) -> bool:
        """A step that a retry or a restore repeats is not held against the trial twice."""
        if (score := self.objective.score(result, iteration)) is None:
            return False
        known = self.trials.get(trial_id)
        if known is None or beats(score, known[0], self.objective.mode, self.min_delta):
            self.trials[trial_id] = score, 0, iteration
        elif iteration > known[2]:
            self.trials[trial_id] = known[0], known[1] + 1, iteration
        return self.trials[trial_id][1] >= self.patience
