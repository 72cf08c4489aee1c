"""Where a checkpoint is, and what it was ranked by."""

from collections.abc import Callable
from typing import NamedTuple

from tune_policies.records.types import Entry
from tune_policies.rules.scores import Objective
from tune_policies.stores.store import Store


class Origin(NamedTuple):
    store: Store
    objective: Objective
    entry: Entry
    reread: "Callable[[], Origin] | None" = None  # For a best: what its record says now.

    def successor(self) -> "Origin | None":
        """The checkpoint that has replaced this one as the best, if any has."""
        current = self.reread() if self.reread else self
        return None if current.entry.path == self.entry.path else current
