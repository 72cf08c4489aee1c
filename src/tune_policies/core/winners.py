"""The checkpoint of each stopper's winning result."""

from collections.abc import Iterable

from tune_policies.core.records import layout
from tune_policies.core.records.types import Entry
from tune_policies.core.rules.scores import Objective, timestamp_of


class Winners:
    """All is by the names of the stoppers. A plateau's winner changes with each new best."""

    def __init__(self) -> None:
        self.kept: dict[str, Entry] = {}
        self.awaited: dict[str, tuple[str, int]] = {}  # The folder and iteration of each to come.

    def arrived(self, entry: Entry) -> None:
        place = layout.folder_of(entry.path), entry.iteration
        for name in [name for name, awaited in self.awaited.items() if awaited == place]:
            del self.awaited[name]
            self.kept[name] = entry

    def find(self, name: str, goal: Objective, score: float, entries: Iterable[Entry]) -> None:
        """With no policy, the first two releases kept no record of a plateau's winner so far."""
        found = [entry for entry in entries if goal.score(entry.result, entry.iteration) == score]
        if found and name not in self.kept:
            self.kept[name] = min(found, key=lambda e: (timestamp_of(e.metrics), e.iteration))

    def of(self, name: str | None) -> Entry | None:
        return None if name in self.awaited else self.kept.get(name or "")
