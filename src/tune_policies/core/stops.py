"""Deciding when a run stops, and which checkpoint is the winner of each stopper."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry
from tune_policies.core.rules.reasons import Why
from tune_policies.core.rules.scores import Objective, Result, iteration_of, merit, timestamp_of
from tune_policies.core.rules.stop import AllMarks, Plateau, StopRule, Threshold, judge


class Stop(NamedTuple):
    """Why a run is stopping before its trials have ended."""

    reason: str
    stopper: str | None = None  # The name of the stopper that has fired, if it is this package's.
    resumable: bool = False  # Whether a restore may train on.


class Stops:
    """Each stopper is known by its name. A plateau's winner changes with each new best."""

    def __init__(self) -> None:
        self.rules: dict[str, Sequence[StopRule]] = {}  # All of a stopper's rules must hold.
        self.winners: dict[str, Entry] = {}
        # The folder and iteration of each winner whose checkpoint has not arrived yet.
        self.awaited: dict[str, tuple[str, int]] = {}
        self._reasons: dict[str, str] = {}
        self._wins: list[str] = []

    @property
    def marks(self) -> tuple[AllMarks, ...]:
        """The scores at which a function must save, because the result may be a winner."""
        return tuple(AllMarks(tuple(r.mark() for r in rules)) for rules in self.rules.values())

    def remember(self, recorded: Iterable[Entry]) -> None:
        """After a restore, take the winners from the records."""
        for entry in recorded:
            names = (why.detail for why in entry.reasons if why.kind is Why.WINNER)
            self.winners.update(dict.fromkeys(names, entry))

    def join(self, name: str, rules: Sequence[StopRule], entries: Sequence[Entry]) -> None:
        """Add a stopper, and make it agree with the records.

        They are newer than its copy in Tune's snapshot. Each trial's `entries` are oldest first.
        """
        self.rules[name], reasons = rules, []
        for rule in rules:
            if isinstance(rule, Plateau):
                self._choose_again(name, rule, entries)
            elif isinstance(rule, Threshold):
                for score, entry in _scored(rule.objective, entries):
                    rule.catch_up(entry.trial_id, entry.iteration, score)
                    if name in self.winners and entry.path == self.winners[name].path:
                        where = entry.trial_id, entry.iteration
                        reasons.append(rule.reason_for(*where, score, rule.confirm))
        if reasons:
            self._reasons[name] = " and ".join(reasons)

    def observe(self, name: str, trial_id: str, result: Result) -> str | None:
        """Show a stopper the result that the core gets next. Returns its reason, if it fires."""
        wins, reason = judge(self.rules[name], trial_id, iteration_of(result), result)
        if wins:
            self._wins.append(name)
        if reason is not None:
            self._reasons[name] = reason
        return reason

    def reason(self, name: str) -> str | None:
        """Why this stopper wants the run to end, or None if it does not."""
        rule = self.rules[name][0]
        # The end of a trial can make a plateau fire, with no new result.
        return (rule.reason if isinstance(rule, Plateau) else None) or self._reasons.get(name)

    def take_wins(self) -> list[str]:
        """The stoppers whose winner is the result that was observed last."""
        wins, self._wins = self._wins, []
        return wins

    def arrived(self, entry: Entry) -> None:
        place = layout.folder_of(entry.path), entry.iteration
        for name in [name for name, awaited in self.awaited.items() if awaited == place]:
            del self.awaited[name]
            self.winners[name] = entry

    def trial_ended(self, trial_id: str) -> None:
        for rule in (rule for rules in self.rules.values() for rule in rules):
            if isinstance(rule, Plateau):
                rule.trial_ended(trial_id)

    def trial_had_ended(self, trial_id: str, last_result: Result) -> None:
        """A trial ended after Tune's snapshot. It does not count if a new best came later."""
        bests = [timestamp_of(entry.metrics) for entry in self.winners.values()]
        if timestamp_of(last_result) >= max(bests, default=0):
            self.trial_ended(trial_id)

    def trial_failed(self, folder: str, entries: Iterable[Entry]) -> None:
        """If the trial had yet to save a plateau's winner, choose another winner."""
        for name, (rule, *_) in self.rules.items():
            if isinstance(rule, Plateau) and self.awaited.get(name, ("",))[0] == folder:
                self._choose_again(name, rule, entries)

    def winner_of(self, name: str | None) -> Entry | None:
        """A stopper's winner, or None while that winner's checkpoint has yet to arrive."""
        return None if name in self.awaited else self.winners.get(name or "")

    def _choose_again(self, name: str, rule: Plateau, entries: Iterable[Entry]) -> None:
        """A plateau's winner is the best checkpoint that there is, and the earliest of a tie."""

        def place(one: tuple[float, Entry]) -> tuple[float, float, int]:
            score, entry = one
            return -merit(score, rule.objective.mode), timestamp_of(entry.metrics), entry.sequence

        self.awaited.pop(name, None)
        if scored := _scored(rule.objective, entries):
            score, self.winners[name] = min(scored, key=place)
            rule.go_on_from(self.winners[name].trial_id, score)
        else:
            rule.go_on_from("", None)


def _scored(goal: Objective, entries: Iterable[Entry]) -> list[tuple[float, Entry]]:
    """The entries that have a score for the stopper, whose warm-up may differ from a policy's."""
    return [(s, e) for e in entries if (s := goal.score(e.result, e.iteration)) is not None]
