"""Stop rules: when a whole experiment has gone far enough."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tune_policies.core.rules.scores import Objective, Result, beats, merit, shown
from tune_policies.pickles import Stored

_LONGEST_STREAK = 1000  # How far back, beyond `confirm`, a trial's streak is remembered.


class Verdict(NamedTuple):
    """What a stop rule says about one result."""

    wins: bool = False  # This result is the winner, unless a later one wins.
    reason: str | None = None  # If this is set, the run stops now for this reason.


@dataclass(frozen=True)
class Mark:
    """A score at which a result may be a stopper's winner.

    A function checks it before it skips a save.
    """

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
    """The marks of thresholds that `&` has joined. A result must reach them all."""

    marks: tuple[Mark, ...]

    def reached(self, result: Result, iteration: int) -> bool:
        return all(mark.reached(result, iteration) for mark in self.marks)


class StopRule(Protocol):
    objective: Objective

    def observe(self, trial_id: str, iteration: int, score: float) -> Verdict: ...

    def mark(self) -> Mark: ...


def judge(rules: Sequence[StopRule], trial_id: str, iteration: int, result: Result) -> Verdict:
    """Show a result to rules that must all hold for it.

    A rule passes over a result with no score.
    """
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
class Threshold(Stored):
    """The state of a `GlobalThreshold`."""

    objective: Objective
    threshold: float
    confirm: int
    # By trial: the iterations of its newest scores that all reached the threshold.
    streaks: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def observe(self, trial_id: str, iteration: int, score: float) -> Verdict:
        # After a retry or a restore, a trial repeats steps. The earlier tries no longer count.
        before = [one for one in self.streaks.pop(trial_id, ()) if not 0 < iteration <= one]
        if merit(score, self.objective.mode) < merit(self.threshold, self.objective.mode):
            return Verdict()
        # After `&`, the streak must go on until the other thresholds are reached too.
        streak = self.streaks[trial_id] = (*before, iteration)[-self.confirm - _LONGEST_STREAK :]
        if len(streak) < self.confirm:
            return Verdict()
        return Verdict(True, self.reason_for(trial_id, iteration, score, len(streak)))

    def reason_for(self, trial_id: str, iteration: int, score: float, streak: int) -> str:
        times = f", {streak} times in a row" if self.confirm > 1 else ""
        sign = ">=" if self.objective.mode == "max" else "<="
        return (
            f"{self.objective.metric} reached {score:.6g} ({sign} {self.threshold:g}{times}) "
            f"in trial {trial_id} at iteration {iteration}"
        )

    def catch_up(self, trial_id: str, iteration: int, score: float) -> None:
        """After a restore, count a recorded checkpoint's score.

        A gap ends the streak, since the scores in it are unknown.
        """
        last = self.streaks.get(trial_id, (0,))[-1]
        if iteration > last + 1:
            self.streaks.pop(trial_id, None)
        if iteration > last:
            self.observe(trial_id, iteration, score)

    def mark(self) -> Mark:
        return Mark(self.objective, self.threshold, inclusive=True)


@dataclass
class Plateau(Stored):
    """The state of a `GlobalPlateau`."""

    objective: Objective
    patience: int
    min_delta: float | str
    best: float | None = None
    # The score to improve on. It moves only by more than `min_delta`, so that small gains can add
    # up to one that counts.
    reference: float | None = None
    waited: int = 0
    by_trials: bool = False
    improving: frozenset[str] = frozenset()  # The running trials that have set a new best.
    counted: dict[str, int] = field(default_factory=dict)  # Each running trial's highest iteration.

    def observe(self, trial_id: str, iteration: int, score: float) -> Verdict:
        """Count one score. A step that a retry or a restore repeats does not count twice."""
        wins = beats(score, self.best, self.objective.mode)
        if wins:
            self.best = score
        is_repeated = 0 < iteration <= self.counted.get(trial_id, 0)
        if not self._restarts_count(trial_id, score) and not self.by_trials and not is_repeated:
            self.waited += 1
        if not is_repeated:
            self.counted[trial_id] = iteration
        return Verdict(wins, self.reason)

    def go_on_from(self, trial_id: str, score: float | None) -> None:
        """Make the best score that has a checkpoint the best so far.

        Pass None if there is no checkpoint.
        """
        self.best = score
        if score is None or self._restarts_count(trial_id, score):
            return
        if self.reference is not None and beats(self.reference, score, self.objective.mode):
            self.reference = score

    def _restarts_count(self, trial_id: str, score: float) -> bool:
        if is_gain := beats(score, self.reference, self.objective.mode, self.min_delta):
            self.reference, self.waited = score, 0
            self.improving |= {trial_id} if self.by_trials else set()
        return is_gain

    def trial_ended(self, trial_id: str) -> None:
        self.counted.pop(trial_id, None)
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
class Patience(Stored):
    """The state of a `TrialPatience`, which is a plateau for each trial."""

    objective: Objective
    patience: int
    min_delta: float | str
    # By trial: the score to beat, how long it has stood, and the last iteration that was counted.
    trials: dict[str, tuple[float, int, int]] = field(default_factory=dict)

    def catch_up(self, trial_id: str, iteration: int, result: Result) -> None:
        """After a restore, take a recorded checkpoint's result, unless it has been counted."""
        if trial_id not in self.trials or iteration > self.trials[trial_id][2]:
            self.is_out(trial_id, iteration, result)

    def is_out(self, trial_id: str, iteration: int, result: Result) -> bool:
        """Count one result, and say whether the trial's patience has run out.

        A step that a retry or a restore repeats does not count twice.
        """
        if (score := self.objective.score(result, iteration)) is None:
            return False
        known = self.trials.get(trial_id)
        if known is None or beats(score, known[0], self.objective.mode, self.min_delta):
            self.trials[trial_id] = score, 0, iteration
        elif iteration > known[2]:
            self.trials[trial_id] = known[0], known[1] + 1, iteration
        return self.trials[trial_id][1] >= self.patience
