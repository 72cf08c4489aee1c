"""The bests that are held on their nodes and not yet written. Time comes in as data."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry
from tune_policies.core.rules.keep import KeepRule, Latest, TopK
from tune_policies.core.rules.plan import Plan
from tune_policies.core.rules.standings import OnError, Standings


@dataclass(eq=False)
class Hold:
    entry: Entry  # Its path is its trial's folder and a token, until it is written.
    due: float
    is_own: bool = False  # The script made it, and would have it whatever its score.

    @property
    def folder(self) -> str:
        return layout.folder_of(self.entry.path)

    @property
    def token(self) -> str:
        return layout.name_of(self.entry.path)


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
        self.standings = [Standings(plan, on_error) for plan in self._plans]
        self._stored: dict[str, Sequence[Entry]] = {}
        self._holds: dict[str, list[Hold]] = defaultdict(list)
        self._changed: set[str] = set()

    def stored(self, folder: str, entries: Sequence[Entry]) -> None:
        self._stored[folder] = entries
        self._rank(folder)

    def add(self, hold: Hold, now: float) -> list[Hold]:
        """Returns the holds that it displaces. The oldest of them sets its clock."""
        self.reinstate(hold)
        displaced = self.displaced(now)
        # A trial's own checkpoints share one clock, which bounds the training that a kill loses.
        beside = [h for h in self._holds[hold.folder] if h.due > now] if hold.is_own else []
        hold.due = min([hold.due, *(other.due for other in (*displaced, *beside))])
        return displaced

    def reinstate(self, hold: Hold) -> None:
        self._holds[hold.folder].append(hold)
        self._rank(hold.folder)

    def remove(self, hold: Hold) -> None:
        if hold in self._holds.get(hold.folder, ()):
            self._holds[hold.folder].remove(hold)
            self._rank(hold.folder)

    def displaced(self, now: float) -> list[Hold]:
        """Take out the holds that no rule wants any more. One that is due is being written."""
        found = []
        for folder in sorted(self._changed & self._holds.keys()):
            holds = self._holds[folder]
            has_own = any(hold.is_own for hold in holds)
            needed = self._scripts_needs(folder, self._entries(folder)) if has_own else set()
            for hold in holds:
                path = hold.entry.path
                is_wanted = any(one.reasons(path) for one in self.standings)
                is_stored = any(map(hold.entry.same_result, self._stored.get(folder, ())))
                if hold.due > now and (is_stored or not (is_wanted or path in needed)):
                    found.append(hold)
        for hold in found:
            self.remove(hold)
        self._changed.clear()
        return found

    def _entries(self, folder: str) -> list[Entry]:
        entries = [*self._stored.get(folder, ()), *(hold.entry for hold in self._holds[folder])]
        return sorted(entries, key=lambda entry: entry.sequence)

    def _rank(self, folder: str) -> None:
        entries = self._entries(folder)
        for plan, standings in zip(self._plans, self.standings, strict=True):
            candidates = [entry.candidate(plan.objective) for entry in entries]
            self._changed |= standings.update(folder, candidates, "unfinished")
        for memory in (self._stored, self._holds):
            if not memory.get(folder):
                memory.pop(folder, None)


def _by_score_alone(plan: Plan) -> Plan:
    """Being the newest does not keep a hold, and in a group each trial has only its own to beat."""
    rules: Iterable[KeepRule] = plan.keep
    if plan.objective.over is not None or not (plan.tops or plan.fronts):
        rules = [TopK(1), *(rule for rule in plan.keep if not isinstance(rule, TopK))]
    keep = tuple(rule for rule in rules if not isinstance(rule, Latest))
    return replace(plan, objective=replace(plan.objective, over=None), keep=keep)
