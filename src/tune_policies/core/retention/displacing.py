"""Ranking the checkpoints that are held on their nodes and not yet written.

The caller passes in the time, so this module needs no clock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tune_policies.core.records.types import Entry
from tune_policies.core.rules.keep import KeepRule, Latest, TopK
from tune_policies.core.rules.plan import Plan
from tune_policies.core.rules.standings import OnError, Standings

if TYPE_CHECKING:
    from tune_policies.core.holds import Hold


class HeldBests:
    """Ranks held and stored checkpoints together.

    That ranking sets the score to beat, and says which holds are displaced. It never decides a
    delete: a stored checkpoint stays until a better one is stored.
    """

    def __init__(
        self,
        plans: Sequence[Plan],
        on_error: OnError,
        scripts_needs: Callable[[str, Sequence[Entry]], set[str]],
    ) -> None:
        self._scripts_needs = scripts_needs
        self._plans = list(map(_by_score_alone, plans))
        # This is empty until the first hold, so a run that holds nothing ranks nothing twice.
        self.standings: list[Standings] = []
        self._on_error = on_error
        self._stored: dict[str, Sequence[Entry]] = {}
        self._holds: dict[str, list[Hold]] = defaultdict(list)
        self._changed: set[str] = set()

    def stored(self, folder: str, entries: Sequence[Entry]) -> None:
        self._stored[folder] = entries
        self._rank(folder)

    def add(self, hold: Hold, now: float) -> list[Hold]:
        """Rank a new hold, and return the holds that it displaces.

        It takes over the earliest of their deadlines, so that a run of improvements cannot put off
        the write for ever. A deadline that has passed is handed on by the trial's queue, which
        alone knows whether that write has begun.
        """
        if not self.standings:
            self.standings = [Standings(plan, self._on_error) for plan in self._plans]
            for folder in list(self._stored):
                self._rank(folder)
        self.reinstate(hold)
        displaced = self.displaced(now, hold.folder)
        # The checkpoints that a script makes itself share one deadline, which limits the training
        # that a kill can lose.
        beside = self._holds[hold.folder] if hold.is_resume_point else []
        hold.due = min([hold.due, *(h.due for h in (*displaced, *beside) if h.due > now)])
        return displaced

    def reinstate(self, hold: Hold) -> None:
        self._holds[hold.folder].append(hold)
        self._rank(hold.folder)

    def remove(self, hold: Hold) -> None:
        if hold in self._holds.get(hold.folder, ()):
            self._holds[hold.folder].remove(hold)
            self._rank(hold.folder)

    def displaced(self, now: float, newer_in: str | None = None) -> list[Hold]:
        """Remove and return the holds that no rule wants any more.

        A hold that is due gives way only to a newer one of its own trial, whose folder is
        `newer_in`. Another trial's better checkpoint may not be written for a long time.
        """
        found = []
        for folder in sorted(self._changed & self._holds.keys()):
            holds, stored = self._holds[folder], self._stored.get(folder, ())
            points = [hold for hold in holds if hold.is_resume_point]
            needed = self._scripts_needs(folder, self._entries(folder, points)) if points else set()
            for hold in (hold for hold in holds if hold.due > now or folder == newer_in):
                path = hold.entry.path
                is_wanted = path in needed or any(one.reasons(path) for one in self.standings)
                if not is_wanted or any(map(hold.entry.same_result, stored)):
                    found.append(hold)
        for hold in found:
            self.remove(hold)
        self._changed.clear()
        return found

    def _entries(self, folder: str, holds: Iterable[Hold]) -> list[Entry]:
        entries = [*self._stored.get(folder, ()), *(hold.entry for hold in holds)]
        return sorted(entries, key=lambda entry: entry.sequence)

    def _rank(self, folder: str) -> None:
        entries = self._entries(folder, self._holds[folder])
        for plan, standings in zip(self._plans, self.standings, strict=False):
            candidates = [entry.candidate(plan.objective) for entry in entries]
            self._changed |= standings.update(folder, candidates, "unfinished")
        for memory in (self._stored, self._holds):
            if not memory.get(folder):
                memory.pop(folder, None)


def _by_score_alone(plan: Plan) -> Plan:
    """The plan by which holds are ranked.

    Being the newest does not keep a hold, and under `over` a hold competes only with its own
    trial's checkpoints.
    """
    rules: Iterable[KeepRule] = plan.keep
    if plan.objective.over is not None or not (plan.tops or plan.fronts):
        rules = [TopK(1), *(rule for rule in plan.keep if not isinstance(rule, TopK))]
    keep = tuple(rule for rule in rules if not isinstance(rule, Latest))
    return replace(plan, objective=replace(plan.objective, over=None), keep=keep)
